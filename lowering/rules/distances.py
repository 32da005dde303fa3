"""Rules for `cdist`, the distances between all pairs of rows."""

from __future__ import annotations

import math
from typing import Any

import torch

from uopc.codegen.ir import Operand, UOp

from ..context import Context
from ..registry import rule
from ..tensor import Index, Tensor, Unsupported
from .reductions import decompose_norm, finalize_reduction, reduce_dims, sum_dims
from .views import reshape_tensor

aten = torch.ops.aten


def _subtract_rows(left: Tensor, right: Tensor, i: Index) -> UOp:
    *batch, row, other_row, column = i
    return left.load_broadcast((*batch, row, column)) - right.load_broadcast((*batch, other_row, column))


@rule(aten._cdist_forward.default)
def cdist(context: Context, left: Tensor, right: Tensor, order: Operand, mode: Any) -> Tensor:
    monoid, term, finish = decompose_norm(order)
    context.reused(left)
    context.reused(right)
    shape = (*context.shape, left.shape[-1])
    (total,) = reduce_dims(context, monoid, shape, [-1], lambda i: [term(_subtract_rows(left, right, i))])
    return finalize_reduction(context, total, lambda i: finish(total[i]))


def _compute_distance_gradient(difference: UOp, distance: UOp, order: float) -> UOp:
    sign = (difference > 0).cast(difference.dtype) - (difference < 0).cast(difference.dtype)
    magnitude = difference.math("abs")
    if order in (0, 1):
        return sign * order
    if order == math.inf:
        return magnitude.eq(distance).where(sign, 0)
    if order == 2:
        return difference * distance.eq(0).where(0, 1 / distance)
    return (distance.eq(0) | magnitude.eq(0)).where(0, sign * (magnitude / distance).math("pow", order - 1))


@rule(aten._cdist_backward.default)
def cdist_backward(
    context: Context, grad: Tensor, left: Tensor, right: Tensor, order: Operand, result: Tensor
) -> Tensor:
    if isinstance(order, UOp):
        raise Unsupported("cdist requires a constant p, got a dynamic value")
    context.reused(grad)

    def compute_terms(i: Index) -> list[UOp]:
        return [grad[i[:-1]] * _compute_distance_gradient(_subtract_rows(left, right, i), result[i[:-1]], order)]

    (total,) = sum_dims(context, (*grad.shape, left.shape[-1]), [-2], compute_terms)
    return reshape_tensor(total, context.shape)
