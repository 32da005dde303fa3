"""Attention through `scaled_dot_product_attention`, and written as matmuls and a softmax with modified scores."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention as sdpa

from benchmarks.case import Case, Input, Setup, declare_inference, declare_integers, declare_normal


def compute_sdpa_attention(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None) -> Tensor:
    return sdpa(q, k, v, bias, enable_gqa=True)


def compute_causal_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return sdpa(q, k, v, is_causal=True, enable_gqa=True)


def compute_padded_attention(q: Tensor, k: Tensor, v: Tensor, keep: Tensor) -> Tensor:
    return sdpa(q, k, v, keep != 0)


def compute_packed_attention(qkv: Tensor) -> Tensor:
    """Heads are strided views of one projection, and are merged again afterwards."""
    return sdpa(*qkv.permute(2, 0, 3, 1, 4)).transpose(1, 2).flatten(2)


def _compute_scores(q: Tensor, k: Tensor) -> Tensor:
    return q @ k.mT * q.shape[-1] ** -0.5


def _compute_distances(q: Tensor) -> Tensor:
    positions = torch.arange(q.shape[-2], device=q.device)
    return positions[:, None] - positions


def compute_unfused_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return _compute_scores(q, k).softmax(-1) @ v


def compute_soft_capped_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return (torch.tanh(_compute_scores(q, k) / 30) * 30).softmax(-1) @ v


def compute_alibi_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    slopes = 0.5 ** torch.arange(1, q.shape[1] + 1, device=q.device, dtype=q.dtype)
    return (_compute_scores(q, k) - slopes[:, None, None] * _compute_distances(q).abs()).softmax(-1) @ v


def compute_sliding_window_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    distance = _compute_distances(q)
    return _compute_scores(q, k).masked_fill((distance < 0) | (distance > 128), -torch.inf).softmax(-1) @ v


def declare_qkv(
    batch: int, head_count: int, queries: int, width: int, keys: int = 0, key_heads: int = 0
) -> list[Input]:
    return [
        declare_normal(batch, head_count, queries, width),
        *[declare_normal(batch, key_heads or head_count, keys or queries, width)] * 2,
    ]


def build_cases(setup: Setup) -> list[Case]:
    n, draw = setup.scale_size, setup.create_size_sampler()
    table = [
        ("sdpa", compute_sdpa_attention, *declare_qkv(1, 4, 32, 32)),
        ("sdpa", compute_sdpa_attention, *declare_qkv(n(2), 12, 197, 64)),
        ("sdpa", compute_sdpa_attention, *declare_qkv(n(1), 6, 1500, 64)),
        ("sdpa drawn", compute_sdpa_attention, *declare_qkv(n(1), draw(4, 12), draw(100, 600), 8 * draw(4, 12))),
        ("sdpa packed", compute_packed_attention, declare_normal(n(4), 128, 3, 12, 32)),
        (
            "sdpa padding mask",
            compute_padded_attention,
            *declare_qkv(n(4), 12, 128, 64),
            declare_integers(8, n(4), 1, 1, 128),
        ),
        ("sdpa bias", compute_sdpa_attention, *declare_qkv(n(2), 8, 301, 64), declare_normal(1, 8, 301, 301)),
        ("sdpa causal", compute_causal_attention, *declare_qkv(n(1), 12, 1024, 64)),
        ("sdpa causal grouped", compute_causal_attention, *declare_qkv(n(1), 16, 515, 128, key_heads=4)),
        ("sdpa 131072 keys", compute_sdpa_attention, *declare_qkv(n(1), 2, 256, 64, keys=131_072)),
        ("sdpa decode 1001 keys", compute_sdpa_attention, *declare_qkv(n(1), 12, 1, 64, keys=1001)),
        (
            "sdpa decode grouped 4096 keys",
            compute_sdpa_attention,
            *declare_qkv(n(1), 32, 1, 128, keys=4096, key_heads=8),
        ),
        ("by hand", compute_unfused_attention, *declare_qkv(n(2), 12, 197, 64)),
        ("by hand soft cap", compute_soft_capped_attention, *declare_qkv(n(1), 8, 512, 64)),
        ("by hand alibi", compute_alibi_attention, *declare_qkv(n(1), 8, 601, 64)),
        ("by hand sliding window", compute_sliding_window_attention, *declare_qkv(n(1), 8, 1024, 64)),
    ]
    return [declare_inference(*row, library_allowed=True) for row in table]
