"""The behaviours of torch's partitioner that `passes/partition.py` works around. See `tests/unpatched.py`."""

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import grad

from tests.unpatched import compile_unpatched, make_leaf, only_torch_2_11, run_both
from uopc.lowering.compat.partitioner import is_excluded_from_cse


@only_torch_2_11
def test_cse_merges_two_calls_of_an_unlisted_random_operator():
    def subtract_noise(x):
        return x * (torch.randn_like(x) - torch.randn_like(x))

    assert not is_excluded_from_cse(torch.ops.aten.randn_like.default)
    assert not compile_unpatched(subtract_noise)(make_leaf(9)).any()


def test_cse_aliases_equal_outputs_of_an_operator_with_several_results():
    first, second = compile_unpatched(lambda x: (F.layer_norm(x, [9]), F.layer_norm(x, [9])))(make_leaf(3, 9))
    assert first.data_ptr() == second.data_ptr()


def test_a_random_operator_of_a_custom_backward_moves_to_the_forward():
    class Noisy(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return x * 1

        @staticmethod
        def backward(context, gradient):
            return gradient + torch.randn_like(context.saved_tensors[0]).sum()

    def draw_after_forward(wrap):
        wrap(lambda x: Noisy.apply(x))(make_leaf(9))
        return torch.rand(2)

    assert not torch.equal(*run_both(draw_after_forward))


def test_a_memory_budget_recomputes_dropout_with_another_mask():
    x = torch.ones(67, requires_grad=True)
    torch.manual_seed(0)
    with torch._functorch.config.patch(activation_memory_budget=0.0):
        y = compile_unpatched(lambda x: F.dropout(x, 0.5))(x)
    assert not torch.equal(grad(y.sum(), x)[0], y)


def test_recomputation_reads_an_input_that_the_forward_mutates():
    def scale_after_use(x):
        y = F.gelu(x.flatten() + x.flatten())
        with torch.no_grad():
            x.mul_(0.5)
        return y

    assert not torch.allclose(*run_both(lambda wrap: grad(wrap(scale_after_use)(x := make_leaf(6, 6)).sum(), x)[0]))


def test_a_write_to_a_recomputed_tensor_on_the_context_raises():
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(context, x, s):
            context.s = s
            return x * s

        @staticmethod
        def backward(context, gradient):
            return gradient * context.s, None

    def compute_gradient(wrap):
        x, s = make_leaf(9), torch.ones(3, 3)
        y = wrap(lambda x, s: Scale.apply(x, s.view(9)))(x, s)
        s += 1
        return grad(y.sum(), x)[0]

    assert compute_gradient(lambda function: function).tolist() == [2] * 9
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        compute_gradient(compile_unpatched)
