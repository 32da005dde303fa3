"""The output of code generation, which the runtime consumes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from .ir import ZERO, UOp
from .schedule import Variant


@dataclass(frozen=True)
class Launch:
    """One function of a program. Its UOp fields are expressions of the program's sizes."""

    symbol: str
    tasks: UOp  # The number of independent tasks, or of blocks in a GPU grid. If 0, the launch is skipped.
    work: UOp = ZERO  # The approximate instruction count, from which the CPU runtime chooses the thread count.
    scratch: UOp = ZERO  # Scratch bytes per CPU thread.
    # If nonzero, run only if the launch this many positions earlier reported a non-finite value.
    fallback_distance: int = 0
    is_frozen: bool = False  # It only fills frozen temporaries, so it is one of `Program.packing_launches`.
    threads: int = 1  # Threads per GPU block.
    max_index: UOp = ZERO  # An upper bound on the indices that a GPU kernel stores in 32 bits by default.
    null_argument_count: int = 0  # The number of null arguments that follow the program's parameters.


@dataclass(frozen=True)
class Program:
    """One kernel as source text. Its launches run in order, and each takes all the parameters."""

    name: str
    source: str
    schedule: str
    parameters: tuple[UOp, ...]  # BUFFER nodes, and sizes.
    temporaries: dict[UOp, UOp]  # The parameters that are intermediates between launches, with their lengths.
    launches: tuple[Launch, ...]
    variants: Sequence[Variant] | None = None  # The schedules, if the target's heuristic did not choose them.
    language: str = "c"  # Or "triton".
    frozen: tuple[UOp, ...] = ()  # The temporaries that depend only on frozen buffers.
    packing_launches: tuple[Launch, ...] = ()  # They fill `frozen`, once for each set of weights.
