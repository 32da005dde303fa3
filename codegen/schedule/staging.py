"""Computes the layout of the temporary array that holds a staged value."""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

from .. import ir
from ..analysis.kernel import get_stride_hint
from ..analysis.windows import find_windows, reindex_by_window
from ..ir import Op, UOp
from ..ir.dtype import INDEX, VOID
from ..ir.index import compute_bound, compute_offset, get_row_major_strides, multiply_indices
from ..machine import CACHE_LINE_BYTES
from .kinds import IllegalSchedule
from .legality import format_axes
from .state import ScheduleState

ALIASING_BYTES = 1024  # Rows with a multiple of this stride map to at most a quarter of the L1 cache's sets.


def build_stage(
    state: ScheduleState, value: UOp, at: str | None, layout: Sequence[str], region: bool, skewed: bool
) -> tuple[UOp, UOp]:
    """Return the STAGE node of `value` in loop `at`, and the index at which the users of `value` load it."""
    if value.dtype in (INDEX, VOID) or value.op in (Op.BUFFER, Op.STAGE, Op.PREFETCH):
        raise IllegalSchedule(f"expected a computed value, got {value!r}")
    if any(condition.op is Op.INSIDE for condition in ir.split_conjuncts(value)):
        raise IllegalSchedule("the value is the mask of a tail, which cannot be staged")
    inner_axes = state.get_inner_axes(value.free, at)
    layout_axes = [state.get_axis(name) for name in layout]
    if not set(layout_axes) <= set(inner_axes):
        raise IllegalSchedule(f"layout may name only {format_axes(inner_axes)}, got {format_axes(layout_axes)}")
    element = value
    array_axes = [axis for axis in inner_axes if axis not in layout_axes] + layout_axes
    window_indices: dict[UOp, UOp] = {}
    if region:
        element, array_axes, window_indices = _reindex_over_region(state, value, array_axes, layout_axes)
    extents = [compute_bound(axis.extent, upper=True) for axis in array_axes]
    if skewed:
        length, strides = _compute_padded_layout(extents, value.dtype.itemsize)
    else:
        length, strides = multiply_indices(extents), get_row_major_strides(extents)
    index = compute_offset(tuple(array_axes), strides)
    # Padding rows are skipped. Padding lanes are written, so that loading them needs no mask.
    guards = (
        g for g in state.find_enclosing_guards(value) if g.free <= element.free and g.free.isdisjoint(array_axes[-1:])
    )
    # In any layout, an axis is nested inside the axes that its extent depends on.
    loops = sorted(array_axes, key=lambda axis: len(axis.extent.free))
    array = ir.stage(length, index, element, loops, ir.build_conjunction(guards if layout_axes else ()))
    return array, ir.substitute_axes(index, window_indices)


def _reindex_over_region(
    state: ScheduleState, value: UOp, axes: list[UOp], layout_axes: list[UOp]
) -> tuple[UOp, list[UOp], dict[UOp, UOp]]:
    """Replace the two axes of each sliding window in `value` with one axis over the region that the window covers.

    Return the new value, its axes, and the index of each new axis in terms of the old ones. The axes are in the
    memory order of the source, with `layout_axes` last.
    """
    reduction_axes = {axis for node in state.nodes if node.op is Op.REDUCE for axis in node.ranges}
    positions = [axis for axis in axes[::-1] if axis not in reduction_axes]
    taps = [axis for axis in axes if axis in reduction_axes]
    window_indices = {}
    for window in find_windows(value, positions, taps):
        region_axis = ir.axis(window.position.arg, window.input_extent)
        window_indices[region_axis] = window.input_index
        value = cast(UOp, reindex_by_window(value, window, region_axis))
        axes = [region_axis if axis is window.position else axis for axis in axes if axis is not window.tap]
    source = max(ir.find_nodes(value, Op.LOAD), key=lambda load: len(load.free), default=None)
    strides = {axis: None if source is None else get_stride_hint(source, axis) for axis in axes}
    if None not in strides.values():
        axes = sorted(axes, key=lambda axis: (axis in layout_axes, -(strides[axis] or 0)))
    return value, axes, window_indices


def _compute_padded_layout(extents: Sequence[UOp], itemsize: int) -> tuple[UOp, tuple[UOp, ...]]:
    """Return the length and strides of an array of `extents` in which no stride is a multiple of `ALIASING_BYTES`."""
    strides = [ir.ONE]
    for extent in reversed(extents):
        length = strides[-1] * extent
        is_aliasing = length.op is Op.CONST and length.arg * itemsize % ALIASING_BYTES == 0
        strides.append(length + CACHE_LINE_BYTES // itemsize if is_aliasing else length)
    return strides[-1], tuple(reversed(strides[:-1]))
