"""Random large kernels over short, strided and resampled rows, on guard pages, under any of autotuning's schedules."""

import random

import torch
import torch.nn.functional as F

from tests.support import assert_same, clone_with_layout

from .guard_pages import draw_tensor, run_on_guard_pages

WIDTHS = (2, 3, 3, 4, 5, 6, 7, 8, 10, 12, 16, 20, 24, 33, 49, 64, 100, 197, 256, 300)
DECISIONS = ("lanes", "vector", "copies", "rows", "shared", "unrolled", "tasks", "prefetch")
FLOATS = (torch.float32, torch.float32, torch.float32, torch.bfloat16, torch.float16, torch.float64)
INTEGERS = (torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64)


def _draw_shape(rng):
    width, batch = rng.choice(WIDTHS), rng.choice(((), (), (3,)))
    return *batch, rng.choice((70_000, 30_000, 3000)) // width + rng.randrange(20), width


def draw_elementwise(rng):
    shape, dtype = _draw_shape(rng), rng.choice((*FLOATS, *INTEGERS))
    function = rng.choice(
        (
            lambda x, y, row, column: x * row + column,
            lambda x, y, row, column: (x.flip(-1) + y).contiguous(),
            lambda x, y, row, column: (x > y, x.maximum(row)),
            lambda x, y, row, column: torch.cat([x, y[..., 1:] * column, column], -1),
            lambda x, y, row, column: torch.stack([x[..., 0] * y[..., 1], y[..., 0], x[..., -1]], -1),
            lambda x, y, row, column: x.roll(1, -1) - F.pad(y, (1, 0))[..., :-1],
            lambda x, y, row, column: (x[..., 1:, :] - y[..., :-1, :]).mT.contiguous(),
        )
    )
    shapes = shape, shape, shape[-1:], (*shape[:-1], 1)
    return function, [draw_tensor(rng, dtype, *operand_shape) for operand_shape in shapes]


def draw_division(rng):
    limits = torch.iinfo(dtype := rng.choice(INTEGERS[:-1]))
    a, b = torch.randint(limits.min, limits.max + 1, (2, 5003))
    b = (b >> torch.randint(limits.bits, b.shape)).to(dtype)
    operands = a.clamp(min=limits.min + 1).to(dtype), b.where(b != 0, 1)
    return lambda a, b: (a // b, a % b, a.fmod(b), a.div(b, rounding_mode="trunc")), operands


def draw_row_reduction(rng):
    shape, dtype = _draw_shape(rng), rng.choice(FLOATS)
    function = rng.choice(
        (
            lambda x, y: x.softmax(-1),
            lambda x, y: x.softmax(-2),
            lambda x, y: (x + y).log_softmax(-1),
            lambda x, y: F.layer_norm(x, x.shape[-1:], y.flatten(0, -2)[0]),
            lambda x, y: x - y.amax(-1, keepdim=True),
            lambda x, y: (x.argmax(-1), y.min(-1), (x > y).any(-1), (x == y).sum(-1)),
            lambda x, y: (torch.var_mean(x, -2), y.std()),
            lambda x, y: (x.mT.amax(), (y[..., 1:] * y[..., :-1]).amin()),
            lambda x, y: (x * (x * y).sum(-1, keepdim=True), x.amax(-2)),
        )
    )
    return function, [draw_tensor(rng, dtype, *shape, limit=4) for _ in range(2)]


def draw_resampling(rng):
    factor = rng.choice((2, 2, 3, 4))
    height, width = (factor * rng.choice((4, 9, 16, 21)) for _ in range(2))
    size = rng.choice((7, 50)), rng.choice((7, 33, 90))
    function = rng.choice(
        (
            lambda x: F.pixel_shuffle(x, factor).relu(),
            lambda x: F.pixel_unshuffle(x, factor),
            lambda x: F.unfold(x, (2, 3), factor - 1, (1, 2), (2, factor // 2)),
            lambda x: F.interpolate(x, scale_factor=factor),
            lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"),
            lambda x: F.interpolate(x, size),
            lambda x: torch.ops.aten._adaptive_avg_pool2d_backward(x[..., :7, :5], x),
            lambda x: x.permute(0, 2, 3, 1)[..., :3].contiguous(),
        )
    )
    return function, [draw_tensor(rng, rng.choice((torch.float32, torch.float64)), 2, factor**2 * 2, height, width)]


def run_seed(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    function, operands = rng.choice((draw_elementwise, draw_row_reduction, draw_resampling) * 4 + (draw_division,))(rng)
    decisions = {decision: rng.randrange(4) for decision in DECISIONS if rng.random() < 0.15}
    actual = run_on_guard_pages(rng, function, operands, decisions)
    float64_operands = [clone_with_layout(operand, torch.float64) for operand in operands]
    assert_same(actual, function(*operands), lambda: function(*float64_operands), strides=False)
