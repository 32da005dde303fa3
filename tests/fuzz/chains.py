"""Random chains of layers, with tiled fusion wherever it is legal, on guard pages.

Small integer operands make every order of summation exact.
"""

import contextlib
import dataclasses
import random
from unittest import mock

import torch
import torch.nn.functional as F

from uopc.codegen.targets.cpu import CpuTarget

from .guard_pages import draw_tensor, run_on_guard_pages
from .products import draw_image


@contextlib.contextmanager
def force_tiled_fusion(cache_bytes):
    """Set the fuser's cache size to `cache_bytes`, and its barrier cost above the cost of any halo."""
    real_machine, build_schedules = CpuTarget.machine, CpuTarget.build_tunable_schedules

    def get_forcing_machine(target):
        machine = real_machine.fget(target)
        caches = machine.caches._replace(l2_bytes=cache_bytes)
        costs = dataclasses.replace(machine.costs, barrier_cycles=1 << 40)
        return dataclasses.replace(machine, workers=2, caches=caches, costs=costs)

    def build_schedules_for_real_machine(*arguments):
        with mock.patch.object(CpuTarget, "machine", real_machine):
            return build_schedules(*arguments)

    with mock.patch.multiple(
        CpuTarget, machine=property(get_forcing_machine), build_tunable_schedules=build_schedules_for_real_machine
    ):
        yield


def _draw_layer(rng, dtype, channels):
    """Return a function of an image and weights, those weights, and the number of output channels."""
    filters, window, stride = rng.choice((3, 8, 20, 33)), rng.choice((2, 3, 3, 5)), rng.choice((1, 1, 2))
    padding = rng.randrange(window // 2 + 1)

    def draw_weights(*shape):
        return draw_tensor(rng, dtype, *shape, limit=1)

    return rng.choice(
        (
            (lambda x, w: F.conv2d(x, w), draw_weights(filters, channels, 1, 1), filters),
            (
                lambda x, w: F.conv2d(x, w, None, stride, padding),
                draw_weights(filters, channels, window, window),
                filters,
            ),
            (lambda x, w: F.conv2d(x, w, None, 1, 1), draw_weights(filters, channels, 3, 3), filters),
            (lambda x, w: F.conv2d(x, w, None, stride, 1, 1, channels), draw_weights(channels, 1, 3, 3), channels),
            (
                lambda x, w: F.conv_transpose2d(x, w, None, 2, padding),
                draw_weights(channels, filters, window, 3),
                filters,
            ),
            (lambda x, w: F.linear(x.movedim(1, -1), w).movedim(-1, 1), draw_weights(filters, channels), filters),
            (lambda x, w: F.max_pool2d(x, window, stride, padding) * w, draw_weights(channels, 1, 1), channels),
            (lambda x, w: F.pad(x, (0, 1, 2, 0), value=1) * w, draw_weights(1), channels),
            (lambda x, w: F.interpolate(x, scale_factor=2) * w, draw_weights(1), channels),
            (lambda x, w: x - x.amax(1, keepdim=True) + w, draw_weights(1), channels),
            (lambda x, w: x[:, :, 1:] - x[:, :, :-1] * w, draw_weights(1), channels),
            (lambda x, w: x.gather(1, (x.amax(1, True) > x).long().cumsum(1) // 2) + w, draw_weights(1), channels),
            (lambda x, w: x[:, :3].sort(1).values * w, draw_weights(1), 3),
            (lambda x, w: x.flip(2) + x.sum(3, keepdim=True) * w, draw_weights(1), channels),
        )
    )


def run_seed(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    dtype, channels = rng.choice((torch.float32, torch.float32, torch.float64)), rng.choice((3, 16, 21))
    x = draw_image(rng, dtype, rng.choice((1, 2, 5)), channels, *rng.choices((33, 40, 47), k=2))
    layers, operands = [], []
    for _ in range(rng.choice((2, 3, 3, 4))):
        layer, weights, channels = _draw_layer(rng, dtype, channels)
        layers.append(layer)
        operands.append(weights)

    def compute_result(x, *operands):
        for layer, weights in zip(layers, operands, strict=True):
            x = layer(x, weights).clamp(-3, 3)
        return x

    try:
        expected = compute_result(x, *operands)
    except RuntimeError:  # The image has become smaller than a window.
        return "eager raises"
    with force_tiled_fusion(rng.choice((1 << 12, 1 << 14, 1 << 16))):
        actual = run_on_guard_pages(rng, compute_result, (x, *operands), {})
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    return "passed"
