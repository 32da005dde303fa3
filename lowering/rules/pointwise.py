"""Rules for arithmetic, comparisons, logic and selection. To add an operator, add its formula to a table."""

from __future__ import annotations

import math as constants
from collections.abc import Collection
from typing import Any

import torch

from uopc.codegen import ir
from uopc.codegen.ir import Op, UOp
from uopc.codegen.ir.dtype import BOOL, get_integer_dtype

from ..compat.operators import fused_multiply_add
from ..context import Context
from ..registry import rule
from ..tensor import Tensor, Unsupported, format_value
from .elementwise import apply_formula, load_operand, make_math_formula, register_formulas, require_representable

__all__ = ["load_operand"]
aten = torch.ops.aten


def add(a: UOp, b: UOp, alpha: UOp) -> UOp:
    if a.dtype is BOOL:
        return a | (b & alpha)
    return b.fma(alpha, a) if a.dtype.is_float and alpha is not a.as_operand(1) else a + b * alpha


def subtract(a: UOp, b: UOp, alpha: UOp) -> UOp:
    return a - b if alpha is a.as_operand(1) else add(a, b, -alpha)


def multiply(a: UOp, b: UOp) -> UOp:
    return a & b if a.dtype is BOOL else a * b


def absolute(x: UOp) -> UOp:
    if x.dtype.is_float:
        return x.math("abs")
    return x if x.dtype.is_unsigned or x.dtype is BOOL else (x < 0).where(-x, x)


def sign(x: UOp) -> UOp:
    return x if x.dtype is BOOL else (x > 0).where(1, (x < 0).where(-1, x.as_operand(0)))


def is_nan(x: UOp) -> UOp:
    return x.ne(x) if x.dtype.is_float else ir.FALSE


def sign_bit(x: UOp) -> UOp:
    return (x.bitcast(get_integer_dtype(x.dtype.bits)) if x.dtype.is_float else x) < 0


def less(a: UOp, b: UOp) -> UOp:
    return ~a & b if a.dtype is BOOL else a < b


def less_equal(a: UOp, b: UOp) -> UOp:
    return ~a | b if a.dtype is BOOL else a <= b


def clamp(x: UOp, low: UOp | None, high: UOp | None) -> UOp:
    x = x if low is None else x.maximum(low)
    return x if high is None else x.minimum(high)


def lerp(start: UOp, end: UOp, weight: UOp) -> UOp:
    """Interpolate from the nearer endpoint, so that both endpoints are exact."""
    is_near_start = absolute(weight) < 0.5 if weight.op is not Op.CONST else ir.const(abs(weight.arg) < 0.5, BOOL)
    return is_near_start.where(weight, weight - 1).fma(end - start, is_near_start.where(start, end))


def shift_bits(op: Op, x: UOp, count: UOp) -> UOp:
    """Shift `x` by `count` bits. A negative `count`, or one of at least the bit width, shifts out every bit."""
    last = x.dtype.bits - 1
    is_within = (count >= 0) & (count <= last)
    shifted = x.binary(op, is_within.where(count, last))
    return shifted if op is Op.SHR and not x.dtype.is_unsigned else is_within.where(shifted, 0)


def make_rounding_formula(name: str) -> Any:
    return lambda x: x.math(name) if x.dtype.is_float else x


def round_to_decimals(x: UOp, decimals: UOp) -> UOp:
    if decimals.op is not Op.CONST or not x.dtype.is_float:
        raise Unsupported(
            f"round requires constant decimals and a floating-point input, got decimals={format_value(decimals)} and "
            f"{format_value(x.dtype)}"
        )
    scale: float = 10.0 ** abs(decimals.arg)
    return (x / scale).math("round") * scale if decimals.arg < 0 else (x * scale).math("round") / scale


def get_unrounded_addends(context: Context) -> Collection[str]:
    """Return the operands of an addition that eager does not round to float16 or bfloat16.

    A GPU kernel receives a Python scalar or a CPU scalar tensor as a float32 argument. A CPU kernel rounds it.
    """
    fake_values = (
        argument.meta["val"] if isinstance(argument, torch.fx.Node) else None for argument in context.node.args
    )
    pairs = zip(("self", "other"), fake_values, strict=False)
    on_host = [
        name
        for name, fake_value in pairs
        if not isinstance(fake_value, torch.Tensor) or fake_value.device.type == "cpu"
    ]
    return () if context.on_cpu else ["alpha", *on_host]


def get_unrounded_factors(context: Context) -> Collection[str]:
    """Return the unrounded operands of a multiplication or division. On a CPU, that is only a scalar second operand."""
    if not context.on_cpu:
        return get_unrounded_addends(context)
    second = context.node.args[1]
    is_tensor = isinstance(second, torch.fx.Node) and isinstance(second.meta["val"], torch.Tensor)
    return ["other"] if not is_tensor or context.operands[-1].numel is ir.ONE else []


register_formulas(
    {aten.add: add, aten.sub: subtract, aten.rsub: lambda a, b, alpha: subtract(b, a, alpha)},
    precise=get_unrounded_addends,
)
register_formulas({aten.mul: multiply}, precise=get_unrounded_factors)

_IR_MATH_FUNCTIONS = (
    "sqrt exp exp2 expm1 log log2 log10 log1p sigmoid erf erfc erfinv lgamma sin cos tan asin acos atan sinh cosh "
    "tanh asinh acosh atanh atan2 hypot copysign"
)
register_formulas({getattr(aten, name): make_math_formula(name) for name in _IR_MATH_FUNCTIONS.split()})
register_formulas(
    {getattr(aten, name).default: make_rounding_formula(name) for name in ("floor", "ceil", "trunc", "round")}
)
register_formulas(
    {
        aten.neg: lambda x: -x,
        aten.abs: absolute,
        (aten.sign, aten.sgn): sign,
        aten.reciprocal: lambda x: 1 / x,
        aten.rsqrt: lambda x: 1 / x.math("sqrt"),
        aten.frac: lambda x: x - x.math("trunc"),
        aten.round.decimals: round_to_decimals,
        aten.deg2rad: lambda x: x * (constants.pi / 180),
        aten.rad2deg: lambda x: x * (180 / constants.pi),
        aten.maximum: UOp.maximum,
        aten.minimum: UOp.minimum,
        aten.fmax: lambda a, b: (less(a, b) | is_nan(a)).where(b, a),
        aten.fmin: lambda a, b: (less(b, a) | is_nan(a)).where(b, a),
        aten.clamp: clamp,
        aten.clamp_min: UOp.maximum,
        aten.clamp_max: UOp.minimum,
        aten.lerp: lerp,
        aten.addcmul: lambda x, a, b, value: x + value * a * b,
        aten.addcdiv: lambda x, a, b, value: x + value * a / b,
        # Dynamo lowers `addcmul_` to this.
        fused_multiply_add: lambda a, b, c: a.fma(b, c) if a.dtype.is_float else a * b + c,
        aten.where.self: UOp.where,
        (aten.bitwise_and, aten.__and__): lambda a, b: a & b,
        (aten.bitwise_or, aten.__or__): lambda a, b: a | b,
        (aten.bitwise_xor, aten.__xor__): lambda a, b: a ^ b,
        aten.bitwise_not: lambda x: ~x,
        (aten.bitwise_left_shift, aten.__lshift__): lambda x, count: shift_bits(Op.SHL, x, count),
        (aten.bitwise_right_shift, aten.__rshift__): lambda x, count: shift_bits(Op.SHR, x, count),
    }
)
register_formulas(
    {
        aten.eq: UOp.eq,
        aten.ne: UOp.ne,
        aten.lt: less,
        aten.le: less_equal,
        aten.gt: lambda a, b: less(b, a),
        aten.ge: lambda a, b: less_equal(b, a),
        aten.logical_and: lambda a, b: a.cast(BOOL) & b.cast(BOOL),
        aten.logical_or: lambda a, b: a.cast(BOOL) | b.cast(BOOL),
        aten.logical_xor: lambda a, b: a.cast(BOOL) ^ b.cast(BOOL),
        aten.logical_not: lambda x: ~x.cast(BOOL),
        aten.isnan: is_nan,
        aten.isinf: lambda x: x.math("abs").eq(constants.inf) if x.dtype.is_float else ir.FALSE,
        aten.isposinf: lambda x: x.eq(constants.inf) if x.dtype.is_float else ir.FALSE,
        aten.isneginf: lambda x: x.eq(-constants.inf) if x.dtype.is_float else ir.FALSE,
        aten.signbit: lambda x: ir.FALSE if x.dtype is BOOL else sign_bit(x),
    },
    promotes=True,
)


@rule(aten.masked_fill)
def masked_fill(context: Context, x: Tensor, mask: Tensor, value: Any) -> Tensor:
    require_representable(value, context.dtype)
    return apply_formula(context, UOp.where, {"mask": mask, "value": value, "self": x})


@rule(aten.clone, aten._to_copy, aten.lift_fresh_copy, aten.alias_copy, aten.detach_copy)
def to_copy(context: Context, x: Tensor, **options: Any) -> Tensor:
    """Copy `x` to the result's layout, which already reflects the dtype and memory format in `options`."""
    source = context.node.all_input_nodes[0].meta["val"]
    if source.device != context.result.device:
        raise Unsupported(f"a copy from {source.device} to {context.result.device} crosses devices")
    if options.get("pin_memory"):
        raise Unsupported("pin_memory=True is not supported")
    return apply_formula(context, lambda value: value, {"self": x})


@rule(aten.copy.default)
def copy(context: Context, x: Tensor, source: Tensor, non_blocking: bool) -> Tensor:
    return apply_formula(context, lambda value: value, {"self": source})


@rule(torch.ops.prims.convert_element_type.default)
def convert_element_type(context: Context, x: Tensor, dtype: torch.dtype) -> Tensor:
    return to_copy(context, x)
