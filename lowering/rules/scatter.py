"""Rules that store at data-dependent indices."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from uopc.codegen import ir
from uopc.codegen.ir import ONE, TRUE, Monoid, Operand, UOp, monoids
from uopc.codegen.ir.dtype import BOOL, INT32
from uopc.codegen.ir.index import multiply_indices

from ..context import Context, ScatterElement
from ..dtypes import convert_value
from ..plan import Shape
from ..registry import rule
from ..tensor import Index, Tensor, Unsupported, format_value
from .data_movement import convert_scalar
from .index_checks import Position, attach_checks, check_index, get_clamped_indices
from .indexing import AdvancedIndex, promote_to_1d, replace_with_checked_index, require_indexable
from .reductions import get_arithmetic_monoid
from .view_scatter import MIN_PARTIAL_WRITE_ELEMENTS, build_zeros
from .views import replace_coordinate, reshape_tensor

aten = torch.ops.aten
IndexFunction = Callable[[Index], Sequence[Position]]
ValueFunction = Callable[[Index], UOp]
_REDUCE_MONOIDS = {
    **dict.fromkeys(("add", "sum", "mean"), monoids.SUM),
    **dict.fromkeys(("multiply", "prod"), monoids.PROD),
    "amax": monoids.MAX,
    "amin": monoids.MIN,
}


def scatter_values(
    context: Context,
    x: Tensor,
    shape: Shape,
    get_index: IndexFunction,
    get_value: ValueFunction,
    combine: Monoid | None = None,
    mask: ValueFunction = lambda i: TRUE,
) -> Tensor:
    """Return `x` with `get_value(i)` stored at `get_index(i)`, for each index `i` of `shape` where `mask(i)` holds."""
    # Accumulate in float32, since a 16-bit sum of many terms stops growing. On a CPU, a product is rounded at each
    # step, as in eager.
    if combine and x.dtype.is_half and not (context.on_cpu and combine is monoids.PROD):
        original = x
        x = context.tensor(lambda i: original[i], x.shape, x.dtype.compute_dtype)

    def build_patch(i: Index) -> ScatterElement:
        position, is_written = get_index(i), mask(i)
        coordinates = tuple(
            ir.ZERO if n is ONE else coordinate
            for coordinate, n in zip(get_clamped_indices(position), x.shape, strict=True)
        )
        value = attach_checks(get_value(i), position, *coordinates)
        return ScatterElement(
            [ir.gated(coordinate, is_written) for coordinate in coordinates], ir.gated(value, is_written), is_written
        )

    return context.scatter(x, shape, build_patch, combine and get_arithmetic_monoid(combine, x.dtype))


def _scatter_reduce(
    context: Context,
    x: Tensor,
    shape: Shape,
    get_index: IndexFunction,
    get_value: ValueFunction,
    reduction: str | None,
    include_self: bool = True,
) -> Tensor:
    combine = get_arithmetic_monoid(_REDUCE_MONOIDS[reduction], x.dtype) if reduction else None
    if reduction == "mean" and not x.dtype.is_float:
        raise Unsupported(f"reduce='mean' requires a floating-point input, got {format_value(x.dtype)}")
    needs_copy = reduction == "mean" or not include_self or (combine and x.dtype.is_half)
    if (
        needs_copy
        and context.machine.has_aten
        and context.can_update_in_place(x)
        and ir.get_size_hint(x.numel) > max(MIN_PARTIAL_WRITE_ELEMENTS, 4 * ir.get_size_hint(multiply_indices(shape)))
    ):
        raise Unsupported(
            f"reduce={reduction!r} with include_self={include_self} would copy {format_value(x)} to update "
            f"{ir.get_size_hint(multiply_indices(shape))} elements, which ATen does in place"
        )
    if combine and not include_self:
        (identity,) = combine.build_identity([ir.const(0, x.dtype.compute_dtype)])
        x = scatter_values(context, _copy_tensor(context, x), shape, get_index, lambda i: identity)
    if reduction != "mean":
        return _reshape_to_result(context, scatter_values(context, x, shape, get_index, get_value, combine))
    total = scatter_values(context, _copy_tensor(context, x), shape, get_index, get_value, combine)
    start = context.tensor(lambda i: ir.const(include_self, INT32), x.shape, INT32)
    counts = scatter_values(context, start, shape, get_index, lambda i: ir.const(1, INT32), monoids.SUM)
    return _reshape_to_result(
        context, context.tensor(lambda i: total[i] / counts[i].maximum(1).cast(total[i].dtype), x.shape)
    )


def _copy_tensor(context: Context, x: Tensor) -> Tensor:
    """Copy `x` for a scatter that is not the operator's last step, and so must not run in place."""
    return context.tensor(lambda i: x[i], x.shape, x.dtype)


def _reshape_to_result(context: Context, result: Tensor) -> Tensor:
    return result if result.ndim == len(context.shape) else reshape_tensor(result, context.shape)


def _make_value_function(values: Tensor | Operand, x: Tensor) -> ValueFunction:
    if isinstance(values, Tensor) and values.ndim:
        return lambda i: values[i]
    return lambda i: convert_scalar(values, x.dtype)


@rule(aten.scatter.src, aten.scatter.value, aten.scatter.reduce, aten.scatter.value_reduce, aten.scatter_reduce.two)
def scatter(
    context: Context,
    x: Tensor,
    dim: int,
    ids: Tensor,
    values: Tensor | Operand,
    reduce: str | None = None,
    include_self: bool = True,
) -> Tensor:
    x, ids = promote_to_1d(x), promote_to_1d(ids)
    require_indexable(x.shape[dim])
    if ids.numel is ir.ZERO:
        return _reshape_to_result(context, x)
    return _scatter_reduce(
        context,
        x,
        ids.shape,
        lambda i: replace_with_checked_index(i, dim, x, ids[i]),
        _make_value_function(values, x),
        reduce,
        include_self,
    )


@rule(aten.scatter_add.default)
def scatter_add(context: Context, x: Tensor, dim: int, ids: Tensor, values: Tensor) -> Tensor:
    return scatter(context, x, dim, ids, values, "sum")


def _index_slices(x: Tensor, dim: int, ids: Tensor, wrap: bool = False) -> tuple[Tensor, Shape, IndexFunction]:
    """Return `x` with at least 1 dimension, and the shape and index function of the slices `ids` along `dim`."""
    x, ids = promote_to_1d(x), promote_to_1d(ids)
    dim %= x.ndim
    extent = require_indexable(x.shape[dim])
    return (
        x,
        replace_coordinate(x.shape, dim, ids.numel),
        lambda i: (*i[:dim], check_index(ids[i[dim]], extent, wrap), *i[dim + 1 :]),
    )


@rule(aten.index_copy.default, aten.index_reduce.default)
def index_copy(
    context: Context,
    x: Tensor,
    dim: int,
    ids: Tensor,
    values: Tensor,
    reduction: str | None = None,
    include_self: bool = True,
) -> Tensor:
    return _scatter_reduce(
        context, *_index_slices(x, dim, ids), _make_value_function(values, x), reduction, include_self
    )


@rule(aten.index_add.default)
def index_add(context: Context, x: Tensor, dim: int, ids: Tensor, values: Tensor, *, alpha: Operand) -> Tensor:
    source, factor = _make_value_function(values, x), convert_scalar(alpha, x.dtype)
    return _scatter_reduce(
        context,
        *_index_slices(x, dim, ids),
        lambda i: source(i) & factor if x.dtype is BOOL else source(i) * factor,
        "sum",
    )


@rule(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
def index_fill(context: Context, x: Tensor, dim: int, ids: Tensor, value: Tensor | Operand) -> Tensor:
    return _scatter_reduce(context, *_index_slices(x, dim, ids, wrap=True), _make_value_function(value, x), None)


@rule(aten.index_put.default)
def index_put(
    context: Context, x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool
) -> Tensor:
    index_tensors = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    if len(index_tensors) == 1 and index_tensors[0][1].dtype is BOOL:
        ((dim, mask),) = index_tensors
        trailing = values.shape[max(values.ndim - (x.ndim - dim - mask.ndim), 0) :]
        # Every masked position gets the same values, so this is a select.
        if multiply_indices(trailing) is values.numel:
            row = reshape_tensor(values, trailing)

            def compute_update(i: Index) -> UOp:
                new = convert_value(row.load_broadcast(i), x.dtype)
                return (x[i] | new if x.dtype is BOOL else x[i] + new) if accumulate else new

            return context.tensor(lambda i: mask[i[dim : dim + mask.ndim]].where(compute_update(i), x[i]))
    advanced_index = AdvancedIndex(x, indices, is_trusted=context.node.target is aten._unsafe_index_put.default)
    values = reshape_tensor(values, values.shape[max(values.ndim - len(advanced_index.shape), 0) :])
    return _scatter_reduce(
        context,
        x,
        advanced_index.shape,
        advanced_index.get_source_index,
        values.load_broadcast,
        "sum" if accumulate else None,
    )


@rule(aten.embedding_dense_backward.default)
def embedding_dense_backward(
    context: Context, grad: Tensor, ids: Tensor, rows: Operand, padding: Operand, scale_grad_by_freq: bool
) -> Tensor:
    extent = require_indexable(context.shape[0])

    def get_row(i: Index) -> Position:
        return check_index(ids[i[: ids.ndim]], extent)

    def is_not_padding(i: Index) -> UOp:
        return ids[i[:-1]].ne(convert_scalar(padding, ids.dtype))

    start = build_zeros(context, context.dtype.compute_dtype)
    total = scatter_values(
        context, start, grad.shape, lambda i: (get_row(i), i[-1]), grad.__getitem__, monoids.SUM, is_not_padding
    )
    if not scale_grad_by_freq:
        return total
    zero_counts = context.tensor(lambda i: ir.const(0, INT32), [extent], INT32)
    counts = scatter_values(
        context, zero_counts, ids.shape, lambda i: [get_row(i)], lambda i: ir.const(1, INT32), monoids.SUM
    )
    return context.tensor(lambda i: total[i] / convert_value(counts[i[0]].maximum(1), total.dtype))


@rule(aten.max_unpool2d.default, aten.max_unpool3d.default)
def max_unpool(context: Context, x: Tensor, ids: Tensor, size: Sequence[Operand], *_: Any) -> Tensor:
    if x.layout.strides[-1] is not ONE and x.shape[-1] is not ONE:
        raise Unsupported(
            f"max_unpool requires a contiguous last dimension, got strides {format_value(x.layout.strides)}: eager's "
            "output is channels-last, but the traced output is not"
        )
    batch = x.ndim - len(size)
    plane_size = require_indexable(multiply_indices(size))
    start = context.tensor(lambda i: ir.const(0, x.dtype.compute_dtype), (*x.shape[:batch], plane_size))
    filled = scatter_values(
        context, start, x.shape, lambda i: (*i[:batch], check_index(ids[i], plane_size)), x.__getitem__
    )
    return reshape_tensor(filled, context.shape)
