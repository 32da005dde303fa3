"""Unrolls axes by replicating each statement, reduction and scan for every value of those axes."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence

from .. import ir
from ..ir import Op, UOp
from ..ir.monoids import Monoid, Values
from ..ir.uop import COMBINING_OPS
from ..schedule import AxisKind
from .nest import Body, LoopNest, Write, build_live_writes


def unroll_axes(loop_nest: LoopNest, kinds: Collection[AxisKind] = (AxisKind.UNROLL,)) -> LoopNest:
    loop_nest = expand_combining_ops(loop_nest, kinds, _unroll_combining_op)

    def unroll_write(write: Write) -> Body:
        axes = list(
            dict.fromkeys(a for store in write.stores for a in store.ranges if loop_nest.get_axis_kind(a) in kinds)
        )
        if not axes:
            return (write,)
        # Iterations that update one accumulator run sequentially. The rest form one statement, to group their loads.
        sequential_axes = [axis for axis in axes if any(axis not in store.index.free for store in write.stores)]
        statements: dict[tuple[UOp, ...], list[UOp]] = {}
        for point in iter_points(axes):
            memo: dict[UOp, UOp] = {}
            for store in write.stores:
                operands = [ir.substitute_axes(source, point, memo) for source in store.src[:4]]
                unrolled = store.with_src((*operands, *(axis for axis in store.ranges if axis not in point)))
                statements.setdefault(tuple(point[axis] for axis in sequential_axes), []).append(unrolled)
        return tuple(part for stores in statements.values() for part in build_live_writes(tuple(stores)))

    return loop_nest.map_writes(unroll_write)


def iter_points(axes: Sequence[UOp]) -> Iterator[dict[UOp, UOp]]:
    for values in itertools.product(*(range(axis.extent.arg) for axis in axes)):
        yield dict(zip(axes, map(ir.const, values), strict=True))


def select_by_index(axis: UOp, options: Sequence[UOp]) -> UOp:
    """Return `options[axis]` as a chain of selects, which folds once `axis` is unrolled."""
    selected = options[-1]
    for position in reversed(range(len(options) - 1)):
        selected = axis.eq(position).where(options[position], selected)
    return selected


def expand_combining_ops(loop_nest: LoopNest, kinds: Collection[AxisKind], expand: Callable[[UOp], Values]) -> LoopNest:
    """Replace each reduction and scan over axes of `kinds` with the result of `expand`, innermost first."""
    results: dict[UOp, Values] = {}
    memo: dict[UOp, UOp] = {}

    def rebuild_node(node: UOp, src: tuple[UOp, ...]) -> UOp:
        if (
            node.op is Op.PICK
            and src[0].op in COMBINING_OPS
            and all(loop_nest.get_axis_kind(a) in kinds for a in src[0].ranges)
        ):
            if src[0] not in results:
                results[src[0]] = expand(src[0])
            if src[0].ranges:
                return results[src[0]][int(node.arg)]
        return node.with_src(src)

    return loop_nest.map_nodes(lambda node: ir.transform_graph(node, rebuild_node, memo))


def _unroll_combining_op(node: UOp) -> Values:
    monoid: Monoid = node.arg
    elements = []
    for point in iter_points(node.ranges):
        memo: dict[UOp, UOp] = {}
        mask, *values = (ir.substitute_axes(source, point, memo) for source in (node.mask, *node.values))
        if node.op is not Op.REDUCE or mask is not ir.FALSE:
            elements.append(monoid.apply_mask(values, mask))
    identity = monoid.build_identity(node.values)
    if node.op is Op.REDUCE:
        return _combine_pairwise(monoid, elements) if elements else identity
    prefixes = list(itertools.accumulate(elements, monoid.combine))
    if node.op is Op.PREFIX:
        prefixes = [identity, *prefixes[:-1]]
    position = ir.index.compute_offset(node.ranges, ir.index.get_row_major_strides(axis.extent for axis in node.ranges))
    return tuple(select_by_index(position, options) for options in zip(*prefixes, strict=True))


def _combine_pairwise(monoid: Monoid, elements: Sequence[Values]) -> Values:
    middle = len(elements) // 2
    if not middle:
        return elements[0]
    return monoid.combine(_combine_pairwise(monoid, elements[:middle]), _combine_pairwise(monoid, elements[middle:]))
