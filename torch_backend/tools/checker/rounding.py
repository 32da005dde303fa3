"""The tolerance rule that decides whether a result matches eager's."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

ERROR_FACTOR = 2  # The maximum ratio of a result's error against float64 to eager's error.


def describe_difference(
    actual: Tensor, expected: Tensor, exact: Callable[[], Tensor] | None, strides: bool = False
) -> str | None:
    """Describe how `actual` differs from `expected`, or return None.

    Floats match within `assert_close`'s defaults, or by their error against the float64 reference that `exact` returns.
    """
    if (actual.shape, actual.dtype, actual.device) != (expected.shape, expected.dtype, expected.device):
        actual_type, expected_type = (f"{t.dtype}{list(t.shape)} on {t.device}" for t in (actual, expected))
        return f"is {actual_type}, and eager's is {expected_type}"
    if strides and actual.numel() and actual.layout is torch.strided:
        dimensions = zip(actual.stride(), expected.stride(), actual.shape, strict=True)
        if any(a != b and size > 1 for a, b, size in dimensions):
            return f"has the strides {actual.stride()}, and eager's has {expected.stride()}"
    if not (details := _describe_mismatch(actual, expected)):
        return None
    if exact is None or not expected.is_floating_point():
        return f"differs from eager's.\n{details}"
    actual, expected, reference = (tensor.detach().to_dense().double() for tensor in (actual, expected, exact()))
    finite = expected.isfinite()
    if _describe_mismatch(actual[~finite], expected[~finite]) or not actual[finite].isfinite().all():
        return f"has infinities or NaNs that differ from eager's.\n{details}"
    reference = reference.where(reference.isfinite(), expected)
    error, eager_error = ((tensor - reference)[finite].abs().max().item() for tensor in (actual, expected))
    if error <= ERROR_FACTOR * eager_error:
        return None
    return f"is off by {error:.3g} from the float64 result, and eager's by {eager_error:.3g}.\n{details}"


def _describe_mismatch(actual: Tensor, expected: Tensor) -> str | None:
    try:
        torch.testing.assert_close(actual, expected, equal_nan=True)
    except AssertionError as error:
        lines = [line.partition(" (up to")[0].rstrip(".") for line in str(error).splitlines() if line]
        return "\n".join(f"  {summary}" for summary in lines[1:3] or lines)
    return None
