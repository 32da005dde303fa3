"""Enumerates the tilings of a contraction on a CPU. `tiling_costs.py` estimates the cycles of each."""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from operator import itemgetter
from typing import NamedTuple

from ...analysis.contraction import Contraction
from ...analysis.cost_model import estimate_padded_extent
from ...analysis.kernel import KernelAnalysis, estimate_point_count, is_ragged
from ...ir import Op, const, get_size_hint
from ...ir.index import divide_exactly
from ..primitives import Schedule
from ..tiling import Operand, PackingScope, RegisterTile, Strip, Tiling
from ..tuning import ScheduleOptions
from . import tiling_costs as costs
from .operands import Matmul
from .quantised import find_group_axes
from .tiles import K_SUM_BLOCK_SIZE, count_registers, list_register_tiles
from .trip_counts import MAX_STREAMS, MAX_UNPACKED_ROWS, CpuTiling, Slicing

MAX_TILE_CANDIDATES = 5  # Register tiles that are costed in full. This bounds the compile time.
MAX_ROW_POINTERS = 8  # Tile rows with unrelated addresses. Each needs a scalar register.
STRIP_HEIGHTS = (24, 48, 96, 200, 400)  # Target row counts.
STRIP_ALIGNMENT = 8  # Rows. A transposed store of a strip then fills whole vectors.
WIDE_PANEL_WIDTHS = (64, 128, 256)  # Target column counts of a panel with several register tiles.
WIDE_PANEL_K_BLOCKS = (64, 128, 256)  # Block sizes of K in such a panel.
K_ALIGNMENT = 16  # Steps. A block or a split of K then starts on a cache line.
MIN_K_BLOCK_SIZE = 32  # Each block of K makes another pass over the results.
MIN_SPLIT_K_SIZE = 512  # A shorter K does not repay the barrier before its splits are combined.
MIN_TASKS_PER_WORKER = 4  # With fewer, K may be split.
MIN_DEEP_K_RATIO = 32  # Of K to M and N. Such a K is split so that the operands of a split stay in L3.
DEEP_SPLIT_L3_FRACTION = 1 / 8  # Other workers' splits share the cache.
STREAM_ROWS = (4, 8, 16)  # Per stream and task.
MIN_STREAM_LENGTH = 256  # Elements. A shorter row is not prefetched as a stream.
MIN_STREAM_PANEL_WIDTH = 1024  # Elements. Each row of a narrower panel ends before the prefetcher gains.
MIN_STREAM_WAVES = 2  # Tasks per worker, so that a late worker delays no other.
INT4_TILE_VECTORS = (2, 4, 8)  # The tile widths that divide the eight int4 values of a word.
MAX_DOT_TILE_COLUMNS = 4  # More columns leave registers for too few rows, which are the streams.
# The fraction of a packed operand that Winograd's transform adds: it turns 4 pixels or 9 taps into 16 elements.
WINOGRAD_IMAGE_GROWTH, WINOGRAD_FILTER_GROWTH = 12 / 16, 7 / 16


class _Candidate(NamedTuple):
    cycles: float  # A lower bound, unless the tiling is complete.
    position: tuple[int, ...]  # In the enumeration. It breaks ties.
    tiling: CpuTiling
    refine: Callable[[_Candidate], Iterable[_Candidate]] | None  # Makes the next decision, if one remains.


def generate_tilings(base_schedule: Schedule, options: ScheduleOptions) -> Iterator[Tiling]:
    """Yield the legal tilings of the contraction in `base_schedule`, in ascending order of their estimated cycles.

    The search is best-first: a candidate is refined by the next decision only once its lower bound is the least.
    """
    contraction = Contraction(KernelAnalysis(base_schedule.sink))
    has_ragged_axes = any(map(is_ragged, contraction.kernel.axes))
    queue: list[_Candidate] = []
    for index, tiling in enumerate(_generate_candidates(base_schedule, contraction, options)):
        if tiling.is_k_vectorized or tiling.is_multi_stream:
            queue.append(_Candidate(costs.estimate_cycles(tiling), (index,), tiling, None))
        else:
            queue.append(_Candidate(costs.estimate_min_cycles(tiling), (index,), tiling, _divide_loops))
    heapq.heapify(queue)
    while queue:
        candidate = heapq.heappop(queue)
        if candidate.refine:
            for refined in candidate.refine(candidate):
                heapq.heappush(queue, refined)
        elif not has_ragged_axes or _is_legal_with_ragged_axes(candidate.tiling):
            yield replace(candidate.tiling, cycles=candidate.cycles)


def _generate_candidates(base: Schedule, contraction: Contraction, options: ScheduleOptions) -> Iterator[CpuTiling]:
    for n, m in (contraction.operand_groups, contraction.operand_groups[::-1]):
        matmul = Matmul(base, m, n, options)
        yield from _generate_outer_product_tilings(matmul)
        yield from _generate_dot_product_tilings(matmul)
        yield from _generate_streaming_tilings(matmul)
        # A convolution's groups may have too few channels to fill a vector. Then several groups share one.
        group_axes = (m.operands[0].free & n.operands[0].free).difference(contraction.k)
        is_narrow = matmul.inner_batch_size == 1 and estimate_point_count(n.axes) < matmul.lanes
        if len(group_axes) == 1 and matmul.m.windows and is_narrow:
            grouped = Matmul(base, m, replace(n, axes=(*group_axes, *n.axes)), options)
            yield from _generate_outer_product_tilings(grouped)


def _build_tiling(matmul: Matmul, tile: RegisterTile, strip: Strip) -> CpuTiling:
    return CpuTiling(matmul.base_schedule, matmul.m, matmul.n, tile, strip, matmul=matmul)


def _is_legal_with_ragged_axes(tiling: CpuTiling) -> bool:
    """Return whether every data-dependent loop is inside the tasks, and nothing along one is packed before them."""
    sides = (tiling.m, tiling.m_scope), (tiling.n, tiling.n_scope)
    is_packed_early = any(scope is PackingScope.SHARED and side.is_ragged for side, scope in sides)
    outer = tiling.m if tiling.strips_outside else tiling.n
    return not (is_packed_early or tiling.k_split_size or any(map(is_ragged, outer.axes)))


def _generate_register_tiles(matmul: Matmul, registers: int) -> Iterator[RegisterTile]:
    """Yield each tile of which one for every contraction of the kernel fits in `registers`."""
    m = matmul.m
    max_rows = m.extent.high if len(m.axes) < 2 or m.is_transformed else min(m.extent.high, MAX_ROW_POINTERS)
    for tile in list_register_tiles(replace(matmul.machine, registers=registers)):
        combined = matmul.combine_tiles(tile)
        register_count = count_registers(combined) + (1 if matmul.needs_separate_add else 0)
        if len(matmul.n.values) > 1:  # Each contraction is one statement, so shared elements of M stay in registers.
            register_count += max(tile.rows - combined.vectors, 0)
        if tile.rows <= max_rows and register_count <= registers:
            yield tile


def _list_strips(matmul: Matmul, tile_rows: int) -> list[Strip]:
    """Return a strip near each of `STRIP_HEIGHTS`, for a register tile of `tile_rows` rows."""
    strips = (_build_strip(matmul, tile_rows, height) for height in STRIP_HEIGHTS)
    return list(dict.fromkeys(strips)) if matmul.m.axes else [Strip(0, 1, 1, 1)]


def _build_strip(matmul: Matmul, tile_rows: int, height: int) -> Strip:
    axes = matmul.m.axes
    index, inner_rows = len(axes) - 1, 1
    while index and not matmul.is_m_transposed and axes[index].extent.op is Op.CONST:
        if inner_rows * axes[index].extent.arg > height:
            break
        index, inner_rows = index - 1, inner_rows * axes[index].extent.arg
    extent = axes[index].extent
    if inner_rows == 1:
        aligned_rows = math.lcm(tile_rows, STRIP_ALIGNMENT)
        multiple = aligned_rows if aligned_rows <= min(height, get_size_hint(extent) - 1) else tile_rows
        factor = min(max(height // multiple, 1) * multiple, _round_up(extent.high, tile_rows))
        return Strip(index, factor, factor, estimate_padded_extent(extent, tile_rows) / factor)
    max_factor = min(height // inner_rows, extent.high)
    candidates = (
        Strip(index, n, _round_up(n * inner_rows, tile_rows), estimate_padded_extent(extent, n) / n)
        for n in range(max_factor, max_factor // 2, -1)
    )
    return min(candidates, key=lambda strip: strip.strip_count * strip.rows)


def _is_strip_exact(m: Operand, strip: Strip) -> bool:
    """Return whether no strip has padding rows, apart from those that the register tile clamps."""
    axes = m.axes[strip.axis_index :]
    return len(axes) < 2 or divide_exactly(axes[0].extent, const(strip.factor)) is not None


def _round_up(value: float, multiple: int) -> int:
    return math.ceil(value / multiple) * multiple


def _generate_outer_product_tilings(matmul: Matmul) -> Iterator[CpuTiling]:
    """Yield the tilings that vectorize N and broadcast M, with only their register tiles and strips decided."""
    n = matmul.n
    tiles = _generate_register_tiles(matmul, matmul.machine.registers) if n.axes else ()
    filled_tiles = [tile for tile in tiles if (tile.vectors - 1) * matmul.lanes < n.extent.high]
    filled_tiles.sort(key=lambda tile: costs.estimate_padded_step_cycles(matmul, tile))
    for tile in filled_tiles if matmul.can_pack_int4 else filled_tiles[:MAX_TILE_CANDIDATES]:
        for strip in _list_strips(matmul, tile.rows):
            yield _build_tiling(matmul, tile, strip)


def _divide_loops(candidate: _Candidate) -> Iterator[_Candidate]:
    """Yield `candidate` with each division of K, order of tasks and width of a panel."""
    tiling, matmul = candidate.tiling, candidate.tiling.matmul
    tilings = [
        replace(tiling, strips_outside=is_outside, k_block_size=block, k_split_size=split)
        for block, split in _generate_k_divisions(tiling)
        for is_outside in ((False, True) if matmul.m.axes else (False,))
    ]
    if matmul.is_m_transposed and not matmul.is_m_vectorized:
        tilings += _generate_wide_panels(tiling)
    for index, divided in enumerate(tilings):
        yield _Candidate(costs.estimate_cycles(divided), (*candidate.position, index), divided, _select_packing)


def _generate_k_divisions(tiling: CpuTiling) -> Iterator[tuple[int, int]]:
    """Yield pairs of a cache block size and a per-task size for K's first axis. A size of 0 means no division."""
    matmul, m, n = tiling.matmul, tiling.m, tiling.n
    machine, caches, k_extent = matmul.machine, matmul.machine.caches, matmul.k_extent
    inner_k_size = matmul.k_size // max(k_extent, 1)
    has_few_tasks = machine.workers > 1 and tiling.task_count < MIN_TASKS_PER_WORKER * machine.workers

    split_sizes = [0]
    if has_few_tasks and not m.windows and matmul.k_size >= MIN_SPLIT_K_SIZE:
        counts = (math.ceil(total / tiling.task_count) for total in (machine.workers, machine.target_task_count))
        split_sizes += (_round_up(k_extent / c, K_ALIGNMENT) for c in counts if 1 < c <= k_extent // K_ALIGNMENT)
    operand_bytes = (m.size + n.size) * matmul.k_size * matmul.itemsize
    if operand_bytes >= caches.l3_bytes and matmul.k_size >= MIN_DEEP_K_RATIO * max(m.size, n.size):
        split_sizes.append(_round_up(k_extent * caches.l3_bytes * DEEP_SPLIT_L3_FRACTION / operand_bytes, K_ALIGNMENT))

    step_bytes = inner_k_size * matmul.inner_batch_size * tiling.combined_tile.vectors * machine.vector_bytes
    budgets = caches.l1_budget, caches.l2_block_budget
    sizes = (1 << max(budget // max(step_bytes, 1), 1).bit_length() - 1 for budget in budgets)
    block_sizes = [0, *(size for size in sizes if size >= K_ALIGNMENT and size * inner_k_size >= MIN_K_BLOCK_SIZE)]
    if inner_k_size >= MIN_STREAM_LENGTH and len(matmul.k) > 2:  # Each image of a batch is one block.
        block_sizes.append(1)
        if has_few_tasks:
            split_sizes.append(math.ceil(k_extent / machine.workers))

    for block_size, split_size in itertools.product(dict.fromkeys(block_sizes), dict.fromkeys(split_sizes)):
        if block_size < (split_size or k_extent):
            yield block_size, _round_up(split_size, block_size or 1)


def _generate_wide_panels(tiling: CpuTiling) -> Iterator[CpuTiling]:
    """Yield variants of `tiling` in which several register tiles share each packed block of M."""
    matmul, workers = tiling.matmul, tiling.matmul.machine.workers
    tile_width = tiling.tile.vectors * matmul.lanes
    tile_count = max(math.ceil(tiling.n.size / tile_width), 1)
    widths = {math.ceil(tile_count / math.ceil(tile_count * tile_width / columns)) for columns in WIDE_PANEL_WIDTHS}
    for width in widths - {1}:
        wide = replace(tiling, width=width, strips_outside=True)
        split_counts = {1, workers // math.gcd(workers, wide.task_count)}
        for block_size, k_splits in itertools.product(WIDE_PANEL_K_BLOCKS, split_counts):
            if k_splits == 1 and block_size <= matmul.k_extent:
                yield replace(wide, k_block_size=block_size)
            elif k_splits * block_size < matmul.k_extent:
                split_size = _round_up(matmul.k_extent / k_splits, block_size)
                yield replace(wide, k_block_size=block_size, k_split_size=split_size)


def _select_packing(candidate: _Candidate) -> Iterator[_Candidate]:
    """Yield `candidate` with its estimated cycles, packing each operand at the cheapest loop level."""
    tiling = candidate.tiling

    def select_scope(operand: Operand) -> tuple[float, PackingScope]:
        slicing = Slicing(tiling, operand)
        model = costs.OperandCost(slicing)
        return min(((model.estimate_cycles(scope), scope) for scope in _generate_scopes(slicing)), key=itemgetter(0))

    (m_cycles, m_scope), (n_cycles, n_scope) = select_scope(tiling.m), select_scope(tiling.n)
    sides = (tiling.m, m_scope), (tiling.n, n_scope)
    launch_count = len([side for side, scope in sides if scope is PackingScope.SHARED and not side.is_frozen])
    cycles = costs.estimate_cycles(tiling, m_cycles + n_cycles, launch_count)
    yield _Candidate(cycles, candidate.position, replace(tiling, m_scope=m_scope, n_scope=n_scope), None)


def _generate_scopes(slicing: Slicing) -> Iterator[PackingScope]:
    """Yield the loop levels at which the operand of `slicing` can be packed."""
    tiling, operand, matmul = slicing.tiling, slicing.operand, slicing.tiling.matmul
    if slicing.is_m and matmul.is_m_vectorized:
        yield PackingScope.TASK
        return
    if slicing.is_m:
        is_readable = operand.is_unmasked_load and _is_strip_exact(operand, tiling.strip)
    else:
        is_readable = operand.contiguous_axis in operand.axes[-1:] and (operand.is_padded_load or operand.is_converted)
        if matmul.can_pack_int4 and tiling.tile.vectors in INT4_TILE_VECTORS and tiling.k_blocks == tiling.width == 1:
            yield PackingScope.INT4
    if is_readable:
        yield PackingScope.UNPACKED
    if operand.is_prepacked or (operand.has_halo and not slicing.is_outer) or _can_pack_in_full(slicing):
        yield PackingScope.SHARED
    if not slicing.is_outer and not operand.windows and slicing.stays_in_l2:
        yield PackingScope.THREAD
    yield PackingScope.OUTER if slicing.is_outer else PackingScope.TASK
    if tiling.is_k_blocked and not operand.has_halo:
        yield PackingScope.BLOCK


def _can_pack_in_full(slicing: Slicing) -> bool:
    """Return whether a packed copy stays in L3, and needs no more memory than a library's copies of each tensor."""
    operand, matmul = slicing.operand, slicing.tiling.matmul
    growth = WINOGRAD_IMAGE_GROWTH if operand.windows else WINOGRAD_FILTER_GROWTH
    if operand.is_transformed and slicing.total_bytes * growth > matmul.result_size * matmul.itemsize:
        return False
    return slicing.total_bytes < matmul.machine.caches.l3_budget and not (operand.is_frozen or operand.is_ragged)


def _generate_streaming_tilings(matmul: Matmul) -> Iterator[CpuTiling]:
    """Yield tilings for a few rows times a large matrix that is contiguous along N, and is read row by row."""
    m, n, machine = matmul.m, matmul.n, matmul.machine
    is_row_major = (n.contiguous_axis,) == n.axes and not n.outer_axes and len(matmul.k) == 1
    has_long_rows = n.size >= MIN_STREAM_LENGTH or matmul.n_k_stride == n.size >= 2 * matmul.lanes
    is_large = matmul.k_size > MAX_STREAMS and matmul.n_source_bytes >= machine.caches.l1_eviction_bytes
    has_few_rows = len(m.axes) <= 1 and m.size <= MAX_UNPACKED_ROWS
    if not (is_row_major and has_long_rows and is_large and has_few_rows and (n.is_unmasked_load or n.is_converted)):
        return
    m_scope = PackingScope.UNPACKED if m.is_unmasked_load else PackingScope.TASK
    for tile in _generate_register_tiles(matmul, machine.registers):
        if tile.vectors > MAX_DOT_TILE_COLUMNS and m.size != 1:
            continue
        height = int(estimate_padded_extent(m.extent, tile.rows))
        column_bytes = height * len(matmul.contraction.products) * matmul.itemsize
        panel_count = math.ceil(n.size / max(machine.caches.l1_result_budget / column_bytes, MIN_STREAM_PANEL_WIDTH))
        tasks_per_split = matmul.batch_size * panel_count
        # Each split is one accumulator's sum, over blocks of `MAX_STREAMS` steps.
        waves = math.ceil(matmul.k_size / MAX_STREAMS / K_SUM_BLOCK_SIZE * tasks_per_split / machine.workers)
        k_splits = math.ceil(max(waves, MIN_STREAM_WAVES) * machine.workers / tasks_per_split)
        yield replace(
            _build_tiling(matmul, tile, Strip(0, height, height, 1)),
            m_scope=m_scope,
            k_block_size=MAX_STREAMS,
            k_split_size=_round_up(matmul.k_size / k_splits, MAX_STREAMS),
            is_multi_stream=True,
            width=math.ceil(n.size / panel_count / (tile.vectors * matmul.lanes)),
        )


def _generate_dot_product_tilings(matmul: Matmul) -> Iterator[CpuTiling]:
    """Yield tilings that vectorize K: a register tile computes the dot products of a few rows of each side."""
    m, n, k_axis, registers = matmul.m, matmul.n, matmul.m.contiguous_axis, matmul.machine.registers
    if k_axis not in matmul.k or not m.axes or n.size > m.size or matmul.inner_batch_size > 1:
        return
    m_scope = PackingScope.OUTER if m.windows and not m.is_unmasked_load else PackingScope.UNPACKED
    n_scope = PackingScope.SHARED if m.windows else PackingScope.OUTER
    if n.is_unmasked_load and n.contiguous_axis is k_axis:
        n_scope = PackingScope.UNPACKED
    is_outside = bool(m.windows) or any(map(is_ragged, n.axes))
    can_stream = len(m.axes) == 1 and m.extent.op is Op.CONST and not m.windows and len(m.full_rank_loads) == 1
    is_grouped = 0 < len(find_group_axes(matmul.contraction, m)) < len(matmul.k)  # Each group then has its own sum.
    for tile in _generate_register_tiles(matmul, 2 * registers):  # A superset: the next test is the exact one.
        combined = matmul.combine_tiles(tile)
        if _count_dot_product_registers(matmul, combined, is_grouped) > registers:
            continue
        if tile.vectors > min(n.extent.high, MAX_DOT_TILE_COLUMNS) or combined.rows > MAX_ROW_POINTERS:
            continue
        heights = [tile.rows * stream_rows for stream_rows in STREAM_ROWS]
        has_streams = can_stream and m.size >= 2 * heights[0]
        if has_streams:
            strips = [Strip(0, height, height, math.ceil(m.size / height)) for height in heights]
        else:  # Only a halo makes a tall strip cheaper.
            strips = _list_strips(matmul, tile.rows)[: None if m.windows else 2]
        for strip in strips:
            if m_scope is PackingScope.OUTER or _is_strip_exact(m, strip):
                tiling = replace(_build_tiling(matmul, tile, strip), m_scope=m_scope, n_scope=n_scope)
                yield replace(tiling, strips_outside=is_outside, vectorized_k_axis=k_axis, is_multi_stream=has_streams)


def _count_dot_product_registers(matmul: Matmul, combined: RegisterTile, is_grouped: bool) -> int:
    accumulators = combined.vectors * combined.rows
    registers = accumulators + min(combined) + 1
    if combined.vectors > 1 or matmul.needs_separate_add:
        registers += 1
    if is_grouped:
        registers += (accumulators + 2 * combined.rows) // 2
    return registers
