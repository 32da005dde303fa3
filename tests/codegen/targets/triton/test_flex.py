"""`flex_attention` forward and backward with Triton: interpreted, compiled for two GPUs, and run on one if present."""

import pytest
import torch
from torch.nn.attention import flex_attention as flex

from tests.codegen.targets.triton.test_corpus import GPU
from tests.support import check
from uopc import devices
from uopc.codegen.analysis.kernel import KernelAnalysis
from uopc.codegen.pipeline import generate_program
from uopc.options import Options

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")


def check_flex_attention(monkeypatch, device, dtype, block_size):
    monkeypatch.setenv("TRITON_INTERPRET", str(int(device == "cpu")))
    monkeypatch.setattr(flex, "_validate_device", lambda *_: None)  # It rejects gradients on a CPU.
    torch.manual_seed(0)
    slopes = torch.rand(4, device=device)
    mask = flex.create_block_mask(lambda b, h, q, k: (k < q) & (q - k < 40), None, None, 150, 140, device, block_size)

    def apply_attention(q, k, v):
        def modify_score(score, b, h, q, k):
            return 5 * torch.tanh(score / 5) + slopes[h] * (k - q) / 50

        return flex.flex_attention(q, k, v, modify_score, mask, enable_gqa=True)

    shapes = (1, 4, 150, 16), (1, 2, 140, 16), (1, 2, 140, 32)
    operands = (torch.randn(shape, device=device).to(dtype).requires_grad_() for shape in shapes)
    return check(apply_attention, *operands, backward=True, options={"renderer": "triton"} if device == "cpu" else None)


@pytest.mark.parametrize("block_size", [32, 1000])
@pytest.mark.parametrize("device", ["cpu", GPU])
def test_flex_attention_matches_eager(device, block_size, monkeypatch):
    compiled = check_flex_attention(monkeypatch, device, torch.float32, block_size)
    fused_counts = [
        sum(bool(KernelAnalysis(kernel.sink).attention) for kernel in graph.kernels) for graph in compiled.graphs
    ]
    assert fused_counts == [1, 3]


def test_float16_compiles_for_tensor_cores(monkeypatch):
    kernels = [
        k
        for k in check_flex_attention(monkeypatch, "cpu", torch.float16, 128).kernels
        if KernelAnalysis(k.sink).attention
    ]
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    for architecture in ("sm_80", "sm_90"):
        target = devices.parse_target_name(f"cuda:{architecture}", Options())
        for kernel in kernels:
            program = generate_program(kernel.sink, "uopc_flex", target)
            assert "tl.dot" in program.source
            assert "input_precision" not in program.source
            assert target.compile(program)


@pytest.mark.parametrize("reason", ["needs a gradient", "q_num_blocks is None"])
def test_unfused_backward_warns_with_reason(reason, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr(flex, "_validate_device", lambda *_: None)
    block_lists = torch.tensor([[[1, 2]]]).int(), torch.tensor([[[[0, 1]] * 2]]).int()
    has_query_blocks = reason == "needs a gradient"
    mask = flex.BlockMask.from_kv_blocks(*block_lists, None, None, 16, lambda b, h, q, k: k <= q)
    if not has_query_blocks:
        mask.q_num_blocks = None  # torch itself rejects a mask without `q_indices`.

    def apply_attention(q, bias):
        return flex.flex_attention(q, q, q, lambda score, b, h, q, k: score + bias[h, (q - k).abs()], mask)

    operands = torch.randn(1, 2, 32, 16, requires_grad=True), torch.randn(2, 32, requires_grad=has_query_blocks)
    with pytest.warns(UserWarning, match=reason):
        check(apply_attention, *operands, backward=True, options={"renderer": "triton"}, fallbacks=None)
