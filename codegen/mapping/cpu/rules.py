"""Rewrites vectorized statements for a CPU: gathers become shuffles, comparisons narrow, and bools become bytes."""

from __future__ import annotations

import math

from ... import ir
from ...ir import FALSE, ONE, ZERO, Op, Rules, UOp, get_size_hint
from ...ir.dtype import BOOL, FLOAT32, FLOAT64, INDEX, INT32, UINT8
from ...ir.index import get_terms
from ...loops.nest import Space
from .vectorize import shuffle, split_uniform_part

# A load that spans more vectors than this stays a gather, because each vector costs a load and a shuffle.
MAX_SHUFFLED_VECTORS = 4

CPU_RULES = Rules()


@CPU_RULES.register_rule(Op.LOAD)
def _shuffle_short_loads(load: UOp) -> UOp | None:
    """Replace a `load` with a known strided, reversed, repeated or interleaved pattern by dense loads and shuffles."""
    lanes = load.index.lanes
    if lanes == 1:
        return None
    start, varying = split_uniform_part(load.index)
    if varying.op is Op.LANE or not (windows := _find_covering_vectors(varying)):
        return None
    lane = ir.make_node(Op.LANE, INDEX, (), lanes)
    result = None
    for first, source_lanes in windows:
        # An element is loaded only if it is between two that active lanes read, so no access is out of bounds.
        if load.mask.lanes == 1:
            mask = load.mask & (lane < max(source_lanes.values()) + 1)
        else:
            mask = FALSE
            readers = [
                [reader for reader in source_lanes if source_lanes[reader] == source_lane]
                for source_lane in range(lanes)
            ]
            for rank in range(max(map(len, readers))):
                mask |= shuffle(load.mask, FALSE, [r[rank] if rank < len(r) else lanes for r in readers], lanes)
        part = ir.load(load.array, start + first + lane, mask)
        permutation = [lanes + source_lanes[reader] if reader in source_lanes else reader for reader in range(lanes)]
        result = shuffle(part if result is None else result, part, permutation, lanes)
    return result


@CPU_RULES.register_rule(Op.LOAD)
def _hoist_lane_division(load: UOp) -> UOp | None:
    """Add a contiguous fast path to `load` for when all lanes are in one source row, as is usual after a reshape or a
    repeat.
    """
    crosses_row = FALSE

    def hoist_division(node: UOp, src: tuple[UOp, ...]) -> UOp:
        nonlocal crosses_row
        if node.op in (Op.FLOORDIV, Op.MOD) and src[0].lanes > 1 == src[1].lanes:
            (start, lane), length = split_uniform_part(src[0]), src[1]
            if lane.op is Op.LANE and get_size_hint(length) >= 2 * lane.lanes:
                crosses_row |= start % length + lane.lanes > length
                return start // length if node.op is Op.FLOORDIV else start % length + lane
        return node.with_src(src)

    if split_uniform_part(load.index)[1].op in (Op.LANE, Op.CONST):
        return None
    if split_uniform_part(index := ir.transform_graph(load.index, hoist_division))[1].op is not Op.LANE:
        return None
    contiguous, gathered = (
        ir.load(load.array, index, load.mask & ~crosses_row),
        ir.make_node(Op.STATE, load.dtype, load.src),
    )
    return ir.make_node(Op.INTRINSIC, load.dtype, (crosses_row, contiguous, gathered), "rarely")


def _find_covering_vectors(offsets: UOp) -> list[tuple[UOp, dict[int, int]]]:
    """Return a few contiguous vectors that cover `offsets`, or an empty list if too many are needed.

    Each entry is the vector's start offset and a map from each reading lane to its source lane.
    """
    lanes = offsets.lanes
    if any(node.lanes > 1 and node.dtype is not INDEX for node in ir.toposort(offsets)):
        return []
    lane = ir.make_node(Op.LANE, INDEX, (), lanes)
    offsets_by_base: dict[UOp, list[tuple[int, int]]] = {}  # Keyed by the non-constant part of the offset.
    for reader in range(lanes):
        offset = ir.replace_nodes(offsets, {lane: ir.const(reader)})
        constant = get_terms(offset).get(ONE, 0)
        offsets_by_base.setdefault(offset - constant, []).append((constant, reader))
        if offset.lanes > 1 or len(offsets_by_base) > MAX_SHUFFLED_VECTORS:
            return []
    windows = []
    for base, uncovered in offsets_by_base.items():
        while uncovered:
            first = min(uncovered)[0]
            windows.append(
                (base + first, {reader: start - first for start, reader in uncovered if start < first + lanes})
            )
            uncovered = [(start, reader) for start, reader in uncovered if start >= first + lanes]
    return windows if len(windows) <= min(MAX_SHUFFLED_VECTORS, max(lanes // 2, 2)) else []


def permute_nearby_loads(load: UOp) -> UOp | None:
    """Add a fast path of one load and a permute to `load`, if its indices are computed from floats.

    Such indices, as in resampling, usually fall within one vector.
    """
    lanes, (start, varying) = load.index.lanes, split_uniform_part(load.index)
    parts = ir.toposort(varying)
    is_computed = any(part.dtype.is_float for part in parts) and not any(p.op is Op.LOAD and p.lanes > 1 for p in parts)
    if not is_computed or load.dtype.bits != 32:
        return None
    conditions = ir.split_conjuncts(load.mask)
    lane_mask, uniform_mask = (
        ir.build_conjunction(part for part in conditions if (part.lanes > 1) is is_varying)
        for is_varying in (True, False)
    )
    sentinel = 1 << 61  # Larger than any index. The bounds of a product of symbolic sizes may not fit in 64 bits.
    first, last = (
        lane_mask.where(varying, min(varying.high, sentinel)),
        lane_mask.where(varying, max(varying.low - 1, -sentinel)),
    )
    for distance in (1 << step for step in range(lanes.bit_length() - 1)):
        first, last = (
            bounds.binary(op, shuffle(bounds, bounds, [lane ^ distance for lane in range(lanes)], lanes))
            for bounds, op in ((first, Op.MIN), (last, Op.MAX))
        )
    first, last = (ir.make_node(Op.EXTRACT, INDEX, (bounds,), 0) for bounds in (first, last))
    lane = ir.make_node(Op.LANE, INDEX, (), lanes)
    window = ir.load(load.array, start + first + lane, uniform_mask & (lane <= last - first))
    permuted = ir.make_node(Op.INTRINSIC, load.dtype, (window, (varying - first).cast(INT32)), "permute")
    return ir.make_node(
        Op.INTRINSIC,
        load.dtype,
        (last - first >= lanes, permuted, ir.make_node(Op.STATE, load.dtype, load.src)),
        "rarely",
    )


@CPU_RULES.register_rule(Op.WHERE)
def _drop_select_of_masked_load(node: UOp) -> UOp | None:
    """Remove a select of zero around a masked load, which zeroes its inactive lanes unless it is a broadcast."""
    condition, load, otherwise = node.src
    if otherwise is not ir.const(0, node.dtype) or load.op is not Op.LOAD or load.index.lanes < condition.lanes:
        return None
    return load if {*ir.split_conjuncts(condition)} <= {*ir.split_conjuncts(load.mask)} else None


@CPU_RULES.register_rule(Op.LT, Op.INSIDE)
def _narrow_lane_comparison(node: UOp) -> UOp | None:
    """Clamp the uniform part of an index comparison, so that the lanes compare in 32 bits."""
    if node.lanes == 1 or node.src[0].dtype is not INDEX:
        return None
    uniform, varying = split_uniform_part(node.src[0] - node.src[1])
    if max(-varying.low, varying.high) >= 1 << 30 or all(max(-s.low, s.high) < 1 << 31 for s in node.src):
        return None
    return varying < (ZERO - uniform).maximum(varying.low).minimum(varying.high + 1)


@CPU_RULES.register_rule(Op.MAX, Op.MIN)
def _select_extremum(node: UOp) -> UOp | None:
    if node.dtype is INDEX:
        return None
    a, b = node.src[::-1] if node.src[0].op is Op.CONST else node.src
    selected = (b > a if node.op is Op.MAX else b < a).where(b, a)  # One instruction, which propagates NaN in `a`.
    # With `b` instead of the constant, clang would merge the two selects into a chain of four instructions.
    return b.ne(b).where(math.nan, selected) if node.dtype.is_float else selected


@CPU_RULES.register_rule(Op.DIV, Op.REM)
def _divide_integers_as_floats(node: UOp) -> UOp | None:
    """Divide integer vectors as floats, because there is no vector integer division.

    A float of twice the width never rounds a quotient up to the next integer.
    """
    a, b = node.src
    if node.lanes == 1 or not node.dtype.is_int or node.dtype.bits > 32 or b.op is Op.CONST:
        return None
    float_dtype = FLOAT64 if node.dtype.bits == 32 else FLOAT32
    quotient = (a.cast(float_dtype) / b.cast(float_dtype)).cast(node.dtype)
    return quotient if node.op is Op.DIV else a - quotient * b


@CPU_RULES.register_rule(Op.STORE)
def _lower_combining_store(store: UOp) -> UOp | None:
    """Lower an accumulating `store` to a non-atomic read-modify-write, as colliding points run on one thread."""
    if store.arg is None:
        return None
    array, index, mask, value = store.src[:4]
    old_value = ir.make_node(Op.STATE, array.dtype, (array, index, mask, value, *store.ranges))
    compute_dtype = array.dtype.compute_dtype
    (combined,) = store.arg.combine((old_value.cast(compute_dtype),), (value.cast(compute_dtype),))
    return ir.store(array, index, combined.cast(array.dtype), (), mask)


@CPU_RULES.register_rule(Op.LOAD, Op.STATE, Op.STORE)
def _store_bools_as_bytes(node: UOp) -> UOp | None:
    array = node.array
    if array.dtype is not BOOL or (array.op is Op.LOCAL and array.arg.space is Space.REGISTER):
        return None
    as_bytes = ir.make_node(array.op, UINT8, array.src, array.arg)
    if node.op is Op.STORE:
        return node.with_src((as_bytes, node.index, node.mask, node.values[0].cast(UINT8)))
    return ir.make_node(node.op, UINT8, (as_bytes, *node.src[1:])).ne(0)
