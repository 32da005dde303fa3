"""Matmuls with bfloat16, int8 and int4 weights. Run this suite with `--dtype bfloat16`."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.case import Case, Input, Setup, call_module, declare_inference, declare_module, declare_normal
from benchmarks.quantisation import WEIGHT_FORMATS, quantise_model

STREAMED_WEIGHTS = 1 << 27  # Far more than a cache holds, in any weight format.


class GatedMlp(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(width, hidden), nn.Linear(width, hidden), nn.Linear(hidden, width)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.down(F.silu(self.gate(x)) * self.up(x))


def build_mlp(width: int, hidden: int) -> nn.Module:
    return nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width))


def compute_packed_int4_matmul(x: Tensor, packed: Tensor, scales: Tensor) -> Tensor:
    return torch._weight_int4pack_mm_for_cpu(x, packed, 128, scales)


def build_cases(setup: Setup) -> list[Case]:
    def declare_layer(weight_format: str, build: object, *sizes: int, **settings: bool) -> Input:
        return declare_module(lambda: quantise_model(build(*sizes, **settings).to(setup.dtype), weight_format))

    def declare_bytes(*shape: int, dtype: torch.dtype = torch.int8) -> Input:
        return Input(lambda: torch.randint(-128, 128, shape, dtype=torch.int8).to(dtype), "x".join(map(str, shape)))

    rows = []
    for weight_format in ("plain", *WEIGHT_FORMATS):
        for row_count, input_features in ((1, 896), (1, 4096), (4, 2048), (16, 2048)):
            weights = declare_layer(
                weight_format, nn.Linear, input_features, STREAMED_WEIGHTS // input_features, bias=False
            )
            rows.append(
                declare_inference(
                    f"streamed {weight_format}",
                    call_module,
                    weights,
                    declare_normal(row_count, input_features),
                    streams_weights=True,
                )
            )
    columns = STREAMED_WEIGHTS // 4096
    packed = declare_bytes(columns, 2048, dtype=torch.uint8), declare_normal(32, columns, 2)
    for name, function, weights in (
        ("transposed", torch.mm, [declare_normal(4096, columns)]),
        ("int8pack", torch._weight_int8pack_mm, [declare_bytes(columns, 4096), declare_normal(columns)]),
        ("int4pack", compute_packed_int4_matmul, packed),
    ):
        rows.append(
            declare_inference(f"streamed {name}", function, declare_normal(1, 4096), *weights, streams_weights=True)
        )
    for m, k, n in ((1024, 1024, 1024), (500, 2000, 1500)):
        rows.append(declare_inference("large plain", F.linear, declare_normal(m, k), declare_normal(n, k)))
        rows.append(
            declare_inference(
                "large int8",
                lambda a, b: torch._int_mm(a, b.T),
                declare_bytes(m, k),
                declare_bytes(n, k),
                operand_dtype=torch.int8,
            )
        )
    for weight_format in WEIGHT_FORMATS:
        operands = torch.int8 if weight_format == "dynamic int8" else None
        for row_count in (1, 100):
            for name, build, sizes in (("gelu", build_mlp, (768, 3072)), ("gated", GatedMlp, (1024, 2816))):
                inputs = declare_layer(weight_format, build, *sizes), declare_normal(row_count, sizes[0])
                rows.append(
                    declare_inference(f"mlp {name} {weight_format}", call_module, *inputs, operand_dtype=operands)
                )
    return rows
