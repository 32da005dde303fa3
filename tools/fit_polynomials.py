"""Fits the polynomials of `codegen/math` and writes its `coefficients.py`. Run: python tools/fit_polynomials.py

Each fit minimises the maximum relative error of the approximated function. Coefficients are rounded one at a time, and
the remaining ones are refitted to compensate.
"""

from __future__ import annotations

import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import mpmath as mp
import numpy as np

OUTPUT = Path(__file__).parent.parent / "codegen" / "math" / "coefficients.py"
SAMPLE_COUNT = 300  # Ten for each oscillation of the error of the highest-degree polynomial.
LAWSON_STEPS = 60
INVERSE_PI_BITS = 1280  # The maximum float64 exponent, plus five significands.
ROUNDINGS = {"FLOAT32": np.float32, "FLOAT64": np.float64}
mp.mp.dps = 60


class Fit(NamedTuple):
    formula: str
    decompose: Callable[[Any], tuple[Any, Any, Any, Any]]  # Maps x to (y, a, b, v), where y = a + b * P(v).
    interval: tuple[float, float]
    counts: dict[str, int]
    float32_interval: tuple[float, float] | None = None


def make_odd_decomposition(function: Callable[[Any], Any]) -> Callable[[Any], tuple[Any, Any, Any, Any]]:
    return lambda x: (function(x), x, x**3, x * x)


def make_term_counts(float32_count: int, float64_count: int) -> dict[str, int]:
    return {"FLOAT32": float32_count, "FLOAT64": float64_count}


def compute_erfinv_ratio(w: Any) -> Any:
    x = mp.sqrt(-mp.expm1(-w))
    return mp.erfinv(x) / x


def compute_scaled_erfc(z: Any) -> Any:
    return mp.erfc(z) * mp.exp(z * z) * (1 + 2 * z)


FITS = {
    "EXP": Fit("exp(r) = 1 + r P(r)", lambda r: (mp.exp(r), 1, r, r), (-0.3466, 0.3466), make_term_counts(5, 11)),
    "EXP2": Fit("2^r = 1 + r P(r)", lambda r: (2**r, 1, r, r), (-0.5, 0.5), make_term_counts(5, 11)),
    "EXPM1": Fit(
        "expm1(r) = r + r^2 P(r)", lambda r: (mp.expm1(r), r, r * r, r), (-0.3466, 0.3466), make_term_counts(5, 10)
    ),
    "LOG1P": Fit(
        "log1p(f) = f + f^2 P(f)", lambda f: (mp.log1p(f), f, f * f, f), (-0.25, 0.5), make_term_counts(8, 20)
    ),
    "ATANH": Fit(
        "atanh(s) = s + s^3/3 + s^5 P(s^2)",
        lambda s: (mp.atanh(s), s + s**3 / 3, s**5, s * s),
        (0, 0.2),
        make_term_counts(3, 8),
    ),
    # With this upper bound, the float32 sine has a maximum of exactly 1 after rounding. A test checks it.
    "SIN": Fit(
        "sin(r) = r + r^3 P(r^2)", make_odd_decomposition(mp.sin), (0, 1.571), make_term_counts(4, 8), (0, 1.63)
    ),
    "TAN": Fit(
        "tan(r) = r + r^3 P(r^2)", make_odd_decomposition(mp.tan), (0, 0.786), make_term_counts(7, 15), (0, 0.81)
    ),
    "ASIN": Fit("asin(x) = x + x^3 P(x^2)", make_odd_decomposition(mp.asin), (0, 0.5), make_term_counts(5, 12)),
    "ATAN": Fit("atan(x) = x + x^3 P(x^2)", make_odd_decomposition(mp.atan), (0, 1), make_term_counts(8, 20)),
    "ERF": Fit("erf(x) = x + x P(x^2)", lambda x: (mp.erf(x), x, x, x * x), (0, 1), {"FLOAT64": 12}),
    "ERFC": Fit(
        "erfc(z) exp(z^2) (1 + 2z) = 1 + t P(t - 1/2), with t = z / (z + 2)",
        lambda t: (compute_scaled_erfc(2 * t / (1 - t)), 1, t, t - 0.5),
        (0, 0.934),
        make_term_counts(10, 25),
        (0, 0.84),
    ),
    "ERFINV": Fit(
        "erfinv(x) / x = P(w), with w = -log(1 - x^2)",
        lambda w: (compute_erfinv_ratio(w), 0, 1, w),
        (0, 4),
        make_term_counts(9, 20),
    ),
    "ERFINV_TAIL": Fit(
        "erfinv(x) / x = s + P(4/s - 5/4), with s = sqrt(w)",
        lambda s: (compute_erfinv_ratio(s * s), s, 1, 4 / s - 1.25),
        (2, 6.01),
        make_term_counts(10, 32),
        (2, 4),
    ),
}
ERF_RATIO_COUNTS = (8, 6)  # Cancellation in D dominates the error, so N gets the extra terms.
ERF_SATURATION_POINT = 4.0


def get_chebyshev_nodes(low: float, high: float) -> list[Any]:
    return [
        low + (high - low) * (1 - mp.cospi(mp.mpf(2 * i + 1) / (2 * SAMPLE_COUNT))) / 2 for i in range(SAMPLE_COUNT)
    ]


def solve_minimax(columns: Any, target: Any) -> Any:
    """Minimise the maximum of |columns @ x - target| by Lawson's iteratively reweighted least squares."""
    basis, triangle = np.linalg.qr(columns)
    weights = np.ones(len(target))
    for _ in range(LAWSON_STEPS):
        root = np.sqrt(weights)
        solution = np.linalg.lstsq(basis * root[:, None], target * root, rcond=None)[0]
        weights *= np.abs(basis @ solution - target)
        weights = weights / weights.max() + 1e-12
    return np.linalg.solve(triangle, solution)


def fit_rounded_coefficients(columns: Any, target: Any, rounding: Any) -> tuple[list[float], float]:
    """Return coefficients that are representable after `rounding`, and the maximum error of their fit to `target`.

    Residuals are stored in high precision, so that the float64 solver computes only small corrections.
    """
    float64_columns = columns.astype(float)
    exact = np.array([mp.mpf(0)] * columns.shape[1])
    for step in (0, 0, *range(len(exact))):
        correction = solve_minimax(float64_columns[:, step:], target.astype(float))
        target = target - columns[:, step:] @ correction
        exact[step:] += correction
        nearest = mp.mpf(float(rounding(exact[step])))
        target = target - columns[:, step] * (nearest - exact[step])
        exact[step] = nearest
    return [float(value) for value in exact], float(max(abs(target)))


def fit_polynomial(fit: Fit, dtype: str) -> tuple[list[float], float]:
    rows = [
        fit.decompose(x) for x in get_chebyshev_nodes(*((dtype == "FLOAT32" and fit.float32_interval) or fit.interval))
    ]
    columns = np.array([[b * v**power / y for power in range(fit.counts[dtype])] for y, _, b, v in rows])
    return fit_rounded_coefficients(columns, np.array([(y - a) / y for y, a, _, _ in rows]), ROUNDINGS[dtype])


def fit_erf_ratio(n_count: int, d_count: int) -> tuple[list[float], list[float], float]:
    """Fit erf = N / (N + D), which is linear in N and D when weighted by the previous iteration's N + D."""
    z = np.array(get_chebyshev_nodes(0, ERF_SATURATION_POINT))
    erf, erfc = np.vectorize(mp.erf)(z), np.vectorize(mp.erfc)(z)
    d_basis, n_basis = [z**power for power in range(d_count)], [z ** (power + 2) for power in range(n_count)]
    columns = np.array([*(term * erf for term in d_basis), *(-term * erfc for term in n_basis)]).T
    total = 1 + z**6
    for _ in range(12):
        weight = (1 + 8 * (z / ERF_SATURATION_POINT) ** 16) / (total * erf)  # The upper end must give exactly 1.
        coefficients, error = fit_rounded_coefficients(columns * weight[:, None], z * erfc * weight, np.float32)
        total = z + np.array(d_basis + n_basis).T @ coefficients
    return coefficients[d_count:], coefficients[:d_count], error


def format_coefficients(values: list[float], dtype: str, indent: int) -> str:
    text = ", ".join(str(ROUNDINGS[dtype](value)) for value in values) + ","
    return f"(\n{textwrap.indent(textwrap.fill(text, 110), ' ' * (indent + 4))}\n{' ' * indent})"


def main() -> None:
    lines = [
        '"""Generated by tools/fit_polynomials.py. Lowest power first, with the maximum relative error."""\n',
        "from ..ir.dtype import FLOAT32, FLOAT64\n",
        "# fmt: off",
    ]
    for name, fit in FITS.items():
        lines += [f"# {fit.formula}", f"{name} = {{"]
        for dtype in fit.counts:
            values, error = fit_polynomial(fit, dtype)
            lines.append(f"    {dtype}: {format_coefficients(values, dtype, 4)},  # {error:.1e}")
        lines.append("}")
    n_coefficients, d_coefficients, error = fit_erf_ratio(*ERF_RATIO_COUNTS)
    lines.append(f"# erf(z) = N / (N + D(z)) in float32, with N = z + z^2 P(z), to {error:.1e}")
    lines += [
        f"ERF_P = {format_coefficients(n_coefficients, 'FLOAT32', 0)}",
        f"ERF_D = {format_coefficients(d_coefficients, 'FLOAT32', 0)}",
    ]
    with mp.workprec(2 * INVERSE_PI_BITS):
        digits = f"{int(mp.ldexp(1 / mp.pi, INVERSE_PI_BITS)):x}"
    lines += ["# The hexadecimal digits of 1/pi", "INVERSE_PI = ("]
    lines += [*(f'    "{part}"' for part in textwrap.wrap(digits, 80)), ")"]
    OUTPUT.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
