"""Finds the axes along which a scatter may write the same element twice."""

from __future__ import annotations

from functools import lru_cache

from ..ir import ZERO, Op, UOp
from ..ir.index import split_linear_term
from .kernel import is_ragged


def find_colliding_axes(*stores: UOp) -> list[UOp]:
    """Return the axes along which two points of one of the scatters `stores` may write the same element.

    Ragged segments, whose lengths are loaded from memory, are disjoint.
    """
    return list(dict.fromkeys(axis for store in stores for axis in _find_indirect_axes(store.index, store.ranges)))


@lru_cache(maxsize=1 << 10)  # Each fusion and each schedule step checks every store.
def _find_indirect_axes(index: UOp, axes: tuple[UOp, ...]) -> tuple[UOp, ...]:
    ragged_axes = (axis for axis in axes if axis.extent.free and is_ragged(axis))
    segment_axes = {outer for axis in ragged_axes for outer in axis.extent.free}
    candidates = (axis for axis in axes if axis.extent.high > 1 and axis not in segment_axes)
    return tuple(axis for axis in candidates if _is_indirect(index, axis))


def _is_indirect(index: UOp, axis: UOp) -> bool:
    coefficient, rest = split_linear_term(index, axis)
    if coefficient is not ZERO:
        return False
    # A merged or clamped axis reaches the index through index arithmetic; a scattered axis only through loaded data.
    pending = [rest]
    while pending:
        node = pending.pop()
        if node is axis:
            return False
        if node.op is not Op.CAST and node.op is not Op.RANGE:
            pending += (source for source in node.src if axis in source.free and source.dtype is index.dtype)
    return True
