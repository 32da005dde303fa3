"""Partition a plan's kernels into fusion groups.

A group is inlined into one loop nest, or composed into one kernel whose stages are then computed tile by tile. The
tiling heuristic's estimate of the time saved decides which groups are composed.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch

from uopc.codegen import ir
from uopc.codegen.analysis.cost_model import estimate_traffic_cycles
from uopc.codegen.analysis.kernel import KernelAnalysis, estimate_point_count, is_ragged
from uopc.codegen.analysis.statements import split_statements
from uopc.codegen.ir import Op
from uopc.codegen.ir.dtype import INT8, UINT8
from uopc.codegen.ir.index import multiply_indices
from uopc.codegen.schedule.tiled_fusion import FusionGroup
from uopc.codegen.targets.base import Target

from ..memory import MAX_DEAD_BYTES
from ..plan import Kernel, Plan, Storage
from .align import FusionError
from .bounds import bound_attention_keys
from .canonical import canonicalize_kernel
from .compose import compose_kernels, prepare_producer
from .dependency_graph import DependencyGraph, Group, estimate_bytes, find_common_position, is_scatter, sort_groups
from .inline import inline_groups, inline_neighbours

MAX_INLINED_CHAIN = 4  # Two contractions, with a softmax of two kernels between them.
MAX_TILED_CHAIN = 6
MAX_GROUP_KERNELS = 8  # In a group with several outputs.
MAX_BOTTLENECK_RATIO = 4  # How many times larger than an intermediate its own producer's may be, as in an MLP.


def fuse_kernels(plan: Plan, targets: Mapping[torch.device, Target]) -> Plan:
    """Return `plan` with its kernels fused and canonicalized, as far as the machine of each device allows."""
    graph = DependencyGraph(plan, targets)
    inline_neighbours(graph)
    # Each pass saves more than the next, so it has the first choice of kernels.
    for group in graph.iterate_kernels():
        _tile_shared_producer(graph, group)
    for group in graph.iterate_kernels():
        _inline_contraction_chain(graph, group)
        if graph.get_machine(group).supports_mask_bounds and (bounded := bound_attention_keys(group.kernel)):
            *group.prologue, group.step = bounded
    for group in graph.iterate_kernels(reverse=True):
        _tile_producer_chain(graph, group)
    ordered = sorted(graph.groups, key=lambda group: (_can_defer(group), group.position))
    steps = (step for group in ordered for step in (*group.prologue, group.step))
    return dataclasses.replace(plan, steps=tuple(canonicalize_kernel(s) if isinstance(s, Kernel) else s for s in steps))


def _can_defer(group: Group) -> bool:
    """Return whether `group` only feeds graph outputs and writes far more than it reads, as a gradient kernel may."""
    if not group.is_kernel or group.users or group.kernel.updates or group.kernel.has_side_effect:
        return False
    written_bytes = sum(map(estimate_bytes, group.kernel.written))
    read_bytes = sum(map(estimate_bytes, group.reads))
    return written_bytes > max(2 * read_bytes, MAX_DEAD_BYTES)


def _is_composable(group: Group) -> bool:
    """Return whether `group` is one loop nest of known extents that writes each element of a new buffer once."""
    if not group.is_kernel or group.kernel.has_side_effect or group.kernel.updates:
        return False
    nodes = ir.toposort(group.kernel.sink)
    is_irregular = any(node.op is Op.STAGE or (node.op is Op.RANGE and is_ragged(node)) for node in nodes)
    return not is_irregular and not any(map(is_scatter, group.kernel.sink.src))


def _grow_chain(
    root: Group, max_length: int, rank: Callable[[Group], int], accepts: Callable[[Group, list[Group]], bool]
) -> Iterator[list[Group]]:
    """Yield longer and longer chains from `root`, each with the top-ranked accepted producer that only it uses."""
    members, tried = [root], {root}
    while len(members) < max_length:
        dependencies = {dependency for member in members for dependency in member.dependencies} - tried
        exclusive = [group for group in dependencies if group.is_kernel and group.users.issubset(members)]
        if not exclusive:
            return
        producer = max(exclusive, key=lambda group: (rank(group), group.position))
        tried.add(producer)
        if accepts(producer, members):
            members = [*members, producer]
            yield members


def _count_points(group: Group) -> int:
    return estimate_point_count(KernelAnalysis(group.kernel.sink).axes)


def _inline_contraction_chain(graph: DependencyGraph, root: Group) -> None:
    """Inline the producers of the contraction `root` back to the previous contraction, as attention requires."""
    if not KernelAnalysis(root.kernel.sink).contractions or not _is_composable(root):
        return
    for members in _grow_chain(root, MAX_INLINED_CHAIN, _count_points, lambda producer, _: _is_composable(producer)):
        if first := KernelAnalysis(members[-1].kernel.sink).contractions:
            # Such a chain broadcasts its operands element by element, which is slow for quantised weights.
            operand_nodes = ir.toposort(*first, *KernelAnalysis(root.kernel.sink).contractions)
            if not any(node.op is Op.BUFFER and node.dtype in (INT8, UINT8) for node in operand_nodes):
                with contextlib.suppress(FusionError):
                    inline_groups(graph, root, members[1:], is_chain=True)
            return


def _tile_producer_chain(graph: DependencyGraph, root: Group) -> None:
    """Compose `root` with the chain of its exclusive producers whose tiling saves the most cycles."""
    machine = graph.get_machine(root)
    sinks = [root.kernel.sink]  # Of the chain so far, producers first.

    def try_producer(producer: Group, consumers: list[Group]) -> bool:
        written = producer.kernel.written
        # Inside a chain, a small intermediate may lead to a large one.
        byte_count = sum(map(estimate_bytes, written)) * (MAX_BOTTLENECK_RATIO if len(consumers) > 1 else 1)
        if not estimate_traffic_cycles(byte_count, machine) or not all(map(_is_composable, (root, producer))):
            return False
        if not all(_has_one_writer(graph, s) and graph.readers[s] and graph.is_private(s, consumers) for s in written):
            return False
        results = {storage for consumer in consumers for storage in consumer.kernel.written}
        if any(graph.would_raise_peak_memory(producer, consumer, consumer.reads - results) for consumer in consumers):
            return False
        try:
            sinks.insert(0, prepare_producer(producer.kernel.sink, sinks))
        except FusionError:
            return False
        return True

    best_saving, best_chain = 0.0, []
    max_length = MAX_TILED_CHAIN if machine.supports_tile_fusion else 1
    for chain in _grow_chain(root, max_length, lambda group: group.position, try_producer):
        intermediates = {store.array for sink in sinks[:-1] for store in sink.src}
        tiling = FusionGroup(sinks, intermediates, machine).find_independent_tiling()
        if tiling and tiling.saved_cycles > best_saving:
            best_saving, best_chain = tiling.saved_cycles, chain
    if best_chain:
        with contextlib.suppress(FusionError):
            kernel, _ = compose_kernels([member.kernel for member in reversed(best_chain)])
            graph.replace_groups(root, best_chain[1:], root.position, kernel)


def _tile_shared_producer(graph: DependencyGraph, first: Group) -> None:
    """Compose the contraction `first` with all the kernels that share matrices of its shape, as in a gradient."""
    machine = graph.get_machine(first)
    if not machine.supports_tile_fusion or not KernelAnalysis(first.kernel.sink).contractions:
        return
    members, matrices = _find_matrix_users(graph, first)
    if len(matrices) < 2 or len(members) > MAX_GROUP_KERNELS:
        return
    with contextlib.suppress(FusionError):
        position = find_common_position(members)
        kernel, prologue = compose_kernels([member.kernel for member in members], matrices)
        is_chain = sum(member.kernel.written[0] not in matrices for member in members) == 1  # Left to later passes.
        saves_traffic = not is_chain and estimate_traffic_cycles(sum(map(estimate_bytes, matrices)), machine)
        if (prologue or saves_traffic) and FusionGroup(*split_statements(kernel.sink), machine).find_row_block_tiling():
            graph.replace_groups(first, [member for member in members if member is not first], position, kernel)
            first.prologue = prologue


def _find_matrix_users(graph: DependencyGraph, first: Group) -> tuple[list[Group], Sequence[Storage]]:
    """Return the kernels that intermediates shaped like the result of `first` connect to it, and those buffers."""
    shape = first.kernel.written[0].shape
    members, matrices = [first], dict[Storage, None]()
    for member in members:
        for storage in (*member.kernel.written, *sorted(member.reads, key=lambda storage: storage.name)):
            has_shape = storage.shape[-2:] == shape[-2:] and multiply_indices(storage.shape) is multiply_indices(shape)
            if storage in matrices or len(members) > MAX_GROUP_KERNELS or not has_shape:
                continue
            writers = (g for g in (member, *member.dependencies) if g.is_kernel and storage in g.kernel.written)
            users = dict.fromkeys((*writers, *graph.readers[storage]))
            if _has_one_writer(graph, storage) and all(map(_is_composable, users)):
                matrices[storage] = None
                members += (group for group in users if group not in members)
    return sort_groups(members), list(matrices)


def _has_one_writer(graph: DependencyGraph, storage: Storage) -> bool:
    return graph.is_intermediate(storage) and graph.writer_count[storage] == 1
