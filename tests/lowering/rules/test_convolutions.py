"""Convolutions against eager: each kind and layout, Winograd's method, and values that are not finite."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.lowering.rules.test_products import make_normal, map_over_cases
from tests.support import assert_same, check, use_thread_count

CONVOLUTIONS = [  # Input, output channels, window, stride, padding, dilation, groups.
    ((2, 8, 13, 11), 20, (3, 3), 1, 1, 1, 1),
    ((2, 35, 9, 19), 70, (3, 3), 1, 2, 2, 1),
    ((1, 50, 11, 9), 33, (3, 5), 2, 1, 1, 1),
    ((1, 20, 9, 9), 7, (1, 1), 1, 0, 1, 1),
    ((2, 3, 30, 37), 16, (7, 7), 2, 3, 1, 1),
    ((1, 9, 12, 20), 12, (3, 2), (1, 3), (2, 0), (2, 1), 3),
    ((2, 16, 10, 10), 8, (1, 1), 2, 0, 1, 2),
    ((2, 19, 14, 14), 19, (3, 3), 1, 1, 1, 19),
    ((1, 6, 21, 35), 12, (5, 5), 2, 2, 1, 6),
    ((2, 10, 67), 9, (3,), 2, 1, 2, 1),
    ((2, 10, 67), 10, (4,), 1, 3, 1, 10),
]


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_convolutions(layout):
    def apply_convolution(x, w, bias, *settings):
        return (F.conv2d if x.ndim == 4 else F.conv1d)(x, w, bias, *settings)

    cases = [
        (make_normal(*shape), make_normal(outputs, shape[1] // settings[-1], *window), make_normal(outputs), *settings)
        for shape, outputs, window, *settings in CONVOLUTIONS
    ]
    if layout is torch.channels_last:
        cases = [(x.to(memory_format=layout), *rest) for x, *rest in cases if x.ndim == 4]
    check(map_over_cases(apply_convolution), *cases)


@pytest.mark.quick
def test_explicit_padding_fuses_into_the_convolution():
    def apply_convolution(x, w, depthwise):
        return F.conv2d(F.pad(x, (0, 1, 2, 1)), depthwise, stride=2, padding=1, groups=8), F.conv1d(
            F.pad(x[0], (2, 0)), w
        )

    check(apply_convolution, make_normal(2, 8, 15, 20), make_normal(9, 15, 3), make_normal(8, 1, 3, 3), kernels=2)


@pytest.mark.quick
def test_batch_norm_and_activation_fuse_into_a_convolution():
    block = torch.nn.Sequential(torch.nn.Conv2d(8, 24, 3, padding=1), torch.nn.BatchNorm2d(24), torch.nn.ReLU())
    torch.nn.init.uniform_(block[1].running_var, 0.5, 2)
    with torch.no_grad():
        check(lambda block, x: block(x), block.eval(), make_normal(2, 8, 15, 15), kernels=1)


def test_one_trace_handles_every_image_size():
    def apply_convolution(x):
        return F.conv2d(F.conv2d(x, w, padding=1), w, stride=2)

    w, compiled = make_normal(8, 8, 3, 3) / 8, None
    for shape in [(2, 8, 20, 30), (3, 8, 9, 67)]:
        compiled = check(apply_convolution, make_normal(*shape), compiled=compiled, dynamic=True)
    assert compiled.traces == 1


def format_schedules(compiled):
    return "\n".join(graph.get_program(kernel).schedule for graph in compiled.graphs for kernel in graph.kernels)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.ConvTranspose1d(24, 20, 16, 8, 4), (2, 24, 37)),
        (lambda: nn.ConvTranspose2d(20, 18, 3, 2, 1, output_padding=1, groups=2), (2, 20, 9, 13)),
        (lambda: nn.ConvTranspose2d(8, 9, (2, 3), (3, 1), dilation=2), (1, 8, 7, 20)),
        (lambda: nn.ConvTranspose3d(8, 17, 4, 2, 1), (1, 8, 4, 5, 6)),
        (lambda: nn.Conv3d(9, 20, 3, (1, 2, 1), 1), (2, 9, 5, 9, 11)),
        (lambda: nn.Conv2d(128, 128, 3, padding=1, groups=32), (1, 128, 9, 10)),
        (lambda: nn.Conv2d(64, 3, 3, padding=1), (1, 64, 20, 21)),
        (lambda: nn.Conv2d(40, 40, 3, padding=1), (33, 40, 2, 2)),
        (lambda: nn.Conv2d(35, 35, 7, padding=3, groups=35), (2, 35, 7, 7)),
    ],
)
@torch.no_grad()
def test_every_convolution_type_compiles_without_fallback(layer, shape):
    x = make_normal(*shape)
    check(lambda layer, *images: [layer(x) for x in images], layer(), x, x.movedim(1, -1).contiguous().movedim(-1, 1))


@pytest.mark.parametrize("count", [1, 3, 16, 64])
def test_winograd_is_as_accurate_as_eager(count):
    with use_thread_count(count):
        compiled = check(
            lambda x, w: F.conv2d(x, w, padding=1),
            make_normal(4, 64, 29, 30) + 3,
            make_normal(64, 64, 3, 3),
            options={"winograd": True},
        )
    assert "winograd" in format_schedules(compiled)


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf, 3e38])
@pytest.mark.parametrize("is_weight", [False, True])
def test_winograd_matches_eager_on_nan_and_infinity(value, is_weight):
    """The finite `value` overflows only in the Winograd transforms."""

    def apply_layer(x, w):
        return F.conv2d(x, w).relu()

    x, w = make_normal(2, 64, 30, 30), make_normal(64, 64, 3, 3) / 64
    if is_weight:
        x, w[5, 7, 1, :2] = x / 16, value
    else:
        x[1, 3, 10:13, 17] = value
    compiled = check(apply_layer, x, w, options={"winograd": True})
    assert "winograd" in format_schedules(compiled)
    x, w = make_normal(2, 64, 30, 30), make_normal(64, 64, 3, 3) / 64
    assert_same(compiled(x, w), apply_layer(x, w))


def test_an_infinite_transposed_convolution_weight_is_not_multiplied_by_padding():
    w = make_normal(16, 16, 4, 4)
    w[0, 0, 0, 0] = math.inf
    check(lambda x, w: F.conv_transpose2d(x, w, stride=2, padding=1), make_normal(1, 16, 9, 9), w)


@torch.no_grad()
def test_a_depthwise_convolution_along_a_transposed_sequence():
    def apply_gated_convolution(layer, x):
        return F.silu(layer(x.transpose(1, 2))[..., :67]).transpose(1, 2) * x

    check(apply_gated_convolution, nn.Conv1d(24, 24, 4, padding=3, groups=24), torch.randn(2, 67, 24), backward=True)


def test_the_layout_of_intermediate_images_is_not_observable():
    def apply_layers(first, second, x):
        y = first(x).relu()
        return second(F.max_pool2d(y, 2)), second(y + 1).as_strided((50,), (3,)), first(x).flatten(1).cumsum(1)

    check(apply_layers, nn.Conv2d(8, 24, 3), nn.Conv2d(24, 16, 1), make_normal(2, 8, 12, 14))
