"""Tests `python -m benchmarks.document` on invented timings."""

import json
import re
import shlex
import subprocess

import pytest

from benchmarks.__main__ import parse_arguments
from benchmarks.document import __main__ as command
from benchmarks.document.page import render_page
from benchmarks.document.results import MeasurementError
from benchmarks.document.sections import SECTIONS
from benchmarks.report import UNDER_TEST

ENVIRONMENT = {"commit": "a" * 40, "processor": "Test CPU", "threads": 2, "versions": {"uopc": "9.9", "torch": "8.8"}}


def build_section(arguments, timeout=None):
    """Return a section whose rows have ratios of 8 and 0.5 against the first peer, which is the fastest, or fail."""
    settings = parse_arguments(shlex.split(arguments))
    peer_seconds = {peer: 0.08 * (index + 1) for index, peer in enumerate(settings.peers)}
    rate = {"unit": "GB/s", "achieved": 5, "limit": 20}
    rows = [
        {"name": "faster", "seconds": peer_seconds | {UNDER_TEST: 0.01}, "rate": rate},
        {"name": "slower a|b", "seconds": peer_seconds | {UNDER_TEST: 0.16}, "notes": ["inductor: inexact"]},
        {"name": "incorrect", "error": "AssertionError: off by 1"},
    ]
    return {
        "arguments": arguments,
        "peers": settings.peers,
        "dtype": settings.dtype,
        "shard_count": settings.shard.step,
        "rows": [row | {"suite": settings.suites[0]} for row in rows],
    }


def render_sections(*names):
    sections = {name: build_section(SECTIONS[name].arguments) for name in names}
    return render_page({"environment": ENVIRONMENT, "sections": sections})


def test_the_page_reports_means_slower_rows_failures_and_subsets():
    page = render_sections("engines", "models", "winograd")
    assert "uopc 9.9 at commit `aaaaaaaaaa`" in page
    assert r"| the faster of OpenVINO and ONNX Runtime | 3, 1 failed | 2.00x | 1 | 0.50x, slower a\|b |" in page
    assert r"| Inference engines | slower a\|b | OpenVINO | 80.00 ms | 160.00 ms | 0.50x |" in page
    assert "| faster | 80.00 ms | 160.00 ms | 10.00 ms | 8.00x | 5.0 GB/s | 25% |" in page
    assert "| faster | 80.00 ms | 160.00 ms | 10.00 ms | 16.00x | 8.00x |" in page  # Winograd over default and eager.
    assert "3 (a subset)" in page and "incorrect, failed: `AssertionError: off by 1`" in page


@pytest.mark.parametrize("names", [[], ["winograd"], ["kernels", "steps"], list(SECTIONS)], ids=len)
def test_any_subset_of_sections_renders_valid_tables(names):
    page = render_sections(*names)
    assert "\n\n## Winograd's algorithm\n\n" in page  # docs/numerics.md links to this heading.
    cpu_text = page.partition("## GPU")[0]
    assert [name for name, section in SECTIONS.items() if f"`{section.arguments}`" in cpu_text] == names
    for block in page.split("\n\n"):
        if "|---|" in block:
            assert len({len(re.findall(r"(?<!\\)\|", line)) for line in block.splitlines()}) == 1, block


@pytest.fixture
def run_command(monkeypatch, tmp_path):
    """Return a function that runs the command in `tmp_path`, and returns its exit status and the stored sections."""
    monkeypatch.setattr(command, "describe_environment", lambda: ENVIRONMENT)
    monkeypatch.setattr(command, "measure_section", build_section)
    monkeypatch.setattr(command, "SECTIONS", {name: SECTIONS[name] for name in ("engines", "matmul", "models")})

    def run_main(*flags):
        exit_status = command.main(["--output-directory", str(tmp_path), *flags])
        return exit_status, list(json.loads((tmp_path / "performance.json").read_text())["sections"])

    return run_main


@pytest.mark.parametrize(
    ("error", "expected_sections"),
    [(subprocess.TimeoutExpired("matmul", 1), ["engines"]), (MeasurementError("crashed"), ["engines", "models"])],
)
def test_resume_measures_only_missing_sections(error, expected_sections, run_command, monkeypatch, tmp_path):
    errors, measured_suites = [error], []

    def measure_section(arguments, timeout):
        if arguments.startswith("matmul") and errors:
            raise errors.pop()
        measured_suites.append(arguments.split()[0])
        return build_section(arguments)

    monkeypatch.setattr(command, "measure_section", measure_section)
    assert run_command("--timeout", "100") == (1, expected_sections)
    (tmp_path / "charts/stale.svg").touch()
    assert run_command("--resume")[0] == 0
    assert sorted(measured_suites) == ["engines", "matmul", "models"]
    assert [path.name for path in (tmp_path / "charts").iterdir()] == ["matmul.svg"]
    assert "(charts/matmul.svg)" in (tmp_path / "performance.md").read_text()


@pytest.mark.parametrize("flags", [["--resume"], ["--sections", "models"]])
def test_results_of_another_commit_are_not_extended(flags, run_command, monkeypatch, capsys):
    assert run_command("--sections", "engines") == (0, ["engines"])
    monkeypatch.setattr(command, "describe_environment", lambda: ENVIRONMENT | {"commit": "b" * 40})
    assert run_command(*flags) == (2, ["engines"])
    assert "its commit is 'aaaa" in capsys.readouterr().err
    assert run_command("--from-json") == (0, ["engines"])
