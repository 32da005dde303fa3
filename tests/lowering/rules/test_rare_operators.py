"""Searching, short sorts, resampling and other uncommon operators, at sizes that cover a vector body and tail."""

import math

import pytest
import torch
import torch.nn.functional as F

from tests.support import DEVICE, Compiled, check

ALLOWED_FALLBACKS = () if DEVICE == "cpu" else None  # On a GPU, some of these fall back to ATen.


def draw_ties_and_nans(*shape):
    torch.manual_seed(0)
    x = torch.randn(shape).mul(3).round()
    return x.masked_fill(torch.rand(shape) < 0.02, math.nan)


def test_short_sorts_match_eager_tie_order():
    def compute_result(x):
        return (
            x.sort(stable=True),
            x[:16].sort(0, descending=True),
            x.msort(),
            x.median(1),
            x.nanmedian(0),
            x[0].median(),
        )

    check(compute_result, draw_ties_and_nans(19, 67), fallbacks=ALLOWED_FALLBACKS)


@pytest.mark.parametrize("length", [67, 500])
def test_long_rows_and_unstable_ties_fall_back_to_aten(length):
    check(torch.sort, draw_ties_and_nans(3, length), fallbacks=["aten.sort.default"])


@pytest.mark.quick
def test_searching():
    def compute_result(x, row):
        edges = row.sort(stable=True)
        return (
            *(torch.bucketize(x, edges.values), torch.searchsorted(row, x, right=True, sorter=edges.indices)),
            *(torch.isin(x, row[:5]), torch.searchsorted(edges.values, 0.5), torch.searchsorted(row[:0], x)),
            *(x.nonzero_static(size=40), (x > 4).nonzero_static(size=99)),
        )

    check(compute_result, draw_ties_and_nans(3, 67), torch.randn(33).mul(3).round())


@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
def test_grid_sample(mode):
    def compute_result(x, grid):
        settings = [("zeros", False), ("border", True), ("reflection", False)]
        return [F.grid_sample(x, grid, mode, padding, corners) for padding, corners in settings]

    torch.manual_seed(0)
    check(compute_result, torch.randn(2, 3, 5, 9), torch.randn(2, 3, 19, 2))


def test_antialiased_resizing():
    def compute_result(x):
        settings = [{"size": (7, 19)}, {"size": (50, 33), "align_corners": True}, {"scale_factor": 0.37}]
        return [F.interpolate(x, mode="bilinear", antialias=True, **setting) for setting in settings]

    check(compute_result, torch.randn(1, 2, 23, 67))


def test_small_transposed_and_volume_convolutions():
    def compute_result(x, weight, bias):
        transposed = F.conv_transpose2d(
            x, weight, bias, stride=(2, 3), padding=1, output_padding=1, groups=2, dilation=2
        )
        return transposed, F.conv3d(x[:, None], weight[:2, None], padding=1, stride=(1, 2, 1))

    check(compute_result, torch.randn(2, 4, 5, 19), torch.randn(4, 2, 3, 2), torch.randn(4))


@pytest.mark.parametrize("kind", ["t", "u", "v", "w"])
def test_chebyshev_polynomials(kind):
    points = torch.tensor([-1e30, -3, -1, -0.7, 0, 0.3, 1, 1.5, 9], dtype=torch.float64)
    degrees = torch.tensor([-1, 0, 1, 2.5, 8, 9, 10, 31, 400], dtype=torch.float64)
    check(getattr(torch.special, f"chebyshev_polynomial_{kind}"), points[:, None], degrees)


def test_a_row_mask_lowers_to_a_select():
    def compute_result(x, mask, row):
        return x.index_put((mask,), row), x.index_put((mask,), row[None], accumulate=True)

    check(
        compute_result, torch.randn(5, 67), torch.tensor([True, False, False, True, True]), torch.randn(67), kernels=1
    )


@pytest.mark.skipif(torch.__version__ < "2.12", reason="Dynamo cannot trace it")
def test_a_view_whose_offset_comes_from_data():
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        check(lambda x, start: (x + 1).narrow(0, start, 2), torch.randn(5, 3), torch.tensor(-3), fallbacks=None)


def test_a_masked_broadcast_load_zeroes_inactive_lanes():
    check(lambda x: (x.diagonal() * 2, F.pad(x[:, :1], (2, 3))), torch.randn(5, 5, requires_grad=True), backward=True)


def test_computed_positions_with_symbolic_strides():
    check(F.pdist, torch.randn(5, 10)[:, ::2], dynamic=True)


@pytest.mark.parametrize("order", range(2, 7))
def test_polygamma_halfway_between_its_poles(order):
    check(lambda x: x.polygamma(order), -0.5 - torch.arange(19.0))


def test_ldexp_rounds_its_power_to_float16():
    check(torch.ldexp, torch.full((19,), 1e-3).half(), torch.linspace(3, 21, 19).half())


def test_empty_outputs_need_no_kernel():
    def compute_result(x):
        return x.repeat(2, 3), F.pixel_shuffle(x.view(0, 4, 1, 1), 2), x.sort(0), F.layer_norm(x, (4,)) + x

    check(compute_result, torch.zeros(0, 4), kernels=0)


@pytest.mark.skipif(DEVICE != "cpu", reason="a GPU multiplies in any order")
def test_a_float16_scatter_product_rounds_at_each_step():
    def compute_result(x, ids, factors):
        return x.index_reduce(0, ids, factors, "prod")

    operands = torch.ones(19).half(), torch.arange(190) % 19, torch.linspace(0.5, 1.5, 190).half()
    assert torch.equal(Compiled(compute_result)(*operands), compute_result(*operands))
