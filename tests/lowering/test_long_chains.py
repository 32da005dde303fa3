"""Operator chains whose fused expression would grow exponentially unless intermediates are materialized."""

import pytest
import torch
import torch.nn.functional as F

from tests.support import check
from uopc.codegen import ir

IMAGE = torch.randn(1, 2, 6, 10, generator=torch.Generator().manual_seed(0))
ORDER = torch.randperm(67, generator=torch.Generator().manual_seed(0))
STEPS = {
    "index": (lambda p, k: p[p], ORDER),
    "gather": (lambda p, k: p.gather(0, p), ORDER),
    "take": (lambda p, k: p.take(p.flip(0)), ORDER),
    "reflect": (lambda x, k: F.pad(x, (1, 1, 1, 1), "reflect"), IMAGE),
    "replicate": (lambda x, k: F.pad(x, (1, 2, 2, 1), "replicate").flip(3), IMAGE),
    "circular": (lambda x, k: F.pad(x, (1, 1, 1, 1), "circular"), IMAGE),
    "constant": (lambda x, k: F.pad(x, (1, 0, 0, 1), value=k).mT, IMAGE),
    "roll": (lambda x, k: x.roll((k + 1, 3), (3, 2)), IMAGE),
    "flat roll": (lambda x, k: x.roll(7).mT, IMAGE),
    "nearest": (lambda x, k: F.interpolate(x, (7 + k % 3, 9 + k % 4)), IMAGE),
    "bilinear": (lambda x, k: F.interpolate(x, (7 + k % 3, 9 + k % 4), mode="bilinear"), IMAGE),
    "cat": (lambda x, k: torch.cat([x[..., 3:], x[..., :3]], 3) + 1, IMAGE),
    "where": (lambda x, k: torch.where(x > 0, x.flip(3), x.roll(1, 2)), IMAGE),
    "tril": (lambda x, k: x.tril(8).mT.reshape(x.shape), IMAGE),
    "reshape": (lambda x, k: x.reshape(-1, (3, 4, 5)[k % 3]).t().flatten(), IMAGE),
    "repeat": (lambda x, k: x.repeat(1, 1, 1, 2)[..., 3 : 12 + k % 2], IMAGE),
    "diff": (lambda x, k: x.diff(append=x[..., :1]) / 2, IMAGE),
    "pool": (lambda x, k: F.avg_pool2d(x, 2, 1, 1), IMAGE),
}


def build_chain(step, length):
    def compute_result(x):
        for k in range(length):
            x = step(x, k)
        return x

    return compute_result


@pytest.mark.parametrize("name", STEPS)
def test_kernels_stay_small(name):
    step, start = STEPS[name]
    compiled = check(build_chain(step, 12), start)
    assert max(len(ir.toposort(kernel.sink)) for kernel in compiled.kernels) < 1000


def test_forty_squarings_of_a_permutation():
    check(build_chain(STEPS["index"][0], 40), ORDER)


def test_a_short_chain_is_one_kernel():
    check(build_chain(STEPS["reflect"][0], 2), IMAGE, kernels=1)
