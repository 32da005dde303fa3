"""Queries about views and mutation that need only the FX graph."""

from __future__ import annotations

import operator
from collections.abc import Container, Iterator

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from .compat.descriptors import get_saved_output_indices
from .compat.operators import OpOverload, get_schema
from .registry import RULES

aten = torch.ops.aten


def is_view(node: Node) -> bool:
    """Return whether the results of `node` alias its first argument."""
    if node.target is operator.getitem:
        return isinstance(node.args[0], Node) and is_view(node.args[0])
    return isinstance(node.target, OpOverload) and (node.target.is_view or node.target is aten._unsafe_view.default)


def get_input_node(node: Node, index: int = 0) -> Node:
    source = node.args[index]
    assert isinstance(source, Node)
    return source


def get_base_node(node: Node) -> Node:
    """Return the node that owns the memory of `node`."""
    while is_view(node):
        node = get_input_node(node)
    return node


def iterate_views(node: Node) -> Iterator[Node]:
    """Yield `node` and all its direct and indirect views."""
    pending = [node]
    while pending:
        node = pending.pop()
        yield node
        pending += (user for user in node.users if is_view(user) and get_input_node(user) is node)


def find_readers(node: Node) -> list[Node]:
    """Return the operators that read the values of `node`, directly or through views."""
    return [
        user for view in iterate_views(node) for user in view.users if not is_view(user) and not is_size_query(user)
    ]


def is_size_query(node: Node) -> bool:
    return node.target in (aten.sym_size.int, aten.sym_stride.int, aten.sym_numel.default)


def is_mutation(node: Node) -> bool:
    return isinstance(node.target, OpOverload) and bool(get_schema(node.target).is_mutable)


def is_write_back(node: Node) -> bool:
    """Return whether `node` is a `copy_(input, new_value)`, which AOTAutograd appends for each mutated input."""
    return node.target is aten.copy_.default and get_input_node(node).op == "placeholder"


def find_visible_nodes(graph: Graph, calls: Container[Node] = ()) -> set[Node]:
    """Return the nodes whose tensors Python reads: outputs, and operands of `calls` and of operators without a rule."""
    visible: set[Node] = set()
    for node in reversed(graph.nodes):
        is_alias = is_view(node) or node.target is operator.getitem
        is_lowered = (node.target in RULES and node not in calls) or is_size_query(node) or is_write_back(node)
        if node in visible if is_alias else not is_lowered:
            visible.update(node.all_input_nodes)
    return visible


def return_updated_inputs(graph: Graph) -> None:
    """Rewrite each output that is a view of an input's new value as a view of the input itself, as in eager.

    That saves a copy, and gives the output the input's storage offset, from which AOTAutograd rebuilds the alias.
    """
    output = graph.output_node()
    write_backs = {node.args[1]: node for node in graph.nodes if is_write_back(node)}
    if not write_backs or not isinstance(output.args[0], list | tuple):
        return
    results, saved = list(output.args[0]), get_saved_output_indices(output)
    for index, result in enumerate(results):
        chain = []
        while isinstance(result, Node) and result not in write_backs and is_view(result):
            chain.append(result)
            result = get_input_node(result)
        if index in saved or not isinstance(result, Node) or result not in write_backs:
            continue
        source = write_backs[result]
        if format_layout(get_input_node(source)) != format_layout(result):
            continue
        for view in reversed(chain):
            with graph.inserting_before(output):
                copy = graph.node_copy(view)
            copy.update_arg(0, source)
            args, kwargs = map_arg((copy.args, copy.kwargs), lambda node: node.meta["val"])
            copy.meta["val"], source = view.target(*args, **kwargs), copy  # type: ignore[operator]
        results[index] = source
        output.update_arg(0, tuple(results))
        for view in chain:
            if not view.users:
                graph.erase_node(view)


def format_layout(node: Node) -> tuple[str, ...]:
    """Return the dtype, shape and strides of `node` as strings, because comparing symbolic sizes would add guards."""
    tensor = node.meta["val"]
    return str(tensor.dtype), str(tensor.shape), str(tensor.stride())
