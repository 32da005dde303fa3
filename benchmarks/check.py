"""Check a backend's result against eager's."""

from collections.abc import Callable

from torch import Tensor

from uopc.tools.checker.rounding import describe_difference


def check_result(actual: list[Tensor], expected: list[Tensor], exact: Callable[[], list[Tensor]]) -> None:
    """Raise AssertionError unless each tensor is close to `expected`, or about as close to `exact()` as that is."""
    if len(actual) != len(expected):
        raise AssertionError(f"expected {len(expected)} outputs, as in eager, got {len(actual)}")
    for index, (actual_tensor, expected_tensor) in enumerate(zip(actual, expected, strict=True)):
        if mismatch := describe_difference(actual_tensor, expected_tensor, lambda index=index: exact()[index]):
            raise AssertionError(f"output {index} {mismatch}")
