"""Maps thread axes onto the threads of a GPU block.

Each axis takes some bits of the thread index. Values combine within a warp by shuffles, and across warps through shared
memory. All threads of a block run the same loops, so each reaches every shuffle and every barrier.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass

from ... import ir
from ...ir import Op, UOp
from ...ir.dtype import BOOL, INDEX, INT64, UINT32, get_integer_dtype
from ...ir.monoids import Monoid, Values
from ...ir.uop import RANGED_OPS
from ...loops.nest import Body, LoopNest, Write, collect_nodes
from ...loops.unroll import expand_combining_ops
from ...schedule import AxisKind
from .shared import is_shared
from .widen import join_words, split_into_words

THREAD_AXIS_NAME = "thread"  # The only remaining thread axis: the index of a thread in its block.


def map_threads(loop_nest: LoopNest, warp: int) -> LoopNest:
    strides = _compute_thread_strides(loop_nest)
    size = max((stride * axis.extent.arg for axis, stride in strides.items()), default=1)
    block = _ThreadBlock(ir.axis(THREAD_AXIS_NAME, max(size, warp) if strides else 1), warp, strides)
    loop_nest = expand_combining_ops(loop_nest, (AxisKind.THREAD,), block.lower_combining_op).map_writes(
        block.mask_redundant_stores
    )
    positions = {axis: block.thread // stride % axis.extent for axis, stride in strides.items()}
    return loop_nest.map_nodes(functools.partial(ir.transform_graph, rebuild=UOp.with_src, memo=positions))


def _compute_thread_strides(loop_nest: LoopNest) -> dict[UOp, int]:
    """Return the stride of each thread axis in the thread index.

    Axes bound later take lower bits. Axes that never occur in the same value share bits.
    """
    axis_groups = {
        frozenset(axis for axis in axes if loop_nest.get_axis_kind(axis) is AxisKind.THREAD)
        for axes in {node.free.union(node.ranges) for node in collect_nodes(loop_nest.body) if node.op in RANGED_OPS}
    }
    strides: dict[UOp, int] = {}
    for axis in sorted(frozenset().union(*axis_groups), key=lambda axis: -list(loop_nest.kinds).index(axis.arg)):
        lower = [other for axes in axis_groups if axis in axes for other in axes if other in strides]
        strides[axis] = max((strides[other] * other.extent.arg for other in lower), default=1)
    return strides


@dataclass(frozen=True)
class _ThreadBlock:
    thread: UOp
    warp: int
    strides: dict[UOp, int]

    def mask_redundant_stores(self, write: Write) -> Body:
        """Mask each store of `write`, so that only the first of the threads that would duplicate it executes it."""
        stores = []
        for store in write.stores:
            mask = store.mask
            if store.array.op is Op.BUFFER or is_shared(store.array):
                axes = store.array.free.union(store.ranges).intersection(self.strides)
                unused_bits = self.thread.high - sum(axis.high * self.strides[axis] for axis in axes)
                mask &= (self.thread.cast(UINT32) & unused_bits).eq(0) if unused_bits else ir.TRUE
            stores.append(store.with_src((*store.src[:2], mask, store.src[3])))
        return (Write(tuple(stores)),)

    def lower_combining_op(self, node: UOp) -> Values:
        monoid: Monoid = node.arg
        (axis,) = node.ranges
        stride, extent = self.strides[axis], axis.extent.arg
        lanes = min(max(self.warp // stride, 1), extent)  # The number of points of the axis in one warp.
        group = _ThreadGroup(self.thread, monoid, stride, lanes, extent // lanes)
        values = monoid.apply_mask(node.values, node.mask)
        return group.reduce_values(values) if node.op is Op.REDUCE else group.scan_values(values, node.op is Op.SCAN)


@dataclass(frozen=True)
class _ThreadGroup:
    """Threads that combine their values: `lanes` threads, `stride` apart, in each of `warps` warps."""

    thread: UOp
    monoid: Monoid
    stride: int
    lanes: int
    warps: int

    @property
    def lane(self) -> UOp:
        return self.thread // self.stride % self.lanes

    @property
    def warp(self) -> UOp:
        return self.thread // (self.stride * self.lanes) % self.warps

    def reduce_values(self, values: Values) -> Values:
        values = self._reduce_butterfly(values, self.lanes)
        if self.warps == 1:
            return values
        shared = self._store_to_shared(values, self.lane.eq(0))
        readers = min(self.lanes, self.warps)  # The lanes that combine the per-warp results.
        warps_per_reader = self.warps // readers
        parts = [
            self._load_from_shared(shared, self.lane % readers * warps_per_reader + offset)
            for offset in range(warps_per_reader)
        ]
        return self._reduce_butterfly(functools.reduce(self.monoid.combine, parts), readers)

    def scan_values(self, values: Values, inclusive: bool) -> Values:
        monoid = self.monoid
        for step in range(self.lanes.bit_length() - 1):
            values = monoid.combine(self._shuffle_up(values, 1 << step), values)
        result = values if inclusive else self._shuffle_up(values, 1)
        if self.warps == 1:
            return result
        shared = self._store_to_shared(values, self.lane.eq(self.lanes - 1))
        earlier = [
            monoid.apply_mask(self._load_from_shared(shared, ir.const(w)), self.warp > w) for w in range(self.warps - 1)
        ]
        return functools.reduce(monoid.combine, [*earlier, result])

    def _reduce_butterfly(self, values: Values, lanes: int) -> Values:
        thread_id = self.thread.cast(UINT32)
        for step in range(lanes.bit_length() - 1):
            values = self.monoid.combine(values, _shuffle_values(values, thread_id ^ (self.stride << step)))
        if lanes > 1 and (self.monoid.arity > 1 or not self.monoid.commutative):
            return _shuffle_values(values, thread_id & ~((lanes - 1) * self.stride))  # Lanes may round differently.
        return values

    def _shuffle_up(self, values: Values, distance: int) -> Values:
        source = self.thread.cast(UINT32) - distance * self.stride
        return self.monoid.apply_mask(_shuffle_values(values, source), self.lane >= distance)

    def _get_slot_index(self, warp: UOp) -> UOp:
        outer = self.thread // (self.stride * self.lanes * self.warps)
        return (outer * self.warps + warp) * self.stride + self.thread % self.stride

    def _store_to_shared(self, values: Values, mask: UOp) -> Values:
        """Return shared arrays with `values` from each warp. A STAGE's argument counts the barriers before it."""
        depth = max((node.arg + 1 for node in ir.toposort(*values) if node.op is Op.STAGE), default=0)
        slots = self.thread.extent // self.lanes
        return tuple(
            ir.make_node(Op.STAGE, v.dtype, (slots, self._get_slot_index(self.warp), mask, v), depth) for v in values
        )

    def _load_from_shared(self, shared: Values, warp: UOp) -> Values:
        return tuple(ir.load(array, self._get_slot_index(warp)) for array in shared)


def _shuffle_values(values: Values, source: UOp) -> Values:
    """Return `values` from the thread of the same warp whose lane index equals the low bits of `source`."""

    def shuffle_value(value: UOp) -> UOp:
        if value.op is Op.CONST:
            return value
        if value.dtype is INDEX:
            return shuffle_value(value.cast(INT64)).cast(INDEX)
        words = [ir.make_node(Op.INTRINSIC, UINT32, (word, source), "shuffle") for word in split_into_words(value)]
        if value.dtype is BOOL:
            return words[0].ne(0)
        bits = join_words(*words) if len(words) > 1 else words[0]
        return bits.cast(get_integer_dtype(value.dtype.bits, unsigned=True)).bitcast(value.dtype)

    return tuple(map(shuffle_value, values))
