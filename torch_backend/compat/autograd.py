"""The state of the autograd engine, and the autograd metadata of tensors."""

from __future__ import annotations

import sys
import types
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo import compiled_autograd
from torch._functorch import pyfunctorch
from torch.autograd import forward_ad

suspend_transforms = pyfunctorch.temporarily_clear_interpreter_stack
restore_transforms = pyfunctorch.temporarily_restore_interpreter_stack
# A module and function name, for recognising the function in a stack trace.
BACKWARD_CALL = "torch.autograd.graph", "_engine_run_backward"


def has_saved_tensor_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def is_forward_ad_active() -> bool:
    """Return whether forward-mode differentiation is active, so that a tensor may be dual."""
    return forward_ad._current_level >= 0


def is_compiled_autograd_enabled() -> bool:
    """Return whether compiled autograd is on. It traces the backward graph itself, and materialises every tangent."""
    return bool(compiled_autograd.compiled_autograd_enabled or torch._dynamo.config.compiled_autograd)


def is_graph_retained() -> bool:
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())


def get_active_transforms() -> list[Any]:
    """Return the `torch.func` levels that are active, in the form that `restore_transforms` takes."""
    with suspend_transforms() as levels:
        return list(levels)


def detach_view(value: Any) -> Any:
    """Return a tensor with the storage and version counter of `value` that autograd does not treat as a view."""
    return value.detach() if isinstance(value, torch.Tensor) and value._is_view() else value


def get_view_base(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base


def is_base_mutable(view: torch.Tensor) -> bool:
    """Return whether autograd allows an in-place write to the base of `view`."""
    internals: Any = torch._C._autograd
    return bool(internals._get_creation_meta(view) == internals.CreationMeta.DEFAULT)


def get_version_counter(tensor: torch.Tensor) -> int:
    return tensor._version


def get_backward_hooks(tensor: torch.Tensor) -> Any:
    """Return the gradient hooks of `tensor`, or None if it never had one. The dict lives as long as its node."""
    return tensor._backward_hooks


def get_backward_inputs() -> list[Any]:
    """Return the `inputs` of every running backward pass.

    All threads are searched, since a GPU's backward runs on a different thread than its caller.
    """
    engine_code = torch.autograd.graph._engine_run_backward.__code__
    tensors: list[Any] = []
    frame: types.FrameType | None
    for frame in sys._current_frames().values():
        while frame is not None and frame.f_code is not engine_code:
            frame = frame.f_back
        if frame is not None:
            tensors += frame.f_locals["args"][3] if len(frame.f_locals["args"]) > 3 else ()
    return tensors


def create_version_restorer(tensor: torch.Tensor) -> Callable[[], None]:
    """Return a function that resets the version counter of `tensor` to its current value."""
    return (
        (lambda: None)
        if tensor.is_inference()
        else torch.autograd.grad_mode._unsafe_preserve_version_counter(tensor).__exit__
    )


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1
