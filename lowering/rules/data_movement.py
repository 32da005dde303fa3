"""Rules for operators that only move data: `cat`, `stack`, `flip`, `roll` and `repeat`."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

import torch

from uopc.codegen import ir
from uopc.codegen.ir import ONE, ZERO, Op, Operand, UOp, as_index
from uopc.codegen.ir.index import multiply_indices

from .. import aliasing
from ..context import Context
from ..dtypes import convert_value
from ..kernels import is_cheap
from ..registry import rule
from ..tensor import Index, Tensor, Unsupported, format_value
from .views import replace_coordinate, reshape_tensor

aten = torch.ops.aten
MAX_CAT_INPUTS = 128  # Each input is a kernel, and this many take seconds to compile.
MAX_INLINED_CAT_INPUTS = 4  # An inlined concatenation evaluates every input, masked, for each element.
MAX_NARROW_INPUT_WIDTH = 128  # Elements of one input that are contiguous in the result.
# A CPU unrolls a row of this many elements, so each vector evaluates only the inputs that it covers.
MAX_NARROW_ROW_LENGTH = 256
MAX_NARROW_INPUTS = 16


def build_masked_select(condition: UOp, then: UOp, otherwise: UOp) -> UOp:
    """Select `then` where `condition` holds. Its loads are masked, because elsewhere they may be out of bounds."""
    return condition.where(ir.gated(then, condition), otherwise)


def is_in_bounds(position: UOp, extent: UOp) -> UOp:
    return (position >= 0) & (position < extent)


def convert_scalar(value: Operand | Tensor, dtype: ir.DType) -> UOp:
    """Convert the scalar or 0-D tensor `value` to an element of a tensor of `dtype`."""
    value = value[()] if isinstance(value, Tensor) else value
    return convert_value(value if isinstance(value, UOp) else ir.const(value, dtype.compute_dtype), dtype)


def _has_only_elementwise_users(context: Context) -> bool:
    def is_elementwise(node: torch.fx.Node) -> bool:
        return node.target is aten._to_copy.default or torch.Tag.pointwise in getattr(node.target, "tags", ())

    return not context.is_result_materialized and all(map(is_elementwise, aliasing.find_readers(context.node)))


def _has_narrow_inputs(context: Context, inputs: Sequence[Tensor], dim: int) -> bool:
    """Return whether `inputs` should be inlined because they are narrow.

    Otherwise each distinct shape would be a launch, and narrow inputs would write partial cache lines.
    """
    widths = [ir.get_size_hint(source.shape[dim] * context.result.strides[dim]) for source in inputs]
    if not context.machine.has_fast_gathers:
        is_static = all((source.shape[dim] * context.result.strides[dim]).op is Op.CONST for source in inputs)
        is_copy = (
            is_static and context.result.strides[dim] is ONE and all(p.is_materialized or is_cheap(p) for p in inputs)
        )
        is_short = sum(widths) < 16 or (is_copy and sum(widths) <= MAX_NARROW_ROW_LENGTH)
        return is_short and len(inputs) <= MAX_NARROW_INPUTS and ir.get_size_hint(multiply_indices(context.shape)) >= 16
    return len(inputs) <= MAX_INLINED_CAT_INPUTS and len(set(widths)) > 1 and min(widths) <= MAX_NARROW_INPUT_WIDTH


@rule(aten.cat.default)
def cat(context: Context, tensors: Sequence[Tensor], dim: int) -> Tensor:
    rank = len(context.shape)
    dim %= rank
    inputs = [source for source in tensors if source.ndim == rank and source.shape[dim] is not ZERO]
    if len(inputs) > MAX_CAT_INPUTS:
        raise Unsupported(
            f"cat supports at most {MAX_CAT_INPUTS} tensors, because each is a kernel to compile, got {len(inputs)}"
        )
    starts = list(itertools.accumulate((source.shape[dim] for source in inputs), initial=ZERO))
    is_fused = len(inputs) <= MAX_INLINED_CAT_INPUTS and _has_only_elementwise_users(context)
    if len(inputs) != 1 and not (inputs and (is_fused or _has_narrow_inputs(context, inputs, dim))):
        origin = (ZERO,) * rank
        return context.assemble_result(
            (replace_coordinate(origin, dim, start), source) for start, source in zip(starts, inputs, strict=False)
        )

    def select_element(i: Index) -> UOp:
        result = None
        for input_index, source in reversed(list(enumerate(inputs))):
            is_after_start, is_before_end = i[dim] >= starts[input_index], i[dim] < starts[input_index + 1]
            value = convert_value(source[replace_coordinate(i, dim, i[dim] - starts[input_index])], context.dtype)
            value = ir.gated(value, is_after_start & is_before_end)
            result = value if result is None else is_before_end.where(value, result)
        assert result is not None
        return result

    return context.tensor(select_element)


@rule(aten.stack.default)
def stack(context: Context, tensors: Sequence[Tensor], dim: int) -> Tensor:
    shape = replace_coordinate(context.shape, dim % len(context.shape), ONE)
    return cat(context, [reshape_tensor(tensor, shape) for tensor in tensors], dim)


@rule(aten.flip.default)
def flip(context: Context, x: Tensor, dims: Sequence[int]) -> Tensor:
    dims = [dim % max(x.ndim, 1) for dim in dims]
    return context.tensor(lambda i: x[[x.shape[d] - 1 - i[d] if d in dims else i[d] for d in range(x.ndim)]])


def _roll_dim(context: Context, x: Tensor, shift_and_dim: tuple[Operand, int]) -> Tensor:
    """Roll `x` along one dimension. On the contiguous one, select between two loads, since a modulo needs a gather."""
    dim = shift_and_dim[1] % x.ndim
    extent = x.shape[dim]
    shift = as_index(shift_and_dim[0]) % extent.maximum(1)

    def select_element(i: Index) -> UOp:
        wraps = i[dim] < shift
        unwrapped = ir.gated(x[replace_coordinate(i, dim, i[dim] - shift)], ~wraps)
        return build_masked_select(wraps, x[replace_coordinate(i, dim, i[dim] - shift + extent)], unwrapped)

    def gather_element(i: Index) -> UOp:
        return x[replace_coordinate(i, dim, (i[dim] - shift + extent) % extent)]

    is_inner = dim == x.ndim - 1 if context.machine.has_fast_gathers else x.layout.strides[dim] is ONE
    return context.tensor(select_element if is_inner else gather_element, x.shape)


@rule(aten.roll.default)
def roll(context: Context, x: Tensor, shifts: Sequence[Operand], dims: Sequence[int]) -> Tensor:
    if not dims or not x.ndim:
        return reshape_tensor(_roll_dim(context, reshape_tensor(x, (x.numel,)), (shifts[0], 0)), x.shape)
    return functools.reduce(functools.partial(_roll_dim, context), zip(shifts, dims, strict=True), x)


@rule(aten.repeat.default)
def repeat(context: Context, x: Tensor, repeats: Sequence[Operand]) -> Tensor:
    if any(extent.low < 1 for extent in x.shape):
        raise Unsupported(f"repeat requires a non-empty input, but shape {format_value(x.shape)} may be empty")
    return context.tensor(lambda i: x[list(map(UOp.__mod__, i[len(i) - x.ndim :], x.shape))])
