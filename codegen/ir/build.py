"""Constructors for the nodes that Python's operators do not build."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from .dtype import BOOL, INDEX, INT64, VOID, DType
from .index import as_index
from .monoids import Monoid
from .uop import ErrorCode, Op, Operand, Size, UOp, const, make_node

TRUE, FALSE = const(True, BOOL), const(False, BOOL)
MAX_SIZE = 1 << 48  # More elements than an address space holds.


def size(name: str, hint: int, low: int = 0, high: int = MAX_SIZE) -> UOp:
    return make_node(Op.SIZE, INDEX, (), Size(name, low, high, hint))


def buffer(name: str, dtype: DType) -> UOp:
    return make_node(Op.BUFFER, dtype, (), name)


def axis(name: str, extent: Operand) -> UOp:
    return make_node(Op.RANGE, INDEX, (as_index(extent),), name)


def load(array: UOp, index: Operand, mask: UOp = TRUE) -> UOp:
    return make_node(Op.LOAD, array.dtype, (array, as_index(index), mask))


def store(
    array: UOp, index: Operand, value: UOp, ranges: Iterable[UOp], mask: UOp = TRUE, combine: Monoid | None = None
) -> UOp:
    """Build a STORE of `value` to `array[index]` at each point of `ranges` where `mask` is true.

    Points that differ in an axis that is a term of `index` must not collide. A scatter may collide along other axes.
    """
    return make_node(Op.STORE, VOID, (array, as_index(index), mask, value, *ranges), combine)


def stage(
    element_count: UOp, index: UOp, value: UOp, ranges: Iterable[UOp], mask: UOp = TRUE, name: str | None = None
) -> UOp:
    """Build a temporary array. One with a `name` is a producer, which `Schedule.compute_at` can move."""
    return make_node(Op.STAGE, value.dtype, (element_count, index, mask, value, *ranges), name)


def sink(stores: Iterable[UOp]) -> UOp:
    return make_node(Op.SINK, VOID, tuple(stores))


def build_combining_op(
    op: Op, monoid: Monoid, values: Sequence[UOp], ranges: Iterable[UOp], mask: UOp = TRUE
) -> tuple[UOp, ...]:
    """Build a REDUCE, SCAN or PREFIX of `values`, which are already elements of `monoid`."""
    node = make_node(op, VOID, (mask, *values, *ranges), monoid)
    return tuple(make_node(Op.PICK, value.dtype, (node,), position) for position, value in enumerate(values))


def reduce(
    monoid: Monoid,
    values: Sequence[UOp],
    ranges: Iterable[UOp],
    mask: UOp = TRUE,
    initial: Sequence[UOp] | None = None,
    op: Op = Op.REDUCE,
) -> tuple[UOp, ...]:
    result = build_combining_op(op, monoid, monoid.lift(*values), ranges, mask)
    return result if initial is None else monoid.combine(tuple(initial), result)


def scan(
    monoid: Monoid, values: Sequence[UOp], ranges: Iterable[UOp], mask: UOp = TRUE, initial: Sequence[UOp] | None = None
) -> tuple[UOp, ...]:
    return reduce(monoid, values, ranges, mask, initial, Op.SCAN)


def check(value: UOp, failed: UOp, error_code: ErrorCode) -> UOp:
    return make_node(Op.CHECK, value.dtype, (value, failed), error_code)


def clamp_index(value: UOp, extent: UOp) -> UOp:
    """Convert the loaded `value` to an index clamped to `[0, extent)`. `extent` must be positive."""
    return value.cast(INDEX).maximum(0).minimum(extent - 1)


def checked_index(value: UOp, extent: UOp, wrap: bool = False) -> UOp:
    """Convert the loaded `value` to a clamped index, and report an index error if it is outside `[0, extent)`.

    With `wrap`, a negative `value` counts from the end.
    """
    value, limit = value.cast(INT64), extent.cast(INT64)
    if wrap:
        value = (value < 0).where(value + limit, value)
    return clamp_index(check(value, (value < 0) | (value >= limit), ErrorCode.INDEX), extent)


def build_loaded_extent(value: UOp, max_extent: UOp, size_hint: int) -> UOp:
    """Convert the loaded `value` to a loop extent, clamped to `[0, max_extent]`. `size_hint` is its typical value."""
    return make_node(Op.CAST, INDEX, (value,), size_hint).maximum(0).minimum(max_extent)


def build_conjunction(conditions: Iterable[UOp]) -> UOp:
    result = TRUE
    for condition in conditions:
        result = result & condition
    return result


def split_conjuncts(condition: UOp) -> list[UOp]:
    conditions, pending = [], [condition]
    while pending:
        node = pending.pop()
        if node.op is Op.AND:
            pending += reversed(node.src)
        elif node is not TRUE:
            conditions.append(node)
    return conditions
