"""Remove all-true attention masks from Dynamo's graph, before tracing selects an attention kernel based on them.

Under tracing, `transformers` passes `(arange(n) >= 0).expand(...)` where eager passes no mask. A GPU's fused attention
rejects a mask with those strides.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.fx import GraphModule, Node

_ATTENTION = torch.nn.functional.scaled_dot_product_attention
# These neither mutate nor alias a tensor.
_PURE_READERS = (_ATTENTION, operator.add, operator.ge, torch.where, "output")


def remove_trivial_masks(module: GraphModule) -> None:
    for node in module.graph.find_nodes(op="call_function", target=_ATTENTION):
        mask: Any = node.kwargs.get("attn_mask")
        if _is_all_true(mask):
            node.update_kwarg("attn_mask", None)
        elif _is_unmutated(mask, torch.where) and len(mask.args) == 3 and _is_all_true(mask.args[0]):
            bias = mask.args[1]
            if _is_unmutated(bias) and _get_metadata(bias) == _get_metadata(mask):
                node.update_kwarg("attn_mask", bias)
        if node.kwargs.get("attn_mask") is not mask:
            module.recompile()


def _get_metadata(node: Node) -> tuple[torch.dtype, torch.device, int]:
    value = node.meta["example_value"]
    return value.dtype, value.device, value.ndim


def _is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return isinstance(index := node.args[1], tuple) and all(part in (None, slice(None)) for part in index)
    return node.target in ("expand", "unsqueeze", "permute")


def _is_unmutated(node: Any, target: Any = None) -> bool:
    """Return whether `node` is never mutated and, if `target` is given, calls it. Dynamo's graph is not functional."""
    if not isinstance(node, Node) or target not in (None, node.target):
        return False
    while _is_view(node) and isinstance(node.args[0], Node):
        node = node.args[0]
    return node.target in (*_PURE_READERS, torch.arange, torch.nn.functional.embedding) and _is_only_read(node)


def _is_only_read(node: Node) -> bool:
    return all(
        _is_only_read(user) if _is_view(user) else user.target in _PURE_READERS and "out" not in user.kwargs
        for user in node.users
    )


def _is_all_true(node: Any) -> bool:
    if _is_unmutated(node) and _is_view(node):
        return _is_all_true(node.args[0])
    return _is_unmutated(node, operator.ge) and node.args[1] == 0 and _is_arange(node.args[0])


def _is_arange(node: Any) -> bool:
    """Return whether `node` holds consecutive integers that start at 0."""
    if _is_unmutated(node) and (_is_view(node) or (node.target is operator.add and node.args[1] == 0)):
        return _is_arange(node.args[0])
    return _is_unmutated(node, torch.arange) and len(node.args) == 1 and set(node.kwargs) <= {"device"}
