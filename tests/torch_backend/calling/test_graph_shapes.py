"""Graphs with unusual inputs, outputs and operators."""

import os

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

from tests.support import Compiled, assert_same, check


@torch.library.custom_op("calling::accumulate", mutates_args=["total"])
def accumulate_total(total: torch.Tensor, x: torch.Tensor) -> None:
    total.add_(x)


@torch.library.custom_op("calling::odd_strides", mutates_args=[])
def return_unexpected_strides(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return two tensors whose strides differ from the fake implementation's, and the strides of `x`."""
    return (x * 2).t().contiguous().t(), torch.stack([x, x + 1], -1)[..., 1], torch.tensor(x.stride())


return_unexpected_strides.register_fake(
    lambda x: (x.new_empty(x.shape), x.new_empty(x.shape), x.new_empty(2, dtype=torch.int64))
)


def test_custom_operators_that_mutate():
    def compute_result(total, x):
        before, scratch = total * 2, x.sin()
        accumulate_total(total, x.cos())
        accumulate_total(scratch[1], total[0] + 1)
        return before + total, scratch * 3

    check(compute_result, torch.randn(5, 67), torch.randn(5, 67), fallbacks=None)


def test_custom_operators_receive_eager_strides_and_may_return_any():
    def compute_result(x):
        first, second, strides = return_unexpected_strides(x.t().sin())
        return (first + second).sum(1), second[1:, ::2].contiguous(), strides

    check(compute_result, torch.randn(5, 67), fallbacks=["calling.odd_strides.default"])


def test_side_effects_preserve_their_order(capfd):
    def compute_result(x):
        torch.ops.aten._print("first")
        y = x.sin()
        torch.ops.aten._print("second")
        return y * 2

    check(compute_result, torch.randn(67, requires_grad=True), backward=True, fallbacks=None)
    assert capfd.readouterr().out.split() == ["first", "second"] * 2


def test_a_failed_assertion_prevents_later_writes():
    def compute_result(x):
        torch._assert_async((x > 0).all(), "not positive")
        x.sub_(1)

    compiled, x = Compiled(compute_result), torch.ones(67)
    compiled(x)
    with pytest.raises(RuntimeError, match="not positive"):
        compiled(x)
    assert not x.any()


@pytest.mark.quick
@pytest.mark.parametrize("dynamic", [False, True])
def test_outputs_that_are_not_new_tensors(dynamic):
    def compute_result(x, y):
        z = x + 1
        return (
            x,
            None,
            x.shape[0] * 2,
            x.shape[0] / 2,
            x.shape[0] > 3,
            z,
            z,
            z[1],
            y.t(),
            y.clone(),
            torch.tensor([1, 2]),
        )

    torch.compiler.reset()
    compiled, x, y = (
        torch.compile(compute_result, backend="uopc", dynamic=dynamic),
        torch.randn(5, 67),
        torch.randn(3, 4),
    )
    compiled(x, y)[-1].zero_()  # A constant is not shared between calls.
    result = compiled(x, y)
    assert_same(result, compute_result(x, y))
    assert result[0] is x
    assert result[5] is result[6]
    assert result[5][1].data_ptr() == result[7].data_ptr()
    assert result[8].data_ptr() == y.data_ptr() != result[9].data_ptr()


def test_graphs_with_no_outputs_or_no_inputs():
    def update_inputs(x, y):
        x.mul_(2)
        y[1:] += x[0]

    check(update_inputs, torch.randn(5, 67), torch.randn(3, 67))
    check(lambda: torch.arange(67) * 2)
    check(lambda x: (x.sin(), None)[1], torch.randn(3), kernels=0)


def test_a_tensor_subclass():
    def compute_result(x):
        return (x * 2).softmax(-1)

    compiled, x = Compiled(compute_result), TwoTensor(torch.randn(5, 67), torch.randn(5, 67))
    result = compiled(x)
    assert_same((result.a, result.b), (compute_result(x.a), compute_result(x.b)))
    assert compiled.kernels


def test_unsupported_tensor_types_fall_back():
    def compute_result(x, meta, z, float8):
        return x.sin(), meta.cos() + 1, torch.fft.fft(z.conj() * x).abs(), z.conj().imag * 2, float8.float() * 2

    meta, float8 = torch.empty(3, device="meta"), torch.randn(67).to(torch.float8_e4m3fn)
    arguments = torch.randn(67), meta, torch.randn(67, dtype=torch.complex64), float8
    compiled = Compiled(compute_result)
    torch.testing.assert_close(compiled(*arguments), compute_result(*arguments))
    assert compiled.kernels


def test_lazily_negated_and_conjugated_inputs():
    def compute_result(x):
        return x * 2 + 1

    torch.compiler.reset()
    compiled, z = torch.compile(compute_result, backend="uopc"), torch.randn(67, dtype=torch.complex64)
    for x in (z.imag, z.conj().imag, z, z.conj()):
        torch.testing.assert_close(compiled(x), compute_result(x))


def test_sparse_tensors():
    def compute_result(x, sparse):
        return torch.sparse.mm(sparse, x.sin()).cos()

    compiled, arguments = Compiled(compute_result, fullgraph=False), (torch.randn(5, 67), torch.eye(5).to_sparse())
    assert_same(compiled(*arguments), compute_result(*arguments))


def test_sparse_gradients():
    table, rows = torch.nn.Embedding(9, 67, sparse=True), torch.tensor([1, 1, 4])

    def compute_gradient(callee):
        return torch.autograd.grad(callee(rows).sum(), table.weight)[0].to_dense()

    assert_same(
        compute_gradient(Compiled(lambda rows: table(rows).sin(), fullgraph=False)),
        compute_gradient(lambda r: table(r).sin()),
    )


@pytest.mark.parametrize("dynamic", [False, True])
def test_offsets_beyond_int32(dynamic):
    """The 5 GB allocation is cheap, because few of its pages are accessed."""

    def compute_result(x, rows):
        x[-1] += 1
        return x + 1, x.t().contiguous(), x.sum(0), x[rows]

    x = torch.empty(5 << 30, dtype=torch.uint8).as_strided((19, 67), ((1 << 28) + 1, 1))
    x.copy_(expected := torch.randint(0, 256, (19, 67), dtype=torch.uint8))
    rows = torch.tensor([18, 0, 9])
    assert_same(
        (Compiled(compute_result, dynamic=dynamic)(x, rows), x),
        (compute_result(expected, rows), expected),
        strides=False,
    )


@pytest.mark.skipif(not os.environ.get("UOPC_TEST_LARGE"), reason="takes 5 GB: set UOPC_TEST_LARGE=1")
@pytest.mark.parametrize("dynamic", [False, True])
def test_element_count_beyond_int32(dynamic):
    count = (1 << 31) + 67
    x = torch.ones(count, dtype=torch.uint8)
    x[-2] = 9
    y, total, position = Compiled(lambda x: (x + 1, x.sum(), x.argmax()), dynamic=dynamic)(x)
    assert (total, position) == (count + 8, count - 2)
    assert y[:-2].amin() == y[:-2].amax() == 2
    assert y[-2:].tolist() == [10, 2]
