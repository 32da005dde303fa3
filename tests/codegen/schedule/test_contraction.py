"""The contraction scheduler, against the interpreter: one chain in both scopes, and the limits of a register tile."""

import numpy as np
import pytest

from uopc.codegen import ir
from uopc.codegen.analysis.contraction import Contraction
from uopc.codegen.analysis.kernel import KernelAnalysis
from uopc.codegen.ir import monoids
from uopc.codegen.ir.dtype import FLOAT32, INT8
from uopc.codegen.ir.interpret import interpret_kernel
from uopc.codegen.machine import CacheSizes
from uopc.codegen.schedule import IllegalSchedule, Schedule
from uopc.codegen.schedule.cpu.selection import _apply_tiling
from uopc.codegen.schedule.cpu.tilings import generate_tilings
from uopc.codegen.schedule.tuning import ScheduleOptions
from uopc.codegen.targets.cpu import CpuTarget
from uopc.codegen.targets.triton import TritonTarget

QUERY_COUNT, KEY_COUNT, HEAD_SIZE, FEATURE_COUNT = 21, 250, 5, 7


def build_attention():
    query, key = ir.axis("q", QUERY_COUNT), ir.axis("k", KEY_COUNT)
    head, feature = ir.axis("h", HEAD_SIZE), ir.axis("f", FEATURE_COUNT)

    def load_element(name, row, column):
        return ir.load(ir.buffer(name, FLOAT32), row * column.extent + column)

    (score,) = ir.reduce(monoids.DOT, [load_element("queries", query, head) * load_element("keys", key, head)], [head])
    weight = (score - ir.reduce(monoids.MAX, [score], [key])[0]).math("exp")
    (total,) = ir.reduce(monoids.SUM, [weight], [key])
    (result,) = ir.reduce(monoids.DOT, [load_element("values", key, feature) * (weight / total)], [key])
    return ir.sink([ir.store(ir.buffer("out", FLOAT32), query * FEATURE_COUNT + feature, result, [query, feature])])


def test_attention_is_a_chain_that_shares_the_query_axis():
    chain = Contraction.from_kernel(KernelAnalysis(build_attention()))
    axis_names = [
        [axis.arg for axes in (*(side.axes for side in link.operand_groups), link.k) for axis in axes]
        for link in (*chain.producers, chain)
    ]
    assert axis_names == [["q", "k", "h"], ["q", "f", "k"]]


@pytest.mark.parametrize(
    ("target", "instruction"),
    [(CpuTarget("avx2", caches=CacheSizes(l2_bytes=16 << 10)), "fma"), (TritonTarget("sm_90"), "dot_tile_f32")],
    ids=["cpu", "triton"],
)
def test_scheduled_chain_replays_and_matches_numpy(target, instruction):
    rng = np.random.default_rng(0)
    shapes = (QUERY_COUNT, HEAD_SIZE), (KEY_COUNT, HEAD_SIZE), (KEY_COUNT, FEATURE_COUNT)
    queries, keys, values = (rng.standard_normal(shape, np.float32) for shape in shapes)
    output = np.zeros((QUERY_COUNT, FEATURE_COUNT), np.float32)
    (variant,) = target.schedules(kernel := build_attention())
    schedule = variant.schedule

    assert "online_softmax(" in str(schedule)
    assert f"tensorize('{instruction}')" in str(schedule)
    assert Schedule.of(kernel, target.machine).replay(schedule.steps).sink is schedule.sink
    buffers = {"queries": queries, "keys": keys, "values": values, "out": output}
    interpret_kernel(schedule.sink, {name: array.reshape(-1) for name, array in buffers.items()})
    weights = np.exp(queries.astype(np.float64) @ keys.T)
    np.testing.assert_allclose(output, weights @ values / weights.sum(1, keepdims=True), rtol=1e-5, atol=1e-6)


def test_approximate_online_softmax_requires_a_triton_target():
    with pytest.raises(IllegalSchedule, match="a Triton target"):
        Schedule.of(build_attention()).online_softmax("k", 16, "key", approximate=True)


def test_largest_tile_along_k_stays_within_the_unroll_limit():
    """A cache line of int8 weights fills 16 NEON vectors, which is too many to unroll in a tile of 21 accumulators."""
    row, column, k = ir.axis("i", 3), ir.axis("j", 2048), ir.axis("k", 1024)
    weight = ir.load(ir.buffer("w", INT8), column * 1024 + k).cast(FLOAT32)
    (result,) = ir.reduce(monoids.DOT, [ir.load(ir.buffer("x", FLOAT32), row * 1024 + k) * weight], [k])
    kernel = ir.sink([ir.store(ir.buffer("out", FLOAT32), row * 2048 + column, result, [row, column])])
    tilings = generate_tilings(Schedule.of(kernel, CpuTarget("neon").machine), ScheduleOptions())
    tiling = max((tiling for tiling in tilings if tiling.has_row_streams), key=lambda tiling: np.prod(tiling.tile))
    assert np.prod(tiling.tile) * 16 > tiling.base_schedule.machine.max_unroll_factor
    assert "upcast('k_lane')" in str(_apply_tiling(tiling, ScheduleOptions()))
