"""Lowering's uses of private torch APIs, and its corrections of what torch traces.

`operator_corrections.py`, `call_corrections.py` and `mutations.py` restore eager's strides and dtypes. The other files
give private names a typed interface. `tests/lowering/compat` demonstrates the behaviour behind each correction.
"""
