"""Adds prefetches to the K loops of a contraction. In a real model the weights come from main memory."""

from __future__ import annotations

from collections.abc import Iterator

from ...analysis.accesses import find_loads
from ...analysis.contraction import Contraction
from ...analysis.kernel import estimate_point_count
from ...ir import Op, UOp, get_size_hint
from ...ir.index import compute_bound
from ...machine import Machine
from ..handles import ValueReference
from ..primitives import Schedule
from ..tiled_loops import TiledLoops
from ..tiling import Operand, PackingScope
from ..tuning import ScheduleOptions
from .steps import prefetch_if_profitable

PREFETCH_INTERVAL = 16  # Steps of K between two rounds of prefetches: one cache line of each row.
PREFETCH_DISTANCE_LINES = 8  # Per stream. A larger distance competes with the hardware prefetcher.
UNCACHED_KEY_BYTES = 16  # Per key and feature: float32 keys and values that need more than half of L3 are uncached.

# An access of the unscheduled kernel, its buffer or the load of its stage, the loop, and the distance in iterations.
type _Prefetch = tuple[UOp, ValueReference, str | None, int]


def prefetch_tiles(schedule: Schedule, loops: TiledLoops, k: list[str], options: ScheduleOptions) -> Schedule:
    """Prefetch the operands of later tiles, and the epilogue's accesses, during the outer ones of the loops `k`."""
    tiling, kernel = loops.tiling, loops.contraction.kernel
    step_counts = {depth: estimate_point_count(map(schedule.get_axis, k[depth:])) for depth in range(1, len(k))}
    outer_count = next((depth for depth, count in step_counts.items() if count <= PREFETCH_INTERVAL), len(k))
    tasks = [name + loops.task_suffix for name in loops.tasks]
    tile_loops = loops.add_suffix([*loops.points, *(loops.columns if tiling.is_wide else ()), loops.rows[0]])
    nest = [*tasks, *loops.k_blocks, *tile_loops, *k[:outer_count]]
    output_axes = frozenset(kernel.sink.src[0].ranges)
    outputs = [access for access in kernel.accesses if access.index.free == output_axes and not loops.k_splits]
    candidates: dict[str, list[_Prefetch]] = {
        "m": list(_generate_prefetches(schedule, loops, tiling.m, tiling.m_scope, options)),
        "n": list(_generate_prefetches(schedule, loops, tiling.n, tiling.n_scope, options)),
        "epilogue": [(access, access.array.arg, tasks[-1], 0) for access in outputs],
    }
    enabled: tuple[str, ...] = options.tuning.select_option(
        "prefetch", tuple(candidates), ("m",), ("m", "n"), ("m", "epilogue"), ()
    )
    for access, source, at, distance in (candidate for name in enabled for candidate in candidates[name]):
        size_bytes = kernel.estimate_access_bytes(access)
        if not distance:  # A tile of a fused group touches little of its output, but that buffer is still uncached.
            size_bytes = max(get_size_hint(compute_bound(access.index, True)) * access.array.dtype.itemsize, size_bytes)
        if at is not None and size_bytes >= schedule.machine.caches.l2_bytes // 8:
            schedule = prefetch_if_profitable(schedule, source, at, nest[nest.index(at) + 1 :], distance)
    return schedule


def _generate_prefetches(
    schedule: Schedule, loops: TiledLoops, operand: Operand, scope: PackingScope, options: ScheduleOptions
) -> Iterator[_Prefetch]:
    """Yield each load of `operand`, in the loop whose next iteration reads new data."""
    if scope is PackingScope.THREAD or (scope is PackingScope.SHARED and not operand.is_frozen):
        return
    is_m, is_read_in_place = operand is loops.tiling.m, scope in (PackingScope.UNPACKED, PackingScope.SHARED)
    if is_read_in_place and is_m and operand.contiguous_axis in loops.contraction.k:
        at = loops.rows[0] + loops.suffix
    elif scope is PackingScope.BLOCK or (is_read_in_place and loops.k_blocks):
        at = loops.k_blocks[0]
    else:
        at = (loops.strips if is_m else loops.panels)[-1] + loops.task_suffix
    for value, handle in zip(operand.values, loops.get_values(schedule, operand), strict=True):
        packed = handle.node
        is_prepacked = packed.op is Op.LOAD and packed.array.op is Op.STAGE and not packed.array.free
        for load in find_loads(value):  # A frozen operand is read from its stage.
            yield load, handle if is_prepacked and load.array.arg in options.frozen_buffers else load.array.arg, at, 1


def prefetch_streams(schedule: Schedule, loops: TiledLoops, k: list[str]) -> Schedule:
    """Prefetch each row of a tile whose rows are separate streams. `k` are the serial K loops."""
    (stream, row), columns, m = loops.add_suffix(loops.rows[:2]), loops.add_suffix(loops.columns), loops.tiling.m
    for load in (load for value in m.values for load in find_loads(value) if load.index.free >= m.values[0].free):
        buffer = load.array.arg
        if columns:  # The hardware prefetcher is idle while the later columns are multiplied.
            schedule = prefetch_if_profitable(schedule, buffer, row, [*columns, *k], each=[stream])
        elif k:  # The hardware prefetcher stops at each page boundary, which all streams may reach at once.
            schedule = prefetch_if_profitable(schedule, buffer, k[-1], (), PREFETCH_DISTANCE_LINES, each=[stream])
    return schedule


def has_uncached_keys(chain: Contraction, machine: Machine) -> bool:
    (key,), (feature,) = chain.k, chain.operand_groups[1].axes
    return get_size_hint(key.extent * feature.extent) * UNCACHED_KEY_BYTES > machine.caches.l3_bytes


def prefetch_key_blocks(schedule: Schedule, loops: TiledLoops) -> Schedule:
    """Prefetch a chain's next block of keys and values during the last contraction of this block."""
    chain = loops.contraction
    if loops.k_blocks and has_uncached_keys(chain, schedule.machine):
        for load in chain.kernel.accesses:
            if chain.k[0] in load.free and loops.tiling.n.axes[0] not in load.free:
                schedule = prefetch_if_profitable(schedule, load.array.arg, loops.k_blocks[0], [*loops.rows, *loops.k])
    return schedule
