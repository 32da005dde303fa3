"""Retracing of an exported program with symbolic sizes, and its guards."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch._guards import TracingContext
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental import _config
from torch.fx.experimental.symbolic_shapes import ShapeEnv

_shape_config: Any = _config
ASSERT_SCALAR = torch.ops.aten._assert_scalar.default
ASSERT_METADATA = torch.ops.aten._assert_tensor_metadata.default


def get_guard_sources(program: torch.export.ExportedProgram) -> list[str]:
    """Return the shape guards of `program`, each as a Python expression over the arguments of `forward`."""
    return program._guards_code


def set_size_oblivious(is_enabled: bool) -> Any:
    """Return a context manager that sets whether tracing avoids the assumption that a dynamic size is at least 2."""
    return _shape_config.patch(backed_size_oblivious=is_enabled)


def map_export_arguments(
    function: Callable[..., Any], module: torch.nn.Module, args: Any, kwargs: Any, *dynamic_shapes: Any
) -> Any:
    """Map `function` over the leaves of a call's arguments, and of any `dynamic_shapes` for them.

    The result has the structure that `torch.export.export` expects of its `dynamic_shapes`.
    """
    shapes: Any = torch.export.dynamic_shapes
    arguments = shapes._combine_args(module, args, kwargs)
    specifications = []
    for specification in dynamic_shapes:
        if not isinstance(specification, dict):
            specification = dict(zip(arguments, specification, strict=False))
        elif hasattr(shapes, "_normalize_dynamic_shapes"):  # Newer releases accept a key of `**kwargs` at top level.
            specification = shapes._normalize_dynamic_shapes(specification, module, args, kwargs)
        specifications.append(specification)
    return shapes._tree_map_with_path(lambda _, *leaves: function(*leaves), arguments, *specifications)


def create_symbolic_sizes(ranges: Mapping[Any, tuple[int, int, int]]) -> tuple[Any, dict[Any, torch.SymInt]]:
    """Return a new fake mode, and a symbolic size in it for each `(hint, low, high)` in `ranges`."""
    from torch._dynamo.source import ConstantSource
    from torch.fx.experimental.symbolic_shapes import DimDynamic

    shape_env: Any = ShapeEnv(specialize_zero_one=False)
    sizes: dict[Any, torch.SymInt] = {}
    for key, (hint, low, high) in ranges.items():
        source = ConstantSource(f"size{len(sizes)}")
        symbol = shape_env.create_symbol(hint, source, DimDynamic.DYNAMIC, do_not_specialize_zero_one=True)
        shape_env.constrain_symbol_range(symbol, low, high)
        sizes[key] = shape_env.create_symintnode(symbol, hint=hint, source=source)
    return FakeTensorMode(shape_env=shape_env, allow_non_fake_inputs=True), sizes


def get_guard_expressions(shape_env: Any, symbols: Collection[Any]) -> list[Any]:
    """Return the guards and runtime assertions of `shape_env` that involve only `symbols`."""
    asserts = [runtime_assert for group in shape_env.deferred_runtime_asserts.values() for runtime_assert in group]
    return [guard.expr for guard in (*shape_env.guards, *asserts) if guard.expr.free_symbols <= set(symbols)]


def has_hint(number: Any) -> bool:
    return not isinstance(number, torch.SymBool) or number.node.has_hint()


def is_known_contiguous(fake: torch.Tensor) -> bool:
    from torch._prims_common import is_contiguous_or_false

    return bool(is_contiguous_or_false(fake))


def trace_inference_graph(
    function: Callable[..., Any], inputs: Sequence[Any], mode: Any, decompositions: Any
) -> torch.fx.GraphModule:
    """Trace `function` on fake `inputs` with AOTAutograd, without assuming that a symbolic size differs from 1."""
    from torch._functorch.aot_autograd import aot_function

    class StopTracing(Exception):
        pass

    def stop_tracing(gm: torch.fx.GraphModule, example_inputs: Any) -> None:
        raise StopTracing(gm)

    traced = aot_function(function, stop_tracing, decompositions=decompositions, keep_inference_input_mutations=True)
    try:
        with (
            torch._guards.tracing(TracingContext(mode)),
            torch.fx.traceback.preserve_node_meta(),
            torch._functorch.config.patch(unlift_effect_tokens=True),
            _shape_config.patch(backed_size_oblivious=True),
        ):
            traced(*inputs)
    except StopTracing as stop:
        graph: torch.fx.GraphModule = stop.args[0]
    return graph
