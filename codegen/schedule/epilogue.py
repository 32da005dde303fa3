"""Schedules the loops that read a contraction's staged results, and store them in the output's memory order."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from ..analysis.accesses import has_mergeable_strides
from ..analysis.kernel import (
    KernelAnalysis,
    estimate_graph_cost,
    get_axis_names,
    get_stride_hint,
    is_contiguous,
    is_ragged,
)
from ..ir import ErrorCode, Op, UOp
from ..ir.dtype import INDEX, VOID
from .axes import merge_axes
from .packing import MIN_STAGED_COST, stage_transposed_loads, vectorize_loop
from .primitives import Schedule
from .tiled_loops import EPILOGUE_SUFFIX, TiledLoops


def schedule_epilogue(schedule: Schedule, loops: TiledLoops) -> Schedule:
    """Vectorize the epilogue of a contraction in register tiles, and parallelize the tasks."""
    tasks, layout, lanes = loops.output_tasks, loops.result_layout, loops.lanes
    at = tasks[-1] if tasks else None
    if loops.k_splits:
        schedule = schedule.parallel(*loops.add_suffix(loops.tasks)).reorder(*tasks, *layout, *loops.k_splits)
    if loops.producers:
        layout = [name + EPILOGUE_SUFFIX for name in layout]
    elif loops.points:
        schedule, layout = _unroll_winograd_tiles(schedule, loops, at)
    if loops.tiling.has_row_streams:
        lanes = min(lanes, schedule.get_axis(loops.rows[1]).extent.high)
    elif loops.rows and loops.columns and not loops.tiling.is_k_vectorized:
        schedule = _hoist_row_invariants(schedule, layout[-1], at, lanes)
    schedule = _vectorize_stores(schedule, layout, lanes)
    tasks = list(itertools.takewhile(lambda name: not is_ragged(schedule.get_axis(name)), tasks))
    return schedule.parallel(*tasks) if tasks else schedule


def _unroll_winograd_tiles(schedule: Schedule, loops: TiledLoops, at: str | None) -> tuple[Schedule, list[str]]:
    """Unroll the inverse transform of each Winograd tile. Return the schedule, and the layout of the results."""
    store, layout = loops.contraction.kernel.sink.src[0], loops.result_layout
    pairs = unrolled = get_axis_names(axis for axis in store.ranges if axis not in loops.contraction.products[0].free)
    if pairs and not is_contiguous(schedule.sink.src[0], schedule.get_axis(layout[-1])):
        # The outputs of each tile go to a second stage, to be transposed together with adjacent tiles.
        pair_by_row = dict(zip(loops.rows[::-1], pairs[::-1], strict=False))
        interleaved = (name for row in loops.rows for name in (row, pair_by_row.get(row)) if name)
        layout = [*pairs[: -len(pair_by_row)], *interleaved, layout[-1]]
        result = next(node for node in schedule.nodes if node.op is Op.CHECK and node.arg is ErrorCode.NOT_FINITE)
        schedule = schedule.stage(result, at, layout, fresh="_pairs")
        schedule = vectorize_loop(schedule, layout[-1] + "_pairs", loops.lanes)
        unrolled = [name + "_pairs" for name in pairs]
    for name in (*unrolled, *loops.points):
        schedule = schedule.upcast(name, "unroll")
    return schedule, layout


def _hoist_row_invariants(schedule: Schedule, column: str, at: str | None, lanes: int) -> Schedule:
    """Stage in loop `at` the costly values that depend only on `column`, such as a batch norm's square root."""
    column_axis = schedule.get_axis(column)
    store = next(store for store in schedule.sink.src if column_axis in store.ranges)
    rows = set(schedule.get_inner_axes(store.ranges, at)) - {column_axis}

    def is_worth_hoisting(value: UOp) -> bool:
        is_invariant = column_axis in value.free and rows.isdisjoint(value.free)
        is_computed = value.dtype not in (INDEX, VOID) and value.op is not Op.LOAD
        return is_invariant and is_computed and estimate_graph_cost(value) > MIN_STAGED_COST

    users = (node for node in schedule.nodes if not rows.isdisjoint(node.free) and node.op is not Op.LOAD)
    values = dict.fromkeys(value for node in users for value in node.src if is_worth_hoisting(value))
    for number, value in enumerate(schedule.get_handles(values)):
        schedule = schedule.stage(value, at, [column], fresh=f"_shared{number}")
        schedule = vectorize_loop(schedule, f"{column}_shared{number}", lanes)
    return schedule


def _vectorize_stores(schedule: Schedule, layout: Sequence[str], lanes: int) -> Schedule:
    """Vectorize the epilogue along the output's contiguous axis. `layout` is that of the staged results."""
    axes = [schedule.get_axis(name) for name in layout]
    store = next(store for store in schedule.sink.src if axes[-1] in store.ranges)
    store_axis = min(axes[::-1], key=lambda axis: _rank_store_stride(store, axis))
    if store_axis is axes[-1]:
        return vectorize_loop(schedule.reorder(*layout), store_axis.arg, lanes)
    dense_axes = [store_axis]
    accesses = [node for node in KernelAnalysis(schedule.sink).accesses if store_axis in node.index.free]
    for axis in reversed(axes[: axes.index(store_axis)]):
        if not all(has_mergeable_strides(access, axis, dense_axes[0]) for access in accesses):
            break
        dense_axes.insert(0, axis)
    load_loop, store_loop = axes[-1].arg, dense_axes[0].arg
    schedule = merge_axes(schedule, dense_axes)
    schedule = schedule.reorder(*get_axis_names(axis for axis in axes if axis not in dense_axes), store_loop)
    schedule = schedule.tile([load_loop, store_loop], [lanes, lanes], ["out_row", "out_lane"], tail="mask")
    return stage_transposed_loads(schedule, "out_row", "out_lane", store_loop).upcast("out_lane")


def _rank_store_stride(store: UOp, axis: UOp) -> int:
    """Return the stride of `store` along `axis` as a sort key: an irregular stride counts as 2, and 0 sorts last."""
    element_stride = get_stride_hint(store, axis)
    return 2 if element_stride is None else abs(element_stride) or 1 << 62
