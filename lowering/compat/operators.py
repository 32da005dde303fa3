"""Operator types, schemas and operators that torch exposes only under private names."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch._decomp import get_decompositions
from torch._higher_order_ops import auto_functionalize
from torch._higher_order_ops.flex_attention import flex_attention as FLEX_ATTENTION
from torch._higher_order_ops.flex_attention import flex_attention_backward as FLEX_ATTENTION_BACKWARD
from torch._inductor.inductor_prims import fma as fused_multiply_add
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket

__all__ = [
    "FLEX_ATTENTION",
    "FLEX_ATTENTION_BACKWARD",
    "HigherOrderOperator",
    "OpOverload",
    "OpOverloadPacket",
    "fused_multiply_add",
    "get_decompositions",
]

native_pad = torch._C._nn.pad  # The target of `F.pad` in Dynamo's graph.
AUTO_FUNCTIONALIZED = auto_functionalize.auto_functionalized_v2  # Runs an operator on copies of the tensors it mutates.


def call_auto_functionalized(operator: Any, copied_indices: Sequence[int], /, **arguments: Any) -> Any:
    """Call `operator` as `AUTO_FUNCTIONALIZED` does, but copy only the entries `copied_indices` of `_all_bases`."""
    return auto_functionalize.auto_functionalized_v2_dense(operator, tuple(copied_indices), **arguments)


def get_schema(operator: OpOverload) -> Any:
    return operator._schema
