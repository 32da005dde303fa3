"""Measure the sections of docs/performance.md, store them in performance.json, and render the page and its charts."""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.document.page import write_page
from benchmarks.document.results import ROOT, MeasurementError, describe_environment, load_sections, measure_section
from benchmarks.document.sections import SECTIONS


def _parse_arguments(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.document", description=__doc__)
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument(
        "--sections",
        nargs="+",
        choices=SECTIONS,
        metavar="NAME",
        help=f"measure only these, and keep the other stored sections of this commit: any of {', '.join(SECTIONS)}",
    )
    mode.add_argument("--resume", action="store_true", help="measure only the sections not yet stored for this commit")
    mode.add_argument("--from-json", action="store_true", help="only render the stored results")
    parser.add_argument(
        "--timeout", type=float, metavar="SECONDS", help="then discard the running section, and render the others"
    )
    parser.add_argument("--output-directory", type=Path, default=ROOT / "docs", help="default: docs")
    arguments = parser.parse_args(argv)
    if arguments.timeout is not None and arguments.timeout <= 0:
        parser.error(f"--timeout must be positive, got {arguments.timeout}")
    if not arguments.output_directory.is_dir():
        parser.error(f"--output-directory {arguments.output_directory} is not a directory")
    return arguments


def _measure_sections(arguments: argparse.Namespace, results_path: Path) -> list[str]:
    """Measure the requested sections, writing `results_path` after each. Return the names of those not measured."""
    start = time.monotonic()
    environment = describe_environment()
    sections = load_sections(results_path, environment) if arguments.resume or arguments.sections else {}
    requested = arguments.sections or [name for name in SECTIONS if name not in sections]
    failed = []
    for index, name in enumerate(requested):
        elapsed = time.monotonic() - start
        print(f"\nSection {index + 1} of {len(requested)}, after {elapsed:.0f} s: {name}", flush=True)
        timeout = arguments.timeout - elapsed if arguments.timeout else None
        try:
            sections[name] = measure_section(SECTIONS[name].arguments, timeout)
        except subprocess.TimeoutExpired:
            print(f"--timeout of {arguments.timeout:g} s expired in section {name}", file=sys.stderr)
            return failed + requested[index:]
        except MeasurementError as error:
            print(error, file=sys.stderr)
            failed.append(name)
        else:
            results = {"environment": environment, "sections": sections}
            results_path.write_text(json.dumps(results, separators=(",", ":")) + "\n")
    return failed


def main(argv: list[str]) -> int:
    arguments = _parse_arguments(argv)
    results_path = arguments.output_directory / "performance.json"
    try:
        unmeasured = [] if arguments.from_json else _measure_sections(arguments, results_path)
    except MeasurementError as error:
        print(error, file=sys.stderr)
        return 2
    if unmeasured:
        print(f"sections not measured: {', '.join(unmeasured)}", file=sys.stderr)
    if not results_path.exists():
        print(f"nothing to render: {results_path} does not exist", file=sys.stderr)
        return 2
    write_page(json.loads(results_path.read_text()), arguments.output_directory)
    return 1 if unmeasured else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
