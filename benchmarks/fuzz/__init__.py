"""Searches for programs that uopc makes slower or larger than eager. Start with `programs.py`."""
