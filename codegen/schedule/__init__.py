"""Chooses the loop structure of a kernel: the input is a kernel's IR, and the output is a `Schedule`.

Read `primitives.py` first: it defines the transformations. `cpu/` and `gpu/` hold the heuristics that apply them.
For a matmul, a convolution or attention, they choose a `Tiling`, which `contraction.py` applies.
"""

from .handles import Handle
from .kinds import AxisKind, IllegalSchedule
from .primitives import Schedule, Variant
from .recording import Step

__all__ = ["AxisKind", "Handle", "IllegalSchedule", "Schedule", "Step", "Variant"]
