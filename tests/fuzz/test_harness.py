import importlib

import pytest

from tests.fuzz.harness import FUZZERS, SKIPPED, FuzzFailure, main, run_fuzzer


def run_example_seed(seed):
    if seed == 11:
        raise FuzzFailure("first line\nsecond line", "mismatch")
    if seed == 13:
        raise ValueError("an\nerror")
    return SKIPPED if seed % 2 == 0 else None


def test_failures_are_reported_and_skipped_seeds_are_not_counted(capsys):
    assert run_fuzzer(run_example_seed, 10, 4) == ({"mismatch": 1, "failed": 1, "passed": 2}, 2)
    assert capsys.readouterr().out == "seed 11: first line\nsecond line\nseed 13: ValueError: an error\n"


def test_the_run_stops_at_max_failures():
    assert run_fuzzer(run_example_seed, 9, 100, max_failures=1) == ({"passed": 1, "mismatch": 1}, 1)


@pytest.mark.parametrize("name", FUZZERS)
def test_each_fuzzer_has_an_entry_point_and_a_help_text(name, capsys):
    assert callable(importlib.import_module(f"tests.fuzz.{name}").run_seed)
    with pytest.raises(SystemExit, match="0"):
        main([name, "--help"])
    assert "--start" in capsys.readouterr().out
