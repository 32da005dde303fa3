"""Whole training steps: the forward pass to a loss, and the backward pass to every trained parameter."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.case import Case, Compiler, Input, Setup, Step, declare_integers, declare_normal, format_case_name
from benchmarks.suites.models import LLAMA, declare_architecture


class UNet3d(nn.Module):
    def __init__(self, widths: tuple[int, ...] = (16, 32, 64), classes: int = 3) -> None:
        super().__init__()
        self.down = nn.ModuleList(self.build_stage(*pair) for pair in pairwise((1, *widths)))
        self.up = nn.ModuleList(nn.ConvTranspose3d(wide, narrow, 2, 2) for wide, narrow in pairwise(widths[::-1]))
        self.merge = nn.ModuleList(self.build_stage(2 * width, width) for width in widths[-2::-1])
        self.head = nn.Conv3d(widths[0], classes, 1)

    @staticmethod
    def build_stage(inputs: int, outputs: int) -> nn.Module:
        layers = ((nn.Conv3d(n, outputs, 3, padding=1), nn.GroupNorm(4, outputs), nn.SiLU()) for n in (inputs, outputs))
        return nn.Sequential(*(layer for block in layers for layer in block))

    def forward(self, x: Tensor) -> Tensor:
        skipped = [self.down[0](x)]
        for stage in self.down[1:]:
            skipped.append(stage(F.max_pool3d(skipped[-1], 2)))
        x = skipped.pop()
        for up, merge in zip(self.up, self.merge, strict=True):
            x = merge(torch.cat([skipped.pop(), up(x)], 1))
        return self.head(x)


class Block(nn.Module):
    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.dropout = dropout
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))
        self.qkv, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (part.unflatten(2, (-1, 64)).transpose(1, 2) for part in self.qkv(self.norms[0](x)).chunk(3, 2))
        heads = F.scaled_dot_product_attention(q, k, v, dropout_p=self.dropout, is_causal=True)
        x = x + F.dropout(self.mix(heads.transpose(1, 2).flatten(2)), self.dropout)
        return x + F.dropout(self.mlp(self.norms[1](x)), self.dropout)


class Gpt(nn.Module):
    def __init__(self, vocabulary: int, context: int, width: int = 256, layers: int = 4, dropout: float = 0) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width, dropout) for _ in range(layers)), nn.LayerNorm(width))
        self.head = nn.Linear(width, vocabulary, bias=False)

    def forward(self, ids: Tensor) -> Tensor:
        return self.head(self.blocks(self.tokens(ids) + self.positions.weight[: ids.shape[1]]))


class Lora(nn.Module):
    def __init__(self, frozen: nn.Linear, rank: int = 8) -> None:
        super().__init__()
        self.frozen = frozen
        self.down, self.up = nn.Linear(frozen.in_features, rank, False), nn.Linear(rank, frozen.out_features, False)

    def forward(self, x: Tensor) -> Tensor:
        return self.frozen(x) + self.up(self.down(x)) * 2


def add_lora(model_input: Input) -> nn.Module:
    model = model_input.build().requires_grad_(False)
    for layer in model.model.layers:
        layer.self_attn.q_proj, layer.self_attn.v_proj = Lora(layer.self_attn.q_proj), Lora(layer.self_attn.v_proj)
    return model


def compute_model_loss(model: nn.Module, x: Tensor, labels: Tensor) -> Tensor:
    return model(x, labels=labels).loss


def compute_segmentation_loss(model: nn.Module, x: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(model(x), labels)


def compute_next_token_loss(model: nn.Module, ids: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(model(ids).flatten(0, 1), labels.flatten())


def compute_autocast_loss(model: nn.Module, ids: Tensor, labels: Tensor) -> Tensor:
    with torch.autocast(ids.device.type, torch.bfloat16):
        return compute_next_token_loss(model, ids, labels)


def declare_training_step(name: str, compute_loss: Callable[..., Tensor], *inputs: Input) -> Case:
    def build_step(compiler: Compiler, model: nn.Module, *batch: Tensor) -> Step:
        compiled, trained = compiler(compute_loss), [p for p in model.train().parameters() if p.requires_grad]

        def run_step() -> Any:
            loss = compiled(model, *batch)
            return loss, torch.autograd.grad(loss, trained)

        return run_step

    return Case(format_case_name(name, inputs), build_step, inputs, grad=True, stateful=True, peak_memory=True)


def build_cases(setup: Setup) -> list[Case]:
    def declare_gpt(batch: int, context: int, vocabulary: int = 1000, **settings: Any) -> tuple[Input, ...]:
        return Input(lambda: Gpt(vocabulary, context, **settings)), *[declare_integers(vocabulary, batch, context)] * 2

    n = setup.select_size(1, 8)
    images, classes = declare_normal(8 * n, 3, 128, 128), declare_integers(100, 8 * n)
    basic = {"layer_type": "basic", "depths": [2, 2, 2, 2], "hidden_sizes": [64, 128, 256, 512], "num_labels": 100}
    resnet = declare_architecture("ResNetForImageClassification", **basic)
    convnext = declare_architecture("ConvNextForImageClassification", num_labels=100, layer_scale_init_value=0.1)
    llama = declare_architecture("LlamaForCausalLM", **LLAMA, use_cache=False, vocab_size=8000)
    table = [
        ("resnet-18", compute_model_loss, resnet, images, classes),
        ("convnext-tiny", compute_model_loss, convnext, images, classes),
        (
            "u-net 3-d",
            compute_segmentation_loss,
            Input(UNet3d),
            declare_normal(2 * n, 1, 32, 32, 32),
            declare_integers(3, 2 * n, 32, 32, 32),
        ),
        ("gpt dropout", compute_next_token_loss, *declare_gpt(8 * n, 256, dropout=0.1)),
        ("gpt long", compute_next_token_loss, *declare_gpt(n, 2048)),
        ("gpt autocast", compute_autocast_loss, *declare_gpt(4 * n, 256)),
        ("llama lora", compute_model_loss, Input(lambda: add_lora(llama)), *[declare_integers(8000, 2 * n, 256)] * 2),
        ("gpt vocabulary 50000", compute_next_token_loss, *declare_gpt(8 * n, 256, 50_000, layers=2)),
    ]
    return [declare_training_step(*row) for row in table]
