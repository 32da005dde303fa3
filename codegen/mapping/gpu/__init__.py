"""GPU mapping onto thread blocks. Start with `threads.py`."""
