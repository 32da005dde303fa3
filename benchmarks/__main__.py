"""Benchmark uopc against eager and Inductor. A row's ratio is the faster baseline's time divided by uopc's."""

import argparse
import json
import re
import shlex
import sys
import traceback
from pathlib import Path
from typing import Any

import torch

from benchmarks import first_call, report, runner, suites
from benchmarks.backends import BASELINES, PEERS, Backend
from benchmarks.baseline.comparison import compare_with_revision
from benchmarks.case import Case, Setup
from benchmarks.report import UNDER_TEST, Row


def _parse_shard(text: str) -> slice:
    index, count = map(int, text.split("/"))
    if not 0 <= index < count:
        raise argparse.ArgumentTypeError(f"expected I/N with 0 <= I < N, got {text!r}")
    return slice(index, None, count)


def parse_arguments(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add(
        "suites",
        nargs="*",
        metavar="SUITE",
        help=f"any of {', '.join(suites.SUITE_NAMES)} (default: {' '.join(suites.DEFAULT_SUITES)})",
    )
    add("--only", type=re.compile, default="", metavar="REGEX", help="run the rows whose names match")
    add("--device", default="cpu")
    add("--dtype", choices=["float32", "bfloat16", "float16"], help="default: float32, or bfloat16 on a GPU")
    add("--dynamic", action="store_true", help="compile with symbolic sizes")
    add("--threads", type=int, default=torch.get_num_threads())
    add("--seed", type=int, default=0, help="seeds the values and some of the shapes")
    add("--peers", nargs="*", choices=PEERS, default=list(BASELINES), help="default: eager inductor")
    add("--backend", default="uopc", help="the backend under test")
    add("--baseline", metavar="REV", help="time the working tree against this git revision, and against no peer")
    settings = parser.add_mutually_exclusive_group()
    settings.add_argument("--options", type=json.loads, metavar="JSON", help="`options=` for the backend under test")
    settings.add_argument("--mode", help="`mode=` for the backend under test")
    add("--seconds", type=float, default=0.15, help="timing budget per backend and row")
    add("--repeats", type=int, default=1, help="process count per measurement in the compile suite")
    add(
        "--shard",
        type=_parse_shard,
        default="0/1",
        metavar="I/N",
        help="run every Nth row, from row I (the first is 0)",
    )
    add("--warm", action="store_true", help="only compile, to fill the disk caches")
    add("--list", action="store_true", help="only print the rows' names")
    add("--traceback", action="store_true", help="print a failing row's traceback")
    add("--json", type=Path, metavar="FILE", help="write the results here too, after every row")
    arguments = parser.parse_args(argv)
    if unknown := set(arguments.suites) - set(suites.SUITE_NAMES):
        parser.error(f"unknown suite {', '.join(sorted(unknown))}; expected any of {', '.join(suites.SUITE_NAMES)}")
    if min(arguments.threads, arguments.seconds, arguments.repeats) <= 0:
        parser.error("--threads, --seconds and --repeats must be positive")
    if arguments.baseline is not None and (arguments.warm or first_call.SUITE in arguments.suites):
        parser.error(f"--baseline times every row's first call, so it excludes --warm and the {first_call.SUITE} suite")
    if arguments.device.startswith("cuda") and not (arguments.list or torch.cuda.is_available()):
        parser.error(f"--device is {arguments.device!r}, but PyTorch finds no GPU")
    arguments.dtype = arguments.dtype or ("bfloat16" if arguments.device.startswith("cuda") else "float32")
    return arguments


def _describe_conditions(arguments: argparse.Namespace, setup: Setup) -> dict[str, Any]:
    hardware = torch.cuda.get_device_name(setup.device) if setup.on_gpu else report.describe_processor()
    settings = {key: getattr(arguments, key) for key in ("backend", "dtype", "threads", "dynamic", "seed")}
    return {"hardware": hardware, "torch": torch.__version__, **settings}


def _select_peers(suite: str, requested_peers: list[str]) -> list[str]:
    if suite == first_call.SUITE:
        return [name for name in requested_peers if PEERS[name].backend not in (None, "eager")]
    return list(dict.fromkeys([*requested_peers, "dynamo"] if suite == "overhead" else requested_peers))


def _create_backend_under_test(arguments: argparse.Namespace) -> Backend:
    return Backend(UNDER_TEST, arguments.backend, {"options": arguments.options, "mode": arguments.mode})


def _run_case(suite: str, case: Case, arguments: argparse.Namespace, setup: Setup) -> list[Row]:
    backend_under_test = _create_backend_under_test(arguments)
    peers = [PEERS[name] for name in _select_peers(suite, arguments.peers)]
    row = Row(suite, case.name)
    try:
        if arguments.warm:
            runner.warm_caches(case, row, [*peers, backend_under_test], setup)
        elif suite == first_call.SUITE:
            return first_call.benchmark_first_calls(case, [backend_under_test, *peers], setup, arguments.repeats)
        else:
            runner.run_benchmark(case, row, backend_under_test, peers, setup, arguments.seconds)
    except Exception as error:
        row.error = report.describe_error(error)
        if arguments.traceback:
            traceback.print_exc()
    return [row]


def main(argv: list[str]) -> int:
    arguments = parse_arguments(argv)
    setup = Setup(arguments.device, getattr(torch, arguments.dtype), arguments.dynamic, arguments.seed)
    torch.set_num_threads(arguments.threads)
    all_cases = [
        (suite, case) for suite in arguments.suites or suites.DEFAULT_SUITES for case in suites.load_suite(suite, setup)
    ]
    matching = [(suite, case) for suite, case in all_cases if arguments.only.search(case.name)]
    if not matching:
        print(f"no row matches {arguments.only.pattern!r}; see --list", file=sys.stderr)
        return 2
    selected = matching[arguments.shard]
    if arguments.list:
        print(*(f"{suite:12}{case.name}" for suite, case in selected), sep="\n")
        return 0

    conditions = _describe_conditions(arguments, setup)
    print(", ".join(f"{key}: {value}" for key, value in conditions.items()))
    results = {"command": shlex.join(["python", "-m", "benchmarks", *argv]), **conditions, "suites": {}}
    if arguments.baseline is not None:
        return compare_with_revision(selected, _create_backend_under_test(arguments), setup, arguments, results)
    failed = False
    for suite in dict.fromkeys(suite for suite, _ in selected):
        peers = _select_peers(suite, arguments.peers)
        print(report.format_header(suite, peers, arguments.backend), flush=True)
        rows: list[Row] = []
        for case in (case for case_suite, case in selected if case_suite == suite):
            for row in _run_case(suite, case, arguments, setup):
                rows.append(row)
                print(report.format_row(row, peers), flush=True)
                failed |= row.error is not None
            results["suites"][suite] = {
                "rows": [row.to_json() for row in rows],
                "summary": report.summarize_rows(rows, peers),
            }
            if arguments.json:
                arguments.json.write_text(json.dumps(results, indent=1))
        print(report.format_summary(rows, peers), flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
