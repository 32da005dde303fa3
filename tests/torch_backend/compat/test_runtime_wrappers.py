"""The behaviours of AOTAutograd's runtime wrappers that uopc corrects or checks for. See `tests/unpatched.py`."""

import pytest
import torch
from torch._functorch._aot_autograd import runtime_wrappers
from torch.autograd import forward_ad, grad

from tests.unpatched import compile_unpatched, make_leaf, only_torch_2_11, run_both


def test_a_backward_with_donated_buffers_rejects_retain_graph():
    compiled, x = compile_unpatched(lambda x: (x @ x).sin().sum()), make_leaf(3, 3)
    compiled(x).backward()
    with pytest.raises(RuntimeError, match="donated buffers"):
        compiled(x).backward(retain_graph=True)


def test_a_write_to_a_view_output_of_a_saved_tensor_is_not_detected():
    def differentiate_after_write(wrap):
        y = wrap(lambda x: x.softmax(1).view(-1))(make_leaf(2, 3))
        y.add_(1).sum().backward()

    differentiate_after_write(compile_unpatched)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        differentiate_after_write(lambda function: function)


def test_a_detached_alias_of_a_view_output_applies_the_view_twice():
    compiled, eager = run_both(lambda wrap: wrap(lambda x: ((y := (x * 2).t()), y.detach(), y * 3))(make_leaf(5, 5))[1])
    assert torch.equal(compiled, eager.t())


@only_torch_2_11
def test_the_function_that_marks_dynamic_outputs_has_its_old_name():
    assert not hasattr(runtime_wrappers, "mark_dynamo_propagated_dynamic_indices")


def test_the_backward_traverses_a_detached_input_that_was_traced_as_a_leaf():
    def count_hook_calls(wrap):
        calls, hidden = [], make_leaf(3).exp()
        hidden.grad_fn.register_prehook(calls.append)
        function = wrap(lambda a, b: a * b.detach())
        function(make_leaf(3), make_leaf(3))
        function(make_leaf(3), hidden).sum().backward()
        return len(calls)

    assert run_both(count_hook_calls) == [1, 0]


def test_a_saved_tensor_hook_exposes_an_input_that_eager_does_not_save():
    def compute_gradient(wrap):
        x, bias = make_leaf(5, 67), make_leaf(67)
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved):
            h = x * 1
            h += wrap(lambda h, bias: (h + bias).sin())(h, bias)
        return grad(h.sum(), x)[0]

    assert not torch.allclose(*run_both(compute_gradient))


def test_overlap_between_inputs_is_not_guarded():
    def add_then_read(a, b):
        a.add_(1)
        return b * 1

    def call_with_overlap(wrap):
        function, x = wrap(add_then_read), torch.zeros(4)
        function(torch.zeros(3), torch.zeros(3))
        return function(x[1:], x[:3]).tolist()

    assert run_both(call_with_overlap) == [[0, 0, 0], [0, 1, 1]]


def test_a_dual_input_is_not_guarded():
    traced_graphs = []
    torch.compiler.reset()
    compiled = torch.compile(lambda x: x.sin(), backend=lambda graph, _: traced_graphs.append(graph) or graph)
    compiled(torch.ones(3))
    with forward_ad.dual_level():
        compiled(forward_ad.make_dual(torch.ones(3), torch.ones(3)))
    assert len(traced_graphs) == 1
