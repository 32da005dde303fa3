"""Determine the dimension order of an operator's result in eager.

The order depends on broadcasting, on which operands are converted first, and on how ATen composes the operator, but not
on the sizes of dimensions. So it is probed by running eager on operands with at most two elements per dimension.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..compat.symbolic import get_expression, get_hint_and_bounds
from ..compat.tracing import disable_tracing

Order = tuple[int, ...]  # Dimensions, outermost in memory first.
UNKNOWN_SIZE = 8  # Substituted for a data-dependent size. Every value above 1 gives the same order.


class ProbeLayout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


def get_example_value(number: Any) -> int:
    hint = number if isinstance(number, int) else get_hint_and_bounds(number)[0]
    return UNKNOWN_SIZE if hint is None else hint


def _get_example_layout(x: Tensor) -> tuple[list[int], list[int]]:
    """Return the example sizes and strides of `x`. This adds no guard; Dynamo's guards already fix the stride order."""
    symbolic = (*x.shape, *x.stride())
    numbers: list[Any] = [n if isinstance(n, int) else get_hint_and_bounds(n)[0] for n in symbolic]
    if None in numbers:
        formulas = map(get_expression, symbolic)
        numbers = [int(formula.subs(dict.fromkeys(formula.free_symbols, UNKNOWN_SIZE))) for formula in formulas]
    return numbers[: x.ndim], numbers[x.ndim :]


def is_row_major(x: Tensor) -> bool:
    shape, strides = _get_example_layout(x)
    return all(stride == math.prod(shape[dim + 1 :]) for dim, stride in enumerate(strides))


def is_expanded(x: Tensor) -> bool:
    return any(size > 1 and not stride for size, stride in zip(*_get_example_layout(x), strict=True))


def get_significant_strides(x: Tensor) -> list[int]:
    """Return the strides of the dimensions of `x` that have more than one element."""
    shape, strides = _get_example_layout(x)
    return [stride for size, stride in zip(shape, strides, strict=True) if size > 1 and 0 not in shape]


def get_dim_order(x: Tensor) -> Order:
    strides = _get_example_layout(x)[1]
    return tuple(sorted(range(x.ndim), key=lambda dim: -strides[dim]))


def has_dim_order(x: Tensor, order: Iterable[int]) -> bool:
    """Return whether `x` is dense, with its dimensions in `order`."""
    shape, strides = _get_example_layout(x)
    significant_dims = [dim for dim in order if shape[dim] > 1]
    return 0 in shape or all(
        strides[d] == math.prod(shape[e] for e in significant_dims[k + 1 :]) for k, d in enumerate(significant_dims)
    )


def convert_dim_order(x: Tensor, order: Order) -> Tensor:
    """Return `x`, or a copy of it if its dimensions are not in `order`. The copy fuses into the producer of `x`."""
    if has_dim_order(x, order):
        return x
    copy = x.permute(order).clone(memory_format=torch.contiguous_format)
    return copy.permute([order.index(dim) for dim in range(x.ndim)])


def _shrink_layout(x: Tensor) -> ProbeLayout:
    """Return a probe layout whose strides have the same order, ties, zeros and padding as those of `x`."""
    shape, strides = _get_example_layout(x)
    probe_strides, end, probe_end = {0: 0}, 1, 1
    for stride, size in sorted(pair for pair in zip(strides, shape, strict=True) if pair[0]):
        if stride not in probe_strides:
            probe_strides[stride] = max(probe_end + (stride != end), max(probe_strides.values()) + 1)
        if size > 1:
            end, probe_end = stride * size, probe_strides[stride] * 2
    return ProbeLayout(
        tuple(min(size, 2) for size in shape), tuple(probe_strides[stride] for stride in strides), x.dtype
    )


def _make_probe_argument(argument: Any) -> Any:
    if isinstance(argument, Tensor):
        return _shrink_layout(argument)
    number = {torch.SymInt: 1, torch.SymFloat: 1.0, torch.SymBool: True}.get(type(argument))
    return argument if number is None else number


def probe_eager_dim_order(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Order | None:
    """Return the dimension order of eager's result for `operator`, or None if eager rejects the arguments."""
    probe_kwargs = {name: _make_probe_argument(value) for name, value in kwargs.items()}
    return _run_eager_probe(operator, *map(_make_probe_argument, args), **probe_kwargs)


def _run_eager_probe(operator: Any, /, *args: Any, **kwargs: Any) -> Order | None:
    def allocate_tensor(argument: Any) -> Any:
        if not isinstance(argument, ProbeLayout):
            return argument
        memory = torch.ones(sum(argument.strides) + 1, dtype=argument.dtype, device="cpu")
        return memory.as_strided(argument.shape, argument.strides)

    with disable_tracing():
        try:
            result = operator(
                *map(allocate_tensor, args), **{name: allocate_tensor(value) for name, value in kwargs.items()}
            )
        except RuntimeError:
            return None
        return get_dim_order(result if isinstance(result, Tensor) else result[0])
