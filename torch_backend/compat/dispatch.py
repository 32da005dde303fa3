"""Dispatch modes, dispatch keys and custom operators."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch._library.custom_ops import CustomOpDef
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["TorchDispatchMode"]


@contextlib.contextmanager
def enable_autograd_dispatch() -> Iterator[None]:
    """Re-enable the dispatch keys that are excluded inside a custom operator, so that tracing works there."""
    key_set: Any = torch._C.DispatchKeySet
    included = key_set(torch._C.DispatchKey.BackendSelect) | key_set(torch._C.DispatchKey.ADInplaceOrView)
    excluded = key_set(torch._C.DispatchKey.AutocastCPU) | key_set(torch._C.DispatchKey.AutocastCUDA)
    with torch.inference_mode(False), torch._C._ForceDispatchKeyGuard(included, excluded):
        yield


def get_custom_op_overload(definition: Any) -> Any:
    """Return the overload behind a result of `torch.library.custom_op`. Return any other `definition` unchanged."""
    return definition._opoverload if isinstance(definition, CustomOpDef) else definition
