"""`uopc.export`: takes a module or an exported program, and writes a directory with a library that runs it.

Read `library.py` first. `files/` has the files that are copied into each export: the C runtime, its header, `model.py`.
"""
