"""Estimates the cycles of a tiling of a contraction on a CPU, as a sum of named terms.

Each term is in cycles of one core, summed over all tasks. The hardware's parameters are in `Machine.costs`. The
constants here describe the generated loops: a slowdown is a fraction of the arithmetic, and a factor scales a term.
"""

from __future__ import annotations

import math
from functools import lru_cache

from ...analysis.accesses import find_dense_axes
from ...analysis.cost_model import estimate_coherence_cycles, estimate_fetch_cycles, estimate_parallel_cycles
from ...analysis.kernel import estimate_graph_cost, estimate_iteration_cost, estimate_point_count
from ...ir import Op, find_nodes, get_size_hint
from ...machine import CACHE_LINE_BYTES
from ..quantised import strip_scales
from ..tiling import Operand, PackingScope, RegisterTile
from ..winograd import strip_transform
from .operands import Matmul
from .quantised import find_group_axes, has_half_precision_results
from .tiles import K_SUM_BLOCK_SIZE, estimate_step_cycles
from .trip_counts import DOT_TILES_PER_TASK, MAX_STREAMS, MAX_UNPACKED_ROWS, CpuTiling, Slicing

WINOGRAD_TILE_OUTPUTS = 4  # A tile has 2x2 outputs, and reads as many new pixels.
INT4_PER_WORD = 8
GROUP_SCALE_INSTRUCTIONS = 0.5  # Per vector of weights, to load the scale and the zero point of its group.
PLAIN_COPY_INSTRUCTIONS = 2  # These fit in `copy_cycles`.
L2_OPERAND_SLOWDOWN = 0.02  # For each cache line per vector that comes from L2 instead of L1.
DOT_PRODUCT_SLOWDOWN = 0.15  # Both operands are vector loads, which are rarely aligned.
MASKED_LOAD_SLOWDOWN = 0.1  # Masked loads are rarely aligned.
# Rows with a large stride map to few cache sets. Each pair is for a block that stays in the cache, and for any other.
STRIDED_M_SLOWDOWNS, STRIDED_N_SLOWDOWNS = (0.05, 0.4), (0.04, 0.3)
SET_CONFLICT_SLOWDOWN = 1  # The rows of one register tile evict each other from L1.
SCALAR_COHERENCE_FACTOR = 4  # M's scalar loads keep few remote lines in flight.
SOURCE_FETCH_FACTORS = {PackingScope.SHARED: 2, PackingScope.THREAD: 3}  # No arithmetic overlaps such packing.
BLOCK_PACKING_FACTORS = (0.8, 2)  # For a block that is written to L1, and for any other.
L2_OVERFLOW_FACTOR = 4  # Times the squared ratio of a slice to L2, which makes it slow to write too.


def estimate_cycles(tiling: CpuTiling, operand_cycles: float = 0, packing_launches: int = 0) -> float:
    """Return the elapsed cycles of `tiling`.

    If its packing scopes are selected by cost, then without the sum of both `OperandCost`s this is a lower bound.
    """
    if tiling.is_k_vectorized:
        cycles = tiling.tile_count * _estimate_dot_cycles(tiling) + _estimate_dot_fetch_cycles(tiling)
    elif tiling.is_multi_stream:
        cycles = _estimate_streaming_cycles(tiling) + _estimate_combine_cycles(tiling)
    else:
        cycles = (
            _estimate_arithmetic_cycles(tiling)
            + _estimate_accumulator_cycles(tiling)
            + _estimate_combine_cycles(tiling)
            + _estimate_store_cycles(tiling)
            + _estimate_task_order_cycles(tiling)
            + operand_cycles
        )
    barrier_count = packing_launches + (1 if tiling.k_split_size else 0)
    return estimate_parallel_cycles(cycles, tiling.task_count, barrier_count, tiling.matmul.machine)


def estimate_min_cycles(tiling: CpuTiling) -> float:
    """Return a lower bound on the cycles of every outer-product tiling with the register tile and strip of `tiling`."""
    matmul, machine = tiling.matmul, tiling.matmul.machine
    tile_cycles = matmul.k_size * _estimate_step_cycles(matmul, tiling.combined_tile) + machine.costs.tile_setup_cycles
    return (tiling.tile_count * tile_cycles + _estimate_store_cycles(tiling)) / machine.workers


def estimate_padded_step_cycles(matmul: Matmul, tile: RegisterTile) -> float:
    """Return the cycles of one step of K over M and N, padded to full tiles. This ranks tiles before any tiling."""
    tile_count = matmul.n.count_tiles(tile.vectors * matmul.lanes) * matmul.m.count_tiles(tile.rows)
    return tile_count * _estimate_step_cycles(matmul, matmul.combine_tiles(tile))


@lru_cache(maxsize=256)
def _estimate_step_cycles(matmul: Matmul, tile: RegisterTile, extra_instructions: float = 0) -> float:
    """Return the cycles of one step of K in `tile`, with its operands in L1."""
    additions = tile.vectors * tile.rows if matmul.needs_separate_add else 0
    load_count = tile.vectors * (tile.rows + 1) if matmul.is_m_vectorized else 0
    issue_cycles = estimate_step_cycles(tile, matmul.machine, extra_instructions + additions)
    return max(issue_cycles, load_count / matmul.machine.costs.loads_per_cycle)


def _estimate_blocked_step_cycles(tiling: CpuTiling) -> float:
    """Return the cycles of one step of K, with N read from the cache level that holds one block of it."""
    machine, tile = tiling.matmul.machine, tiling.combined_tile
    step_cycles = _estimate_step_cycles(tiling.matmul, tile)
    block_bytes = tile.vectors * machine.vector_bytes * tiling.matmul.k_size / tiling.k_blocks
    if block_bytes <= machine.caches.l1_budget:
        return step_cycles
    lines_per_vector = machine.vector_bytes / CACHE_LINE_BYTES
    if block_bytes > machine.caches.l2_budget:
        lines_per_vector *= machine.costs.l2_miss_factor
    fetch_cycles = tile.vectors * lines_per_vector * machine.costs.l2_line_cycles
    return max(step_cycles * (1 + L2_OPERAND_SLOWDOWN * lines_per_vector), fetch_cycles)


def _estimate_arithmetic_cycles(tiling: CpuTiling) -> float:
    """Return the cycles of all register tiles: the loop over K, and the prologue and epilogue of each block."""
    matmul, tile = tiling.matmul, tiling.combined_tile
    accumulator_moves = tile.vectors * tile.rows * (2 if tiling.is_k_blocked else 1)
    setup_cycles = tiling.k_blocks * (matmul.machine.costs.tile_setup_cycles + accumulator_moves)
    loop_cycles = matmul.k_size * _estimate_blocked_step_cycles(tiling)
    return tiling.tile_count * (loop_cycles + setup_cycles)


def _estimate_streaming_cycles(tiling: CpuTiling) -> float:
    """Return the cycles to read N row by row, and to add each block of K to staged results."""
    matmul, tile = tiling.matmul, tiling.combined_tile
    accumulator_moves = 2 * tile.vectors * tile.rows / MAX_STREAMS
    conversions = tile.vectors * _count_conversions(matmul, tiling.n, is_factored=False)
    step_cycles = _estimate_step_cycles(matmul, tile, conversions + accumulator_moves)
    fetch_cycles = estimate_fetch_cycles(matmul.n_source_bytes, 0, matmul.machine)  # The streams hide memory's latency.
    return tiling.tile_count * tiling.k_splits * tiling.k_split_size * step_cycles + fetch_cycles


def _estimate_dot_cycles(tiling: CpuTiling) -> float:
    """Return the cycles of one register tile that vectorizes K, with its horizontal sums."""
    matmul, m, tile, machine = tiling.matmul, tiling.m, tiling.combined_tile, tiling.matmul.machine
    assert tiling.vectorized_k_axis is not None
    vector_extent = get_size_hint(tiling.vectorized_k_axis.extent)
    step_count = matmul.k_size // max(vector_extent, 1) * math.ceil(vector_extent / matmul.lanes)
    conversions = _count_conversions(matmul, m)
    if not m.is_converted and not m.is_padded_load:
        conversions = estimate_graph_cost(m.values[0]) - 1
    issue_cycles = _estimate_step_cycles(matmul, tile, tile.rows * conversions) * (1 + DOT_PRODUCT_SLOWDOWN)
    n_bytes = min(tiling.n.size, DOT_TILES_PER_TASK * tiling.tile.vectors) * matmul.k_size * matmul.itemsize
    l2_vectors = tile.rows * m.density + (tile.vectors if n_bytes > machine.caches.l1_budget else 0)
    fetch_cycles = l2_vectors * machine.vector_bytes / CACHE_LINE_BYTES * machine.costs.l2_line_cycles
    shares_tree = any(1 < count <= matmul.lanes and count.bit_count() == 1 for count in tiling.tile)
    sum_cycles = tile.vectors * tile.rows * machine.costs.horizontal_sum_cycles / (2 if shares_tree else 1)
    return step_count * max(issue_cycles, fetch_cycles) + sum_cycles


def _estimate_dot_fetch_cycles(tiling: CpuTiling) -> float:
    """Return the cycles to fetch the rows of M once, as one stream or as one for each row of the tile."""
    matmul, m, machine = tiling.matmul, tiling.m, tiling.matmul.machine
    if m.windows:
        return OperandCost(Slicing(tiling, m)).estimate_cycles(tiling.m_scope)
    total_bytes = matmul.batch_size * tiling.row_count * matmul.k_size * len(m.values) * matmul.itemsize
    cycles = estimate_fetch_cycles(total_bytes * m.density, total_bytes, machine)
    if total_bytes > machine.caches.l2_bytes:
        stream_count = tiling.combined_tile.rows if tiling.is_multi_stream else 1
        cycles += total_bytes * m.density / CACHE_LINE_BYTES * machine.costs.single_stream_cycles / stream_count
    return cycles


def _estimate_accumulator_cycles(tiling: CpuTiling) -> float:
    """Return the cycles to pass partial results through the caches between the blocks of K."""
    machine, inner_batch_size = tiling.matmul.machine, tiling.matmul.inner_batch_size
    copy_count = 1 if tiling.is_k_blocked else 0  # From the accumulating stage to that of the epilogue.
    stage_bytes = inner_batch_size * tiling.strip.rows * tiling.tile.vectors * tiling.width * machine.vector_bytes
    task_bytes, miss_cycles = stage_bytes * (1 + copy_count), 0.0
    if task_bytes > machine.caches.l2_result_budget:
        miss_cycles = machine.costs.l3_accumulator_cycles
    elif task_bytes > machine.caches.l1_result_budget:
        miss_cycles = machine.costs.l2_accumulator_cycles
    return tiling.result_vectors * (miss_cycles * tiling.k_blocks / tiling.k_splits + copy_count)


def _estimate_combine_cycles(tiling: CpuTiling) -> float:
    """Return the cycles to write the results of each split of K, and to read them back for their sum."""
    copy_count = 2 * tiling.k_splits if tiling.k_split_size else 0
    return tiling.result_vectors * copy_count * tiling.matmul.machine.costs.copy_cycles


def _estimate_store_cycles(tiling: CpuTiling) -> float:
    """Return the cycles to write the output."""
    matmul, costs = tiling.matmul, tiling.matmul.machine.costs
    vector_cycles = costs.copy_cycles
    if not matmul.is_store_contiguous:  # Each contiguous segment of a strip begins and ends in a partial cache line.
        vector_cycles = 2 * costs.transpose_cycles * (1 + 2 * matmul.lanes / tiling.strip.rows)
    outputs_per_result = WINOGRAD_TILE_OUTPUTS / matmul.inner_batch_size if matmul.inner_batch_size > 1 else 1
    return tiling.result_vectors * outputs_per_result * vector_cycles


def _estimate_task_order_cycles(tiling: CpuTiling) -> float:
    """Return the cycles to move the result and the operand that has its outermost axes between cores.

    Most kernels partition their output in memory order, so in that order each worker reads what it wrote before.
    """
    matmul, counts = tiling.matmul, (tiling.strip_count, tiling.panel_count)
    major, byte_count = _find_major_operand(matmul)
    major_count, minor_count = counts if major is tiling.m else counts[::-1]
    is_in_order = not tiling.k_split_size and (tiling.strips_outside == (major is tiling.m) or minor_count <= 1)
    local_fraction = min(matmul.batch_size * (major_count if is_in_order else 1) / matmul.machine.workers, 1)
    return estimate_coherence_cycles(byte_count * (1 - local_fraction), matmul.machine)


@lru_cache(maxsize=1)
def _find_major_operand(matmul: Matmul) -> tuple[Operand, float]:
    """Return the operand that has the result's outermost axes, and the bytes of its source and of the result."""
    major = max(matmul.m, matmul.n, key=lambda side: max(map(matmul.get_store_stride, side.axes), default=0))
    tap_count = estimate_point_count(window.tap for window in major.windows) if major.has_halo else 1
    source_size = major.element_count / tap_count / math.sqrt(matmul.inner_batch_size)
    return major, (matmul.result_size + source_size) * matmul.itemsize


@lru_cache(maxsize=4)
def _count_conversions(matmul: Matmul, operand: Operand, is_factored: bool = True) -> float:
    """Return the instructions that convert each vector of `operand`, if it is not packed."""
    if operand.is_unmasked_load or not operand.is_converted:
        return 0
    if is_factored and (group_axes := find_group_axes(matmul.contraction, operand)):
        unscaled = strip_scales(operand.values[0], group_axes, has_half_precision_results(matmul.contraction))
        return estimate_iteration_cost(unscaled, matmul.k[-1]) + GROUP_SCALE_INSTRUCTIONS
    return estimate_iteration_cost(operand.values[0], matmul.k[-1]) - (1 if operand.density == 1 else 0)


@lru_cache(maxsize=2)
def _estimate_copy_cycles(matmul: Matmul, operand: Operand) -> float:
    """Return the cycles to pack one vector of `operand`."""
    costs, source, axis = matmul.machine.costs, strip_transform(operand.values[0]), operand.contiguous_axis
    if operand is matmul.m:
        transposes = 2 if matmul.is_m_vectorized and axis in operand.axes else 0
    else:
        transposes = 0 if axis in operand.axes[-1:] else 1
    taps = [tap for node in find_nodes(operand.values[0], Op.REDUCE) for tap in node.ranges][::-1]
    dense_size = estimate_point_count(find_dense_axes(source, axis, [*matmul.k, *taps, *operand.outer_axes]))
    is_dense = axis in operand.axes or bool(operand.windows) or 2 * dense_size >= matmul.lanes
    if transposes and source.dtype.is_int and axis is not None and max(operand.get_strides([axis]), default=0) > 1:
        is_dense = False  # Words whose elements are loaded separately cannot be transposed.
    if operand.is_transformed:
        if not transposes and (axis in matmul.k or (axis in operand.axes[-1:] and not operand.windows)):
            return costs.copy_cycles
        # The source has about half as many vectors as its transform.
        return costs.copy_cycles + (costs.transpose_cycles if is_dense else costs.gather_cycles) / 2
    move_cycles = (transposes * costs.transpose_cycles or costs.copy_cycles) if is_dense else costs.gather_cycles
    instruction_count = max(estimate_graph_cost(source) - PLAIN_COPY_INSTRUCTIONS, 0)
    return len(operand.values) * (move_cycles + instruction_count / costs.operations_per_cycle)


@lru_cache(maxsize=1)
def _estimate_m_strides(matmul: Matmul) -> tuple[int, int]:
    """Return M's stride per row, and its average stride per step of K, which a few contiguous taps do not hide."""
    m, contiguous_length = matmul.m, 1
    row_stride = min(m.get_strides(m.axes[-1:]), default=1)
    strides = sorted((min(m.get_strides([axis]), default=0), get_size_hint(axis.extent)) for axis in matmul.k)
    for stride, extent in strides:
        if stride > contiguous_length:
            is_partial_line = contiguous_length * matmul.itemsize < CACHE_LINE_BYTES and not m.windows
            return row_stride, stride // contiguous_length if is_partial_line else strides[0][0]
        contiguous_length = max(contiguous_length, stride * extent)
    return row_stride, strides[0][0]


class OperandCost:
    """The cycles to pack one operand, to fetch it and to load it in the inner loop, for each packing scope."""

    def __init__(self, slicing: Slicing) -> None:
        self.slicing, self.tiling, self.operand = slicing, slicing.tiling, slicing.operand
        self.matmul = matmul = slicing.tiling.matmul
        self.machine = machine = matmul.machine
        k_splits, costs = self.tiling.k_splits, machine.costs
        # Workers that share a slice, or a matrix, each need a private copy.
        outer_slices = slicing.slice_count if slicing.is_outer else 1
        idle_workers = machine.workers - math.gcd(
            machine.workers, matmul.batch_size * k_splits * math.ceil(outer_slices)
        )
        self.replication = 1 + idle_workers / max(matmul.batch_size * k_splits * outer_slices, 1)
        self.workers_per_slice = min(self.replication, slicing.reuse_count)
        self.fetch_count = self.workers_per_slice if slicing.stays_in_l2 else slicing.reuse_count
        is_uncached = slicing.total_bytes >= machine.caches.l3_budget
        if is_uncached and k_splits > 1 and 2 * slicing.matrix_bytes / k_splits < machine.caches.l3_budget:
            # Only the first fetch of a split is from memory.
            self.fetch_count = 1 + (self.fetch_count - 1) * costs.l3_line_cycles / costs.memory_line_cycles
        # Each of these is for one pass over the whole batch.
        self.pack_cycles = matmul.batch_size * slicing.vector_count * _estimate_copy_cycles(matmul, self.operand)
        self.fetch_cycles = estimate_fetch_cycles(
            matmul.batch_size * slicing.matrix_bytes, slicing.total_bytes, machine
        )
        self.source_cycles = self.fetch_cycles * self.operand.density
        if self.operand.is_transformed:
            self.source_cycles *= WINOGRAD_TILE_OUTPUTS / matmul.inner_batch_size

    def estimate_cycles(self, scope: PackingScope) -> float:
        slicing, tiling = self.slicing, self.tiling
        if not slicing.is_m:
            return self._estimate_packing_cycles(scope) + self._estimate_n_load_cycles(scope)
        if self.matmul.is_m_vectorized:  # Each element of M is copied to the lanes of its group, for each panel.
            return self.pack_cycles * slicing.halo_factor * self.matmul.lanes * tiling.tile.vectors * tiling.panel_count
        return self._estimate_packing_cycles(scope) + self._estimate_m_load_cycles(scope)

    def _estimate_packing_cycles(self, scope: PackingScope) -> float:
        """Return the cycles to bring the operand into the private caches, packed in `scope`."""
        slicing, reuse_count = self.slicing, self.slicing.reuse_count
        match scope:
            case PackingScope.INT4:
                byte_count = self.matmul.batch_size * slicing.matrix_bytes / INT4_PER_WORD
                return estimate_fetch_cycles(byte_count, math.inf, self.machine)
            case PackingScope.UNPACKED:
                return self.fetch_cycles * self.fetch_count * self.operand.density * self._estimate_row_factor()
            case PackingScope.SHARED:
                return self.fetch_cycles * self.fetch_count + self._estimate_shared_packing_cycles()
            case PackingScope.THREAD:
                copy_count = min(self.replication, reuse_count * slicing.slice_count)
                return (self.pack_cycles + SOURCE_FETCH_FACTORS[scope] * self.source_cycles) * copy_count
            case PackingScope.OUTER:  # A panel is prefetched during all the strips of the previous one.
                source_cycles = self.source_cycles * (self._estimate_segment_factor() if slicing.is_m else 1)
                copy_cycles = self.pack_cycles * slicing.halo_factor + source_cycles
                return copy_cycles * self.workers_per_slice + self._estimate_overflow_cycles()
        source_cycles = (
            self.source_cycles * self.fetch_count * (self._estimate_segment_factor() if reuse_count > 1 else 1)
        )
        if scope is PackingScope.BLOCK:
            return source_cycles + self._estimate_block_packing_cycles()
        return source_cycles + self.pack_cycles * slicing.halo_factor * reuse_count + self._estimate_overflow_cycles()

    def _estimate_shared_packing_cycles(self) -> float:
        """Return the cycles to pack the operand in full, and to pass it from the cores that wrote it to its readers."""
        slicing = self.slicing
        if self.operand.is_prepacked:
            return 0
        reader_count = self.workers_per_slice if slicing.is_outer else min(self.machine.workers, slicing.reuse_count)
        coherence_cycles = estimate_coherence_cycles(slicing.total_bytes * (reader_count - 1), self.machine)
        if slicing.is_m:
            coherence_cycles *= SCALAR_COHERENCE_FACTOR
        copy_cycles = self.pack_cycles + SOURCE_FETCH_FACTORS[PackingScope.SHARED] * self.source_cycles
        return copy_cycles * slicing.matrix_count / self.matmul.batch_size + coherence_cycles

    def _estimate_block_packing_cycles(self) -> float:
        """Return the cycles for every task to pack each block. Only a task's first block is not prefetched."""
        slicing, caches, block_count = self.slicing, self.machine.caches, self.tiling.k_blocks / self.tiling.k_splits
        is_fast = True
        if slicing.is_m:
            is_fast = slicing.slice_bytes / block_count <= caches.l1_eviction_bytes or self.matmul.is_m_transposed
            if self.operand.density < 1 and slicing.slice_bytes <= caches.l2_budget:  # Masked narrow loads are slow.
                is_fast = False
        refetched_bytes = (self.fetch_count - 1) * self.matmul.batch_size * slicing.matrix_bytes * self.operand.density
        stall_cycles = refetched_bytes / CACHE_LINE_BYTES / block_count * self.machine.costs.line_stall_cycles
        return self.pack_cycles * BLOCK_PACKING_FACTORS[0 if is_fast else 1] * slicing.reuse_count + stall_cycles

    def _estimate_overflow_cycles(self) -> float:
        """Return the cycles to fetch a packed slice again in each task, if it does not stay in L2."""
        if self.slicing.slice_bytes <= self.machine.caches.l2_budget:
            return 0
        overflow = self.slicing.slice_bytes / self.machine.caches.l2_bytes
        return self.fetch_cycles * self.slicing.reuse_count * (L2_OVERFLOW_FACTOR * overflow**2 if overflow > 1 else 1)

    def _estimate_segment_factor(self) -> float:
        """Return the factor on fetching a slice to pack it, if it is a short segment of each row of a large source."""
        if not self.operand.has_contiguous_rows or self.slicing.matrix_bytes <= self.machine.caches.l2_budget:
            return 1
        segment_bytes = self.operand.size * self.matmul.itemsize / max(self.slicing.slice_count, 1)
        return 1 + self.machine.costs.strided_fetch_factor * min(CACHE_LINE_BYTES / segment_bytes, 1)

    def _estimate_row_factor(self) -> float:
        """Return the factor on fetching an unpacked N, if it has more strided rows than the prefetcher follows."""
        caches, factor = self.machine.caches, self.machine.costs.strided_fetch_factor
        if self.slicing.is_m or self._is_n_dense() or self.matmul.k_size <= MAX_STREAMS:
            return 1
        if self.slicing.matrix_bytes > caches.l2_bytes:
            return factor / self.operand.density**2  # A narrow panel uses only part of each line.
        is_evicted = self.slicing.matrix_bytes > caches.l1_eviction_bytes and self.tiling.m.size <= MAX_UNPACKED_ROWS
        return factor if is_evicted else 1

    def _count_n_passes(self) -> float:
        return self.tiling.strip_count * self.tiling.strip.rows / self.tiling.tile.rows

    def _is_n_dense(self) -> bool:
        is_unmasked = self.operand.is_unmasked_load or self.operand.is_converted
        return is_unmasked and self.matmul.n_k_stride <= self.tiling.tile.vectors * self.matmul.lanes

    def _estimate_m_load_cycles(self, scope: PackingScope) -> float:
        """Return the extra cycles of the inner loop if M's layout in `scope` uses L1 badly."""
        matmul, tiling, caches = self.matmul, self.tiling, self.machine.caches
        slowdown, k_stride = 0.0, tiling.strip.rows if self.operand.has_contiguous_rows else 0
        if scope is PackingScope.UNPACKED:
            row_stride, k_stride = _estimate_m_strides(matmul)
            if caches.estimate_l1_footprint(tiling.tile.rows + 1, row_stride * matmul.itemsize) > caches.l1_bytes:
                slowdown = SET_CONFLICT_SLOWDOWN
        block_bytes = matmul.k_size / tiling.k_blocks * k_stride * matmul.itemsize
        if k_stride >= matmul.lanes and block_bytes > caches.l1_bytes:  # Each tile touches every line of the block.
            slowdown += STRIDED_M_SLOWDOWNS[0 if block_bytes < caches.l2_block_budget else 1]
        n_vectors = tiling.panel_count * tiling.width * tiling.tile.vectors
        fma_count = matmul.batch_size * self.slicing.vector_count * matmul.lanes * n_vectors
        return slowdown * fma_count / self.machine.costs.fmas_per_cycle

    def _estimate_n_load_cycles(self, scope: PackingScope) -> float:
        """Return the extra cycles to gather N for packing, or else to load and convert it in the inner loop."""
        matmul, tiling, n, caches = self.matmul, self.tiling, self.operand, self.machine.caches
        if scope is PackingScope.INT4:
            vectors = tiling.tile.vectors
            widening = 1 / vectors if vectors < INT4_PER_WORD else 0  # The words of a narrower tile are zero-extended.
            return self._estimate_inner_loop_cycles(_count_conversions(matmul, n) + widening, 0)
        if scope is not PackingScope.UNPACKED:
            if n.contiguous_axis not in n.outer_axes or scope is PackingScope.SHARED:
                return 0
            copy_count = 1 if scope is PackingScope.OUTER else self.slicing.reuse_count
            return matmul.batch_size * self.slicing.vector_count * copy_count * self.machine.costs.gather_cycles
        slowdown = 0 if n.is_unmasked_load or n.is_converted else MASKED_LOAD_SLOWDOWN
        if not self._is_n_dense() and self._count_n_passes() > 2:
            block_bytes = max(
                self.slicing.matrix_bytes / tiling.panel_count / tiling.width / tiling.k_blocks,
                caches.estimate_l1_footprint(matmul.k_size / tiling.k_blocks, matmul.n_k_stride * matmul.itemsize),
            )
            is_small = self.slicing.matrix_bytes <= caches.l2_bytes or matmul.k_size <= K_SUM_BLOCK_SIZE
            slowdown += STRIDED_N_SLOWDOWNS[0 if block_bytes < caches.l1_bytes and is_small else 1]
        return self._estimate_inner_loop_cycles(_count_conversions(matmul, n, tiling.k_blocks == 1), slowdown)

    def _estimate_inner_loop_cycles(self, conversions: float, slowdown: float) -> float:
        """Return the extra cycles of all steps of K, if each vector of N takes `conversions` instructions."""
        matmul, tiling, tile = self.matmul, self.tiling, self.tiling.combined_tile
        step_cycles, conversion_cycles = _estimate_blocked_step_cycles(tiling), 0.0
        if conversions:
            group_size = max(estimate_point_count(find_group_axes(matmul.contraction, tiling.n) or matmul.k), 1)
            scaling_cycles = tile.vectors * tile.rows * self.machine.costs.group_scale_cycles / group_size
            conversion_cycles = _estimate_step_cycles(matmul, tile, tile.vectors * conversions) + scaling_cycles
        step_count = matmul.batch_size * tiling.panel_count * tiling.width * self._count_n_passes() * matmul.k_size
        return step_count * (slowdown * step_cycles + max(conversion_cycles - step_cycles, 0))
