"""The entry point that `torch.compile` calls. AOTAutograd traces Dynamo's graph to aten graphs for the compiler."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import json
import pickle
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule

from uopc.codegen.toolchain import cache
from uopc.lowering.compat.call_corrections import reads_strides
from uopc.lowering.passes.decompositions import get_decomposition_table
from uopc.lowering.passes.random_ops import eliminate_dead_code

from .caching.graphs import apply_torch_cache_config, compile_or_restore
from .caching.keys import compute_aten_key, compute_dynamo_key
from .caching.training import RESTORER, CompiledGraph, is_torch_cache_trusted
from .calling import wrappers
from .calling.backward import AbsentIndices, BoxedFunction, LazyBackward, get_tangent_indices
from .calling.builder import Compiler, Forward, FunctionBuilder
from .calling.precision import get_bfloat16_operators
from .calling.recurrence import find_recurrent_calls
from .calling.wrappers import GraphMetadata, RuntimeChecks
from .compat.aot_autograd import pickle_runtime, run_aot_autograd
from .compat.aot_compile import enter_aot_compile
from .compat.autograd_function import patch_autograd_function
from .compat.caching_precompile import record_backend_artifact, take_backend_id
from .compat.floats import clear_float_specializations, specialize_floats
from .compat.guards import get_shape_guards, install_guards, serialize_new_guards
from .compat.profiler import disable_profiler_range
from .compat.runtime_wrappers import (
    get_dynamic_outputs,
    get_mutated_input_indices,
    get_parameter_indices,
    is_directly_callable,
    patch_detached_outputs,
    simplify_wrappers,
)
from .compat.serialization import pickle_graph, unpickle_graph
from .compiler import CompileError, get_graph_devices, log, partition_joint_graph, prepare_dynamo_graph
from .options import Options
from .precompiled import Precompiled, PrecompiledArtifact, PrecompiledState, TracedGraph
from .process import pause_garbage_collector
from .progress import show_progress
from .runtime import cpu_blocks

__all__ = ["Compiler", "backend", "capture_graph"]


@pause_garbage_collector()
@show_progress("tracing")
def backend(
    graph: GraphModule,
    inputs: Sequence[Any],
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
    name: str | None = None,  # `torch.compile` forwards its own `name` argument.
) -> Forward:
    """Compile Dynamo's `graph`. A cached inference graph that needs no AOTAutograd wrapper is not traced again."""
    parsed_options = Options.parse_arguments(mode, options)
    disable_profiler_range()
    with cache.use_scope(apply_torch_cache_config()), enter_aot_compile() as is_aot_compile:
        specialize_floats(graph)
        backend_id = take_backend_id(graph)
        if is_aot_compile or (backend_id and cache.scope.is_enabled):
            try:
                return _precompile_graph(graph, inputs, parsed_options, None if is_aot_compile else backend_id)
            except pickle.PicklingError as error:
                if is_aot_compile:
                    raise CompileError(f"uopc cannot compile this function ahead of time: {error}") from error
                log.info("caching_precompile cannot save this graph, so every process traces it: %s", error)
        bfloat16_operators = get_bfloat16_operators(parsed_options)
        must_trace = reads_strides() or bfloat16_operators or (parsed_options.freezing and not _needs_gradients(inputs))
        key = None if must_trace else compute_dynamo_key(graph, inputs, parsed_options)
        builder = FunctionBuilder(parsed_options, compile_or_restore, key is not None, bfloat16_operators)
        if key and (restored := _restore_inference(key, graph, inputs, builder)):
            return restored
        guard_count = len(get_shape_guards(inputs))
        graph_capture = _Capture(inputs, builder, key)
        function = graph_capture.compile_graph(graph)
        if key and graph_capture.is_direct and graph_capture.forward_key:
            guards = serialize_new_guards(inputs, guard_count)
            if guards is not None:
                cache.write_content(
                    key, json.dumps([graph_capture.forward_key, graph_capture.metadata, guards]).encode()
                )
        return function


def _reset_state() -> None:
    cpu_blocks.release_blocks()
    clear_float_specializations()


backend.reset = _reset_state  # type: ignore[attr-defined]  # `torch.compiler.reset()` calls it.


def capture_graph(graph: GraphModule, inputs: Sequence[Any], options: Options, compiler: Compiler) -> Forward:
    """Compile `graph` as `backend` does, but with `compiler` for the aten graphs and without the graph cache."""
    apply_torch_cache_config()
    specialize_floats(graph)
    return _Capture(inputs, FunctionBuilder(options, compiler, False, get_bfloat16_operators(options))).compile_graph(
        graph
    )


def _precompile_graph(graph: GraphModule, inputs: Sequence[Any], options: Options, backend_id: str | None) -> Forward:
    """Compile `graph` to a serialisable function: for `caching_precompile` under `backend_id`, or for `aot_compile`."""
    function = _SerializableCapture(inputs, FunctionBuilder(options, compile_or_restore, True)).compile_graph(graph)
    forward = function.load_forward(is_aot_compile=backend_id is None)
    if backend_id is None:
        return function
    record_backend_artifact(PrecompiledArtifact(backend_id, function))
    return forward


def _needs_gradients(inputs: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and any(getattr(value, "requires_grad", False) for value in inputs)


def _restore_inference(key: str, graph: GraphModule, inputs: Sequence[Any], builder: FunctionBuilder) -> Forward | None:
    """Return the function that is cached under the Dynamo graph's `key`, or None on a miss or a failed guard."""
    if (content := cache.read_content(key)) is None:
        return None
    forward_key, fields, guards = json.loads(content)
    forward, metadata = builder.restore_function(forward_key, "inference"), GraphMetadata(*fields)
    if forward is None or not install_guards(inputs, guards):
        return None
    checks = RuntimeChecks.from_graph(graph, inputs, metadata, False)
    return wrappers.add_runtime_checks(wrappers.wrap_inference(forward, metadata), graph.forward, checks)


class _BackwardRecord(NamedTuple):
    graph_key: str  # The cache key of the pickled graph, from which later variants are compiled.
    tangent_indices: list[list[int]]
    devices: Collection[torch.device]


@dataclass
class _Capture:
    """The state of one run of AOTAutograd on a Dynamo graph."""

    inputs: Sequence[Any]
    builder: FunctionBuilder
    graph_key: str | None = None  # The cache key of Dynamo's graph.
    metadata: GraphMetadata = field(default_factory=GraphMetadata)
    compiled_forward: Forward | None = None  # Of the inference graph or the training forward.
    forward_key: str | None = None
    is_direct: bool = False  # Whether the graph is called without AOTAutograd's wrappers.
    needs_gradients: bool = False
    records_artifacts: bool = field(default_factory=lambda: cache.scope.store is not None)

    def compile_graph(self, graph: GraphModule) -> Forward:
        is_cacheable = self.graph_key and _needs_gradients(self.inputs) and is_torch_cache_trusted()
        cache_tag = cache.compute_digest(self.graph_key, cache.scope.tag) if is_cacheable else None
        forward, autograd_function, checks = self._trace_graph(graph, cache_tag, is_serializable=False)
        if autograd_function is not None:
            patch_autograd_function(autograd_function)
            forward = wrappers.wrap_training(forward, self.metadata, checks)
        elif self.is_direct and self.compiled_forward:
            forward = wrappers.wrap_inference(self.compiled_forward, self.metadata)
        return wrappers.add_runtime_checks(forward, graph.forward, checks)

    def _trace_graph(
        self, graph: GraphModule, cache_tag: str | None, is_serializable: bool
    ) -> tuple[Forward, Any, RuntimeChecks]:
        """Return AOTAutograd's wrapped function, its autograd function or None, and the run-time checks."""
        self.needs_gradients = _needs_gradients(self.inputs)  # AOTAutograd disables grad mode around its compilers.
        compilers = {role: functools.partial(self._compile_forward, role) for role in ("inference", "forward")}
        context = contextvars.copy_context()
        context.run(RESTORER.set, self._restore_code)
        with prepare_dynamo_graph(graph, find_recurrent_calls(graph)):
            wrapped, autograd_function = context.run(
                run_aot_autograd,
                graph,
                self.inputs,
                {**compilers, "backward": self._defer_backward},
                cache_tag,
                is_serializable,
                partition_fn=self._partition_graph,
                decompositions=get_decomposition_table(),
                keep_inference_input_mutations=True,
            )
        inputs, self.inputs = self.inputs, ()  # The lazily compiled backward holds `self`, and must not retain these.
        return (
            wrapped,
            autograd_function,
            RuntimeChecks.from_graph(graph, inputs, self.metadata, autograd_function is not None),
        )

    def _partition_graph(self, joint: GraphModule, *args: Any, **options: Any) -> tuple[GraphModule, GraphModule]:
        settings = self.builder.read_settings(get_graph_devices(joint))
        result = partition_joint_graph(joint, settings, *args, **options)
        self.metadata = GraphMetadata(detached_inputs=result.constant_inputs, saved_aliases=result.borrowed)
        return result.forward, result.backward

    def _compile_forward(self, role: str, graph: GraphModule) -> CompiledGraph:
        simplify_wrappers()
        patch_detached_outputs()
        self.metadata = self.metadata._replace(mutated_inputs=get_mutated_input_indices(self.inputs))
        eliminate_dead_code(graph.graph)
        if not self.needs_gradients and role == "inference" and is_directly_callable(self.inputs, graph):
            self.is_direct = True
            self.metadata = self.metadata._replace(dynamic_outputs=get_dynamic_outputs())
        is_frozen = role == "inference" and self.builder.options.freezing
        frozen_indices = get_parameter_indices(graph, self.inputs) if is_frozen else None
        return self._build_code(role, graph, frozen_indices)

    def _build_code(self, role: str, graph: GraphModule, frozen_indices: Collection[int] | None) -> CompiledGraph:
        self.compiled_forward, self.forward_key = self.builder.build_function(graph, role, frozen_indices)
        record = self.forward_key and (self.forward_key, self.metadata)
        return CompiledGraph(role, wrappers.wrap_boxed(self.compiled_forward, self.metadata), record)

    def _defer_backward(self, graph: GraphModule) -> CompiledGraph:
        """Return code that compiles the backward `graph` at its first call."""
        record, tangent_indices = None, get_tangent_indices(graph)
        settings = self.builder.read_settings(get_graph_devices(graph))
        if self.graph_key and (key := compute_aten_key(graph, self.builder.options, settings, "traced backward")):
            with contextlib.suppress(pickle.PicklingError):
                cache.get_or_build(key, lambda: pickle_graph(graph))
            record = _BackwardRecord(key, tangent_indices, sorted(get_graph_devices(graph), key=str))
        backward = LazyBackward(lambda: graph, tangent_indices, functools.partial(self._compile_backward, record))
        return CompiledGraph("backward", backward, record)

    def _restore_code(self, role: str, record: Any) -> BoxedFunction | None:
        if role != "backward":
            key, metadata = record
            if (forward := self.builder.restore_function(key, role)) is None:
                return None
            self.metadata = metadata
            return wrappers.wrap_boxed(forward, metadata)
        if (content := cache.read_content(record.graph_key)) is None:
            return None
        get_graph = functools.cache(lambda: unpickle_graph(content))
        return LazyBackward(get_graph, record.tangent_indices, functools.partial(self._compile_backward, record))

    @pause_garbage_collector()
    def _compile_backward(
        self, record: _BackwardRecord | None, absent_indices: AbsentIndices, get_graph: Callable[[], GraphModule]
    ) -> BoxedFunction:
        scope = apply_torch_cache_config()
        with cache.use_scope(scope if self.records_artifacts else cache.scope):
            alias_key = None
            if record:
                alias_key = cache.compute_digest(
                    record.graph_key, absent_indices, self.builder.read_settings(record.devices)
                )
            return self.builder.restore_or_build(
                alias_key, "backward", lambda: self.builder.build_function(get_graph(), "backward")
            )


@dataclass
class _SerializableCapture(_Capture):
    """A capture whose tracing only records the graphs, so that this process runs what another would load."""

    graphs: dict[str, TracedGraph] = field(default_factory=dict)

    def compile_graph(self, graph: GraphModule) -> Precompiled:
        wrapped, _, checks = self._trace_graph(graph, None, is_serializable=True)
        runtime = None if self.is_direct else pickle_runtime(wrapped)
        dynamo_graph = None
        with contextlib.suppress(pickle.PicklingError):
            dynamo_graph = pickle_graph(graph)
        options, tag = self.builder.options, cache.scope.tag
        contents = PrecompiledState(options, self.graphs, runtime, self.metadata, checks, dynamo_graph, tag)
        return Precompiled(contents, graph.forward)

    def _build_code(self, role: str, graph: GraphModule, frozen_indices: Collection[int] | None) -> CompiledGraph:
        self.graphs[role] = TracedGraph.from_graph(graph, frozen_indices)
        return CompiledGraph(role, None, role)

    def _defer_backward(self, graph: GraphModule) -> CompiledGraph:
        return self._build_code("backward", graph, None)
