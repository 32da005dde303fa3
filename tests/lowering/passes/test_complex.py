"""Complex arithmetic runs as real arithmetic."""

import pytest
import torch

from tests.support import check


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128])
def test_arithmetic(dtype):
    def compute_result(a, b, real):
        return (
            *(a + b, a - 2j, 1 - a, a * b, a * real, real * 1j, real + a, a / b, a / 2, real / b, 1 / b, -a, a.exp()),
            *(a * b.conj(), a.conj_physical(), a.abs(), a.angle(), (a * b).real, (a * b).imag),
            *(torch.polar(real.abs(), real), torch.complex(real, a.real)),
        )

    torch.manual_seed(0)
    check(
        compute_result,
        torch.randn(67, 3, dtype=dtype).T,
        torch.randn(67, dtype=dtype),
        torch.randn(3, 1).to(dtype.to_real()),
    )


def test_division_at_the_extremes():
    a, b = torch.tensor([1 + 1j, 1e30 + 1e30j, 1e-30j, 0]), torch.tensor([0, 1e30 - 1e30j, 1e-30, 0])
    check(torch.div, a, b)


def apply_rotary(x, rotations):
    pairs = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
    return torch.view_as_real(pairs * rotations[None, :, None]).flatten(3).type_as(x)


@pytest.mark.quick
@pytest.mark.parametrize(("backward", "dynamic"), [(False, False), (True, False), (False, True)])
def test_rotary_embedding_is_one_kernel(backward, dynamic):
    x = torch.randn(2, 7, 3, 64).bfloat16().requires_grad_(backward)
    rotations = torch.polar(torch.ones(7, 32), torch.randn(7, 32))
    # Training adds a backward kernel, and a small one that conjugates `rotations`.
    check(apply_rotary, x, rotations, backward=backward, kernels=3 if backward else 1, dynamic=dynamic)
