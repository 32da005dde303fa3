"""Schedules a kernel whose vector axis is spatial. Each lane runs its windows, scans and short reductions serially."""

from __future__ import annotations

import contextlib
import math

from ...analysis.kernel import KernelAnalysis, estimate_op_cost, get_axis_names
from ...ir import Op, UOp, find_nodes, get_size_hint
from ...machine import Machine
from ..axes import estimate_iterations, move_to_end
from ..kinds import IllegalSchedule
from ..packing import MIN_STAGED_COST, stage_repeated_values, stage_transposed_loads
from ..primitives import Schedule
from .steps import (
    HIGH_BODY_COST,
    LOW_BODY_COST,
    count_divisions,
    parallelize_loops,
    prefetch_if_profitable,
    split_long_sums,
)
from .vectors import VectorKernel

PREFETCH_DISTANCE_ROWS = 8
LINES_PER_PREFETCH = 2  # Where a full row is read, because a core has few fill buffers.
TASK_ELEMENTS = 4096  # Per task of a flat loop: few enough to balance the load, and enough to amortise set-up.
MAX_UNROLLED_WINDOW = 16  # Points. Only the innermost axis of a larger window is unrolled.
MAX_UNROLLED_VECTORS = 16
REUSE_TILE_ROWS = 16  # Rows that reuse the values hoisted for one vector of columns. They fit in L1.


def schedule_elementwise(kernel: VectorKernel) -> Schedule:
    vector_axis = kernel.vector_axis
    inner = [*kernel.colliding_axes, *kernel.sort_reduction_axes(kernel.reduction_axes)]
    outer = kernel.analysis.sort_other_axes(*inner, vector_axis)
    order = dict.fromkeys(axis.arg for axis in (*outer, vector_axis, *inner) if axis is not None)
    schedule, loops = kernel.build_initial_schedule().reorder(*order), get_axis_names(outer)
    if vector_axis is None:
        schedule = _schedule_inner_reductions(kernel, schedule, None)
    elif (row_axis := kernel.find_flattening_axis(vector_axis)) is not None:
        loops = get_axis_names(move_to_end(outer, row_axis))
        schedule = _vectorize_across_rows(kernel, schedule.reorder(*loops), vector_axis, loops)
    elif (load_axis := kernel.find_first_transpose_axis(vector_axis)) is not None:
        loops = get_axis_names([*move_to_end(outer, load_axis), vector_axis])
        schedule = _vectorize_with_transpose(kernel, schedule.reorder(*loops), vector_axis, load_axis.arg)
    else:
        schedule, loops = _vectorize_along_row(kernel, schedule, vector_axis, outer)
    return schedule if kernel.is_small else parallelize_loops(schedule, loops)


def _vectorize_along_row(
    kernel: VectorKernel, schedule: Schedule, vector_axis: UOp, outer: list[UOp]
) -> tuple[Schedule, list[str]]:
    """Vectorize and unroll `vector_axis`. Return the schedule and the loops that may be parallelized."""
    analysis, machine, tuning = kernel.analysis, kernel.machine, kernel.tuning
    name, lanes = vector_axis.arg, kernel.get_lane_count(vector_axis)
    window_size = kernel.reduced_points if kernel.is_window else 0
    is_window_unrolled = 0 < window_size <= MAX_UNROLLED_WINDOW
    row_gathers = [] if is_window_unrolled else _find_row_gathers(kernel)
    interleaved_axes = {
        kernel.find_interleaved_axis(access, vector_axis)
        for access in analysis.accesses
        if access.op is Op.STORE or analysis.estimate_access_bytes(access) > machine.caches.l2_bytes
    }
    if interleaved := next((axis.arg for axis in outer if axis in interleaved_axes), ""):
        schedule, outer = schedule.upcast(interleaved, "unroll"), [axis for axis in outer if axis.arg != interleaved]
    loops, unroll_factor = get_axis_names(outer), 1
    if window_size > MAX_UNROLLED_WINDOW and len(kernel.reduction_axes) > 1 and outer and not kernel.is_multi_pass:
        # Independent accumulators hide the latency of a long sum. Adjacent rows are best, since they share loads.
        row_count = tuning.select_option("rows", 7 if get_size_hint(outer[-1].extent) % 7 == 0 else 4, 4, 7, 8)
        schedule = schedule.split(loops[-1], row_count, "row", tail="mask").upcast("row", "unroll")
    elif (reuse_axis := _find_reuse_axis(kernel, vector_axis, outer)) is not None:
        schedule = schedule.split(reuse_axis.arg, tuning.select_option("rows", REUSE_TILE_ROWS, 4, 64), "row")
        loops = get_axis_names(move_to_end(outer, reuse_axis))
        schedule = schedule.reorder(*loops, name, "row")
    elif _is_piecewise(kernel, vector_axis) and outer:
        unroll_factor = math.ceil(vector_axis.extent.arg / lanes)
    elif kernel.reduction_axes and not is_window_unrolled:
        default = 4 if kernel.body_cost <= 2 * LOW_BODY_COST else 2
        unroll_factor = tuning.select_option("copies", MAX_UNROLLED_VECTORS if row_gathers else default, 1, 2, 4, 8)
    else:
        default = 2 if kernel.body_cost <= HIGH_BODY_COST and not (window_size or interleaved) else 1
        unroll_factor = tuning.select_option("copies", default, 1, 2, 4)
    schedule = _schedule_inner_reductions(kernel, kernel.vectorize_axis(schedule, name, unroll_factor), name)
    for load in row_gathers:
        loop = next(node for node in schedule.nodes if node.op is Op.REDUCE).ranges[-1]
        lines = LINES_PER_PREFETCH if get_size_hint(vector_axis.extent) <= unroll_factor * lanes else 1
        schedule = prefetch_if_profitable(schedule, load.array.arg, loop.arg, (), PREFETCH_DISTANCE_ROWS, lines=lines)

    innermost = name
    if not kernel.is_small and estimate_iterations(schedule, loops) < machine.target_task_count:
        iterations_per_task = TASK_ELEMENTS // (lanes * unroll_factor * max(kernel.reduced_points, 1))
        if kernel.colliding_axes:  # Every task iterates over all colliding points, so there is one task per thread.
            iterations_per_task = math.ceil(get_size_hint(schedule.get_axis(name).extent) / machine.workers)
        loops.append(name)
        if iterations_per_task > 1:
            schedule, innermost = schedule.split(name, iterations_per_task, "step"), "step"
    if kernel.colliding_axes and not kernel.reduction_axes and innermost not in loops:
        schedule = schedule.reorder(*get_axis_names(kernel.colliding_axes), innermost)
    return schedule, loops


def _find_row_gathers(kernel: VectorKernel) -> list[UOp]:
    """Return the loads in a reduction that gather rows of a table larger than L2. Each stalls unless prefetched."""

    def is_row_index(load: UOp) -> bool:
        return not load.free.isdisjoint(kernel.reduction_axes) and kernel.vector_axis not in load.free

    loads = (access for access in kernel.analysis.accesses if access.op is Op.LOAD)
    large_loads = (load for load in loads if load.index.high * load.dtype.itemsize > kernel.machine.caches.l2_bytes)
    return [load for load in large_loads if any(map(is_row_index, find_nodes(load.index, Op.LOAD)))]


def _is_piecewise(kernel: VectorKernel, vector_axis: UOp) -> bool:
    """Return whether a short row selects among expressions by index. Unrolling it folds the selects."""
    extent, max_length = vector_axis.extent, MAX_UNROLLED_VECTORS * kernel.get_lane_count(vector_axis)
    if kernel.reduction_axes or extent.op is not Op.CONST or extent.arg > max_length:
        return False
    conditions = (node.src[0] for node in kernel.nodes if node.op is Op.WHERE)
    return any(condition.op is Op.LT and condition.free == {vector_axis} for condition in conditions)


def build_fallback_schedule(analysis: KernelAnalysis, machine: Machine) -> Schedule:
    """Return the fallback schedule, which vectorizes and parallelizes whichever axes legally allow it."""
    schedule = Schedule.of(analysis.sink, machine)
    spatial_axes = list(filter(analysis.is_stored_everywhere, analysis.sort_other_axes(*analysis.reduction_axes)))
    with contextlib.suppress(IllegalSchedule):
        other_names = [name for name in schedule.order if schedule.get_axis(name) not in spatial_axes]
        schedule = schedule.reorder(*get_axis_names(spatial_axes), *other_names)
    for axis in reversed([*analysis.sort_by_stride(analysis.reduction_axes), *spatial_axes]):
        with contextlib.suppress(IllegalSchedule):
            schedule = schedule.split(axis.arg, machine.lanes, "lane").upcast("lane")
            break
    with contextlib.suppress(IllegalSchedule):
        schedule = parallelize_loops(schedule, get_axis_names(spatial_axes))
    return schedule


def _vectorize_across_rows(kernel: VectorKernel, schedule: Schedule, vector_axis: UOp, loops: list[str]) -> Schedule:
    """Merge as many short rows as fill a whole number of vectors. The last of `loops` iterates over the rows."""
    row_length, lanes = vector_axis.extent.arg, kernel.max_lanes
    period = math.lcm(row_length, lanes)
    schedule = schedule.split(loops[-1], period // row_length, "copy").merge("copy", vector_axis.arg)
    schedule = schedule.split("copy", lanes, "lane").upcast("lane").upcast("copy", "unroll")
    return schedule.split(loops[-1], TASK_ELEMENTS // period, "step")


def _find_reuse_axis(kernel: VectorKernel, vector_axis: UOp, outer: list[UOp]) -> UOp | None:
    """Return an axis of `outer` in which much of a vector's work is invariant, as a channel's scale is in the pixel."""
    candidates = [axis for axis in reversed(outer) if get_size_hint(axis.extent) >= 4][:2]
    if not candidates or not kernel.has_independent_points:
        return None

    def estimate_hoisted_cost(axis: UOp) -> int:
        nodes = [node for node in kernel.nodes if vector_axis in node.free and axis not in node.free]
        return 8 * count_divisions(nodes) + sum(estimate_op_cost(node) for node in nodes if node.op is not Op.LOAD)

    def estimate_savings(axis: UOp) -> int:
        # This work can be hoisted out of a loop over the vector axis, but not out of an innermost loop over `axis`.
        unhoisted = sum(estimate_op_cost(n) for n in kernel.nodes if axis in n.free and vector_axis not in n.free)
        locality_bonus = LOW_BODY_COST if axis is candidates[0] else 0  # For the axis with the smaller stride.
        return estimate_hoisted_cost(axis) - unhoisted + locality_bonus

    axis = max(candidates, key=estimate_savings)
    is_profitable = estimate_hoisted_cost(axis) >= max(8, kernel.body_cost // 4)
    return axis if kernel.tuning.select_option("shared", is_profitable, not is_profitable) else None


def _schedule_inner_reductions(kernel: VectorKernel, schedule: Schedule, at: str | None) -> Schedule:
    """Unroll windows, stage the values that several passes use in loop `at`, and block long sums."""
    loops = get_axis_names(kernel.sort_reduction_axes(kernel.reduction_axes))
    if kernel.is_window:
        if kernel.reduced_points <= MAX_UNROLLED_WINDOW:
            for name in loops:
                schedule = schedule.upcast(name, "unroll")
            return schedule
        if schedule.get_axis(loops[-1]).extent.high <= MAX_UNROLLED_WINDOW:
            schedule = schedule.upcast(loops[-1], "unroll")
    if not kernel.reduction_axes or kernel.scans:
        return schedule
    if at is not None:
        schedule = stage_repeated_values(schedule, map(schedule.get_axis, loops), at, MIN_STAGED_COST)
    return schedule if kernel.is_window else split_long_sums(schedule, loops)


def _vectorize_with_transpose(kernel: VectorKernel, schedule: Schedule, vector_axis: UOp, load_axis: str) -> Schedule:
    """Tile `load_axis` and `vector_axis` into squares that are transposed in registers."""
    lanes = kernel.get_lane_count(vector_axis)
    schedule = schedule.tile([load_axis, vector_axis.arg], [lanes, lanes], ["row", "lane"], tail="peel")
    is_cheap = kernel.body_cost <= LOW_BODY_COST
    if kernel.tuning.select_option("unrolled", is_cheap, not is_cheap):
        return schedule.upcast("row", "unroll").upcast("lane")
    # Only the copy into the tile is unrolled, not the arithmetic.
    return stage_transposed_loads(schedule, "row", "lane", vector_axis.arg).upcast("lane")
