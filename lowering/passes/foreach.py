"""Unroll `_foreach_*` operators into one operator per tensor, so that an optimizer step fuses per parameter."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from ..compat.operators import OpOverload, get_schema
from ..registry import RULES

FOREACH_PREFIX = "aten::_foreach_"
OPERATOR_ALIASES = {"maximum": "clamp_min", "minimum": "clamp_max", "norm": "linalg_vector_norm"}


def unroll_foreach(graph: Graph) -> None:
    for node in list(graph.nodes):
        if not isinstance(node.target, OpOverload) or not get_schema(node.target).name.startswith(FOREACH_PREFIX):
            continue
        if get_schema(node.target).is_mutable or any(user.target is not operator.getitem for user in node.users):
            continue
        is_power = node.target is torch.ops.aten._foreach_pow.ScalarAndTensor
        if is_power and not all(_is_known_contiguous(fake) for fake in node.meta["val"]):
            continue  # Eager's results are contiguous, but the traced results are not.
        calls = {user: _build_single_call(node, user.args[1]) for user in node.users}
        if not all(calls.values()):
            continue
        for user, call in calls.items():
            assert call is not None
            node.prepend(user)  # A later node may overwrite its inputs.
            user.target, user.args, user.kwargs = call
        graph.erase_node(node)


def _build_single_call(node: Node, index: Any) -> tuple[OpOverload, tuple[Any, ...], dict[str, Any]] | None:
    """Return the operator and arguments that compute result `index` of `node`, or None if no rule matches."""
    foreach_schema = get_schema(node.target)  # type: ignore[arg-type]
    name = foreach_schema.name.removeprefix(FOREACH_PREFIX)
    packet = getattr(torch.ops.aten, OPERATOR_ALIASES.get(name, name), None)
    arguments = (
        dict(zip((parameter.name for parameter in foreach_schema.arguments), node.args, strict=False)) | node.kwargs
    )
    arguments = {key: value[index] if isinstance(value, list | tuple) else value for key, value in arguments.items()}
    for overload in (getattr(packet, overload) for overload in packet.overloads()) if packet else ():
        single_schema = get_schema(overload)
        if overload not in RULES or single_schema.is_mutable or len(single_schema.arguments) < len(arguments):
            continue
        names = [parameter.name for parameter in single_schema.arguments]
        bound = {key if key in names else names[i]: value for i, (key, value) in enumerate(arguments.items())}
        if all(
            _matches_parameter_type(p, bound[p.name]) if p.name in bound else p.has_default_value()
            for p in single_schema.arguments
        ):
            args = tuple(bound.pop(p.name, p.default_value) for p in single_schema.arguments if not p.kwarg_only)
            return overload, args, bound
    return None


def _is_known_contiguous(fake: torch.Tensor) -> bool:
    return all(type(number) is int for number in (*fake.shape, *fake.stride())) and fake.is_contiguous()


def _matches_parameter_type(parameter: Any, value: Any) -> bool:
    is_tensor = isinstance(value, Node) and isinstance(value.meta["val"], torch.Tensor)
    return is_tensor == isinstance(parameter.type, torch.TensorType)
