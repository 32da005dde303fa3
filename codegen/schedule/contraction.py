"""The contraction scheduler: applies a `Tiling` to a matmul, a convolution or attention, for any target.

M, N and K are split in the same way for every instruction. The instruction's memory scope decides the rest. A tile in
a GPU block is bound to threads, and Triton moves its data. A tile in vector registers is unrolled and vectorized, its
operands are packed, and its results go to a small stage, which `epilogue.py` then stores.
"""

from __future__ import annotations

import contextlib
import math

from ..analysis.kernel import KernelAnalysis, estimate_graph_cost, get_axis_names
from ..ir import ONE, Op, UOp
from ..machine import CACHE_LINE_BYTES
from .axes import merge_axes
from .instructions import TILE_DOTS, MemoryScope
from .kinds import IllegalSchedule
from .packing import find_transposed_loads, pack_value, stage_repeated_values, vectorize_loop
from .primitives import Schedule, Tail
from .tiled_loops import EPILOGUE_SUFFIX, TiledLoops
from .tiling import Operand, PackingScope, Tiling
from .winograd import strip_transform

MIN_STAGED_SCORE_COST = 6  # Instructions. Cheaper functions of a chain's scores are recomputed in each pass.
# The last block of K. A register tile's loop is shortened to fit, whereas a block's masks are worth a second copy.
_K_TAILS: dict[MemoryScope, Tail] = {MemoryScope.LANE: "mask", MemoryScope.BLOCK: "peel"}


def tile_contractions(loops: TiledLoops) -> Schedule:
    """Return a schedule in which every contraction runs in tiles of its instruction. No loop is parallel yet."""
    tiling = loops.tiling
    schedule = _split_m_and_n(try_online_softmax(tiling) or tiling.base_schedule, loops)
    schedule = _pack_input_region(schedule, loops)
    for link in (loops, *loops.producers):
        schedule = _split_k(schedule, link)
    if tiling.instruction.scope is MemoryScope.BLOCK:
        return tensorize_blocks(_bind_tiles(schedule, loops))
    for link in (*loops.producers, loops):
        schedule = _stage_weights(schedule, link) if link.producers else schedule
        schedule = _pack_operands(_stage_results(schedule, link), link)
        schedule = _build_register_tile(schedule, link)
    return schedule


def try_online_softmax(tiling: Tiling) -> Schedule | None:
    """Return the base schedule as one pass over the blocks of K, or None unless it is a chain with such a softmax."""
    if not (tiling.producers and tiling.k_block_size):
        return None
    key, scope = tiling.producers[0].m.axes[0].arg, tiling.instruction.scope
    try:
        return tiling.base_schedule.online_softmax(
            key, tiling.k_block_size, tiling.names.k, _K_TAILS[scope], approximate=scope is MemoryScope.BLOCK
        )
    except IllegalSchedule:
        return None


def tensorize_blocks(schedule: Schedule) -> Schedule:
    """Apply `tl.dot` to every contraction of `schedule` whose M, N and K are dimensions of a block."""
    for instruction in TILE_DOTS:
        with contextlib.suppress(IllegalSchedule):
            schedule = schedule.tensorize(instruction.name)
    return schedule


def _split_m_and_n(schedule: Schedule, loops: TiledLoops) -> Schedule:
    """Split N into panels and M into strips, and move the loops over tasks outermost."""
    tiling, row = loops.tiling, loops.tiling.names.row
    if tiling.n.axes:
        schedule = merge_axes(schedule, tiling.n.axes)
        columns_per_vector = loops.lanes * tiling.width
        if tiling.is_k_vectorized:
            columns_per_vector = min(4, math.ceil(tiling.n.extent.high / tiling.tile.vectors))
        schedule = schedule.split(loops.panels[-1], tiling.tile.vectors * columns_per_vector, loops.columns[0], "mask")
    if tiling.has_row_streams:
        name, rows_per_task = loops.strips[-1], tiling.strip.factor // tiling.tile.rows
        stream_length = rows_per_task * int(tiling.strip.strip_count)
        schedule = schedule.rename(name, "stream").split("stream", stream_length, name, "mask")
        schedule = schedule.split(name, rows_per_task, row, "mask")
    elif row in loops.rows:
        schedule = schedule.split(loops.strips[-1], tiling.strip.factor, row, "mask")
    order = [*loops.output_tasks, *loops.points, *loops.rows, *loops.columns, *get_axis_names(loops.contraction.k)]
    return schedule.reorder(*order, *(name for name in schedule.order if name not in order))


def _split_k(schedule: Schedule, loops: TiledLoops) -> Schedule:
    """Split K's first axis among tasks and into blocks."""
    tiling, name = loops.tiling, loops.contraction.k[0].arg
    if loops.k_splits:
        schedule, name = schedule.split(name, tiling.k_split_size, "k_part", "mask").rename(name, "part"), "k_part"
        schedule = schedule.rfactor("part")
    for block in loops.k_blocks:
        if tiling.is_multi_stream:
            schedule = schedule.split(name, tiling.k_split_size // tiling.k_block_size, block, "exact")
        elif loops.k[0] not in schedule.axes:  # Otherwise `online_softmax` has split it.
            schedule = schedule.split(name, tiling.k_block_size, loops.k[0], _K_TAILS[tiling.instruction.scope])
            schedule = schedule if block == name else schedule.rename(name, block)
    order = [*loops.tasks, *loops.k_blocks, *loops.points, *loops.rows, *loops.columns, *loops.k]
    return schedule.reorder(*order) if loops.k_splits or loops.k_blocks else schedule


def _bind_tiles(schedule: Schedule, loops: TiledLoops) -> Schedule:
    """Reduce each block of K separately, and make N, every K and M the dimensions of a GPU block."""
    chain = (loops, *loops.producers)
    for link in chain:
        (block,) = link.k_blocks
        schedule = schedule.rfactor(block)
        if schedule.get_axis(block).extent is ONE and not link.producers:
            schedule = schedule.upcast(block, "unroll")
    schedule = schedule.bind(loops.columns[0], threads=loops.tiling.threads)
    for name in (*(link.k[0] for link in chain), *loops.rows):
        schedule = schedule.bind(name, threads=1)
    return schedule


def _pack_input_region(schedule: Schedule, loops: TiledLoops) -> Schedule:
    """Stage the input region that a convolution's windows cover, with padding, so that no load needs a mask."""
    m, scope, k_axes = loops.tiling.m, loops.tiling.m_scope, loops.contraction.k
    if not m.windows or scope is PackingScope.UNPACKED:
        return schedule
    if m.is_transformed and m.contiguous_axis in k_axes and estimate_graph_cost(strip_transform(m.values[0])) <= 3:
        return schedule  # The transform reads a cheap, contiguous input directly.
    at = loops.get_packing_loop(PackingScope.TASK if scope is PackingScope.BLOCK else scope)
    innermost_axis = k_axes[0] if m.is_transformed else loops.tiling.vectorized_k_axis
    layout = loops.columns if innermost_axis is None else [innermost_axis.arg]
    for number in range(len(m.values)):
        value, suffix = strip_transform(loops.get_values(schedule, m)[number].node), f"_image{number or ''}"
        schedule = pack_value(schedule, value, at, layout, suffix, loops.lanes, scope is PackingScope.SHARED, True)
    return schedule


def _stage_weights(schedule: Schedule, loops: TiledLoops) -> Schedule:
    """Stage the N operand that a chain computes from its producers' results, in the loops of the softmax."""
    at, layout = loops.producers[0].tasks[-1], [*loops.k, *loops.columns]
    biases = (load for load in find_transposed_loads(schedule, *layout) if load.array.op is Op.BUFFER)
    for number, bias in enumerate(schedule.get_handles(biases)):  # Each mask or bias that has a row per query.
        schedule = pack_value(schedule, bias, at, layout, f"_bias{number}", loops.lanes)
    schedule = schedule.stage(loops.get_values(schedule, loops.tiling.n)[0], at, layout)
    return stage_repeated_values(schedule, [schedule.get_axis(loops.k[0])], at, MIN_STAGED_SCORE_COST, layout)


def _stage_results(schedule: Schedule, loops: TiledLoops) -> Schedule:
    """Stage the results of a task, which gives the register tile its own loops, and merge those over rows."""
    at = None if loops.k_splits else loops.get_packing_loop(PackingScope.TASK)
    for result in schedule.get_handles(_find_results(schedule, loops)):
        result_loops = get_axis_names(result.node.free)
        layout = [name for name in (*loops.points, *loops.result_layout) if name in result_loops]
        schedule = schedule.stage(result, at, layout, fresh=loops.suffix)
    rows = loops.add_suffix(loops.rows)
    if loops.producers:
        stores = (store for store in schedule.sink.src if schedule.get_axis(rows[0]) in store.ranges)
        for buffer in dict.fromkeys(store.array.arg for store in stores):
            schedule = schedule.fork(buffer, EPILOGUE_SUFFIX, at)
    elif loops.k_splits:
        schedule = schedule.reorder(*loops.add_suffix(loops.tasks), *loops.k_blocks, *loops.tasks)
    elif loops.consumer:  # With the rows outside, only one broadcast is live at a time.
        schedule = schedule.reorder(*rows, loops.tile_column)
    return schedule.merge(*rows) if len(rows) > 1 and not loops.tiling.has_row_streams else schedule


def _find_results(schedule: Schedule, loops: TiledLoops) -> list[UOp]:
    """Return the values that leave the K loops. A chain's include those that are invariant in M, such as 1 / sum."""
    kernel, k_axis = KernelAnalysis(schedule.sink), schedule.get_axis(loops.k[0])
    if not loops.producers:
        products = [node for node in kernel.contractions if k_axis in node.ranges]
        return [node for node in kernel.nodes if node.op is Op.PICK and node.src[0] in products]
    row_axis, results = schedule.get_axis(loops.rows[0]), []
    pending = [store.values[0] for store in schedule.sink.src if row_axis in store.ranges]
    while pending:
        node = pending.pop()
        if kernel.reduction_depth[node] and node.op is not Op.LOAD:
            if node.op is Op.PICK or row_axis not in node.free:
                results.append(node)
            else:
                pending += node.src
    return list(dict.fromkeys(results))


def _pack_operands(schedule: Schedule, loops: TiledLoops) -> Schedule:
    """Split a panel into the units that N is packed in, and pack each operand at its scope."""
    tiling = loops.tiling
    if tiling.is_wide:
        (column,) = loops.add_suffix(loops.columns)
        schedule = schedule.split(column, tiling.tile.vectors * loops.lanes, loops.tile_column, "exact")
        schedule = schedule.reorder(column, loops.rows[0] + loops.suffix)
    if tiling.is_portable:
        line_length = loops.lanes * CACHE_LINE_BYTES // schedule.machine.vector_bytes
        schedule = schedule.split(loops.tile_column, line_length, "line", "exact")
    for side, operand, scope in (("m", tiling.m, tiling.m_scope), ("n", tiling.n, tiling.n_scope)):
        if scope in (PackingScope.UNPACKED, PackingScope.INT4) or (operand.windows and not operand.is_transformed):
            continue
        at, layout = loops.get_packing_loop(scope, loops.task_suffix), _choose_packed_layout(loops, operand)
        is_parallel, is_skewed = scope is PackingScope.SHARED, "line" not in layout
        for number in range(len(operand.values)):
            value, suffix = loops.get_values(schedule, operand)[number], f"_{side}{number or ''}"
            schedule = pack_value(schedule, value, at, layout, suffix, loops.lanes, is_parallel, skewed=is_skewed)
    return schedule


def _choose_packed_layout(loops: TiledLoops, operand: Operand) -> list[str]:
    """Return the innermost loops of the packed `operand`, in the order in which the register tiles read it."""
    tiling, points, k = loops.tiling, loops.add_suffix(loops.points), loops.sort_k_loops()
    if operand is tiling.m:
        side = loops.add_suffix(loops.rows[:1])
        is_along_k = operand.contiguous_axis not in operand.axes or (operand.is_transformed and operand.windows)
        return [*points, *side, *k] if tiling.is_k_vectorized or is_along_k else [*points, *k, *side]
    side = loops.add_suffix(loops.columns)
    if tiling.is_portable:
        outer = dict.fromkeys((*side, loops.tile_column, *points, *loops.add_suffix(loops.k_splits), *loops.k_blocks))
        return [*outer, *k, "line"]
    if tiling.is_wide:
        return [*points, *side, *k, loops.tile_column]
    return [*points, *side, *k] if tiling.is_k_vectorized else [*points, *k, *side]


def _build_register_tile(schedule: Schedule, loops: TiledLoops) -> Schedule:
    """Order the K loops, unroll the rows of the tile and, unless K is in the lanes, vectorize its columns."""
    tiling = loops.tiling
    schedule = schedule.reorder(*loops.sort_k_loops())
    if loops.k_blocks:
        schedule = schedule.rfactor(*loops.k_blocks)
    if loops.rows and not tiling.has_row_streams:
        row, tile_row = loops.rows[0] + loops.suffix, "tile_row" + loops.suffix
        schedule = schedule.split(row, tiling.tile.rows, tile_row, tiling.row_tail).upcast(tile_row, "unroll")
    if tiling.is_k_vectorized:
        return schedule
    column = loops.tile_column
    if tiling.is_multi_stream:
        schedule, column = (
            schedule.split(column, tiling.tile.vectors * loops.lanes, "tile_column", "exact"),
            "tile_column",
        )
    elif tiling.is_portable:
        schedule, column = schedule.upcast(column, "unroll"), "line"
    return vectorize_loop(schedule, column, loops.lanes, unrolled=True)
