"""Legality checks for the schedule primitives. Each raises `IllegalSchedule` with the reason."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from ..analysis.collisions import find_colliding_axes
from ..ir import Op, UOp
from ..ir.uop import COMBINING_OPS, RANGED_OPS, WRITE_OPS
from .kinds import AxisKind, IllegalSchedule
from .state import ScheduleState

MAX_LANES = 64  # The bytes in the widest vector register.


def format_axes(axes: Iterable[UOp]) -> str:
    return ", ".join(axis.arg for axis in axes)


def check_order(schedule: ScheduleState) -> None:
    for node in schedule.nodes:
        if node.op is Op.RANGE and schedule.axes[node.arg] is not node:
            raise IllegalSchedule(f"the extent of {node.arg} depends on an axis that this step would duplicate")
    depths = {name: depth for depth, name in enumerate(schedule.order)}
    for name, axis in schedule.axes.items():
        for outer in axis.extent.free:
            if depths[outer.arg] > depths[name]:
                raise IllegalSchedule(f"the extent of {name} depends on {outer.arg}, which must stay outside {name}")
    is_parallel = [schedule.kinds.get(name) is AxisKind.PARALLEL for name in schedule.order]
    if is_parallel != sorted(is_parallel, reverse=True):
        serial_name = schedule.order[is_parallel.index(False)]
        raise IllegalSchedule(f"parallel axes must stay outermost, but {serial_name} would be outside one")
    for node in schedule.nodes:
        if (
            node.op is Op.STAGE
            and node.free
            and any(schedule.get_kind(axis) is AxisKind.PARALLEL for axis in node.ranges)
        ):
            raise IllegalSchedule(
                "a stage that is filled in parallel must be outside every loop, "
                f"but one depends on {format_axes(schedule.sort_axes(node.free))}"
            )
        if node.op in COMBINING_OPS and (node.op is not Op.REDUCE or not node.arg.commutative):
            ordered_axes = list(node.ranges)
        elif node.op is Op.STORE and node.arg is None and not schedule.machine.has_atomics:
            ordered_axes = find_colliding_axes(node)  # The last write wins.
        else:
            continue
        if schedule.sort_axes(ordered_axes) != ordered_axes:
            raise IllegalSchedule(f"the result depends on the order of {format_axes(ordered_axes)}")


def check_merge(schedule: ScheduleState, axes: Sequence[UOp]) -> None:
    if len(set(axes)) < max(len(axes), 2):
        raise IllegalSchedule(f"expected two or more distinct axes, got [{format_axes(axes)}]")
    for axis in axes:
        check_independent_extent(axis)
    for node in schedule.nodes:
        if node.op not in RANGED_OPS or set(axes).isdisjoint(node.ranges):
            continue
        if not set(axes) <= set(node.ranges):
            raise IllegalSchedule(f"a {node.op.name.lower()} iterates over only some of the axes {format_axes(axes)}")
        colliding = find_colliding_axes(node) if node.op is Op.STORE and not schedule.machine.has_atomics else []
        if colliding and not set(axes).isdisjoint(colliding) and not set(axes) <= set(colliding):
            raise IllegalSchedule(f"a scatter may collide along only some of the axes {format_axes(axes)}")
        ordered_axes = node.ranges if node.op in (Op.SCAN, Op.PREFIX) else colliding
        if axes[0] in ordered_axes and tuple(ordered_axes[ordered_axes.index(axes[0]) :][: len(axes)]) != tuple(axes):
            raise IllegalSchedule(f"the result depends on the order of {format_axes(ordered_axes)}")


def check_parallel(schedule: ScheduleState, axis: UOp) -> None:
    check_independent_extent(axis)
    if any(node.op in COMBINING_OPS and axis in node.ranges for node in schedule.nodes):
        raise IllegalSchedule(f"{axis.arg} is a reduction or scan axis: use rfactor with `partials` first")
    _check_no_collision(schedule, axis)


def check_fork(schedule: ScheduleState) -> None:
    stored_arrays = {store.array for store in schedule.sink.src}
    for node in schedule.nodes:
        if node.op is Op.LOAD and node.array in stored_arrays:
            raise IllegalSchedule(
                f"buffer {node.array.arg!r} is updated in place, so all stores must share their loops"
            )


def check_axis_kind(schedule: ScheduleState, axis: UOp, kind: AxisKind) -> None:
    """Check that `axis` can be vectorized, unrolled or bound to threads, as `kind` says."""
    if axis.extent.op is not Op.CONST:
        raise IllegalSchedule(f"the extent of {axis.arg} is not a constant: split it first")
    extent: int = axis.extent.arg
    if kind is not AxisKind.UNROLL and (extent < 2 or extent & (extent - 1)):
        raise IllegalSchedule(f"the extent of {axis.arg} is {extent}, not a power of two: pad it first")
    if kind is AxisKind.VECTOR and extent > MAX_LANES:
        raise IllegalSchedule(
            f"the extent of {axis.arg} is {extent}, more lanes than the limit of {MAX_LANES}: split it first"
        )
    _check_no_collision(schedule, axis)


def check_resources(schedule: ScheduleState) -> None:
    machine = schedule.machine
    for node in schedule.nodes:
        if node.op not in RANGED_OPS:
            continue
        axes = node.free.union(node.ranges)
        extents = {kind: [axis.extent.arg for axis in axes if schedule.get_kind(axis) is kind] for kind in AxisKind}
        if len(extents[AxisKind.VECTOR]) > 1:
            vector_axes = schedule.sort_axes(axis for axis in axes if schedule.get_kind(axis) is AxisKind.VECTOR)
            raise IllegalSchedule(f"one statement would have two vector axes: {format_axes(vector_axes)}")
        if (unroll_factor := math.prod(extents[AxisKind.UNROLL])) > machine.max_unroll_factor:
            raise IllegalSchedule(
                f"an unroll factor of {unroll_factor} needs too many registers; "
                f"the limit is {machine.max_unroll_factor}"
            )
        if extents[AxisKind.THREAD] and (threads := math.prod(extents[AxisKind.THREAD])) > machine.max_block_threads:
            raise IllegalSchedule(f"a block would have {threads} threads; the limit is {machine.max_block_threads}")


def check_independent_extent(axis: UOp) -> None:
    if axis.extent.free:
        outer_names = ", ".join(sorted(outer.arg for outer in axis.extent.free))
        raise IllegalSchedule(f"the extent of {axis.arg} must not depend on another axis, but depends on {outer_names}")


def _check_no_collision(schedule: ScheduleState, axis: UOp) -> None:
    for node in schedule.nodes:
        if node.op in WRITE_OPS and not schedule.machine.has_atomics and axis in find_colliding_axes(node):
            raise IllegalSchedule(f"two points of {axis.arg} may write the same element, and the target has no atomics")
