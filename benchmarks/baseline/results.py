"""The results of a comparison, the limits that define a regression, and their text format.

As in the other reports, a ratio is the baseline's value divided by the working tree's, so below 1 is worse.
"""

from dataclasses import asdict, dataclass, field
from statistics import geometric_mean
from typing import Any

from benchmarks.report import NAME_WIDTH, UNDER_TEST, format_duration

BASELINE = "baseline"
SIDES = (BASELINE, UNDER_TEST)
MAX_ROW_SLOWDOWN = 1.10
MAX_SUITE_SLOWDOWN = 1.02
MIN_PEAK_BYTES = 4096  # A step may allocate nothing, and differences within a page are irrelevant.
METRICS = ("time", "first call", "peak memory")
CELL_WIDTH = 11


@dataclass
class Comparison:
    suite: str
    name: str
    seconds: dict[str, float] = field(default_factory=dict)  # By side, from the last measurement.
    time_ratios: list[float] = field(default_factory=list)  # Of the first measurement, and of the rerun if any.
    compile_seconds: dict[str, float] = field(default_factory=dict)
    peak_bytes: dict[str, int] = field(default_factory=dict)
    error: str | None = None

    @property
    def is_outlier(self) -> bool:
        """Whether the row needs a rerun. Rerunning only slower rows would bias the means towards the working tree."""
        return not 1 / MAX_ROW_SLOWDOWN <= self.time_ratios[0] <= MAX_ROW_SLOWDOWN

    @property
    def is_regression(self) -> bool:
        return not self.error and max(self.time_ratios) < 1 / MAX_ROW_SLOWDOWN

    def compute_ratios(self) -> dict[str, float]:
        """Return the ratio for each of `METRICS`, or nothing if the row failed."""
        if self.error:
            return {}
        compile_ratio = self.compile_seconds[BASELINE] / self.compile_seconds[UNDER_TEST]
        old_bytes, new_bytes = (max(self.peak_bytes[side], MIN_PEAK_BYTES) for side in SIDES)
        return dict(zip(METRICS, (self.time_ratios[-1], compile_ratio, old_bytes / new_bytes), strict=True))

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"ratios": self.compute_ratios(), "regression": self.is_regression}


def summarize_rows(rows: list[Comparison]) -> dict[str, dict[str, Any]]:
    """Return the geometric mean and the worst ratio of each metric, over the rows that did not fail."""
    summary = {}
    for metric in METRICS:
        if ratios := [(row.compute_ratios()[metric], row.name) for row in rows if not row.error]:
            worst, worst_row = min(ratios)
            mean = geometric_mean(ratio for ratio, _ in ratios)
            summary[metric] = {"geometric_mean": mean, "rows": len(ratios), "worst": worst, "worst_row": worst_row}
    return summary


def list_failures(rows: list[Comparison]) -> list[str]:
    """Return a message for each reason why the suite with `rows` fails the comparison."""
    failures = [f"FAILED, and excluded from the means: {row.name}" for row in rows if row.error]
    failures += [f"SLOWER by more than {MAX_ROW_SLOWDOWN - 1:.0%}: {row.name}" for row in rows if row.is_regression]
    summary = summarize_rows(rows)
    if summary and summary["time"]["geometric_mean"] < 1 / MAX_SUITE_SLOWDOWN:
        failures.append(f"SLOWER by more than {MAX_SUITE_SLOWDOWN - 1:.0%}: the geometric mean of {rows[0].suite}")
    return failures


def _format_line(name: str, cells: list[str]) -> str:
    return f"{name:{NAME_WIDTH}}" + "".join(cell.rjust(CELL_WIDTH) for cell in cells)


def format_header(suite: str) -> str:
    metrics = "".join(metric.rjust(2 * CELL_WIDTH) + " " * CELL_WIDTH for metric in METRICS)
    columns = [BASELINE, "tree", "ratio"] * len(METRICS)
    return f"\n{'':{NAME_WIDTH}}{metrics.rstrip()}\n{_format_line(suite.upper(), columns)}"


def format_row(row: Comparison) -> str:
    if row.error:
        return f"{row.name:{NAME_WIDTH}} FAILED {row.error}"
    values = (
        [format_duration(row.seconds[side]) for side in SIDES],
        [format_duration(row.compile_seconds[side]) for side in SIDES],
        [f"{row.peak_bytes[side] / 1e6:.2f} MB" for side in SIDES],
    )
    cells = []
    for pair, ratio in zip(values, row.compute_ratios().values(), strict=True):
        cells += [*pair, f"{ratio:.2f}x"]
    line = _format_line(row.name, cells)
    if len(row.time_ratios) > 1:
        line += f"  rerun after {row.time_ratios[0]:.2f}x"
    return f"{line}  SLOWER" if row.is_regression else line


def format_summary(rows: list[Comparison]) -> str:
    template = "{}: geometric mean {geometric_mean:.3f}x over {rows} rows, worst {worst:.2f}x ({worst_row})"
    lines = [template.format(metric, **statistics) for metric, statistics in summarize_rows(rows).items()]
    return "\n".join([*lines, *list_failures(rows)])
