"""Torch's precision flags, which let float32 matmuls and convolutions on a CPU round their operands to bfloat16.

Dynamo guards only some of these flags. A graph that was compiled with rounding therefore reads them at each call, and
is recompiled in full precision once they are off. A graph that was compiled without rounding stays in full precision.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule

from uopc.lowering.plan import MAY_ROUND

from .. import devices
from ..options import Options

Forward = Callable[..., Any]
_OPERATOR_KINDS = ("matmul", "conv")


def get_bfloat16_operators(options: Options) -> tuple[str, ...]:
    """Return the operator kinds that the flags allow to round, if the CPU has a bfloat16 dot product."""
    kinds = _get_bfloat16_kinds(_OPERATOR_KINDS)
    target = devices.get_device_target(torch.device("cpu"), options) if kinds else None
    return kinds if target and target.machine.has_bfloat16_dot else ()


def _get_bfloat16_kinds(kinds: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(kind for kind in kinds if getattr(torch.backends.mkldnn, kind).fp32_precision == "bf16")


def build_precision_dispatcher(
    graph: GraphModule, kinds: tuple[str, ...], compile_function: Callable[[GraphModule], Forward]
) -> Forward:
    """Return a function that runs the variant of `graph` for the current precision flags of `kinds`."""

    @functools.cache
    def compile_variant(enabled_kinds: tuple[str, ...]) -> Forward:
        annotated_graph = copy.copy(graph)
        annotated_graph.meta = {**graph.meta, MAY_ROUND: enabled_kinds}
        return compile_function(annotated_graph)

    compile_variant(_get_bfloat16_kinds(kinds))
    return lambda *values: compile_variant(_get_bfloat16_kinds(kinds))(*values)
