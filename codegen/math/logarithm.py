"""Functions based on the decomposition x = m * 2**e, where m is in [3/4, 3/2)."""

from __future__ import annotations

import math
from fractions import Fraction

from ..ir import UOp
from ..ir.dtype import INT32
from .coefficients import ATANH, LOG1P
from .exponential import compute_exp_of_sum, get_exponent_limit, scale_by_exponent
from .floats import (
    FORMATS,
    LN2,
    LN10,
    NativeFunctions,
    apply_sign,
    bitcast_to_int,
    evaluate_polynomial,
    fast_two_sum,
    magnitude,
    select_slow_path,
    split_constant,
    two_product,
)


def _split_exponent(x: UOp, may_be_subnormal: bool = True) -> tuple[UOp, UOp]:
    """Return `(m - 1, e)` for `x`. Where the logarithm is infinite or NaN, so is `e`, which propagates it."""
    shift, bias = FORMATS[x.dtype]
    word = bitcast_to_int(x, unsigned=True)
    is_special = word - (1 << shift) >= (2 * bias << shift)  # Anything but a positive normal number.
    if may_be_subnormal:
        word = select_slow_path(is_special, word, bitcast_to_int(x * 2.0**shift, unsigned=True) - (shift << shift))
    three_quarters = (bias << shift) - (1 << shift - 1)
    word -= three_quarters
    m = ((word & (1 << shift) - 1) + three_quarters).bitcast(x.dtype)
    e = (bitcast_to_int(word) >> shift).cast(INT32).cast(x.dtype)
    special_result = x.eq(0).where(-math.inf, (x < 0).where(math.nan, x))
    return m - 1, select_slow_path(is_special, e, ((x > 0) & (x < math.inf)).where(e, special_result))


def _compute_log1p_near_zero(f: UOp, linear: UOp | None = None) -> UOp:
    return (f * f).fma(evaluate_polynomial(f, LOG1P[f.dtype]), f if linear is None else linear)


def log(native: NativeFunctions, x: UOp) -> UOp:
    f, e = _split_exponent(x)
    return e.fma(math.log(2), _compute_log1p_near_zero(f))


def log1p(native: NativeFunctions, x: UOp) -> UOp:
    f, e = _split_exponent(x + 1, may_be_subnormal=False)
    near_zero = e.eq(0)  # Only here does the rounding of x + 1 matter.
    series = _compute_log1p_near_zero(near_zero.where(x, f))
    return near_zero.where(series, e.fma(math.log(2), series))


def log2(native: NativeFunctions, x: UOp) -> UOp:
    f, e = _split_exponent(x)
    return e + _compute_log1p_in_base(LN2, f, f.as_operand(0))


def log10(native: NativeFunctions, x: UOp) -> UOp:
    f, e = _split_exponent(x)
    high, low = split_constant(LN2 / LN10, x.dtype, truncate=True)
    return e.fma(high, _compute_log1p_in_base(LN10, f, e * low))


def _compute_log1p_in_base(log_of_base: Fraction, f: UOp, addend: UOp) -> UOp:
    """Return log1p(f) / log_of_base + addend, accurately enough that powers of the base give exact integers."""
    high, low = split_constant(1 / log_of_base, f.dtype)
    return f.fma(high, (f * f * evaluate_polynomial(f, LOG1P[f.dtype])).fma(high, f.fma(low, addend)))


def _compute_accurate_log1p(native: NativeFunctions, x: UOp, add_ln2: UOp | None = None) -> UOp:
    """Return log1p(x), plus ln 2 where `add_ln2` is true. An extra division leaves error budget for the caller."""
    total, error = fast_two_sum(x.as_operand(1), x)
    f, e = _split_exponent(total, may_be_subnormal=False)
    correction = (total < 1 / FORMATS[x.dtype].epsilon).where(error / total, 0)
    if add_ln2 is not None:
        e = add_ln2.where(e + 1, e)
    return e.fma(math.log(2), f + _compute_log1p_near_zero(f, correction))


def asinh(native: NativeFunctions, x: UOp) -> UOp:
    z = magnitude(x)
    is_huge = z > 1 / FORMATS[x.dtype].epsilon  # The result is log(2z), and z*z might overflow.
    excess = z.fma(z / (1 + z.fma(z, 1).math("sqrt")), z)
    return apply_sign(_compute_accurate_log1p(native, is_huge.where(z, excess), is_huge), x)


def acosh(native: NativeFunctions, x: UOp) -> UOp:
    t, is_huge = x - 1, x > 1 / FORMATS[x.dtype].epsilon
    excess = t + t.fma(t, t + t).math("sqrt")
    return (x < 1).where(math.nan, _compute_accurate_log1p(native, is_huge.where(x, excess), is_huge))


def atanh(native: NativeFunctions, x: UOp) -> UOp:
    z = magnitude(x)
    twice = z + z
    return (z > 1).where(math.nan, apply_sign(_compute_accurate_log1p(native, twice.fma(z / (1 - z), twice)) * 0.5, x))


def _compute_extended_half_log(f: UOp, e: UOp) -> tuple[UOp, UOp]:
    """Return half the logarithm as a high and a low float: atanh(s) + e ln(2) / 2, where s = f / (2 + f)."""
    inverse = 1 / (f + 2)
    s = f * inverse
    s_low = (-s).fma(f, s.fma(-2, f)) * inverse
    square, square_low = two_product(s, s)
    cube, cube_low = two_product(square, s)
    third, third_low = split_constant(Fraction(1, 3), f.dtype)
    series = cube.fma(third, s)
    low = cube.fma(third, s - series) + s_low.fma(square.fma(square, square), s_low)
    low = square_low.fma(s, cube_low).fma(third, low)
    low = cube.fma(evaluate_polynomial(square, (third_low, *ATANH[f.dtype])), low)
    ln2_high, ln2_low = split_constant(LN2 / 2, f.dtype)
    high = e.fma(ln2_high, series)
    low += e.fma(ln2_high, -high) + series
    return fast_two_sum(high, e.fma(ln2_low, low))


def power(native: NativeFunctions, x: UOp, y: UOp) -> UOp:
    z = magnitude(x)
    f, e = _split_exponent(z)
    high, low = _compute_extended_half_log(f, e)
    twice = y + y
    product, error = two_product(high, twice)
    fraction, n = compute_exp_of_sum(product, low.fma(twice, error))
    fast_result = scale_by_exponent(native, fraction + 1, n)
    in_range = magnitude(product) < get_exponent_limit(x)

    direction = (z - 1) * (y * math.inf)
    absolute = in_range.where(fast_result, (direction < 0).where(0, direction))
    absolute = (y.eq(0) | x.eq(1) | (x.eq(-1) & y.eq(y))).where(1, absolute)
    is_integer, half = y.math("trunc").eq(y), y * 0.5
    signed = (is_integer & half.math("trunc").ne(half)).where(apply_sign(absolute, x), absolute)
    general_result = ((x < 0) & (z < math.inf) & ~is_integer).where(math.nan, signed)
    return select_slow_path(~(in_range & (x > 0)), fast_result, general_result)
