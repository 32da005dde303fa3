"""Partition a joint graph into a forward and a backward with torch's partitioner, preserving eager's semantics."""

from __future__ import annotations

import operator
from collections import Counter
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy

from .. import aliasing
from ..compat.descriptors import get_dynamo_input_index, get_gradient_input_indices
from ..compat.partitioner import (
    find_backward_nodes,
    is_excluded_from_cse,
    is_pinned_to_backward,
    is_saved_on_context,
    pin_to_backward,
    run_min_cut_partitioner,
)
from ..plan import iterate_leaves
from .editing import make_node_inserter
from .random_ops import eliminate_dead_code, find_random_nodes


class Partition(NamedTuple):
    forward: GraphModule
    backward: GraphModule
    # Indices of saved forward results that alias user-visible memory, and that eager does not save.
    borrowed: list[int]
    constant_inputs: list[int]  # Indices of Dynamo's inputs that require a gradient, are not mutated, and receive none.


def find_saved_by_eager(joint: Graph) -> set[str]:
    """Return the names of the tensors that eager's backward reads."""
    backward_nodes = find_backward_nodes(joint)
    readers = (node for node in backward_nodes if not aliasing.is_size_query(node) and not aliasing.is_mutation(node))
    return {aliasing.get_base_node(source).name for node in readers for source in node.all_input_nodes}


def partition_graph(joint: GraphModule, saved_by_eager: set[str], *args: Any, **options: Any) -> Partition:
    """Return the partition of `joint`. The other arguments are those that AOTAutograd passes to a partitioner."""
    random_nodes = find_random_nodes(joint.graph)
    for node in joint.graph.nodes:
        if is_saved_on_context(node):  # Eager's backward observes later mutations of it.
            node.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)
    for node in find_backward_nodes(joint.graph).intersection(random_nodes):
        pin_to_backward(node)
    # Torch's CSE would merge two equal calls of a random operator that is missing from its list, such as `randn_like`.
    cse_candidates: Counter[object] = Counter(
        node.target for node in random_nodes if not is_excluded_from_cse(node.target)
    )
    # CSE would also alias two equal outputs, if their operators have several results.
    tuple_items = (
        root for root in _find_result_bases(joint, options["num_fwd_outputs"])[0] if root.target is operator.getitem
    )
    cse_candidates.update((aliasing.get_input_node(item).target, item.args[1]) for item in tuple_items)
    enable_cse = max(cse_candidates.values(), default=0) < 2
    while True:
        forward, backward = run_min_cut_partitioner(joint, *args, merges=enable_cse, **options)
        eliminate_dead_code(backward.graph, is_backward=True)
        # A memory budget may recompute random operators. Torch restores the RNG state only for marked nodes.
        recomputed_random = {node.name for node in find_random_nodes(backward.graph) if not is_pinned_to_backward(node)}
        unmarked = [
            n for n in joint.graph.nodes if n.name in recomputed_random and n.meta.get("recompute") is not _RECOMPUTE
        ]
        if not unmarked:
            break
        for node in unmarked:
            node.meta["recompute"] = _RECOMPUTE
    backward.recompile()
    _save_before_writes(forward, options["num_fwd_outputs"], saved_by_eager)
    visible, saved = _find_result_bases(forward, options["num_fwd_outputs"])
    parameters = set(options.get("static_lifetime_input_indices") or ())
    inputs = enumerate(forward.graph.find_nodes(op="placeholder"))
    user_owned = visible | {node for index, node in inputs if index not in parameters}
    borrowed = [index for index, root in saved.items() if root in user_owned and root.name not in saved_by_eager]
    return Partition(forward, backward, borrowed, _find_constant_inputs(forward, backward, visible))


_RECOMPUTE = CheckpointPolicy.MUST_RECOMPUTE


def _save_before_writes(forward: GraphModule, output_count: int, saved_by_eager: set[str]) -> None:
    """Save a clone of each input that torch saves for recomputation although the forward then mutates it."""
    output = forward.graph.output_node()
    results: Any = output.args[0]
    copies = list(results)
    for index, root in _find_result_bases(forward, output_count)[1].items():
        writes = [user for user in root.users if aliasing.is_write_back(user) and aliasing.get_input_node(user) is root]
        if writes and root.name not in saved_by_eager:
            emit = make_node_inserter(writes[0], results[index])
            copies[index] = emit(torch.ops.aten.clone.default, results[index])
    output.update_arg(0, tuple(copies))
    forward.recompile()


def _find_result_bases(forward: GraphModule, output_count: int) -> tuple[set[Node], dict[int, Node]]:
    """Return the base nodes of the user's outputs, and the base node of each saved tensor, keyed by result index."""
    results = iterate_leaves(forward.graph.output_node().args)
    roots = {
        index: aliasing.get_base_node(node)
        for index, node in enumerate(results)
        if isinstance(node, Node) and isinstance(node.meta.get("val"), torch.Tensor)
    }
    return {r for index, r in roots.items() if index < output_count}, {
        p: r for p, r in roots.items() if p >= output_count
    }


def _find_constant_inputs(forward: GraphModule, backward: GraphModule, visible: set[Node]) -> list[int]:
    output = backward.graph.output_node()
    gradients: Any = output.args[0]
    owners = list(zip(get_gradient_input_indices(output), gradients, strict=True))
    excluded = {owner for owner, gradient in owners if gradient is not None}
    for node in forward.graph.find_nodes(op="placeholder"):
        if node in visible or any(map(aliasing.is_mutation, node.users)):
            excluded.add(get_dynamo_input_index(node))
    return sorted({owner for owner, _ in owners if owner is not None} - excluded)
