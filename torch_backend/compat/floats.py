"""Specialize a float attribute the first time that `dynamic=True` makes it symbolic.

Most are constant settings, such as a norm's epsilon. If they stay symbolic, Dynamo traces a second time in every
process. An attribute that does change is symbolic from the next compile on, as it would be without `dynamic=True`.
"""

from __future__ import annotations

import types
import weakref
from collections.abc import Iterable
from typing import Any

import sympy
import torch
from torch._dynamo import symbolic_convert
from torch._guards import TracingContext
from torch.fx import GraphModule

from uopc.lowering.compat.symbolic import get_expression

from .aot_compile import IS_IN_AOT_COMPILE

_FIRST_VALUES: weakref.WeakKeyDictionary[types.CodeType, dict[str, float]] = weakref.WeakKeyDictionary()


def specialize_floats(graph: GraphModule) -> None:
    code, floats = get_symbolic_floats()
    if code is None:
        return
    first_values = _FIRST_VALUES.setdefault(code, {})
    specialized = {
        symbol for symbol, (source, value) in floats.items() if first_values.setdefault(source, value) == value
    }
    if not specialized:
        return
    mark_floats_specialized(specialized)
    for node in list(graph.graph.nodes):
        number = node.meta.get("example_value")
        is_float = isinstance(number, torch.SymFloat) and node.op != "placeholder"
        if is_float and get_expression(number).free_symbols <= specialized:
            node.replace_all_uses_with(float(number))  # float() adds a guard on the value.
            graph.graph.erase_node(node)
    graph.recompile()


def clear_float_specializations() -> None:
    _FIRST_VALUES.clear()


def get_symbolic_floats() -> tuple[types.CodeType | None, dict[Any, tuple[str, float]]]:
    """Under `dynamic=True`, return the code being compiled, and each symbolic float attribute's source and value.

    `aot_compile` cannot restart its analysis. There the result has every float, and a code object that no other
    compilation shares.
    """
    context: Any = TracingContext.try_get()
    frame = getattr(symbolic_convert.tls, "current_tx", None)
    if IS_IN_AOT_COMPILE.get():
        code, shape_env, source_filter = compile("", "", "exec"), context.fake_mode.shape_env, ""
    elif context is None or frame is None or torch._dynamo.config.assume_static_by_default:
        return None, {}
    else:
        code, shape_env, source_filter = frame.f_code, frame.output.shape_env, "AttrSource("
    values = shape_env.backed_var_to_val
    floats = (symbol for symbol in shape_env.var_to_sources if isinstance(values.get(symbol), sympy.Float))
    sources = {symbol: repr(shape_env.var_to_sources[symbol][0]) for symbol in floats}
    return code, {
        symbol: (source, float(values[symbol])) for symbol, source in sources.items() if source_filter in source
    }


def mark_floats_specialized(floats: Iterable[Any]) -> None:
    """Declare `floats` specialised. AOTAutograd restarts Dynamo if it finds an undeclared specialisation."""
    for symbol in floats:
        symbolic_convert.TensorifyState.specialize(str(symbol))
