"""Analyses of a kernel's memory accesses, used by lowering, the fuser and the schedulers.

Start with `KernelAnalysis`. `contraction.py` classifies the axes of a matmul, and `windows.py` those of a convolution.
"""
