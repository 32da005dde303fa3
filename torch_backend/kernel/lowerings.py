"""User-defined lowering rules for custom operators, which let those operators fuse with their neighbours."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, TypeVar

import torch

from uopc.codegen import ir
from uopc.codegen.ir import Op, UOp
from uopc.codegen.ir.dtype import INDEX, INT64
from uopc.lowering.compat.operators import OpOverload, OpOverloadPacket, get_schema
from uopc.lowering.compat.tensors import pytree
from uopc.lowering.context import Context
from uopc.lowering.dtypes import convert_value
from uopc.lowering.plan import iterate_leaves
from uopc.lowering.registry import USER_OPERATORS, rule
from uopc.lowering.tensor import Index, Tensor, Unsupported

from ..compat.dispatch import get_custom_op_overload
from .buffers import Buffer
from .loops import convert_to_extent, range_
from .producers import build_producer
from .trace import KernelError, Trace, activate_trace, get_current_trace, trace_loops
from .values import Number, Value, get_element_type, promote_operands

Rule = TypeVar("Rule", bound=Callable[..., Any])
_CONTEXT: ContextVar[Context] = ContextVar("context")


def lowering(operator: Any) -> Callable[[Rule], Rule]:
    """Decorate a function that takes the arguments of `operator`, with tensors as `Buffer`s, and returns its results.

    Each result comes from `compute`. If the function returns `NotImplemented`, the operator's own implementation runs.
    """
    overload = get_custom_op_overload(operator)
    overload = overload.default if isinstance(overload, OpOverloadPacket) else overload
    if not isinstance(overload, OpOverload) or overload.namespace in ("aten", "prim", "prims"):
        raise KernelError(f"`operator` must be a custom operator of torch.library, got {operator!r}")
    if overload.is_view or get_schema(overload).is_mutable:
        raise KernelError(f"{overload} mutates an input or returns a view of one, so it cannot have a lowering")

    def register_rule(function: Rule) -> Rule:
        rule(overload)(functools.partial(_apply_lowering, function))
        USER_OPERATORS.add(overload)
        return function

    return register_rule


def compute(
    shape: Sequence[Value | int],
    element: Callable[..., Number],
    dtype: torch.dtype | None = None,
    name: str | None = None,
) -> Buffer:
    """Return the tensor of `shape` whose element at `(i, j, ...)` is `element(i, j, ...)`.

    In a kernel, the result is a producer, which a schedule refers to by `name`.
    """
    if get_current_trace().open_loops:
        raise KernelError("`compute` can be called only outside every `uk.range` loop")
    extents = [convert_to_extent(extent) for extent in shape]
    _, ((axes, value),) = trace_loops(lambda: set(_trace_elements(shape, element)), lambda _, elements: elements)
    if dtype:
        value = convert_value(value, get_element_type(dtype))
    elif value.dtype is INDEX:
        value = value.cast(INT64)
    if (context := _CONTEXT.get(None)) is None:
        return build_producer(name, axes, value.cast(get_element_type(dtype)) if dtype else value)
    if not ir.find_nodes(value, Op.REDUCE):
        return _TensorBuffer(context.tensor(lambda index: _substitute_axes(value, axes, index), extents, value.dtype))

    def build_reduction(index: Index) -> list[UOp]:
        renamed = dict(zip(axes, index, strict=True))
        for axis in ir.find_nodes(value, Op.RANGE):  # Replace the user's axis names with the compiler's.
            renamed.setdefault(axis, ir.axis(f"reduced{len(renamed)}", ir.replace_nodes(axis.extent, renamed)))
        return [ir.replace_nodes(value, renamed)]

    return _TensorBuffer(context.compute(build_reduction, extents)[0])


class _TensorBuffer(Buffer):
    def __init__(self, tensor: Tensor, name: str = "a computed tensor") -> None:
        super().__init__(name, tensor.shape, tensor.dtype, tensor.__getitem__)
        self.tensor = tensor


def _trace_elements(
    shape: Sequence[Value | int], element: Callable[..., Number], *index: Value
) -> Iterator[tuple[Index, UOp]]:
    if len(index) == len(shape):
        yield tuple(coordinate.node for coordinate in index), promote_operands(element(*index))[0]
    else:
        for coordinate in range_(shape[len(index)], f"dim{len(index)}"):
            yield from _trace_elements(shape, element, *index, coordinate)


def _substitute_axes(value: UOp, axes: Index, index: Index) -> UOp:
    return ir.substitute_axes(value, dict(zip(axes, index, strict=True)))


def _apply_lowering(function: Callable[..., Any], context: Context, /, *args: Any, **kwargs: Any) -> list[Tensor]:
    def wrap_argument(name: str, argument: Any) -> Any:
        if isinstance(argument, Tensor):
            return _TensorBuffer(argument, name)
        return Value(argument) if isinstance(argument, UOp) else argument

    schema = get_schema(context.node.target)  # type: ignore[arg-type]
    token = _CONTEXT.set(context)
    try:
        with activate_trace(Trace()):
            pairs = zip(schema.arguments, (*args, *kwargs.values()), strict=True)
            arguments = [
                pytree.tree_map(functools.partial(wrap_argument, formal.name), actual) for formal, actual in pairs
            ]
            results = function(*arguments[: len(args)], **dict(zip(kwargs, arguments[len(args) :], strict=True)))
        if results is NotImplemented:
            raise Unsupported("the custom lowering returned NotImplemented for these arguments")
        return _validate_results(list(iterate_leaves(results)), context)
    except KernelError as error:
        if any(extent.op is not Op.CONST for operand in context.operands for extent in operand.shape):
            raise Unsupported(f"the custom lowering is not valid for all symbolic sizes: {error}") from None
        raise
    finally:
        _CONTEXT.reset(token)


def _validate_results(results: list[Any], context: Context) -> list[Tensor]:
    if len(results) != len(context.results) or not all(isinstance(result, _TensorBuffer) for result in results):
        raise KernelError(f"a lowering must return a `compute`d tensor for each of {len(context.results)} results")
    for result, layout in zip(results, context.results, strict=True):
        if layout is not None and result.extents != layout.shape:
            actual_shape, expected_shape = (
                ", ".join(map(ir.format_index, shape)) for shape in (result.extents, layout.shape)
            )
            raise KernelError(
                f"the lowering returns shape ({actual_shape}), but the operator's fake returns ({expected_shape})"
            )
    return [result.tensor for result in results]
