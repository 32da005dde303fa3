"""Runs AOTAutograd with uopc's configuration, and serialises the wrappers that it returns."""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.aot_compile_types import BundledAOTAutogradSerializableCallable
from torch._dynamo.backends.common import aot_autograd
from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCache, BypassAOTAutogradCache
from torch._functorch._aot_autograd.schemas import SerializableAOTDispatchCompiler
from torch._inductor.output_code import OutputCode

from uopc.lowering.compat.patching import replace_attributes

from .aot_analysis import skip_analysis_if_pure

__all__ = ["BypassAOTAutogradCache", "OutputCode"]


def run_aot_autograd(
    graph: torch.fx.GraphModule,
    inputs: Sequence[Any],
    compilers: Mapping[str, Callable[[torch.fx.GraphModule], Any]],
    cache_tag: str | None,
    is_serializable: bool,
    **aot_arguments: Any,
) -> tuple[Callable[..., Any], Any]:
    """Run AOTAutograd, and return its wrapped function and the autograd function that it created, if any.

    AOTAutograd uses its disk cache only if `cache_tag` is not None. Its own key omits the backend.
    If `is_serializable`, the wrapped function can be passed to `pickle_runtime`.
    """

    def wrap_compiler(role: str) -> Any:
        return SerializableAOTDispatchCompiler(OutputCode, lambda aten_graph, _: compilers[role](aten_graph))

    config: Any = torch._functorch.config
    overrides: dict[str, Any] = {
        "bundled_autograd_cache": True,
        "enable_autograd_cache": is_serializable or (config.enable_autograd_cache and cache_tag is not None),
        "bypass_autograd_cache_key": is_serializable,
        "enable_remote_autograd_cache": False,
        "force_non_lazy_backward_lowering": True,
    }
    # By default the backward is traced under the forward's autocast. In eager, autocast does not apply to it.
    if config.backward_pass_autocast == "same_as_forward":
        overrides["backward_pass_autocast"] = "off"
    if not graph.graph.find_nodes(op="call_function", target=torch.autograd.grad):
        # This pass is for graphs that contain their backward. Elsewhere torch 2.16 rejects dropout in a checkpoint.
        overrides["remat_using_tags_for_fwd_loss_bwd_graph"] = False
    existing_functions = set(torch.autograd.Function.__subclasses__())
    with (
        config.patch(overrides),
        torch.compiler.config.patch(cache_key_tag=cache_tag or "uopc"),  # type: ignore[attr-defined]
        # AOTAutograd can serialise its wrappers only after a miss in its cache, so such an entry is never stored.
        replace_attributes(AOTAutogradCache, save=lambda *_, **__: None)
        if is_serializable
        else contextlib.nullcontext(),
        # Without this, dead code elimination removes unused random operators, which changes the RNG stream.
        torch._inductor.config.patch(fallback_random=True),
    ):
        roles = {"inference_compiler": "inference", "fw_compiler": "forward", "bw_compiler": "backward"}
        compile_graph = aot_autograd(**{name: wrap_compiler(role) for name, role in roles.items()}, **aot_arguments)
        function = skip_analysis_if_pure(graph, lambda: compile_graph(graph, inputs))
    return function, _find_new_autograd_function(existing_functions)


def _find_new_autograd_function(existing_functions: set[Any]) -> Any:
    new_functions = (
        function
        for function in reversed(torch.autograd.Function.__subclasses__())
        if function not in existing_functions
    )
    return next((function for function in new_functions if hasattr(function, "compiled_fw")), None)


def pickle_runtime(wrapped: Callable[..., Any]) -> bytes:
    """Serialise the wrappers that `run_aot_autograd` returned."""
    try:
        return BundledAOTAutogradSerializableCallable.serialize_compile_artifacts(
            BundledAOTAutogradSerializableCallable(wrapped)
        )
    except Exception as error:
        raise pickle.PicklingError(f"torch cannot pickle its wrappers: {type(error).__name__}: {error}") from error


def unpickle_runtime(content: bytes) -> tuple[Callable[..., Any], Any]:
    """Deserialise the result of `pickle_runtime`, and return the same pair as `run_aot_autograd`."""
    existing_functions = set(torch.autograd.Function.__subclasses__())
    function = BundledAOTAutogradSerializableCallable.deserialize_compile_artifacts(content).compiled_fn
    return function, _find_new_autograd_function(existing_functions)
