"""Splits a kernel with stages into statements, each of which is a kernel without stages."""

from __future__ import annotations

import graphlib
from typing import NamedTuple

from .. import ir
from ..ir import Op, UOp
from ..ir.uop import COMBINING_OPS


class Statements(NamedTuple):
    sinks: list[UOp]  # Producers first. The axes of enclosing loops stay free.
    stages: dict[UOp, UOp]  # The STAGE that each intermediate buffer stands for.


def has_stages(kernel: UOp) -> bool:
    return bool(ir.find_nodes(kernel, Op.STAGE))


def find_loaded_arrays(sink: UOp) -> set[UOp]:
    return {load.array for load in ir.find_nodes(sink, Op.LOAD)}


def split_statements(kernel: UOp) -> Statements:
    """Return the statements of `kernel`. Writers are in one statement if they share their loops or a reduction."""
    arrays = {stage: ir.buffer(f"part{n}", stage.dtype) for n, stage in enumerate(ir.find_nodes(kernel, Op.STAGE))}
    memo = dict(arrays)
    groups: list[dict[UOp, UOp]] = []  # Each maps its writers to their stores.
    for writer in (*arrays, *kernel.src):
        array = arrays.get(writer, writer.array)
        index, mask, value, *ranges = (ir.transform_graph(source, UOp.with_src, memo) for source in writer.src[1:])
        store = ir.store(array, index, value, ranges, mask, None if writer in arrays else writer.arg)
        upstream = set(ir.toposort(writer))
        for group in groups:
            if any(other.op is not writer.op or other in upstream for other in group):
                continue
            if any(_shares_work(store, other) for other in group.values()):
                group[writer] = store
                break
        else:
            groups.append({writer: store})
    sinks = [ir.sink(group.values()) for group in groups]
    producers = {store.array: sink for sink in sinks for store in sink.src if store.array in arrays.values()}
    dependencies = {
        sink: [producers[n] for n in ir.toposort(sink) if producers.get(n, sink) is not sink] for sink in sinks
    }
    order = graphlib.TopologicalSorter(dependencies).static_order()
    return Statements(list(order), {array: stage for stage, array in arrays.items()})


def _shares_work(first: UOp, second: UOp) -> bool:
    reductions = set(ir.find_nodes(first, *COMBINING_OPS))
    return set(first.ranges) == set(second.ranges) or not reductions.isdisjoint(ir.toposort(second))
