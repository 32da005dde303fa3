"""Merges one thread's accesses to adjacent elements into loads and stores of up to 16 bytes.

GPU arithmetic is scalar, so only these accesses are vectors. They move 32-bit words: EXTRACT returns one word of a wide
load, and a wide store takes a VECTOR of words.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from ... import ir
from ...ir import Op, UOp
from ...ir.dtype import BOOL, INDEX, UINT32, UINT64, get_integer_dtype
from ...loops.nest import Body, Loop, LoopNest, Space, Statement, Write, collect_nodes
from ...schedule.gpu.accesses import MASK_RULES, WORD_BYTES, VectorAccess, group_vector_accesses


def widen_accesses(loop_nest: LoopNest) -> LoopNest:
    loop_nest = loop_nest.map_nodes(functools.partial(ir.rewrite_graph, rules=MASK_RULES, memo={}))
    loads = [node for node in collect_nodes(loop_nest.body) if node.op is Op.LOAD and _is_addressable(node.array)]
    spans_by_load = {load: span for span in group_vector_accesses(loads) if span.length > 1 for load in span.members}

    def widen_load(node: UOp, src: tuple[UOp, ...]) -> UOp:
        if node not in spans_by_load:
            return node.with_src(src)
        length, position = spans_by_load[node].length, spans_by_load[node].members[node]
        return _extract_element(ir.load(src[0], src[1] - position + _build_lane_index(length), src[2]), position)

    loop_nest = loop_nest.map_nodes(functools.partial(ir.transform_graph, rebuild=widen_load, memo={}))
    return LoopNest(loop_nest.parallel, _merge_output_writes(loop_nest.body), loop_nest.kinds).map_writes(_widen_stores)


def _is_addressable(array: UOp) -> bool:
    return array.op is Op.BUFFER or array.arg.space is Space.SHARED


def _build_lane_index(length: int) -> UOp:
    return ir.make_node(Op.LANE, INDEX, (), length)


def _merge_output_writes(body: Body) -> Body:
    """Merge the consecutive buffer stores of `body` into one statement, because their addresses may interleave."""
    statements: list[Statement] = []
    for statement in body:
        last = statements[-1] if statements else None
        if isinstance(statement, Loop):
            statement = Loop(statement.axis, _merge_output_writes(statement.body))
        elif isinstance(statement, Write) and isinstance(last, Write):
            stores = last.stores + statement.stores
            if all(store.array.op is Op.BUFFER for store in stores):
                statements.pop()
                statement = Write(stores)
        statements.append(statement)
    return tuple(statements)


def _widen_stores(write: Write) -> Body:
    candidates = [store for store in write.stores if store.arg is None and _is_addressable(store.array)]
    wide_stores = {
        store: _build_wide_store(span)
        for span in group_vector_accesses(candidates)
        if span.length > 1
        for store in span.members
    }
    return (Write(tuple(dict.fromkeys(wide_stores.get(store, store) for store in write.stores))),)


def _build_wide_store(span: VectorAccess) -> UOp:
    values = {position: store.values[0] for store, position in span.members.items()}
    first_store = next(iter(span.members))
    words = _pack_words([values[position] for position in range(span.length)])
    value = words[0] if len(words) == 1 else ir.make_node(Op.VECTOR, UINT32, tuple(words))
    return ir.store(
        first_store.array, span.start + _build_lane_index(span.length), value, first_store.ranges, first_store.mask
    )


def _extract_element(load: UOp, position: int) -> UOp:
    dtype = load.dtype
    first, offset = divmod(position * dtype.itemsize, WORD_BYTES)
    bits = ir.make_node(Op.EXTRACT, UINT32, (load,), first)
    if dtype.itemsize > WORD_BYTES:
        return join_words(bits, ir.make_node(Op.EXTRACT, UINT32, (load,), first + 1)).bitcast(dtype)
    bits = (bits >> 8 * offset).cast(get_integer_dtype(dtype.bits, unsigned=True))
    return bits.ne(0) if dtype is BOOL else bits.bitcast(dtype)


def join_words(low: UOp, high: UOp) -> UOp:
    return low.cast(UINT64) | high.cast(UINT64) << 32


def split_into_words(value: UOp) -> list[UOp]:
    """Return the bits of `value` as 32-bit words, low word first."""
    if value.dtype is BOOL:
        return [value.cast(UINT32)]
    bits = value.bitcast(get_integer_dtype(value.dtype.bits, unsigned=True))
    return [bits.cast(UINT32), (bits >> 32).cast(UINT32)] if bits.dtype is UINT64 else [bits.cast(UINT32)]


def _pack_words(values: Sequence[UOp]) -> list[UOp]:
    dtype = values[0].dtype
    parts, per_word = (
        [word for value in values for word in split_into_words(value)],
        max(WORD_BYTES // dtype.itemsize, 1),
    )
    shifted = [part << dtype.bits * (position % per_word) for position, part in enumerate(parts)]
    return [functools.reduce(UOp.__or__, shifted[first : first + per_word]) for first in range(0, len(parts), per_word)]
