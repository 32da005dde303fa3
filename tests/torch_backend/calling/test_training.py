"""Random numbers, autocast, checkpointing and the other ways in which training calls a graph."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from tests.support import DEVICE, Compiled, assert_same, check


def apply_block(x, w):
    return F.layer_norm(F.gelu(x * w).tanh(), x.shape[-1:], w) * x


def make_leaves():
    return torch.randn(9, 67, requires_grad=True), torch.randn(67, requires_grad=True)


@pytest.mark.quick
def test_random_numbers_match_eager_for_the_same_seed():
    def compute_result(x):
        uniform, normal = torch.rand(5, 67), torch.randn_like(x.t())
        samples = torch.randint(0, 1000, (67,)), torch.randperm(19), torch.bernoulli(uniform), x.clone().exponential_()
        return uniform, normal, samples, F.dropout(x, 0.25), F.dropout(x.t(), 0.5), torch.multinomial(uniform, 3)

    compiled, x = Compiled(compute_result), torch.randn(5, 67)

    def sample_twice(callee):
        torch.manual_seed(3)
        return callee(x), callee(x), torch.get_rng_state()

    torch.testing.assert_close(sample_twice(compiled), sample_twice(compute_result), rtol=0, atol=0)


@pytest.mark.quick
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_replays_dropout(reentrant):
    def compute_result(x, w):
        inner = checkpoint(lambda x, w: F.dropout(apply_block(x, w), 0.3), x, w, use_reentrant=reentrant)
        return F.dropout(inner, 0.5).sin()

    def compute_gradients(callee):
        torch.manual_seed(0)
        x, w = make_leaves()
        (result := callee(x, w)).sum().backward()
        return result, x.grad, w.grad, torch.get_rng_state()

    compiled = Compiled(compute_result)
    torch.testing.assert_close(compute_gradients(compiled), compute_gradients(compute_result), rtol=1e-4, atol=1e-4)
    assert all(graph.kernels for graph in compiled.graphs)


def test_a_compiled_function_inside_a_checkpoint():
    compiled = Compiled(apply_block)

    def call_checkpointed(x, w):
        return checkpoint(compiled, x, w, use_reentrant=False)

    check(apply_block, *make_leaves(), backward=True, compiled=call_checkpointed, fallbacks=None)


@pytest.mark.parametrize("backward", [False, True])
def test_autocast(backward):
    def run_model(layer, x):
        hidden = F.gelu(layer(x))
        return hidden, (hidden + x).softmax(-1), F.mse_loss(hidden, x)

    layer, x = torch.nn.Linear(32, 32), torch.randn(9, 32)
    with torch.set_grad_enabled(backward):
        inside = torch.autocast("cpu", torch.bfloat16)(run_model)
        compiled = Compiled(run_model)
        check(run_model, layer, x, backward=backward, compiled=compiled, fallbacks=None)
        outside = torch.autocast("cpu", torch.bfloat16)(compiled.function)
        check(inside, layer, x, backward=backward, compiled=outside, fallbacks=None)
        check(inside, layer, x, backward=backward, fallbacks=None)


def test_retain_graph_and_several_forwards_before_a_backward():
    def compute_gradients(callee):
        torch.manual_seed(0)
        x, w = make_leaves()
        first, second = callee(x, w).sum(), callee(x * 2, w).sum()
        return [torch.autograd.grad(loss, (x, w), retain_graph=True) for loss in (first, second, first, second)]

    actual = compute_gradients(Compiled(apply_block))
    torch.testing.assert_close(actual, compute_gradients(apply_block), rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(actual[:2], actual[2:], rtol=0, atol=0)


def test_saved_tensor_hooks_may_change_strides():
    def make_strided(tensor):
        order = list(reversed(range(tensor.ndim)))
        return torch.stack([tensor.permute(order)] * 2, -1)[..., 1].permute(order)

    def compute_result(x, w):
        return apply_block(x.expand(2, 9, 67), w)

    def call_with_hooks(x, w):  # Eager runs without hooks: its layer norm assumes contiguous saved tensors.
        with torch.autograd.graph.saved_tensors_hooks(make_strided, lambda tensor: tensor):
            return compiled(x, w)

    compiled = Compiled(compute_result)
    check(compute_result, *make_leaves(), backward=True, compiled=call_with_hooks, fallbacks=None)


def test_mutating_a_saved_tensor_in_another_graph_raises():
    x, w = make_leaves()
    hidden = x * 1
    result = Compiled(apply_block)(hidden, w)
    with torch.no_grad():
        torch.compile(lambda tensor: tensor.mul_(2).sum(), backend="uopc")(hidden)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_an_inference_tensor_is_not_written_outside_inference_mode():
    compiled = torch.compile(lambda x: x.mul_(2) + 1, backend="uopc", fullgraph=True)
    with torch.inference_mode():
        x = torch.ones(67)
        assert_same(compiled(x), torch.full((67,), 3.0))
    with pytest.raises(RuntimeError, match="Inplace update to inference tensor"):
        compiled(x)


@pytest.mark.skipif(DEVICE != "cpu", reason="a GPU saves no statistics either")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_cross_entropy_writes_only_per_row_statistics(dtype):
    logits, labels = torch.randn(19, 301, dtype=dtype, requires_grad=True), torch.randint(301, (19,))
    compiled = check(F.cross_entropy, logits, labels, backward=True)
    written = [storage for kernel in compiled.graphs[0].kernels for storage in kernel.written]
    assert max(math.prod(extent.arg for extent in storage.shape) for storage in written) == 19


def test_log_softmax_with_a_data_dependent_class_count():
    def compute_result(x, keep, labels):
        return x[:, keep].log_softmax(1).gather(1, labels)

    operands = torch.randn(9, 20, requires_grad=True), torch.arange(20) % 3 > 0, torch.randint(5, (9, 1))
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        check(compute_result, *operands, backward=True, fallbacks=None)


def test_inference_mode():
    def compute_result(x, w, total):
        total += x.sum(0)
        return apply_block(x, w), x[1]

    x, w = make_leaves()
    compiled = torch.compile(compute_result, backend="uopc", fullgraph=True)
    with torch.inference_mode():
        totals = torch.zeros(67), torch.zeros(67)
        result = compiled(x, w, totals[0])
        assert_same((result, totals[0]), (compute_result(x, w, totals[1]), totals[1]))
        assert result[0].is_inference()
    assert not compiled(x, w, torch.zeros(67))[0].is_inference()


def test_results_are_bitwise_reproducible(tmp_path, monkeypatch):
    def run_step():
        torch.compiler.reset()
        compiled = torch.compile(lambda x, w: (apply_block(x, w) @ x.t()).logsumexp(0).sum() + x.var(), backend="uopc")
        return [(loss := compiled(x, w), *torch.autograd.grad(loss, (x, w))) for _ in range(3)]

    monkeypatch.setenv("UOPC_CACHE_DIR", str(tmp_path))
    x, w = torch.randn(300, 257, requires_grad=True), torch.randn(257, requires_grad=True)
    cold, warm = run_step(), run_step()
    torch.testing.assert_close(cold + warm, cold[:1] * 6, rtol=0, atol=0)


@pytest.mark.skipif(DEVICE != "cpu", reason="CUDA accepts other dtype combinations")
@pytest.mark.parametrize("norm", [lambda x, w: F.layer_norm(x, [4], w), lambda x, w: F.group_norm(x, 2, w)])
def test_a_half_weight_for_a_float_norm_raises_as_in_eager(norm):
    with pytest.raises(RuntimeError, match="mixed dtype"):
        torch.compile(norm, backend="uopc")(torch.randn(3, 4), torch.ones(4, dtype=torch.bfloat16))
