"""The interface that every target implements."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..ir import UOp
from ..loops.nest import LoopNest
from ..machine import Machine
from ..program import Launch, Program
from ..schedule import Step, Variant
from ..schedule.outline import OutlinedKernel
from ..schedule.rescale import tune_split_factors
from ..schedule.tuning import TuningConfig


class Function(NamedTuple):
    symbol: str
    loop_nest: LoopNest  # After `Target.map`.
    unmapped: LoopNest
    tasks: UOp
    steps: Sequence[Step] = ()  # The steps of its schedule.
    fallback_distance: int = 0  # This field and the next are copied to the `Launch`.
    is_frozen: bool = False


class TileLoop(NamedTuple):
    """One launch whose tasks are tiles. A task runs every function to completion, on arrays in thread-local scratch."""

    symbol: str
    kernel: OutlinedKernel
    functions: Sequence[Function]
    step_counts: Sequence[int]  # For each function, how many of the kernel's serial tile loops enclose it.


class Target(ABC):
    language = "c"
    can_concatenate_sources = False  # Whether one binary, compiled from several programs' sources, serves them all.
    frozen: tuple[str, ...] = ()  # The names of the frozen buffers, if the target specializes for them.

    @property
    @abstractmethod
    def name(self) -> str:
        """The name in the `target` option, such as "cpu:avx512" or "cuda:sm_90"."""

    @property
    @abstractmethod
    def machine(self) -> Machine:
        """The description from which lowering, fusion and scheduling take every decision that depends on the target."""

    def specialize_for_frozen(self, buffers: Mapping[str, bool]) -> Target:
        """Return the target for a kernel whose `buffers` have the same contents in every call.

        A buffer maps to True if its values fit in int4.
        """
        return self

    def specialize_for_tile(self, constant_buffers: frozenset[str]) -> Target:
        """Return the target for one part of a tiled kernel: a single thread, with `constant_buffers` shared by all
        tiles.
        """
        raise NotImplementedError(f"target {self.name} does not support tile fusion")

    def select_renderer(self, machine: Machine) -> Target:
        """Return the target that maps and renders a schedule for `machine`. This target still compiles the result."""
        return self

    @abstractmethod
    def schedules(self, kernel: UOp) -> list[Variant]:
        """Return the heuristic's variants for `kernel`. For any sizes, exactly one variant's condition is true."""

    def build_tunable_schedules(self, kernel: UOp, choices: TuningConfig) -> list[Variant]:
        """Return the heuristic's variants with the overrides in `choices`, which by default scale the splits."""
        first, *others = self.schedules(kernel)
        return [first._replace(schedule=tune_split_factors(first.schedule, choices)), *others]

    @abstractmethod
    def map(self, loop_nest: LoopNest) -> LoopNest:
        """Rewrite `loop_nest` into operations that the dialect can print."""

    @abstractmethod
    def render(self, title: str, functions: Sequence[Function], parameters: Sequence[UOp]) -> tuple[str, list[Launch]]:
        """Return one self-contained source file for `functions`, and their launches."""

    def render_tiles(
        self,
        title: str,
        before: Sequence[Function],
        loop: TileLoop,
        after: Sequence[Function],
        parameters: Sequence[UOp],
    ) -> tuple[str, list[Launch]]:
        """Render `before` as `render` does, then the tile `loop` as one launch, and then `after`."""
        raise NotImplementedError(f"target {self.name} does not support tile fusion")

    @abstractmethod
    def compile(self, program: Program) -> bytes:
        """Return the machine code of `program`, from the cache if present. This method must be thread-safe."""
