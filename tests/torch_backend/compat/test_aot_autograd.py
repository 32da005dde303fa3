"""The defaults of AOTAutograd that `aot_autograd.py` overrides. See `tests/unpatched.py`."""

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import grad
from torch.utils.checkpoint import checkpoint

from tests.unpatched import compile_unpatched, make_leaf, run_both, since_torch_2_16


def test_autocast_applies_to_the_backward_of_a_float32_region():
    def multiply_in_float32(x, w):
        with torch.autocast("cpu", enabled=False):
            return x @ w

    def compute_gradient(wrap):
        x, w = make_leaf(3, 3), make_leaf(3, 3)
        with torch.autocast("cpu", torch.bfloat16):
            y = wrap(multiply_in_float32)(x, w)
        return grad(y.sum(), x)[0]

    assert not torch.allclose(*run_both(compute_gradient), rtol=1e-5, atol=1e-5)


@since_torch_2_16
def test_dropout_in_a_checkpoint_raises_if_nothing_requires_a_gradient():
    with pytest.raises(RuntimeError, match=r"RNG|random"):
        compile_unpatched(lambda x: checkpoint(F.dropout, x, use_reentrant=False) * 2)(torch.ones(3))


def test_an_unused_random_operator_is_eliminated():
    def discard_random_numbers(x):
        torch.rand(3)
        return x * 2

    def draw_after_call(wrap):
        wrap(discard_random_numbers)(torch.ones(3))
        return torch.rand(2)

    assert not torch.equal(*run_both(draw_after_call))
