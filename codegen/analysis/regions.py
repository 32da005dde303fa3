"""Infers the region of a producer that one iteration of its consumers' outer loops reads.

A load's flat index is decomposed into one coordinate per axis of the producer. Each coordinate is then bounded over the
inner loops, which gives an interval that depends only on the outer ones.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from .. import ir
from ..ir import ONE, ZERO, Op, UOp, get_size_hint
from ..ir.index import (
    compute_bound,
    compute_offset,
    divide_exactly,
    divide_polynomial,
    get_stride,
    get_terms,
    is_non_negative,
)
from ..ir.uop import RANGED_OPS
from .kernel import get_stride_hint

MAX_TILE_LENGTH = 1 << 20  # The bound of a longer interval comes from a symbolic size, and cannot size an array.

type Coordinates = Mapping[UOp, UOp]  # The index of a load along each axis of the statement that stored the element.


class Interval(NamedTuple):
    start: UOp
    length: UOp
    capacity: UOp  # An upper bound on `length` that is independent of the outer loops.


type Region = Mapping[UOp, Interval]  # An axis without an interval is covered in full.


def sort_axes_by_stride(writer: UOp) -> list[UOp]:
    return sorted(writer.ranges, key=lambda axis: -(get_stride_hint(writer, axis) or 0))


def infer_coordinates(load: UOp, writer: UOp) -> Coordinates | None:
    """Return the point of `writer` that stored the element of `load`, or None unless `writer` fills a strided array."""
    axes = [axis for axis in sort_axes_by_stride(writer) if axis.extent is not ONE]
    coordinates = {axis: ZERO for axis in writer.ranges if axis not in axes}
    strides = [_get_stride_or_zero(writer, axis) for axis in axes]
    is_strided = compute_offset(tuple(axes), tuple(strides)) is ir.substitute_axes(writer.index, coordinates)
    if not is_strided or (axes and strides[-1] is not ONE):
        return None
    remainder = load.index
    for axis, (stride, outer_stride) in zip(axes[::-1], itertools.pairwise(strides[::-1]), strict=False):
        period = divide_exactly(outer_stride, stride)
        if period is None or period is ONE:
            return None
        remainder, coordinates[axis] = _divide_index(remainder, period, load.mask)
    return coordinates | dict.fromkeys(axes[:1], remainder)


def _get_stride_or_zero(writer: UOp, axis: UOp) -> UOp:
    stride = get_stride(writer.index, axis)
    return ZERO if stride is None else stride


@lru_cache(maxsize=1 << 12)
def _divide_index(index: UOp, period: UOp, mask: UOp) -> tuple[UOp, UOp]:
    """Return the quotient and the remainder of `index` where `mask` holds, as polynomials if that can be proved."""
    comparisons = (c for c in ir.split_conjuncts(mask) if c.op in (Op.LT, Op.INSIDE) and c.src[0].dtype is ONE.dtype)
    known_margins = [ZERO, *(comparison.src[1] - comparison.src[0] - 1 for comparison in comparisons)]
    quotient, rest = divide_polynomial(index, period)
    for carry in (0, -1, 1):  # Padding and flips move a constant between neighbouring coordinates.
        remainder = rest + period * carry
        margins = remainder, period - 1 - remainder
        if all(any(prove_non_negative(margin - known) for known in known_margins) for margin in margins):
            return quotient - carry, remainder
    return index // period, index % period


@lru_cache(maxsize=1 << 12)
def prove_non_negative(index: UOp) -> bool:
    """Return True only if `index >= 0`. Unlike `is_non_negative`, this follows the extents of tails, at a higher cost.

    Each step replaces the term that depends on the most axes with a bound on it.
    """
    if is_non_negative(index) or index.high < 0:
        return index.high >= 0
    terms = get_terms(index)
    bounded = [term for term in terms if term.op in (Op.RANGE, Op.MIN, Op.MAX, Op.FLOORDIV, Op.MOD)]
    if not bounded:
        return False
    term = max(bounded, key=lambda term: (len(term.free), term.op is not Op.RANGE))
    scale = terms[term]
    rest = index - term * scale
    if term.op in (Op.MIN, Op.MAX):
        either_operand_bounds = (term.op is Op.MAX) == (scale > 0)
        proofs = (prove_non_negative(rest + operand * scale) for operand in term.src)
        return any(proofs) if either_operand_bounds else all(proofs)
    if term.op is Op.FLOORDIV:
        dividend, divisor = term.src
        bound = dividend - divisor + 1 if scale > 0 else dividend
        return divisor.op is Op.CONST and prove_non_negative((rest + 1) * divisor + bound * scale - 1)
    return prove_non_negative(rest if scale > 0 else rest + (term.src[-1] - 1) * scale)


def find_tileable_axes(writers: Sequence[UOp], nodes: Iterable[UOp]) -> list[UOp]:
    """Return the axes that all of `writers` iterate over, and that no other loop or extent in `nodes` involves."""
    excluded: set[UOp] = set()
    for node in nodes:
        if node.op is Op.RANGE and node.extent.free:
            excluded |= node.free
        elif node.op in RANGED_OPS and node not in writers:
            excluded.update(node.ranges)
    return [a for a in writers[0].ranges if a not in excluded and all(a in writer.ranges for writer in writers)]


def infer_region(axes: Iterable[UOp], reads: Collection[Coordinates], outer_axes: frozenset[UOp]) -> Region:
    """Return the intervals of `axes` that cover `reads` for one point of `outer_axes`."""
    intervals = {axis: _infer_interval(axis.extent, tuple(read[axis] for read in reads), outer_axes) for axis in axes}
    return {axis: interval for axis, interval in intervals.items() if interval}


@lru_cache(maxsize=1 << 12)  # The layers of a model repeat the same reads.
def _infer_interval(extent: UOp, coordinates: tuple[UOp, ...], outer_axes: frozenset[UOp]) -> Interval | None:
    starts = [compute_bound(coordinate, False, coordinate.free - outer_axes) for coordinate in coordinates]
    if not starts[0].free or ir.find_nodes(starts[0], Op.LOAD):
        return None
    if any((start - starts[0]).op is not Op.CONST for start in starts):
        return None
    intervals = {
        _match_exact_interval(c, start, extent, outer_axes) for c, start in zip(coordinates, starts, strict=True)
    }
    if len(intervals) == 1 and None not in intervals:
        return intervals.pop()
    # Windows overlap the neighbouring tiles. At the edges the interval is shifted inwards, so its length is constant.
    offsets = [(start - starts[0]).arg for start in starts]
    ends = (offset + _compute_width(c, outer_axes) for offset, c in zip(offsets, coordinates, strict=True))
    capacity = max(ends) - min(offsets) + 1
    if capacity >= min(get_size_hint(extent), MAX_TILE_LENGTH):
        return None
    length = extent.minimum(int(capacity))
    start = (starts[0] + min(offsets)).minimum(extent - length).maximum(0)
    return Interval(start, length, ir.const(int(capacity)))


def _match_exact_interval(coordinate: UOp, start: UOp, extent: UOp, outer_axes: frozenset[UOp]) -> Interval | None:
    """Return the interval of `coordinate` if it is the non-negative `start` plus at most one inner axis."""
    inner = coordinate - start
    if inner is not ZERO and not (inner.op is Op.RANGE and inner.extent.free <= outer_axes):
        return None
    length = ONE if inner is ZERO else inner.extent
    if (length.free and length.high > MAX_TILE_LENGTH) or not prove_non_negative(coordinate):
        return None
    capacity = ir.const(length.high) if length.free else length
    if prove_non_negative(extent - 1 - coordinate):
        return Interval(start, length, capacity)
    if inner is ZERO:
        return None
    return Interval(start, (extent - start).minimum(length).maximum(0), capacity)  # The load is masked past the end.


def _compute_width(index: UOp, outer_axes: frozenset[UOp]) -> float:
    """Return the distance between the extremes of `index` for one point of `outer_axes`, which may be infinite."""
    if index.free <= outer_axes:
        return 0
    if index.op is Op.SUM:
        return sum(abs(scale) * _compute_width(term, outer_axes) for term, scale in get_terms(index).items())
    if index.op is Op.FLOORDIV and index.src[1].op is Op.CONST:
        width = _compute_width(index.src[0], outer_axes)
        return math.ceil(width / index.src[1].arg) if math.isfinite(width) else width
    return index.high if index.op is Op.RANGE else math.inf
