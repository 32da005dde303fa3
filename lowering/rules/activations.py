"""Rules for activations and dropout, and for their backward operators."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from uopc.codegen.ir import UOp, const
from uopc.codegen.ir.dtype import BOOL, FLOAT32
from uopc.codegen.math.floats import evaluate_polynomial

from ..context import Context
from ..dtypes import convert_value
from ..registry import rule
from ..tensor import Index, Tensor, Unsupported, format_value
from .elementwise import (
    Formula,
    apply_formula,
    convert_scalar_to_uop,
    get_parameter_names,
    load_operand,
    register_formulas,
)
from .pointwise import clamp

aten = torch.ops.aten

GELU_SCALE, GELU_CUBIC = 2 * math.sqrt(2 / math.pi), 0.044715


def sigmoid(x: UOp) -> UOp:
    return x.math("sigmoid")


def compute_gelu_gate(x: UOp, approximate: str) -> UOp:
    if approximate == "tanh":  # (1 + tanh(u)) / 2 is sigmoid(2u), which is shorter.
        return sigmoid(x * (x * x).fma(GELU_SCALE * GELU_CUBIC, GELU_SCALE))
    return (x * math.sqrt(0.5)).math("erf").fma(0.5, 0.5)


def gelu_backward(grad: UOp, x: UOp, approximate: str) -> UOp:
    gate = compute_gelu_gate(x, approximate)
    if approximate == "tanh":
        derivative = gate * (1 - gate) * (x * x).fma(3 * GELU_SCALE * GELU_CUBIC, GELU_SCALE)
    else:
        derivative = (x * x * -0.5).math("exp") * (1 / math.sqrt(2 * math.pi))
    return grad * x.fma(derivative, gate)


def log1p_unit_interval(x: UOp) -> UOp:
    """Compute log1p for `x` in [0, 1] as 2 atanh(x / (2 + x)), whose series is short and needs no range reduction."""
    if x.dtype is not FLOAT32:
        return x.math("log1p")
    twice = x / x.fma(0.5, 1)
    square = twice * twice
    return (twice * square).fma(evaluate_polynomial(square, [0.25**k / (2 * k + 1) for k in range(1, 7)]), twice)


def softplus(x: UOp, beta: UOp, threshold: UOp) -> UOp:
    z = x * beta
    return (z > threshold).where(x, (z.maximum(0) + log1p_unit_interval((-z.math("abs")).math("exp"))) / beta)


def compute_mish_gate(x: UOp) -> UOp:
    """Compute tanh(softplus(x)) with one exponential. In float64 it equals 1 well below the clamp at x = 30."""
    exponential = x.minimum(30).math("exp")
    numerator = exponential * (exponential + 2)
    return numerator / (numerator + 2)


def mish_backward(grad: UOp, x: UOp) -> UOp:
    gate = compute_mish_gate(x)
    return grad * (gate + x * sigmoid(x) * (1 - gate * gate))


def elu(x: UOp, alpha: UOp, scale: UOp, input_scale: UOp) -> UOp:
    return (x > 0).where(x * scale, (x * input_scale).math("expm1") * (alpha * scale))


def logit(x: UOp, eps: UOp | None) -> UOp:
    if eps is not None:
        x = (eps < 0).where(x, (x < eps).where(eps, (x > 1 - eps).where(1 - eps, x)))
    return (x / (1 - x)).math("log")


register_formulas(
    {
        aten.relu: lambda x: x.maximum(0),
        aten.leaky_relu: lambda x, slope: (x > 0).where(x, x * slope),
        aten.leaky_relu_backward: lambda grad, x, slope, is_result: (x > 0).where(grad, grad * slope),
        aten._prelu_kernel: lambda x, slope: (x > 0).where(x, x * slope),
        aten.hardtanh: clamp,
        aten.hardsigmoid: lambda x: (x + 3).maximum(0).minimum(6) / 6,
        aten.hardsigmoid_backward: lambda grad, x: ((x > -3) & (x < 3)).where(grad * (1 / 6), 0),
        aten.hardswish: lambda x: x * (x + 3).maximum(0).minimum(6) / 6,
        aten.hardshrink: lambda x, limit: (x.math("abs") <= limit).where(0, x),
        aten.gelu: lambda x, approximate: x * compute_gelu_gate(x, approximate),
        aten.gelu_backward: gelu_backward,
        aten.silu: lambda x: x * sigmoid(x),
        aten.silu_backward: lambda grad, x: grad * sigmoid(x) * x.fma(1 - sigmoid(x), 1),
        aten.mish: lambda x: x * compute_mish_gate(x),
        aten.mish_backward: mish_backward,
        aten.softplus: softplus,
        aten.softplus_backward: lambda grad, x, beta, limit: (x * beta > limit).where(grad, grad * sigmoid(x * beta)),
        aten.sigmoid_backward: lambda grad, y: grad * (1 - y) * y,
        aten.tanh_backward: lambda grad, y: grad * (-y).fma(y, 1),
        aten.logit: logit,
    }
)
register_formulas(
    {
        aten.elu: elu,
        aten.celu: lambda x, alpha: elu(x, alpha, x.as_operand(1), 1 / alpha),
    },
    precise=lambda context: ["alpha"],
)
register_formulas(
    {
        aten.threshold: lambda x, threshold, value: (x <= threshold).where(value, x),
        aten.threshold_backward: lambda grad, x, threshold: (x <= threshold).where(0, grad),
        aten.softshrink: lambda x, limit: (x > limit).where(x - limit, (x < -limit).where(x + limit, x * 0)),
    },
    precise=lambda context: ["threshold", "lambd"] if context.on_cpu else [],
)


# At a NaN input, these gradients take opposite branches in ATen's vectorised CPU kernels and in its scalar kernels,
# which GPUs use. Each formula tests the condition of its device's kernel.
def _hardtanh_backward(on_cpu: bool, grad: UOp, x: UOp, low: UOp, high: UOp) -> UOp:
    return ((x > low) & (x < high)).where(grad, 0) if on_cpu else ((x <= low) | (x >= high)).where(0, grad)


def _shrink_backward(on_cpu: bool, grad: UOp, x: UOp, limit: UOp) -> UOp:
    return (x.math("abs") > limit).where(grad, 0) if on_cpu else (x.math("abs") <= limit).where(0, grad)


def _hardswish_backward(on_cpu: bool, grad: UOp, x: UOp) -> UOp:
    ramp = grad * (x / 3 + 0.5)
    return (x <= -3).where(0, (x >= 3).where(grad, ramp) if on_cpu else (x < 3).where(ramp, grad))


def _elu_backward(on_cpu: bool, grad: UOp, alpha: UOp, scale: UOp, input_scale: UOp, is_result: bool, x: UOp) -> UOp:
    derivative = x + alpha * scale if is_result else alpha * scale * (x * input_scale).math("exp")
    negative, positive = grad * input_scale * derivative, grad * scale
    return (x > 0).where(positive, negative) if on_cpu else (x <= 0).where(negative, positive)


def _logit_backward(on_cpu: bool, grad: UOp, x: UOp, eps: UOp | None) -> UOp:
    eps = x.as_operand(-1) if eps is None else eps
    low = eps.maximum(0)
    inside, outside = grad / (x * (1 - x)), (eps < 0).where(math.nan, x.as_operand(0))
    if on_cpu:
        return ((x >= low) & (x <= 1 - low)).where(inside, outside)
    return ((x < low) | (x > 1 - low)).where(outside, inside)


def _apply_for_device(formula: Formula, context: Context, *arguments: Any) -> Tensor:
    operands = dict(zip(get_parameter_names(context.node.target), arguments, strict=True))
    return apply_formula(context, functools.partial(formula, context.on_cpu), operands, precise=["alpha"])


rule(aten.hardtanh_backward.default)(functools.partial(_apply_for_device, _hardtanh_backward))
rule(aten.hardshrink_backward.default)(functools.partial(_apply_for_device, _shrink_backward))
rule(aten.softshrink_backward.default)(functools.partial(_apply_for_device, _shrink_backward))
rule(aten.hardswish_backward.default)(functools.partial(_apply_for_device, _hardswish_backward))
rule(aten.elu_backward.default)(functools.partial(_apply_for_device, _elu_backward))
rule(aten.logit_backward.default)(functools.partial(_apply_for_device, _logit_backward))


@rule(aten.log_sigmoid_forward.default)
def log_sigmoid(context: Context, x: Tensor) -> list[Tensor | None]:
    """Return the result and the exponential that the CPU saves for the backward. On a GPU, that buffer is empty."""
    exponential = context.tensor(lambda i: (-x[i].math("abs")).math("exp"), dtype=x.dtype.compute_dtype)
    return [
        context.tensor(lambda i: x[i].minimum(0) - log1p_unit_interval(exponential[i])),
        exponential if context.on_cpu else None,
    ]


@rule(aten.log_sigmoid_backward.default)
def log_sigmoid_backward(context: Context, grad: Tensor, x: Tensor, saved: Tensor) -> Tensor:
    return context.tensor(lambda i: grad[i] * sigmoid(-x[i]))


def sample_dropout_mask(shape: Sequence[int], strides: Sequence[int], keep_probability: float) -> torch.Tensor:
    return torch.empty_strided(shape, strides, dtype=torch.bool, device="cpu").bernoulli_(keep_probability)


@rule(aten.native_dropout.default)
def native_dropout(context: Context, x: Tensor, probability: float, train: bool | None) -> list[Tensor]:
    """Sample the mask with ATen, to match eager. On a GPU, the samples also depend on eager's launch configuration."""
    if not context.on_cpu or train is False or not isinstance(probability, int | float) or not 0 < probability < 1:
        raise Unsupported(
            f"dropout is generated only on a CPU, with train=True and a constant 0 < p < 1, got device {x.device}, "
            f"train={train} and p={format_value(probability)}"
        )
    layout = context.result._replace(dtype=BOOL)
    arguments = (layout.shape, layout.strides, 1 - probability)
    mask = context.emit_call(
        sample_dropout_mask, arguments, layout, "the dropout mask needs ATen's random number generator"
    )
    scale = convert_value(1 / const(1 - probability, x.dtype.compute_dtype), x.dtype)
    return [context.tensor(lambda i: x[i] * mask[i].where(scale, 0)), mask]


@rule(aten.native_dropout_backward.default)
def native_dropout_backward(context: Context, grad: Tensor, mask: Tensor, scale: float) -> Tensor:
    """Scale the masked gradient. On a CPU, eager's `native_dropout` rounds `scale` to the input dtype."""
    factor = convert_value(
        convert_scalar_to_uop(scale), context.dtype if context.on_cpu else context.dtype.compute_dtype
    )
    return context.tensor(lambda i: load_operand(grad, i, context.dtype) * load_operand(mask, i, BOOL).where(factor, 0))


@rule(aten._prelu_kernel_backward)
def prelu_backward(context: Context, grad: Tensor, x: Tensor, slope: Tensor) -> list[Tensor]:
    return [
        context.tensor(lambda i: (x[i] > 0).where(grad[i], grad[i] * slope.load_broadcast(i))),
        context.tensor(lambda i: (x[i] > 0).where(0, grad[i] * x[i])),
    ]


def _index_second_half(index: Index, dim: int, extent: UOp) -> Index:
    return tuple(axis + extent if axis_dim == dim % len(index) else axis for axis_dim, axis in enumerate(index))


@rule(aten.glu.default)
def glu(context: Context, x: Tensor, dim: int) -> Tensor:
    return context.tensor(lambda i: x[i] * sigmoid(x[_index_second_half(i, dim, context.shape[dim])]))


@rule(aten.glu_backward.default)
def glu_backward(context: Context, grad: Tensor, x: Tensor, dim: int) -> Tensor:
    def compute_gate(i: Index) -> UOp:
        return sigmoid(x[_index_second_half(i, dim, grad.shape[dim])])

    value_grad = context.tensor(lambda i: compute_gate(i) * grad[i], grad.shape)
    gate_grad = context.tensor(lambda i: (1 - compute_gate(i)) * compute_gate(i) * x[i] * grad[i], grad.shape)
    origin = tuple(extent * 0 for extent in x.shape)
    return context.assemble_result(
        [(origin, value_grad), (_index_second_half(origin, dim, grad.shape[dim]), gate_grad)]
    )
