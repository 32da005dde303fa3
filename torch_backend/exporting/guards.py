"""Evaluates the shape guards of an exported program.

Torch stores each guard as Python source over the arguments of `forward`, such as `L['x'].size()[0] % 2 == 0`. The
source may come from a file, so it is parsed and interpreted, never executed.
"""

from __future__ import annotations

import ast
import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from .errors import ExportError

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.And: operator.and_,
    ast.Or: operator.or_,
    ast.USub: operator.neg,
    ast.Invert: torch.sym_not,  # Sympy prints a logical negation as `~`.
    ast.Not: torch.sym_not,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_MATH_FUNCTIONS = (
    "floor",
    "ceil",
    "trunc",
    "log2",
    "sin",
    "cos",
    "tan",
    "sinh",
    "cosh",
    "tanh",
    "asin",
    "acos",
    "atan",
)
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{f"math.{name}": getattr(math, name) for name in _MATH_FUNCTIONS},
    "abs": abs,
    "round": round,
    **dict.fromkeys(("max", "torch.sym_max"), lambda *operands: functools.reduce(torch.sym_max, operands)),
    **dict.fromkeys(("min", "torch.sym_min"), lambda *operands: functools.reduce(torch.sym_min, operands)),
    "torch.sym_not": torch.sym_not,
    "torch.sym_ite": torch.sym_ite,
    "torch.sym_float": torch.sym_float,
    "torch._sym_sqrt": torch.sym_sqrt,
    "FloatTrueDiv": operator.truediv,
    "BitwiseFn_bitwise_and": operator.and_,
    "BitwiseFn_bitwise_or": operator.or_,
    "BitwiseFn_bitwise_xor": operator.xor,
}
_TENSOR_METHODS = ("size", "stride", "storage_offset")
ArgumentPath = tuple[Any, ...]  # The name of an argument, then the keys, indices and attribute names below it.


class Guard:
    """A condition on the sizes of a program's inputs. `leaf_indices` maps each input's path to its index."""

    def __init__(self, source: str, leaf_indices: Mapping[ArgumentPath, int]) -> None:
        self.source, self._leaf_indices = source, leaf_indices
        try:
            self._tree = ast.parse(source, mode="eval").body
        except (SyntaxError, RecursionError) as error:
            raise self._build_error("the guard is not a Python expression") from error

    def evaluate_on_inputs(self, inputs: Sequence[Any]) -> Any:
        """Return the guard's value for the flattened `inputs`: a `SymBool` if their sizes are symbolic, else a bool."""
        return self._evaluate_node(self._tree, inputs)

    def _evaluate_node(self, node: ast.expr, inputs: Sequence[Any]) -> Any:
        evaluate = functools.partial(self._evaluate_node, inputs=inputs)
        match node:
            case ast.Constant(int() | float() as value):
                return value
            case ast.Attribute(ast.Name("math"), "inf"):
                return math.inf
            case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](evaluate(operand))
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](evaluate(left), evaluate(right))
            case ast.BoolOp(op, operands):  # Short-circuiting would guard on the operand that decides the example.
                return functools.reduce(_OPERATORS[type(op)], map(evaluate, operands))
            case ast.IfExp(condition, if_true, if_false):
                return evaluate(if_true if evaluate(condition) else if_false)
            case ast.Subscript(ast.Call() as call, ast.Constant(int() as dimension)):
                return evaluate(call)[dimension]
            case ast.Call(ast.Attribute(tensor, method), [], []) if method in _TENSOR_METHODS:
                return getattr(inputs[self._get_leaf_index(tensor)], method)()
            case ast.Call(function, arguments, []) if ast.unparse(function) in _FUNCTIONS:
                return _FUNCTIONS[ast.unparse(function)](*map(evaluate, arguments))
            case ast.Subscript() | ast.Attribute():
                return inputs[self._get_leaf_index(node)]
        raise self._build_error(f"the expression {ast.unparse(node)} is not supported")

    def _get_leaf_index(self, node: ast.expr) -> int:
        index = self._leaf_indices.get(self._parse_path(node))
        if index is None:
            raise self._build_error(f"{ast.unparse(node)} is not an input of the program")
        return index

    def _parse_path(self, node: ast.expr) -> ArgumentPath:
        match node:
            case ast.Name("L"):
                return ()
            case ast.Attribute(parent, key) | ast.Subscript(parent, ast.Constant(key)):
                return (*self._parse_path(parent), key)
            case ast.Subscript(parent, ast.UnaryOp(ast.USub(), ast.Constant(int() as magnitude))):
                return (*self._parse_path(parent), -magnitude)
        raise self._build_error(f"{ast.unparse(node)} is not an input of the program")

    def _build_error(self, reason: str) -> ExportError:
        return ExportError(f"the library cannot enforce the program's guard {self.source}: {reason}")
