"""The tilings of matmuls and attention for Triton, in which one program computes one tile with `tl.dot`.

The left operand's side is N, which is distributed over the threads as a CPU distributes it over vector lanes.
"""

from __future__ import annotations

import math
from dataclasses import replace

from ...analysis.collisions import find_colliding_axes
from ...analysis.contraction import Contraction, NotAContractionError
from ...analysis.kernel import KernelAnalysis, estimate_point_count, is_ragged
from ...ir import UOp, get_size_hint
from ...machine import Machine
from ..axes import merge_axes, round_up_pow2
from ..contraction import try_online_softmax
from ..instructions import TILE_DOTS, Instruction, can_tensorize, get_operand_dtype
from ..primitives import Schedule
from ..tiling import LoopNames, Operand, RegisterTile, Strip, Tiling

WARP_GROUP_THREADS = 128  # Threads that issue a tensor core instruction together.
MAX_TILE_ACCUMULATORS = 1 << 14  # Per tile of 16-bit operands: 64 registers per thread in two warp groups.
TILE_MN_BYTES = 256
TILE_K_BYTES = 128  # One line of shared memory.
# Of a chain's queries and keys. Several such programs share a multiprocessor, which hides latency.
CHAIN_TILE_BYTES = 128
MAX_HEAD_TILE_SIZE = 128  # A wider head needs several tiles, and each recomputes the scores.
# One program loops over all keys. With few programs and more keys, the library's three launches are faster.
MAX_LOW_OCCUPANCY_KEYS = 512


def select_tiling(analysis: KernelAnalysis, machine: Machine) -> Tiling | None:
    """Return the tiling of a kernel whose contractions `tl.dot` can compute, or None for any other kernel."""
    try:
        contraction = Contraction.from_kernel(analysis, needs_shared_operand=False)
    except NotAContractionError:
        return None
    instructions = [
        next((instruction for instruction in TILE_DOTS if can_tensorize(instruction, [product])), None)
        for product in analysis.contractions
    ]
    if (instruction := instructions[0]) is None or None in instructions:
        return None
    if any(axis.extent.free and not (contraction.producers and is_ragged(axis)) for axis in analysis.axes):
        return None
    schedule = Schedule.of(analysis.sink, machine)
    if contraction.producers:
        return _tile_chain(schedule, contraction, instruction)
    if any(map(find_colliding_axes, analysis.sink.src)) or not all(side.axes for side in contraction.operand_groups):
        return None
    for axes in (*(side.axes for side in contraction.operand_groups), contraction.k):
        schedule = merge_axes(schedule, analysis.sort_by_stride(axes))
    return _tile_matmul(schedule, Contraction(KernelAnalysis(schedule.sink)), instruction)


def is_faster_than_library(kernel: UOp, machine: Machine) -> bool:
    """Return whether `kernel` is attention that runs in one pass, on tensor cores, with enough programs."""
    analysis = KernelAnalysis(kernel)
    attention = analysis.attention
    if not attention or not (tiling := select_tiling(analysis, replace(machine, has_block_tensors=True))):
        return False
    if is_ragged(attention.key_axis):  # No library kernel is block-sparse.
        return True
    batch_size = estimate_point_count(attention.scores.free - {attention.key_axis, attention.query_axis})
    program_count = batch_size * math.ceil(get_size_hint(attention.query_axis.extent) / tiling.tile.vectors)
    return (
        max(get_size_hint(axis.extent) for axis in (*attention.scores.ranges, *tiling.m.axes)) <= MAX_HEAD_TILE_SIZE
        and (program_count >= machine.workers or get_size_hint(attention.key_axis.extent) <= MAX_LOW_OCCUPANCY_KEYS)
        and all(get_operand_dtype(node.values[0]).is_half for node in (attention.scores, attention.output))
        and try_online_softmax(tiling) is not None
    )


def _tile_matmul(schedule: Schedule, contraction: Contraction, instruction: Instruction) -> Tiling:
    """Return the largest tiles that fit in the registers and still occupy every multiprocessor."""
    products, shape = contraction.products, instruction.shape
    itemsize = get_operand_dtype(products[0].values[0]).itemsize
    (n_axis,), (m_axis,) = (side.axes for side in contraction.operand_groups)
    n_size = _choose_tile_size(n_axis, shape.n, TILE_MN_BYTES // itemsize)
    m_size = _choose_tile_size(m_axis, shape.m, TILE_MN_BYTES // itemsize)
    k_size = _choose_tile_size(contraction.k[0], shape.k, TILE_K_BYTES // itemsize)
    output_count = estimate_point_count(products[0].free)
    max_area = min(output_count // schedule.machine.workers, MAX_TILE_ACCUMULATORS // len(products))
    while (n_size > 2 * shape.n or m_size > 2 * shape.m) and n_size * m_size > max_area:
        n_size, m_size = (n_size // 2, m_size) if n_size > m_size else (n_size, m_size // 2)
    tiling = _build_tiling(
        schedule, contraction, instruction, m_size, n_size, k_size, LoopNames("column", "row", "depth")
    )
    is_large = n_size * m_size * len(products) >= MAX_TILE_ACCUMULATORS
    return replace(tiling, threads=2 * WARP_GROUP_THREADS) if is_large else tiling


def _tile_chain(schedule: Schedule, contraction: Contraction, instruction: Instruction) -> Tiling:
    """Return tiles that cover a head, and do not cross the blocks of queries and keys that a mask skips."""
    attention, shape = contraction.kernel.attention, instruction.shape
    assert attention is not None
    max_size = CHAIN_TILE_BYTES // get_operand_dtype(attention.scores.values[0]).itemsize
    query_size = math.gcd(_choose_tile_size(attention.query_axis, shape.n, max_size), *attention.query_block_sizes)
    key_size = math.gcd(_choose_tile_size(attention.key_axis, shape.k, max_size), *attention.key_block_sizes)
    feature_size = _choose_tile_size(contraction.operand_groups[1].axes[0], shape.m, MAX_HEAD_TILE_SIZE)
    producers = []
    for number, producer in enumerate(contraction.producers):
        head_size = _choose_tile_size(producer.k[0], shape.k, MAX_HEAD_TILE_SIZE)
        names = LoopNames("key", "query", f"depth{number or ''}")
        producers.append(_build_tiling(schedule, producer, instruction, key_size, query_size, head_size, names))
    names = LoopNames("feature", "query", "key")
    tiling = _build_tiling(schedule, contraction, instruction, feature_size, query_size, key_size, names)
    return replace(tiling, producers=tuple(producers))


def _choose_tile_size(axis: UOp, min_size: int, max_size: int) -> int:
    return min(max(round_up_pow2(get_size_hint(axis.extent)), min_size), max_size)


def _build_tiling(
    schedule: Schedule,
    contraction: Contraction,
    instruction: Instruction,
    m_size: int,
    n_size: int,
    k_size: int,
    names: LoopNames,
) -> Tiling:
    n, m = (Operand(side.operands, side.axes) for side in contraction.operand_groups)
    tiling = Tiling(schedule, m, n, RegisterTile(n_size, m_size), Strip(0, m_size), k_block_size=k_size)
    return replace(tiling, instruction=instruction, threads=WARP_GROUP_THREADS, names=names)
