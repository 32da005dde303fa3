"""Inputs whose squares or sum overflow or underflow their dtype."""

import pytest
import torch
import torch.nn.functional as F

from tests.support import DEVICE, Compiled

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="a GPU's eager has only the range of float32")

SCALES = {
    torch.float32: (1e-40, 1e-25, 3e18, 1e19, 1e25, 5e37),
    torch.bfloat16: (1e-25, 3e18, 1e25, 5e37),
    torch.float64: (1e-150, 1e150, 1e200, 3e307),
}
RTOL = {torch.float32: 1.3e-6, torch.bfloat16: 1.6e-2, torch.float64: 1e-7}  # `assert_close`'s.


def assert_relatively_close(actual, expected):
    """The default absolute tolerance would pass a zero for any tiny result."""
    info = torch.finfo(torch.float32 if actual[0].itemsize < 8 else torch.float64)
    torch.testing.assert_close(actual, expected, rtol=RTOL[actual[0].dtype], atol=info.tiny * info.eps)


@pytest.mark.parametrize("dtype", SCALES)
@pytest.mark.parametrize(("shape", "dim"), [((3,), None), ((5, 67), 1), ((67, 19), 0), ((70001,), 0)])
def test_variance_and_standard_deviation(dtype, shape, dim):
    def compute_result(x):
        return *torch.std_mean(x, dim), *torch.var_mean(x, dim)

    compiled = Compiled(compute_result)
    torch.manual_seed(0)
    for scale in SCALES[dtype]:
        for values in (torch.rand(shape, dtype=torch.float64) * 3 + 1, torch.full(shape, 1.1, dtype=torch.float64)):
            x = (values * scale).to(dtype)
            assert_relatively_close(compiled(x), compute_result(x))


@pytest.mark.parametrize("length", [67, 1_000_003])
def test_variance_of_bfloat16_values_one_ulp_apart(length):
    x = torch.full((2, length), 255 * 2.0**40, dtype=torch.bfloat16)
    x[1, 5] = 254 * 2.0**40
    assert_relatively_close(Compiled(lambda x: torch.var_mean(x, 1))(x), torch.var_mean(x, 1))


@pytest.mark.parametrize("scale", [1e19, 1e-25])
def test_standard_deviation_of_a_masked_selection(scale):
    def compute_result(x):
        return [x[x != 0].std()]

    x = torch.tensor([1, -2, 0, 3]) * scale
    assert_relatively_close(Compiled(compute_result)(x), compute_result(x))


@pytest.mark.parametrize("shape", [(67, 3), (4, 67, 3)])
def test_batch_norm_of_a_transposed_input(shape):
    def compute_result(x):
        return F.batch_norm(x.mT, None, None, training=True)

    x = torch.randn(shape, generator=torch.Generator().manual_seed(0)) * 1e25
    torch.testing.assert_close(Compiled(compute_result)(x), compute_result(x))


def test_batch_norm_of_a_constant_with_no_epsilon():
    def compute_result(x):
        return torch.batch_norm(x, None, None, None, None, True, 0.1, 0.0, False)

    torch.testing.assert_close(Compiled(compute_result)(torch.ones(4, 3, 67)), compute_result(torch.ones(4, 3, 67)))
