"""What a cached graph depends on: the global state of tracing, and Dynamo's shape guards."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch._guards import TracingContext
from torch.fx.experimental import _config

from .autograd import has_saved_tensor_hooks

_shape_config: Any = _config


def read_tracing_state() -> object | None:
    """Return the global settings that affect how a Dynamo graph is traced, or None while a mode or transform is on."""
    context = TracingContext.try_get()
    if context is None or context.fakify_first_call or torch._C._len_torch_function_stack():
        return None
    if torch._C._are_functorch_transforms_active() or torch._C._len_torch_dispatch_stack() or has_saved_tensor_hooks():
        return None
    backends: Any = torch.backends
    cuda = backends.cuda
    attention = cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.math_sdp_enabled()
    return (
        torch._C._dynamo.guards.GlobalStateGuard().__getstate__(),
        torch._functorch.config.save_config_portable(),
        _shape_config.save_config_portable(),
        os.environ.get("TORCH_LINEAR_FLATTEN_3D"),
        (*attention, cuda.cudnn_sdp_enabled(), torch._C._get_sdp_priority_order()),
        (cuda.fp16_bf16_reduction_math_sdp_allowed(), torch.is_inference_mode_enabled()),
        sys.float_info.min / 2 == 0,  # Flushing of denormals affects the constants that tracing folds.
        (backends.mkldnn.enabled, backends.cudnn.enabled, backends.opt_einsum.enabled, backends.opt_einsum.strategy),
        # These select the convolution backend, and with it the strides of the result.
        (torch._C._get_nnpack_enabled(), backends.cudnn.benchmark, backends.cudnn.deterministic),
    )


def _get_shape_environment(inputs: Sequence[Any]) -> tuple[Any, list[torch.SymInt]]:
    sizes = [value for value in inputs if isinstance(value, torch.SymInt)]
    return sizes[0].node.shape_env if sizes else None, sizes


def get_shape_guards(inputs: Sequence[Any]) -> list[str]:
    """Return the current guards on the symbolic sizes among `inputs`."""
    shape_env, _ = _get_shape_environment(inputs)
    return [str(guard.expr) for guard in shape_env.guards] if shape_env else []


def serialize_new_guards(inputs: Sequence[Any], guard_count: int) -> str | None:
    """Return a Python expression for the guards after the first `guard_count`.

    Return None if they use a symbol that is not among `inputs`.
    """
    shape_env, sizes = _get_shape_environment(inputs)
    if shape_env is None or len(shape_env.guards) == guard_count:
        return "True"
    new_guards, symbols = shape_env.guards[guard_count:], {size.node._expr for size in sizes}
    if not all(guard.expr.free_symbols <= symbols for guard in new_guards):
        return None
    return str(shape_env.produce_guards_expression(sizes, guards=new_guards) or "True")


def install_guards(inputs: Sequence[Any], guards: str) -> bool:
    """Evaluate the result of `serialize_new_guards` and install it in Dynamo, as tracing the graph again would."""
    shape_env, sizes = _get_shape_environment(inputs)
    return shape_env is None or bool(shape_env.evaluate_guards_expression(guards, sizes))
