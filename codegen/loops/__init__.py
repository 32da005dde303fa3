"""Lowers a schedule to statements. Start with `nest.py`.

`build.py` assigns every reduction and stage to a loop, `peel.py` peels loop tails, `unroll.py` unrolls axes, and
`linearize.py` orders the value definitions.
"""
