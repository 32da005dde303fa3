"""Rules that load at data-dependent indices."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from uopc.codegen import ir
from uopc.codegen.ir import ZERO, UOp, monoids
from uopc.codegen.ir.dtype import INT32, INT64
from uopc.codegen.ir.index import multiply_indices

from ..context import Context
from ..plan import Shape
from ..registry import rule
from ..tensor import Index, Tensor, Unsupported, format_value, ranges_of
from .data_movement import build_masked_select
from .index_checks import Position, check_index, load_checked
from .views import reshape_tensor

aten = torch.ops.aten


def require_indexable(extent: UOp) -> UOp:
    """Return `extent`, which must not be 0, because an out-of-bounds index is clamped to a valid one."""
    if extent.low < 1:
        raise Unsupported(f"the indexed dimension must not be empty, but its size {format_value(extent)} may be 0")
    return extent


def promote_to_1d(x: Tensor) -> Tensor:
    return x if x.ndim else reshape_tensor(x, (ir.ONE,))


class AdvancedIndex:
    """The shape of `x[indices]`, and the map from its indices to those of `x`."""

    def __init__(self, x: Tensor, indices: Sequence[Tensor | None], is_trusted: bool = False) -> None:
        self.x, self.is_trusted = x, is_trusted
        self.indices = {dim: index for dim, index in enumerate(indices) if index is not None}
        if not self.indices or any(index.dtype not in (INT32, INT64) for index in self.indices.values()):
            raise Unsupported(
                "expected int32 or int64 index tensors (a mask gives a data-dependent shape), got "
                f"indices={format_value(indices)}"
            )
        for dim in self.indices:
            require_indexable(x.shape[dim])
        first, last = min(self.indices), max(self.indices)
        # The index dimensions replace the indexed dimensions if those are adjacent, and otherwise come first.
        start = first if last - first + 1 == len(self.indices) else 0
        index_shape = broadcast_shapes([index.shape for index in self.indices.values()])
        other_extents = [extent for dim, extent in enumerate(x.shape) if dim not in self.indices]
        self.shape = (*other_extents[:start], *index_shape, *other_extents[start:])
        self.index_dims = slice(start, start + len(index_shape))

    def get_source_index(self, i: Index) -> list[Position]:
        others = iter((*i[: self.index_dims.start], *i[self.index_dims.stop :]))
        return [
            check_index(
                self.indices[dim].load_broadcast(i[self.index_dims]), extent, wrap=True, is_trusted=self.is_trusted
            )
            if dim in self.indices
            else next(others)
            for dim, extent in enumerate(self.x.shape)
        ]


def broadcast_shapes(shapes: Sequence[Shape]) -> Shape:
    rank = max(map(len, shapes))
    padded = [(ir.ONE,) * (rank - len(shape)) + shape for shape in shapes]
    return tuple(next((e for e in extents if e is not ir.ONE), ir.ONE) for extents in zip(*padded, strict=True))


@rule(aten.index.Tensor)
def index(context: Context, x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    advanced_index = AdvancedIndex(x, indices)
    return context.tensor(lambda i: load_checked(x, advanced_index.get_source_index(i)))


@rule(aten.embedding.default)
def embedding(context: Context, weight: Tensor, indices: Tensor, *_: Any) -> Tensor:
    rows = require_indexable(weight.shape[0])
    if 2 * ir.get_size_hint(weight.base.numel) <= ir.get_size_hint(multiply_indices(context.shape)):
        # Each row is loaded many times, and even an inlined reshape costs divisions.
        context.materialize_tensor(weight)
    return context.tensor(lambda i: load_checked(weight, (check_index(indices[i[:-1]], rows), i[-1])))


def replace_with_checked_index(i: Index, dim: int, x: Tensor, value: UOp) -> list[Position]:
    """Return the index `i` into `x`, with its coordinate along `dim` replaced by the bounds-checked `value`."""
    return [check_index(value, x.shape[d]) if d == dim % x.ndim else i[d] for d in range(x.ndim)]


@rule(aten.gather.default)
def gather(context: Context, x: Tensor, dim: int, indices: Tensor, **_: Any) -> Tensor:
    x, indices = promote_to_1d(x), promote_to_1d(indices)
    require_indexable(x.shape[dim])
    if indices.ndim != x.ndim:  # Eager allows this only if the result is empty.
        return context.tensor(lambda i: ir.const(0, x.dtype.compute_dtype))
    return context.tensor(lambda i: load_checked(x, replace_with_checked_index(i, dim, x, indices[i or (ZERO,)])))


@rule(aten.index_select.default)
def index_select(context: Context, x: Tensor, dim: int, indices: Tensor) -> Tensor:
    x, indices = promote_to_1d(x), promote_to_1d(indices)
    require_indexable(x.shape[dim])
    return context.tensor(
        lambda i: load_checked(x, replace_with_checked_index(i, dim, x, indices[i[dim] if i else ZERO]))
    )


@rule(aten.take.default)
def take(context: Context, x: Tensor, indices: Tensor) -> Tensor:
    flat = reshape_tensor(x, (require_indexable(x.numel),))
    return context.tensor(lambda i: load_checked(flat, [check_index(indices[i], x.numel, wrap=True)]))


@rule(aten.masked_scatter.default)
def masked_scatter(context: Context, x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    """Lower to a gather: each element where `mask` is true loads from `source` at its prefix count."""
    flat = reshape_tensor(source, (require_indexable(source.numel),))
    (ranks,) = context.compute(lambda i: ir.scan(monoids.SUM, [mask.load_broadcast(i).cast(INT64)], ranges_of(i)))
    return context.tensor(
        lambda i: build_masked_select(
            mask.load_broadcast(i), load_checked(flat, [check_index(ranks[i] - 1, source.numel)]), x.load_broadcast(i)
        )
    )
