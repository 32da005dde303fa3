"""The simplification rules applied on node construction. None treats floats as reals: `x * 0` may be NaN."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

from .build import FALSE, TRUE, split_conjuncts
from .dtype import BOOL, FLOAT32, FLOAT64, INDEX, DType
from .index import is_non_negative
from .uop import COMPARISON_OPS, SIMPLIFY, Op, UOp, const, make_node

_CONSTANT_FOLDERS: dict[Op, Callable[..., Any]] = {
    Op.ADD: operator.add,
    Op.SUB: operator.sub,
    Op.MUL: operator.mul,
    Op.NEG: operator.neg,
    Op.AND: operator.and_,
    Op.OR: operator.or_,
    Op.XOR: operator.xor,
    Op.LT: operator.lt,
    Op.INSIDE: operator.lt,
    Op.LE: operator.le,
    Op.EQ: operator.eq,
    Op.NE: operator.ne,
    Op.MAX: lambda a, b: a if a != a or a > b else b,
    Op.MIN: lambda a, b: a if a != a or a < b else b,
}


@SIMPLIFY.register_rule(*_CONSTANT_FOLDERS)
def _fold_constants(node: UOp) -> UOp | None:
    if node.src[0].op is Op.CONST and node.src[-1].op is Op.CONST:
        return const(_CONSTANT_FOLDERS[node.op](*(source.arg for source in node.src)), node.dtype)
    return None


@SIMPLIFY.register_rule(Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.SHL, Op.SHR)
def _drop_neutral_operand(node: UOp) -> UOp | None:
    a, b = node.src
    if node.op is Op.MUL or node.op is Op.DIV:
        neutral = 1
    elif node.dtype.is_int:
        neutral = 0
    elif node.op is Op.ADD and const(-0.0, node.dtype) in (a, b):
        return b if a is const(-0.0, node.dtype) else a
    else:
        return None  # -0.0 + 0.0 is not -0.0.
    if b.op is Op.CONST and b.arg == neutral:
        return a
    return b if a.op is Op.CONST and a.arg == neutral and node.op in (Op.ADD, Op.MUL) else None


@SIMPLIFY.register_rule(Op.DIV)
def _divide_by_constant(node: UOp) -> UOp | None:
    a, b = node.src
    if not node.dtype.is_float or b.op is not Op.CONST or b.arg == 0:
        return None
    if a.op is Op.CONST:
        return const(a.arg / b.arg, node.dtype)
    fraction, exponent = math.frexp(b.arg)
    return a * (1 / b.arg) if abs(fraction) == 0.5 and abs(exponent) < 100 else None  # Exact for powers of two.


@SIMPLIFY.register_rule(Op.AND, Op.OR)
def _simplify_logic(node: UOp) -> UOp | None:
    a, b = node.src
    if a is b:
        return a
    if node.dtype is not BOOL:
        return None
    neutral = TRUE if node.op is Op.AND else FALSE
    for constant, other in ((a, b), (b, a)):
        if constant.op is Op.CONST:
            return other if constant is neutral else constant
    return a if node.op is Op.AND and a.op is Op.AND and b in split_conjuncts(a) else None


@SIMPLIFY.register_rule(Op.NOT)
def _simplify_not(node: UOp) -> UOp | None:
    match node.src[0]:
        case UOp(Op.CONST, _, value):
            return const(not value if node.dtype is BOOL else ~value, node.dtype)
        case UOp(Op.NOT, (inner,)):
            return inner
        case UOp(Op.LT, (a, b)) if a.dtype is INDEX:
            return b <= a
    return None


@SIMPLIFY.register_rule(*COMPARISON_OPS)
def _fold_index_comparison(node: UOp) -> UOp | None:
    a, b = node.src
    if a.dtype is not INDEX:
        return None
    if node.op is Op.LE:
        return a < b + 1
    difference = b - a
    if node.op is Op.LT or node.op is Op.INSIDE:
        if is_non_negative(difference - 1):
            return TRUE
        return FALSE if is_non_negative(-difference) else None
    if difference.low == difference.high == 0 or difference.low > 0 or difference.high < 0:
        return const((difference.low == 0) == (node.op is Op.EQ), BOOL)
    return None


@SIMPLIFY.register_rule(Op.MAX, Op.MIN)
def _fold_min_max(node: UOp) -> UOp | None:
    a, b = node.src
    if a is b:
        return a
    if node.dtype is BOOL:
        return a | b if node.op is Op.MAX else a & b
    if node.dtype is INDEX:
        for larger, smaller in ((a, b), (b, a)):
            if is_non_negative(larger - smaller):
                return larger if node.op is Op.MAX else smaller
    return None


@SIMPLIFY.register_rule(Op.WHERE)
def _simplify_select(node: UOp) -> UOp | None:
    condition, then, otherwise = node.src
    if then.dtype is not otherwise.dtype:
        raise TypeError(f"WHERE branches have dtypes {then.dtype!r} and {otherwise.dtype!r}: cast one of them")
    if condition.op is Op.CONST:
        return then if condition.arg else otherwise
    if condition.op is Op.NOT:
        return condition.src[0].where(otherwise, then)
    if node.dtype is BOOL:
        return (condition & then) | (~condition & otherwise)
    return then if then is otherwise else None


def _can_represent(wide: DType, narrow: DType) -> bool:
    if narrow is BOOL:
        return True
    if narrow.is_float:
        return wide is FLOAT64 or (wide is FLOAT32 and narrow.is_half)
    return not wide.is_float and wide.min_value <= narrow.min_value and narrow.max_value <= wide.max_value


@SIMPLIFY.register_rule(Op.CAST)
def _simplify_cast(node: UOp) -> UOp | None:
    (value,) = node.src
    if value.dtype is node.dtype:
        return value
    if value.dtype.is_half != node.dtype.is_half and FLOAT32 not in (value.dtype, node.dtype):
        return value.cast(FLOAT32).cast(node.dtype)  # 16-bit floats convert through float32, as in torch.
    if value.dtype.is_half and node.dtype.is_half:
        return value.cast(FLOAT32).cast(node.dtype)
    if node.dtype is BOOL:
        return value.ne(0)
    if value.op is Op.CONST and (node.dtype.is_float or not value.dtype.is_float):
        rounds_twice = node.dtype is FLOAT32 and not value.dtype.is_float and float(value.arg) != value.arg
        return None if rounds_twice else const(value.arg, node.dtype)
    if value.op is Op.CAST and node.arg is None and _can_represent(value.dtype, value.src[0].dtype):
        inner = value.src[0]
        needs_float32 = inner.dtype.is_half or node.dtype.is_half
        return inner.cast(node.dtype) if inner.dtype is node.dtype or not needs_float32 else None
    return None


@SIMPLIFY.register_rule(Op.BITCAST)
def _simplify_bitcast(node: UOp) -> UOp | None:
    return node.src[0].src[0].bitcast(node.dtype) if node.src[0].op is Op.BITCAST else None


@SIMPLIFY.register_rule(Op.LOAD)
def _drop_dead_load(node: UOp) -> UOp | None:
    return const(0, node.dtype) if node.mask is FALSE else None


@SIMPLIFY.register_rule(Op.CHECK)
def _drop_passed_check(node: UOp) -> UOp | None:
    return node.src[0] if node.src[1] is FALSE else None


def _has_empty_domain(node: UOp) -> bool:
    return node.mask is FALSE or any(axis.extent.high <= 0 for axis in node.ranges)


@SIMPLIFY.register_rule(Op.SINK)
def _drop_dead_stores(node: UOp) -> UOp | None:
    live_stores = tuple(store for store in node.src if not _has_empty_domain(store))
    return make_node(Op.SINK, node.dtype, live_stores) if len(live_stores) < len(node.src) else None


@SIMPLIFY.register_rule(Op.PICK)
def _fold_trivial_reduction(node: UOp) -> UOp | None:
    (combined,) = node.src
    is_empty = _has_empty_domain(combined)
    if combined.ranges and not is_empty:
        return None
    mask = FALSE if is_empty or combined.op is Op.PREFIX else combined.mask
    result: UOp = combined.arg.apply_mask(combined.values, mask)[node.arg]
    return result


@SIMPLIFY.register_rule(Op.EXTRACT)
def _extract_known_lane(node: UOp) -> UOp | None:
    (vector,) = node.src
    if vector.lanes == 1:
        return vector
    lane: int = node.arg
    if vector.op is Op.VECTOR:
        return vector.src[lane]
    return const(lane) if vector.op is Op.LANE else None


@SIMPLIFY.register_rule(Op.VECTOR)
def _fold_extracted_vector(node: UOp) -> UOp | None:
    first = node.src[0]
    if first.op is not Op.EXTRACT or first.src[0].lanes != node.lanes:
        return None
    is_identity = all(
        part.op is Op.EXTRACT and part.src == first.src and part.arg == i for i, part in enumerate(node.src)
    )
    return first.src[0] if is_identity else None
