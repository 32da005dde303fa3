"""Runs kernels on a GPU. `launcher.py` launches them, and `replay.py` captures them in CUDA graphs."""
