"""Rules for division, remainders and powers, for which eager has a special case per operand type."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from uopc.codegen import ir
from uopc.codegen.ir import ErrorCode, Op, UOp
from uopc.codegen.ir.dtype import BOOL

from ..context import Context
from ..dtypes import convert_value
from ..registry import rule
from ..tensor import Tensor, Unsupported
from .elementwise import apply_formula
from .pointwise import get_unrounded_factors

aten = torch.ops.aten


def truncated_divmod(context: Context, a: UOp, b: UOp) -> tuple[UOp, UOp]:
    """Divide integers, replacing divisors 0 and -1 with 1: the hardware traps on 0, and on the minimum
    value over -1.
    """
    is_zero, is_minus_one = b.eq(0), ir.FALSE if b.dtype.is_unsigned else b.eq(-1)
    divisor = (is_zero | is_minus_one).where(1, b)
    if context.on_cpu:
        divisor = ir.check(divisor, is_zero, ErrorCode.ZERO_DIVISION)
    return is_minus_one.where(-a, a / divisor), a.binary(Op.REM, divisor)


def fmod(context: Context, a: UOp, b: UOp) -> UOp:
    return a.math("fmod", b) if a.dtype.is_float else truncated_divmod(context, a, b)[1]


def _is_rounded_up(truncated_remainder: UOp, b: UOp) -> UOp:
    """Return whether the truncating division that left `truncated_remainder` gave a quotient above the floor."""
    return truncated_remainder.ne(0) & ((truncated_remainder < 0) ^ (b < 0))


def remainder(context: Context, a: UOp, b: UOp) -> UOp:
    truncated_remainder = fmod(context, a, b)
    return _is_rounded_up(truncated_remainder, b).where(truncated_remainder + b, truncated_remainder)


def floor_divide(context: Context, a: UOp, b: UOp) -> UOp:
    truncated_remainder = fmod(context, a, b)
    if not a.dtype.is_float:
        return truncated_divmod(context, a, b)[0] - _is_rounded_up(truncated_remainder, b).cast(a.dtype)
    # As in Python, the quotient agrees with the exact remainder: 2.0 // 0.1 is 19.
    round_step = _get_intermediate_rounding(context) if context.on_cpu else lambda x: x
    quotient = round_step(
        round_step(true_divide(context, round_step(a - truncated_remainder), b))
        - _is_rounded_up(truncated_remainder, b).cast(a.dtype)
    )
    floored = quotient.math("floor")
    # A GPU rounds only the integer part.
    floored = floored if context.on_cpu else convert_value(floored, context.dtype)
    floored = (quotient - floored > 0.5).where(floored + 1, floored)
    return b.eq(0).where(a / b, quotient.eq(0).where(a.as_operand(0).math("copysign", a / b), floored))


def trunc_divide(context: Context, a: UOp, b: UOp) -> UOp:
    if not a.dtype.is_float:
        return truncated_divmod(context, a, b)[0]
    return _get_intermediate_rounding(context)(true_divide(context, a, b)).math("trunc")


def true_divide(context: Context, a: UOp, b: UOp) -> UOp:
    """Return `a / b`. On a GPU, eager multiplies by the reciprocal of a scalar divisor."""
    return a * (1 / b) if not context.on_cpu and "other" in get_unrounded_factors(context) else a / b


def _get_intermediate_rounding(context: Context) -> Callable[[UOp], UOp]:
    """Return eager's rounding of intermediates to the result dtype, which it skips for a scalar divisor.

    In float16 and bfloat16, that rounding can change the integer part of the quotient.
    """
    return (lambda x: x) if "other" in get_unrounded_factors(context) else lambda x: convert_value(x, context.dtype)


_DIVISIONS = {None: true_divide, "floor": floor_divide, "trunc": trunc_divide}


@rule(aten.div, aten.true_divide.Tensor, aten.floor_divide)
def div(context: Context, x: Any, divisor: Any, rounding_mode: str | None = None) -> Tensor:
    is_floor = context.node.target in (aten.floor_divide.default, aten.floor_divide.Scalar)
    quotient = _DIVISIONS["floor" if is_floor else rounding_mode]
    operands = {"self": x, "other": divisor}
    return apply_formula(
        context, lambda a, b: quotient(context, a, b), operands, precise=get_unrounded_factors(context)
    )


@rule(aten.remainder)
def remainder_(context: Context, x: Any, divisor: Any) -> Tensor:
    return apply_formula(context, lambda a, b: remainder(context, a, b), {"self": x, "other": divisor})


@rule(aten.fmod)
def fmod_(context: Context, x: Any, divisor: Any) -> Tensor:
    return apply_formula(context, lambda a, b: fmod(context, a, b), {"self": x, "other": divisor})


_FLOAT_POWERS: dict[float, Callable[[UOp], UOp]] = {
    0: lambda x: x.as_operand(1),
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: lambda x: x.math("sqrt"),
    -0.5: lambda x: 1 / x.math("sqrt"),
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
}


def integer_power(base: UOp, exponent: UOp) -> UOp:
    """Compute `base ** exponent` by repeated squaring. With a constant `exponent`, the selects are folded."""
    if base.dtype is BOOL:
        return base | ~exponent
    result, square = base.as_operand(1), base
    value_bits = base.dtype.bits if base.dtype.is_unsigned else base.dtype.bits - 1
    for bit in range(value_bits):
        result = (exponent & 1 << bit).ne(0).where(result * square, result)
        square = square * square
    reciprocal = base.eq(-1).where((exponent & 1).ne(0).where(base, 1), base.eq(1).cast(base.dtype))
    return result if base.dtype.is_unsigned else (exponent < 0).where(reciprocal, result)


@rule(aten.pow)
def pow_(context: Context, x: Any, exponent: Any) -> Tensor:
    if not context.dtype.is_float:
        if isinstance(exponent, int) and exponent < 0:
            raise Unsupported(f"an integer base requires exponent >= 0, got exponent={exponent}")
        return apply_formula(context, integer_power, {"self": x, "other": exponent})
    if isinstance(exponent, int | float) and exponent in _FLOAT_POWERS:
        return apply_formula(context, _FLOAT_POWERS[exponent], {"self": x})
    return apply_formula(context, lambda a, b: a.math("pow", b), {"self": x, "exponent": exponent})
