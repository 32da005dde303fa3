"""Render the performance page and its charts from the contents of `docs/performance.json`."""

from pathlib import Path
from statistics import geometric_mean
from typing import Any

import jinja2

from benchmarks import chart
from benchmarks.document.sections import SECTIONS
from benchmarks.report import UNDER_TEST, Row, format_duration

TEMPLATE = Path(__file__).with_name("performance.md.jinja")
PEER_LABELS = {"inductor": "Inductor", "openvino": "OpenVINO", "onnxruntime": "ONNX Runtime"}


def _get_peer_label(peer: str) -> str:
    return PEER_LABELS.get(peer, peer)


def _describe_baseline(peers: list[str]) -> str:
    labels = " and ".join(map(_get_peer_label, peers))
    return f"the faster of {labels}" if len(peers) > 1 else labels


def _build_row_context(stored: dict[str, Any], peers: list[str]) -> dict[str, Any]:
    row = Row(stored["suite"], stored["name"], stored.get("seconds", {}), error=stored.get("error"))
    seconds = {} if row.error else row.seconds
    peak_bytes = stored.get("peak_bytes", {})
    return {
        "suite": row.suite,
        "name": row.name,
        "error": row.error,
        "notes": stored.get("notes", []),
        "rate": stored.get("rate"),
        "seconds": seconds,
        "uopc_seconds": seconds.get(UNDER_TEST),
        "peak_bytes": peak_bytes,
        "uopc_peak_bytes": peak_bytes.get(UNDER_TEST),
        "fastest_peer": min((peer for peer in peers if peer in seconds), key=seconds.get, default=None),
        "ratio": row.compute_ratio(tuple(peers)),
        "peer_ratios": {peer: row.compute_ratio((peer,)) for peer in peers},
    }


def _build_section_context(name: str, stored: dict[str, Any]) -> dict[str, Any]:
    section = SECTIONS[name]
    rows = [_build_row_context(row, stored["peers"]) for row in stored["rows"]]
    compared_rows = sorted((row for row in rows if row["ratio"]), key=lambda row: row["ratio"])
    return stored | {
        "title": section.title,
        "in_summary": section.in_summary,
        "chart": f"charts/{name}.svg" if section.has_chart else None,
        "baseline": _describe_baseline(stored["peers"]),
        "rows": rows,
        "mean_ratio": geometric_mean(row["ratio"] for row in compared_rows) if compared_rows else None,
        "slower_rows": [row for row in compared_rows if row["ratio"] < 1],
        "worst_row": compared_rows[0] if compared_rows else None,
    }


def _build_section_contexts(results: dict[str, Any]) -> dict[str, dict[str, Any]]:
    stored = results["sections"]
    return {name: _build_section_context(name, stored[name]) for name in SECTIONS if name in stored}


def render_page(results: dict[str, Any]) -> str:
    """Return the Markdown of the page, with whichever sections `results` holds."""
    jinja = jinja2.Environment(
        undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True
    )
    jinja.filters |= {
        "cell": lambda text: text.replace("|", r"\|"),
        "label": _get_peer_label,
        "megabytes": lambda byte_count: f"{byte_count / 1e6:,.0f} MB" if byte_count else "-",
        "ratio": lambda ratio: f"{ratio:.2f}x" if ratio else "-",
        "time": lambda seconds: format_duration(seconds) if seconds else "-",
    }
    template = jinja.from_string(TEMPLATE.read_text())
    return template.render(results["environment"], sections=_build_section_contexts(results))


def write_page(results: dict[str, Any], output_directory: Path) -> None:
    """Write `performance.md` to `output_directory`, and replace the SVG files in its `charts` directory."""
    (output_directory / "performance.md").write_text(render_page(results))
    chart_directory = output_directory / "charts"
    chart_directory.mkdir(exist_ok=True)
    for path in chart_directory.glob("*.svg"):
        path.unlink()
    for name, section in _build_section_contexts(results).items():
        if section["chart"]:
            run = {
                "hardware": results["environment"]["processor"],
                "dtype": section["dtype"],
                "dynamic": False,
                "backend": "uopc",
                "suites": {name: section},
            }
            chart.draw_chart([run], output_directory / section["chart"], section["baseline"])
