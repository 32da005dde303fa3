"""Preserve eager's RNG stream: each random operator runs once and in order, even if its result is unused."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from ..compat.operators import OpOverload, get_schema
from ..compat.partitioner import is_pinned_to_backward


def is_seeded(function: Any) -> bool:
    return isinstance(function, OpOverload) and torch.Tag.nondeterministic_seeded in function.tags


def consumes_rng(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Return whether the call consumes random numbers. Torch tags attention as seeded even with dropout_p=0."""
    if not is_seeded(function):
        return False
    defaults = {parameter.name: parameter.default_value for parameter in get_schema(function).arguments}
    return bool({**defaults, **dict(zip(defaults, args, strict=False)), **kwargs}.get("dropout_p", 1) != 0)


def find_random_nodes(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if consumes_rng(node.target, node.args, node.kwargs)]


def eliminate_dead_code(graph: Graph, is_backward: bool = False) -> None:
    """Eliminate dead code, except the random operators that eager runs in this pass (forward or backward)."""
    random_nodes = {node for node in find_random_nodes(graph) if is_pinned_to_backward(node) == is_backward}
    if any(is_seeded(node.target) and not node.users for node in graph.nodes):
        graph.eliminate_dead_code(lambda node: node in random_nodes or node.is_impure(impure_random=False))
