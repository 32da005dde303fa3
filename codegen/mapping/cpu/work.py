"""Estimates the instruction count of a loop nest, so that small launches stay on one thread."""

from __future__ import annotations

import math

from ...analysis.kernel import estimate_op_cost
from ...ir import Op, UOp, toposort
from ...ir.index import compute_bound, multiply_indices, sum_indices
from ...loops.nest import Body, Loop, LoopNest, Write
from ...schedule import AxisKind

CACHE_LINE_COST = 5  # In instructions. A vector access to a buffer rarely hits the L1 cache.


def estimate_work(loop_nest: LoopNest) -> UOp:
    def estimate_node_cost(node: UOp) -> int:
        is_memory = node.op in (Op.LOAD, Op.STORE) and node.array.op is Op.BUFFER
        is_vector_access = is_memory and any(
            loop_nest.get_axis_kind(axis) is AxisKind.VECTOR for axis in node.index.free
        )
        return CACHE_LINE_COST if is_vector_access else estimate_op_cost(node)

    def estimate_write_cost(write: Write, innermost: UOp | None) -> int:
        return sum(
            estimate_node_cost(node)
            * math.prod(axis.extent.arg for axis in node.free if loop_nest.get_axis_kind(axis) is AxisKind.UNROLL)
            for node in toposort(*write.stores)
            if innermost is None or innermost in node.free
        )

    def estimate_body_cost(body: Body, innermost: UOp | None) -> UOp:
        loop_costs = (
            compute_bound(s.axis.extent, upper=True) * estimate_body_cost(s.body, s.axis)
            for s in body
            if isinstance(s, Loop)
        )
        return sum_indices(loop_costs) + sum(estimate_write_cost(s, innermost) for s in body if isinstance(s, Write))

    return multiply_indices(axis.extent for axis in loop_nest.parallel) * estimate_body_cost(loop_nest.body, None)
