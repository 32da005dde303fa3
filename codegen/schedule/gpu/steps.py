"""Sequences of schedule primitives that the GPU heuristics share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ...analysis.kernel import KernelAnalysis
from ...ir import ONE, ZERO, Op, UOp, get_size_hint
from ..axes import get_extent_hint, round_up_pow2
from ..primitives import Schedule, Tail
from .accesses import MAX_ACCESS_BYTES, choose_lane_count

BLOCK_THREADS = 256  # Several such blocks share a multiprocessor, which hides memory latency.
MAX_BLOCK_THREADS = 1024
MAX_FLOAT32_ADDITIONS = 64  # More would round worse than eager, so they accumulate in float64.


class BlockTiling(NamedTuple):
    """The tile of an axis that a block covers: `unroll_factor` vectors of `lanes` consecutive points per thread."""

    unroll_factor: int = 1
    threads: int = 1
    lanes: int = 1

    @property
    def tile_size(self) -> int:
        return self.unroll_factor * self.threads * self.lanes


def choose_vector_width(
    schedule: Schedule,
    name: str,
    max_lanes: int = MAX_ACCESS_BYTES,
    unrolled_axes: Sequence[UOp] = (),
    loop: str | None = None,
) -> int:
    """Return the vector width for axis `name`. With `loop`, only the accesses that vary in that loop count."""
    accesses = [a for a in KernelAnalysis(schedule.sink).accesses if a.array.op is Op.BUFFER or not a.array.free]
    if loop:
        accesses = [access for access in accesses if schedule.get_axis(loop) in access.index.free]
    max_lanes = min(max_lanes, get_extent_hint(schedule, name))
    return choose_lane_count(accesses, schedule.get_axis(name), max_lanes, unrolled_axes)


def tile_axis(schedule: Schedule, name: str, tiling: BlockTiling, tail: Tail = "mask") -> Schedule:
    """Split axis `name` by `tiling`, leaving it as the loop over tiles.

    A thread axis that is bound later varies faster in the thread index.
    """
    is_triton, thread_count = schedule.machine.has_block_tensors, tiling.threads
    tiling = _adapt_tiling_to_triton(schedule, tiling, tail) if is_triton else tiling
    copy, thread, lane = (f"{name}_{suffix}" for suffix in ("copy", "thread", "lane"))
    factors = {inner: factor for inner, factor in zip((copy, thread, lane), tiling, strict=True) if factor > 1}
    outer, points = name, tiling.tile_size
    for inner, factor in factors.items():
        schedule = schedule.split(outer, points, inner, tail=tail)
        outer, points = inner, points // factor
    if is_triton:
        for inner, threads in ((thread, thread_count), (lane, 1)):
            if factors.pop(inner, None):
                schedule = schedule.bind(inner, threads=threads)
    for inner in reversed(factors):  # A scan must be factored from the innermost axis outwards.
        schedule = schedule.bind(inner) if inner == thread else schedule.upcast(inner, "unroll")
    return schedule


def _adapt_tiling_to_triton(schedule: Schedule, tiling: BlockTiling, tail: Tail) -> BlockTiling:
    """Fold `tiling` into one block dimension, which Triton distributes over threads itself.

    The unroll factor remains where it is reduced, or is not a power of two. Triton cannot see that adjacent points
    share an index that was computed in floating point, so in that case the lanes are a second dimension.
    """
    unroll_factor, lanes = tiling.unroll_factor, 1
    if tail == "mask" and unroll_factor == round_up_pow2(unroll_factor):
        unroll_factor = 1
    if tail == "mask" and any(n.op is Op.CAST and n.dtype.is_int and n.src[0].dtype.is_float for n in schedule.nodes):
        lanes = tiling.lanes
    return BlockTiling(unroll_factor, tiling.tile_size // (unroll_factor * lanes), lanes)


def tile_reduction_axis(schedule: Schedule, name: str, tiling: BlockTiling) -> Schedule:
    """Tile the reduction axis `name`. Each tile is reduced pairwise before it is combined with the accumulator."""
    schedule = tile_axis(schedule, name, tiling, "peel")
    axis = schedule.get_axis(name)
    if axis.extent is ONE:
        return schedule.upcast(name, "unroll")
    combining_ops = KernelAnalysis(schedule.sink).combining_ops
    is_reduced = any(node.op is Op.REDUCE and axis in node.ranges for node in combining_ops)
    if not is_reduced or tiling.unroll_factor * tiling.lanes == 1:
        return schedule
    # If every reduction has one accumulator, combining in float64 costs one addition.
    is_scalar = all(node.op is Op.REDUCE and node.arg.arity == 1 for node in combining_ops)
    return schedule.rfactor(name, wide=axis.extent.high > MAX_FLOAT32_ADDITIONS and is_scalar)


def tile_grid_axis(schedule: Schedule, name: str, tiling: BlockTiling) -> Schedule:
    """Tile the spatial axis `name`, and run each tile in a block of its own."""
    if schedule.get_axis(name).extent % tiling.lanes is not ZERO:
        # A vector access cannot be partly masked, so the block with the tail is peeled.
        schedule = schedule.split(name, tiling.tile_size, f"{name}_in", tail="peel")
        return tile_axis(schedule, f"{name}_in", tiling).parallel(name)
    return tile_axis(schedule, name, tiling).parallel(name)


def count_loaded_bytes(schedule: Schedule, *names: str | None) -> int:
    """Return the bytes read per point by the loads that vary along all the axes `names`, except broadcast ones."""
    axes = {schedule.get_axis(name) for name in names if name}
    loads = [node for node in schedule.nodes if node.op is Op.LOAD and axes <= node.index.free]
    max_index = max((get_size_hint(load.index) for load in loads), default=0)
    return max(sum(load.dtype.itemsize for load in loads if 4 * get_size_hint(load.index) >= max_index), 2)
