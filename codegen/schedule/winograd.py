"""Winograd's F(2x2, 3x3): four outputs of a 3x3 convolution from 16 multiplications per channel, instead of 36.

    out = A (sum over channels of (G w G') * (B d B')) A'

`d` is the 4x4 patch of the image under the four outputs, and `w` the weights. Each matrix product is a short sum over
its own axis, whose signs fold when it is unrolled. The weight gradient has the same 16 multiplications, summed over
the patches: G' (sum of (A' g A) * (B d B')) G, for the gradient `g` of the four outputs.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

from .. import ir
from ..analysis.contraction import Contraction
from ..analysis.windows import Window, find_windows, reindex_by_window
from ..ir import Op, UOp, monoids
from ..ir.dtype import BOOL
from ..ir.index import ceil_div
from .finite import check_finite
from .kinds import IllegalSchedule

Matrix = Sequence[Sequence[int]]
INPUT_TRANSFORM: Matrix = ((1, 0, -1, 0), (0, 1, 1, 0), (0, -1, 1, 0), (0, 1, 0, -1))
WEIGHT_TRANSFORM: Matrix = ((1, 0, 0), (1, 1, 1), (1, -1, 1), (0, 0, 1))  # The middle rows are then halved.
OUTPUT_TRANSFORM: Matrix = ((1, 1, 1, 0), (0, 1, -1, -1))


class _AxisNames(NamedTuple):
    """The names of the new axes of one spatial dimension. Its original axis then iterates over tiles."""

    pair: str  # Over the two outputs of a tile.
    point: str  # Over the four points of the transformed tile.
    patch: str  # Over the four input elements under a tile.


_AXIS_NAMES = (_AxisNames("pair_y", "point_y", "patch_y"), _AxisNames("pair_x", "point_x", "patch_x"))


def match_convolution(contraction: Contraction) -> tuple[UOp, list[Window]] | None:
    """Return the input and its two windows, if `contraction` is a 3x3 convolution of stride 1 or its weight gradient.

    Each window's `tap` is the axis of three points, whichever of its two axes is reduced.
    """
    reduction, *others = contraction.products
    if others or reduction.mask is not ir.TRUE or reduction.values[0].op is not Op.MUL:
        return None
    for side, other in (contraction.operand_groups, contraction.operand_groups[::-1]):
        image, k_axes = side.operands[0], [axis for axis in contraction.k if axis in other.operands[0].free]
        for positions, taps in ((side.axes, k_axes), (k_axes, side.axes)):
            windows = find_windows(image, positions, [axis for axis in taps if axis.extent is ir.const(3)])
            windows = [window for window in windows if (window.stride, window.dilation) == (1, 1)]
            if len(windows) >= 2 and (len(contraction.k) > 2 or positions is k_axes) and image.dtype.is_float:
                return image, windows[-2:]
    return None


def apply_winograd(contraction: Contraction) -> UOp:
    """Return the kernel of `contraction`, rewritten with F(2x2, 3x3)."""
    if (match := match_convolution(contraction)) is None:
        raise IllegalSchedule("expected a 3x3 float convolution with stride 1, dilation 1 and several input channels")
    (image, windows), (reduction,) = match, contraction.products
    (operand,) = (operand for operand in reduction.values[0].src if operand is not image)
    tiles = [ir.axis(window.position.arg, ceil_div(window.position.extent, 2)) for window in windows]
    pairs = [ir.axis(names.pair, 2) for names in _AXIS_NAMES]
    points = [ir.axis(names.point, 4) for names in _AXIS_NAMES]
    patches = [ir.axis(names.patch, 4) for names in _AXIS_NAMES]
    taps, is_gradient = [window.tap for window in windows], windows[0].position in reduction.ranges

    for window, tile, pair, patch in zip(windows, tiles, pairs, patches, strict=True):
        region_axis = ir.axis("_", window.input_extent)
        element = reindex_by_window(image, window, region_axis)
        assert element is not None
        image = _substitute_with_padding(element, region_axis, tile * 2 + patch)  # An odd extent ends in half a tile.
        operand = _substitute_with_padding(operand, window.position, tile * 2 + pair) if is_gradient else operand
    operand_matrix, operand_axes = (
        (_transpose_matrix(OUTPUT_TRANSFORM), pairs) if is_gradient else (WEIGHT_TRANSFORM, taps)
    )
    result_matrix, result_axes = (
        (_transpose_matrix(WEIGHT_TRANSFORM), taps) if is_gradient else (OUTPUT_TRANSFORM, pairs)
    )
    for point, patch, axis in zip(points[::-1], patches[::-1], operand_axes[::-1], strict=True):
        image, operand = (
            _apply_matrix(INPUT_TRANSFORM, point, patch, image),
            _apply_matrix(operand_matrix, point, axis, operand),
        )
    scales = ((point.eq(1) | point.eq(2)).where(operand.as_operand(0.5), 1) for point in points)
    tile_axes = {window.position: tile for window, tile in zip(windows, tiles, strict=True)}
    k_axes = [tile_axes.get(axis, axis) for axis in reduction.ranges if axis not in taps]
    (result,) = ir.reduce(monoids.DOT, [image * (operand * math.prod(scales))], k_axes)
    for axis, point in zip(result_axes[::-1], points[::-1], strict=True):
        result = _apply_matrix(result_matrix, axis, point, result)

    placeholder = ir.make_node(Op.STATE, result.dtype, (ir.buffer("_", result.dtype), ir.ZERO, ir.TRUE))
    (original_result,) = (node for node in contraction.kernel.nodes if node.op is Op.PICK and node.src[0] is reduction)
    sink, in_bounds = ir.replace_nodes(contraction.kernel.sink, {original_result: placeholder}), ir.TRUE
    for window, tile, pair in () if is_gradient else zip(windows, tiles, pairs, strict=True):
        guard = ir.make_node(Op.INSIDE, BOOL, (tile * 2 + pair, window.position.extent))
        sink = ir.reindex_axes(sink, {window.position: tile * 2 + pair}, {window.position: (tile, pair)}, guard)
        in_bounds &= guard
    return ir.replace_nodes(sink, {placeholder: check_finite(result, in_bounds)})


def _substitute_with_padding(value: UOp, axis: UOp, index: UOp) -> UOp:
    in_bounds = index < axis.extent
    return in_bounds.where(ir.gated(ir.substitute_axes(value, {axis: index}), in_bounds), 0)


def _transpose_matrix(matrix: Matrix) -> Matrix:
    return tuple(zip(*matrix, strict=True))


def _apply_matrix(matrix: Matrix, row: UOp, column: UOp, value: UOp) -> UOp:
    """Return the sum over `column` of `matrix[row][column] * value`, for entries of -1, 0 and 1."""

    def is_entry_equal(expected: int) -> UOp:
        entries = (entry for matrix_row in matrix for entry in matrix_row)
        flat_index = row * len(matrix[0]) + column
        return functools.reduce(
            operator.or_, (flat_index.eq(n) for n, entry in enumerate(entries) if entry == expected)
        )

    # -0.0 is the identity of addition, so the terms of zero entries fold away.
    term = is_entry_equal(1).where(value, is_entry_equal(-1).where(-value, -0.0))
    return ir.reduce(monoids.SUM, [term], [column])[0]


def strip_transform(operand: UOp) -> UOp:
    """Return the input or weight element that `operand` is a transform of, or `operand` itself if it is none."""
    sums = ir.find_nodes(operand, Op.REDUCE)
    return sums[0].values[0].src[1] if sums else operand
