"""Means and variances, for the norms and for the rules of `var` and `std`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch

from uopc.codegen import ir
from uopc.codegen.ir import ZERO, DType, Operand, UOp, monoids
from uopc.codegen.ir.dtype import BFLOAT16, FLOAT16, FLOAT32, FLOAT64

from ..context import Context
from ..registry import rule
from ..tensor import Index, Tensor
from .data_movement import build_masked_select
from .reductions import (
    Dims,
    convert_like,
    count_elements,
    finalize_reduction,
    fits_private_cache,
    is_second_pass_cheap,
    normalize_dims,
    reduce_dims,
    sum_dims,
)
from .views import reshape_tensor

aten = torch.ops.aten
SUM_SCALE = 2.0**-24  # An exact factor that keeps the sum of finite elements finite, as eager's is.


def can_widen(context: Context, x: Tensor) -> bool:
    return context.machine.has_fast_float64 and x.dtype.compute_dtype is FLOAT32


def compute_float64_moments(context: Context, x: Tensor, dims: Sequence[int], dtype: DType) -> tuple[Tensor, Tensor]:
    """Return the mean and the sum of squared deviations, the latter in `dtype`, from float64 sums of shifted data.

    The shift is the first element, which is within sqrt(n) standard deviations of the mean, so the final subtraction
    loses at most log2(n) bits. bfloat16 is not shifted: its squares have 16 bits, so their sum is exact wherever that
    subtraction cancels.
    """

    def get_offset(i: Index) -> UOp:
        if x.dtype is BFLOAT16:
            return ir.const(0, FLOAT64)
        first = x[[ZERO if dim in dims else position for dim, position in enumerate(i)]]
        first = build_masked_select(x.numel > 0, first, first.as_operand(0))
        return (first.math("abs") < math.inf).where(first, 0).cast(FLOAT64)

    def compute_terms(i: Index) -> list[UOp]:
        distance = x[i].cast(FLOAT64) if x.dtype is BFLOAT16 else x[i].cast(FLOAT64) - get_offset(i)
        # Halving is exact, and turns the addition into an FMA. The conversions already saturate the core's adders.
        return [distance * 0.5, distance * distance]

    half_sums, squares = sum_dims(context, x.shape, dims, compute_terms)

    def finalize_moments(i: Index) -> list[UOp]:
        total = half_sums[i] * 2
        shift = total / convert_like(count_elements(x, dims), total)
        return [(get_offset(i) + shift).cast(FLOAT32), (squares[i] - total * shift).maximum(0).cast(dtype)]

    mean, deviations = context.compute(finalize_moments, half_sums.shape)
    return mean, deviations


def _compute_welford_moments(context: Context, x: Tensor, dims: Sequence[int]) -> tuple[Tensor, Tensor]:
    mean, squares, _ = reduce_dims(context, monoids.WELFORD, x.shape, dims, lambda i: [x[i]])
    return mean, squares


def compute_moments(context: Context, x: Tensor, dims: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Return the mean of `x` over `dims`, and the sum of squared deviations from it."""
    if can_widen(context, x) and not fits_private_cache(context, x, dims):
        return compute_float64_moments(context, x, dims, FLOAT32)
    if not is_second_pass_cheap(context, x, dims):
        return _compute_welford_moments(context, x, dims)
    return _compute_two_pass_moments(context, x, dims)


def _compute_two_pass_moments(context: Context, x: Tensor, dims: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Return the moments by the corrected two-pass algorithm.

    The first mean has the rounding error of its sum, which a norm divides by the standard deviation. The second pass
    measures that error, so that a constant row is normalised to exact zeros, as in eager.
    """
    (total,) = sum_dims(context, x.shape, dims, lambda i: [x[i] * SUM_SCALE])
    (estimate,) = context.compute(
        lambda i: [total[i] / (convert_like(count_elements(x, dims), total[i]) * SUM_SCALE)], total.shape
    )

    def compute_terms(i: Index) -> list[UOp]:
        deviation = x[i] - estimate[i]
        return [deviation, deviation * deviation]

    residuals, squares = sum_dims(context, x.shape, dims, compute_terms)

    def correct_moments(i: Index) -> list[UOp]:
        count = convert_like(count_elements(x, dims), squares[i])
        # The deviations are exact only near the mean. Elsewhere their rounding errors exceed that of the estimate.
        is_offset = (squares[i] <= estimate[i] * estimate[i] * count) & (squares[i] < math.inf)
        residual = is_offset.where(residuals[i], 0)
        correction = residual / count
        return [estimate[i] + correction, (squares[i] - residual * correction).maximum(0)]

    mean, corrected_squares = context.compute(correct_moments, total.shape)
    return mean, corrected_squares


def _compute_variance_moments(context: Context, x: Tensor, dims: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Return the moments for `var`. On a CPU, eager has the range of float64 and never sums the raw elements."""
    if not context.on_cpu or x.dtype is FLOAT16:  # The square of any float16 fits a float32.
        return compute_moments(context, x, dims)
    return (
        compute_float64_moments(context, x, dims, FLOAT64)
        if can_widen(context, x)
        else _compute_welford_moments(context, x, dims)
    )


def _make_variance_rule(is_std: bool) -> Callable[..., list[Tensor]]:
    def lower_variance(
        context: Context, x: Tensor, dims: Dims, *, correction: Operand | None, keepdim: bool
    ) -> list[Tensor]:
        dims = normalize_dims(x, dims)
        mean, squares = _compute_variance_moments(context, x, dims)

        def compute_element(i: Index) -> UOp:
            degrees_of_freedom_correction = convert_like(1 if correction is None else correction, squares[i])
            variance = squares[i] / (
                convert_like(count_elements(x, dims), squares[i]) - degrees_of_freedom_correction
            ).maximum(0)
            return variance.math("sqrt") if is_std else variance

        return [finalize_reduction(context, squares, compute_element), reshape_tensor(mean, context.shape)][
            : len(context.results)
        ]

    return lower_variance


rule(aten.var.correction, aten.var_mean.correction)(_make_variance_rule(is_std=False))
rule(aten.std.correction, aten.std_mean.correction)(_make_variance_rule(is_std=True))
