"""`uopc.explain`: a report on how a function is compiled.

`collect.py` runs the function and fills in the records of `records.py`, which `text.py` and `page.py` render.
`measure.py` times the kernels and compares them with the peak throughput from `limits.py`.
"""

from .collect import explain
from .interface import Report
from .records import FallbackReport, GraphReport, KernelReport

__all__ = ["FallbackReport", "GraphReport", "KernelReport", "Report", "explain"]
