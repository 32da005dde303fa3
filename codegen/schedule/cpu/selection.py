"""Selects the algorithm and the tiling of a contraction on a CPU, and runs the contraction scheduler with them."""

from __future__ import annotations

import contextlib
import heapq
import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from operator import attrgetter

from ...analysis.accesses import find_contiguous_axis
from ...analysis.contraction import Contraction
from ...analysis.cost_model import estimate_padded_extent
from ...analysis.kernel import KernelAnalysis, estimate_point_count, get_axis_names
from ...ir import TRUE, ErrorCode, Op, get_size_hint
from ...ir.dtype import FLOAT32
from ...machine import CACHE_LINE_BYTES, Machine
from ..contraction import tile_contractions, try_online_softmax
from ..epilogue import schedule_epilogue
from ..instructions import FMA, INSTRUCTIONS
from ..kinds import IllegalSchedule
from ..primitives import Schedule, Variant
from ..tiled_loops import TiledLoops
from ..tiling import LoopNames, Operand, PackingScope, RegisterTile, Strip, Tiling
from ..tuning import ScheduleOptions
from ..winograd import match_convolution, strip_transform
from .k_loops import find_group_loops, refine_k_loops
from .prefetches import has_uncached_keys
from .tiles import estimate_step_cycles, list_register_tiles
from .tilings import generate_tilings

MAX_TUNED_TILINGS = 8  # The autotuner measures this many, by estimated time.
FALLBACK_ACCUMULATORS = 8  # The fallback for non-finite values rarely runs, so it is kept quick to compile.
MIN_WINOGRAD_CHANNELS = 16  # With fewer, Winograd's transforms cost more than they save.
MIN_WINOGRAD_GRADIENT_ELEMENTS = 1 << 15  # With fewer, eager's weight gradient is twice as accurate as Winograd's.
MIN_VECTORIZED_CHANNELS = 8  # For packing to vectorize them.
MIN_PORTABLE_ELEMENTS = 1 << 14  # Smaller weights are simply stored once per tiling.
KEY_BLOCK_SIZE = 240  # A multiple of the heights of a chain's candidate tiles.


def schedule_contraction(contraction: Contraction, machine: Machine, options: ScheduleOptions) -> list[Variant]:
    """Return the variants for the cheapest tiling of `contraction`, or an empty list if no tiling is legal."""
    base_schedules = list(_generate_base_schedules(contraction, machine, options))
    if contraction.producers:
        return [Variant(_apply_tiling(_select_chain_tiling(base_schedules[-1], options), options))]
    tilings: Iterable[Tiling] = heapq.merge(
        *(generate_tilings(base, options) for base in base_schedules), key=attrgetter("cycles")
    )
    if options.shares_weights:
        tilings = _defer_unportable_tilings(tilings, options)
    candidates = list(itertools.islice(tilings, MAX_TUNED_TILINGS if options.tuning.needs_alternatives else 1))
    if not candidates:
        return []
    best = options.tuning.select_option("tiling", *candidates)
    schedule = _apply_tiling(best, options)
    if not any(node.op is Op.CHECK and node.arg is ErrorCode.NOT_FINITE for node in schedule.nodes):
        return [Variant(schedule)]
    # The fallback is valid for any values. It has small register tiles and the fewest shared packings.
    small_machine = replace(machine, registers=FALLBACK_ACCUMULATORS + 4)
    fallback = min(
        generate_tilings(Schedule.of(contraction.kernel.sink, small_machine), ScheduleOptions()),
        key=lambda tiling: [tiling.m_scope, tiling.n_scope].count(PackingScope.SHARED),
    )
    return [Variant(schedule), Variant(_apply_tiling(fallback, None), is_fallback=True)]


def _apply_tiling(tiling: Tiling, options: ScheduleOptions | None) -> Schedule:
    """Return the schedule of `tiling`. Without `options`, it has no prefetches, and factors out no scales."""
    base, contraction = tiling.base_schedule, _get_contraction(tiling.base_schedule)
    group = find_group_loops(tiling, contraction) if options else []
    tiling = replace(
        tiling,
        base_schedule=base.watch_products() if group or tiling.n_scope is PackingScope.INT4 else base,
        instruction=INSTRUCTIONS.get(contraction.products[0].values[0].arg, FMA),
        is_portable=bool(options and _has_portable_packing(tiling, options)),
    )
    loops = TiledLoops(tiling)
    return schedule_epilogue(refine_k_loops(tile_contractions(loops), loops, group, options), loops)


def _defer_unportable_tilings(tilings: Iterable[Tiling], options: ScheduleOptions) -> Iterator[Tiling]:
    """Yield `tilings` lazily, but last those whose packed weights would suit no other tile."""
    deferred = []
    for tiling in tilings:
        if _has_portable_packing(tiling, options) is False:
            deferred.append(tiling)
        else:
            yield tiling
    yield from deferred


def _has_portable_packing(tiling: Tiling, options: ScheduleOptions) -> bool | None:
    """Return whether N can be packed one cache line wide, a layout that suits every tile, or None if not required."""
    is_prepacked = options.shares_weights and tiling.n.is_frozen and tiling.n_scope is PackingScope.SHARED
    if not is_prepacked or tiling.n.element_count < MIN_PORTABLE_ELEMENTS:
        return None
    tile_bytes = tiling.tile.vectors * tiling.base_schedule.machine.vector_bytes
    return not tiling.is_k_vectorized and bool(tiling.n.axes) and tile_bytes % CACHE_LINE_BYTES == 0


def _generate_base_schedules(
    contraction: Contraction, machine: Machine, options: ScheduleOptions
) -> Iterator[Schedule]:
    """Yield the kernel rewritten for each instruction and algorithm that it can use."""
    schedule, first = Schedule.of(contraction.kernel.sink, machine), contraction.products[0]
    if first.mask is not TRUE and not contraction.producers:
        with contextlib.suppress(IllegalSchedule):
            schedule = schedule.zero_fill()
    flattened = _flatten_k(schedule)
    for name in (FMA.name, *machine.instructions):
        with contextlib.suppress(IllegalSchedule):
            yield flattened.tensorize(name)
    is_allowed = options.winograd and first.values[0].dtype is FLOAT32 and not contraction.producers
    if is_allowed and (match := match_convolution(_get_contraction(schedule))):
        image, windows = match
        is_gradient = windows[0].position in contraction.k
        is_small_gradient = is_gradient and estimate_point_count(image.free) < 9 * MIN_WINOGRAD_GRADIENT_ELEMENTS
        if estimate_point_count(contraction.k) >= 8 * MIN_WINOGRAD_CHANNELS and not is_small_gradient:
            yield _flatten_k(schedule.winograd())


def _flatten_k(schedule: Schedule) -> Schedule:
    """Merge a K over all pixels of a batch into one axis, which can be split anywhere. Packing does the indexing."""
    contraction = _get_contraction(schedule)
    axes = (find_contiguous_axis(strip_transform(side.operands[0]), side.axes) for side in contraction.operand_groups)
    if len(contraction.k) > 1 and all(
        axis is not None and get_size_hint(axis.extent) >= MIN_VECTORIZED_CHANNELS for axis in axes
    ):
        with contextlib.suppress(IllegalSchedule):
            return schedule.merge(*get_axis_names(contraction.k))
    return schedule


def _get_contraction(schedule: Schedule) -> Contraction:
    return Contraction(KernelAnalysis(schedule.sink))


def _select_chain_tiling(schedule: Schedule, options: ScheduleOptions) -> Tiling:
    """Return a tiling in which each task has one panel of queries, one per lane, and all the features.

    The softmax then needs no cross-lane reduction, and keys and values are broadcast from their buffers.
    """
    chain, machine = _get_contraction(schedule), schedule.machine
    attention, (key,) = chain.kernel.attention, chain.k
    assert attention is not None
    tile = options.tuning.select_option("tile", *_list_chain_tiles(chain, machine))
    key_blocks = attention.key_block_sizes

    def build_tiling(link: Contraction, key_block_size: int) -> Tiling:
        n, m = link.operand_groups
        is_last, (value,) = bool(link.producers), m.operands
        # 16-bit keys and values are converted one vector at a time, instead of as each element is broadcast.
        if value.op is not Op.CAST or value.src[0].op is not Op.LOAD:
            m_scope = PackingScope.UNPACKED
        elif key_block_size:
            m_scope = PackingScope.BLOCK if is_last else PackingScope.TASK
        else:
            is_shared_by_panels = not key.extent.free and len(attention.scores.free) > 2
            m_scope = PackingScope.THREAD if is_shared_by_panels else PackingScope.TASK
        return Tiling(
            schedule,
            Operand(m.operands, m.axes, contiguous_axis=m.axes[0] if is_last else link.k[0]),
            Operand(n.operands, n.axes),
            tile,
            Strip(-1, 1),
            m_scope,
            PackingScope.UNPACKED if is_last else PackingScope.OUTER,
            k_block_size=key_block_size if is_last else 0,
            row_tail="clamp" if key_blocks and not is_last else "mask",
            names=LoopNames("row", "column", "key"),
            producers=tuple(build_tiling(producer, key_block_size) for producer in link.producers),
        )

    max_keys = machine.caches.l2_bytes // 4 // (tile.vectors * machine.vector_bytes)  # Scores and weights share L2.
    if key_blocks or key.extent.high > max_keys:
        blocked = build_tiling(chain, key_blocks[0] if key_blocks else KEY_BLOCK_SIZE)
        if try_online_softmax(blocked):  # With any other pattern, the scores of all keys are staged.
            return blocked
    return build_tiling(chain, 0)


def _list_chain_tiles(chain: Contraction, machine: Machine) -> list[RegisterTile]:
    """Return the cheapest register tiles for `chain`, of those that do not cross a block of queries."""
    attention, lanes = chain.kernel.attention, machine.vector_bytes // chain.products[0].values[0].dtype.itemsize
    assert attention is not None
    (query,), (feature,) = (side.axes for side in chain.operand_groups)
    # Each panel reads all the keys and values, so wide panels pay off if those come from main memory.
    fetch_cycles = machine.costs.uncached_element_cycles if has_uncached_keys(chain, machine) else 0

    def estimate_cycles(tile: RegisterTile) -> float:
        panel_count = estimate_padded_extent(query.extent, tile.vectors * lanes) / tile.vectors
        tile_count = panel_count * estimate_padded_extent(feature.extent, tile.rows) / tile.rows
        return tile_count * (estimate_step_cycles(tile, machine) + tile.rows * fetch_cycles)

    block_size = math.gcd(*attention.query_block_sizes)  # 0 without blocks.
    tiles = (tile for tile in list_register_tiles(machine) if tile.vectors <= 4 and 48 % tile.rows == 0)
    return sorted((tile for tile in tiles if block_size % (tile.vectors * lanes) == 0), key=estimate_cycles)[:4]
