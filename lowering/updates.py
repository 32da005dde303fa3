"""Reinplacing: decides where an out-of-place update may write to its operand instead of a copy.

AOTAutograd functionalizes each mutation into such an update. A write through a view becomes an update of the view,
followed by one *view scatter* (such as `slice_scatter`) for each tensor on the way back to the base.
"""

from __future__ import annotations

import operator
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from uopc.codegen.ir import ONE, ZERO

from . import aliasing
from .compat.operators import AUTO_FUNCTIONALIZED, OpOverload, get_schema
from .compat.symbolic import get_expression
from .kernels import StepBuilder
from .plan import Storage, iterate_leaves
from .tensor import Tensor

aten = torch.ops.aten
_PARTIAL_UPDATE_NAMES = re.compile(r"scatter(_add|_reduce)?|index_(put|copy|add|fill|reduce)|put|masked_scatter")
_SLICE_SCATTERS = (aten.slice_scatter.default, aten.select_scatter.default)
_VIEW_SCATTERS = (*_SLICE_SCATTERS, aten.diagonal_scatter.default)
_OVERLAPPING_VIEWS = (aten.expand.default, aten.unfold.default)


def get_in_place_overload(target: Any) -> OpOverload | None:
    """Return the in-place overload of `target` if it updates a part of its first argument, or else None."""
    if not isinstance(target, OpOverload) or not _PARTIAL_UPDATE_NAMES.fullmatch(target.overloadpacket.__name__):
        return None
    return getattr(
        getattr(aten, target.overloadpacket.__name__ + "_"), get_schema(target).overload_name or "default", None
    )


def get_mutated_base(node: Node) -> Node | None:
    """If `node` is the new value of a tensor that a custom operator mutates, return the node of the old value."""
    call: Any = node.args[0] if node.target is operator.getitem else None
    if getattr(call, "target", None) is not AUTO_FUNCTIONALIZED:
        return None
    bases = call.kwargs["_all_bases"]
    base_index = cast(int, node.args[1]) - len(call.meta["val"]) + len(bases)
    return bases[base_index] if base_index >= 0 else None


class InPlaceUpdates:
    def __init__(
        self, graph: Graph, position: Mapping[Node, int], lowered: Mapping[Node, Any], steps: StepBuilder
    ) -> None:
        self._position, self._lowered, self._steps = position, lowered, steps
        # Passed to a collective or an effectful operator, which may retain it.
        self.escaped_storages: set[Storage] = set()
        self._versions: dict[Node, list[Node]] = {}  # For each node, the live values that share its storage.
        self._input_updates: set[Node] = set()  # Updates whose result is written back to a graph input.
        for write_back in filter(aliasing.is_write_back, graph.nodes):
            versions = self._find_update_chain(write_back)
            readers = (reader for version in versions for reader in aliasing.find_readers(version))
            if all(position[reader] <= position[write_back] for reader in readers):
                self._input_updates |= versions

    def __contains__(self, node: Node) -> bool:
        """Return whether `node` was computed in place."""
        return node in self._versions and self._versions[node][0] is not node

    def can_update_in_place(self, node: Node, base: Tensor, operands: Sequence[Tensor]) -> bool:
        """Return whether the rule of `node` may write to its first argument, `base`.

        No other operand may alias `base`, except the source of a view scatter.
        """
        old = node.args[0]
        is_unaliased = node.target in _VIEW_SCATTERS or sum(operand.base is base.base for operand in operands) == 1
        return (
            isinstance(old, Node)
            and self._lowered.get(old) is base
            and is_unaliased
            and self._can_overwrite(node, old, node)
        )

    def find_overwritable_operands(self, node: Node) -> dict[Node, Node]:
        """Map each result of the ATen call `node` that may be computed in place to the operand that it overwrites."""
        candidates = {user: base for user in node.users if (base := get_mutated_base(user))}
        if get_in_place_overload(node.target):
            candidates[node] = aliasing.get_input_node(node)
        tensors = [self._lowered.get(leaf) for leaf in iterate_leaves(node.args, node.kwargs) if isinstance(leaf, Node)]
        use_counts = Counter(tensor.base for tensor in tensors if isinstance(tensor, Tensor))
        allowed = {result: old for result, old in candidates.items() if self._can_overwrite(node, old, result)}
        return {result: old for result, old in allowed.items() if use_counts[self._lowered[old].base] == 1}

    def _can_overwrite(self, node: Node, old: Node, result: Node) -> bool:
        tensor = self._lowered.get(old)
        storage = tensor.base.storage if isinstance(tensor, Tensor) and ZERO not in tensor.shape else None
        if (
            storage is None
            or not storage.has_known_strides
            or self._steps.alias_counts[storage.alias_set] > 1
            or storage in self.escaped_storages
        ):
            return False
        is_expanded = any(
            stride is ZERO and extent is not ONE for stride, extent in zip(storage.strides, storage.shape, strict=True)
        )
        view_chain = list(_iter_view_chain(old))
        if is_expanded or any(view.target in _OVERLAPPING_VIEWS for view in view_chain):
            return False
        return (storage.source is None or result in self._input_updates) and self._is_unread_after(node, view_chain)

    def _is_unread_after(self, node: Node, view_chain: Sequence[Node]) -> bool:
        """Return whether no node after `node` reads the values that a write to `view_chain[0]` would destroy."""
        root = view_chain[-1]
        if (
            root.target is operator.getitem
            and sum(user.args == root.args for user in aliasing.get_input_node(root).users) > 1
        ):
            return False
        first, *others = versions = self._versions.setdefault(root, [root])
        later_readers = {version: self._get_readers_after(version, node) for version in versions}
        versions[:] = [first, *(version for version in others if later_readers[version])]
        regions = [_describe_region(view.meta["val"]) for view in view_chain]
        return all(
            (
                aliasing.is_write_back(reader)
                and aliasing.get_base_node(aliasing.get_input_node(reader, 1)) is not version
            )
            or (version is root and _get_scattered_region(reader, root) in regions)
            for version, readers in later_readers.items()
            for reader in readers
        )

    def record_update(self, result: Node, old: Node) -> None:
        """Record that `result` has overwritten the storage of `old`."""
        self._versions[result] = self._versions[aliasing.get_base_node(old)]
        self._versions[result].append(result)

    def _get_readers_after(self, version: Node, node: Node) -> list[Node]:
        return [reader for reader in aliasing.find_readers(version) if self._position[reader] > self._position[node]]

    @staticmethod
    def _find_update_chain(write_back: Node) -> set[Node]:
        """Return the updates that lead from the old value of a graph input to its `write_back`."""
        updates, pending = set(), [aliasing.get_input_node(write_back, 1)]
        while pending:
            if (node := aliasing.get_base_node(pending.pop())) in updates:
                continue
            if base := get_mutated_base(node):
                pending.append(base)
            elif node.target in _VIEW_SCATTERS or get_in_place_overload(node.target):
                pending.append(aliasing.get_input_node(node))
                if node.target in _VIEW_SCATTERS:
                    pending.append(aliasing.get_input_node(node, 1))
            else:
                continue
            updates.add(node)
        return updates


def _iter_view_chain(node: Node) -> Iterator[Node]:
    """Yield `node`, and then each tensor of which it is a view, ending with the base."""
    yield node
    while aliasing.is_view(node):
        node = aliasing.get_input_node(node)
        if isinstance(node.meta.get("val"), torch.Tensor):
            yield node


def _describe_region(fake: torch.Tensor) -> tuple[Any, ...]:
    """Return the offset of `fake`, and the extent and stride of each dimension whose extent is not 1.

    The values are sympy expressions, since comparing symbolic sizes would add guards.
    """
    dimensions = zip(map(get_expression, fake.shape), map(get_expression, fake.stride()), strict=True)
    return get_expression(fake.storage_offset()).expand(), *(pair for pair in dimensions if pair[0] != 1)


def _get_scattered_region(node: Node, root: Node) -> tuple[Any, ...] | None:
    """Return the region of `root` that the view scatter `node` overwrites without reading, or None."""
    if (
        node.target not in _SLICE_SCATTERS
        or aliasing.get_base_node(aliasing.get_input_node(node, 1)) is root
        or node.kwargs
    ):
        return None
    arguments: Any = map_arg(node.args, lambda argument: argument.meta["val"])
    defaults: Any = (None, None, 0, 0, None, 1)
    destination, source, dim, start, _, step = arguments + defaults[len(arguments) :]
    if aliasing.get_base_node(aliasing.get_input_node(node)) is not root:
        return None
    strides, start_index = list(map(get_expression, destination.stride())), get_expression(start or 0)
    if start_index.is_negative:
        start_index += get_expression(destination.shape[dim])
    offset = (get_expression(destination.storage_offset()) + strides[dim] * start_index).expand()
    if node.target is aten.select_scatter.default:
        del strides[dim]
    else:
        strides[dim] *= get_expression(step)
    return offset, *(pair for pair in zip(map(get_expression, source.shape), strides, strict=True) if pair[0] != 1)
