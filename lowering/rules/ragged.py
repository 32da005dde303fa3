"""Rules for operators over data-dependent row ranges: segment reductions, jagged tensors and grouped matmuls."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from uopc.codegen import ir
from uopc.codegen.ir import ZERO, ErrorCode, Monoid, UOp, get_size_hint, monoids
from uopc.codegen.ir.dtype import INDEX, INT64

from ..context import Context
from ..kernels import build_store
from ..registry import rule
from ..tensor import Index, Tensor, Unsupported, create_axes, format_value, ranges_of
from .data_movement import build_masked_select
from .matmul import prepare_operand

aten = torch.ops.aten


class Segments:
    """`count` consecutive row ranges. Segment `n` covers the rows from `get_offset(n)` to `get_offset(n + 1)`.

    Decreasing or out-of-bounds offsets report an index error. The offsets that kernels use are clamped first.
    """

    def __init__(
        self,
        context: Context,
        get_offset: Callable[[UOp], UOp],
        count: UOp,
        rows: UOp,
        covers: Sequence[bool] = (False, False),
    ) -> None:
        """`covers` specifies whether the segments must start at row 0, and whether they must end at `rows`."""
        if count.low < 1:
            raise Unsupported(f"expected at least 1 segment, but the segment count {format_value(count)} may be 0")
        self.context, self.count, self.row_count, limit = context, count, rows, rows.cast(INT64)

        def check_offsets(i: Index) -> list[UOp]:
            start, end = (get_offset(i[0] + step).cast(INT64) for step in (0, 1))
            failed = (start < 0) | (end < start) | (end > limit)
            failed |= i[0].eq(0) & start.ne(0) if covers[0] else ir.FALSE
            failed |= i[0].eq(count - 1) & end.ne(limit) if covers[1] else ir.FALSE
            return [failed.where(0, start), ir.check(failed.where(0, end - start), failed, ErrorCode.INDEX)]

        self._starts, self._lengths = context.compute(check_offsets, [count])

    def get_start(self, segment: UOp) -> UOp:
        return self._starts[segment].cast(INDEX).maximum(0).minimum(self.row_count)

    def get_length(self, segment: UOp) -> UOp:
        return ir.build_loaded_extent(
            self._lengths[segment], self.row_count, max(get_size_hint(self.row_count) // get_size_hint(self.count), 1)
        )

    def create_row_axis(self, segment: UOp) -> tuple[Index, UOp]:
        """Return a reduction axis over `segment`, and the corresponding row index."""
        axes = self.context.axes([self.get_length(segment)])
        return axes, self.get_start(segment) + axes[0]

    def reduce_segment(self, monoid: Monoid, segment: UOp, value: Callable[[UOp], UOp]) -> UOp:
        axes, row = self.create_row_axis(segment)
        return ir.reduce(monoid, [value(row)], ranges_of(axes))[0]

    def build_result(self, result_index: int, element: Callable[[UOp, UOp, Index], UOp]) -> Tensor:
        """Build result `result_index` from `element(segment, row, other_axes)`. Rows outside all segments are 0."""
        context, layout = self.context, self.context.results[result_index]
        assert layout is not None
        storage = context.graph.steps.create_storage(layout)
        (segment,) = create_axes([self.count], "run")
        other_axes = create_axes(layout.shape[1:])
        last = self.count - 1
        end = self.get_start(last) + self.get_length(last)
        row, all_rows = ir.axis("row", self.get_length(segment)), create_axes(layout.shape[:1], "row")
        is_outside, zero = (
            (all_rows[0] < self.get_start(ZERO)) | (all_rows[0] >= end),
            ir.const(0, layout.dtype.compute_dtype),
        )
        context.emit_kernel(
            [build_store(storage, (*all_rows, *other_axes), zero, ranges_of(all_rows, other_axes), mask=is_outside)]
        )
        position = (self.get_start(segment) + row, *other_axes)
        context.emit_kernel(
            [build_store(storage, position, element(segment, row, other_axes), ranges_of((segment, row), other_axes))]
        )
        return context.graph.wrap_storage(storage)


def _build_group_segments(context: Context, ends: Tensor | None, rows: UOp) -> Segments:
    if ends is None or ends.ndim != 1:
        raise Unsupported(f"grouped_mm requires a 1-D offs tensor, got offs={format_value(ends)}")
    if not context.dtype.is_float:
        raise Unsupported(f"grouped_mm requires a floating-point dtype, got {format_value(context.dtype)}")
    return Segments(
        context, lambda n: build_masked_select(n > 0, ends[n - 1].cast(INT64), ir.const(0, INT64)), ends.shape[0], rows
    )


def _multiply_by_group_weights(context: Context, groups: Segments, x: Tensor, weights: Tensor) -> Tensor:
    def compute_element(group: UOp, row: UOp, i: Index) -> UOp:
        (k,) = inner = context.axes(x.shape[1:])
        return ir.reduce(
            monoids.DOT, [x[groups.get_start(group) + row, k] * weights[group, k, i[0]]], ranges_of(inner)
        )[0]

    return groups.build_result(0, compute_element)


def _contract_group_rows(context: Context, groups: Segments, a: Tensor, b: Tensor, result_index: int) -> Tensor:
    """Compute `a[rows].T @ b[rows]` for the rows of each group, as result `result_index`."""
    layout = context.results[result_index]
    assert layout is not None

    def compute_elements(i: Index) -> list[UOp]:
        return [groups.reduce_segment(monoids.DOT, i[0], lambda row: a[row, i[1]] * b[row, i[2]])]

    return context.compute(compute_elements, layout.shape, layout.strides)[0]


def _transpose_matrices(x: Tensor) -> Tensor:
    return x.view((*x.shape[:-2], x.shape[-1], x.shape[-2]), lambda i: (*i[:-2], i[-1], i[-2]))


# The aten operator can only be traced in bfloat16, so `transformers` defines another for the other dtypes.
@rule(aten._grouped_mm.default, "transformers.grouped_mm_fallback.default")
def grouped_mm(context: Context, a: Tensor, b: Tensor, ends: Tensor | None, bias: Any = None, *_: Any) -> Tensor:
    if a.ndim != 2 or bias is not None or a.dtype is not b.dtype:
        raise Unsupported(
            f"grouped_mm requires a 2-D first operand, equal dtypes and bias=None, got {format_value(a)}, "
            f"{format_value(b)} and bias={format_value(bias)}"
        )
    a, b = prepare_operand(context, a), prepare_operand(context, b)
    if b.ndim == 2:
        return _contract_group_rows(
            context, _build_group_segments(context, ends, b.shape[0]), _transpose_matrices(a), b, 0
        )
    return _multiply_by_group_weights(context, _build_group_segments(context, ends, a.shape[0]), a, b)


@rule("transformers.grouped_mm_fallback_backward.default")
def grouped_mm_fallback_backward(
    context: Context, x: Tensor, weights: Tensor, ends: Tensor, grad: Tensor
) -> list[Tensor]:
    groups = _build_group_segments(context, ends, x.shape[0])
    x, weights, grad = (prepare_operand(context, operand) for operand in (x, weights, grad))
    return [
        _multiply_by_group_weights(context, groups, grad, _transpose_matrices(weights)),
        _contract_group_rows(context, groups, x, grad, 1),
    ]


_SEGMENT_MONOIDS = {
    "sum": monoids.SUM,
    "mean": monoids.SUM,
    "prod": monoids.PROD,
    "max": monoids.MAX,
    "min": monoids.MIN,
}


def _build_segments(
    context: Context, data: Tensor, *, lengths: Any, offsets: Any, axis: int, unsafe: bool, **_: Any
) -> Segments:
    boundaries = offsets or lengths
    if not context.machine.supports_segments:
        raise Unsupported(f"segment_reduce is generated only for a CPU, got device {data.device}")
    if boundaries is None or boundaries.ndim != 1 or axis % data.ndim:
        raise Unsupported(
            f"segment_reduce requires axis=0 and 1-D lengths or offsets, got axis={axis} and {format_value(boundaries)}"
        )
    if not data.dtype.is_float or data.dtype.is_half:  # Eager rounds float16 and bfloat16 after each step.
        raise Unsupported(f"segment_reduce supports float32 and float64 data, got {format_value(data.dtype)}")
    if offsets is not None:
        return Segments(context, lambda n: offsets[n], offsets.shape[0] - 1, data.shape[0])
    (ends,) = context.compute(
        lambda i: ir.scan(monoids.SUM, [boundaries[i].cast(INT64)], ranges_of(i)), boundaries.shape
    )

    def get_offset(n: UOp) -> UOp:
        return build_masked_select(n > 0, ends[n - 1], ir.const(0, INT64))

    return Segments(context, get_offset, boundaries.shape[0], data.shape[0], covers=(True, not unsafe))


@rule(aten.segment_reduce.default)
def segment_reduce(context: Context, data: Tensor, reduction: str, **settings: Any) -> Tensor:
    initial = settings["initial"]
    if reduction not in _SEGMENT_MONOIDS or settings["indices"] is not None or isinstance(initial, UOp):
        raise Unsupported(
            f"segment_reduce requires reduce in {list(_SEGMENT_MONOIDS)}, indices=None and a constant initial, got "
            f"reduce={reduction!r}, indices={format_value(settings['indices'])} and initial={format_value(initial)}"
        )
    segments, monoid = _build_segments(context, data, **settings), _SEGMENT_MONOIDS[reduction]

    def compute_elements(i: Index) -> list[UOp]:
        total = segments.reduce_segment(monoid, i[0], lambda row: data[(row, *i[1:])])
        total = total if initial is None else monoid.combine((total.as_operand(initial),), (total,))[0]
        length = segments.get_length(i[0]).cast(total.dtype)
        return [
            (length > 0).where(total / length, math.nan if initial is None else total) if reduction == "mean" else total
        ]

    return context.compute(compute_elements)[0]


@rule(aten._segment_reduce_backward.default)
def segment_reduce_backward(
    context: Context, grad: Tensor, output: Tensor, data: Tensor, reduction: str, **settings: Any
) -> Tensor:
    if reduction not in ("sum", "mean", "max", "min"):
        raise Unsupported(f"the backward of segment_reduce supports sum, mean, max and min, got reduce={reduction!r}")
    segments = _build_segments(context, data, unsafe=True, **settings)

    def is_extremum(segment: UOp, row: UOp, i: Index) -> UOp:
        value = data[(row, *i)]
        return value.eq(output[(segment, *i)]) | value.ne(value)

    def compute_row_gradient(i: Index) -> list[UOp]:
        if reduction in ("sum", "mean"):
            return [grad[i] if reduction == "sum" else grad[i] / segments.get_length(i[0]).cast(grad.dtype)]
        tie_count = segments.reduce_segment(monoids.SUM, i[0], lambda row: is_extremum(i[0], row, i[1:]).cast(INT64))
        # Eager divides only a positive gradient among ties.
        return [(grad[i] > 0).where(grad[i] / tie_count.cast(grad.dtype), grad[i])]

    (row_gradients,) = context.compute(compute_row_gradient, grad.shape)

    def compute_element(segment: UOp, row: UOp, i: Index) -> UOp:
        value = row_gradients[(segment, *i)]
        return (
            is_extremum(segment, segments.get_start(segment) + row, i).where(value, 0)
            if reduction in ("max", "min")
            else value
        )

    return segments.build_result(0, compute_element)


def _build_jagged_segments(context: Context, offsets: Sequence[Tensor], rows: UOp) -> Segments:
    if len(offsets) != 1 or not context.machine.supports_segments:
        raise Unsupported(f"expected 1 jagged dimension on a CPU, got {len(offsets)} on {context.result.device}")
    return Segments(context, lambda n: offsets[0][n], offsets[0].shape[0] - 1, rows)


@rule(aten._jagged_to_padded_dense_forward.default)
def jagged_to_padded_dense(
    context: Context, values: Tensor, offsets: Sequence[Tensor], lengths: Any, padding: Any
) -> Tensor:
    if isinstance(padding, UOp) or not values.dtype.is_float:
        raise Unsupported(
            f"expected a constant padding_value and floating-point values, got padding_value={format_value(padding)} "
            f"and {format_value(values.dtype)}"
        )
    segments = _build_jagged_segments(context, offsets, values.shape[0])

    def compute_element(i: Index) -> UOp:
        value = values[(segments.get_start(i[0]) + i[1], *i[2:])]
        return build_masked_select(i[1] < segments.get_length(i[0]), value, value.as_operand(padding))

    return context.tensor(compute_element)


@rule(aten._padded_dense_to_jagged_forward.default)
def padded_dense_to_jagged(context: Context, dense: Tensor, offsets: Sequence[Tensor], total: Any) -> Tensor:
    segments = _build_jagged_segments(context, offsets, context.shape[0])

    def compute_element(segment: UOp, row: UOp, i: Index) -> UOp:
        value = dense[(segment, row.minimum(dense.shape[1] - 1), *i)]
        return ir.check(value, segments.get_length(segment) > dense.shape[1], ErrorCode.INDEX)

    context.require_sizes(dense.shape[1] > 0, dense.shape[0].eq(segments.count))
    return segments.build_result(0, compute_element)
