"""Measure the time of a first call beyond Dynamo's tracing time, in new processes with isolated caches."""

import os
import pickle
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from benchmarks import runner, suites
from benchmarks.backends import PEERS, Backend
from benchmarks.case import Case, Setup
from benchmarks.check import check_result
from benchmarks.compilation import compile_step, count_kernels
from benchmarks.report import UNDER_TEST, Row, describe_error, format_duration

SUITE = "compile"
CACHE_STATES = ("empty caches", "full caches")  # In this order: the first process fills the caches for the second.
# Inductor keeps its precompiled headers under TMPDIR, whatever its own variable says.
CACHE_VARIABLES = ("UOPC_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TMPDIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")
RESOLUTION = 0.01  # Seconds. Dynamo's time varies by more than this, so a smaller difference is noise.


def benchmark_first_calls(case: Case, contenders: list[Backend], setup: Setup, repeats: int) -> list[Row]:
    """Return a row for each cache state, with the first-call time of each of `contenders`."""
    rows = [Row(SUITE, f"{case.name}, {state}") for state in CACHE_STATES]
    dynamo_seconds = statistics.median(_time_new_processes(case, PEERS["dynamo"], setup, 1)[0] for _ in range(repeats))
    for contender in contenders:
        try:
            samples = [_time_new_processes(case, contender, setup, len(CACHE_STATES)) for _ in range(repeats)]
        except RuntimeError as error:
            if contender.name == UNDER_TEST:
                raise
            rows[0].notes.append(f"{contender.name}: {describe_error(error)}")
            continue
        for row, times in zip(rows, zip(*samples, strict=True), strict=True):
            row.seconds[contender.name] = max(statistics.median(times) - dynamo_seconds, RESOLUTION)
    rows[-1].notes.append(f"Dynamo's own time, subtracted from both rows: {format_duration(dynamo_seconds)}")
    return rows


def _time_new_processes(case: Case, contender: Backend, setup: Setup, count: int) -> list[float]:
    """Return the first-call times of `count` consecutive processes that share caches, which start empty."""
    request = pickle.dumps((case.name, contender, setup, torch.get_num_threads()))
    times = []
    with tempfile.TemporaryDirectory() as cache_root:
        environment = os.environ | {name: tempfile.mkdtemp(dir=cache_root) for name in CACHE_VARIABLES}
        for _ in range(count):
            command = [sys.executable, "-m", __name__]
            child = subprocess.run(
                command, input=request, env=environment, cwd=Path(__file__).parents[1], capture_output=True
            )
            if child.returncode:
                raise RuntimeError(f"exit status {child.returncode}: {child.stderr.decode(errors='replace')[-250:]}")
            times.append(float(child.stdout.split()[-1]))
    return times


def _time_first_call(name: str, contender: Backend, setup: Setup, threads: int) -> float:
    torch.set_num_threads(threads)
    case = next(case for case in suites.load_suite(SUITE, setup) if case.name == name)
    with torch.set_grad_enabled(case.grad):
        values = case.build(setup)
        # Also starts the device and its libraries.
        _, expected = compile_step(case, runner.EAGER, values, setup)
        setup.synchronize_device()
        start = time.perf_counter()
        with count_kernels(case, contender, Row(SUITE, name)):
            _, result = compile_step(case, contender, values, setup)
            setup.synchronize_device()
        seconds = time.perf_counter() - start
        if contender.name == UNDER_TEST:
            check_result(result, expected, runner.defer_float64_result(case, values, setup))
    return seconds


if __name__ == "__main__":
    print(_time_first_call(*pickle.load(sys.stdin.buffer)))
