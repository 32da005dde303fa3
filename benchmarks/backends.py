"""The backends to benchmark: uopc, and the peers that `--peers` can name."""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

import torch

from benchmarks import runtimes
from benchmarks.case import Function

BASELINES = ("eager", "inductor")  # A row's ratio is against the faster of these.


@dataclass(frozen=True)
class Backend:
    name: str
    backend: str | None = None  # For `torch.compile`. With neither a backend nor a runtime, eager.
    settings: dict[str, Any] = field(default_factory=dict)
    runtime: Callable[[Function], Function] | None = None
    compile_context: Callable[[], AbstractContextManager[Any]] = nullcontext

    def compile_function(self, function: Function, dynamic: bool | None) -> Function:
        if self.runtime:
            return self.runtime(function)
        if self.backend:
            settings = {"dynamic": dynamic} | self.settings
            return torch.compile(_copy_code_object(function), backend=self.backend, **settings)
        return function


def _copy_code_object(function: Function) -> Function:
    """Return `function` with a code object of its own.

    Dynamo caches compiled code on the code object, and backends that share one pay microseconds per lookup.
    """
    if inspect.ismethod(function):
        return function  # A whole model's `forward`, whose signature its callers read.
    is_user_function = inspect.isfunction(function) and not function.__module__.startswith("torch")
    python_function = function if is_user_function else lambda *inputs: function(*inputs)
    return FunctionType(
        python_function.__code__.replace(),
        python_function.__globals__,
        None,
        python_function.__defaults__,
        python_function.__closure__,
    )


def _enable_freezing() -> AbstractContextManager[Any]:
    # Dynamo reads this flag while tracing, before any `options=` apply.
    import torch._inductor.config as inductor_config

    return inductor_config.patch(freezing=True)


PEERS = {
    peer.name: peer
    for peer in (
        Backend("eager"),
        Backend("inductor", "inductor"),
        Backend("freezing", "inductor", {"options": {"freezing": True}}, compile_context=_enable_freezing),
        Backend("max-autotune", "inductor", {"mode": "max-autotune"}, compile_context=_enable_freezing),  # Frozen too.
        Backend("reduce-overhead", "inductor", {"mode": "reduce-overhead"}),
        Backend("onnxruntime", runtime=runtimes.compile_with_onnxruntime),
        Backend("openvino", runtime=runtimes.compile_with_openvino),
        Backend("zentorch", runtime=runtimes.compile_with_zentorch),
        Backend("dynamo", "eager"),  # An empty backend: the minimum overhead of a call through `torch.compile`.
        Backend("uopc-default", "uopc", {"dynamic": False}),  # Shows what --dynamic, --mode or --options change.
    )
}
