"""Rules for scans: `cumsum`, `cumprod`, `logcumsumexp`, `cummax` and `cummin`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, cast

import torch

from uopc.codegen import ir
from uopc.codegen.ir import ZERO, Monoid, UOp, monoids
from uopc.codegen.ir.dtype import FLOAT32, FLOAT64
from uopc.codegen.ir.index import get_stride

from ..context import Context
from ..dtypes import convert_value
from ..plan import Shape
from ..registry import rule
from ..tensor import Index, Tensor, create_axes, ranges_of
from .reductions import build_arg_reduction_element, count_elements, get_arithmetic_monoid, normalize_dims

aten = torch.ops.aten


def _infer_strides(x: Tensor) -> Shape | None:
    index = create_axes(x.shape)
    if not x.is_materialized or ZERO in x.shape:
        return None
    strides = [ZERO if axis is ZERO else get_stride(x.get_address(index), axis) for axis in index]
    return None if None in strides else cast(Shape, tuple(strides))


def _make_scan_rule(monoid: Monoid) -> Callable[..., Tensor]:
    def lower_scan(context: Context, x: Tensor, dim: int, **_: Any) -> Tensor:
        dtype = context.dtype
        # The same dtype as eager's accumulator.
        accumulator = FLOAT64 if dtype is FLOAT32 and context.on_cpu else dtype.compute_dtype

        def compute_scan(i: Index) -> list[UOp]:
            scan_axes = ranges_of(tuple(i[d] for d in normalize_dims(x, dim)))
            (value,) = ir.scan(
                get_arithmetic_monoid(monoid, dtype), [convert_value(x[i], dtype).cast(accumulator)], scan_axes
            )
            return [value.cast(dtype)]

        # The result follows the input's layout. Otherwise each step over a transposed input loads another cache line.
        strides = None if context.machine.has_parallel_scans else _infer_strides(x)
        return context.compute(compute_scan, like=strides)[0]

    return lower_scan


rule(aten.cumsum.default)(_make_scan_rule(monoids.SUM))
rule(aten.cumprod.default)(_make_scan_rule(monoids.PROD))
rule(aten.logcumsumexp.default, aten._logcumsumexp.default)(_make_scan_rule(monoids.LOG_SUM_EXP))


def _make_arg_scan_rule(monoid: Monoid) -> Callable[..., tuple[Tensor, ...]]:
    def lower_scan(context: Context, x: Tensor, dim: int) -> tuple[Tensor, ...]:
        def compute_scan(i: Index) -> tuple[UOp, ...]:
            position = i[dim] if i else ZERO
            return ir.scan(
                monoid,
                build_arg_reduction_element(x[i], position, count_elements(x, normalize_dims(x, dim))),
                ranges_of((position,)),
            )

        return context.compute(compute_scan)

    return lower_scan


rule(aten.cummax.default)(_make_arg_scan_rule(monoids.LAST_ARGMAX))
rule(aten.cummin.default)(_make_arg_scan_rule(monoids.LAST_ARGMIN))
