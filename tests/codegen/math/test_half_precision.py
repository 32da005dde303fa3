"""Half-precision conversions in integer arithmetic, against torch's."""

import numpy as np
import pytest
import torch

from uopc.codegen import ir
from uopc.codegen.ir import Op
from uopc.codegen.ir.dtype import BFLOAT16, FLOAT16, FLOAT32, UINT16
from uopc.codegen.ir.interpret import evaluate_expression
from uopc.codegen.ir.verify import verify_graph
from uopc.codegen.math import expand_half_casts

TORCH_DTYPES = {FLOAT16: torch.float16, BFLOAT16: torch.bfloat16}
ALL_BIT_PATTERNS = np.arange(1 << 16, dtype=np.uint16)
pytestmark = pytest.mark.parametrize("half_dtype", TORCH_DTYPES, ids=repr)


def widen_to_float32(bits, half_dtype):
    return torch.from_numpy(bits).view(TORCH_DTYPES[half_dtype]).float().numpy()


def make_float32_boundaries():
    """Return each rounding boundary of both dtypes, its neighbours, and NaNs whose payload would carry or vanish."""
    return (np.arange(1 << 20, dtype=np.uint32)[:, None] << 12 | np.uint32([0, 1, 0xFFF])).ravel().view(np.float32)


def expand_and_run(build, dtype, values):
    graph = ir.rewrite_graph(build(ir.load(ir.buffer("x", dtype), ir.axis("i", len(values)))), expand_half_casts(False))
    verify_graph(graph)
    assert not any(cast.dtype.is_half or cast.src[0].dtype.is_half for cast in ir.find_nodes(graph, Op.CAST))
    return graph, evaluate_expression(graph, {"x": values})


def assert_same_bits(result, expected):
    is_nan = np.isnan(expected)
    assert np.array_equal(np.isnan(result), is_nan)
    assert np.array_equal(result[~is_nan].view(np.uint32), expected[~is_nan].view(np.uint32))


def test_widening_matches_torch(half_dtype):
    _, result = expand_and_run(lambda x: x.bitcast(half_dtype).cast(FLOAT32), UINT16, ALL_BIT_PATTERNS)
    assert_same_bits(result, widen_to_float32(ALL_BIT_PATTERNS, half_dtype))


def test_narrowing_matches_torch(half_dtype):
    _, bits = expand_and_run(lambda x: x.cast(half_dtype).bitcast(UINT16), FLOAT32, make_float32_boundaries())
    assert_same_bits(
        widen_to_float32(bits, half_dtype),
        torch.from_numpy(make_float32_boundaries()).to(TORCH_DTYPES[half_dtype]).float().numpy(),
    )


def test_round_trip_stays_in_32_bit_lanes(half_dtype):
    graph, result = expand_and_run(lambda x: x.cast(half_dtype).cast(FLOAT32), FLOAT32, make_float32_boundaries())
    assert_same_bits(result, torch.from_numpy(make_float32_boundaries()).to(TORCH_DTYPES[half_dtype]).float().numpy())
    assert all(node.dtype.bits != 16 for node in ir.toposort(graph))


def test_native_casts_are_not_expanded(half_dtype):
    graph = ir.load(ir.buffer("x", FLOAT32), 0).cast(half_dtype).cast(FLOAT32)
    assert ir.rewrite_graph(graph, expand_half_casts(half_dtype is FLOAT16, half_dtype is BFLOAT16)) is graph
