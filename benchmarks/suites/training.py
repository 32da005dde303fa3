"""Forward and backward passes of norms, losses and MLPs, and optimizer steps."""

from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.case import (
    Case,
    Compiler,
    Input,
    Setup,
    Step,
    call_module,
    declare_integers,
    declare_module,
    declare_normal,
    declare_training,
    declare_uniform,
)
from benchmarks.suites import kernels


def build_mlp(*widths: int, activation: type[nn.Module] = nn.GELU) -> nn.Module:
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), activation())]
    return nn.Sequential(*layers[:-1])


def apply_gated_mlp(x: Tensor, gate_and_up: nn.Module, down: nn.Module) -> Tensor:
    return x + down(kernels.apply_swiglu(gate_and_up(x)))


def compute_causal_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def compute_unfused_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return (q @ k.mT / 8).softmax(-1) @ v


def compute_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits, labels)


def compute_smoothed_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits, labels, label_smoothing=0.1)


def compute_binary_cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return F.binary_cross_entropy_with_logits(logits, targets.to(logits.dtype))


def declare_optimizer_step(
    name: str, optimizer_class: type[torch.optim.Optimizer], shapes: list[tuple[int, ...]], **settings: Any
) -> Case:
    def build_step(compiler: Compiler, parameters: list[Tensor], gradients: list[Tensor]) -> Step:
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient
        optimizer = optimizer_class(parameters, **settings)
        optimizer.step()  # Creates the optimizer's state, so that every later step is alike.

        def run_step() -> list[Tensor]:
            optimizer.step()
            return parameters

        return compiler(run_step)

    tensors = Input(lambda: [torch.randn(shape) for shape in shapes])
    return Case(f"{name} {len(shapes)} tensors", build_step, (tensors, tensors), stateful=True)


def build_cases(setup: Setup) -> list[Case]:
    n, draw = setup.scale_size, setup.create_size_sampler()
    rows, width = n(draw(500, 2500)), draw(200, 1200)
    hidden = setup.select_size(512, 4096)
    large_layers, small_layers = [(hidden, 2 * hidden), (hidden,)] * 4, [(67, 67), (67,)] * 12
    table = [
        ("layer norm", kernels.apply_layer_norm, declare_normal(64, 256), declare_normal(256), declare_normal(256)),
        (
            "layer norm",
            kernels.apply_layer_norm,
            declare_normal(n(2048), 1024),
            declare_normal(1024),
            declare_normal(1024),
        ),
        ("add layer norm", kernels.add_layer_norm, *[declare_normal(rows, width)] * 2, *[declare_normal(width)] * 2),
        ("rms norm", kernels.apply_rms_norm, declare_normal(n(1001), 1003), declare_normal(1003)),
        (
            "group norm silu",
            kernels.apply_group_norm_silu,
            declare_normal(n(8), 64, 40, 40),
            declare_normal(64),
            declare_normal(64),
        ),
        ("batch norm", kernels.apply_training_batch_norm, declare_normal(n(16), 48, 35, 35), declare_normal(2, 48)),
        ("softmax", kernels.compute_softmax, declare_normal(n(4), 12, 197, 197)),
        ("cross entropy", compute_cross_entropy, declare_normal(n(128), 32_000), declare_integers(32_000, n(128))),
        ("cross entropy", compute_cross_entropy, declare_normal(n(8192), 10), declare_integers(10, n(8192))),
        (
            "cross entropy smoothed",
            compute_smoothed_cross_entropy,
            declare_normal(rows, width),
            declare_integers(width, rows),
        ),
        (
            "binary cross entropy",
            compute_binary_cross_entropy,
            declare_normal(n(1001), 527),
            declare_integers(2, n(1001), 527),
        ),
        (
            "huber loss",
            lambda x, y: F.smooth_l1_loss(x, y),
            declare_normal(n(1024), 1024),
            declare_uniform(n(1024), 1024),
        ),
        (
            "mlp small",
            call_module,
            declare_module(build_mlp, 64, 128, 128, 10, activation=nn.Tanh),
            declare_normal(32, 64),
        ),
        ("mlp gelu", call_module, declare_module(build_mlp, 768, 3072, 768), declare_normal(n(256), 768)),
        (
            "mlp gated",
            apply_gated_mlp,
            declare_normal(n(301), 500),
            declare_module(nn.Linear, 500, 2 * 1100),
            declare_module(nn.Linear, 1100, 500),
        ),
        ("attention", F.scaled_dot_product_attention, *[declare_normal(n(4), 12, 197, 64)] * 3),
        ("attention causal", compute_causal_attention, *[declare_normal(n(8), 8, 128, 64)] * 3),
        ("attention causal", compute_causal_attention, *[declare_normal(1, 3, n(2000), 64)] * 3),
        ("attention by hand", compute_unfused_attention, *[declare_normal(n(2), 8, 400, 64)] * 3),
    ]
    return [
        *(declare_training(*row) for row in table),
        declare_optimizer_step("adam", torch.optim.Adam, large_layers),
        declare_optimizer_step("adamw", torch.optim.AdamW, small_layers),
        declare_optimizer_step("sgd momentum", torch.optim.SGD, large_layers, lr=0.01, momentum=0.9, weight_decay=1e-4),
    ]
