"""Rules for antialiased resizing and for the backward of resizing. Each applies a band matrix per dimension."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from uopc.codegen import ir
from uopc.codegen.ir import FALSE, ONE, Op, UOp
from uopc.codegen.ir.dtype import INT32

from ..context import Context
from ..dtypes import convert_value
from ..registry import rule
from ..tensor import Index, Tensor, Unsupported, format_value
from .grid_sampling import compute_cubic_weight
from .reductions import sum_dims
from .views import replace_coordinate

aten = torch.ops.aten
# Returns the weight of an input index for an output index, and whether the tap is valid.
Weight = Callable[[UOp, UOp], tuple[UOp, UOp]]


def _apply_band_matrix(
    context: Context,
    x: Tensor,
    dim: int,
    get_first_tap: Callable[[UOp], UOp],
    tap_count: int,
    compute_weight: Weight,
    normalize: bool = False,
) -> Tensor:
    """Compute each output along `dim` as a weighted sum of `tap_count` inputs, starting at `get_first_tap(output)`.

    The weights are a precomputed table in which NaN marks an invalid tap.
    """
    extent, count = x.shape[dim], ir.const(min(tap_count, x.shape[dim].arg))
    output_size = context.shape[dim]

    def compute_start(i: Index) -> UOp:
        return get_first_tap(convert_value(i[0], x.dtype)).maximum(0).minimum((extent - count).arg).cast(INT32)

    starts = context.materialize_tensor(context.tensor(compute_start, [output_size], INT32))

    def compute_entry(i: Index, fill_value: float) -> UOp:
        value, is_valid = compute_weight(
            convert_value(i[0], x.dtype), convert_value(starts[i[0]], x.dtype) + convert_value(i[1], x.dtype)
        )
        return is_valid.where(value, fill_value)

    (totals,) = sum_dims(context, (output_size, count), [1], lambda i: [compute_entry(i, 0)])
    table = context.tensor(lambda i: compute_entry(i, math.nan) / (totals[i] if normalize else 1), (output_size, count))
    context.materialize_tensor(table)
    context.reused(x)

    def compute_terms(i: Index) -> list[UOp]:
        factor, input_index = table[i[dim], i[-1]], ir.clamp_index(starts[i[dim]], extent - count + ONE) + i[-1]
        return [factor.eq(factor).where(x[replace_coordinate(i[:-1], dim, input_index)] * factor, 0)]

    shape = replace_coordinate(x.shape, dim, output_size)
    (total,) = sum_dims(context, (*shape, count), [-1], compute_terms)
    return total.view(shape, lambda i: (*i, 0))


def _resize_both_dims(
    context: Context, x: Tensor, factors: Sequence[Any], resize_dim: Callable[[Tensor, int, float | None], Tensor]
) -> Tensor:
    """Resize the height and the width. Only the height pass is vectorized, so the width pass gets the fewest rows."""
    is_static = all(n.op is Op.CONST and n.arg for n in (*x.shape[2:], *context.shape[2:]))
    if not is_static or any(isinstance(factor, UOp) for factor in factors):
        raise Unsupported(
            f"resizing requires static, non-zero sizes and scales, got input {format_value(x.shape)}, "
            f"output {format_value(context.shape)} and scales {format_value(factors)}"
        )
    if not x.dtype.is_float or x.dtype.is_half:  # Eager rounds the weights for other dtypes.
        raise Unsupported(f"resizing supports float32 and float64, got {format_value(x.dtype)}")
    for dim in (2, 3) if context.shape[2].arg <= x.shape[2].arg else (3, 2):
        x = resize_dim(x, dim, factors[dim - 2])
    return x


def _compute_scale(input_size: int, output_size: int, align_corners: bool, factor: float | None) -> float:
    if align_corners:
        return (input_size - 1) / (output_size - 1 or math.inf)
    return 1 / factor if factor else input_size / output_size


@rule(aten._upsample_bilinear2d_aa.default)
def upsample_bilinear2d_aa(context: Context, x: Tensor, size: Any, align_corners: bool, *factors: Any) -> Tensor:
    """Resize `x` with a triangle filter whose support grows with the downsampling factor."""

    def resize_dim(x: Tensor, dim: int, factor: float | None) -> Tensor:
        input_size, output_size = x.shape[dim].arg, context.shape[dim].arg
        scale = _compute_scale(input_size, output_size, align_corners, factor)
        support = max(scale, 1)

        def get_first_tap(output: UOp) -> UOp:
            return ((output + 0.5) * scale - support + 0.5).math("trunc")

        def compute_weight(output: UOp, input_index: UOp) -> tuple[UOp, UOp]:
            centre = (output + 0.5) * scale
            is_valid = (input_index >= get_first_tap(output)) & (input_index < (centre + support + 0.5).math("trunc"))
            return (1 - ((input_index - centre + 0.5) * (1 / support)).math("abs")).maximum(0), is_valid

        return (
            x
            if input_size == output_size
            else _apply_band_matrix(
                context, x, dim, get_first_tap, 2 * math.ceil(support) + 1, compute_weight, normalize=True
            )
        )

    return _resize_both_dims(context, x, factors, resize_dim)


@rule(aten.upsample_bilinear2d_backward.default, aten.upsample_bicubic2d_backward.default)
def upsample_backward(context: Context, grad: Tensor, _: Any, __: Any, align_corners: bool, *factors: Any) -> Tensor:
    """Gather each input's gradient from the outputs that interpolate it."""
    radius = 1 if context.node.target is aten.upsample_bilinear2d_backward.default else 2
    is_copy = grad.shape == context.shape

    def resize_dim(grad: Tensor, dim: int, factor: float | None) -> Tensor:
        input_size, output_size = context.shape[dim].arg, grad.shape[dim].arg
        if is_copy or (input_size == output_size and radius == 1):
            return grad
        scale, shift = _compute_scale(input_size, output_size, align_corners, factor), 0 if align_corners else 0.5

        def get_first_tap(input_index: UOp) -> UOp:
            return ((input_index - radius + shift) / max(scale, 1 / output_size / 2) - shift).math("floor") - 1

        def compute_weight(input_index: UOp, output: UOp) -> tuple[UOp, UOp]:
            source = (output + shift).fma(scale, -shift)
            source = source.maximum(0) if radius == 1 else source
            floor = source.math("floor").minimum(input_size - 1)
            fraction, total, is_valid = (source - floor).minimum(1), source.as_operand(0), FALSE
            for step in range(1 - radius, radius + 1):
                distance, is_match = (
                    (fraction - step).math("abs"),
                    (floor + step).maximum(0).minimum(input_size - 1).eq(input_index),
                )
                tap_weight = 1 - distance if radius == 1 else compute_cubic_weight(distance, step in (0, 1))
                total, is_valid = total + is_match.where(tap_weight, 0), is_valid | is_match
            return total, is_valid

        return _apply_band_matrix(
            context,
            grad,
            dim,
            get_first_tap,
            math.ceil(2 * radius / scale) + 3 if scale else output_size,
            compute_weight,
        )

    widened_grad = (
        context.tensor(grad.__getitem__, grad.shape, grad.dtype.compute_dtype) if grad.dtype.is_half else grad
    )
    return _resize_both_dims(context, widened_grad, factors, resize_dim)
