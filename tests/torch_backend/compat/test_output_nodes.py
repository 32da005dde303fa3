"""The consequences of one autograd node for all outputs of a graph. See `tests/unpatched.py`."""

import pytest
import torch
from torch.autograd import grad

from tests.unpatched import compile_unpatched, make_leaf, run_both


def test_a_write_to_a_later_result_that_retains_its_gradient_raises():
    _, second = compile_unpatched(lambda x: (x.cos(), x * 3))(make_leaf(3))
    second.retain_grad()
    with pytest.raises(RuntimeError):
        second.mul_(2)


def test_an_output_gradient_omits_the_uses_inside_the_graph():
    def get_retained_gradient(wrap):
        hidden, loss = wrap(lambda x: ((h := x.exp()), (h * 2).sum()))(make_leaf(1))
        hidden.retain_grad()
        (loss + hidden.sum()).backward()
        return hidden.grad.item()

    assert run_both(get_retained_gradient) == [1, 3]


def test_a_view_output_that_the_graph_consumes_is_reported_unused():
    def compute_gradient(wrap):
        view, last = wrap(lambda x: ((h := x.t()), h.sin()))(make_leaf(3, 4))
        return grad(last.sum(), view, allow_unused=True)[0]

    compiled, eager = run_both(compute_gradient)
    assert compiled is None and eager is not None


def test_a_view_that_a_custom_function_returns_cannot_be_written():
    class Flatten(torch.autograd.Function):
        forward = staticmethod(lambda context, x: (x * 2).view(-1))

    with pytest.raises(RuntimeError, match="is a view and is being modified inplace"):
        Flatten.apply(make_leaf(2, 3)).add_(1)
