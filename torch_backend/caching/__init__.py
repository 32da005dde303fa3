"""The disk cache of compiled graphs, with which a new process skips lowering and code generation.

`keys.py` computes the keys, `graphs.py` stores and restores the graphs, `training.py` connects to AOTAutograd's cache,
and `stores.py` exports entries for other machines.
"""
