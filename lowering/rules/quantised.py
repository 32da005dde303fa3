"""Rules for quantised matmuls. Each expresses its dequantised weights, and is then an ordinary contraction."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from uopc.codegen import ir
from uopc.codegen.ir import ZERO, Op, UOp, monoids
from uopc.codegen.ir.dtype import FLOAT32, INT8, INT32, UINT8
from uopc.codegen.ir.index import compute_offset, get_row_major_strides

from ..context import Context
from ..registry import rule
from ..tensor import Index, Tensor, Unsupported, format_value, ranges_of
from .matmul import choose_matmul_monoid, prepare_operand

aten = torch.ops.aten

# The number of columns that ATen packs together. The first half are the low 4 bits of a row of bytes.
PACKED_COLUMNS = {"AVX512": 64, "AVX2": 32}
GROUP_SIZES = (32, 64, 128, 256)


@rule(aten._int_mm.default)
def int_mm(context: Context, a: Tensor, b: Tensor) -> Tensor:
    if b.dtype is not INT8 or a.dtype not in (INT8, UINT8):
        raise Unsupported(
            f"_int_mm requires int8 or uint8 times int8, got {format_value(a.dtype)} and {format_value(b.dtype)}"
        )
    prepare_operand(context, a), prepare_operand(context, b)

    def compute_elements(i: Index) -> Sequence[UOp]:
        (k,) = inner = context.axes(a.shape[1:])
        return ir.reduce(monoids.DOT, [a[i[0], k].cast(INT32) * b[k, i[1]].cast(INT32)], ranges_of(inner))

    return context.compute(compute_elements)[0]


@rule(aten._weight_int8pack_mm.default)
def weight_int8pack_mm(context: Context, x: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    _require_valid_operands(context, x, scales)
    monoid = choose_matmul_monoid(context, x.shape[0], weight.shape[0], x.shape[1])

    def compute_elements(i: Index) -> Sequence[UOp]:
        (k,) = inner = context.axes(x.shape[1:])
        return ir.reduce(monoid, [x[i[0], k] * weight[i[1], k].cast(FLOAT32)], ranges_of(inner))

    prepare_operand(context, x), prepare_operand(context, weight)
    (product,) = context.compute(compute_elements)
    return context.tensor(lambda i: product[i] * scales[i[1]])


@rule(aten._weight_int4pack_mm_for_cpu.default)
def weight_int4pack_mm(context: Context, x: Tensor, packed: Tensor, group_size: int, scales: Tensor) -> Tensor:
    """Compute one contraction for each int4 of a byte. `scales[group, column]` holds a scale and an offset."""
    _require_valid_operands(context, x, scales)
    (rows, columns), k_extent, block = (
        context.shape,
        x.shape[1],
        PACKED_COLUMNS.get(context.graph.settings.cpu_capability),
    )
    if block is None or columns.op is not Op.CONST or k_extent.op is not Op.CONST or columns.arg % block:
        raise Unsupported(
            f"int4 weights require AVX2 or AVX-512 packing, and static sizes with N divisible by {block or 32}, got "
            f"N={format_value(columns)} and K={format_value(k_extent)}"
        )
    if (
        group_size not in GROUP_SIZES
        or k_extent.arg % group_size
        or scales.shape != (k_extent // group_size, columns, ir.const(2))
    ):
        raise Unsupported(
            f"int4 weights require qGroupSize in {GROUP_SIZES} that divides K={k_extent.arg}, and scales of shape [K "
            f"/ qGroupSize, N, 2], got qGroupSize={format_value(group_size)} and {format_value(scales)}"
        )
    monoid, half_block = choose_matmul_monoid(context, rows, columns, k_extent), block // 2
    prepare_operand(context, x), context.materialize_tensor(packed), context.materialize_tensor(scales)
    bytes_shape = (columns // block, k_extent, ir.const(half_block))

    def compute_elements(i: Index) -> Sequence[UOp]:
        g, j = inner = context.axes([k_extent // group_size, group_size])
        k = g * group_size + j
        address = compute_offset((i[1], k, i[2]), get_row_major_strides(bytes_shape))
        byte = packed[address // packed.shape[1], address % packed.shape[1]].cast(INT32)
        results: list[UOp] = []
        for nibble_index, nibble in enumerate((byte & 15, byte >> 4)):
            column = i[1] * block + nibble_index * half_block + i[2]
            weight = (nibble - 8).cast(FLOAT32).fma(scales[g, column, ZERO], scales[g, column, 1])
            results += ir.reduce(monoid, [x[i[0], k] * weight], ranges_of(inner))
        return [result.cast(context.dtype) for result in results]

    low, high = context.compute(compute_elements, (rows, columns // block, half_block))

    def select_element(i: Index) -> UOp:
        index = (i[0], i[1] // block, i[1] % half_block)
        return (i[1] % block < half_block).where(low[index], high[index])

    return context.tensor(select_element)


def _require_valid_operands(context: Context, x: Tensor, scales: Tensor) -> None:
    """Require contiguous operands and matching dtypes. Eager ignores the operands' strides, or rejects them."""
    fakes = (node.meta["val"] for node in context.node.all_input_nodes)
    is_dense = all(fake.is_contiguous() for fake in fakes if isinstance(fake, torch.Tensor))
    if not is_dense:
        raise Unsupported("a quantised matmul requires contiguous operands; call .contiguous() on them")
    if scales.dtype is not x.dtype or x.dtype.compute_dtype is not FLOAT32:
        raise Unsupported(
            "the input and the scales must both be float32, float16 or bfloat16, "
            f"got {format_value(x.dtype)} and {format_value(scales.dtype)}"
        )
