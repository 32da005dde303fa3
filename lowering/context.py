"""The interface through which a rule builds tensors and emits kernels."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch

from uopc.codegen import ir
from uopc.codegen.ir import TRUE, DType, ErrorCode, Monoid, Op, Operand, UOp, monoids
from uopc.codegen.ir.dtype import BOOL
from uopc.codegen.machine import Machine
from uopc.codegen.targets.base import Target

from .dtypes import convert_value
from .kernels import StepBuilder, build_store, is_cheap
from .plan import Call, Origin, Shape, Storage, Value
from .settings import Settings
from .sizes import SizeTable
from .tensor import Index, Layout, Tensor, Unsupported, compute_dense_strides, create_axes, format_value, ranges_of
from .updates import InPlaceUpdates


class ScatterElement(NamedTuple):
    """One store of a scatter: its target position, its value and its mask."""

    position: Sequence[Operand]
    value: UOp
    mask: UOp = TRUE


class Lowering(Protocol):
    """The part of the graph lowering that rules may use."""

    settings: Settings
    targets: Mapping[torch.device, Target]
    steps: StepBuilder
    sizes: SizeTable
    materialized_nodes: set[torch.fx.Node]
    may_round: Collection[str]
    updates: InPlaceUpdates

    def wrap_storage(self, storage: Storage) -> Tensor: ...

    def record_overwrite(self, node: torch.fx.Node, changes: bool) -> None: ...

    def inline_subgraph(self, module: torch.fx.GraphModule, arguments: Sequence[Any]) -> Tensor: ...


@dataclass
class Context:
    """The state for lowering one operator. `results` has eager's layout of each tensor that the operator returns."""

    graph: Lowering
    node: torch.fx.Node
    origin: Origin
    operands: list[Tensor]
    results: list[Layout | None]
    _axis_group_count: int = 0

    @property
    def result(self) -> Layout:
        return next(layout for layout in self.results if layout is not None)

    @property
    def shape(self) -> Shape:
        return self.result.shape

    @property
    def dtype(self) -> DType:
        return self.result.dtype

    @property
    def on_cpu(self) -> bool:
        """Whether to match the results of eager's CPU kernel. A choice for speed reads `machine` instead."""
        return self.result.device.type == "cpu"

    @property
    def machine(self) -> Machine:
        return self.graph.targets[self.result.device].machine

    @property
    def is_result_materialized(self) -> bool:
        """Whether the result must be stored anyway, as a graph output or an argument of an ATen call."""
        return self.node in self.graph.materialized_nodes

    def require_sizes(self, *conditions: UOp) -> None:
        """Require `conditions` on sizes, which eager also checks. If one may be false, ATen runs and
        raises its error.
        """
        if not all(map(self.graph.sizes.holds_for_examples, conditions)):
            shapes = format_value([operand.shape for operand in self.operands])
            raise Unsupported(f"eager's size check cannot be proved at compile time for the operand shapes {shapes}")

    def tensor(
        self, element: Callable[[Index], UOp], shape: Iterable[Operand] | None = None, dtype: DType | None = None
    ) -> Tensor:
        """Return a lazy tensor that is inlined into each read. `shape` and `dtype` default to the first result's.

        Each `element` is converted to `dtype`. It must contain no reduction or scan: use `compute` for those.
        """
        layout = self._infer_layout(shape, dtype)
        tensor = Tensor(layout, lambda index: convert_value(element(index), layout.dtype))
        tensor.origins = self._collect_origins()
        tensor.depth = 1 + max((operand.depth for operand in self.operands), default=0)
        return tensor

    def axes(self, shape: Iterable[Operand]) -> Index:
        """Return new reduction axes over `shape`. `ranges_of` extracts their RANGE nodes."""
        self._axis_group_count += 1
        return create_axes(map(ir.as_index, shape), f"r{self._axis_group_count}_")

    def compute(
        self,
        elements: Callable[[Index], Sequence[UOp]],
        shape: Iterable[Operand] | None = None,
        like: Shape | None = None,
        last: Callable[[Index], UOp] | None = None,
    ) -> tuple[Tensor, ...]:
        """Emit one kernel that computes a tensor of `shape` for each of `elements`, which may reduce and scan.

        Each tensor has its element's dtype and the dimension order of the strides `like`, and is stored only along the
        axes that its element depends on. `last` maps the other indices to the computed length of the last dimension.
        """
        layout = self._infer_layout(shape, None)
        index = create_axes(layout.shape)
        if last and index[-1] is not ir.ZERO:
            index = (*index[:-1], ir.axis(index[-1].arg, last(index[:-1])))
        stores: list[UOp] = []
        tensors = []
        for value in elements(index):
            stored_index = tuple(
                axis if axis in value.free or axis is ir.ZERO or not axis.extent.low else ir.ZERO for axis in index
            )
            extents = tuple(
                ir.ONE if axis is ir.ZERO else extent for axis, extent in zip(stored_index, layout.shape, strict=True)
            )
            strides = compute_dense_strides(extents, like or layout.strides)
            storage = self.graph.steps.create_storage(Layout(extents, strides, value.dtype, layout.device))
            stores.append(build_store(storage, stored_index, value, ranges_of(stored_index)))
            tensor = self.graph.wrap_storage(storage)
            tensors.append(tensor if stored_index == index else tensor.view(layout.shape, lambda i: i))
        self.emit_kernel(stores)
        return tuple(tensors)

    def emit_kernel(self, stores: Iterable[UOp]) -> None:
        self.graph.steps.emit_kernel(stores, self._collect_origins())

    def inline_subgraph(self, module: torch.fx.GraphModule, *arguments: Any) -> UOp:
        """Return the value of the scalar function `module`. Each argument is an element, or a tensor to index."""
        return self.graph.inline_subgraph(module, arguments)[()]

    def reused(self, tensor: Tensor, budget: int = 3) -> Tensor:
        """Mark `tensor` as read many times per element, which materializes it if it costs more than `budget`."""
        if not tensor.is_materialized and not self.graph.steps.is_inlining and not is_cheap(tensor.base, budget):
            self.graph.steps.materialize_tensor(tensor)
        return tensor

    def materialize_tensor(self, tensor: Tensor) -> Tensor:
        self.graph.steps.materialize_tensor(tensor)
        return tensor

    def allocate_result(self) -> Tensor:
        """Return the result as uninitialised memory."""
        return self.graph.wrap_storage(self.graph.steps.create_storage(self.result))

    def emit_call(
        self, function: Callable[..., Any], args: tuple[Any, ...], layout: Layout, reason: str | None
    ) -> Tensor:
        """Emit a call of the Python `function` on scalars and views, for work that no kernel can do.
        Return its result.
        """
        value = Value(f"{self.node.name}_{function.__name__}")
        self.graph.steps.steps.append(Call(value, function, args, {}, self.origin, reason))
        return self.graph.wrap_storage(self.graph.steps.create_storage(layout, value))

    def can_update_in_place(self, base: Tensor) -> bool:
        """Return whether `scatter` would update `base` without a copy."""
        return self.graph.updates.can_update_in_place(self.node, base, self.operands)

    def scatter(
        self,
        base: Tensor,
        shape: Iterable[Operand],
        patch: Callable[[Index], ScatterElement],
        combine: Monoid | None = None,
    ) -> Tensor:
        """Return a copy of `base` with `patch(index)` stored, or accumulated by `combine`, for each index of `shape`.

        Each axis must either be a coordinate on its own (times a stride, plus an offset), or affect the position only
        through loaded data. On a CPU, colliding stores are applied in order. The copy is elided if the old values are
        dead.
        """
        steps, index = self.graph.steps, create_axes(map(ir.as_index, shape))
        if self.can_update_in_place(base):
            position, value, _ = patch(index)
            # An earlier update stored it.
            is_already_stored = not combine and convert_value(value, base.dtype) is base[position]
            self.graph.record_overwrite(self.node, changes=not is_already_stored)
            if is_already_stored:
                return base
            target = base
        else:
            target = self.graph.wrap_storage(steps.create_storage(self._infer_layout(base.shape, base.dtype)))
            steps.emit_copy(base, steps.materialize_tensor(target), [self.origin])
        storage = steps.materialize_tensor(target)
        position, value, mask = patch(index)
        if ir.ZERO not in base.shape:
            value, address = convert_value(value, base.dtype), target.get_address(position)
            store = build_store(storage, address, value, ranges_of(index), mask=mask, combine=combine)
            if storage.source is not None and self.machine.survives_failed_checks:
                self._emit_early_checks(store)
            steps.emit_kernel([store], self._collect_origins(), updates=[storage])
        return target

    def assemble_result(self, parts: Iterable[tuple[Sequence[Operand], Tensor]]) -> Tensor:
        """Return the result assembled from `parts` that tile it, each paired with the position of its first element."""
        storage = self.graph.steps.create_storage(self.result)
        for start, part in parts:
            index = create_axes(part.shape)
            position = tuple(axis + offset for axis, offset in zip(index, start, strict=True))
            store = build_store(storage, position, convert_value(part[index], self.dtype), ranges_of(index))
            self.graph.steps.emit_kernel([store], (*part.base.origins, self.origin))
        return self.graph.wrap_storage(storage)

    def _emit_early_checks(self, store: UOp) -> None:
        """Emit the checks of `store` as separate kernels, so that an error is reported before an input is mutated."""
        for check in ir.find_nodes(store, Op.CHECK):
            (failed,) = ir.reduce(monoids.ANY, [check.src[1]], store.ranges)
            flag = self.graph.steps.create_storage(Layout((), (), BOOL, self.result.device))
            reported = ir.check(failed, failed, ErrorCode(check.arg))
            self.graph.steps.emit_kernel([build_store(flag, (), reported, ())], [self.origin], is_effect=True)

    def _collect_origins(self) -> tuple[Origin, ...]:
        return tuple(dict.fromkeys((*(o for operand in self.operands for o in operand.base.origins), self.origin)))

    def _infer_layout(self, shape: Iterable[Operand] | None, dtype: DType | None) -> Layout:
        result = self.result
        shape = result.shape if shape is None else tuple(map(ir.as_index, shape))
        like = next((layout for layout in self.results if layout and layout.shape == shape), None)
        like = like or next((operand.layout for operand in self.operands if operand.ndim == len(shape)), None)
        return Layout(shape, compute_dense_strides(shape, like and like.strides), dtype or result.dtype, result.device)
