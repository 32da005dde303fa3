"""The building blocks of the expansions. Each supports both float32 and float64."""

from __future__ import annotations

import math
from collections.abc import Sequence
from decimal import Context
from fractions import Fraction
from typing import NamedTuple

from ..ir import DType, Op, Operand, UOp, make_node
from ..ir.dtype import FLOAT32, FLOAT64, get_integer_dtype, round_to_dtype
from .coefficients import INVERSE_PI

NativeFunctions = frozenset[str]  # The functions and intrinsics that the target provides: see `expand_math`.

PI = Fraction(16 ** len(INVERSE_PI), int(INVERSE_PI, 16))
LN2, LN10 = (Fraction(Context(prec=60).ln(base)) for base in (2, 10))


class FloatFormat(NamedTuple):
    fraction_bits: int
    bias: int

    @property
    def rounding_magic(self) -> float:
        """The constant whose addition rounds a float to an integer, leaving it in the low bits of the sum."""
        return 1.5 * 2.0**self.fraction_bits

    @property
    def epsilon(self) -> float:
        return 2.0**-self.fraction_bits


FORMATS = {FLOAT32: FloatFormat(23, 127), FLOAT64: FloatFormat(52, 1023)}


def select_by_precision(x: UOp, single: float, double: float) -> float:
    return single if x.dtype is FLOAT32 else double


def split_constant(value: Fraction, dtype: DType, count: int = 2, truncate: bool = False) -> list[float]:
    """Return `count` floats of `dtype` that sum to `value`, largest first.

    With `truncate` they all have the sign of `value`, which signed zeros and infinities require.
    """
    components = []
    for _ in range(count):
        component = round_to_dtype(float(value), dtype)
        if truncate:
            unit = Fraction(2) ** (math.frexp(value)[1] - FORMATS[dtype].fraction_bits - 1)
            component = float(math.trunc(value / unit) * unit)
        components.append(component)
        value -= Fraction(component)
    return components


def intrinsic(name: str, *operands: UOp) -> UOp:
    return make_node(Op.INTRINSIC, operands[-1].dtype, operands, name)


def select_slow_path(condition: UOp, fast: UOp, slow: UOp) -> UOp:
    """Build `slow if condition else fast`. Values that only `slow` needs are skipped unless some lane selects it."""
    return intrinsic("rarely", condition, fast, slow)


def bitcast_to_int(x: UOp, unsigned: bool = False) -> UOp:
    return x.bitcast(get_integer_dtype(x.dtype.bits, unsigned))


def get_sign_bit(x: UOp) -> UOp:
    return bitcast_to_int(x) & (1 << x.dtype.bits - 1)


def magnitude(x: UOp) -> UOp:
    return x.math("abs")


def apply_sign(positive: UOp, x: UOp) -> UOp:
    """Return `positive`, whose sign bit must be clear, with the sign of `x`."""
    return (bitcast_to_int(positive) | get_sign_bit(x)).bitcast(x.dtype)


def copysign(value: UOp, x: UOp) -> UOp:
    return apply_sign(magnitude(value), x)


def apply_upper_bound(x: UOp, limit: Operand) -> UOp:
    """Return the minimum of `x` and `limit` in one instruction. NaN in `x` propagates."""
    return (x > limit).where(limit, x)


def apply_lower_bound(x: UOp, limit: Operand) -> UOp:
    """Return the maximum of `x` and `limit` in one instruction. NaN in `x` propagates."""
    return (x < limit).where(limit, x)


def clamp(x: UOp, low: float, high: float) -> UOp:
    return apply_upper_bound(apply_lower_bound(x, low), high)


def evaluate_polynomial(x: UOp, coefficients: Sequence[float]) -> UOp:
    result = x.as_operand(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result.fma(x, coefficient)
    return result


def shift_to_exponent(rounded: UOp) -> UOp:
    """Return 2**n, where `rounded` is the sum of n, the exponent bias and the format's rounding constant."""
    return (bitcast_to_int(rounded, unsigned=True) << FORMATS[rounded.dtype].fraction_bits).bitcast(rounded.dtype)


def fast_two_sum(larger: UOp, smaller: UOp) -> tuple[UOp, UOp]:
    """Return `larger + smaller` and its exact rounding error. Requires |larger| >= |smaller|."""
    total = larger + smaller
    return total, smaller - (total - larger)


def two_sum(a: UOp, b: UOp) -> tuple[UOp, UOp]:
    """Return `a + b` and its exact rounding error, for operands of any magnitude."""
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


def two_product(a: UOp, b: Operand) -> tuple[UOp, UOp]:
    """Return `a * b` and its exact rounding error."""
    product = a * b
    return product, a.fma(b, -product)
