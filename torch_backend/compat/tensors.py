"""Allocation of tensors without the dispatcher, and queries of their storage."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch._C._dynamo.guards import _empty_strided_cpu as empty_strided_cpu  # type: ignore[attr-defined]
from torch._C._dynamo.guards import _reinterpret_tensor as reinterpret  # type: ignore[attr-defined]
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from uopc.lowering.compat.tensors import is_dense_tensor

__all__ = ["empty_strided_cpu", "reinterpret"]


def get_storage_use_count(storage: torch.UntypedStorage) -> int:
    """Return the C++ reference count of `storage`: the tensors and other torch objects that keep it alive."""
    return torch._C._storage_Use_Count(storage._cdata)


def get_inner_tensors(value: Any) -> list[torch.Tensor]:
    """Return the dense tensors inside a wrapper subclass, or `value` itself if it is a dense tensor."""
    if is_traceable_wrapper_subclass(value):
        return [inner for name in value.__tensor_flatten__()[0] for inner in get_inner_tensors(getattr(value, name))]
    return [value] if is_dense_tensor(value) else []


def replace_inner_tensors(value: Any, replacements: Iterator[torch.Tensor]) -> torch.Tensor:
    """Return a tensor like `value` that holds the next `replacements`, in the order of `get_inner_tensors`."""
    if not is_traceable_wrapper_subclass(value):
        return next(replacements)
    names, context = value.__tensor_flatten__()
    inner = {name: replace_inner_tensors(getattr(value, name), replacements) for name in names}
    return type(value).__tensor_unflatten__(inner, context, value.shape, value.stride())


def is_zero_tensor(tensor: torch.Tensor) -> bool:
    """Return whether `tensor` is one of autograd's zero tensors, which have no storage."""
    return tensor._is_zerotensor()
