"""Calls a function, eagerly or compiled, with its backward pass, and undoes its side effects."""

from __future__ import annotations

import dataclasses
import inspect
import os
import re
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.autograd.graph import get_gradient_edge
from torch.fx import GraphModule

from uopc.lowering.compat.tensors import pytree
from uopc.lowering.compat.tracing import SkipFrame, unset_fake_temporarily

from ... import backend
from ...compat.dynamo import compile_in_isolation, get_dynamo_disabled_reason, get_graph_break, record_eager_fallbacks
from ...compiler import Compilation
from ...exporting.loading import LoadedModel
from ...options import Options
from .snapshot import Snapshot, copy_tensors, find_tensors

RESULT_PREFIX, GRADIENT_PREFIX = "the result", "the gradient of"  # The prefixes of those values' names.
Reader = Callable[[dict[str, Any]], Any]


@dataclass
class RecordedGraph:
    compilation: Compilation
    role: str  # "inference", "forward" or "backward".
    graph_break: str | None  # The reason for the graph break that ends the graph, if one does.
    calls: list[list[Any]] = field(default_factory=list)  # Copies of the inputs of its first calls, if requested.


class Trial:
    """A function with its arguments. Every call starts from the same state, and restores it."""

    def __init__(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        if not callable(function):
            raise TypeError(f"expected a function or a module, not a {type(function).__name__}")
        if isinstance(function, LoadedModel):
            raise TypeError(
                "a model from uopc.load is already compiled, and has no eager code. Pass the original module, or "
                "compare the two with torch.testing.assert_close(loaded(x), module(x))"
            )
        self.function = function
        self.args, self.kwargs = _detach_arguments(tuple(args)), _detach_arguments(dict(kwargs))
        self.left_to_eager: list[str] = []  # The reasons why parts of the last compiled call ran eagerly.
        self.snapshot = Snapshot()
        self.snapshot.add_roots(
            [*zip(_get_parameter_names(function, len(args)), self.args, strict=True), *self.kwargs.items()]
        )
        self.snapshot.add_roots([("self", function)])

    def call_function(
        self, callee: Callable[..., Any], read: Reader, mode: AbstractContextManager[Any] | None = None
    ) -> Any:
        """Call `callee` under `mode`, and return `read` of its outputs, reachable tensors and gradients, by name."""
        # The gradient edges are taken first, since an in-place operator replaces a tensor's `grad_fn`.
        edges = {tensor: get_gradient_edge(tensor) for tensor in self.snapshot.tensors if tensor.grad_fn is not None}
        try:
            with mode or nullcontext():
                results = dict(_flatten_outputs(RESULT_PREFIX, callee(*self.args, **self.kwargs)))
                tensors = list(self.snapshot.tensors.items())
                sources = {tensor: edges.get(tensor, tensor) for tensor, _ in tensors if tensor.requires_grad}
                gradients = _compute_gradients(results.values(), sources)
            results |= _deduplicate_names((f"{name} after the call", tensor) for tensor, name in tensors)
            leaves = ((name, tensor) for tensor, name in tensors if tensor.is_leaf and tensor.requires_grad)
            results |= _deduplicate_names((f"{name}.grad after the call", tensor.grad) for name, tensor in leaves)
            return read(
                results | _deduplicate_names((f"{GRADIENT_PREFIX} {self.snapshot.tensors[t]}", g) for t, g in gradients)
            )
        finally:
            self.snapshot.restore_state()

    def call_compiled(
        self,
        compiler: backend.Compiler,
        options: Options,
        dynamic: bool | None,
        max_recorded_calls: int = 0,
        read: Reader = lambda results: None,
    ) -> tuple[list[RecordedGraph], Any]:
        """Call the function under `compiler`, and return its graphs in compilation order with the result of `read`.

        Each graph records the inputs of its first `max_recorded_calls` calls.
        """
        graphs: list[RecordedGraph] = []
        skipped: list[str] = []

        def uopc_trial(graph: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
            names = (node.name for node in graph.graph.find_nodes(op="placeholder"))
            real_inputs = ((name, value) for name, value in zip(names, inputs, strict=True) if _is_real(value))
            with unset_fake_temporarily():
                # The snapshot may have missed a tensor that the function reaches through an opaque object.
                self.snapshot.add_roots((name, tensor) for name, tensor in real_inputs if tensor.grad_fn is None)

            def compile_and_record(aten_graph: GraphModule, options: Options, role: str) -> Compilation:
                graph_break = get_graph_break(graph) if role in ("inference", "forward") else None
                compilation = compiler(aten_graph, options, role)
                graphs.append(
                    RecordedGraph(compilation, role, _summarize_reason(*graph_break) if graph_break else None)
                )
                return _record_calls(graphs[-1], max_recorded_calls)

            try:
                return backend.capture_graph(graph, inputs, options, compile_and_record)
            except SkipFrame as error:
                skipped.append(_summarize_reason(str(error)))
                raise

        with (
            record_eager_fallbacks() as capture_failures,
            compile_in_isolation(self.function, backend=uopc_trial, dynamic=dynamic) as compiled,
        ):
            results = self.call_function(compiled, read)
        setting = None if graphs else get_dynamo_disabled_reason()
        reasons = (setting, *skipped, *(_summarize_reason(*failure) for failure in capture_failures))
        self.left_to_eager = [reason for reason in dict.fromkeys(reasons) if reason]
        # Torch never releases the backend, so its closure must not retain the copied inputs.
        recorded, graphs = graphs, []
        return recorded, results


def _is_real(value: Any) -> bool:
    return type(value) in (torch.Tensor, torch.nn.Parameter)


def _record_calls(graph: RecordedGraph, max_calls: int) -> Compilation:
    """Return the compilation of `graph`, wrapped to record the inputs of its first `max_calls` calls."""
    compiled = graph.compilation.module
    assert compiled is not None

    def forward(*inputs: Any) -> Any:
        if len(graph.calls) < max_calls:
            graph.calls.append(copy_tensors(list(inputs[0] if graph.role == "backward" else inputs)))
        return compiled.forward(*inputs)

    module = GraphModule({}, torch.fx.Graph())
    module.forward = forward
    return dataclasses.replace(graph.compilation, module=module)


def _summarize_reason(reason: str, stack: Sequence[traceback.FrameSummary] = ()) -> str:
    """Summarize Dynamo's message in one line: its title, which is often vague, its explanation and the user's frame."""
    title = reason.strip().partition("\n")[0]
    explanation = re.search(r"^ *Explanation: (.*)", reason, re.MULTILINE)
    cause = f": {explanation[1].rpartition('Reason: ')[2].strip()}" if explanation else ""
    user_frames = [frame for frame in stack if not frame.filename.startswith(torch.__path__[0] + os.sep)]
    if not user_frames:
        return title + cause
    frame = user_frames[-1]
    return f"{title}{cause} ({frame.filename}:{frame.lineno}: {frame.line})"


def _detach_arguments(arguments: Any) -> Any:
    """Detach the tensors in `arguments` from the caller's autograd graph, which a backward pass would free."""

    def detach_tensor(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.grad_fn is None:
            return tensor
        leaf = tensor.detach().requires_grad_()
        with torch.enable_grad():
            writable = leaf.clone()  # A leaf cannot be mutated in place.
        return writable if writable.stride() == leaf.stride() else leaf

    has_history = pytree.tree_any_only(torch.Tensor, lambda tensor: tensor.grad_fn is not None, arguments)
    return pytree.tree_map_only(torch.Tensor, detach_tensor, arguments) if has_history else arguments


def _get_parameter_names(function: Callable[..., Any], count: int) -> list[str]:
    code = getattr(inspect.unwrap(getattr(function, "forward", function)), "__code__", None)
    names = [name for name in code.co_varnames[: code.co_argcount] if name != "self"] if code else []
    return [names[index] if index < len(names) else f"argument {index}" for index in range(count)]


def _flatten_outputs(name: str, outputs: Any) -> list[tuple[str, Any]]:
    named_leaves = []
    for path, leaf in pytree.tree_leaves_with_path(outputs):
        if dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
            named_leaves += _flatten_outputs(name + pytree.keystr(path), vars(leaf))
        elif isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind in "biufc":
            named_leaves.append((name + pytree.keystr(path), torch.from_numpy(np.array(leaf, order="C"))))
        else:
            named_leaves.append((name + pytree.keystr(path), leaf))
            if not isinstance(leaf, torch.Tensor):  # An object that is not a pytree may still contain results.
                named_leaves += find_tensors(name + pytree.keystr(path), leaf)
    return named_leaves


def _deduplicate_names(pairs: Any) -> dict[str, Any]:
    """Return a dict of `pairs`, appending primes to a name that repeats."""
    named: dict[str, Any] = {}
    for name, value in pairs:
        while name in named:
            name += "'"
        named[name] = value
    return named


def _compute_gradients(
    outputs: Iterable[Any], sources: dict[torch.Tensor, Any]
) -> list[tuple[torch.Tensor, torch.Tensor | None]]:
    """Differentiate `outputs` for random cotangents, which are exact in bfloat16 and so equal in every precision."""
    differentiable_outputs = [y for y in outputs if isinstance(y, torch.Tensor) and y.grad_fn is not None]
    if not differentiable_outputs or not sources:
        return []
    generator = torch.Generator().manual_seed(0)
    cotangents = [
        torch.randn(y.shape, generator=generator, device="cpu").bfloat16().to(y) for y in differentiable_outputs
    ]
    try:
        gradients = torch.autograd.grad(
            differentiable_outputs, [*sources.values()], cotangents, retain_graph=True, allow_unused=True
        )
    except RuntimeError as error:
        if "backward through the graph a second time" not in str(error):
            raise
        return []  # The function ran its own backward pass.
    return list(zip(sources, gradients, strict=True))
