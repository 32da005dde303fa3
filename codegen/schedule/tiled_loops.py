"""The names of the loops that a tiling creates, which every step of the contraction scheduler refers to."""

from __future__ import annotations

from ..analysis.accesses import find_loads
from ..analysis.contraction import Contraction
from ..analysis.kernel import KernelAnalysis, get_axis_names
from .handles import Handle
from .instructions import MemoryScope
from .primitives import Schedule
from .tiling import Operand, PackingScope, Tiling

EPILOGUE_SUFFIX = "_out"  # Of the loops of a chain's epilogue.


class TiledLoops:
    """The loops of one contraction. Each list is outermost first, and is empty if the tiling has no such loop.

    They nest as `tasks, k_blocks, points, rows, columns, k`. The loops of a register tile are copies of `points`,
    `rows` and `columns`, named with `suffix`, so that they are scheduled apart from the loops that read the results.
    """

    def __init__(self, tiling: Tiling, consumer: TiledLoops | None = None, chain_index: int = -1) -> None:
        """Name the loops of `tiling`. The producer `chain_index` of a chain is computed in the K loop of `consumer`."""
        kernel = consumer.contraction.kernel if consumer else KernelAnalysis(tiling.base_schedule.sink)
        self.tiling, self.consumer = tiling, consumer
        self.contraction: Contraction = Contraction(kernel, chain_index)
        m, n, strip, names = tiling.m, tiling.n, tiling.strip, tiling.names
        point_axes = [] if consumer else self.contraction.inner_batch_axes  # The points of a Winograd transform.
        batch_axes = self.contraction.products[0].free.difference(point_axes, m.axes, n.axes, n.outer_axes)
        self.batch, self.points = get_axis_names(kernel.sort_by_stride(batch_axes)), get_axis_names(point_axes)

        # Strips of M and panels of N identify a task. Rows and columns iterate inside one.
        self.strips: list[str] = get_axis_names(m.axes[: strip.axis_index + 1])
        self.rows: list[str] = get_axis_names(m.axes[strip.axis_index + 1 :])
        if consumer:
            self.rows = consumer.k[:1]
        elif m.axes and (strip.factor > 1 or not self.rows):
            self.rows.insert(0, names.row)
        if tiling.has_row_streams:
            self.rows.insert(0, "stream")
        self.panels, self.columns = get_axis_names((*n.outer_axes, *n.axes[:1])), [names.column] if n.axes else []

        # Only K's first axis is split.
        self.k: list[str] = get_axis_names(self.contraction.k)
        self.k_splits = ["part"] if tiling.k_split_size else []
        self.k_blocks: list[str] = [names.block or self.k[0]] if tiling.k_block_size else []
        if self.k_blocks and not tiling.is_multi_stream:
            self.k[0] = names.k
        elif self.k_splits:
            self.k[0] = "k_part"

        outer, inner = (self.strips, self.panels) if tiling.strips_outside else (self.panels, self.strips)
        self.tasks: list[str] = [*self.batch, *self.k_splits, *outer, *inner]  # The loops around one tile of results.
        if consumer:
            self.tasks = [*consumer.tasks, *consumer.k_blocks]
        self.producers = [TiledLoops(producer, self, index) for index, producer in enumerate(tiling.producers)]

    @property
    def output_tasks(self) -> list[str]:
        return [name for name in self.tasks if name not in self.k_splits]

    @property
    def lanes(self) -> int:
        """The columns of one vector. A block instruction has no vectors, so its tile is counted in columns."""
        if self.tiling.instruction.scope is MemoryScope.BLOCK:
            return 1
        return self.tiling.base_schedule.machine.vector_bytes // self.contraction.products[0].values[0].dtype.itemsize

    @property
    def suffix(self) -> str:
        if self.producers:  # The softmax shares the loops of a chain's last contraction, so the epilogue gets copies.
            return ""
        return "_scores" if self.consumer else "_dot"

    @property
    def task_suffix(self) -> str:
        """The suffix of the task loops around the register tiles. With a split K, they form a separate launch."""
        return self.suffix if self.k_splits else ""

    @property
    def tile_column(self) -> str:
        """The loop over the columns of one register tile."""
        return "tile_column" if self.tiling.is_wide else self.columns[0] + self.suffix

    @property
    def result_layout(self) -> list[str]:
        return [*self.columns, *self.rows] if self.tiling.is_k_vectorized else [*self.rows, *self.columns]

    def add_suffix(self, names: list[str]) -> list[str]:
        return [name + self.suffix for name in names]

    def sort_k_loops(self) -> list[str]:
        """Return the K loops in the weights' order, but with masked loops outermost and the vectorized loop last."""
        tiling, masks = self.tiling, [self.contraction.products[0].mask]
        if tiling.n_scope is PackingScope.UNPACKED:
            masks += (load.mask for load in find_loads(tiling.n.values[0]))
        keys = {
            name: (axis is tiling.vectorized_k_axis, all(axis not in mask.free for mask in masks))
            for name, axis in zip(self.k, self.contraction.k, strict=True)
        }
        return sorted(self.k, key=keys.__getitem__)

    def get_packing_loop(self, scope: PackingScope, suffix: str = "") -> str | None:
        """Return the loop in which an operand with `scope` is packed, or None for outside all loops."""
        if scope is PackingScope.BLOCK:
            return self.k_blocks[0]
        matrix_loops = [*self.batch, *self.k_splits]
        loops = {
            PackingScope.THREAD: matrix_loops,
            PackingScope.OUTER: [*matrix_loops, *(self.strips if self.tiling.strips_outside else self.panels)],
            PackingScope.TASK: self.tasks,
        }
        return loops[scope][-1] + suffix if loops.get(scope) else None

    def get_values(self, schedule: Schedule, operand: Operand) -> list[Handle]:
        """Return the values of `operand` as the contractions read them, even if the epilogue shares one of them."""
        multiplies = self.tiling.base_schedule.get_handles(product.values[0] for product in self.contraction.products)
        current_values = {
            original: current
            for multiply in multiplies
            for original, current in zip(multiply.node.src, schedule.get_value(multiply).src, strict=True)
        }
        return schedule.get_handles(current_values[value] for value in operand.values)
