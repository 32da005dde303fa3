"""Repeats every floating-point operator of an eager run in float64.

The dispatch mode runs below autograd and shadows each storage that the run accesses, so the function need not accept
float64. Masks, indices, branches and random numbers remain those of the eager run.
"""

from __future__ import annotations

import contextlib
import weakref
from typing import Any

import torch
from torch import Tensor

from uopc.lowering.compat.operators import OpOverload, get_schema
from uopc.lowering.compat.tensors import is_dense_tensor, pytree

from ...compat.dispatch import TorchDispatchMode
from ..trial.snapshot import overwrite_tensor


class Float64Shadow(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._shadows: weakref.WeakKeyDictionary[Any, dict[Any, Tensor]] = weakref.WeakKeyDictionary()

    def get_shadow(self, value: Any) -> Any:
        """Return the float64 shadow of `value` if it is a floating-point tensor, else `value` itself."""
        if not _is_float(value):
            return value
        storage = value.untyped_storage()
        shadows = self._shadows.setdefault(storage, {})
        key = value.dtype, storage.nbytes()
        if key not in shadows:
            shadows[key] = value.new_empty(0).set_(storage).to(torch.float64, copy=True)
        return shadows[key].as_strided(value.shape, value.stride(), value.storage_offset())

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(operator, OpOverload) or operator.is_view or torch.Tag.inplace_view in operator.tags:
            return operator(*args, **kwargs)
        wide_result = None
        if torch.Tag.nondeterministic_seeded not in operator.tags and pytree.tree_any(_is_float, (args, kwargs)):
            wide_args, wide_kwargs = pytree.tree_map(self._widen_argument, (args, kwargs))
            with contextlib.suppress(RuntimeError, TypeError, ValueError):  # The operator may not support float64.
                wide_result = operator(*wide_args, **wide_kwargs)
                wide_result = () if wide_result is None else wide_result
        result = operator(*args, **kwargs)
        if wide_result is None:
            pairs = [(tensor, tensor) for tensor in _get_mutated_arguments(operator, args, kwargs)]
        else:
            pairs = list(zip(pytree.tree_leaves(result), pytree.tree_leaves(wide_result), strict=False))
        for tensor, value in pairs:
            if _is_float(tensor) and _is_float(value) and tensor.shape == value.shape:
                overwrite_tensor(self.get_shadow(tensor), value)
        return result

    def _widen_argument(self, argument: Any) -> Any:
        if isinstance(argument, Tensor):
            # The clone keeps an in-place operator from mutating an integer tensor twice.
            return self.get_shadow(argument) if _is_float(argument) else argument.clone()
        return torch.float64 if isinstance(argument, torch.dtype) and argument.is_floating_point else argument


def _is_float(value: Any) -> bool:
    return is_dense_tensor(value) and value.is_floating_point() and not value.is_meta


def _get_mutated_arguments(operator: OpOverload, args: Any, kwargs: Any) -> list[Any]:
    formals = get_schema(operator).arguments
    arguments = {formal.name: actual for formal, actual in zip(formals, args, strict=False)} | kwargs
    mutated_names = [formal.name for formal in formals if formal.alias_info and formal.alias_info.is_write]
    return pytree.tree_leaves([arguments.get(name) for name in mutated_names])
