"""Render a report as plain text: an overview of bounded length, or the full details."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path

from uopc.codegen.listing import Listing
from uopc.lowering.source_lines import SourceLine

from .records import FallbackReport, GraphReport, ReportData, Timing

# These limits keep the overview to about three screens for a model of any size.
MAX_KERNEL_ROWS = 80  # Summed over all graphs.
MAX_GRAPHS = 8
MAX_SECTION_ROWS = 10
DETAILS_HINT = (
    "More: print(report.kernels[n]) for one kernel, print(report.details()) for all, or report.save('report.html')."
)


def format_overview(report: ReportData) -> str:
    calls: dict[tuple[str, str], list[FallbackReport]] = {}
    for call in report.fallbacks:
        calls.setdefault((call.operator, call.reason), []).append(call)
    groups = sorted(calls.values(), key=len, reverse=True)
    lines = _format_heading(report, MAX_SECTION_ROWS)
    lines += _format_section(
        "ATen calls", [f"{len(group):3} x {group[0]}  {_format_location(group[0].lines)}" for group in groups]
    )
    tables = [_format_kernel_rows(report, part) for part in report.parts[:MAX_GRAPHS]]
    # Find the largest row limit per table that fits the total, so that long tables use what short ones leave.
    max_rows = max(
        n for n in range(MAX_KERNEL_ROWS + 1) if sum(min(n, len(rows)) for rows in tables) <= MAX_KERNEL_ROWS
    )
    for part, rows in zip(report.parts, tables, strict=False):
        counts = f"{format_count(len(part.kernels), 'kernel')}, {len(rows)} distinct"
        lines += (
            "",
            f"{_format_title(part)}: {counts}, {format_count(len(part.fallbacks), 'ATen call')}",
            *_truncate_rows(rows, max_rows),
        )
        if part.graph_break:
            lines.append(f"  Graph break: {part.graph_break}")
    if omitted_graphs := report.parts[MAX_GRAPHS:]:
        lines += ("", f"... and {format_count(len(omitted_graphs), 'more graph')}")
    return "\n".join([*lines, "", DETAILS_HINT] if report.parts else lines)


def format_details(report: ReportData) -> str:
    lines = _format_heading(report, None)
    for part in report.parts:
        lines += ("", *_format_steps(part))
    for part in report.parts:
        for listing in part.listings:
            lines += ("", f"Source of {listing.name} in {part.name}", listing.source.rstrip())
    return "\n".join(lines)


def explain_missing_graph(report: ReportData) -> str:
    likely_cause = ": the function computes nothing on tensors, or Dynamo skips it, as it does most of torch's own code"
    return f"Dynamo captured no graph{'' if report.left_to_eager else likely_cause}."


def list_eager_reasons(report: ReportData) -> list[str]:
    """Return the reasons for running eagerly that are not already shown as a graph's graph break."""
    graph_breaks = {part.graph_break for part in report.parts}
    return [reason for reason in report.left_to_eager if reason not in graph_breaks]


def format_summary(report: ReportData) -> str:
    counts = {"graph": len(report.parts), "kernel": len(report.kernels), "ATen call": len(report.fallbacks)}
    return ", ".join(format_count(number, noun) for noun, number in counts.items())


def format_count(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def format_duration(seconds: float) -> str:
    return f"{seconds * 1e3:.2f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.1f} µs"


def format_throughput(timing: Timing | None) -> str:
    if timing is None or not timing.rate:
        return ""
    return f"{timing.rate / 1e9:.1f} G{timing.unit}/s, {timing.share:.0%} of the limit"


def _format_heading(report: ReportData, max_rows: int | None) -> list[str]:
    slowest = [
        f"{format_duration(seconds):>9}  {call_count:3} x {step.name}  {format_throughput(step.timing)}"
        for step, call_count, seconds in report.slowest()
    ]
    return [
        f"uopc report on {report.title}: {format_summary(report)}",
        *([] if report.parts else [explain_missing_graph(report)]),
        *_format_section("Left to eager", list_eager_reasons(report), max_rows),
        *_format_section("Slowest first", slowest, max_rows),
    ]


def _format_section(title: str, rows: Sequence[str], max_rows: int | None = MAX_SECTION_ROWS) -> list[str]:
    return ["", title, *_truncate_rows(rows, max_rows)] if rows else []


def _truncate_rows(rows: Sequence[str], max_rows: int | None) -> list[str]:
    lines = [f"  {row}".rstrip() for row in rows[:max_rows]]
    return lines if len(lines) == len(rows) else [*lines, f"  ... and {len(rows) - len(lines)} more"]


def _format_title(part: GraphReport) -> str:
    return f"{part.name} on {', '.join(part.targets) or 'no target'}"


def _format_location(lines: Sequence[SourceLine]) -> str:
    return f"{Path(lines[0].file).name}:{lines[0].number}" if lines else ""


def _format_kernel_rows(report: ReportData, part: GraphReport) -> list[str]:
    """Return a row per distinct kernel: index in `report.kernels`, call count, name, output shapes, source line."""
    call_counts, table = part.listings, dict[Listing, tuple[str, ...]]()
    start = sum(len(earlier.kernels) for earlier in report.parts[: report.parts.index(part)])
    for index, kernel in enumerate(part.kernels, start):
        shapes = list(dict.fromkeys(kernel.writes))
        results = " ".join([*shapes[:2], "..."] if shapes[2:] else shapes)
        row = f"[{index}]", f"{call_counts[kernel.listing]} x", kernel.name, results, _format_location(kernel.lines)
        table.setdefault(kernel.listing, row)
    widths = [max(map(len, column)) for column in zip(*table.values(), strict=True)]
    cells = (zip(row, ">><<<", widths, strict=True) for row in table.values())
    return ["  ".join(f"{cell:{alignment}{width}}" for cell, alignment, width in row) for row in cells]


def _format_steps(part: GraphReport) -> Iterator[str]:
    yield _format_title(part)
    first_indices: dict[Listing, int] = {}
    for index, step in enumerate(part.steps, 1):
        if not step.is_kernel:
            text = "\n  ".join([f"ATen call {step}", *map(str, step.lines)])
        elif (first_index := first_indices.setdefault(step.listing, index)) != index:
            text = f"kernel {step.name}, as in step {first_index}"
        else:
            text = step.format_description()
        yield f"{index:4}. {textwrap.indent(text, ' ' * 6).lstrip()}"
    if part.graph_break:
        yield f"      Graph break: {part.graph_break}"
