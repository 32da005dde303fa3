"""Run a section in a subprocess, and reduce the runner's output to what `docs/performance.json` stores."""

import json
import shlex
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from benchmarks.__main__ import parse_arguments
from benchmarks.report import describe_processor

ROOT = Path(__file__).parents[2]
PACKAGES = ("uopc", "torch", "transformers", "torchao", "openvino", "onnxruntime")
MEASURED_PATHS = ("benchmarks/*.py", "codegen", "lowering", "torch_backend")
STORED_FIELDS = ("suite", "name", "seconds", "rate", "peak_bytes", "notes", "error")
SIGNIFICANT_DIGITS = 4


class MeasurementError(Exception):
    pass


def _run_git(*arguments: str) -> str:
    return subprocess.run(["git", *arguments], cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def describe_environment() -> dict[str, Any]:
    """Return everything that must be equal for two sections to appear on one page."""
    if changes := _run_git("status", "--porcelain", "--", *MEASURED_PATHS):
        raise MeasurementError(f"the page names the commit that it measures; commit these changes first:\n{changes}")
    return {
        "commit": _run_git("rev-parse", "HEAD"),
        "processor": describe_processor(),
        "threads": torch.get_num_threads(),
        "versions": {package: version(package) for package in PACKAGES},
    }


def load_sections(path: Path, environment: dict[str, Any]) -> dict[str, Any]:
    """Return the sections stored at `path`. Raise if they were not measured in `environment`."""
    if not path.exists():
        return {}
    stored = json.loads(path.read_text())
    for key, current in environment.items():
        if (previous := stored["environment"][key]) != current:
            raise MeasurementError(
                f"cannot add to {path}: its {key} is {previous!r}, but this run's is {current!r}; "
                "delete the file, or measure all sections without --resume"
            )
    return stored["sections"]


def _round_float(text: str) -> float:
    return float(f"{float(text):.{SIGNIFICANT_DIGITS}g}")


def measure_section(arguments: str, timeout: float | None) -> dict[str, Any]:
    """Run `python -m benchmarks` with `arguments` for at most `timeout` seconds, and return the section to store."""
    argv = shlex.split(arguments)
    settings = parse_arguments(argv)
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "results.json")
        command = [sys.executable, "-m", "benchmarks", *argv, "--json", str(path)]
        exit_status = subprocess.run(command, cwd=ROOT, timeout=timeout).returncode
        suite_results = json.loads(path.read_text(), parse_float=_round_float)["suites"] if path.exists() else {}
    rows = [row for suite in suite_results.values() for row in suite["rows"]]
    # The runner exits with 1 if a row failed, which the page reports. Any other status means that rows are missing.
    expected_status = 1 if any(row["error"] for row in rows) else 0
    if exit_status != expected_status or not rows:
        raise MeasurementError(f"`python -m benchmarks {arguments}` exited with {exit_status} after {len(rows)} rows")
    return {
        "arguments": arguments,
        "peers": settings.peers,
        "dtype": settings.dtype,
        "shard_count": settings.shard.step,
        "wall_seconds": round(time.monotonic() - start),
        "rows": [{field: row[field] for field in STORED_FIELDS if row[field]} for row in rows],
    }
