"""Element types."""

from __future__ import annotations

import math
from enum import Enum


class DType(Enum):
    """A scalar type. float16 and bfloat16 are storage types: arithmetic on them is done in float32."""

    BOOL = ("bool", 8)
    INT8 = ("int", 8)
    INT16 = ("int", 16)
    INT32 = ("int", 32)
    INT64 = ("int", 64)
    UINT8 = ("uint", 8)
    UINT16 = ("uint", 16)
    UINT32 = ("uint", 32)
    UINT64 = ("uint", 64)
    FLOAT16 = ("float", 16)
    BFLOAT16 = ("bfloat", 16)
    FLOAT32 = ("float", 32)
    FLOAT64 = ("float", 64)
    INDEX = ("index", 64)  # A mathematical integer: it never wraps, so algebra on it is exact.
    VOID = ("void", 0)

    __hash__ = object.__hash__  # Enum's own hash runs in Python, and every node is hashed.

    def __init__(self, kind: str, bits: int) -> None:
        self.bits = bits
        self.itemsize = bits // 8
        self.is_float = kind in ("float", "bfloat")
        self.is_half = self.is_float and bits == 16
        self.is_int = kind in ("int", "uint")
        self.is_unsigned = kind == "uint"
        self.short_name = f"{'bf' if kind == 'bfloat' else kind[0]}{bits}" if self.is_float or self.is_int else kind

    def __repr__(self) -> str:
        return self.short_name

    @property
    def compute_dtype(self) -> DType:
        return FLOAT32 if self.is_half else self

    @property
    def min_value(self) -> float:
        if self.is_float:
            return -math.inf
        return 0 if self.is_unsigned or self is BOOL else -(1 << self.bits - 1)

    @property
    def max_value(self) -> float:
        if self.is_float:
            return math.inf
        if self is BOOL:
            return 1
        value_bits = self.bits if self.is_unsigned else self.bits - 1
        return (1 << value_bits) - 1


BOOL, INDEX, VOID = DType.BOOL, DType.INDEX, DType.VOID
INT8, INT16, INT32, INT64 = DType.INT8, DType.INT16, DType.INT32, DType.INT64
UINT8, UINT16, UINT32, UINT64 = DType.UINT8, DType.UINT16, DType.UINT32, DType.UINT64
FLOAT16, BFLOAT16, FLOAT32, FLOAT64 = DType.FLOAT16, DType.BFLOAT16, DType.FLOAT32, DType.FLOAT64

# Significand bits, and the `math.frexp` exponents of the smallest normal and the largest finite value.
_FLOAT_FORMATS = {FLOAT16: (11, -13, 16), BFLOAT16: (8, -125, 128), FLOAT32: (24, -125, 128)}


def get_integer_dtype(bits: int, unsigned: bool = False) -> DType:
    return DType[f"{'UINT' if unsigned else 'INT'}{bits}"]


def round_to_dtype(value: float, dtype: DType) -> float:
    """Return `value` as `dtype` stores it: floats round to nearest even and integers wrap."""
    if dtype is BOOL:
        return bool(value)
    if dtype is INDEX:
        return int(value)
    if dtype.is_int:
        minimum = int(dtype.min_value)
        return (int(value) - minimum) % (1 << dtype.bits) + minimum
    value = float(value)
    if dtype is FLOAT64 or not math.isfinite(value):
        return value
    precision, min_exponent, max_exponent = _FLOAT_FORMATS[dtype]
    exponent = math.frexp(value)[1]
    if exponent > max_exponent:
        return math.copysign(math.inf, value)
    ulp_exponent = max(exponent, min_exponent) - precision
    rounded = math.ldexp(round(math.ldexp(abs(value), -ulp_exponent)), ulp_exponent)
    return math.copysign(rounded if rounded < 2.0**max_exponent else math.inf, value)
