"""Torch's min-cut partitioner, and the node metadata that controls it."""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch._functorch import compile_utils


def run_min_cut_partitioner(joint: torch.fx.GraphModule, *args: Any, merges: bool, **options: Any) -> Any:
    """Split `joint` into forward and backward graphs. The import is lazy, since inference does not need it."""
    from torch._functorch.partitioners import min_cut_rematerialization_partition

    config: Any = torch._functorch.config
    with config.patch(cse=config.cse and merges):
        return min_cut_rematerialization_partition(joint, *args, **options)


def is_excluded_from_cse(operator: Any) -> bool:
    """Return whether torch's common subexpression elimination lists `operator` as random.

    Torch 2.11 merges equal calls of any other random operator, such as `randn_like`. Torch 2.16 does not.
    """
    return operator.overloadpacket in compile_utils.rand_ops


def find_backward_nodes(joint: torch.fx.Graph) -> set[torch.fx.Node]:
    """Return the nodes of `joint` after the last forward node. Not every backward node has a tag."""
    trailing_nodes = itertools.takewhile(
        lambda node: node.meta.get("partitioner_tag") != "is_forward", reversed(joint.nodes)
    )
    return {node for node in trailing_nodes if node.op == "call_function"}


def is_pinned_to_backward(node: torch.fx.Node) -> bool:
    return bool(node.meta.get("partitioner_tag") == "must_be_in_backward")


def pin_to_backward(node: torch.fx.Node) -> None:
    """Keep `node` in the backward graph. Torch may move even a random operator to the forward, to save less."""
    node.meta["partitioner_tag"] = "must_be_in_backward"


def is_saved_on_context(node: torch.fx.Node) -> bool:
    """Return whether an autograd function saved `node` as `ctx.name = tensor`, with no version check.

    The partitioner may save the source of such a tensor instead, whose version is checked.
    """
    return bool(node.meta.get("saved_tensor_with_no_vc_check"))
