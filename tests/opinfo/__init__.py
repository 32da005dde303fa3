"""Runs PyTorch's operator database through uopc, against eager: `python -m tests.opinfo --help`.

Importing the database freezes `torch.backends` flags, so this runs in a separate process.
"""
