"""CPU mapping. `vectorize.py` maps axes to vector lanes, and `rules.py` then selects efficient operations."""
