"""Math functions that need no polynomial approximation."""

from __future__ import annotations

import math

from ..ir import UOp
from ..ir.dtype import FLOAT32, FLOAT64
from .floats import (
    FORMATS,
    NativeFunctions,
    apply_lower_bound,
    apply_sign,
    bitcast_to_int,
    intrinsic,
    magnitude,
    select_slow_path,
)

QUOTIENT_BITS = 50  # The quotient bits that one float64 long-division step computes exactly, with a margin.
FLOAT32_EXPONENT_RANGE = 277  # Powers of two from the smallest subnormal to overflow.


def hypot(native: NativeFunctions, x: UOp, y: UOp) -> UOp:
    a, b = magnitude(x), magnitude(y)
    bias = FORMATS[x.dtype].bias
    limit, scale = 2.0 ** (bias * 2 // 5), 2.0 ** (bias * 3 // 4)  # Keep the larger square a normal number.
    larger = apply_lower_bound(a, b)

    def select_scale(scale_if_huge: float) -> UOp:
        return (larger > limit).where(scale_if_huge, (larger < 1 / limit).where(1 / scale_if_huge, x.as_operand(1)))

    p, q = a * select_scale(1 / scale), b * select_scale(1 / scale)
    length = p.fma(p, q * q).math("sqrt") * select_scale(scale)
    return (a.eq(math.inf) | b.eq(math.inf)).where(math.inf, length)


def _compute_remainder(a: UOp, b: UOp) -> UOp:
    """Return `a % b`, which is exact for positive finite operands if the quotient fits in the significand."""
    remainder = (-(a / b).math("trunc")).fma(b, a)
    return (remainder < 0).where(remainder + b, remainder)  # The quotient was rounded up to an integer.


def fmod(native: NativeFunctions, x: UOp, y: UOp) -> UOp:
    """Expand `fmod(x, y)`. Only float32 is supported."""
    a, b = magnitude(x), magnitude(y)
    if "libm" in native:
        slow = intrinsic("libm.fmod", a, b)
    else:
        remainder = a.cast(FLOAT64)
        for shift in reversed(range(0, FLOAT32_EXPONENT_RANGE, QUOTIENT_BITS)):
            remainder = _compute_remainder(remainder, b.cast(FLOAT64) * 2.0**shift)
        slow = (a < b).where(a, remainder.cast(FLOAT32))
    is_fast_path = (a / b < 1 / FORMATS[x.dtype].epsilon) & (b < math.inf)
    return apply_sign(select_slow_path(~is_fast_path, _compute_remainder(a, b), slow), x)


def nextafter(native: NativeFunctions, x: UOp, y: UOp) -> UOp:
    word = bitcast_to_int(x)
    neighbour = ((x < y) ^ (x < 0)).where(word + 1, word - 1).bitcast(x.dtype)
    float_format = FORMATS[x.dtype]
    min_subnormal = apply_sign(x.as_operand(2.0 ** (1 - float_format.bias) * float_format.epsilon), y)
    return (x.ne(x) | y.ne(y)).where(x + y, x.eq(y).where(y, x.eq(0).where(min_subnormal, neighbour)))
