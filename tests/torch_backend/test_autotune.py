"""The autotuner's search, with mocked timings so that tests are deterministic."""

import pytest
import torch

from tests.support import check
from uopc import autotune
from uopc.codegen.pipeline import generate_program
from uopc.codegen.schedule.tuning import TuningConfig
from uopc.codegen.targets.cuda import CudaTarget


@pytest.fixture(autouse=True)
def use_private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("UOPC_CACHE_DIR", str(tmp_path))


def mock_timings(monkeypatch, decision):
    def benchmark_trials(self, trials):
        return [0.5 if trial.overrides.get(decision) == 1 else 1.0 for trial in trials]

    monkeypatch.setattr(autotune._Search, "_benchmark_trials", benchmark_trials)


def get_schedule(function, *args, **options):
    compiled = check(function, *args, options=options)
    return compiled.graphs[0].get_program(compiled.kernels[0]).schedule


def compute_softmax(x):
    return x.softmax(-1)


@pytest.mark.quick
def test_the_fastest_schedule_is_used_and_cached(monkeypatch):
    x = torch.randn(67, 300)
    mock_timings(monkeypatch, "copies")
    tuned = get_schedule(compute_softmax, x, autotune=True)
    assert tuned != get_schedule(compute_softmax, x)
    monkeypatch.setattr(
        autotune._Search, "find_best_overrides", lambda *_: pytest.fail("the search ran again despite a cached result")
    )
    assert get_schedule(compute_softmax, x, autotune=True) == tuned


def test_a_faster_schedule_with_a_different_result_is_rejected(monkeypatch):
    def generate_miscompiled(sink, name, target, variants):
        program = generate_program(sink, name, target, variants)
        return program if "'copy'" in program.schedule else generate_program(wrong_sink, name, target)

    x = torch.randn(67, 3000)
    wrong_sink = check(lambda x: x * 3, x).kernels[0].sink
    mock_timings(monkeypatch, "copies")
    monkeypatch.setattr(autotune, "generate_program", generate_miscompiled)
    assert get_schedule(lambda x: x * 2, x, autotune=True) == get_schedule(lambda x: x * 2, x)


def test_the_default_schedule_is_used_when_the_time_budget_expires(monkeypatch):
    x = torch.randn(67, 300)
    mock_timings(monkeypatch, "copies")
    assert get_schedule(compute_softmax, x, autotune=True, autotune_seconds=1e-9) == get_schedule(compute_softmax, x)


def test_the_search_preserves_inputs_and_rng_state():
    def run_step(x, w, ids):
        return x.add_(1) @ w, w[ids - 2].exp(), torch.rand(3)

    arguments = torch.randn(40, 70), torch.randn(70, 90), torch.arange(2, 70).repeat(9)
    check(run_step, *arguments, options={"autotune": True, "autotune_seconds": 2}, fallbacks=None, dynamic=True)


def test_a_gpu_schedule_exposes_tunable_splits():
    sink, target, choices = (
        check(compute_softmax, torch.randn(4096, 1024)).kernels[0].sink,
        CudaTarget("sm_90"),
        TuningConfig(),
    )
    default = target.build_tunable_schedules(sink, choices)
    assert str(default[0].schedule) == str(target.schedules(sink)[0].schedule)
    changed = target.build_tunable_schedules(sink, TuningConfig({list(choices.search_space)[-1]: 2}))
    assert (
        generate_program(sink, "kernel", target, changed).source
        != generate_program(sink, "kernel", target, default).source
    )
