"""Time steps in interleaved rounds, and count a step's FLOPs and memory.

This module imports nothing from uopc, because `--baseline` runs it with other revisions.
"""

import ctypes
import ctypes.util
import itertools
import os
import statistics
import time
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry, sdpa_flop_count

from benchmarks.case import Setup, Step

ROUND_COUNT = 9  # Enough for the median to ignore a few outliers.
MIN_ROUND_COUNT = 3  # For steps so slow that they exceed the time budget.
WARM_UP_CALLS = 2  # After the first: CUDA graphs record on the second call and replay from the third.
ARENA_SYMBOL = "uopc_most_bytes"  # The variable in which uopc's CPU driver records the size of its largest arena.


def time_calls(step: Step, calls: int, setup: Setup) -> float:
    """Return the mean wall-clock seconds of `step` over `calls` calls."""
    setup.synchronize_device()
    start = time.perf_counter()
    for _ in range(calls):
        step()
    setup.synchronize_device()
    return (time.perf_counter() - start) / calls


def time_interleaved(steps: dict[str, Step], seconds: float, setup: Setup) -> dict[str, float]:
    """Return the median seconds per call of each of `steps`, spending about `seconds` on each."""
    calls = {name: choose_call_count(step, seconds / ROUND_COUNT, setup) for name, step in steps.items()}
    samples: dict[str, list[float]] = {name: [] for name in steps}
    deadline = time.perf_counter() + seconds * len(steps)
    for round_index in range(ROUND_COUNT):
        if round_index >= MIN_ROUND_COUNT and time.perf_counter() > deadline:
            break
        for name, step in steps.items():
            if calls[name] > 1:
                step()  # Warms the caches again after the previous backend's step.
            samples[name].append(time_calls(step, calls[name], setup))
    return {name: statistics.median(times) for name, times in samples.items()}


def choose_call_count(step: Step, seconds: float, setup: Setup) -> int:
    """Return the number of calls of `step` that take about `seconds`."""
    calls = 1
    while (call_seconds := time_calls(step, calls, setup)) * calls < seconds / 4:
        calls *= 4
    return max(1, round(seconds / call_seconds))


class _FlopCounter(TorchDispatchMode):
    """PyTorch's own counter fails under `autograd.grad` and misses attention on the CPU."""

    flops = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if op.overloadpacket.__name__.startswith("_scaled_dot_product") and "backward" not in op.name():
            query, key, value = (tensor.shape for tensor in args[:3])
            self.flops += sdpa_flop_count(query, (*query[:2], *key[2:]), (*query[:2], *value[2:]))
        elif op is torch.ops.aten._int_mm.default:
            self.flops += 2 * result.numel() * args[0].shape[1]
        elif formula := flop_registry.get(op.overloadpacket):
            self.flops += formula(*args, **(kwargs or {}), out_val=result)
        return result


def count_flops(step: Step) -> int:
    """Count the multiplies and adds in the matmuls, convolutions and attention of an eager `step`, ignoring masks."""
    with _FlopCounter() as counter:
        step()
    return counter.flops


def _find_arena_counter() -> ctypes.c_int64:
    """Return `ARENA_SYMBOL` from the loaded libraries, or a zero if uopc has not loaded its CPU driver."""
    for path in ctypes.util.dllist():
        library = ctypes.CDLL(path, os.RTLD_NOLOAD)
        if hasattr(library, ARENA_SYMBOL):
            return ctypes.c_int64.in_dll(library, ARENA_SYMBOL)
    return ctypes.c_int64()


def measure_peak_bytes(step: Step, setup: Setup) -> int:
    """Return the peak memory that `step` allocates. uopc's largest arena is counted for the whole step."""
    if setup.on_gpu:
        torch.cuda.reset_peak_memory_stats(setup.device)
        before = torch.cuda.memory_allocated(setup.device)
        step()
        return torch.cuda.max_memory_allocated(setup.device) - before
    arena = _find_arena_counter()
    arena.value = 0
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        step()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate((event.nbytes() for event in events), initial=0)) + arena.value
