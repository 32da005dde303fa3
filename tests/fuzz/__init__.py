"""Seeded fuzzers. `python -m tests.fuzz --help` lists them, and `harness.py` defines their interface."""
