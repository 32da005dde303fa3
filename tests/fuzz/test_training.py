"""A seeded slice of `python -m tests.fuzz training`."""

import collections

import pytest

from tests.fuzz.training import classify_program
from tests.fuzz.training_generator import FAMILY_SIZE, draw_program


@pytest.mark.parametrize("family", [0, 3, 19])
def test_random_training_programs(family):
    outcomes = collections.Counter()
    for seed in range(family * FAMILY_SIZE, family * FAMILY_SIZE + 25):
        outcome, mismatch = classify_program(program := draw_program(seed))
        assert outcome != "failed", f"{program.format_source()}\n{mismatch}"
        outcomes[outcome] += 1
    assert outcomes["passed"] > 12


def test_the_fuzzer_detects_the_mismatches_of_aot_eager():
    assert any(
        classify_program(draw_program(seed), "aot_eager")[0] == "failed" for seed in range(FAMILY_SIZE, 2 * FAMILY_SIZE)
    )
