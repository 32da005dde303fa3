"""Helpers over a schedule's axes and their extents, which the CPU and GPU heuristics share."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ..analysis.kernel import estimate_point_count, get_axis_names
from ..ir import UOp, get_size_hint
from .primitives import Schedule


def round_up_pow2(number: int) -> int:
    return 1 << max(number - 1, 0).bit_length()


def round_down_pow2(number: int) -> int:
    return 1 << max(number, 1).bit_length() - 1


def get_extent_hint(schedule: Schedule, name: str | None) -> int:
    """Return the hint of the extent of axis `name`, and at least 1."""
    return max(get_size_hint(schedule.get_axis(name).extent), 1) if name else 1


def estimate_iterations(schedule: Schedule, loops: Iterable[str]) -> int:
    return estimate_point_count(map(schedule.get_axis, loops))


def move_to_end(axes: Iterable[UOp], last_axis: UOp | None) -> list[UOp]:
    return sorted(axes, key=lambda axis: axis is last_axis)


def merge_axes(schedule: Schedule, axes: Sequence[UOp]) -> Schedule:
    """Merge `axes`, if there are several, into one that has the name of the first."""
    return schedule.merge(*get_axis_names(axes)) if len(axes) > 1 else schedule
