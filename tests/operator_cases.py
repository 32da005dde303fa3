"""Tables of small functions, each run against eager in one of several variants.

A hash of a case's name selects its variant, so that a suite covers all variants in the time of one.
With UOPC_TEST_VARIANTS=all, every case runs in every variant.
"""

import os
import zlib

import pytest
import torch

from tests.support import check

VARIANTS = {
    "float32": (torch.float32, False),
    "dynamic": (torch.float32, True),
    "bfloat16": (torch.bfloat16, False),
    "permuted": (torch.float32, False),
    "float64": (torch.float64, False),
    "float16": (torch.float16, False),
}
_generator = torch.Generator().manual_seed(0)


def draw_normal(*shape):
    """Return Gaussian floats that are representable in bfloat16, and whose gradient is checked."""
    return torch.randn(shape, generator=_generator).bfloat16().float().requires_grad_()


def draw_uniform(*shape):
    return (0.05 + 0.9 * torch.rand(shape, generator=_generator)).bfloat16().float().requires_grad_()


def draw_integers(limit, *shape, dtype=torch.int64, start=0):
    return torch.randint(start, limit, shape, generator=_generator).to(dtype)


def parametrize_cases(table):
    """Return a decorator that parametrises a test over `table`: `{name: (function, *arguments)}`."""
    names = list(VARIANTS)
    parameter_sets = [
        pytest.param(case, variant, id=f"{name}-{variant}")
        for name, case in table.items()
        for variant in names
        if os.environ.get("UOPC_TEST_VARIANTS") == "all" or variant == names[zlib.crc32(name.encode()) % len(names)]
    ]
    return pytest.mark.parametrize(("case", "variant"), parameter_sets)


def check_case(case, variant, **options):
    function, *arguments = case
    dtype, dynamic = VARIANTS[variant]

    def apply_variant(tensor):
        data = tensor.detach().to(dtype) if tensor.is_floating_point() else tensor
        if variant == "permuted" and data.ndim > 1:
            dim = 1 if data.ndim > 2 else 0
            data = data.movedim(dim, -1).contiguous().movedim(-1, dim)
        return data.requires_grad_(tensor.requires_grad)

    backward = any(tensor.requires_grad for tensor in arguments)
    return check(function, *map(apply_variant, arguments), backward=backward, dynamic=dynamic, **options)
