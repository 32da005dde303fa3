"""Hoist the operators that read only frozen inputs into a setup graph, which runs once for each set of weights.

The pass runs before size classes and targets are chosen, so that all of them share one copy of its results. The main
graph marks its frozen inputs, so that code generation also hoists the loops that pack them for one schedule.
"""

from __future__ import annotations

import operator
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node

from .. import aliasing
from ..compat.operators import OpOverload
from ..plan import INT4_VALUES, IS_FROZEN, iterate_leaves
from .editing import extract_subgraph


class HoistedGraph(NamedTuple):
    frozen_indices: list[int]  # The indices of the inputs that `setup` takes.
    setup: GraphModule | None  # None if no operator was hoisted.
    main: GraphModule  # Takes all the inputs, followed by the results of `setup`.

    def find_int4_candidates(self) -> list[int]:
        """Return the indices of the frozen inputs that a CPU could pack to int4, depending on their values."""
        inputs = self.main.graph.find_nodes(op="placeholder")
        fakes = {index: inputs[index].meta["val"] for index in self.frozen_indices if inputs[index].users}
        return [index for index, fake in fakes.items() if fake.dtype is torch.int8 and fake.is_cpu and fake.ndim > 1]

    def specialize_main(self, int4_indices: Iterable[int]) -> GraphModule:
        """Return a copy of `main` whose inputs at `int4_indices` are marked as holding int4 values."""
        graph = self.main.graph
        module = extract_subgraph(self.main, graph.find_nodes(op="placeholder"), graph.nodes, _get_outputs(graph))
        inputs = module.graph.find_nodes(op="placeholder")
        for index in int4_indices:
            inputs[index].meta[IS_FROZEN] = INT4_VALUES
        return module


def hoist_constants(module: GraphModule, weight_indices: Collection[int]) -> HoistedGraph:
    """Split `module`, which is left unchanged. The inputs at `weight_indices` are frozen unless it mutates them."""
    graph = module.graph
    inputs = graph.find_nodes(op="placeholder")
    frozen_indices = [
        index for index in weight_indices if not any(map(aliasing.is_mutation, aliasing.find_readers(inputs[index])))
    ]
    frozen_inputs = [inputs[index] for index in frozen_indices]
    constants, hoisted = set(frozen_inputs), []
    for node in graph.nodes:
        if node.all_input_nodes and constants.issuperset(node.all_input_nodes) and _can_hoist(node):
            constants.add(node)
            hoisted.append(node)
    # A view is free, so the main graph takes its base and creates it again.
    results = [
        node for node in hoisted if not aliasing.is_view(node) and not constants.issuperset(aliasing.find_readers(node))
    ]
    remaining = (node for node in graph.nodes if node not in constants or aliasing.is_view(node))
    main = extract_subgraph(module, [*inputs, *results], remaining, _get_outputs(graph))
    for node, main_input in zip([*inputs, *results], main.graph.find_nodes(op="placeholder"), strict=True):
        if node in constants:
            main_input.meta[IS_FROZEN] = True
    setup = extract_subgraph(module, frozen_inputs, hoisted, results) if results else None
    return HoistedGraph(frozen_indices, setup, main)


def is_in_int4_range(tensor: torch.Tensor) -> bool:
    """Return whether all values of an int8 `tensor` fit in int4. No metadata distinguishes such weights."""
    return bool(tensor.numel() and tensor.min() >= -8 and tensor.max() <= 7)


def _can_hoist(node: Node) -> bool:
    """Return whether the results of `node`, whose operands are constant, may be reused across calls."""
    is_pure = isinstance(node.target, OpOverload) and node.target.namespace == "aten" and not node.is_impure()
    if not is_pure and node.target is not operator.getitem:
        return False
    returns_tensors = all(isinstance(value, torch.Tensor) for value in iterate_leaves(node.meta.get("val")))
    # An output belongs to the caller, so it is recomputed at each call.
    results = (node, *(user for user in node.users if user.target is operator.getitem))
    is_output = any(reader.op == "output" for result in results for reader in aliasing.find_readers(result))
    # Only tensors are passed to the main graph, so it computes any data-dependent size that it needs.
    defines_size = any(
        aliasing.is_size_query(user) and _is_size_used(user) for result in results for user in result.users
    )
    return returns_tensors and not is_output and not defines_size and not _is_dequantisation(node)


def _is_size_used(size: Node) -> bool:
    """Return whether a tensor or an output depends on `size`, as opposed to assertions alone."""
    return any(
        user.op == "output" or isinstance(user.meta.get("val"), torch.Tensor | tuple | list) or _is_size_used(user)
        for user in size.users
    )


def _is_dequantisation(node: Node) -> bool:
    """Return whether `node` computes from quantised weights. Storing its result would cost memory and bandwidth."""
    operands = (source.meta.get("val") for source in node.all_input_nodes)
    reads_quantised = any(
        isinstance(operand, torch.Tensor) and operand.dtype in (torch.int8, torch.uint8) and operand.ndim > 1
        for operand in operands
    )
    return reads_quantised and isinstance(node.meta.get("val"), torch.Tensor) and not aliasing.is_view(node)


def _get_outputs(graph: Graph) -> Any:
    return graph.output_node().args[0]
