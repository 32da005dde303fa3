"""Preserves the strides of mutated tensors during tracing.

Functionalization replaces `y.index_add_(...)` with `y = y.index_add(...)`, so `y` and every alias of `y` take the
strides of the out-of-place result. In eager, a mutation never changes strides.
"""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from ..passes.strides import get_significant_strides, is_expanded
from .patching import replace_attributes
from .symbolic import get_expression
from .tensors import is_dense_tensor

aten = torch.ops.aten


def preserve_mutated_strides() -> contextlib.AbstractContextManager[None]:
    """Return a context in which traced mutations keep the dimension order of the tensors that they write."""
    original_dispatch: Any = FunctionalTensorMode.__torch_dispatch__

    def dispatch_operator(mode: Any, operator: Any, tensor_types: Any, args: Any = (), kwargs: Any = None) -> Any:
        mutated_tensors = _get_mutated_tensors(operator, args, kwargs or {})
        with _MutationInterceptor(operator, mutated_tensors) if mutated_tensors else contextlib.nullcontext():
            return original_dispatch(mode, operator, tensor_types, args, kwargs)

    return replace_attributes(FunctionalTensorMode, __torch_dispatch__=dispatch_operator)


def _get_mutated_tensors(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """Return the functional tensors whose data an aten `operator` writes, in schema order."""
    if not isinstance(operator, OpOverload) or operator.namespace != "aten" or not operator._schema.is_mutable:
        return []
    if torch.Tag.inplace_view in operator.tags:
        return []
    tensors = pytree.tree_leaves(
        [
            args[index] if index < len(args) else kwargs.get(parameter.name)
            for index, parameter in enumerate(operator._schema.arguments)
            if parameter.alias_info is not None and parameter.alias_info.is_write
        ]
    )
    return tensors if all(isinstance(tensor, FunctionalTensor) for tensor in tensors) else []


class _MutationInterceptor(TorchDispatchMode):
    """Corrects the results of the out-of-place operator that functionalization calls for one mutating operator."""

    def __init__(self, operator: Any, mutated_tensors: Sequence[Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call, unused-ignore]
        base_name = operator.overloadpacket.__name__.strip("_")
        self._functional_names = base_name, f"{base_name}_functional"
        self._mutated_tensors = mutated_tensors

    def __torch_dispatch__(self, operator: Any, tensor_types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs or {}))
        if operator.overloadpacket.__name__.strip("_") not in self._functional_names or operator._schema.is_mutable:
            return result
        values, structure = pytree.tree_flatten(result)
        # The new values of the mutated tensors are the last results.
        for index, tensor in zip(reversed(range(len(values))), reversed(self._mutated_tensors), strict=False):
            values[index] = _restore_dimension_order(torch._from_functional_tensor(tensor.elem), values[index])
        return pytree.tree_unflatten(values, structure)


def _restore_dimension_order(old_value: Tensor, new_value: Tensor) -> Tensor:
    """Return `new_value` with the dimension order of `old_value`."""
    if not is_dense_tensor(old_value) or not is_dense_tensor(new_value) or is_expanded(old_value):
        return new_value
    is_resized = list(map(get_expression, old_value.shape)) != list(map(get_expression, new_value.shape))
    if is_resized or _get_dimension_order(old_value) == _get_dimension_order(new_value):
        return new_value
    # Unlike a clone, a full-range slice_scatter still lets `updates.py` turn the mutation into a write in place.
    result: Tensor = aten.slice_scatter.default(old_value, new_value.to(old_value.dtype))
    return result


def _get_dimension_order(x: Tensor) -> list[int]:
    """Return the permutation that sorts the non-singleton dimensions of `x` by stride."""
    strides = get_significant_strides(x)
    return sorted(range(len(strides)), key=strides.__getitem__)
