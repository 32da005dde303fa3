"""Rules for `*_scatter` operators, which are functionalized writes through a view, and for the backward of views.

The result is a select between the old and the new values, which fuses. For a graph input, or in a series of small
writes, only the view is written.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from uopc.codegen import ir
from uopc.codegen.ir import ZERO, Operand, UOp, as_index, monoids

from .. import aliasing
from ..context import Context, ScatterElement
from ..dtypes import convert_value
from ..registry import rule
from ..tensor import Index, Tensor, create_axes, ranges_of
from .data_movement import build_masked_select, is_in_bounds
from .views import get_diagonal_source_index, replace_coordinate, wrap_negative_index
from .windows import SlidingWindow

aten = torch.ops.aten
MIN_PARTIAL_WRITE_ELEMENTS = 1024  # For fewer elements, a select costs less than one kernel per write.


def build_zeros(context: Context, dtype: ir.DType | None = None) -> Tensor:
    return context.tensor(lambda i: ir.const(0, context.dtype.compute_dtype), dtype=dtype)


def _replace_view(
    context: Context,
    x: Tensor,
    source: Tensor,
    map_index: Callable[[Index], Index],
    select_element: Callable[[Index], UOp],
) -> Tensor:
    """Return `x` with a view replaced by `source`.

    `map_index` maps an index of `source` to an index of `x`. `select_element` computes the result as a select.
    """
    for last, extent in zip(map_index(tuple(extent - 1 for extent in source.shape)), x.shape, strict=True):
        if context.graph.sizes.depends_on_data(extent):
            context.require_sizes(last < extent)
    index, storage = create_axes(source.shape), x.base.storage
    is_already_stored = source[index] is x[map_index(index)] and storage is not None
    is_worthwhile = ir.get_size_hint(x.numel) >= max(MIN_PARTIAL_WRITE_ELEMENTS, 4 * ir.get_size_hint(source.numel))
    if context.can_update_in_place(x) and storage and (is_already_stored or is_worthwhile or storage.source):
        if source.base is x.base and not is_already_stored:
            source = context.materialize_tensor(context.tensor(source.__getitem__, source.shape, source.dtype))
    elif (
        not is_worthwhile
        or aliasing.get_base_node(aliasing.get_input_node(context.node)).target is not context.node.target
    ):
        return context.tensor(select_element)
    return context.scatter(x, source.shape, lambda i: ScatterElement(map_index(i), source[i]))


@rule(aten.slice_scatter.default)
def slice_scatter(
    context: Context, x: Tensor, source: Tensor, dim: int, start: Operand | None, end: Operand | None, step: Operand
) -> Tensor:
    dim %= x.ndim
    first, stride = wrap_negative_index(0 if start is None else start, x.shape[dim]).maximum(0), as_index(step)

    def select_element(i: Index) -> UOp:
        offset = i[dim] - first
        is_replaced = is_in_bounds(offset, source.shape[dim] * stride) & (offset % stride).eq(0)
        return build_masked_select(
            is_replaced, convert_value(source[replace_coordinate(i, dim, offset // stride)], x.dtype), x[i]
        )

    return _replace_view(
        context, x, source, lambda i: replace_coordinate(i, dim, first + i[dim] * stride), select_element
    )


@rule(aten.select_scatter.default)
def select_scatter(context: Context, x: Tensor, source: Tensor, dim: int, position: Operand) -> Tensor:
    dim %= x.ndim
    selected_index = wrap_negative_index(position, x.shape[dim])

    def select_element(i: Index) -> UOp:
        return build_masked_select(
            i[dim].eq(selected_index), convert_value(source[(*i[:dim], *i[dim + 1 :])], x.dtype), x[i]
        )

    return _replace_view(context, x, source, lambda i: (*i[:dim], selected_index, *i[dim:]), select_element)


@rule(aten.diagonal_scatter.default)
def diagonal_scatter(context: Context, x: Tensor, source: Tensor, offset: int, first: int, second: int) -> Tensor:
    def select_element(i: Index) -> UOp:
        others = (i[dim] for dim in range(x.ndim) if dim not in (first % x.ndim, second % x.ndim))
        source_index = i[first] - max(-offset, 0)
        is_replaced = is_in_bounds(source_index, source.shape[-1]) & (i[second] - i[first]).eq(offset)
        return build_masked_select(is_replaced, convert_value(source[(*others, source_index)], x.dtype), x[i])

    return _replace_view(
        context, x, source, lambda i: get_diagonal_source_index(i, offset, first, second), select_element
    )


def _make_view_backward_rule(scatter: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda context, grad, shape, *view_arguments: scatter(context, build_zeros(context), grad, *view_arguments)


rule(aten.slice_backward.default)(_make_view_backward_rule(slice_scatter))
rule(aten.select_backward.default)(_make_view_backward_rule(select_scatter))
rule(aten.diagonal_backward.default)(_make_view_backward_rule(diagonal_scatter))


@rule(aten.unfold_backward.default)
def unfold_backward(context: Context, grad: Tensor, shape: Sequence[Any], dim: int, size: int, step: int) -> Tensor:
    if not shape:
        return context.tensor(lambda i: grad[(ZERO,)])
    dim %= len(shape)
    window = SlidingWindow(context.shape[dim], grad.shape[dim], ir.const(size), ir.const(step))

    def sum_window_gradients(i: Index) -> tuple[UOp, ...]:
        tap_axes = context.axes([window.overlap])
        output, is_valid = window.get_output_tap(i[dim], tap_axes[0])
        value = grad[(*replace_coordinate(i, dim, output), i[dim] - output * step)]
        return ir.reduce(monoids.SUM, [ir.gated(value, is_valid)], ranges_of(tap_axes), is_valid)

    return context.compute(sum_window_gradients)[0]
