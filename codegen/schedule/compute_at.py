"""The rewrite behind `Schedule.compute_at`, which moves a named stage into a loop of its consumers.

The stage becomes an array over the region that one iteration reads. Triton has no arrays, so there the region must be
one block, and the stage's value is forwarded to its loads.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from .. import ir
from ..analysis.kernel import sort_by_name
from ..analysis.regions import (
    Coordinates,
    Region,
    find_tileable_axes,
    infer_coordinates,
    infer_region,
    sort_axes_by_stride,
)
from ..ir import ONE, ZERO, Op, UOp
from ..ir.index import compute_bound, compute_offset, get_row_major_strides, multiply_indices
from .kinds import AxisKind, IllegalSchedule
from .legality import format_axes
from .state import ScheduleState


def compute_stage_at(
    state: ScheduleState, producer: str, loop: str, layout: Sequence[str], memo: dict[UOp, UOp]
) -> tuple[UOp, tuple[str, ...]]:
    """Return the kernel and the loop order in which each iteration of `loop` computes what it reads of `producer`."""
    stages = _find_sibling_stages(state, producer)
    if not state.get_kind(state.get_axis(loop)).is_loop or state.get_axis(loop) in stages[0].ranges:
        raise IllegalSchedule(f"{loop} must be a serial or parallel loop of a consumer of {producer}")
    if ir.find_nodes(ir.sink(ir.store(s, s.index, s.values[0], s.ranges) for s in stages), Op.CHECK):
        raise IllegalSchedule(f"{producer} checks an index, so all its elements must be computed")
    layout_axes = [state.get_axis(name) for name in layout]
    if not set(layout_axes) <= set(stages[0].ranges):
        raise IllegalSchedule(f"layout may name only {format_axes(stages[0].ranges)}, got {', '.join(layout)}")
    reads: dict[UOp, Coordinates] = {}
    for load in (node for node in state.nodes if node.op in (Op.LOAD, Op.PREFETCH) and node.array in stages):
        if load.op is Op.PREFETCH or (coordinates := infer_coordinates(load, load.array)) is None:
            raise IllegalSchedule(f"{producer} must be filled with uniform strides, and must not be prefetched")
        reads[load] = coordinates

    position = state.order.index(loop) + 1
    own_axes = _find_own_axes(state, stages)
    loops = (state.axes[name] for name in state.order[:position] if name in state.axes)
    outer_axes = frozenset(a for a in loops if state.get_kind(a).is_loop).difference(own_axes, stages[0].ranges)
    axes = [a for a in find_tileable_axes(stages, state.nodes) if state.get_kind(a) is AxisKind.SERIAL]
    if state.machine.has_block_tensors:
        point = _match_block_point(producer, reads, axes, outer_axes)
        memo.update({load: _forward_value(load.array, point, state) for load in reads})
        order = sorted(state.order, key=lambda name: state.axes.get(name) in own_axes)  # Its reductions go innermost.
        return ir.transform_graph(state.sink, UOp.with_src, memo), tuple(order)
    region = infer_region(axes, reads.values(), outer_axes)

    def rebuild_node(node: UOp, src: tuple[UOp, ...]) -> UOp:
        if node in stages:
            length, index = _index_into_region(node, region, layout_axes, {axis: axis for axis in node.ranges})
            return _restrict_to_region(node.with_src((length, index, *src[2:])), region)
        if node in reads:  # A coordinate may itself load from the stage.
            point = {axis: ir.transform_graph(index, rebuild_node, memo) for axis, index in reads[node].items()}
            return ir.load(src[0], _index_into_region(node.array, region, layout_axes, point)[1], src[2])
        return node.with_src(src)

    moved = [name for name in state.order[:position] if state.axes.get(name) in own_axes]
    outer_names = [name for name in state.order[:position] if name not in moved]
    return ir.transform_graph(state.sink, rebuild_node, memo), (*outer_names, *moved, *state.order[position:])


def _find_sibling_stages(state: ScheduleState, producer: str) -> list[UOp]:
    """Return the stage named `producer`, and the named stages that the same loops fill."""
    named = [node for node in state.nodes if node.op is Op.STAGE and node.arg is not None]
    stage = next((node for node in named if node.arg == producer), None)
    if stage is None:
        names = ", ".join(node.arg for node in named) or "none"
        raise IllegalSchedule(f"there is no producer {producer!r}; the producers are: {names}")
    return [node for node in named if node is stage or (node.ranges and set(node.ranges) == set(stage.ranges))]


def _find_own_axes(state: ScheduleState, stages: Sequence[UOp]) -> set[UOp]:
    """Return the axes that only `stages` and their producers iterate over."""
    return set(state.axes.values()).difference(ir.toposort(state.sink, skip=stages))


def _index_into_region(stage: UOp, region: Region, layout: Sequence[UOp], point: Coordinates) -> tuple[UOp, UOp]:
    """Return the length of the array that holds `region` of `stage`, and the index of `point` in that array."""
    axes = [*(axis for axis in sort_axes_by_stride(stage) if axis not in layout), *dict.fromkeys(layout)]
    extents, offsets = [], []
    for axis in axes:
        if axis in region:
            extents.append(region[axis].capacity)
            offsets.append(ZERO if region[axis].capacity is ONE else point[axis] - region[axis].start)
        else:
            extents.append(compute_bound(axis.extent, upper=True))
            offsets.append(point[axis])
    return multiply_indices(extents), compute_offset(tuple(offsets), get_row_major_strides(extents))


def _restrict_to_region(stage: UOp, region: Region) -> UOp:
    """Return `stage` with each loop of `region` shortened to its interval. A loop of one iteration is removed."""
    axes = {axis: () if n is ONE else (ir.axis(axis.arg, n),) for axis, (_, n, _) in region.items()}
    return ir.reindex_axes(stage, {axis: region[axis].start + sum(axes[axis]) for axis in region}, axes)


def _match_block_point(
    producer: str, reads: Mapping[UOp, Coordinates], tileable_axes: Sequence[UOp], outer_axes: frozenset[UOp]
) -> Coordinates:
    """Return the coordinates that all of `reads` share, if they cover one block in each iteration of `outer_axes`."""
    point, *others = reads.values()
    prefix = f"Triton has no arrays, so {producer} must be a block, but"
    if fixed_axes := [axis for axis in point if axis not in tileable_axes]:
        raise IllegalSchedule(f"{prefix} its loops {format_axes(fixed_axes)} are not serial, or bound its other loops")
    if any(other != point for other in others):
        raise IllegalSchedule(
            f"{prefix} it is loaded at different indices: apply compute_at to the producers that load it first, "
            "or declare it once for each loop nest"
        )
    for coordinate in point.values():
        inner_axes = sort_by_name(coordinate.free - outer_axes)
        if len(inner_axes) > 1 or any(axis.extent.op is not Op.CONST for axis in inner_axes):
            raise IllegalSchedule(
                f"{prefix} its index {ir.format_index(coordinate)} spans the inner loops {format_axes(inner_axes)}; "
                "expected at most one, of constant extent"
            )
    return point


def _forward_value(stage: UOp, point: Coordinates, state: ScheduleState) -> UOp:
    """Return the value of `stage` at `point`, which reads nothing where `point` is outside the stage.

    A load takes only the guards of the coordinates that it depends on, so a matmul's operands stay two-dimensional.
    """
    tail_guards = {node.src: node for node in state.nodes if node.op is Op.INSIDE}  # A peeled loop omits these.
    guards = [
        (index >= 0) & tail_guards.get((index, axis.extent), index < axis.extent) for axis, index in point.items()
    ]

    def mask_load(node: UOp, src: tuple[UOp, ...]) -> UOp:
        if node.op is not Op.LOAD:
            return node.with_src(src)
        mask = ir.build_conjunction(guard for guard in guards if not guard.free.isdisjoint(node.free))
        return ir.load(src[0], src[1], src[2] & mask)

    unchanged = {node: node for node in ir.toposort(*point.values())}
    return ir.transform_graph(ir.substitute_axes(stage.values[0], point), mask_load, unchanged)
