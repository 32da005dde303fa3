"""Finds sliding windows: pairs of axes that a value depends on only through `stride * position + dilation * tap`.

Adjacent windows overlap, so staging a value over that sum takes less memory and work than staging it over both axes.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from typing import NamedTuple

from .. import ir
from ..ir import ONE, TRUE, ZERO, Op, UOp, get_size_hint
from ..ir.index import get_stride, get_terms


class Window(NamedTuple):
    position: UOp
    tap: UOp
    stride: int
    dilation: int

    @property
    def input_index(self) -> UOp:
        return self.position * self.stride + self.tap * self.dilation + self.first_tap_index

    @property
    def first_tap_index(self) -> UOp:
        """The input index of the first tap. The taps of a transposed convolution run backwards."""
        return (self.tap.extent - 1) * max(-self.dilation, 0)

    @property
    def input_extent(self) -> UOp:
        return self.compute_input_extent(self.position.extent)

    def compute_input_extent(self, position_count: UOp) -> UOp:
        return (position_count - 1) * self.stride + (self.tap.extent - 1) * abs(self.dilation) + 1


def find_windows(value: UOp, positions: Iterable[UOp], taps: Iterable[UOp]) -> list[Window]:
    """Return the overlapping windows of `value` over the axes `positions` and `taps`. No axis is in two windows."""
    sums = [get_terms(node) for node in ir.find_nodes(value, Op.SUM)]
    # Divisions and symbolic strides can hide that two axes are added.
    assumed_ratios = ((1, 1), (1, -1)) if ir.find_nodes(value, Op.FLOORDIV, Op.MOD, Op.SIZE) else ()
    windows: list[Window] = []
    for tap, position in itertools.product(taps, positions):
        if any(tap is window.tap or position is window.position for window in windows):
            continue
        coefficient_pairs = (
            (coefficients[position], coefficients[tap])
            for coefficients in sums
            if position in coefficients and tap in coefficients
        )
        ratios = dict.fromkeys((a // math.gcd(a, b), b // math.gcd(a, b)) for a, b in coefficient_pairs if a > 0)
        for window in (Window(position, tap, *ratio) for ratio in (*assumed_ratios, *ratios)):
            length, width = get_size_hint(position.extent), get_size_hint(tap.extent)
            overlaps = (length - 1) * window.stride + (width - 1) * abs(window.dilation) + 1 < length * width
            if (
                overlaps
                and {position, tap} <= value.free
                and reindex_by_window(value, window, ir.axis("_", window.input_extent)) is not None
            ):
                windows.append(window)
                break
    return windows


def reindex_by_window(value: UOp, window: Window, input_axis: UOp) -> UOp | None:
    """Return `value` as a function of `input_axis`, which spans the input of `window`, or None if it is not one."""
    if 1 not in (window.stride, window.dilation) or ir.find_nodes(value, Op.CHECK):
        return None
    tail_guards = [guard for guard in ir.find_nodes(value, Op.INSIDE) if window.position in guard.free]
    if any(get_stride(guard.src[0], window.position) is not ONE for guard in tail_guards):
        return None
    unguarded = ir.replace_nodes(value, dict.fromkeys(tail_guards, TRUE))
    unit_stride_axis, zeroed_axis = (
        (window.position, window.tap) if window.stride == 1 else (window.tap, window.position)
    )
    result = ir.substitute_axes(unguarded, {unit_stride_axis: input_axis - window.first_tap_index, zeroed_axis: ZERO})
    if ir.substitute_axes(result, {input_axis: window.input_index}) is not unguarded:
        return None
    for guard in tail_guards:  # A masked tail of the positions also shortens the input range.
        start, position_count = guard.src[0] - window.position, guard.src[1]
        result = ir.gated(
            result, guard.with_src((start * window.stride + input_axis, window.compute_input_extent(position_count)))
        )
    return result
