"""Runs a user's function without lasting side effects, for `uopc.explain` and `uopc.check`.

`recording.py` compiles and calls it, recording each graph. `snapshot.py` undoes the call's side effects. `stepping.py`
replays a recorded graph one kernel at a time.
"""
