"""Removes masks from hot loops by shortening the loops and by peeling their tails."""

from __future__ import annotations

import dataclasses
import functools

from .. import ir
from ..ir import TRUE, ZERO, Op, UOp
from ..ir.index import ceil_div, compute_bound, split_linear_term
from .nest import Body, Loop, LoopNest, Statement, collect_nodes, iter_writes, map_nodes


def peel_tails(loop_nest: LoopNest) -> LoopNest:
    return dataclasses.replace(loop_nest, body=_peel_body(loop_nest, loop_nest.body, frozenset(loop_nest.parallel)))


def _peel_body(loop_nest: LoopNest, body: Body, open_loops: frozenset[UOp]) -> Body:
    peeled: list[Statement] = []
    for statement in body:
        if not isinstance(statement, Loop):
            peeled.append(statement)
            continue
        axis = statement.axis
        # The number of iterations in which every point is in bounds, and the number in which any point is.
        full_count = total_count = axis.extent
        guards = []
        for guard in collect_nodes(statement.body):
            if guard.op is Op.INSIDE and axis in guard.free:
                coefficient, rest = split_linear_term(guard.src[0] - guard.src[1], axis)
                lanes = rest.free - open_loops
                if (
                    coefficient.op is Op.CONST
                    and coefficient.arg > 0
                    and not any(loop_nest.get_axis_kind(lane).is_loop for lane in lanes)
                ):
                    can_skip = _is_dead_outside_guard(statement, guard, open_loops)
                    if can_skip:
                        active_count = ceil_div(-compute_bound(rest, False, lanes), coefficient).maximum(0)
                        full_count, total_count = full_count.minimum(active_count), total_count.minimum(active_count)
                    if can_skip and not lanes:
                        guards.append(guard)
                    elif guard.arg == "peel":
                        full_count = full_count.minimum(
                            ceil_div(-compute_bound(rest, True, lanes), coefficient).maximum(0)
                        )
                        guards.append(guard)
        peeled += _build_loop_segment(loop_nest, statement, axis.arg, ZERO, full_count, guards, open_loops)
        peeled += _build_loop_segment(
            loop_nest, statement, f"{axis.arg}_tail", full_count, total_count - full_count, [], open_loops
        )
    return tuple(peeled)


def _is_dead_outside_guard(loop: Loop, guard: UOp, open_loops: frozenset[UOp]) -> bool:
    """Return whether `loop` may skip the iterations that fail `guard`. A stage may need an identity stored there."""

    def is_dead_store(store: UOp) -> bool:
        if guard in ir.split_conjuncts(store.mask) or not store.array.free <= open_loops:
            return True
        # An accumulator is unchanged if its operand is masked, or is a partial result of the same iteration.
        operands = ir.toposort(store)
        is_partial = any(node.op is Op.LOAD and not node.array.free <= open_loops for node in operands)
        return any(node.op is Op.STATE and node.array is store.array for node in operands) and (
            guard in operands or is_partial
        )

    return all(is_dead_store(store) for write in iter_writes(loop.body) for store in write.stores)


def _build_loop_segment(
    loop_nest: LoopNest,
    loop: Loop,
    name: str,
    start: UOp,
    count: UOp,
    true_guards: list[UOp],
    open_loops: frozenset[UOp],
) -> Body:
    """Return `count` iterations of `loop` from `start`, with each of `true_guards` folded to true."""
    if count.high <= 0:
        return ()
    axis = ir.axis(name, count)
    runs_once = count is ir.ONE
    body = loop.body
    if runs_once or true_guards or axis is not loop.axis:
        replacements = {**dict.fromkeys(true_guards, TRUE), loop.axis: start if runs_once else start + axis}
        body = map_nodes(body, functools.partial(ir.transform_graph, rebuild=UOp.with_src, memo=replacements))
    return (
        _peel_body(loop_nest, body, open_loops)
        if runs_once
        else (Loop(axis, _peel_body(loop_nest, body, open_loops | {axis})),)
    )
