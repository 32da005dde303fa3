"""Rules for reductions over dimensions, and the helpers that other rules reduce with."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from uopc.codegen import ir
from uopc.codegen.analysis.kernel import estimate_point_count, is_contiguous
from uopc.codegen.ir import ONE, Monoid, Op, Operand, UOp, get_size_hint, monoids
from uopc.codegen.ir.dtype import BOOL, INT64, UINT8, UINT32, UINT64
from uopc.codegen.ir.index import compute_offset, get_row_major_strides, multiply_indices

from ..context import Context
from ..dtypes import convert_value
from ..plan import Shape
from ..registry import rule
from ..tensor import Index, Tensor, Unsupported, create_axes, ranges_of
from .views import reshape_tensor

aten = torch.ops.aten
Dims = Sequence[int] | int | None


def normalize_dims(x: Tensor, dims: Dims) -> list[int]:
    """Return `dims` as sorted non-negative dimensions of `x`. As in eager, None or an empty list
    selects all of them.
    """
    dims = [dims] if isinstance(dims, int) else dims
    return sorted(dim % x.ndim for dim in dims) if dims and x.ndim else list(range(x.ndim))


def count_elements(x: Tensor, dims: Iterable[int]) -> UOp:
    return multiply_indices(x.shape[dim] for dim in dims)


def _require_nonempty(context: Context, x: Tensor, dims: Iterable[int]) -> None:
    """Require non-empty `dims`. Eager raises for an empty max or min, whose identity only fills masked lanes."""
    context.require_sizes(*(x.shape[dim] > 0 for dim in dims))


def convert_like(value: Operand, like: UOp) -> UOp:
    """Convert `value`, a scalar argument or a size, to the dtype of `like`."""
    return convert_value(value, like.dtype) if isinstance(value, UOp) else like.as_operand(value)


def _compute_over_dims(
    context: Context, shape: Shape, dims: Iterable[int], build_reduction: Callable[[Index, list[UOp]], Sequence[UOp]]
) -> tuple[Tensor, ...]:
    dims = [dim % len(shape) for dim in dims] if shape else []

    def compute_elements(outer: Index) -> Sequence[UOp]:
        inner = context.axes(extent if dim in dims else ONE for dim, extent in enumerate(shape))
        return build_reduction(tuple(map(UOp.__add__, outer, inner)), ranges_of(inner))

    return context.compute(compute_elements, (ONE if dim in dims else extent for dim, extent in enumerate(shape)))


def reduce_dims(
    context: Context, monoid: Monoid, shape: Shape, dims: Iterable[int], values: Callable[[Index], Sequence[UOp]]
) -> tuple[Tensor, ...]:
    """Reduce `values(index)` over `dims` of `shape`. The results keep those dimensions, with size 1."""
    return _compute_over_dims(context, shape, dims, lambda index, ranges: ir.reduce(monoid, values(index), ranges))


def sum_dims(
    context: Context, shape: Shape, dims: Iterable[int], terms: Callable[[Index], Sequence[UOp]]
) -> tuple[Tensor, ...]:
    """Sum each of `terms(index)` over `dims` of `shape` in one pass. Unused sums are eliminated."""
    return _compute_over_dims(
        context, shape, dims, lambda i, ranges: [ir.reduce(monoids.SUM, [t], ranges)[0] for t in terms(i)]
    )


def finalize_reduction(context: Context, keepdim_result: Tensor, finish: Callable[[Index], UOp]) -> Tensor:
    """Return the operator's result, whose elements are `finish(index)` over the shape of `keepdim_result`."""
    return reshape_tensor(context.tensor(finish, keepdim_result.shape), context.shape)


def fits_private_cache(context: Context, x: Tensor, dims: Sequence[int]) -> bool:
    """Return whether a second pass over `dims` of `x` reads from a core's private cache, or from registers."""
    index = create_axes(x.shape)
    length, machine = get_size_hint(count_elements(x, dims)), context.graph.targets[x.device].machine
    if length <= machine.max_strided_row or get_size_hint(x.numel) <= machine.max_small_elements:
        return True
    largest_load = max(
        ir.find_nodes(x[index], Op.LOAD), key=lambda load: estimate_point_count(load.index.free), default=None
    )
    is_row = largest_load is None or any(
        is_contiguous(largest_load, axis) for axis in ranges_of(tuple(index[d] for d in dims))
    )
    return is_row and length <= machine.max_contiguous_row and get_size_hint(x.numel) >= length * machine.workers


def is_second_pass_cheap(context: Context, x: Tensor, dims: Sequence[int]) -> bool:
    """Return whether two simple passes over `dims` of `x` are faster than a single-pass algorithm."""
    fits_shared_cache = (
        get_size_hint(x.numel) * x.dtype.itemsize <= context.graph.targets[x.device].machine.max_reread_bytes
    )
    return fits_shared_cache or fits_private_cache(context, x, dims)


def get_arithmetic_monoid(monoid: Monoid, dtype: ir.DType) -> Monoid:
    """Return `monoid` for `dtype`: a boolean sum is a logical or, and a boolean product is a logical and."""
    return {monoids.SUM: monoids.ANY, monoids.PROD: monoids.ALL}.get(monoid, monoid) if dtype is BOOL else monoid


def _reduce_tensor(context: Context, monoid: Monoid, x: Tensor, dims: Dims, term: Callable[[UOp], UOp]) -> Tensor:
    if monoid in (monoids.MAX, monoids.MIN):
        _require_nonempty(context, x, normalize_dims(x, dims))
    monoid = get_arithmetic_monoid(monoid, context.dtype)
    (result,) = reduce_dims(context, monoid, x.shape, normalize_dims(x, dims), lambda i: [term(x[i])])
    return reshape_tensor(result, context.shape)


def _make_reduction_rule(monoid: Monoid) -> Callable[..., Tensor]:
    def lower_reduction(context: Context, x: Tensor, dims: Dims = None, *_: Any, **__: Any) -> Tensor:
        return _reduce_tensor(context, monoid, x, dims, lambda value: convert_value(value, context.dtype))

    return lower_reduction


rule(aten.sum.default, aten.sum.dim_IntList)(_make_reduction_rule(monoids.SUM))
rule(aten.prod.default, aten.prod.dim_int)(_make_reduction_rule(monoids.PROD))
rule(aten.amax.default, aten.max.default)(_make_reduction_rule(monoids.MAX))
rule(aten.amin.default, aten.min.default)(_make_reduction_rule(monoids.MIN))


@rule(aten.aminmax.default)
def aminmax(context: Context, x: Tensor, *, dim: Dims, keepdim: bool) -> list[Tensor]:
    return [_make_reduction_rule(monoid)(context, x, dim) for monoid in (monoids.MIN, monoids.MAX)]


@rule(aten.nansum.default)
def nansum(context: Context, x: Tensor, dims: Dims, *_: Any, **__: Any) -> Tensor:
    return _reduce_tensor(context, monoids.SUM, x, dims, lambda v: convert_value(v.eq(v).where(v, 0), context.dtype))


@rule(aten.count_nonzero.default, aten.count_nonzero.dim_IntList)
def count_nonzero(context: Context, x: Tensor, dims: Dims) -> Tensor:
    return _reduce_tensor(context, monoids.SUM, x, dims, lambda value: value.cast(BOOL).cast(INT64))


def _make_logical_rule(monoid: Monoid) -> Callable[..., Tensor]:
    def lower_reduction(context: Context, x: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
        if dims == []:  # Only for `any` and `all`, an empty list selects no dimension.
            return context.tensor(lambda i: x[i].cast(BOOL))
        return _reduce_tensor(context, monoid, x, dims, lambda value: value.cast(BOOL))

    return lower_reduction


rule(aten.any.default, aten.any.dim, aten.any.dims)(_make_logical_rule(monoids.ANY))
rule(aten.all.default, aten.all.dim, aten.all.dims)(_make_logical_rule(monoids.ALL))


@rule(aten.mean.default, aten.mean.dim)
def mean(context: Context, x: Tensor, dims: Dims = None, *_: Any, **__: Any) -> Tensor:
    dims = normalize_dims(x, dims)
    (total,) = sum_dims(context, x.shape, dims, lambda i: [convert_value(x[i], context.dtype.compute_dtype)])
    return finalize_reduction(context, total, lambda i: total[i] / convert_like(count_elements(x, dims), total[i]))


def build_arg_reduction_element(value: UOp, index: UOp, index_count: UOp) -> list[UOp]:
    """Return the (value, index) element of an argmax or argmin. A 32-bit index has as many lanes as a float32 value."""
    fits_32_bits = index_count.high < UINT32.max_value and value.dtype.bits <= 32
    return [value.cast(UINT8) if value.dtype is BOOL else value, index.cast(UINT32 if fits_32_bits else UINT64)]


def _make_arg_reduction_rule(monoid: Monoid, with_values: bool) -> Callable[..., list[Tensor]]:
    def lower_reduction(context: Context, x: Tensor, dim: int | None, keepdim: bool) -> list[Tensor]:
        dims = normalize_dims(x, dim)
        _require_nonempty(context, x, dims)
        strides, count = get_row_major_strides(x.shape[d] for d in dims), count_elements(x, dims)
        results = reduce_dims(
            context,
            monoid,
            x.shape,
            dims,
            lambda i: build_arg_reduction_element(x[i], compute_offset(tuple(i[d] for d in dims), strides), count),
        )
        return [reshape_tensor(result, context.shape) for result in (results if with_values else results[1:])]

    return lower_reduction


rule(aten.max.dim)(_make_arg_reduction_rule(monoids.ARGMAX, with_values=True))
rule(aten.min.dim)(_make_arg_reduction_rule(monoids.ARGMIN, with_values=True))
rule(aten.argmax.default)(_make_arg_reduction_rule(monoids.ARGMAX, with_values=False))
rule(aten.argmin.default)(_make_arg_reduction_rule(monoids.ARGMIN, with_values=False))


def decompose_norm(order: Operand) -> tuple[Monoid, Callable[[UOp], UOp], Callable[[UOp], UOp]]:
    """Return the monoid, the per-element function and the final function of the vector norm of `order`."""
    if isinstance(order, UOp):
        raise Unsupported("the norm requires a constant order, got a dynamic value")
    if order == 2:
        return monoids.SUM, lambda v: v * v, lambda total: total.math("sqrt")
    if order == 0:
        return monoids.SUM, lambda v: v.ne(0).cast(v.dtype), lambda total: total
    if monoid := {1: monoids.SUM, math.inf: monoids.ABS_MAX, -math.inf: monoids.MIN}.get(order):
        return monoid, lambda v: v.math("abs"), lambda total: total
    return monoids.SUM, lambda v: v.math("abs").math("pow", order), lambda total: total.math("pow", 1 / order)


@rule(aten.linalg_vector_norm.default)
def linalg_vector_norm(context: Context, x: Tensor, order: Operand, dims: Dims, *_: Any, **__: Any) -> Tensor:
    dims = normalize_dims(x, dims)
    if not isinstance(order, UOp) and not 0 <= order < math.inf:
        _require_nonempty(context, x, dims)
    # The norm of one element is its magnitude, even where its power would overflow.
    is_magnitude = count_elements(x, dims) is ONE and not isinstance(order, UOp) and order != 0
    monoid, term, finish = decompose_norm(1 if is_magnitude else order)
    (total,) = reduce_dims(context, monoid, x.shape, dims, lambda i: [term(convert_value(x[i], context.dtype))])
    return finalize_reduction(context, total, lambda i: finish(total[i]))
