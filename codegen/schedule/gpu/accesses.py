"""Finds the accesses of one GPU thread that combine into a vector load or store, and estimates their cost."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from ... import ir
from ...ir import ONE, ZERO, Op, Rules, UOp, get_size_hint
from ...ir.dtype import INDEX
from ...ir.index import build_polynomial, ceil_div, get_terms

MAX_ACCESS_BYTES = 16  # Bytes. Every buffer is assumed to be aligned to this.
WORD_BYTES = 4
L1_LINE_BYTES = 128  # Bytes that the L1 cache serves per cycle.
WARP_REQUESTS = 32
DIVISION_COST = 3.25  # Cycles for a division in an index, which the lanes may share.
STORE_COST = 3  # Relative to a load.
ISSUE_COST = 2  # L1 cycles to issue one access, including its address and mask.

MASK_RULES = Rules()


@MASK_RULES.register_rule(Op.LT, Op.INSIDE)
def _divide_comparison_by_gcd(node: UOp) -> UOp | None:
    """Rewrite `8 * i + 3 < 8 * n` to `i < n`, so that all eight elements of a vector access share one mask."""
    if node.src[0].dtype is not INDEX:
        return None
    coefficients = get_terms(node.src[0] - node.src[1])
    constant = coefficients.pop(ONE, 0)
    if (divisor := math.gcd(*coefficients.values())) < 2:
        return None
    return build_polynomial({term: scale // divisor for term, scale in coefficients.items()}) < -(constant // divisor)


class VectorAccess(NamedTuple):
    """Consecutive elements whose `start` is a multiple of `length`. `members` maps each access to its offset."""

    start: UOp
    length: int
    members: dict[UOp, int]


def group_vector_accesses(accesses: Iterable[UOp]) -> Iterator[VectorAccess]:
    """Group the loads, or stores, in `accesses` whose indices differ only by a constant.

    A vector load may include unused elements between its first and last, because those are in bounds.
    """
    groups: dict[tuple[Op, UOp, UOp, UOp], dict[UOp, int]] = {}
    for access in accesses:
        offset = get_terms(access.index).get(ONE, 0)
        groups.setdefault((access.op, access.array, access.index - offset, access.mask), {})[access] = offset
    for (op, array, base, _), offsets in groups.items():
        itemsize = array.dtype.itemsize
        length = math.gcd(MAX_ACCESS_BYTES // itemsize, *get_terms(base).values())
        while offsets:
            for start in sorted({offset - offset % length for offset in offsets.values()}):
                members = {access: offset - start for access, offset in offsets.items() if 0 <= offset - start < length}
                used_lanes = set(members.values())
                is_covered = len(used_lanes) == length or (op is Op.LOAD and {0, length - 1} <= used_lanes)
                if is_covered and (length == 1 or length * itemsize >= WORD_BYTES):
                    yield VectorAccess(base + start, length, members)
                    offsets = {access: offset for access, offset in offsets.items() if access not in members}
            length //= 2


def choose_lane_count(accesses: Sequence[UOp], axis: UOp, max_lanes: int, unrolled_axes: Collection[UOp] = ()) -> int:
    """Return how many consecutive points of `axis` each thread should process, for the fewest cycles per point."""
    varying = [access for access in accesses if axis in access.index.free and not _depends_on_scan(access)]
    itemsize = min((access.array.dtype.itemsize for access in varying), default=MAX_ACCESS_BYTES)
    candidates = [1 << power for power in range(min(max_lanes, MAX_ACCESS_BYTES // itemsize).bit_length())]
    return min(candidates, key=lambda lanes: _estimate_access_cycles(varying, axis, lanes, unrolled_axes) / lanes)


def _depends_on_scan(access: UOp) -> bool:
    return any(node.op in (Op.SCAN, Op.PREFIX) for node in ir.toposort(access.index, access.mask))


def _estimate_access_cycles(accesses: Sequence[UOp], axis: UOp, lanes: int, unrolled_axes: Collection[UOp]) -> float:
    """Return the L1 cycles that a warp spends on `accesses` when each thread has `lanes` points of `axis`."""
    thread = ir.axis(axis.arg, ceil_div(axis.extent, lanes))
    without_values = [node.with_src((*node.src[:3], ZERO)) if node.op is Op.STORE else node for node in accesses]
    expanded: list[UOp] = []
    for lane, *indices in itertools.product(range(lanes), *(range(inner.extent.arg) for inner in unrolled_axes)):
        point = {axis: thread * lanes + lane, **dict(zip(unrolled_axes, map(ir.const, indices), strict=True))}
        memo: dict[UOp, UOp] = {}
        expanded += (ir.substitute_axes(access, point, memo) for access in without_values)
    memo = {}
    simplified = (ir.rewrite_graph(access, MASK_RULES, memo) for access in expanded)
    distinct = dict.fromkeys(access for access in simplified if access.op in (Op.LOAD, Op.STORE))
    address_nodes = ir.toposort(*(source for access in distinct for source in access.src[1:3]))
    cycles = DIVISION_COST * sum(node.op in (Op.FLOORDIV, Op.MOD) and thread in node.free for node in address_nodes)
    for group in group_vector_accesses(distinct):
        access = next(iter(group.members))
        origin = dict.fromkeys(group.start.free, ZERO)
        first, second = (get_size_hint(ir.substitute_axes(group.start, origin | {thread: n})) for n in (ZERO, ONE))
        stride_bytes = abs(second - first) * access.array.dtype.itemsize
        line_count = min(stride_bytes * WARP_REQUESTS / L1_LINE_BYTES, WARP_REQUESTS)
        # L1 is write-through: every store reaches L2, however little of a line it fills.
        cycles += line_count * (STORE_COST if access.op is Op.STORE else 1) + ISSUE_COST
    return cycles
