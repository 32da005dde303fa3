"""Activations, dropout and the special functions, with their gradients."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import special

from tests.support import DEVICE, Compiled, check, move_to_device

ACTIVATIONS = [
    *(F.relu, F.relu6, F.gelu, F.silu, F.mish, F.softplus, F.elu, F.selu, F.celu, F.leaky_relu, F.logsigmoid),
    *(F.hardswish, F.hardsigmoid, F.hardtanh, F.hardshrink, F.softshrink, torch.sigmoid, torch.tanh, F.glu),
    lambda x: F.gelu(x, approximate="tanh"),
    lambda x: F.softplus(x, 2, 5),
    lambda x: F.threshold(x, 0.3, 2),
    lambda x: torch.logit(x / 8, 0.01),
]
SPECIAL = [
    *(special.i0, special.i0e, special.i1, special.i1e, special.erfcx, special.log_ndtr, special.ndtr, special.entr),
    *(special.sinc, special.digamma, special.spherical_bessel_j0),
    *(special.bessel_j0, special.bessel_j1, special.bessel_y0, special.bessel_y1),
    *(special.modified_bessel_k0, special.modified_bessel_k1),
    *(special.scaled_modified_bessel_k0, special.scaled_modified_bessel_k1),
    lambda x: special.polygamma(1, x.abs()),
    lambda x: special.polygamma(2, x),
    lambda x: special.polygamma(5, x.abs()),
    lambda x: special.ndtri(x),
    lambda x: special.ndtri((-x.abs()).exp()),
    lambda x: torch.logaddexp(x, x.flip(0)),
    lambda x: torch.logaddexp2(x, x),
    lambda x: torch.xlogy(x, x.flip(0)),
    lambda x: special.xlog1py(x, x),
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_activations_and_gradients(dtype):
    x = torch.cat([torch.linspace(-9, 9, 256), torch.tensor([0, 3, -3, 6, 1, -1, 0.5, 30, -30, 100])]).to(dtype)
    inputs = [x.clone().requires_grad_() for _ in ACTIVATIONS]
    check(lambda inputs: [f(x) for f, x in zip(ACTIVATIONS, inputs, strict=True)], inputs, backward=True)


def test_activations_propagate_nan():
    check(lambda x: [f(x) for f in ACTIVATIONS], torch.tensor([math.nan, 1.0] * 34))


def test_prelu():
    check(F.prelu, torch.randn(2, 5, 67, requires_grad=True), torch.randn(5, requires_grad=True), backward=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_special_functions(dtype):
    sizes = torch.cat([torch.logspace(-6, 1.9, 200, dtype=dtype), torch.tensor([0, 1, 2, math.nan], dtype=dtype)])
    check(lambda x: [f(x) for f in SPECIAL], torch.cat([sizes, -sizes]))


def test_special_functions_at_large_arguments():
    x = torch.tensor([1e3, 1e9, 1e30, math.inf] * 5)
    functions = special.i0e, special.i1e, special.erfcx, special.log_ndtr, special.digamma
    check(lambda x: [f(x) for f in functions] + [special.i1e(-x), special.log_ndtr(-x), torch.logaddexp(-x, -x)], x)


def test_ldexp_has_no_intermediate_overflow():
    check(torch.ldexp, torch.tensor([1e-30, 1e30, 0.0, 3.0]), torch.tensor([200, -200, 500, 2]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_dropout_matches_eager_random_numbers(dtype):
    def compute_result(x):
        return F.dropout(x * 2, 0.3) + F.dropout(x.T.exp(), 0.6).T

    x = torch.randn(5, 67).to(dtype).requires_grad_()
    compiled = check(compute_result, x, backward=True, fallbacks=["aten.native_dropout.default"])
    assert DEVICE != "cpu" or len(compiled.graphs[0].kernels) <= 2


@pytest.mark.parametrize("function", [F.softplus, F.logsigmoid])
def test_softplus_and_logsigmoid_are_within_four_ulp(function):
    x = move_to_device(torch.linspace(-80, 19, 200_001))
    exact = function(x.double())
    assert ((Compiled(function)(x) - exact) / exact).abs().max() < 4 * 2.0**-23
