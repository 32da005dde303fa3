"""Replaces the masks of scalar and transposed loads with clamped addresses."""

from __future__ import annotations

import functools

from ... import ir
from ...ir import Op, UOp
from ...ir.index import get_stride, get_terms
from ...loops.nest import LoopNest
from ...schedule import AxisKind
from .vectorize import find_transposed_axes


def clamp_loads(loop_nest: LoopNest) -> LoopNest:
    """Make out-of-range unrolled iterations load the last valid element, which saves a branch per load."""

    def clamp_load(node: UOp, src: tuple[UOp, ...]) -> UOp:
        node = node.with_src(src)
        if node.op is not Op.LOAD or node.array.op is Op.LOCAL:
            return node
        conditions, tile = ir.split_conjuncts(node.mask), find_transposed_axes(loop_nest, node)
        for guard in (guard for guard in conditions if guard.op is Op.INSIDE and guard.arg is None):
            position, extent = guard.src
            remaining_mask = ir.build_conjunction(other for other in conditions if other is not guard)
            for axis in position.free - remaining_mask.free - extent.free:
                index_stride = get_stride(node.index, axis)
                is_unrolled = axis is tile[0] if tile else loop_nest.get_axis_kind(axis) is AxisKind.UNROLL
                is_unrolled = is_unrolled and get_stride(position, axis) is ir.ONE
                # With an extent within the unroll factor, the address would be constant and hoisted out of its loop.
                if (
                    not is_unrolled
                    or index_stride is None
                    or not _is_nonempty_when_executed(position, extent)
                    or extent.high <= axis.extent.high
                ):
                    continue
                # The rest of the address must not depend on the clamped position.
                if (node.index - index_stride * position).free.isdisjoint(get_terms(position)):
                    return ir.load(
                        node.array,
                        node.index + index_stride * (position.minimum(extent - 1) - position),
                        remaining_mask,
                    )
        return node

    return loop_nest.map_nodes(functools.partial(ir.transform_graph, rebuild=clamp_load, memo={}))


def _is_nonempty_when_executed(position: UOp, extent: UOp) -> bool:
    """Return whether `extent` is positive whenever the load runs: if it is zero, an enclosing loop must be empty."""
    return extent.low >= 1 or any(ir.replace_nodes(axis.extent, {extent: ir.ZERO}) is ir.ZERO for axis in position.free)
