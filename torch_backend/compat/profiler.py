"""The state of torch's profiler, and the range that Dynamo records for it."""

from __future__ import annotations

import contextlib

import torch
from torch._dynamo import symbolic_convert
from torch.autograd import profiler


def is_profiler_enabled() -> bool:
    return profiler._is_profiler_enabled


def disable_profiler_range() -> None:
    """Disable the profiler range around loading this graph's arguments.

    Dynamo emits calls to enter and exit that range whether or not a profiler runs. They cost 20% of a small call.
    """
    if (frame := getattr(symbolic_convert.tls, "current_tx", None)) is not None:
        patch = contextlib.ExitStack()
        patch.enter_context(torch._dynamo.config.patch(record_runtime_overhead=False))
        frame.output.add_cleanup_hook(patch.close)
