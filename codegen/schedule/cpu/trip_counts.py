"""The trip counts and footprints of a tiling on a CPU, which both its enumeration and its cost depend on.

N is split into panels, and M into strips. A task is one strip of one panel, over one split of K.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache

from ...analysis.kernel import estimate_point_count
from ...ir import const, get_size_hint
from ..tiling import Operand, RegisterTile, Strip, Tiling
from .operands import Matmul

MAX_STREAMS = 8  # The hardware prefetcher follows this many rows. More concurrent streams gain no bandwidth.
MAX_UNPACKED_ROWS = 16  # With more rows of M, packing N pays off.
DOT_TILES_PER_TASK = 4  # Along N, in a tiling that vectorizes K.


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class CpuTiling(Tiling):
    """Counts are for one matrix unless they name the batch. Those of symbolic extents are averages."""

    matmul: Matmul

    @cached_property
    def combined_tile(self) -> RegisterTile:
        return self.matmul.combine_tiles(self.tile)

    @cached_property
    def k_splits(self) -> int:
        return math.ceil(max(self.matmul.k_extent, 1) / self.k_split_size) if self.k_split_size else 1

    @cached_property
    def k_blocks(self) -> int:
        """The blocks of all splits together."""
        return math.ceil(max(self.matmul.k_extent, 1) / self.k_block_size) if self.k_block_size else self.k_splits

    @property
    def is_k_blocked(self) -> bool:
        """Whether a task has several blocks of K, and so reloads its results between them."""
        return self.k_blocks > self.k_splits

    @cached_property
    def strip_count(self) -> int:
        return max(estimate_point_count(self.m.axes[: self.strip.axis_index]) * math.ceil(self.strip.strip_count), 1)

    @cached_property
    def row_count(self) -> float:
        """The rows of all strips, including padding."""
        return estimate_point_count(self.m.axes[: self.strip.axis_index]) * self.strip.strip_count * self.strip.rows

    @cached_property
    def panel_count(self) -> float:
        if self.is_k_vectorized:  # Each strip is packed once for all of N.
            return 1
        panel_width = self.tile.vectors * self.matmul.lanes * self.width
        if self.is_multi_stream:  # The panels were fitted to the size hint, so no average padding applies.
            return math.ceil(self.n.size / panel_width)
        return self.n.count_tiles(panel_width)

    @cached_property
    def task_count(self) -> int:
        """The tasks of the whole batch."""
        panels = (
            self.n.count_tiles(self.tile.vectors) / DOT_TILES_PER_TASK if self.is_k_vectorized else self.panel_count
        )
        return max(self.matmul.batch_size * math.ceil(panels) * self.strip_count * self.k_splits, 1)

    @cached_property
    def tile_count(self) -> float:
        """The register tiles of the whole batch."""
        columns = self.n.count_tiles(self.tile.vectors) if self.is_k_vectorized else self.panel_count * self.width
        return self.matmul.batch_size * self.matmul.inner_batch_size * columns * self.row_count / self.tile.rows

    @cached_property
    def result_vectors(self) -> float:
        """The accumulators of the whole batch."""
        return self.tile_count * self.tile.vectors * self.tile.rows * len(self.matmul.contraction.products)


class Slicing:
    """The division of one operand among the tasks of a tiling. A slice is a strip of M or a panel of N."""

    def __init__(self, tiling: CpuTiling, operand: Operand) -> None:
        matmul = tiling.matmul
        self.tiling, self.operand, self.is_m = tiling, operand, operand is tiling.m
        self.is_outer = tiling.strips_outside == self.is_m  # Whether consecutive tasks share a slice.
        self.slice_count = tiling.strip_count if self.is_m else tiling.panel_count
        self.reuse_count = tiling.panel_count if self.is_m else tiling.strip_count  # The tasks that read one slice.
        self.halo_factor, step_vectors = 1.0, tiling.panel_count * tiling.width * tiling.tile.vectors
        if self.is_m:
            self.halo_factor, unique_fraction = _measure_overlap(operand, tiling.strip)
            step_vectors = tiling.row_count / matmul.lanes * unique_fraction
        steps = matmul.k_size * matmul.inner_batch_size
        self.vector_count = step_vectors * steps * len(operand.values)  # Of one packed matrix.
        self.matrix_bytes = self.vector_count * matmul.machine.vector_bytes
        self.slice_bytes = self.matrix_bytes / max(self.slice_count, 1) / tiling.k_splits * self.halo_factor
        matrix_size = max(estimate_point_count([*operand.outer_axes, *operand.axes]) * steps, 1)
        self.matrix_count = min(max(operand.element_count / matrix_size, 1), matmul.batch_size)  # It may be broadcast.
        self.total_bytes = self.matrix_count * self.matrix_bytes
        live_bytes = self.slice_bytes if self.is_outer else self.matrix_bytes / tiling.k_splits
        self.stays_in_l2 = live_bytes <= matmul.machine.caches.l2_budget  # Between the tasks that read a slice.


@lru_cache(maxsize=16)
def _measure_overlap(m: Operand, strip: Strip) -> tuple[float, float]:
    """Return the factor by which a halo enlarges the input of `strip`, and the fraction of taps that are new."""
    halo_factor = unique_fraction = 1.0
    for window in m.windows if m.has_halo else ():
        index = m.axes.index(window.position)
        length = get_size_hint(window.position.extent) if index > strip.axis_index else 1
        if index == strip.axis_index:
            length = strip.factor
        halo_factor *= get_size_hint(window.compute_input_extent(const(length))) / max(length * window.stride, 1)
        unique_fraction *= window.stride / get_size_hint(window.tap.extent)
    return halo_factor, unique_fraction
