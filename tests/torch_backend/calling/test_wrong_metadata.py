"""Operators whose real outputs differ from their fake implementations'. Kernels must not read out of bounds."""

import pytest
import torch

pytestmark = pytest.mark.quick


@torch.library.custom_op("uopc_test::misdescribed", mutates_args=())
def return_wrong_metadata(x: torch.Tensor, length: int, half: bool) -> torch.Tensor:
    return x[:length].to(torch.bfloat16 if half else x.dtype, copy=True)


return_wrong_metadata.register_fake(lambda x, length, half: torch.empty_like(x))


def compile_caller(length, half):
    torch.compiler.reset()
    return torch.compile(lambda x: return_wrong_metadata(x, length, half) * 2, backend="uopc", fullgraph=True)


def test_a_shape_mismatch_raises():
    with pytest.raises(RuntimeError, match=r"traced with the shape \[67\] has the shape \[3\]"):
        compile_caller(3, False)(torch.ones(67))


def test_a_dtype_mismatch_is_converted():
    assert compile_caller(67, True)(torch.arange(67.0)).tolist() == list(range(0, 134, 2))
