"""Plot the ratios in results files, one bar per row. The log scale makes equal slowdowns and speedups equally long."""

import argparse
import json
import math
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

SPEEDUP_COLOR, SLOWDOWN_COLOR = "#2166ac", "#d6402b"
INCHES_PER_ROW = 0.17
ROWS_PER_HEADING = 5  # The height of a panel's title and axis.


def _draw_panel(axes: Axes, title: str, rows: list[dict[str, Any]], exponent_range: tuple[int, int]) -> None:
    rows = sorted(rows, key=lambda row: row["ratio"] or 0)
    for position, row in enumerate(rows):
        if ratio := row["ratio"]:
            log_ratio = math.log2(ratio)
            bar = axes.barh(position, log_ratio, color=SPEEDUP_COLOR if ratio >= 1 else SLOWDOWN_COLOR)
            axes.bar_label(bar, [f"{ratio:.2f}x"], padding=2)
        else:
            axes.text(0, position, " failed" if row["error"] else " no peer", color=SLOWDOWN_COLOR, va="center")
    if ratios := [row["ratio"] for row in rows if row["ratio"]]:
        mean = geometric_mean(ratios)
        axes.axvline(math.log2(mean), color="gray", linestyle="--", linewidth=0.8, zorder=0)
        title += f"\ngeometric mean {mean:.2f}x, worst {min(ratios):.2f}x"
    exponents = range(exponent_range[0], exponent_range[1] + 1)
    axes.axvline(0, color="black", linewidth=0.8)
    axes.set_xticks(exponents, [f"{2.0**exponent:g}x" for exponent in exponents])
    axes.set_yticks(range(len(rows)), [row["name"] for row in rows])
    axes.set(xlim=(exponent_range[0] - 0.5, exponent_range[1] + 0.5), ylim=(-0.7, len(rows) - 0.3))
    axes.set_title(title, loc="left")
    axes.spines[["top", "right"]].set_visible(False)


def draw_chart(runs: list[dict[str, Any]], output: Path, baseline: str = "the faster of eager and Inductor") -> None:
    panels = []
    for run in runs:
        conditions = f"{run['hardware']}, {run['dtype']}"
        if run["dynamic"]:
            conditions += ", dynamic shapes"
        panels += [(f"{suite}: {conditions}", results["rows"]) for suite, results in run["suites"].items()]
    log_ratios = [math.log2(row["ratio"]) for _, rows in panels for row in rows if row["ratio"]]
    exponent_range = math.floor(min([-1, *log_ratios])), math.ceil(max([1, *log_ratios]))
    heights = [len(rows) for _, rows in panels]
    with rc_context({"font.size": 8, "svg.fonttype": "none", "svg.hashsalt": "uopc", "text.parse_math": False}):
        inches = INCHES_PER_ROW * (sum(heights) + ROWS_PER_HEADING * len(panels))
        figure = Figure(figsize=(9, inches), layout="constrained")
        grid = figure.subplots(len(panels), squeeze=False, height_ratios=heights)
        for axes, (title, rows) in zip(grid[:, 0], panels, strict=True):
            _draw_panel(axes, title, rows, exponent_range)
        figure.supxlabel(f"time of {baseline}, divided by {runs[0]['backend']}'s")
        figure.savefig(output, metadata={"Date": None})  # With the fixed salt, equal results give an equal file.


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("results", nargs="+", type=Path, help="files written by `python -m benchmarks --json`")
    parser.add_argument("-o", "--output", type=Path, default="chart.svg")
    arguments = parser.parse_args()
    draw_chart([json.loads(path.read_text()) for path in arguments.results], arguments.output)
