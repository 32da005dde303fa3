"""`python -m benchmarks --baseline`, on a repository whose uopc has only the documented interface."""

import json
import os
import subprocess
import tempfile
from types import SimpleNamespace

import pytest

from benchmarks import __main__ as command
from benchmarks.baseline import comparison, results
from benchmarks.baseline.results import BASELINE, SIDES, Comparison
from benchmarks.case import Setup, declare_inference
from benchmarks.report import UNDER_TEST
from tools import revisions

MOCK_PACKAGE = """
import collections, itertools, types
counter = itertools.count()
def statistics():
    count = next(counter)
    return types.SimpleNamespace(graphs=count, kernels=count, fallbacks=collections.Counter())
"""
EAGER_BACKEND = "def backend(graph, inputs, **settings): return graph.forward"
# By graph: allocates 1 MB more, returns a wrong result, raises, and crashes.
FAULTY_BACKEND = """
import os, signal, torch
def backend(graph, inputs, **settings):
    print("This line must not corrupt a reply.", flush=True)
    shapes = [tuple(tensor.shape) for tensor in inputs]
    if (32, 128) in shapes:
        os.kill(os.getpid(), signal.SIGKILL)
    if (5, 27) in shapes:
        raise ValueError("unsupported graph")
    if (1, 16) in shapes:
        return lambda *values: [output + 1 for output in graph(*values)]
    return lambda *values: (torch.empty(1_000_000, dtype=torch.uint8), graph(*values))[1]
"""


@pytest.fixture
def temporary_root(tmp_path, monkeypatch):
    root = tmp_path / "temporary"
    root.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(root))
    return root


@pytest.fixture
def repository(tmp_path, monkeypatch):
    root = tmp_path / "repository"
    for name in revisions.PACKAGE_DIRECTORIES:
        (root / name).mkdir(parents=True)
        (root / name / "__init__.py").write_text(MOCK_PACKAGE)
    (root / "torch_backend" / "backend.py").write_text(EAGER_BACKEND)
    git = ["git", "-C", root, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-q", "--no-gpg-sign", "-m", "Add a backend"]):
        subprocess.run([*git, *arguments], check=True)
    monkeypatch.setattr(revisions, "ROOT", root)
    return root


def test_each_side_runs_its_own_uopc_and_a_crash_is_cleaned_up(repository, temporary_root, monkeypatch, capsys):
    (repository / "torch_backend" / "backend.py").write_text(FAULTY_BACKEND)
    process_groups, kill_group = set(), os.killpg
    monkeypatch.setattr(os, "killpg", lambda group, number: (process_groups.add(group), kill_group(group, number)))
    path = repository / "results.json"
    flags = ["--only", "add|mlp", "--seconds", "0.001", "--json", str(path)]
    assert command.main(["overhead", "--baseline", "HEAD", *flags]) == 2

    allocating, wrong, raising = json.loads(path.read_text())["suites"]["overhead"]["rows"]
    assert allocating["error"] is None and set(allocating["seconds"]) == set(allocating["compile_seconds"]) == {*SIDES}
    assert allocating["peak_bytes"][UNDER_TEST] - allocating["peak_bytes"][BASELINE] == 1_000_000
    assert wrong["error"].startswith("the working tree: ") and "off by" in wrong["error"]
    assert "HEAD" not in wrong["error"]
    assert raising["error"].startswith("the working tree: ") and "unsupported graph" in raising["error"]
    message = capsys.readouterr().err
    assert "the working tree was killed by SIGKILL" in message and "'mlp gelu 32x128'" in message
    assert not list(temporary_root.glob("uopc-*")) and len(process_groups) == 2
    for group in process_groups:
        with pytest.raises(ProcessLookupError):
            kill_group(group, 0)


@pytest.mark.parametrize("revision", ["missing", "", "--help", "HEAD:codegen"])
def test_an_invalid_revision_is_an_error(revision, repository, temporary_root, capsys):
    assert command.main(["overhead", f"--baseline={revision}"]) == 2
    assert f"the revision {revision!r}" in capsys.readouterr().err
    assert not list(temporary_root.iterdir())


def create_mock_worker(seconds_by_measurement, clock):
    """Return a worker whose samples grow by 1% with each call of either side, as on a machine that drifts."""
    remaining = [None, *seconds_by_measurement]

    def call_method(method, *_):
        if method == "compile_case":
            remaining.pop(0)
            return 1.0, []
        clock.append(None)
        seconds = remaining[0] * 1.01 ** len(clock)
        return {"calibrate_step": (1, seconds), "time_sample": seconds, "measure_peak_bytes": 0}[method]

    return SimpleNamespace(label="mock", call_method=call_method)


@pytest.mark.parametrize(
    ("slowdowns", "is_regression"), [([1.08], False), ([1.2, 1.0], False), ([1.2, 1.15], True), ([0.8, 1.2], False)]
)
def test_a_row_is_a_regression_only_if_the_rerun_agrees(slowdowns, is_regression):
    clock = []
    workers = {BASELINE: create_mock_worker([1, 1], clock), UNDER_TEST: create_mock_worker(slowdowns, clock)}
    case = declare_inference("case", list)
    row = comparison.compare_case("suite", case, workers, Setup(), command.parse_arguments([]))
    assert row.time_ratios == pytest.approx([1 / slowdown for slowdown in slowdowns], rel=1e-3)
    assert row.is_regression == is_regression == ("SLOWER" in results.format_row(row))


@pytest.mark.parametrize(
    ("ratios", "expected"),
    [
        ([0.99, 0.98], []),
        ([0.97, 0.98], ["SLOWER by more than 2%: the geometric mean of suite"]),
        ([0.9, 1.2], ["SLOWER by more than 10%: 0.9"]),
    ],
)
def test_a_suite_fails_on_its_mean_or_on_one_row(ratios, expected):
    ones = dict.fromkeys(SIDES, 1)
    rows = [Comparison("suite", str(ratio), ones, [ratio, ratio], ones, ones) for ratio in ratios]
    assert results.list_failures(rows) == expected
