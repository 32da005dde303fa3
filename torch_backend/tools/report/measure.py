"""Time each step of a graph on its real inputs, and compare each kernel with the machine's peak throughput."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable
from typing import Any

import torch

from uopc.codegen.analysis.kernel import KernelAnalysis, estimate_point_count
from uopc.codegen.ir import Op, UOp, get_size_hint
from uopc.lowering.dtypes import TO_TORCH
from uopc.lowering.memory import compute_storage_bytes
from uopc.lowering.plan import Call, Kernel

from ...compiler import get_graph_devices
from ...timing import measure_seconds_per_call
from ..trial.recording import RecordedGraph
from ..trial.snapshot import overwrite_tensor
from ..trial.stepping import Breakpoint, build_stepper
from . import limits
from .records import Timing

SAMPLE_COUNT = 5  # Enough for the median to ignore an outlier or two.
SECONDS_PER_SAMPLE = 1e-3  # Long enough for the clock's resolution, and for a GPU's queue to fill.


def measure_steps(graph: RecordedGraph) -> dict[Kernel | Call, Timing]:
    """Return the timing of each step of `graph`. Equal kernels are timed once.

    A step is repeated back to back, so its data stays in the cache if it fits.
    """
    timings: dict[Kernel | Call, Timing] = {}
    kernel_timings: dict[tuple[torch.device, UOp], Timing] = {}
    device = max(
        get_graph_devices(graph.compilation.source), key=lambda d: d.type != "cpu", default=torch.device("cpu")
    )

    def measure_step(stop: Breakpoint) -> Any:
        step, result = stop.step, stop.run()
        if isinstance(step, Kernel):
            if (key := (step.device, step.sink)) not in kernel_timings:
                saved = {s: stop.tensors[s].clone() for s in step.written}  # A kernel may accumulate in place.
                kernel_timings[key] = _compute_throughput(step, _measure_seconds(stop.run, step.device))
                for storage, content in saved.items():
                    overwrite_tensor(stop.tensors[storage], content)
            timings[step] = kernel_timings[key]
        elif not step.is_barrier and step.origin.operator.startswith("aten."):  # Others may have side effects.
            timings[step] = Timing(_measure_seconds(stop.run, device))
        return result

    if graph.calls:
        build_stepper(graph.compilation)(graph.calls[0], measure_step)
    return timings


def _measure_seconds(call: Callable[[], Any], device: torch.device) -> float:
    call_count = math.ceil(SECONDS_PER_SAMPLE / measure_seconds_per_call(call, 1, device))
    return statistics.median(measure_seconds_per_call(call, call_count, device) for _ in range(SAMPLE_COUNT))


def _compute_throughput(kernel: Kernel, seconds: float) -> Timing:
    analysis = KernelAnalysis(kernel.sink)
    bytes_moved = 0
    for name, storage in kernel.buffers.items():
        for op in (Op.LOAD, Op.STORE):
            accessed_bytes = sum(
                analysis.estimate_access_bytes(access)
                for access in analysis.accesses
                if (access.op, access.array.arg) == (op, name)
            )
            bytes_moved += min(accessed_bytes, get_size_hint(compute_storage_bytes(storage)))
    rates = [Timing(seconds, bytes_moved / seconds, limits.measure_bandwidth(bytes_moved, kernel.device), "B")]
    contractions = [node for node in analysis.contractions if node.values[0].dtype.is_float]
    if flop_count := sum(2 * estimate_point_count(node.free.union(node.ranges)) for node in contractions):
        float_accesses = (access for access in analysis.accesses if access.array.dtype.is_float)
        dtype = TO_TORCH[max(float_accesses, key=analysis.estimate_access_bytes).array.dtype]
        rates.append(Timing(seconds, flop_count / seconds, limits.measure_flops(dtype, kernel.device), "FLOP"))
    return max(rates, key=lambda rate: rate.share or 0)
