"""Random matmuls with quantised and narrow weights, on guard pages, for any instruction set and tiling.

Scales are powers of two, so every order of summation is exact.
"""

import math
import random
from unittest import mock

import torch

from uopc.codegen.schedule.cpu import selection
from uopc.codegen.targets.cpu import INSTRUCTION_SETS
from uopc.lowering.plan import INT4_VALUES

from .guard_pages import draw_tensor, run_on_guard_pages

ROWS = (1, 1, 1, 2, 3, 4, 7, 16, 35)
COLUMNS = (1, 5, 16, 31, 64, 67, 130, 192, 300, 1001)


def multiply_exactly(x, weight):
    """Multiply in float64, because eager's 16-bit matmul may round between blocks."""
    return (x.double() @ weight.double().mT).to(x.dtype)


def draw_grouped(rng):
    dtype = rng.choice((torch.float32, torch.bfloat16, torch.bfloat16, torch.float16))
    rows, columns, batch = rng.choice(ROWS), rng.choice(COLUMNS), rng.choice(((), (), (2,)))
    groups, group_size = rng.choice((1, 1, 2, 5, 18, 33)), rng.choice((3, 16, 32, 32, 40, 64, 128))
    x = draw_tensor(rng, dtype, *batch, rows, groups * group_size)
    if rng.random() < 0.2:
        x[..., 0, rng.randrange(x.shape[-1])] = rng.choice((math.inf, -math.inf, math.nan))
    dequantise = rng.choice(
        (
            lambda q, zero, scale: (q.to(dtype) - zero.to(dtype)) * scale,
            lambda q, zero, scale: (q.to(dtype) - zero.to(dtype)) * scale,
            lambda q, zero, scale: ((q.float() - zero) * scale.float()).to(dtype),
            lambda q, zero, scale: scale * q,
            lambda q, zero, scale: q * scale + zero,
            lambda q, zero, scale: zero - q * scale,
            lambda q, zero, scale: (q - zero).to(dtype) / scale,
        )
    )
    matmul_count, weights = rng.choice((1, 1, 2)), []
    for _ in range(matmul_count):
        q = torch.randint(-8, 8, (columns, groups * group_size), dtype=torch.int8)
        scale = 2.0 ** draw_tensor(rng, dtype, columns, groups, 1, limit=1)
        weights += q.mT.contiguous().mT if rng.random() < 0.2 else q, draw_tensor(rng, torch.int8, *scale.shape), scale

    def compute_result(x, *weights, multiply=lambda x, weight: x @ weight.mT):
        parts = (weights[start : start + 3] for start in range(0, len(weights), 3))
        first, *others = (multiply(x, dequantise(q.unflatten(1, (groups, -1)), *rest).flatten(1)) for q, *rest in parts)
        return first.clamp(-4, 4) * others[0].sign() if others else first

    frozen = (
        [None, *[rng.choice((INT4_VALUES, INT4_VALUES, True)), True, True] * matmul_count] if rng.random() < 0.5 else ()
    )
    return compute_result, (x, *weights), frozen, compute_result(x, *weights, multiply=multiply_exactly)


def draw_narrow_weights(rng):
    """Draw a matmul whose weights can be large enough for the streaming schedule."""
    dtype = rng.choice((torch.float32, torch.bfloat16, torch.float16, torch.float64))
    rows, depth = rng.choice(ROWS), rng.choice((64, 130, 577, 2100))
    x = draw_tensor(rng, dtype, rows, depth)
    weight = draw_tensor(rng, rng.choice((dtype, torch.int8)), *rng.choice(((), (3,))), rng.choice(COLUMNS), depth)
    weight = weight.mT.contiguous().mT if rng.random() < 0.5 else weight
    frozen = [None, True] if rng.random() < 0.3 else ()
    return lambda x, weight: x @ weight.to(dtype).mT, (x, weight), frozen, multiply_exactly(x, weight)


def draw_integer_matmul(rng):
    rows, columns, depth = rng.choice(ROWS), rng.choice(COLUMNS), rng.choice((1, 3, 64, 67, 130, 576, 2049))
    a = (
        draw_tensor(rng, torch.int16, rows, depth, limit=200)
        .clamp(-128, 127)
        .to(rng.choice((torch.int8,) * 3 + (torch.uint8,)))
    )
    b = draw_tensor(rng, torch.int16, columns, depth, limit=200).clamp(-128, 127).to(torch.int8)
    b = a if a.dtype is b.dtype and rng.random() < 0.1 else b
    frozen = [None, True] if rng.random() < 0.3 and b is not a else ()
    operands = (a,) if b is a else (a, b)
    return lambda *x: torch._int_mm(x[0], x[-1].mT) >> 1, operands, frozen, (a.long() @ b.long().mT).int() >> 1


def run_seed(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    function, operands, frozen, expected = rng.choice(
        (draw_grouped, draw_grouped, draw_narrow_weights, draw_integer_matmul)
    )(rng)
    decisions = {"tiling": rng.choice((0, 0, rng.randrange(30), rng.randrange(10_000)))}
    with mock.patch.object(selection, "MAX_TUNED_TILINGS", None):
        actual = run_on_guard_pages(rng, function, operands, decisions, frozen, list(INSTRUCTION_SETS))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
