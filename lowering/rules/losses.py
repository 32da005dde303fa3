"""Rules for loss functions and their backward operators."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from uopc.codegen import ir
from uopc.codegen.ir import ErrorCode, Operand, UOp
from uopc.codegen.ir.dtype import INT32, INT64
from uopc.codegen.ir.index import multiply_indices

from ..context import Context
from ..dtypes import convert_value
from ..registry import rule
from ..tensor import Index, Tensor
from .activations import log1p_unit_interval
from .data_movement import build_masked_select, convert_scalar
from .index_checks import check_index, load_checked
from .indexing import broadcast_shapes, require_indexable
from .reductions import convert_like, finalize_reduction, sum_dims
from .views import reshape_tensor

aten = torch.ops.aten
NONE, MEAN, SUM = range(3)
MIN_LOG, MIN_VARIANCE = -100, 1e-12  # The lower bounds that eager's binary cross entropy clamps to.


def _reduce_loss(
    context: Context, x: Tensor, target: Tensor, reduction: int, compute_term: Callable[[UOp, UOp, Index], UOp]
) -> Tensor:
    shape, dtype = broadcast_shapes([x.shape, target.shape]), context.dtype

    def compute_element(i: Index) -> UOp:
        return convert_value(
            compute_term(convert_value(x.load_broadcast(i), dtype), convert_value(target.load_broadcast(i), dtype), i),
            dtype,
        )

    if reduction == NONE:
        return context.tensor(compute_element)
    (total,) = sum_dims(context, shape, range(len(shape)), lambda i: [compute_element(i)])
    return finalize_reduction(
        context, total, lambda i: total[i] / convert_like(multiply_indices(shape) if reduction == MEAN else 1, total[i])
    )


def _scale_loss_gradient(
    context: Context,
    grad: Tensor,
    x: Tensor,
    target: Tensor,
    reduction: int,
    compute_derivative: Callable[[UOp, UOp, Index], UOp],
) -> Tensor:
    def compute_element(i: Index) -> UOp:
        upstream, a, b = (convert_value(tensor.load_broadcast(i), context.dtype) for tensor in (grad, x, target))
        inverse_count = 1 / convert_like(multiply_indices(context.shape) if reduction == MEAN else 1, upstream)
        return compute_derivative(a, b, i) * (upstream * inverse_count)

    return context.tensor(compute_element)


def _compute_huber(error: UOp, delta: UOp) -> UOp:
    magnitude = error.math("abs")
    return (magnitude < delta).where(0.5 * magnitude * magnitude, delta * (magnitude - 0.5 * delta))


def _compute_huber_derivative(error: UOp, delta: UOp) -> UOp:
    return error.maximum(-delta).minimum(delta)


def _compute_smooth_l1(error: UOp, beta: UOp) -> UOp:
    magnitude = error.math("abs")
    return (magnitude < beta).where(0.5 * magnitude * magnitude / beta, magnitude - 0.5 * beta)


def _compute_smooth_l1_derivative(error: UOp, beta: UOp) -> UOp:
    return (error <= -beta).where(-1, (error >= beta).where(1, error / beta))


def _register_error_loss(
    forward: Any, backward: Any, compute_loss: Callable[..., UOp], compute_derivative: Callable[..., UOp]
) -> None:
    """Register the rules of a loss that depends only on `input - target` and on scalar settings."""

    def bind_settings(function: Callable[..., UOp], settings: tuple[Operand, ...]) -> Callable[[UOp, UOp, Index], UOp]:
        return lambda a, b, i: function(a - b, *(convert_like(setting, a) for setting in settings))

    rule(forward.default)(
        lambda context, x, target, reduction, *rest: _reduce_loss(
            context, x, target, reduction, bind_settings(compute_loss, rest)
        )
    )
    rule(backward.default)(
        lambda context, grad, x, target, reduction, *rest: _scale_loss_gradient(
            context, grad, x, target, reduction, bind_settings(compute_derivative, rest)
        )
    )


_register_error_loss(aten.mse_loss, aten.mse_loss_backward, lambda error: error * error, lambda error: 2 * error)
_register_error_loss(aten.huber_loss, aten.huber_loss_backward, _compute_huber, _compute_huber_derivative)
_register_error_loss(
    aten.smooth_l1_loss, aten.smooth_l1_loss_backward, _compute_smooth_l1, _compute_smooth_l1_derivative
)


def _apply_weight(value: UOp, weight: Tensor | None, i: Index) -> UOp:
    return value if weight is None else value * convert_like(weight.load_broadcast(i), value)


@rule(aten.binary_cross_entropy.default)
def binary_cross_entropy(context: Context, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int) -> Tensor:
    def compute_term(p: UOp, t: UOp, i: Index) -> UOp:
        p = ir.check(p, ~((p >= 0) & (p <= 1) & (t >= 0) & (t <= 1)), ErrorCode.PROBABILITY)
        value = (t - 1) * (-p).math("log1p").maximum(MIN_LOG) - t * p.math("log").maximum(MIN_LOG)
        return _apply_weight(value, weight, i)

    return _reduce_loss(context, x, target, reduction, compute_term)


@rule(aten.binary_cross_entropy_backward.default)
def binary_cross_entropy_backward(
    context: Context, grad: Tensor, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int
) -> Tensor:
    def compute_derivative(p: UOp, t: UOp, i: Index) -> UOp:
        return _apply_weight((p - t) / ((1 - p) * p).maximum(MIN_VARIANCE), weight, i)

    return _scale_loss_gradient(context, grad, x, target, reduction, compute_derivative)


@rule(aten.binary_cross_entropy_with_logits.default)
def binary_cross_entropy_with_logits(
    context: Context, x: Tensor, target: Tensor, weight: Tensor | None, pos_weight: Tensor | None, reduction: int
) -> Tensor:
    def compute_term(z: UOp, t: UOp, i: Index) -> UOp:
        log_sigmoid = z.minimum(0) - log1p_unit_interval((-z.math("abs")).math("exp"))
        if pos_weight is not None:
            log_sigmoid *= (convert_like(pos_weight.load_broadcast(i), z) - 1) * t + 1
        return _apply_weight((1 - t) * z - log_sigmoid, weight, i)

    return _reduce_loss(context, x, target, reduction, compute_term)


def _compute_odds(score: UOp, target: UOp, dtype: ir.DType) -> UOp:
    """Return `exp(-score * target)`, rounding each step to `dtype` as eager does, so float16 overflows early."""
    return convert_value(convert_value(-score * target, dtype).math("exp"), dtype)


@rule(aten.soft_margin_loss.default)
def soft_margin_loss(context: Context, x: Tensor, target: Tensor, reduction: int) -> Tensor:
    return _reduce_loss(context, x, target, reduction, lambda z, t, i: _compute_odds(z, t, context.dtype).math("log1p"))


@rule(aten.soft_margin_loss_backward.default)
def soft_margin_loss_backward(context: Context, grad: Tensor, x: Tensor, target: Tensor, reduction: int) -> Tensor:
    def compute_derivative(z: UOp, t: UOp, i: Index) -> UOp:
        odds = _compute_odds(z, t, context.dtype)
        return convert_value(-t * odds, context.dtype) / (1 + odds)

    return _scale_loss_gradient(context, grad, x, target, reduction, compute_derivative)


def _add_batch_dim(x: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    return (x, labels) if x.ndim > 1 else (reshape_tensor(x, (ir.ONE, *x.shape)), reshape_tensor(labels, (ir.ONE,)))


@rule(aten.nll_loss_forward.default, aten.nll_loss2d_forward.default)
def nll_loss(
    context: Context, x: Tensor, labels: Tensor, weight: Tensor | None, reduction: int, ignore_index: Operand
) -> list[Tensor]:
    is_batched = x.ndim > 1
    x, labels = _add_batch_dim(x, labels)
    class_count, zero = require_indexable(x.shape[1]), ir.const(0, x.dtype.compute_dtype)

    def compute_loss_and_weight(i: Index) -> list[UOp]:
        label, is_counted = (
            check_index(labels[i], class_count),
            labels[i].cast(INT64).ne(convert_scalar(ignore_index, INT64)),
        )
        factor = zero.as_operand(1) if weight is None else weight[label.clamped]
        return [
            build_masked_select(is_counted, -load_checked(x, (i[0], label, *i[1:])) * factor, zero),
            build_masked_select(is_counted, factor, zero),
        ]

    if reduction == NONE and is_batched:
        return [context.tensor(lambda i: compute_loss_and_weight(i)[0]), context.tensor(lambda i: zero, ())]
    total, total_weight = sum_dims(context, labels.shape, range(labels.ndim), compute_loss_and_weight)
    loss = finalize_reduction(context, total, lambda i: total[i] / total_weight[i] if reduction == MEAN else total[i])
    return [loss, reshape_tensor(total_weight, ())]


@rule(aten.nll_loss_backward.default, aten.nll_loss2d_backward.default)
def nll_loss_backward(context: Context, grad: Tensor, x: Tensor, labels: Tensor, *rest: Any) -> Tensor:
    """Compare each class with the label instead of scattering, so that this fuses into the backward of log-softmax."""
    weight, reduction, ignore_index, total_weight = rest
    x, labels = _add_batch_dim(x, labels)
    class_count = require_indexable(x.shape[1])
    dtype = INT32 if class_count.high <= INT32.max_value else INT64
    grad = reshape_tensor(grad, labels.shape if reduction == NONE else ())

    def compute_element(i: Index) -> UOp:
        sample = (i[0], *i[2:])
        label = ir.clamp_index(labels[sample], class_count)
        value = -grad.load_broadcast(sample) / (total_weight[()] if reduction == MEAN else 1)
        value = value if weight is None else value * weight[label]
        value = labels[sample].cast(INT64).ne(convert_scalar(ignore_index, INT64)).where(value, 0)
        return i[1].cast(dtype).eq(label.cast(dtype)).where(value, 0)

    return reshape_tensor(context.tensor(compute_element, x.shape), context.shape)
