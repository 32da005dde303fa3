"""`python -m benchmarks --baseline REV`: times the working tree against a git revision, in alternating processes.

Read `comparison.py` first. It controls two processes through `process.py`, each of which runs `worker.py` with its own
copy of uopc. `results.py` decides what is a regression, and formats the rows.
"""
