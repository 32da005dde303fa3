"""Materialize tensors, each with one small kernel. The fuser combines those kernels later."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from uopc.codegen import ir
from uopc.codegen.analysis.kernel import estimate_graph_cost, estimate_op_cost, estimate_point_count
from uopc.codegen.ir import ZERO, Op, UOp, get_size_hint
from uopc.codegen.ir.dtype import BOOL, INDEX
from uopc.codegen.ir.index import compute_offset, divide_exactly

from .plan import Call, Kernel, Origin, Storage, Value
from .tensor import Index, Layout, Tensor, Unsupported, create_axes, format_value, ranges_of

MAX_RECOMPUTE_COST = 8  # Instructions. Recomputing this many is cheaper than a store and a load.
MAX_LOAD_FREE_COST = 24  # The same limit for a value that loads almost nothing, such as a causal mask.
MAX_DEQUANTISE_COST = 24  # The same limit for integers that are unpacked, offset and scaled.
# Limits on an inlined expression. An operator that reads its operand twice, or uses an index twice, doubles one of
# these counts, so a chain of such operators must be materialized at intervals.
MAX_INLINED_NODES = 256
# Over all addresses and masks. A shared term counts once per use, since the simplifier visits each.
MAX_INDEX_TERMS = 192


class StepBuilder:
    """The kernels, calls and storages that lowering has emitted so far."""

    def __init__(self) -> None:
        self.steps: list[Kernel | Call] = []
        self.storages: dict[str, Storage] = {}
        self.alias_counts: Counter[str] = Counter()  # The number of storages in each alias set.
        self.is_inlining = False  # True while a scalar subgraph is inlined into another kernel.

    def create_storage(self, layout: Layout, source: Value | None = None, memory: str = "", **fields: Any) -> Storage:
        if self.is_inlining:
            raise Unsupported(
                f"a score_mod or mask_mod must be elementwise, but needs a buffer of shape {format_value(layout.shape)}"
            )
        name = f"buf{len(self.storages)}"
        storage = Storage(
            name, layout.dtype, layout.device, layout.shape, layout.strides, memory or name, source, **fields
        )
        self.storages[name] = storage
        self.alias_counts[storage.alias_set] += 1
        return storage

    def emit_kernel(
        self, stores: Iterable[UOp], origins: Iterable[Origin], is_effect: bool = False, updates: Iterable[Storage] = ()
    ) -> None:
        sink = ir.sink(store for store in stores if all(axis.extent is not ZERO for axis in store.ranges))
        if sink.src:
            buffers = {node.arg: self.storages[node.arg] for node in ir.find_nodes(sink, Op.BUFFER)}
            device = buffers[sink.src[0].array.arg].device
            self.steps.append(
                Kernel(sink, buffers, device, tuple(dict.fromkeys(origins)), is_effect, (), frozenset(updates))
            )

    def materialize_tensor(self, tensor: Tensor) -> Storage:
        """Materialize `tensor`, or its base if it is a view, and return the storage."""
        base = tensor.base
        if base.storage is None:
            storage = self.create_storage(base.layout)
            self.emit_copy(base, storage)
            base.bind_storage(storage)
            return storage
        return base.storage

    def emit_copy(self, tensor: Tensor, storage: Storage, origins: Iterable[Origin] = ()) -> None:
        # A dimension with stride 0 stores one value.
        shape = (
            ir.ONE if stride is ZERO else extent for extent, stride in zip(storage.shape, storage.strides, strict=True)
        )
        index = create_axes(ZERO if ZERO in storage.shape else extent for extent in shape)
        store, updates = (
            build_store(storage, index, tensor[index], ranges_of(index)),
            [storage] if storage.source else [],
        )
        self.emit_kernel([store], (*tensor.base.origins, *origins), updates=updates)


def build_store(storage: Storage, index: Index | UOp, value: UOp, ranges: Sequence[UOp], **options: Any) -> UOp:
    """Return a store of `value` to `storage` at `index`, which is a tuple of coordinates or a flat offset."""
    array = ir.buffer(storage.name, storage.dtype)
    address = index if isinstance(index, UOp) else compute_offset(index, storage.strides)
    is_nonempty = ir.build_conjunction(axis.extent > 0 for axis in ranges if axis.extent.low < 1)
    if is_nonempty is not ir.TRUE:  # A loop-invariant check is hoisted, so it would run even if the loops are empty.
        checks = [check for check in ir.find_nodes(value, Op.CHECK) if not check.free.issuperset(ranges)]
        value = ir.replace_nodes(
            value, {check: check.with_src((check.src[0], check.src[1] & is_nonempty)) for check in checks}
        )
    return ir.store(array, address, value.cast(storage.dtype), ranges, **options)


def is_too_large(tensor: Tensor) -> bool:
    """Return whether the expression of `tensor` exceeds the inlining limits, so that it must be materialized."""
    nodes = ir.toposort(tensor[create_axes(tensor.shape)])
    terms: dict[UOp, int] = {}
    for node in nodes:
        is_index_condition = node.dtype is BOOL and all(source in terms or not source.free for source in node.src)
        if node.free and (node.dtype is INDEX or is_index_condition):
            terms[node] = 1 + sum(terms.get(source, 0) for source in node.src)
    address_terms = sum(terms.get(part, 0) for node in nodes if node.op is Op.LOAD for part in (node.index, node.mask))
    return len(nodes) > MAX_INLINED_NODES or max([address_terms, *terms.values()]) > MAX_INDEX_TERMS


def is_dequantised(tensor: Tensor) -> bool:
    """Return whether `tensor` is a cheap function of narrower integers and of far fewer other values,
    such as scales.
    """
    nodes = ir.toposort(tensor[create_axes(tensor.shape)])
    loads = [node for node in nodes if node.op is Op.LOAD]
    narrow_loads = [load for load in loads if load.dtype.is_int and load.dtype.bits < tensor.dtype.bits]
    full_size_loads = [
        load
        for load in loads
        if all(map(load.index.free.__contains__, nodes[-1].free)) and not _has_divided_index(load)
    ]
    return (
        len(full_size_loads) <= 1
        and bool(narrow_loads)
        and set(full_size_loads) <= set(narrow_loads)
        and estimate_graph_cost(*nodes) <= MAX_DEQUANTISE_COST
    )


def _has_divided_index(load: UOp) -> bool:
    return any(term.op is Op.FLOORDIV for term in ir.toposort(load.index))


def is_removable_by_split(division: UOp) -> bool:
    """Return whether the index `division`, a quotient or a remainder, disappears if its axis is split in two."""
    axis, inner = division.src
    return (
        axis.op is Op.RANGE and not (axis.extent.free or inner.free) and divide_exactly(axis.extent, inner) is not None
    )


def is_cheap(tensor: Tensor, budget: int = MAX_RECOMPUTE_COST) -> bool:
    """Return whether recomputing `tensor` at each use costs less, in bytes and arithmetic, than storing it."""
    nodes = ir.toposort(tensor[create_axes(tensor.shape)])
    loaded_bytes = sum(
        estimate_point_count(node.index.free) * node.dtype.itemsize for node in nodes if node.op is Op.LOAD
    )
    stored_bytes = get_size_hint(tensor.numel) * tensor.dtype.itemsize
    cost = sum(map(estimate_op_cost, nodes))
    return (cost <= budget and 2 * loaded_bytes <= 3 * stored_bytes) or (
        cost <= MAX_LOAD_FREE_COST and 8 * loaded_bytes <= stored_bytes and budget > 3
    )
