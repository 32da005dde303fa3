"""Refines the K loops of a register tile on a CPU: vectors along K, quantised operands, and the lengths of sums."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence

from ... import ir
from ...analysis.accesses import find_contiguous_axis, find_loads
from ...analysis.contraction import Contraction
from ...analysis.kernel import KernelAnalysis, get_axis_names, sort_by_name
from ...ir import Op, UOp, get_size_hint, monoids
from ...ir.index import divide_exactly
from ...machine import CACHE_LINE_BYTES
from ..kinds import IllegalSchedule
from ..packing import pack_value, vectorize_loop
from ..primitives import Schedule
from ..quantised import walk_dequantisation
from ..tiled_loops import TiledLoops
from ..tiling import PackingScope, Tiling
from ..tuning import ScheduleOptions
from .prefetches import PREFETCH_INTERVAL, prefetch_key_blocks, prefetch_streams, prefetch_tiles
from .quantised import find_group_axes, find_int8_buffer, has_half_precision_results
from .steps import find_new_nodes
from .tiles import K_SUM_BLOCK_SIZE

# A BLAS spreads the sum of a vector-matrix product over several accumulators, so its error is lower than a matmul's.
MAX_GEMV_ROWS, GEMV_SUM_BLOCK_SIZE = 4, 64
# Keys per accumulator. The weights are positive, so their sum's rounding error grows with its length, and the backward
# pass multiplies that error by the mean of the values. Eager spreads the same sum over a vector's lanes.
MIN_SUMMED_KEYS, MAX_SUMMED_KEYS = 16, 64


def find_group_loops(tiling: Tiling, contraction: Contraction) -> list[str]:
    """Return the K loops of one quantisation group, if the register tile can scale each group after its sum."""
    operand, scope = (tiling.m, tiling.m_scope) if tiling.is_k_vectorized else (tiling.n, tiling.n_scope)
    is_converted_in_tile = scope in (PackingScope.UNPACKED, PackingScope.INT4)
    if not is_converted_in_tile or tiling.k_block_size or tiling.k_split_size or tiling.producers:
        return []
    return get_axis_names(find_group_axes(contraction, operand))


def refine_k_loops(
    schedule: Schedule, loops: TiledLoops, group: list[str], options: ScheduleOptions | None
) -> Schedule:
    """Complete the register tile of `loops`, with scales factored out of the loops `group`.

    Without `options`, there are no prefetches.
    """
    tiling, k = loops.tiling, loops.sort_k_loops()
    if tiling.producers:
        key_count = get_size_hint(loops.contraction.k[0].extent)
        schedule = _split_long_sum(schedule, k, min(max(key_count // 4, MIN_SUMMED_KEYS), MAX_SUMMED_KEYS))
        return prefetch_key_blocks(schedule, loops)
    if tiling.is_k_vectorized:
        schedule = _vectorize_k(schedule, loops, group, options)
    elif tiling.n_scope is PackingScope.INT4:
        schedule = _factor_out_scales(_pack_int4_operands(schedule, loops), loops, group, k)
    elif group:
        schedule = _factor_out_scales(schedule, loops, group, k)
    elif not tiling.is_multi_stream:  # Its blocks of K are already short sums.
        if get_size_hint(schedule.get_axis(k[-1]).extent) > PREFETCH_INTERVAL:
            schedule, k = schedule.split(k[-1], PREFETCH_INTERVAL, "burst"), [*k, "burst"]
        if options and loops.rows:
            schedule = prefetch_tiles(schedule, loops, k, options)
        # With Winograd, only the depth of a 3-D window is this short.
        is_unrolled = loops.points and len(k) > 1 and schedule.get_axis(k[-1]).extent.high <= 3
        is_gemv = get_size_hint(tiling.m.extent) <= MAX_GEMV_ROWS
        schedule = _split_long_sum(schedule, k, GEMV_SUM_BLOCK_SIZE if is_gemv else K_SUM_BLOCK_SIZE)
        schedule = schedule.upcast(k[-1], "unroll") if is_unrolled else schedule
    return _stage_operand_sums(schedule, loops)


def _vectorize_k(schedule: Schedule, loops: TiledLoops, group: list[str], options: ScheduleOptions | None) -> Schedule:
    """Make each accumulator of the tile a vector of partial sums along K."""
    tiling, k = loops.tiling, loops.sort_k_loops()
    row = loops.rows[1 if tiling.has_row_streams else 0] + loops.suffix
    if 0 < len(group) < len(k):
        schedule = _stage_scales(schedule, loops, group, row)
    if tiling.has_row_streams:
        schedule = schedule.upcast(loops.rows[0] + loops.suffix, "unroll")
    for column in loops.add_suffix(loops.columns):
        schedule = schedule.split(column, tiling.tile.vectors, "tile_column").upcast("tile_column", "unroll")
    schedule, serial_loops = vectorize_loop(schedule, k[-1], loops.lanes), k
    vector_count = schedule.get_axis(k[-1]).extent
    vectors_per_line = int(CACHE_LINE_BYTES / schedule.machine.vector_bytes / tiling.m.density)
    vectors_per_line = min(vectors_per_line, schedule.machine.max_unroll_factor // math.prod(tiling.tile))
    can_prefetch = tiling.has_row_streams and options is not None
    if len(k) > 1 and vector_count.op is Op.CONST and vector_count.arg <= vectors_per_line:
        schedule, serial_loops = schedule.upcast(k[-1], "unroll"), k[:-1]
    elif can_prefetch and vectors_per_line > 1 and divide_exactly(vector_count, ir.const(vectors_per_line)) is not None:
        schedule = schedule.split(k[-1], vectors_per_line, "in_line").upcast("in_line", "unroll")
    serial_axes = [schedule.get_axis_handle(name) for name in serial_loops]
    schedule = _factor_out_scales(schedule, loops, group, serial_loops)
    if can_prefetch and options and options.tuning.select_option("prefetch", True, False) and not group:
        return prefetch_streams(schedule, loops, schedule.get_loops(*serial_axes))
    return schedule


def _split_long_sum(schedule: Schedule, loops: Sequence[str], block_length: int) -> Schedule:
    """Sum a long K in blocks of about `block_length` steps. `loops` are K's, outermost first."""
    if not any(node.values[0].dtype.is_float for node in KernelAnalysis(schedule.sink).contractions):
        return schedule
    inner_steps = 1
    for index, name in reversed(list(enumerate(loops))):
        extent = schedule.get_axis(name).extent
        if inner_steps * extent.high > 1.5 * block_length:
            factor = max(block_length // inner_steps, 1)
            if extent.op is Op.CONST:
                factor = math.ceil(extent.arg / math.ceil(extent.arg / factor))
            schedule = schedule.split(name, factor, f"{name}_step") if factor > 1 else schedule
            return schedule.rfactor(*loops[: index + 1])
        inner_steps *= extent.high
    # In a transposed convolution, eager sums the channels of each tap separately, which matters with a 3-D window.
    return schedule.rfactor(loops[0]) if len(loops) > 3 and inner_steps > K_SUM_BLOCK_SIZE / 4 else schedule


def _factor_out_scales(schedule: Schedule, loops: TiledLoops, group: list[str], serial_loops: list[str]) -> Schedule:
    """Sum each group of a quantised operand separately, and scale it once. `serial_loops` are those of K."""
    outer = [name for name in loops.sort_k_loops() if name not in group] if group else []
    schedule = schedule.rfactor(*outer) if outer else schedule
    inner = [name for name in serial_loops if name not in outer]
    schedule = _split_long_sum(schedule, inner, K_SUM_BLOCK_SIZE) if inner else schedule
    if group or loops.tiling.n_scope is PackingScope.INT4:
        with contextlib.suppress(IllegalSchedule):  # An offset that is added after the scale keeps it in the sum.
            return schedule.factor_out(has_half_precision_results(loops.contraction))
    return schedule


def _stage_scales(schedule: Schedule, loops: TiledLoops, group: list[str], row: str) -> Schedule:
    """Convert the scales of M in loop `row` one vector at a time, so that each group only has to load its scale."""
    group_axes, group_loop = [schedule.get_axis(name) for name in group], loops.k[-len(group) - 1]
    values = loops.get_values(schedule, loops.tiling.m)
    scales = (scale for value in values for _, scale in walk_dequantisation(value.node, group_axes))
    for number, handle in enumerate(schedule.get_handles(scale for scale in scales if scale is not None)):
        scale = schedule.get_value(handle)
        if scale.op is not Op.LOAD and schedule.get_axis(group_loop) in scale.free:
            schedule = pack_value(schedule, handle, row, [group_loop], f"_scale{number}", loops.lanes)
    return schedule


def _pack_int4_operands(schedule: Schedule, loops: TiledLoops) -> Schedule:
    """Pack int4 weights and their scales. That happens only once, so the packing loops are not vectorized."""
    weights, k, (column,) = loops.tiling.n.values, loops.sort_k_loops(), loops.add_suffix(loops.columns)
    buffers, lane = [find_int8_buffer(value, loops.contraction.k) for value in weights], f"{column}_lane"
    for buffer in filter(None, buffers):
        repacked = schedule.pack_nibbles(buffer, column)
        word = next(node for node in find_new_nodes(schedule, repacked) if node.op is Op.PICK)
        schedule = _pack_frozen_value(repacked, word, [*k, lane], f"_{buffer}")
    for name in dict.fromkeys(load.array.arg for value in weights for load in find_loads(value)):
        loads = [node for node in schedule.nodes if node.op is Op.LOAD and node.array.arg == name]
        if name not in buffers and len(loads) == 1 and schedule.get_axis(lane) in loads[0].free:
            schedule = _pack_frozen_value(schedule, loads[0], [*k, column, lane], f"_{name}")
    return schedule


def _pack_frozen_value(schedule: Schedule, value: UOp, layout: Sequence[str], suffix: str) -> Schedule:
    layout = [name for name in layout if schedule.get_axis(name) in value.free]
    task_loops = [axis.arg + suffix for axis in schedule.sort_axes(value.free)][:1]
    return schedule.stage(value, None, layout, fresh=suffix).parallel(*task_loops)


def _stage_operand_sums(schedule: Schedule, loops: TiledLoops) -> Schedule:
    """Stage the sums of one operand, which correct for the bias that is added to the other operand's bytes."""
    base = loops.tiling.base_schedule
    sums = (node for node in base.nodes if node.op is Op.PICK and node.src[0].arg is monoids.SUM)
    for number, handle in enumerate(base.get_handles(node for node in sums if node.dtype.is_int)):
        schedule = schedule.stage(handle, None, fresh=f"_sums{number}")
        stage = schedule.get_value(handle).array
        (reduction,) = stage.values[0].src
        axis = find_contiguous_axis(reduction.values[0], [*reduction.ranges, *sort_by_name(stage.ranges)])
        if axis is not None:
            with contextlib.suppress(IllegalSchedule):  # The sums share their K axes, which may be vectorized.
                schedule = vectorize_loop(schedule, axis.arg, loops.lanes)
    return schedule
