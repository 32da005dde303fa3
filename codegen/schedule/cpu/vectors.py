"""Chooses the axis of a kernel to vectorize on a CPU, by the cost of each access along it."""

from __future__ import annotations

import math
from collections.abc import Iterable

from ...analysis.collisions import find_colliding_axes
from ...analysis.kernel import (
    KernelAnalysis,
    estimate_graph_cost,
    estimate_op_cost,
    estimate_point_count,
    get_stride_hint,
    get_stride_size,
    has_dependent_extents,
    has_static_extents,
    is_contiguous,
    is_ragged,
)
from ...ir import ONE, Op, UOp, get_size_hint, toposort
from ...ir.dtype import BOOL, INDEX, VOID
from ...ir.index import get_stride, split_linear_term
from ...machine import Machine
from ..axes import round_up_pow2
from ..primitives import Schedule
from ..tuning import TuningConfig
from .tables import find_table_expressions

MIN_PARALLEL_OPERATIONS = 1 << 16  # A kernel with fewer scalar operations runs on one thread.
MAX_WINDOW_POINTS = 64  # A reduction this short is a window: it needs no blocking, and may be unrolled.
MAX_PACKED_BYTES = 1 << 18  # Each thread packs a private copy, which should fit in its private cache.
MIN_PACKING_REUSE = 64  # Reads of each element, per thread, that amortise a scalar copy.
# The limits on unrolling where a vector spans several short rows, in vectors and in instructions.
MAX_PERIOD_VECTORS, MAX_UNROLLED_COST = 8, 400
MAX_IDLE_LANE_FRACTION = 0.3  # Above this, a depthwise convolution is transposed to vectorize its channels.
MAX_SHUFFLE_STRIDE = 4  # Up to this stride, an access becomes contiguous accesses and shuffles.


class VectorKernel:
    """A kernel with its chosen vector axis, and the properties that the CPU heuristics share."""

    def __init__(self, analysis: KernelAnalysis, machine: Machine, tuning: TuningConfig) -> None:
        self.analysis, self.machine, self.tuning = analysis, machine, tuning
        self.colliding_axes, self.reduction_axes = find_colliding_axes(*analysis.sink.src), analysis.reduction_axes
        self.scans = [node for node in analysis.combining_ops if node.op is not Op.REDUCE]
        self.body_cost = estimate_graph_cost(analysis.sink)
        self.point_count, self.reduced_points = map(estimate_point_count, (analysis.axes, self.reduction_axes))
        self.is_small = analysis.is_static and self.point_count * self.body_cost < MIN_PARALLEL_OPERATIONS
        reductions = (node for node in analysis.combining_ops if node.op is Op.REDUCE)
        self.is_multi_pass = any(map(analysis.is_revisited, reductions))
        is_short = has_static_extents(self.reduction_axes) and self.reduced_points <= MAX_WINDOW_POINTS
        self.is_window = bool(self.reduction_axes) and is_short and not self.scans
        # If so, the spatial axes can be tiled and unrolled in any order.
        self.has_independent_points = not self.colliding_axes and (self.is_window or not self.reduction_axes)
        self.min_reuse = MIN_PACKING_REUSE * machine.workers

        varying = [node for node in analysis.nodes if node.free and node.dtype not in (INDEX, BOOL, VOID)]
        itemsizes = {node.dtype.compute_dtype.itemsize for node in varying} or {2}
        lanes = machine.vector_bytes // (4 if 4 in itemsizes else max(2, *itemsizes))
        wide_lanes = min(lanes * 2, machine.vector_bytes // 2)
        self.max_lanes = tuning.select_option("lanes", lanes, max(lanes // 2, 2), wide_lanes)
        segment_axes = (outer for axis in analysis.axes if is_ragged(axis) for outer in axis.extent.free)
        outer_scan_axes = (outer for scan in self.scans for outer in scan.ranges[:-1])
        candidates = reversed(analysis.sort_other_axes(*self.colliding_axes, *segment_axes, *outer_scan_axes))
        ranked_axes = sorted([*candidates, None], key=self._estimate_cost_per_point)
        self.vector_axis = tuning.select_option("vector", *ranked_axes[:2])
        self.tables = [] if self.is_small else find_table_expressions(analysis, self.vector_axis, self.min_reuse)
        self.nodes = toposort(analysis.sink, skip=self.tables)  # The nodes that remain in the loop body.
        self.body_cost = sum(map(estimate_op_cost, self.nodes))

    def get_lane_count(self, axis: UOp) -> int:
        if axis.extent.op is not Op.CONST:
            return self.max_lanes
        return min(self.max_lanes, max(round_up_pow2(axis.extent.arg), 2))

    def has_idle_lanes(self) -> bool:
        """Return whether many lanes are padding, or each row of a padded image is one vector, so that it is masked."""
        axis = self.vector_axis
        length = 1 if axis is None else get_size_hint(axis.extent)
        padding = -length % self.max_lanes
        is_short = axis is not None and axis.extent.high <= self.max_lanes
        is_masked = is_short and any(axis in access.mask.free for access in self.analysis.accesses)
        return padding / (length + padding or 1) > MAX_IDLE_LANE_FRACTION or is_masked

    def build_initial_schedule(self) -> Schedule:
        """Return a schedule that stages the lookup tables, and packs small strided operands along the vector axis."""
        schedule = Schedule.of(self.analysis.sink, self.machine)
        for number, value in enumerate(self.tables):
            layout = [axis.arg for axis in value.free if axis is self.vector_axis]
            schedule = schedule.stage(value, None, layout, fresh=f"_table{number}")
        if self.vector_axis is None:
            return schedule
        loads = (node for node in schedule.nodes if node.op is Op.LOAD and node.array.op is Op.BUFFER)
        strided_loads = schedule.get_handles(load for load in loads if self._is_worth_packing(load, self.vector_axis))
        for number, load in enumerate(strided_loads):
            schedule = schedule.stage(load, None, [self.vector_axis.arg], fresh=f"_copy{number}")
        return schedule

    def _is_worth_packing(self, access: UOp, vector_axis: UOp) -> bool:
        if access.op is not Op.LOAD or get_stride_size(access, vector_axis) <= 1:
            return False
        element_count = estimate_point_count(access.free)
        is_small = has_static_extents(access.free) and element_count * access.dtype.itemsize <= MAX_PACKED_BYTES
        return is_small and self.point_count >= element_count * self.min_reuse

    def sort_reduction_axes(self, reduction_axes: Iterable[UOp]) -> list[UOp]:
        """Return `reduction_axes` by decreasing stride or, if the kernel has a scan, that scan's axes in order."""
        return list(self.scans[0].ranges) if self.scans else self.analysis.sort_by_stride(reduction_axes)

    def vectorize_axis(self, schedule: Schedule, name: str, unroll_factor: int) -> Schedule:
        """Vectorize axis `name`, with up to `unroll_factor` vectors in each iteration."""
        axis = schedule.get_axis(name)
        lanes = self.get_lane_count(axis)
        unroll_factor = min(unroll_factor, math.ceil(axis.extent.high / lanes))
        if unroll_factor <= 1:
            return schedule.split(name, lanes, "lane").upcast("lane")
        schedule = schedule.split(name, lanes * unroll_factor, "copy").split("copy", lanes, "lane")
        schedule = schedule.upcast("lane").upcast("copy", "unroll")
        return schedule.rfactor("copy") if self.vector_axis in self.reduction_axes and not self.scans else schedule

    def find_first_transpose_axis(self, vector_axis: UOp) -> UOp | None:
        """Return the contiguous axis of the first load that should be transposed to run along `vector_axis`."""
        axes = (self._find_transpose_axis(access, vector_axis) for access in self.analysis.accesses)
        return next((axis for axis in axes if axis is not None), None)

    def _find_transpose_axis(self, load: UOp, vector_axis: UOp) -> UOp | None:
        """Return an axis along which `load` is contiguous, and that forms a square tile with `vector_axis`."""
        is_strided = load.op is Op.LOAD and get_stride_size(load, vector_axis) > MAX_SHUFFLE_STRIDE
        if not is_strided or self.colliding_axes or self.scans or self._is_worth_packing(load, vector_axis):
            return None
        axes, rereads_rows = self.analysis.axes, self.reduction_axes == [vector_axis] and self.is_multi_pass
        if self.reduction_axes and (not rereads_rows or has_dependent_extents(axes)):
            return None
        lanes = self.get_lane_count(vector_axis)
        return next((a for a in axes if is_contiguous(load, a) and 2 * get_size_hint(a.extent) >= lanes), None)

    def find_interleaved_axis(self, access: UOp, vector_axis: UOp) -> UOp | None:
        """Return a very short axis that `access` interleaves with `vector_axis`.

        Unrolling that axis turns the strided accesses into contiguous ones and shuffles.
        """
        if not self.has_independent_points:
            return None
        stride = get_stride(access.index, vector_axis)
        short_axes = (a for a in self.analysis.axes if a.extent.op is Op.CONST and a.extent.arg <= MAX_SHUFFLE_STRIDE)
        return next((axis for axis in short_axes if is_contiguous(access, axis) and stride is axis.extent), None)

    def find_flattening_axis(self, axis: UOp) -> UOp | None:
        """Return the row axis to merge with the short `axis`, if a vector should span rows instead of idling lanes."""
        if axis.extent.op is not Op.CONST or self.reduction_axes or self.colliding_axes:
            return None
        length, lanes = axis.extent.arg, self.max_lanes
        period = length // math.gcd(length, lanes)  # The vectors until one starts at the start of a row again.
        saves_few_lanes = length < 2 or -length % lanes * 4 < length
        if saves_few_lanes or period > MAX_PERIOD_VECTORS or period * self.body_cost > MAX_UNROLLED_COST:
            return None

        def is_vectorizable(access: UOp, row_axis: UOp) -> bool:
            row_stride, column_stride = get_stride(access.index, row_axis), get_stride(access.index, axis)
            if row_stride is None or column_stride is None or row_stride.op is not Op.CONST:
                return False
            is_dense = column_stride is ONE and row_stride.arg == length
            if is_dense or access.op is Op.STORE:
                return is_dense
            # The range of addresses that one column covers within a vector.
            column_range = abs(row_stride.arg) * math.ceil(lanes / length)
            spare_range = MAX_SHUFFLE_STRIDE * lanes - column_range
            is_compact = column_stride.op is Op.CONST and abs(column_stride.arg) * length <= spare_range
            return not row_stride.arg or is_compact or length * math.ceil(column_range / lanes) <= MAX_SHUFFLE_STRIDE

        candidates = (a for a in self.analysis.axes if not a.extent.free and get_size_hint(a.extent) >= lanes)
        accesses = self.analysis.accesses
        return next((other for other in candidates if all(is_vectorizable(a, other) for a in accesses)), None)

    def _estimate_cost_per_point(self, axis: UOp | None) -> float:
        """Return the instructions per point if `axis` is the vector axis, or of scalar code if it is None."""
        if axis is None:
            return self.body_cost
        if self.find_flattening_axis(axis) is not None:
            return (self.body_cost + len(self.analysis.accesses)) / self.max_lanes
        analysis, lanes, extent = self.analysis, self.get_lane_count(axis), max(get_size_hint(axis.extent), 1)
        vector_cost: float = self.body_cost
        for access in analysis.accesses:
            frequency = min(1, estimate_point_count(access.index.free) / max(self.point_count, 1) * lanes)
            vector_cost += self._estimate_access_overhead(access, axis) * frequency
        cross_lane_cost = sum(estimate_op_cost(node) + 2 for node in analysis.combining_ops if axis in node.ranges)
        reduced_points = max(self.reduced_points, 1)
        return vector_cost * math.ceil(extent / lanes) / extent + cross_lane_cost * math.log2(lanes) / reduced_points

    def _estimate_access_overhead(self, access: UOp, axis: UOp) -> float:
        """Return the instructions that `access` needs along `axis`, beyond the one of a contiguous access."""
        lanes, element_stride = self.get_lane_count(axis), get_stride_hint(access, axis)
        if element_stride == 0 or is_contiguous(access, axis) or self._is_worth_packing(access, axis):
            return 0
        if access.op is Op.STORE:
            scatter_cost = (3 if access.arg is None else 6.5) * lanes  # An accumulating store also gathers.
            return scatter_cost if self.find_interleaved_axis(access, axis) is None else element_stride or 0
        if element_stride is None:
            varying_terms = [term for term in (access.index, *access.index.src) if axis in term.free]
            repeats_elements = all(term.op in (Op.SUM, Op.FLOORDIV) for term in varying_terms)
            return 2 if repeats_elements else 1.5 * lanes
        if abs(element_stride) <= MAX_SHUFFLE_STRIDE and split_linear_term(access.index, axis)[0].op is Op.CONST:
            return 2 * abs(element_stride)
        return 6 if self._find_transpose_axis(access, axis) is not None else 3.5 * lanes
