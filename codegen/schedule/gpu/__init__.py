"""Default schedules for GPUs. Read `heuristic.py` first; `triton.py` adapts it to Triton's block programming model."""
