"""Workloads with data-dependent extents: `flex_attention`, embedding bags, mixtures of experts, and sampling."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from benchmarks.case import (
    Case,
    Compiler,
    Input,
    Setup,
    Step,
    call_module,
    declare_inference,
    declare_integers,
    declare_module,
    declare_normal,
    declare_uniform,
)
from benchmarks.suites.models import declare_architecture, declare_decoding, run_prefill

MIXTRAL = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 2, "num_attention_heads": 8}
MAMBA = {"hidden_size": 256, "num_heads": 8, "n_groups": 1, "state_size": 64, "num_hidden_layers": 2, "chunk_size": 64}


def declare_flex_attention(name: str, length: int, build_mask: Callable[[int], Any], score_mod: Any = None) -> Case:
    def build_step(compiler: Compiler, *qkv: Tensor) -> Step:
        mask = create_block_mask(build_mask(length), None, None, length, length, qkv[0].device)
        compiled = compiler(lambda q, k, v: flex_attention(q, k, v, score_mod, mask))
        return lambda: compiled(*qkv)

    return Case(f"flex {name} {length}", build_step, (declare_normal(1, 4, length, 64),) * 3, counts_flops=False)


def build_window_mask(length: int) -> Any:
    return lambda b, h, q, k: (k <= q) & (q - k < 256)


def build_document_mask(length: int) -> Any:
    document_ids = torch.bucketize(torch.arange(length), torch.tensor([0.1, 0.35, 0.45, 0.8]) * length)
    return lambda b, h, q, k: (k <= q) & (document_ids[q] == document_ids[k])


def build_prefix_mask(length: int) -> Any:
    return lambda b, h, q, k: (k <= q) | (k < length // 4)


def build_causal_mask(length: int) -> Any:
    return lambda b, h, q, k: k <= q


def apply_soft_cap(score: Tensor, *_: Tensor) -> Tensor:
    return 20 * torch.tanh(score / 20)


class Recommender(nn.Module):
    def __init__(self, tables: int, rows: int, width: int = 64) -> None:
        super().__init__()
        self.bags = nn.ModuleList(nn.EmbeddingBag(rows, width, mode="sum") for _ in range(tables))
        self.bottom, self.top = (
            nn.Sequential(*(layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())))
            for widths in ((13, 128, width), (width + tables * (tables + 1) // 2, 128, 8))
        )
        self.register_buffer("pairs", torch.tril_indices(tables + 1, tables + 1, -1))

    def forward(self, dense: Tensor, ids: Tensor, offsets: Tensor) -> Tensor:
        x = self.bottom(dense)
        features = torch.stack(
            [x, *(bag(*bag_inputs) for bag, *bag_inputs in zip(self.bags, ids, offsets, strict=True))], 1
        )
        return self.top(torch.cat([x, (features @ features.mT)[:, self.pairs[0], self.pairs[1]]], 1)).sigmoid()


def sample_tokens(logits: Tensor, draws: Tensor) -> Tensor:
    """Sample tokens with top-k 50 and top-p 0.9, using the uniform numbers in `draws`."""
    top_logits, tokens = (logits / 0.8).topk(50)
    probabilities = top_logits.softmax(-1)
    cumulative = probabilities.masked_fill(probabilities.cumsum(-1) - probabilities > 0.9, 0).cumsum(-1)
    return tokens.gather(1, (cumulative < draws * cumulative[:, -1:]).sum(-1, keepdim=True))


def compute_unfused_window_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    positions = torch.arange(q.shape[2], device=q.device)
    distance = positions[:, None] - positions
    return (q @ k.mT / 8).masked_fill((distance < 0) | (distance >= 256), -torch.inf).softmax(-1) @ v


def build_cases(setup: Setup) -> list[Case]:
    def build_offsets() -> Tensor:
        return F.pad(torch.randint(512 * 30, (8, 511)).sort().values, (1, 0))

    masks = {
        "window": (build_window_mask,),
        "documents": (build_document_mask,),
        "prefix": (build_prefix_mask,),
        "soft cap": (build_causal_mask, apply_soft_cap),
    }
    mixtral = declare_architecture("MixtralForCausalLM", **MIXTRAL)
    bags = (
        declare_module(Recommender, 8, 100_000),
        declare_normal(512, 13),
        declare_integers(100_000, 8, 512 * 30),
        Input(build_offsets),
    )
    return [
        *(declare_flex_attention(name, length, *mods) for name, mods in masks.items() for length in (1000, 4000)),
        declare_inference("window by hand", compute_unfused_window_attention, *[declare_normal(1, 4, 2000, 64)] * 3),
        declare_inference("recommender", call_module, *bags),
        declare_inference("mixtral prefill", run_prefill, mixtral, declare_integers(30_000, 1, 200)),
        declare_decoding("mixtral", mixtral, 1),
        declare_inference(
            "mamba2 prefill",
            run_prefill,
            declare_architecture("Mamba2ForCausalLM", **MAMBA),
            declare_integers(30_000, 1, 256),
        ),
        *(
            declare_inference("top-k top-p", sample_tokens, declare_normal(rows, 50_000), declare_uniform(rows, 1))
            for rows in (1, 16)
        ),
    ]
