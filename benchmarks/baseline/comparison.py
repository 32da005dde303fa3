"""Compile each case in two worker processes, time them in alternating rounds, and check both results against eager."""

import argparse
import contextlib
import itertools
import json
import signal
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor

from benchmarks import runner
from benchmarks.backends import Backend
from benchmarks.baseline import results
from benchmarks.baseline.process import RequestError, WorkerCrashError, WorkerProcess
from benchmarks.baseline.results import BASELINE, Comparison
from benchmarks.case import Case, Setup
from benchmarks.check import check_result
from benchmarks.compilation import compile_step, reset_dynamo
from benchmarks.report import UNDER_TEST, describe_error
from tools import revisions

# Both counts are even, so that each side runs first equally often.
ROUND_COUNT = 16
MIN_ROUND_COUNT = 4  # For steps so slow that they exceed the time budget.
RERUN_ROUND_FACTOR = 2
IDLE_POLL_SECONDS = 0.02  # Longer than a scheduler tick, at which the CPU time of other threads is updated.
IDLE_TIMEOUT_SECONDS = 5

type Workers = dict[str, WorkerProcess]


def compare_with_revision(
    selected: list[tuple[str, Case]],
    backend: Backend,
    setup: Setup,
    arguments: argparse.Namespace,
    document: dict[str, Any],
) -> int:
    """Compare the `selected` rows with `arguments.baseline`, add them to the JSON `document`, and return the status."""
    document[BASELINE] = arguments.baseline
    print(f"baseline: {arguments.baseline}. A ratio is the baseline's value divided by the working tree's.")
    failed = False
    try:
        with start_workers(arguments.baseline, (backend, setup, arguments.threads, arguments.traceback)) as workers:
            for suite in dict.fromkeys(suite for suite, _ in selected):
                for worker in workers.values():
                    worker.call_method("load_suite", suite)
                print(results.format_header(suite), flush=True)
                rows = []
                for case in (case for case_suite, case in selected if case_suite == suite):
                    workers = dict(reversed(workers.items()))  # The sides take turns to compile first.
                    wait_until_idle()
                    rows.append(compare_case(suite, case, workers, setup, arguments))
                    print(results.format_row(rows[-1]), flush=True)
                    document["suites"][suite] = {
                        "rows": [row.to_json() for row in rows],
                        "summary": results.summarize_rows(rows),
                    }
                    if arguments.json:
                        arguments.json.write_text(json.dumps(document, indent=1))
                print(results.format_summary(rows), flush=True)
                failed |= bool(results.list_failures(rows))
    except (revisions.RevisionError, RequestError, WorkerCrashError, TimeoutError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return int(failed)


@contextlib.contextmanager
def start_workers(revision: str, settings: tuple[Any, ...]) -> Iterator[Workers]:
    """Start a worker for `revision` and one for the working tree. Remove their processes and files on exit."""
    with contextlib.ExitStack() as stack:
        previous_handler = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        stack.callback(signal.signal, signal.SIGTERM, previous_handler)
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="uopc-baseline-")))
        revisions.extract_revision(revision, directory / "checkout")
        sides = [(BASELINE, revision, directory / "checkout"), (UNDER_TEST, "the working tree", revisions.ROOT)]
        workers = {}
        for index, (side, label, checkout) in enumerate(sides):
            import_root = directory / str(index)  # Paths of equal length give both processes the same stack alignment.
            revisions.assemble_package(checkout, import_root)
            workers[side] = stack.enter_context(contextlib.closing(WorkerProcess(label, import_root, settings)))
        yield workers


def wait_until_idle() -> None:
    """Wait until the OpenMP threads that ran eager in this process stop spinning."""
    deadline = time.monotonic() + IDLE_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        start = time.process_time()
        time.sleep(IDLE_POLL_SECONDS)
        if time.process_time() - start < IDLE_POLL_SECONDS / 10:
            return
    raise TimeoutError(f"idle threads still spin after {IDLE_TIMEOUT_SECONDS} s; unset OMP_WAIT_POLICY=active")


def compare_case(suite: str, case: Case, workers: Workers, setup: Setup, arguments: argparse.Namespace) -> Comparison:
    row = Comparison(suite, case.name)
    try:
        outputs = {}
        for side, worker in workers.items():
            row.compile_seconds[side], outputs[worker.label] = worker.call_method("compile_case", case.name)
        time_rounds(row, workers, arguments.seconds, 1)
        row.peak_bytes = {side: worker.call_method("measure_peak_bytes") for side, worker in workers.items()}
        if row.is_outlier:
            for worker in workers.values():
                worker.call_method("compile_case", case.name)  # On new inputs, whose addresses can affect the time.
            time_rounds(row, workers, arguments.seconds, RERUN_ROUND_FACTOR)
        row.error = describe_mismatch(case, outputs, setup)
    except WorkerCrashError as error:
        raise WorkerCrashError(f"{error}, at the row {case.name!r} of {suite}") from None
    except RequestError as error:
        row.error = str(error)
    except Exception as error:
        row.error = describe_error(error)
        if arguments.traceback:
            traceback.print_exc()
    return row


def time_rounds(row: Comparison, workers: Workers, seconds: float, round_factor: int) -> None:
    """Record in `row` the median time of each side, and the median of the rounds' ratios, in which drift cancels."""
    calibrations = [worker.call_method("calibrate_step", seconds / ROUND_COUNT) for worker in workers.values()]
    call_count = min(count for count, _ in calibrations)
    round_count = ROUND_COUNT
    if call_count == 1:
        slowest_seconds = max(call_seconds for _, call_seconds in calibrations)
        round_count = min(max(2 * round(seconds / slowest_seconds / 2), MIN_ROUND_COUNT), ROUND_COUNT)
    samples: dict[str, list[float]] = {side: [] for side in workers}
    orders = itertools.cycle([list(workers), list(reversed(workers))])
    for order in itertools.islice(orders, round_count * round_factor):
        for side in order:
            samples[side].append(workers[side].call_method("time_sample", call_count))
    row.seconds = {side: statistics.median(times) for side, times in samples.items()}
    ratios = [old / new for old, new in zip(samples[BASELINE], samples[UNDER_TEST], strict=True)]
    row.time_ratios.append(statistics.median(ratios))


def describe_mismatch(case: Case, outputs: dict[str, list[Tensor]], setup: Setup) -> str | None:
    """Check the `outputs` of each worker against one eager run, and describe those that differ."""
    mismatches = []
    with reset_dynamo(case, 1):
        values = case.build(setup)
        _, expected = compile_step(case, runner.EAGER, values, setup)
        exact = runner.defer_float64_result(case, values, setup)
        for label, actual in outputs.items():
            try:
                check_result(actual, expected, exact)
            except AssertionError as error:
                mismatches.append(f"{label}: {describe_error(error)}")
    return "; ".join(mismatches) or None
