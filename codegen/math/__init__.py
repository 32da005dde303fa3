"""Target-independent expansions of math functions and 16-bit float conversions into primitive IR operations.

The input is a graph with MATH nodes. The output is scalar arithmetic without loops, tables or calls, accurate to 3 ULP
over the entire range. Start with `expand.py`.
"""

from .expand import ALWAYS_NATIVE, NEEDS_LIBRARY, expand_math
from .half_precision import expand_half_casts

__all__ = ["ALWAYS_NATIVE", "NEEDS_LIBRARY", "expand_half_casts", "expand_math"]
