"""Rules for constant, reflection and replication padding."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import torch

from uopc.codegen import ir
from uopc.codegen.ir import TRUE, ZERO, Op, Operand, UOp, as_index

from ..context import Context
from ..registry import rule
from ..tensor import Index, Tensor, Unsupported, format_value
from .data_movement import build_masked_select, convert_scalar, is_in_bounds
from .views import replace_coordinate
from .windows import Tap

aten = torch.ops.aten


def _parse_padding(padding: Sequence[Operand], rank: int) -> dict[int, tuple[UOp, UOp]]:
    """Return the amounts before and after each padded dimension. `padding` lists the last dimension first."""
    pairs = zip(map(as_index, padding[::2]), map(as_index, padding[1::2]), strict=True)
    return {rank - 1 - offset: pair for offset, pair in enumerate(pairs) if pair != (ZERO, ZERO)}


@rule(aten.constant_pad_nd.default)
def constant_pad_nd(context: Context, x: Tensor, padding: Sequence[Operand], value: Operand) -> Tensor:
    margins = _parse_padding(padding, x.ndim)
    context.require_sizes(
        *(x.shape[dim] + pair[0].minimum(0) + pair[1].minimum(0) >= 0 for dim, pair in margins.items())
    )

    def compute_element(i: Index) -> UOp:
        position = [i[dim] - margins[dim][0] if dim in margins else i[dim] for dim in range(x.ndim)]
        inside = ir.build_conjunction(is_in_bounds(position[dim], x.shape[dim]) for dim in margins)
        return build_masked_select(inside, x[position], convert_scalar(value, x.dtype))

    return context.tensor(compute_element)


def _reflect_index(position: UOp, extent: UOp) -> UOp:
    position = position.maximum(-position)
    return position.minimum(2 * (extent - 1) - position)


def _get_reflection_taps(position: UOp, extent: UOp, before: UOp, after: UOp) -> list[Tap]:
    return [Tap(-position, position > 0), Tap(2 * (extent - 1) - position, position < extent - 1)]


def _clamp_index(position: UOp, extent: UOp) -> UOp:
    return position.maximum(0).minimum(extent - 1)


def _get_replication_taps(position: UOp, extent: UOp, before: UOp, after: UOp) -> list[Tap]:
    first = [Tap(ZERO - 1 - step, position.eq(0)) for step in range(before.arg)]
    return first + [Tap(extent + step, position.eq(extent - 1)) for step in range(after.arg)]


def _make_edge_pad_rule(map_index: Callable[[UOp, UOp], UOp]) -> Callable[..., Tensor]:
    def lower_pad(context: Context, x: Tensor, padding: Sequence[Operand]) -> Tensor:
        margins = _parse_padding(padding, x.ndim)
        last = x.ndim - 1

        def compute_element(i: Index) -> UOp:
            position = [map_index(i[d] - margins[d][0], x.shape[d]) if d in margins else i[d] for d in range(x.ndim)]
            if last not in margins or context.result.strides[last] is not ir.ONE or context.machine.has_fast_gathers:
                return x[position]
            # Only the padded ends need a gather. The interior of the row is a contiguous load.
            is_inside = is_in_bounds(index := i[last] - margins[last][0], x.shape[last])
            return build_masked_select(
                is_inside, x[replace_coordinate(position, last, index)], ir.gated(x[position], ~is_inside)
            )

        return context.tensor(compute_element)

    return lower_pad


def sum_copy_gradients(
    context: Context, grad: Tensor, dim: int, extent: UOp, get_taps: Callable[[UOp], list[Tap]]
) -> Tensor:
    """Sum `grad` along `dim` over the copies of each input element, whose indices `get_taps` returns."""

    def compute_element(i: Index) -> UOp:
        total = ir.const(0, grad.dtype.compute_dtype)
        for index, is_valid in get_taps(i[dim]):
            total += build_masked_select(
                is_valid & is_in_bounds(index, grad.shape[dim]),
                grad[replace_coordinate(i, dim, index)],
                total.as_operand(0),
            )
        return total

    return context.tensor(compute_element, replace_coordinate(grad.shape, dim, extent), grad.dtype.compute_dtype)


def _make_edge_pad_backward_rule(get_padding_taps: Callable[[UOp, UOp, UOp, UOp], list[Tap]]) -> Callable[..., Tensor]:
    def get_taps(extent: UOp, before: UOp, after: UOp, position: UOp) -> list[Tap]:
        taps = (Tap(position, TRUE), *get_padding_taps(position, extent, before, after))
        return [Tap(index + before, is_valid) for index, is_valid in taps]

    def lower_pad_backward(context: Context, grad: Tensor, x: Tensor, padding: Sequence[Operand]) -> Tensor:
        if any(as_index(amount).op is not Op.CONST for amount in padding):
            raise Unsupported(f"the backward of padding requires constant amounts, got padding={format_value(padding)}")
        for dim, margin in _parse_padding(padding, x.ndim).items():
            grad = sum_copy_gradients(
                context, context.reused(grad), dim, x.shape[dim], partial(get_taps, x.shape[dim], *margin)
            )
        return grad

    return lower_pad_backward


for _name, _map_index, _get_taps in (
    ("reflection", _reflect_index, _get_reflection_taps),
    ("replication", _clamp_index, _get_replication_taps),
):
    for _rank in (1, 2, 3):
        rule(getattr(aten, f"{_name}_pad{_rank}d").default)(_make_edge_pad_rule(_map_index))
        rule(getattr(aten, f"{_name}_pad{_rank}d_backward").default)(_make_edge_pad_backward_rule(_get_taps))
