"""Compares two captures of one module, ignoring dead code and operators that have no effect on values."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate, map_arg

from uopc.lowering import aliasing
from uopc.lowering.compat.operators import HigherOrderOperator, OpOverload, get_schema
from uopc.lowering.compat.tensors import is_dense_tensor

from .program import CapturedProgram
from .training_mode import bind_operator_arguments, is_training_operator

aten = torch.ops.aten
_POLYNOMIAL_OPERATORS = (operator.add, operator.sub, operator.mul, operator.neg)
_FULL_SLICE = {"start": 0, "end": torch.iinfo(torch.int64).max, "step": 1}


def is_same_computation(first: CapturedProgram, second: CapturedProgram, input_sizes: Sequence[Any] = ()) -> bool:
    """Return whether both programs apply the same operators to the same tensors, and nest their results alike.

    `input_sizes` restricts the comparison to inputs with those sizes. For each input it has a tuple of formulas for
    a tensor's shape, the formula of a dynamic integer, or None.
    """
    if first.exported.call_spec.out_spec != second.exported.call_spec.out_spec:
        return False
    tensors: list[torch.Tensor] = []
    graphs = [_canonicalize_graph(program.module, tensors, input_sizes) for program in (first, second)]
    return graphs[0] == graphs[1]


def _evaluate_sizes(module: GraphModule, input_sizes: Sequence[Any]) -> dict[Node, Any]:
    """Return the number or formula of each node that depends only on `input_sizes`.

    The nodes are executed, because torch has simplified the formulas in their metadata for sizes of at least 2.
    """
    inputs = dict(zip(module.graph.find_nodes(op="placeholder"), input_sizes, strict=False))
    values: dict[Node, Any] = {}
    for node in module.graph.nodes:
        if node.target is aten.sym_size.int and node.args[0] in inputs:
            value = inputs[node.args[0]][node.args[1]]
        elif isinstance(inputs.get(node), sympy.Expr):
            value = inputs[node]
        elif _is_size_arithmetic(node, values):
            value = node.target(*map_arg(node.args, values.__getitem__))
        else:
            continue
        values[node] = int(value) if isinstance(value, sympy.Integer) else value
    return values


def _is_size_arithmetic(node: Node, values: dict[Node, Any]) -> bool:
    """Return whether `node` computes a number from `values` that are constant, or a polynomial of any `values`."""
    if (
        not isinstance(node.meta.get("val"), torch.SymInt | torch.SymFloat | torch.SymBool)
        or node.op != "call_function"
    ):
        return False
    if node.kwargs or not all(source in values for source in node.all_input_nodes):
        return False
    is_constant = not any(isinstance(values[source], sympy.Expr) for source in node.all_input_nodes)
    return is_constant or (node.target in _POLYNOMIAL_OPERATORS and isinstance(node.meta["val"], torch.SymInt))


def _normalize_arguments(node: Node) -> dict[str, Any]:
    """Return the arguments of `node` by name, with one spelling for those that torch records in several ways."""
    arguments = bind_operator_arguments(node)
    if "train" in arguments:
        arguments["train"] = is_training_operator(node)
    if node.target is aten.slice.Tensor:
        arguments |= {name: bound for name, bound in _FULL_SLICE.items() if arguments[name] is None}
    return arguments


def _is_full_slice(node: Node) -> bool:
    """Return whether `node` is `x[:]`, which torch omits at some sizes."""
    return node.target is aten.slice.Tensor and _FULL_SLICE.items() <= _normalize_arguments(node).items()


def _is_identity_dropout(node: Node) -> bool:
    is_dropout = bind_operator_arguments(node).keys() - {"self", "input"} == {"p", "train"}
    return is_dropout and isinstance(node.meta.get("val"), torch.Tensor) and not is_training_operator(node)


def _is_unobservable_copy(node: Node) -> bool:
    """Return whether `node` is a `contiguous` that no write distinguishes from a view. Torch omits it at some sizes."""
    if node.target is not aten.contiguous.default:
        return False
    return not any(map(aliasing.is_mutation, aliasing.find_readers(aliasing.get_base_node(node))))


def _find_live_nodes(module: GraphModule) -> set[Node]:
    """Return the inputs, the nodes that may write a tensor, and all that those and the outputs depend on."""
    live_nodes: set[Node] = set()
    for node in reversed(module.graph.nodes):
        if isinstance(node.target, OpOverload):
            is_root = get_schema(node.target).is_mutable
        else:
            is_root = node.op in ("placeholder", "output") or isinstance(node.target, HigherOrderOperator)
        if is_root or not live_nodes.isdisjoint(node.users):
            live_nodes.add(node)
    return live_nodes


def _canonicalize_graph(module: GraphModule, tensors: list[torch.Tensor], input_sizes: Sequence[Any] = ()) -> list[Any]:
    """Return a comparable description of each live node. Weights are described by their index in `tensors`."""
    live_nodes = _find_live_nodes(module)
    descriptions: list[Any] = []
    references = _evaluate_sizes(module, input_sizes)

    def describe_argument(argument: Any) -> Any:
        if isinstance(argument, Node):
            return references[argument]
        return "nan" if isinstance(argument, float) and argument != argument else argument

    for node in module.graph.nodes:
        if node not in live_nodes or node in references:
            continue
        if node.op == "get_attr":
            attribute = operator.attrgetter(node.target)(module)
            if isinstance(attribute, GraphModule):
                references[node] = "subgraph", _canonicalize_graph(attribute, tensors)
            elif isinstance(attribute, torch.Tensor):
                references[node] = "tensor", _intern_tensor(attribute, tensors)
            else:
                references[node] = "attribute", node.target
        elif _is_identity_dropout(node) or _is_unobservable_copy(node) or _is_full_slice(node):
            references[node] = describe_argument(node.args[0])
        else:
            operands = map_aggregate(_normalize_arguments(node) or (node.args, node.kwargs), describe_argument)
            target = node.op if node.op == "placeholder" else node.target
            references[node] = "node", len(descriptions)
            descriptions.append((target, operands, getattr(node.meta.get("val"), "dtype", None)))
    return descriptions


def _intern_tensor(tensor: torch.Tensor, tensors: list[torch.Tensor]) -> int:
    """Return the index of `tensor` in `tensors`, appending it if no equal tensor is there.

    Parameters and buffers are shared between traces. A constant that `forward` creates is a new tensor in each.
    """
    for index, other in enumerate(tensors):
        if other is tensor:
            return index
    if is_dense_tensor(tensor) and not isinstance(tensor, torch.nn.Parameter):
        for index, other in enumerate(tensors):
            is_comparable = type(other) is type(tensor) and (other.dtype, other.shape) == (tensor.dtype, tensor.shape)
            if is_comparable and ((other == tensor) | (other.isnan() & tensor.isnan())).all():
                return index
    tensors.append(tensor)
    return len(tensors) - 1
