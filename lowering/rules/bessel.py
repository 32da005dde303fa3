"""Bessel functions of orders 0 and 1, each a short series once its exponential, logarithm or oscillation is factored
out.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import special

from uopc.codegen.ir import UOp

from .elementwise import register_formulas
from .series import Sampler, evaluate_chebyshev_fit, fit_on_half_line

aten = torch.ops.aten
Function = Callable[[UOp], UOp]
OSCILLATION_THRESHOLD, DECAY_THRESHOLD = 5.0, 2.0  # The arguments at which eager switches approximations.

_i0e = fit_on_half_line(lambda x: special.i0e(x) * (1 + x).sqrt())
_i1e = fit_on_half_line(lambda x: special.i1e(x) * (1 + x) ** 1.5 / x)


def i0e(x: UOp) -> UOp:
    magnitude = x.math("abs")
    return _i0e(magnitude) / (1 + magnitude).math("sqrt")


def i1e(x: UOp) -> UOp:
    magnitude = x.math("abs")
    return magnitude.eq(math.inf).where(1 / x, x / (1 + magnitude)) * _i1e(magnitude) / (1 + magnitude).math("sqrt")


def fit_below(limit: float, even_function: Sampler) -> Function:
    def sample_function(t: torch.Tensor) -> torch.Tensor:
        return even_function(limit * ((t + 1) / 2).sqrt())

    return lambda x: evaluate_chebyshev_fit(sample_function, (x * x).fma(2 / limit**2, -1))


def fit_above(limit: float, function: Sampler) -> Function:
    def sample_function(t: torch.Tensor) -> torch.Tensor:
        return function(2 * limit / (t + 1))

    return lambda x: evaluate_chebyshev_fit(sample_function, 2 * limit / x - 1)


def fit_near_zero(
    limit: float, order: int, regular: Sampler, singular: Sampler, factor: float
) -> tuple[Function, Function]:
    """Fit the `regular` and `singular` solutions. The latter is `factor * log(x)` times the former, plus a series."""
    series = fit_below(limit, lambda x: regular(x) / x**order)
    remainder_series = fit_below(limit, lambda x: (singular(x) - factor * x.log() * regular(x)) * x**order)

    def evaluate_regular(x: UOp) -> UOp:
        return series(x) * x if order else series(x)

    def evaluate_singular(x: UOp) -> UOp:
        if not order:
            return x.math("log") * factor * evaluate_regular(x) + remainder_series(x)
        return x.eq(0).where(
            math.inf * remainder_series(x), x.math("log") * factor * evaluate_regular(x) + remainder_series(x) / x
        )

    return evaluate_regular, evaluate_singular


def build_bessel_j_and_y(order: int, j: Sampler, y: Sampler) -> tuple[Function, Function]:
    near_j, near_y = fit_near_zero(OSCILLATION_THRESHOLD, order, j, y, 2 / math.pi)
    shift = math.pi * (2 * order + 1) / 4
    in_phase = fit_above(
        OSCILLATION_THRESHOLD, lambda x: x.sqrt() * (j(x) * (x - shift).cos() + y(x) * (x - shift).sin())
    )
    quadrature = fit_above(
        OSCILLATION_THRESHOLD, lambda x: x.sqrt() * (y(x) * (x - shift).cos() - j(x) * (x - shift).sin())
    )

    def bessel_j(x: UOp) -> UOp:
        magnitude = x.math("abs")
        asymptotic = (
            in_phase(magnitude) * (magnitude - shift).math("cos")
            - quadrature(magnitude) * (magnitude - shift).math("sin")
        ) / magnitude.math("sqrt")
        return (magnitude <= OSCILLATION_THRESHOLD).where(
            near_j(x), (x < 0).where(-asymptotic, asymptotic) if order else asymptotic
        )

    def bessel_y(x: UOp) -> UOp:
        asymptotic = (in_phase(x) * (x - shift).math("sin") + quadrature(x) * (x - shift).math("cos")) / x.math("sqrt")
        return (x <= OSCILLATION_THRESHOLD).where(near_y(x), asymptotic)

    return bessel_j, bessel_y


def build_bessel_k(order: int, i: Sampler, k: Sampler, scaled_k: Sampler) -> tuple[Function, Function]:
    """Return the modified Bessel function K of `order`, and K(x) * exp(x)."""
    _, near = fit_near_zero(DECAY_THRESHOLD, order, i, k, 1 if order else -1)
    far = fit_above(DECAY_THRESHOLD, lambda x: scaled_k(x) * x.sqrt())
    return (
        lambda x: (x <= DECAY_THRESHOLD).where(near(x), far(x) / x.math("sqrt") * (-x).math("exp")),
        lambda x: (x <= DECAY_THRESHOLD).where(near(x) * x.math("exp"), far(x) / x.math("sqrt")),
    )


j0, y0 = build_bessel_j_and_y(0, special.bessel_j0, special.bessel_y0)
j1, y1 = build_bessel_j_and_y(1, special.bessel_j1, special.bessel_y1)
k0, scaled_k0 = build_bessel_k(0, special.i0, special.modified_bessel_k0, special.scaled_modified_bessel_k0)
k1, scaled_k1 = build_bessel_k(1, special.i1, special.modified_bessel_k1, special.scaled_modified_bessel_k1)

register_formulas(
    {
        aten.special_i0e: i0e,
        aten.special_i1e: i1e,
        (aten.i0, aten.special_modified_bessel_i0): lambda x: i0e(x) * x.math("abs").math("exp"),
        (aten.special_i1, aten.special_modified_bessel_i1): lambda x: i1e(x) * x.math("abs").math("exp"),
        aten.special_bessel_j0: j0,
        aten.special_bessel_j1: j1,
        aten.special_bessel_y0: y0,
        aten.special_bessel_y1: y1,
        aten.special_modified_bessel_k0: k0,
        aten.special_modified_bessel_k1: k1,
        aten.special_scaled_modified_bessel_k0: scaled_k0,
        aten.special_scaled_modified_bessel_k1: scaled_k1,
    }
)
