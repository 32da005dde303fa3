"""Benchmarks of exported models against their peers: `python -m benchmarks.exported --help`."""
