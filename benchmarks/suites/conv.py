"""Convolutions, alone and with batch norm and an activation."""

from typing import Any

from torch import nn

from benchmarks.case import (
    Case,
    Setup,
    call_module,
    declare_channels_last,
    declare_inference,
    declare_module,
    declare_normal,
)


def build_conv_block(inputs: int, outputs: int, size: int, activation: type[nn.Module], **settings: Any) -> nn.Module:
    norm = nn.BatchNorm2d(outputs)
    for values in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        nn.init.uniform_(values, 0.5, 1.5)
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, size, padding=size // 2, bias=False, **settings), norm, activation()
    )


def build_cases(setup: Setup) -> list[Case]:
    n, draw = setup.scale_size, setup.create_size_sampler()
    inputs, outputs, side = draw(16, 128), draw(16, 128), draw(20, 60)
    table = [
        ("1d k3", declare_module(nn.Conv1d, 80, 384, 3, padding=1), declare_normal(n(1), 80, 3000)),
        ("1d k5 dilated", declare_module(nn.Conv1d, 65, 65, 5, dilation=4), declare_normal(n(3), 65, 1001)),
        (
            "1d k4 depthwise",
            declare_module(nn.Conv1d, 768, 768, 4, padding=3, groups=768),
            declare_normal(n(2), 768, 512),
        ),
        ("3x3", declare_module(nn.Conv2d, 16, 16, 3, padding=1), declare_normal(1, 16, 16, 16)),
        ("3x3", declare_module(nn.Conv2d, 64, 64, 3, padding=1), declare_normal(n(4), 64, 56, 56)),
        ("3x3", declare_module(nn.Conv2d, 128, 128, 3, padding=1), declare_channels_last(n(4), 128, 28, 28)),
        ("3x3", declare_module(nn.Conv2d, 512, 512, 3, padding=1), declare_normal(n(1), 512, 7, 7)),
        ("3x3 drawn", declare_module(nn.Conv2d, inputs, outputs, 3), declare_normal(n(2), inputs, side, side)),
        ("1x1", declare_module(nn.Conv2d, 256, 64, 1), declare_normal(n(2), 256, 56, 56)),
        ("1x1", declare_module(nn.Conv2d, 250, 1000, 1), declare_channels_last(n(3), 250, 14, 14)),
        ("3x3 strided", declare_module(nn.Conv2d, 128, 256, 3, stride=2, padding=1), declare_normal(n(2), 128, 55, 55)),
        ("16x16 patches", declare_module(nn.Conv2d, 3, 768, 16, stride=16), declare_normal(n(2), 3, 224, 224)),
        ("3x3 dilated", declare_module(nn.Conv2d, 96, 96, 3, padding=2, dilation=2), declare_normal(n(1), 96, 33, 33)),
        (
            "3x3 grouped",
            declare_module(nn.Conv2d, 256, 256, 3, padding=1, groups=32),
            declare_normal(n(2), 256, 28, 28),
        ),
        (
            "3x3 depthwise",
            declare_module(nn.Conv2d, 144, 144, 3, padding=1, groups=144),
            declare_normal(n(2), 144, 56, 56),
        ),
        (
            "7x7 depthwise",
            declare_module(nn.Conv2d, 192, 192, 7, padding=3, groups=192),
            declare_channels_last(n(2), 192, 28, 28),
        ),
        (
            "7x7 depthwise",
            declare_module(nn.Conv2d, 768, 768, 7, padding=3, groups=768),
            declare_normal(n(8), 768, 7, 7),
        ),
        (
            "3x3 groups of 4",
            declare_module(nn.Conv2d, 128, 128, 3, padding=1, groups=32),
            declare_channels_last(n(2), 128, 56, 56),
        ),
        ("3x3 to 3 channels", declare_module(nn.Conv2d, 128, 3, 3, padding=1), declare_normal(n(1), 128, 128, 128)),
        ("3x3 small maps", declare_module(nn.Conv2d, 256, 256, 3, padding=1), declare_normal(n(64), 256, 2, 2)),
        ("1d k3 short rows", declare_module(nn.Conv1d, 64, 64, 3, padding=1), declare_normal(n(512), 64, 5)),
        ("3d", declare_module(nn.Conv3d, 32, 32, 3, padding=1), declare_normal(n(1), 32, 16, 32, 32)),
        ("1d k16 transposed", declare_module(nn.ConvTranspose1d, 256, 128, 16, 8, 4), declare_normal(n(1), 256, 256)),
        ("4x4 transposed", declare_module(nn.ConvTranspose2d, 128, 64, 4, 2, 1), declare_normal(n(1), 128, 32, 32)),
        ("3x3 transposed", declare_module(nn.ConvTranspose2d, 64, 64, 3, 2, 1, 1), declare_normal(n(2), 64, 32, 32)),
        (
            "7x7 stem norm relu",
            declare_module(build_conv_block, 3, 64, 7, nn.ReLU, stride=2),
            declare_normal(n(1), 3, 224, 224),
        ),
        ("3x3 norm relu", declare_module(build_conv_block, 256, 256, 3, nn.ReLU), declare_normal(n(4), 256, 14, 14)),
        ("1x1 norm silu", declare_module(build_conv_block, 40, 240, 1, nn.SiLU), declare_normal(n(4), 40, 29, 29)),
        (
            "3x3 depthwise norm relu6",
            declare_module(build_conv_block, 96, 96, 3, nn.ReLU6, stride=2, groups=96),
            declare_normal(n(1), 96, 112, 112),
        ),
    ]
    return [declare_inference(f"conv {name}", call_module, layer, x, library_allowed=True) for name, layer, x in table]
