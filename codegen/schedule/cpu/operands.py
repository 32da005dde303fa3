"""Assigns the operands of a contraction on a CPU to M and N, and orders their axes by their memory layouts.

N is the operand in the vector lanes, and M is the operand that is broadcast.
"""

from __future__ import annotations

from ...analysis.accesses import find_contiguous_axis, find_loads, has_mergeable_strides
from ...analysis.contraction import Contraction, ContractionOperand
from ...analysis.kernel import KernelAnalysis, estimate_point_count, get_stride_hint, is_contiguous, sort_by_name
from ...analysis.windows import find_windows
from ...ir import Op, UOp, const, find_nodes, get_size_hint, toposort
from ...ir.index import divide_exactly, multiply_indices
from ..primitives import Schedule
from ..tiling import Operand, RegisterTile
from ..tuning import ScheduleOptions
from ..winograd import strip_transform
from .quantised import find_int8_buffer

MIN_LONG_K_SIZE = 32  # From this K, loads so outnumber stores that the operands' layouts decide the loop order.
MIN_LANE_OCCUPANCY = 1 / 4  # If N's innermost axes fill no more of a vector, a longer axis replaces them.


class Matmul:
    """A contraction as a batch of M x K by K x N products, for one assignment of its operands to M and N."""

    def __init__(self, base: Schedule, m: ContractionOperand, n: ContractionOperand, options: ScheduleOptions) -> None:
        self.base_schedule, self.machine, self.options = base, base.machine, options
        self.contraction = contraction = Contraction(KernelAnalysis(base.sink))
        self.k, self.store = contraction.k, contraction.kernel.sink.src[0]
        self.k_size, self.k_extent = estimate_point_count(self.k), get_size_hint(self.k[0].extent)
        self._has_long_k = len(self.k) == 1 and self.k_size >= MIN_LONG_K_SIZE
        multiply = contraction.products[0].values[0]
        self.itemsize = multiply.dtype.itemsize
        self.lanes = self.machine.vector_bytes // self.itemsize
        self.m, self.n = self._analyze_operand(m, is_vectorized=False), self._analyze_operand(n, is_vectorized=True)
        self.result_size = estimate_point_count(self.store.ranges)
        self.inner_batch_size = estimate_point_count(contraction.inner_batch_axes)
        batch_axes = contraction.products[0].free.difference(self.m.axes, self.n.axes, self.n.outer_axes)
        self.batch_size = estimate_point_count(batch_axes) // self.inner_batch_size
        self.is_store_contiguous = bool(self.n.axes) and is_contiguous(self.store, self.n.axes[-1])
        self.n_source_bytes = self.n.element_count * len(self.n.values) * self.itemsize * self.n.density
        self.n_k_stride = max(self.n.get_strides(self.k[-1:]), default=0)
        # Each step of K then reads another cache line of M, and M's rows cannot be merged with its other axes.
        self.is_m_transposed = self._has_long_k and self.m.contiguous_axis in self.m.axes[-1:]
        self.is_m_vectorized = not m.operands[0].free.isdisjoint(n.axes)  # Several groups then share a vector.
        # An integer multiply that does not accumulate needs a second instruction.
        self.needs_separate_add = not multiply.dtype.is_float and (
            multiply.op is Op.MUL or multiply.arg == "dot2_int16"
        )
        int8_buffers = {find_int8_buffer(value, self.k) for value in self.n.values}
        self.can_pack_int4 = self.n.is_frozen and self.n.is_converted and int8_buffers <= set(options.int4_buffers)

    def get_store_stride(self, axis: UOp) -> int:
        return abs(get_stride_hint(self.store, axis) or 0)

    def combine_tiles(self, tile: RegisterTile) -> RegisterTile:
        """Return the accumulators of all the kernel's contractions, if each has `tile`."""
        return RegisterTile(tile.vectors * len(self.n.values), tile.rows * len(self.m.values))

    def _analyze_operand(self, side: ContractionOperand, is_vectorized: bool) -> Operand:
        source = strip_transform(side.operands[0])
        axes = sorted(side.axes, key=self.get_store_stride, reverse=True)
        dense_axis = find_contiguous_axis(source, axes)
        is_long = dense_axis is not None and get_size_hint(dense_axis.extent) >= self.lanes
        if is_long and self._has_long_k and not find_nodes(source, Op.STAGE):
            axes.sort(key=lambda axis: axis is dense_axis)
        outer_count = self._count_unmergeable_axes(axes, [self.store, *find_loads(source)]) if is_vectorized else 0
        outer, axes = tuple(axes[:outer_count]), axes[outer_count:]
        if outer and estimate_point_count(axes) <= MIN_LANE_OCCUPANCY * self.lanes:
            longest = max(outer, key=lambda axis: get_size_hint(axis.extent))
            if get_size_hint(longest.extent) >= self.lanes:
                outer, axes = tuple(axis for axis in (*outer, *axes) if axis is not longest), [longest]
        taps = [*self.k, *(axis for node in find_nodes(side.operands[0], Op.REDUCE) for axis in node.ranges)]
        windows = () if is_vectorized else tuple(find_windows(source, axes, taps))
        is_frozen = bool(self.options.frozen_buffers) and all(
            node.op is not Op.SIZE and (node.op is not Op.BUFFER or node.arg in self.options.frozen_buffers)
            for node in toposort(*side.operands)
        )
        dense_axis = find_contiguous_axis(source, [*axes[-1:], *taps, *outer, *sort_by_name(source.free)])
        return Operand(side.operands, tuple(axes), outer, dense_axis, windows, is_frozen)

    def _count_unmergeable_axes(self, axes: list[UOp], accesses: list[UOp]) -> int:
        """Return how many of `axes` precede those that `accesses` traverse with one stride, at least in each vector."""
        for count in reversed(range(1, len(axes))):
            inner_extent = multiply_indices(axis.extent for axis in axes[count:])
            is_divisible = divide_exactly(inner_extent, const(self.lanes)) is not None
            constraining = (access for access in accesses if not (is_divisible and access.op is Op.STORE))
            if not all(has_mergeable_strides(access, axes[count - 1], axes[count]) for access in constraining):
                return count
        return 0
