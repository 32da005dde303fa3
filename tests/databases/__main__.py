"""Runs PyTorch's databases other than the operators' through uopc. Whatever `aot_eager` gets right must match eager."""

import argparse
import contextlib
import faulthandler
import random
import re
import sys
import tempfile
from collections import Counter

from .cases import DATABASES, generate_cases, get_entry_name
from .compare import classify_case


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.databases", description=__doc__)
    parser.add_argument("--databases", nargs="+", choices=DATABASES, default=list(DATABASES))
    parser.add_argument("--only", type=re.compile, default="", metavar="REGEX", help="entries whose names match")
    parser.add_argument("--limit", type=int, metavar="N", help="at most N inputs for each entry and call mode")
    parser.add_argument("--sample", type=int, metavar="N", help="a random N of each database's entries")
    parser.add_argument("--seed", type=int, default=0, help="for the choice of entries and of inputs")
    parser.add_argument("--shard", default="1/1", metavar="I/N", help="every Nth entry, starting from the Ith")
    options = parser.parse_args()
    shard = re.fullmatch(r"(\d+)/(\d+)", options.shard)
    if not shard or not 1 <= int(shard[1]) <= int(shard[2]):
        parser.error(f"--shard must be I/N with 1 <= I <= N, got {options.shard!r}")
    options.shard = slice(int(shard[1]) - 1, None, int(shard[2]))
    return options


def select_entries(options):
    for database in options.databases:
        entries = [entry for entry in DATABASES[database][0] if options.only.search(get_entry_name(entry))]
        if options.sample is not None:
            entries = random.Random(options.seed).sample(entries, min(options.sample, len(entries)))
        yield from ((database, entry) for entry in entries)


def main():
    options = parse_arguments()
    faulthandler.enable()
    entries = list(select_entries(options))[options.shard]
    if not entries:
        sys.exit("No entry matches --databases, --only, --sample and --shard.")

    totals, failed = {database: Counter() for database, _ in entries}, []
    for database, entry in entries:
        print(
            name := f"{database} {get_entry_name(entry)}", end=": ", flush=True
        )  # Printed first, to identify a crash.
        verdicts, notes = Counter(), []
        for mode, case in generate_cases(database, entry, options.limit, options.seed):
            verdict, detail = classify_case(case)
            verdicts[verdict] += 1
            if detail:
                notes.append(f"{verdict} [{mode}] {case.description}: {detail}")
        print(dict(verdicts) or "no float32 input on the CPU", *notes, sep="\n    ", flush=True)
        totals[database].update({"entries": 1, "inputs": verdicts.total(), **verdicts})
        if verdicts["wrong"]:
            failed.append(name)

    for database, counts in totals.items():
        print(f"{database}: {dict(counts)}")
    print(f"{len(entries)} entries, {len(failed)} failed.", *failed, sep="\n")
    sys.exit(bool(failed))


if __name__ == "__main__":
    # torch dumps the graphs that it cannot partition into the working directory.
    with tempfile.TemporaryDirectory() as working_directory, contextlib.chdir(working_directory):
        main()
