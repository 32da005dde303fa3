"""Reads and corrects the metadata of AOTAutograd's runtime wrappers, and provides their steps for direct calls."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._functorch._aot_autograd import runtime_wrappers
from torch._guards import TracingContext

from uopc.lowering.compat.descriptors import get_dynamo_input_index
from uopc.lowering.compat.tensors import is_dense_tensor

# Marks dimensions of a tensor as symbolic for the next graph that reads it. Torch 2.11 uses the second name.
mark_dynamic: Callable[[torch.Tensor, set[int]], None] = getattr(
    runtime_wrappers, "mark_dynamo_propagated_dynamic_indices", None
) or getattr(runtime_wrappers, "maybe_mark_dynamic_helper")  # noqa: B009


def simplify_wrappers() -> None:
    """Disable two safeguards of AOTAutograd that uopc's graphs do not need.

    The graphs never write to a saved tensor, so `retain_graph=True` need not raise. They also return no autograd view,
    so no output needs an `_unsafe_view`, which would detach it from the version counter of the saved tensor.
    """
    context = TracingContext.try_get()
    if context is not None and (metadata := context.fw_metadata) is not None:
        metadata.bw_donated_idxs = []
        metadata.unsafe_view_out_indices, metadata.num_unsafe_view_outputs = [], 0


def patch_detached_outputs() -> None:
    """Keep AOTAutograd from rebuilding `y.detach()` by replaying the views of `y` on the output `y` again."""
    context = TracingContext.try_get()
    outputs = context.fw_metadata.output_info if context is not None and context.fw_metadata is not None else []
    for index, info in enumerate(outputs):
        if info.output_type.name == "alias_of_intermediate_base_is_user_output" and not info.requires_grad:
            outputs[index] = dataclasses.replace(info, view_meta_sequence=None)


def get_mutated_input_indices(inputs: Sequence[Any]) -> list[int]:
    """Return the indices of the Dynamo inputs that the current graph may mutate.

    If AOTAutograd has merged inputs and any input is mutated, all indices are returned.
    """
    context = TracingContext.try_get()
    if context is None or context.fw_metadata is None or context.fakify_first_call:
        return []
    is_mutated = [info.mutates_data for info in context.fw_metadata.input_info]
    return [
        index
        for index in range(len(inputs))
        if (is_mutated[index] if len(is_mutated) == len(inputs) else any(is_mutated))
    ]


def is_directly_callable(inputs: Sequence[Any], aten_graph: torch.fx.GraphModule) -> bool:
    """Return whether an inference graph has no output aliases to rebuild, no subclasses and no effects."""
    context = TracingContext.try_get()
    if context is None or (metadata := context.fw_metadata) is None or context.fakify_first_call:
        return False
    return (
        all(is_dense_tensor(value) for value in inputs if not isinstance(value, int | torch.SymInt))
        and len(aten_graph.graph.find_nodes(op="placeholder")) == len(inputs) == len(metadata.input_info)
        and not (metadata.tokens or metadata.mutated_inp_runtime_indices or metadata.is_rng_op_functionalized)
        and metadata.grad_enabled_mutation is None
        and all(type(output).__name__ == "PlainTensorMeta" for output in metadata.subclass_fw_graph_out_meta)
        and all(info.output_type.name in ("non_alias", "unsafe_view_alias") for info in metadata.output_info)
        and not any(info.mutates_metadata or info.mutates_storage_metadata for info in metadata.input_info)
        and not torch._C._are_functorch_transforms_active()
    )


def get_dynamic_outputs() -> list[tuple[int, list[int]]]:
    """Return the index and the symbolic dimensions of each output that has symbolic sizes."""
    metadata = TracingContext.get().fw_metadata
    outputs = enumerate(metadata.output_info if metadata else ())
    return [(index, sorted(info.dynamic_dims)) for index, info in outputs if info.dynamic_dims]


def disable_autocast(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `function` to disable autocast, since a graph traced under autocast already contains its casts."""

    def call_without_autocast(*values: Any) -> Any:
        with torch._C._DisableAutocast():
            return function(*values)

    return call_without_autocast if torch._C._is_any_autocast_enabled() else function


def get_parameter_indices(aten_graph: torch.fx.GraphModule, inputs: Sequence[Any]) -> list[int]:
    """Return the indices of the inputs of `aten_graph` that are parameters or inner tensors of parameters."""
    return [
        index
        for index, node in enumerate(aten_graph.graph.find_nodes(op="placeholder"))
        if (input_index := get_dynamo_input_index(node)) is not None
        and isinstance(inputs[input_index], torch.nn.Parameter)
        and is_dense_tensor(node.meta.get("val"))
    ]


def increment_versions(tensors: Sequence[torch.Tensor]) -> None:
    """Increment the version counters of `tensors`, which kernels have written without notifying autograd."""
    torch._C._increment_version(tensors)
