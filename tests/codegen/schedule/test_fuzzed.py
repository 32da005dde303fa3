"""A seeded sample of the schedule fuzzer for each compiler and instruction set, and its regression cases."""

import shutil

import pytest

from tests.codegen.corpus import KERNELS
from tests.fuzz.schedules import BATCH_SIZE, Trial, assert_trials_match
from uopc.codegen.targets.cpu import CpuTarget
from uopc.codegen.toolchain.host import get_host_isa, list_host_isas

PEEL, MASK, CLAMP = ({"tail": tail} for tail in ("peel", "mask", "clamp"))


def check_trials(trials, isa=None):
    for start in range(0, len(trials), BATCH_SIZE):
        assert_trials_match(trials[start : start + BATCH_SIZE], CpuTarget(isa or get_host_isa(), threads=2))


def draw_mixed_trials(first_seed):
    """Return trials of which half convert between dtypes, since that is where C compilers differ most."""
    return [
        Trial.draw_from_seed(seed, "dtypes" if seed % 2 else None)
        for seed in range(first_seed, first_seed + 3 * BATCH_SIZE)
    ]


@pytest.mark.parametrize("heuristic_probability", [0, 1], ids=["random", "default"])
def test_every_corpus_kernel_matches_interpreter(heuristic_probability):
    check_trials([Trial.draw_from_seed(seed, kernel, heuristic_probability) for seed, kernel in enumerate(KERNELS)])


def test_random_schedules_match_interpreter():
    check_trials([Trial.draw_from_seed(seed, heuristic_probability=0) for seed in range(100, 100 + 10 * BATCH_SIZE)])


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_schedules_with_system_compiler(compiler, monkeypatch):
    if not shutil.which(compiler):
        pytest.skip(f"{compiler} is not installed")
    monkeypatch.setenv("UOPC_CC", compiler)
    check_trials(
        [*draw_mixed_trials(1000), Trial("reduce_log_sum_exp_from", 6155, [])]
    )  # The last compares 16-bit floats.


@pytest.mark.skipif("avx2" not in list_host_isas(), reason="this is not an x86 processor")
def test_schedules_with_avx2():
    check_trials(draw_mixed_trials(2000), "avx2")


@pytest.mark.skipif(not shutil.which("qemu-aarch64") and get_host_isa() != "neon", reason="qemu-user is not installed")
def test_schedules_with_neon():
    check_trials([*draw_mixed_trials(3000), Trial("reduce_max", 7192, None)], "neon")  # The last compares bytes.


REGRESSIONS = {
    "a scan and a sum store their partial results along one axis": Trial(
        "sum_of_scan", 101, [("rfactor", ["r"], {"partials": "p"})]
    ),
    "a scan's value is not read above the loop that writes it": Trial(
        "prefix_and_total", 34, [("split", ["i", 2, "a"], CLAMP), ("reorder", ["a", "r", "i"], {})]
    ),
    "stored partial results hold the identity past the end": Trial(
        "full_sum",
        130,
        [
            ("split", ["r", 5, "a"], PEEL),
            ("rfactor", ["r"], {"partials": "p"}),
            ("parallel", ["r"], {}),
            ("rfactor", ["r", "a"], {}),
            ("rfactor", ["s"], {"partials": "q"}),
        ],
    ),
    "padding an outer axis masks a triangular stage": Trial(
        "triangular_store", 266, [("stage", ["x0", "i"], {}), ("split", ["j", 16, "a"], MASK), ("pad_to", ["i", 4], {})]
    ),
    "a shuffle's operand becomes a constant": Trial(
        "prefix_and_total",
        333,
        [
            ("split", ["i", 16, "a"], PEEL),
            ("split", ["r", 2, "b"], PEEL),
            ("upcast", ["b"], {}),
            ("split", ["a", 5, "c"], PEEL),
            ("upcast", ["c", "unroll"], {}),
        ],
    ),
    "every lane of a store is clamped to one address": Trial(
        "triangular_store",
        1044,
        [
            ("split", ["i", 2, "a"], CLAMP),
            ("split", ["i", 8, "b"], CLAMP),
            ("upcast", ["b"], {}),
            ("split", ["i", 2, "c"], MASK),
            ("upcast", ["c", "unroll"], {}),
        ],
    ),
    "a clamped load stays inside a loop that ends early": Trial(
        "dtypes",
        29,
        [
            ("tile", [["j", "i"], [2, 4], ["a", "b"]], PEEL),
            ("split", ["a", 4, "c"], MASK),
            ("upcast", ["c", "unroll"], {}),
        ],
    ),
    "a short row whose length varies": Trial("triangular_sum", 10319, None),
    "booleans are bytes, even where they are prefetched": Trial(
        "reduce_all", 10453, [("pad_to", ["s", 16], {}), ("prefetch", ["x0", "i", ["s"]], {})]
    ),
    "a loop that ends early is shared with a sum that may not": Trial(
        "prefix_and_total",
        11005,
        [
            ("split", ["i", 4, "a"], PEEL),
            ("split", ["r", 4, "b"], PEEL),
            ("reorder", ["i", "r", "a", "b"], {}),
            ("rfactor", ["b"], {}),
        ],
    ),
    "a scan of costly values along a few long rows": Trial("costly_scan", 1, None),
    "a triangle is staged transposed": Trial("triangular_sum", 20858, [("stage", ["x0", None, ["i"]], {})]),
    "coalescing keeps the order of a scatter's writes": Trial("scatter", 21929, None),
    "a short operand whose width varies": Trial("matmul", 22339, None),
    "a store over no points": Trial("in_place", 857, None),
}


@pytest.mark.parametrize("description", REGRESSIONS)
def test_fuzzer_regression(description):
    check_trials([REGRESSIONS[description]])
