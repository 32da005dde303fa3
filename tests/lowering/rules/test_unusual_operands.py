"""Operands that are not read, that are expanded, or that are ragged."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F

from tests.support import DEVICE, Compiled, assert_same, check

SCALED_OPERATOR_SHAPES = {
    torch.addmm: ((9, 67), (9, 8), (8, 67)),
    torch.baddbmm: ((2, 9, 67), (2, 9, 8), (2, 8, 67)),
    torch.addbmm: ((9, 67), (2, 9, 8), (2, 8, 67)),
    torch.addmv: ((67,), (67, 8), (8,)),
    torch.addr: ((9, 67), (9,), (67,)),
}


@pytest.mark.parametrize("operator", SCALED_OPERATOR_SHAPES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_zero_alpha_or_beta_ignores_non_finite_operands_as_eager_does(operator, dtype):
    bias, a, b = (torch.randint(1, 4, shape).to(dtype) for shape in SCALED_OPERATOR_SHAPES[operator])
    check(lambda *operands: operator(*operands, alpha=0), bias, a * math.inf, b, fallbacks=None)
    check(lambda *operands: operator(*operands, beta=0, alpha=2), bias * math.nan, a, b, fallbacks=None)


def test_alpha_becomes_zero_in_a_later_call():
    def compute_result(bias, a, alpha):
        return torch.addmm(bias, a, a, alpha=alpha)

    compiled, bias = Compiled(compute_result, dynamic=True), torch.ones(8, 8)
    for alpha in (2, 3, 0, 0.5, 1.5, 0.0, 1e-60):
        check(compute_result, bias, bias * math.inf, alpha, compiled=compiled, fallbacks=None)


def test_an_empty_product_is_not_scaled():
    operands = torch.ones(2, 3), torch.ones(2, 0), torch.ones(0, 3)
    check(lambda *operands: torch.addmm(*operands, alpha=math.inf), *operands, fallbacks=None)


def compute_decomposed_attention(q, k, v):
    return (q @ k.mT).softmax(-1) @ v


@pytest.mark.parametrize("attend", [compute_decomposed_attention, F.scaled_dot_product_attention])
@pytest.mark.parametrize(("operand", "dim"), list(itertools.product(range(3), (2, 3))))
def test_attention_with_an_expanded_operand(attend, operand, dim):
    operands = [torch.randn(1, 2, 67, 16) / 2 for _ in range(3)]
    operands[operand] = operands[operand].narrow(dim, 0, 1).clone()
    check(lambda *operands: attend(*(x.expand(1, 2, 67, 16) for x in operands)), *operands, fallbacks=None)


def test_small_attention_with_expanded_queries():
    operands = torch.randn(8, 1), torch.randn(8, 8), torch.randn(8, 8)
    check(lambda q, k, v: (q.expand(8, 8) @ k).softmax(-1) @ v, *operands, dynamic=True)


JAGGED = {
    "elementwise": lambda x, weight: x.sin() * weight[0],
    "layer": lambda x, weight: F.layer_norm(F.linear(x, weight).relu(), (8,)),
    "values": lambda x, weight: x.values() @ weight,
    "padded": lambda x, weight: (x * weight[0]).to_padded_tensor(0.0, (x.shape[0], 9, 8)),
    "softmax": lambda x, weight: (x @ weight).softmax(-1),
}


@pytest.mark.parametrize("name", JAGGED)
def test_jagged_inputs(name):
    def run_step(function, lengths):
        torch.manual_seed(0)
        rows, weight = (torch.randn(count, 8, device=DEVICE, requires_grad=True) for count in (sum(lengths), 8))
        offsets = torch.tensor([0, *itertools.accumulate(lengths)], device=DEVICE)
        result = function(torch.nested.nested_tensor_from_jagged(rows, offsets), weight)
        values = result.values() if result.is_nested else result
        return values, torch.autograd.grad(values, (rows, weight), torch.randn_like(values))

    compiled = Compiled(JAGGED[name])
    for lengths in ((3, 5, 2), (4, 1, 7, 2)):
        assert_same(run_step(compiled, lengths), run_step(JAGGED[name], lengths))
    assert compiled.kernels
