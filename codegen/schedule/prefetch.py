"""Distributes the prefetches for a later iteration evenly over the loops that run before it."""

from __future__ import annotations

import math
from collections.abc import Sequence

from .. import ir
from ..analysis.kernel import estimate_iteration_cost, estimate_point_count, is_product
from ..ir import ONE, ZERO, Op, UOp, get_size_hint
from ..ir.dtype import BOOL
from ..ir.index import compute_offset, get_row_major_strides, get_stride, unflatten_index
from ..machine import CACHE_LINE_BYTES
from .kinds import IllegalSchedule
from .legality import format_axes

MAX_PREFETCHES = 16  # Per iteration. More would compete with the iteration's demand loads.


def find_costliest_reduction(nodes: Sequence[UOp], loop: UOp) -> UOp:
    """Return the reduction over `loop` whose iterations take the longest, and so hide the most latency."""
    reductions = [node for node in nodes if node.op is Op.REDUCE and loop in node.ranges]
    if not reductions:
        raise IllegalSchedule(f"the innermost loop, {loop.arg}, must be a reduction axis")
    return max(reversed(reductions), key=lambda node: estimate_iteration_cost(node.values[0], loop))


def attach_prefetches(reduction: UOp, prefetches: Sequence[UOp]) -> UOp:
    """Return the first value of `reduction`, made to issue `prefetches` in each iteration."""
    if any(not request.free <= reduction.free.union(reduction.ranges) for request in prefetches):
        raise IllegalSchedule(
            f"the reduction over {format_axes(reduction.ranges)} is outside a loop that the address depends on"
        )
    value = reduction.values[0]
    # The prefetches attach to one operand of a multiply, so that it still becomes a multiply-add.
    operand = value.src[0] if is_product(value) else value
    with_prefetches = ir.make_node(Op.AFTER, operand.dtype, (operand, *prefetches))
    return value.with_src((with_prefetches, value.src[1])) if is_product(value) else with_prefetches


def build_prefetches(
    access: UOp, at: UOp, distance: int, covered_axes: Sequence[UOp], loops: Sequence[UOp], lines: int
) -> list[UOp]:
    """Return PREFETCH nodes for what `access` touches over `covered_axes`, `distance` iterations of `at` later.

    They are spread over all iterations of `loops`.
    Each prefetch covers `lines` cache lines. Symbolic extents count as their hints, since a prefetch of the wrong
    address is harmless.
    """
    future_index, axis_strides = _compute_future_index(access, at, distance), []
    for axis in covered_axes:
        axis_stride = get_stride(future_index, axis)
        if axis_stride is None or get_size_hint(axis_stride) <= 0:
            raise IllegalSchedule(f"a prefetch needs a positive stride along axis {axis.arg}")
        axis_strides.append((axis_stride, axis))
    if not estimate_point_count(loops):
        raise IllegalSchedule(f"a prefetch needs at least one iteration of the loops {format_axes(loops)}")
    # The dimensions of the covered region, innermost first. Axes that overlap or are contiguous share a dimension.
    strides, extents = [ONE], [1]
    for axis_stride, axis in sorted(axis_strides, key=lambda pair: get_size_hint(pair[0])):
        if get_size_hint(axis_stride) <= get_size_hint(strides[-1]) * extents[-1]:
            extents[-1] += (
                get_size_hint(axis_stride) * max(get_size_hint(axis.extent) - 1, 0) // get_size_hint(strides[-1])
            )
        else:
            strides.append(axis_stride)
            extents.append(max(get_size_hint(axis.extent), 1))
    line_length = lines * CACHE_LINE_BYTES // access.array.dtype.itemsize
    if len(extents) > 1:
        extents[0] = math.ceil(extents[0] / line_length) * line_length
    elements_per_iteration = math.ceil(math.prod(extents) / estimate_point_count(loops))
    if (count := math.ceil(elements_per_iteration / line_length)) > MAX_PREFETCHES:
        raise IllegalSchedule(f"each iteration would need {count} prefetches; the limit is {MAX_PREFETCHES}")
    base = ir.substitute_axes(future_index, dict.fromkeys(covered_axes, ZERO))
    offset = compute_offset(tuple(loops), get_row_major_strides(axis.extent for axis in loops)) * elements_per_iteration
    shape = [ir.const(extent) for extent in reversed(extents)]
    indices = [
        base + compute_offset(unflatten_index(offset + n * line_length, shape), tuple(strides[::-1]))
        for n in range(count)
    ]
    return [ir.make_node(Op.PREFETCH, BOOL, (access.array, index)) for index in indices]


def _compute_future_index(access: UOp, loop: UOp, distance: int) -> UOp:
    """Return the index of `access`, `distance` iterations of `loop` later.

    If that index is loaded from memory, the load runs past the end of `loop`, so its own index must be clamped.
    """

    def remove_checks(node: UOp, src: tuple[UOp, ...]) -> UOp:
        if node.op is not Op.LOAD:
            return src[0] if node.op is Op.CHECK else node.with_src(src)
        mask = ir.build_conjunction(
            term for term in ir.split_conjuncts(src[2]) if term.op is not Op.INSIDE or loop not in term.free
        )
        clamps = [clamp for clamp in ir.find_nodes(src[1], Op.MIN) if any(not operand.free for operand in clamp.src)]
        if loop in mask.free or any(other.op is Op.RANGE for other in ir.toposort(src[1], skip=clamps)):
            raise IllegalSchedule(f"the address is loaded from memory that cannot be read past the end of {loop.arg}")
        return ir.load(src[0], src[1], mask)

    def rewrite_node(node: UOp, src: tuple[UOp, ...]) -> UOp:
        return remove_checks(node, src) if loop in node.free else node

    return ir.substitute_axes(ir.transform_graph(access.index, rewrite_node, {loop: loop}), {loop: loop + distance})
