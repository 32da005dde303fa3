"""Sequences of schedule primitives that the CPU heuristics share."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from ...analysis.kernel import estimate_iteration_cost, estimate_point_count
from ...ir import Op, UOp, get_size_hint, toposort
from ..handles import ValueReference
from ..kinds import AxisKind, IllegalSchedule
from ..primitives import Schedule

# Costs are in instructions.
LOW_BODY_COST = 12  # A cheaper loop body is bound by latency and overhead, and is unrolled further.
HIGH_BODY_COST = 100  # Unrolling a costlier body takes compile time and registers, for little overlap.
SUM_BLOCK_SIZE = 32  # Additions per float32 accumulator. More would round worse than eager's cascade sum.
WORK_PER_DIVISION = 200  # The cost of an iteration in which one division in an address is negligible.


def find_new_nodes(before: Schedule, after: Schedule) -> list[UOp]:
    return [node for node in after.nodes if node not in before.revision.numbers]


def count_divisions(nodes: Iterable[UOp]) -> int:
    """Count the index divisions in `nodes`. A quotient and its remainder are one, and a power of two is a shift."""
    divisions = {node.src for node in nodes if node.op in (Op.FLOORDIV, Op.MOD)}
    return sum(get_size_hint(divisor).bit_count() > 1 for _, divisor in divisions)


def parallelize_loops(schedule: Schedule, loops: Sequence[str]) -> Schedule:
    """Parallelize the shortest prefix of `loops` that yields enough tasks for the workers."""
    parallel_loops, task_count = [], 1
    for name in loops:
        if task_count >= schedule.machine.target_task_count or schedule.get_axis(name).extent.free:
            break
        parallel_loops.append(name)
        task_count *= get_size_hint(schedule.get_axis(name).extent)
    return schedule.parallel(*parallel_loops) if parallel_loops else schedule


def split_long_sums(schedule: Schedule, loops: Sequence[str]) -> Schedule:
    """Split long float sums over `loops` into short blocks, whose results are accumulated in float64."""
    sums = (node for node in schedule.nodes if node.op is Op.REDUCE and node.arg.accumulates_error)
    if not any(node.values[0].dtype.is_float for node in sums):
        return schedule
    addition_count = 1
    for depth, name in reversed(list(enumerate(loops))):
        max_extent = schedule.get_axis(name).extent.high
        if addition_count * max_extent > SUM_BLOCK_SIZE:
            if (factor := SUM_BLOCK_SIZE // addition_count) > 1:
                schedule = schedule.split(name, factor, "addend")
            return schedule.rfactor(*loops[: depth + 1], wide=True)
        addition_count *= max_extent
    return schedule


def prefetch_if_profitable(
    schedule: Schedule, buffer: ValueReference, at: str, during: Sequence[str], ahead: int = 1, **options: Any
) -> Schedule:
    """Apply `Schedule.prefetch`, unless the access is irregular or its address costs more than the stall."""
    try:
        result = schedule.prefetch(buffer, at, during, ahead, **options)
    except IllegalSchedule:
        return schedule
    new_nodes, loop = find_new_nodes(schedule, result), schedule.get_axis(during[-1] if during else at)
    reduction = next((node for node in new_nodes if node.op is Op.REDUCE), None)
    if reduction is None:
        return schedule
    reduction_axes = reduction.free.union(reduction.ranges)
    scalar_axes = (axis for axis in reduction_axes if schedule.get_kind(axis) is not AxisKind.VECTOR)
    point_count = estimate_point_count(schedule.get_inner_axes(scalar_axes, loop.arg))
    iteration_cost = point_count * estimate_iteration_cost(reduction.values[0], loop)
    address_nodes = toposort(*(node.index for node in new_nodes if node.op is Op.PREFETCH))
    division_count = count_divisions(node for node in address_nodes if loop in node.free)
    return result if division_count * WORK_PER_DIVISION <= iteration_cost else schedule
