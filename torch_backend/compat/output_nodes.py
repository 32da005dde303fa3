"""Gives an output of a compiled graph its own autograd node, where sharing the graph's node would differ from eager."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from uopc.lowering.compat.tensors import is_dense_tensor
from uopc.lowering.plan import iterate_leaves

from .autograd import create_version_restorer, get_view_base, is_base_mutable, is_compiled_autograd_enabled

Forward = Callable[..., Any]


def get_example_value(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, Node) else None


def find_secondary_outputs(graph: GraphModule, writes_inputs: bool) -> list[int]:
    """Return the indices of the differentiable outputs that may not be the first result of the graph's node.

    Torch raises or crashes on a write to such a tensor if it retains its gradient.
    """
    values = map(get_example_value, iterate_leaves(graph.graph.output_node().args))
    return [
        index
        for index, value in enumerate(values)
        if getattr(value, "requires_grad", False) and (index or writes_inputs)
    ]


def add_separate_nodes(forward: Forward, indices: Sequence[int]) -> Forward:
    """Wrap `forward` so that each output at `indices` is the first result of its autograd node."""

    def run_with_separate_nodes(*inputs: Any) -> Any:
        outputs = forward(*inputs)
        for index in indices:
            output = outputs[index]
            if output.output_nr and is_dense_tensor(output) and not is_compiled_autograd_enabled():
                _replace_grad_fn(output, outputs, lambda tensor: tensor.transpose_(0, 0))
        return outputs

    return run_with_separate_nodes if indices else forward


def add_upstream_edges(result: torch.Tensor, upstream_outputs: Sequence[torch.Tensor], results: Sequence[Any]) -> None:
    """Add autograd edges from `result` to the `upstream_outputs` that have their own nodes.

    Without such an edge, `autograd.grad` would report that output as unused.
    """
    base = get_view_base(result)
    disconnected = [output for output in upstream_outputs if output.grad_fn and output.grad_fn is not base.grad_fn]
    if disconnected and base.grad_fn:
        _replace_grad_fn(base, results, lambda tensor: _AddEdges.apply(tensor, *disconnected))


def _replace_grad_fn(
    output: torch.Tensor, outputs: Sequence[Any], identity_mutation: Callable[[torch.Tensor], Any]
) -> None:
    """Give `output` a new node through `identity_mutation`, which must change neither its data nor its layout."""
    tensors = (value for value in outputs if isinstance(value, torch.Tensor) and value is not output)
    views = [value for value in tensors if get_view_base(value) is output]
    if get_view_base(output) is output and all(map(is_base_mutable, views)):
        restore_version = create_version_restorer(output)
        identity_mutation(output)
        # Reading `grad_fn` rebuilds a view's node from its base's node if the version changed since the last read.
        _ = [view.grad_fn for view in views]
        restore_version()
        _ = [view.grad_fn for view in views]


class _AddEdges(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, output: torch.Tensor, *upstream_outputs: torch.Tensor) -> torch.Tensor:
        context.mark_dirty(output)
        context.set_materialize_grads(False)
        return output

    @staticmethod
    def backward(context: Any, tangent: torch.Tensor | None) -> Any:
        return tangent, *(None for _ in context.needs_input_grad[1:])
