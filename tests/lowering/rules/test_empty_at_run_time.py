"""Data-dependent sizes that are too small for an operator at run time."""

import math

import pytest
import torch
import torch.nn.functional as F

from tests.support import DEVICE, Compiled, check, move_to_device

RAISES_ON_EMPTY = {
    "max": lambda x: x.max(),
    "min": lambda x: x.min(),
    "max over": lambda x: x.max(0),
    "min over": lambda x: x.t().min(1, keepdim=True),
    "amax": lambda x: x.amax((0, 1)),
    "aminmax": lambda x: x.aminmax(dim=0),
    "aminmax of all": lambda x: x.aminmax(),
    "argmax": lambda x: x.argmax(),
    "argmin": lambda x: x.argmin(0),
    "bool max": lambda x: (x > 0).max(),
    "inf norm": lambda x: torch.linalg.vector_norm(x, math.inf),
    "negative norm": lambda x: torch.linalg.vector_norm(x, -1, 0),
    "first": lambda x: x[0] + 1,
    "last": lambda x: x[-1] + 1,
    "select_scatter": lambda x: x.select_scatter(x.sum(0), 0, 1),
    "slice_scatter": lambda x: x.slice_scatter(x.new_ones(2, 3), 0, 0, 2),
    "cropping": lambda x: F.pad(x, (0, 0, -1, 2)),
    "convolution": lambda x: F.conv1d(x.t()[None], x.new_ones(4, 3, 1), padding=1),
}
ACCEPTS_EMPTY = {
    "sum": lambda x: x.sum(0),
    "max of each row": lambda x: x.max(1),
    "column": lambda x: x[:, 1] + 1,
    "mean": lambda x: x.mean(0),
    "softmax": lambda x: x.softmax(0),
    "norm": lambda x: x.norm(),
}


def build_cases(names, untraceable_name, reason):
    """Return `names` as test cases, of which torch 2.11 skips `untraceable_name`."""
    skip = pytest.mark.skipif(torch.__version__ < "2.12", reason=reason)
    return [pytest.param(name, marks=[skip] if name == untraceable_name else []) for name in names]


def apply_to_selected_rows(function):
    return lambda x: function(x[x[:, 0] > 0])


@pytest.mark.parametrize(
    "name", build_cases(RAISES_ON_EMPTY, "convolution", "torch's fake convolution guards on the data-dependent size")
)
def test_an_empty_selection_raises(name):
    function, x = apply_to_selected_rows(RAISES_ON_EMPTY[name]), torch.rand(67, 3) + 1
    compiled = check(function, x, fallbacks=None)
    for callee in (function, compiled):
        with pytest.raises((IndexError, RuntimeError)):
            callee(move_to_device(-x))


@pytest.mark.parametrize(
    "name", build_cases(ACCEPTS_EMPTY, "norm", "torch._refs.linalg.vector_norm guards on the data-dependent size")
)
def test_operators_that_accept_empty_inputs_do_not_fall_back(name):
    function, x = apply_to_selected_rows(ACCEPTS_EMPTY[name]), torch.rand(67, 3) + 1
    compiled = check(function, x, fallbacks=["aten.index.Tensor"])
    check(function, -x, compiled=compiled, fallbacks=None)


def test_the_eager_error_is_raised_before_any_write():
    def compute_result(x):
        maximum = x[x > 0].max(0)
        x.add_(1)
        return maximum

    x = move_to_device(-torch.ones(67))
    with pytest.raises(IndexError, match="non-zero size"):
        Compiled(compute_result)(x)
    assert x.eq(-1).all()


@pytest.mark.parametrize("reduce", [lambda x: x.max(0), lambda x: x.max(), lambda x: x[0] + 1])
def test_a_symbolic_slice_that_becomes_empty(reduce):
    compiled = check(lambda x: reduce(x[3:]), torch.randn(9), dynamic=True)
    with pytest.raises((IndexError, RuntimeError)):
        compiled(move_to_device(torch.randn(3)))


def apply_batch_norm_with_update(x):
    return torch.ops.aten._batch_norm_with_update(x, *(x.new_ones(3) for _ in range(4)), 0.1, 1e-5)


@pytest.mark.skipif(DEVICE != "cpu", reason="the reference is eager on the CPU")
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda x: F.interpolate(x, scale_factor=2), (2, 0, 3, 3)),
        (lambda x: F.interpolate(x, 5, mode="linear"), (2, 0, 3)),
        (lambda x: F.pad(x, (-4, 1)), (2, 3)),
        (apply_batch_norm_with_update, (0, 3)),
    ],
)
def test_empty_operands_that_pass_tracing_raise_the_eager_error(function, shape, dynamic):
    with pytest.raises(RuntimeError) as expected:
        function(torch.ones(shape))
    with pytest.raises(RuntimeError) as actual:
        Compiled(function, dynamic=dynamic, fullgraph=False)(torch.ones(shape))
    assert str(actual.value) == str(expected.value)


def test_an_empty_batch_is_interpolated():
    assert check(lambda x: F.interpolate(x, 5), torch.ones(0, 2, 3, 3), fallbacks=None).graphs
