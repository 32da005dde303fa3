"""Prints loop nests as source text. `c_family.py` prints the syntax common to C, CUDA and HIP;
dialects add the rest.
"""
