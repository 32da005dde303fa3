"""Eliminate exact copies of intermediates, by making the producer store directly to the copy's memory."""

from __future__ import annotations

import dataclasses
from collections import Counter

from uopc.codegen import ir
from uopc.codegen.ir import TRUE, Op, UOp
from uopc.codegen.ir.index import multiply_indices

from .fusion.dependency_graph import find_viewed_storages
from .plan import Call, Kernel, Plan, Storage


def eliminate_copies(plan: Plan) -> Plan:
    kernels = [step for step in plan.steps if isinstance(step, Kernel)]
    arguments = [(step.args, step.kwargs) for step in plan.steps if isinstance(step, Call)]
    visible_to_python = find_viewed_storages(plan.outputs, arguments)
    updated = {storage for kernel in kernels for storage in kernel.updates}
    writers = Counter(storage for kernel in kernels for storage in kernel.written)
    # A call may write to its arguments.
    returned = find_viewed_storages(plan.outputs) - find_viewed_storages(arguments)
    replacements: dict[Storage, Storage] = {}
    eliminated: set[int] = set()
    for kernel in kernels:
        if (source := _find_copy_source(kernel)) is None or source in visible_to_python or source in replacements:
            continue
        (target,) = kernel.written
        are_intermediates = not source.source and not target.source and updated.isdisjoint((source, target))
        if are_intermediates and target in returned and writers[target] == 1:
            replacements[source] = target
            eliminated.add(id(kernel))
    steps = (
        _replace_storages(s, replacements) if isinstance(s, Kernel) else s
        for s in plan.steps
        if id(s) not in eliminated
    )
    return dataclasses.replace(plan, steps=tuple(steps))


def _find_copy_source(kernel: Kernel) -> Storage | None:
    store, *others = kernel.sink.src
    load = store.values[0]
    if others or load.op is not Op.LOAD or store.arg is not None or store.mask is not TRUE or load.mask is not TRUE:
        return None
    source, element_count = kernel.buffers[load.array.arg], multiply_indices(axis.extent for axis in store.ranges)
    is_full_copy = element_count is multiply_indices(source.shape) is multiply_indices(kernel.written[0].shape)
    return source if is_full_copy and load.index is store.index else None


def _replace_storages(kernel: Kernel, replacements: dict[Storage, Storage]) -> Kernel:
    def build_buffer(storage: Storage) -> UOp:
        return ir.buffer(storage.name, storage.dtype)

    storages = kernel.buffers.values()
    arrays = {build_buffer(old): build_buffer(replacements[old]) for old in storages if old in replacements}
    buffers = {new.name: new for new in (replacements.get(old, old) for old in storages)}
    return (
        dataclasses.replace(kernel, sink=ir.replace_nodes(kernel.sink, arrays), buffers=buffers) if arrays else kernel
    )
