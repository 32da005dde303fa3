"""The default GPU scheduler, for any vendor.

It classifies a kernel by its pattern, and merges the axes into one spatial axis and one reduction axis. Regular
reductions and transposes have schedules of their own, and every other kernel gets the elementwise schedule.
"""

from __future__ import annotations

from collections.abc import Sequence

from ... import ir
from ...analysis.collisions import find_colliding_axes
from ...analysis.kernel import (
    KernelAnalysis,
    estimate_point_count,
    get_axis_names,
    get_stride_size,
    has_dependent_extents,
    has_static_extents,
    is_contiguous,
)
from ...ir import TRUE, Op, UOp, get_size_hint
from ...ir.index import get_factors, get_terms
from ...machine import Machine
from ..axes import merge_axes, move_to_end, round_up_pow2
from ..primitives import Schedule, Variant
from . import reductions
from .elementwise import MAX_UNROLLED_WINDOW, schedule_elementwise
from .steps import BLOCK_THREADS
from .transposes import schedule_transposed_reduction

# A reduction within both of these limits, as in pooling and depthwise convolution, runs in one thread.
MAX_WINDOW_EXTENT = 11
MAX_WINDOW_POINTS = 128
MAX_PADDED_ROW_LENGTH = 1 << 14  # Elements. A longer row does not fit in registers.
SIZE_ALIGNMENT = 8  # Two-byte elements in the widest vector access.


def schedule_for_gpu(kernel: UOp, machine: Machine, scheduler_class: type[GpuScheduler] | None = None) -> list[Variant]:
    """Return variants specialised on the alignment and row length of the size hints, and last a general one."""
    aligned_kernel, is_aligned = _specialize_aligned_sizes(kernel)
    padded_kernel, row_fits = _pad_symbolic_row(aligned_kernel)
    conditions = {padded_kernel: is_aligned & row_fits, aligned_kernel: is_aligned, kernel: TRUE}
    variants, unmatched = [], TRUE
    for specialized, condition in conditions.items():
        schedule = (scheduler_class or GpuScheduler)(KernelAnalysis(specialized), machine).build_schedule()
        variants.append(Variant(schedule, unmatched & condition))
        unmatched &= ~condition
    return variants


def _specialize_aligned_sizes(kernel: UOp) -> tuple[UOp, UOp]:
    """Rewrite the sizes that determine row alignment as explicit multiples, which allows vector accesses.

    Return the new kernel and the condition under which it equals `kernel`.
    """
    terms = (item for access in KernelAnalysis(kernel).accesses for item in get_terms(access.index).items())
    unaligned_terms = (term for term, coefficient in terms if coefficient % SIZE_ALIGNMENT)
    aligned_sizes: list[UOp] = []
    for term in sorted(unaligned_terms, key=lambda term: len(get_factors(term))):
        sizes = [atom for atom in get_factors(term) if atom.op is Op.SIZE and get_size_hint(atom) % SIZE_ALIGNMENT == 0]
        if sizes and not set(sizes).intersection(aligned_sizes):
            aligned_sizes.append(max(sizes, key=get_size_hint))
    multiples = {size: size // SIZE_ALIGNMENT * SIZE_ALIGNMENT for size in aligned_sizes}
    is_aligned = ir.build_conjunction((size % SIZE_ALIGNMENT).eq(0) for size in aligned_sizes)
    return ir.replace_nodes(kernel, multiples), is_aligned


def _pad_symbolic_row(kernel: UOp) -> tuple[UOp, UOp]:
    """Pad a symbolic reduction axis to a constant extent, so that the row stays in registers between passes.

    Return the new kernel and the condition under which it equals `kernel`.
    """
    analysis = KernelAnalysis(kernel)
    if len(analysis.reduction_axes) != 1 or not any(map(analysis.is_revisited, analysis.combining_ops)):
        return kernel, TRUE
    (row,) = analysis.reduction_axes
    if row.extent.op is Op.CONST or row.extent.free or get_size_hint(row.extent) > MAX_PADDED_ROW_LENGTH:
        return kernel, TRUE
    padded = ir.axis(row.arg, max(round_up_pow2(get_size_hint(row.extent)), 2))
    in_bounds = ir.make_node(Op.INSIDE, TRUE.dtype, (padded, row.extent))
    return ir.reindex_axes(kernel, {row: padded}, {row: (padded,)}, in_bounds), row.extent <= padded.extent


class GpuScheduler:
    def __init__(self, analysis: KernelAnalysis, machine: Machine) -> None:
        self.analysis, self.schedule = analysis, Schedule.of(analysis.sink, machine)
        self.stores, self.reduction_axes = analysis.sink.src, analysis.reduction_axes
        # Without atomics, the points of a scatter that may collide run serially in one thread.
        self.serial_axes = [] if machine.has_atomics else find_colliding_axes(*self.stores)
        self.spatial_axes = analysis.sort_other_axes(*self.reduction_axes, *self.serial_axes)

    def build_schedule(self) -> Schedule:
        axis_groups = list({frozenset(node.ranges): node.ranges for node in self.analysis.combining_ops}.values())
        is_regular = not self.serial_axes and not has_dependent_extents(self.analysis.axes)
        schedule = None
        if is_regular and len(axis_groups) == 1:
            schedule = self._schedule_reduction(axis_groups[0])
        elif is_regular and len(axis_groups) == 2:
            schedule = self._schedule_mixed_reductions(axis_groups)
        return schedule or schedule_elementwise(self.schedule, self.spatial_axes, self.serial_axes)

    def _has_stores_only_over(self, *domains: Sequence[UOp]) -> bool:
        return all(any(set(store.ranges) == set(domain) for domain in domains) for store in self.stores)

    def _is_window(self) -> bool:
        if not has_static_extents(self.reduction_axes):
            return False
        is_short = all(axis.extent.arg <= MAX_WINDOW_EXTENT for axis in self.reduction_axes)
        is_stencil = is_short and estimate_point_count(self.spatial_axes) >= BLOCK_THREADS
        return estimate_point_count(self.reduction_axes) <= (MAX_WINDOW_POINTS if is_stencil else MAX_UNROLLED_WINDOW)

    def _find_contiguous_axis(self) -> UOp:
        """Return the axis along which the most bytes are accessed contiguously."""
        analysis = self.analysis

        def count_contiguous_bytes(axis: UOp) -> int:
            accesses = (access for access in analysis.accesses if get_stride_size(access, axis) == 1)
            return sum(map(analysis.estimate_access_bytes, accesses))

        return max(reversed(analysis.sort_by_stride(analysis.axes)), key=count_contiguous_bytes)

    def _schedule_reduction(self, axes: Sequence[UOp]) -> Schedule | None:
        """Schedule reductions or scans over `axes`, or return None if each should run in one thread."""
        analysis, spatial_axes = self.analysis, self.spatial_axes
        if self._is_window() or not self._has_stores_only_over(spatial_axes, analysis.axes):
            return None
        stores_rows = len(axes) == 1 and any(is_contiguous(store, axes[0]) for store in self.stores)
        can_transpose = stores_rows and not analysis.has_scan
        if can_transpose and (schedule := schedule_transposed_reduction(self.schedule, spatial_axes, axes[0])):
            return schedule
        contiguous_axis = self._find_contiguous_axis()
        axes = axes if analysis.has_scan else move_to_end(analysis.sort_by_stride(axes), contiguous_axis)
        schedule = self.schedule.reorder(*get_axis_names((*spatial_axes, *axes)))
        spatial_axes = move_to_end(spatial_axes, contiguous_axis)
        schedule = merge_axes(merge_axes(schedule, spatial_axes), axes)
        scheduler = reductions.ReductionScheduler(schedule, spatial_axes[0].arg if spatial_axes else None, axes[0].arg)
        if contiguous_axis in axes:
            return scheduler.schedule_rows()
        return scheduler.schedule_columns(get_size_hint(contiguous_axis.extent))

    def _schedule_mixed_reductions(self, axis_groups: list[tuple[UOp, ...]]) -> Schedule | None:
        """Schedule row and column reductions in one pass, or return None if the kernel does not allow that."""
        analysis = self.analysis
        columns, rows = sorted(axis_groups, key=lambda axes: self._find_contiguous_axis() not in axes)
        column_reductions = [node for node in analysis.combining_ops if set(node.ranges) == set(rows)]
        if self.spatial_axes or len(columns) > 1 or columns[0] in rows or analysis.has_scan:
            return None
        if columns[0].extent.op is not Op.CONST or columns[0].extent.arg > reductions.MAX_MIXED_ROW_LENGTH:
            return None
        is_revisited = any(map(analysis.is_revisited, column_reductions))
        if is_revisited or not self._has_stores_only_over(rows, columns, analysis.axes):
            return None
        row_axes = analysis.sort_by_stride(rows)
        schedule = merge_axes(self.schedule, row_axes)
        return reductions.schedule_mixed_reductions(schedule, row_axes[0].arg, columns[0].arg)
