"""The inputs of a heuristic that describe one request and not the machine, such as the autotuner's decisions."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

T = TypeVar("T")


@dataclass(eq=False)
class TuningConfig:
    """The tuning decisions of one run of a heuristic."""

    overrides: Mapping[str, int] = field(default_factory=dict)  # The index of the option to use, by decision.
    search_space: dict[str, list[Any]] = field(default_factory=dict)  # Recorded as the heuristic runs.
    needs_alternatives: bool = True  # If False, a heuristic may omit the options that take time to find.

    def select_option(self, decision: str, default: T, *alternatives: T) -> T:
        """Record the options of `decision`, and return `default` unless the autotuner selected another."""
        options = list(dict.fromkeys((default, *alternatives)))
        self.search_space[decision] = options
        return options[self.overrides.get(decision, 0) % len(options)]


@dataclass(frozen=True)
class ScheduleOptions:
    """What the caller knows about the buffers of one kernel, and what it allows."""

    frozen_buffers: tuple[str, ...] = ()  # The buffers that hold the same values at every call.
    int4_buffers: tuple[str, ...] = ()  # The frozen int8 buffers whose values are all in [-8, 7].
    shares_weights: bool = False  # Whether packed weights must also suit other sizes and instruction sets.
    winograd: bool = False  # Whether the user allows Winograd's algorithm, which does not keep exact zeros or signs.
    tuning: TuningConfig = field(default_factory=TuningConfig)
