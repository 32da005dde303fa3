"""Random offsets and block lists on guard pages. Invalid ones must raise, and valid ones must match eager."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import BlockMask

from uopc.lowering.compat.operators import FLEX_ATTENTION

from .guard_pages import draw_tensor, run_on_guard_pages

aten = torch.ops.aten


def draw_offsets(rng, count, rows):
    return torch.tensor([0, *sorted(rng.choices(range(rows + 1), k=count - 1)), rows])


def corrupt_offsets(rng, offsets, rows, first=0):
    offsets, index = offsets.clone(), rng.randrange(first, len(offsets))
    decreasing = int(offsets[index - 1]) - 1 if index else -1
    offsets[index] = rng.choice((-1, -(1 << 30), rows + 1, 1 << 30, decreasing))
    return offsets


def draw_sizes(rng):
    return rng.choice((1, 2, 7, 30)), rng.choice((1, 5, 67, 400)), rng.choice((1, 3, 16, 70))


def draw_embedding_bag(rng):
    (count, ids, width), mode, rows = draw_sizes(rng), rng.choice(("sum", "mean", "max")), rng.choice((9, 5000))
    offsets, padding = draw_offsets(rng, count, ids), rng.choice((None, 3))
    operands = draw_tensor(rng, torch.float32, rows, width), torch.randint(rows, (ids,))

    def compute_result(table, ids, offsets):
        return F.embedding_bag(ids, table, offsets, mode=mode, include_last_offset=True, padding_idx=padding)

    return compute_result, compute_result, (*operands, offsets), (*operands, corrupt_offsets(rng, offsets, ids))


def draw_segment_reduce(rng):
    (count, rows, width), reduction = draw_sizes(rng), rng.choice(("sum", "mean", "max", "min"))
    x, offsets = draw_tensor(rng, torch.float32, rows, width), draw_offsets(rng, count, rows)
    initial = rng.choice((None, 1.0))

    def compute_result(x, offsets):
        y = torch.segment_reduce(x, reduction, offsets=offsets, initial=initial)
        return y, aten._segment_reduce_backward(y + 1, y, x, reduction, offsets=offsets, initial=initial)

    return compute_result, compute_result, (x, offsets), (x, corrupt_offsets(rng, offsets, rows))


def draw_grouped_matmul(rng):
    (count, rows, width), depth = draw_sizes(rng), rng.choice((8, 64, 136))
    rows, width, offsets = rows * 8, width * 8, draw_offsets(rng, count, rows * 8).int()
    x, weights = (torch.randint(-2, 3, shape).bfloat16() for shape in ((rows, depth), (count, width, depth)))

    def compute_result(x, weights, ends):
        y = torch._grouped_mm(x, weights.mT, ends)
        return y, torch._grouped_mm(x.T, x.flip(1), ends)

    def compute_reference(x, weights, ends):
        parts = x.float().tensor_split(ends[:-1].tolist())
        y = torch.cat([part @ weight.float().T for part, weight in zip(parts, weights, strict=True)])
        return y.bfloat16(), torch.stack([part.T @ part.flip(1) for part in parts]).bfloat16()

    return (
        compute_result,
        compute_reference,
        (x, weights, offsets[1:]),
        (x, weights, corrupt_offsets(rng, offsets, rows, 1)[1:]),
    )


def draw_jagged(rng):
    count, rows, width = draw_sizes(rng)
    x, offsets = draw_tensor(rng, torch.float32, rows, width).contiguous(), draw_offsets(rng, count, rows)

    def compute_result(x, offsets):
        padded = aten._jagged_to_padded_dense_forward(x, [offsets], [rows], -1.0)
        return padded.sum(1), aten._padded_dense_to_jagged_forward(padded * 2, [offsets], rows)

    return compute_result, compute_result, (x, offsets), (x, corrupt_offsets(rng, offsets, rows))


def draw_block_mask(rng):
    queries, keys = rng.choice((1, 3, 50, 200)), rng.choice((20, 130, 333))
    height, width = rng.choice((16, 64, 128, 10)), rng.choice((16, 50, 128))
    q, (k, v) = torch.randn(2, 4, queries, 16), torch.randn(2, 2, 2, keys, 16)
    shape = (rng.choice((1, 2)), rng.choice((1, 4)), -(-queries // height), -(-keys // width))
    counts, order = torch.randint(shape[3] + 1, shape[:3]).int(), torch.rand(shape).argsort(-1).int()

    def compute_result(q, k, v, counts, order):
        block_mask = BlockMask(
            (queries, keys), counts, order, *[None] * 6, (height, width), lambda b, h, q, k: q + k != 9
        )
        return FLEX_ATTENTION(q, k, v, lambda score, *_: score, block_mask.as_tuple(), 0.25, {})[0]

    def compute_reference(q, k, v, counts, order):
        is_listed = torch.zeros(shape, dtype=torch.bool).scatter(
            3, order.long(), torch.arange(shape[3]) < counts[..., None]
        )
        is_visible = is_listed.repeat_interleave(height, 2).repeat_interleave(width, 3)[..., :queries, :keys]
        is_visible = is_visible & (torch.arange(queries)[:, None] + torch.arange(keys) != 9)
        return F.scaled_dot_product_attention(q, k, v, is_visible, enable_gqa=True)

    invalid_counts, invalid_order = counts.clamp(min=1), order.clone()
    entry = rng.choice((invalid_counts[0, 0, -1:], invalid_order[0, 0, -1, :1]))
    entry.fill_(rng.choice((-1, shape[3] + 1, 1 << 30)))
    return compute_result, compute_reference, (q, k, v, counts, order), (q, k, v, invalid_counts, invalid_order)


def draw_topk(rng):
    length = rng.choice((1, 8, 33, 67, 700, 5003))
    count, largest = rng.choice([n for n in (1, 2, 8, 50, 128) if n <= length]), rng.random() < 0.7
    x = (
        torch.randperm(3 * length)
        .view(3, length)
        .sub(length)
        .to(rng.choice((torch.float32, torch.float64, torch.int64)))
    )
    if x.is_floating_point():
        x[0, rng.randrange(length)], x[1, rng.randrange(length)] = math.nan, rng.choice((1, -1)) * math.inf
    x, dim = rng.choice(((x, 1), (x.T, 0)))

    def compute_result(x):
        return tuple(x.topk(count, dim, largest))

    return compute_result, compute_result, (x,), None


def run_seed(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    function, reference, valid_operands, invalid_operands = (
        draw_embedding_bag,
        draw_segment_reduce,
        draw_grouped_matmul,
        draw_jagged,
        draw_block_mask,
        draw_topk,
    )[seed % 6](rng)
    actual = run_on_guard_pages(rng, function, valid_operands, {"tiling": rng.randrange(8)})
    torch.testing.assert_close(actual, reference(*valid_operands), equal_nan=True)
    if invalid_operands:
        with pytest.raises(IndexError):
            run_on_guard_pages(rng, function, invalid_operands, {})
