"""Dispatches each kernel to the CPU heuristic for its pattern."""

from __future__ import annotations

from ...analysis.contraction import Contraction, NotAContractionError, mark_contractions
from ...analysis.kernel import KernelAnalysis
from ...ir import UOp
from ...machine import Machine
from ..primitives import Variant
from ..tuning import ScheduleOptions
from .elementwise import build_fallback_schedule, schedule_elementwise
from .reductions import has_long_columns, schedule_column_reduction, schedule_row_reduction
from .selection import schedule_contraction
from .vectors import VectorKernel


def _match_tileable_contraction(analysis: KernelAnalysis) -> Contraction | None:
    try:
        contraction = Contraction.from_kernel(analysis)
    except NotAContractionError:
        return None
    return contraction if contraction.producers or contraction.has_reuse else None


def schedule_for_cpu(sink: UOp, machine: Machine, options: ScheduleOptions) -> list[Variant]:
    analysis = KernelAnalysis(sink)
    contraction = _match_tileable_contraction(analysis)
    if contraction and (variants := schedule_contraction(contraction, machine, options)):
        return variants
    if any(node.free.union(node.ranges) != set(analysis.axes) for node in analysis.combining_ops):
        return [Variant(build_fallback_schedule(analysis, machine))]
    kernel = VectorKernel(analysis, machine, options.tuning)
    if kernel.is_window and kernel.has_idle_lanes() and not kernel.is_small:
        contraction = _match_tileable_contraction(KernelAnalysis(mark_contractions(analysis.sink)))
        if contraction and (variants := schedule_contraction(contraction, machine, options)):
            return variants
    if kernel.vector_axis in kernel.reduction_axes:
        return [Variant(schedule_row_reduction(kernel))]
    return [Variant(schedule_column_reduction(kernel) if has_long_columns(kernel) else schedule_elementwise(kernel))]
