"""Tests of Triton kernels that need a physical GPU."""

import subprocess
import sys

import pytest
import torch

from benchmarks.suites.attention import compute_soft_capped_attention
from tests.codegen.targets.gpu.corpus import BF16, make_normal
from tests.codegen.targets.gpu.test_corpus import move_to_device
from tests.codegen.targets.triton.corpus import TRITON_CORPUS, make_qkv
from tests.support import Compiled, check

pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
TRITON = {"renderer": "triton"}


def get_languages(compiled):
    return {program.language for graph in compiled.graphs for program in graph.programs.values()}


@pytest.mark.parametrize("name", ["attention with a hard mask", "attention over packed heads", "symbolic attention"])
def test_attention_fuses_by_default(name):
    case, compiled = TRITON_CORPUS[name], None
    for args in (case.args, *case.more_args):
        compiled = check(
            case.function, *(move_to_device(x, "cuda") for x in args), compiled=compiled, dynamic=bool(case.more_args)
        )
    assert "triton" in get_languages(compiled)


def test_attention_on_misaligned_tensors():
    q, k, v = (x.cuda() for x in make_qkv((2,), 70, 300, 128))
    compiled = check(compute_soft_capped_attention, q, k, v, kernels=1)
    shifted = torch.cat((k.new_zeros(1), k.flatten()))[1:].view_as(k)
    check(compute_soft_capped_attention, q, shifted, v, kernels=1, compiled=compiled)


def test_attention_in_a_replayed_cuda_graph():
    """The graph has enough launches for the later calls to be replayed."""

    def run_layers(x, w):
        for _ in range(4):
            x = compute_soft_capped_attention(x @ w, x, x).sin()
        return x

    compiled, w = None, make_normal(64, 64, dtype=BF16).cuda() / 8
    for _ in range(5):
        x = make_normal(4, 100, 64, dtype=BF16).cuda()
        compiled = check(run_layers, x, w, compiled=compiled, fallbacks=["aten.mm.default"])
    assert "triton" in get_languages(compiled)


def test_matmul_with_tf32():
    torch.set_float32_matmul_precision("high")
    try:
        check(torch.mm, make_normal(300, 512).abs().cuda(), make_normal(512, 256).abs().cuda(), options=TRITON)
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("dynamic", [False, True])
def test_element_count_above_int32_range(dynamic):
    compiled = Compiled(lambda x: (x + 1, x.amax(0)), TRITON, dynamic=dynamic)
    x = torch.randint(200, ((1 << 16) + 8, 1 << 15), dtype=torch.uint8, device="cuda")
    x[-1] = 250
    incremented, column_max = compiled(x)
    assert torch.equal(incremented, x + 1)
    assert column_max.eq(250).all()


def test_deterministic_scatter_matches_eager_bitwise():
    x, index, source = torch.zeros(5, 300), torch.randint(5, (20_000,)), torch.randn(20_000, 300)
    torch.use_deterministic_algorithms(True)
    try:
        result = Compiled(lambda x, i, s: x.index_add(0, i, s), TRITON)(x.cuda(), index.cuda(), source.cuda())
    finally:
        torch.use_deterministic_algorithms(False)
    assert torch.equal(result.cpu(), x.index_add(0, index, source))


def test_out_of_bounds_index_triggers_device_side_assert():
    program = """
import torch
from uopc.backend import backend
lookup = torch.compile(torch.nn.functional.embedding, backend=backend, options={"renderer": "triton"})
lookup(torch.tensor([1, 1 << 40], device="cuda"), torch.randn(5, 8, device="cuda"))
torch.cuda.synchronize()
"""
    stderr = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False).stderr
    assert "index out of bounds" in stderr
    assert "device-side assert triggered" in stderr
