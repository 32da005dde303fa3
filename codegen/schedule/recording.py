"""Records the steps of a schedule as plain data, replays them, and resolves the values that they refer to."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Concatenate, NamedTuple, Self

from ..ir import Op, UOp
from . import legality
from .handles import Handle, ValueReference
from .kinds import IllegalSchedule
from .outline import OutlinedKernel
from .state import ScheduleState

LABEL_PATTERN = re.compile(r"%(\d+)(?:@(\d+))?")
_PRIMITIVES: set[str] = set()


class Step(NamedTuple):
    """One call of a primitive. Its fields are JSON-serializable."""

    name: str
    args: Sequence[Any]
    options: Mapping[str, Any]

    def __str__(self) -> str:
        parts = [*map(repr, self.args), *(f"{key}={value!r}" for key, value in self.options.items())]
        return f"{self.name}({', '.join(parts)})"


def register_primitive[S: RecordedSchedule, **P](
    method: Callable[Concatenate[S, P], S],
) -> Callable[Concatenate[S, P], S]:
    """Make `method` replayable by name, and wrap it to check the loop order and to record its step."""
    _PRIMITIVES.add(method.__name__)

    @functools.wraps(method)
    def apply_and_record(self: S, /, *args: P.args, **options: P.kwargs) -> S:
        applied_step = Step(
            method.__name__,
            tuple(map(self._serialize_argument, args)),
            {key: self._serialize_argument(value) for key, value in options.items()},
        )
        try:
            if self.outlined is not None:
                raise IllegalSchedule("no step can follow outline")
            result = method(self, *args, **options)
            legality.check_order(result)
        except IllegalSchedule as error:
            raise IllegalSchedule(f"{applied_step}: {error}") from None
        return dataclasses.replace(result, steps=(*self.steps, applied_step), history=(*self.history, self))

    return apply_and_record


@dataclass(frozen=True)
class RecordedSchedule(ScheduleState):
    steps: tuple[Step, ...] = ()
    outlined: OutlinedKernel | None = None  # Set by `outline`.
    history: tuple[Self, ...] = dataclasses.field(default=(), repr=False, compare=False)  # Before each step.

    @property
    def initial(self) -> Self:
        """The schedule before the first step."""
        return self.history[0] if self.history else self

    def get_handle(self, value: ValueReference) -> Handle:
        """Return a handle of `value`, which every schedule that is derived from this one accepts."""
        if isinstance(value, Handle):
            return value
        if isinstance(value, str) and (label := LABEL_PATTERN.fullmatch(value)):
            number, step_count = int(label[1]), int(label[2] or 0)
            if step_count > len(self.steps):
                raise IllegalSchedule(f"value {value!r} needs {step_count} earlier steps, got {len(self.steps)}")
            return self._list_schedules()[step_count].get_handle(number)
        if isinstance(value, UOp):
            matches = [value] if value in self.revision.numbers else []
        elif isinstance(value, str):
            matches = [node for node in self.nodes if node.op is Op.LOAD and node.array.arg == value]
        else:
            matches = self.nodes[value : value + 1]
        if len(matches) != 1:
            raise IllegalSchedule(
                f"value {value!r} must be the number of a computed value, or a buffer that is loaded once"
            )
        return Handle(self.revision, matches[0])

    def get_handles(self, values: Iterable[ValueReference]) -> list[Handle]:
        return [self.get_handle(value) for value in values]

    def get_axis_handle(self, name: str) -> Handle:
        return Handle(self.revision, self.get_axis(name))

    def get_value(self, value: ValueReference) -> UOp:
        """Return the node that `value` is in this schedule. A staged value has become the load of its stage."""
        return self.get_handle(value).resolve_value(self.revision)

    def get_loops(self, *axes: Handle) -> list[str]:
        """Return the names of the axes that `axes` were split, merged, renamed or copied into, outermost first."""
        current_axes = {axis for handle in axes for axis in handle.resolve_axes(self.revision)}
        return [axis.arg for axis in self.sort_axes(current_axes)]

    def replay(self, steps: Iterable[Sequence[Any]]) -> Self:
        for name, args, options in steps:
            if name not in _PRIMITIVES:
                raise IllegalSchedule(
                    f"there is no primitive {name!r}; the primitives are {', '.join(sorted(_PRIMITIVES))}"
                )
            self = getattr(self, name)(*args, **options)
        return self

    def __str__(self) -> str:
        return "\n".join(map(str, self.steps))

    def _list_schedules(self) -> list[Self]:
        """Return the schedule after each number of steps, from none to all."""
        return [*self.history, self]

    def _serialize_argument(self, argument: Any) -> Any:
        """Return `argument`, or the label of a handle or a node.

        A label is the value's number in the earliest IR that has it, so that it is independent of the steps since:
        "%8" before the first step, or "%8@3" after three steps.
        """
        if not isinstance(argument, Handle | UOp):
            return argument
        origins = {handle.revision: handle.node for handle in self.get_handle(argument).trace_origins()}
        self.get_value(argument)  # The handle of an unrelated schedule raises here.
        step_count, revision = next(
            (count, schedule.revision)
            for count, schedule in enumerate(self._list_schedules())
            if schedule.revision in origins
        )
        label = f"%{revision.numbers[origins[revision]]}"
        return f"{label}@{step_count}" if step_count else label
