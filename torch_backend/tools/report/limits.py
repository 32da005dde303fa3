"""Measure a device's peak memory bandwidth for a working set, and its peak arithmetic throughput."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from uopc.codegen import ir
from uopc.codegen.analysis.kernel import KernelAnalysis
from uopc.codegen.ir import DType, UOp, monoids
from uopc.codegen.ir.dtype import BFLOAT16, FLOAT32, INT8, INT32
from uopc.codegen.ir.index import compute_offset, get_row_major_strides
from uopc.codegen.pipeline import generate_program
from uopc.codegen.schedule import Schedule, Variant
from uopc.codegen.schedule.cpu.trip_counts import MAX_STREAMS
from uopc.codegen.schedule.instructions import INSTRUCTIONS
from uopc.codegen.targets.cpu import INSTRUCTION_SETS, CpuTarget
from uopc.codegen.toolchain.host import get_host_isa
from uopc.lowering.dtypes import FROM_TORCH, TO_TORCH
from uopc.lowering.plan import Kernel, Storage

from ...runtime.cpu import CpuRuntime
from ...timing import measure_seconds_per_call

TRIAL_COUNT = 5  # A peak is the best of this many trials.
MIN_COPY_BYTES = 1 << 20  # Below this, a copy measures the call overhead rather than the memory.
MAX_COPY_BYTES = 1 << 30  # Larger than any cache.
BYTES_PER_TRIAL = 1 << 28  # Milliseconds of work on a CPU; a GPU gets more.
CACHED_ROWS = 64  # Rows of each operand of the multiply-adds, which must fit in L1.
ROUNDS = 100  # The operands are read ROUNDS**2 times, which takes milliseconds and so hides thread start-up.


def _measure_min_seconds(call: Callable[[], Any], call_count: int, device: torch.device) -> float:
    return min(measure_seconds_per_call(call, call_count, device) for _ in range(TRIAL_COUNT))


def measure_bandwidth(working_set: int, device: torch.device) -> float:
    """Return the bandwidth of a copy whose source and destination together take about `working_set` bytes."""
    rounded_down = 1 << (min(max(working_set, MIN_COPY_BYTES), MAX_COPY_BYTES).bit_length() - 1)
    return _measure_copy_bandwidth(rounded_down, device, torch.get_num_threads())


@functools.cache
def _measure_copy_bandwidth(working_set: int, device: torch.device, threads: int) -> float:
    source, destination = torch.ones(2, working_set // 8, dtype=torch.float32, device=device)
    call_count = max(1, BYTES_PER_TRIAL // working_set) * (1 if device.type == "cpu" else 8)
    return working_set / _measure_min_seconds(lambda: destination.copy_(source), call_count, device)


def build_read_benchmark(memory: torch.Tensor) -> tuple[Callable[[], Any], int]:
    """Return a call that only reads the dense tensor `memory`, in several streams per thread, and its byte count.

    Its bandwidth depends on page placement and on other users of the memory bus, so interleave its timings with those
    of the code that it is compared with.
    """
    threads = torch.get_num_threads()
    lanes = INSTRUCTION_SETS[get_host_isa()].vector_bytes // 4
    # Shortening the streams by an odd number of vectors makes them cross page boundaries at different times.
    shape = (threads, MAX_STREAMS, memory.nbytes // (4 * threads * MAX_STREAMS * lanes) - 17, lanes)
    task, stream, step, lane = axes = list(map(ir.axis, ("worker", "stream", "step", "lane"), shape))
    (total,) = ir.reduce(monoids.SUM, [_load_dense("x", FLOAT32, axes)], [step])
    schedule = _schedule_store(total, [task, stream, lane]).upcast("lane").upcast("stream", "unroll")
    return _compile_schedule(schedule.parallel("worker"), x=memory), 4 * math.prod(shape)


def measure_flops(dtype: torch.dtype, device: torch.device) -> float:
    """Return the higher of the library matmul's FLOP/s, which may use matrix units, and a CPU's peak for `dtype`."""
    return _measure_arithmetic_throughput(dtype, device, torch.get_num_threads())


@functools.cache
def _measure_arithmetic_throughput(dtype: torch.dtype, device: torch.device, threads: int) -> float:
    size, library_flops = 1024 if device.type == "cpu" else 8192, 0.0
    if dtype.is_floating_point:
        matrix = torch.rand(size, size, device=device, dtype=dtype, generator=torch.Generator(device))
        library_flops = 2 * size**3 / _measure_min_seconds(lambda: matrix @ matrix, 2, device)
    if device.type != "cpu":
        return library_flops
    return max(library_flops, _measure_peak_flops(FROM_TORCH[dtype], threads))


def _measure_peak_flops(dtype: DType, threads: int) -> float:
    """Return the FLOP/s of a register tile, two vectors wide, with enough accumulators to fill every FMA pipeline."""
    isa, accumulator_dtype = INSTRUCTION_SETS[get_host_isa()], dtype.compute_dtype if dtype.is_float else INT32
    instructions = (INSTRUCTIONS[name] for name in isa.dot_instructions if dtype in (BFLOAT16, INT8))
    instruction = next(
        (candidate for candidate in instructions if candidate.accumulator_dtype is accumulator_dtype), None
    )
    lanes, rows = isa.vector_bytes // accumulator_dtype.itemsize, isa.registers * 3 // 8
    k_extent = CACHED_ROWS * instruction.shape.k if instruction else CACHED_ROWS
    operand_dtype = dtype if instruction else accumulator_dtype
    names, shape = ("worker", "i", "j", "round", "repeat", "k"), (threads, rows, 2 * lanes, ROUNDS, ROUNDS, k_extent)
    task, i, j, *reduction_axes = axes = list(map(ir.axis, names, shape))
    a, b = (_load_dense(axis.arg * 2, operand_dtype, [task, axis, axes[-1]]).cast(accumulator_dtype) for axis in (i, j))
    schedule = _schedule_store(ir.reduce(monoids.DOT, [a * b], reduction_axes)[0], [task, i, j])
    if instruction:
        schedule = schedule.tensorize(instruction.name)
    for axis_name in ("i", "j"):
        operands = KernelAnalysis(schedule.sink).contractions[0].values[0].src
        operand = next(x for x in operands if schedule.get_axis(axis_name) in x.free)
        schedule = schedule.stage(operand, "worker", ["k", axis_name], fresh=f"_of_{axis_name}")
    schedule = schedule.split("j", lanes, "lane").upcast("lane").upcast("j", "unroll").upcast("i", "unroll")
    call = _compile_schedule(schedule.parallel("worker"))
    return 2 * math.prod(shape) / min(_measure_min_seconds(call, 2, torch.device("cpu")) for _ in range(TRIAL_COUNT))


def _load_dense(name: str, dtype: DType, axes: Sequence[UOp]) -> UOp:
    return ir.load(
        ir.buffer(name, dtype), compute_offset(tuple(axes), get_row_major_strides(axis.extent for axis in axes))
    )


def _schedule_store(value: UOp, axes: Sequence[UOp]) -> Schedule:
    target = _load_dense("out", value.dtype, axes)
    return Schedule.of(ir.sink([ir.store(target.array, target.index, value, axes)]))


def _compile_schedule(schedule: Schedule, **inputs: torch.Tensor) -> Callable[[], torch.Tensor]:
    """Compile `schedule`, and return a call that runs it. Buffers that are not in `inputs` are filled with ones."""
    device, target, runtime = torch.device("cpu"), CpuTarget(get_host_isa()), CpuRuntime()
    sink = schedule.initial.sink
    program = generate_program(sink, "limit", target, [Variant(schedule)])
    runtime.load_image(runtime.link_programs([(program, target.compile(program))]), {sink: program})
    buffers = {
        access.array.arg: Storage(
            access.array.arg, access.array.dtype, device, (ir.const(access.index.high + 1),), (ir.ONE,), ""
        )
        for access in KernelAnalysis(sink).accesses
    }
    call, table = runtime.build_kernel_call(Kernel(sink, buffers, device, ()))
    tensors = [
        inputs[storage.name]
        if storage.name in inputs
        else torch.ones(storage.shape[0].arg, dtype=TO_TORCH[storage.dtype])
        for storage in table.tensors
    ]
    result = tensors[list(table.tensors).index(buffers["out"])]

    def run_kernel() -> torch.Tensor:
        call(tensors, ())
        return result

    return run_kernel
