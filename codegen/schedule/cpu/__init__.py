"""Default schedules for CPUs. Read `heuristic.py` first.

The vector axis is chosen first. It is either a spatial axis (`elementwise.py`, and the column reductions of
`reductions.py`) or a reduction axis (the row reductions). For contractions and attention, read `selection.py`:
`tilings.py` enumerates the candidates, and `tiling_costs.py` estimates their cycles.
"""

from .heuristic import schedule_for_cpu

__all__ = ["schedule_for_cpu"]
