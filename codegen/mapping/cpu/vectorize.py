"""Maps vector axes onto the lanes of CPU registers. A vector operation remains one node.

The axis becomes the vector 0, 1, 2, ..., and every value computed from it becomes a vector too. Only cross-lane
reductions and scans, and tile transposes, need further lowering.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

from ... import ir
from ...ir import Op, UOp
from ...ir.dtype import INDEX
from ...ir.index import build_polynomial, get_stride, get_terms
from ...ir.monoids import Monoid, Values
from ...loops.nest import Body, LoopNest, Write, collect_nodes
from ...loops.unroll import expand_combining_ops, select_by_index
from ...schedule import AxisKind
from ...schedule.cpu.vectors import MAX_SHUFFLE_STRIDE


def vectorize_loop_nest(loop_nest: LoopNest) -> LoopNest:
    if AxisKind.VECTOR not in loop_nest.kinds.values():
        return loop_nest
    body_nodes = collect_nodes(loop_nest.body)
    transposed = {
        node: tile
        for node in body_nodes
        if node.op is Op.LOAD and (tile := _transpose_in_registers(loop_nest, node)) is not None
    }
    if transposed:
        loop_nest = loop_nest.map_nodes(functools.partial(ir.transform_graph, rebuild=UOp.with_src, memo=transposed))
    scanned = {node.ranges for node in body_nodes if node.op in (Op.SCAN, Op.PREFIX)}
    loop_nest = expand_combining_ops(
        loop_nest, (AxisKind.VECTOR,), lambda node: _combine_across_lanes(node, node.ranges in scanned)
    )

    def vectorize_write(write: Write) -> Body:
        write = Write(tuple(_interleave_store(loop_nest, store) for store in write.stores))
        lanes = {
            a: build_lane_index(a)
            for store in write.stores
            for a in store.ranges
            if loop_nest.get_axis_kind(a) is AxisKind.VECTOR
        }
        memo: dict[UOp, UOp] = {}
        stores = (
            store.with_src(
                (
                    *(ir.substitute_axes(s, lanes, memo) for s in store.src[:4]),
                    *(a for a in store.ranges if a not in lanes),
                )
            )
            for store in write.stores
        )
        return (Write(tuple(stores)),)

    return loop_nest.map_writes(vectorize_write)


def split_uniform_part(index: UOp) -> tuple[UOp, UOp]:
    """Return the part of `index` that is uniform across lanes, and the part that varies."""
    varying = build_polynomial({term: coefficient for term, coefficient in get_terms(index).items() if term.lanes > 1})
    return index - varying, varying


def shuffle(a: UOp, b: UOp, positions: Sequence[int], lanes: int) -> UOp:
    a, b = (part if part.lanes > 1 else ir.make_node(Op.VECTOR, part.dtype, (part,) * lanes) for part in (a, b))
    return ir.make_node(Op.SHUFFLE, a.dtype, (a, b), tuple(positions))


def build_lane_index(axis: UOp) -> UOp:
    return ir.make_node(Op.LANE, INDEX, (), axis.extent.arg)


def _combine_across_lanes(node: UOp, as_scan: bool) -> Values:
    """Reduce or scan `node` across lanes in log2(lanes) steps. With `as_scan`, a total is a scan's last lane."""
    monoid: Monoid = node.arg
    (axis,) = node.ranges
    lanes: int = axis.extent.arg
    values = tuple(
        ir.substitute_axes(value, {axis: build_lane_index(axis)}) for value in monoid.apply_mask(node.values, node.mask)
    )
    identity = monoid.build_identity(values)

    def shift_lanes(vectors: Values, distance: int) -> Values:
        positions = range(lanes - distance, 2 * lanes - distance)
        return tuple(shuffle(fill, vector, positions, lanes) for fill, vector in zip(identity, vectors, strict=True))

    distances = [1 << step for step in range(lanes.bit_length() - 1)]
    if node.op is Op.REDUCE and not as_scan:
        for distance in distances[:: -1 if monoid.commutative else 1]:
            positions = [lane ^ distance for lane in range(lanes)]
            values = monoid.combine(values, tuple(shuffle(value, value, positions, lanes) for value in values))
        return tuple(ir.make_node(Op.EXTRACT, value.dtype, (value,), 0) for value in values)
    for distance in distances:
        earlier = [(lane - distance) % lanes for lane in range(lanes)]
        combined = monoid.combine(tuple(shuffle(value, value, earlier, lanes) for value in values), values)
        # Not a shift that inserts the identity: that instruction has a false dependency on some processors.
        values = tuple((build_lane_index(axis) >= distance).where(*pair) for pair in zip(combined, values, strict=True))
    if node.op is Op.REDUCE:
        return tuple(ir.make_node(Op.EXTRACT, value.dtype, (value,), lanes - 1) for value in values)
    return values if node.op is Op.SCAN else shift_lanes(values, 1)


def _interleave_store(loop_nest: LoopNest, store: UOp) -> UOp:
    """Shuffle the interleaved unrolled iterations of `store`, so that each stores one contiguous vector."""
    unrolled_axes = (
        a
        for a in store.ranges
        if loop_nest.get_axis_kind(a) is AxisKind.UNROLL and get_stride(store.index, a) is ir.ONE
    )
    vector_axes = (a for a in store.ranges if loop_nest.get_axis_kind(a) is AxisKind.VECTOR)
    pairs = ((c, v) for c, v in itertools.product(unrolled_axes, vector_axes) if get_stride(store.index, v) is c.extent)
    unrolled, vector = next(pairs, (None, None))
    if unrolled is None or vector is None or store.arg is not None or store.array.op is not Op.BUFFER:
        return store
    count, lanes = unrolled.extent.arg, vector.extent.arg
    if not 1 < count <= MAX_SHUFFLE_STRIDE:  # The number of shuffles is quadratic in `count`.
        return store

    def interleave_value(value: UOp) -> UOp:
        parts = [
            ir.substitute_axes(value, {unrolled: ir.const(n), vector: build_lane_index(vector)}) for n in range(count)
        ]
        results = []
        for first in range(0, count * lanes, lanes):
            result, sources = parts[0], [divmod(first + lane, count) for lane in range(lanes)]
            for n, part in enumerate(parts[1:], 1):
                previous_lanes = [row if n == 1 else lane for lane, (row, _) in enumerate(sources)]
                permutation = [
                    lanes + row if source == n else old
                    for old, (row, source) in zip(previous_lanes, sources, strict=True)
                ]
                result = shuffle(result, part, permutation, lanes)
            results.append(result)
        return select_by_index(unrolled, results)

    index = store.index + unrolled * (lanes - 1) - vector * (count - 1)
    mask = store.mask if store.mask.free.isdisjoint((unrolled, vector)) else interleave_value(store.mask)
    return store.with_src((store.array, index, mask, interleave_value(store.values[0]), *store.ranges))


def find_transposed_axes(loop_nest: LoopNest, load: UOp) -> tuple[UOp, UOp] | None:
    """Return the vector and unrolled axes of `load` if they form a square tile contiguous along the unrolled axis."""
    axes = sorted(load.index.free, key=lambda axis: str(axis.arg))
    for vector, unrolled in itertools.permutations(axes, 2):
        kinds = (loop_nest.get_axis_kind(vector), loop_nest.get_axis_kind(unrolled))
        is_square = kinds == (AxisKind.VECTOR, AxisKind.UNROLL) and unrolled.extent is vector.extent
        if is_square and get_stride(load.index, unrolled) is ir.ONE and get_stride(load.index, vector) is not ir.ONE:
            return vector, unrolled
    return None


def _transpose_in_registers(loop_nest: LoopNest, load: UOp) -> UOp | None:
    """Replace a transposed tile `load` with row loads and a register transpose. Return None for any other load."""
    if not (axes := find_transposed_axes(loop_nest, load)):
        return None
    vector, unrolled = axes
    lanes: int = vector.extent.arg
    rows = [
        ir.substitute_axes(load, {vector: ir.const(row), unrolled: build_lane_index(vector)}) for row in range(lanes)
    ]
    half = lanes // 2
    interleavings = [[start + lane // 2 + lane % 2 * lanes for lane in range(lanes)] for start in (0, half)]
    for _ in range(lanes.bit_length() - 1):
        rows = [shuffle(rows[row], rows[row + half], order, lanes) for row in range(half) for order in interleavings]
    return select_by_index(unrolled, rows)
