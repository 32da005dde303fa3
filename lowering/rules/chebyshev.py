"""Rules for Chebyshev polynomials of the four kinds, whose degree is also a tensor."""

from __future__ import annotations

import functools
import math

import torch

from uopc.codegen.ir import UOp
from uopc.codegen.ir.dtype import FLOAT64
from uopc.codegen.math.floats import select_slow_path

from ..dtypes import TO_TORCH
from .elementwise import register_formulas

aten = torch.ops.aten
MAX_UNROLLED_DEGREE = 8  # Eager also uses the recurrence up to this degree, and the closed form above it.

# Each kind is trig((n + phase) * angle) / trig(phase * angle), where x = cos(angle). Negating x swaps `v` and `w`.
KINDS = {"t": ("cos", 0.0), "u": ("sin", 1.0), "v": ("cos", 0.5), "w": ("sin", 0.5)}
MIRRORED_KINDS = {"t": "t", "u": "u", "v": "w", "w": "v"}


def _evaluate_closed_form(kind: str, x: UOp, n: UOp, max_value: float) -> UOp:
    """Evaluate the polynomial of `kind` and degree `n` at `x`, which must not be negative."""
    trig, phase = KINDS[kind]
    angle, rate = x.math("acos"), x.math("acosh")
    inside = ((n + phase) * angle).math(trig) / (phase * angle).math(trig)
    # For x > 1 the functions are hyperbolic. The exponential is factored out of the quotient to avoid early overflow.
    numerator, denominator = ((-2 * k * rate).math("expm1") + (2 if trig == "cos" else 0) for k in (n + phase, phase))
    outside = (n * rate).math("exp") * (numerator / denominator)
    # Two steps after it overflows, eager's recurrence computes inf - inf.
    is_nan = ~((n - 2) * rate + (numerator / denominator).math("log") <= math.log(max_value))
    at_one = n / phase + 1 if trig == "sin" else x.as_operand(1)
    return x.eq(1).where(at_one, (x < 1).where(inside, is_nan.where(math.nan, outside)))


def evaluate_chebyshev_polynomial(kind: str, is_shifted: bool, x: UOp, n: UOp) -> UOp:
    x, n = x + x - 1 if is_shifted else x, n.math("trunc")
    previous, current = x.as_operand(1), {"t": x, "u": x + x, "v": x + x - 1, "w": x + x + 1}[kind]
    result = (n >= 0).where(previous, 0)
    for degree in range(1, MAX_UNROLLED_DEGREE + 1):
        result = n.eq(degree).where(current, result)
        previous, current = current, (x + x) * current - previous

    magnitude, order, max_value = x.math("abs").cast(FLOAT64), n.cast(FLOAT64), torch.finfo(TO_TORCH[x.dtype]).max
    right, left = (
        _evaluate_closed_form(side_kind, magnitude, order, max_value).cast(x.dtype)
        for side_kind in (kind, MIRRORED_KINDS[kind])
    )
    is_even = (n / 2).math("floor").eq(n / 2)
    return select_slow_path(n > MAX_UNROLLED_DEGREE, result, (x < 0).where(is_even.where(left, -left), right))


register_formulas(
    {
        getattr(aten, f"special_{prefix}chebyshev_polynomial_{kind}"): functools.partial(
            evaluate_chebyshev_polynomial, kind, bool(prefix)
        )
        for kind in KINDS
        for prefix in ("", "shifted_")
    }
)
