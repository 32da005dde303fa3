"""The serialisable function that `torch.compile(...).aot_compile` returns, and that `caching_precompile` saves.

It holds the traced aten graphs and the cache entries that compiling them used. Code is looked up in those entries by
the usual cache keys, so on another processor every lookup misses and the graphs are recompiled.
"""

from __future__ import annotations

import contextvars
import functools
import hashlib
import json
import pickle
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from importlib import metadata
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule

from uopc.codegen.toolchain import cache

from .caching.graphs import apply_torch_cache_config, compile_or_restore
from .caching.stores import MemoryStore
from .caching.training import RESTORER
from .calling import recurrence, wrappers  # noqa: F401  # Saved graphs may name its operators.
from .calling.backward import AbsentIndices, LazyBackward, get_tangent_indices
from .calling.builder import Forward, FunctionBuilder, make_deferrable
from .calling.precision import get_bfloat16_operators
from .calling.wrappers import GraphMetadata, RuntimeChecks
from .compat.aot_autograd import unpickle_runtime
from .compat.aot_compile import SerializableCallable
from .compat.autograd_function import patch_autograd_function
from .compat.caching_precompile import BackendCacheArtifact, find_loading_arguments, reject_entry
from .compat.serialization import pickle_graph, unpickle_graph
from .compiler import CompileError, get_graph_devices
from .identity import compute_source_hash
from .options import Options
from .process import pause_garbage_collector


class TracedGraph(NamedTuple):
    """A pickled aten graph, with the metadata that looks up its code without the cost of unpickling."""

    pickled: bytes
    devices: Collection[torch.device]
    tangent_indices: list[list[int]]
    frozen_indices: Collection[int] | None  # The indices of the inputs to freeze.

    @staticmethod
    def from_graph(graph: GraphModule, parameters: Collection[int] | None = None) -> TracedGraph:
        subgraphs = (module.graph for module in graph.modules() if isinstance(module, GraphModule))
        if any(str(call.target).startswith("uopc.run_kernel") for subgraph in subgraphs for call in subgraph.nodes):
            raise pickle.PicklingError("a uopc.kernel has no name in another process; call it in a custom operator")
        return TracedGraph(pickle_graph(graph), get_graph_devices(graph), get_tangent_indices(graph), parameters)


@dataclass
class PrecompiledState:
    options: Options
    graphs: dict[str, TracedGraph]  # By role.
    runtime: bytes | None  # AOTAutograd's pickled wrappers, or None for an inference graph that is called directly.
    metadata: GraphMetadata
    checks: RuntimeChecks
    dynamo_graph: bytes | None  # Dynamo's graph, if it can be pickled.
    tag: str
    bundle: MemoryStore = field(default_factory=MemoryStore)
    # Maps a digest of role and settings to the code's cache key.
    code_keys: dict[str, str] = field(default_factory=dict)


class Precompiled(SerializableCallable):
    """Saved files refer to `deserialize_compile_artifacts` of this class by name, so every release must keep both."""

    def __init__(self, contents: PrecompiledState, eager: Forward | None = None) -> None:
        self._contents = contents
        self._eager = eager or _build_eager_fallback(contents.dynamo_graph)
        self._forward: Forward | None = None

    def __call__(self, *inputs: Any) -> Any:
        # The code depends on the thread count and torch's modes, which Dynamo's guards have verified only in a call.
        return (self._forward or self.load_forward())(*inputs)

    @pause_garbage_collector()
    def load_forward(self, is_aot_compile: bool = False) -> Forward:
        if self._forward is None:
            contents = self._contents
            builder = FunctionBuilder(
                contents.options, compile_or_restore, True, get_bfloat16_operators(contents.options), is_aot_compile
            )
            with cache.use_scope(apply_torch_cache_config()._replace(tag=contents.tag, store=contents.bundle)):
                forward = contextvars.copy_context().run(self._build_forward, builder)
            self._forward = wrappers.add_runtime_checks(forward, self._eager, contents.checks)
        return self._forward

    def _build_forward(self, builder: FunctionBuilder) -> Forward:
        contents, load_code = self._contents, make_deferrable(functools.partial(self._load_code, builder))
        graphs = {
            role: functools.cache(functools.partial(unpickle_graph, traced.pickled))
            for role, traced in contents.graphs.items()
        }
        forward_role = "inference" if "inference" in graphs else "forward"
        forward = load_code(forward_role, (), graphs[forward_role])
        if contents.runtime is None:
            return wrappers.wrap_inference(forward, contents.metadata)
        functions = {forward_role: wrappers.wrap_boxed(forward, contents.metadata)}
        if traced := contents.graphs.get("backward"):
            backward = LazyBackward(
                graphs["backward"], traced.tangent_indices, functools.partial(load_code, "backward")
            )
            functions["backward"] = backward
            if builder.is_aot_compile:
                backward.get_variant(())
        RESTORER.set(lambda role, _: functions[role])
        wrapped, autograd_function = unpickle_runtime(contents.runtime)
        if autograd_function is None:
            return wrapped
        patch_autograd_function(autograd_function)
        return wrappers.wrap_training(wrapped, contents.metadata, contents.checks)

    def _load_code(
        self, builder: FunctionBuilder, role: str, absent_indices: AbsentIndices, get_graph: Callable[[], GraphModule]
    ) -> Forward:
        """Restore the code of the graph for `role`, or compile it and record its key."""
        traced, keys = self._contents.graphs[role], self._contents.code_keys
        alias_key = cache.compute_digest(role, builder.bfloat16_operators, builder.read_settings(traced.devices))
        # A backward with absent tangents is always pruned again, since that also finds the gradients that mean None.
        if not absent_indices and alias_key in keys and (forward := builder.restore_function(keys[alias_key], role)):
            return forward
        forward, key = builder.build_function(get_graph(), role, traced.frozen_indices)
        if key and not absent_indices:
            keys[alias_key] = key
        return forward

    @classmethod
    @pause_garbage_collector()  # Its lock keeps a concurrent compilation from adding entries during pickling.
    def serialize_compile_artifacts(cls, fn: Precompiled) -> bytes:
        body = pickle.dumps(fn._contents)
        return json.dumps({**_get_build_info(), "checksum": hashlib.sha256(body).hexdigest()}).encode() + b"\n" + body

    @classmethod
    def deserialize_compile_artifacts(cls, data: bytes) -> Precompiled:
        line, _, body = data.partition(b"\n")
        try:
            header = json.loads(line)
        except ValueError:
            header = {}
        if header.pop("checksum", None) != hashlib.sha256(body).hexdigest():
            raise CompileError("this precompiled function is damaged: run aot_compile again")
        if header != _get_build_info():
            saved, current = _format_build_info(header), _format_build_info(_get_build_info())
            raise CompileError(f"this function was compiled by {saved}, and this is {current}: run aot_compile again")
        return cls(pickle.loads(body))


class PrecompiledArtifact(BackendCacheArtifact[Precompiled]):
    """The part of a `caching_precompile` entry that replaces the backend. Its `content` is a `Precompiled`."""

    def after_deserialization(self) -> Precompiled:
        function: Precompiled = self.content
        return function

    def __deepcopy__(self, _: object) -> PrecompiledArtifact:
        return self  # Torch copies an artifact at once, but the saved one must also have the code of later calls.

    def __reduce__(self) -> tuple[Any, ...]:
        return load_artifact, (self.key, Precompiled.serialize_compile_artifacts(self.content))


def load_artifact(key: str, data: bytes) -> PrecompiledArtifact:
    """Unpickle an artifact, or reject its entry if that is stale. Saved entries refer to this function by name."""
    arguments, scope = find_loading_arguments(), apply_torch_cache_config()
    try:
        function = Precompiled.deserialize_compile_artifacts(data)
    except CompileError:
        reject_entry("it is damaged, or from another release of uopc or torch")
    contents = function._contents
    if not scope.is_enabled or scope.tag != contents.tag:
        reject_entry("force_disable_caches is set, or cache_key_tag differs")
    if arguments is not None and contents.options != Options.parse_arguments(
        arguments.get("mode"), arguments.get("options")
    ):
        reject_entry(f"it was compiled with {contents.options}")
    return PrecompiledArtifact(key, function)


def _get_build_info() -> dict[str, str]:
    return {"uopc": metadata.version("uopc"), "build": compute_source_hash()[:16], "torch": str(torch.__version__)}


def _format_build_info(build_info: dict[str, str]) -> str:
    return ", ".join(f"{name} {value}" for name, value in build_info.items())


def _build_eager_fallback(pickled: bytes | None) -> Forward:
    """Return a function that runs the `pickled` Dynamo graph eagerly, unpickling it at the first call."""
    load_graph = functools.cache(unpickle_graph)

    def run_eagerly(*inputs: Any) -> Any:
        if pickled is None:
            raise CompileError(
                "this call has dual tensors, or writes to inputs in a way that was not traced, so it must run eagerly; "
                "but torch could not save the function's graph for that"
            )
        return load_graph(pickled).forward(*inputs)

    return run_eagerly
