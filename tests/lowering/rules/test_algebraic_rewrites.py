"""Rewrites that rest on an identity of the reals, on operands with the structure that breaks that identity."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support import Compiled, assert_same, check
from uopc.lowering.passes import chunked_loss


@pytest.fixture(autouse=True)
def seed_generator():
    torch.manual_seed(0)


def apply_convolution(x, w):
    return F.conv2d(x, w, padding=1)


def compute_gradients(function, *operands, cotangent=None):
    leaves = [operand.detach().requires_grad_(operand.is_floating_point()) for operand in operands]
    return torch.autograd.grad(function(*leaves), [leaf for leaf in leaves if leaf.requires_grad], cotangent)


def test_convolution_of_sparse_nonnegative_operands_keeps_zeros_and_signs():
    x, w = (torch.randn(4, 64, 56, 56) - 2.8).relu(), torch.randn(64, 64, 3, 3).relu()
    compiled = check(lambda x, w: apply_convolution(x, w).sqrt(), x, w)
    is_zero = apply_convolution(x, w) == 0
    assert is_zero.any() and torch.equal(compiled(x, w) == 0, is_zero)


def test_convolution_ignores_pixels_under_zero_weights():
    x, w = torch.randn(4, 64, 56, 56), torch.randn(64, 64, 3, 3) / 24
    w[:, :, 2] = 0
    compiled = check(apply_convolution, x, w)
    for padding_value in (-30, -9999, -1e30):
        padded = x.clone()
        padded[:, :, 29:] = padding_value
        assert torch.equal(compiled(padded, w)[:, :, :29], compiled(x, w)[:, :, :29])


def test_gradients_of_an_identity_initialised_convolution():
    x, w = torch.randn(4, 64, 56, 56).relu(), nn.init.dirac_(torch.empty(64, 64, 3, 3))
    check(lambda x, w: apply_convolution(x, w).relu(), x.requires_grad_(), w.requires_grad_(), backward=True)


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunked_loss, "MIN_LOGIT_COUNT", 1000)
    monkeypatch.setattr(chunked_loss, "MIN_CHUNK_ROWS", 30)


def assert_chunked(compiled):
    assert compiled.graphs[1].source.graph.find_nodes(
        op="call_function", target=torch.ops.uopc.select_loss_gradient.default
    )
    assert compiled.fallbacks == []


@pytest.mark.usefixtures("small_chunks")
def test_chunked_loss_without_labels_has_zero_gradients():
    def compute_loss(hidden, weights, labels):
        return F.cross_entropy(hidden @ weights.t(), labels, reduction="sum") / (labels != -100).sum()

    compiled = Compiled(compute_loss)
    gradients = compute_gradients(compiled, torch.randn(94, 12), torch.randn(301, 12), torch.full((94,), -100))
    assert not any(gradient.any() for gradient in gradients)
    assert_chunked(compiled)


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("reduction", ["sum", "mean"])
def test_chunked_loss_propagates_any_cotangent(reduction):
    def compute_loss(hidden, weights, bias, labels):
        return F.cross_entropy(F.linear(hidden, weights, bias).flatten(0, 1), labels, reduction=reduction)

    labels = torch.randint(301, (94,))
    labels[::3] = -100
    operands = torch.rand(2, 47, 12), torch.randn(301, 12), torch.randn(301), labels
    compiled = Compiled(compute_loss)
    for value in (2.5, 0.0, math.inf, -math.inf, math.nan, 1e38, 1e-42):
        cotangent = torch.tensor(value)
        actual, expected = (compute_gradients(f, *operands, cotangent=cotangent) for f in (compiled, compute_loss))
        assert_same(actual, expected)
        assert all(torch.equal(a == 0, b == 0) for a, b in zip(actual, expected, strict=True))
    assert_chunked(compiled)


def dequantise_with_zero_point(q, zero_point, scale):
    return (q.to(scale.dtype) - zero_point.to(scale.dtype)) * scale


def dequantise_with_offset(q, zero_point, scale):
    return q.to(scale.dtype) * scale + (-zero_point.to(scale.dtype) * scale)


@pytest.mark.parametrize("dequantise", [dequantise_with_zero_point, dequantise_with_offset])
@pytest.mark.parametrize(
    ("dtype", "low", "high"), [(torch.uint8, 100, 156), (torch.int8, -8, 8)], ids=["uint8", "int4"]
)
@torch.no_grad()
def test_weights_that_equal_their_zero_point_contribute_nothing(dequantise, dtype, low, high):
    def project_input(x, q, zero_point, scale):
        return x @ dequantise(q, zero_point, scale).flatten(1).t()

    q, zero_point = (torch.randint(low, high, (256, 8, length), dtype=dtype) for length in (32, 1))
    q[:, :4, 5:6] = zero_point[:, :4]
    q[7] = zero_point[7]
    weights = [nn.Parameter(value, False) for value in (q, zero_point, (torch.rand(256, 8, 1) / 50).bfloat16())]
    x = torch.randn(1, 256).bfloat16()
    with_outliers = x.clone()
    with_outliers[0, 5:128:32] = 6e4
    compiled = Compiled(project_input, options={"freezing": dtype is torch.int8})
    assert torch.equal(compiled(with_outliers, *weights), compiled(x, *weights))
    assert compiled(x, *weights)[0, 7] == 0
    torch.testing.assert_close(compiled(x, *weights), project_input(x, *weights), rtol=2e-2, atol=5e-2)


def attend_by_hand(q, k, v):
    return (q @ k.mT / 8).softmax(-1) @ v


@pytest.mark.parametrize("attend", [F.scaled_dot_product_attention, attend_by_hand])
def test_attention_with_offset_values(attend):
    q, k, v = ((torch.randn(1, 2, 300, 64) + mean).requires_grad_() for mean in (0, 0, 30))
    check(lambda q, k, v: attend(q, k, v), q, k, v, backward=True)


@pytest.mark.parametrize(
    "normalise", [lambda x: F.layer_norm(x, x.shape[1:]), lambda x: F.group_norm(x, 1)], ids=["layer", "group"]
)
def test_norms_of_constant_rows_are_zero(normalise):
    x = (torch.randn(37, 1, 1) * 1e4).expand(37, 3, 67).contiguous()
    assert not Compiled(normalise)(x).any()


@torch.no_grad()
def test_batch_norm_with_a_large_running_mean():
    layer = nn.BatchNorm2d(19).eval()
    layer.running_mean.normal_(1e4)
    layer.running_var.uniform_(0.5, 2)
    means = layer.running_mean[:, None, None]
    x = (torch.randn(3, 19, 9, 14) + means)[..., ::2]
    x[0] = means
    assert not check(lambda layer, x: layer(x), layer, x)(layer, x)[0].any()


@pytest.mark.parametrize(
    "normalise",
    [lambda x, w: F.layer_norm(x, x.shape[2:], w), lambda x, w: F.group_norm(x.mT.contiguous(), 4, w)],
    ids=["layer", "group"],
)
def test_norm_gradients_for_an_infinite_cotangent(normalise):
    x, w = torch.randn(8, 5, 68), torch.randn(68)
    cotangent = torch.randn_like(normalise(x, w))
    cotangent[1:, 2, 3] = math.inf
    actual, expected = (compute_gradients(f, x, w, cotangent=cotangent) for f in (Compiled(normalise), normalise))
    assert expected[0].isinf().any() and expected[0].isnan().any()
    assert_same(actual, expected, strides=False)


def test_instance_norm_of_elements_whose_sum_overflows():
    check(lambda x: F.instance_norm(x), torch.rand(2, 3, 67) * 1e38)


@pytest.mark.parametrize(("mode", "rank"), [("linear", 1), ("bilinear", 2), ("trilinear", 3)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_interpolation_keeps_infinite_regions(mode, rank, dtype):
    x = torch.randn(2, 3, *[9] * rank, dtype=dtype)
    x[..., 4:] = -math.inf
    check(lambda x: F.interpolate(x, scale_factor=2, mode=mode), x)


@torch.no_grad()
def test_frozen_int4_weights_with_an_offset_in_float32():
    def project_input(x, *weights):
        return x @ dequantise_with_offset(*weights).flatten(1).t()

    q, zero_point = (torch.randint(-8, 8, (256, 16, length), dtype=torch.int8) for length in (32, 1))
    weights = [nn.Parameter(value, False) for value in (q, zero_point, torch.rand(256, 16, 1) / 50)]
    x = torch.randn(1, 512)
    assert_same(Compiled(project_input, options={"freezing": True})(x, *weights), project_input(x, *weights))
