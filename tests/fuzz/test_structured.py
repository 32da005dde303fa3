"""A seeded slice of `python -m tests.fuzz structured`, and tests of its comparison."""

import math

import pytest
import torch

from tests.fuzz.oracle import find_difference
from tests.fuzz.structured import SEEDS_PER_CASE, get_family, run_seed
from tests.fuzz.structured_cases import Case

# Convolutions, attention, norms and quantised layers that once differed from eager, and a chunked loss.
FIRST_SEEDS = (0, 60, 150, 180, 190, 210, 310, 330, 350, 360, 1090)


@pytest.mark.parametrize("first_seed", FIRST_SEEDS, ids=lambda seed: f"{get_family(seed)}-{seed}")
def test_structured_programs_match_eager(first_seed):
    for seed in range(first_seed, first_seed + SEEDS_PER_CASE):
        run_seed(seed)


def test_another_order_of_summation_passes():
    for seed in range(4 * SEEDS_PER_CASE):
        run_seed(seed, calibrate=True)


def compare_matmul(modify_result, epilogue=None):
    """Compare a modified `x @ w` with eager's. Row 0 of the result is huge, row 1 is tiny and row 2 is zero."""

    def multiply_matrices(x, w):
        return x @ w

    torch.manual_seed(0)
    x, w = torch.randn(8, 300), torch.randn(300, 200)
    x[:3] *= torch.tensor([[1e12], [1e-9], [0]])
    result = x.flip(1) @ w.flip(0)
    modify_result(result)
    case = Case("matmul", torch.float32, multiply_matrices, multiply_matrices, None, epilogue=epilogue)
    return find_difference(case, {"x": x, "w": w}, {"output": epilogue(result) if epilogue else result})


@pytest.mark.parametrize("epilogue", [None, torch.relu, torch.sqrt, torch.log, torch.sign])
def test_a_reordered_matmul_passes(epilogue):
    assert compare_matmul(lambda result: None, epilogue) is None


@pytest.mark.parametrize(
    ("kind", "modify_result", "epilogue"),
    [
        ("value", lambda result: result[5, 7].mul_(1.001), None),
        ("sign", lambda result: result[1, 7].neg_(), None),
        ("zero", lambda result: result[2, 7].fill_(1e-20), None),
        ("finiteness", lambda result: result[5, 7].fill_(math.inf), None),
        ("finiteness", lambda result: result[2, 7].fill_(-1e-20), torch.sqrt),
    ],
)
def test_one_wrong_element_is_detected_beside_huge_ones(kind, modify_result, epilogue):
    assert compare_matmul(modify_result, epilogue).startswith(f"{kind} in output: 1 of 1600 elements")
