"""The GPU corpus, plus programs for Triton-only features. Those list substrings that their source must contain."""

import torch
import torch.nn.functional as F

from benchmarks.suites.attention import (
    compute_alibi_attention,
    compute_sliding_window_attention,
    compute_soft_capped_attention,
    compute_unfused_attention,
)
from tests.codegen.targets.gpu.corpus import (
    BF16,
    CORPUS,
    F16,
    F64,
    Case,
    convert_to_channels_last,
    make_integers,
    make_normal,
    make_special_values,
)

ONLINE_SOFTMAX_MARKERS = ("tl.dot(", "rescaled")


def make_qkv(batch, query_count, key_count, head_dim, value_dim=None, dtype=BF16, grad=False):
    shapes = (query_count, head_dim), (key_count, head_dim), (key_count, value_dim or head_dim)
    return tuple(make_normal(*batch, *shape, dtype=dtype, grad=grad) for shape in shapes)


def apply_masked_attention(q, k, v, mask):
    return (q @ k.mT + mask).softmax(-1) @ v


def make_edge_case_mask(query_count, key_count, dtype):
    """Return a mask whose rows include fully masked ones, a masked first tile, NaN, and the dtype's minimum."""
    mask = make_normal(query_count, key_count, dtype=dtype)
    mask[1], mask[2, :70], mask[3, 5], mask[4, -1] = -torch.inf, -torch.inf, torch.nan, torch.inf
    mask[5], mask[6, 3:] = torch.finfo(dtype).min, torch.finfo(dtype).min
    return mask


def apply_decomposed_attention(q, k, v):
    scores = q @ k.mT
    weights = (scores - scores.amax(-1, keepdim=True)).exp()
    return weights / weights.sum(-1, keepdim=True) @ v


def apply_packed_attention(qkv):
    q, k, v = qkv.permute(2, 0, 3, 1, 4)
    weights = (q @ k.mT / 8).softmax(-1, dtype=torch.float32).to(q.dtype)
    return (weights @ v).transpose(1, 2).flatten(2)


def apply_every_scatter(x, index, source):
    return [x.scatter_reduce(0, index, source, reduction) for reduction in ("sum", "prod", "amax", "amin")]


def produce_signed_zeros(x):
    return [y.signbit() for y in (-x, x * -0.0, torch.where(x > 0, x, -0.0), x.copysign(-x))], x + 1e-40, x / 3


def apply_to_every_dtype(*xs):
    return [(x + x, x.cumsum(0), x.amax(0), x > x.flip(0), x.to(BF16), x.to(torch.int16), ~x.bool()) for x in xs]


INTEGER_DTYPES = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
TRITON_ONLY = {
    "every dtype": Case(
        apply_to_every_dtype, (*(make_integers(100, 67, dtype=t) for t in (*INTEGER_DTYPES, F16, BF16, F64)),)
    ),
    "signed zeros": Case(produce_signed_zeros, (torch.tensor([0.0, -0.0, 1.0, -2.0, 1e-42] * 7),)),
    "float64 constants": Case(lambda x: (x > 0.1, x.clamp(min=0.1), x * 1e-300), (torch.full((9,), 0.1, dtype=F64),)),
    **{
        f"scatters of {dtype}": Case(
            apply_every_scatter,
            (make_integers(3, 7, 5, dtype=dtype), make_integers(7, 33, 5), make_integers(3, 33, 5, dtype=dtype)),
            ("atomic_cas",),
        )
        for dtype in (torch.uint8, torch.int16, torch.int64, F64)
    },
    "a rare branch": Case(
        torch.special.chebyshev_polynomial_t, (make_normal(67, dtype=F64), make_integers(12, 67, dtype=F64))
    ),
    "scatters of bools": Case(
        lambda x, index, source: x.index_put((index,), source, accumulate=True),
        (make_integers(2, 40, dtype=torch.bool), make_integers(40, 33), make_integers(2, 33, dtype=torch.bool)),
        ("atomic_cas",),
    ),
    "positions from floats": Case(
        lambda x: F.interpolate(x, scale_factor=1.5, mode="bilinear"),
        (convert_to_channels_last(make_normal(4, 64, 16, 16, dtype=BF16)),),
        ("_lane",),
    ),
    "linear and its epilogue": Case(
        lambda x, w, b: F.gelu(F.linear(x, w, b)) + 1,
        (make_normal(70, 200, dtype=BF16), make_normal(50, 200, dtype=BF16), make_normal(50, dtype=BF16)),
        ("tl.dot(",),
    ),
    "gated pair": Case(
        lambda x, a, b: F.silu(x @ a) * (x @ b),
        tuple(make_normal(n, 48, dtype=F16) for n in (40, 48, 48)),
        ("tl.dot(",),
    ),
    "float32 products": Case(
        lambda a, b: (a.mT @ b).relu(),
        (make_normal(3, 67, 35, grad=True), make_normal(3, 67, 9, grad=True)),
        ("ieee",),
        True,
    ),
    "idle points of a product": Case(
        lambda a, b: (1 / a) @ b, (make_normal(40, 35).abs() + 1, make_special_values(35, 33)), ("tl.dot(",)
    ),
    "bands of tiles": Case(torch.mm, (make_normal(512, 16, dtype=BF16), make_normal(16, 40, dtype=BF16)), ("band",)),
    "symbolic product": Case(
        torch.mm,
        (make_normal(40, 72, dtype=BF16), make_normal(72, 24, dtype=BF16)),
        ("tl.dot(",),
        more_args=((make_normal(5, 131, dtype=BF16), make_normal(131, 67, dtype=BF16)),),
    ),
    "attention": Case(compute_unfused_attention, make_qkv((2,), 70, 197, 64), ONLINE_SOFTMAX_MARKERS),
    "attention in float32": Case(
        compute_unfused_attention, make_qkv((2,), 33, 67, 24, 40, torch.float32), (*ONLINE_SOFTMAX_MARKERS, "ieee")
    ),
    "attention with wide heads": Case(
        compute_unfused_attention, make_qkv((), 20, 70, 136, 200, F16), ONLINE_SOFTMAX_MARKERS
    ),
    "attention with a soft cap": Case(
        compute_soft_capped_attention, make_qkv((1, 2), 67, 128, 32, dtype=F16), ONLINE_SOFTMAX_MARKERS
    ),
    "attention with alibi": Case(compute_alibi_attention, make_qkv((1, 2), 77, 77, 72), ONLINE_SOFTMAX_MARKERS),
    "attention in a window": Case(
        compute_sliding_window_attention, make_qkv((1,), 260, 260, 16), ONLINE_SOFTMAX_MARKERS
    ),
    "attention with a hard mask": Case(
        apply_masked_attention,
        (*make_qkv((2,), 20, 150, 16), make_edge_case_mask(20, 150, BF16)),
        ONLINE_SOFTMAX_MARKERS,
    ),
    "attention spelled out": Case(apply_decomposed_attention, make_qkv((2,), 40, 100, 32), ONLINE_SOFTMAX_MARKERS),
    "attention over packed heads": Case(
        apply_packed_attention, (make_normal(2, 50, 3, 2, 64, dtype=BF16),), ONLINE_SOFTMAX_MARKERS
    ),
    "attention to itself": Case(
        lambda x: compute_unfused_attention(x, x, x), (make_normal(2, 70, 32, dtype=BF16),), ONLINE_SOFTMAX_MARKERS
    ),
    "attention over many keys": Case(compute_unfused_attention, make_qkv((), 128, 17_000, 16), ONLINE_SOFTMAX_MARKERS),
    "attention in several passes": Case(
        lambda q, k, v: (q @ k.mT).log_softmax(-1) @ v, make_qkv((2,), 20, 100, 16), ("tl.trans(",)
    ),
    "attention in training": Case(compute_unfused_attention, make_qkv((2,), 40, 50, 16, grad=True), ("tl.dot(",), True),
    "symbolic attention": Case(
        lambda q, k, v: (q @ k.mT / 4).softmax(-1) @ v,
        make_qkv((2,), 40, 70, 16),
        ONLINE_SOFTMAX_MARKERS,
        more_args=(make_qkv((3,), 67, 130, 16), make_qkv((2,), 7, 9, 35)),
    ),
}
TRITON_CORPUS = {name: case._replace(expected_substrings=()) for name, case in CORPUS.items()} | TRITON_ONLY
