"""Render a report as one HTML page, from `page.html`, `page.css` and `page.js`. The template autoescapes all values."""

from __future__ import annotations

import functools
import math
from importlib import resources

import jinja2
import pygments
from markupsafe import Markup, escape
from pygments.formatters import HtmlFormatter
from pygments.lexers import get_lexer_by_name
from pygments.token import Token

from . import text
from .records import FallbackReport, GraphReport, ReportData

ROW_HEIGHT, GUTTER_WIDTH = 30, 56  # In pixels. The gutter holds the dependency edges between the steps.
_HIGHLIGHTED_TOKENS = {Token.Comment, Token.Keyword, Token.Literal, Token.Name.Function, Token.Operator.Word}
STAGE_DESCRIPTIONS = {
    "fused": "The fused computation, before scheduling.",
    "scheduled": "The computation over the axes that the schedule created.",
    "loops": "The loop nest, with explicit accumulators.",
    "mapped": "Mapped to the target: tails peeled, loops unrolled, math functions expanded.",
}


def render_page(report: ReportData) -> str:
    calls: dict[tuple[str, str], list[FallbackReport]] = {}
    for fallback in report.fallbacks:
        calls.setdefault((fallback.operator, fallback.reason), []).append(fallback)
    steps = (step for part in report.parts for step in part.steps)
    listings = (listing for part in report.parts for listing in part.listings)
    return _load_template().render(
        report=report,
        calls=sorted(calls.values(), key=len, reverse=True),
        ids={item: number for number, item in enumerate((*steps, *listings))},
    )


def render_iframe(report: ReportData) -> str:
    """Render `report` in an iframe, which isolates the page's styles and scripts from the notebook's."""
    style = "width: 100%; height: 720px; border: 1px solid #8884; border-radius: 6px; resize: vertical"
    content = escape(render_page(report))
    return f'<iframe title="uopc report" sandbox="allow-scripts" style="{style}" srcdoc="{content}"></iframe>'


@functools.cache
def _load_template() -> jinja2.Template:
    files = resources.files(__package__)
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(
        highlight_code=_highlight_code,
        format_duration=text.format_duration,
        format_throughput=text.format_throughput,
        format_count=text.format_count,
        shorten_operator_name=_shorten_operator_name,
    )
    environment.globals.update(
        build_edge_path=_build_edge_path,
        format_aten_nodes=_format_aten_nodes,
        ROW_HEIGHT=ROW_HEIGHT,
        GUTTER_WIDTH=GUTTER_WIDTH,
        STAGE_DESCRIPTIONS=STAGE_DESCRIPTIONS,
    )
    environment.globals.update(
        format_summary=text.format_summary,
        explain_missing_graph=text.explain_missing_graph,
        list_eager_reasons=text.list_eager_reasons,
    )
    environment.globals.update(
        {kind: Markup(files.joinpath(f"page.{kind}").read_text(encoding="utf-8")) for kind in ("css", "js")}
    )
    return environment.from_string(files.joinpath("page.html").read_text(encoding="utf-8"))


def _highlight_code(code: str, language: str = "python") -> Markup:
    """Return `code` as highlighted HTML. Only coloured tokens get an element, which keeps the page small."""
    tokens = get_lexer_by_name(language).get_tokens(code)
    filtered_tokens = (
        (kind if _HIGHLIGHTED_TOKENS.intersection(kind.split()) else Token.Text, part) for kind, part in tokens
    )
    return Markup(pygments.format(filtered_tokens, HtmlFormatter(nowrap=True)))


def _shorten_operator_name(operator: str) -> str:
    """Shorten an operator's name: `aten.add.Tensor` becomes `add`."""
    return operator.split(".")[1] if operator.startswith("aten.") else operator.removesuffix(".default")


def _build_edge_path(start: int, end: int) -> str:
    """Return the SVG path of an edge from step `start` to step `end`. A longer edge curves further left."""
    top, bottom, curve_width = (start + 0.6) * ROW_HEIGHT, (end + 0.4) * ROW_HEIGHT, 12 + 11 * math.log2(end - start)
    left = GUTTER_WIDTH - min(curve_width, GUTTER_WIDTH * 1.3)
    return f"M{GUTTER_WIDTH} {top:.0f}C{left:.0f} {top:.0f} {left:.0f} {bottom:.0f} {GUTTER_WIDTH} {bottom:.0f}"


def _format_aten_nodes(part: GraphReport) -> dict[str, str]:
    lines = {}
    for node in part.aten.graph.nodes:
        if node.op == "call_function":
            arguments = [*map(repr, node.args), *(f"{key}={value!r}" for key, value in node.kwargs.items())]
            name = str(node.target) if hasattr(node.target, "namespace") else getattr(node.target, "__name__", "call")
            lines[node.name] = f"{node.name} = {_shorten_operator_name(name)}({', '.join(arguments)})"
    return lines
