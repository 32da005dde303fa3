"""Tests that need a physical GPU."""

import subprocess
import sys

import pytest
import torch

from tests.support import Compiled, check

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def test_graph_with_cpu_and_gpu_tensors():
    def mix_devices(x, y, scale):
        return (x * scale).sum(0) + (y.exp() + 1).cuda(), y * 2, x.amax(0).cpu() + y

    check(mix_devices, torch.randn(9, 67, device="cuda"), torch.randn(67), torch.tensor(0.3), fallbacks=None)


def test_patch_embedding_lowers_to_matmul():
    shapes = (4, 3, 67, 64), (64, 3, 8, 8), (64,)
    args = [torch.randn(shape, device="cuda", dtype=torch.bfloat16, requires_grad=True) for shape in shapes]
    compiled = check(lambda *args: torch.conv2d(*args, stride=8), *args, backward=True, fallbacks=None)
    assert "aten.convolution.default" not in compiled.fallbacks


def test_float_argument_changes_between_calls():
    x, compiled = torch.randn(67, device="cuda"), None
    for scale in (0.5, 0.7, 1.9):
        compiled = check(lambda x, scale: x * scale, x, scale, compiled=compiled, fallbacks=None)


@pytest.mark.parametrize("dynamic", [False, True])
def test_element_count_above_int32_range(dynamic):
    compiled = Compiled(lambda x: (x + 1, x.sum(), x.amax(0)), dynamic=dynamic)
    if dynamic:
        compiled(torch.ones(64, 1 << 10, dtype=torch.uint8, device="cuda"))
    x = torch.randint(9, ((1 << 16) + 8, 1 << 15), dtype=torch.uint8, device="cuda")
    incremented, total, column_max = compiled(x)
    assert torch.equal(incremented, x + 1)
    assert total == sum(chunk.sum() for chunk in x.split(1 << 12))
    assert torch.equal(column_max, x.amax(0))
    assert len(compiled.graphs) == 1


def test_deterministic_scatter_matches_eager_bitwise():
    x, index, source = torch.zeros(5, 300), torch.randint(5, (20_000,)), torch.randn(20_000, 300)
    torch.use_deterministic_algorithms(True)
    try:
        result = Compiled(lambda x, index, source: x.index_add(0, index, source))(x.cuda(), index.cuda(), source.cuda())
    finally:
        torch.use_deterministic_algorithms(False)
    assert torch.equal(result.cpu(), x.index_add(0, index, source))


def test_out_of_bounds_index_triggers_device_side_assert():
    program = """
import torch
from uopc.backend import backend
lookup = torch.compile(torch.nn.functional.embedding, backend=backend)
lookup(torch.tensor([1, 1 << 40], device="cuda"), torch.randn(5, 8, device="cuda"))
torch.cuda.synchronize()
"""
    stderr = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False).stderr
    assert "index out of bounds" in stderr
    assert "device-side assert triggered" in stderr
