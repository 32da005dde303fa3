"""The state of one trace of a user's function: the open loops and the statements recorded so far."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field

from uopc.codegen import ir
from uopc.codegen.ir import UOp


class KernelError(ValueError):
    """A kernel or a lowering is invalid. The message states why."""


@dataclass(frozen=True)
class Statement:
    output: str
    index: tuple[UOp, ...]
    value: UOp
    loops: tuple[UOp, ...]
    is_accumulation: bool  # `+=` rather than `=`.


@dataclass
class Trace:
    iterations: int = 1  # How many times Python runs the body of each loop.
    axes: dict[str, UOp] = field(default_factory=dict)
    open_loops: dict[UOp, object] = field(default_factory=dict)  # Outermost first, each with its iteration's token.
    statements: list[Statement] = field(default_factory=list)
    producer_names: list[str] = field(default_factory=list)

    def get_loop_axis(self, name: str | None, extent: UOp) -> UOp:
        """Return the axis of a loop. Loops with the same `name` share an axis, as do unnamed loops of equal extent."""
        if name is None:
            unnamed = (f"loop{number}" for number in range(len(self.axes) + 1))
            name = next(n for n in unnamed if n not in self.axes or self._is_reusable(self.axes[n], extent))
        elif not (isinstance(name, str) and name.isidentifier()):
            raise KernelError(f"the name of a loop must be an identifier, got {name!r}")
        axis = self.axes.setdefault(name, ir.axis(name, extent))
        if not self._is_reusable(axis, extent):
            raise KernelError(f"two loops are named {name!r}, but one is inside the other or they differ in extent")
        return axis

    def _is_reusable(self, axis: UOp, extent: UOp) -> bool:
        return axis.extent is extent and axis not in self.open_loops


_CURRENT: ContextVar[Trace] = ContextVar("trace")


def has_empty_loop(loops: Iterable[UOp]) -> bool:
    """Return whether any of `loops` has zero iterations."""
    return any(axis.extent.high <= 0 for axis in loops)


def get_current_trace() -> Trace:
    if (trace := _CURRENT.get(None)) is None:
        raise KernelError("loops and values exist only inside a function decorated with `define` or `lowering`")
    return trace


@contextlib.contextmanager
def activate_trace(trace: Trace) -> Iterator[Trace]:
    token = _CURRENT.set(trace)
    try:
        yield trace
    finally:
        _CURRENT.reset(token)


def trace_loops[Result](
    body: Callable[[], Result], summarize: Callable[[Trace, Result], object]
) -> tuple[Trace, Result]:
    """Trace `body`, and return the trace and the result.

    Python runs each loop body once, on a symbolic index. A second trace with two iterations per loop must have an equal
    `summarize` result, which detects Python state that is carried between iterations.
    """
    runs = []
    for iterations in (1, 2):
        with activate_trace(Trace(iterations)) as trace:
            runs.append((trace, body()))
        if trace.open_loops:
            raise KernelError(
                f"the loop {next(iter(trace.open_loops)).arg} exited early, by `break`, `return` or `zip`"
            )
    if summarize(*runs[0]) != summarize(*runs[1]):
        raise KernelError("a Python variable changes from one iteration of a loop to the next: use `sum` or `+=`")
    return runs[0]
