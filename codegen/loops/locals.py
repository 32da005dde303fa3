"""Allocates an array for each reduction, scan and stage, and builds the statements that fill it.

A reduction's accumulator is scoped to the loops outside its first reduced loop. Every other axis that it depends on is
a dimension of the accumulator. This rule produces register tiles, column sums and per-lane partial sums.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from .. import ir
from ..ir import TRUE, DType, Op, UOp
from ..ir.index import compute_bound, compute_offset, get_row_major_strides, multiply_indices
from ..ir.monoids import Values
from ..ir.uop import COMBINING_OPS
from ..schedule import AxisKind, Schedule
from .nest import Local, Space


@dataclass(eq=False)
class PendingStatement:
    """A statement that has not been assigned to a loop yet."""

    stores: tuple[UOp, ...]
    loops: tuple[UOp, ...]  # The loops that it runs in, beyond those that enclose its array.
    # Sets the accumulators to the identity, just before the first of `loops`.
    initializer: PendingStatement | None = None


@dataclass(eq=False)
class ScanCarry:
    """The running value of a scan, which is reinitialised before each execution of the scan's outermost loop."""

    outer_loop: UOp
    initializer: PendingStatement
    allowed_loops: frozenset[UOp]  # The only loops that may be nested between the outermost loop and the scan.


@dataclass
class LocalArrays:
    schedule: Schedule
    definitions: dict[UOp, PendingStatement] = field(default_factory=dict)
    carries: dict[UOp, ScanCarry] = field(default_factory=dict)
    temporaries: dict[UOp, UOp] = field(default_factory=dict)  # Buffers between launches, with their lengths.
    prefix: str = ""
    _results: dict[UOp, Values] = field(default_factory=dict)
    _offsets: dict[UOp, tuple[UOp, UOp]] = field(default_factory=dict)
    _local_count: int = 0

    def lower_outputs(self) -> list[PendingStatement]:
        stores = ir.transform_graph(self.schedule.sink, self._lower_node).src
        written = {store.array for store in stores}
        in_place = any(node.op is Op.LOAD and node.array in written for node in self.schedule.nodes)
        store_groups: dict[object, list[UOp]] = {}
        for store in sorted(stores, key=lambda store: (len(store.array.arg), store.array.arg)):
            # An old value must be read by every store before one of them overwrites it.
            store_groups.setdefault(frozenset(store.ranges) if in_place else store, []).append(store)
        return [self._build_statement(group, group[0].ranges) for group in store_groups.values()]

    def _lower_node(self, node: UOp, src: tuple[UOp, ...]) -> UOp:
        if node.op is Op.PICK and src[0] in self._results:
            return self._results[src[0]][int(node.arg)]
        if node.op in (Op.LOAD, Op.PREFETCH) and src[0] in self._offsets:
            array, offset = self._offsets[src[0]]
            return node.with_src((array, offset + src[1], *src[2:]))
        node = node.with_src(src)
        if node.op is Op.STAGE:
            return self._lower_stage(node)
        if node.op in COMBINING_OPS and self._get_loop_axes(node.ranges):
            self._results[node] = self._lower_combining_op(node)
        return node

    def _lower_stage(self, node: UOp) -> UOp:
        length, index, mask, value = node.src[:4]
        scope, spanned = self._partition_axes(node)
        instance_count, instance = _compute_dense_layout(spanned)
        if any(self.schedule.get_kind(axis) is AxisKind.PARALLEL for axis in node.ranges):
            array = ir.buffer(f"{self.prefix}tmp{len(self.temporaries)}", node.dtype)
            self.temporaries[array] = length
        else:
            array = self._allocate_local(
                "stage", node.dtype, length * instance_count, scope, Space.MEMORY, is_stage=True
            )
        axes = (*spanned, *node.ranges)
        self._offsets[node] = array, instance * length
        self.definitions[array] = self._build_statement(
            [ir.store(array, instance * length + index, value, axes, mask)], axes
        )
        return node

    def _lower_combining_op(self, node: UOp) -> Values:
        monoid = node.arg
        scope, spanned = self._partition_axes(node)
        length, index = _compute_dense_layout(spanned)
        space = Space.MEMORY if self._get_loop_axes(spanned) else Space.REGISTER
        arrays = [self._allocate_local(monoid.name, value.dtype, length, scope, space) for value in node.values]
        identities = zip(arrays, monoid.build_identity(node.values), strict=True)
        initializer = self._build_statement(
            [ir.store(array, index, identity, spanned) for array, identity in identities], spanned
        )

        axes = self.schedule.sort_axes({*spanned, *node.ranges})
        non_vector_axes = [axis for axis in axes if self.schedule.get_kind(axis) is not AxisKind.VECTOR]
        old_values = tuple(
            ir.make_node(Op.STATE, array.dtype, (array, index, TRUE, *non_vector_axes)) for array in arrays
        )
        new_values = [
            node.mask.where(*pair) for pair in zip(monoid.combine(old_values, node.values), old_values, strict=True)
        ]
        updates = [ir.store(array, index, value, axes) for array, value in zip(arrays, new_values, strict=True)]
        if node.op is Op.REDUCE:
            update = self._build_statement(updates, axes, initializer)
            self.definitions.update(dict.fromkeys(arrays, update))
            return tuple(ir.load(array, index) for array in arrays)

        # The consumers of a scan read a snapshot of its carry from their own iteration.
        self.carries[arrays[0]] = ScanCarry(self._get_loop_axes(node.ranges)[0], initializer, frozenset(axes))
        lanes = [axis for axis in spanned if not self.schedule.get_kind(axis).is_loop]
        length, index = _compute_dense_layout(lanes)
        scope += self._get_loop_axes(axes)
        snapshots = [self._allocate_local("scan", array.dtype, length, scope, Space.REGISTER) for array in arrays]
        snapshot_values = new_values if node.op is Op.SCAN else old_values
        updates += [
            ir.store(array, index, value, lanes) for array, value in zip(snapshots, snapshot_values, strict=True)
        ]
        self.definitions.update(dict.fromkeys(snapshots, self._build_statement(updates, ())))
        return tuple(ir.load(array, index) for array in snapshots)

    def _partition_axes(self, node: UOp) -> tuple[list[UOp], list[UOp]]:
        """Return the axes that enclose the array of `node`, and the axes that are dimensions of that array."""
        schedule, loops = self.schedule, self._get_loop_axes(node.ranges)
        depth = schedule.order.index(loops[0].arg) if loops else len(schedule.order)
        scope: list[UOp] = []
        spanned: list[UOp] = []
        for axis in schedule.sort_axes(node.free.difference(node.ranges)):
            kind = schedule.get_kind(axis)
            encloses = kind is AxisKind.THREAD or (kind.is_loop and schedule.order.index(axis.arg) < depth)
            (scope if encloses else spanned).append(axis)
        return scope, spanned

    def _get_loop_axes(self, axes: Iterable[UOp]) -> list[UOp]:
        return self.schedule.sort_axes(axis for axis in axes if self.schedule.get_kind(axis).is_loop)

    def _allocate_local(
        self, name: str, dtype: DType, length: UOp, scope: list[UOp], space: Space, is_stage: bool = False
    ) -> UOp:
        self._local_count += 1
        return ir.make_node(Op.LOCAL, dtype, (length, *scope), Local(f"{name}{self._local_count - 1}", space, is_stage))

    def _build_statement(
        self, stores: Iterable[UOp], axes: Iterable[UOp], initializer: PendingStatement | None = None
    ) -> PendingStatement:
        def remove_loop_ranges(store: UOp) -> UOp:
            implicit = (axis for axis in store.ranges if not self.schedule.get_kind(axis).is_loop)
            return store.with_src((*store.src[:4], *self.schedule.sort_axes(implicit)))

        return PendingStatement(tuple(map(remove_loop_ranges, stores)), tuple(self._get_loop_axes(axes)), initializer)


def _compute_dense_layout(axes: list[UOp]) -> tuple[UOp, UOp]:
    """Return the length of a row-major array over `axes`, and the index of the current point."""
    extents = [compute_bound(axis.extent, upper=True) for axis in axes]
    return multiply_indices(extents), compute_offset(tuple(axes), get_row_major_strides(extents))
