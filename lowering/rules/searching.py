"""Rules for searching, for `nonzero_static` and `hash_tensor`, and for sorting short rows."""

from __future__ import annotations

from typing import Any

import torch

from uopc.codegen import ir
from uopc.codegen.ir import ZERO, UOp, monoids
from uopc.codegen.ir.dtype import BOOL, FLOAT64, INT32, INT64, UINT64

from ..context import Context
from ..dtypes import convert_value
from ..registry import rule
from ..tensor import Index, Tensor, Unsupported, format_value, ranges_of
from .elementwise import convert_scalar_to_uop, load_operand, promote_dtypes
from .index_checks import check_index, load_checked
from .indexing import promote_to_1d, require_indexable
from .pointwise import is_nan, less
from .reductions import normalize_dims, reduce_dims, sum_dims
from .scatter import scatter_values
from .views import replace_coordinate, reshape_tensor

aten = torch.ops.aten
MAX_ROW_LENGTH = 128  # Up to this length, a vectorized comparison of all pairs is about as fast as a sort.
# ATen's CPU kernel uses insertion sort up to this length, so it is stable even with stable=False.
MAX_INSERTION_SORT_LENGTH = 16


@rule(aten.searchsorted.Tensor, aten.searchsorted.Scalar)
def searchsorted(
    context: Context, rows: Tensor, x: Any, *, right: bool, side: str | None = None, sorter: Any = None, **_: Any
) -> Tensor:
    """Unroll eager's binary search, with the number of steps that the worst case needs."""
    length, dtype = rows.shape[-1], promote_dtypes(rows, x)
    if length.op is not ir.Op.CONST:
        raise Unsupported(
            f"searchsorted requires a static last dimension of sorted_sequence, got shape {format_value(rows.shape)}"
        )
    if sorter is not None:
        unsorted_rows = rows
        rows = context.tensor(
            lambda i: load_checked(unsorted_rows, (*i[:-1], check_index(sorter[i], length))), rows.shape, rows.dtype
        )
    context.reused(rows)

    def bisect_row(i: Index) -> UOp:
        low, high, value = ir.const(0, INT64), length.cast(INT64), load_operand(x, i, dtype)
        value = convert_value(value, dtype)
        for _ in range(length.arg.bit_length()):
            middle = (low + high) >> 1
            pivot = convert_value(rows[(*i[: rows.ndim - 1], ir.clamp_index(middle, length))], dtype)
            goes_left = less(value, pivot) if right or side == "right" else less(value, pivot) | value.eq(pivot)
            low, high = (goes_left | low.eq(high)).where(low, middle + 1), goes_left.where(middle, high)
        return low

    return context.tensor(bisect_row)


@rule(aten.bucketize.Tensor, aten.bucketize.Scalar)
def bucketize(context: Context, x: Any, boundaries: Tensor, **options: Any) -> Tensor:
    return searchsorted(context, boundaries, x, **options)


@rule(aten.isin.Tensor_Tensor)
def isin(context: Context, x: Tensor, members: Tensor, *, assume_unique: bool, invert: bool) -> Tensor:
    flat, dtype = reshape_tensor(members, (_require_short_row(members.numel),)), promote_dtypes(x, members)
    (is_member,) = reduce_dims(
        context,
        monoids.ANY,
        (*x.shape, flat.numel),
        [-1],
        lambda i: [convert_value(x[i[:-1]], dtype).eq(convert_value(flat[i[-1]], dtype))],
    )
    return context.tensor(lambda i: is_member[(*i, ZERO)].ne(invert))


def _require_short_row(length: UOp) -> UOp:
    if length.high > MAX_ROW_LENGTH:
        raise Unsupported(
            f"sort, median and isin support rows of a static length <= {MAX_ROW_LENGTH}, got {format_value(length)}"
        )
    return length


def _compute_ranks(context: Context, x: Tensor, dim: int, descending: bool = False) -> Tensor:
    """Return the index of each element of `x` after a stable sort along `dim`. NaN is the largest value."""
    context.reused(x)

    def count_predecessor(i: Index) -> list[UOp]:
        value, other = x[i[:-1]], x[replace_coordinate(i[:-1], dim, i[-1])]
        a, b = (value, other) if descending else (other, value)
        is_tie = a.eq(b) | (is_nan(a) & is_nan(b))
        return [(less(a, b) | (is_nan(b) & ~is_nan(a)) | (is_tie & (i[-1] < i[dim]))).cast(INT32)]

    return reshape_tensor(
        sum_dims(context, (*x.shape, _require_short_row(x.shape[dim])), [-1], count_predecessor)[0], x.shape
    )


def _gather_results(context: Context, x: Tensor, dim: int, indices: Tensor) -> list[Tensor]:
    """Return the elements of `x` at `indices` along `dim`, and `indices` if the operator returns them."""
    extent = x.shape[dim]
    values = context.tensor(lambda i: x[replace_coordinate(i, dim, ir.clamp_index(indices[i], extent))], indices.shape)
    return [reshape_tensor(part, context.shape) for part in (values, indices)][: len(context.results)]


@rule(aten.sort.default, aten.sort.stable)
def sort(
    context: Context, x: Tensor, dim: int = -1, descending: bool = False, stable: bool | None = None
) -> list[Tensor]:
    x = promote_to_1d(x)
    dim %= x.ndim
    are_indices_used = any(user.args[1] == 1 and user.users for user in context.node.users)
    if (
        are_indices_used
        and context.machine.has_aten
        and not stable
        and not (context.on_cpu and x.shape[dim].high <= MAX_INSERTION_SORT_LENGTH)
    ):
        raise Unsupported(
            f"sort with stable={stable} and indices uses ATen to match eager's order of ties; pass stable=True to "
            "generate a kernel"
        )
    ranks, extent = _compute_ranks(context, x, dim, descending), x.shape[dim]

    def match_rank(i: Index) -> list[UOp]:
        return [ranks[replace_coordinate(i[:-1], dim, i[-1])].eq(i[dim].cast(INT32)).where(i[-1].cast(INT32), 0)]

    return _gather_results(
        context, x, dim, reshape_tensor(sum_dims(context, (*x.shape, extent), [-1], match_rank)[0], x.shape)
    )


@rule(aten.median.default, aten.median.dim, aten.nanmedian.default, aten.nanmedian.dim)
def median(context: Context, x: Tensor, dim: int | None = None, keepdim: bool = False) -> list[Tensor]:
    if not context.on_cpu and dim is not None:
        raise Unsupported(f"median with dim={dim} on {x.device} uses ATen to match eager's index among ties")
    x = reshape_tensor(x, (x.numel,)) if dim is None or not x.ndim else x
    reduced_dim = (dim or 0) % x.ndim
    extent, ranks = require_indexable(x.shape[reduced_dim]), _compute_ranks(context, x, reduced_dim)
    (non_nan_counts,) = sum_dims(context, x.shape, [reduced_dim], lambda i: [(~is_nan(x[i])).cast(INT32)])
    skips_nan = context.node.target in (aten.nanmedian.default, aten.nanmedian.dim)

    def match_rank(i: Index) -> list[UOp]:
        middle = (non_nan_counts[i] - 1).maximum(0) >> 1
        # If the row has a NaN, `median` selects the first one.
        median_rank = middle if skips_nan else (non_nan_counts[i] < extent.cast(INT32)).where(non_nan_counts[i], middle)
        return [ranks[i].eq(median_rank).where(i[reduced_dim].cast(INT32), 0)]

    return _gather_results(context, x, reduced_dim, sum_dims(context, x.shape, [reduced_dim], match_rank)[0])


@rule(aten.nonzero_static.default)
def nonzero_static(context: Context, x: Tensor, *, size: Any, fill_value: Any) -> Tensor:
    """Scatter the coordinates of each non-zero element to the output row given by a prefix sum."""
    if ZERO in (*context.shape, *x.shape):
        return context.tensor(lambda i: convert_scalar_to_uop(fill_value))
    (counts,) = context.compute(lambda i: ir.scan(monoids.SUM, [x[i].cast(BOOL).cast(INT64)], ranges_of(i)), x.shape)
    rows = require_indexable(context.shape[0])

    def get_coordinate(i: Index) -> UOp:
        return sum((i[-1].eq(dim).where(i[dim], 0) for dim in range(x.ndim)), ZERO)

    return scatter_values(
        context,
        context.tensor(lambda i: convert_scalar_to_uop(fill_value)),
        (*x.shape, context.shape[1]),
        lambda i: (ir.clamp_index(counts[i[:-1]] - 1, rows), i[-1]),
        get_coordinate,
        mask=lambda i: x[i[:-1]].cast(BOOL) & (counts[i[:-1]] <= rows.cast(INT64)),
    )


@rule(aten.hash_tensor.default)
def hash_tensor(context: Context, x: Tensor, dims: Any, *, keepdim: bool, mode: int) -> Tensor:
    def load_bits(i: Index) -> list[UOp]:
        return [x[i].cast(FLOAT64).bitcast(UINT64) if x.dtype.is_float else x[i].cast(INT64).cast(UINT64)]

    if mode:
        raise Unsupported(f"hash_tensor supports only mode=0 (xor), got mode={mode}")
    return reshape_tensor(
        reduce_dims(context, monoids.BIT_XOR, x.shape, normalize_dims(x, dims), load_bits)[0], context.shape
    )
