"""The wrappers around a compiled graph that supplement or replace AOTAutograd's."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch.fx import GraphModule

from ..compat.autograd import has_saved_tensor_hooks, is_forward_ad_active
from ..compat.output_nodes import add_separate_nodes, find_secondary_outputs
from ..compat.runtime_wrappers import disable_autocast, increment_versions, mark_dynamic
from .observers import add_observer_check, find_output_dependencies
from .overlap import (
    Overlap,
    add_inference_mode_check,
    add_overlap_check,
    compute_traced_overlap,
    has_inference_mutation,
)

Forward = Callable[..., Any]


class GraphMetadata(NamedTuple):
    """The results of tracing that wrappers need. The fields are serialisable, so that they can be cached."""

    mutated_inputs: Sequence[int] = ()  # Indices of the inputs that the graph may mutate.
    detached_inputs: Sequence[int] = ()  # Indices of the inputs that require a gradient but receive none.
    saved_aliases: Sequence[int] = ()  # Indices of the saved results that alias user tensors which eager does not save.
    dynamic_outputs: Sequence[tuple[int, Sequence[int]]] = ()  # (output index, symbolic dimensions)


class RuntimeChecks(NamedTuple):
    """The checks derived from Dynamo's graph and example inputs. A precompiled function stores them instead of both."""

    writes_inference_tensors: bool
    overlap: Overlap | None
    secondary_outputs: Sequence[int]
    output_dependencies: Mapping[int, Sequence[int]]

    @staticmethod
    def from_graph(
        graph: GraphModule, inputs: Sequence[Any], metadata: GraphMetadata, is_differentiable: bool
    ) -> RuntimeChecks:
        return RuntimeChecks(
            has_inference_mutation(inputs, metadata.mutated_inputs),
            compute_traced_overlap(inputs, metadata.mutated_inputs),
            find_secondary_outputs(graph, bool(metadata.mutated_inputs)) if is_differentiable else (),
            find_output_dependencies(graph, metadata.mutated_inputs) if is_differentiable else {},
        )


def add_runtime_checks(forward: Forward, eager: Forward, checks: RuntimeChecks) -> Forward:
    """Wrap `forward` to run `eager` for calls that pass Dynamo's guards but that the compiled graph cannot handle.

    Dynamo guards neither the overlap between inputs nor whether an input is a dual tensor of forward-mode autograd.
    """
    if checks.writes_inference_tensors:
        forward = add_inference_mode_check(forward, eager)
    if checks.overlap:
        forward = add_overlap_check(forward, eager, checks.overlap)
    in_forward_mode = is_forward_ad_active
    return lambda *values: eager(*values) if in_forward_mode() else forward(*values)


def wrap_inference(forward: Forward, metadata: GraphMetadata) -> Forward:
    """Wrap an inference graph that has no aliases, subclasses or effects, in place of AOTAutograd's wrappers."""
    forward = disable_autocast(forward)
    mutated_indices, dynamic_outputs = (
        metadata.mutated_inputs,
        [(index, set(dims)) for index, dims in metadata.dynamic_outputs],
    )

    def run_and_mark(*values: Any) -> Any:
        if mutated_indices:
            increment_versions([values[index] for index in mutated_indices])
        outputs = forward(*values)
        for index, dims in dynamic_outputs:
            mark_dynamic(outputs[index], dims)
        return outputs

    return run_and_mark if mutated_indices or dynamic_outputs else forward


def wrap_training(forward: Forward, metadata: GraphMetadata, checks: RuntimeChecks) -> Forward:
    """Wrap a training `forward` with the autograd `checks`.

    Inputs that receive no gradient are detached, so that the backward pass does not traverse their autograd graphs.
    AOTAutograd does so only for inputs that were not leaves during tracing, which Dynamo does not guard.
    """
    detached_indices = set(metadata.detached_inputs).difference(metadata.mutated_inputs)

    def run_detached(*values: Any) -> Any:
        inputs = list(values)
        for index in detached_indices:
            inputs[index] = inputs[index].detach()
        return forward(*inputs)

    wrapped = add_separate_nodes(run_detached if detached_indices else forward, checks.secondary_outputs)
    return add_observer_check(wrapped, checks.output_dependencies, metadata.mutated_inputs)


def wrap_boxed(forward: Forward, metadata: GraphMetadata) -> Callable[[list[Any]], Any]:
    """Adapt `forward` to take one list, and to copy saved aliases of user tensors under saved-tensor hooks.

    Autograd checks no versions under those hooks, so a later write to such a tensor would go undetected.
    """

    def run_and_copy(values: list[Any]) -> Any:
        results = forward(*values)
        if has_saved_tensor_hooks():
            results = list(results)
            for index in metadata.saved_aliases:
                results[index] = results[index].clone()
        return results

    return run_and_copy if metadata.saved_aliases else lambda values: forward(*values)
