"""Compiles one kernel's IR to native code. This package does not import torch.

Read `pipeline.py` first. It passes a kernel through the subpackages in this order: `ir` (what to compute), `schedule`
(the loop order), `loops` (statements), `mapping` (lanes and threads), `math`, `render` (source text) and `toolchain`.
`targets` configures them for each machine.
"""
