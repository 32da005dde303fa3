"""Cache keys of graphs.

A key covers every input of the compilation: the graph, the options, the `Settings` and the versions of uopc and torch.
A graph that depends on anything else has no key and is not cached.
"""

from __future__ import annotations

import hashlib
import importlib
from collections.abc import Container, Mapping, Sequence
from pathlib import Path
from types import EllipsisType, NoneType
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate

from uopc.codegen.toolchain import cache, cc
from uopc.lowering.compat.descriptors import get_saved_output_indices
from uopc.lowering.compat.operators import OpOverload, OpOverloadPacket
from uopc.lowering.compat.symbolic import get_expression, get_hint_and_bounds
from uopc.lowering.compat.tensors import get_storage_id, is_dense_tensor
from uopc.lowering.compat.tracing import unset_fake_temporarily
from uopc.lowering.plan import Origin, iterate_leaves
from uopc.lowering.registry import USER_OPERATORS
from uopc.lowering.settings import Settings
from uopc.lowering.size_classes import SIZE_CLASSES_KEY
from uopc.lowering.source_lines import find_source_lines

from ..compat.guards import get_shape_guards, read_tracing_state
from ..compiler import get_graph_devices
from ..devices import read_settings
from ..identity import compute_source_hash
from ..options import Options

_MAX_CONSTANT_BYTES = 1 << 20  # Hashing larger constants at every start would cost as much as the cache saves.
_ANNOTATION_PREFIX = "uopc_"  # The prefix of uopc's keys in the `meta` of a graph or a node.
_PYTHON_LITERAL_TYPES = (bool, int, float, complex, str, NoneType, EllipsisType)
_TORCH_LITERAL_TYPES = (torch.dtype, torch.device, torch.layout, torch.memory_format)
# The functions of these packages are identified by their names and the torch version.
_STABLE_PACKAGES = ("torch", "_operator", "operator", "math", "builtins")
_EXTENSIBLE_MODULES = ("torch.ops", "torch._ops", "torch._dynamo")


class _UncacheableGraph(Exception):
    pass


def compute_aten_key(graph: GraphModule, options: Options, settings: Settings, role: str) -> str | None:
    """Return the key of an aten `graph`, or None if it cannot be cached.

    The key includes the layout of every value, so it is valid for any program that traces to this graph.
    """
    saved_outputs = sorted(get_saved_output_indices(graph.graph.output_node()))
    try:
        nodes = _describe_nodes(graph, "val", graph.meta.get(SIZE_CLASSES_KEY, ()))
    except _UncacheableGraph:
        return None
    return _compute_key(options, settings, role, _get_annotations(graph.meta), saved_outputs, nodes)


def compute_dynamo_key(graph: GraphModule, inputs: Sequence[Any], options: Options) -> str | None:
    """Return the key of a Dynamo `graph`, or None if it cannot be cached.

    A hit skips AOTAutograd, so the key also includes the global state that tracing reads.
    """
    tracing_state = read_tracing_state()
    if USER_OPERATORS or tracing_state is None or not all(map(_is_cacheable_input, inputs)):
        return None
    settings = read_settings(get_graph_devices(graph, "example_value"), options)
    # If inference is compiled per size class, the example values of the symbolic sizes do not matter.
    tensors = [value for value in inputs if isinstance(value, torch.Tensor)]
    class_devices = {device for device, target in settings.targets.items() if target.machine.supports_size_classes}
    uses_classes = all(t.device in class_devices and not (t.requires_grad and torch.is_grad_enabled()) for t in tensors)
    class_symbols = [str(value) for value in inputs if isinstance(value, torch.SymInt) and uses_classes]
    try:
        nodes = _describe_nodes(graph, "example_value", class_symbols)
    except _UncacheableGraph:
        return None
    input_types = [type(value).__name__ for value in inputs]
    return _compute_key(options, settings, tracing_state, input_types, get_shape_guards(inputs), nodes)


def _compute_key(options: Options, settings: Settings, *parts: object) -> str:
    versions = compute_source_hash(), torch.__version__, torch.version.git_version, cc.get_compiler_key()
    return cache.compute_digest(versions, options, settings, parts)


def _is_cacheable_input(value: Any) -> bool:
    return isinstance(value, torch.SymInt) or (
        type(value) in (torch.Tensor, torch.nn.Parameter) and is_dense_tensor(value)
    )


def _get_annotations(meta: Mapping[Any, Any]) -> list[tuple[str, Any]]:
    """Return the entries that uopc's passes have added to `meta`."""
    return sorted((name, value) for name, value in meta.items() if str(name).startswith(_ANNOTATION_PREFIX))


def _describe_nodes(graph: GraphModule, meta_key: str, class_symbols: Container[str]) -> list[object]:
    """Return a printable description of each node, whose fake value is `node.meta[meta_key]`.

    The example values of `class_symbols` are omitted.
    """
    node_indices: dict[Node, int] = {}
    storage_indices: dict[int, int] = {}

    def describe_argument(value: Any) -> Any:
        if isinstance(value, Node):
            return f"%{node_indices[value]}"
        if type(value) in _PYTHON_LITERAL_TYPES or isinstance(value, _TORCH_LITERAL_TYPES):
            return repr(value)
        raise _UncacheableGraph

    def describe_value(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            if not is_dense_tensor(value):
                raise _UncacheableGraph
            storage_index = storage_indices.setdefault(get_storage_id(value), len(storage_indices))
            layout = [describe_value(number) for number in (*value.shape, *value.stride(), value.storage_offset())]
            return value.dtype, value.device, value.requires_grad, storage_index, layout
        if isinstance(value, torch.SymInt):
            hint, *bounds = get_hint_and_bounds(value)
            has_class = all(str(symbol) in class_symbols for symbol in get_expression(value).free_symbols)
            return str(value), None if has_class else hint, bounds
        if meta_key != "val" and isinstance(value, torch.SymFloat):
            raise _UncacheableGraph  # Tracing may specialise on its value.
        return value if type(value) in _PYTHON_LITERAL_TYPES else type(value).__name__

    descriptions: list[object] = []
    for node in graph.graph.nodes:
        node_indices[node] = len(node_indices)
        descriptions.append(
            (
                _get_annotations(node.meta),
                node.op,
                _get_index_error_lines(node, meta_key),
                _describe_target(graph, node, meta_key),
                map_aggregate((node.args, node.kwargs), describe_argument),
                list(map(describe_value, iterate_leaves(node.meta.get(meta_key)))),
            )
        )
    return descriptions


def _get_index_error_lines(node: Node, meta_key: str) -> list[tuple[str, int, str]]:
    """Return the source lines that an out-of-range index at `node` would quote.

    Directories are omitted, so that a cache can move to another machine.
    """
    operands = (source.meta.get(meta_key) for source in node.all_input_nodes)
    if not any(isinstance(x, torch.Tensor) and x.dtype in (torch.int32, torch.int64) for x in operands):
        return []
    lines = find_source_lines([Origin(node.name, "", node.meta.get("stack_trace") or "")])
    return [(Path(line.file).name, line.number, line.code) for line in lines]


def _describe_target(graph: GraphModule, node: Node, meta_key: str) -> object:
    target, is_aten_graph = node.target, meta_key == "val"
    if node.op == "get_attr":
        constant = getattr(graph, str(target), None)
        if type(constant) is not torch.Tensor or not is_aten_graph or constant.nbytes > _MAX_CONSTANT_BYTES:
            raise _UncacheableGraph
        with unset_fake_temporarily():
            content = constant.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes()
        return constant.dtype, constant.shape, constant.stride(), constant.device, hashlib.sha256(content).digest()
    if node.op == "call_module":
        raise _UncacheableGraph
    if node.op != "call_function":
        return target if node.op == "call_method" else None
    if isinstance(target, OpOverload | OpOverloadPacket):
        # The lowering and the decomposition of a custom operator can change without any change to the graph.
        if target in USER_OPERATORS or (not is_aten_graph and not str(target).startswith("aten.")):
            raise _UncacheableGraph
        return str(target)
    module, name = getattr(target, "__module__", None) or "", getattr(target, "__qualname__", "<")
    if module.partition(".")[0] not in _STABLE_PACKAGES or module.startswith(_EXTENSIBLE_MODULES):
        raise _UncacheableGraph
    if name.startswith("<") or getattr(importlib.import_module(module), target.__name__, None) is not target:  # type: ignore[union-attr]
        raise _UncacheableGraph
    return module, name
