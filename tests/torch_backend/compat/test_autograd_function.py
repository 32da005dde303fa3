"""The behaviours of AOTAutograd's autograd function that `autograd_function.py` patches. See `tests/unpatched.py`."""

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.autograd import grad
from torch.testing._internal.two_tensor import TwoTensor

from tests.unpatched import compile_unpatched, make_leaf, only_torch_2_11, run_both
from uopc.lowering.compat.tensors import is_dense_tensor


def make_subclass():
    return TwoTensor(torch.ones(3), torch.ones(3))


def test_an_unused_output_gets_a_zero_tangent():
    def compute_gradient(wrap):
        x, y = make_leaf(3), make_leaf(3)
        return grad(wrap(lambda x, y: (x.sin(), y.cos()))(x, y)[0].sum(), y, allow_unused=True)[0]

    compiled, eager = run_both(compute_gradient)
    assert compiled is not None and eager is None


def test_a_custom_function_turns_a_none_gradient_into_zeros():
    class Stop(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x * 2)
        backward = staticmethod(lambda context, gradient: None)

    class Twice(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x * 2)
        backward = staticmethod(lambda context, gradient: gradient * 2)

    x = make_leaf(3)
    assert grad(Stop.apply(Twice.apply(x)).sum(), x, allow_unused=True)[0] is not None


def test_a_second_derivative_can_bypass_the_double_backward_error():
    def compute_second_derivative(wrap):
        x = make_leaf(1)
        (gradient,) = grad(wrap(torch.exp)(x), x, create_graph=True)
        return grad(gradient + x, x)[0]

    compiled, eager = run_both(compute_second_derivative)
    assert compiled.item() == 1 != eager.item()


def test_a_subclass_tangent_of_a_dense_output_raises():
    x = make_leaf(3)
    with pytest.raises(RuntimeError, match="metadata incorrectly"):
        grad(compile_unpatched(torch.sin)(x), x, make_subclass())


@pytest.mark.parametrize("kind", ["batched", "conjugated"])
def test_the_backward_graph_receives_a_tangent_that_is_not_dense(kind):
    tangents = []

    def compile_backward(graph, _):
        return make_boxed_func(lambda *values: tangents.append(is_dense_tensor(values[-1])) or graph(*values))

    torch.compiler.reset()
    x = torch.ones(3, dtype=torch.cfloat, requires_grad=True)
    backend = aot_autograd(fw_compiler=lambda graph, _: make_boxed_func(graph), bw_compiler=compile_backward)
    y = torch.compile(lambda x: x + x, backend=backend)(x)
    tangent = torch.ones(2, 3, dtype=torch.cfloat)
    grad(y, x, tangent if kind == "batched" else tangent[0].conj(), is_grads_batched=kind == "batched")
    assert tangents == [False]


def test_a_write_to_a_saved_subclass_is_not_detected():
    def differentiate_after_write(wrap):
        x = make_subclass().requires_grad_()
        y = wrap(torch.sin)(x)
        with torch.no_grad():
            x += 1
        y.backward(make_subclass())

    differentiate_after_write(compile_unpatched)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        differentiate_after_write(lambda function: function)


@only_torch_2_11
def test_tangents_are_passed_unboxed():
    assert not hasattr(compile_unpatched(torch.sin)(make_leaf(3)).grad_fn._forward_cls, "boxed_grads_call")
