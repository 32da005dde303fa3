"""The mapping between torch and IR dtypes, and conversions with eager's semantics."""

from __future__ import annotations

import torch

from uopc.codegen.ir import DType, Op, UOp
from uopc.codegen.ir.dtype import BOOL, FLOAT32, INDEX, INT32, INT64, UINT64, VOID

TO_TORCH: dict[DType, torch.dtype] = {
    dtype: getattr(torch, dtype.name.lower()) for dtype in DType if dtype not in (INDEX, VOID)
}
FROM_TORCH = {torch_dtype: dtype for dtype, torch_dtype in TO_TORCH.items()}
_EXACT_FUNCTIONS = frozenset({"abs", "copysign", "floor", "ceil", "trunc", "round"})


def convert_value(value: UOp, dtype: DType) -> UOp:
    """Convert `value` as storing it in a `dtype` tensor would. A 16-bit float is rounded, then widened to float32."""
    if value.dtype is INDEX and dtype is not BOOL:
        value = value.cast(INT32 if INT32.min_value <= value.low and value.high <= INT32.max_value else INT64)
    if value.dtype.is_float and dtype.is_int and dtype is not UINT64:
        # An out-of-range conversion is undefined in C. Eager inherits x86's result, the minimum integer.
        integer_dtype = INT64 if dtype.bits == 64 or dtype.is_unsigned else INT32
        value = value.cast(value.dtype.compute_dtype)
        value = (value.math("abs") < -integer_dtype.min_value).where(value, integer_dtype.min_value).cast(integer_dtype)
    if not dtype.is_half:
        return value.cast(dtype)
    value = value.cast(FLOAT32)
    return value if _is_rounded(value, dtype) else value.cast(dtype).cast(FLOAT32)


def _is_rounded(value: UOp, narrow_dtype: DType, depth: int = 4) -> bool:
    """Return whether the float32 `value` is provably exact in `narrow_dtype`, such as a select among exact values."""
    if value.op is Op.CAST:
        return value.src[0].dtype is narrow_dtype or value.src[0].dtype.bits == 8
    if value.op is Op.SUB and all(operand.op is Op.CAST and operand.src[0].dtype.bits == 8 for operand in value.src):
        return value.src[0].src[0].dtype is value.src[1].src[0].dtype  # The magnitude is then at most 255.
    if value.op is Op.CONST:
        return value.cast(narrow_dtype).cast(FLOAT32) is value
    is_exact = value.op in (Op.NEG, Op.MAX, Op.MIN, Op.WHERE) or (value.op is Op.MATH and value.arg in _EXACT_FUNCTIONS)
    operands = value.src[1:] if value.op is Op.WHERE else value.src
    return is_exact and depth > 0 and all(_is_rounded(operand, narrow_dtype, depth - 1) for operand in operands)
