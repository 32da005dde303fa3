"""Queries of real and fake tensors, and of nested containers of them."""

from __future__ import annotations

from typing import Any

import torch
from torch._prims_common import suggest_memory_format
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils import _pytree as pytree

__all__ = ["pytree", "suggest_memory_format"]

_functorch: Any = torch._C._functorch


def is_dense_tensor(value: object) -> bool:
    """Return whether `value` is a strided tensor whose storage holds its values, with no wrapper or lazy flag."""
    return (
        isinstance(value, torch.Tensor)
        and type(value) in (FakeTensor, torch.Tensor, torch.nn.Parameter)
        and value.layout is torch.strided
        and not (_functorch.is_functorch_wrapped_tensor(value) or _functorch.is_legacy_batchedtensor(value))
        and not (value.is_nested or value.is_neg() or value.is_conj() or value._is_zerotensor())
    )


def get_storage_id(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)
