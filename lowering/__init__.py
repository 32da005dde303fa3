"""Lower a functional aten graph to a `Plan`: fused kernels in the IR, and the ATen calls between them.

Start with `graph.py`, which applies the operator rules in `rules`. `fusion` fuses the resulting kernels, and
`memory.py` assigns their buffers to an arena.
"""
