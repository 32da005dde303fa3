"""Merges axes that every access traverses as one, so that a contiguous tensor of any rank needs a single loop."""

from __future__ import annotations

import itertools

from .. import ir
from ..analysis.collisions import find_colliding_axes
from ..ir import ZERO, Op, UOp
from ..ir.dtype import INDEX
from ..ir.index import split_linear_term
from ..ir.uop import RANGED_OPS


def coalesce_axes(sink: UOp) -> UOp:
    while pair := _find_mergeable_axes(ir.toposort(sink)):
        outer, inner = pair
        merged = ir.axis(outer.arg, outer.extent * inner.extent)
        sink = ir.reindex_axes(sink, {outer: ZERO, inner: merged}, {outer: (merged,), inner: (merged,)})
    return sink


def _find_mergeable_axes(nodes: list[UOp]) -> tuple[UOp, UOp] | None:
    """Return axes `(outer, inner)` that every index uses only through `outer * inner.extent + inner`."""
    binders = [node for node in nodes if node.op in RANGED_OPS]
    indices = {
        source
        for node in nodes
        if node.op is not Op.SUM and node.op is not Op.PRODUCT
        for source in (node.src[: len(node.src) - len(node.ranges)] if node.op in RANGED_OPS else node.src)
        if source.dtype is INDEX and source.free
    }
    axes = [node for node in nodes if node.op is Op.RANGE and not node.extent.free]
    for outer, inner in itertools.permutations(axes, 2):
        if all(_is_merge_legal(node, outer, inner) for node in binders) and all(
            split_linear_term(index, outer)[0] is split_linear_term(index, inner)[0] * inner.extent for index in indices
        ):
            return outer, inner
    return None


def _is_merge_legal(node: UOp, outer: UOp, inner: UOp) -> bool:
    """Return whether `node` binds both axes or neither, and merging them preserves any order that it depends on."""
    ranges = node.ranges
    if outer not in ranges or inner not in ranges:
        return outer not in ranges and inner not in ranges
    if node.op in (Op.SCAN, Op.PREFIX):
        ordered_axes = list(ranges)
    elif node.op is Op.STORE and node.arg is None:  # The last write wins.
        ordered_axes = find_colliding_axes(node)
    else:
        return True
    return outer not in ordered_axes or (outer, inner) in itertools.pairwise(ordered_axes)
