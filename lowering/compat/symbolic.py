"""Conversions between torch's symbolic numbers and sympy expressions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import sympy
import torch
from torch.utils._sympy import functions as size_functions

__all__ = ["size_functions"]


def is_nested_int(size: torch.SymInt) -> bool:
    """Return whether `size` is the ragged dimension of a nested tensor, which is a token and not a number."""
    return bool(size.node.is_nested_int())


def get_expression(value: Any) -> Any:
    """Return the sympy expression of an int or a symbolic number."""
    return value.node.expr if isinstance(value, torch.SymInt | torch.SymFloat) else sympy.Integer(value)


def get_hint_and_bounds(value: torch.SymInt) -> tuple[int | None, Any, Any]:
    """Return the hint of a symbolic integer (None if it is data-dependent), and its lower and upper bounds."""
    if is_nested_int(value):  # Its hint is a token that differs between processes, and its symbol has no range.
        return None, -sympy.oo, sympy.oo
    node: Any = value.node
    bounds = node.shape_env.bound_sympy(node.expr)
    return node.hint, bounds.lower, bounds.upper


def build_size_node(graph: torch.fx.Graph, number: int | torch.SymInt, symbol_nodes: Sequence[torch.fx.Node]) -> Any:
    """Add nodes to `graph` that compute `number` from `symbol_nodes`. Return the last node, or a constant."""
    if (size_expression := get_expression(number)).is_number:
        return int(size_expression)
    tracer = torch.fx.proxy.GraphAppendingTracer(graph)
    symbols = {get_expression(node.meta["val"]): torch.fx.Proxy(node, tracer) for node in symbol_nodes}
    result = evaluate_sympy(size_expression, symbols).node

    def propagate_value(node: Any) -> Any:
        if "val" not in node.meta:
            node.meta["val"] = node.target(*torch.fx.map_arg(node.args, propagate_value))
        return node.meta["val"]

    propagate_value(result)
    return result


def evaluate_sympy(formula: Any, sizes: Mapping[Any, Any]) -> Any:
    """Evaluate the sympy `formula`, where `sizes` maps its symbols to symbolic integers or proxies."""
    from torch.utils._sympy.interp import sympy_interp
    from torch.utils._sympy.reference import PythonReferenceAnalysis

    return int(formula) if formula.is_number else sympy_interp(PythonReferenceAnalysis, dict(sizes), formula)
