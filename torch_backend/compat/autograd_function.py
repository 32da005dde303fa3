"""Patches the autograd function that AOTAutograd creates for a graph, where it differs from eager's nodes.

Unpatched, that function:

- passes zeros as the tangent of an unused output, so an input gets a zero or NaN gradient where eager has None;
- lets a second derivative bypass its double backward error;
- rejects a subclass tangent for a dense output, and passes batched or lazily conjugated tangents on to the kernels;
- does not detect a write to a saved tensor subclass.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import FakeTensor

from uopc.lowering.compat.tensors import get_storage_id, is_dense_tensor

from .autograd import (
    get_active_transforms,
    get_version_counter,
    has_saved_tensor_hooks,
    is_compiled_autograd_enabled,
    is_graph_retained,
    suspend_transforms,
)
from .dynamo import exclude_from_dynamo
from .tensors import get_inner_tensors

_functorch: Any = torch._C._functorch
DOUBLE_BACKWARD_ERROR = "torch.compile does not support double backward: leave this part of the model uncompiled"
# An attribute that marks a zero gradient as a placeholder for None.
NONE_PLACEHOLDER_ATTRIBUTE = "_uopc_is_no_gradient"
_EMPTY_TENSOR = torch.empty(0, device="cpu")


class UnsupportedTangent(NamedTuple):
    """Wraps a tangent that no kernel can read, so that AOTAutograd's type check accepts it."""

    tensor: torch.Tensor
    transforms: list[Any]  # The `torch.func` levels under which it was created.


def patch_autograd_function(function: Any) -> None:
    """Patch `function`, the `torch.autograd.Function` subclass of one compiled graph."""
    traced_forward, traced_backward = function.forward, function.backward
    has_subclasses = function.maybe_subclass_metadata is not None
    is_boxed = getattr(function, "boxed_grads_call", False)  # Torch 2.11 passes each tangent as a separate argument.
    # Indices of the inputs that may have a `grad_fn`. Dynamo guards their types.
    activation_indices: list[int] | None = None

    def forward(context: Any, *inputs: Any) -> Any:
        nonlocal activation_indices
        if activation_indices is None:
            differentiable_indices = (index for index, needed in enumerate(context.needs_input_grad) if needed)
            activation_indices = [
                index for index in differentiable_indices if not isinstance(inputs[index], torch.nn.Parameter)
            ]
        outputs = traced_forward(context, *inputs)
        context.set_materialize_grads(is_compiled_autograd_enabled())
        non_leaves = [inputs[index] for index in activation_indices if not inputs[index].is_leaf]
        context.uopc_input_edges = non_leaves and _create_delayed_error(
            _EMPTY_TENSOR, non_leaves, DOUBLE_BACKWARD_ERROR
        )
        context.uopc_outputs = [weakref.ref(value) for value in outputs if isinstance(value, torch.Tensor)]
        context.uopc_versions = has_subclasses and _record_subclass_versions(context, (*inputs, *outputs))
        return outputs

    def backward(context: Any, *arguments: Any) -> Any:
        tangents = arguments[0] if is_boxed else list(arguments)
        if torch.is_grad_enabled():
            guard = _build_double_backward_guard(context, tangents)
            with torch.no_grad():
                gradients = compute_gradients(context, tangents)
            return tuple(value if value is None else _AttachGuard.apply(value, guard) for value in gradients)
        return compute_gradients(context, tangents)

    def compute_gradients(context: Any, tangents: list[Any]) -> Any:
        absent_count, has_unsupported = 0, False
        for index in range(len(tangents)):  # A loop variable would keep a tangent alive past its last use.
            if tangents[index] is None:
                absent_count += 1
            elif not is_dense_tensor(tangents[index]):
                tangents[index] = _resolve_tangent(tangents[index], may_wrap=not has_subclasses)
                has_unsupported = True
        if context.uopc_versions:
            _check_versions(context)
        if absent_count == len(tangents):
            gradients: Sequence[Any] = (None,) * len(context.needs_input_grad)
        elif has_unsupported:
            with suspend_transforms():
                gradients = traced_backward(context, *([tangents] if is_boxed else tangents))
        else:
            gradients = traced_backward(context, *([tangents] if is_boxed else tangents))
        if absent_count:
            gradients = tuple(None if has_subclasses and _is_none_placeholder(value) else value for value in gradients)
            _propagate_none_gradients(context, gradients)
        return gradients

    function.forward = staticmethod(forward)
    function.backward = staticmethod(exclude_from_dynamo(backward))


def _resolve_tangent(tangent: torch.Tensor, may_wrap: bool) -> torch.Tensor | UnsupportedTangent:
    tangent = tangent.resolve_conj().resolve_neg()
    must_wrap = may_wrap and _is_opaque(tangent)
    return UnsupportedTangent(tangent, get_active_transforms()) if must_wrap else tangent


def _build_double_backward_guard(context: Any, tangents: Sequence[Any]) -> Any:
    """Return a tensor that depends on every source of the gradients, and raises when it is differentiated.

    AOTAutograd attaches its double backward error only to the saved tensors, so a second derivative with respect to an
    input could bypass it.
    """
    sources = [node.variable for node, _ in context.next_functions if hasattr(node, "variable")]
    outputs = (output() for output in context.uopc_outputs)
    sources += (
        tensor for tensor in (context.uopc_input_edges, *tangents, *outputs) if getattr(tensor, "requires_grad", False)
    )
    return _create_delayed_error(_EMPTY_TENSOR, sources, DOUBLE_BACKWARD_ERROR)


class _AttachGuard(torch.autograd.Function):
    """Makes a gradient depend on the double backward guard."""

    generate_vmap_rule = True

    @staticmethod
    def forward(gradient: torch.Tensor, guard: torch.Tensor) -> torch.Tensor:
        return gradient.clone()

    @staticmethod
    def setup_context(context: Any, inputs: Any, output: Any) -> None:
        context.set_materialize_grads(False)

    @staticmethod
    def backward(context: Any, tangent: torch.Tensor | None) -> Any:
        if tangent is not None:
            raise RuntimeError(DOUBLE_BACKWARD_ERROR)
        return None, None


def _propagate_none_gradients(context: Any, gradients: Sequence[Any]) -> None:
    """Make the nodes upstream of each input with a None gradient return None too.

    Eager would not visit those nodes. Without this, a custom autograd function among them materialises zeros.
    """
    edges = (node for node, _ in context.next_functions if node is not None)
    required_gradients = (
        gradient for gradient, needed in zip(gradients, context.needs_input_grad, strict=True) if needed
    )
    pending = [node for node, gradient in zip(edges, required_gradients, strict=True) if gradient is None]
    while pending:
        node = pending.pop()
        if node is not None and node.next_functions and not node.metadata.get("uopc"):
            node.metadata["uopc"] = True
            pending += (source for source, _ in node.next_functions)
            if isinstance(node, torch.autograd.function.BackwardCFunction):
                node.register_prehook(_skip_without_gradients)
            elif "CppNode" in node.name():
                node.register_hook(_replace_zeros_with_none)


def _replace_zeros_with_none(gradients: Sequence[Any], tangents: Sequence[Any]) -> tuple[None, ...] | None:
    return (None,) * len(gradients) if all(tangent is None for tangent in tangents) else None


def _is_none_placeholder(gradient: Any) -> bool:
    inner_tensors = get_inner_tensors(gradient)
    return bool(inner_tensors) and all(hasattr(inner, NONE_PLACEHOLDER_ATTRIBUTE) for inner in inner_tensors)


def _record_subclass_versions(context: Any, inputs_and_outputs: Sequence[Any]) -> list[tuple[torch.Tensor, int]]:
    """Return each saved tensor subclass with its version.

    Autograd saves only the inner tensors, and a write to the subclass does not increment their version counters.
    """
    if has_saved_tensor_hooks():
        return []
    saved_storages = {get_storage_id(tensor) for tensor in context.to_save or ()}
    is_saved = functools.partial(_has_inner_tensor_in, saved_storages)
    return [(tensor.detach(), get_version_counter(tensor)) for tensor in filter(is_saved, inputs_and_outputs)]


def _has_inner_tensor_in(storages: set[int], value: Any) -> bool:
    inner_tensors = () if type(value) is torch.Tensor else get_inner_tensors(value)
    return any(inner is not value and get_storage_id(inner) in storages for inner in inner_tensors)


def _check_versions(context: Any) -> None:
    for tensor, version in context.uopc_versions:
        if get_version_counter(tensor) != version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation: "
                f"a {type(tensor).__name__} of shape {list(tensor.shape)} that a compiled graph saved"
            )
    if not is_graph_retained():
        context.uopc_versions = []


def _is_opaque(tangent: torch.Tensor) -> bool:
    """Return whether `tangent` is batched, or is a subclass that AOTAutograd cannot unwrap."""
    if type(tangent) in (torch.Tensor, torch.nn.Parameter):
        return bool(_functorch.is_functorch_wrapped_tensor(tangent) or _functorch.is_legacy_batchedtensor(tangent))
    return type(tangent).__name__ != "AsyncCollectiveTensor" and not isinstance(tangent, FakeTensor)


def _skip_without_gradients(tangents: Sequence[Any]) -> None:
    """Skip the backward of a Python autograd function if all `tangents` are None. This is a pre-hook of its node."""
    node: Any = torch._C._current_autograd_node()
    no_gradients = (None,) * len(node.needs_input_grad)
    for method in ("apply", "apply_boxed"):
        vars(node).pop(method, None)
        if all(tangent is None for tangent in tangents):
            setattr(node, method, lambda *_: no_gradients)


def _create_delayed_error(tensor: torch.Tensor, sources: Sequence[torch.Tensor], message: str) -> Any:
    """Return an alias of `tensor` that raises `message` when it is differentiated.

    The alias has autograd edges to `sources`, but does not retain their memory.
    """
    was_enabled = torch.is_grad_enabled()
    torch._C._set_grad_enabled(True)
    try:
        return torch._C._functions.DelayedError(message, 1 + len(sources))(tensor, *sources)[0]
    finally:
        torch._C._set_grad_enabled(was_enabled)
