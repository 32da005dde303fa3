"""Conversions between float32 and 16-bit floats in integer arithmetic. They round to nearest even and preserve NaN."""

from __future__ import annotations

from ..ir import Op, Rules, UOp
from ..ir.dtype import BFLOAT16, FLOAT16, FLOAT32, INT32, UINT16, UINT32
from .floats import apply_lower_bound, apply_upper_bound, magnitude

EXPONENT_MASK = 0x7F800000
EXTRA_BITS = 13  # The significand bits that float32 has beyond float16's.
REBIAS = 127 - 15


def expand_half_casts(native_float16: bool, native_bfloat16: bool = False, canonical_nans: bool = False) -> Rules:
    """Return the rules that expand the casts that the target lacks. A round trip stays in 32-bit lanes.

    `canonical_nans` means that arithmetic propagates an operand's NaN or produces 0x7FC00000 with either sign, as on
    CPUs.
    """
    native = {FLOAT16: native_float16, BFLOAT16: native_bfloat16}
    rules = Rules()

    @rules.register_rule(Op.CAST)
    def expand_cast(node: UOp) -> UOp | None:
        (value,) = node.src
        if node.dtype.is_half and not native[node.dtype]:
            word = _convert_to_bfloat16(value, canonical_nans) if node.dtype is BFLOAT16 else _convert_to_float16(value)
            return word.cast(UINT16).bitcast(node.dtype)
        if value.dtype.is_half and not native[value.dtype]:
            narrow = value.bitcast(UINT16)
            was_wide = narrow.op is Op.CAST and narrow.src[0].dtype is UINT32
            word = narrow.src[0] if was_wide else narrow.cast(UINT32)
            return (_convert_from_bfloat16(word) if value.dtype is BFLOAT16 else _convert_from_float16(word)).bitcast(
                FLOAT32
            )
        return None

    return rules


def _convert_to_bfloat16(x: UOp, canonical_nans: bool) -> UOp:
    word = x.bitcast(UINT32)
    rounded = word + 0x7FFF + (word >> 16 & 1)
    return (rounded if canonical_nans and _has_zero_nan_low_bits(x) else x.ne(x).where(0x7FC00000, rounded)) >> 16


def _has_zero_nan_low_bits(x: UOp, depth: int = 4) -> bool:
    """Return whether a NaN in `x` has no low bits that rounding could carry. Arithmetic on bfloat16 preserves this."""
    if x.op is Op.BITCAST:
        word = x.src[0]
        return word.dtype is UINT32 and (word.op, word.src[1:]) in (
            (Op.SHL, (word.as_operand(16),)),
            (Op.AND, (word.as_operand(0xFFFF0000),)),
        )
    if x.op in (Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.NEG, Op.FMA, Op.WHERE):
        operands = x.src[1:] if x.op is Op.WHERE else x.src
        return depth > 0 and all(_has_zero_nan_low_bits(operand, depth - 1) for operand in operands)
    return x.op is Op.CONST


def _convert_from_bfloat16(word: UOp) -> UOp:
    if word.op is Op.SHR and word.src[1] is word.as_operand(16):
        return word.src[0] & 0xFFFF0000
    return word << 16


def _convert_to_float16(x: UOp) -> UOp:
    """Return the float16 bits of `x`.

    Adding a power of two whose ULP equals the result's makes the float adder round, subnormals included.
    """
    absolute = apply_upper_bound(magnitude(x), 2.0**16)  # The limit converts to infinity.
    binade = apply_lower_bound(absolute, 2.0**-14).bitcast(UINT32) & EXPONENT_MASK
    magic = binade + (EXTRA_BITS << 23)
    significand = (absolute + magic.bitcast(FLOAT32)).bitcast(UINT32) - magic  # Its leading 1 adds to the exponent.
    word = (binade >> EXTRA_BITS) - (REBIAS + 1 << 10) + significand
    return x.ne(x).where(0x7E00, word) | (x.bitcast(UINT32) >> 16 & 0x8000)


def _convert_from_float16(word: UOp) -> UOp:
    absolute = word & 0x7FFF
    shifted = absolute << EXTRA_BITS
    subnormal = (absolute.bitcast(INT32).cast(FLOAT32) * 2.0**-24).bitcast(UINT32)
    finite = (absolute < 0x0400).where(subnormal, shifted + (REBIAS << 23))
    return (absolute < 0x7C00).where(finite, shifted | EXPONENT_MASK) | (word & 0x8000) << 16
