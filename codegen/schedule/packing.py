"""Stages values in the layout that a vector loop reads, and vectorizes the loops that fill those stages."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

from .. import ir
from ..analysis.accesses import find_contiguous_axis, find_dense_axes, find_loads, has_mergeable_strides
from ..analysis.kernel import KernelAnalysis, estimate_point_count, get_axis_names, get_stride_hint, is_contiguous
from ..ir import Op, UOp
from .handles import Handle, ValueReference
from .primitives import Schedule
from .winograd import strip_transform

MIN_STAGED_COST = 5  # Instructions. A costlier value is stored and reloaded instead of recomputed.
MAX_UNROLLED_VECTORS = 8  # A copy of at most this many is unrolled. It is also the width of the widest register tile.
MAX_PARALLEL_LOOPS = 3  # When all threads pack an operand together.


def vectorize_loop(schedule: Schedule, name: str, lanes: int, unrolled: bool = False) -> Schedule:
    """Vectorize axis `name` by `lanes`. With `unrolled`, also unroll the loop over vectors, as in a register tile."""
    schedule = schedule.split(name, lanes, f"{name}_lane", tail="mask" if unrolled else "peel").upcast(f"{name}_lane")
    return schedule.upcast(name, "unroll") if unrolled else schedule


def pack_value(
    schedule: Schedule,
    value: ValueReference,
    at: str | None,
    layout: Sequence[str],
    suffix: str,
    lanes: int,
    is_parallel: bool = False,
    region: bool = False,
    skewed: bool = True,
) -> Schedule:
    """Stage `value` in loop `at` with the axes `layout` innermost, using loops that read it in memory order."""
    handle = schedule.get_handle(value)
    layout = [name for name in layout if schedule.get_axis(name) in schedule.get_value(handle).free]
    schedule = schedule.stage(handle, at, layout, fresh=suffix, region=region, skewed=skewed)
    stage = schedule.get_value(handle).array
    if not stage.ranges:
        return schedule
    axes = sorted(stage.ranges, key=lambda axis: -(get_stride_hint(stage, axis) or 0))
    if sums := ir.find_nodes(stage.values[0], Op.REDUCE):
        schedule, loops = _schedule_transform(schedule, handle, axes, sums, suffix, lanes)
    else:
        schedule, loops = _schedule_copy(schedule, stage, axes, lanes)
    task_loops = list(itertools.takewhile(lambda name: not schedule.get_axis(name).extent.free, loops))[
        :MAX_PARALLEL_LOOPS
    ]
    return schedule.parallel(*task_loops) if is_parallel and task_loops else schedule


def _schedule_copy(schedule: Schedule, stage: UOp, axes: list[UOp], lanes: int) -> tuple[Schedule, list[str]]:
    """Vectorize the loops that fill `stage`, which is contiguous along the last of `axes`.

    Return the schedule and the loops that may be parallelized.
    """
    (value,) = stage.values
    source_axis = find_contiguous_axis(value, axes[::-1])
    dense_axes = find_dense_axes(value, source_axis, axes if source_axis is axes[-1] else axes[:-1])
    while source_axis is axes[-1] and not all(
        has_mergeable_strides(stage, *pair) for pair in itertools.pairwise(dense_axes)
    ):
        dense_axes.pop(0)
    is_transposed = bool(dense_axes) and axes[-1] not in dense_axes and 2 * estimate_point_count(dense_axes) >= lanes
    if len(dense_axes) > 1:
        schedule = schedule.merge(*get_axis_names(dense_axes))
        axes = [axis for axis in axes if axis not in dense_axes[1:]]
    *outer, store_loop = get_axis_names(axes)
    if not is_transposed:
        # Masks that vary by lane cost the most, so the loops in which they are invariant go inside.
        mask_loops = {axis.arg for load in find_loads(value) for axis in load.mask.free if axes[-1] in load.mask.free}
        width, outer = schedule.get_axis(store_loop).extent, sorted(outer, key=lambda name: name not in mask_loops)
        is_short = axes[-1] in dense_axes and width.op is Op.CONST and width.arg <= MAX_UNROLLED_VECTORS * lanes
        return vectorize_loop(schedule.reorder(*outer, store_loop), store_loop, lanes, is_short), outer
    load_loop = dense_axes[0].arg
    loops = [*(name for name in outer if name != load_loop), store_loop, load_loop]
    schedule = schedule.split(load_loop, lanes, f"{load_loop}_row", tail="mask")
    schedule = schedule.split(store_loop, lanes, f"{store_loop}_lane", tail="mask").reorder(*loops)
    return schedule.upcast(f"{store_loop}_lane").upcast(f"{load_loop}_row", "unroll"), loops[:-1]


def _schedule_transform(
    schedule: Schedule, staged: Handle, axes: list[UOp], sums: list[UOp], suffix: str, lanes: int
) -> tuple[Schedule, list[str]]:
    """Vectorize the loops that compute the `staged` Winograd transform, and unroll its `sums` and points.

    Return the schedule and the loops that may be parallelized.
    """
    source = strip_transform(schedule.get_value(staged).array.values[0])
    taps = [axis for node in reversed(sums) for axis in node.ranges]
    points, store_loop = [axis for axis in axes if axis not in source.free], axes[-1].arg
    loops = get_axis_names(axis for axis in axes[:-1] if axis not in points)
    if find_contiguous_axis(source, [axes[-1], *taps]) is axes[-1] or not loops:
        schedule = vectorize_loop(schedule.reorder(*loops, store_loop), store_loop, lanes)
    else:  # The source is first transposed into L1, one square tile at a time.
        inner = [f"{loops[-1]}_step", *get_axis_names(taps), f"{store_loop}_lane"]
        schedule = schedule.split(loops[-1], lanes, inner[0], tail="mask")
        schedule = schedule.split(store_loop, lanes, inner[-1], tail="mask")
        loops.insert(-1, store_loop)
        schedule = schedule.reorder(*loops, *get_axis_names(points), *inner)
        source = strip_transform(schedule.get_value(staged).array.values[0])
        schedule = pack_value(schedule, source, loops[-1], inner, f"{suffix}_source", lanes)
        schedule = schedule.upcast(inner[-1])
        loops.pop()
    for name in get_axis_names((*taps, *points)):
        schedule = schedule.upcast(name, "unroll")
    return schedule, loops


def stage_repeated_values(
    schedule: Schedule, row_axes: Iterable[UOp], at: str | None, min_cost: int, layout: Sequence[str] = ()
) -> Schedule:
    """Stage in loop `at` each value of at least `min_cost` that several passes over `row_axes` would recompute."""
    row_axes = list(row_axes)
    while values := KernelAnalysis(schedule.sink).find_recomputed_values(row_axes, min_cost):
        value_layout = [name for name in layout if schedule.get_axis(name) in values[0].free]
        schedule = schedule.stage(values[0], at, value_layout)
    return schedule


def find_transposed_loads(schedule: Schedule, row: str, lane: str) -> list[UOp]:
    """Return the loads that are contiguous along the axis `row`, and also vary along the axis `lane`."""
    row_axis, lane_axis = schedule.get_axis(row), schedule.get_axis(lane)
    loads = (node for node in schedule.nodes if node.op is Op.LOAD)
    return [load for load in loads if is_contiguous(load, row_axis) and get_stride_hint(load, lane_axis) != 0]


def stage_transposed_loads(schedule: Schedule, row: str, lane: str, at: str, lanes: int = 0) -> Schedule:
    """Stage each load that is contiguous along `row` in a tile, in loop `at`, that is contiguous along `lane`.

    If the axis `lane` is longer than a vector, `lanes` is the vector width.
    """
    for number, load in enumerate(schedule.get_handles(find_transposed_loads(schedule, row, lane))):
        suffix = f"_t{number}"
        schedule = schedule.stage(load, at, [row, lane], fresh=suffix)
        vector_name = ("lane" if lanes else lane) + suffix
        schedule = schedule.split(lane + suffix, lanes, vector_name) if lanes else schedule
        schedule = schedule.upcast(vector_name).upcast(row + suffix, "unroll")
    return schedule
