"""The process that runs the working tree's cases with one revision of uopc.

It reads pickled calls of `Worker`'s methods from standard input, and writes their results to standard output.
Neither this module nor any that it imports may use more of uopc than its documented interface.
"""

import contextlib
import gc
import os
import pickle
import sys
import time
import traceback

import torch
from torch import Tensor

from benchmarks import measure, suites
from benchmarks.backends import Backend
from benchmarks.case import Case, Setup, Step
from benchmarks.compilation import build_step, clone_tensors, count_kernels, reset_dynamo
from benchmarks.report import Row, describe_error

MAX_WARM_UP_SECONDS = 0.05  # A longer step is not measurably slowed by the caches that the other process evicted.


class Worker:
    def __init__(self, backend: Backend, setup: Setup) -> None:
        self.backend, self.setup = backend, setup
        self.cases: dict[str, Case] = {}
        self.step: Step | None = None
        self.call_seconds = 0.0
        self.case_context = contextlib.ExitStack()

    def load_suite(self, suite: str) -> None:
        self.cases = {case.name: case for case in suites.load_suite(suite, self.setup)}
        gc.freeze()  # Traversing the objects of imported modules would make every later collection slow.

    def compile_case(self, name: str) -> tuple[float, list[Tensor]]:
        """Compile the case `name` on new inputs, and return the seconds and the result of its first call."""
        self.step = None  # Frees the previous case's inputs.
        self.case_context.close()
        case = self.cases[name]
        self.case_context.enter_context(reset_dynamo(case, 1))
        values = case.build(self.setup)
        with count_kernels(case, self.backend, Row("", name)):
            self.step = build_step(case, self.backend, values, self.setup)
            self.setup.synchronize_device()
            start = time.perf_counter()
            result = self.step()
            self.setup.synchronize_device()
            seconds = time.perf_counter() - start
        return seconds, clone_tensors(result)

    def calibrate_step(self, sample_seconds: float) -> tuple[int, float]:
        """Warm up the step, and return the number of calls that take `sample_seconds` and the seconds per call."""
        gc.collect()  # The compiler's garbage must not be collected during a sample.
        for _ in range(measure.WARM_UP_CALLS):
            self.call_seconds = measure.time_calls(self.step, 1, self.setup)
        if self.call_seconds > sample_seconds:
            return 1, self.call_seconds
        return measure.choose_call_count(self.step, sample_seconds, self.setup), self.call_seconds

    def time_sample(self, call_count: int) -> float:
        if self.call_seconds < MAX_WARM_UP_SECONDS:
            self.step()
        return measure.time_calls(self.step, call_count, self.setup)

    def measure_peak_bytes(self) -> int:
        return measure.measure_peak_bytes(self.step, self.setup)


def serve_requests() -> None:
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # What a case prints must not corrupt a reply.
    requests = sys.stdin.buffer
    backend, setup, thread_count, prints_tracebacks = pickle.load(requests)
    torch.set_num_threads(thread_count)
    worker = Worker(backend, setup)
    while requests.peek():
        method, arguments = pickle.load(requests)
        try:
            reply = getattr(worker, method)(*arguments), None
        except Exception as error:
            reply = None, describe_error(error)
            if prints_tracebacks:
                traceback.print_exc()
        pickle.dump(reply, replies)
        replies.flush()
        del reply  # It may hold a step's outputs.


if __name__ == "__main__":
    serve_requests()
