"""The inputs of an exported program: its tensors, the symbols in their sizes, and how they nest in its arguments."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import NoneType
from typing import Any, NamedTuple

import sympy
import torch
from torch.export import ExportedProgram

from uopc.lowering.compat.symbolic import get_expression, get_hint_and_bounds
from uopc.lowering.compat.tensors import pytree

from .errors import ExportError
from .files.model import DTYPES, MAX_DIMENSIONS

MAX_SIZE = (1 << 31) - 1  # The product of two sizes cannot overflow int64.
_CONSTANT_TYPES = (bool, int, float, str, NoneType)
Tree = dict[str, Any]  # A nested structure in the manifest's format.
Point = Mapping[Any, int]  # A value for each symbol.
# From an input's index, a dimension (None for an integer) and the program's lower bound to the library's lower bound.
LowerBoundSelector = Callable[[int, int | None, int], int]


class Symbol(NamedTuple):
    low: int
    high: int
    example: int
    size_index: int  # The index, among the sizes of all inputs, of the size that determines the symbol's value.
    scale: int  # That size is `scale * symbol + offset`.
    offset: int


class Port(NamedTuple):
    """An input or output tensor of the library. A Python number is passed as a tensor with no dimensions."""

    name: str
    dtype: str
    sizes: tuple[Any, ...]  # Expressions of the symbols. For an integer argument, its value.
    is_number: bool

    @staticmethod
    def from_value(name: str, value: Any) -> Port:
        """Describe `value`, a fake tensor or a symbolic number."""
        if not isinstance(value, torch.Tensor):
            dtype = {torch.SymInt: "int64", torch.SymFloat: "float64", torch.SymBool: "bool"}[type(value)]
            return Port(name, dtype, (), True)
        dtype = str(value.dtype).removeprefix("torch.")
        if dtype not in DTYPES or not value.is_cpu or value.layout is not torch.strided or value.is_nested:
            raise ExportError(
                f"{name!r} is a {value.layout} tensor of {value.dtype} on {value.device}. "
                "An export's inputs and outputs must be dense, real tensors on the CPU"
            )
        if value.ndim > MAX_DIMENSIONS:
            raise ExportError(f"{name!r} has {value.ndim} dimensions, and an export supports at most {MAX_DIMENSIONS}")
        return Port(name, dtype, tuple(map(get_expression, value.shape)), False)


@dataclass(frozen=True)
class Interface:
    traced_inputs: Sequence[Any]  # A fake tensor, a symbolic integer or a constant for each leaf of the arguments.
    inputs: Sequence[Port]
    symbols: Mapping[Any, Symbol]
    arguments: Tree
    result_spec: Any  # The `TreeSpec` of the program's result.

    @staticmethod
    def from_program(
        program: ExportedProgram, traced: Sequence[Any], select_lower_bound: LowerBoundSelector
    ) -> Interface:
        """Describe the inputs of `program`, whose placeholders have the values `traced`."""
        variables: list[tuple[str, Any]] = []
        arguments = describe_structure(bind_arguments(program, traced), "", variables)
        inputs = []
        for name, value in variables:
            if isinstance(value, torch.SymFloat | torch.SymBool):
                raise ExportError(f"the argument {name!r} is a dynamic {type(value).__name__}. Pass it as a tensor")
            port = Port.from_value(name, value)
            inputs.append(port._replace(sizes=(get_expression(value),)) if port.is_number else port)
        symbols = _find_symbols(program, traced, select_lower_bound)
        return Interface(traced, inputs, symbols, arguments, program.call_spec.out_spec)

    @property
    def example(self) -> dict[Any, int]:
        return {formula: symbol.example for formula, symbol in self.symbols.items()}

    @property
    def dynamic_sizes(self) -> set[Any]:
        return {size for port in self.inputs for size in port.sizes if size.free_symbols}

    def get_size_bounds(self, size: Any) -> tuple[int, int]:
        """Return the inclusive range of the input size whose expression is `size`."""
        if size.is_Integer:
            return int(size), int(size)
        if _match_affine(size) is None:
            return 0, MAX_SIZE
        (root,) = size.free_symbols
        return int(size.subs(root, self.symbols[root].low)), int(size.subs(root, self.symbols[root].high))


@dataclass(frozen=True)
class Leaf:
    """Wraps a pytree leaf so that container classes cannot inspect it. Some drop a value of None."""

    value: Any


def is_constant(value: Any) -> bool:
    return isinstance(value, _CONSTANT_TYPES)


def bind_arguments(program: ExportedProgram, values: Iterable[Any]) -> dict[str, Any]:
    """Return the arguments of `program` by name, with a `Leaf` for each of the flattened `values`."""
    args, kwargs = pytree.tree_unflatten([Leaf(value) for value in values], program.call_spec.in_spec)
    signature = program.module_call_graph[0].signature
    names = (signature and signature.forward_arg_names) or [f"arg{index}" for index in range(len(args))]
    return {**dict(zip(names, args, strict=False)), **kwargs}


def describe_structure(value: Any, name: str, variables: list[tuple[str, Any]]) -> Tree:
    """Return `value`, a pytree of `Leaf`s, as JSON data. Append each non-constant leaf to `variables` with its name."""
    if isinstance(value, Leaf):
        if is_constant(value.value):
            return {"kind": "constant", "name": name, "value": value.value}
        if not isinstance(value.value, torch.Tensor | torch.SymInt | torch.SymFloat | torch.SymBool):
            raise ExportError(
                f"{name!r} is a {type(value.value).__name__}, which cannot be an export's input or output"
            )
        variables.append((name, value.value))
        return {"kind": "tensor", "place": len(variables) - 1}
    items = list(get_children(value))
    keys = [key for key, _ in items]
    if not all(map(is_constant, keys)):
        raise ExportError(f"the keys of {name!r} must be strings or numbers")
    builtin_kinds: dict[type, str] = {tuple: "tuple", list: "list", dict: "dict"}
    kind = builtin_kinds.get(type(value), "namedtuple" if hasattr(value, "_fields") else "object")
    children = [describe_structure(child, f"{name}.{key}" if name else str(key), variables) for key, child in items]
    tree = {"kind": kind, "name": name, "keys": keys, "children": children}
    if type(value) in builtin_kinds:
        return tree
    return {**tree, "module": type(value).__module__, "class": type(value).__name__}


def get_children(value: Any) -> Iterator[tuple[Any, Any]]:
    """Yield the direct children of the pytree node `value` with their keys, or with their indices if it has no keys."""

    def is_child(other: Any) -> bool:
        return other is not value

    try:
        keyed_children: Any = pytree.tree_flatten_with_path(value, is_child)[0]
        for (entry,), child in keyed_children:
            yield getattr(entry, dataclasses.fields(entry)[0].name), child
    except ValueError:  # The class was registered without keys.
        yield from enumerate(pytree.tree_leaves(value, is_child))


def _match_affine(size: Any) -> tuple[int, int] | None:
    """Return `(scale, offset)` if `size` is `scale * symbol + offset` with a positive integer `scale`."""
    offset, term = size.as_coeff_Add()
    scale, root = term.as_coeff_Mul()
    return (int(scale), int(offset)) if root.is_Symbol and scale.is_Integer and scale > 0 else None


class _InputSize(NamedTuple):
    number: Any  # An int or a `SymInt`.
    input_index: int  # Among the leaves of the arguments.
    dimension: int | None  # None for an integer argument.


def _list_input_sizes(traced: Sequence[Any]) -> list[_InputSize]:
    sizes = []
    for input_index, value in enumerate(traced):
        if isinstance(value, torch.Tensor):
            sizes += [_InputSize(number, input_index, dimension) for dimension, number in enumerate(value.shape)]
        elif not is_constant(value):
            sizes.append(_InputSize(value, input_index, None))
    return sizes


def _find_symbols(
    program: ExportedProgram, traced: Sequence[Any], select_lower_bound: LowerBoundSelector
) -> dict[Any, Symbol]:
    """Return each symbol with its range, and with the input size that it is solved from, a bare symbol if possible."""
    sizes = _list_input_sizes(traced)
    symbols: dict[Any, Symbol] = {}
    for size_index, size in sorted(enumerate(sizes), key=lambda pair: not get_expression(pair[1].number).is_Symbol):
        formula = get_expression(size.number)
        if (affine := _match_affine(formula)) is None:
            continue
        (root,), (scale, offset) = formula.free_symbols, affine
        example, lower, upper = get_hint_and_bounds(size.number)
        if declared := program.range_constraints.get(formula):
            lower, upper = declared.lower, declared.upper
        min_size = max(int(lower), 0) if isinstance(lower, sympy.Integer) else 0
        min_size = select_lower_bound(size.input_index, size.dimension, min_size)
        max_size = min(int(upper), MAX_SIZE) if isinstance(upper, sympy.Integer) else MAX_SIZE
        low = max(-((offset - min_size) // scale), 0)
        high = (max_size - offset) // scale
        example = low if example is None else (example - offset) // scale
        symbol = symbols.get(root, Symbol(low, high, example, size_index, scale, offset))
        low = max(low, symbol.low)
        symbols[root] = symbol._replace(low=low, example=min(max(symbol.example, low, 1), symbol.high))
    for size in sizes:
        if not get_expression(size.number).free_symbols <= symbols.keys():
            raise ExportError(
                f"an input has the size {size.number}, whose symbols cannot be solved from any input size"
            )
    return symbols
