"""Embedding bags: the sum, mean or maximum of the rows that `ids` selects, over bags that start at `offsets`."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from uopc.codegen import ir
from uopc.codegen.ir import ONE, TRUE, ZERO, DType, ErrorCode, Monoid, Op, Operand, UOp, monoids
from uopc.codegen.ir.dtype import INDEX, INT64
from uopc.codegen.ir.index import divide_exactly

from ..context import Context
from ..plan import Shape
from ..registry import rule
from ..tensor import Index, Tensor, Unsupported, create_axes, ranges_of
from .data_movement import build_masked_select, convert_scalar
from .index_checks import Position, check_index, load_checked
from .indexing import require_indexable
from .ragged import Segments
from .reductions import sum_dims
from .scatter import scatter_values

aten = torch.ops.aten
SUM, MEAN, MAX = range(3)  # ATen's values of `mode`.

type _Element = Callable[[UOp, UOp, UOp], UOp]  # A function of a bag, a position in `ids` and a column.


def _build_zeros(context: Context, shape: Shape, dtype: DType) -> Tensor:
    return context.tensor(lambda i: ir.const(0, dtype.compute_dtype), shape, dtype)


def _find_uniform_length(offsets: Tensor, bag_count: UOp, id_count: UOp) -> UOp | None:
    """Return the length of every bag if `offsets` is provably `arange * length`, as it is for 2-D ids."""
    (bag,) = create_axes(offsets.shape)
    start = offsets[bag]
    while start.op is Op.CAST and start.src[0].dtype.bits >= 32 and not start.src[0].dtype.is_float:
        start = start.src[0]
    length = divide_exactly(id_count, bag_count)
    return length if length is not None and start.dtype is INDEX and start is bag * length else None


def _require_dense_gradient(scale_grad_by_freq: bool, is_sparse: bool, ids: Tensor) -> None:
    """Leave the forward and the backward to ATen together, since its backward needs its own auxiliary results."""
    if scale_grad_by_freq or is_sparse or ids.ndim != 1:
        raise Unsupported(
            "embedding_bag supports scale_grad_by_freq=False, sparse=False and 1-D indices, "
            f"got {scale_grad_by_freq}, {is_sparse} and {ids.ndim}-D"
        )


class _Bags:
    """The assignment of the positions in `ids` to bags."""

    def __init__(self, context: Context, ids: Tensor, offsets: Tensor, bag_count: UOp, padding_id: Operand) -> None:
        self.context, self.ids, self.padding_id = context, ids, padding_id
        self.count = require_indexable(bag_count)
        self.last_position = ids.numel - 1
        self.uniform_length = length = _find_uniform_length(offsets, bag_count, require_indexable(ids.numel))
        if length is not None:
            self.offset2bag = context.tensor(lambda i: i[0] // length, ids.shape, INT64)
            return

        def get_boundary(bag: UOp) -> UOp:
            return build_masked_select(bag < offsets.numel, offsets[bag].cast(INT64), ids.numel.cast(INT64))

        self.segments = Segments(context, get_boundary, bag_count, ids.numel, covers=(True, False))
        start_counts = scatter_values(
            context,
            _build_zeros(context, (ids.numel + 1,), INT64),
            offsets.shape,
            lambda i: [check_index(offsets[i], ids.numel + 1)],
            lambda i: ir.const(1, INT64),
            monoids.SUM,
        )
        (self.offset2bag,) = context.compute(
            lambda i: [ir.scan(monoids.SUM, [start_counts[i]], ranges_of(i))[0] - 1], ids.shape
        )

    def is_included(self, position: UOp) -> UOp:
        """Return whether the id at `position` is neither padding nor past the final offset."""
        is_in_bag = TRUE if self.uniform_length is not None else self.offset2bag[position] < self.count.cast(INT64)
        return ~self._is_padding(position) & is_in_bag

    def _is_padding(self, position: UOp) -> UOp:
        return (
            ir.FALSE
            if self.padding_id == -1
            else self.ids[position].eq(convert_scalar(self.padding_id, self.ids.dtype))
        )

    def get_bag(self, position: UOp) -> Position:
        if self.uniform_length is None:
            return check_index(self.offset2bag[position], self.count)
        return position // self.uniform_length

    def reduce_bags(self, monoid: Monoid, column_count: UOp, element: _Element) -> Tensor:
        """Reduce `element(bag, position, column)` over the non-padding positions of each bag, for each column."""
        context, shape, length = self.context, (self.count, column_count), self.uniform_length

        def reduce_bag(i: Index) -> tuple[UOp, ...]:
            if length is None:
                axes, position = self.segments.create_row_axis(i[0])
            else:
                axes = context.axes([length])
                position = i[0] * length + axes[0]
            position = position.minimum(self.last_position)  # A prefetch reads ids beyond the current position.
            return ir.reduce(monoid, [element(i[0], position, i[1])], ranges_of(axes), ~self._is_padding(position))

        return context.compute(reduce_bag, shape)[0]


def _reduce_max(bags: _Bags, column_count: UOp, element: _Element) -> tuple[Tensor, Tensor]:
    """Return the maximum of `element` for each bag and column, and its first position in `ids`.

    Eager starts from a bag's first element and replaces it only with a greater one. A NaN is therefore the result
    if it comes first, and is skipped anywhere else.
    """
    first_positions = bags.reduce_bags(monoids.MIN, ONE, lambda bag, position, column: position.cast(INT64))

    def get_candidate(bag: UOp, position: UOp, column: UOp) -> UOp:
        value = element(bag, position, column)
        return (value.eq(value) | position.cast(INT64).eq(first_positions[bag, 0])).where(value, -math.inf)

    maxima = bags.reduce_bags(monoids.MAX, column_count, get_candidate)

    def get_position_if_max(bag: UOp, position: UOp, column: UOp) -> UOp:
        maximum = maxima[bag, column]
        is_max = element(bag, position, column).eq(maximum) | maximum.ne(maximum)
        return is_max.where(position.cast(INT64), INT64.max_value)

    return maxima, bags.reduce_bags(monoids.MIN, column_count, get_position_if_max)


def _build_empty_bags(context: Context, offsets: Tensor) -> list[Tensor]:
    """Return the results of `embedding_bag` without ids or without bags. With no ids, every offset must be 0."""
    output = context.tensor(
        lambda i: ir.check(ir.const(0, context.dtype.compute_dtype), offsets[i[0]].ne(0), ErrorCode.INDEX)
    )
    return [output, *(_build_zeros(context, layout.shape, layout.dtype) for layout in context.results[1:] if layout)]


@rule(aten._embedding_bag.default, aten._embedding_bag_forward_only.default)
def embedding_bag(context: Context, weight: Tensor, ids: Tensor, offsets: Tensor, *arguments: Any) -> list[Tensor]:
    scale_grad_by_freq, mode, is_sparse, sample_weights, _, padding_id = arguments
    _require_dense_gradient(scale_grad_by_freq, is_sparse, ids)
    if ZERO in (ids.numel, context.shape[0]) and not context.machine.has_aten:
        return _build_empty_bags(context, offsets)
    row_count, column_count = require_indexable(weight.shape[0]), weight.shape[1]
    bags = _Bags(context, ids, offsets, context.shape[0], padding_id)

    def load_element(bag: UOp, position: UOp, column: UOp) -> UOp:
        value = load_checked(weight, (check_index(ids[position], row_count), column))
        return value if sample_weights is None else value * sample_weights[position]

    # Only the backward rules below read the auxiliary results. Their shapes vary with the device and the mode.
    result_shapes = [layout.shape for layout in context.results if layout]
    bag_sizes = bags.reduce_bags(monoids.SUM, ONE, lambda *_: ir.const(1, INT64))
    if mode == MAX:
        reduced, positions = _reduce_max(bags, column_count, load_element)
        max_ids = context.tensor(lambda i: ids[ir.clamp_index(positions[i], ids.numel)], positions.shape, ids.dtype)
    else:
        reduced = bags.reduce_bags(monoids.SUM, column_count, load_element)
        max_ids = _build_zeros(context, result_shapes[3], ids.dtype)

    def compute_output(i: Index) -> UOp:
        size = bag_sizes[i]
        if mode == MAX:
            return (size > 0).where(reduced[i], 0)
        return reduced[i] * (1 / size.maximum(1).cast(reduced.dtype)) if mode == MEAN else reduced[i]

    return [
        context.tensor(compute_output),
        context.tensor(lambda i: bags.offset2bag[i[0].minimum(ids.numel - 1)], result_shapes[1], ids.dtype),
        context.tensor(lambda i: bag_sizes[i[0].minimum(bags.count - 1), 0], result_shapes[2], ids.dtype),
        max_ids,
    ]


@rule(aten._embedding_bag_backward.default)
def embedding_bag_backward(context: Context, grad: Tensor, ids: Tensor, offsets: Tensor, *arguments: Any) -> Tensor:
    _, bag_sizes, max_ids, _, scale_grad_by_freq, mode, is_sparse, sample_weights, padding_id = arguments
    _require_dense_gradient(scale_grad_by_freq, is_sparse, ids)
    row_count = require_indexable(context.shape[0])
    zeros = _build_zeros(context, context.shape, context.dtype.compute_dtype)
    bags = _Bags(context, ids, offsets, grad.shape[0], padding_id)
    if mode == MAX:
        return scatter_values(
            context,
            zeros,
            grad.shape,
            lambda i: (check_index(max_ids[i], row_count), i[1]),
            lambda i: grad[i],
            monoids.SUM,
            lambda i: bag_sizes[i[0]] > 0,
        )

    def compute_gradient(i: Index) -> UOp:
        value = load_checked(grad, (bags.get_bag(i[0]), i[1]))
        if mode == MEAN:
            return value * (1 / load_checked(bag_sizes, [bags.get_bag(i[0])]).cast(value.dtype))
        return value if sample_weights is None else value * sample_weights[i[0]]

    return scatter_values(
        context,
        zeros,
        (ids.numel, grad.shape[1]),
        lambda i: (check_index(ids[i[0]], row_count), i[1]),
        compute_gradient,
        monoids.SUM,
        lambda i: bags.is_included(i[0]),
    )


@rule(aten._embedding_bag_per_sample_weights_backward.default)
def per_sample_weights_backward(
    context: Context, grad: Tensor, weight: Tensor, ids: Tensor, offsets: Tensor, *arguments: Any
) -> Tensor:
    row_count = require_indexable(weight.shape[0])
    bags = _Bags(context, ids, offsets, grad.shape[0], padding_id=arguments[-1])

    def compute_product(i: Index) -> list[UOp]:
        value = load_checked(grad, (bags.get_bag(i[0]), i[1])) * load_checked(
            weight, (check_index(ids[i[0]], row_count), i[1])
        )
        return [ir.gated(value, bags.is_included(i[0]))]

    (dot_products,) = sum_dims(context, (ids.numel, grad.shape[1]), [1], compute_product)
    return context.tensor(lambda i: bags.is_included(i[0]).where(dot_products[i[0], 0], 0))
