"""Reduces the values in one thread's registers in two passes, where that is faster than combining pairwise."""

from __future__ import annotations

import functools
from collections.abc import Callable

from ... import ir
from ...ir import Op, UOp, monoids
from ...ir.dtype import FLOAT32
from ...ir.monoids import Monoid, Values
from ...loops.nest import LoopNest
from ...schedule import AxisKind
from ...schedule.online import MIN_FINITE_FLOAT32


def expand_two_pass_reductions(
    loop_nest: LoopNest, approximate_exp: Callable[[UOp], UOp], kind: AxisKind = AxisKind.UNROLL
) -> LoopNest:
    """Rewrite the float32 Welford, online softmax, argmax and argmin reductions over axes of `kind` as two passes.

    `approximate_exp` computes terms of a sum in which another term is 1, so only its absolute error matters.
    """

    def rebuild_node(node: UOp, src: tuple[UOp, ...]) -> UOp:
        is_float32_reduction = node.op is Op.PICK and src[0].op is Op.REDUCE and src[0].values[0].dtype is FLOAT32
        if (
            is_float32_reduction
            and src[0].ranges
            and all(loop_nest.get_axis_kind(axis) is kind for axis in src[0].ranges)
        ):
            result = _reduce_in_two_passes(src[0], approximate_exp)
            return node.with_src(src) if result is None else result[int(node.arg)]
        return node.with_src(src)

    return loop_nest.map_nodes(functools.partial(ir.transform_graph, rebuild=rebuild_node, memo={}))


def _reduce_in_two_passes(node: UOp, approximate_exp: Callable[[UOp], UOp]) -> Values | None:
    def reduce_value(monoid: Monoid, value: UOp) -> UOp:
        return ir.build_combining_op(Op.REDUCE, monoid, [value], node.ranges, node.mask)[0]

    match node.arg, node.values:
        case monoids.WELFORD, (value, squares, weight):
            count = reduce_value(monoids.SUM, weight)
            mean = reduce_value(monoids.SUM, weight * value) / count.maximum(1)
            squared_deviation = weight * (value - mean) * (value - mean)
            return (
                mean,
                reduce_value(
                    monoids.SUM, squared_deviation if squares is value - value else squares + squared_deviation
                ),
                count,
            )
        case monoids.ONLINE_SOFTMAX, (value, weight):
            row_max = reduce_value(monoids.MAX, value)
            return row_max, reduce_value(
                monoids.SUM, weight * approximate_exp(value - row_max.maximum(MIN_FINITE_FLOAT32))
            )
        case monoids.ARGMAX | monoids.ARGMIN, (value, position):
            extremum = reduce_value(monoids.MAX if node.arg is monoids.ARGMAX else monoids.MIN, value)
            return extremum, reduce_value(monoids.MIN, (value.eq(extremum) | value.ne(value)).where(position, -1))
    return None
