"""GPU schedules for row reductions, column reductions, both in one pass, and scans.

The kernel has one reduction axis and at most one spatial axis. Adjacent threads access adjacent elements: those of
one row if the reduction axis is contiguous, and otherwise those of adjacent columns.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from ...analysis.kernel import KernelAnalysis
from ...ir import Op
from ..axes import get_extent_hint, round_down_pow2, round_up_pow2
from ..primitives import Schedule
from .accesses import MAX_ACCESS_BYTES
from .steps import (
    BLOCK_THREADS,
    MAX_BLOCK_THREADS,
    BlockTiling,
    choose_vector_width,
    count_loaded_bytes,
    tile_grid_axis,
    tile_reduction_axis,
)

BYTES_IN_FLIGHT = 64  # Loaded by a thread before it stalls. Fewer waste bandwidth; more cost registers.
MAX_LOADS_IN_FLIGHT = 16  # The same limit in instructions, for loads that are not vectorized.
MAX_TRITON_LANES = 4  # In Triton, each lane has separate accumulators.
ROW_BLOCK_THREADS = 128  # Rows that need fewer threads share a block.
SEGMENT_BYTES = 64  # Bytes of one row that a warp should access together: two full sectors.
MIN_POINTS_PER_THREAD = 8  # For a short row. With fewer, the cross-thread reduction dominates.
MAX_REGISTER_BYTES = 64  # Of a row, per thread. A longer row is reloaded from the cache in each pass.
MAX_CACHED_ROW_BYTES = 56 << 10  # Longer rows stay in the cache only if few, larger blocks run at once.
MAX_UNSPLIT_ROW_LENGTH = 1 << 15  # Elements that one block reduces in about the time of a second launch.
MAX_UNSPLIT_COLUMN_LENGTH = 1 << 9
SPLIT_WAVES = 2  # Full grids in all blocks of a split reduction: enough to amortise the last wave.
COLUMN_THREADS = 32  # On the spatial axis. The block's other threads are on the reduction axis.
MAX_COLUMN_SPLITS = 256  # Each split writes and reads one row of partial results.
MAX_SCAN_SPLITS = 32  # In a column scan, each split serially combines all earlier ones.
MIXED_POINTS = 8  # Of a row, per thread. Each needs a register for every column reduction.
MIXED_ROW_UNROLL = 4  # Rows in flight per thread, or half as many with the widest loads.
MIXED_OCCUPANCY = 1 / 4  # The fraction of a full grid that is resident when each thread uses all its registers.
MAX_MIXED_ROW_LENGTH = MAX_BLOCK_THREADS * MIXED_POINTS // 2

type TilingFunction = Callable[[Schedule, str, BlockTiling], Schedule]


class ReductionScheduler:
    """Schedules a reduction or scan over `reduction_axis`. `may_split` allows a second launch."""

    def __init__(
        self, schedule: Schedule, spatial_axis: str | None, reduction_axis: str, may_split: bool = True
    ) -> None:
        self.schedule, self.may_split = schedule, may_split
        self.spatial_axis, self.reduction_axis = spatial_axis, reduction_axis
        self.output_count = get_extent_hint(schedule, spatial_axis)
        self.length = get_extent_hint(schedule, reduction_axis)
        self.point_bytes = count_loaded_bytes(schedule, spatial_axis, reduction_axis)
        self.resident_threads = schedule.machine.resident_threads
        self.max_lanes = MAX_TRITON_LANES if schedule.machine.has_block_tensors else MAX_ACCESS_BYTES
        analysis, axis = KernelAnalysis(schedule.sink), schedule.get_axis(reduction_axis)
        reductions = (node for node in analysis.combining_ops if node.op is Op.REDUCE and axis in node.ranges)
        self.is_multi_pass = any(map(analysis.is_revisited, reductions))
        self.is_static, self.has_scan = axis.extent.op is Op.CONST, analysis.has_scan

    def schedule_rows(self) -> Schedule:
        """Return the schedule for a contiguous reduction axis."""
        has_few_rows = self.output_count * BLOCK_THREADS < self.resident_threads // 2
        may_be_long = self.length > MAX_UNSPLIT_ROW_LENGTH or not (self.is_static or self.spatial_axis)
        if self.is_multi_pass:
            is_cached = self.length * self.point_bytes <= MAX_CACHED_ROW_BYTES
            tiling = self._choose_row_tiling(MAX_BLOCK_THREADS // 2 if is_cached else MAX_BLOCK_THREADS)
        elif self.may_split and has_few_rows and may_be_long:
            block_count = MAX_BLOCK_THREADS if self.has_scan else SPLIT_WAVES * self.resident_threads // BLOCK_THREADS
            tiling = self._choose_row_tiling(BLOCK_THREADS)
            return self._split_reduction(block_count // self.output_count, tiling, self._tile_rows)
        else:
            tiling = self._choose_row_tiling(MAX_BLOCK_THREADS if has_few_rows else BLOCK_THREADS)
        return self._tile_rows(self.schedule, self.reduction_axis, tiling)

    def _count_points_in_flight(self, lanes: int) -> int:
        """Return how many points a thread loads before it stalls: fewer if the kernel would not fill the GPU."""
        points = min(round_down_pow2(BYTES_IN_FLIGHT // self.point_bytes), MAX_LOADS_IN_FLIGHT * lanes)
        while points > lanes and self.output_count * self.length < points * self.resident_threads // 4:
            points //= 2
        return max(points, lanes)

    def _choose_row_tiling(self, max_threads: int) -> BlockTiling:
        """Return the tiling of the reduction axis. One tile covers the full row if the row fits in registers."""
        lanes = min(choose_vector_width(self.schedule, self.reduction_axis), self.max_lanes)
        points, vector_count = self._count_points_in_flight(lanes), math.ceil(self.length / lanes)
        busy_threads = round_up_pow2(math.ceil(self.length / max(MIN_POINTS_PER_THREAD, lanes)))
        min_threads = min(busy_threads, max(SEGMENT_BYTES // (2 * lanes), 1))
        threads = max(round_up_pow2(math.ceil(self.length / points)), min_threads)
        if threads > min_threads and 2 * self.length <= 3 * points * (threads // 2):
            threads //= 2  # Otherwise many threads would be idle.
        fits_in_registers = self.is_static and self.length * self.point_bytes <= max_threads * MAX_REGISTER_BYTES
        if threads <= max_threads or (self.is_multi_pass and fits_in_registers):
            threads = min(threads, max_threads)
            return BlockTiling(math.ceil(vector_count / threads), threads, lanes)
        if self.is_multi_pass:  # Low register use lets a second block be resident.
            points = min(points, MAX_LOADS_IN_FLIGHT)
        return BlockTiling(points // lanes, max_threads, lanes)

    def _tile_rows(self, schedule: Schedule, name: str, tiling: BlockTiling) -> Schedule:
        """Tile the reduction axis `name` by `tiling`, with several rows in a block if they are short."""
        if self.spatial_axis:
            threads = min(max(ROW_BLOCK_THREADS // tiling.threads, 1), round_up_pow2(self.output_count))
            thread_bytes = tiling.unroll_factor * tiling.lanes * count_loaded_bytes(schedule, self.spatial_axis, name)
            has_many_rows = self.output_count * tiling.threads >= 2 * self.resident_threads
            unroll_factor = 2 if thread_bytes <= BYTES_IN_FLIGHT // 4 and has_many_rows else 1
            schedule = tile_grid_axis(schedule, self.spatial_axis, BlockTiling(unroll_factor, threads))
        return tile_reduction_axis(schedule, name, tiling)

    def schedule_columns(self, contiguous_columns: int) -> Schedule:
        """Return the schedule for a strided reduction axis. `contiguous_columns` outputs are adjacent in memory."""
        spatial_axis, length, is_multi_pass = self.spatial_axis, self.length, self.is_multi_pass
        assert spatial_axis is not None
        max_lanes = 2 if is_multi_pass or self.has_scan else max(self.output_count * length // self.resident_threads, 1)
        max_lanes = min(max_lanes, self.max_lanes)
        lanes = choose_vector_width(self.schedule, spatial_axis, max_lanes, loop=self.reduction_axis)
        vector_count = math.ceil(self.output_count / lanes)
        unroll_factor = min(max(self._count_points_in_flight(lanes) // lanes, 4), length)
        max_spatial_threads = COLUMN_THREADS if self.may_split else COLUMN_THREADS // 4
        spatial_threads = min(round_up_pow2(math.ceil(contiguous_columns / lanes)), max_spatial_threads)
        block_size = MAX_BLOCK_THREADS // 2 if is_multi_pass or not self.may_split else BLOCK_THREADS
        threads = min(block_size // spatial_threads, round_up_pow2(math.ceil(length / unroll_factor)))
        if not is_multi_pass:
            threads = min(threads, round_up_pow2(self.resident_threads // vector_count))
        elif self.is_static and length * lanes <= 2 * MAX_LOADS_IN_FLIGHT * threads:
            unroll_factor = math.ceil(length / threads)
        spatial_threads = min(max(BLOCK_THREADS // threads, spatial_threads), round_up_pow2(vector_count))
        spatial_tiling = BlockTiling(1, spatial_threads, lanes)
        # In a scan, each thread has consecutive points, so that it contributes only one total.
        tiling = BlockTiling(1, threads, unroll_factor) if self.has_scan else BlockTiling(unroll_factor, threads)

        def tile_columns(schedule: Schedule, name: str, tiling: BlockTiling) -> Schedule:
            return tile_grid_axis(tile_reduction_axis(schedule, name, tiling), spatial_axis, spatial_tiling)

        has_few_threads = vector_count * threads < self.resident_threads // 2
        if self.may_split and not is_multi_pass and length > MAX_UNSPLIT_COLUMN_LENGTH and has_few_threads:
            split_count = min(
                SPLIT_WAVES * self.resident_threads // (vector_count * threads),
                MAX_SCAN_SPLITS if self.has_scan else MAX_COLUMN_SPLITS,
                length // (4 * tiling.tile_size),
            )
            return self._split_reduction(split_count, tiling, tile_columns)
        return tile_columns(self.schedule, self.reduction_axis, tiling)

    def _split_reduction(self, split_count: int, tiling: BlockTiling, apply_tiling: TilingFunction) -> Schedule:
        """Split the reduction over about `split_count` blocks. A second launch combines them in a fixed order."""
        schedule, name = self.schedule, self.reduction_axis
        chunk_size = math.ceil(self.length / (max(split_count, 1) * tiling.tile_size)) * tiling.tile_size
        if schedule.get_axis(name).extent.high <= chunk_size:
            return apply_tiling(schedule, name, tiling)
        schedule = schedule.split(name, chunk_size, "part").rfactor(name, partials="later").parallel(name)
        if not self.has_scan:
            schedule = _fork_final_stores(schedule, name) if self.spatial_axis else schedule
            return _combine_partials(apply_tiling(schedule, "part", tiling), self.spatial_axis)
        schedule = apply_tiling(schedule, "part", tiling)
        has_one_row_per_block = f"{self.spatial_axis}_thread" not in schedule.axes
        if has_one_row_per_block and "part_thread" in schedule.axes:
            return tile_reduction_axis(schedule, "later", BlockTiling(1, BLOCK_THREADS))
        return schedule


def _fork_final_stores(schedule: Schedule, reduction_axis: str) -> Schedule:
    """Give the stores of the reduced results separate axes, so that the second launch has its own schedule."""
    final_stores = [store for store in schedule.sink.src if schedule.get_axis(reduction_axis) not in store.ranges]
    for buffer in dict.fromkeys(store.array.arg for store in final_stores):
        schedule = schedule.fork(buffer, "_last")
    return schedule


def _combine_partials(schedule: Schedule, spatial_axis: str | None) -> Schedule:
    scheduler = ReductionScheduler(schedule, spatial_axis and f"{spatial_axis}_last", "later", may_split=False)
    return scheduler.schedule_columns(scheduler.output_count) if spatial_axis else scheduler.schedule_rows()


def schedule_mixed_reductions(schedule: Schedule, row_axis: str, column_axis: str) -> Schedule:
    """Schedule row and column reductions in one pass: each thread sums fixed columns over a chunk of the rows."""
    lanes = choose_vector_width(schedule, column_axis, MIXED_POINTS)
    vector_count = math.ceil(get_extent_hint(schedule, column_axis) / lanes)
    threads = min(round_up_pow2(math.ceil(vector_count * lanes / MIXED_POINTS)), MAX_BLOCK_THREADS)
    column_tiling = BlockTiling(math.ceil(vector_count / threads), threads, lanes)
    unroll_factor = MIXED_ROW_UNROLL // 2 if lanes == MIXED_POINTS else MIXED_ROW_UNROLL
    rows_in_flight = MIXED_OCCUPANCY * schedule.machine.resident_threads / threads * unroll_factor
    chunk_size = math.ceil(get_extent_hint(schedule, row_axis) / rows_in_flight) * unroll_factor
    schedule = schedule.split(row_axis, max(chunk_size, MIXED_ROW_UNROLL), "part").rfactor(row_axis, partials="later")
    schedule = _fork_final_stores(schedule, row_axis).reorder(row_axis, "part", column_axis)
    schedule = tile_reduction_axis(schedule, "part", BlockTiling(unroll_factor))
    schedule = tile_grid_axis(schedule, row_axis, BlockTiling(1, max(ROW_BLOCK_THREADS // threads, 1)))
    return _combine_partials(tile_reduction_axis(schedule, column_axis, column_tiling), column_axis)
