"""Fuse the small kernels of a `Plan` into larger ones. Start with `partition.py`, which chooses the kernels to fuse.

`dependency_graph.py` computes the dependencies between steps. `inline.py` puts kernels into one loop nest: `align.py`
maps them onto the same axes, and `patterns.py` checks that the result is profitable. `compose.py` instead makes each
producer a stage, which the schedule computes tile by tile. `bounds.py` converts attention masks to loop bounds, and
`canonical.py` makes equal kernels the same node.
"""

from .partition import fuse_kernels

__all__ = ["fuse_kernels"]
