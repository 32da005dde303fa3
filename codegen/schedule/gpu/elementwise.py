"""The elementwise GPU schedule: each thread computes a few outputs, and runs any other loops serially.

It is efficient for kernels with no reduction or a small window, and is legal for every kernel.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from ...analysis.kernel import KernelAnalysis, estimate_op_cost, estimate_point_count, get_axis_names, get_stride_hint
from ...ir import Op, UOp, get_size_hint
from ..axes import get_extent_hint, merge_axes, round_down_pow2, round_up_pow2
from ..primitives import Schedule
from .steps import (
    BLOCK_THREADS,
    BlockTiling,
    choose_vector_width,
    count_loaded_bytes,
    tile_grid_axis,
    tile_reduction_axis,
)
from .transposes import schedule_tiled_transpose

MAX_UNROLLED_WINDOW = 16  # Inner loops with at most this many iterations in total are unrolled.
MAX_UNROLL_FACTOR = 224  # Per statement and thread. More cost registers and compile time.
BYTES_IN_FLIGHT = 32  # Loaded by a thread before it stalls, when register pressure is low.
MAX_LOADS_IN_FLIGHT = 8
MAX_STORE_BYTES = 32  # Consecutive bytes per thread. Beyond one sector, stores no longer coalesce.
MIN_COARSENING_SAVINGS = 16  # Instructions that outputs must have in common to go to one thread.
COARSENING_FACTORS = (8, 7, 4, 5, 3)  # The first that leaves few threads idle is used.
MIN_COALESCED_BYTES = 256  # Bytes. A contiguous range this long wastes little at its ends.


def schedule_elementwise(schedule: Schedule, spatial_axes: Sequence[UOp], serial_axes: Sequence[UOp]) -> Schedule:
    """Distribute `spatial_axes`, which are neither reduced nor scanned, over threads. `serial_axes` stay loops."""
    analysis = KernelAnalysis(schedule.sink)
    independent = [axis for axis in spatial_axes if not axis.extent.free and analysis.is_stored_everywhere(axis)]
    largest_store = max(schedule.sink.src, key=analysis.estimate_access_bytes)
    if all(get_stride_hint(largest_store, axis) for axis in independent):
        independent.sort(key=lambda axis: -abs(get_stride_hint(largest_store, axis) or 0))
    inner = [axis for axis in schedule.sort_axes(analysis.axes) if axis not in independent]
    # Loop bounds must be uniform within a block, so an axis that a bound depends on goes to the grid.
    grid_axes = [axis for axis in independent if any(axis in other.extent.free for other in inner)]
    thread_axes = [axis for axis in independent if axis not in grid_axes]
    schedule = schedule.reorder(*get_axis_names((*grid_axes, *thread_axes, *inner)))
    if thread_axes and not inner and (transposed := schedule_tiled_transpose(schedule, thread_axes)):
        return transposed

    window = _select_unrolled_axes(inner, serial_axes)
    has_inner_loop = bool(inner) and not window
    coarsened: list[UOp] = []
    if not has_inner_loop:
        schedule, thread_axes, coarsened = _coarsen_threads(schedule, thread_axes, window)
    schedule = merge_axes(schedule, thread_axes)
    if grid_axes:
        schedule = schedule.parallel(*get_axis_names(grid_axes))
    if thread_axes:
        name = thread_axes[0].arg
        tiling = _choose_output_tiling(schedule, name, [*coarsened, *window], has_inner_loop)
        schedule = tile_grid_axis(schedule, name, tiling)
    for axis in reversed((*coarsened, *window)):
        schedule = schedule.upcast(axis.arg, "unroll")
    if has_inner_loop and inner[-1] not in serial_axes and inner[-1] in analysis.reduction_axes:
        schedule = tile_reduction_axis(schedule, inner[-1].arg, BlockTiling(MAX_LOADS_IN_FLIGHT // 2))
    return schedule


def _select_unrolled_axes(inner_axes: Sequence[UOp], serial_axes: Sequence[UOp]) -> list[UOp]:
    """Return the longest suffix of `inner_axes` that is small enough to unroll."""
    unrolled: list[UOp] = []
    for axis in reversed(inner_axes):
        is_short = axis.extent.op is Op.CONST and estimate_point_count([axis, *unrolled]) <= MAX_UNROLLED_WINDOW
        if not is_short or axis in serial_axes:
            break
        unrolled.insert(0, axis)
    return unrolled


def _coarsen_threads(
    schedule: Schedule, thread_axes: list[UOp], window: list[UOp]
) -> tuple[Schedule, list[UOp], list[UOp]]:
    """Give each thread several points of the outer axis that has the most invariant work: weights, indices or masks.

    Return the schedule, the new `thread_axes`, and a list with the axis to unroll, if there is one.
    """
    analysis = KernelAnalysis(schedule.sink)

    def has_overlapping_windows(axis: UOp) -> bool:
        for load, tap in itertools.product(analysis.accesses, window):
            axis_stride, tap_stride = get_stride_hint(load, axis), get_stride_hint(load, tap)
            if (
                axis_stride
                and tap_stride
                and axis_stride % tap_stride == 0
                and 0 < axis_stride // tap_stride <= tap.high
            ):
                return True
        return False

    def estimate_node_cost(node: UOp) -> float:
        min_cost = 1 if node.op in (Op.LT, Op.FLOORDIV, Op.MIN, Op.MAX) else 0
        # The lanes of a thread already share a value that is invariant in the innermost axis.
        reuse = 1 if thread_axes[-1] in node.free else 2
        return max(estimate_op_cost(node), min_cost) * estimate_point_count(node.free.intersection(window)) / reuse

    def estimate_savings(axis: UOp) -> float:
        invariant = [node for node in analysis.nodes if node.free and axis not in node.free]
        shared_loads = 2 * estimate_point_count(window) if has_overlapping_windows(axis) else 0
        return sum(map(estimate_node_cost, invariant)) + shared_loads

    static_axes = (axis for axis in thread_axes[-2::-1] if axis.extent.op is Op.CONST)
    candidates = (axis for axis in static_axes if axis.extent.arg >= min(COARSENING_FACTORS))
    axis = max(candidates, key=estimate_savings, default=None)
    has_few_threads = estimate_point_count(thread_axes) < 4 * schedule.machine.resident_threads
    if axis is None or has_few_threads or estimate_savings(axis) < MIN_COARSENING_SAVINGS:
        return schedule, thread_axes, []
    extent, index, is_overlapping = axis.extent.arg, thread_axes.index(axis), has_overlapping_windows(axis)
    # Wide vector accesses leave few registers for coarsening.
    is_vectorized = not is_overlapping and get_size_hint(thread_axes[-1].extent) % max(COARSENING_FACTORS) == 0
    allowed_factors = [2] if is_vectorized else [factor for factor in COARSENING_FACTORS if factor <= extent]
    factor = next((factor for factor in allowed_factors if -extent % factor * 8 <= extent), allowed_factors[-1])
    if is_overlapping or 2 * estimate_point_count(thread_axes[index + 1 :]) >= MIN_COALESCED_BYTES:
        schedule = schedule.split(axis.arg, factor, "sharer", tail="mask")
        thread_axis, unrolled_axis = schedule.get_axis(axis.arg), schedule.get_axis("sharer")
    else:  # A thread's points are strided, so that the accesses of adjacent threads still coalesce.
        schedule = schedule.split(axis.arg, math.ceil(extent / factor), "rest", tail="mask")
        thread_axis, unrolled_axis = schedule.get_axis("rest"), schedule.get_axis(axis.arg)
    return schedule, [*thread_axes[:index], thread_axis, *thread_axes[index + 1 :]], [unrolled_axis]


def _choose_output_tiling(schedule: Schedule, name: str, unrolled_axes: list[UOp], has_inner_loop: bool) -> BlockTiling:
    output_count, window_size = get_extent_hint(schedule, name), max(estimate_point_count(unrolled_axes), 1)
    axis, machine = schedule.get_axis(name), schedule.machine
    is_static = axis.extent.op is Op.CONST
    store_bytes = max(abs(get_stride_hint(s, axis) or 1) * s.array.dtype.itemsize for s in schedule.sink.src)
    points_per_thread = output_count // machine.latency_bound_threads if is_static else output_count
    max_lanes = min(MAX_UNROLL_FACTOR // window_size, points_per_thread, MAX_STORE_BYTES // store_bytes)
    lanes = choose_vector_width(schedule, name, max(max_lanes, 1), unrolled_axes)
    max_unroll = min(
        BYTES_IN_FLIGHT // (lanes * window_size * count_loaded_bytes(schedule, name)),
        max(MAX_LOADS_IN_FLIGHT // lanes, 2),
        output_count // (lanes * machine.resident_threads),
    )
    threads = round_up_pow2(math.ceil(output_count / lanes)) if is_static else BLOCK_THREADS
    max_threads = BLOCK_THREADS if output_count > lanes * machine.latency_bound_threads else BLOCK_THREADS // 2
    return BlockTiling(1 if has_inner_loop else round_down_pow2(max_unroll), min(threads, max_threads), lanes)
