"""Factors reductions and scans into partial results and a final combine.

This one rewrite serves vector lanes, GPU threads, blocked summation and parallel tasks.
"""

from __future__ import annotations

from collections.abc import Sequence

from .. import ir
from ..ir import Op, UOp
from ..ir.dtype import FLOAT32, FLOAT64
from ..ir.index import compute_bound, compute_offset, get_row_major_strides, multiply_indices
from ..ir.monoids import Monoid, Values
from ..ir.uop import COMBINING_OPS
from .kinds import IllegalSchedule
from .legality import check_independent_extent
from .state import ScheduleState


def factor_reductions(
    schedule: ScheduleState,
    axes: Sequence[UOp],
    memo: dict[UOp, UOp],
    wide: bool = False,
    partials: str | None = None,
    scans_only: bool = False,
) -> UOp:
    """Return the kernel of `schedule` with one partial result for each point of `axes`, as `Schedule.rfactor` does.

    `memo` receives the replacement of each node.
    """
    factored: dict[UOp, Values] = {}

    def rewrite_node(node: UOp, src: tuple[UOp, ...]) -> UOp:
        if node.op is Op.PICK and src[0] in factored:
            return factored[src[0]][int(node.arg)]
        node = node.with_src(src)
        if node.op in COMBINING_OPS and not (scans_only and node.op is Op.REDUCE):
            outer = [axis for axis in node.ranges if axis in axes]
            inner = [axis for axis in node.ranges if axis not in axes]
            if outer and (inner or partials):
                if node.op is not Op.REDUCE and node.ranges[0] not in axes and not partials:
                    outer, inner = inner, outer  # A scan is ordered, so its axes keep their nesting.
                factored[node] = _factor_node(schedule, node, outer, inner, wide, partials)
        return node

    if not any(node.op in COMBINING_OPS and not set(axes).isdisjoint(node.ranges) for node in schedule.nodes):
        return schedule.sink
    return ir.transform_graph(schedule.sink, rewrite_node, memo)


def _factor_node(
    schedule: ScheduleState, node: UOp, outer: list[UOp], inner: list[UOp], wide: bool, partials: str | None
) -> Values:
    """Return the results of `node` as a combine over `outer` of partial reductions over `inner`."""
    monoid: Monoid = node.arg
    if (node.op is not Op.REDUCE or not monoid.commutative) and (*outer, *inner) != node.ranges:
        raise IllegalSchedule(f"the order of a {node.op.name.lower()} of {monoid} would change")
    for axis in outer:
        if not axis.extent.free.isdisjoint(inner):
            raise IllegalSchedule(f"the extent of the factored axis {axis.arg} depends on another reduction axis")
    partial_results = ir.build_combining_op(Op.REDUCE, monoid, node.values, inner, node.mask)
    op = Op.REDUCE if node.op is Op.REDUCE else Op.PREFIX
    mask = ir.TRUE
    if partials:
        (task_axis,) = outer
        if not (kind := schedule.get_kind(task_axis)).is_loop:
            raise IllegalSchedule(f"partial results are stored along a loop, and {task_axis.arg} is {kind}")
        check_independent_extent(task_axis)
        # A scan combines only the earlier partial results. Its loop ends early, unless a reduction shares that loop.
        needs_full_extent = any(other.op is Op.REDUCE and task_axis in other.ranges for other in schedule.nodes)
        combine_axis = ir.axis(partials, task_axis.extent if needs_full_extent else task_axis)
        mask = ir.TRUE if op is Op.REDUCE else combine_axis < task_axis
        partial_results = tuple(_stage_partial(schedule, value, task_axis, combine_axis) for value in partial_results)
        op, outer = Op.REDUCE, [combine_axis]
    if wide and monoid.accumulates_error and all(value.dtype is FLOAT32 for value in partial_results):
        widened = ir.build_combining_op(op, monoid, [value.cast(FLOAT64) for value in partial_results], outer, mask)
        result = tuple(value.cast(FLOAT32) for value in widened)
    else:
        result = ir.build_combining_op(op, monoid, partial_results, outer, mask)
    if node.op is Op.REDUCE:
        return result
    return monoid.combine(result, ir.build_combining_op(node.op, monoid, node.values, inner, node.mask))


def _stage_partial(schedule: ScheduleState, value: UOp, task_axis: UOp, combine_axis: UOp) -> UOp:
    """Store `value` for each point of `task_axis`, and return a load of it at `combine_axis`."""
    axes = (task_axis, *schedule.sort_axes(value.free - {task_axis}))
    extents = [compute_bound(axis.extent, upper=True) for axis in axes]
    strides = get_row_major_strides(extents)
    array = ir.stage(multiply_indices(extents), compute_offset(axes, strides), value, axes)
    return ir.load(array, compute_offset((combine_axis, *axes[1:]), strides))
