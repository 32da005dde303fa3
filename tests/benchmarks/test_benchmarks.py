import json
from collections import Counter
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
import torch

import uopc
from benchmarks import __main__ as command
from benchmarks import chart, measure, report, suites
from benchmarks.backends import Backend
from benchmarks.case import Setup, collect_tensors, declare_inference, declare_normal, declare_training
from benchmarks.check import check_result
from benchmarks.compilation import count_kernels
from benchmarks.report import UNDER_TEST, Row
from uopc.tools.report import limits


@pytest.fixture
def mock_timings(monkeypatch):
    """Report 2 ms for eager and 1 ms for other backends, with limits of 100 GB/s and 100 GFLOP/s."""
    monkeypatch.setattr(
        measure, "time_interleaved", lambda steps, *_: {n: 2e-3 if n == "eager" else 1e-3 for n in steps}
    )
    monkeypatch.setattr(limits, "measure_bandwidth", lambda *_: 1e11)
    monkeypatch.setattr(limits, "measure_flops", lambda *_: 1e11)


def run_benchmarks(monkeypatch, tmp_path, cases, *flags):
    monkeypatch.setattr(suites, "load_suite", lambda *_: cases)
    path = tmp_path / "results.json"
    status = command.main(["kernels", "--peers", "eager", "--json", str(path), *flags])
    return status, json.loads(path.read_text())["suites"]["kernels"]


@pytest.mark.parametrize("suite", ["kernels", "training", "matmul", "conv", "attention", "overhead"])
def test_rows_have_unique_names_and_consistent_shapes_at_gpu_sizes(suite):
    cases = suites.load_suite(suite, Setup("cuda", seed=1))
    assert len({case.name for case in cases}) == len(cases)
    for case in cases:
        if case.exportable:
            assert collect_tensors(case.start(lambda function: function, *case.build(Setup("meta")))()), case.name


def test_the_seed_changes_some_shapes():
    first, repeated, other = (
        [case.name for case in suites.load_suite("kernels", Setup(seed=seed))] for seed in (0, 0, 1)
    )
    assert first == repeated != other


def test_shards_cover_every_row_once(capsys):
    def list_rows(*flags):
        command.main(["overhead", "conv", "--list", *flags])
        return capsys.readouterr().out.splitlines()

    assert sorted(row for i in range(3) for row in list_rows("--shard", f"{i}/3")) == sorted(list_rows())


@pytest.mark.parametrize(
    "flags",
    [
        ["nonsense"],
        ["--shard", "2/2"],
        ["--options", "{"],
        ["--threads", "0"],
        ["compile", "--baseline", "HEAD"],
        ["--warm", "--baseline", "HEAD"],
    ],
)
def test_invalid_arguments_are_rejected(flags):
    with pytest.raises(SystemExit):
        command.parse_arguments(flags)


def test_the_tolerance_is_twice_the_eager_error():
    exact, eager = [torch.zeros(3, dtype=torch.float64)], [torch.full((3,), 0.01)]
    check_result([torch.full((3,), -0.019)], eager, lambda: exact)
    for wrong in (torch.full((3,), 0.021), torch.full((3,), torch.nan), eager[0].double(), eager[0][:2]):
        with pytest.raises(AssertionError):
            check_result([wrong], eager, lambda: exact)
    with pytest.raises(AssertionError):
        check_result([torch.tensor([1])], [torch.tensor([2])], lambda: [torch.tensor([1])])


@pytest.mark.quick
def test_a_wrong_row_is_reported_and_the_rest_run(mock_timings, monkeypatch, tmp_path):
    cases = [
        declare_inference("wrong", lambda x: x + torch.compiler.is_compiling(), declare_normal(5)),
        declare_inference("mm", torch.mm, declare_normal(100, 100), declare_normal(100, 100)),
        declare_training("square", lambda x: x * x, declare_normal(1000)),
    ]
    status, results = run_benchmarks(monkeypatch, tmp_path, cases, "--backend", "eager")
    wrong, mm, square = results["rows"]
    assert status == 1 and "off by" in wrong["error"] and not wrong["seconds"]
    assert mm["ratio"] == 2 and mm["rate"] == {"unit": "GFLOP/s", "achieved": pytest.approx(2), "limit": 100}
    assert square["rate"]["achieved"] == pytest.approx(3 * 4000 / 1e-3 / 1e9)
    assert results["summary"]["eager"]["rows"] == 2


def test_a_row_fails_unless_kernels_ran(monkeypatch):
    counts = SimpleNamespace(graphs=1, kernels=5, fallbacks=Counter(mm=1))
    monkeypatch.setattr(uopc, "statistics", lambda: counts, raising=False)
    case, under_test, row = declare_inference("case", abs), Backend(UNDER_TEST, "uopc"), Row("suite", "case")
    with pytest.raises(AssertionError, match="no kernel"), count_kernels(case, under_test, row):
        counts.graphs += 1
    with count_kernels(case, under_test, row):
        counts.graphs += 1
        counts.kernels += 2
        counts.fallbacks["sort"] += 1
    assert (row.kernels, row.fallbacks) == (2, {"sort": 1})


def test_the_ratio_uses_the_faster_baseline():
    rows = [
        Row("suite", "wins", {"eager": 9.0, "inductor": 8.0, UNDER_TEST: 1.0}),
        Row("suite", "loses", {"eager": 1.0, "inductor": 4.0, UNDER_TEST: 2.0}),
    ]
    summary = report.summarize_rows(rows, ["eager", "inductor"])["the faster of eager and inductor"]
    assert summary == {"geometric_mean": pytest.approx(2), "rows": 2, "worst": 0.5, "worst_row": "loses"}


def test_peak_memory_counts_simultaneously_live_tensors():
    x = torch.ones(1000)
    assert measure.measure_peak_bytes(lambda: x.exp().sin().cos(), Setup()) == 2 * x.nbytes


def test_peak_memory_includes_the_arena():
    x = torch.ones(100, 100)
    compiled = torch.compile(lambda x: (x @ x @ x).sum(), backend="uopc")
    compiled(x)
    assert measure.measure_peak_bytes(lambda: compiled(x), Setup()) >= x.nbytes


def test_the_chart_shows_speedups_slowdowns_and_failures(tmp_path):
    rows = [
        Row("suite", "wins", {"eager": 3.0, UNDER_TEST: 1.0}),
        Row("suite", "<loses> $x$", {"eager": 1.0, UNDER_TEST: 2.0}),
        Row("suite", "broken", error="no"),
    ]
    results = {"hardware": "a CPU", "dtype": "float32", "dynamic": False, "backend": "uopc"}
    chart.draw_chart(
        [results | {"suites": {"suite": {"rows": [row.to_json() for row in rows]}}}], tmp_path / "chart.svg"
    )
    texts = {text.strip() for text in ElementTree.parse(tmp_path / "chart.svg").getroot().itertext()}
    assert {"3.00x", "0.50x", "<loses> $x$", "failed"} <= texts
