"""Scalars inside a kernel. Unlike raw UOps, they follow the type promotion rules of Python and torch."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch

from uopc.codegen import ir
from uopc.codegen.ir import DType, Op, UOp
from uopc.codegen.ir.dtype import BOOL, FLOAT32, INDEX, INT64
from uopc.codegen.ir.uop import MATH_FUNCTIONS
from uopc.lowering.dtypes import FROM_TORCH, TO_TORCH, convert_value

from .trace import KernelError, get_current_trace

type Number = Value | float
MAX_INDEX = 1 << 62  # The bounds proofs treat indices as unbounded integers, so an index must not overflow.


def _build_operator(op: Op, swapped: bool = False, min_dtype: DType = BOOL) -> Callable[[Value, Number], Value]:
    def apply_operator(value: Value, other: Number) -> Value:
        a, b = promote_operands(value, other, min_dtype=min_dtype)
        if op in (Op.AND, Op.OR, Op.XOR) and (a.dtype.is_float or a.dtype is INDEX):
            raise KernelError(
                f"&, | and ^ need booleans, or integers that were loaded or converted with `to`, got {a.dtype!r}"
            )
        return Value(b.binary(op, a) if swapped else a.binary(op, b))

    return apply_operator


class Value:
    """A loop variable, an element of a buffer, or an expression of those."""

    def __init__(self, node: UOp) -> None:
        if node.dtype is INDEX and max(-node.low, node.high) > MAX_INDEX and not ir.find_nodes(node, Op.SIZE):
            raise KernelError(f"the index {ir.format_index(node)} may overflow: convert with `to(torch.int64)` first")
        self._node = node
        self._iterations = {axis: get_current_trace().open_loops[axis] for axis in node.free}

    @property
    def node(self) -> UOp:
        for axis, iteration in self._iterations.items():
            if get_current_trace().open_loops.get(axis) is not iteration:
                raise KernelError(
                    f"a value from one iteration of the loop {axis.arg} is used in another, or after the loop: "
                    "to accumulate, use `sum` over a generator, or `+=` on an output"
                )
        return self._node

    def to(self, dtype: torch.dtype) -> Value:
        """Convert to `dtype`, rounding or wrapping as a tensor of that dtype does."""
        return Value(convert_value(self.node, get_element_type(dtype)))

    __add__, __radd__ = _build_operator(Op.ADD, min_dtype=INDEX), _build_operator(Op.ADD, True, INDEX)
    __sub__, __rsub__ = _build_operator(Op.SUB, min_dtype=INDEX), _build_operator(Op.SUB, True, INDEX)
    __mul__, __rmul__ = _build_operator(Op.MUL, min_dtype=INDEX), _build_operator(Op.MUL, True, INDEX)
    __truediv__, __rtruediv__ = _build_operator(Op.DIV, min_dtype=FLOAT32), _build_operator(Op.DIV, True, FLOAT32)
    __and__ = __rand__ = _build_operator(Op.AND)
    __or__ = __ror__ = _build_operator(Op.OR)
    __xor__ = __rxor__ = _build_operator(Op.XOR)
    __lt__, __gt__ = _build_operator(Op.LT), _build_operator(Op.LT, True)
    __le__, __ge__ = _build_operator(Op.LE), _build_operator(Op.LE, True)
    __eq__, __ne__ = _build_operator(Op.EQ), _build_operator(Op.NE)  # type: ignore[assignment]

    def __floordiv__(self, divisor: Number) -> Value:
        return self._divide_index(Op.FLOORDIV, divisor)

    def __mod__(self, divisor: Number) -> Value:
        return self._divide_index(Op.MOD, divisor)

    def _divide_index(self, op: Op, divisor: Number) -> Value:
        a, b = promote_operands(self, divisor)
        if a.dtype is not INDEX or b.low < 1 or b.free:
            raise KernelError(
                f"// and % divide an index expression by a positive constant or size, got the divisor {divisor!r}"
            )
        return Value(a.binary(op, b))

    def __pow__(self, exponent: Number) -> Value:
        return self * self if type(exponent) is int and exponent == 2 else math("pow", self, exponent)

    def __rpow__(self, base: float) -> Value:
        return math("pow", base, self)

    def __neg__(self) -> Value:
        return Value(-promote_operands(self, min_dtype=INDEX)[0])

    def __abs__(self) -> Value:
        return math("abs", self) if self.node.dtype.is_float else maximum(self, -self)

    def __invert__(self) -> Value:
        return self ^ (True if self.node.dtype is BOOL else Value(self.node.as_operand(-1)))

    def __bool__(self) -> bool:
        if self.node.op is not Op.CONST:
            raise KernelError("this value is not known until the kernel runs: use `where`, `maximum`, `&` or `|`")
        return bool(self.node.arg)

    def __repr__(self) -> str:
        return ir.format_index(self._node)


def get_element_type(dtype: torch.dtype) -> DType:
    if dtype not in FROM_TORCH:
        raise KernelError(f"kernels do not support the dtype {dtype}")
    return FROM_TORCH[dtype]


def promote_operands(*numbers: Number, min_dtype: DType = BOOL) -> list[UOp]:
    """Convert `numbers` to their common dtype, whose category is at least that of `min_dtype`.

    Python scalars and indices are weakly typed: they take the dtype of the other operands.
    """
    for number in numbers:
        if not isinstance(number, Value | int | float):
            raise KernelError(f"expected a number or a buffer element such as x[i], got {number!r:.80}")
    dtypes = [number.node.dtype for number in numbers if isinstance(number, Value)]
    dtype = get_common_dtype(dtypes, [number for number in numbers if not isinstance(number, Value)], min_dtype)
    return [convert_node(n.node, dtype) if isinstance(n, Value) else ir.const(n, dtype) for n in numbers]


def convert_node(node: UOp, dtype: DType) -> UOp:
    return node if node.dtype is dtype else convert_value(node, dtype)


def get_common_dtype(dtypes: Sequence[DType], constants: Sequence[float] = (), min_dtype: DType = BOOL) -> DType:
    tensor_dtypes = [TO_TORCH[dtype] for dtype in dtypes if dtype is not INDEX]
    dtype = FROM_TORCH[functools.reduce(torch.promote_types, tensor_dtypes, torch.bool)]
    if dtype.is_float:
        return dtype
    if min_dtype is FLOAT32 or any(isinstance(constant, float) for constant in constants):
        return FLOAT32
    needs_integer = min_dtype is INDEX or not all(type(constant) is bool for constant in constants)
    if INDEX in dtypes or (dtype is BOOL and needs_integer):
        return INT64 if tensor_dtypes else INDEX
    return dtype if all(dtype.min_value <= constant <= dtype.max_value for constant in constants) else INT64


def where(condition: Value | bool, then: Number, otherwise: Number) -> Value:
    """Select `then` or `otherwise` by `condition`.

    Both branches are evaluated, so both must stay in bounds. Use `Buffer.get` for a read that may be out of bounds.
    """
    mask = promote_operands(condition)[0].cast(BOOL)
    selected = mask.where(*promote_operands(then, otherwise))
    depends_on_data = any(node.dtype not in (INDEX, BOOL) or node.op is Op.LOAD for node in ir.toposort(mask))
    return Value(selected.cast(INT64) if selected.dtype is INDEX and depends_on_data else selected)


def maximum(a: Number, b: Number) -> Value:
    return Value(UOp.maximum(*promote_operands(a, b)))


def minimum(a: Number, b: Number) -> Value:
    return Value(UOp.minimum(*promote_operands(a, b)))


def math(name: str, *operands: Number) -> Value:
    """Apply the math function that C calls `name` to `operands`."""
    if MATH_FUNCTIONS.get(name) != len(operands):
        known_names = ", ".join(function for function, count in MATH_FUNCTIONS.items() if count == len(operands))
        raise KernelError(f"unknown math function {name!r} of {len(operands)} operands; expected one of: {known_names}")
    first, *others = promote_operands(*operands, min_dtype=FLOAT32)
    return Value(first.math(name, *others))


exp, log, sqrt, sigmoid, tanh, erf, sin, cos = (
    functools.partial(math, name) for name in ("exp", "log", "sqrt", "sigmoid", "tanh", "erf", "sin", "cos")
)
