"""The gradients of a vocabulary projection under cross entropy, for `passes/chunked_loss.py`.

One definition serves the chunks that are emitted into a graph, and the direct computation that replaces their result
at run time when its precondition fails.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from uopc.codegen.ir import ONE, ZERO
from uopc.codegen.ir.index import get_stride

from ..context import Context
from ..plan import View
from ..registry import rule
from ..tensor import Tensor, Unsupported, create_axes, format_value
from .losses import SUM

aten = torch.ops.aten
Emit = Callable[..., Any]  # Applies an operator to its arguments: by adding a node, or by calling it.


class Projection(NamedTuple):
    """The operands of the loss, as nodes or as tensors."""

    hidden: Any
    weights: Any
    bias: Any
    labels: Any
    ignore_index: Any
    logits_dtype: torch.dtype
    softmax_dtype: torch.dtype


def cast_logits(emit: Emit, projection: Projection, value: Any, dtype: torch.dtype) -> Any:
    """Convert `value` from one of the projection's two dtypes to the other, `dtype`."""
    is_one_dtype = projection.logits_dtype is projection.softmax_dtype
    return value if is_one_dtype else emit(aten._to_copy.default, value, dtype=dtype)


def emit_loss(emit: Emit, projection: Projection, cotangent: Any = None) -> tuple[Any, Any, Any]:
    """Return the summed loss, the label count and the logits' gradient for `cotangent`, which defaults to 1."""
    hidden, weights, bias, labels, ignore_index, logits_dtype, softmax_dtype = projection
    logits = emit(aten.mm.default, hidden, weights) if bias is None else emit(aten.addmm.default, bias, hidden, weights)
    log_softmax = emit(aten._log_softmax.default, cast_logits(emit, projection, logits, softmax_dtype), 1, False)
    loss_arguments = log_softmax, labels, None, SUM, ignore_index
    results = emit(aten.nll_loss_forward.default, *loss_arguments)
    loss, label_count = emit(operator.getitem, results, 0), emit(operator.getitem, results, 1)
    if cotangent is None:
        cotangent = emit(aten.ones_like.default, loss)
    gradient = emit(aten.nll_loss_backward.default, cotangent, *loss_arguments, label_count)
    gradient = emit(aten._log_softmax_backward_data.default, gradient, log_softmax, 1, softmax_dtype)
    rounded = cast_logits(emit, projection, gradient, logits_dtype)
    return loss, label_count, cast_logits(emit, projection, rounded, softmax_dtype)


def emit_gradient(emit: Emit, projection: Projection, operand: str, logits_gradient: Any, total: Any = None) -> Any:
    """Return the gradient of `operand` in the softmax's dtype, added to `total` if there is one."""
    if operand == "hidden":
        weights = cast_logits(emit, projection, emit(aten.t.default, projection.weights), projection.softmax_dtype)
        return emit(aten.mm.default, logits_gradient, weights)
    if operand == "bias":
        return emit_sum(emit, total, emit(aten.sum.dim_IntList, logits_gradient, [0], True))
    transposed = emit(aten.t.default, logits_gradient)
    hidden = cast_logits(emit, projection, projection.hidden, projection.softmax_dtype)
    if total is None:
        return emit(aten.mm.default, transposed, hidden)
    return emit(aten.addmm.default, total, transposed, hidden)


def emit_sum(emit: Emit, total: Any, term: Any) -> Any:
    return term if total is None else emit(aten.add.Tensor, total, term)


def select_gradient(
    unit_gradient: torch.Tensor, is_scalable: torch.Tensor, cotangent: torch.Tensor, operand: str, *arguments: Any
) -> torch.Tensor:
    """Return `unit_gradient` itself if `is_scalable`, and otherwise the gradient of `operand` for `cotangent`."""
    if is_scalable.item():
        return unit_gradient
    projection = Projection(*arguments)
    *_, logits_gradient = emit_loss(operator.call, projection, cotangent)
    return torch.empty_like(unit_gradient).copy_(emit_gradient(operator.call, projection, operand, logits_gradient))


torch.library.define(
    "uopc::select_loss_gradient",
    "(Tensor unit_gradient, Tensor is_scalable, Tensor cotangent, str operand, Tensor hidden, Tensor weights, "
    "Tensor? bias, Tensor labels, SymInt ignore_index, ScalarType logits_dtype, ScalarType softmax_dtype) -> Tensor",
)
torch.library.impl("uopc::select_loss_gradient", "cpu", lambda *arguments: select_gradient(*arguments).clone())
torch.library.register_fake("uopc::select_loss_gradient", lambda unit_gradient, *_: torch.empty_like(unit_gradient))


@rule(torch.ops.uopc.select_loss_gradient.default)
def select_loss_gradient(context: Context, *arguments: Any) -> Tensor:
    """Call `select_gradient` without the operator's copy. Kernels only read the result, so it may alias an input."""
    views = tuple(_realize_view(context, value) if isinstance(value, Tensor) else value for value in arguments)
    gradient = context.emit_call(select_gradient, views, arguments[0].layout, None)
    return context.tensor(gradient.__getitem__)


def _realize_view(context: Context, tensor: Tensor) -> View:
    storage, index = context.graph.steps.materialize_tensor(tensor), create_axes(tensor.shape)
    address = tensor.get_address(index)
    strides = [ONE if axis is ZERO else get_stride(address, axis) for axis in index]
    uniform_strides = tuple(step for step in strides if step is not None)
    if len(uniform_strides) < tensor.ndim:
        raise Unsupported(f"the operand {format_value(tensor)} must be a strided view of its storage")
    return View(storage, tensor.shape, uniform_strides, tensor.get_address((ZERO,) * tensor.ndim))
