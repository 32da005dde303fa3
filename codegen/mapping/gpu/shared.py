"""GPU shared memory: selects the arrays that are stored there, and inserts barriers between writes and reads."""

from __future__ import annotations

import dataclasses
import functools
from typing import NamedTuple

from ... import ir
from ...analysis.kernel import sort_by_name
from ...ir import Op, UOp
from ...ir.index import compute_offset, get_row_major_strides, multiply_indices
from ...loops.nest import Barrier, Body, Define, Local, Loop, LoopNest, Space, Statement, Write, iter_writes
from ...schedule import AxisKind
from ...schedule.gpu.accesses import L1_LINE_BYTES, WORD_BYTES


def is_shared(array: UOp) -> bool:
    return array.op is Op.STAGE or (array.op is Op.LOCAL and array.arg.space is Space.SHARED)


def move_stages_to_shared_memory(loop_nest: LoopNest) -> LoopNest:
    """Move each array of `loop_nest` that several threads write to shared memory.

    One word of padding follows each line, so that the elements of a column are in different banks.
    """

    def get_thread_axes(axes: frozenset[UOp]) -> list[UOp]:
        return sort_by_name(axis for axis in axes if loop_nest.get_axis_kind(axis) is AxisKind.THREAD)

    stores = [store for write in iter_writes(loop_nest.body) for store in write.stores if store.array.op is Op.LOCAL]
    shared = {store.array for store in stores if get_thread_axes(frozenset(store.ranges) - store.array.free)}

    def rebuild_node(node: UOp, src: tuple[UOp, ...]) -> UOp:
        if node.op not in (Op.LOAD, Op.STORE) or node.array not in shared:
            return node.with_src(src)
        array, owners = src[0], get_thread_axes(src[0].free)  # Each point of these axes has its own instance.
        extents = [*(axis.extent for axis in owners), array.src[0]]
        itemsize = array.dtype.itemsize

        def pad_index(index: UOp) -> UOp:
            return index + index // (L1_LINE_BYTES // itemsize) * max(WORD_BYTES // itemsize, 1)

        shared_array = ir.make_node(
            Op.LOCAL,
            array.dtype,
            (pad_index(multiply_indices(extents)), *array.src[1:]),
            Local(array.arg.name, Space.SHARED),
        )
        return node.with_src(
            (shared_array, pad_index(compute_offset((*owners, src[1]), get_row_major_strides(extents))), *src[2:])
        )

    return (
        loop_nest.map_nodes(functools.partial(ir.transform_graph, rebuild=rebuild_node, memo={}))
        if shared
        else loop_nest
    )


class _SharedAccesses(NamedTuple):
    """The shared arrays accessed since the last barrier."""

    read: frozenset[object] = frozenset()
    written: frozenset[object] = frozenset()

    def __or__(self, other: _SharedAccesses) -> _SharedAccesses:
        return _SharedAccesses(self.read | other.read, self.written | other.written)


def insert_barriers(loop_nest: LoopNest) -> LoopNest:
    """Insert barriers in `loop_nest`, which must be linearized so that each load is a statement."""
    return dataclasses.replace(loop_nest, body=_insert_body_barriers(loop_nest.body, _SharedAccesses())[0])


def _insert_body_barriers(body: Body, before: _SharedAccesses) -> tuple[Body, _SharedAccesses]:
    statements: list[Statement] = []
    for statement in body:
        if isinstance(statement, Loop):
            before |= _insert_body_barriers(statement.body, before)[1]  # Loop-carried accesses.
            inner, after = _insert_body_barriers(statement.body, before)
            statement, before = Loop(statement.axis, inner), before | after
        else:
            accesses = _get_shared_accesses(statement)
            if accesses.read & before.written or accesses.written & before.read:
                statements.append(Barrier())
                before = _SharedAccesses()
            before |= accesses
        statements.append(statement)
    return tuple(statements), before


def _get_shared_accesses(statement: Statement) -> _SharedAccesses:
    def get_array_key(array: UOp) -> object:
        return array if array.op is Op.STAGE else array.arg.name  # Peeling gives one array several nodes.

    match statement:
        case Define(UOp(Op.STAGE) as stage):
            return _SharedAccesses(written=frozenset({stage}))
        case Define(UOp(Op.LOAD) as load) if is_shared(load.array):
            return _SharedAccesses(read=frozenset({get_array_key(load.array)}))
        case Write(stores):
            return _SharedAccesses(
                written=frozenset(get_array_key(store.array) for store in stores if is_shared(store.array))
            )
    return _SharedAccesses()
