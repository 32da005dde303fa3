"""Wall-clock time of calls on any device."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import torch


def measure_seconds_per_call(call: Callable[[], Any], call_count: int, device: torch.device) -> float:
    """Return the mean wall-clock seconds of `call` over `call_count` calls, synchronising `device` around them."""
    synchronize = torch.get_device_module(device).synchronize
    synchronize(device)
    start = time.perf_counter()
    for _ in range(call_count):
        call()
    synchronize(device)
    return (time.perf_counter() - start) / call_count
