"""Make a backward graph return eager's gradients: None where no gradient flows, and no aliases among the others."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from .. import aliasing
from ..compat.descriptors import get_inner_tensor_indices, get_tangent_output
from ..compat.symbolic import build_size_node
from .editing import make_node_inserter

aten = torch.ops.aten


def prune_absent_tangents(backward: GraphModule, absent: Collection[int]) -> tuple[GraphModule, list[int]]:
    """Return a copy of `backward` without the inputs at indices `absent`, the tangents of outputs that the loss
    ignores.

    Zero tangents would give gradients of zero or NaN where eager gives None. The inner tensors of a subclass cannot be
    None, so they stay zeros, and their output indices are returned too.
    """
    graph = Graph()
    copies: dict[Node, Node] = {}
    output = graph.output(graph.graph_copy(backward.graph, copies))
    output.meta = dict(backward.graph.output_node().meta)
    inputs = graph.find_nodes(op="placeholder")
    removed = [inputs[index] for index in absent]
    dead = _find_dead_nodes(graph, removed)
    sizes = [node for node in inputs if isinstance(node.meta.get("val"), torch.SymInt)]

    def get_size_node(number: Any) -> Any:
        return build_size_node(graph, number, sizes)

    def create_zeros(like: Node) -> Node | int:
        fake = like.meta["val"]
        if not isinstance(fake, torch.Tensor):
            return 0
        options: Any = {"dtype": fake.dtype, "device": fake.device}
        node = graph.call_function(aten.zeros.default, ([get_size_node(extent) for extent in fake.shape],), options)
        node.meta = {"val": fake.new_empty(fake.shape), "stack_trace": like.meta.get("stack_trace")}
        return node

    gradients: Any = output.args[0]
    parts = get_inner_tensor_indices(output)
    zero_filled_outputs = [index for index in parts if gradients[index] in dead]
    output.update_arg(0, tuple(None if g in dead and p not in parts else g for p, g in enumerate(gradients)))
    for node in [node for node in graph.nodes if node not in dead and not dead.isdisjoint(node.all_input_nodes)]:
        with graph.inserting_before(node):
            if aliasing.is_size_query(node):
                for user in list(node.users):
                    user.args, user.kwargs = _replace_argument(
                        (user.args, user.kwargs), node, get_size_node(node.meta["val"])
                    )
                dead.add(node)
            elif (term := _find_live_addend(node, dead)) is not None:
                node.target, node.args = aten.clone.default, (term,)
                if aliasing.format_layout(term) == aliasing.format_layout(node):
                    node.replace_all_uses_with(term)
            else:
                for source in [source for source in node.all_input_nodes if source in dead]:
                    node.args, node.kwargs = _replace_argument((node.args, node.kwargs), source, create_zeros(source))
    for node in reversed(graph.nodes):
        if node in dead:
            graph.erase_node(node)
    if removed:
        graph.eliminate_dead_code()
    _separate_gradients(graph)
    return GraphModule(backward, graph), zero_filled_outputs


def _replace_argument(arguments: Any, old: Node, new: Any) -> Any:
    return torch.fx.map_arg(arguments, lambda node: new if node is old else node)


def _find_dead_nodes(graph: Graph, removed: Collection[Node]) -> set[Node]:
    """Return the nodes that depend on the `removed` tangents and on no other tangent."""
    dead, live = (
        set(removed),
        {node for node in graph.nodes if get_tangent_output(node)}.difference(removed),
    )
    for node in graph.nodes if removed else ():
        if node.op != "output" and not aliasing.is_size_query(node):
            if not live.isdisjoint(node.all_input_nodes):
                live.add(node)
            elif not dead.isdisjoint(node.all_input_nodes):
                dead.add(node)
    return dead


def _find_live_addend(node: Node, dead: set[Node]) -> Node | None:
    """Return the remaining addend, if `node` accumulates the gradients of two uses of a tensor."""
    if node.target is not aten.add.Tensor or node.kwargs:
        return None
    (term,) = (source for source in node.all_input_nodes if source not in dead)
    return term if aliasing.format_layout(term)[:2] == aliasing.format_layout(node)[:2] else None


def _separate_gradients(graph: Graph) -> None:
    """Clone gradients that alias each other, since autograd may keep one as a leaf's `.grad`.

    Autograd copies a tensor that is returned twice, but not a view of it.
    """
    output = graph.output_node()
    gradients: Any = output.args[0]
    first_by_base: dict[Node, Node] = {}
    unaliased = list(gradients)
    for index, node in enumerate(gradients):
        is_tensor = isinstance(node, Node) and isinstance(node.meta.get("val"), torch.Tensor)
        if is_tensor and first_by_base.setdefault(aliasing.get_base_node(node), node) is not node:
            unaliased[index] = make_node_inserter(output, node)(aten.clone.default, node)
    output.update_arg(0, tuple(unaliased))
