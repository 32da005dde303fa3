"""A seeded slice of `python -m tests.fuzz programs`, and a check that it detects an injected bug."""

import pytest
import torch

from tests.fuzz.programs import draw_trial
from uopc.lowering.registry import RULES


@pytest.mark.parametrize(("engine", "count"), [("interpreted", 200), ("compiled", 25)])
def test_random_programs_match_eager(engine, count):
    passed_count = 0
    for seed in range(count):
        trial, program = draw_trial(seed, engine)
        outcome, mismatch = trial.run_program(program)
        assert outcome != "failed", f"program {seed}:\n{trial.shrink_program(program).format_source()}{mismatch}"
        if outcome == "passed":
            passed_count += 1
    assert passed_count >= 0.9 * count


def test_an_injected_bug_is_detected_and_shrunk(monkeypatch):
    monkeypatch.setitem(RULES, torch.ops.aten.flip.default, lambda context, x, dims: x)
    trials = (draw_trial(seed, "interpreted") for seed in range(200))
    trial, program = next(
        pair for pair in trials if "flip" in pair[1].format_source() and pair[0].run_program(pair[1])[0] == "failed"
    )
    (line,) = trial.shrink_program(program).lines.values()
    assert "flip" in line
