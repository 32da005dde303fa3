"""How an axis can be executed, and the error for a step that is not legal."""

from __future__ import annotations

from enum import StrEnum


class AxisKind(StrEnum):
    SERIAL = "serial"  # A sequential loop.
    PARALLEL = "parallel"  # Independent tasks: the thread pool of a CPU, or the grid of a GPU.
    THREAD = "thread"  # The threads of a GPU block.
    UNROLL = "unroll"  # One copy of the statement for each iteration.
    VECTOR = "vector"  # The lanes of a vector register.

    @property
    def is_loop(self) -> bool:
        """Whether the axis becomes a loop. Other axes have a constant extent, and expand inside each statement."""
        return self is AxisKind.SERIAL or self is AxisKind.PARALLEL


class IllegalSchedule(ValueError):
    """A schedule step that would change the result, or that exceeds the limits of the target."""
