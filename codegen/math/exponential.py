"""Functions based on the range reduction x = n ln 2 + r, where n is an integer and r is small."""

from __future__ import annotations

import math
from typing import NamedTuple

from ..ir import UOp
from .coefficients import EXP, EXP2, EXPM1
from .floats import (
    FORMATS,
    LN2,
    NativeFunctions,
    apply_sign,
    apply_upper_bound,
    bitcast_to_int,
    clamp,
    evaluate_polynomial,
    intrinsic,
    magnitude,
    select_by_precision,
    shift_to_exponent,
    split_constant,
)

LOG2_E = 1 / math.log(2)


class Exponent(NamedTuple):
    """An integer exponent, both as a float and, with an offset, in the low bits of another float."""

    value: UOp
    packed: UOp


def get_exponent_limit(x: UOp) -> float:
    """Return a bound on |x| well beyond which exp is 0 or infinite. Near-subnormal results are slow on some CPUs."""
    return select_by_precision(x, 150, 1000)


def round_to_exponent(x: UOp, factor: float = LOG2_E, offset: int | None = None) -> Exponent:
    """Round `x * factor` to the nearest integer. The default `offset` is the one that `scale_by_exponent` needs."""
    float_format = FORMATS[x.dtype]
    magic = float_format.rounding_magic + (2 * float_format.bias if offset is None else offset)
    packed = x + magic if factor == 1 else x.fma(factor, magic)
    return Exponent(packed - magic, packed)


def scale_by_exponent(native: NativeFunctions, x: UOp, n: Exponent) -> UOp:
    """Return x * 2**n with a single rounding, even if the result overflows or is subnormal."""
    if "ldexp" in native:
        return intrinsic("ldexp", x, n.value)
    exponent_bits, shift = bitcast_to_int(n.packed, unsigned=True), FORMATS[x.dtype].fraction_bits
    half = (exponent_bits >> 1) << shift  # Two factors, as 2**n itself may be out of range.
    return x * half.bitcast(x.dtype) * ((exponent_bits << shift) - half).bitcast(x.dtype)


def _reduce_argument(x: UOp, n: Exponent) -> UOp:
    high, low = split_constant(LN2, x.dtype)
    return n.value.fma(-low, n.value.fma(-high, x))


def compute_exp_of_sum(high: UOp, low: UOp) -> tuple[UOp, Exponent]:
    """Return `(w, n)` with exp(high + low) = (1 + w) * 2**n, to a fraction of an ULP. `low` must be tiny."""
    n = round_to_exponent(high)
    ln2_high, ln2_low = split_constant(LN2, high.dtype)
    high, low = n.value.fma(-ln2_high, high), n.value.fma(-ln2_low, low)
    r = high + low
    return high + (r * r).fma(evaluate_polynomial(r, EXPM1[r.dtype]), low), n


def exp(native: NativeFunctions, x: UOp) -> UOp:
    x = clamp(x, -get_exponent_limit(x), get_exponent_limit(x))
    n = round_to_exponent(x)
    return scale_by_exponent(native, evaluate_polynomial(_reduce_argument(x, n), (1, *EXP[x.dtype])), n)


def exp2(native: NativeFunctions, x: UOp) -> UOp:
    x = clamp(x, -get_exponent_limit(x) * LOG2_E, get_exponent_limit(x) * LOG2_E)
    n = round_to_exponent(x, 1)
    return scale_by_exponent(native, evaluate_polynomial(x - n.value, (1, *EXP2[x.dtype])), n)


def expm1(native: NativeFunctions, x: UOp) -> UOp:
    float_format = FORMATS[x.dtype]
    clamped = clamp(x, -40, select_by_precision(x, 89, 710))  # Below this range the result is -1; above, it overflows.
    n = round_to_exponent(clamped, offset=float_format.bias - 1)
    # The full scale may overflow before the result does.
    r, half_scale = _reduce_argument(clamped, n), shift_to_exponent(n.packed)
    half = half_scale.fma((r * r).fma(evaluate_polynomial(r, EXPM1[x.dtype]), r), half_scale - 0.5)
    return (magnitude(x) < float_format.epsilon / 4).where(x, half + half)


def sigmoid(native: NativeFunctions, x: UOp) -> UOp:
    """Compute 2**n / (2**n + exp(-r)), with both operands scaled up so that only the quotient can be subnormal."""
    headroom = 96
    x = clamp(x, select_by_precision(x, -150, -770), select_by_precision(x, 20, 40))
    n = round_to_exponent(x, offset=FORMATS[x.dtype].bias + headroom)
    r, scale = _reduce_argument(x, n), shift_to_exponent(n.packed)
    series = evaluate_polynomial(r, [-((-1) ** power) * c * 2.0**headroom for power, c in enumerate(EXP[x.dtype])])
    return scale / (r.fma(series, scale) + 2.0**headroom)


def tanh(native: NativeFunctions, x: UOp) -> UOp:
    """Compute h / (1 - h), where h = (1 - exp(-2|x|)) / 2."""
    z = apply_upper_bound(magnitude(x), 20)
    n = round_to_exponent(z, -2 * LOG2_E, FORMATS[x.dtype].bias)
    r = n.value.fma(math.log(2) / 2, z)  # One reduction step suffices: its error grows with n, but its effect shrinks.
    series = evaluate_polynomial(r, [c * (-2) ** (power + 1) for power, c in enumerate(EXPM1[x.dtype])])
    scale = shift_to_exponent(n.packed)
    h = scale.fma((r * r).fma(series, r), scale.fma(-0.5, 0.5))
    return apply_sign(h / (1 - h), x)


def _compute_hyperbolic(native: NativeFunctions, x: UOp, sign: int) -> UOp:
    """Compute (exp|x| + sign * exp(-|x|)) / 2, by the addition theorem on n ln 2 and r."""
    float_format = FORMATS[x.dtype]
    z = apply_upper_bound(magnitude(x), get_exponent_limit(x))
    n = round_to_exponent(z, offset=2 * float_format.bias - 1)
    r = _reduce_argument(z, n)
    square = r * r
    cosh_minus_one = square * evaluate_polynomial(square, EXPM1[x.dtype][::2])
    sinh_r = (square * r).fma(evaluate_polynomial(square, EXPM1[x.dtype][1::2]), r)
    # 4**-n, clamped where it is negligible.
    decay = shift_to_exponent(apply_upper_bound(n.value, 40).fma(-2, float_format.rounding_magic + float_format.bias))
    even, odd = decay.fma(sign, 1), decay.fma(-sign, 1)
    return scale_by_exponent(native, even + odd.fma(sinh_r, even * cosh_minus_one), Exponent(n.value - 1, n.packed))


def sinh(native: NativeFunctions, x: UOp) -> UOp:
    return apply_sign(_compute_hyperbolic(native, x, -1), x)


def cosh(native: NativeFunctions, x: UOp) -> UOp:
    return _compute_hyperbolic(native, x, 1)
