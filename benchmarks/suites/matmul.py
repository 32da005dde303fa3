"""Matmuls, alone and with fused epilogues."""

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.case import Case, Input, Setup, declare_inference, declare_normal, declare_transposed


def declare_weight(*shape: int) -> Input:
    """Declare a weight that is scaled as in a trained layer, so that outputs are of order one."""
    return Input(lambda: torch.randn(shape) * shape[-1] ** -0.5)


def declare_linear(rows: int, inputs: int, outputs: int) -> tuple[str, object, Input, Input, Input]:
    return (
        f"linear to {outputs} from",
        F.linear,
        declare_normal(rows, inputs),
        declare_weight(outputs, inputs),
        declare_normal(outputs),
    )


def apply_linear_gelu(x: Tensor, w: Tensor, bias: Tensor) -> Tensor:
    return F.gelu(F.linear(x, w, bias))


def apply_gated_linear(x: Tensor, gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(F.linear(x, gate)) * F.linear(x, up)


def project_qkv(x: Tensor, *weights: Tensor) -> list[Tensor]:
    return [F.linear(x, w) for w in weights]


def build_cases(setup: Setup) -> list[Case]:
    n, draw = setup.scale_size, setup.create_size_sampler()
    side, wide = setup.select_size(1024, 4096), setup.select_size(4096, 8192)
    m, k, columns = n(draw(100, 900)), draw(100, 900), draw(100, 900)
    table = [
        ("mm", torch.mm, declare_normal(64, 64), declare_normal(64, 64)),
        ("mm", torch.mm, declare_normal(256, 256), declare_normal(256, 256)),
        ("mm", torch.mm, declare_normal(side, side), declare_normal(side, side)),
        ("mm", torch.mm, declare_normal(2 * side, 2 * side), declare_normal(2 * side, 2 * side)),
        ("mm odd", torch.mm, declare_normal(n(515), 1001), declare_normal(1001, 387)),
        ("mm drawn", torch.mm, declare_normal(m, k), declare_normal(k, columns)),
        ("mm", torch.mm, declare_transposed(768, n(512)), declare_normal(n(512), 768)),
        ("mm both", torch.mm, declare_transposed(n(500), 700), declare_transposed(700, 300)),
        ("mm deep", torch.mm, declare_transposed(64, 200_000), declare_normal(200_000, 64)),
        ("mm deep", torch.mm, declare_transposed(256, 65_536), declare_normal(65_536, 128)),
        ("mm narrow", torch.mm, declare_normal(n(20_000), 64), declare_normal(64, 10)),
        ("mv", torch.mv, declare_normal(n(2048), 1024), declare_normal(1024)),
        (
            "addmm",
            lambda x, w, b: torch.addmm(b, x, w),
            declare_normal(n(128), 768),
            declare_normal(768, 2304),
            declare_normal(2304),
        ),
        (
            "addmm",
            lambda x, w, b: torch.addmm(b, x, w),
            declare_normal(1, 768),
            declare_normal(768, 3072),
            declare_normal(3072),
        ),
        ("bmm", torch.bmm, declare_normal(n(24), 197, 64), declare_transposed(n(24), 64, 197)),
        ("bmm tiny", torch.bmm, declare_normal(n(10_000), 4, 4), declare_normal(n(10_000), 4, 4)),
        (
            "baddbmm",
            torch.baddbmm,
            declare_normal(n(16), 128, 64),
            declare_normal(n(16), 128, 128),
            declare_normal(n(16), 128, 64),
        ),
        *(declare_linear(rows, 768, 3072) for rows in (1, 3, 16, 128, 512)),
        *(declare_linear(rows, wide, wide) for rows in (1, 8, 64)),  # The weights are larger than the cache.
        (
            "linear gelu",
            apply_linear_gelu,
            declare_normal(n(197), 768),
            declare_weight(3072, 768),
            declare_normal(3072),
        ),
        (
            "linear residual",
            lambda x, w, r: F.linear(x, w) + r,
            declare_normal(m, k),
            declare_weight(columns, k),
            declare_normal(m, columns),
        ),
        (
            "linear gated",
            apply_gated_linear,
            declare_normal(n(64), 576),
            declare_weight(1536, 576),
            declare_weight(1536, 576),
        ),
        ("query key value", project_qkv, declare_normal(n(256), 384), *[declare_weight(384, 384)] * 3),
    ]
    return [declare_inference(*row, library_allowed=True) for row in table]
