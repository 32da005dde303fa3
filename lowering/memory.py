"""Group kernels into native calls, and assign the buffers that are local to one call to an arena."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Sequence

from uopc.codegen.ir import ONE, ZERO, Op, UOp, get_size_hint
from uopc.codegen.ir.index import ceil_div, sum_indices

from .plan import Call, Kernel, LaunchGroup, Plan, Storage, View, iterate_leaves

ALIGNMENT = 256  # Bytes. A multiple of a CPU's cache line and of a GPU's sector.
# Python can free a tensor only between native calls, so a call ends once this many bytes are dead.
MAX_DEAD_BYTES = 1 << 20


def compute_storage_bytes(storage: Storage) -> UOp:
    last_offset = sum_indices(
        (extent - 1).maximum(0) * stride for extent, stride in zip(storage.shape, storage.strides, strict=True)
    )
    return (last_offset + ONE) * storage.dtype.itemsize


def plan_memory(plan: Plan, frees_inputs: bool = False) -> Plan:
    """Group the kernels of `plan` into native calls, each with an arena.

    Set `frees_inputs` if nothing else references the inputs, as in a backward graph, so that they are released early.
    """
    last_use: dict[Storage, int] = {}
    visible_to_python = {leaf.storage for leaf in iterate_leaves(plan.outputs) if isinstance(leaf, View)}
    for index, step in enumerate(plan.steps):
        if isinstance(step, Kernel):
            last_use |= dict.fromkeys(step.buffers.values(), index)
        elif isinstance(step, Call):
            arguments = [leaf.storage for leaf in iterate_leaves(step.args, step.kwargs) if isinstance(leaf, View)]
            last_use |= dict.fromkeys(arguments, index)
            visible_to_python.update(arguments)
    last_use |= {leaf.storage: len(plan.steps) for leaf in iterate_leaves(plan.outputs) if isinstance(leaf, View)}
    retained = set() if frees_inputs else {*plan.inputs, *plan.constants}

    def group_launches() -> Iterator[Call | LaunchGroup]:
        kernels: list[Kernel] = []
        allocated: set[Storage] = set()
        dead_bytes = 0
        for index, step in enumerate(plan.steps):
            if not isinstance(step, Kernel):
                yield step
                continue
            kernels.append(step)
            allocated.update(s for s in step.written if not s.source and s not in visible_to_python)
            last_used = (
                s
                for s in step.buffers.values()
                if last_use[s] == index and s not in allocated and s.source not in retained
            )
            dead_bytes += sum(get_size_hint(compute_storage_bytes(storage)) for storage in last_used)
            next_step = plan.steps[index + 1] if index + 1 < len(plan.steps) else None
            if not isinstance(next_step, Kernel) or next_step.device != step.device or dead_bytes > MAX_DEAD_BYTES:
                yield _allocate_arena(kernels, {storage for storage in allocated if last_use[storage] <= index})
                visible_to_python.update(allocated)
                kernels, allocated, dead_bytes = [], set(), 0

    return dataclasses.replace(plan, steps=tuple(group_launches()))


def _allocate_arena(kernels: Sequence[Kernel], internal: set[Storage]) -> LaunchGroup:
    """Assign each `internal` storage to the best-fitting free slot. Sizes may be symbolic, so slots are never split."""
    last_use = {storage: index for index, kernel in enumerate(kernels) for storage in kernel.buffers.values()}
    sizes: list[UOp] = []
    slots: dict[Storage, int] = {}
    free_slots: dict[int, list[int]] = defaultdict(list)  # By size hint, so that a search visits each size once.
    for index, kernel in enumerate(kernels):
        for storage in kernel.written:
            if storage in internal and storage not in slots:
                size = ceil_div(compute_storage_bytes(storage), ALIGNMENT) * ALIGNMENT
                if free_slots:
                    slot = _pop_best_fit(free_slots, get_size_hint(size))
                    slots[storage], sizes[slot] = slot, sizes[slot].maximum(size)
                else:
                    slots[storage] = len(sizes)
                    sizes.append(size)
        for slot in (slots[s] for s in kernel.buffers.values() if s in slots and last_use[s] == index):
            free_slots[get_size_hint(sizes[slot])].append(slot)
    starts = [ZERO]
    for size in sizes:
        starts.append(starts[-1] + size)
    offsets = {storage: starts[slot] + _compute_slot_padding(sizes[slot], storage) for storage, slot in slots.items()}
    return LaunchGroup(tuple(kernels), offsets, slots, starts[-1])


def _pop_best_fit(free_slots: dict[int, list[int]], byte_count: int) -> int:
    """Remove and return the last freed slot of the smallest size that holds `byte_count`, or else of the largest."""
    size = min(free_slots, key=lambda size: (size < byte_count, abs(size - byte_count)))
    slot = free_slots[size].pop()
    if not free_slots[size]:
        del free_slots[size]
    return slot


def _compute_slot_padding(slot_bytes: UOp, storage: Storage) -> UOp:
    """Return the offset that centres `storage` in its slot, so that each half of the threads reuses the same memory."""
    unused_bytes = slot_bytes - compute_storage_bytes(storage)
    return unused_bytes // (2 * ALIGNMENT) * ALIGNMENT if unused_bytes.op is Op.CONST else ZERO
