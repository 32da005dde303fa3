"""Matrix products and attention, against eager."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.nn.functional import scaled_dot_product_attention as sdpa

from tests.fuzz import packed
from tests.fuzz.products import FORWARD_GENERATORS, run_seed
from tests.support import check, use_thread_count
from uopc import devices
from uopc.codegen.analysis.kernel import KernelAnalysis, estimate_point_count
from uopc.codegen.ir import get_size_hint


def make_normal(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(math.prod(shape) % 9973)).to(dtype)


def make_transposed(*shape):
    return make_normal(*shape[:-2], shape[-1], shape[-2]).mT


def map_over_cases(function):
    """Return a function that applies `function` to several cases. One graph compiles faster than one per case."""
    return lambda *cases: [function(*case) for case in cases]


SHAPES = [
    (1, 130, 67),
    (3, 400, 101),
    (13, 64, 50),
    (67, 31, 1),
    (70, 530, 97),
    (5, 1, 9),
    (4, 4, 4),
    (0, 5, 3),
    (9, 0, 40),
]


@pytest.mark.parametrize("left", [make_normal, make_transposed])
@pytest.mark.parametrize("right", [make_normal, make_transposed])
def test_mm_of_any_shape_and_layout(left, right):
    check(map_over_cases(torch.mm), *[(left(m, k), right(k, n)) for m, k, n in SHAPES])


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
def test_linear_in_other_dtypes(dtype):
    shapes = [(2, 128, 70), (37, 96, 100), (37, 67, 20)]
    cases = [
        (make_normal(m, k, dtype=dtype), make_normal(n, k, dtype=dtype), make_normal(n, dtype=dtype))
        for m, k, n in shapes
    ]
    check(map_over_cases(F.linear), *cases)


def test_strided_expanded_and_offset_operands():
    def compute_products(a, b):
        return (
            a[:, 1::2] @ b[3:53],
            a[:1, :50].expand(40, 50) @ b[:50],
            a[:, :1].expand(-1, 60) @ b,
            a @ a.t(),
            a @ a[0],
        )

    check(compute_products, make_normal(45, 100), make_normal(60, 33))


def test_scaled_sums():
    def compute_scaled_sums(c, a, b):
        nans = torch.full_like(c, math.nan)
        return (
            torch.baddbmm(c, a, b, beta=0.5, alpha=3),
            torch.baddbmm(nans, a, b, beta=0),
            torch.addmv(c[0, :, 0], a[0], b[0, :, 0], alpha=2),
            torch.dot(a[0, 0], b[0, :, 0]),
        )

    check(compute_scaled_sums, make_normal(3, 19, 35), make_normal(3, 19, 70), make_normal(3, 70, 35))


@pytest.mark.quick
def test_epilogues_and_cheap_producers_fuse():
    def apply_layer(x, w, bias, residual):
        return F.gelu(F.linear(x * 2, w, bias)) + residual

    check(
        apply_layer,
        make_normal(2, 35, 64),
        make_normal(100, 64) / 8,
        make_normal(100),
        make_normal(2, 35, 100),
        kernels=1,
    )


def test_products_that_share_an_operand_are_one_kernel():
    def apply_gated_linear(x, gate, up):
        return F.silu(F.linear(x, gate)) * F.linear(x, up)

    def project_heads(x, *weights):
        return [F.linear(x, w).unflatten(-1, (4, 24)).transpose(1, 2).contiguous() for w in weights]

    weights = [(make_normal(3, 96, 64) / 8)[i].clone() for i in range(3)]
    check(apply_gated_linear, make_normal(35, 64), *weights[:2], kernels=1)
    check(apply_gated_linear, make_normal(1, 64), *weights[:2], kernels=1)
    check(project_heads, make_normal(2, 35, 64), *weights, kernels=1)


@pytest.mark.quick
def test_one_trace_handles_every_matmul_size():
    compiled = None
    for m, k, n in [(3, 40, 50), (2, 17, 9), (70, 600, 33), (9, 5, 200)]:
        compiled = check(
            F.linear, make_normal(m, k), make_normal(n, k), make_normal(n), compiled=compiled, dynamic=True
        )
    assert compiled.traces == 1


@pytest.mark.quick
def test_mlp_gradients():
    model = torch.nn.Sequential(torch.nn.Linear(50, 130), torch.nn.Tanh(), torch.nn.Linear(130, 10))
    check(lambda model, x: model(x), model, make_normal(67, 50).requires_grad_(), backward=True)


def test_large_k_is_as_accurate_as_eager():
    check(
        map_over_cases(torch.mm),
        (make_normal(40, 20_000), make_normal(20_000, 40)),
        (make_normal(2, 100_000), make_transposed(100_000, 9)),
    )


def test_a_model_without_aten_calls_is_one_native_call():
    layer = torch.nn.TransformerEncoderLayer(64, 4, 2048, dropout=0, batch_first=True)
    with torch.no_grad():
        compiled = check(lambda layer, x: layer(layer(x)), layer, make_normal(8, 67, 64))
    assert len(compiled.graphs[0].plan.steps) == 1


@pytest.mark.parametrize("seed", range(16))
def test_random_products(seed):
    run_seed(seed, FORWARD_GENERATORS)


@pytest.mark.parametrize("seed", range(6))
def test_random_products_with_prepacked_weights(seed):
    packed.run_seed(seed)


def test_a_product_that_heads_share_is_computed_once():
    def multiply_repeated(a, b):
        return (a.repeat_interleave(4, 1) @ b.repeat_interleave(4, 1)).relu()

    compiled = check(multiply_repeated, torch.randn(3, 19, 2, 33).transpose(1, 2), torch.randn(3, 2, 33, 21))
    (node,) = (node for kernel in compiled.kernels for node in KernelAnalysis(kernel.sink).contractions)
    assert estimate_point_count(node.free) == 3 * 2 * 19 * 21


def test_mutated_weights_are_reloaded():
    x, w = make_normal(20, 64), make_normal(48, 64)
    compiled = check(F.linear, x, w)
    compiled(x, w)
    w.numpy()[:] *= 2
    torch.testing.assert_close(compiled(x, w), F.linear(x, w), rtol=1e-4, atol=1e-4)


def test_bfloat16_in_every_layout():
    cases = [
        (a(m, k), b(k, n))
        for m, k, n in SHAPES[:5]
        for a, b in [(make_normal, make_normal), (make_transposed, make_transposed), (make_normal, make_transposed)]
    ]
    check(map_over_cases(torch.mm), *[(a.bfloat16(), b.bfloat16()) for a, b in cases])
    check(
        lambda x, w: F.conv2d(x, w, padding=1),
        make_normal(2, 8, 13, 11).bfloat16(),
        make_normal(40, 8, 3, 3).bfloat16(),
    )


def make_qkv(queries, keys, key_heads=4, width=24, dtype=torch.float32):
    return make_normal(2, 4, queries, width, dtype=dtype), *make_normal(
        2, 2, key_heads, keys, width, dtype=dtype
    ).unbind()


@pytest.mark.parametrize(
    "shape", [(67, 67), (96, 96), (20, 130, 2), (130, 20, 1), (1, 67, 2), (3, 40), (9, 1), (7, 500)], ids=str
)
def test_attention(shape):
    def compute_variants(q, k, v, bias):
        grouped = k.shape[1] != q.shape[1]
        keep = bias > -1
        keep[..., -1, :] = False  # A query with no key to attend to.
        return (
            sdpa(q, k, v, is_causal=True, enable_gqa=grouped),
            sdpa(q, k, v, bias, scale=0.3, enable_gqa=grouped),
            sdpa(q, k, v, keep, enable_gqa=grouped),
        )

    check(compute_variants, *make_qkv(*shape), make_normal(2, 1, *shape[:2]))


@pytest.mark.quick
def test_attention_in_bfloat16_and_with_gradients():
    check(sdpa, *make_qkv(40, 50, dtype=torch.bfloat16), kernels=1)
    check(lambda *qkv: sdpa(*qkv, is_causal=True), *make_qkv(100, 100, dtype=torch.bfloat16), kernels=1)
    check(sdpa, *(x.clone().requires_grad_() for x in make_qkv(40, 50)), backward=True, fallbacks=None)


def test_one_trace_handles_every_attention_length():
    compiled = None
    for queries, keys in [(30, 40), (3, 9), (100, 600)]:
        arguments = [x.clone() for x in make_qkv(queries, keys)]
        compiled = check(lambda *qkv: sdpa(*qkv, is_causal=True), *arguments, compiled=compiled, dynamic=True)
    assert compiled.traces == 1


@pytest.mark.quick
def test_decomposed_attention_is_one_kernel():
    def compute_attention(q, k, v, bias):
        distance = torch.arange(q.shape[-2])[:, None] - torch.arange(k.shape[-2])
        scores = torch.tanh(q @ k.mT / 30) * 30 + bias
        return scores.masked_fill(distance < 0, -math.inf).softmax(-1) @ v

    check(compute_attention, *make_qkv(67, 70), make_normal(4, 67, 70), kernels=1)


def test_patterns_that_resemble_attention():
    def attend_over_queries(q, k, v):
        return (q @ k.mT).softmax(-2) @ v

    def attend_and_return_weights(q, k, v):
        weights = (q @ k.mT).softmax(-1)
        return weights @ v, weights

    check(lambda *qkv: (attend_over_queries(*qkv), attend_and_return_weights(*(x / 2 for x in qkv))), *make_qkv(24, 24))


def list_launches(compiled):
    return [
        launch for graph in compiled.graphs for kernel in graph.kernels for launch in graph.get_program(kernel).launches
    ]


def test_the_scratch_memory_of_attention_does_not_grow_with_the_keys(monkeypatch):
    # Determines the panel width.
    monkeypatch.setattr(devices, "get_cache_sizes", lambda: (32 << 10, 512 << 10, 1 << 20))
    runs = (check(sdpa, make_normal(1, 1, 40, 16), *make_normal(2, 1, 1, keys, 16).unbind()) for keys in (9001, 70_001))
    short, long = (max(get_size_hint(launch.scratch) for launch in list_launches(compiled)) for compiled in runs)
    assert short == long


def test_long_attention_matches_eager_on_nan_and_fully_masked_rows():
    q, (k, v), bias = make_normal(1, 1, 40, 16), make_normal(2, 1, 1, 9001, 16).unbind(), make_normal(40, 9001)
    bias[0], bias[1, :8000], bias[2, 100:], bias[3, 5000], bias[4, 7000] = (-math.inf,) * 3 + (math.nan, math.inf)
    bias[5] += torch.arange(9001) / 64  # The maximum grows in every block.
    check(lambda q, k, v, bias: (sdpa(q, k, v, bias), (q @ k.mT + bias).softmax(-1) @ v), q, k, v, bias)


@pytest.mark.parametrize("count", [1, 3, 16, 64])
def test_large_k_is_split_among_threads(count):
    with use_thread_count(count):
        compiled = check(lambda a, b: a.T @ b, make_normal(50_000, 64), make_normal(50_000, 48))
    assert max(get_size_hint(launch.tasks) for launch in list_launches(compiled)) >= count


def test_a_product_of_two_broadcast_operands_is_scheduled():
    check(lambda a, b: a.expand(200, 300) @ b.expand(300, 100), make_normal(1, 300), make_normal(300, 1))
