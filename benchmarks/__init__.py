"""Benchmarks of uopc against its peers. Run `python -m benchmarks --help`; read `case.py`, then `runner.py`."""
