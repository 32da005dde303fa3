"""Random matrix products, convolutions and attention, on guard pages, under any of their tilings.

Small integer operands make every order of summation exact.
"""

import math
import random
from unittest import mock

import torch
import torch.nn.functional as F

from uopc.codegen.schedule.cpu import selection
from uopc.codegen.toolchain.host import list_host_isas

from .guard_pages import draw_tensor, run_on_guard_pages

SIZES = (1, 2, 3, 5, 8, 15, 16, 17, 31, 48, 50, 67, 96, 130)
BFLOAT16_ISAS = (*list_host_isas(), "avx512bf16", "neonbf16")


def draw_matmul(rng, dtype):
    batch = rng.choice(((), (), (3,), (2, 3)))
    m, n, k = *rng.choices(SIZES, k=2), rng.choice((*SIZES, 401, 1100, 5003))
    epilogue = rng.choice(
        (
            lambda y, z, r: y,
            lambda y, z, r: y.relu() + r,
            lambda y, z, r: (y.mT.contiguous(), y + r[..., :1, :]),
            lambda y, z, r: y.clamp(-9, 9) * z.sign(),
            lambda y, z, r: torch.cat([y, z], -1),
        )
    )
    weights = [draw_tensor(rng, dtype, *rng.choice((batch, ())), k, n)]
    weights.append(torch.empty_strided(weights[0].shape, weights[0].stride(), dtype=dtype).copy_(-weights[0].flip(-1)))
    operands = draw_tensor(rng, dtype, *batch, m, k), *weights, draw_tensor(rng, dtype, *batch, m, n)
    return lambda x, a, b, r: epilogue(x @ a, x @ b, r), operands


def draw_image(rng, dtype, *shape):
    x = draw_tensor(rng, dtype, *shape)
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if rng.random() < 0.4 else x


def draw_convolution(rng, dtype):
    spatial, groups = rng.choice((1, 2, 2, 3)), rng.choice((1, 1, 1, 2, 19))
    inputs, outputs = (rng.choice((1, 2, 4) if groups > 2 else (1, 3, 16, 21, 40, 70)) for _ in range(2))
    window, stride, padding, dilation = (
        rng.choices(options, k=spatial) for options in ((1, 2, 3, 3, 5), (1, 1, 1, 2, 3), (0, 1, 1, 2), (1, 1, 2))
    )
    margins = (1, 2, 7, 13, 34)[: 3 if spatial == 3 else 5]
    pixels = [(taps - 1) * spacing + rng.choice(margins) for taps, spacing in zip(window, dilation, strict=True)]
    x = draw_image(rng, dtype, rng.choice((1, 2, 5)), inputs * groups, *pixels)
    is_transposed = rng.random() < 0.3
    shape = (inputs * groups, outputs) if is_transposed else (outputs * groups, inputs)
    output_padding = [rng.randrange(step) for step in stride]
    if not is_transposed:
        output_padding = [0] * spatial
    padding = [min(pad, (taps - 1) // 2) if is_transposed else pad for pad, taps in zip(padding, window, strict=True)]

    def apply_convolution(x, w):
        return torch.convolution(x, w, None, *apply_convolution.settings).relu()

    apply_convolution.settings = stride, padding, dilation, is_transposed, output_padding, groups
    return apply_convolution, (x, draw_tensor(rng, dtype, *shape, *window))


def draw_convolution_pair(rng, dtype):
    """Draw two 3x3 convolutions, so that uopc chooses the layout of the intermediate image."""
    first, middle, last = rng.choices((8, 16, 21, 40, 70), k=3)
    x = draw_image(rng, dtype, rng.choice((1, 2, 9)), first, *rng.choices((3, 4, 7, 12, 19), k=2))
    padding, intermediate_operator = (
        rng.choice((0, 1, 1)),
        rng.choice(
            (
                lambda y: y,
                lambda y: F.interpolate(y, scale_factor=2),
                lambda y: F.pad(y, (0, 1, 2, 0)),
                lambda y: F.max_pool2d(y, 2, ceil_mode=True),
                lambda y: y.sort(1).values,
            )
        ),
    )

    def compute_result(x, a, b):
        return F.conv2d(intermediate_operator(F.conv2d(x, a, padding=padding).clamp(-2, 2)), b, padding=1)

    return compute_result, (
        x,
        draw_tensor(rng, dtype, middle, first, 3, 3),
        draw_tensor(rng, dtype, last, middle, 3, 3),
    )


def draw_attention(rng, dtype):
    batch, heads, group = rng.choices((1, 2, 3), k=3)
    queries, keys, width = rng.choice(SIZES), rng.choice((*SIZES, 450, 2500)), rng.choice((1, 5, 16, 24, 64))
    q = torch.randn(batch, queries, heads * group, width).transpose(1, 2)
    k, v = (torch.randn(batch, heads, keys, width) for _ in range(2))
    bias = draw_tensor(rng, torch.float32, *rng.choice(((queries, keys), (batch, 1, 1, keys), (1, 1, queries, 1))))

    def attend_manually(q, k, v, bias):
        k, v = (part.repeat_interleave(group, 1) for part in (k, v))
        return ((q @ k.mT).tanh() + bias).softmax(-1) @ v

    def attend_fused(q, k, v, bias, is_causal=rng.random() < 0.5):  # noqa: B008
        result = F.scaled_dot_product_attention(q, k, v, None if is_causal else bias, 0, is_causal, enable_gqa=True)
        return result * q

    if dtype.itemsize == 2:  # Fused attention does not round inside, so it is compared in float32.
        narrow_operands = [x.to(dtype) for x in (q, k, v)]
        return lambda q, k, v, bias: attend_fused(q.float(), k.float(), v.float(), bias), (*narrow_operands, bias)
    return rng.choice((attend_manually, attend_fused, attend_fused)), (q, k, v, bias)


def draw_convolution_gradients(rng, dtype):
    convolve, (x, w) = draw_convolution(rng, dtype)
    grad, output_mask = draw_image(rng, dtype, *convolve(x, w).shape), [*(rng.random() < 0.8 for _ in range(2)), True]

    def compute_gradients(grad, x, w):
        results = torch.ops.aten.convolution_backward(grad, x, w, grad.shape[1:2], *convolve.settings, output_mask)
        return [result.contiguous() for result, is_requested in zip(results, output_mask, strict=True) if is_requested]

    return compute_gradients, (grad, x, w)


def draw_attention_gradients(rng, dtype):
    batch, heads, group = rng.choices((1, 1, 2, 3), k=3)
    (queries, keys), width = rng.choices((1, 5, 64, 67, 128, 300, 450, 700), k=2), rng.choice((1, 5, 16, 24, 64))
    q, grad = (torch.randn(batch, queries, heads * group, width).transpose(1, 2) for _ in range(2))
    k, v = (torch.randn(batch, heads, keys, width) for _ in range(2))
    shape = rng.choice((None, (queries, keys), (queries, keys), (batch, 1, 1, keys)))
    bias, is_causal = [torch.randn(shape)] if shape else [], not shape and rng.random() < 0.7
    if shape and rng.random() < 0.7:
        distance = torch.arange(shape[-2])[:, None] - torch.arange(keys) + rng.choice((0, 300))
        bias[0].masked_fill_(distance.abs() > rng.choice((3, 100)), -math.inf)
    forward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu

    def compute_gradients(grad, q, k, v, output, logsumexp, bias=None):
        backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
        return [
            gradient / 16 for gradient in backward(grad, q, k, v, output, logsumexp, 0.0, is_causal, attn_mask=bias)
        ]

    return compute_gradients, (
        grad,
        q,
        k,
        v,
        *forward(q, k, v, 0.0, is_causal, attn_mask=next(iter(bias), None)),
        *bias,
    )


FORWARD_GENERATORS = (
    draw_matmul,
    draw_matmul,
    draw_convolution,
    draw_convolution,
    draw_convolution_pair,
    draw_attention,
)
BACKWARD_GENERATORS = (draw_convolution_gradients, draw_convolution_gradients, draw_attention_gradients)


def run_seed(seed, generators=FORWARD_GENERATORS + BACKWARD_GENERATORS, frozen=(), isas=None):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    generator = rng.choice(generators)
    dtype = rng.choice((torch.float32, torch.float32, torch.bfloat16, torch.float64, torch.float16))
    function, operands = generator(rng, dtype)
    tolerance = 2e-5 if generator in (draw_attention, draw_attention_gradients) else 0
    decisions = {"tile": rng.randrange(4), "tiling": rng.choice((0, rng.randrange(30), rng.randrange(10_000)))}
    with mock.patch.object(selection, "MAX_TUNED_TILINGS", None):
        isas = isas or (BFLOAT16_ISAS if dtype is torch.bfloat16 else None)
        actual = run_on_guard_pages(rng, function, operands, decisions, frozen, isas)
    with torch.backends.mkldnn.flags(enabled=False):  # oneDNN gets some padded bfloat16 convolutions wrong.
        if generator is draw_convolution_gradients:  # Eager rounds 16-bit floats after each image, and uopc only once.
            expected = [
                gradient.to(dtype) for gradient in function(*(operand.double().contiguous() for operand in operands))
            ]
        else:
            expected = function(*operands)
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
