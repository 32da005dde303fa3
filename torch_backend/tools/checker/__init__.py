"""`uopc.check`: compares uopc's results with eager's, and locates the cause of a mismatch.

`diagnose.py` is the entry point. `compare.py` runs both and applies the tolerance rule of `rounding.py`, with float64
references from `float64_shadow.py`. `locate.py` finds the first step that differs, and `reproduce.py` extracts a
reproducer.
"""

from .diagnose import Agreement, Mismatch, check

__all__ = ["Agreement", "Mismatch", "check"]
