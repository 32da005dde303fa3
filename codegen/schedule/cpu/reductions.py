"""CPU schedules for long reductions: over the vector axis (rows), over other axes (columns), or both in one pass."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ...analysis.kernel import (
    MATH_FUNCTION_COST,
    estimate_iteration_cost,
    estimate_op_cost,
    estimate_point_count,
    get_axis_names,
    has_dependent_extents,
    has_static_extents,
)
from ...ir import Op, UOp, get_size_hint
from ..axes import estimate_iterations, merge_axes, move_to_end, round_down_pow2, round_up_pow2
from ..packing import MIN_STAGED_COST, stage_repeated_values, stage_transposed_loads
from ..primitives import Schedule
from .steps import (
    HIGH_BODY_COST,
    LOW_BODY_COST,
    SUM_BLOCK_SIZE,
    parallelize_loops,
    prefetch_if_profitable,
    split_long_sums,
)
from .vectors import VectorKernel

SPLIT_TASK_ELEMENTS = 1 << 14  # Per task of a split reduction, in which each task also stores a result.
MAX_SCAN_TASKS = 256  # Each task of a split scan combines the totals of all earlier tasks.
REGISTER_ROW_VECTORS = 4  # A row this short is fully unrolled, so that it stays in registers.
MEDIUM_ROW_VECTORS = 16  # The latency at the end of each pass over a row equals about this many vectors.
LONG_ROW_VECTORS = 32  # Further unrolling of the passes over a shorter row only lengthens their tails.
# In columns per task. The accumulators of a panel fit in L1.
MAX_PANEL_WIDTH, MIN_PANEL_WIDTH = 2048, 128
MIN_ROWS_PER_THREAD = 64  # With fewer, the partial sums would be a large share of a thread's traffic.
MIN_PREFETCH_BYTES = 1 << 20  # A smaller buffer is probably in the core's private cache.
MIN_UNCACHED_BYTES = 1 << 24  # A larger buffer comes from main memory, so even a cheap pass prefetches it.


def schedule_row_reduction(kernel: VectorKernel) -> Schedule:
    """Schedule a kernel whose vector axis is reduced or scanned."""
    analysis, vector_axis, tuning = kernel.analysis, kernel.vector_axis, kernel.tuning
    assert vector_axis is not None
    lanes = kernel.get_lane_count(vector_axis)
    reduction_axes = next(node.ranges for node in analysis.combining_ops if vector_axis in node.ranges)
    load_axis = kernel.find_first_transpose_axis(vector_axis)
    row_axes = move_to_end(analysis.sort_other_axes(*reduction_axes), load_axis)
    outer = get_axis_names(row_axes)
    inner = [axis.arg for axis in kernel.sort_reduction_axes(reduction_axes) if axis is not vector_axis]
    inner.append(vector_axis.arg)
    schedule = kernel.build_initial_schedule().reorder(*outer, *inner)
    task_loops, row_loop = outer, outer[-1] if outer else None
    if load_axis is not None:  # Stage as many strided rows as a vector has lanes, so that every pass is contiguous.
        schedule, row_loop = schedule.split(load_axis.arg, lanes, "strip", tail="mask"), "strip"
        schedule = stage_transposed_loads(schedule, "strip", vector_axis.arg, load_axis.arg, lanes)
    elif any(axis in kernel.reduction_axes for axis in row_axes):  # Column reductions share the pass over the rows.
        schedule = merge_axes(schedule, row_axes)
        schedule, task_loops, row_loop = _split_rows_among_tasks(kernel, schedule, outer[0]), outer[:1], "term"
    elif _has_too_few_rows(kernel, row_axes, reduction_axes):
        schedule = _split_reduction(kernel, schedule, inner)
        task_loops, inner = [*outer, inner[0]], ["part", *inner[1:]]

    fits_in_registers = schedule.get_axis(inner[-1]).extent.high <= REGISTER_ROW_VECTORS * lanes and len(inner) == 1
    pass_count = max(analysis.reduction_depth[analysis.sink], 1)
    is_streaming = estimate_point_count(reduction_axes) >= SPLIT_TASK_ELEMENTS and not kernel.is_multi_pass
    max_body_cost = HIGH_BODY_COST if is_streaming else 2 * LOW_BODY_COST * pass_count
    is_cheap = kernel.body_cost <= max_body_cost and not kernel.scans
    is_cheap = is_cheap and (pass_count == 1 or estimate_point_count(reduction_axes) >= LONG_ROW_VECTORS * lanes)
    vector_count = math.ceil(get_size_hint(schedule.get_axis(inner[-1]).extent) / lanes)
    row_unroll = 1
    if task_loops is outer and row_loop and not (kernel.is_small or kernel.scans) and len(inner) == 1:
        # A short row is one dependency chain, so several rows are interleaved to hide its latency.
        if fits_in_registers and vector_count <= 2:
            row_unroll = 8
        elif vector_count <= MEDIUM_ROW_VECTORS * pass_count:
            row_unroll = 2
        row_unroll = tuning.select_option("rows", row_unroll, 1, 2, 4, 8)
    unroll_factor = REGISTER_ROW_VECTORS
    if not fits_in_registers:
        unroll_factor = (REGISTER_ROW_VECTORS if is_cheap else 2) // min(row_unroll, 2)
    schedule = kernel.vectorize_axis(schedule, inner[-1], tuning.select_option("copies", unroll_factor, 1, 2, 4, 8))
    if row_loop and row_unroll > 1:
        schedule = schedule.split(row_loop, row_unroll, "row", tail="mask").upcast("row", "unroll")
    if not fits_in_registers:
        if len(task_loops) <= len(outer) or not outer:  # Tasks that split one of several rows cannot share a stage.
            pass_axes = map(schedule.get_axis, (*inner, "lane"))
            schedule = stage_repeated_values(schedule, pass_axes, row_loop, MIN_STAGED_COST)
        if row_loop and kernel.is_multi_pass:
            schedule = _prefetch_next_row(kernel, schedule, row_loop, inner)
        schedule = schedule if kernel.scans else split_long_sums(schedule, inner)
    elif row_unroll > 1 and schedule.get_axis(inner[-1]).extent.op is Op.CONST:
        schedule = schedule.upcast(inner[-1], "unroll")
    return schedule if kernel.is_small else parallelize_loops(schedule, task_loops)


def has_long_columns(kernel: VectorKernel) -> bool:
    return (
        kernel.vector_axis is not None
        and kernel.reduced_points >= 4 * SUM_BLOCK_SIZE
        and not (kernel.is_small or kernel.scans or kernel.is_multi_pass or kernel.colliding_axes)
        and len({node.ranges for node in kernel.analysis.combining_ops}) == 1
        and not has_dependent_extents(kernel.reduction_axes)
    )


def schedule_column_reduction(kernel: VectorKernel) -> Schedule:
    """Schedule a long reduction whose vector axis is spatial: rows are added into an array of accumulators."""
    analysis, vector_axis, machine = kernel.analysis, kernel.vector_axis, kernel.machine
    assert vector_axis is not None
    row_axes = analysis.sort_by_stride(kernel.reduction_axes)
    row_loops, task_loops = get_axis_names(row_axes), get_axis_names(analysis.sort_other_axes(*row_axes, vector_axis))
    fits_in_registers = vector_axis.extent.high <= REGISTER_ROW_VECTORS * kernel.get_lane_count(vector_axis)
    term_cost = sum(estimate_op_cost(node) for node in analysis.nodes if not node.free.isdisjoint(row_axes))
    row_unroll = 1
    if term_cost <= LOW_BODY_COST:
        row_unroll = 8
    elif term_cost <= 3 * LOW_BODY_COST:
        row_unroll = 4
    row_unroll = kernel.tuning.select_option("rows", row_unroll, 1, 4, 8)
    column_loop, column_count = vector_axis.arg, get_size_hint(vector_axis.extent)
    schedule = kernel.build_initial_schedule().reorder(*task_loops, *row_loops, column_loop)
    panel_count, task_count = math.ceil(column_count / MAX_PANEL_WIDTH), estimate_iterations(schedule, task_loops)
    min_task_count = machine.target_task_count
    if task_count < min_task_count and kernel.reduced_points < MIN_ROWS_PER_THREAD * machine.workers:
        # There are too few rows to parallelize, so the columns are split further.
        panel_count = max(panel_count, min(min_task_count // task_count, column_count // MIN_PANEL_WIDTH))
    if panel_count > 1 and not fits_in_registers:
        width = round_down_pow2(column_count // panel_count)
        schedule = schedule.split(column_loop, width, "column", tail="mask").reorder(column_loop, *row_loops, "column")
        task_loops, column_loop, min_task_count = [*task_loops, column_loop], "column", 2 * machine.workers
    schedule = merge_axes(schedule, row_axes)
    row_loop = row_loops[0]
    if estimate_iterations(schedule, task_loops) < min_task_count:
        schedule = _split_rows_among_tasks(kernel, schedule, row_loop, row_unroll)
        task_loops.append(row_loop)
    else:
        schedule = schedule.split(row_loop, SUM_BLOCK_SIZE // 2 * row_unroll, "term").rfactor(row_loop, wide=True)
    if row_unroll > 1:
        schedule = schedule.split("term", row_unroll, "row").rfactor("term").upcast("row", "unroll")
    schedule = kernel.vectorize_axis(schedule, column_loop, REGISTER_ROW_VECTORS if fits_in_registers else 1)
    if fits_in_registers:
        schedule = schedule.upcast(vector_axis.arg, "unroll")
    return schedule.parallel(*task_loops)


def _has_too_few_rows(kernel: VectorKernel, row_axes: Sequence[UOp], reduction_axes: Sequence[UOp]) -> bool:
    """Return whether each row must be split among the threads."""
    row_count, machine = estimate_point_count(row_axes), kernel.machine
    may_be_long = not row_axes and not has_static_extents(reduction_axes)
    is_long = estimate_point_count(reduction_axes) > 2 * SPLIT_TASK_ELEMENTS or may_be_long
    is_unbalanced = row_count < machine.target_task_count and row_count % machine.workers != 0
    return is_long and is_unbalanced and not kernel.is_multi_pass and not has_dependent_extents(reduction_axes)


def _split_reduction(kernel: VectorKernel, schedule: Schedule, loops: list[str]) -> Schedule:
    """Split the outermost of the reduction `loops` into tasks that each store a partial result."""
    outermost = loops[0]
    chunk_size = max(SPLIT_TASK_ELEMENTS // max(estimate_iterations(schedule, loops[1:]), 1), 1)
    if kernel.scans:
        extent = get_size_hint(schedule.get_axis(outermost).extent)
        chunk_size = max(chunk_size, round_up_pow2(extent // MAX_SCAN_TASKS + 1))
    return schedule.split(outermost, chunk_size, "part").rfactor(outermost, wide=True, partials="task_part")


def _split_rows_among_tasks(kernel: VectorKernel, schedule: Schedule, name: str, row_unroll: int = 1) -> Schedule:
    """Split the reduced rows `name` into tasks, each with private accumulators for all the columns."""
    row_count, threads = get_size_hint(schedule.get_axis(name).extent), kernel.machine.workers
    block_size = min(SUM_BLOCK_SIZE // 2 * row_unroll, round_down_pow2(row_count // threads))
    task_count = threads * kernel.tuning.select_option("tasks", 4, 1, 16)
    schedule = schedule.split(name, block_size * max(row_count // (block_size * task_count), 1), "block")
    schedule = schedule.rfactor(name, wide=True, partials="task_part")
    return schedule.split("block", block_size, "term").rfactor("block", wide=True)


def _prefetch_next_row(kernel: VectorKernel, schedule: Schedule, row_loop: str, loops: list[str]) -> Schedule:
    """Prefetch the next row during a pass over `loops` that runs from the cache, when memory would be idle."""
    analysis, vector_axis = kernel.analysis, kernel.vector_axis
    assert vector_axis is not None
    has_costly_pass = any(
        estimate_iteration_cost(node.values[0], vector_axis) >= MATH_FUNCTION_COST for node in analysis.combining_ops
    )
    min_bytes = MIN_PREFETCH_BYTES if has_costly_pass else MIN_UNCACHED_BYTES
    both, loads_only, stores_only = (Op.LOAD, Op.STORE), (Op.LOAD,), (Op.STORE,)
    default = both if has_costly_pass else loads_only
    prefetched_ops = kernel.tuning.select_option("prefetch", default, both, loads_only, stores_only, ())
    for access in analysis.accesses:
        if access.op in prefetched_ops and analysis.estimate_access_bytes(access) >= min_bytes:
            distance = 1 if access.op is Op.LOAD else 0
            schedule = prefetch_if_profitable(schedule, access.array.arg, row_loop, loops, distance)
    return schedule
