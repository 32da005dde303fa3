"""Prints torch's sympy expressions of sizes as C, and evaluates conditions on them."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import sympy

from .errors import ExportError

_INFIX_OPERATORS = {
    "Add": "+",
    "Mul": "*",
    "And": "&&",
    "Or": "||",
    "BitwiseFn_bitwise_and": "&",
    "BitwiseFn_bitwise_or": "|",
}
_ROUNDING_FUNCTIONS = {"TruncToInt": "trunc", "FloorToInt": "floor", "CeilToInt": "ceil", "RoundToInt": "rint"}
_TEMPLATES = {
    **dict.fromkeys(("FloorDiv", "CleanDiv"), "floor_divide({}, {})"),
    **dict.fromkeys(("Mod", "PythonMod"), "modulo({}, {})"),
    **dict.fromkeys(("FloatTrueDiv", "IntTrueDiv"), "((double){} / {})"),
    **{name: f"(i64){function}({{}})" for name, function in _ROUNDING_FUNCTIONS.items()},
    "ToFloat": "(double){}",
    "TruncToFloat": "trunc({})",
    "FloatPow": "pow({}, {})",
    "PowByNatural": "(i64)pow({}, {})",
    "Identity": "{}",
    "Not": "!{}",
    "Where": "({} ? {} : {})",
}


def render_c_expression(formula: Any, names: Mapping[Any, str]) -> str:
    """Return `formula` as a C expression. `names` maps each symbol to its C expression."""
    formula = sympy.sympify(formula)
    kind = type(formula).__name__
    if formula in names:
        return names[formula]
    if formula in (sympy.true, sympy.false):
        return str(int(bool(formula)))
    if formula.is_Integer:
        return f"{formula}LL"
    if formula.is_Number and formula.is_finite:
        return float(formula).hex()
    if formula.is_Piecewise:
        branches = "".join(
            f"{render_c_expression(condition, names)} ? {render_c_expression(value, names)} : "
            for value, condition in formula.args
        )
        return f"({branches}0)"
    operands = [render_c_expression(operand, names) for operand in formula.args]
    if formula.is_Relational:
        return f"({operands[0]} {formula.rel_op} {operands[1]})"
    if kind in _INFIX_OPERATORS:
        return f"({f' {_INFIX_OPERATORS[kind]} '.join(operands)})"
    if kind in _TEMPLATES:
        return _TEMPLATES[kind].format(*operands)
    if kind in ("Max", "Min"):
        function = f"{kind.lower()}_i64" if formula.is_integer else f"f{kind.lower()}"
        return functools.reduce(lambda a, b: f"{function}({a}, {b})", operands)
    if kind == "Pow":
        is_natural = formula.exp.is_Integer and formula.exp > 0
        if is_natural:
            return f"({' * '.join([operands[0]] * int(formula.exp))})"
        return f"pow({operands[0]}, {operands[1]})"
    if kind.startswith("OpaqueUnaryFn_"):
        return f"{kind.removeprefix('OpaqueUnaryFn_')}({operands[0]})"
    raise ExportError(f"the program computes {formula} from its sizes, and an exported library does not support {kind}")


def evaluate_condition(condition: Any, point: Mapping[Any, int]) -> bool:
    """Return whether `condition` is true for the symbol values in `point`. A division by zero makes it false."""
    try:
        return bool(sympy.sympify(condition).subs(point))
    except ZeroDivisionError:
        return False
