"""Reduces the vectors of several unrolled rows in one shuffle tree, leaving each row's result in one lane.

This takes under half the shuffles of one tree per row, and dependent operations, such as a square root and a division,
are computed once for all the rows.
"""

from __future__ import annotations

import functools

from ... import ir
from ...ir import Op, UOp
from ...ir.dtype import INDEX
from ...ir.monoids import Values
from ...loops.nest import LoopNest, collect_nodes
from ...loops.unroll import select_by_index
from ...schedule import AxisKind
from .vectorize import build_lane_index, shuffle


def merge_row_reductions(loop_nest: LoopNest) -> LoopNest:
    if AxisKind.UNROLL not in loop_nest.kinds.values():
        return loop_nest
    combining_ops = [node for node in collect_nodes(loop_nest.body) if node.op in (Op.REDUCE, Op.SCAN, Op.PREFIX)]
    if any(node.op is not Op.REDUCE for node in combining_ops) or not any(
        _find_row_axis(loop_nest, n) for n in combining_ops
    ):
        return loop_nest
    packed: dict[UOp, tuple[UOp, UOp]] = {}  # Maps a per-row value to the row axis and a vector of all the rows.
    build_tree = functools.cache(_build_reduction_tree)

    def is_uniform(value: UOp) -> bool:
        return value.lanes == 1 and all(loop_nest.get_axis_kind(axis).is_loop for axis in value.free)

    def rebuild_node(node: UOp, src: tuple[UOp, ...]) -> UOp:
        layouts = {(packed[source][0], packed[source][1].lanes) for source in src if source in packed}
        if node.op is Op.PICK and (rows := _find_row_axis(loop_nest, src[0])):
            (row,) = rows
            vector = build_tree(src[0], row)[node.arg]
        elif _is_arithmetic(node) and len(layouts) == 1 and all(s in packed or is_uniform(s) for s in src):
            ((row, _),) = layouts
            vector = node.with_src(packed[source][1] if source in packed else source for source in src)
        else:
            return node.with_src(src)
        result_lanes = range(0, vector.lanes, max(vector.lanes // row.extent.arg, 1))
        result = select_by_index(
            row, [ir.make_node(Op.EXTRACT, vector.dtype, (vector,), lane) for lane in result_lanes]
        )
        if vector.lanes > 1:
            packed[result] = row, vector
        return result

    return loop_nest.map_nodes(functools.partial(ir.transform_graph, rebuild=rebuild_node, memo={}))


def _is_arithmetic(node: UOp) -> bool:
    return Op.ADD <= node.op <= Op.MATH and node.dtype is not INDEX


def _find_row_axis(loop_nest: LoopNest, node: UOp) -> list[UOp]:
    """Return a list of at most one axis: the longest unrolled axis of the cross-lane reduction `node` that divides its
    lanes.
    """
    if (
        node.op is not Op.REDUCE
        or not node.arg.commutative
        or [*map(loop_nest.get_axis_kind, node.ranges)] != [AxisKind.VECTOR]
    ):
        return []
    unrolled = (axis for axis in node.free if loop_nest.get_axis_kind(axis) is AxisKind.UNROLL and axis.extent.arg > 1)
    divisors = (axis for axis in unrolled if node.ranges[0].extent.arg % axis.extent.arg == 0)
    return sorted(divisors, key=lambda axis: (axis.extent.arg, axis.arg))[-1:]


def _build_reduction_tree(node: UOp, row: UOp) -> Values:
    """Reduce `node` for every value of the axis `row`.

    Each step halves the lanes per row, and merges pairs of vectors until one remains.
    """
    (axis,) = node.ranges
    lanes, values = axis.extent.arg, node.arg.apply_mask(node.values, node.mask)
    partials = []
    for row_index in range(row.extent.arg):
        memo: dict[UOp, UOp] = {}
        partials.append(
            tuple(ir.substitute_axes(v, {axis: build_lane_index(axis), row: ir.const(row_index)}, memo) for v in values)
        )

    def shuffle_values(a: Values, b: Values, positions: list[int]) -> Values:
        return tuple(shuffle(first, second, positions, lanes) for first, second in zip(a, b, strict=True))

    for distance in (lanes >> step for step in range(1, lanes.bit_length())):
        if len(partials) == 1:
            partials = [
                node.arg.combine(
                    partials[0], shuffle_values(partials[0], partials[0], [lane ^ distance for lane in range(lanes)])
                )
            ]
        else:
            permutations = [[lane for lane in range(2 * lanes) if lane & distance == bit] for bit in (0, distance)]
            pairs = zip(partials[::2], partials[1::2], strict=True)
            partials = [
                node.arg.combine(*(shuffle_values(a, b, permutation) for permutation in permutations)) for a, b in pairs
            ]
    return partials[0]
