"""The public `Report` class, which adds text and HTML rendering to the collected data."""

from __future__ import annotations

import os
from pathlib import Path

from . import page, text
from .records import ReportData


class Report(ReportData):
    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write the report to `path` as one self-contained HTML page."""
        Path(path).write_text(page.render_page(self), encoding="utf-8", errors="backslashreplace")
        return Path(path)

    def details(self) -> str:
        """Return every step with its source lines, reasons and schedule, followed by the code of each kernel."""
        return text.format_details(self)

    def _repr_html_(self) -> str:
        return page.render_iframe(self)

    def __str__(self) -> str:
        return text.format_overview(self)

    def __repr__(self) -> str:
        return f"<uopc report on {self.title}: {text.format_summary(self)}>"
