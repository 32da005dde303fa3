"""Pooling and upsampling."""

import pytest
import torch
import torch.nn.functional as F

from tests.operator_cases import check_case, draw_normal, parametrize_cases
from tests.support import check

IMAGES, VOLUMES = draw_normal(2, 3, 10, 37), draw_normal(1, 2, 5, 6, 19)

TABLE = {
    "max pool": (lambda x: F.max_pool2d(x, 3, 2, 1), IMAGES),
    "dilated max pool": (lambda x: F.max_pool2d(x.round() + x - x, (2, 3), (3, 2), 1, 2, True, True), IMAGES),
    "max pool of lines": (lambda x: F.max_pool1d(x[0], 2, ceil_mode=True), IMAGES),
    "max pool of volumes": (lambda x: F.max_pool3d(x, 2), VOLUMES),
    "adaptive max pool": (lambda x: F.adaptive_max_pool2d(x, (4, 7), return_indices=True), IMAGES),
    "unpool": (
        lambda x: F.max_unpool2d(*F.max_pool2d(x.contiguous(), 2, return_indices=True), 2, 2, 0, (10, 37)),
        IMAGES,
    ),
    "average pool": (lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True), IMAGES),
    "average without padding": (lambda x: F.avg_pool2d(x, (4, 5), 1, 2, count_include_pad=False), IMAGES),
    "average of volumes": (lambda x: F.avg_pool3d(x.float(), 2, 3, ceil_mode=True, divisor_override=5), VOLUMES),
    "adaptive average": (
        lambda x: (F.adaptive_avg_pool2d(x, (13, 5)), F.adaptive_avg_pool2d(x.contiguous(), 1)),
        IMAGES,
    ),
    "nearest": (lambda x: F.interpolate(x, scale_factor=2), IMAGES),
    "nearest to a size": (lambda x: F.interpolate(x, (7, 50), mode="nearest-exact"), IMAGES),
    "bilinear": (lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"), IMAGES),
    "bilinear to corners": (lambda x: F.interpolate(x, (13, 20), mode="bilinear", align_corners=True), IMAGES),
}


@parametrize_cases(TABLE)
def test_matches_eager(case, variant):
    check_case(case, variant)


def test_upsampling_by_integer_factors():
    def upsample_images(x):
        modes = [("nearest", 3), ("nearest-exact", 2), ("bilinear", 2), ("bilinear", (1, 3)), ("bicubic", 2)]
        return [F.interpolate(x, scale_factor=factor, mode=mode) for mode, factor in modes]

    check(upsample_images, IMAGES.detach())


def test_the_backward_of_upsampling_by_integer_factors_is_a_gather():
    def upsample_images(x):
        return F.interpolate(x, scale_factor=3), F.interpolate(x, scale_factor=2, mode="bilinear")

    compiled = check(upsample_images, IMAGES, backward=True)
    assert all(store.arg is None for kernel in compiled.kernels for store in kernel.sink.src)


@pytest.mark.quick
def test_max_pool_indices_select_the_last_nan_and_the_first_tie():
    x = IMAGES.detach().round()
    x[x == 1], x[0, 0] = torch.nan, -torch.inf
    check(lambda x: F.max_pool2d(x, 3, 2, 1, return_indices=True), x)
