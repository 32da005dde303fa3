"""The rewrite behind `Schedule.outline`, which turns each statement of a kernel into a kernel of its own.

A statement inside the tile loops takes the position of its tile as SIZE parameters, so the target's heuristic schedules
it like any other kernel with symbolic sizes.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from .. import ir
from ..analysis.collisions import find_colliding_axes
from ..analysis.statements import find_loaded_arrays, split_statements
from ..ir import ONE, TRUE, ZERO, Op, UOp, get_size_hint, monoids
from ..ir.dtype import INDEX
from ..ir.index import ceil_div, compute_bound, split_linear_term
from ..ir.uop import COMBINING_OPS, RANGED_OPS
from .kinds import AxisKind, IllegalSchedule
from .legality import check_independent_extent, format_axes
from .state import ScheduleState

MIN_TRIMMED_EXTENT = 32  # A shorter loop, such as a convolution's window, is faster with a constant extent and a mask.


class Part(NamedTuple):
    kernel: UOp
    step_count: int  # How many of the serial tile loops enclose it.


@dataclass
class OutlinedKernel:
    tasks: list[UOp] = field(default_factory=list)  # The parallel tile loops.
    steps: list[UOp] = field(default_factory=list)  # The tile loops that one task runs in order.
    sizes: dict[UOp, UOp] = field(default_factory=dict)  # The SIZE parameters of `parts`, as functions of those loops.
    before: list[UOp] = field(default_factory=list)  # The kernels that precede the tile loops.
    parts: list[Part] = field(default_factory=list)  # The body of a task, in program order.
    after: list[UOp] = field(default_factory=list)
    tile_arrays: dict[UOp, UOp] = field(default_factory=dict)  # The lengths of the buffers that are local to a task.
    temporaries: dict[UOp, UOp] = field(default_factory=dict)  # The lengths of those that all tasks share.

    def get_full_tile_size(self, size: UOp) -> UOp:
        """Return the value that a part's `size` has in a full tile."""
        return ir.replace_nodes(size, {name: compute_bound(value, upper=True) for name, value in self.sizes.items()})


def outline_statements(state: ScheduleState, at: str | None, partition: str | None, count: int) -> OutlinedKernel:
    names = state.order[: state.order.index(state.get_axis(at).arg) + 1] if at else ()
    loops = [state.axes[name] for name in names if name in state.axes]
    if loops and not state.machine.supports_tile_fusion:
        raise IllegalSchedule("this target cannot run outlined statements in a loop: pass at=None")
    for name, kind in state.kinds.items():
        if kind is not AxisKind.PARALLEL or name not in names:
            raise IllegalSchedule(f"the heuristic schedules the loops inside {at}, but {name} is already {kind}")
    if (partition or count > 1) and (partition not in names or partition in state.kinds):
        raise IllegalSchedule(f"partition must be a serial loop that is not inside {at}, got {partition!r}")
    if not find_loaded_arrays(state.sink).isdisjoint(store.array for store in state.sink.src):
        raise IllegalSchedule("the statements of a kernel that updates a buffer in place must share their loops")
    partitioned = state.get_axis(partition) if partition and count > 1 else None
    return _Outliner(state, loops, partitioned, count).outline_kernel()


class _Outliner:
    """A depth is a number of enclosing tile loops. The parallel ones are entered together."""

    def __init__(self, state: ScheduleState, loops: list[UOp], partitioned: UOp | None, partition_count: int) -> None:
        self.sinks, self.stages = split_statements(state.sink)
        self.loops, self.partitioned = loops, partitioned
        self.task_depth = sum(axis.arg in state.kinds for axis in loops)
        self.result = OutlinedKernel(loops[: self.task_depth], loops[self.task_depth :])
        self.partition_axis = ir.axis("partition", partition_count)
        self.parameters: dict[UOp, UOp] = {}  # The SIZE that replaces each function of the tile loops.
        self.partitioned_sums: set[UOp] = set()
        # For each depth, the statements before and after the next loop.
        self.early: list[list[UOp]] = [[] for _ in range(len(loops) + 1)]
        self.late: list[list[UOp]] = [[] for _ in range(len(loops) + 1)]
        for axis in loops:
            check_independent_extent(axis)
            self._add_parameter(axis, get_size_hint(axis) // 2)
        for array, stage in self.stages.items():
            if inner_axes := stage.free.difference(loops):
                raise IllegalSchedule(f"a stage depends on {format_axes(inner_axes)}, which is inside the statements")
            (self.result.tile_arrays if stage.free else self.result.temporaries)[array] = stage.src[0]

    def outline_kernel(self) -> OutlinedKernel:
        late_arrays: set[UOp] = set()  # Each is complete only after the loops inside its own depth.
        for sink in self.sinks:
            nodes, arrays = ir.toposort(sink), [store.array for store in sink.src]
            depth = max(self._get_depth(nodes), *map(self._get_array_depth, nodes))
            late_inputs = late_arrays & find_loaded_arrays(sink)
            if any(self._get_array_depth(array) < depth for array in late_inputs):
                raise IllegalSchedule("a statement in a tile loop reads an array that later iterations still write")
            escaping = [array for array in arrays if late_inputs or self._get_array_depth(array) < depth]
            if escaping and depth and self.partitioned is not None and depth <= self.loops.index(self.partitioned):
                raise IllegalSchedule(f"each partition of {self.partitioned.arg} would repeat a statement outside it")
            late_arrays.update(escaping)
            kernel = self._build_part(sink, depth) if depth else self._sum_partitions(sink)
            (self.late if late_inputs else self.early)[depth].append(kernel)

        result, depths = self.result, range(1, len(self.loops) + 1)
        bodies = [*((self.early[depth], depth) for depth in depths), *((self.late[n], n) for n in reversed(depths))]
        result.parts = [Part(kernel, depth - self.task_depth) for body, depth in bodies for kernel in body]
        result.before, result.after = self.early[0], self.late[0]
        values = self._partition_loop() if self.partitioned is not None else {}
        result.sizes = {size: ir.replace_nodes(value, values) for value, size in self.parameters.items()}
        return result

    def _partition_loop(self) -> dict[UOp, UOp]:
        """Distribute the partitioned loop cyclically, which balances triangular masks, and return its new value."""
        assert self.partitioned is not None
        loop, partition, steps = self.partitioned, self.partition_axis, self.result.steps
        step = ir.axis(loop.arg, ceil_div(loop.extent - partition, partition.extent))
        self.result.tasks.append(partition)
        steps[steps.index(loop)] = step
        return {loop: step * partition.extent + partition}

    def _get_depth(self, nodes: Collection[UOp]) -> int:
        depths = (max(depth, self.task_depth) for depth, axis in enumerate(self.loops, 1) if axis in nodes)
        return max(depths, default=0)

    def _get_array_depth(self, array: UOp) -> int:
        return self._get_depth(self.stages[array].free) if array in self.stages else 0

    def _add_parameter(self, value: UOp, hint: int) -> UOp:
        return self.parameters.setdefault(value, ir.size(f"tile{len(self.parameters)}", hint, value.low, value.high))

    def _build_part(self, sink: UOp, depth: int) -> UOp:
        sums = {store.array: total for store in sink.src if (total := self._find_accumulated_sum(store)) is not None}
        for store in sink.src:
            self._check_store(store, sums.get(store.array), depth)
        stores = _trim_masked_loops(sink, set(self.loops), sums).src
        sink = ir.sink(self._accumulate(store, sums[store.array]) if store.array in sums else store for store in stores)
        for node in ir.toposort(sink):
            if node.op is Op.CAST and self._is_tile_scalar(node):
                self._add_parameter(node, get_size_hint(node))
            elif node.op is Op.RANGE and self._is_tile_scalar(node.extent):
                self._add_parameter(node.extent, get_size_hint(compute_bound(node.extent, upper=True)))
        return ir.reindex_axes(sink, self.parameters, dict.fromkeys(self.loops, ()))

    def _is_tile_scalar(self, value: UOp) -> bool:
        """Return whether `value` is an index that varies only with the tile, and needs no statement's result."""

        def is_available(node: UOp) -> bool:
            is_input = node.op is Op.BUFFER and node not in self.stages
            return node.dtype is INDEX or node.op is Op.LOAD or node is TRUE or is_input

        varies_with_tile = value.dtype is INDEX and frozenset() < value.free <= set(self.loops)
        return varies_with_tile and all(map(is_available, ir.toposort(value)))

    def _find_accumulated_sum(self, store: UOp) -> UOp | None:
        """Return the sum over a tile loop that `store` writes to a stage, or None."""
        if store.array not in self.stages or store.values[0].op is not Op.PICK:
            return None
        (total,) = store.values[0].src
        is_sum = total.op is Op.REDUCE and total.arg in (monoids.SUM, monoids.DOT)
        return total if is_sum and self._get_depth(total.ranges) else None

    def _check_store(self, store: UOp, total: UOp | None, depth: int) -> None:
        """Check that `store` and its accumulated sum `total` visit each tile of its array once."""
        if any(node is not total and self._get_depth(node.ranges) for node in ir.find_nodes(store, *COMBINING_OPS)):
            raise IllegalSchedule("a reduction over a tile loop must be a sum that is staged outside that loop")
        axes = (*store.ranges, *(() if total is None else total.ranges))
        expected_loops = self.loops[self._get_array_depth(store.array) : depth]
        if sorted((axis for axis in axes if axis in self.loops), key=self.loops.index) != expected_loops:
            raise IllegalSchedule(f"a statement must iterate over all or none of {format_axes(expected_loops)}")
        if store.arg is not None or find_colliding_axes(store):
            raise IllegalSchedule("a scatter cannot be outlined inside a loop")

    def _accumulate(self, store: UOp, total: UOp) -> UOp:
        """Return `store` as an update of its array, which is cleared first. Each partition has its own copy."""
        array, index, length = store.array, store.index, self.stages[store.array].src[0]
        if self.partitioned in total.ranges:
            index += self._add_parameter(self.partition_axis, 0) * length
            self.result.temporaries[array] = length = length * self.partition_axis.extent
            self.partitioned_sums.add(array)
        element = ir.axis("element", length)
        clear = ir.sink([ir.store(array, element, ir.const(0, array.dtype), [element])])
        self.early[self._get_array_depth(array)].append(clear)
        return ir.store(array, index, ir.load(array, index, store.mask) + store.values[0], store.ranges, store.mask)

    def _sum_partitions(self, sink: UOp) -> UOp:
        """Return `sink` with each load of a partitioned accumulator replaced by the sum of its copies."""

        def rebuild_node(node: UOp, src: tuple[UOp, ...]) -> UOp:
            if node.op is not Op.LOAD or node.array not in self.partitioned_sums:
                return node.with_src(src)
            length, count = self.stages[node.array].src[0], self.partition_axis.extent.arg
            first, *others = (ir.load(node.array, src[1] + length * number, src[2]) for number in range(count))
            return sum(others, first)

        return ir.transform_graph(sink, rebuild_node)


def _trim_masked_loops(sink: UOp, loops: set[UOp], accumulators: Collection[UOp]) -> UOp:
    """Turn the masks that bound an axis of `sink` by a function of the tile `loops` into loop bounds."""
    for name in [axis.arg for axis in ir.find_nodes(sink, Op.RANGE) if axis not in loops]:
        nodes = ir.toposort(sink)
        if (axis := next((node for node in nodes if node.op is Op.RANGE and node.arg == name), None)) is None:
            continue  # Trimming another axis has emptied its loop nest.
        masks = []
        for binder in (node for node in nodes if node.op in RANGED_OPS and axis in node.ranges):
            adds_zero = binder.op is Op.STORE and binder.array in accumulators  # Where its sum is masked out.
            masks.append(binder.values[0].src[0].mask if adds_zero else binder.mask)
        start, end, conditions = ZERO, axis.extent, []
        for condition in ir.split_conjuncts(masks[0]):
            if condition.op is not Op.LT or condition.src[0].dtype is not INDEX:
                continue
            coefficient, margin = split_linear_term(condition.src[1] - condition.src[0] - 1, axis)
            is_bound = coefficient in (ONE, -ONE) and margin.free <= loops
            if is_bound and all(condition in ir.split_conjuncts(mask) for mask in masks):
                start, end = (start.maximum(-margin), end) if coefficient is ONE else (start, end.minimum(margin + 1))
                conditions.append(condition)
        if conditions and get_size_hint(compute_bound(axis.extent, upper=True)) >= MIN_TRIMMED_EXTENT:
            trimmed = ir.axis(name, (end - start).maximum(0))
            unmasked = ir.replace_nodes(sink, dict.fromkeys(conditions, TRUE))
            sink = ir.reindex_axes(unmasked, {axis: start + trimmed}, {axis: (trimmed,)})
    return sink
