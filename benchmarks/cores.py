"""Simulate a many-core CPU on one core: `python -m benchmarks.cores`.

A model is compiled for each thread count. The driver splits each launch into chunks as it would for that count, and
every chunk is timed on this core, including the packing that its thread would have to repeat. The chunks are then
assigned to threads by the driver's work-stealing rule. Each launch ends in a barrier, and all time outside kernels is
serial. Shared caches and memory bandwidth are not simulated.
"""

from __future__ import annotations

import argparse
import contextlib
import ctypes
import heapq
import itertools
import re
import struct
import time
from collections import deque
from collections.abc import Callable, Iterator
from ctypes import CFUNCTYPE, POINTER, c_int, c_int64, c_uint, c_void_p
from typing import Any
from unittest import mock

import torch

from benchmarks import suites
from benchmarks.case import Case, Setup
from uopc.runtime import cpu

BARRIER_SECONDS = 2e-6  # Assumed: a few transfers of a contended cache line.
REPEATS = 3
Kernel = CFUNCTYPE(c_int, c_void_p, c_int64, c_int64, c_int64, c_void_p)
Task = CFUNCTYPE(None, c_int64, c_int64, c_void_p)
Chunk = tuple[int, int]


def simulate_launch(chunks: list[Chunk], time_chunk: Callable[[Chunk, int], float]) -> float:
    """Return the simulated duration of one launch, in seconds.

    `chunks` are in the order in which a single thread claims them: its own partition, then the others from the end.
    """
    chunks_per_thread = next((n for n, (a, b) in enumerate(itertools.pairwise(chunks), 1) if a[1] != b[0]), 1)
    ordered = sorted(chunks)
    partitions = [
        deque((chunk, time_chunk(chunk, chunk[0] - 1 if index else -1)) for index, chunk in enumerate(partition))
        for partition in (
            ordered[start : start + chunks_per_thread] for start in range(0, len(ordered), chunks_per_thread)
        )
    ]
    clocks, end = [(0.0, thread, -1) for thread in range(len(partitions))], 0.0
    while any(partitions):
        now, thread, previous = heapq.heappop(clocks)
        if partitions[thread]:
            chunk, seconds = partitions[thread].popleft()
        else:
            chunk, _ = next(filter(None, partitions[thread:] + partitions[:thread])).pop()
            seconds = time_chunk(chunk, previous)
        end = max(end, now + seconds)
        heapq.heappush(clocks, (now + seconds, thread, chunk[1] - 1))
    return end + BARRIER_SECONDS if len(partitions) > 1 else end


class Simulation:
    """Replaces the thread pool and each kernel, so that the real driver produces the chunks."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.chunks: list[Chunk] = []
        self.launch_seconds: list[float] = []
        self.driver_seconds = 0.0
        self.callbacks: list[Any] = [
            CFUNCTYPE(c_int, c_int64, c_int64, c_int64, Task, c_void_p)(lambda *args: args[3](0, 1, args[4]) or 0),
            CFUNCTYPE(c_int, POINTER(c_uint))(lambda count: count.__setitem__(0, threads) or 0),
        ]

    def _create_recorder(self, address: int) -> int:
        kernel = Kernel(address)

        def record_chunk(arguments: int, begin: int, end: int, previous: int, scratch: int) -> int:
            self.chunks.append((begin, end))
            self.run = lambda *chunk: kernel(arguments, *chunk, scratch)
            return 0

        self.callbacks.append(Kernel(record_chunk))
        return ctypes.cast(self.callbacks[-1], c_void_p).value or 0

    def _time_chunk(self, chunk: Chunk, previous: int) -> float:
        start = time.perf_counter()
        self.run(*chunk, previous)
        middle = time.perf_counter()
        self.run(0, 0, -1)  # Measures the call overhead.
        return max(2 * middle - start - time.perf_counter(), 0)

    def _finish_launch(self, _: int) -> None:
        if self.chunks:
            self.launch_seconds.append(simulate_launch(self.chunks, self._time_chunk))
            self.chunks = []

    @contextlib.contextmanager
    def patch_runtime(self) -> Iterator[None]:
        driver, watcher, describe = (
            cpu.load_driver().uopc_run,
            cpu.LaunchCallback(self._finish_launch),
            cpu.CpuRuntime.encode_launch,
        )
        pool = struct.pack("2P", *(ctypes.cast(function, c_void_p).value for function in self.callbacks))

        def describe_with_recorder(runtime: cpu.CpuRuntime, table: Any, *launch: Any) -> None:
            index = len(table.words)
            describe(runtime, table, *launch)
            table.words[index] = self._create_recorder(table.words[index])

        def run_driver(_: bytes, table: bytes, arguments: bytes, __: Any) -> int:
            start = time.perf_counter()
            error_code = driver(pool, table, arguments, watcher)
            self.driver_seconds += time.perf_counter() - start
            return error_code

        with (
            mock.patch.object(cpu.CpuRuntime, "encode_launch", describe_with_recorder),
            mock.patch.object(cpu, "load_driver", lambda: mock.Mock(uopc_run=run_driver)),
        ):
            yield

    def simulate_case(self, case: Case, values: list[Any]) -> float:
        torch.compiler.reset()
        torch.set_num_threads(self.threads)
        launches, serial_seconds = [], []
        with self.patch_runtime():
            step = case.start(lambda function: torch.compile(function, backend="uopc", dynamic=False), *values)
            for _ in range(REPEATS + 1):
                self.launch_seconds, self.driver_seconds, start = [], 0.0, time.perf_counter()
                step()
                serial_seconds.append(time.perf_counter() - start - self.driver_seconds)
                launches.append(self.launch_seconds)
        return min(serial_seconds) + sum(map(min, *launches[1:]))


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cores", description=__doc__)
    parser.add_argument("--only", type=re.compile, default="", metavar="REGEX", help="rows of the `engines` suite")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--threads", type=int, nargs="+", default=[16, 64])
    arguments, setup = parser.parse_args(), Setup("cpu", torch.float32, False, 0)
    for case in suites.load_suite("engines", setup):
        if arguments.only.search(case.name):
            model, example = case.build(setup)
            values = [model, torch.cat([example] * arguments.batch)]
            single_core_seconds = Simulation(1).simulate_case(case, values)
            print(
                f"{case.name}, batch {arguments.batch}: {single_core_seconds * 1e3:.1f} ms on one core",
                end="",
                flush=True,
            )
            for threads in arguments.threads:
                seconds = Simulation(threads).simulate_case(case, values)
                print(
                    f"; {threads} threads {seconds * 1e3:.2f} ms, {single_core_seconds / threads / seconds:.0%}",
                    end="",
                    flush=True,
                )
            print()


if __name__ == "__main__":
    main()
