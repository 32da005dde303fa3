"""Rules for factory operators, whose elements depend only on scalars and on the index, and for `tril` and `triu`."""

from __future__ import annotations

from typing import Any

import torch

from uopc.codegen.ir import Operand, UOp, as_index
from uopc.codegen.ir.dtype import FLOAT32, FLOAT64, INT64

from ..context import Context
from ..dtypes import convert_value
from ..registry import rule
from ..tensor import Index, Tensor, Unsupported, format_value
from .elementwise import convert_scalar_to_uop, load_operand, require_representable

aten = torch.ops.aten


def build_filled_tensor(context: Context, value: Any, **options: Any) -> Tensor:
    if options.get("pin_memory"):
        raise Unsupported("pin_memory=True is not supported")
    require_representable(value, context.dtype)
    return context.tensor(
        lambda i: value.load_broadcast(i) if isinstance(value, Tensor) else convert_scalar_to_uop(value)
    )


@rule(aten.zeros.default, aten.zeros_like, aten.new_zeros, aten.zero)
def zeros(context: Context, *_: Any, **options: Any) -> Tensor:
    return build_filled_tensor(context, 0, **options)


@rule(aten.ones.default, aten.ones_like, aten.new_ones)
def ones(context: Context, *_: Any, **options: Any) -> Tensor:
    return build_filled_tensor(context, 1, **options)


@rule(aten.full.default, aten.full_like, aten.new_full, aten.scalar_tensor, aten.fill)
def full(context: Context, *arguments: Any, **options: Any) -> Tensor:
    return build_filled_tensor(context, arguments[-1], **options)


@rule(aten.empty.memory_format, aten.empty_like, aten.new_empty)
@rule(aten.empty_strided, aten.new_empty_strided, aten.empty_permuted)
def empty(context: Context, *_: Any, **options: Any) -> Tensor:
    if options.get("pin_memory"):
        raise Unsupported("pin_memory=True is not supported")
    if context.graph.settings.is_deterministic:
        raise Unsupported("with torch.use_deterministic_algorithms(True), ATen must fill uninitialised memory")
    return context.allocate_result() if context.is_result_materialized else zeros(context)


@rule(aten.arange)
def arange(context: Context, *bounds: Any, **options: Any) -> Tensor:
    start, _, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    compute_dtype = INT64
    if context.dtype.is_float:
        compute_dtype = FLOAT64 if context.on_cpu else context.dtype.compute_dtype
    if all(isinstance(bound, int) for bound in (start, step)) and abs(start) + abs(step) < 1 << 31:
        # An index expression, so that loads through it stay affine.
        return context.tensor(lambda i: start + i[0] * step)
    return context.tensor(
        lambda i: (
            load_operand(start, i, compute_dtype)
            + convert_value(i[0], compute_dtype) * load_operand(step, i, compute_dtype)
        )
    )


@rule(aten.linspace)
def linspace(context: Context, start: Any, end: Any, steps: Operand, **options: Any) -> Tensor:
    """Compute each half of the result from its nearer endpoint, so that both endpoints are exact."""
    dtype, count = context.dtype, as_index(steps)
    integer_compute_dtype = FLOAT64 if context.on_cpu else FLOAT32
    compute_dtype = dtype.compute_dtype if dtype.is_float else integer_compute_dtype

    def compute_element(i: Index) -> UOp:
        first, last = (
            convert_value(convert_value(load_operand(bound, i, FLOAT64), dtype), compute_dtype)
            for bound in (start, end)
        )
        step = (last - first) / convert_value(count - 1, compute_dtype)
        from_start, from_end = (
            step.fma(convert_value(i[0], compute_dtype), first),
            (-step).fma(convert_value(count - 1 - i[0], compute_dtype), last),
        )
        return count.eq(1).where(first, (i[0] < count // 2).where(from_start, from_end))

    if dtype.is_half:
        raise Unsupported(
            f"dtype={format_value(dtype)} is not supported: eager rounds each step of linspace to that dtype"
        )
    return context.tensor(compute_element)


@rule(aten.eye)
def eye(context: Context, *_: Any, **options: Any) -> Tensor:
    return context.tensor(lambda i: i[0].eq(i[1]))


@rule(aten.tril)
def tril(context: Context, x: Tensor, diagonal: Operand) -> Tensor:
    return context.tensor(lambda i: (i[-1] <= i[-2] + diagonal).where(x[i], 0))


@rule(aten.triu)
def triu(context: Context, x: Tensor, diagonal: Operand) -> Tensor:
    return context.tensor(lambda i: (i[-1] >= i[-2] + diagonal).where(x[i], 0))
