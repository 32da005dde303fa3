"""The models that inference engines are built for: convolutional networks and small transformers.

Benchmark them with `--peers openvino onnxruntime zentorch`.
"""

import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.case import (
    Case,
    Setup,
    call_module,
    declare_inference,
    declare_integers,
    declare_module,
    declare_normal,
)
from benchmarks.suites.models import VOCABULARY, calibrate_batch_norms, declare_architecture, run_encoder


class _Residual(nn.Module):
    def __init__(self, *layers: nn.Module, shortcut: nn.Module | None = None) -> None:
        super().__init__()
        self.layers, self.shortcut = nn.Sequential(*layers), shortcut or nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.shortcut(x) + self.layers(x)


def _build_norm_conv(inputs: int, outputs: int) -> list[nn.Module]:
    return [nn.GroupNorm(32, inputs), nn.SiLU(), nn.Conv2d(inputs, outputs, 3, padding=1)]


def build_image_decoder(widths: tuple[int, ...] = (256, 256, 128, 64)) -> nn.Module:
    """Build the decoder of a diffusion model's autoencoder: residual blocks with group norms, and upsampling."""
    layers: list[nn.Module] = [nn.Conv2d(4, widths[0], 3, padding=1)]
    for level, (inputs, width) in enumerate(zip((widths[0], *widths), widths, strict=False)):
        for channels in (inputs, width):
            shortcut = None if channels == width else nn.Conv2d(channels, width, 1)
            block = (*_build_norm_conv(channels, width), *_build_norm_conv(width, width))
            layers.append(_Residual(*block, shortcut=shortcut))
        if level < len(widths) - 1:
            layers += (nn.Upsample(scale_factor=2), nn.Conv2d(width, width, 3, padding=1))
    return nn.Sequential(*layers, *_build_norm_conv(widths[-1], 3))


class Vocoder(nn.Module):
    """HiFi-GAN's shape: transposed convolutions, each followed by dilated residual stacks of three window sizes."""

    def __init__(self, width: int = 256, factors: tuple[int, ...] = (8, 8, 2, 2)) -> None:
        super().__init__()
        self.first, self.ups, self.stacks = nn.Conv1d(80, width, 7, padding=3), nn.ModuleList(), nn.ModuleList()
        for factor in factors:
            self.ups.append(nn.ConvTranspose1d(width, width // 2, 2 * factor, factor, factor // 2))
            width //= 2
            self.stacks.append(nn.ModuleList(self._build_stack(width, window) for window in (3, 7, 11)))
        self.last = nn.Conv1d(width, 1, 7, padding=3)

    @staticmethod
    def _build_stack(width: int, window: int) -> nn.Module:
        def build_layer(dilation: int) -> list[nn.Module]:
            return [nn.LeakyReLU(0.1), nn.Conv1d(width, width, window, padding="same", dilation=dilation)]

        return nn.Sequential(*(_Residual(*build_layer(dilation), *build_layer(1)) for dilation in (1, 3, 5)))

    def forward(self, x: Tensor) -> Tensor:
        x = self.first(x)
        for up, stacks in zip(self.ups, self.stacks, strict=True):
            x = up(F.leaky_relu(x, 0.1))
            x = sum(stack(x) for stack in stacks) / len(stacks)
        return self.last(F.leaky_relu(x)).tanh()


def build_cases(setup: Setup) -> list[Case]:
    def declare_bert(width: int, layers: int) -> object:
        sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": width // 64}
        return declare_architecture("BertModel", num_hidden_layers=layers, **sizes)

    images = declare_normal(setup.select_size(1, 64), 3, 224, 224)
    resnet18 = {"layer_type": "basic", "depths": [2, 2, 2, 2], "hidden_sizes": [64, 128, 256, 512]}
    table = [
        ("conv resnet-18", run_encoder, calibrate_batch_norms(declare_architecture("ResNetModel", **resnet18)), images),
        ("conv resnet-50", run_encoder, calibrate_batch_norms(declare_architecture("ResNetModel")), images),
        ("conv regnet-y-4gf", run_encoder, calibrate_batch_norms(declare_architecture("RegNetModel")), images),
        ("conv mobilenet-v2", run_encoder, calibrate_batch_norms(declare_architecture("MobileNetV2Model")), images),
        ("conv image decoder", call_module, declare_module(build_image_decoder), declare_normal(1, 4, 16, 16)),
        ("conv vocoder", call_module, declare_module(Vocoder), declare_normal(1, 80, 64)),
        ("transformer 256", run_encoder, declare_bert(256, 4), declare_integers(VOCABULARY, 1, 50)),
        ("transformer 384", run_encoder, declare_bert(384, 6), declare_integers(VOCABULARY, 1, 128)),
        ("transformer 512", run_encoder, declare_bert(512, 4), declare_integers(VOCABULARY, 1, 200)),
        ("transformer swin-tiny", run_encoder, declare_architecture("SwinModel"), images),
    ]
    return [declare_inference(*row) for row in table]
