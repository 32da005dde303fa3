"""The command line and the runner of every fuzzer. A seed selects the same program in every run.

A fuzzer is a module with `run_seed(seed, **options)`, which raises on a failure and may return a label for the summary.
It may also define `add_arguments(parser)` for its options, and `format_summary()` for a further line of the summary.
"""

import argparse
import collections
import faulthandler
import importlib
import itertools
import os
import tempfile

from tqdm import tqdm

FUZZERS = (
    *("programs", "training", "structured", "products", "packed", "quantised"),
    *("ragged", "chains", "writes", "layouts", "schedules", "producers", "gpu_shapes"),
)
SKIPPED = "skipped"  # The label of a seed that the fuzzer's options exclude. It does not count towards `--count`.


class FuzzFailure(AssertionError):
    """A failure whose `report` is printed unabridged, and which the summary counts under `label`."""

    def __init__(self, report, label="failed"):
        super().__init__(report)
        self.label = label


def run_fuzzer(run_seed, start, count, max_failures=None, verbose=False):
    """Call `run_seed` on `count` seeds from `start`. Return the count of each label, and the number of failures."""
    label_counts, failure_count = collections.Counter(), 0
    with tqdm(total=count, disable=None) as progress:
        for seed in itertools.count(start):
            if label_counts.total() == count or failure_count == max_failures:
                break
            progress.set_description(f"seed {seed}")
            if verbose:
                print(f"running seed {seed}", flush=True)
            report = None
            try:
                label = run_seed(seed) or "passed"
            except FuzzFailure as failure:
                label, report = failure.label, str(failure)
            except Exception as error:
                label, report = "failed", f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"
            if report is not None:
                failure_count += 1
                with tqdm.external_write_mode():
                    print(f"seed {seed}: {report}", flush=True)
            if label != SKIPPED:
                label_counts[label] += 1
                progress.update()
    return label_counts, failure_count


def main(argv=None):
    """Run the fuzzer that `argv` names, and return the exit status."""
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description="Run one of the seeded fuzzers.")
    parser.add_argument("name", choices=FUZZERS)
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="see `python -m tests.fuzz NAME --help`")
    command = parser.parse_args(argv)
    fuzzer = importlib.import_module(f"{__package__}.{command.name}")

    parser = argparse.ArgumentParser(prog=f"{parser.prog} {command.name}", description=fuzzer.__doc__)
    parser.add_argument("--start", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=1000, help="the number of programs")
    parser.add_argument("--max-failures", type=int, metavar="N", help="stop after N failures")
    parser.add_argument("--verbose", action="store_true", help="print each seed before it runs, to locate a crash")
    if hasattr(fuzzer, "add_arguments"):
        fuzzer.add_arguments(parser)
    options = vars(parser.parse_args(command.arguments))
    runner_options = {name: options.pop(name) for name in ("start", "count", "max_failures", "verbose")}

    faulthandler.enable()  # An access to a guard page kills the process.
    with tempfile.TemporaryDirectory() as cache_directory:  # Thousands of single-use entries would evict real ones.
        os.environ.setdefault("UOPC_CACHE_DIR", cache_directory)
        label_counts, failure_count = run_fuzzer(lambda seed: fuzzer.run_seed(seed, **options), **runner_options)
    for label, count in sorted(label_counts.items()):
        print(f"{count:6} {label}")
    if hasattr(fuzzer, "format_summary"):
        print(fuzzer.format_summary())
    print(f"{label_counts.total()} programs, {failure_count} failed")
    return 1 if failure_count else 0
