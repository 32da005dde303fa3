"""Restores eager's formula in torch's decomposition of linear interpolation.

The decomposition computes `a + (b - a) * t`, which is NaN between two equal infinities, and overflows for large values
of opposite signs. Eager computes `a * (1 - t) + b * t`.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Graph, Node

from .editing import find_calls, is_call, make_node_inserter

aten = torch.ops.aten


def restore_weighted_sums(graph: Graph) -> None:
    """Rewrite every step of a decomposed linear, bilinear or trilinear interpolation in `graph`."""
    samples = set(find_calls(graph, aten._unsafe_index.Tensor))
    if not samples:
        return
    for node in list(graph.nodes):
        if is_call(node, aten._to_copy.default) and node.args[0] in samples:
            samples.add(node)
        elif match := _match_step(node, samples):
            first, second, fraction = match
            emit = make_node_inserter(node)
            product = node.all_input_nodes[1]
            difference = product.all_input_nodes[0]
            complement = emit(aten.add.Tensor, emit(aten.neg.default, fraction), 1)
            node.args = emit(aten.mul.Tensor, first, complement), emit(aten.mul.Tensor, second, fraction)
            graph.erase_node(product)
            graph.erase_node(difference)
            samples.add(node)


def _match_step(node: Any, samples: set[Node]) -> tuple[Node, Node, Node] | None:
    """Return `a`, `b` and `t` if `node` is `a + (b - a) * t` of two `samples`, with the decomposition's `t`."""
    if not is_call(node, aten.add.Tensor) or node.kwargs or not is_call(node.args[1], aten.mul.Tensor):
        return None
    first, product = node.args
    difference, fraction = product.args
    if not is_call(difference, aten.sub.Tensor) or difference.kwargs or difference.args[1] is not first:
        return None
    second = difference.args[0]
    if not {first, second} <= samples or len(product.users) + len(difference.users) > 2:
        return None
    return (first, second, fraction) if _is_source_fraction(fraction) else None


def _is_source_fraction(node: Any) -> bool:
    """Return whether `node` is `clamp(position - position.long(), 0.0, 1.0)`."""
    if not is_call(node, aten.clamp.default) or node.args[1:] != (0.0, 1.0):
        return False
    if not is_call(node.args[0], aten.sub.Tensor):
        return False
    position, index = node.args[0].args
    return is_call(index, aten._to_copy.default) and index.args[0] is position
