"""Small programs that together cover every GPU schedule. Each lists substrings that its source must contain."""

from typing import NamedTuple

import torch
import torch.nn.functional as F

BF16, F16, F64 = torch.bfloat16, torch.float16, torch.float64
_generator = torch.Generator().manual_seed(0)


class Case(NamedTuple):
    function: object
    args: tuple
    expected_substrings: tuple = ()
    backward: bool = False
    more_args: tuple = ()  # Further arguments, of other sizes, for the same compiled code.


def make_normal(*shape, dtype=torch.float32, grad=False):
    return torch.randn(shape, generator=_generator).to(dtype).requires_grad_(grad)


def make_integers(limit, *shape, dtype=torch.int64):
    return torch.randint(limit, shape, generator=_generator).to(dtype)


def make_special_values(*shape, dtype=torch.float32):
    values = make_normal(*shape).flatten() * 4
    special = torch.tensor([torch.nan, torch.inf, -torch.inf, 0, -0.0, 1e-30, 1, -1, 100, -100, 1e-3, 3e4])
    values[make_integers(len(values), len(special))] = special
    return values.view(shape).to(dtype)


def convert_to_channels_last(x):
    return x.contiguous(memory_format=torch.channels_last)


def apply_activations(x):
    return F.gelu(x.clamp(max=6e4)), F.silu(x), x.exp(), x.abs().log(), x.abs().log1p(), x.tanh(), x.relu(), x / (x + 2)


def apply_math_functions(x):
    return x.sin(), x.sigmoid().erfinv(), x.abs().pow(x / 8), x.fmod(1.5), x.lgamma(), x.atan2(x + 1), x.round()


def apply_integer_ops(a, b, c):
    return a * a - 7, -a // 3, a % -5, b * b, b >> 2, c * 0x7FFFFFFF * c, (a > 9) & (b < 0), c.sum(), a.amin()


def apply_quantised_linears(x, q, scale):
    grouped = ((q.unflatten(1, (-1, 32)).to(x.dtype) - 1) * scale).flatten(1)
    row_scale = scale[:, 0, 0].contiguous()
    return (
        F.linear(x, grouped),
        F.linear(x * 2, q.to(x.dtype)) * row_scale,
        torch._weight_int8pack_mm(x * 3, q, row_scale),
    )


def apply_interleaved_rotary(x, cos, sin):
    even, odd = x[..., 0::2], x[..., 1::2]
    return torch.stack((even * cos - odd * sin, even * sin + odd * cos), -1).flatten(-2)


def apply_layer_norm(x, weight, bias):
    return F.layer_norm(x, weight.shape, weight, bias)


def update_in_place(x, y):
    x.mul_(0.5).add_(y)
    return x + 1


def apply_scatters(x, index, source):
    expanded_index = index[:, None].expand_as(source)
    return x.index_add(0, index, source), x.scatter_reduce(0, expanded_index, source, "amax")


def make_norm_arguments(row_count, row_length, dtype):
    return tuple(
        make_normal(*shape, dtype=dtype, grad=True) for shape in ((row_count, row_length), (row_length,), (row_length,))
    )


CORPUS = {
    "activations": Case(apply_activations, (make_special_values(4099, dtype=BF16),)),
    "one row times quantised weights": Case(
        apply_quantised_linears,
        (
            make_normal(1, 512, dtype=BF16),
            make_integers(16, 70, 512, dtype=torch.int8) - 8,
            make_normal(70, 16, 1, dtype=BF16),
        ),
    ),
    "activations in float16": Case(apply_activations, (make_special_values(37, 24, dtype=F16),)),
    "functions": Case(apply_math_functions, (make_special_values(300),)),
    "functions in float64": Case(apply_math_functions, (make_special_values(70, dtype=F64),)),
    "integers": Case(
        apply_integer_ops,
        (
            make_integers(256, 999, dtype=torch.uint8),
            make_integers(1 << 16, 999, dtype=torch.int16),
            make_integers(1 << 40, 999),
        ),
    ),
    "wide with a ragged end": Case(
        lambda x, y: (x * y + 1, x > y), (make_normal(300_003, dtype=BF16),) * 2, ("load<4>", "_tail")
    ),
    "wide float64": Case(lambda x: x * 3, (make_normal(70_000, dtype=F64),), ("load<4>",)),
    "misaligned": Case(
        lambda x: (x + 1, x.view(-1, 512).sum(1)), (make_normal(140_289, dtype=BF16)[1:],), ("UOPC_UNALIGNED\n//",)
    ),
    "in place": Case(update_in_place, (make_normal(520, 512), make_normal(512)), ("load<4>",)),
    "bias on odd rows": Case(
        lambda x, b: (x + b).relu(), (make_normal(301, 1003, dtype=BF16), make_normal(1003, dtype=BF16))
    ),
    "interleaved": Case(
        apply_interleaved_rotary, (make_normal(40, 101, 72, dtype=BF16), *[make_normal(101, 36, dtype=BF16)] * 2)
    ),
    "concatenation": Case(lambda x, y: torch.cat((x, y.sigmoid()), 1), (make_normal(700, 3), make_normal(700, 5))),
    "transpose": Case(lambda x: x.t().contiguous(), (make_normal(136, 200, dtype=BF16),), ("SHARED", "load<4>")),
    "odd transposes": Case(
        lambda x, y, z: x + y.mT * z.mT,
        (make_normal(2, 67, 35), make_normal(2, 35, 67), make_normal(2, 35, 67)),
        ("SHARED",),
    ),
    "short rows": Case(lambda x: (x.softmax(1), x.norm(dim=1)), (make_normal(70_001, 6, dtype=BF16),)),
    "rows in a warp": Case(lambda x: x.softmax(1), (make_special_values(67, 197, dtype=BF16),), ("shuffle",)),
    "rows across warps": Case(
        apply_layer_norm, (make_normal(130, 2048, dtype=F16), *[make_normal(2048, dtype=F16)] * 2), ("barrier",)
    ),
    "long rows": Case(lambda x: x.log_softmax(1), (make_normal(3, 50_257),), ("barrier", "stream(")),
    "transposed rows": Case(lambda x: x.t().softmax(1), (make_normal(203, 150, dtype=BF16),), ("_tile",)),
    "positions": Case(lambda x: (x.argmax(1), x.min(0), x.argmin()), (make_special_values(150, 301).round(),)),
    "moments": Case(
        lambda x: (torch.var_mean(x, 0), x.var(), x.logsumexp(0)), (make_normal(4000, 70) + 100,), ("partials",)
    ),
    "whole sums": Case(lambda x: (x.sum(), x.abs().amax(), (x > 5).any()), (make_normal(100_003),), ("partials",)),
    "few long rows": Case(lambda x: x.mean(1), (make_normal(3, 40_000, dtype=F64),), ("partials",)),
    "columns": Case(lambda x: x.sum(0), (make_normal(2000, 1024, dtype=BF16),), ("partials", "load<")),
    "softmax down columns": Case(lambda x: x.softmax(1), (make_normal(3, 300, 70),)),
    "batch norm": Case(
        lambda x: F.batch_norm(x, None, None, training=True), (make_normal(9, 6, 67, 67, grad=True),), backward=True
    ),
    # Eager's result is contiguous on a GPU, but the emulation compares with eager on the CPU.
    "group norm": Case(
        lambda x: F.group_norm(x, 4).contiguous(), (convert_to_channels_last(make_normal(3, 24, 13, 11)),)
    ),
    "norm backward": Case(apply_layer_norm, make_norm_arguments(301, 1024, BF16), ("partials",), True),
    "odd norm backward": Case(apply_layer_norm, make_norm_arguments(203, 67, torch.float32), ("partials",), True),
    "cross entropy": Case(
        F.cross_entropy, (make_normal(150, 1000, grad=True), make_integers(1000, 150)), backward=True
    ),
    "row scans": Case(
        lambda x, y: (x.cumsum(1), y.cummax(1)), (make_normal(9, 5000), make_special_values(70, 67)), ("shuffle",)
    ),
    "column scans": Case(lambda x, y: (x.cumsum(0), y.cumsum(0)), (make_normal(203, 70), make_integers(9, 3000, 5))),
    "gather by a scan": Case(lambda x, y: x.masked_scatter(x > 0, y), (make_normal(5, 67), make_normal(400))),
    "shared taps": Case(
        lambda x, w: F.conv2d(x, w, padding=1, groups=16),
        (convert_to_channels_last(make_normal(17, 16, 64, 61, dtype=BF16)), make_normal(16, 1, 3, 3, dtype=BF16)),
        ("sharer",),
    ),
    "long scan": Case(lambda x: x.cumsum(0), (make_integers(9, 100_003),), ("partials",)),
    "gathers": Case(
        lambda t, i: (F.embedding(i, t), t[i].mean(1)),
        (make_normal(50, 128, dtype=BF16), make_integers(50, 40, 60)),
        ("fail(",),
    ),
    "scatters": Case(
        apply_scatters,
        (make_normal(20, 35), make_integers(20, 300), make_normal(300, 35)),
        ("atomic_add(", "update<u32>"),
    ),
    "narrow scatters": Case(
        apply_scatters,
        (make_integers(9, 20, 6, dtype=BF16), make_integers(20, 50), make_integers(9, 50, 6, dtype=BF16)),
        ("update<u32>",),
    ),
    "pooling": Case(
        lambda x: (F.max_pool2d(x, 3, 2, 1), F.avg_pool2d(x, 3, 1, 1)),
        (make_normal(2, 5, 24, 24, grad=True),),
        backward=True,
    ),
    "uneven pooling": Case(
        lambda x: (F.adaptive_avg_pool2d(x, 5), F.interpolate(x, scale_factor=2, mode="bilinear")),
        (make_normal(2, 3, 17, 23),),
    ),
    "depthwise": Case(
        lambda x, w: F.conv2d(x, w, padding=2, groups=16).relu(),
        (convert_to_channels_last(make_normal(2, 16, 14, 14)), make_normal(16, 1, 5, 5)),
    ),
    "tiny products": Case(
        lambda a, b, c: ((a @ b).tanh(), F.linear(a[0], c)),
        (make_normal(90, 4, 24), make_normal(90, 24, 5), make_normal(7, 24)),
    ),
    "empty": Case(lambda x, y: (x + 1, x.sum(0), y * 2), (make_normal(0, 5), make_normal())),
    "symbolic pointwise": Case(
        lambda x, b: (x + b).relu(),
        (make_normal(30, 64, dtype=BF16), make_normal(64, dtype=BF16)),
        ("load<4>", "idx "),
        more_args=(
            (make_normal(301, 67, dtype=BF16), make_normal(67, dtype=BF16)),
            (make_normal(7, 1000, dtype=BF16), make_normal(1000, dtype=BF16)),
        ),
    ),
    "symbolic rows": Case(
        lambda x: x.softmax(1),
        (make_normal(20, 96),),
        more_args=((make_normal(5, 77),), (make_normal(9, 2000),), (make_normal(300, 8),)),
    ),
    "symbolic sums": Case(
        lambda x: (x.sum(), x.amax(0), x.cumsum(1)),
        (make_normal(600, 40),),
        more_args=((make_normal(3, 5),), (make_normal(1501, 67),)),
    ),
}
