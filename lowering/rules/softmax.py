"""Rules for softmax and related operators. Each is a maximum and a sum, which fuse into one row kernel."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from uopc.codegen.ir import Monoid, UOp, monoids

from ..context import Context
from ..dtypes import convert_value
from ..registry import rule
from ..tensor import Index, Tensor
from .reductions import Dims, finalize_reduction, is_second_pass_cheap, normalize_dims, reduce_dims, sum_dims

aten = torch.ops.aten


def _compute_max_and_sum(
    context: Context,
    x: Tensor,
    dims: Sequence[int],
    maximum: Monoid,
    round_step: Callable[[UOp], UOp] = lambda value: value,
) -> tuple[Tensor, Tensor]:
    """Return the maximum over `dims`, and the sum of `exp(x - maximum)`, which is NaN if the maximum is not finite."""
    if is_second_pass_cheap(context, x, dims):
        (row_max,) = reduce_dims(context, maximum, x.shape, dims, lambda i: [x[i]])
        (row_sum,) = sum_dims(context, x.shape, dims, lambda i: [round_step(round_step(x[i] - row_max[i]).math("exp"))])
        return row_max, row_sum
    row_max, row_sum = reduce_dims(context, monoids.ONLINE_SOFTMAX, x.shape, dims, lambda i: [x[i]])
    return row_max, context.tensor(lambda i: row_sum[i] + (row_max[i] - row_max[i]), row_sum.shape, row_sum.dtype)


def _convert_to_result_dtype(context: Context, x: Tensor) -> Tensor:
    return x if x.dtype is context.dtype else context.tensor(lambda i: convert_value(x[i], context.dtype), x.shape)


@rule(aten._softmax.default)
def softmax(context: Context, x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    row_max, row_sum = _compute_max_and_sum(context, context.reused(x), normalize_dims(x, dim), monoids.MAX_NUMBER)
    (inverse_sum,) = context.compute(lambda i: [1 / row_sum[i]], row_sum.shape)
    return context.tensor(lambda i: (x[i] - row_max[i]).math("exp") * inverse_sum[i])


@rule(aten._safe_softmax.default)
def safe_softmax(context: Context, x: Tensor, dim: int, dtype: Any) -> Tensor:
    x = _convert_to_result_dtype(context, context.reused(x))
    row_max, row_sum = _compute_max_and_sum(context, x, normalize_dims(x, dim), monoids.MAX)
    (inverse_sum,) = context.compute(lambda i: [1 / row_sum[i]], row_sum.shape)
    return context.tensor(lambda i: row_max[i].eq(-math.inf).where(0, (x[i] - row_max[i]).math("exp") * inverse_sum[i]))


@rule(aten._log_softmax.default)
def log_softmax(context: Context, x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    row_max, row_sum = _compute_max_and_sum(context, context.reused(x), normalize_dims(x, dim), monoids.MAX_NUMBER)
    (logarithm,) = context.compute(lambda i: [row_sum[i].math("log")], row_sum.shape)
    return context.tensor(lambda i: x[i] - row_max[i] - logarithm[i])


@rule(aten.logsumexp.default)
def logsumexp(context: Context, x: Tensor, dims: Dims, keepdim: bool) -> Tensor:
    def round_step(value: UOp) -> UOp:
        """Round `value` to the tensor's dtype, as eager does at each step. The gradient amplifies any difference."""
        return convert_value(value, context.dtype)

    row_max, row_sum = _compute_max_and_sum(
        context, _convert_to_result_dtype(context, x), normalize_dims(x, dims), monoids.MAX, round_step
    )

    def compute_element(i: Index) -> UOp:
        return row_max[i] + row_max[i].math("abs").eq(math.inf).where(0, round_step(round_step(row_sum[i]).math("log")))

    return finalize_reduction(context, row_max, compute_element)


@rule(aten._softmax_backward_data.default)
def softmax_backward(context: Context, grad: Tensor, y: Tensor, dim: int, input_dtype: Any) -> Tensor:
    context.reused(grad)
    context.reused(y)
    (row_sum,) = sum_dims(context, y.shape, normalize_dims(y, dim), lambda i: [grad[i] * y[i]])
    return context.tensor(lambda i: y[i] * (grad[i] - row_sum[i]))


@rule(aten._log_softmax_backward_data.default)
def log_softmax_backward(context: Context, grad: Tensor, y: Tensor, dim: int, input_dtype: Any) -> Tensor:
    (row_sum,) = sum_dims(context, y.shape, normalize_dims(y, dim), lambda i: [grad[i]])
    return context.tensor(lambda i: grad[i] - y[i].math("exp") * row_sum[i])
