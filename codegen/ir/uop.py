"""The single node type of the IR.

Nodes are immutable and interned, so equality is identity. They are simplified on construction (`simplify.py`), so every
node is in normal form. Axes are scoped lexically: one RANGE may be bound by several loops, as the column axis of a
softmax is by its maximum, its sum and its store.
"""

from __future__ import annotations

import struct
import threading
import weakref
import zlib
from collections.abc import Callable, Iterable
from enum import IntEnum, auto
from typing import Any, NamedTuple

from .dtype import BOOL, INDEX, DType, round_to_dtype


class Op(IntEnum):
    """The opcodes. Each comment lists the sources, then the argument after a semicolon."""

    CONST = auto()  # ; the value
    SIZE = auto()  # ; Size. An integer known only at run time.
    BUFFER = auto()  # ; its name. A flat array passed to the kernel.
    RANGE = auto()  # extent; its name. An axis that counts from 0.

    # Index arithmetic, as a polynomial in normal form.
    SUM = auto()  # *terms; (*coefficients, constant)
    PRODUCT = auto()  # *factors
    FLOORDIV = auto()  # a, b with b > 0
    MOD = auto()  # a, b with b > 0
    INSIDE = auto()  # index, extent. `index < extent`, where it marks the real iterations of a padded axis.

    # Value arithmetic. Operands have one dtype; integers wrap.
    ADD = auto()
    SUB = auto()
    MUL = auto()
    DIV = auto()  # Integers truncate; the divisor is neither 0 nor, for the minimum value, -1.
    REM = auto()  # Integers only, with the preconditions of DIV.
    NEG = auto()
    FMA = auto()  # a, b, c. Computes a * b + c with a single rounding.
    MAX = auto()  # Propagates NaN.
    MIN = auto()
    AND = auto()
    OR = auto()
    XOR = auto()
    NOT = auto()
    SHL = auto()  # The shift count is less than the bit width.
    SHR = auto()
    LT = auto()
    LE = auto()
    EQ = auto()
    NE = auto()
    WHERE = auto()  # condition, then, otherwise. Both branches are evaluated.
    CAST = auto()  # value; for a data-dependent extent, its size hint
    BITCAST = auto()
    MATH = auto()  # *operands; a name from `MATH_FUNCTIONS`
    CHECK = auto()  # value, failed; `ErrorCode`. Returns the value, and reports the error code where `failed` is true.

    LOAD = auto()  # array, index, mask. Where the mask is false nothing is read and the value is arbitrary.
    STORE = auto()  # array, index, mask, value, *ranges; None, or the Monoid that combines with the old value
    PREFETCH = auto()  # array, index. Prefetches an element, which may be out of bounds.
    AFTER = auto()  # value, *prefetches. Returns the value.
    STAGE = auto()  # size, index, mask, value, *ranges; an optional name. A temporary array, filled as a STORE would.
    REDUCE = auto()  # mask, *values, *ranges; Monoid. A tuple. Masked-out points contribute the identity.
    SCAN = auto()  # An inclusive scan, with the sources of REDUCE. Its ranges stay free.
    PREFIX = auto()  # An exclusive scan, with the sources of REDUCE.
    PICK = auto()  # tuple; the element's index
    SINK = auto()  # *stores. One kernel.

    # Only in loop nests.
    LOCAL = auto()  # size, *enclosing loops; Local. A kernel-local array.
    STATE = auto()  # array, index, mask, *ranges. A load of the accumulator being updated: never shared or hoisted.

    # Only after target mapping. A scalar operand of a vector operation is broadcast to every lane.
    LANE = auto()  # ; lanes. The vector 0, 1, 2, ...
    VECTOR = auto()  # *scalars
    EXTRACT = auto()  # vector; lane
    SHUFFLE = auto()  # a, b; for each lane, its index in the concatenation of a and b
    INTRINSIC = auto()  # *operands; a name that the target's dialect defines

    def __repr__(self) -> str:
        return self.name


class Size(NamedTuple):
    name: str
    low: int
    high: int
    hint: int  # A typical value. It may affect performance decisions, never results.


class ErrorCode(IntEnum):
    """The error bits that a kernel returns."""

    INDEX = 1
    ZERO_DIVISION = 2
    PROBABILITY = 8  # A probability outside [0, 1].
    NOT_FINITE = 16  # Not an error: a schedule that is exact only for finite values requests its fallback.


# The arity of each MATH function. The semantics are those of C; `round` rounds ties to even.
MATH_FUNCTIONS = dict.fromkeys(
    (
        *("abs", "sqrt", "floor", "ceil", "trunc", "round"),
        *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sigmoid", "erf", "erfc", "erfinv", "lgamma"),
        *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
    ),
    1,
) | dict.fromkeys(("pow", "atan2", "hypot", "fmod", "copysign", "nextafter"), 2)

COMBINING_OPS = frozenset({Op.REDUCE, Op.SCAN, Op.PREFIX})
WRITE_OPS = frozenset({Op.STORE, Op.STAGE})
BINDING_OPS = WRITE_OPS | {Op.REDUCE}
RANGED_OPS = WRITE_OPS | COMBINING_OPS
COMPARISON_OPS = frozenset({Op.LT, Op.LE, Op.EQ, Op.NE, Op.INSIDE})

type Operand = UOp | float
type Rule = Callable[[UOp], UOp | None]
_NO_AXES: frozenset[UOp] = frozenset()


class Rules(dict[Op, list[Rule]]):
    """A table of rewrite rules by opcode. A rule returns a node's replacement, or None if it does not match."""

    def register_rule(self, *ops: Op) -> Callable[[Rule], Rule]:
        """Return a decorator that registers a rule for each opcode in `ops`."""

        def add_rule(rule: Rule) -> Rule:
            for op in ops:
                self.setdefault(op, []).append(rule)
            return rule

        return add_rule

    def apply_first_match(self, node: UOp) -> UOp | None:
        """Return the replacement from the first rule that matches `node`, or None."""
        for rule in self.get(node.op, ()):
            if (result := rule(node)) is not None and result is not node:
                return result
        return None


SIMPLIFY = Rules()


class UOp:
    """An IR node, built by `make_node` or by Python's operators.

    `==` is identity: compare values with `eq` and `ne`.
    """

    __slots__ = ("__weakref__", "arg", "dtype", "free", "high", "key", "lanes", "low", "op", "src")
    __match_args__ = ("op", "src", "arg")

    def __init__(self, op: Op, dtype: DType, src: tuple[UOp, ...], arg: Any) -> None:
        self.op, self.dtype, self.src, self.arg = op, dtype, src, arg
        free, lanes = _NO_AXES, 1
        keys = [op, dtype.bits, 0 if arg is None else zlib.crc32(repr(arg).encode())]
        for source in src:
            if source.free and source.free is not free:
                free = free | source.free if free else source.free
            if source.lanes > lanes:
                lanes = source.lanes
            keys.append(source.key)
        if op in BINDING_OPS:
            free = free.difference(self.ranges)
        elif op is Op.RANGE:
            free = free | {self}
        elif op >= Op.LANE:
            lanes = _compute_lane_count(self, lanes)
        self.free: frozenset[UOp] = free  # The unbound axes that the value depends on.
        self.lanes: int = lanes
        self.key: int = hash(tuple(keys))  # A structural sort key, independent of the hash seed.
        self.low, self.high = _compute_bounds(self) if dtype is INDEX else (0, 0)

    @property
    def ranges(self) -> tuple[UOp, ...]:
        return self.src[4:] if self.op in WRITE_OPS else self.src[1 + self.arg.arity :]

    @property
    def values(self) -> tuple[UOp, ...]:
        return self.src[3:4] if self.op in WRITE_OPS else self.src[1 : 1 + self.arg.arity]

    @property
    def mask(self) -> UOp:
        return self.src[0 if self.op in COMBINING_OPS else 2]

    @property
    def array(self) -> UOp:
        return self.src[0]

    @property
    def index(self) -> UOp:
        return self.src[1]

    @property
    def extent(self) -> UOp:
        return self.src[0]

    def with_src(self, src: Iterable[UOp]) -> UOp:
        src = tuple(src)
        return self if src == self.src else make_node(self.op, self.dtype, src, self.arg)

    def with_mask(self, mask: UOp) -> UOp:
        position = 0 if self.op in COMBINING_OPS else 2
        return self.with_src((*self.src[:position], mask, *self.src[position + 1 :]))

    def as_operand(self, value: Operand) -> UOp:
        """Return `value`, converting a Python number to a constant of this node's dtype."""
        return value if isinstance(value, UOp) else const(value, self.dtype)

    def cast(self, dtype: DType) -> UOp:
        return self if dtype is self.dtype else make_node(Op.CAST, dtype, (self,))

    def bitcast(self, dtype: DType) -> UOp:
        return self if dtype is self.dtype else make_node(Op.BITCAST, dtype, (self,))

    def where(self, then: Operand, otherwise: Operand) -> UOp:
        typed_operand = then if isinstance(then, UOp) else otherwise
        if not isinstance(typed_operand, UOp):
            raise TypeError(f"where() needs a UOp branch to infer its dtype, got then={then} and otherwise={otherwise}")
        return make_node(
            Op.WHERE, typed_operand.dtype, (self, typed_operand.as_operand(then), typed_operand.as_operand(otherwise))
        )

    def fma(self, factor: Operand, addend: Operand) -> UOp:
        return make_node(Op.FMA, self.dtype, (self, self.as_operand(factor), self.as_operand(addend)))

    def math(self, name: str, *others: Operand) -> UOp:
        return make_node(Op.MATH, self.dtype, (self, *map(self.as_operand, others)), name)

    def binary(self, op: Op, other: Operand) -> UOp:
        other = self.as_operand(other)
        if other.dtype is not self.dtype:
            raise TypeError(f"{op.name} operands have dtypes {self.dtype!r} and {other.dtype!r}: cast one of them")
        return make_node(op, BOOL if op in COMPARISON_OPS else self.dtype, (self, other))

    # fmt: off
    def __add__(self, other: Operand) -> UOp: return self.binary(Op.ADD, other)
    def __sub__(self, other: Operand) -> UOp: return self.binary(Op.SUB, other)
    def __mul__(self, other: Operand) -> UOp: return self.binary(Op.MUL, other)
    def __truediv__(self, other: Operand) -> UOp: return self.binary(Op.DIV, other)
    def __floordiv__(self, other: Operand) -> UOp: return self.binary(Op.FLOORDIV, other)
    def __mod__(self, other: Operand) -> UOp: return self.binary(Op.MOD, other)
    def __and__(self, other: Operand) -> UOp: return self.binary(Op.AND, other)
    def __or__(self, other: Operand) -> UOp: return self.binary(Op.OR, other)
    def __xor__(self, other: Operand) -> UOp: return self.binary(Op.XOR, other)
    def __lshift__(self, other: Operand) -> UOp: return self.binary(Op.SHL, other)
    def __rshift__(self, other: Operand) -> UOp: return self.binary(Op.SHR, other)
    def __lt__(self, other: Operand) -> UOp: return self.binary(Op.LT, other)
    def __le__(self, other: Operand) -> UOp: return self.binary(Op.LE, other)
    def __gt__(self, other: Operand) -> UOp: return self.as_operand(other) < self
    def __ge__(self, other: Operand) -> UOp: return self.as_operand(other) <= self
    def __radd__(self, other: float) -> UOp: return self.as_operand(other) + self
    def __rsub__(self, other: float) -> UOp: return self.as_operand(other) - self
    def __rmul__(self, other: float) -> UOp: return self.as_operand(other) * self
    def __rtruediv__(self, other: float) -> UOp: return self.as_operand(other) / self
    def __neg__(self) -> UOp: return make_node(Op.NEG, self.dtype, (self,))
    def __invert__(self) -> UOp: return make_node(Op.NOT, self.dtype, (self,))
    def eq(self, other: Operand) -> UOp: return self.binary(Op.EQ, other)
    def ne(self, other: Operand) -> UOp: return self.binary(Op.NE, other)
    def maximum(self, other: Operand) -> UOp: return self.binary(Op.MAX, other)
    def minimum(self, other: Operand) -> UOp: return self.binary(Op.MIN, other)
    # fmt: on

    def __bool__(self) -> bool:
        raise TypeError("a UOp has no truth value at compile time: use `where`, or compare nodes with `is`")

    def __reduce__(self) -> tuple[Any, ...]:
        return make_node, (self.op, self.dtype, self.src, self.arg)

    def __repr__(self) -> str:
        return f"<{self.op.name} {self.dtype!r}{'' if self.arg is None else f' {self.arg!r}'}>"


_INTERNED_NODES: weakref.WeakValueDictionary[tuple[Any, ...], UOp] = weakref.WeakValueDictionary()
# Memoises `make_node`, because passes rebuild the same nodes repeatedly.
_RECENT_NODES: dict[tuple[Any, ...], UOp] = {}
MAX_RECENT_NODES = 1 << 15
_INTERN_LOCK = threading.Lock()
_pack_float = struct.Struct("d").pack


def make_node(op: Op, dtype: DType, src: tuple[UOp, ...] = (), arg: Any = None) -> UOp:
    """Return the interned node with these fields, or its simplified equivalent."""
    identity = (op, dtype, src, _pack_float(arg) if type(arg) is float else arg)  # 0.0 is not -0.0.
    if (node := _RECENT_NODES.get(identity)) is not None:
        return node
    node = _INTERNED_NODES.get(identity)
    if node is None:
        candidate = UOp(op, dtype, src, arg)
        node = SIMPLIFY.apply_first_match(candidate)
        if node is None:
            with _INTERN_LOCK:
                node = _INTERNED_NODES.setdefault(identity, candidate)
    if len(_RECENT_NODES) > MAX_RECENT_NODES:
        _RECENT_NODES.clear()
    _RECENT_NODES[identity] = node
    return node


def const(value: float, dtype: DType = INDEX) -> UOp:
    return make_node(
        Op.CONST, dtype, (), value if dtype is INDEX and type(value) is int else round_to_dtype(value, dtype)
    )


def _compute_lane_count(node: UOp, max_source_lanes: int) -> int:
    match node.op:
        case Op.LANE:
            return int(node.arg)
        case Op.VECTOR:
            return len(node.src)
        case Op.SHUFFLE:
            return len(node.arg)
    return 1 if node.op is Op.EXTRACT else max_source_lanes


def _compute_bounds(node: UOp) -> tuple[int, int]:
    """Return an inclusive interval that contains every value of the index `node`."""
    src = node.src
    match node.op:
        case Op.CONST:
            return node.arg, node.arg
        case Op.SUM:
            low = high = node.arg[-1]
            for term, coefficient in zip(src, node.arg, strict=False):
                low += coefficient * (term.low if coefficient > 0 else term.high)
                high += coefficient * (term.high if coefficient > 0 else term.low)
            return low, high
        case Op.PRODUCT:
            low = high = 1
            for factor in src:
                corners = (low * factor.low, low * factor.high, high * factor.low, high * factor.high)
                low, high = min(corners), max(corners)
            return low, high
        case Op.RANGE:
            return 0, max(src[0].high - 1, 0)
        case Op.SIZE:
            return node.arg.low, node.arg.high
        case Op.LANE:
            return 0, node.arg - 1
        case Op.FLOORDIV:
            quotients = [a // max(b, 1) for a in (src[0].low, src[0].high) for b in (src[1].low, src[1].high)]
            return min(quotients), max(quotients)
        case Op.MOD:
            return 0, max(src[1].high - 1, 0)
        case Op.MAX:
            return max(src[0].low, src[1].low), max(src[0].high, src[1].high)
        case Op.MIN:
            return min(src[0].low, src[1].low), min(src[0].high, src[1].high)
        case Op.EXTRACT | Op.SHUFFLE | Op.VECTOR:
            return min(source.low for source in src), max(source.high for source in src)
        case Op.WHERE:
            return min(src[1].low, src[2].low), max(src[1].high, src[2].high)
        case Op.CAST if not src[0].dtype.is_float:
            return int(src[0].dtype.min_value), int(src[0].dtype.max_value)
    return -(1 << 63), (1 << 63) - 1
