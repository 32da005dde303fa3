"""The heuristic for a kernel with stages: it tiles the outputs, and computes each stage inside the tile loops.

A stage then stays in one core's cache. Neighbouring tiles recompute their halos, so the tiling is chosen by estimated
time, and the partitioner uses the same estimate to choose the kernels that it composes.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from .. import ir
from ..analysis.cost_model import estimate_traffic_cycles
from ..analysis.kernel import KernelAnalysis, estimate_op_cost, estimate_point_count, get_stride_hint, is_contiguous
from ..analysis.regions import (
    Coordinates,
    Interval,
    Region,
    find_tileable_axes,
    infer_coordinates,
    infer_region,
    sort_axes_by_stride,
)
from ..analysis.statements import split_statements
from ..ir import ONE, TRUE, ZERO, Op, UOp, get_size_hint
from ..ir.index import ceil_div
from ..machine import Machine
from .kinds import IllegalSchedule
from .primitives import Schedule

MIN_CONTIGUOUS_TILE_LENGTH = 32  # Shorter tiles along a contiguous axis do not fill the vectors.
EDGE_ROWS = 2  # Rows of a matmul that the tail wastes in each tile.
ACCUMULATED_ROWS = 64  # With fewer rows per tile, accumulators are read and written too often.
PANEL_COLUMNS = 256  # The operands and accumulators of this many columns fit in a core's private cache.
MAX_ACCUMULATOR_WIDTH = 256  # Per row or column. Wider accumulators cost more traffic than the stages do.
MIN_TASKS_PER_WORKER = 4  # With fewer, the rows of a task are partitioned so that the workers get equal shares.


class GroupTiling(NamedTuple):
    lengths: Mapping[UOp, int]  # The tile's length along each tiled axis of the outputs, outermost first.
    saved_cycles: float  # Summed over all workers.


def schedule_tiled_fusion(kernel: UOp, machine: Machine) -> Schedule:
    """Return the outlined schedule of `kernel`. Without a profitable tiling, each stage is computed in full."""
    sinks, stages = split_statements(kernel)
    group, schedule = FusionGroup(sinks, stages, machine), Schedule.of(kernel, machine)
    if machine.supports_tile_fusion and (tiling := group.find_row_block_tiling() or group.find_independent_tiling()):
        with contextlib.suppress(IllegalSchedule):
            return group.apply_tiling(schedule, tiling, {array: stage.arg for array, stage in stages.items()})
    return schedule.outline(None)


class FusionGroup:
    """The kernels `sinks`, producers first, which pass the buffers `intermediates` among them."""

    def __init__(self, sinks: Sequence[UOp], intermediates: Collection[UOp], machine: Machine) -> None:
        self.intermediates, self.machine = intermediates, machine
        statements = [KernelAnalysis(sink) for sink in reversed(sinks)]
        self.outputs = [s for s in statements if s.sink.src[0].array not in intermediates]
        self.producers = [s for s in statements if s not in self.outputs]  # Each follows all its consumers.
        self.statements = [*self.outputs, *self.producers]
        self.reduced_axes = {axis for output in self.outputs for node in output.combining_ops for axis in node.ranges}

    def find_independent_tiling(self) -> GroupTiling | None:
        """Return the tiling of spatial axes that saves the most cycles, or None if there is no saving."""
        tilings = (tiling for tiling in self._list_independent_tilings() if tiling.saved_cycles > 0)
        return max(tilings, key=lambda tiling: tiling.saved_cycles, default=None)

    def apply_tiling(self, schedule: Schedule, tiling: GroupTiling, stage_names: Mapping[UOp, str]) -> Schedule:
        loops = [axis.arg for axis in tiling.lengths]
        tasks = [axis.arg for axis in itertools.takewhile(lambda axis: axis not in self.reduced_axes, tiling.lengths)]
        partitioned, partition_count = self._choose_partition(tiling, len(tasks))
        # Each accumulator is local to the loops outside its sum, unless partitions must share it.
        accumulators: dict[str | None, list[KernelAnalysis]] = defaultdict(list)
        for output in self.outputs:
            for total in _find_sums_over(output, tiling.lengths):
                outer = loops[: min(loops.index(axis.arg) for axis in total.ranges if axis in tiling.lengths)]
                accumulators[outer[-1] if outer and partitioned in (None, *outer) else None].append(output)

        schedule = _move_outermost(schedule, loops)
        for name, length in ((None, 1), *zip(loops, tiling.lengths.values(), strict=True)):
            if name and length > 1:
                schedule = _move_outermost(schedule.split(name, length, f"{name}_inner", tail="shorten"), loops)
            for output in accumulators[name]:
                schedule = _move_outermost(self._stage_accumulator(schedule, output, name), loops)
        for producer in self.producers:
            layout = [self._matrix_axes[producer][-2].arg] if tasks != loops and self._prefers_column_major else []
            schedule = schedule.compute_at(stage_names[producer.sink.src[0].array], loops[-1], layout)
        schedule = schedule.parallel(*tasks) if tasks else schedule
        return schedule.outline(loops[-1], partitioned, partition_count) if partitioned else schedule.outline(loops[-1])

    def _choose_partition(self, tiling: GroupTiling, task_depth: int) -> tuple[str | None, int]:
        """Return the serial loop to distribute so that the workers get equal shares, and the number of partitions."""
        counts = {a.arg: math.ceil(get_size_hint(a.extent) / length) for a, length in tiling.lengths.items()}
        task_count = math.prod([*counts.values()][:task_depth])
        steps, workers = [*counts][task_depth:], self.machine.workers
        if not steps or task_count >= MIN_TASKS_PER_WORKER * workers:
            return None, 1
        count = workers // math.gcd(workers, task_count)
        # Partitioning an outer loop keeps the accumulators of the inner ones local.
        name = next((name for name in steps if counts[name] >= MIN_TASKS_PER_WORKER * count), steps[-1])
        count = min(count, counts[name] // 2)
        return (name, count) if count > 1 else (None, 1)

    def _stage_accumulator(self, schedule: Schedule, output: KernelAnalysis, at: str | None) -> Schedule:
        """Stage the contraction of `output` in loop `at`, features innermost, and give the epilogue its own loops."""
        (total,) = output.contractions
        features = output.sort_by_stride(total.free.difference(self._matrix_axes[output]))
        locations = {store.src[:2] for store in output.sink.src}  # Other outputs may write to the same buffer.
        stores = schedule.initial.get_handles(s for s in schedule.initial.sink.src if s.src[:2] in locations)
        first = schedule.get_value(stores[0])
        own_nodes = ir.toposort(first, skip=ir.find_nodes(first, Op.STAGE))
        schedule = schedule.stage(next(n for n in own_nodes if n.op is Op.PICK), at, [axis.arg for axis in features])
        for store in stores:
            schedule = schedule.fork(store, f"_out{self.outputs.index(output)}", at)
        return schedule

    def _list_independent_tilings(self) -> Iterator[GroupTiling]:
        """Yield tilings of the outputs' spatial axes, taken in the memory order of the nearest producer."""
        output, machine = self.outputs[0], self.machine
        _, point = self._reads[self.producers[0]][0]
        output_axes = sort_axes_by_stride(output.sink.src[0])
        candidates = [axis for axis in output_axes if all(axis in self._tileable_axes[s] for s in self.outputs)]
        coordinates = [point[axis] for axis in sort_axes_by_stride(self.producers[0].sink.src[0])]
        axes = list(dict.fromkeys(a for coordinate in coordinates for a in candidates if a in coordinate.free))
        slice_bytes = float(sum(_count_bytes(producer, {}) for producer in self.producers))
        for depth, axis in enumerate(axes):
            extent, outer_count = get_size_hint(axis.extent), estimate_point_count(axes[:depth])
            slice_bytes /= extent
            limit = int(min(machine.caches.l2_bytes / slice_bytes, extent * outer_count / machine.workers, extent / 2))
            min_length = MIN_CONTIGUOUS_TILE_LENGTH if any(is_contiguous(s, axis) for s in output.sink.src) else 1
            for length in sorted({_round_tile_length(axis.extent, limit * quarters // 4) for quarters in (1, 2, 4, 8)}):
                lengths = dict.fromkeys(axes[:depth], 1) | {axis: length}
                if min_length <= length < extent and (regions := self._infer_regions(lengths)):
                    yield GroupTiling(lengths, self._unfused_cycles - self._estimate_tiled_cycles(lengths, regions))
            if slice_bytes <= machine.caches.l2_bytes / 8 and outer_count * extent >= machine.target_task_count:
                return

    def find_row_block_tiling(self) -> GroupTiling | None:
        """Return a tiling by blocks of rows if all statements use the stages as matrices of one shape, or else None.

        It suits several outputs of which some sum over the rows, and masked stages, whose blocks skip columns. Nothing
        is recomputed, so it saves the traffic and the barrier of each stage.
        """
        is_masked = any(store.mask is not TRUE for producer in self.producers for store in producer.sink.src)
        axes, reduced = self._matrix_axes[self.outputs[0]], self.reduced_axes
        if len(axes) < 2 or any(len(others) != len(axes) for others in self._matrix_axes.values()):
            return None
        *batch, row, column = axes
        sums_rows = len(self.outputs) > 1 and row in reduced
        if not (sums_rows or is_masked) or any(self._matrix_axes[output] != axes for output in self.outputs):
            return None
        tasks = dict.fromkeys((axis for axis in batch if axis not in reduced), 1)
        rows = dict.fromkeys((axis for axis in batch if axis in reduced), 1) | {row: ACCUMULATED_ROWS}
        candidates = [tasks | rows]
        if get_size_hint(column.extent) > 2 * PANEL_COLUMNS:
            candidates.insert(0, tasks | {column: PANEL_COLUMNS} | rows)
        for lengths in candidates:
            if all(self._can_accumulate(output, lengths) for output in self.outputs) and self._infer_regions(lengths):
                return GroupTiling(lengths, self._estimate_boundary_cycles())
        return None

    def _can_accumulate(self, output: KernelAnalysis, lengths: Mapping[UOp, int]) -> bool:
        """Return whether each tile either stores its own part of `output`, or adds to one narrow contraction."""
        sums = _find_sums_over(output, lengths)
        if not sums:
            return all(set(lengths) <= set(store.ranges) for store in output.sink.src)
        return (
            output.combining_ops == output.contractions == sums[:1]
            and set(self.intermediates).isdisjoint(ir.toposort(output.sink, skip=sums))
            and estimate_point_count(sums[0].free.difference(self._matrix_axes[output])) <= MAX_ACCUMULATOR_WIDTH
        )

    @cached_property
    def _matrix_axes(self) -> dict[KernelAnalysis, list[UOp]]:
        """For each statement, the axes of its index into all stages by decreasing stride, or none if it has several."""
        matrix_axes = {}
        for statement in self.statements:
            accesses = {access.index: access for access in statement.accesses if access.array in self.intermediates}
            strides = {a: get_stride_hint(access, a) or 0 for access in accesses.values() for a in access.index.free}
            matrix_axes[statement] = sorted(strides, key=lambda a: (-strides[a], a.arg)) if len(accesses) == 1 else []
        return matrix_axes

    @cached_property
    def _prefers_column_major(self) -> bool:
        """Whether no statement traverses rows. Each matmul then vectorizes rows or features, without a transpose."""
        for statement, (*_, row, column) in self._matrix_axes.items():
            others = (access for access in statement.accesses if access.array not in self.intermediates)
            has_rows = any(row in access.index.free and is_contiguous(access, column) for access in others)
            if has_rows or statement.combining_ops != statement.contractions:
                return False
        return True

    @cached_property
    def _reads(self) -> dict[KernelAnalysis, list[tuple[KernelAnalysis, Coordinates]]]:
        """For each producer, the consumer and the coordinates of each load of its results."""
        writers = {store.array: (producer, store) for producer in self.producers for store in producer.sink.src}
        reads: dict[KernelAnalysis, list[tuple[KernelAnalysis, Coordinates]]] = {p: [] for p in self.producers}
        for consumer in self.statements:
            for load in (a for a in consumer.accesses if a.op is Op.LOAD and a.array in writers):
                producer, store = writers[load.array]
                reads[producer].append((consumer, infer_coordinates(load, store) or dict.fromkeys(store.ranges, ZERO)))
        return reads

    @cached_property
    def _tileable_axes(self) -> dict[KernelAnalysis, list[UOp]]:
        return {s: find_tileable_axes(s.sink.src, s.nodes) for s in self.statements}

    def _infer_regions(self, lengths: Mapping[UOp, int]) -> dict[KernelAnalysis, Region] | None:
        """Return the region of each statement in one tile, or None if several tiles would compute the same stage."""
        tile: dict[UOp, Interval] = {}
        for axis, length in lengths.items():
            start = ir.axis(f"{axis.arg}_tile", ceil_div(axis.extent, length)) * length
            tile[axis] = Interval(start, (axis.extent - start).minimum(length).maximum(1), ir.const(length))
        loops = frozenset().union(*(interval.start.free for interval in tile.values()))
        regions: dict[KernelAnalysis, Region] = dict.fromkeys(self.outputs, tile)
        for producer in self.producers:
            points = [_restrict_point(point, regions[consumer]) for consumer, point in self._reads[producer]]
            regions[producer] = region = infer_region(self._tileable_axes[producer], points, loops)
            used_axes = (axis for axis in region if any(axis in store.values[0].free for store in producer.sink.src))
            if not loops <= {loop for axis in used_axes for loop in region[axis].start.free}:
                return None
        return regions

    @cached_property
    def _unfused_cycles(self) -> float:
        return sum(self._estimate_work_cycles(s, {}) for s in self.statements) + self._estimate_boundary_cycles()

    def _estimate_boundary_cycles(self) -> float:
        """Return the cycles to pass each producer's results to another launch."""
        barrier_cycles = self.machine.costs.barrier_cycles * self.machine.workers
        return sum(estimate_traffic_cycles(_count_bytes(p, {}), self.machine) + barrier_cycles for p in self.producers)

    def _estimate_tiled_cycles(self, lengths: Mapping[UOp, int], regions: Mapping[KernelAnalysis, Region]) -> float:
        costs, workers = self.machine.costs, self.machine.workers
        work_cycles = sum(self._estimate_work_cycles(s, region) for s, region in regions.items())
        startup_cycles = costs.stage_startup_cycles * len(regions)
        staged_bytes = sum(_count_bytes(producer, regions[producer]) for producer in self.producers)
        spill_cycles = max(staged_bytes - self.machine.caches.l2_bytes / 2, 0) * costs.shared_cache_cycles_per_byte
        tile_count = math.prod(math.ceil(get_size_hint(axis.extent) / length) for axis, length in lengths.items())
        return (work_cycles + startup_cycles + spill_cycles) * math.ceil(tile_count / workers) * workers

    @cached_property
    def _operation_counts(self) -> dict[KernelAnalysis, Counter[frozenset[UOp]]]:
        """For each statement, the operation count per iteration, keyed by the set of enclosing axes."""
        counts = {statement: Counter[frozenset[UOp]]() for statement in self.statements}
        for statement, operations in counts.items():
            for node in statement.nodes:
                operations[node.free] += estimate_op_cost(node)
            operations.update(node.free.union(node.ranges) for node in statement.contractions)
        return counts

    def _estimate_work_cycles(self, statement: KernelAnalysis, region: Region) -> float:
        lanes, costs = self.machine.lanes, self.machine.costs
        operations = sum(n * _count_points(axes, region) for axes, n in self._operation_counts[statement].items() if n)
        cycles = operations / lanes / costs.operations_per_cycle
        for weights in (operand for node in statement.contractions for operand in node.values[0].src):
            if region and weights.free.isdisjoint(region):  # Each tile reads them again.
                element_cycles = EDGE_ROWS / lanes / 2 + weights.dtype.itemsize * costs.weight_cycles_per_byte
                cycles += estimate_point_count(weights.free) * element_cycles
        return cycles


def _move_outermost(schedule: Schedule, loops: list[str]) -> Schedule:
    order = (*loops, *(name for name in schedule.order if name not in loops))
    return schedule if order == schedule.order else schedule.reorder(*(name for name in order if name in schedule.axes))


def _find_sums_over(statement: KernelAnalysis, axes: Iterable[UOp]) -> list[UOp]:
    return [node for node in statement.combining_ops if not set(node.ranges).isdisjoint(axes)]


def _restrict_point(point: Coordinates, region: Region) -> Coordinates:
    """Return the coordinates `point` of a load whose statement is restricted to `region`."""
    values = {a: start if n is ONE else start + ir.axis(f"{a.arg}_inner", n) for a, (start, n, _) in region.items()}
    return {axis: ir.substitute_axes(coordinate, values) for axis, coordinate in point.items()}


def _count_points(axes: Iterable[UOp], region: Region) -> int:
    return math.prod(get_size_hint(region[axis].capacity if axis in region else axis.extent) for axis in axes)


def _count_bytes(statement: KernelAnalysis, region: Region) -> int:
    return sum(_count_points(store.ranges, region) * store.array.dtype.itemsize for store in statement.sink.src)


def _round_tile_length(extent: UOp, length: int) -> int:
    """Return a tile length near `length`, preferring first a divisor of `extent`, then an even number."""
    if extent.op is not Op.CONST:
        return length - length % 8 if length > 8 else length
    return min(range(length, length * 2 // 3, -1), key=lambda n: (extent.arg % n != 0, n % 2), default=0)
