"""Find, insert and extract the operators of a graph that has already been traced."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg


def find_calls(graph: Graph, *targets: Any) -> list[Node]:
    """Return the calls of any of `targets`, in graph order."""
    return sorted(node for target in targets for node in graph.find_nodes(op="call_function", target=target))


def is_call(node: Any, target: Any) -> bool:
    return isinstance(node, Node) and node.target is target


def is_pointwise(node: Node) -> bool:
    return torch.Tag.pointwise in getattr(node.target, "tags", ())


def find_reachable_nodes(seeds: Iterable[Node], get_neighbours: Callable[[Node], Iterable[Node]]) -> list[Node]:
    """Return `seeds`, followed by the nodes that they reach through `get_neighbours`, in breadth-first order."""
    nodes = list(dict.fromkeys(seeds))
    visited = set(nodes)
    for node in nodes:
        neighbours = [neighbour for neighbour in get_neighbours(node) if neighbour not in visited]
        visited.update(neighbours)
        nodes += neighbours
    return nodes


def make_node_inserter(anchor: Node, like: Node | None = None) -> Callable[..., Node]:
    """Return a function that inserts a call before `anchor`, with its fake value and the other metadata of `like`."""

    def insert_call(target: Any, *args: Any, **kwargs: Any) -> Node:
        with anchor.graph.inserting_before(anchor):
            node = anchor.graph.call_function(target, args, kwargs)
        value = target(*map_arg(args, lambda source: source.meta["val"]), **kwargs)
        node.meta = {**(like or anchor).meta, "val": value}
        return node

    return insert_call


def extract_subgraph(module: GraphModule, inputs: Sequence[Node], nodes: Iterable[Node], outputs: Any) -> GraphModule:
    """Return a graph from `inputs` to `outputs`, with a copy of each of `nodes` that is computable from `inputs`."""
    graph = Graph()
    copies = {node: graph.placeholder(node.name) for node in inputs}
    for node, copy in copies.items():
        copy.meta = dict(node.meta)
    for node in nodes:
        if node.op != "output" and node not in copies and all(source in copies for source in node.all_input_nodes):
            copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(map_arg(outputs, copies.__getitem__))
    return GraphModule(module, graph)
