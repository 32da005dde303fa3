"""Runs a plan. `module.py` builds its `GraphModule`; each launch group in it is one call of a small C driver."""
