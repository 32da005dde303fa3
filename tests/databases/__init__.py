"""Runs PyTorch's modules, optimizers, autograd functions, custom and higher-order operators through uopc.

`cases.py` turns each database into programs, and `compare.py` compares them with eager. Importing the databases
freezes `torch.backends` flags, so this runs in a separate process: `python -m tests.databases --help`.
"""
