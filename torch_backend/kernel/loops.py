"""Loops and reductions."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence

from uopc.codegen import ir
from uopc.codegen.ir import Monoid, Op, UOp, monoids
from uopc.codegen.ir.dtype import INDEX, INT64

from .trace import KernelError, get_current_trace, has_empty_loop
from .values import Number, Value, promote_operands


def range_(extent: Value | int, name: str | None = None) -> Iterator[Value]:
    """Yield the variable of a loop from 0 to `extent`, which may depend on outer loop variables.

    A schedule refers to the loop by `name`.
    """
    trace = get_current_trace()
    axis = trace.get_loop_axis(name, convert_to_extent(extent))
    for _ in range(trace.iterations):
        trace.open_loops[axis] = object()
        yield Value(axis)
        if trace.open_loops.popitem()[0] is not axis:
            raise KernelError(f"a loop inside {axis.arg} exited early, by `break` or `zip`")


def convert_to_extent(extent: Value | int) -> UOp:
    (node,) = promote_operands(extent)
    if node.dtype is not INDEX:
        raise KernelError(f"extent must be an integer expression of sizes and loop variables, got {extent!r}")
    return Value(node.maximum(0)).node


def _reduce_generator(monoid: Monoid, terms: Iterable[Number]) -> Value:
    """Reduce `terms`, a generator over one or more `uk.range` loops, with `monoid`."""
    trace, traced_terms = get_current_trace(), []
    outer_depth = len(trace.open_loops)
    if not isinstance(terms, Iterator):
        raise KernelError("a reduction takes a generator, such as `x[k] for k in uk.range(n)`")
    for term in terms:
        traced_terms.append((promote_operands(term)[0], tuple(trace.open_loops)[outer_depth:]))
    axes = traced_terms[0][1] if traced_terms else ()
    if len(set(traced_terms)) != 1 or not axes or len(traced_terms) != trace.iterations ** len(axes):
        raise KernelError("a reduction takes one expression, over loops that all come from `uk.range`")
    return Value(build_reduction(monoid, traced_terms[0][0], axes))


def build_reduction(monoid: Monoid, value: UOp, axes: Sequence[UOp]) -> UOp:
    if not value.dtype.is_float and (value.dtype is INDEX or monoid not in (monoids.MAX, monoids.MIN)):
        value = value.cast(INT64)
    if monoid is monoids.DOT and value.op is not Op.MUL:
        monoid = monoids.SUM
    if has_empty_loop(axes):
        return monoid.build_identity([value])[0]
    return ir.reduce(monoid, [value], axes)[0] if axes else value


sum_, prod, max_, min_ = (
    functools.partial(_reduce_generator, m) for m in (monoids.SUM, monoids.PROD, monoids.MAX, monoids.MIN)
)
dot = functools.partial(_reduce_generator, monoids.DOT)  # A sum of products, which the heuristic register-tiles.
