"""The default scheduler for Triton: the GPU scheduler, with each bound axis as one dimension of a block.

Contractions go to the contraction scheduler instead, and only the order of their programs is decided here.
"""

from __future__ import annotations

from ... import ir
from ...analysis.kernel import KernelAnalysis, estimate_point_count
from ...ir import ONE, ZERO, Op, UOp, get_size_hint
from ...machine import Machine
from ..contraction import tile_contractions
from ..primitives import Schedule, Variant
from ..tiled_loops import TiledLoops
from ..tiling import Tiling
from .heuristic import GpuScheduler, schedule_for_gpu
from .tilings import select_tiling

GROUP_SIZE = 8  # Rows of tiles that run together, so that they reuse both operands in the cache.
MIN_BLOCK_ROW_LENGTH = 8  # Shorter rows are unrolled. One thread cannot load a longer row as vectors.


def schedule_for_triton(kernel: UOp, machine: Machine) -> list[Variant]:
    analysis = KernelAnalysis(kernel)
    if not (analysis.attention and (tiling := select_tiling(analysis, machine))):
        return schedule_for_gpu(kernel, machine, _TritonScheduler)
    # A symbolic head dimension rarely changes, so one variant is specialised on its hint.
    sizes = (axis.extent for axis in (*analysis.attention.scores.ranges, *tiling.m.axes) if axis.extent.op is Op.SIZE)
    hints = {size: ir.const(get_size_hint(size)) for size in sizes}
    if not (hints and (specialized := select_tiling(KernelAnalysis(ir.replace_nodes(kernel, hints)), machine))):
        return [Variant(_schedule_programs(tiling))]
    is_hinted = ir.build_conjunction(size.eq(hint) for size, hint in hints.items())
    return [Variant(_schedule_programs(specialized), is_hinted), Variant(_schedule_programs(tiling), ~is_hinted)]


def _schedule_programs(tiling: Tiling) -> Schedule:
    """Apply `tiling`, with one program for each tile of the result."""
    loops = TiledLoops(tiling)
    schedule, grid = tile_contractions(loops), loops.tasks
    panel_count, strip_count = (schedule.get_axis(name).extent for name in grid[-2:])
    if tiling.producers and strip_count is ONE:
        return schedule.upcast(grid[-1], "unroll").parallel(*grid[:-1])
    if not tiling.producers and get_size_hint(panel_count) > GROUP_SIZE and panel_count % GROUP_SIZE is ZERO:
        return schedule.split(grid[-2], GROUP_SIZE, "band", tail="exact").parallel(*grid, "band")
    return schedule.parallel(*grid)


class _TritonScheduler(GpuScheduler):
    def build_schedule(self) -> Schedule:
        tiling = select_tiling(self.analysis, self.schedule.machine)
        return _schedule_programs(tiling) if tiling else super().build_schedule()

    def _is_window(self) -> bool:
        is_row = (
            self.reduction_axes == [self._find_contiguous_axis()]
            and estimate_point_count(self.reduction_axes) >= MIN_BLOCK_ROW_LENGTH
        )
        return super()._is_window() and not is_row
