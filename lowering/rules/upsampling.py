"""Rules for upsampling, which torch always decomposes into gathers at indices computed from `arange`.

With an integer scale factor, those indices are `i // factor` except at the edges. In that form, a vector needs one load
and a shuffle instead of a gather.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from uopc.codegen import ir
from uopc.codegen.ir import ONE, ZERO, Op, UOp

from ..compat.operators import OpOverload
from ..compat.tracing import unset_fake_temporarily
from ..context import Context
from ..registry import rule
from ..tensor import Index, Tensor
from .index_checks import get_clamped_indices, load_checked
from .indexing import AdvancedIndex
from .padding import sum_copy_gradients
from .scatter import index_put
from .views import replace_coordinate
from .windows import Tap

aten = torch.ops.aten
MAX_CONSTANT_DEPTH = 12  # Limit on the operators between `arange` and the indices, which bounds the search.
MAX_SCALE_FACTOR = 8  # The backward is unrolled by the scale factor.


class RepeatPattern(NamedTuple):
    """An index table: `first` for i < `start`, `last` for i >= `stop`, and `(i + shift) // factor` otherwise."""

    factor: int
    shift: int
    start: int
    stop: int
    first: int
    last: int
    length: int

    def get_output_taps(self, position: UOp) -> list[Tap]:
        """Return the output indices that read the input at `position`."""
        steps = (position * self.factor - self.shift + step for step in range(self.factor))
        return [
            *(Tap(step, (step >= self.start) & (step < self.stop)) for step in steps),
            *(Tap(ir.const(step), position.eq(self.first)) for step in range(self.start)),
            *(Tap(ir.const(step), position.eq(self.last)) for step in range(self.stop, self.length)),
        ]


def _evaluate_constant(node: Node, depth: int = MAX_CONSTANT_DEPTH) -> torch.Tensor | None:
    """Return the value of `node`, or None if it depends on an input or is more than `depth` operators deep."""
    if not depth or not isinstance(node.target, OpOverload):
        return None
    is_formula = node.target.is_view or torch.Tag.pointwise in node.target.tags
    if not is_formula and node.target.overloadpacket not in (aten.arange, aten._to_copy):
        return None
    operands = {source: _evaluate_constant(source, depth - 1) for source in node.all_input_nodes}
    if any(value is None for value in operands.values()):
        return None
    args, kwargs = map_arg((node.args, node.kwargs), operands.__getitem__)
    value: torch.Tensor = node.target(*args, **{**kwargs, **({"device": "cpu"} if "device" in kwargs else {})})
    return value


@unset_fake_temporarily()
def _match_repeat_pattern(node: Node, extent: UOp) -> RepeatPattern | None:
    table = _evaluate_constant(node) if extent.op is Op.CONST else None
    if table is None or table.numel() != max(table.shape, default=0) or table.numel() % extent.arg:
        return None
    source_indices, factor = table.flatten().tolist(), table.numel() // extent.arg
    if min(source_indices) < 0 or max(source_indices) >= extent.arg:
        return None
    for shift in sorted(range(-2 * factor, 2 * factor + 1), key=abs):
        matching = [i for i, position in enumerate(source_indices) if position == (i + shift) // factor]
        start, stop = (matching[0], matching[-1] + 1) if matching else (0, 0)
        has_flat_ends = set(source_indices[:start]) <= {source_indices[0]} and set(source_indices[stop:]) <= {
            source_indices[-1]
        }
        if len(matching) == stop - start > max(0, len(source_indices) - 4 * factor - 1) and has_flat_ends:
            return RepeatPattern(factor, shift, start, stop, source_indices[0], source_indices[-1], len(source_indices))
    return None


def _match_repeat_patterns(context: Context, advanced_index: AdvancedIndex) -> dict[int, RepeatPattern]:
    nodes: Sequence[Node] = context.node.args[1]  # type: ignore[assignment]
    return {
        dim: pattern
        for dim in advanced_index.indices
        if (pattern := _match_repeat_pattern(nodes[dim], advanced_index.x.shape[dim]))
    }


@rule(aten._unsafe_index.Tensor)
def unsafe_index(context: Context, x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    advanced_index = AdvancedIndex(x, indices, is_trusted=True)
    patterns = _match_repeat_patterns(context, advanced_index)
    if not patterns:
        return context.tensor(lambda i: load_checked(x, advanced_index.get_source_index(i)))

    def load_element(i: Index) -> UOp:
        position, edge_case = get_clamped_indices(advanced_index.get_source_index(i)), None
        for dim, pattern in patterns.items():
            index_tensor, index_coordinates = advanced_index.indices[dim], i[advanced_index.index_dims]
            pairs = zip(
                index_coordinates[len(index_coordinates) - index_tensor.ndim :], index_tensor.shape, strict=True
            )
            output_index = next((axis for axis, extent in pairs if extent is not ONE), ZERO)
            if (pattern.start, pattern.stop) == (0, pattern.length):
                position = replace_coordinate(position, dim, (output_index + pattern.shift) // pattern.factor)
            elif not context.machine.has_fast_gathers and dim == x.ndim - 1 and x.layout.strides[-1] is ONE:
                edge_case = output_index, pattern
        if edge_case is None:
            return x[position]
        output_index, pattern = edge_case
        is_before, is_after = output_index < pattern.start, output_index >= pattern.stop
        middle = ir.gated(x[(*position[:-1], (output_index + pattern.shift) // pattern.factor)], ~is_before & ~is_after)
        return is_before.where(
            x[(*position[:-1], pattern.first)], is_after.where(x[(*position[:-1], pattern.last)], middle)
        )

    return context.tensor(load_element)


@rule(aten._unsafe_index_put.default)
def unsafe_index_put(
    context: Context, x: Tensor, indices: Sequence[Tensor | None], grad: Tensor, accumulate: bool
) -> Tensor:
    """Lower the backward of upsampling to a sum over a few neighbours, if each trailing index is a repeat pattern."""
    advanced_index = AdvancedIndex(x, indices, is_trusted=True)
    patterns = _match_repeat_patterns(context, advanced_index)
    is_separable = all(
        dim in patterns
        and patterns[dim].factor <= MAX_SCALE_FACTOR
        and index_tensor.shape == (index_tensor.numel, *[ONE] * (x.ndim - 1 - dim))
        for dim, index_tensor in advanced_index.indices.items()
    )
    if not (accumulate and is_separable and grad.shape == advanced_index.shape and grad.ndim == x.ndim):
        return index_put(context, x, indices, grad, accumulate)
    for pass_index, (dim, pattern) in enumerate(patterns.items()):
        grad = sum_copy_gradients(
            context, context.reused(grad) if pass_index else grad, dim, x.shape[dim], pattern.get_output_taps
        )
    return context.tensor(lambda i: x[i] + grad[i])
