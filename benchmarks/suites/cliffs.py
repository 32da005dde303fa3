"""Performance cliffs, where compiled code can be far slower than eager: small in-place writes, rare operators."""

import dataclasses

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.case import Case, Input, Setup, declare_inference, declare_integers, declare_normal


@torch.library.custom_op("uopc_benchmarks::write_row", mutates_args=["table"])
def write_row(table: Tensor, row: Tensor) -> None:
    table[7] = row


def write_paged_cache(cache: Tensor, slots: Tensor, k: Tensor) -> Tensor:
    cache.view(-1, 8, 64)[slots] = k
    return k + 1


def write_layer_caches(cache: Tensor, slots: Tensor, k: Tensor) -> Tensor:
    for layer in range(cache.shape[0]):
        cache[layer].index_copy_(0, slots, k)
        k = k * 0.5 + cache[layer, :4].mean(0)
    return k


def add_to_slice(buffer: Tensor, a: Tensor) -> Tensor:
    buffer[5:7] += a
    return buffer[6] * 2


def add_to_rows(table: Tensor, rows: Tensor, values: Tensor) -> Tensor:
    return table.index_add_(0, rows, values)[:2] * 2


def call_mutating_operator(table: Tensor, row: Tensor) -> Tensor:
    write_row(table, row * 2)
    return table[7] + 1


def scan_columns(x: Tensor) -> Tensor:
    x = x.clone()
    for column in range(1, x.shape[1]):
        x[:, column] += 0.5 * x[:, column - 1]
    return x


def downsample_image(photograph: Tensor) -> Tensor:
    return F.interpolate(photograph, (224, 224), mode="bilinear", antialias=True)


def build_cases(setup: Setup) -> list[Case]:
    slots = Input(lambda: torch.tensor([3, 900, 41, 1000]))
    writes = [
        ("paged cache", write_paged_cache, declare_normal(2048, 16, 8, 64), slots, declare_normal(4, 8, 64)),
        ("cache of each layer", write_layer_caches, declare_normal(12, 2048, 8, 64), slots, declare_normal(4, 8, 64)),
        ("slice add", add_to_slice, declare_normal(16_384, 1024), declare_normal(2, 1024)),
        ("index add", add_to_rows, declare_normal(50_000, 256), declare_integers(50_000, 64), declare_normal(64, 256)),
        ("custom operator", call_mutating_operator, declare_normal(16_384, 1024), declare_normal(1024)),
    ]
    others = [
        ("loop over columns", scan_columns, declare_normal(4096, 200)),
        ("column sum", lambda x: x.sum(0), declare_normal(512, 65_536)),
        ("antialiased resize", downsample_image, declare_normal(1, 3, 1080, 1920)),
        ("sine of large numbers", lambda x: (x * 1e8).sin(), declare_normal(1 << 20)),
        ("tall matrix times vector", torch.mv, declare_normal(1_000_000, 4), declare_normal(4)),
    ]
    return [
        *(dataclasses.replace(declare_inference(*row), stateful=True, peak_memory=True) for row in writes),
        *(dataclasses.replace(declare_inference(*row), peak_memory=True) for row in others),
    ]
