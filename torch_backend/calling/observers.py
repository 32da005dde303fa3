"""Raises when a hook, `retain_grad` or `autograd.grad` would see only part of an output's gradient.

A compiled graph is a single autograd node. If one of its outputs is computed from another, as a loss is from logits,
the gradient between the two stays inside the node.
"""

from __future__ import annotations

import functools
import operator
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from uopc.lowering.compat.tensors import get_storage_id
from uopc.lowering.plan import iterate_leaves

from ..compat.autograd import (
    get_backward_hooks,
    get_backward_inputs,
    get_version_counter,
    get_view_base,
    is_compiled_autograd_enabled,
)
from ..compat.dynamo import exclude_from_dynamo
from ..compat.output_nodes import add_upstream_edges, get_example_value
from ..compat.tensors import get_inner_tensors

Forward = Callable[..., Any]
_PARTIAL_GRADIENT_ERROR = (
    "a hook, retain_grad() or autograd.grad() asks for the gradient of a tensor that one compiled graph both returns "
    "and goes on to use, and would miss part of it: call torch._dynamo.graph_break() right after computing that tensor"
)


def add_observer_check(
    forward: Forward, dependencies: Mapping[int, Sequence[int]], mutated_indices: Sequence[int]
) -> Forward:
    """Wrap `forward` so that its backward raises if the gradient of an output in `dependencies` is observed."""
    if not dependencies:
        return forward
    upstream_indices = sorted({index for indices in dependencies.values() for index in indices})

    def run_with_monitors(*inputs: Any) -> Any:
        outputs = forward(*inputs)
        if not is_compiled_autograd_enabled():
            results = (*outputs, *[inputs[index] for index in mutated_indices])
            for index, indices in dependencies.items():
                add_upstream_edges(results[index], [results[upstream] for upstream in indices], results)
            monitors = {index: _OutputMonitor(results[index]) for index in upstream_indices if results[index].grad_fn}
            for index, indices in dependencies.items():
                if results[index].grad_fn:
                    check = functools.partial(_check_unobserved, monitors, indices)
                    results[index].register_hook(torch.utils.hooks.unserializable_hook(check))  # type: ignore[no-untyped-call]
        return outputs

    return run_with_monitors


class _OutputMonitor:
    def __init__(self, tensor: torch.Tensor) -> None:
        tensor.register_hook(_check_unobserved).remove()  # type: ignore[no-untyped-call]
        self.hooks, self.version = (
            get_backward_hooks(tensor),
            get_version_counter(tensor),
        )
        self.tensor = weakref.ref(tensor)

    def is_observed(self, differentiated_ids: set[int]) -> bool:
        """Return whether user code reads this gradient. Torch's hooks, such as FSDP's, use only its timing."""
        tensor = self.tensor()
        is_unmodified = tensor is not None and get_version_counter(tensor) == self.version
        if tensor is not None and is_unmodified and (tensor.retains_grad or id(tensor) in differentiated_ids):
            return True
        hook_modules = (getattr(getattr(hook, "func", hook), "__module__", None) or "" for hook in self.hooks.values())
        return any(not module.startswith(("torch.", __name__)) for module in hook_modules)


@exclude_from_dynamo  # The backward pass may run inside a compiled training step.
def _check_unobserved(
    monitors: dict[int, _OutputMonitor], indices: Sequence[int], gradient: torch.Tensor | None
) -> None:
    if gradient is not None:
        differentiated_ids = set(map(id, get_backward_inputs()))
        if any(index in monitors and monitors[index].is_observed(differentiated_ids) for index in indices):
            raise RuntimeError(_PARTIAL_GRADIENT_ERROR)


def find_output_dependencies(graph: GraphModule, mutated_indices: Sequence[int]) -> dict[int, list[int]]:
    """Map each result of Dynamo's `graph` to the other results that its gradient flows through.

    Results are indexed as the outputs followed by the inputs at `mutated_indices`.
    """
    inputs = graph.graph.find_nodes(op="placeholder")
    results = map(
        get_example_value,
        (*iterate_leaves(graph.graph.output_node().args), *(inputs[index] for index in mutated_indices)),
    )
    tensors = {index: item for index, item in enumerate(results) if getattr(item, "requires_grad", False)}
    output_bits = {id(tensor): 1 << index for index, tensor in tensors.items()}
    ancestor_masks: dict[int, int] = {}  # Keyed by tensor, not by node, since Dynamo's graph mutates tensors.
    for node in graph.graph.nodes if len(tensors) > 1 else ():
        sources = [id(source) for item in node.all_input_nodes for source in iterate_leaves(get_example_value(item))]
        mask = functools.reduce(
            operator.or_, (ancestor_masks.get(source_id, 0) | output_bits.get(source_id, 0) for source_id in sources), 0
        )
        for value in iterate_leaves(get_example_value(node.args[0] if node.target is operator.setitem else node)):
            if getattr(value, "requires_grad", False):
                is_written = id(value) in sources and node.target is not operator.getitem
                for target in (value, get_view_base(value)) if is_written else (value,):
                    ancestor_masks[id(target)] = ancestor_masks.get(id(target), 0) | mask
    storage_ids = {index: _get_storage_ids(tensor) for index, tensor in tensors.items()}
    dependencies = {
        index: [
            other
            for other in tensors
            if ancestor_masks.get(id(tensor), 0) >> other & 1 and storage_ids[other] != storage_ids[index]
        ]
        for index, tensor in tensors.items()
    }
    return {index: sources for index, sources in dependencies.items() if sources}


def _get_storage_ids(tensor: torch.Tensor) -> list[int]:
    """Identify the storages of `tensor`.

    AOTAutograd creates a view of an output outside the node, so the gradient of such an alias is not lost.
    """
    return [get_storage_id(inner) for inner in get_inner_tensors(tensor)] or [id(tensor)]
