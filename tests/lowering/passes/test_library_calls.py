"""The choice between a generated kernel and a library call, which is made before lowering."""

import pytest
import torch

import uopc
from tests.codegen.targets.triton.corpus import make_qkv
from uopc.codegen.toolchain import triton as toolchain
from uopc.lowering.passes import library_calls

needs_triton = pytest.mark.skipif(not toolchain.is_installed(), reason="needs Triton")


def get_cuda_fallbacks(function, *args, **settings):
    return [call.operator for call in uopc.explain(function, *args, target="cuda:sm_90", **settings).fallbacks]


def apply_attention(q, k, v):
    return (q @ k.mT).softmax(-1) @ v


@pytest.mark.parametrize(
    ("get_weights", "row_count", "expected"),
    [
        (lambda codes, scales, dense: codes * scales, 1, []),
        (lambda codes, scales, dense: codes * scales, 32, ["aten.mm.default"]),
        (lambda codes, scales, dense: codes * dense, 1, ["aten.mm.default"]),
        (lambda codes, scales, dense: dense * scales, 1, ["aten.mm.default"]),
    ],
)
def test_gpu_generates_only_a_vector_times_quantised_weights(get_weights, row_count, expected):
    weights = torch.ones(128, 96, dtype=torch.int8), torch.ones(96), torch.ones(128, 96)
    fallbacks = get_cuda_fallbacks(lambda x, *weights: x @ get_weights(*weights), torch.ones(row_count, 128), *weights)
    assert fallbacks == expected


@needs_triton
@pytest.mark.parametrize("dynamic", [False, True])
def test_attention_is_selected_for_each_pair_of_matmuls(dynamic):
    def run_layers(q, k, v):
        weights = (apply_attention(q, k, v) @ k.mT).softmax(-1)
        return weights @ v, weights

    assert get_cuda_fallbacks(run_layers, *make_qkv((2, 3), 64, 48, 16), dynamic=dynamic) == ["aten.bmm.default"] * 2


@needs_triton
def test_equal_attention_layers_are_lowered_once_for_selection(monkeypatch):
    def run_layers(q, k, v):
        for _ in range(3):
            q = apply_attention(q, k, v)
        return q

    lowered, lower_graph = [], library_calls.lower_graph
    monkeypatch.setattr(library_calls, "lower_graph", lambda *args: lowered.append(args) or lower_graph(*args))
    assert get_cuda_fallbacks(run_layers, *make_qkv((2,), 64, 48, 16)) == []
    assert len(lowered) <= 2  # The last layer is followed by the output, and not by another matmul.


@needs_triton
def test_matmuls_that_fail_to_fuse_use_tensor_cores(monkeypatch):
    def return_weights(q, k, v):
        weights = (q @ k.mT).softmax(-1)
        return weights @ v, weights

    monkeypatch.setattr(library_calls, "_is_fused_attention", lambda *_: True)
    report = uopc.explain(return_weights, *make_qkv((2,), 64, 48, 16), target="cuda:sm_90")
    assert sum("tl.dot(" in kernel.source for kernel in report.kernels) == 2
