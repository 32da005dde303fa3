"""The error functions and the logarithm of the gamma function."""

from __future__ import annotations

import math

from ..ir import UOp
from ..ir.dtype import FLOAT32, FLOAT64
from .coefficients import ERF, ERF_D, ERF_P, ERFC, ERFINV, ERFINV_TAIL, SIN
from .exponential import compute_exp_of_sum, scale_by_exponent
from .floats import (
    NativeFunctions,
    apply_sign,
    apply_upper_bound,
    evaluate_polynomial,
    magnitude,
    select_by_precision,
    select_slow_path,
    two_product,
    two_sum,
)

_STIRLING = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156)
_STIRLING_THRESHOLD = 8  # At or above this, the series is accurate to 1e-15.
_EULER, _ZETA_2, _ZETA_3 = 0.5772156649015329, math.pi**2 / 6, 1.2020569031595942


def erf(native: NativeFunctions, x: UOp) -> UOp:
    z = magnitude(x)
    if x.dtype is FLOAT64:
        return apply_sign(
            (z < 1).where(z.fma(evaluate_polynomial(z * z, ERF[x.dtype]), z), 1 - _compute_positive_erfc(native, z)), x
        )
    # In this form the rounding errors of both polynomials vanish as erf approaches 1, so no exponential is needed.
    z = apply_upper_bound(z, 4)
    numerator = (z * z).fma(evaluate_polynomial(z, ERF_P), z)
    return apply_sign(numerator / (numerator + evaluate_polynomial(z, ERF_D)), x)


def _compute_positive_erfc(native: NativeFunctions, z: UOp) -> UOp:
    z = apply_upper_bound(z, select_by_precision(z, 10.5, 28))  # The result underflows to 0 above this limit.
    t = z / (z + 2)
    excess = t * evaluate_polynomial(t - 0.5, ERFC[z.dtype])
    divisor, divisor_low = two_sum(z + z, z.as_operand(1))
    square, square_low = two_product(z, -z)
    fraction, n = compute_exp_of_sum(square, square_low - divisor_low / divisor)
    return scale_by_exponent(native, (fraction.fma(excess, fraction + excess) + 1) / divisor, n)


def erfc(native: NativeFunctions, x: UOp) -> UOp:
    tail = _compute_positive_erfc(native, magnitude(x))
    return (x < 0).where(2 - tail, tail)


def erfinv(native: NativeFunctions, x: UOp) -> UOp:
    w = -(-x).fma(x, 1).math("log")
    root = w.math("sqrt")
    tail = root + evaluate_polynomial(4 / root - 1.25, ERFINV_TAIL[x.dtype])
    return x * select_slow_path(w > 4, evaluate_polynomial(w, ERFINV[x.dtype]), tail)


def lgamma(native: NativeFunctions, x: UOp) -> UOp:
    """Compute float32 lgamma by Stirling's series in float64, whose extra bits absorb the
    cancellation near most roots.
    """
    wide = x.cast(FLOAT64)
    z = magnitude(wide)
    is_small = z < _STIRLING_THRESHOLD
    rising = is_small.where(math.prod((z + step for step in range(1, _STIRLING_THRESHOLD)), start=z), 1)
    shifted = is_small.where(z + _STIRLING_THRESHOLD, z)
    inverse = 1 / shifted
    series = inverse.fma(evaluate_polynomial(inverse * inverse, _STIRLING), (math.log(2 * math.pi) - 1) / 2)
    stirling = (shifted - 0.5).fma(shifted.math("log") - 1, series)

    angle = magnitude(z - z.math("round")) * math.pi
    sine = angle * evaluate_polynomial(angle * angle, (1, *SIN[FLOAT64]))
    reflect = wide < 0
    logarithm = reflect.where(rising * math.pi / (z * sine), rising).math("log")
    result = reflect.where(logarithm - stirling, stirling - logarithm)

    for root in (1, 2):  # Near these roots a Taylor series replaces Stirling's.
        offset, root_minus_one = wide - root, root - 1
        taylor = offset * evaluate_polynomial(
            offset, (root_minus_one - _EULER, (_ZETA_2 - root_minus_one) / 2, (root_minus_one - _ZETA_3) / 3)
        )
        result = (magnitude(offset) < 2.0**-10).where(taylor + 0, result)
    return z.eq(math.inf).where(z, result).cast(FLOAT32)
