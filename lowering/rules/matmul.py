"""Rules for matmuls. Each is a reduction, so its epilogue fuses like any other consumer."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from uopc.codegen import ir
from uopc.codegen.analysis.contraction import MAX_TINY_MATMUL_FMAS
from uopc.codegen.analysis.kernel import estimate_graph_cost
from uopc.codegen.ir import Monoid, Op, UOp, get_size_hint, monoids
from uopc.codegen.ir.dtype import BFLOAT16, BOOL, FLOAT32
from uopc.codegen.ir.index import ceil_div

from ..context import Context
from ..dtypes import convert_value
from ..kernels import is_cheap, is_dequantised, is_removable_by_split
from ..registry import rule
from ..tensor import Index, Tensor, Unsupported, create_axes, format_value, ranges_of
from .pointwise import load_operand

aten = torch.ops.aten

# Up to this many multiply-adds per matrix, a kernel is faster than a GPU library call.
MAX_TINY_MULTIPLY_ADDS = 1 << 12
MAX_MEMORY_BOUND_ROWS = 16  # Up to this many rows, loading the weights takes longer than a matrix unit could save.
_FLOAT32 = torch.finfo(torch.float32)


def is_tiny_matmul(rows: UOp, columns: UOp, k_extent: UOp) -> bool:
    """Return whether an ordinary reduction computes the matmul faster than any library or tiled kernel of a GPU."""
    is_small = get_size_hint(rows * columns * k_extent) <= MAX_TINY_MULTIPLY_ADDS
    return k_extent.high <= 2 or (is_small and k_extent.op is Op.CONST)


def apply_precision_setting(context: Context, kind: str, x: Tensor) -> Tensor:
    """Return `x` rounded to bfloat16, if torch's precision setting allows that for operators of this `kind`."""
    if kind not in context.graph.may_round or x.dtype is not FLOAT32 or not context.on_cpu:
        return x
    return Tensor(x.layout, lambda i: x[i].cast(BFLOAT16).cast(FLOAT32), x)


def choose_matmul_monoid(context: Context, rows: UOp, columns: UOp, k_extent: UOp) -> Monoid:
    """Return DOT for a matmul that benefits from register tiling, or SUM for one that fuses as a reduction."""
    if context.machine.generates_matmuls and context.dtype.is_float:
        multiply_adds = rows * columns * k_extent
        is_tiny = multiply_adds.op is Op.CONST and multiply_adds.arg <= MAX_TINY_MATMUL_FMAS
        is_reduction = is_tiny or k_extent.high <= 2 or (rows is ir.ONE and columns is ir.ONE)
    else:
        is_reduction = is_tiny_matmul(rows, columns, k_extent) or ir.ONE in (rows, columns)
    return monoids.SUM if is_reduction else monoids.DOT


def _require_one_dtype(context: Context) -> None:
    if context.dtype is BOOL or any(operand.dtype is not context.dtype for operand in context.operands):
        raise Unsupported(
            "the operands must have one numeric dtype, got "
            f"{format_value([operand.dtype for operand in context.operands])}"
        )


def _has_quantised_operand(context: Context) -> bool:
    return any(not operand.is_materialized and is_dequantised(operand) for operand in context.operands)


def _finalize_matmul(context: Context, result: Tensor) -> Tensor:
    """Round a 16-bit quantised matmul in its own kernel, so that the scheduler knows the required precision."""
    if context.dtype.is_half and _has_quantised_operand(context):
        return context.materialize_tensor(context.tensor(result.__getitem__))
    return result


def prepare_operand(context: Context, x: Tensor, matrix_dims: int = 2) -> Tensor:
    """Materialize `x`, unless it is cheap to compute during packing.

    A function of an earlier kernel's result is cheaper in that kernel's epilogue, so only a copy of one is inlined.
    """
    if not x.is_materialized:
        index = create_axes(x.shape)
        nodes = ir.toposort(x[index])
        inner = ranges_of(index[x.ndim - matrix_dims :])
        divisions = [node for node in nodes if node.op in (Op.FLOORDIV, Op.MOD) and not node.free.isdisjoint(inner)]
        reads_inputs = all(context.graph.steps.storages[node.arg].source for node in nodes if node.op is Op.BUFFER)
        is_widened = any(node.op is Op.LOAD and node.dtype.is_half for node in nodes)
        is_masked = any(node.op is Op.CHECK or (node.op is Op.LOAD and node.mask is not ir.TRUE) for node in nodes)
        if reads_inputs and is_dequantised(x):  # The quantisation groups become axes.
            is_inlinable = all(map(is_removable_by_split, divisions))
        else:
            max_cost = 2 if is_widened else 1
            is_inlinable = not divisions and (
                is_cheap(x.base) if reads_inputs else estimate_graph_cost(x[index]) <= max_cost
            )
        if is_masked or not is_inlinable:
            context.materialize_tensor(x)
    return x


def _count_batch_repeats(a: Tensor, b: Tensor) -> int:
    """Return how many consecutive batch elements are the same matmul, as when heads share both operands."""
    if a.ndim != 3:
        return 1
    batch, row, k, column = create_axes((*a.shape, b.shape[2]))

    def is_period(length: int) -> bool:
        offset = ir.axis("within", length)
        batch_index = ir.axis("group", ceil_div(a.shape[0], length)) * length + offset
        return offset not in a[batch_index, row, k].free | b[batch_index, k, column].free

    divisions = (node for node in ir.toposort(a[batch, row, k], b[batch, k, column]) if node.op is Op.FLOORDIV)
    lengths = {node.src[1].arg for node in divisions if node.src[1].op is Op.CONST and node.free == {batch}}
    return max(filter(is_period, lengths), default=1)


def compute_matmul(context: Context, a: Tensor, b: Tensor) -> Tensor:
    """Return `a @ b` over the last two dimensions, without rounding to the result dtype."""
    _require_one_dtype(context)
    monoid = choose_matmul_monoid(context, a.shape[-2], b.shape[-1], a.shape[-1])
    a, b = prepare_operand(context, a), prepare_operand(context, b)
    if monoid is monoids.DOT and min(get_size_hint(a.shape[-2]), get_size_hint(b.shape[-1])) > MAX_MEMORY_BOUND_ROWS:
        a, b = apply_precision_setting(context, "matmul", a), apply_precision_setting(context, "matmul", b)

    shape, repeats = (*a.shape[:-1], b.shape[-1]), _count_batch_repeats(a, b)

    def compute_elements(i: Index) -> Sequence[UOp]:
        (k,) = inner = context.axes(a.shape[-1:])
        batch = [axis * repeats for axis in i[:-2]]
        return ir.reduce(monoid, [a[(*batch, i[-2], k)] * b[(*batch, k, i[-1])]], ranges_of(inner))

    (result,) = context.compute(compute_elements, (*(ceil_div(extent, repeats) for extent in shape[:-2]), *shape[-2:]))
    return result if repeats == 1 else result.view(shape, lambda i: (i[0] // repeats, *i[1:]))


def is_normal_scale(factor: Any) -> bool:
    """Return whether `factor`, an `alpha` or `beta`, is a constant in float32's normal range, and so only multiplies.

    With a zero, eager may skip the operand, and with K=0 it does not apply an infinity. That depends on the dtype, the
    sizes and the library, so those cases use ATen.
    """
    return isinstance(factor, int | float) and _FLOAT32.tiny <= abs(factor) <= _FLOAT32.max


def _require_normal_scales(beta: Any, alpha: Any) -> None:
    if not is_normal_scale(alpha) or not (is_normal_scale(beta) or beta == 0):
        raise Unsupported(
            f"alpha and a non-zero beta must be constants in float32's normal range, got alpha={format_value(alpha)} "
            f"and beta={format_value(beta)}"
        )


def _add_scaled_bias(context: Context, bias: Tensor, product: Callable[[Index], UOp], beta: Any, alpha: Any) -> Tensor:
    dtype = context.dtype

    def compute_element(i: Index) -> UOp:
        scaled = product(i) * load_operand(alpha, i, dtype)
        if beta == 0:  # Even a NaN in the bias is ignored.
            return scaled
        return scaled + convert_value(bias.load_broadcast(i), dtype) * load_operand(beta, i, dtype)

    result = context.tensor(compute_element)
    # A chain of these is an accumulation. If it were inlined, every matmul result would stay live until its end.
    return (
        context.materialize_tensor(result)
        if bias.ndim > 1 and bias.shape == result.shape
        else _finalize_matmul(context, result)
    )


def _view_as_column(x: Tensor) -> Tensor:
    return x.view((*x.shape, ir.ONE), lambda i: i[:-1])


@rule(aten.mm.default, aten.bmm.default)
def mm(context: Context, a: Tensor, b: Tensor) -> Tensor:
    return _finalize_matmul(context, compute_matmul(context, a, b))


@rule(aten.addmm.default, aten.baddbmm.default)
def addmm(context: Context, bias: Tensor, a: Tensor, b: Tensor, *, beta: Any, alpha: Any) -> Tensor:
    _require_normal_scales(beta, alpha)
    return _add_scaled_bias(context, bias, compute_matmul(context, a, b).__getitem__, beta, alpha)


@rule(aten.mv.default)
def mv(context: Context, a: Tensor, x: Tensor) -> Tensor:
    product = compute_matmul(context, a, _view_as_column(x))
    return _finalize_matmul(context, context.tensor(lambda i: product[(*i, 0)]))


@rule(aten.addmv.default)
def addmv(context: Context, bias: Tensor, a: Tensor, x: Tensor, *, beta: Any, alpha: Any) -> Tensor:
    _require_normal_scales(beta, alpha)
    product = compute_matmul(context, a, _view_as_column(x))
    return _add_scaled_bias(context, bias, lambda i: product[(*i, 0)], beta, alpha)


@rule(aten.dot.default, aten.vdot.default)
def dot(context: Context, x: Tensor, y: Tensor) -> Tensor:
    if context.dtype is BOOL or x.dtype is not y.dtype:
        raise Unsupported(
            f"dot requires operands of one numeric dtype, got {format_value(x.dtype)} and {format_value(y.dtype)}"
        )
    inner = context.axes(x.shape)
    return context.compute(lambda _: ir.reduce(monoids.SUM, [x[inner] * y[inner]], ranges_of(inner)))[0]
