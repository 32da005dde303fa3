"""Finds the loads of a value, and the axes along which they are contiguous."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

from .. import ir
from ..ir import Op, UOp
from ..ir.dtype import UINT32
from ..ir.index import get_stride
from .kernel import get_stride_hint


@lru_cache(maxsize=64)
def find_loads(value: UOp) -> tuple[UOp, ...]:
    """Return the loads in `value` that depend on an axis, except those that fill a stage."""
    stages = ir.find_nodes(value, Op.STAGE)
    return tuple(node for node in ir.toposort(value, skip=stages) if node.op is Op.LOAD and node.free)


def find_contiguous_axis(value: UOp, axes: Sequence[UOp]) -> UOp | None:
    """Return the first of `axes` along which the highest-rank load in `value`, or its packed words, is contiguous."""
    main_load = max(find_loads(value), key=lambda load: len(load.index.free), default=None)
    strides = {axis: get_stride_hint(main_load, axis) for axis in axes if main_load is not None}
    unit_strides = (1, 2, 4) if value.dtype is UINT32 else (1,)
    return next((axis for unit in unit_strides for axis in axes if strides.get(axis) == unit), None)


def find_dense_axes(value: UOp, innermost: UOp | None, axes: Sequence[UOp]) -> list[UOp]:
    """Return `innermost`, preceded by those of `axes` that extend it contiguously, as the taps of a filter do."""
    dense_axes, loads = [] if innermost is None else [innermost], find_loads(value)

    def is_next_outer(axis: UOp) -> bool:
        inner = dense_axes[0]
        is_mergeable = axis not in dense_axes and not axis.extent.free and not inner.extent.free
        return is_mergeable and all(
            has_mergeable_strides(load, axis, inner) and axis not in load.mask.free for load in loads
        )

    while dense_axes and loads and (outer := next(filter(is_next_outer, axes), None)) is not None:
        dense_axes.insert(0, outer)
    return dense_axes


def has_mergeable_strides(access: UOp, outer: UOp, inner: UOp) -> bool:
    """Return whether `access` traverses `outer` and `inner` with one stride, as if they were merged."""
    inner_stride = get_stride(access.index, inner)
    return inner_stride is not None and get_stride(access.index, outer) is inner_stride * inner.extent
