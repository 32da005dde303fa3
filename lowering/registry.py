"""The registry of lowering rules, keyed by operator."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from .compat.operators import HigherOrderOperator, OpOverload, OpOverloadPacket

Rule = TypeVar("Rule", bound=Callable[..., Any])


class _RuleTable(dict[Any, Callable[..., Any]]):
    """A map from operators to rules. An operator of a library that may not be imported yet is keyed by its name."""

    def __contains__(self, operator: object) -> bool:
        return super().__contains__(operator) or (isinstance(operator, OpOverload) and str(operator) in self)

    def __missing__(self, operator: object) -> Callable[..., Any]:
        if isinstance(operator, str):
            raise KeyError(operator)
        return self[str(operator)]


RULES = _RuleTable()
USER_OPERATORS: set[Any] = set()  # Operators with a user-defined rule, which a cache key cannot identify.


def rule(*operators: OpOverload | OpOverloadPacket | HigherOrderOperator | str) -> Callable[[Rule], Rule]:
    """Return a decorator that registers `function(context, *arguments)` for `operators`, or all their overloads.

    The function receives every argument of the schema, including defaults, by keyword only if it is keyword-only. A
    tensor is a `Tensor`, a symbolic integer is an index UOp, and a symbolic float or bool is a UOp of that type. The
    function returns one `Tensor` per result (None for a result that eager omits), or raises `Unsupported`.
    """

    def register_rule(function: Rule) -> Rule:
        for operator in operators:
            for overload in _get_overloads(operator):
                RULES[overload] = function
        return function

    return register_rule


def _get_overloads(operator: Any) -> list[Any]:
    is_packet = type(operator) is OpOverloadPacket
    return [getattr(operator, name) for name in operator.overloads()] if is_packet else [operator]
