"""Checks that the committed performance page is what the committed results render."""

import json

from benchmarks.document.page import render_page
from tests.support import REPOSITORY_ROOT

DOCS_DIRECTORY = REPOSITORY_ROOT / "docs"


def test_the_committed_page_matches_the_committed_results():
    expected = render_page(json.loads((DOCS_DIRECTORY / "performance.json").read_text()))
    assert (DOCS_DIRECTORY / "performance.md").read_text() == expected, "run `make docs-performance ARGS=--from-json`"
