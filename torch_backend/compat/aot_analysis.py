"""Skips AOTAutograd's analysis run of a pure inference graph.

AOTAutograd runs a graph twice: once to find its mutations, aliases and effects, and once to trace it. The first run is
a quarter of its time. Where Dynamo's example values predict that it would find nothing, it only allocates the outputs.
The trace then verifies the prediction, so a wrong one costs a second attempt and never changes the result.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._functorch import aot_autograd
from torch._functorch._aot_autograd.utils import _get_autocast_states, simple_wraps
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, is_concrete_int

from uopc.lowering.compat.patching import replace_attributes
from uopc.lowering.compat.tensors import get_storage_id, is_dense_tensor

_MUTATION_TESTS: Sequence[Callable[[Tensor], bool]] = [
    getattr(torch, f"_functionalize_{name}")
    for name in ("has_data_mutation", "has_metadata_mutation", "was_storage_changed", "was_inductor_storage_resized")
]


class _ImpureGraph(Exception):
    """The trace found something that the skipped analysis would have reported."""


def skip_analysis_if_pure[T](graph: GraphModule, run_aot_autograd: Callable[[], T]) -> T:
    """Return the result of `run_aot_autograd`, which traces Dynamo's `graph`."""
    if (examples := _predict_pure_outputs(graph)) is not None:
        create_call = aot_autograd.create_functional_call  # type: ignore[attr-defined]

        def create_checked_call(module: Any, *args: Any, **kwargs: Any) -> Callable[..., Any]:
            call = create_call(module, *args, **kwargs)
            return _wrap_graph_call(call, examples) if module is graph else call

        patch = replace_attributes(aot_autograd, create_functional_call=create_checked_call)
        is_grad_enabled = torch.is_grad_enabled()
        with contextlib.suppress(_ImpureGraph), patch:
            return run_aot_autograd()
        torch.set_grad_enabled(is_grad_enabled)  # The failed attempt may have changed it.
    return run_aot_autograd()


def _predict_pure_outputs(graph: GraphModule) -> list[Tensor] | None:
    """Return the example outputs of `graph` if it seems only to compute new tensors, and None otherwise."""
    inputs = [node.meta.get("example_value") for node in graph.graph.find_nodes(op="placeholder")]
    tensors: list[Any] = [value for value in inputs if not isinstance(value, torch.SymInt)]
    results: Any = graph.graph.output_node().args[0]
    outputs: list[Any] = [node.meta.get("example_value") if isinstance(node, Node) else node for node in results]
    if any(graph.children()) or not outputs or not all(map(is_dense_tensor, (*tensors, *outputs))):
        return None
    may_be_mutated = any(not tensor.is_inference() and tensor._version for tensor in tensors)
    if may_be_mutated or any(map(free_unbacked_symbols, outputs)) or not _are_new_tensors(outputs, tensors):
        return None
    return outputs


def _wrap_graph_call(call: Callable[..., Any], examples: Sequence[Tensor]) -> Callable[..., Any]:
    """Wrap `call` to give the analysis new tensors like `examples`, and to verify that prediction during tracing."""
    predicted_dims = _find_concrete_dims(examples)

    def call_graph(*inputs: Any) -> Any:
        if get_proxy_mode() is None:
            return [torch.empty(x.shape, dtype=x.dtype, device=x.device) for x in examples]
        is_grad_enabled, autocast_states = torch.is_grad_enabled(), _get_autocast_states()
        outputs = call(*inputs)
        if _get_autocast_states() != autocast_states:
            raise RuntimeError("AOTAutograd cannot trace a graph that leaves the autocast state changed")
        functional_mode: Any = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FUNCTIONAL)
        tensors: list[Any] = [value for value in inputs if isinstance(value, Tensor)]
        is_pure = (
            torch.is_grad_enabled() == is_grad_enabled
            and not functional_mode._tokens  # Each kind of effect has a token.
            and not any(is_mutated(tensor.elem) for tensor in tensors for is_mutated in _MUTATION_TESTS)
            and all(type(output) is FunctionalTensor and output.layout is torch.strided for output in outputs)
            and _are_new_tensors(outputs, tensors)
            and _find_concrete_dims(outputs) == predicted_dims
        )
        if not is_pure:
            raise _ImpureGraph
        return outputs

    return simple_wraps(call)(call_graph)


def _are_new_tensors(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> bool:
    """Return whether each of `outputs` needs no gradient, and shares memory with no other and with none of `inputs`."""
    new_storages = set(map(get_storage_id, outputs)).difference(map(get_storage_id, inputs))
    return len(new_storages) == len(outputs) and not any(output.requires_grad for output in outputs)


def _find_concrete_dims(tensors: Sequence[Tensor]) -> list[list[bool]]:
    return [list(map(is_concrete_int, tensor.shape)) for tensor in tensors]
