"""The terms from which fusion and scheduling estimate run time. Each is one physical effect, in cycles of one core.

Their parameters are the fields of `Machine.costs`.
"""

from __future__ import annotations

import math

from ..ir import Op, UOp, get_size_hint
from ..machine import CACHE_LINE_BYTES, Machine


def estimate_traffic_cycles(byte_count: float, machine: Machine) -> float:
    """Return the cycles to pass `byte_count` bytes between two kernels, beyond the cost within a private cache."""
    caches, costs = machine.caches, machine.costs
    if 2 * byte_count <= caches.l2_bytes * machine.workers:
        return 0
    fits_shared_cache = 4 * byte_count <= caches.l3_bytes
    return byte_count * (costs.shared_cache_cycles_per_byte if fits_shared_cache else costs.memory_cycles_per_byte)


def estimate_fetch_cycles(byte_count: float, working_set_bytes: float, machine: Machine) -> float:
    """Return the exposed cycles to prefetch `byte_count` bytes from the shared level that holds the working set."""
    is_cached = working_set_bytes < machine.caches.l3_budget
    line_cycles = machine.costs.l3_line_cycles if is_cached else machine.costs.memory_line_cycles
    return byte_count / CACHE_LINE_BYTES * line_cycles


def estimate_coherence_cycles(byte_count: float, machine: Machine) -> float:
    """Return the cycles to read `byte_count` bytes that another core has just written."""
    return byte_count / CACHE_LINE_BYTES * machine.costs.remote_line_cycles


def estimate_parallel_cycles(serial_cycles: float, task_count: int, barrier_count: int, machine: Machine) -> float:
    """Return the elapsed cycles when `serial_cycles` are divided evenly into `task_count` tasks."""
    costs = machine.costs
    task_cycles = serial_cycles / task_count + costs.task_setup_cycles
    wave_count = math.ceil(task_count / machine.workers) + (costs.imbalance_tasks if machine.workers > 1 else 0)
    return wave_count * task_cycles + barrier_count * costs.barrier_cycles


def estimate_padded_extent(extent: UOp, multiple: int) -> float:
    """Return the hint of `extent`, rounded up to `multiple`. A symbolic extent is padded by half of that on average."""
    if extent.op is Op.CONST:
        return math.ceil(get_size_hint(extent) / multiple) * multiple
    return min(max(get_size_hint(extent), multiple) + multiple / 2, math.ceil(extent.high / multiple) * multiple)
