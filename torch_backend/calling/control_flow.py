"""Compiles the bodies of `torch.cond`, `while_loop` and similar operators. Torch's operator then calls them."""

from __future__ import annotations

from collections.abc import Callable

from torch.fx import GraphModule, Node

from uopc.lowering.compat.operators import HigherOrderOperator

# These operators call their bodies on dense tensors. Others, such as `flex_attention`, run them under `vmap`.
_CONTROL_FLOW_OPERATORS = frozenset(
    {"cond", "while_loop", "while_loop_stack_output", "map_impl", "scan", "invoke_subgraph"}
)


def compile_bodies(graph: GraphModule, compile_body: Callable[[GraphModule], GraphModule]) -> None:
    """Replace each control flow body in `graph` with `compile_body(body)`, once per body."""
    users_by_body: dict[str, list[Node]] = {}
    for node in graph.graph.find_nodes(op="get_attr"):
        users_by_body.setdefault(str(node.target), []).extend(node.users)
    for name, users in users_by_body.items():
        body = getattr(graph, name, None)
        if isinstance(body, GraphModule) and all(map(_is_control_flow, users)):
            setattr(graph, name, compile_body(body))


def _is_control_flow(node: Node) -> bool:
    return isinstance(node.target, HigherOrderOperator) and node.target.__name__ in _CONTROL_FLOW_OPERATORS
