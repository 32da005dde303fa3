"""Output strides match eager's, including where torch's tracing reports different strides."""

import pytest
import torch
import torch.nn.functional as F

from tests.support import DEVICE, Compiled, assert_same, check

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="only a CPU's strides are corrected")


def make_channels_last(*shape):
    return torch.randn(shape[0], *shape[2:], shape[1]).movedim(-1, 1)


def make_transposed(dtype=torch.float32):
    return torch.randn(5, 3).to(dtype).t()


def make_expanded(dtype=torch.float32):
    return torch.randn(5).to(dtype).expand(3, 5)


CASES = {
    "copysign": (torch.copysign, make_transposed(), torch.randn(3, 5)),
    "copysign of a number": (lambda x: x.copysign(-1), make_transposed()),
    "floor division": (torch.floor_divide, make_transposed(), torch.rand(3, 5) + 1),
    "xlogy": (torch.xlogy, torch.rand(3, 5), make_transposed().abs()),
    "logical": (torch.logical_and, make_expanded(), make_transposed()),
    "half product": (torch.mul, make_expanded(torch.bfloat16), make_transposed(torch.bfloat16)),
    "half comparison": (torch.ge, make_expanded(torch.float16), make_transposed(torch.float16)),
    "promotion": (torch.maximum, make_expanded(torch.int32), make_transposed()),
    "huber": (lambda x, y: F.huber_loss(x, y, reduction="none"), make_expanded(), make_transposed()),
    "roll": (lambda x: x.roll((1, 2), (2, 3)), make_channels_last(2, 3, 4, 5)),
    "whole roll": (lambda x: x.roll(4, 2), make_channels_last(2, 3, 4, 5)),
    "flat roll": (lambda x: x.roll(3), make_channels_last(2, 3, 4, 5)),
    "replicate": (lambda x: F.pad(x, (1, 2, 0, 1, 1, 1), "replicate"), make_channels_last(2, 3, 4, 5, 6)),
    "reflect": (lambda x: F.pad(x, (1, 2, 0, 1, 1, 1), "reflect"), make_channels_last(2, 3, 4, 5, 6)),
    "shuffle": (lambda x: F.channel_shuffle(x, 2), make_channels_last(2, 4, 3, 5)),
    "upsample": (lambda x: F.interpolate(x, 7), torch.randn(3, 2, 4).transpose(0, 1)),
    "pool": (lambda x: F.max_pool3d(x, 2), torch.randn(4, 4, 6, 3).movedim(-1, 0)),
    "1-D pool": (lambda x: F.max_pool1d(x, 2), make_channels_last(4, 3, 6)),
    "one-hot": (lambda x: F.one_hot(x, 4), torch.randint(4, (5, 3)).t()),
    "idle dropout": (lambda x: F.dropout(x, training=False), make_expanded()),
    "dropout of nothing": (lambda x: torch.dropout(x, 0.0, train=True), make_expanded()),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("dynamic", [False, True])
def test_strides_of_outputs_and_their_consumers(name, dynamic):
    operator, *operands = CASES[name]

    def compute_result(*operands):
        result = operator(*operands)
        return result, result + 1, (result * 2).as_strided((7,), (1,)), result.reshape(-1) + 1

    check(compute_result, *operands, dynamic=dynamic, fallbacks=None)


def test_a_correction_costs_no_kernel_and_no_guard():
    compiled = check(torch.copysign, make_transposed(), torch.randn(3, 5), dynamic=True, kernels=1)
    check(torch.copysign, torch.randn(4, 67).t(), torch.randn(67, 4), compiled=compiled, kernels=2)  # One a class.
    assert compiled.traces == 1


@pytest.mark.quick
def test_gradients_pass_through_a_correction():
    x = make_channels_last(2, 3, 4, 5).requires_grad_()
    check(lambda x: (x.roll(1, 2).reshape(2, -1).sin(), x.roll(1, 3)), x, backward=True)


def test_a_view_that_raises_in_eager_raises():
    def compute_result(x):
        return x.roll(1, 2).view(-1)

    for callee in (compute_result, Compiled(compute_result)):
        with pytest.raises(RuntimeError, match="view"):
            callee(make_channels_last(2, 3, 4, 5))


def test_a_result_and_its_reshaped_copy():
    def compute_result(x):
        result = x.roll(1, 2)
        return result, result.reshape(2, -1), result.contiguous()

    check(compute_result, make_channels_last(2, 3, 4, 5))
    check(compute_result, make_channels_last(2, 3, 4, 5).requires_grad_(), backward=True)


def test_a_pool_with_a_gradient_keeps_its_layout():
    check(lambda x: F.max_pool1d(x, 2), make_channels_last(4, 3, 6).requires_grad_(), backward=True, fallbacks=None)


def test_disabled_dropout_returns_its_input():
    check(lambda x: F.dropout(x, training=False).add_(1) + x, torch.randn(3, 5))
    check(lambda x: F.dropout(x.sin(), 0.0), torch.randn(3, 5, requires_grad=True), backward=True)


@pytest.mark.parametrize("shape", [(3, 5), (5, 3), (2, 2)])
@pytest.mark.parametrize("resize", [torch.Tensor.resize_as_, torch.ops.aten.resize_as_])
def test_resizing(shape, resize):
    def compute_result(x, other):
        y = resize(x + 1, other)
        return y * 2, y.as_strided((4,), (1,)) * 2

    check(compute_result, make_transposed(), torch.empty(shape), fullgraph=False, fallbacks=None)


@pytest.mark.parametrize("name", ["copysign", "roll", "1-D pool", "one-hot", "idle dropout"])
@pytest.mark.parametrize("dynamic", [False, True])
def test_queried_strides_describe_the_output(name, dynamic):
    operator, *operands = CASES[name]

    def compute_result(*operands):
        y = operator(*operands)
        return y.as_strided(y.shape, y.stride()) + 1, torch.tensor(y.stride())

    torch.compiler.reset()
    assert_same(torch.compile(compute_result, backend="uopc", dynamic=dynamic)(*operands), compute_result(*operands))


def test_stale_strides_raise_under_fullgraph():
    def compute_result(x):
        y = x.roll(1, 2)
        return y.as_strided(y.shape, y.stride())

    with pytest.raises(RuntimeError, match="was traced with strides"):
        Compiled(compute_result)(make_channels_last(2, 3, 4, 5))


def test_querying_correct_strides_still_compiles():
    def compute_result(x):
        y = x.sin()
        return y.as_strided(y.shape[::-1], y.stride()[::-1]) + 1

    assert check(compute_result, make_transposed().requires_grad_(), backward=True, fallbacks=None).kernels


def test_a_module_stride_attribute_is_not_a_tensor_stride_query():
    layer, x = torch.nn.Conv2d(3, 3, 1), make_channels_last(2, 3, 4, 5)
    assert check(lambda layer, x: layer(x.roll(1, 2)), layer, x, fallbacks=None).kernels
