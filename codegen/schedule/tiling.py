"""The decisions that a target makes for one contraction, and that `contraction.py` applies."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple

from ..analysis.accesses import find_loads
from ..analysis.cost_model import estimate_padded_extent
from ..analysis.kernel import estimate_point_count, get_stride_hint, is_ragged
from ..analysis.windows import Window
from ..ir import TRUE, Op, UOp, get_size_hint
from ..ir.index import multiply_indices
from .instructions import FMA, Instruction
from .primitives import Schedule, Tail
from .winograd import strip_transform


class PackingScope(Enum):
    """The loop level at which an operand is packed."""

    UNPACKED = auto()  # It is read directly from its buffer.
    SHARED = auto()  # In full, by all threads together, before the tasks start.
    THREAD = auto()  # One matrix of the batch at a time, by each thread.
    OUTER = auto()  # By each thread, once for the consecutive tasks that share it.
    TASK = auto()
    BLOCK = auto()  # One block of K at a time.
    INT4 = auto()  # In full and once, as int4. The vectors of a register tile share each word.


@dataclass(frozen=True, eq=False)
class Operand:
    """One side of a contraction, with its memory layout."""

    values: tuple[UOp, ...]
    axes: tuple[UOp, ...]  # The tiled axes, outermost first.
    outer_axes: tuple[UOp, ...] = ()  # N's other axes, which cannot be merged with those at one stride.
    contiguous_axis: UOp | None = None  # Of the source in memory.
    windows: tuple[Window, ...] = ()
    is_frozen: bool = False  # If so, packing it in full costs nothing after the first call.

    @cached_property
    def extent(self) -> UOp:
        return multiply_indices(axis.extent for axis in self.axes)

    @cached_property
    def is_unmasked_load(self) -> bool:
        return all(value.op is Op.LOAD and value.mask is TRUE for value in self.values)

    @cached_property
    def is_padded_load(self) -> bool:
        return all((v.src[1] if v.op is Op.WHERE else v).op is Op.LOAD and len(find_loads(v)) == 1 for v in self.values)

    @cached_property
    def is_transformed(self) -> bool:
        return strip_transform(self.values[0]) is not self.values[0]

    @cached_property
    def element_count(self) -> int:
        return estimate_point_count(self.values[0].free)

    @cached_property
    def full_rank_loads(self) -> list[UOp]:
        """The loads that vary along every axis of the operand."""
        return [load for load in find_loads(self.values[0]) if load.index.free >= self.values[0].free]

    @cached_property
    def density(self) -> float:
        """The ratio of the source's bytes to the packed operand's bytes, and at most 1."""
        return min(sum(load.dtype.itemsize for load in self.full_rank_loads) / self.values[0].dtype.itemsize, 1) or 1

    @cached_property
    def is_converted(self) -> bool:
        """Whether it is one load of a narrow dtype, which the inner loop can convert one vector at a time."""
        is_single_load = len(self.full_rank_loads) == 1 and all(
            load.mask is TRUE for load in find_loads(self.values[0])
        )
        return is_single_load and not self.is_transformed and (self.density < 1 or not self.values[0].dtype.is_float)

    @cached_property
    def size(self) -> int:
        return get_size_hint(self.extent)

    @cached_property
    def is_ragged(self) -> bool:
        return any(map(is_ragged, self.values[0].free))

    @property
    def has_halo(self) -> bool:
        """Whether it is packed as a region of a convolution's input, in which neighbouring windows overlap."""
        return bool(self.windows) and not self.is_transformed

    @property
    def has_contiguous_rows(self) -> bool:
        """Whether each step of K reads a contiguous range of the tiled axes."""
        return self.contiguous_axis in self.axes and not self.windows and not self.is_transformed

    @property
    def is_prepacked(self) -> bool:
        """Whether a packed copy may be kept between calls. Expanding quantised weights would defeat their purpose."""
        return self.is_frozen and self.density >= 1 / 2

    def count_tiles(self, length: int) -> float:
        """Return how many tiles of `length` points cover the operand. For a symbolic extent it is an average."""
        return estimate_point_count(self.outer_axes) * estimate_padded_extent(self.extent, length) / length

    def get_strides(self, axes: Sequence[UOp]) -> list[int]:
        """Return the absolute stride of each load along each of `axes`, or 0 where there is no single stride."""
        return [abs(get_stride_hint(load, axis) or 0) for load in find_loads(self.values[0]) for axis in axes]


class RegisterTile(NamedTuple):
    """The accumulators of one tile: `vectors` vectors of N times `rows` broadcast elements of M."""

    vectors: int
    rows: int


class LoopNames(NamedTuple):
    """The names that the generated code gives to the loops over M, N and K within a tile, and over the blocks of K."""

    row: str
    column: str
    k: str
    block: str | None = None  # By default, the name of the K axis.


DEFAULT_NAMES = LoopNames("row", "column", "k_block", "block")


class Strip(NamedTuple):
    """The rows of M in one task: `factor` points of one of M's axes, times all the axes inside it."""

    axis_index: int  # -1 if every task has all of M.
    factor: int
    rows: int = 0  # Rounded up to full register tiles.
    strip_count: float = 0  # Along that axis.


@dataclass(frozen=True, eq=False)
class Tiling:
    base_schedule: Schedule  # With any dot-product instruction or Winograd transform applied.
    m: Operand
    n: Operand
    tile: RegisterTile
    strip: Strip
    m_scope: PackingScope = PackingScope.UNPACKED
    n_scope: PackingScope = PackingScope.UNPACKED
    strips_outside: bool = False  # Whether consecutive tasks share a strip, rather than a panel.
    k_block_size: int = 0  # Points of K's first axis that all rows of a task process before the next ones.
    k_split_size: int = 0  # Points of K's first axis per task, if K is split among tasks.
    vectorized_k_axis: UOp | None = None  # If set, the tile is `vectors` columns of N by `rows` rows of M.
    # Whether each row of a tile that vectorizes K, or else each step of a block, reads a separate memory range. A core
    # fetches several such streams faster than one, and much faster than adjacent rows.
    is_multi_stream: bool = False
    width: int = 1  # Register tiles across one panel.
    cycles: float = 0
    instruction: Instruction = FMA
    threads: int | None = None  # Of one GPU block, if that is the scope of the instruction.
    is_portable: bool = False  # Whether N is packed one cache line wide, a layout that suits every tile.
    row_tail: Tail = "clamp"  # For the last register tile of a strip.
    names: LoopNames = DEFAULT_NAMES
    producers: tuple[Tiling, ...] = ()  # For the earlier contractions of a chain.

    @property
    def is_k_vectorized(self) -> bool:
        return self.vectorized_k_axis is not None

    @property
    def has_row_streams(self) -> bool:
        return self.is_multi_stream and self.is_k_vectorized

    @property
    def is_wide(self) -> bool:
        """Whether several register tiles across a panel share each packed block of M."""
        return self.width > 1 and not self.is_multi_stream

    def __repr__(self) -> str:
        order = "strips" if self.strips_outside else "panels"
        if self.vectorized_k_axis is not None:
            order = "vectorized K"
        if self.is_multi_stream:
            order += " multi-stream"
        return (
            f"{self.tile.vectors}x{self.tile.rows} strip {self.strip.rows} "
            f"M {self.m_scope.name} N {self.n_scope.name} {order} "
            f"block {self.k_block_size} split {self.k_split_size} "
            f"{[applied.name for applied in self.base_schedule.steps]} {self.cycles:.0f}"
        )
