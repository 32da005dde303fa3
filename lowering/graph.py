"""Lower each operator of an aten graph with its rule, and emit an ATen call for each operator without one."""

from __future__ import annotations

import functools
import operator
import struct
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, cast

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from uopc.codegen import ir
from uopc.codegen.ir import ONE, ZERO, DType, UOp, get_size_hint
from uopc.codegen.ir.dtype import BOOL, FLOAT64, INT64
from uopc.codegen.ir.index import compute_offset

from . import aliasing, rules  # noqa: F401  Importing `rules` fills the registry.
from .compat.operators import OpOverload, call_auto_functionalized, get_schema
from .compat.symbolic import get_expression
from .compat.tensors import get_storage_id, is_dense_tensor
from .context import Context
from .dtypes import FROM_TORCH, convert_value
from .kernels import StepBuilder, is_cheap, is_too_large
from .plan import (
    INT4_VALUES,
    IS_FROZEN,
    MAY_ROUND,
    Call,
    Origin,
    Plan,
    SizeSource,
    Storage,
    Value,
    View,
    iterate_leaves,
)
from .registry import RULES
from .settings import Settings
from .size_classes import SIZE_CLASSES_KEY
from .sizes import SizeTable
from .tensor import Layout, Tensor, Unsupported, create_axes, format_value
from .updates import InPlaceUpdates, get_in_place_overload, get_mutated_base

# For each node, the dimension orders of its leading results, outermost in memory first.
type Orders = Mapping[Node, Sequence[Sequence[int]]]

aten = torch.ops.aten
MAX_INLINE_DEPTH = 40  # Limit on nested inlined operators, which bounds the Python stack depth.


class LoweringError(RuntimeError):
    """Raised when a rule fails with an exception other than `Unsupported`."""


def lower_graph(
    module: GraphModule,
    settings: Settings,
    library_calls: Mapping[Node, str],
    orders: Orders,
    trusted_strides: bool = True,
) -> Plan:
    """Return a plan with one kernel per tensor that may need memory.

    The `library_calls`, each with its reason, and devices without a target use ATen. A result is stored in the
    dimension order that `orders` assigns to it, or else in eager's.
    """
    return GraphLowering(module, settings, library_calls, orders).build_plan(trusted_strides)


class GraphLowering:
    def __init__(
        self, module: GraphModule, settings: Settings, library_calls: Mapping[Node, str], orders: Orders
    ) -> None:
        self.module, self.settings, self.targets = module, settings, settings.targets
        self.library_calls, self.orders = library_calls, orders
        self.steps, self.sizes = StepBuilder(), SizeTable(module.meta.get(SIZE_CLASSES_KEY, {}))
        self.may_round: Collection[str] = module.meta.get(MAY_ROUND, ())
        self.position = {node: index for index, node in enumerate(module.graph.nodes)}
        self.lowered: dict[Node, Any] = {}  # Each value is a Tensor, a list of Tensors or an index.
        self.values: dict[Node, Value] = {}  # The nodes that are Python objects at run time.
        self.constants: dict[Value, Any] = {}
        self.materialized_nodes = aliasing.find_visible_nodes(module.graph)
        self._layout_copies: dict[tuple[Node, Layout], Storage] = {}  # For ATen calls that need another layout.
        self._convolution_inputs = self._find_convolution_inputs()
        self.updates = InPlaceUpdates(module.graph, self.position, self.lowered, self.steps)
        self._lazy_nodes: dict[Node, None] = {}

    def build_plan(self, trusted_strides: bool) -> Plan:
        graph = self.module.graph
        inputs = {
            node: Value(node.name, IS_FROZEN in node.meta, node.meta.get(IS_FROZEN) == INT4_VALUES)
            for node in graph.find_nodes(op="placeholder")
        }
        self.sizes.register_sizes([(value, node.meta.get("val")) for node, value in inputs.items()])
        for node, value in inputs.items():
            self._bind_runtime_value(node, value, trusted_strides)
        for node in graph.nodes:
            try:
                if node.op == "get_attr":
                    self._lower_constant(node)
                elif node.op not in ("placeholder", "output"):
                    self._lower_operator(node)
            except Exception as error:
                raise LoweringError(f"{node.format_node()}: {type(error).__name__}: {error}") from error
        outputs = map_arg(graph.output_node().args[0], self._get_call_argument)
        contents = {t.storage: node.name for node, t in self.lowered.items() if isinstance(t, Tensor) and t.storage}
        steps = tuple(self.steps.steps)
        return Plan(tuple(inputs.values()), steps, outputs, self.sizes.sources, self.constants, contents)

    def wrap_storage(self, storage: Storage) -> Tensor:
        layout = Layout(storage.shape, storage.strides, storage.dtype, storage.device)
        return Tensor(layout, lambda index: ZERO).bind_storage(storage)

    def record_overwrite(self, node: Node, changes: bool) -> None:
        if changes:
            self._materialize_live_tensors(node)
        self.updates.record_update(node, aliasing.get_input_node(node))

    def inline_subgraph(self, module: GraphModule, arguments: Sequence[Any]) -> Tensor:
        for node, argument in zip(module.graph.find_nodes(op="placeholder"), arguments, strict=True):
            if isinstance(argument, UOp) and isinstance(fake := node.meta.get("val"), torch.Tensor):
                layout = self._convert_layout(fake)
                # A score stays in float32, even if torch traces a 16-bit dtype.
                compute_dtype = layout.dtype.compute_dtype
                argument = Tensor(
                    layout._replace(dtype=compute_dtype),
                    functools.partial(lambda value, _: value, argument.cast(compute_dtype)),
                )
            self.lowered[node] = argument
        self.steps.is_inlining = True
        try:
            for node in module.graph.nodes:
                if node.op == "get_attr":
                    self.lowered[node] = self._lower_scalar_constant(operator.attrgetter(str(node.target))(module))
                elif node.op == "call_function" and isinstance(fake := node.meta.get("val"), int | torch.SymInt):
                    self.lowered[node] = self.sizes.convert_size(fake)
                elif node.op == "call_function":
                    self.lowered[node] = self._apply_rule(node, is_inlined=True)[0]
        finally:
            self.steps.is_inlining = False
        result = self.lowered[next(iterate_leaves(module.graph.output_node().args))]
        if not isinstance(result, Tensor) or any(extent is not ONE for extent in result.shape):
            raise Unsupported(f"a score_mod or mask_mod must return one element, got {format_value(result)}")
        return result.view((), lambda _: (ZERO,) * result.ndim)

    def _lower_scalar_constant(self, constant: Any) -> Tensor:
        layout = self._convert_layout(constant)
        if layout.shape:
            raise Unsupported(
                f"a score_mod or mask_mod may create only 0-D tensors, got shape {format_value(layout.shape)}"
            )
        return Tensor(layout, lambda _: ir.const(constant.item(), layout.dtype.compute_dtype))

    def _find_convolution_inputs(self) -> set[Node]:
        """Return the inputs of convolutions, before any padding or upsampling. Each element is read many times."""
        inputs = set()
        for convolution in self.module.graph.find_nodes(op="call_function", target=aten.convolution.default):
            node = aliasing.get_input_node(convolution)
            if self._is_reordered_call(convolution) and node not in self.orders:
                continue  # The call reads a copy.
            while aliasing.is_view(node) or node.target in (aten.constant_pad_nd.default, aten._unsafe_index.Tensor):
                node = aliasing.get_input_node(node)
            inputs.add(node)
        return inputs

    def _is_reordered_call(self, node: Node) -> bool:
        return node in self.library_calls and node in self.orders

    def _lower_constant(self, node: Node) -> None:
        value = Value(node.name)
        self.constants[value] = constant = operator.attrgetter(str(node.target))(self.module)
        node.meta.setdefault("val", constant)
        self._bind_runtime_value(node, value, trusted=False)

    def _lower_operator(self, node: Node) -> None:
        fake = node.meta.get("val")
        if isinstance(fake, int | torch.SymInt) and not isinstance(fake, bool):
            if not node.is_impure() and (index := self.sizes.try_convert_size(fake)) is not None:
                self.lowered[node] = index
                return
        elif node in self.updates:
            self.lowered[node] = self.lowered[cast(Node, get_mutated_base(node))]
            return
        elif node.target is operator.getitem and isinstance(
            parts := self.lowered.get(aliasing.get_input_node(node)), list
        ):
            self._record_result(node, parts[cast(int, node.args[1])], [])
            return
        try:
            if aliasing.is_write_back(node):
                self._lower_write_back(node)
            else:
                self._record_result(node, *self._apply_rule(node))
        except Unsupported as reason:
            if (empty_results := self._build_empty_results(node)) is None:
                self._emit_fallback(node, str(reason))
            else:
                self._record_result(node, empty_results if isinstance(fake, list | tuple) else empty_results[0], [])

    def _build_empty_results(self, node: Node) -> list[Tensor] | None:
        """Return the results of `node` if it is a pure ATen operator with only empty results, which needs no call."""
        target, fakes = node.target, list(iterate_leaves(node.meta.get("val")))
        if not isinstance(target, OpOverload) or target.namespace != "aten" or node.is_impure():
            return None
        if aliasing.is_view(node) or aliasing.is_mutation(node) or not fakes:
            return None
        try:
            layouts = [self._convert_layout(fake) for fake in fakes]
        except Unsupported:
            return None
        is_empty = all(ZERO in layout.shape for layout in layouts)
        return [Tensor(layout, lambda index: ZERO) for layout in layouts] if is_empty else None

    def _apply_rule(self, node: Node, is_inlined: bool = False) -> tuple[Any, list[Tensor]]:
        """Apply the rule of `node`, and return its tensor or tensors with the operands that they read."""
        if node.target not in RULES or aliasing.is_mutation(node):
            raise Unsupported("no lowering rule is registered for this operator")
        if node in self.library_calls:
            raise Unsupported(self.library_calls[node])
        fakes = node.meta.get("val")
        results = [None if fake is None else self._convert_layout(fake) for fake in iterate_leaves(fakes)]
        if is_inlined:
            results = [layout and layout._replace(dtype=layout.dtype.compute_dtype) for layout in results]
        if not any(results):
            raise Unsupported("a rule requires at least 1 tensor result, got 0")
        for index, (layout, order) in enumerate(zip(results, self.orders.get(node, ()), strict=False)):
            results[index] = layout and layout.reorder_dims(order)
        if node in self.materialized_nodes and aliasing.is_view(node):
            # If the offset is data-dependent, this raises, and ATen creates the view.
            for fake in iterate_leaves(fakes):
                self._compute_view_offset(fake, aliasing.get_input_node(node))
        context = Context(self, node, _get_origin(node), [], results)
        args, kwargs = map_arg(_fill_default_arguments(node), functools.partial(self._get_rule_argument, context))
        if aliasing.is_view(node) and any(operand.depth > 2 * MAX_INLINE_DEPTH for operand in context.operands):
            raise Unsupported(
                f"the view's input is nested {max(operand.depth for operand in context.operands)} views and operators "
                f"deep, and the limit is {2 * MAX_INLINE_DEPTH}"
            )
        produced = RULES[node.target](context, *args, **kwargs)
        tensors = [self._conform_result(context, *pair) for pair in zip(iterate_leaves(produced), results, strict=True)]
        return _unflatten_like(fakes, iter(tensors)), context.operands

    def _conform_result(self, context: Context, tensor: Tensor | None, layout: Layout | None) -> Tensor | None:
        """Return `tensor` with eager's dtype and strides. Unless the operator is a view, it aliases no other tensor."""
        if tensor is None or layout is None:
            if layout is not None and ZERO not in layout.shape:
                raise Unsupported(f"the rule does not compute the result of shape {format_value(layout.shape)}")
            return layout and Tensor(layout, lambda index: ZERO)
        if aliasing.is_view(context.node) or context.node in self.updates:
            return tensor
        storage = tensor.storage
        is_new = storage is not None and all(tensor is not operand.base for operand in context.operands)
        if storage and is_new and tensor.dtype is layout.dtype and _has_same_layout(storage, layout):
            context.operands.append(tensor)  # Prevents another result from aliasing it.
            return tensor
        result = Tensor(layout, lambda index: convert_value(tensor[index], layout.dtype))
        result.origins = tuple(dict.fromkeys((*tensor.base.origins, context.origin)))
        result.depth = tensor.depth + 1
        return result

    def _record_result(self, node: Node, result: Any, operands: list[Tensor]) -> None:
        """Record `result` for `node`, and materialize it or its `operands` where recomputing them would cost more."""
        self.lowered[node] = result
        if not isinstance(result, Tensor):
            return
        for operand in operands:
            is_broadcast = 2 * get_size_hint(operand.base.numel) <= get_size_hint(result.numel)
            if (
                not operand.is_materialized
                and is_broadcast
                and not aliasing.is_view(node)
                and not is_cheap(operand.base)
            ):
                self.steps.materialize_tensor(operand)
        if result.is_materialized or result.base is not result:
            return
        is_shared = len(aliasing.find_readers(node)) > 1
        is_nested = any(not operand.is_materialized for operand in operands)
        is_large = result.depth > MAX_INLINE_DEPTH or (is_nested and is_too_large(result))
        if (
            node in self.materialized_nodes
            or node in self._convolution_inputs
            or is_large
            or (is_shared and not is_cheap(result))
        ):
            self.steps.materialize_tensor(result)
        else:
            self._lazy_nodes[node] = None

    def _lower_write_back(self, node: Node) -> None:
        target, source = (self.lowered.get(argument) for argument in node.args[:2])  # type: ignore[arg-type]
        if not isinstance(target, Tensor) or not isinstance(source, Tensor) or target.device != source.device:
            raise Unsupported("copy_ requires dense source and destination tensors on the same supported device")
        storage = self.steps.materialize_tensor(target)
        if not storage.has_known_strides:
            raise Unsupported("copy_ requires a destination whose strides are known at compile time")
        if source.shape != target.shape:
            raise Unsupported(
                f"copy_ requires equal shapes, got source {format_value(source)} and destination {format_value(target)}"
            )
        index = create_axes(target.shape)
        if source.base.storage is not storage or source[index] is not target[index]:
            self._materialize_live_tensors(node)
            if source.base.storage is not None and source.base.storage.alias_set == storage.alias_set:
                source = Tensor(self._convert_layout(aliasing.get_input_node(node, 1).meta["val"]), source.__getitem__)
                source.origins = (_get_origin(node),)
                self.steps.materialize_tensor(source)
            converted = Tensor(target.layout, lambda index: convert_value(source[index], target.dtype), source)
            self.steps.emit_copy(converted, storage, [_get_origin(node)])
        self.lowered[node], self.values[node] = target, self.values[aliasing.get_input_node(node)]

    def _materialize_live_tensors(self, node: Node) -> None:
        """Materialize each lazy tensor that is live at `node`, since it may read memory that `node` overwrites."""
        for lazy in list(self._lazy_nodes):
            tensor = self.lowered[lazy]
            is_live = any(self.position[user] >= self.position[node] for user in aliasing.find_readers(lazy))
            if is_live and not tensor.is_materialized:
                self.steps.materialize_tensor(tensor)
        self._lazy_nodes.clear()

    def _emit_fallback(self, node: Node, reason: str) -> None:
        overwritable = self.updates.find_overwritable_operands(node).items()
        overwritten = {
            result: old for result, old in overwritable if self._has_traced_layout(aliasing.get_base_node(old))
        }
        if aliasing.is_mutation(node) or overwritten:
            self._materialize_live_tensors(node)
        order = self.orders[node][0] if self._is_reordered_call(node) else None
        args, kwargs = map_arg((node.args, node.kwargs), functools.partial(self._get_call_argument, order=order))
        origin = _get_origin(node)
        if "c10d" in getattr(node.target, "namespace", "") or origin.operator == "with_effects":
            self.updates.escaped_storages.update(
                leaf.storage for leaf in iterate_leaves(args, kwargs) if isinstance(leaf, View)
            )
        fake = node.meta.get("val")
        takes_tensors = any(isinstance(source.meta.get("val"), torch.Tensor) for source in node.all_input_nodes)
        returns_tensors = any(isinstance(part, torch.Tensor) for part in iterate_leaves(fake))
        is_tensor_computation = (
            (takes_tensors or returns_tensors) and not aliasing.is_view(node) and node.target is not operator.getitem
        )
        is_barrier = aliasing.is_mutation(node) or (fake is None and node.target is not operator.getitem)
        value = Value(node.name)
        function: Callable[..., Any] = node.target  # type: ignore[assignment]
        if node in overwritten:
            function = cast(OpOverload, get_in_place_overload(node.target))
        elif overwritten:
            bases = enumerate(cast(list[Node], node.kwargs["_all_bases"]))
            copied = [index for index, base in bases if base not in overwritten.values()]
            function, args = call_auto_functionalized, (args[0], copied)
        is_barrier = is_barrier or bool(overwritten)
        self.steps.steps.append(
            Call(value, function, args, kwargs, origin, reason if is_tensor_computation else None, is_barrier)
        )
        for result, old in overwritten.items():
            self.updates.record_update(result, old)
        if node in overwritten:
            self.lowered[node] = self.lowered[overwritten[node]]
        else:
            self.sizes.register_sizes([(value, fake)])
            self._bind_runtime_value(node, value, trusted=False, order=order)

    def _bind_runtime_value(self, node: Node, value: Value, trusted: bool, order: Sequence[int] | None = None) -> None:
        """Bind `node` to the run-time `value`, and give it a storage if it is a tensor that kernels can read.

        `order` is the dimension order of `value`, if that may not be eager's.
        """
        self.values[node] = value
        fake: Any = node.meta.get("val")
        try:
            layout = self._convert_layout(fake)
        except Unsupported:
            return
        if order and not _has_same_layout(layout, layout.reorder_dims(order)):
            layout = layout.reorder_dims(order)
            del self.values[node]  # Other calls get a copy in eager's order.
        memory = f"@{get_storage_id(fake)}"
        if aliasing.is_view(node) and isinstance(base := self.lowered.get(aliasing.get_input_node(node)), Tensor):
            memory = self.steps.materialize_tensor(base).alias_set
        self.lowered[node] = self.wrap_storage(
            self.steps.create_storage(layout, value, memory, has_known_strides=trusted)
        )

    def _convert_layout(self, fake: Any) -> Layout:
        if not is_dense_tensor(fake):
            raise Unsupported(
                f"expected a dense, strided tensor without a subclass, got a value of type {type(fake).__name__}"
            )
        if fake.dtype not in FROM_TORCH:
            raise Unsupported(f"kernels do not support dtype {fake.dtype}")
        if fake.device not in self.targets:
            raise Unsupported(f"no code generation target supports device {fake.device}")
        shape, strides = (tuple(map(self.sizes.convert_size, numbers)) for numbers in (fake.shape, fake.stride()))
        return Layout(shape, strides, FROM_TORCH[fake.dtype], fake.device)

    def _get_rule_argument(self, context: Context, node: Node) -> Any:
        """Return the value of `node` as an argument of a rule."""
        lowered, fake = self.lowered.get(node), node.meta.get("val")
        if isinstance(lowered, Tensor):
            if lowered.device != context.result.device:
                if lowered.ndim or lowered.device.type != "cpu":
                    raise Unsupported(
                        f"expected an operand on {context.result.device} or a 0-D CPU tensor, got "
                        f"{format_value(lowered)} on {lowered.device}"
                    )
                number = self._pass_by_value(node, lowered.dtype.compute_dtype)
                lowered = Tensor(lowered.layout._replace(device=context.result.device), lambda index: number)
            context.operands.append(lowered)
            return lowered
        if isinstance(fake, GraphModule):
            return fake
        if isinstance(fake, bool | torch.SymBool | float | torch.SymFloat):
            return self._pass_by_value(node, BOOL if isinstance(fake, bool | torch.SymBool) else FLOAT64)
        if isinstance(fake, int | torch.SymInt):
            index = self.sizes.convert_size(fake)
            return index.arg if index.op is ir.Op.CONST else index
        if node in self.lowered:
            return lowered
        self._convert_layout(fake)
        raise Unsupported(f"kernels cannot read the argument {node.name} of type {type(fake).__name__}")

    def _pass_by_value(self, node: Node, dtype: DType) -> UOp:
        """Return the Python scalar `node` as a kernel argument, passed in the 64 bits of a size parameter."""
        value = Value(f"{node.name}_bits{len(self.sizes.sources)}")
        self.steps.steps.append(
            Call(
                value,
                bitcast_float_to_int if dtype.is_float else int,
                (self._get_call_argument(node),),
                {},
                _get_origin(node),
            )
        )
        bits = self.sizes.create_size(SizeSource(value)).cast(INT64)
        return (bits.bitcast(FLOAT64) if dtype.is_float else bits).cast(dtype)

    def _compute_view_offset(self, view: torch.Tensor, base: Node) -> UOp:
        first, origin = (get_expression(fake.storage_offset()) for fake in (view, base.meta["val"]))
        return self.sizes.convert_expression(first - origin)

    def _get_call_argument(self, node: Node, order: Sequence[int] | None = None) -> Any:
        """Return `node` as an argument of a Python call.

        A tensor has eager's strides and aliasing, unless the call takes tensors of its rank in another `order`.
        """
        if order and isinstance(tensor := self.lowered.get(node), Tensor) and tensor.ndim == len(order):
            traced = self._convert_layout(node.meta["val"])
            layout = traced.reorder_dims(order)
            if not (self._has_traced_layout(node) and _has_same_layout(traced, layout)):
                return View(self._materialize_in_layout(node, layout), layout.shape, layout.strides, ZERO, "")
        if node in self.values:
            return self.values[node]
        lowered = self.lowered[node]
        if isinstance(lowered, list):
            raise NotImplementedError(f"expected one value for {node.name}, got a list of {len(lowered)} tensors")
        if not isinstance(lowered, Tensor):
            return lowered
        base = node
        while aliasing.is_view(base) and base not in self.values:
            base = aliasing.get_input_node(base)
        layout = self._convert_layout(node.meta["val"])
        offset = ZERO if base is node else self._compute_view_offset(node.meta["val"], base)
        alias = "" if base is node else node.name
        return View(self._materialize_in_traced_layout(base), layout.shape, layout.strides, offset, alias)

    def _has_traced_layout(self, node: Node) -> bool:
        if node not in self.updates:
            return node not in self.orders or node in self.values
        tensor, layout = self.lowered[node], self._convert_layout(node.meta["val"])
        index = create_axes(layout.shape)
        return bool(
            tensor.numel is tensor.base.numel and tensor.get_address(index) is compute_offset(index, layout.strides)
        )

    def _materialize_in_traced_layout(self, node: Node) -> Storage:
        if self._has_traced_layout(node):
            return self.steps.materialize_tensor(self.lowered[node])
        return self._materialize_in_layout(node, self._convert_layout(node.meta["val"]))

    def _materialize_in_layout(self, node: Node, layout: Layout) -> Storage:
        """Return the storage of `node` if it has `layout`, or else that of a copy."""
        tensor = self.lowered[node]
        if node not in self.updates and tensor.base is tensor and _has_same_layout(tensor.layout, layout):
            return self.steps.materialize_tensor(tensor)
        if (node, layout) not in self._layout_copies:
            copy = Tensor(layout, tensor.__getitem__)
            copy.origins = (*tensor.base.origins, _get_origin(node))
            self._layout_copies[node, layout] = self.steps.materialize_tensor(copy)
        return self._layout_copies[node, layout]


def _unflatten_like(fakes: Any, tensors: Iterator[Tensor | None]) -> Any:
    return [_unflatten_like(part, tensors) for part in fakes] if isinstance(fakes, list | tuple) else next(tensors)


def bitcast_float_to_int(number: Any) -> int:
    return int(struct.unpack("q", struct.pack("d", float(number)))[0])


def _has_same_layout(first: Storage | Layout, second: Layout) -> bool:
    pairs = zip(first.strides, second.strides, second.shape, strict=False)
    return first.shape == second.shape and all(a is b or extent is ONE for a, b, extent in pairs)


def _get_origin(node: Node) -> Origin:
    name = str(node.target) if isinstance(node.target, OpOverload) else getattr(node.target, "__name__", "call")
    return Origin(node.name, name, node.meta.get("stack_trace") or "")


def _fill_default_arguments(node: Node) -> tuple[list[Any], dict[str, Any]]:
    args, kwargs = list(node.args), {}
    parameters = get_schema(node.target).arguments if isinstance(node.target, OpOverload) else []
    for parameter in parameters[len(args) :]:
        value = node.kwargs.get(parameter.name, parameter.default_value)
        if parameter.kwarg_only:
            kwargs[parameter.name] = value
        else:
            args.append(value)
    return args, kwargs
