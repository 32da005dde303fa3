"""Fusion decisions, checked by kernel count, and buffer reuse."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from tests.support import check
from uopc.codegen.ir import get_size_hint
from uopc.lowering.memory import compute_storage_bytes
from uopc.lowering.plan import LaunchGroup

pytestmark = pytest.mark.quick

GENERATOR = torch.Generator().manual_seed(0)
X, Y, ROW, IMAGES = (
    torch.randn(shape, generator=GENERATOR) for shape in [(4, 9, 67), (4, 9, 67), (67,), (4, 8, 5, 67)]
)
IDS = torch.randint(9, (3, 19), generator=GENERATOR)


def apply_rms_norm(x, weight):
    upcast = x.float()
    return weight * (upcast * torch.rsqrt(upcast.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def add_and_normalise(x, residual, weight):
    total = x + residual
    return total, F.layer_norm(total, weight.shape, weight, weight)


def compute_decomposed_softmax(x):
    exponentials = (x - x.amax(-1, keepdim=True)).exp()
    return exponentials / exponentials.sum(-1, keepdim=True)


def quantise_rows(x):
    scale = x.abs().amax(-1, keepdim=True) / 128
    return (x / scale).round().clamp(max=127).to(torch.int8), scale


def apply_rotary(x, angle):
    return x * angle.cos() + torch.cat((-x[..., 33:], x[..., :33]), -1) * angle.sin()


KERNELS = {
    "softmax": (1, lambda x: x.softmax(-1), X),
    "masked softmax": (1, lambda x, y: (x * 0.125).masked_fill(y[:, :1] > 1, -torch.inf).softmax(-1), X, Y),
    "softmax by hand": (1, compute_decomposed_softmax, X),
    "softmax through a reshape": (1, lambda x: (x.exp() + x.sin()).flatten(0, 1).softmax(-1).view_as(x) * x, X),
    "residual and layer norm": (1, add_and_normalise, X, Y, ROW),
    "rms norm by hand": (1, apply_rms_norm, X.bfloat16(), ROW.bfloat16()),
    "group norm and activation": (1, lambda x, w: F.silu(F.group_norm(x, 2, w[:8], w[8:16])), IMAGES, ROW),
    "batch norm in inference": (1, lambda x, w: F.batch_norm(x, w, w * w, w, w).relu() + x, IMAGES, ROW[:8]),
    "embeddings and layer norm": (1, lambda ids, x, y: F.layer_norm(x[0][ids] + y[0, 0], (67,)), IDS, X, Y),
    "gather and mean": (1, lambda ids, x: x[0][ids].mean(1), IDS, X),
    "quantisation": (1, quantise_rows, X),
    "elementwise siblings": (1, lambda x: (x.sin(), x.cos(), x > 0), X),
    "reducing siblings": (1, lambda x: (x.sum(-1), x.amax(-1), x.argmax(-1), x * 2), X),
    "column siblings": (1, lambda x, y: (x.sum((0, 1)), (x * y).mean((0, 1))), X, Y),
    "producer and consumer": (1, lambda x, y: ((x - y).square().sum(-1) + 1).sqrt(), X, Y),
    "around a scan": (1, lambda x, y: x.sigmoid().cumsum(-1) * y, X, Y),
    "around a pooling": (1, lambda x: F.max_pool2d(x.relu(), 3, 2, 1) * 2, IMAGES),
    "halves of one tensor": (1, lambda x: F.silu(x[..., :33]) * x[..., 33:66], X),
    "rotary embedding and its tables": (2, apply_rotary, X.repeat(30, 1, 1), ROW),
    "cross entropy": (2, lambda x, ids: F.cross_entropy(x[0], ids[0, :9]), X, IDS),
    "rows, then columns of the result": (2, lambda x: x.softmax(-1).softmax(0), X),
}


@pytest.mark.parametrize("name", KERNELS)
def test_kernel_count(name):
    kernels, function, *arguments = KERNELS[name]
    check(function, *arguments, kernels=kernels)


@pytest.mark.parametrize(
    "norm",
    [lambda x, w, b: F.layer_norm(x, w.shape, w, b), lambda x, w, b: apply_rms_norm(x, w) + b],
    ids=["layer norm", "rms norm by hand"],
)
def test_a_norm_backward_with_its_weight_gradients_is_one_kernel(norm):
    compiled = check(norm, *(tensor.clone().requires_grad_() for tensor in (X, ROW, -ROW)), backward=True)
    assert [len(graph.kernels) for graph in compiled.graphs] == [1, 1]


def test_cross_entropy_backward_is_one_kernel():
    compiled = check(F.cross_entropy, X[0].clone().requires_grad_(), IDS[0, :9], backward=True)
    assert len(compiled.graphs[1].kernels) == 1


def test_one_trace_handles_all_sizes():
    def apply_block(x, residual, weight):
        total, normalised = add_and_normalise(x, residual, weight)
        return normalised.softmax(-1) + total

    compiled = None
    for shape in [(5, 3, 67), (2, 2, 2), (7, 4, 16), (3, 50, 15), (2, 3, 5000)]:
        arguments = torch.randn(shape), torch.randn(shape), torch.randn(shape[-1])
        compiled = check(apply_block, *arguments, compiled=compiled, dynamic=True)
    assert compiled.traces == 1 and all(len(graph.kernels) == 1 for graph in compiled.graphs)


def compute_peak_bytes(plan):
    """Return the peak live memory of `plan`, in arenas and allocated tensors."""
    launch_groups = [step for step in plan.steps if isinstance(step, LaunchGroup)]
    used = [
        {s for k in launch_group.kernels for s in k.buffers.values() if not s.source} - set(launch_group.offsets)
        for launch_group in launch_groups
    ]
    before = itertools.accumulate(used, set.union)
    after = list(itertools.accumulate(used[::-1], set.union))[::-1]
    return max(
        get_size_hint(launch_group.arena)
        + sum(get_size_hint(compute_storage_bytes(storage)) for storage in allocated & needed)
        for launch_group, allocated, needed in zip(launch_groups, before, after, strict=True)
    )


@pytest.mark.parametrize("rows", [64, 1024], ids=["small", "large"])
def test_peak_memory_of_a_chain_does_not_exceed_eager(rows):
    def apply_chain(x):
        for _ in range(8):
            x = x.flip(1).cumsum(1).roll(1, 0).remainder(3)
        return x

    x = torch.randint(-3, 4, (rows, 512), generator=GENERATOR).float()
    compiled = check(apply_chain, x)
    assert len(compiled.kernels) >= 8
    # In eager, three tensors are live: the previous iteration's result, and one operator's input and output.
    assert compute_peak_bytes(compiled.graphs[0].plan) <= 3 * x.nbytes
