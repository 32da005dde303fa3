"""Rules for views. Each maps its own index to an index of its source, and accesses no memory."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from uopc.codegen.ir import ZERO, Operand, UOp, as_index
from uopc.codegen.ir.index import compute_offset, get_row_major_strides, multiply_indices, unflatten_index

from ..context import Context
from ..plan import Shape
from ..registry import rule
from ..tensor import Index, Tensor

aten = torch.ops.aten


def replace_coordinate(index: Sequence[UOp], dim: int, coordinate: UOp) -> Index:
    return (*index[:dim], coordinate, *index[dim + 1 :])


def wrap_negative_index(position: Operand, extent: UOp) -> UOp:
    """Return `position`, plus `extent` if it is negative, as in Python indexing."""
    position = as_index(position)
    return (position < 0).where(position + extent, position)


def reshape_tensor(x: Tensor, shape: Shape) -> Tensor:
    """View `x` as `shape`. Dimensions are grouped by equal size, so only those that merge or split need divisions."""
    groups, start = [], (0, 0)
    for ends in itertools.product(range(1, x.ndim + 1), range(1, len(shape) + 1)):
        is_next = ends[0] > start[0] and ends[1] > start[1]
        if is_next and multiply_indices(x.shape[start[0] : ends[0]]) is multiply_indices(shape[start[1] : ends[1]]):
            groups.append((x.shape[start[0] : ends[0]], slice(start[1], ends[1])))
            start = ends
    groups.append((x.shape[start[0] :], slice(start[1], None)))
    return x.view(
        shape,
        lambda i: [
            p
            for old, new in groups
            for p in unflatten_index(compute_offset(i[new], get_row_major_strides(shape[new])), old)
        ],
    )


def permute_tensor(x: Tensor, dims: Sequence[int]) -> Tensor:
    dims = [dim % x.ndim for dim in dims]
    return x.view((x.shape[dim] for dim in dims), lambda i: [i[dims.index(dim)] for dim in range(x.ndim)])


def narrow_tensor(x: Tensor, dim: int, start: UOp, shape: Shape, step: Operand = 1) -> Tensor:
    return x.view(shape, lambda i: replace_coordinate(i, dim, start + i[dim] * step))


@rule(aten.view.default, aten._unsafe_view, aten._reshape_alias, aten.alias, aten.detach, aten.squeeze, aten.unsqueeze)
def view(context: Context, x: Tensor, *_: Any) -> Tensor:
    return reshape_tensor(x, context.shape)


@rule(aten.permute.default)
def permute(context: Context, x: Tensor, dims: Sequence[int]) -> Tensor:
    return permute_tensor(x, dims)


@rule(aten.transpose.int, aten.t.default)
def transpose(context: Context, x: Tensor, first: int = 0, second: int = -1) -> Tensor:
    dims = list(range(x.ndim))
    if dims:
        dims[first], dims[second] = dims[second], dims[first]
    return permute_tensor(x, dims)


@rule(aten.expand.default)
def expand(context: Context, x: Tensor, *_: Any, **__: Any) -> Tensor:
    return x.view(context.shape, lambda i: i[len(i) - x.ndim :])


@rule(aten.slice.Tensor)
def slice_(context: Context, x: Tensor, dim: int, start: Operand | None, end: Operand | None, step: Operand) -> Tensor:
    first = wrap_negative_index(0 if start is None else start, x.shape[dim]).maximum(0)
    return narrow_tensor(x, dim % x.ndim, first, context.shape, step)


@rule(aten.select.int)
def select(context: Context, x: Tensor, dim: int, position: Operand) -> Tensor:
    dim %= x.ndim
    index = wrap_negative_index(position, x.shape[dim])
    context.require_sizes(index >= 0, index < x.shape[dim])
    return x.view(context.shape, lambda i: (*i[:dim], index, *i[dim:]))


@rule(aten.split.Tensor, aten.split_with_sizes.default)
def split(context: Context, x: Tensor, _: Any, dim: int) -> list[Tensor]:
    shapes = [layout.shape for layout in context.results if layout]
    starts = itertools.accumulate((shape[dim] for shape in shapes), initial=ZERO)
    return [narrow_tensor(x, dim % x.ndim, start, shape) for start, shape in zip(starts, shapes, strict=False)]


@rule(aten.unbind.int)
def unbind(context: Context, x: Tensor, dim: int) -> list[Tensor]:
    return [select(context, x, dim, position) for position in range(len(context.results))]


def get_diagonal_source_index(i: Index, offset: int, first: int, second: int) -> Index:
    """Return the source index of element `i` of the diagonal over dimensions `first` and `second`."""
    rank, others = len(i) + 1, iter(i)
    on_diagonal = {first % rank: i[-1] + max(-offset, 0), second % rank: i[-1] + max(offset, 0)}
    return tuple(on_diagonal[dim] if dim in on_diagonal else next(others) for dim in range(rank))


@rule(aten.diagonal.default)
def diagonal(context: Context, x: Tensor, offset: int, first: int, second: int) -> Tensor:
    return x.view(context.shape, lambda i: get_diagonal_source_index(i, offset, first, second))


@rule(aten.unfold.default)
def unfold(context: Context, x: Tensor, dim: int, size: int, step: int) -> Tensor:
    return x.view(
        context.shape, lambda i: replace_coordinate(i[:-1], dim % x.ndim, i[:-1][dim] * step + i[-1]) if x.ndim else ()
    )
