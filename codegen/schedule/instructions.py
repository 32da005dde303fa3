"""The table of multiply-accumulate instructions, and the rewrites behind `Schedule.tensorize`."""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from .. import ir
from ..analysis.kernel import KernelAnalysis, estimate_point_count, is_contiguous
from ..ir import DType, Op, UOp, get_size_hint, monoids
from ..ir.dtype import BFLOAT16, BOOL, FLOAT16, FLOAT32, INT8, INT16, INT32, UINT8, UINT32, get_integer_dtype
from ..ir.index import ceil_div, divide_exactly
from .kinds import AxisKind, IllegalSchedule
from .state import ScheduleState

UINT8_BIAS = 128  # Added to an int8 to make it a uint8. Its contribution to the result is subtracted again.
_ACCEPTED_DTYPES = {BFLOAT16: {BFLOAT16, INT8, UINT8}, INT16: {INT8, UINT8}, INT8: {INT8}, UINT8: {UINT8, INT8}}


class TileShape(NamedTuple):
    m: int
    n: int
    k: int


class OperandLayout(Enum):
    ELEMENTS = auto()
    K_WORDS = auto()  # Each 32-bit word holds consecutive elements along K.


class MemoryScope(Enum):
    """Where an instruction's operands and accumulators are stored."""

    LANE = auto()  # In each lane of one thread's vector registers. The schedule packs operands and stages results.
    BLOCK = auto()  # Distributed over the threads of a GPU block. Triton moves the operands and the results.


class Instruction(NamedTuple):
    """An instruction that computes `accumulator[m, n] += sum(left[m, k] * right[k, n] for k)` within its scope."""

    name: str  # The argument of its INTRINSIC node.
    shape: TileShape
    operand_dtypes: tuple[DType, DType] | None  # None stands for any dtype, here and in the next field.
    accumulator_dtype: DType | None
    layout: OperandLayout = OperandLayout.ELEMENTS
    scope: MemoryScope = MemoryScope.LANE


def _define_dot_product(name: str, left: DType, right: DType, accumulator_dtype: DType) -> Instruction:
    shape = TileShape(1, 1, UINT32.bits // left.bits)
    return Instruction(name, shape, (left, right), accumulator_dtype, OperandLayout.K_WORDS)


FMA = Instruction("fma", TileShape(1, 1, 1), None, None)
# Triton's `tl.dot`, fastest first. It takes any multiple of this shape.
TILE_DOTS = tuple(
    Instruction(f"dot_tile_{dtype.short_name}", TileShape(16, 16, 16), (dtype, dtype), FLOAT32, scope=MemoryScope.BLOCK)
    for dtype in (FLOAT16, BFLOAT16, FLOAT32)
)
INSTRUCTIONS = {
    instruction.name: instruction
    for instruction in (
        FMA,
        _define_dot_product("dot2", BFLOAT16, BFLOAT16, FLOAT32),  # vdpbf16ps, bfdot
        _define_dot_product("dot4", INT8, INT8, INT32),  # sdot
        _define_dot_product("dot4_unsigned", UINT8, INT8, INT32),  # vpdpbusd
        _define_dot_product("dot2_int16", INT16, INT16, INT32),  # vpmaddwd. The byte version, vpmaddubsw, saturates.
        *TILE_DOTS,
    )
}


def get_operand_dtype(multiply: UOp) -> DType:
    """Return the 16-bit float dtype that both operands of `multiply` were cast from, or else its own dtype."""
    source_dtypes = {operand.src[0].dtype if operand.op is Op.CAST else operand.dtype for operand in multiply.src}
    return dtype if len(source_dtypes) == 1 and (dtype := source_dtypes.pop()).is_half else multiply.dtype


def _get_source_dtype(value: UOp) -> DType | None:
    """Return the dtype that `value` was cast from, looking through zero padding, or None if it is not a cast."""
    if value.op is Op.WHERE:
        return _get_source_dtype(value.src[1]) if value.src[2] is value.as_operand(0) else None
    return value.src[0].dtype if value.op is Op.CAST else None


def _match_operands(instruction: Instruction, contraction: UOp) -> Sequence[UOp] | None:
    """Return the operands of `contraction` in the order that `instruction` takes them, or None if they do not match.

    The smaller operand is second where possible, because correcting for the bias needs the second operand's sums.
    """
    (value,) = contraction.values
    if value.op is not Op.MUL or instruction.accumulator_dtype not in (value.dtype, None):
        return None
    if instruction.operand_dtypes is None:
        return value.src
    if instruction.layout is OperandLayout.ELEMENTS:
        return value.src if set(instruction.operand_dtypes) == {get_operand_dtype(value)} else None
    operands = sorted(
        value.src, key=lambda operand: (-estimate_point_count(operand.free), sorted(a.arg for a in operand.free))
    )
    for order in (operands, operands[::-1]):
        pairs = zip(order, instruction.operand_dtypes, strict=True)
        if all(_get_source_dtype(operand) in _ACCEPTED_DTYPES[dtype] for operand, dtype in pairs):
            return order
    return None


def can_tensorize(instruction: Instruction, contractions: Sequence[UOp]) -> bool:
    return all(_match_operands(instruction, contraction) is not None for contraction in contractions)


def tensorize_contractions(instruction: Instruction, state: ScheduleState) -> UOp:
    """Return the kernel of `state` with its contractions rewritten to use `instruction`."""
    kernel = KernelAnalysis(state.sink)
    # Words change the extent of K, and attention's second K is also the axis of its softmax.
    is_first_only = instruction.layout is OperandLayout.K_WORDS and kernel.attention
    candidates = kernel.contractions[:1] if is_first_only else kernel.contractions
    contractions = [node for node in candidates if can_tensorize(instruction, [node])]
    if not contractions or (instruction.scope is MemoryScope.LANE and contractions != candidates):
        condition = "are multiplied elementwise"
        if instruction.operand_dtypes:
            left, right = instruction.operand_dtypes
            condition = f"are cast from {left!r} and {right!r} to {instruction.accumulator_dtype!r}"
        raise IllegalSchedule(f"{instruction.name} needs contractions whose operands {condition}")
    if instruction.layout is OperandLayout.K_WORDS:
        return _rewrite_over_words(instruction, kernel, contractions)
    if instruction.scope is MemoryScope.BLOCK:
        return _rewrite_over_blocks(instruction, state, contractions)
    return state.sink  # The sum monoid already fuses a multiplication with its accumulation.


def _rewrite_over_blocks(instruction: Instruction, state: ScheduleState, contractions: Sequence[UOp]) -> UOp:
    """Rewrite those of `contractions` whose M, N and K are each one dimension of a block."""
    if not state.machine.has_block_tensors:
        raise IllegalSchedule(f"only a Triton target has the instruction {instruction.name}")
    tiles = {node: operands for node in contractions if (operands := _match_block_tile(instruction, state, node))}
    if not tiles:
        raise IllegalSchedule(
            f"{instruction.name} needs a contraction with one bound axis each for M, N and K, "
            f"of extents that are multiples of {tuple(instruction.shape)}, and a mask that depends only on K"
        )

    def rewrite_node(node: UOp, src: tuple[UOp, ...]) -> UOp:
        if node not in tiles:
            return node.with_src(src)
        mask, multiply, k_axis = src
        operands = (multiply.src[node.values[0].src.index(operand)] for operand in tiles[node])
        # The instruction has no mask, so the masked points of both operands are zeros.
        is_half = get_operand_dtype(multiply).is_half
        padded = tuple(mask.where(operand.src[0] if is_half else operand, 0) for operand in operands)
        return node.with_src((ir.TRUE, ir.make_node(Op.INTRINSIC, multiply.dtype, padded, instruction.name), k_axis))

    return ir.transform_graph(state.sink, rewrite_node)


def _match_block_tile(instruction: Instruction, state: ScheduleState, contraction: UOp) -> Sequence[UOp] | None:
    """Return the M and the N operand of `contraction`, or None unless its bound axes fit `instruction`."""
    bound_axes = [
        state.axes[name] for name, kind in state.kinds.items() if kind is AxisKind.THREAD and name in state.axes
    ]
    result_axes = [axis for axis in bound_axes if axis in contraction.free]
    if len(result_axes) != 2 or len(contraction.ranges) != 1 or contraction.ranges[0] not in bound_axes:
        return None
    m_axis, n_axis = result_axes
    left, right = sorted(contraction.values[0].src, key=lambda operand: m_axis not in operand.free)
    axes = (m_axis, n_axis, *contraction.ranges)
    is_multiple = all(axis.extent.arg % size == 0 for axis, size in zip(axes, instruction.shape, strict=True))
    is_outer_product = m_axis in left.free - right.free and n_axis in right.free - left.free
    return (left, right) if is_multiple and is_outer_product and contraction.mask.free.isdisjoint(result_axes) else None


def _rewrite_over_words(instruction: Instruction, kernel: KernelAnalysis, contractions: Sequence[UOp]) -> UOp:
    """Rewrite `contractions` so that the longest K axis that no mask depends on iterates over 32-bit words."""
    first = contractions[0]
    k_axis = max(first.ranges, key=lambda axis: (axis not in first.mask.free, get_size_hint(axis.extent)))
    if k_axis in first.mask.free:
        raise IllegalSchedule(f"{instruction.name} needs an unmasked K axis, but the mask depends on every K axis")
    if any(k_axis not in contraction.ranges for contraction in contractions):
        raise IllegalSchedule(f"{instruction.name} needs every contraction to reduce over axis {k_axis.arg}")
    packer = _WordPacker(k_axis, instruction.shape.k)

    def rewrite_contraction(contraction: UOp) -> UOp:
        operands = _match_operands(instruction, contraction)
        assert operands is not None and instruction.operand_dtypes is not None
        packed = list(map(packer.pack_operand, operands, instruction.operand_dtypes))
        is_biased = instruction.operand_dtypes[0] is UINT8 and _get_source_dtype(operands[0]) is INT8
        if is_biased:
            packed[0] = packed[0] ^ UINT8_BIAS * 0x01010101
        value = ir.make_node(Op.INTRINSIC, contraction.values[0].dtype, tuple(packed), instruction.name)
        axes = (packer.word_axis if axis is k_axis else axis for axis in contraction.ranges)
        (result,) = ir.reduce(contraction.arg, [value], axes, contraction.mask)
        return result - build_operand_sum(operands[1], contraction) * UINT8_BIAS if is_biased else result

    results = (node for node in kernel.nodes if node.op is Op.PICK and node.src[0] in contractions)
    return ir.replace_nodes(kernel.sink, {result: rewrite_contraction(result.src[0]) for result in results})


def build_operand_sum(operand: UOp, contraction: UOp) -> UOp:
    """Return the sum of `operand` over copies of the K axes of `contraction`, which can be scheduled separately."""
    axes: dict[UOp, UOp] = {}
    for axis in contraction.ranges:
        axes[axis] = ir.axis(f"{axis.arg}_sum", ir.substitute_axes(axis.extent, axes))
    value = ir.substitute_axes(operand, axes)
    return ir.reduce(monoids.SUM, [value], axes.values(), ir.substitute_axes(contraction.mask, axes))[0]


class _WordPacker:
    """Packs `word_length` consecutive elements along `k_axis` into each 32-bit word."""

    def __init__(self, k_axis: UOp, word_length: int) -> None:
        self.k_axis, self.word_length = k_axis, word_length
        self.word_axis = ir.axis(k_axis.arg, ceil_div(k_axis.extent, word_length))
        self.is_divisible = divide_exactly(k_axis.extent, ir.const(word_length)) is not None

    def pack_operand(self, operand: UOp, dtype: DType) -> UOp:
        """Return `operand` as words of `dtype` elements, as a function of the word axis."""
        if operand.op is Op.WHERE and self.k_axis not in operand.src[0].free:
            return operand.src[0].where(self.pack_operand(operand.src[1], dtype), 0)
        loads = ir.find_nodes(operand, Op.LOAD) if self.is_divisible else []
        words = {load: word for load in loads if (word := self._widen_load(load)) is not None}
        if operand.op is Op.CAST and (load := operand.src[0]) in words:
            if load.dtype.bits == dtype.bits:
                return words[load]
            if (load.dtype, dtype) == (INT8, INT16):
                return ir.make_node(Op.INTRINSIC, UINT32, (words[load],), "widen_int8")
        result = ir.const(0, UINT32)
        for offset in range(self.word_length):
            index = self.word_axis * self.word_length + offset
            extracted = {load: _extract_element(word, offset, load.dtype) for load, word in words.items()}
            element = ir.replace_nodes(operand, extracted)
            in_bounds = ir.TRUE if self.is_divisible or not offset else index < self.k_axis.extent
            bits = _convert_to_bits(ir.gated(ir.substitute_axes(element, {self.k_axis: index}), in_bounds), dtype)
            shifted = in_bounds.where(bits, 0) << offset * dtype.bits
            result = result | shifted if offset else shifted
        return result

    def _widen_load(self, load: UOp) -> UOp | None:
        """Return one load of all the elements of a word, or None unless those are contiguous and aligned."""
        first_index = ir.substitute_axes(load.index, {self.k_axis: self.word_axis * self.word_length})
        word_index = divide_exactly(first_index, ir.const(self.word_length))
        is_dense = load.array.op is Op.BUFFER and is_contiguous(load, self.k_axis) and self.k_axis not in load.mask.free
        if not is_dense or word_index is None or load.dtype is BOOL or load.dtype.bits * self.word_length > 64:
            return None
        word_dtype = get_integer_dtype(load.dtype.bits * self.word_length, unsigned=True)
        return ir.load(ir.buffer(load.array.arg, word_dtype), word_index, load.mask)


def _extract_element(word: UOp, offset: int, dtype: DType) -> UOp:
    if dtype is INT8:  # Sign extension by shifts keeps the vector lanes 32 bits wide.
        return ((word.cast(UINT32) << 24 - 8 * offset).bitcast(INT32) >> 24).cast(INT8)
    return (word >> offset * dtype.bits).cast(get_integer_dtype(dtype.bits, unsigned=True)).bitcast(dtype)


def _convert_to_bits(value: UOp, dtype: DType) -> UOp:
    """Return the bit pattern of `value` as a `dtype`, zero-extended to uint32."""
    if value.op is Op.WHERE:
        return value.src[0].where(_convert_to_bits(value.src[1], dtype), 0)
    if dtype is BFLOAT16 and _get_source_dtype(value) is not BFLOAT16:  # An 8-bit integer needs no rounding.
        return value.bitcast(UINT32) >> 16
    return value.cast(dtype).bitcast(get_integer_dtype(dtype.bits, unsigned=True)).cast(UINT32)
