"""Chebyshev series for special functions. Each is fitted to eager's float64 values on first use."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from numpy.polynomial import chebyshev

from uopc.codegen.ir import DType, UOp
from uopc.codegen.ir.dtype import FLOAT32, FLOAT64

Sampler = Callable[[torch.Tensor], torch.Tensor]

DEGREE = 63  # High enough that the last coefficients of every fit are negligible.
# Relative to the largest coefficient. The float64 value is the noise level of the samples.
RELATIVE_TOLERANCE = {FLOAT32: 2e-8, FLOAT64: 1e-15}
HALF_LINE_MIDPOINT = 5.0  # The x that a fit over [0, inf) maps to t = 0.


@functools.cache
def _fit_coefficients(function: Sampler, dtype: DType) -> list[float]:
    points = chebyshev.chebpts1(DEGREE + 1)
    coefficients = chebyshev.chebfit(points, function(torch.from_numpy(points)).numpy(), DEGREE)
    is_small = abs(coefficients) < RELATIVE_TOLERANCE[dtype] * abs(coefficients).max()
    end = next((k for k in range(1, DEGREE) if is_small[k] and is_small[k + 1]), DEGREE)
    return [float(coefficient) for coefficient in coefficients[: end + 1]]


def evaluate_chebyshev_fit(function: Sampler, t: UOp) -> UOp:
    """Approximate `function`, which must be smooth on [-1, 1], at `t` with Clenshaw's recurrence."""
    first, *rest = _fit_coefficients(function, t.dtype)
    current, previous = t.as_operand(rest.pop()), t.as_operand(0)
    for coefficient in reversed(rest):
        current, previous = (t + t).fma(current, coefficient - previous), current
    return t.fma(current, first - previous)


def fit_on_half_line(function: Sampler) -> Callable[[UOp], UOp]:
    """Return an approximation of `function` on [0, inf], which must have a finite limit at infinity."""

    def sample_function(t: torch.Tensor) -> torch.Tensor:
        return function(HALF_LINE_MIDPOINT * (1 + t) / (1 - t))

    return lambda x: evaluate_chebyshev_fit(sample_function, 1 - 2 * HALF_LINE_MIDPOINT / (x + HALF_LINE_MIDPOINT))
