"""Serialises a graph's plan and machine code, and restores a module from them."""

from __future__ import annotations

import dataclasses
import functools
import io
import pickle
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule

from uopc.codegen import ir
from uopc.codegen.toolchain import cache
from uopc.lowering.compat.operators import OpOverload
from uopc.lowering.plan import Call, Kernel, LaunchGroup, Origin
from uopc.lowering.size_classes import SizeClass, Symbols, attach_size_classes
from uopc.lowering.source_lines import find_indexing_origins

from ..compat.serialization import pickle_graph
from ..compiler import Compilation, compile_graph, get_graph_devices, load_compilation
from ..counters import PROCESS_STATISTICS
from ..devices import read_settings
from ..options import Options
from .keys import compute_aten_key
from .stores import ARTIFACT_STORE, add_drivers_to_store


def compile_or_restore(graph: GraphModule, options: Options, role: str) -> Compilation:
    """Return the cached compilation of `graph`, or compile it and add it to the cache."""
    settings = read_settings(get_graph_devices(graph), options)
    key = compute_aten_key(graph, options, settings, role)
    if key and isinstance(restored := restore_graph(key, role), Compilation):
        return restored
    # The graph's entry contains the linked machine code, so the store does not need the object files.
    with cache.use_scope(cache.scope._replace(store=None) if key else cache.scope):
        compilation = compile_graph(graph, options, role, settings)
    add_drivers_to_store(compilation.targets[kernel.device] for kernel in compilation.kernels)
    if key:
        compilation.key = key
        cache.write_content(key, _serialize_entry(_strip_ir(compilation)))
    return compilation


def apply_torch_cache_config() -> cache.Scope:
    """Apply torch's cache configuration, and return a scope that also records entries as torch's cache artifacts."""
    config: Any = torch.compiler.config
    cache.scope = cache.Scope(config.cache_key_tag, not config.force_disable_caches)
    return cache.scope._replace(store=ARTIFACT_STORE if cache.scope.is_enabled else None)


class SymbolicGraph(NamedTuple):
    """A pickled graph with symbolic sizes, from which further size classes are compiled on demand."""

    symbols: Symbols
    graph: bytes


def store_symbolic_graph(graph: GraphModule, symbols: Symbols, options: Options, role: str) -> str | None:
    """Cache `graph` under a key that omits its example sizes. Return the key, or None if it cannot be cached."""
    generic_graph = attach_size_classes(
        graph, {str(symbol.expression): SizeClass(0, 0, None) for symbol in symbols.symbols}
    )
    key = compute_aten_key(
        generic_graph, options, read_settings(get_graph_devices(graph), options), f"{role} of any class"
    )
    if key and cache.read_content(key) is None:
        try:
            cache.write_content(key, _serialize_entry(SymbolicGraph(symbols, pickle_graph(graph))))
        except pickle.PicklingError:
            return None
    return key


def restore_graph(key: str, role: str) -> Compilation | SymbolicGraph | None:
    if (content := cache.read_content(key)) is None:
        return None
    # `cache.read_content` checked the file's owner.
    restored: Compilation | SymbolicGraph = _Unpickler(io.BytesIO(content)).load()
    if isinstance(restored, Compilation):
        load_compilation(restored, role)
        add_drivers_to_store(restored.targets[kernel.device] for kernel in restored.kernels)
        PROCESS_STATISTICS.cached_graphs += 1
    return restored


def _strip_ir(compilation: Compilation) -> Compilation:
    """Return `compilation` without its IR and source code. Launching a kernel needs only its program and outputs."""

    def build_stub_sink(kernel: Kernel) -> ir.UOp:
        name = ir.size(compilation.get_program(kernel).name, 0)
        return ir.sink(ir.store(store.array, name, ir.const(0, store.array.dtype), ()) for store in kernel.sink.src)

    def get_error_origins(kernel: Kernel) -> tuple[Origin, ...]:
        checks_indices = any(check.arg is ir.ErrorCode.INDEX for check in ir.find_nodes(kernel.sink, ir.Op.CHECK))
        return find_indexing_origins(kernel.origins) if checks_indices else ()

    def strip_step(step: Kernel | Call | LaunchGroup) -> Kernel | Call | LaunchGroup:
        if not isinstance(step, LaunchGroup):
            return step
        return dataclasses.replace(
            step,
            kernels=tuple(Kernel(build_stub_sink(k), k.buffers, k.device, get_error_origins(k)) for k in step.kernels),
        )

    plan = dataclasses.replace(compilation.plan, steps=tuple(map(strip_step, compilation.plan.steps)))
    programs = {
        (k.device, build_stub_sink(k)): dataclasses.replace(compilation.get_program(k), source="")
        for k in compilation.kernels
    }
    return dataclasses.replace(compilation, source=None, plan=plan, programs=programs, module=None)  # type: ignore[arg-type]


class _Pickler(pickle.Pickler):
    def persistent_id(self, value: Any) -> str | None:
        return str(value) if isinstance(value, OpOverload) else None


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, name: str) -> Any:
        return functools.reduce(getattr, name.split("."), torch.ops)


def _serialize_entry(value: Any) -> bytes:
    file = io.BytesIO()
    _Pickler(file).dump(value)
    return file.getvalue()
