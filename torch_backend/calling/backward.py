"""Runs a backward graph. It is compiled at its first call, specialised for the outputs that the loss uses."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import GraphModule, Interpreter

from uopc.lowering.compat.descriptors import get_tangent_output
from uopc.lowering.passes.gradients import prune_absent_tangents

from ..compat.autograd import is_forward_ad_active, restore_transforms
from ..compat.autograd_function import NONE_PLACEHOLDER_ATTRIBUTE, UnsupportedTangent

aten = torch.ops.aten
BoxedFunction = Callable[[list[Any]], Any]  # Takes its inputs as one list, and clears the list.
AbsentIndices = tuple[int, ...]  # The indices of the tangent inputs that are None.
MAX_VARIANTS = 16  # Per graph. Any further combination of absent tangents runs through ATen.
_SUPPORTED_TYPES = frozenset({torch.Tensor, torch.nn.Parameter, int, float, bool, type(None)})


@dataclass
class LazyBackward:
    get_graph: Callable[[], GraphModule]
    tangent_indices: list[list[int]]  # The input indices of each output's tangent. A subclass has several.
    compile_variant: Callable[[AbsentIndices, Callable[[], GraphModule]], BoxedFunction]
    variants: dict[AbsentIndices, BoxedFunction] = field(default_factory=dict)

    def __call__(self, values: list[Any]) -> Any:
        absent_indices: AbsentIndices = ()
        for indices in self.tangent_indices:
            index = indices[0] - len(absent_indices)
            if values[index] is None:
                del values[index]
                absent_indices += tuple(indices)
        is_supported = _SUPPORTED_TYPES.issuperset(map(type, values)) or not any(map(_is_unsupported, values))
        variant = is_supported and not is_forward_ad_active() and self.get_variant(absent_indices)
        return (variant or self._build_aten_fallback(absent_indices))(values)

    def get_variant(self, absent_indices: AbsentIndices) -> BoxedFunction | None:
        """Return the code for a call without the tangents `absent_indices`, or None if the variant limit is reached."""
        if absent_indices not in self.variants and len(self.variants) < MAX_VARIANTS:
            placeholder_indices: list[int] = []

            def prune_graph() -> GraphModule:
                graph, placeholder_indices[:] = prune_absent_tangents(self.get_graph(), absent_indices)
                return graph

            self.variants[absent_indices] = _mark_placeholders(
                self.compile_variant(absent_indices, prune_graph), placeholder_indices
            )
        return self.variants.get(absent_indices)

    def _build_aten_fallback(self, absent_indices: AbsentIndices) -> BoxedFunction:
        graph, placeholder_indices = prune_absent_tangents(self.get_graph(), absent_indices)

        def run_backward(values: list[Any]) -> Any:
            transforms = next((value.transforms for value in values if isinstance(value, UnsupportedTangent)), [])
            with restore_transforms(transforms):
                return _LayoutAgnosticInterpreter(graph).run(
                    *(v.tensor if isinstance(v, UnsupportedTangent) else v for v in values)
                )

        return _mark_placeholders(run_backward, placeholder_indices)


def get_tangent_indices(graph: GraphModule) -> list[list[int]]:
    """Return the input indices of each tangent of a backward `graph`."""
    indices_by_output: dict[object, list[int]] = {}
    for index, node in enumerate(graph.graph.find_nodes(op="placeholder")):
        if owner := get_tangent_output(node):
            indices_by_output.setdefault(owner, []).append(index)
    return list(indices_by_output.values())


def _is_unsupported(value: Any) -> bool:
    """Return whether kernels cannot read `value`. A saved-tensor hook may unpack a tensor as any subclass."""
    return type(value) not in _SUPPORTED_TYPES and isinstance(value, torch.Tensor | UnsupportedTangent)


def _mark_placeholders(backward: BoxedFunction, placeholder_indices: Sequence[int]) -> BoxedFunction:
    """Wrap `backward` to set `NONE_PLACEHOLDER_ATTRIBUTE` on the gradients at `placeholder_indices`."""

    def run_backward(values: list[Any]) -> Any:
        gradients = backward(values)
        for index in placeholder_indices:
            setattr(gradients[index], NONE_PLACEHOLDER_ATTRIBUTE, True)
        return gradients

    return run_backward if placeholder_indices else backward


class _LayoutAgnosticInterpreter(Interpreter):
    """Runs an aten graph on tensors whose strides and batch dimensions differ from the traced ones."""

    def call_function(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if target in (aten.view.default, aten._unsafe_view.default):
            target = aten.reshape.default
        return args[0] if target in (aten.alias.default, aten.detach.default) else target(*args, **kwargs)
