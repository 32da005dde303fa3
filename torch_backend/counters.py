"""Process-wide counters, with which programs and tests can verify what was compiled."""

from __future__ import annotations

import copy
from collections import Counter
from dataclasses import dataclass, field


@dataclass
class Statistics:
    graphs: int = 0
    kernels: int = 0  # Generated kernels in those graphs.
    fallbacks: Counter[str] = field(default_factory=Counter)  # ATen calls in those graphs, by operator.
    cached_graphs: int = 0  # Graphs that were loaded from the disk cache, with no lowering and no compiler run.


PROCESS_STATISTICS = Statistics()


def statistics() -> Statistics:
    """Return a snapshot of the counters of everything that this process has compiled."""
    return copy.deepcopy(PROCESS_STATISTICS)
