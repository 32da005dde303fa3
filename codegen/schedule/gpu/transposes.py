"""GPU schedules for kernels that load along one axis and store along another. Tiles are staged in shared memory."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ...analysis.kernel import get_stride_size
from ...ir import Op, UOp, get_size_hint
from ..axes import get_extent_hint, round_down_pow2, round_up_pow2
from ..packing import find_transposed_loads
from ..primitives import Schedule
from .steps import BLOCK_THREADS, BlockTiling, choose_vector_width, tile_axis, tile_reduction_axis

TILE_WIDTH = 64
TILE_BYTES = 1 << 13  # Per block, so that several blocks fit in a multiprocessor.
MIN_TRANSPOSE_EXTENT = 16  # With a smaller extent or stride, the cache absorbs the transpose.
SECTOR_BYTES = 32  # The smallest memory transaction.
ROW_TILE_BYTES = 36 << 10  # Leaves space in 48 KB for padding and for per-warp partial results.
ROW_TILE_THREADS = 512


def _find_transposed_loads(schedule: Schedule, store_axis: str, load_axis: str) -> list[UOp]:
    """Return the loads of buffers that are contiguous along `load_axis` and have a large stride along `store_axis`."""
    loads = (load for load in find_transposed_loads(schedule, load_axis, store_axis) if load.array.op is Op.BUFFER)
    return [load for load in loads if get_stride_size(load, schedule.get_axis(store_axis)) >= MIN_TRANSPOSE_EXTENT]


def _find_load_axis(schedule: Schedule, store_axis: UOp, candidates: Sequence[UOp]) -> tuple[str | None, list[str]]:
    """Return the first of `candidates` along which a transposed load is contiguous, or None, and the others."""
    for axis in candidates:
        is_long = min(get_size_hint(axis.extent), get_size_hint(store_axis.extent)) >= MIN_TRANSPOSE_EXTENT
        if is_long and _find_transposed_loads(schedule, store_axis.arg, axis.arg):
            return axis.arg, [other.arg for other in candidates if other is not axis]
    return None, []


def schedule_tiled_transpose(schedule: Schedule, axes: Sequence[UOp]) -> Schedule | None:
    """Tile the last of `axes` with a load's contiguous axis, so that loads and stores coalesce, or return None."""
    store_axis, is_triton = axes[-1].arg, schedule.machine.has_block_tensors
    load_axis, outer_axes = _find_load_axis(schedule, axes[-1], axes[:-1])
    if load_axis is None:
        return None
    point_bytes = sum(load.dtype.itemsize for load in _find_transposed_loads(schedule, store_axis, load_axis))
    max_bytes = TILE_BYTES // 2 if is_triton else TILE_BYTES  # Triton holds two copies of a tile in registers.
    tile_size = max(round_down_pow2(max_bytes // point_bytes), BLOCK_THREADS * 4)
    # Unaligned rows end in a partial sector, and wider tiles have fewer of those per element.
    is_aligned = all(get_stride_size(store, schedule.get_axis(load_axis)) % 8 == 0 for store in schedule.sink.src)
    full_height, full_width = (round_up_pow2(get_extent_hint(schedule, name)) for name in (load_axis, store_axis))
    min_width = min(full_width, TILE_WIDTH if is_aligned or is_triton else 2 * TILE_WIDTH)
    height = min(full_height, tile_size // min_width)
    width = min(full_width, tile_size // height)
    grid_axes = [load_axis, store_axis]
    schedule = schedule.reorder(*outer_axes, *grid_axes).tile(grid_axes, [height, width], ["y", "x"], "mask")
    if is_triton:  # Triton does the staging. Its tiles are narrow, so the store axis varies fastest.
        return schedule.bind("y", threads=1).bind("x", threads=BLOCK_THREADS).parallel(*outer_axes, *grid_axes)
    # The shorter axis varies fastest, so that tiles which share a sector along either axis run close in time.
    grid_axes = sorted(grid_axes, key=lambda name: -get_extent_hint(schedule, name))
    schedule = _stage_transposed_loads(schedule, store_axis, "x", "y", BLOCK_THREADS)
    return _distribute_tile(schedule, "y", "x", BLOCK_THREADS).parallel(*outer_axes, *grid_axes)


def schedule_transposed_reduction(schedule: Schedule, spatial_axes: Sequence[UOp], row: UOp) -> Schedule | None:
    """Transpose several full, strided rows in each block before reducing them, or return None if too few fit."""
    load_axis, outer_axes = _find_load_axis(schedule, row, spatial_axes)
    if load_axis is None or row.extent.op is not Op.CONST:
        return None
    name, row_length = row.arg, round_up_pow2(row.extent.arg)
    itemsizes = [load.dtype.itemsize for load in _find_transposed_loads(schedule, name, load_axis)]
    max_rows = round_down_pow2(ROW_TILE_BYTES // (row_length * sum(itemsizes)))
    if max_rows * min(itemsizes) < SECTOR_BYTES:
        return None
    tile_rows = min(max_rows, 2 * MIN_TRANSPOSE_EXTENT)
    schedule = schedule.reorder(*outer_axes, load_axis, name)
    schedule = schedule.split(load_axis, tile_rows, "y", tail="mask").pad_to(name, row_length)
    if schedule.machine.has_block_tensors:
        return schedule.bind("y", threads=1).bind(name, threads=ROW_TILE_THREADS).parallel(*outer_axes, load_axis)
    schedule = _stage_transposed_loads(schedule, load_axis, name, "y", ROW_TILE_THREADS)
    schedule = tile_reduction_axis(schedule, "y", BlockTiling(1, tile_rows))
    lanes = choose_vector_width(schedule, name, 2)
    threads = min(ROW_TILE_THREADS // tile_rows, row_length // lanes)
    schedule = tile_reduction_axis(schedule, name, BlockTiling(row_length // (threads * lanes), threads, lanes))
    return schedule.parallel(*outer_axes, load_axis)


def _stage_transposed_loads(schedule: Schedule, at: str, store_axis: str, load_axis: str, block_size: int) -> Schedule:
    for number, load in enumerate(schedule.get_handles(_find_transposed_loads(schedule, store_axis, load_axis))):
        suffix = f"_tile{number}"
        schedule = schedule.stage(load, at, [store_axis, load_axis], fresh=suffix)
        schedule = _distribute_tile(schedule, store_axis + suffix, load_axis + suffix, block_size)
    return schedule


def _distribute_tile(schedule: Schedule, outer: str, inner: str, block_size: int) -> Schedule:
    """Distribute the axes `outer` and `inner`, whose extents are powers of two, over one block."""
    inner_lanes = choose_vector_width(schedule, inner)
    inner_threads = min(get_extent_hint(schedule, inner) // inner_lanes, block_size)
    outer_threads = min(block_size // inner_threads, get_extent_hint(schedule, outer))
    for name, threads, lanes in ((outer, outer_threads, 1), (inner, inner_threads, inner_lanes)):
        unroll_factor = math.ceil(get_extent_hint(schedule, name) / (threads * lanes))
        schedule = tile_axis(schedule, name, BlockTiling(unroll_factor, threads, lanes)).upcast(name, "unroll")
    return schedule
