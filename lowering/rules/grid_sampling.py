"""Rules for `grid_sampler`, which interpolates an image or a volume at the points of a grid."""

from __future__ import annotations

import itertools
import math

import torch

from uopc.codegen import ir
from uopc.codegen.ir import UOp
from uopc.codegen.ir.dtype import INT32

from ..context import Context
from ..dtypes import convert_value
from ..registry import rule
from ..tensor import Index, Tensor, Unsupported, format_value
from .indexing import require_indexable

aten = torch.ops.aten
LINEAR, NEAREST, CUBIC = range(3)
ZEROS, BORDER, REFLECTION = range(3)
CUBIC_COEFFICIENT = -0.75  # The derivative of the cubic convolution kernel at distance 1.


def _apply_padding_mode(coordinate: UOp, size: UOp, padding: int, align_corners: bool) -> UOp:
    if padding == REFLECTION:
        start, span = (0, size - 1) if align_corners else (-0.5, size)
        remainder = (coordinate - start).math("abs").math("fmod", 2 * span)
        coordinate = span.eq(0).where(0, remainder.minimum(2 * span - remainder) + start)
    return coordinate if padding == ZEROS else (coordinate > 0).where(coordinate, 0).minimum(size - 1)


def compute_cubic_weight(distance: UOp, is_near: bool) -> UOp:
    if is_near:
        return ((CUBIC_COEFFICIENT + 2) * distance - (CUBIC_COEFFICIENT + 3)) * distance * distance + 1
    return (((distance - 5) * distance + 8) * distance - 4) * CUBIC_COEFFICIENT


def _compute_taps(point: UOp, size: UOp, mode: int, padding: int, align_corners: bool) -> list[tuple[UOp, UOp]]:
    """Return the integer coordinates that the normalized coordinate `point` interpolates, each with its weight."""
    coordinate = (point + 1) * ((size - 1) / 2) if align_corners else (point + 1) * (size / 2) - 0.5
    if mode != CUBIC:
        coordinate = _apply_padding_mode(coordinate, size, padding, align_corners)
    floor = coordinate.math("floor")
    if mode == NEAREST:
        return [(coordinate.math("round"), coordinate.as_operand(1))]
    if mode == LINEAR:
        return [(floor, 1 - (coordinate - floor)), (floor + 1, coordinate - floor)]
    return [
        (
            _apply_padding_mode(floor + k, size, padding, align_corners),
            compute_cubic_weight((coordinate - floor - k).math("abs"), k in (0, 1)),
        )
        for k in range(-1, 3)
    ]


@rule(aten.grid_sampler_2d.default, aten.grid_sampler_3d.default)
def grid_sampler(context: Context, x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Tensor:
    if x.dtype.is_half or x.dtype is not grid.dtype:  # Eager rounds coordinates to float16 or bfloat16.
        raise Unsupported(
            "grid_sample requires input and grid to be both float32 or both float64, "
            f"got {format_value(x.dtype)} and {format_value(grid.dtype)}"
        )
    if mode == CUBIC and x.ndim > 4:
        raise Unsupported(f"mode='bicubic' requires a 4-D input, got {x.ndim} dimensions")
    extents = [require_indexable(extent) for extent in x.shape[2:]]
    sizes = [convert_value(extent, x.dtype) for extent in extents]
    context.reused(x)
    context.reused(grid)

    def sample_element(i: Index) -> UOp:
        # The grid stores the x coordinate first.
        points = [grid[(i[0], *i[2:], component)] for component in reversed(range(len(sizes)))]
        total = ir.const(0, x.dtype)
        taps = (
            _compute_taps(point, size, mode, padding, align_corners) for point, size in zip(points, sizes, strict=True)
        )
        for corner in itertools.product(*taps):
            coordinates, weights = zip(*corner, strict=True)
            is_inside = ir.build_conjunction((p >= 0) & (p < size) for p, size in zip(coordinates, sizes, strict=True))
            position = (ir.clamp_index(convert_value(p, INT32), n) for p, n in zip(coordinates, extents, strict=True))
            total = is_inside.where(x[(*i[:2], *position)], 0).fma(math.prod(weights), total)
        return total

    return context.materialize_tensor(context.tensor(sample_element))
