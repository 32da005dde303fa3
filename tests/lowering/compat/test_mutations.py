"""The behaviour of torch that `mutations.py` corrects. See `tests/unpatched.py`."""

import torch
from torch._subclasses.functional_tensor import FunctionalTensorMode

from tests.unpatched import get_traced_output
from uopc.lowering.compat.mutations import preserve_mutated_strides


def add_to_row(x):
    return (x + 1).index_add_(0, torch.tensor([1]), torch.ones(1, 5))


def test_a_mutated_tensor_takes_the_strides_of_the_functional_result():
    x = torch.zeros(5, 3).t()
    assert add_to_row(x).stride() == (1, 3)
    assert get_traced_output(add_to_row, x).stride() == (5, 1)


def test_the_patch_is_undone_on_exit():
    attributes = dict(vars(FunctionalTensorMode))
    with preserve_mutated_strides():
        assert get_traced_output(add_to_row, torch.zeros(5, 3).t()).stride() == (1, 3)
    assert vars(FunctionalTensorMode) == attributes
