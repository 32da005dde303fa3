"""Rewrites contractions with a dequantised operand, such as `(q - zero_point) * scale`.

Only scales move out of a sum. A zero point or an offset is applied to each weight: subtracted after the sum, it would
cancel against the products, and lose the exact zero of a weight that equals its zero point.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator

from .. import ir
from ..analysis.kernel import get_contraction_operands
from ..ir import Op, UOp, monoids
from ..ir.dtype import FLOAT32, INT8, INT32, UINT32, get_integer_dtype
from .kinds import IllegalSchedule

INT4_BIAS = 8  # A stored int4 is unsigned, so that a mask alone extracts it from its word.
# The float32 2 ** 23 and its bits. Its mantissa counts in units, so a bit field there needs no conversion.
UNIT_MANTISSA, UNIT_MANTISSA_BITS = 1 << 23, 0x4B000000
INT4_PER_MANTISSA = 4


def walk_dequantisation(operand: UOp, axes: Collection[UOp]) -> Iterator[tuple[UOp, UOp | None]]:
    """Yield `operand` and the values that it is computed from, outermost first.

    Each comes with its term or factor that is invariant along `axes`. A rounding and the last value have none.
    """
    while True:
        invariants = [source for source in operand.src if source.free.isdisjoint(axes)]
        if operand.op is Op.CAST and operand.src[0].op is Op.CAST and operand.src[0].dtype.is_half:
            yield operand, None
            operand = operand.src[0].src[0]
        elif operand.op in (Op.MUL, Op.ADD, Op.SUB) and len(invariants) == 1:
            yield operand, invariants[0]
            operand = next(source for source in operand.src if source is not invariants[0])
        else:
            yield operand, None
            return


def find_quantised_integers(operand: UOp, axes: Collection[UOp]) -> UOp | None:
    """Return the integers, as floats, that a dequantised `operand` scales and shifts. Return None for any other."""
    *_, (core, _) = walk_dequantisation(operand, axes)
    is_conversion = core.op in (Op.CAST, Op.BITCAST) and core.dtype.is_float and core.src[0].dtype.is_int
    return core if is_conversion else None


def strip_scales(operand: UOp, axes: Collection[UOp], drops_rounding: bool) -> UOp:
    """Return the part of `operand` that stays inside a sum over `axes` once its scales are factored out."""
    if find_quantised_integers(operand, axes) is None:
        return operand
    *outer_values, core = (value for value, _ in walk_dequantisation(operand, axes))
    movable_ops = (Op.MUL, Op.CAST) if drops_rounding else (Op.MUL,)
    return next((value for value in outer_values if value.op not in movable_ops), core)


def factor_out_scales(sink: UOp, drops_rounding: bool) -> dict[UOp, UOp]:
    """Return the replacements that turn each dequantised `sum(x * (w * scale))` into `sum(x * w) * scale`."""
    replacements = {}
    for result in ir.find_nodes(sink, Op.PICK):
        (product,) = result.src
        operands = get_contraction_operands(product) or ()
        for operand, other in zip(operands, operands[::-1], strict=True):
            unscaled = strip_scales(operand, product.ranges, drops_rounding)
            if unscaled is not operand:
                replacements[result] = _scale_after_sum(product, operand, other, unscaled)
    if not replacements:
        raise IllegalSchedule("no contraction has a quantised operand whose scale is invariant in its innermost sum")
    return replacements


def _scale_after_sum(product: UOp, operand: UOp, other: UOp, unscaled: UOp) -> UOp:
    (result,) = ir.reduce(product.arg, [other * unscaled], product.ranges, product.mask)
    scales = dict(walk_dequantisation(operand, product.ranges))
    values = list(scales)
    for value in reversed(values[: values.index(unscaled)]):
        if (scale := scales[value]) is not None:
            result = result * scale
    # Past the last group, a scale is arbitrary.
    outer_masks = (mask for mask in ir.split_conjuncts(product.mask) if mask.free.isdisjoint(product.ranges))
    return ir.build_conjunction(outer_masks).where(result, 0)


def repack_as_int4(sink: UOp, buffer: str, axis: UOp) -> dict[UOp, UOp]:
    """Return the replacement that reads the int8 `buffer` from words that hold four bits for each point of `axis`.

    A value is masked where it is stored in its half of the word, so it is a power of 16 too large until it is scaled.
    """
    nodes = ir.toposort(sink)
    uses = [node for node in nodes if any(source.op is Op.LOAD and source.array.arg == buffer for source in node.src)]
    if len(uses) != 1 or (uses[0].op, uses[0].dtype, uses[0].src[0].dtype) != (Op.CAST, FLOAT32, INT8):
        raise IllegalSchedule(f"buffer {buffer!r} must be read once, as int8 that is converted to float32")
    if axis.extent not in map(ir.const, (2, 4, 8)):
        raise IllegalSchedule(f"axis {axis.arg!r} must have an extent of 2, 4 or 8, got {ir.format_index(axis.extent)}")
    (value,) = uses
    word = _pack_word(value.src[0], axis, ir.axis(f"{buffer}_nibble", axis.extent))
    half_word = (axis < INT4_PER_MANTISSA).where(word, word >> 4 * INT4_PER_MANTISSA) | UNIT_MANTISSA_BITS
    shift = (axis % INT4_PER_MANTISSA * 4).cast(INT32)
    biased = (half_word & (word.as_operand(15) << shift.cast(UINT32) | UNIT_MANTISSA_BITS)).bitcast(FLOAT32)
    magnitude = (shift.as_operand(1) << shift).cast(FLOAT32)
    zero_point = value.as_operand(INT4_BIAS)
    for user in (node for node in nodes if node.op is Op.SUB and node.src[0] is value):
        if user.src[1].op is Op.CAST and user.src[1].src[0].dtype.bits == 8:  # An 8-bit zero point adds exactly.
            value, zero_point = user, user.src[1] + INT4_BIAS
    return {value: (biased - zero_point.fma(magnitude, value.as_operand(UNIT_MANTISSA))) * (1 / magnitude)}


def _pack_word(byte: UOp, axis: UOp, nibble_axis: UOp) -> UOp:
    nibble = ir.substitute_axes(byte, {axis: nibble_axis}).cast(UINT32) + INT4_BIAS & 15
    bits = (nibble << (nibble_axis * 4).cast(UINT32)).cast(get_integer_dtype(4 * axis.extent.arg, unsigned=True))
    return ir.reduce(monoids.BIT_OR, [bits], [nibble_axis])[0].cast(UINT32)
