"""NumPy reference semantics of each elementwise operation. A bfloat16 is stored as its bits."""

from __future__ import annotations

import ctypes
import math
import statistics
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import numpy.typing as npt

from .dtype import BFLOAT16, BOOL, INDEX, DType
from .uop import Op, UOp

type Array = npt.NDArray[Any]


@cache
def get_numpy_dtype(dtype: DType) -> np.dtype[Any]:
    overrides = {BOOL: "bool", INDEX: "int64", BFLOAT16: "uint16"}
    return np.dtype(overrides.get(dtype) or f"{dtype.short_name[0]}{dtype.itemsize}")


def convert_dtype(values: Array, source: DType | None, dtype: DType) -> Array:
    if source is BFLOAT16:
        values = (values.astype(np.uint32) << np.uint32(16)).view(np.float32)
    if dtype is not BFLOAT16:
        return values.astype(get_numpy_dtype(dtype))
    as_float32 = values.astype(np.float32)
    bits = as_float32.view(np.uint32).astype(np.int64)
    return np.where(np.isnan(as_float32), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)


def _wrap_libm_function(name: str, arity: int = 1) -> Callable[..., Array]:
    """Wrap the libm function `name`, which NumPy lacks. It returns NaN or infinity where Python's `math` raises."""

    def call_function(*operands: Array) -> Array:
        function = ctypes.CFUNCTYPE(*[ctypes.c_double] * (1 + arity))((name, ctypes.CDLL(None)))
        return np.asarray(np.frompyfunc(function, arity, 1)(*operands), np.float64)

    return call_function


def _fma(a: Array, b: Array, c: Array) -> Array:
    if a.dtype == np.float64:
        return _wrap_libm_function("fma", 3)(a, b, c)
    product = a.astype(np.float64) * b  # Exact.
    total = product + c
    rounded_addend = total - product
    error = (product - (total - rounded_addend)) + (c - rounded_addend)
    # Rounding an inexact sum to an odd last bit makes the second rounding, to float32, correct.
    needs_adjustment = (np.abs(error) > 0) & (total.view(np.int64) & 1 == 0)
    return np.where(needs_adjustment, np.nextafter(total, error * np.inf), total)  # type: ignore[no-any-return]


def _erfinv(x: float) -> float:
    y = abs(x)
    if not y < 1:
        return x * math.inf if y == 1 else math.nan
    derivative_scale = 2 / math.sqrt(math.pi)
    root = y / derivative_scale if y < 1e-5 else -statistics.NormalDist().inv_cdf((1 - y) / 2) / math.sqrt(2)
    residual = math.erf(root) - y if y < 0.5 else (1 - y) - math.erfc(root)
    return math.copysign(root - residual / (derivative_scale * math.exp(-root * root)), x)


def _sigmoid(x: Array) -> Array:
    decayed = np.exp(-np.abs(x))
    return np.asarray(np.where(x < 0, decayed, 1) / (1 + decayed))


_REFERENCE_FUNCTIONS: dict[str, Callable[..., Array]] = {
    **{name: getattr(np, f"arc{name[1:]}") for name in ("asin", "acos", "atan", "atan2", "asinh", "acosh", "atanh")},
    **{name: _wrap_libm_function(name) for name in ("erf", "erfc", "lgamma")},
    "pow": lambda x, y: np.power(*(np.array(operand) for operand in np.broadcast_arrays(x, y))),
    "round": np.rint,
    "sigmoid": _sigmoid,
    "erfinv": np.vectorize(_erfinv, otypes=[np.float64]),
}


def evaluate_math_function(name: str, *operands: Array) -> Array:
    """Evaluate the math function `name` on `operands` in float64."""
    if name == "nextafter":
        return np.asarray(np.nextafter(*operands))
    function = _REFERENCE_FUNCTIONS.get(name) or getattr(np, name)
    return function(*(operand.astype(np.float64) for operand in operands))


def compute_ulp_error(result: Array, expected: Array) -> Array:
    """Return the error of `result` against `expected` in ULP. A wrong sign or a mismatched NaN counts as infinite."""
    info, expected = np.finfo(result.dtype), expected.astype(np.float64)
    rounded = expected.astype(result.dtype)
    exponent = np.frexp(np.clip(np.abs(expected), info.tiny, info.max))[1]
    error = np.abs(result - expected) / np.ldexp(float(info.eps), exponent - 1)
    error = np.where(np.isinf(result) & (result == rounded), 0, error)
    error = np.where(np.isnan(error) | (np.signbit(result) != np.signbit(expected)), np.inf, error)
    return np.where(np.isnan(result) & np.isnan(expected), 0, error)  # type: ignore[no-any-return]


def _ldexp(x: Array, exponent: Array) -> Array:
    integer_exponent = np.clip(np.nan_to_num(np.floor(exponent)), -5000, 5000).astype(np.int32)
    non_finite_result = np.where(np.isnan(x) & np.isinf(exponent), 1, x) * np.exp2(exponent)  # As AVX-512 does.
    return np.where(np.isfinite(exponent), np.ldexp(x, integer_exponent), non_finite_result)


def _dot2(a: Array, b: Array, addend: Array | float = 0.0) -> Array:
    """Add the dot product of `a` and `b` to `addend`. Each 32-bit word packs two bfloat16 values."""
    high = [np.asarray(word & 0xFFFF0000).view(np.float32) for word in (a, b)]
    low = [np.asarray(word << 16).view(np.float32) for word in (a, b)]
    return np.asarray(addend + high[0] * high[1] + low[0] * low[1])


def _make_integer_dot(left_dtype: type[np.integer], right_dtype: type[np.integer]) -> Callable[..., Array]:
    def unpack_elements(words: Array, dtype: type[np.integer]) -> Array:
        return np.array(words[..., None]).view(dtype).astype(np.int32)

    return lambda a, b, addend=0: np.asarray(
        addend + (unpack_elements(a, left_dtype) * unpack_elements(b, right_dtype)).sum(-1, dtype=np.int32)
    )


_INTRINSICS: dict[str, Callable[..., Array]] = {
    "dot2": _dot2,
    "dot2_int16": _make_integer_dot(np.int16, np.int16),
    "dot4": _make_integer_dot(np.int8, np.int8),
    "dot4_unsigned": _make_integer_dot(np.uint8, np.int8),
    "widen_int8": lambda pairs: np.array(pairs[..., None]).view(np.int8).astype(np.int16).view(np.uint32)[..., 0],
    "ldexp": _ldexp,
    "quick_exp2": np.exp2,
    "quick_tanh": np.tanh,
    "rarely": lambda condition, fast, slow: np.asarray(np.where(condition, slow, fast)),
}

_OPERATIONS: dict[Op, Callable[..., Array]] = {
    Op.PRODUCT: lambda *factors: np.asarray(math.prod(factors)),
    Op.FLOORDIV: lambda a, b: a // np.maximum(b, 1),
    Op.MOD: lambda a, b: a % np.maximum(b, 1),
    Op.INSIDE: np.less,
    Op.ADD: np.add,
    Op.SUB: np.subtract,
    Op.MUL: np.multiply,
    Op.DIV: lambda a, b: a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b,
    Op.REM: np.fmod,
    Op.NEG: np.negative,
    Op.FMA: _fma,
    Op.MAX: np.maximum,
    Op.MIN: np.minimum,
    Op.AND: np.bitwise_and,
    Op.OR: np.bitwise_or,
    Op.XOR: np.bitwise_xor,
    Op.NOT: np.invert,
    Op.SHL: np.left_shift,
    Op.SHR: np.right_shift,
    Op.LT: np.less,
    Op.LE: np.less_equal,
    Op.EQ: np.equal,
    Op.NE: np.not_equal,
    Op.WHERE: np.where,
}


def evaluate_elementwise(node: UOp, operands: list[Array]) -> Array:
    """Evaluate the elementwise `node`, given the values of its sources in `operands`."""
    match node.op:
        case Op.CONST:
            result = convert_dtype(np.array(node.arg), None, node.dtype)
        case Op.SUM:
            result = sum(
                (term * coefficient for term, coefficient in zip(operands, node.arg, strict=False)), node.arg[-1]
            )
        case Op.CAST:
            result = convert_dtype(operands[0], node.src[0].dtype, node.dtype)
        case Op.BITCAST:
            result = operands[0].view(get_numpy_dtype(node.dtype))
        case Op.MATH:
            result = evaluate_math_function(node.arg, *operands)
        case Op.INTRINSIC if node.arg.startswith("libm."):
            result = evaluate_math_function(node.arg.removeprefix("libm."), *operands)
        case Op.INTRINSIC if node.arg.startswith("dot_tile"):  # One term of the sum, which the REDUCE around it adds.
            result = np.multiply(*(convert_dtype(operand, node.src[0].dtype, node.dtype) for operand in operands))
        case Op.INTRINSIC if node.arg in _INTRINSICS:
            result = _INTRINSICS[node.arg](*operands)
        case op if op in _OPERATIONS:
            result = _OPERATIONS[op](*operands)
        case _:
            raise NotImplementedError(f"the interpreter does not support the operation {node!r}")
    return np.asarray(result).astype(get_numpy_dtype(node.dtype), copy=False)
