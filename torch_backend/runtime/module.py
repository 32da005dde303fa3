"""Builds the `GraphModule` that runs a plan: allocations, native calls and the remaining ATen calls."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_aggregate

from uopc.codegen import ir
from uopc.codegen.ir import Op, UOp, get_size_hint
from uopc.lowering.compat.tensors import is_dense_tensor
from uopc.lowering.dtypes import TO_TORCH
from uopc.lowering.memory import compute_storage_bytes
from uopc.lowering.plan import Call, LaunchGroup, Plan, Storage, Value, View, iterate_leaves

from ..compat.autograd import detach_view
from ..compat.tensors import is_zero_tensor, reinterpret
from .base import Runtime

_PYTHON_OPERATORS: dict[Op, Callable[..., Any]] = {
    Op.MAX: max,
    Op.MIN: min,
    Op.LT: operator.lt,
    Op.EQ: operator.eq,
    Op.NE: operator.ne,
    Op.AND: operator.and_,
    Op.OR: operator.or_,
    Op.NOT: operator.not_,
    Op.FLOORDIV: operator.floordiv,
    Op.MOD: operator.mod,
}


def build_module(plan: Plan, runtimes: Mapping[torch.device, Runtime], role: str = "inference") -> GraphModule:
    builder = _ModuleBuilder(plan, runtimes, boxed=role == "backward")
    for step in plan.steps:
        if isinstance(step, Call):
            args, kwargs = builder.emit_operands((step.args, step.kwargs))
            builder.values[step.result] = builder.graph.call_function(step.function, args, dict(kwargs))
        elif isinstance(step, LaunchGroup):
            runtime = runtimes[step.kernels[0].device]
            table = runtime.build_launch_table(step)
            tensors, sizes = tuple(map(builder.emit_tensor, table.tensors)), tuple(map(builder.emit_size, table.sizes))
            builder.graph.call_function(runtime.build_native_call(step, table), (tensors, sizes))
    builder.graph.output(builder.emit_outputs(role))
    return GraphModule({value.name: constant for value, constant in plan.constants.items()}, builder.graph)


def restore_traced_layout(
    tensor: torch.Tensor, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype
) -> torch.Tensor:
    """Return `tensor` with the traced layout, copying it if an operator or a saved-tensor hook returned another."""
    if tensor.shape != shape:
        raise RuntimeError(f"a tensor that was traced with the shape {list(shape)} has the shape {list(tensor.shape)}")
    if type(tensor) is not torch.Tensor or tensor.dtype is not dtype or tensor.is_neg() or not tensor.data_ptr():
        tensor = _materialize_tensor(tensor, dtype)
    if tensor.stride() == strides or all(
        actual == expected or extent == 1
        for actual, expected, extent in zip(tensor.stride(), strides, tensor.shape, strict=True)
    ):
        return tensor
    copy = tensor.new_empty_strided(tensor.shape, strides)
    # A dimension with stride 0 is written once.
    distinct = tuple(slice(None) if stride else slice(1) for stride in strides)
    copy[distinct] = tensor[distinct]
    return copy


def _materialize_tensor(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if is_zero_tensor(tensor):
        return torch.zeros(tensor.shape, dtype=dtype, device=tensor.device)
    tensor = tensor.to(dtype).resolve_neg()
    if not is_dense_tensor(tensor):
        tensor = tensor.clone()  # A lazy wrapper subclass returns an ordinary tensor from this.
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise RuntimeError(f"an operator that was traced with a plain result gave a {type(tensor).__name__}")
    return tensor


def create_tracked_view(base: torch.Tensor, shape: Sequence[int], strides: Sequence[int], offset: int) -> torch.Tensor:
    """Return a view that autograd tracks, so that it shares the version counter of `base`."""
    return base.as_strided(shape, strides, base.storage_offset() + offset)


class _ModuleBuilder:
    def __init__(self, plan: Plan, runtimes: Mapping[torch.device, Runtime], boxed: bool) -> None:
        self.plan, self.runtimes, self.graph = plan, runtimes, Graph()
        self.values: dict[Value, Node] = {}
        self._tensors: dict[Storage, Node] = {}
        self._views: dict[View, Node] = {}
        self._sizes: dict[UOp, Any] = {}
        if boxed:
            input_list = self.graph.placeholder("inputs")
            self.values = {
                value: self._emit_call(operator.getitem, input_list, index) for index, value in enumerate(plan.inputs)
            }
            self.graph.call_method("clear", (input_list,))
        else:
            self.values = {value: self.graph.placeholder(value.name) for value in plan.inputs}
        self.values |= {value: self.graph.get_attr(value.name) for value in plan.constants}

    def emit_operands(self, arguments: Any) -> Any:
        return map_aggregate(arguments, self._emit_operand)

    def emit_outputs(self, role: str) -> Any:
        """Emit the outputs. Those with shared storage become ATen views; the rest need no shared version counter."""
        distinct = dict.fromkeys(leaf for leaf in iterate_leaves(self.plan.outputs) if isinstance(leaf, View | Value))
        view_counts = Counter(leaf.storage for leaf in distinct if isinstance(leaf, View))
        input_values, nodes = set(self.plan.inputs), {}
        for leaf in distinct:
            is_shared = isinstance(leaf, View) and (leaf.storage.source or view_counts[leaf.storage] > 1)
            if isinstance(leaf, View) and is_shared and leaf != leaf.storage.full_view and role != "backward":
                layout = self.emit_operands((leaf.shape, leaf.strides, leaf.offset))
                node = self._emit_call(create_tracked_view, self.emit_tensor(leaf.storage), *layout)
            else:
                node = self._emit_operand(leaf)
            may_be_view = is_shared or (isinstance(leaf, Value) and leaf not in input_values)
            # Autograd refuses writes to a view that a custom function returns.
            if may_be_view and role == "forward":
                node = self._emit_call(detach_view, node)
            nodes[leaf] = node
        return map_aggregate(
            self.plan.outputs, lambda leaf: nodes[leaf] if isinstance(leaf, View | Value) else self._emit_operand(leaf)
        )

    def emit_tensor(self, storage: Storage) -> Node:
        """Return the node of `storage`, allocating it at its first use to keep its lifetime short."""
        if storage not in self._tensors:
            if storage.source is None:
                layout, dtype = self.emit_operands((storage.shape, storage.strides)), TO_TORCH[storage.dtype]
                allocate = self.runtimes[storage.device].get_allocator(get_size_hint(compute_storage_bytes(storage)))
                node = self._emit_call(allocate, *layout, dtype)
            elif storage.has_known_strides:
                node = self.values[storage.source]
            else:
                layout, dtype = self.emit_operands((storage.shape, storage.strides)), TO_TORCH[storage.dtype]
                node = self._emit_call(restore_traced_layout, self.values[storage.source], *layout, dtype)
            self._tensors[storage] = node
        return self._tensors[storage]

    def emit_size(self, size: UOp) -> Any:
        for node in ir.toposort(size, skip=self._sizes):
            self._sizes[node] = self._emit_size_node(node, [self._sizes[source] for source in node.src])
        return self._sizes[size]

    def _emit_operand(self, operand: Any) -> Any:
        if isinstance(operand, Value):
            return self.values[operand]
        if isinstance(operand, UOp):
            return self.emit_size(operand)
        if not isinstance(operand, View):
            return operand
        storage = operand.storage
        if operand == storage.full_view:
            return self.emit_tensor(storage)
        if operand not in self._views:
            layout = self.emit_operands((operand.shape, operand.strides, operand.offset))
            self._views[operand] = self._emit_call(reinterpret, self.emit_tensor(storage), *layout)
        return self._views[operand]

    def _emit_size_node(self, node: UOp, operands: list[Any]) -> Any:
        match node.op:
            case Op.CONST:
                return node.arg
            case Op.SIZE:
                value, method, arguments = self.plan.sizes[node.arg.name]
                return (
                    self.graph.call_method(method, (self.values[value], *arguments)) if method else self.values[value]
                )
            case Op.SUM:
                scaled = [
                    operand if scale == 1 else self._emit_call(operator.mul, operand, scale)
                    for operand, scale in zip(operands, node.arg, strict=False)
                ]
                return self._emit_fold(operator.add, [*scaled, node.arg[-1]] if node.arg[-1] else scaled)
            case Op.PRODUCT:
                return self._emit_fold(operator.mul, operands)
            case Op.WHERE:
                return self._emit_call(operator.getitem, (operands[2], operands[1]), operands[0])
            case Op.FLOORDIV | Op.MOD if node.src[1].low < 1:
                operands[1] = self._emit_call(max, operands[1], 1)
        return self._emit_call(_PYTHON_OPERATORS[node.op], *operands)

    def _emit_fold(self, function: Callable[..., Any], operands: list[Any]) -> Any:
        result, *rest = operands
        for operand in rest:
            result = self._emit_call(function, result, operand)
        return result

    def _emit_call(self, function: Callable[..., Any], *args: Any) -> Node:
        return self.graph.call_function(function, args)
