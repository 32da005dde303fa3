"""Trigonometric functions and their inverses."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from fractions import Fraction

from ..ir import UOp
from ..ir.dtype import FLOAT32, FLOAT64
from .coefficients import ASIN, ATAN, SIN, TAN
from .floats import (
    FORMATS,
    PI,
    NativeFunctions,
    apply_sign,
    bitcast_to_int,
    clamp,
    evaluate_polynomial,
    magnitude,
    select_by_precision,
    select_slow_path,
    split_constant,
    two_product,
    two_sum,
)

WINDOW_CHUNKS = 5  # Chunks of 1/pi: two that may contribute full periods, and three for a result that nearly cancels.
LARGE_REDUCTION_LIMITS = 2.0**40, 2.0**46  # For float32 and float64.
RangeReduction = Callable[[UOp, Fraction, float], tuple[UOp, UOp, UOp]]


def _evaluate_odd_series(x: UOp, coefficients: Sequence[float]) -> UOp:
    square = x * x
    cube = square.fma(x, 0)  # Adding 0 makes the cube of -0 positive, so that the sine of -0 is -0.
    return cube.fma(evaluate_polynomial(square, coefficients), x)


def _negate_if_odd(x: UOp, rounded: UOp) -> UOp:
    return (bitcast_to_int(x, unsigned=True) ^ (bitcast_to_int(rounded, unsigned=True) << x.dtype.bits - 1)).bitcast(
        x.dtype
    )


def _reduce_huge(x: UOp, period: Fraction, phase: float) -> tuple[UOp, UOp, UOp]:
    """Return r as two floats and the parity of n, where x + phase * period = n * period + r (Payne-Hanek reduction).

    The leading bits of 1 / period add only even numbers to n, so the window over those bits advances as `x` grows.
    """
    float_format = FORMATS[x.dtype]
    width = float_format.fraction_bits + 1
    steps = range(float_format.bias // width)
    chunks = [int(2 ** (width * (k + 1)) / period) % 2**width for k in range(len(steps) + WINDOW_CHUNKS)]
    scaled_x, window = x, [x.as_operand(chunk) for chunk in chunks[:WINDOW_CHUNKS]]
    for step in steps[1:]:
        exceeds = magnitude(x) >= 2.0 ** (width * (step + 1))
        scaled_x = exceeds.where(x * 2.0 ** (-width * step), scaled_x)
        window = [exceeds.where(chunk, old) for chunk, old in zip(chunks[step:], window, strict=False)]
    high, low, parity = x.as_operand(phase), x.as_operand(0), x.as_operand(0)
    for chunk in window:
        scaled_x *= 2.0**-width
        for term in two_product(scaled_x, chunk):
            total, error = two_sum(high, term)
            quotient = total.math("round")
            high, error = two_sum(total - quotient, error)
            low += error
            parity += (quotient * 0.5).math("round").fma(-2, quotient)
    period_high, period_low = split_constant(period, x.dtype)
    r, error = two_product(high, period_high)
    r, error = two_sum(r, low.fma(period_high, high.fma(period_low, error)))
    return r, error, parity + float_format.rounding_magic


def _reduce_large(x: UOp, period: Fraction, phase: float) -> tuple[UOp, UOp, UOp]:
    """Reduce `x` like `_reduce_huge` at a tenth of the cost, with three floats for `period`.

    Valid up to `LARGE_REDUCTION_LIMITS`.
    """
    wide, magic = x.cast(FLOAT64), FORMATS[FLOAT64].rounding_magic
    first, second, third = split_constant(period, FLOAT64, 3)
    quotient = wide.fma(1 / float(period), phase) + magic - magic
    if x.dtype is FLOAT64:  # The quotient was rounded, and may be off by one where it matters.
        quotient += (
            (quotient - phase).fma(-second, (quotient - phase).fma(-first, wide)) * (1 / float(period)) + magic - magic
        )
    n, parity = quotient - phase, (quotient * 0.5 + magic - magic).fma(-2, quotient)
    product, product_low = two_product(n, -second)
    high, low = two_sum(n.fma(-first, wide), product)
    high, low = two_sum(high, n.fma(-third, low + product_low))
    r = high.cast(x.dtype)
    return r, (high - r.cast(FLOAT64) + low).cast(x.dtype), parity.cast(x.dtype) + FORMATS[x.dtype].rounding_magic


def _add_large_argument_paths(
    native: NativeFunctions, x: UOp, fast: UOp, general: Callable[[RangeReduction], UOp]
) -> UOp:
    """Return `fast`, with slow paths that apply `general` to a more accurate range reduction where `x` is large.

    Three floats of pi suffice up to a limit, which also keeps r within the range of the polynomials.
    """
    limit = select_by_precision(x, 2.0**19, 2.0**30)
    if "float64" in native:
        fast, limit = (
            select_slow_path(magnitude(x) > limit, fast, general(_reduce_large)),
            select_by_precision(x, *LARGE_REDUCTION_LIMITS),
        )
    return select_slow_path(magnitude(x) > limit, fast, general(_reduce_huge))


def _compute_sine(native: NativeFunctions, x: UOp, phase: float) -> UOp:
    """Compute sin(x + phase * pi)."""
    magic = FORMATS[x.dtype].rounding_magic
    rounded = x.fma(1 / math.pi, phase) + magic if phase else x.fma(1 / math.pi, magic)
    n = rounded - magic - phase if phase else rounded - magic
    r = x
    for component in split_constant(PI, x.dtype, 3, truncate=True):
        r = n.fma(-component, r)

    def evaluate_sine(r: UOp, parity: UOp) -> UOp:
        sine = _evaluate_odd_series(
            r, SIN[x.dtype]
        )  # The float32 coefficients are chosen so that this never exceeds 1.
        return _negate_if_odd(sine if x.dtype is FLOAT32 else clamp(sine, -1, 1), parity)

    return _add_large_argument_paths(
        native, x, evaluate_sine(r, rounded), lambda reduce: evaluate_sine(*reduce(x, PI, phase)[::2])
    )


def sin(native: NativeFunctions, x: UOp) -> UOp:
    return _compute_sine(native, x, 0)


def cos(native: NativeFunctions, x: UOp) -> UOp:
    return _compute_sine(native, magnitude(x), 0.5)


def tan(native: NativeFunctions, x: UOp) -> UOp:
    def evaluate_tangent(r: UOp, r_low: UOp, parity: UOp) -> UOp:
        square = r * r
        tangent = r + (square * r).fma(evaluate_polynomial(square, TAN[x.dtype]), r_low.fma(square, r_low))
        return (bitcast_to_int(parity) & 1).eq(0).where(tangent, -1 / tangent)

    magic = FORMATS[x.dtype].rounding_magic
    rounded = x.fma(2 / math.pi, magic)
    n = rounded - magic
    first, second, third = split_constant(PI / 2, x.dtype, 3)
    product, product_low = two_product(n, -second)
    r, r_low = two_sum(n.fma(-first, x), product)
    fast = x.eq(0).where(x, evaluate_tangent(r, n.fma(-third, r_low + product_low), rounded))
    return _add_large_argument_paths(native, x, fast, lambda reduce: evaluate_tangent(*reduce(x, PI / 2, 0)))


def _subtract_from_angle(angle: Fraction, x: UOp) -> UOp:
    high, low = split_constant(angle, x.dtype)
    return high - (x - low)


def _compute_reduced_arcsine(x: UOp) -> tuple[UOp, UOp]:
    """Return whether |x| > 1/2, and acos|x| / 2 if so or asin|x| otherwise."""
    z = magnitude(x)
    is_above_half = z > 0.5
    square = is_above_half.where(z.fma(-0.5, 0.5), z * z)
    root = is_above_half.where(square.math("sqrt"), z)
    return is_above_half, (root * square).fma(evaluate_polynomial(square, ASIN[x.dtype]), root)


def asin(native: NativeFunctions, x: UOp) -> UOp:
    is_above_half, angle = _compute_reduced_arcsine(x)
    high, low = split_constant(PI / 2, x.dtype)
    return apply_sign(is_above_half.where(angle.fma(-2, high) + low, angle), x)


def acos(native: NativeFunctions, x: UOp) -> UOp:
    is_above_half, angle = _compute_reduced_arcsine(x)
    twice = angle + angle
    return is_above_half.where(
        (x < 0).where(_subtract_from_angle(PI, twice), twice), _subtract_from_angle(PI / 2, apply_sign(angle, x))
    )


def _compute_first_quadrant_angle(is_steep: UOp, slope: UOp) -> UOp:
    angle = _evaluate_odd_series(slope, ATAN[slope.dtype])
    return is_steep.where(_subtract_from_angle(PI / 2, angle), angle)


def atan(native: NativeFunctions, x: UOp) -> UOp:
    z = magnitude(x)
    return apply_sign(_compute_first_quadrant_angle(z > 1, (z > 1).where(1 / z, z)), x)


def atan2(native: NativeFunctions, y: UOp, x: UOp) -> UOp:
    rise, run = magnitude(y), magnitude(x)
    is_steep = rise > run
    slope = is_steep.where(run, rise) / is_steep.where(rise, run)
    slope = rise.eq(run).where(rise.eq(0).where(rise, 1), slope)  # Two zeros or two infinities.
    angle = _compute_first_quadrant_angle(is_steep, slope)
    return apply_sign((bitcast_to_int(x) < 0).where(_subtract_from_angle(PI, angle), angle), y)
