"""The monoids of reductions and scans. Each has an identity and an associative operator over tuples."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from .uop import Op, UOp, const

Values = tuple[UOp, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Monoid:
    name: str
    identity_values: Callable[[UOp], tuple[float, ...]]  # Returns the identity for the dtype of the first value.
    combine: Callable[[Values, Values], Values]  # (earlier, later)
    arity: int = 1
    lift: Callable[..., Values] = lambda *values: values  # Converts an input to an element of the monoid.
    commutative: bool = True
    # Rounding error grows with the length of the reduction, so long ones are split into blocks.
    accumulates_error: bool = False

    def build_identity(self, examples: Sequence[UOp]) -> Values:
        return tuple(
            const(value, example.dtype)
            for value, example in zip(self.identity_values(examples[0]), examples, strict=True)
        )

    def apply_mask(self, values: Sequence[UOp], mask: UOp) -> Values:
        return tuple(
            mask.where(value, identity_value)
            for value, identity_value in zip(values, self.build_identity(values), strict=True)
        )

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Callable[[str], Monoid], tuple[str]]:
        return get_monoid, (self.name,)


def get_monoid(name: str) -> Monoid:
    return MONOIDS[name]


def _make_binary_combiner(op: Op) -> Callable[[Values, Values], Values]:
    return lambda a, b: (a[0].binary(op, b[0]),)


def _combine_sum(a: Values, b: Values) -> Values:
    if b[0].op is Op.MUL and b[0].dtype.is_float:
        return (b[0].src[0].fma(b[0].src[1], a[0]),)
    if b[0].op is Op.INTRINSIC and b[0].arg.startswith("dot") and len(b[0].src) == 2:
        return (b[0].with_src((*b[0].src, a[0])),)
    return (a[0] + b[0],)


def _lift_abs(value: UOp) -> Values:
    return (value.math("abs") if value.dtype.is_float else value.maximum(-value),)


def _select_larger(a: UOp, b: UOp) -> UOp:
    return (b > a).where(b, a)


def _make_arg_combiner(largest: bool, last: bool = False) -> Callable[[Values, Values], Values]:
    """Return the combiner of an argmax (`largest`) or an argmin, in which NaN takes precedence over every number.

    Ties select the lowest index, or the highest with `last`, which makes the combiner commutative.
    """

    def combine_pairs(a: Values, b: Values) -> Values:
        is_better, is_tied = b[0] > a[0] if largest else b[0] < a[0], a[0].eq(b[0])
        if a[0].dtype.is_float:
            a_is_nan, b_is_nan = a[0].ne(a[0]), b[0].ne(b[0])
            is_better, is_tied = is_better | (b_is_nan & ~a_is_nan), is_tied | (a_is_nan & b_is_nan)
        select_b = is_better | (is_tied & (b[1] > a[1] if last else b[1] < a[1]))
        return select_b.where(b[0], a[0]), select_b.where(b[1], a[1])

    return combine_pairs


def _combine_welford(a: Values, b: Values) -> Values:
    """Combine two (mean, sum of squared deviations, count) tuples."""
    count, delta = a[2] + b[2], b[0] - a[0]
    mean_shift = delta * (b[2] / _select_larger(count, count.as_operand(1)))
    return a[0] + mean_shift, (mean_shift * a[2]).fma(delta, a[1] + b[1]), count


def _combine_online_softmax(a: Values, b: Values) -> Values:
    """Combine two (maximum, sum of exp(x - maximum)) tuples, rescaling only the sum with the lower maximum."""
    a_is_larger = a[0] >= b[0]
    scale = a[0].eq(b[0]).where(1.0, (-(a[0] - b[0]).math("abs")).math("exp"))
    return a[0].maximum(b[0]), a_is_larger.where(b[1], a[1]).fma(scale, a_is_larger.where(a[1], b[1]))


def _combine_log_sum_exp(a: Values, b: Values) -> Values:
    high, low = a[0].maximum(b[0]), a[0].minimum(b[0])
    return (high + high.eq(low).where(0.0, low - high).math("exp").math("log1p"),)


SUM = Monoid("sum", lambda x: (0,), _combine_sum, accumulates_error=True)
# A sum of products that may be scheduled as a register-tiled matmul.
DOT = Monoid("dot", lambda x: (0,), _combine_sum, accumulates_error=True)
PROD = Monoid("prod", lambda x: (1,), _make_binary_combiner(Op.MUL))
MAX = Monoid("max", lambda x: (x.dtype.min_value,), _make_binary_combiner(Op.MAX))
MIN = Monoid("min", lambda x: (x.dtype.max_value,), _make_binary_combiner(Op.MIN))
# One instruction instead of three, for kernels in which NaN propagates through another path.
MAX_NUMBER = Monoid("max_number", lambda x: (x.dtype.min_value,), lambda a, b: (_select_larger(a[0], b[0]),))
ANY = Monoid("any", lambda x: (False,), _make_binary_combiner(Op.OR))
ALL = Monoid("all", lambda x: (True,), _make_binary_combiner(Op.AND))
BIT_AND = Monoid("bit_and", lambda x: (-1,), _make_binary_combiner(Op.AND))
BIT_OR = Monoid("bit_or", lambda x: (0,), _make_binary_combiner(Op.OR))
BIT_XOR = Monoid("bit_xor", lambda x: (0,), _make_binary_combiner(Op.XOR))
ABS_SUM = Monoid("abs_sum", lambda x: (0,), _combine_sum, lift=_lift_abs, accumulates_error=True)
ABS_MAX = Monoid("abs_max", lambda x: (0,), _make_binary_combiner(Op.MAX), lift=_lift_abs)
# Elements are (value, index). Indices are unsigned, so the identity's -1 wraps to an index that loses every tie.
ARGMAX = Monoid("argmax", lambda x: (x.dtype.min_value, -1), _make_arg_combiner(True), 2)
ARGMIN = Monoid("argmin", lambda x: (x.dtype.max_value, -1), _make_arg_combiner(False), 2)
LAST_ARGMAX = Monoid("last_argmax", lambda x: (x.dtype.min_value, 0), _make_arg_combiner(True, last=True), 2)
LAST_ARGMIN = Monoid("last_argmin", lambda x: (x.dtype.max_value, 0), _make_arg_combiner(False, last=True), 2)
WELFORD = Monoid(
    "welford", lambda x: (0, 0, 0), _combine_welford, 3, lambda x: (x, x - x, x.as_operand(1)), accumulates_error=True
)
ONLINE_SOFTMAX = Monoid(
    "online_softmax",
    lambda x: (-math.inf, 0),
    _combine_online_softmax,
    2,
    lambda x: (x, x.as_operand(1)),
    accumulates_error=True,
)
LOG_SUM_EXP = Monoid("log_sum_exp", lambda x: (-math.inf,), _combine_log_sum_exp, accumulates_error=True)

MONOIDS = {value.name: value for value in list(globals().values()) if isinstance(value, Monoid)}
