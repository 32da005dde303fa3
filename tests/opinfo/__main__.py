"""Runs PyTorch's operator database through uopc. Whatever `aot_eager` gets right must match eager."""

import argparse
import faulthandler
import json
import random
import re
import sys
from collections import Counter
from pathlib import Path

from .compare import run_job
from .jobs import CALL_MODES, DTYPES, create_jobs, format_flag
from .table import write_table
from .tracing import trace_job


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.opinfo", description=__doc__)
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=DTYPES)
    parser.add_argument("--only", type=re.compile, default="", metavar="REGEX", help="operators whose names match")
    parser.add_argument("--limit", type=int, metavar="N", help="at most N inputs for each operator and dtype")
    parser.add_argument("--sample", type=int, metavar="N", help="a random N of the jobs")
    parser.add_argument("--seed", type=int, default=0, help="for the choice of jobs and of inputs")
    parser.add_argument("--shard", default="1/1", metavar="I/N", help="every Nth job, starting from the Ith")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--results", type=Path, metavar="FILE", help="JSON lines; jobs that passed there are skipped")
    parser.add_argument("--table", type=Path, metavar="FILE", help="write which float32 operators need no ATen call")
    parser.add_argument("--traced", action="store_true", help="only trace, and compare strides: no compiler runs")
    mode_group = parser.add_argument_group(
        "call modes", "Several flags apply together. With none, each mode runs in turn."
    )
    for mode, help_text in CALL_MODES.items():
        mode_group.add_argument(format_flag(mode), action="store_true", help=help_text)
    options = parser.parse_args()
    shard = re.fullmatch(r"(\d+)/(\d+)", options.shard)
    if not shard or not 1 <= int(shard[1]) <= int(shard[2]):
        parser.error(f"--shard must be I/N with 1 <= I <= N, got {options.shard!r}")
    if options.traced and (options.results or options.table):
        parser.error("--traced compares no values, so it cannot be combined with --results or --table")
    options.shard = slice(int(shard[1]) - 1, None, int(shard[2]))
    return options


def main():
    options = parse_arguments()
    faulthandler.enable()
    requested_modes = tuple(mode for mode in CALL_MODES if getattr(options, mode))
    selected_jobs = create_jobs(
        options.only,
        options.dtypes,
        [requested_modes] if requested_modes else [(mode,) for mode in CALL_MODES],
        options,
    )
    if options.sample is not None:
        selected_jobs = random.Random(options.seed).sample(selected_jobs, min(options.sample, len(selected_jobs)))
    selected_jobs = selected_jobs[options.shard]
    if not selected_jobs:
        sys.exit("No operator matches --only, --dtypes, --sample and --shard.")

    lines = options.results.read_text().splitlines() if options.results and options.results.exists() else []
    records = {record["job"]: record for record in map(json.loads, lines)}
    for job in selected_jobs:
        if job.name in records and not records[job.name]["failures"]:
            continue
        print(job.name, end=": ", flush=True)  # Printed first, to identify a job that crashes.
        record = records[job.name] = trace_job(job) if options.traced else run_job(job)
        print("FAILED" if record["failures"] else "ok", *record["failures"], sep="\n    ", flush=True)
        if options.results:
            with options.results.open("a") as results_file:
                print(json.dumps(record), file=results_file)

    selected_records = [records[job.name] for job in selected_jobs]
    counts = sum((Counter(record["inputs"]) for record in selected_records), Counter())
    failed = [record["job"] for record in selected_records if record["failures"]]
    print(f"{len(selected_records)} jobs, {len(failed)} failed. Inputs: {dict(counts)}", *failed, sep="\n")
    if options.table:
        write_table(options.table, selected_records, options)
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
