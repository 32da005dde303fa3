"""Rules for special functions, as formulas over the IR's math functions."""

from __future__ import annotations

import functools
import math

import torch
from numpy.polynomial import Polynomial

from uopc.codegen.ir import UOp
from uopc.codegen.ir.dtype import FLOAT32, FLOAT64, INT16, INT32, INT64
from uopc.codegen.math.floats import evaluate_polynomial

from ..context import Context
from ..dtypes import TO_TORCH, convert_value
from ..registry import rule
from ..tensor import Index, Tensor, Unsupported, format_value
from .activations import log1p_unit_interval
from .elementwise import apply_formula, register_formulas
from .pointwise import is_nan
from .series import evaluate_chebyshev_fit, fit_on_half_line

aten = torch.ops.aten

BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)  # B2, B4, ...
ASYMPTOTIC_THRESHOLD = 10  # From this argument on, the Bernoulli series reaches float64 precision.
MAX_POLYGAMMA_ORDER = 6  # For a higher order, that series loses precision.
# The range of log(-2 log p), from p = 0.25 to the smallest normal float64.
NDTRI_TAIL_RANGE = (math.log(-2 * math.log(0.25)), math.log(1400))

_erfcx = fit_on_half_line(lambda x: torch.special.erfcx(x) * (0.5 + x))


def erfcx(x: UOp) -> UOp:
    magnitude = x.math("abs")
    right = _erfcx(magnitude) / (0.5 + magnitude)
    return (x < 0).where(2 * (x * x).math("exp") - right, right)


def log_ndtr(x: UOp) -> UOp:
    t = x * math.sqrt(0.5)
    return (x < -1).where((_erfcx(-t) / (1 - 2 * t)).math("log") - t * t, (t.math("erfc") * -0.5).math("log1p"))


def _sample_tail_quantile(t: torch.Tensor) -> torch.Tensor:
    square = ((t * (NDTRI_TAIL_RANGE[1] - NDTRI_TAIL_RANGE[0]) + sum(NDTRI_TAIL_RANGE)) / 2).exp()
    return -torch.special.ndtri((square / -2).exp()) / square.sqrt()  # type: ignore[no-any-return]


def ndtri(p: UOp) -> UOp:
    tail_probability = p.minimum(1 - p)
    square = tail_probability.math("log") * -2
    t = (square.math("log") - sum(NDTRI_TAIL_RANGE) / 2) * (2 / (NDTRI_TAIL_RANGE[1] - NDTRI_TAIL_RANGE[0]))
    tail = tail_probability.eq(0).where(
        math.inf, evaluate_chebyshev_fit(_sample_tail_quantile, t) * square.math("sqrt")
    )
    return (tail_probability < 0.25).where(tail.math("copysign", p - 0.5), (2 * p - 1).math("erfinv") * math.sqrt(2))


def _evaluate_positive_polygamma(order: int, x: UOp) -> UOp:
    """Shift `x` with the recurrence relation into the range where the asymptotic series is accurate."""

    def power(base: UOp, exponent: int) -> UOp:
        return math.prod([base] * exponent, start=base.as_operand(1))

    recurrence_sum = sum(
        (power(1 / (x + k), order + 1) for k in reversed(range(ASYMPTOTIC_THRESHOLD))), x.as_operand(0)
    )
    shifted = x + ASYMPTOTIC_THRESHOLD
    inverse = 1 / shifted
    terms = [b * math.factorial(2 * k + order - 1) / math.factorial(2 * k) for k, b in enumerate(BERNOULLI, 1)]
    series = (evaluate_polynomial(inverse * inverse, terms) * inverse + math.factorial(order) / 2) * power(
        inverse, order + 1
    )
    leading = power(inverse, order) * math.factorial(order - 1) if order else -shifted.math("log")
    return (leading + series + recurrence_sum * math.factorial(order)) * (1 if order % 2 else -1)


def polygamma(order: int, x: UOp) -> UOp:
    """Reflect a negative `x`, expressing the derivative of the cotangent as a polynomial in the cotangent."""
    derivative = Polynomial([0, math.pi])
    for _ in range(order):
        derivative = derivative.deriv() * Polynomial([-math.pi, 0, -math.pi])
    fraction = x - x.math("round")
    if order == 1:  # Eager does no range reduction here, so its poles are finite.
        sine = (x * math.pi).math("sin")
        poles = -(math.pi**2) / (sine * sine)
    else:
        magnitude = fraction.math("abs")
        # Uses the complementary angle where the cotangent is near 0.
        tangent = (magnitude.minimum(0.5 - magnitude) * math.pi).math("tan")
        cotangent = (magnitude > 0.25).where(tangent, 1 / tangent).math("copysign", fraction)
        poles = evaluate_polynomial(cotangent, [float(c) for c in derivative.coef])
        poles = fraction.eq(0).where((-1) ** order * math.inf if order else math.nan, poles)
    value = _evaluate_positive_polygamma(order, (x < 0).where(1 - x, x))
    value = (x < 0).where(value * (-1) ** order - poles, value)
    return x.eq(0).where((-1) ** (order + 1) * math.inf if order else -1 / x, value)


@rule(aten.polygamma.default)
def polygamma_(context: Context, order: int, x: Tensor) -> Tensor:
    if not isinstance(order, int) or not 0 <= order <= MAX_POLYGAMMA_ORDER:
        raise Unsupported(
            f"polygamma supports a constant n with 0 <= n <= {MAX_POLYGAMMA_ORDER}, got n={format_value(order)}"
        )
    return apply_formula(context, functools.partial(polygamma, order), {"self": x})


def multiply_by_log(x: UOp, y: UOp, log: UOp) -> UOp:
    return (x.eq(0) & ~is_nan(y)).where(0, x * log)


def log_add_exp(a: UOp, b: UOp, exp: str = "exp", scale: float = 1) -> UOp:
    distance = a.eq(b).where(0, (a - b).math("abs"))  # Equal infinities have distance 0, not NaN.
    return a.maximum(b) + log1p_unit_interval((-distance).math(exp)) * scale


def unnormalized_sinc(x: UOp) -> UOp:
    return x.eq(0).where(1, x.math("sin") / x)


register_formulas(
    {
        aten.xlogy: lambda x, y: multiply_by_log(x, y, y.math("log")),
        aten.special_xlog1py: lambda x, y: multiply_by_log(x, y, y.math("log1p")),
        aten.special_entr: lambda x: (x < 0).where(-math.inf, x.eq(0).where(0, -x * x.math("log"))),
        aten.sinc: lambda x: unnormalized_sinc(x * math.pi),
        aten.special_spherical_bessel_j0: lambda x: x.math("abs").eq(math.inf).where(0, unnormalized_sinc(x)),
        aten.logaddexp: log_add_exp,
        aten.logaddexp2: lambda a, b: log_add_exp(a, b, "exp2", 1 / math.log(2)),
        aten.heaviside: lambda x, at_zero: x.eq(0).where(at_zero, (x.ne(0) & (x.maximum(0).eq(x))).cast(x.dtype)),
        aten.angle: lambda x: is_nan(x).where(x, (x < 0).where(math.pi, x.as_operand(0))),
        aten.digamma: functools.partial(polygamma, 0),
        aten.special_erfcx: erfcx,
        aten.special_log_ndtr: log_ndtr,
        aten.special_ndtri: ndtri,
    }
)


@rule(aten.nan_to_num.default)
def nan_to_num(context: Context, x: Tensor, nan: float | None, high: float | None, low: float | None) -> Tensor:
    if not x.dtype.is_float:
        return x
    largest = torch.finfo(TO_TORCH[x.dtype]).max
    return apply_formula(
        context,
        lambda x, nan, high, low: is_nan(x).where(nan, x.eq(math.inf).where(high, x.eq(-math.inf).where(low, x))),
        {
            "self": x,
            "nan": 0.0 if nan is None else nan,
            "high": largest if high is None else high,
            "low": -largest if low is None else low,
        },
    )


@rule(aten.nextafter.default)
def nextafter(context: Context, x: Tensor, target: Tensor) -> Tensor:
    dtype = context.dtype

    def nextafter_16bit(a: UOp, b: UOp) -> UOp:
        bits = a.cast(dtype).bitcast(INT16)
        bits = a.eq(0).where((b < 0).where(bits.as_operand(-0x7FFF), 1), ((a < b) ^ (a < 0)).where(bits + 1, bits - 1))
        return (is_nan(a) | is_nan(b)).where(a + b, a.eq(b).where(b, bits.bitcast(dtype).cast(FLOAT32)))

    formula = nextafter_16bit if dtype.is_half else lambda a, b: a.math("nextafter", b)
    return apply_formula(context, formula, {"self": x, "other": target})


@rule(aten.frexp.Tensor)
def frexp(context: Context, x: Tensor) -> list[Tensor]:
    def split_float(i: Index) -> tuple[UOp, UOp]:
        is_tiny = x[i].math("abs") < 2.0**-100  # Scaling these values makes every subnormal normal.
        bits = is_tiny.where(x[i] * 2.0**64, x[i]).cast(FLOAT64).bitcast(INT64)
        exponent_mask = 0x7FF << 52
        exponent = ((bits & exponent_mask) >> 52).cast(INT32) - 1022 - is_tiny.cast(INT32) * 64
        mantissa = (bits & ~exponent_mask | 1022 << 52).bitcast(FLOAT64).cast(x[i].dtype)
        is_finite_nonzero = x[i].ne(0) & (x[i].math("abs") < math.inf)
        return is_finite_nonzero.where(mantissa, x[i]), is_finite_nonzero.where(exponent, 0)

    return [context.tensor(lambda i: split_float(i)[0]), context.tensor(lambda i: split_float(i)[1], dtype=INT32)]


@rule(aten.ldexp.Tensor)
def ldexp(context: Context, x: Tensor, exponent: Tensor) -> Tensor:
    def scale_element(i: Index) -> UOp:
        value, power = (
            x.load_broadcast(i).cast(context.dtype.compute_dtype),
            exponent.load_broadcast(i).cast(context.dtype.compute_dtype),
        )
        if exponent.dtype.is_float or not x.dtype.is_float:
            # Eager rounds the power to float16 or bfloat16.
            return value * convert_value(power.math("exp2"), context.dtype)
        # Three multiplications, so that no single factor overflows.
        limit = 3 * (126 if value.dtype is FLOAT32 else 1022)
        power = power.maximum(-limit).minimum(limit)
        third = (power / 3).math("round")
        return value * (power - 2 * third).math("exp2") * third.math("exp2") * third.math("exp2")

    return context.tensor(scale_element)
