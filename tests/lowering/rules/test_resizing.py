"""Resizing, and other operators whose naive lowering would be slower than eager."""

import pytest
import torch
import torch.nn.functional as F

from tests.support import check


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize(
    "settings",
    [
        {"scale_factor": 1.7},
        {"scale_factor": (0.4, 3), "recompute_scale_factor": True},
        {"size": (1, 50), "align_corners": True},
        {"size": (21, 5)},
    ],
)
def test_the_gradient_of_a_resize_uses_no_scatter(mode, settings):
    x = torch.randn(2, 3, 21, 13, requires_grad=True)
    compiled = check(lambda x: F.interpolate(x, mode=mode, **settings), x, backward=True)
    assert all(store.arg is None for kernel in compiled.kernels for store in kernel.sink.src)


def test_the_gradient_of_a_resize_with_symbolic_sizes():
    x = torch.randn(2, 3, 21, 13, requires_grad=True)
    check(lambda x: F.interpolate(x, scale_factor=1.5, mode="bilinear"), x, backward=True, dynamic=True, fallbacks=None)


@pytest.mark.parametrize("size", [(20, 31), (300, 7), (211, 400)])
def test_antialiasing_propagates_infinity_as_eager_does(size):
    x = torch.randn(1, 3, 211, 333)
    x[0, 1, 100, 200] = x[0, 2, 0, 332] = torch.inf
    check(lambda x: F.interpolate(x, size, mode="bilinear", antialias=True), x)


def test_the_gradient_of_wide_pooling():
    x = torch.randn(2, 3, 47, 61, requires_grad=True)
    check(lambda x: F.adaptive_max_pool2d(x, 5) + F.max_pool2d(x, (14, 20), (8, 10)), x, backward=True)


def test_a_scan_of_a_transposed_tensor():
    check(lambda x: x.cumsum(1), torch.randn(2, 300, 203).mT, kernels=2)


@pytest.mark.parametrize("dynamic", [False, True])
def test_rows_that_end_inside_a_vector(dynamic):
    def compute_result(x):
        return (
            x.flatten().repeat(2),
            x.flatten(1)[:, 5:] * 2,
            F.pad(x, (3, 2), "reflect"),
            F.pad(x, (0, 0, 1, 1), "reflect"),
        )

    check(compute_result, torch.randn(3, 21, 50)[..., :45], dynamic=dynamic)
