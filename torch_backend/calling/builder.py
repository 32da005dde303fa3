"""Builds the function for an aten graph. It may dispatch to one compilation per size class or precision."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule

from uopc.codegen.toolchain import cache
from uopc.lowering.compat.tracing import disable_tracing, unset_fake_temporarily
from uopc.lowering.passes.hoist_constants import HoistedGraph, hoist_constants, is_in_int4_range
from uopc.lowering.settings import Settings
from uopc.lowering.size_classes import SizeClass, Symbols, attach_size_classes

from .. import devices
from ..caching.graphs import SymbolicGraph, restore_graph, store_symbolic_graph
from ..compat.serialization import unpickle_graph
from ..compiler import Compilation, get_graph_devices
from ..options import Options
from ..process import pause_garbage_collector
from ..runtime.gpu.replay import wrap_with_replay
from ..runtime.hoisting import cache_per_weights
from .control_flow import compile_bodies
from .precision import build_precision_dispatcher
from .size_classes import SizeClassDispatcher

Compiler = Callable[[GraphModule, Options, str], Compilation]
Forward = Callable[..., Any]


@dataclass(frozen=True)
class FunctionBuilder:
    options: Options
    compiler: Compiler
    # Whether graphs with symbolic sizes are cached, to compile further size classes later.
    caches_symbolic_graphs: bool
    bfloat16_operators: tuple[str, ...] = ()  # The operator kinds that may round float32 operands to bfloat16.
    is_aot_compile: bool = False  # Whether a backward is compiled for the traced sizes before its first call.

    def build_function(
        self, graph: GraphModule, role: str, frozen_indices: Collection[int] | None = None
    ) -> tuple[Forward, str | None]:
        """Return the function for `graph`, and its key for `restore_function` if a single key covers it.

        The inputs at `frozen_indices` are treated as constants.
        """
        if frozen_indices is not None:
            return self._build_frozen_function(hoist_constants(graph, frozen_indices), role), None
        if self.bfloat16_operators:
            return build_precision_dispatcher(
                graph, self.bfloat16_operators, make_deferrable(lambda variant: self._build_variant(variant, role)[0])
            ), None
        return self._build_variant(graph, role)

    def restore_function(self, key: str, role: str) -> Forward | None:
        """Return the function that is cached under `key`, or None on a miss."""
        with unset_fake_temporarily():
            restored = restore_graph(key, role)
        if isinstance(restored, SymbolicGraph):
            get_graph = functools.cache(functools.partial(unpickle_graph, restored.graph))
            return self._build_size_dispatcher(restored.symbols, get_graph, key, role).forward
        return self._get_forward(restored, role) if restored else None

    def restore_or_build(
        self, alias_key: str | None, role: str, build: Callable[[], tuple[Forward, str | None]]
    ) -> Forward:
        """Return the code that `alias_key` refers to. On a miss, call `build` and store its key under `alias_key`.

        An alias key identifies a graph without the cost of constructing it.
        """
        cached_key = cache.read_content(alias_key) if alias_key else None
        if cached_key and (forward := self.restore_function(cached_key.decode(), role)):
            return forward
        forward, key = build()
        if alias_key and key:
            cache.write_content(alias_key, key.encode())
        return forward

    def read_settings(self, graph_devices: Collection[torch.device]) -> Settings:
        return devices.read_settings(graph_devices, self.options)

    def _supports_size_classes(self, graph: GraphModule) -> bool:
        targets = (devices.get_device_target(device, self.options) for device in get_graph_devices(graph))
        return all(target and target.machine.supports_size_classes for target in targets)

    def _build_frozen_function(self, hoisted: HoistedGraph, role: str) -> Forward:
        """Return a function that runs the setup graph once for each set of weights, and the main graph at each call.

        With quantised weights the main graph is compiled during a call, whose values show which of them fit in int4.
        """
        compile_graph = make_deferrable(lambda graph: self.build_function(graph, role)[0])
        compile_main = functools.cache(lambda int4_indices: compile_graph(hoisted.specialize_main(int4_indices)))
        setup = compile_graph(hoisted.setup) if hoisted.setup else None
        int4_candidates = hoisted.find_int4_candidates()

        def run_setup(inputs: Sequence[Any]) -> tuple[Forward, Sequence[Any]]:
            main = compile_main(tuple(index for index in int4_candidates if is_in_int4_range(inputs[index])))
            return main, setup(*(inputs[index] for index in hoisted.frozen_indices)) if setup else ()

        get_setup_results = cache_per_weights(run_setup, hoisted.frozen_indices)

        def forward(*inputs: Any) -> Any:
            main, constants = get_setup_results(inputs)
            return main(*inputs, *constants)

        if int4_candidates:
            return forward
        main = compile_main(())  # Compile now, so that a failure is a compile error.
        return forward if setup else main

    def _build_variant(self, graph: GraphModule, role: str) -> tuple[Forward, str | None]:
        with unset_fake_temporarily():
            compile_bodies(graph, self._compile_body)
            symbols = Symbols.from_graph(graph.graph)
            if symbols.symbols and self._supports_size_classes(graph):
                key = store_symbolic_graph(graph, symbols, self.options, role) if self.caches_symbolic_graphs else None
                dispatcher = self._build_size_dispatcher(symbols, lambda: graph, key, role)
                if role != "backward" or self.is_aot_compile:  # Compile now, so that a failure is a compile error.
                    dispatcher.get_code(symbols.get_example_sizes(graph.graph))
                return dispatcher.forward, key
            return self._compile_graph(graph, role)

    def _compile_body(self, body: GraphModule) -> GraphModule:
        body = copy.copy(body)  # The forward and backward graphs may share the body.
        compile_bodies(body, self._compile_body)
        module = self.compiler(body, self.options, "body").module
        assert module is not None
        return module

    def _build_size_dispatcher(
        self, symbols: Symbols, get_graph: Callable[[], GraphModule], key: str | None, role: str
    ) -> SizeClassDispatcher:
        def compile_size_class(classes: Mapping[str, SizeClass]) -> Forward:
            alias_key = key and cache.compute_digest(key, classes, self.read_settings([torch.device("cpu")]))
            return self.restore_or_build(
                alias_key, role, lambda: self._compile_graph(attach_size_classes(get_graph(), classes), role)
            )

        return SizeClassDispatcher(symbols, make_deferrable(compile_size_class), is_boxed=role == "backward")

    def _compile_graph(self, graph: GraphModule, role: str) -> tuple[Forward, str | None]:
        compilation = self.compiler(graph, self.options, role)
        return self._get_forward(compilation, role), compilation.key

    def _get_forward(self, compilation: Compilation, role: str) -> Forward:
        assert compilation.module is not None
        forward = compilation.module.forward
        if self.options.cuda_graphs:
            return wrap_with_replay(forward, compilation.plan, compilation.targets, role)
        return forward


def make_deferrable[**P](compile_function: Callable[P, Forward]) -> Callable[P, Forward]:
    """Wrap `compile_function` so that it can run during a later call, under any modes and cache scope."""
    scope = cache.scope

    @pause_garbage_collector()
    def compile_deferred(*args: P.args, **kwargs: P.kwargs) -> Forward:
        with disable_tracing(), unset_fake_temporarily(), cache.use_scope(scope):
            return compile_function(*args, **kwargs)

    return compile_deferred
