"""Fused kernels that are bound by memory bandwidth or by elementary functions."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.case import (
    Case,
    Setup,
    declare_channels_last,
    declare_inference,
    declare_integers,
    declare_normal,
    declare_transposed,
    declare_uniform,
)


def apply_swiglu(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    return F.silu(gate) * up


def compute_signed_log1p(x: Tensor) -> Tensor:
    return x.sign() * x.abs().log1p()


def apply_rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat((-second, first), -1) * sin


def apply_interleaved_rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    even, odd = x[..., 0::2], x[..., 1::2]
    return torch.stack((even * cos - odd * sin, even * sin + odd * cos), -1).flatten(-2)


def apply_batch_norm_relu(x: Tensor, statistics: Tensor) -> Tensor:
    return F.batch_norm(x, *statistics).relu()


def apply_training_batch_norm(x: Tensor, affine: Tensor) -> Tensor:
    return F.batch_norm(x, None, None, *affine, training=True)


def apply_layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(x, weight.shape, weight, bias)


def add_layer_norm(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return apply_layer_norm(x + residual, weight, bias)


def apply_rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def apply_group_norm_silu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.silu(F.group_norm(x, 8, weight, bias))


def compute_softmax(x: Tensor) -> Tensor:
    return x.softmax(-1)


def compute_masked_softmax(x: Tensor, mask: Tensor) -> Tensor:
    return (x * 0.125).masked_fill(mask == 0, -torch.inf).softmax(-1)


def upsample_bilinear(x: Tensor) -> Tensor:
    return F.interpolate(x, scale_factor=2, mode="bilinear")


def build_cases(setup: Setup) -> list[Case]:
    n, draw = setup.scale_size, setup.create_size_sampler()
    small, medium, large, odd = (64, 256), (n(1024), 1024), (n(4096), 2048), (n(1001), 1003)
    images, odd_images = (n(8), 64, 56, 56), (n(5), 24, 67, 67)
    random_shapes = [(n(draw(300, 3000)), draw(100, 1500)) for _ in range(6)]
    table = [
        ("gelu", F.gelu, declare_normal(*small)),
        ("gelu", F.gelu, declare_normal(*large)),
        (
            "bias gelu tanh",
            lambda x, b: F.gelu(x + b, approximate="tanh"),
            declare_normal(*odd),
            declare_normal(odd[1]),
        ),
        ("swiglu", apply_swiglu, declare_normal(n(512), 2 * 1376)),
        (
            "swiglu",
            lambda gate, up: F.silu(gate) * up,
            declare_transposed(*random_shapes[0]),
            declare_normal(*random_shapes[0]),
        ),
        ("logit", lambda p: torch.log(p / (1 - p)), declare_uniform(*medium)),
        ("signed log1p", compute_signed_log1p, declare_normal(*random_shapes[1])),
        ("log", lambda x: x.log(), declare_uniform(*odd)),
        ("tanh", lambda x: x.tanh(), declare_transposed(*medium)),
        ("scale add relu", lambda x, y: (x * 0.5 + y).relu(), declare_normal(*large), declare_normal(*large)),
        ("rotary", apply_rotary, declare_normal(1, 8, 17, 64), declare_normal(17, 64), declare_normal(17, 64)),
        (
            "rotary",
            apply_rotary,
            declare_normal(n(2), 16, 512, 128),
            declare_normal(512, 128),
            declare_normal(512, 128),
        ),
        (
            "rotary interleaved",
            apply_interleaved_rotary,
            declare_normal(n(3), 12, 301, 72),
            declare_normal(301, 36),
            declare_normal(301, 36),
        ),
        ("batch norm relu", apply_batch_norm_relu, declare_normal(*images), declare_uniform(4, 64)),
        ("batch norm relu", apply_batch_norm_relu, declare_channels_last(*odd_images), declare_uniform(4, 24)),
        ("batch norm training", apply_training_batch_norm, declare_normal(*images), declare_normal(2, 64)),
        ("batch norm training", apply_training_batch_norm, declare_normal(n(2001), 250), declare_normal(2, 250)),
        ("cat rows", lambda x, y: torch.cat((x, y)), declare_normal(*medium), declare_normal(*medium)),
        (
            "cat columns relu",
            lambda x, y: torch.cat((x, y), 1).relu(),
            declare_normal(*odd),
            declare_normal(odd[0], 77),
        ),
        (
            "cat narrow",
            lambda x, y: torch.cat((x, y.sigmoid()), 1),
            declare_normal(n(100_000), 3),
            declare_normal(n(100_000), 5),
        ),
        ("transpose", lambda x: x.contiguous(), declare_transposed(*small)),
        ("transpose", lambda x: x.contiguous(), declare_transposed(*large)),
        ("transpose add", lambda x, y: x + y, declare_normal(*odd), declare_transposed(*odd)),
        ("merge heads", lambda x: x.transpose(1, 2).contiguous(), declare_normal(n(8), 12, 197, 64)),
        ("to channels last", lambda x: x.permute(0, 2, 3, 1).contiguous(), declare_normal(*odd_images)),
        ("softmax", compute_softmax, declare_normal(*small)),
        ("softmax", compute_softmax, declare_normal(*medium)),
        ("softmax", compute_softmax, declare_normal(*random_shapes[2])),
        ("softmax", compute_softmax, declare_transposed(*odd)),
        ("softmax short rows", compute_softmax, declare_normal(n(100_000), 10)),
        ("log softmax long rows", lambda x: x.log_softmax(-1), declare_normal(n(32), 50_257)),
        (
            "masked softmax",
            compute_masked_softmax,
            declare_normal(n(4), 12, 197, 197),
            declare_integers(4, n(4), 1, 1, 197),
        ),
        ("layer norm", apply_layer_norm, declare_normal(*small), declare_normal(small[1]), declare_normal(small[1])),
        ("layer norm", apply_layer_norm, declare_normal(*large), declare_normal(large[1]), declare_normal(large[1])),
        ("layer norm", apply_layer_norm, declare_transposed(*odd), declare_normal(odd[1]), declare_normal(odd[1])),
        (
            "layer norm short rows",
            apply_layer_norm,
            declare_normal(n(50_000), 24),
            declare_normal(24),
            declare_normal(24),
        ),
        (
            "add layer norm",
            add_layer_norm,
            declare_normal(n(1024), 768),
            declare_normal(n(1024), 768),
            declare_normal(768),
            declare_normal(768),
        ),
        ("rms norm", apply_rms_norm, declare_normal(*random_shapes[3]), declare_normal(random_shapes[3][1])),
        ("group norm silu", apply_group_norm_silu, declare_normal(*images), declare_normal(64), declare_normal(64)),
        (
            "group norm silu",
            apply_group_norm_silu,
            declare_channels_last(*odd_images),
            declare_normal(24),
            declare_normal(24),
        ),
        ("full sum", lambda x: x.sum(), declare_uniform(*large)),
        ("full squared error", lambda x, y: (x - y).square().mean(), declare_normal(*odd), declare_normal(*odd)),
        ("full abs max", lambda x: x.abs().amax(), declare_normal(*small)),
        ("full variance", lambda x: x.var(), declare_normal(*medium)),
        ("row sum", lambda x: x.sum(1), declare_uniform(*random_shapes[4])),
        ("row norm short rows", lambda x: x.norm(dim=1), declare_normal(n(300_000), 3)),
        ("row argmax", lambda x: x.argmax(1), declare_normal(*odd)),
        ("row variance", lambda x: torch.var_mean(x, 1), declare_normal(*medium)),
        ("row logsumexp", lambda x: x.logsumexp(1), declare_transposed(*odd)),
        ("column sum", lambda x: x.sum(0), declare_uniform(*large)),
        ("column argmax", lambda x: x.argmax(0), declare_normal(*random_shapes[5])),
        ("column variance", lambda x: x.var(0), declare_normal(*odd)),
        ("row cumsum", lambda x: x.cumsum(1), declare_uniform(*medium)),
        ("column cumsum", lambda x: x.cumsum(0), declare_uniform(1001, n(1003))),
        ("row cumprod", lambda x: (1 - 0.01 * x).cumprod(1), declare_uniform(n(4001), 67)),
        ("embedding", F.embedding, declare_integers(4000, n(16), 256), declare_normal(4000, 384)),
        (
            "embedding mean",
            lambda ids, rows: rows[ids].mean(1),
            declare_integers(20_000, n(512), 50),
            declare_normal(20_000, 128),
        ),
        ("gather", lambda x, index: x.gather(1, index), declare_normal(*odd), declare_integers(odd[1], *odd)),
        ("max pool 3x3", partial(F.max_pool2d, kernel_size=3, stride=2, padding=1), declare_normal(*images)),
        ("max pool 2x2", partial(F.max_pool2d, kernel_size=2), declare_channels_last(*odd_images)),
        ("average pool 3x3", partial(F.avg_pool2d, kernel_size=3, stride=1, padding=1), declare_normal(*odd_images)),
        ("global average pool", partial(F.adaptive_avg_pool2d, output_size=1), declare_normal(n(16), 1024, 7, 7)),
        ("upsample nearest", lambda x: F.interpolate(x, scale_factor=2), declare_normal(n(4), 64, 40, 40)),
        ("upsample bilinear", upsample_bilinear, declare_normal(*odd_images)),
        ("upsample bilinear", upsample_bilinear, declare_channels_last(n(4), 64, 40, 40)),
    ]
    return [declare_inference(*row) for row in table]
