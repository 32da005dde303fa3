"""Benchmark results and their text format."""

import platform
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import torch

from benchmarks.backends import BASELINES

UNDER_TEST = "ours"  # The key of the backend under test in `Row.seconds`.
NAME_WIDTH = 46
MAX_ERROR_LENGTH = 300


@dataclass(frozen=True)
class Rate:
    unit: str
    achieved: float
    limit: float


@dataclass
class Row:
    suite: str
    name: str
    seconds: dict[str, float] = field(default_factory=dict)
    rate: Rate | None = None
    kernels: int | None = None
    fallbacks: dict[str, int] = field(default_factory=dict)
    peak_bytes: dict[str, int] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    error: str | None = None

    def compute_ratio(self, peers: tuple[str, ...] = BASELINES) -> float | None:
        """Return the time of the fastest of `peers` divided by that of the backend under test."""
        times = [self.seconds[peer] for peer in peers if peer in self.seconds]
        return min(times) / self.seconds[UNDER_TEST] if times and not self.error else None

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"ratio": self.compute_ratio()}


def describe_error(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:MAX_ERROR_LENGTH]


def describe_processor() -> str:
    """Return the CPU's name and instruction set, and its CPUID family, since a virtual machine may hide the model."""
    cpuinfo = Path("/proc/cpuinfo")
    text = cpuinfo.read_text() if cpuinfo.exists() else ""
    model, family = re.search(r"model name\s*: (.*)", text), re.search(r"cpu family\s*: (.*)", text)
    details = torch.backends.cpu.get_cpu_capability()
    if family:
        details = f"family {family[1]}, {details}"
    return f"{model[1] if model else platform.machine()} ({details})"


def format_duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    if seconds >= 0.001:
        return f"{seconds * 1e3:.2f} ms"
    return f"{seconds * 1e6:.1f} us"


def _format_cell(text: str, column: str) -> str:
    return text.rjust(max(11, len(column) + 1))


def format_header(suite: str, peers: list[str], backend: str) -> str:
    columns = "".join(_format_cell(peer, peer) for peer in peers) + _format_cell(backend, UNDER_TEST)
    return f"\n{suite.upper():{NAME_WIDTH}}{columns}   ratio"


def format_row(row: Row, peers: list[str]) -> str:
    if row.error:
        return f"{row.name:{NAME_WIDTH}} FAILED {row.error}"
    cells = [
        _format_cell(format_duration(row.seconds[name]) if name in row.seconds else "-", name)
        for name in [*peers, UNDER_TEST]
    ]
    line = f"{row.name:{NAME_WIDTH}}{''.join(cells)}" + (
        f"{ratio:7.2f}x" if (ratio := row.compute_ratio()) else " " * 8
    )
    if rate := row.rate:
        line += f"{rate.achieved:8.1f} {rate.unit:7} {rate.achieved / rate.limit:4.0%} of {rate.limit:<4.0f}"
    if row.kernels is not None:
        line += f"  kernels: {row.kernels}"
    if "dynamo" in row.seconds:
        line += f"  over Dynamo: {(row.seconds[UNDER_TEST] - row.seconds['dynamo']) * 1e6:+.1f} us"
    details = list(row.notes)
    if row.fallbacks:
        details.append("ATen fallbacks: " + ", ".join(f"{op} x{count}" for op, count in sorted(row.fallbacks.items())))
    if row.peak_bytes:
        details.append("peak memory: " + ", ".join(f"{name} {n / 1e6:.0f} MB" for name, n in row.peak_bytes.items()))
    return "\n    ".join([line, *details])


def summarize_rows(rows: list[Row], peers: list[str]) -> dict[str, dict[str, Any]]:
    """Return the geometric mean and the worst ratio of `rows`, against the faster baseline and against each peer."""
    groups = {peer: (peer,) for peer in peers}
    for group in (BASELINES, ("onnxruntime", "openvino")):
        if set(group) <= set(peers):
            groups = {"the faster of " + " and ".join(group): group} | groups
    summary = {}
    for label, group in groups.items():
        if ratios := [(ratio, row.name) for row in rows if (ratio := row.compute_ratio(group))]:
            worst, worst_row = min(ratios)
            mean = geometric_mean(ratio for ratio, _ in ratios)
            summary[label] = {"geometric_mean": mean, "rows": len(ratios), "worst": worst, "worst_row": worst_row}
    return summary


def format_summary(rows: list[Row], peers: list[str]) -> str:
    template = "against {}: geometric mean {geometric_mean:.2f}x over {rows} rows, worst {worst:.2f}x ({worst_row})"
    lines = [template.format(label, **statistics) for label, statistics in summarize_rows(rows, peers).items()]
    if failed := [row.name for row in rows if row.error]:
        lines.append(f"FAILED, and excluded from the means: {', '.join(failed)}")
    return "\n".join(lines)
