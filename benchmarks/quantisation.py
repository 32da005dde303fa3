"""The weight formats of the benchmarks, as torchao produces them."""

import torch
from torch import nn

WEIGHT_FORMATS = ("int8", "dynamic int8", "int4")


def quantise_model(model: nn.Module, width: str) -> nn.Module:
    """Quantise `model` in place to the format `width`.

    For a format outside `WEIGHT_FORMATS`, return `model` unchanged.
    """
    if width not in WEIGHT_FORMATS:
        return model
    from torchao import quantization as ao  # Only these rows need it.

    config = {
        "int8": ao.Int8WeightOnlyConfig(),
        "dynamic int8": ao.Int8DynamicActivationInt8WeightConfig(),
        "int4": ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32)),
    }[width]
    layer_types = nn.Linear if width == "dynamic int8" else (nn.Linear, nn.Embedding)
    ao.quantize_(model, config, lambda layer, _: isinstance(layer, layer_types))
    return model
