"""Put a kernel into one loop nest with its consumer, or with a recent kernel that reads the same data."""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from uopc.codegen import ir
from uopc.codegen.analysis.kernel import KernelAnalysis, is_ragged
from uopc.codegen.ir import ONE, Op, UOp, get_size_hint
from uopc.codegen.ir.index import get_terms, multiply_indices

from ..plan import Kernel, Storage
from .align import FusionError, align_and_fuse
from .dependency_graph import (
    LARGE_INTERMEDIATE_BYTES,
    DependencyGraph,
    Group,
    estimate_bytes,
    find_common_position,
    is_scatter,
    merge_kernels,
    sort_groups,
)
from .patterns import require_cheap_recomputation, require_supported_pattern

MAX_RECENT_READERS = 4  # How many earlier readers of a buffer are fusion candidates. The limit keeps the search linear.


def inline_neighbours(graph: DependencyGraph) -> None:
    """Fuse each kernel with every candidate that aligns with it, and record why any producer stays separate."""
    recent_readers: dict[Storage, list[Group]] = defaultdict(list)
    for group in graph.iterate_kernels():
        tried: set[Group] = set()
        candidates = _find_candidates(graph, group, recent_readers)
        while other := next((other for other in candidates if other not in tried), None):
            tried.add(other)
            try:
                inline_groups(graph, group, [other])
                candidates = _find_candidates(graph, group, recent_readers)
            except FusionError as reason:
                if other.is_producer_of(group):
                    note = f"not fused with {other.kernel.origins[-1].node}: {reason}"
                    group.step = dataclasses.replace(group.kernel, boundaries=(*group.kernel.boundaries, note))
        for storage in group.reads:
            recent_readers[storage] = [*recent_readers[storage][1 - MAX_RECENT_READERS :], group]


def _find_candidates(
    graph: DependencyGraph, group: Group, recent_readers: dict[Storage, list[Group]]
) -> Iterator[Group]:
    """Yield the producers of `group`, then recent readers of its inputs, each from latest to earliest."""
    yield from reversed(sort_groups(other for other in group.dependencies if other.is_producer_of(group)))
    sizes = {storage: get_size_hint(multiply_indices(storage.shape)) for storage in group.reads}
    # Sibling fusion is profitable only if the shared buffer is a large fraction of what the kernel reads.
    is_contraction = bool(KernelAnalysis(group.kernel.sink).contractions)
    shared = (storage for storage, size in sizes.items() if is_contraction or 2 * size >= max(sizes.values()))
    siblings = {other for storage in shared for other in recent_readers[storage] if other in graph.groups}
    yield from reversed(sort_groups(siblings - {group}))


def inline_groups(graph: DependencyGraph, group: Group, others: Sequence[Group], is_chain: bool = False) -> None:
    """Fuse `others` into `group`, or raise `FusionError` and leave all groups unchanged.

    With `is_chain`, the result must be a chain of contractions, whose scheduler stages the operands that it computes.
    """
    members = sort_groups((group, *others))
    position, machine = find_common_position(members), graph.get_machine(group)
    kernels = [member.kernel for member in members]
    analyses = [KernelAnalysis(kernel.sink) for kernel in kernels]
    are_siblings = not is_chain and all(analysis.contractions for analysis in analyses)
    saves_little = are_siblings or sum(map(estimate_bytes, kernels[0].written)) < LARGE_INTERMEDIATE_BYTES // 8
    if saves_little and graph.would_raise_peak_memory(
        members[0], members[1], members[1].reads.union(kernels[1].written)
    ):
        raise FusionError(
            f"fusion would raise peak memory: buffers above {LARGE_INTERMEDIATE_BYTES} bytes would be live together"
        )
    merged = kernels[0]
    for member in members[1:]:
        merged = _fuse_pair(graph, merged, member, is_chain)

    stores = zip(merged.sink.src, merged.written, strict=True)
    analysis = KernelAnalysis(ir.sink(store for store, storage in stores if not graph.is_private(storage, members)))
    if bool(analysis.attention) != is_chain and not any(analysis.attention for analysis in analyses):
        raise FusionError("only an elementwise epilogue can be fused into a matmul")
    require_supported_pattern(analysis, machine)
    forwarded = (store.values[0] for store in merged.sink.src if store not in analysis.sink.src)
    require_cheap_recomputation(analysis, forwarded, machine)
    merged = dataclasses.replace(merged, sink=analysis.sink)
    _require_safe_in_place(merged, analysis)
    graph.replace_groups(group, others, position, merged)


def _fuse_pair(graph: DependencyGraph, earlier: Kernel, consumer: Group, is_chain: bool) -> Kernel:
    later = consumer.kernel
    if earlier.device != later.device:
        raise FusionError(f"the producer is on {earlier.device}, but the consumer is on {later.device}")
    if earlier.has_side_effect or later.has_side_effect:
        raise FusionError("a kernel that only checks indices cannot be fused")
    stores = (*earlier.sink.src, *later.sink.src)
    if any(is_ragged(axis) for store in stores for axis in store.ranges):
        raise FusionError("a store has a data-dependent loop extent")
    if any(map(is_scatter, stores)):
        raise FusionError("a scatter (a masked, accumulating or colliding store) cannot be fused")
    if not later.updates.isdisjoint(earlier.written):
        raise FusionError("the consumer updates an output of the producer in place")
    read_memory = {storage.alias_set for storage in consumer.reads}
    forwarded = [storage for storage in earlier.written if storage.alias_set in read_memory]
    if any(storage.source or graph.writer_count[storage] > 1 or storage not in consumer.reads for storage in forwarded):
        raise FusionError("the consumer reads a buffer that has several writers or is updated in place")
    operand_nodes = ir.toposort(*KernelAnalysis(later.sink).contractions)
    if not is_chain and any(later.buffers[node.arg] in forwarded for node in operand_nodes if node.op is Op.BUFFER):
        raise FusionError("a matmul operand would be recomputed for each of its many reads")
    # If one tensor is both the keys and the values, its two reads need different axes.
    sink = align_and_fuse(earlier.sink, later.sink, {storage.name for storage in forwarded}, shares_reads=not is_chain)
    return merge_kernels([earlier, later], sink)


def _are_disjoint(first: UOp, second: UOp) -> bool:
    """Return whether accesses `first` and `second` never overlap, such as those to two columns of a matrix."""
    distance = first.index - second.index
    period = math.gcd(*(scale for term, scale in get_terms(first.index).items() if term is not ONE))
    return first.array is second.array and distance.op is Op.CONST and period > 1 and distance.arg % period != 0


def _require_safe_in_place(kernel: Kernel, analysis: KernelAnalysis) -> None:
    """Raise `FusionError` unless each in-place store is elementwise, has no check and reads only its own element."""
    for store, storage in zip(kernel.sink.src, kernel.written, strict=True):
        if storage not in kernel.updates:
            continue
        if analysis.combining_ops or any(node.op is Op.CHECK for node in analysis.nodes):
            raise FusionError("an in-place store cannot be fused with a reduction, a scan or a run-time check")
        for access in analysis.accesses:
            overlaps = access is not store and kernel.buffers[access.array.arg].alias_set == storage.alias_set
            if (
                overlaps
                and (access.op is Op.STORE or access.src[:2] != store.src[:2])
                and not _are_disjoint(access, store)
            ):
                raise FusionError("an in-place store would overwrite elements before they are read")
