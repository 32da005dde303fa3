"""Makes any schedule tunable, by exposing the factors of its splits to the autotuner."""

from __future__ import annotations

from .primitives import Schedule
from .tuning import TuningConfig


def tune_split_factors(schedule: Schedule, tuning: TuningConfig) -> Schedule:
    """Replay `schedule` with the split factors that `tuning` selects."""
    steps = list(schedule.steps)
    for index, step in enumerate(steps):
        if step.name == "split":
            axis, factor, *other_args = step.args
            factor = tuning.select_option(f"split {index}", factor, factor * 2, max(factor // 2, 1), factor * 4)
            steps[index] = step._replace(args=(axis, factor, *other_args))
    return schedule.initial.replay(steps) if tuple(steps) != schedule.steps else schedule
