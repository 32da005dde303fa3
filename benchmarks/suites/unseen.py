"""Held-out workloads from many fields. They were written after the heuristics, to test how those generalise."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.case import (
    Case,
    Setup,
    declare_inference,
    declare_integers,
    declare_normal,
    declare_training,
    declare_uniform,
)


def compute_iou(a: Tensor, b: Tensor) -> Tensor:
    corner = torch.max(a[:, None, :2], b[:, :2])
    sides = (torch.min(a[:, None, :2] + a[:, None, 2:], b[:, :2] + b[:, 2:]) - corner).clamp(min=0)
    intersection = sides[..., 0] * sides[..., 1]
    return intersection / (a[:, 2:].prod(1)[:, None] + b[:, 2:].prod(1) - intersection)


def compute_gravity(positions: Tensor, masses: Tensor) -> Tensor:
    offsets = positions[None] - positions[:, None]
    strengths = masses * (offsets.square().sum(-1) + 0.01) ** -1.5
    return (offsets * strengths[..., None]).sum(1)


def step_heat_equation(u: Tensor) -> Tensor:
    return u + 0.2 * (u.roll(1, 0) + u.roll(-1, 0) + u.roll(1, 1) + u.roll(-1, 1) - 4 * u)


def price_option(spot: Tensor, strike: Tensor, years: Tensor) -> Tensor:
    spread = 0.3 * years.sqrt()
    d = (torch.log(spot / strike) + 0.065 * years) / spread
    return spot * torch.special.ndtr(d) - strike * torch.exp(-0.02 * years) * torch.special.ndtr(d - spread)


def compute_haversine(a: Tensor, b: Tensor) -> Tensor:
    half = (b - a) / 2
    return 12742 * (half[:, 0].sin() ** 2 + a[:, 0].cos() * b[:, 0].cos() * half[:, 1].sin() ** 2).sqrt().asin()


def prepare_image(pixels: Tensor) -> Tensor:
    mean, deviation = (pixels.new_tensor(v)[:, None, None] for v in ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]))
    return ((pixels.permute(0, 3, 1, 2) - mean) / deviation).contiguous()


def simulate_quantisation(x: Tensor) -> Tensor:
    groups = x.unflatten(-1, (-1, 64))
    scale = groups.abs().amax(-1, keepdim=True) / 128
    return ((groups / scale).round().clamp(-128, 127) * scale).flatten(-2)


def pool_embeddings(states: Tensor, keep: Tensor) -> Tensor:
    weights = (keep != 0).to(states.dtype)[..., None]
    return F.normalize((states * weights).sum(1) / weights.sum(1).clamp(min=1), dim=-1)


def embed_timesteps(steps: Tensor) -> Tensor:
    angles = steps[:, None] * torch.exp(-math.log(10_000) * torch.arange(160, device=steps.device).to(steps) / 160)
    return torch.cat([angles.cos(), angles.sin()], -1)


def find_nearest_distance(points: Tensor, centres: Tensor) -> Tensor:
    return (points[:, None] - centres).square().sum(-1).amin(1)


def compute_moving_average(x: Tensor) -> Tensor:
    return x.unfold(-1, 20, 1).mean(-1)


def shuffle_pixels(x: Tensor) -> Tensor:
    return F.leaky_relu(F.pixel_shuffle(x, 2), 0.2)


def sum_neighbours(features: Tensor, source: Tensor, target: Tensor) -> Tensor:
    return torch.zeros_like(features).index_add(0, target, features[source].relu())


def compute_focal_loss(logits: Tensor, labels: Tensor) -> Tensor:
    signed_logits = torch.where(labels != 0, logits, -logits)
    return (-((1 - signed_logits.sigmoid()) ** 2) * F.logsigmoid(signed_logits)).mean()


def compute_distillation_loss(student: Tensor, teacher: Tensor) -> Tensor:
    soft = (teacher / 2).log_softmax(-1)
    return (soft.exp() * (soft - (student / 2).log_softmax(-1))).sum(-1).mean()


def compute_dice_loss(logits: Tensor, truth: Tensor) -> Tensor:
    p = logits.softmax(1)
    return 1 - (2 * (p * truth).sum((2, 3)) / (p.sum((2, 3)) + truth.sum((2, 3)))).mean()


def apply_modulated_norm(x: Tensor, condition: Tensor) -> Tensor:
    shift, scale = condition[:, None].chunk(2, -1)
    return F.layer_norm(x, x.shape[-1:]) * (1 + scale) + shift


def apply_snake(x: Tensor, alpha: Tensor) -> Tensor:
    return x + torch.sin(alpha * x) ** 2 / (alpha + 1e-2)


def squeeze_excite(x: Tensor, down: Tensor, up: Tensor) -> Tensor:
    return x * (F.silu(x.mean((2, 3)) @ down) @ up).sigmoid()[..., None, None]


def compute_contrastive_loss(a: Tensor, b: Tensor) -> Tensor:
    logits = F.normalize(a) @ F.normalize(b).T * 10
    return (logits.logsumexp(0) + logits.logsumexp(1) - 2 * logits.diagonal()).mean()


def build_cases(setup: Setup) -> list[Case]:
    n, draw = setup.scale_size, setup.create_size_sampler()
    rows, width, nodes = draw(700, 1500), draw(500, 1100), n(draw(4000, 6000))
    forward = [
        ("box overlap", compute_iou, declare_uniform(n(rows), 4), declare_uniform(width, 4)),
        (
            "gravity",
            compute_gravity,
            declare_normal(setup.select_size(rows, 8 * rows), 3),
            declare_uniform(setup.select_size(rows, 8 * rows)),
        ),
        ("heat step", step_heat_equation, declare_normal(n(rows), width)),
        ("option price", price_option, *[declare_uniform(n(500_000))] * 3),
        ("great circle", compute_haversine, *[declare_uniform(n(400_000), 2)] * 2),
        ("prepare image", prepare_image, declare_uniform(n(8), 224, 224, 3)),
        ("fake quantise", simulate_quantisation, declare_normal(n(rows), 1024)),
        ("pooled embedding", pool_embeddings, declare_normal(n(32), 99, 384), declare_integers(4, n(32), 99)),
        ("timestep features", embed_timesteps, declare_uniform(n(2000))),
        ("nearest centre", find_nearest_distance, declare_normal(n(5000), 24), declare_normal(50, 24)),
        ("moving average", compute_moving_average, declare_normal(n(64), 5000)),
        ("pixel shuffle", shuffle_pixels, declare_normal(n(2), 64, 90, 120)),
        ("neighbour sum", sum_neighbours, declare_normal(nodes, 64), *[declare_integers(nodes, 8 * nodes)] * 2),
    ]
    steps = [
        ("focal loss", compute_focal_loss, declare_normal(n(9000), 80), declare_integers(2, n(9000), 80)),
        ("distillation", compute_distillation_loss, *[declare_normal(n(256), 5000)] * 2),
        ("dice loss", compute_dice_loss, declare_normal(n(4), 5, 200, 200), declare_uniform(n(4), 5, 200, 200)),
        ("modulated norm", apply_modulated_norm, declare_normal(n(8), 256, 384), declare_normal(n(8), 768)),
        ("snake", apply_snake, declare_normal(n(4), 96, 3001), declare_uniform(96, 1)),
        (
            "squeeze excite",
            squeeze_excite,
            declare_normal(n(8), 144, 28, 28),
            declare_normal(144, 36),
            declare_normal(36, 144),
        ),
        ("contrastive", compute_contrastive_loss, *[declare_normal(setup.select_size(512, 4096), 128)] * 2),
    ]
    return [
        *(declare_inference(*row) for row in forward),
        *(declare_training(f"{name} step", *row) for name, *row in steps),
    ]
