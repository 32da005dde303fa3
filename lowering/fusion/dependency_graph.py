"""The dependency graph of a plan's steps, without dead stores.

Steps keep their program order. Kernels fuse at the position of one of them, if the others can move there without
crossing a dependency. ATen calls never move.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch

from uopc.codegen import ir
from uopc.codegen.analysis.collisions import find_colliding_axes
from uopc.codegen.ir import TRUE, Op, UOp
from uopc.codegen.machine import Machine
from uopc.codegen.targets.base import Target

from ..plan import Call, Kernel, Plan, Storage, Value, View, iterate_leaves
from .align import FusionError, split_divided_axes

LARGE_INTERMEDIATE_BYTES = 1 << 23  # Smaller intermediates have little effect on a model's peak memory.


@dataclass(eq=False)
class Group:
    """A node of the dependency graph: an ATen call, or the kernels that have been fused so far."""

    position: int
    step: Kernel | Call
    reads: set[Storage] = field(default_factory=set)
    dependencies: set[Group] = field(default_factory=set)
    users: set[Group] = field(default_factory=set)
    prologue: Sequence[Kernel] = ()  # The kernels that compute the loop bounds of `step`, just before it.

    @property
    def is_kernel(self) -> bool:
        return isinstance(self.step, Kernel)

    @property
    def kernel(self) -> Kernel:
        assert isinstance(self.step, Kernel)
        return self.step

    def is_producer_of(self, other: Group) -> bool:
        return self.is_kernel and not other.reads.isdisjoint(self.kernel.written)


class DependencyGraph:
    def __init__(self, plan: Plan, targets: Mapping[torch.device, Target]) -> None:
        self.machines = {device: target.machine for device, target in targets.items()}
        self.groups = dict.fromkeys(_build_live_groups(plan))
        _add_dependencies(plan, list(self.groups))
        self.output_storages = find_viewed_storages(plan.outputs)
        self.readers: dict[Storage, dict[Group, None]] = defaultdict(dict)
        self.writer_count: dict[Storage, int] = defaultdict(int)
        for group in self.groups:
            for storage in group.reads:
                self.readers[storage][group] = None
            for storage in group.kernel.written if group.is_kernel else ():
                self.writer_count[storage] += 1

    def iterate_kernels(self, reverse: bool = False) -> Iterator[Group]:
        """Yield the groups of kernels in program order, except those that the caller has meanwhile fused away."""
        ordered = sort_groups(group for group in self.groups if group.is_kernel)
        return (group for group in (reversed(ordered) if reverse else ordered) if group in self.groups)

    def get_machine(self, group: Group) -> Machine:
        return self.machines[group.kernel.device]

    def is_intermediate(self, storage: Storage) -> bool:
        return not storage.source and storage not in self.output_storages

    def is_private(self, storage: Storage, groups: Collection[Group]) -> bool:
        """Return whether nothing but `groups` can read `storage`."""
        return self.is_intermediate(storage) and all(reader in groups for reader in self.readers[storage])

    def would_raise_peak_memory(self, earlier: Group, later: Group, later_storages: Iterable[Storage]) -> bool:
        """Return whether fusing `earlier` and `later` overlaps the lifetimes of large, otherwise disjoint buffers."""
        machine = self.get_machine(earlier)
        if not machine.limits_peak_memory:
            return False
        min_bytes = max(machine.caches.l3_bytes // 4, LARGE_INTERMEDIATE_BYTES)

        def is_large(storage: Storage) -> bool:
            return self.is_intermediate(storage) and estimate_bytes(storage) > min_bytes

        def is_dead(storage: Storage) -> bool:
            return all(reader.position < later.position for reader in self.readers[storage])

        earlier_storages = earlier.reads.union(earlier.kernel.written)
        between = (g for g in (later, *later.dependencies) if g.is_kernel and g.position > earlier.position)
        new_storages = {storage for group in between for storage in group.kernel.written}.intersection(later_storages)
        frees_large_buffer = any(map(is_dead, filter(is_large, earlier_storages)))
        return frees_large_buffer and any(map(is_large, new_storages - earlier_storages))

    def replace_groups(self, group: Group, others: Sequence[Group], position: int, merged: Kernel) -> None:
        """Make `group` the kernel `merged` at `position`, with the edges of `others` too, and remove `others`."""
        members = {group, *others}
        dependencies = {dependency for member in members for dependency in member.dependencies} - members
        users = {user for member in members for user in member.users} - members
        for member in members:
            for storage in member.reads:
                del self.readers[storage][member]
            for dependency in member.dependencies:
                dependency.users.discard(member)
            for user in member.users:
                user.dependencies.discard(member)
        for other in others:
            del self.groups[other]
        group.position, group.step, group.reads = position, merged, find_loaded_storages(merged)
        group.dependencies, group.users = dependencies, users
        for storage in group.reads:
            self.readers[storage][group] = None
        for dependency in dependencies:
            dependency.users.add(group)
        for user in users:
            user.dependencies.add(group)


def sort_groups(groups: Iterable[Group]) -> list[Group]:
    return sorted(groups, key=lambda group: group.position)


def find_common_position(members: Sequence[Group]) -> int:
    """Return the position of the first of `members` to which all can move, or raise `FusionError`."""
    for host in members:
        others = [member for member in members if member is not host]  # A host may have thousands of users.
        dependencies = (dependency for member in others for dependency in member.dependencies)
        users = (user for member in others for user in member.users)
        follows_dependencies = all(group.position < host.position or group in members for group in dependencies)
        if follows_dependencies and all(host.position < group.position or group in members for group in users):
            return host.position
    raise FusionError("a dependency requires another step to run between the kernels")


def merge_kernels(kernels: Sequence[Kernel], sink: UOp) -> Kernel:
    """Return the kernel `sink`, which replaces `kernels`."""
    return Kernel(
        sink,
        {name: storage for kernel in kernels for name, storage in kernel.buffers.items()},
        kernels[0].device,
        tuple(dict.fromkeys(origin for kernel in kernels for origin in kernel.origins)),
        boundaries=tuple(note for kernel in kernels for note in kernel.boundaries),
        updates=frozenset(storage for kernel in kernels for storage in kernel.updates),
    )


def is_scatter(store: UOp) -> bool:
    return store.arg is not None or store.mask is not TRUE or bool(find_colliding_axes(store))


def find_viewed_storages(*arguments: object) -> set[Storage]:
    return {leaf.storage for leaf in iterate_leaves(*arguments) if isinstance(leaf, View)}


def estimate_bytes(storage: Storage) -> int:
    return ir.get_size_hint(ir.index.multiply_indices(storage.shape)) * storage.dtype.itemsize


def find_loaded_storages(kernel: Kernel) -> set[Storage]:
    return {
        kernel.buffers[load.array.arg] for load in ir.find_nodes(kernel.sink, Op.LOAD) if load.array.op is Op.BUFFER
    }


def _build_live_groups(plan: Plan) -> list[Group]:
    live_storages, groups = find_viewed_storages(plan.outputs), []
    for position, step in reversed(list(enumerate(plan.steps))):
        if isinstance(step, Call):
            groups.append(Group(position, step, find_viewed_storages(step.args, step.kwargs)))
        elif isinstance(step, Kernel):
            stores = zip(step.sink.src, step.written, strict=True)
            sink = ir.sink(
                store for store, target in stores if step.has_side_effect or target.source or target in live_storages
            )
            if not sink.src:
                continue
            step = dataclasses.replace(step, sink=split_divided_axes(sink))
            groups.append(Group(position, step, find_loaded_storages(step)))
        live_storages |= groups[-1].reads
    return groups[::-1]


def _add_dependencies(plan: Plan, groups: Sequence[Group]) -> None:
    # Keyed by storage, by run-time value and by alias set.
    writers: dict[Storage | Value | str, list[Group]] = defaultdict(list)
    readers: dict[str, list[Group]] = defaultdict(list)
    barrier: list[Group] = []
    may_raise: list[Group] = []  # These steps must run before any input is mutated.
    for group in groups:
        step = group.step
        keys = (key for s in group.reads for key in (s, s.source or s, s.alias_set))
        dependencies = [*barrier, *(writer for key in keys for writer in writers.get(key, ()))]
        if isinstance(step, Call):
            writers[step.result].append(group)
            may_raise = [*(other for other in may_raise if isinstance(other.step, Kernel)), group]
            if step.is_barrier:
                dependencies += (other for others in readers.values() for other in others)
                readers.clear()
                barrier = [group]
            # Calls never move, so this edge only prevents the writers of inputs from moving after the call.
            if any(isinstance(leaf, Value) for leaf in iterate_leaves(step.args, step.kwargs)):
                dependencies += writers["inputs"]
        else:
            nodes = ir.toposort(step.sink)
            sizes = (node for node in (*nodes, *_collect_size_nodes(step.written)) if node.op is Op.SIZE)
            dependencies += (writer for node in sizes for writer in writers[plan.sizes[node.arg.name].value])
            for storage in step.written:
                if storage in step.updates:  # This group then represents the earlier accesses, so the lists stay short.
                    dependencies += (
                        *readers.pop(storage.alias_set, ()),
                        *writers.pop(storage.alias_set, ()),
                        *writers.pop(storage, ()),
                    )
                    writers[storage.alias_set].append(group)
                if storage.source:
                    dependencies += may_raise
                    writers["inputs"].append(group)
                writers[storage].append(group)
            if any(node.op is Op.CHECK for node in nodes):
                may_raise.append(group)
        for storage in group.reads:
            readers[storage.alias_set].append(group)
        group.dependencies = set(dependencies) - {group}
        for dependency in group.dependencies:
            dependency.users.add(group)


def _collect_size_nodes(storages: Iterable[Storage]) -> list[UOp]:
    return ir.toposort(*(size for storage in storages for size in (*storage.shape, *storage.strides)))
