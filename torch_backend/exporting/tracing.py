"""Retraces a captured program down to uopc's operators, with its weights as inputs.

The trace records every assumption about the sizes, the program's guards included. The library checks them at each call,
and `variants.py` makes other traces for the sizes that they exclude.
"""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import sympy
import torch
from torch.fx import Graph, GraphModule, Interpreter, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from uopc.lowering import aliasing
from uopc.lowering.compat.symbolic import evaluate_sympy, get_expression
from uopc.lowering.passes.decompositions import get_decomposition_table
from uopc.lowering.passes.random_ops import eliminate_dead_code
from uopc.lowering.plan import iterate_leaves

from ..compat.autograd import get_version_counter
from ..compat.export import (
    ASSERT_METADATA,
    ASSERT_SCALAR,
    create_symbolic_sizes,
    get_guard_expressions,
    has_hint,
    is_known_contiguous,
    trace_inference_graph,
)
from ..compat.tensors import get_inner_tensors, replace_inner_tensors
from ..progress import show_progress
from .capture import get_dimension_order
from .errors import ExportError
from .interface import Interface, Point, is_constant
from .program import CapturedProgram

aten = torch.ops.aten
_SQUEEZES = (aten.squeeze, aten.squeeze_, aten.squeeze_copy)
# These return a view or a copy, depending on the strides and on which sizes are 1.
_VIEWS_OR_COPIES = (aten.contiguous, aten.reshape, aten.reshape_as, aten.flatten, aten.ravel)
_NUMBER_TYPES = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
_NUMBER_DTYPES = {torch.SymInt: torch.int64, torch.SymFloat: torch.float64, torch.SymBool: torch.bool}


class ModelTensor(NamedTuple):
    """A parameter, buffer or constant."""

    name: str
    tensor: torch.Tensor
    parts: Sequence[torch.Tensor]  # The dense tensors inside it, such as a quantised tensor's data and scales.


class ModelTensors:
    """Interns the tensors of all captures of one model, so that tied weights, and a buffer in two captures, are one."""

    def __init__(self) -> None:
        self._by_layout: dict[object, ModelTensor] = {}

    def collect_tensors(self, module: GraphModule) -> dict[str, ModelTensor]:
        """Return the tensors that `module` uses, by attribute name."""
        tensors = {}
        for node in module.graph.find_nodes(op="get_attr"):
            tensor = operator.attrgetter(node.target)(module)
            if isinstance(tensor, torch.Tensor) and node.users:
                parts = get_inner_tensors(tensor)
                if not parts or not all(part.is_cpu for part in parts):
                    raise ExportError(f"{node.target!r} is not a dense tensor on the CPU")
                key = tuple((part.data_ptr(), part.dtype, part.shape, part.stride()) for part in parts)
                entry = ModelTensor(node.target, tensor.detach(), [part.detach() for part in parts])
                tensors[node.target] = self._by_layout.setdefault(key, entry)
        return tensors


@dataclass(frozen=True)
class Trace:
    """An aten graph whose inputs are `symbols`, then the program's tensor inputs, then `weights`."""

    graph: GraphModule
    program: CapturedProgram
    symbols: Mapping[Any, Any]  # From the graph's symbols to the interface's.
    ports: Sequence[int]  # The index among the library's inputs of each tensor input.
    weights: Sequence[tuple[str, torch.Tensor]]  # The parts of the model's tensors, with their names.
    results: Sequence[Any]  # A fake tensor for each output of the library.
    constants: Point  # The interface's symbols that the graph is specialized for.
    shape_environment: Any

    @property
    def assumptions(self) -> list[Any]:
        """The conditions on the interface's symbols under which the graph is valid. Lowering may add more."""
        guards = get_guard_expressions(self.shape_environment, self.symbols)
        # Torch's symbols are declared positive, so sympy would fold these relations.
        equalities = [sympy.Eq(symbol, value, evaluate=False) for symbol, value in self.constants.items()]
        lower_bounds = [sympy.Ge(symbol, 1, evaluate=False) for symbol in self.symbols.values()]
        conditions = [*equalities, *lower_bounds, *(guard.xreplace(self.symbols) for guard in guards)]
        return [condition for condition in dict.fromkeys(conditions) if condition is not sympy.true]

    @property
    def mutated_ports(self) -> set[int]:
        """The indices of the library's inputs that the graph writes."""
        inputs = self.graph.graph.find_nodes(op="placeholder")[len(self.symbols) :]
        return {port for port, node in zip(self.ports, inputs, strict=False) if _is_mutated(node)}

    @property
    def mutated_weights(self) -> set[torch.Tensor]:
        inputs = self.graph.graph.find_nodes(op="placeholder")[len(self.symbols) + len(self.ports) :]
        return {tensor for (_, tensor), node in zip(self.weights, inputs, strict=True) if _is_mutated(node)}


@show_progress("tracing")
def trace_program(
    interface: Interface,
    program: CapturedProgram,
    model_tensors: ModelTensors,
    point: Point,
    min_dynamic_size: int,
    declared_results: Sequence[Any],
) -> Trace:
    """Trace `program` for the sizes at `point`, keeping the symbols that are at least `min_dynamic_size` dynamic.

    `declared_results` are the leaves of the library's result, which the program's must match in type.
    """
    _check_result_types(interface, program, declared_results)
    ranges = {
        formula: (point[formula], max(symbol.low, 1), symbol.high)
        for formula, symbol in interface.symbols.items()
        if point[formula] >= min_dynamic_size
    }
    fake_mode, dynamic_sizes = create_symbolic_sizes(ranges)
    constants = {symbol: value for symbol, value in point.items() if symbol not in dynamic_sizes}
    symbols = {get_expression(number): symbol for symbol, number in dynamic_sizes.items()}

    def convert_size(number: Any) -> Any:
        return evaluate_sympy(get_expression(number).subs(constants), dynamic_sizes)

    examples = [value for value in interface.traced_inputs if isinstance(value, torch.Tensor)]
    with fake_mode:
        fake_inputs = [torch.empty([*map(convert_size, x.shape)], dtype=x.dtype, device="cpu") for x in examples]
    attributes = model_tensors.collect_tensors(program.module)
    distinct_tensors = {attribute.tensor: attribute for attribute in attributes.values()}
    # Given a subclass in place of its parts, AOTAutograd would run the program once more.
    parts = [(attribute.name, part) for attribute in distinct_tensors.values() for part in attribute.parts]
    fake_weights = [fake_mode.from_tensor(part, static_shapes=True) for _, part in parts]
    weights_start = len(dynamic_sizes) + len(fake_inputs)

    def run_program(*values: Any) -> list[torch.Tensor]:
        inputs = values[len(dynamic_sizes) : weights_start]
        remaining_parts = iter(values[weights_start:])
        weights = {tensor: replace_inner_tensors(tensor, remaining_parts) for tensor in distinct_tensors}
        relaid_inputs = [_match_layout(x, example) for x, example in zip(inputs, examples, strict=True)]
        versions = [get_version_counter(x) for x in relaid_inputs]
        remaining_tensors = iter(relaid_inputs)
        arguments = []
        for value in interface.traced_inputs:
            if isinstance(value, torch.Tensor):
                arguments.append(next(remaining_tensors))
            else:
                arguments.append(value if is_constant(value) else convert_size(value))
        program.check_inputs(arguments)
        runner = _Runner(program.module, {name: weights[attribute.tensor] for name, attribute in attributes.items()})
        results = runner.run(*arguments, enable_io_processing=False)
        for x, relaid, version in zip(inputs, relaid_inputs, versions, strict=True):
            if relaid is not x and get_version_counter(relaid) != version:
                x.copy_(relaid)
        return [
            _convert_to_output(result, declared)
            for result, declared in zip(results, declared_results, strict=True)
            if not is_constant(declared)
        ]

    # With oneDNN disabled, recurrent layers decompose into operators that have kernels.
    with torch.no_grad(), torch.backends.mkldnn.flags(enabled=False, allow_tf32=None, fp32_precision=None):
        fakes = [*dynamic_sizes.values(), *fake_inputs, *fake_weights]
        graph = trace_inference_graph(run_program, fakes, fake_mode, get_decomposition_table())
    outputs = [node.meta["val"] for node in iterate_leaves(graph.graph.output_node().args)]
    if len(graph.graph.find_nodes(op="placeholder")) != weights_start + len(parts):
        raise ExportError("the program writes to a buffer that overlaps another")
    if len(outputs) != sum(not is_constant(declared) for declared in declared_results):
        raise ExportError("the program changes the shape or the strides of an input or a buffer")
    eliminate_dead_code(graph.graph)
    _remove_redundant_as_strided(graph.graph)
    ports = [index for index, port in enumerate(interface.inputs) if not port.is_number]
    return Trace(graph, program, symbols, ports, parts, outputs, constants, fake_mode.shape_env)


def _is_mutated(node: Node) -> bool:
    return any(map(aliasing.is_mutation, aliasing.find_readers(node)))


def _check_result_types(interface: Interface, program: CapturedProgram, declared_results: Sequence[Any]) -> None:
    """Raise `ExportError` unless `program` returns the structure, dtypes, ranks and constants that the library does."""
    if program.exported.call_spec.out_spec != interface.result_spec:
        raise ExportError("the structure of the result depends on the input sizes")
    for index, (result, declared) in enumerate(zip(program.results, declared_results, strict=True)):
        if isinstance(declared, torch.Tensor):
            matches = isinstance(result, torch.Tensor) and (result.dtype, result.ndim) == (
                declared.dtype,
                declared.ndim,
            )
        elif is_constant(declared):
            matches = repr(result) == repr(declared)
        else:
            matches = type(result) in (type(declared), _NUMBER_TYPES.get(type(declared)))
        if not matches:
            raise ExportError(f"the dtype, rank or constant value of result {index} depends on the input sizes")


def _remove_redundant_as_strided(graph: Graph) -> None:
    """Replace each `as_strided` that changes only the strides of size-1 dimensions with `alias`.

    Pooling to one pixel makes such a call, and `as_strided` has no kernel.
    """

    def describe_layout(fake: torch.Tensor) -> str:
        dimensions = zip(fake.shape, fake.stride(), strict=True)
        return str((fake.storage_offset(), [(size, str(size) == "1" or stride) for size, stride in dimensions]))

    for node in graph.find_nodes(op="call_function", target=aten.as_strided.default):
        if describe_layout(node.meta["val"]) == describe_layout(aliasing.get_input_node(node).meta["val"]):
            node.target, node.args, node.kwargs = aten.alias.default, node.args[:1], {}


def _match_layout(x: torch.Tensor, example: torch.Tensor) -> torch.Tensor:
    """Return `x` in the dimension order of `example`, which the program's views may need. The copy is fused."""
    order = get_dimension_order(example)
    if order == sorted(order):
        return x
    return x.permute(order).clone(memory_format=torch.contiguous_format).permute([*map(order.index, range(x.ndim))])


def _convert_to_output(result: Any, declared: Any) -> torch.Tensor:
    if isinstance(result, torch.Tensor):
        return result.clone(memory_format=torch.contiguous_format)
    return torch.full((), result, dtype=_NUMBER_DTYPES[type(declared)], device="cpu")


def _guard_on_size_one(size: Any) -> bool:
    """Return whether `size` is 1, and record that as an assumption. A data-dependent size is taken not to be."""
    is_one = size == 1
    return has_hint(is_one) and bool(is_one)


def _has_shape(tensor: torch.Tensor, shape: Sequence[Any]) -> bool:
    """Return whether `tensor` is known to be non-empty and to have `shape`, in which -1 matches any size."""
    if tensor.ndim != len(shape) or not statically_known_true(tensor.numel() > 0):
        return False
    pairs = zip(tensor.shape, shape, strict=True)
    return all(statically_known_true(new == size) or statically_known_true(new == -1) for size, new in pairs)


class _Runner(Interpreter):
    """Runs a captured graph on fake tensors, and guards on the sizes of 1 that torch would ignore."""

    def __init__(self, module: GraphModule, weights: Mapping[str, torch.Tensor]) -> None:
        super().__init__(module)
        self.extra_traceback, self._weights = False, weights

    def run_node(self, n: Node) -> Any:
        packet = getattr(n.target, "overloadpacket", None)
        if packet in _SQUEEZES:
            self._check_squeeze(n)
        elif packet in _VIEWS_OR_COPIES and _is_mutated(aliasing.get_base_node(n)):
            self._check_aliasing(n)
        return super().run_node(n)

    def get_attr(self, target: Any, args: Any, kwargs: Any) -> Any:
        return self._weights[target] if target in self._weights else super().get_attr(target, args, kwargs)

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is ASSERT_METADATA:
            return None
        if target is ASSERT_SCALAR and has_hint(args[0]):
            if not args[0]:  # Evaluating the condition records it as an assumption.
                raise ExportError(args[1])
            return None
        if target is aten.reshape.default and _has_shape(*args, **kwargs):
            return aten.alias(args[0])  # For strided tensors, ATen would guard that no dynamic size is 1.
        if target is aten.one_hot.default and len(args) == 2 and args[1] != -1:
            classes = torch.arange(args[1], device="cpu")  # Torch's decomposition asserts; this is a checked gather.
            return (torch.embedding(classes[:, None], args[0]) == classes).long()
        return super().call_function(target, args, kwargs)

    def _check_squeeze(self, node: Node) -> None:
        """Raise `ExportError` if the squeeze gives another rank than it did when the module's Python code ran."""
        (tensor, *args), kwargs = self.fetch_args_kwargs_from_env(node)
        dimensions = iterate_leaves(args, kwargs) if tensor.ndim and (args or kwargs) else range(tensor.ndim)
        rank = tensor.ndim - sum(_guard_on_size_one(tensor.shape[dimension]) for dimension in dimensions)
        if rank != node.meta["val"].ndim:
            raise ExportError(f"{node.target} was captured with rank {node.meta['val'].ndim}, and now has rank {rank}")

    def _check_aliasing(self, node: Node) -> None:
        """Guard on the sizes that decide whether `node` is a view, which a later write makes observable."""
        tensor = self.env[aliasing.get_input_node(node)]
        if not is_known_contiguous(tensor):
            for size in tensor.shape:
                _guard_on_size_one(size)
