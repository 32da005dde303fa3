"""The backend's uses of private torch APIs, and its patches of torch. Each file has one concern.

Each patch states the torch behaviour that needs it, and `tests/torch_backend/compat` demonstrates that behaviour.
Start with `aot_autograd.py`, `runtime_wrappers.py` and `autograd_function.py`, which every training graph goes through.
"""
