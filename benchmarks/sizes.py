"""Compile a function with symbolic sizes at one size, and benchmark it at another against statically compiled code."""

import argparse
import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import measure
from benchmarks.case import Setup

Shapes = Callable[[int], list[tuple[int, ...]]]


def compute_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return (q @ k.mT / 8).softmax(-1) @ v


def apply_vocabulary_head(x: Tensor, projection: Tensor, vocabulary: Tensor) -> Tensor:
    return F.linear(F.rms_norm(F.linear(x, projection), projection.shape[:1]), vocabulary)


def apply_mlp(x: Tensor, up: Tensor, down: Tensor) -> Tensor:
    return x + F.linear(F.gelu(F.linear(x, up)), down)


# A function, its inputs' shapes for a size, and two sizes. Each is run in both orders.
CASES: dict[str, tuple[Callable[..., Tensor], Shapes, int, int]] = {
    "layer norm, width": (lambda x: F.layer_norm(x, x.shape[-1:]), lambda n: [(2000, n)], 3, 1024),
    "softmax, width": (lambda x: x.softmax(-1), lambda n: [(3000, n)], 10, 777),
    "softmax, rows": (lambda x: x.softmax(-1), lambda n: [(n, 5000)], 2, 600),
    "column sum, width": (lambda x: x.sum(0), lambda n: [(3000, n)], 4, 1500),
    "matmul, side": (torch.mm, lambda n: [(n, n + 1), (n + 1, n + 2)], 5, 700),
    "matmul, rows": (F.linear, lambda n: [(n, 768), (3072, 768)], 3, 300),
    "transpose, side": (lambda x: x.t().contiguous(), lambda n: [(n, n + 7)], 6, 1500),
    "attention, length": (compute_attention, lambda n: [(2, 8, n, 64)] * 3, 5, 500),
    "vocabulary head, rows": (apply_vocabulary_head, lambda n: [(n, 512), (256, 512), (8000, 256)], 4, 200),
    "MLP, rows": (apply_mlp, lambda n: [(n, 384), (1536, 384), (384, 1536)], 7, 2000),
    "convolution, side": (
        lambda x, w: F.conv2d(x, w, padding=1),
        lambda n: [(2, 32, n, n + 1), (48, 32, 3, 3)],
        9,
        120,
    ),
}


def main() -> None:
    argparse.ArgumentParser(prog="python -m benchmarks.sizes", description=__doc__).parse_args()
    setup, ratios = Setup("cpu", torch.float32, False, 0), []
    print(f"{'microseconds':40}{'eager':>9}{'static':>9}{'symbolic':>9}  static over symbolic")
    for name, (function, shapes, *sizes) in CASES.items():
        for first_size, second_size in (sizes, sizes[::-1]):
            torch.compiler.reset()
            static = torch.compile(lambda *x, f=function: f(*x), backend="uopc", dynamic=False)
            symbolic = torch.compile(lambda *x, f=function: f(*x), backend="uopc", dynamic=True)
            inputs = [[torch.randn(shape) for shape in shapes(size)] for size in (first_size, second_size)]
            for index, (a, b) in enumerate(zip(*inputs, strict=True)):
                if a.shape == b.shape:
                    inputs[0][index] = inputs[1][index] = torch.nn.Parameter(a, requires_grad=False)
            symbolic(*inputs[0])
            steps = {n: lambda f=f, x=inputs[1]: f(*x) for n, f in enumerate((function, static, symbolic))}
            for step in steps.values():
                step()
            times = measure.time_interleaved(steps, 0.15, setup)
            ratios.append(times[1] / times[2])
            columns = "".join(f"{seconds * 1e6:9.0f}" for seconds in times.values())
            print(f"{f'{name} {first_size} then {second_size}':40}{columns}{ratios[-1]:7.2f}", flush=True)
    print(f"geometric mean {math.prod(ratios) ** (1 / len(ratios)):.2f}, worst {min(ratios):.2f}")


if __name__ == "__main__":
    main()
