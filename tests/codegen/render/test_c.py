"""The generated C source: determinism, statement order, and snapshots."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest
from expecttest import assert_expected_inline

from tests.support import run_kernel
from uopc.codegen import ir
from uopc.codegen.ir import monoids
from uopc.codegen.ir.dtype import FLOAT32
from uopc.codegen.pipeline import generate_program
from uopc.codegen.schedule import Schedule, Variant
from uopc.codegen.targets.cpu import CpuTarget

pytestmark = pytest.mark.quick

AVX2 = CpuTarget("avx2", threads=2)
W, X, Y, Z = (ir.buffer(name, FLOAT32) for name in "wxyz")


def generate_function_body(schedule):
    """Return the source of the first function for `schedule`, after the unpacking of its parameters."""
    source = generate_program(schedule.sink, "k", AVX2, [Variant(schedule)]).source
    return source.partition("int error_bits = 0;\n")[2].partition("  return error_bits;")[0]


HASH_SOURCES_SCRIPT = """
import hashlib, random, sys
from tests.fuzz.schedules import *
from uopc.codegen.targets.cpu import CpuTarget

seeds, sources = list(range(60)), {}
random.Random(sys.argv[1]).shuffle(seeds)  # Changes the creation order and the addresses of the nodes.
for seed in seeds:
    trial = Trial.draw_from_seed(seed, heuristic_probability=0.5)
    sink = trial.build_case().sink
    variants = trial.steps and [Variant(Schedule.of(sink, MACHINE).replay(trial.steps))]
    sources[seed] = generate_program(sink, "k", CpuTarget("avx512", 2), variants).source
for seed in sorted(sources):
    print(seed, hashlib.sha256(sources[seed].encode()).hexdigest())
"""


def test_source_is_independent_of_hash_seed(pytestconfig):
    def compute_digests(seed):
        command, environment = [sys.executable, "-c", HASH_SOURCES_SCRIPT, seed], {**os.environ, "PYTHONHASHSEED": seed}
        return subprocess.check_output(command, env=environment, cwd=pytestconfig.rootpath, text=True).splitlines()

    first = compute_digests("1")
    assert len(first) == 60
    assert compute_digests("2") == first


def test_source_is_independent_of_graph_construction_order():
    i, j = ir.axis("i", 5), ir.axis("j", 24)

    def render_kernel(index, order):
        value = ir.load(X, index) + ir.load(W, j)
        stores = [ir.store(Y, index, value, (i, j)), ir.store(Z, index, -value, (i, j))]
        return generate_function_body(Schedule.of(ir.sink(stores[::order])).split("j", 8, "lane").upcast("lane"))

    assert render_kernel(i * 24 + j, 1) == render_kernel((j + 3) + (i * 48 + 1) // 2 - 3, -1)


def test_loads_come_first_sorted_by_buffer_and_address():
    i = ir.axis("i", 100)
    value = (ir.load(X, i + 2) * ir.load(W, i + 1) + ir.load(X, i)) * ir.load(W, i) - ir.load(X, i + 1)
    lines = re.findall(r"f32 v\d+ = (.*);", generate_function_body(Schedule.of(ir.sink([ir.store(Y, i, value, (i,))]))))
    assert lines[:5] == ["w[i]", "w[i + 1]", "x[i]", "x[i + 1]", "x[i + 2]"]
    assert not any("[" in line for line in lines[5:])


def test_row_sum_with_peeled_tail_source():
    i, r = ir.axis("i", 3), ir.axis("r", 21)
    sink = ir.sink([ir.store(Y, i, *ir.reduce(monoids.SUM, [ir.load(X, i * 21 + r)], [r]), (i,))])
    assert_expected_inline(
        generate_function_body(Schedule.of(sink).split("r", 4, "lane").upcast("lane").parallel("i")),
        """\
  for (i64 task = begin; task < end; previous = task++) {
    const i64 i = task;
    f32x4 sum0 = SPLAT(f32x4, 0.0f);
    for (i64 r = 0; r < 5; r++) {
      f32x4 v0 = *(const f32x4 *)(x + (i * 21 + r * 4));
      f32x4 v1 = sum0;
      f32x4 v2 = v1 + v0;
      sum0 = v2;
    }
    i32x4 v3 = CONVERT((((i32x4){0, 1, 2, 3}) + 20) < SPLAT(i32x4, 21), i32x4);
    f32x4 v4 = LOAD(f32x4, x + (i * 21 + 20), v3);
    f32x4 v5 = sum0;
    f32x4 v6 = v5 + v4;
    f32x4 v7 = SELECT(f32x4, v3, v6, v5);
    sum0 = v7;
    f32x4 v8 = SHUFFLE(sum0, sum0, 2, 3, 0, 1);
    f32x4 v9 = sum0 + v8;
    f32x4 v10 = SHUFFLE(v9, v9, 1, 0, 3, 2);
    f32x4 v11 = v9 + v10;
    f32 v12 = v11[0];
    y[i] = v12;
  }
""",
    )


def test_register_tile_source():
    i, j, k = ir.axis("i", 2), ir.axis("j", 8), ir.axis("k", ir.size("n", 64))
    (product,) = ir.reduce(monoids.DOT, [ir.load(W, k * 2 + i) * ir.load(X, k * 8 + j)], [k])
    sink = ir.sink([ir.store(Y, i * 8 + j, product, (i, j))])
    assert_expected_inline(
        generate_function_body(Schedule.of(sink).upcast("i", "unroll").upcast("j")),
        """\
  f32x8 dot0_0 = SPLAT(f32x8, 0.0f);
  f32x8 dot0_1 = SPLAT(f32x8, 0.0f);
  for (i64 k = 0; k < n; k++) {
    f32x8 v0 = *(const f32x8 *)(x + (k * 8));
    f32 v1 = w[k * 2];
    f32x8 v2 = dot0_0;
    f32 v3 = w[k * 2 + 1];
    f32x8 v4 = dot0_1;
    f32x8 v5 = FMA(f32x8, __builtin_fmaf, SPLAT(f32x8, v1), v0, v2);
    f32x8 v6 = FMA(f32x8, __builtin_fmaf, SPLAT(f32x8, v3), v0, v4);
    dot0_0 = v5;
    dot0_1 = v6;
  }
  *(f32x8 *)(y) = dot0_0;
  *(f32x8 *)(y + 8) = dot0_1;
""",
    )


@pytest.mark.parametrize(
    "apply_schedule",
    [
        lambda s: s.split("r", 4, "a").upcast("a"),
        lambda s: s.split("i", 4, "a").upcast("a"),
        lambda s: s.pad_to("r", 3).split("r", 3, "a", tail="exact").upcast("a", "unroll"),
        lambda s: s.pad_to("i", 8).split("i", 2, "a", tail="mask").upcast("a", "unroll").parallel("i"),
    ],
)
def test_triangular_sum_matches_numpy(apply_schedule):
    i = ir.axis("i", 13)
    r = ir.axis("r", i + 1)
    sink = ir.sink([ir.store(Y, i, *ir.reduce(monoids.SUM, [ir.load(X, i * 13 + r)], [r]), (i,))])
    x, y = np.arange(169, dtype=np.float32), np.zeros(13, np.float32)
    run_kernel(sink, {"x": x, "y": y}, schedule=apply_schedule(Schedule.of(sink)))
    np.testing.assert_array_equal(y, np.tril(x.reshape(13, 13)).sum(1))


def test_default_softmax_schedule():
    i, r = ir.axis("i", 64), ir.axis("r", 1000)
    x = ir.load(X, i * 1000 + r)
    weight = (x - ir.reduce(monoids.MAX, [x], [r])[0]).math("exp")
    sink = ir.sink([ir.store(Y, i * 1000 + r, weight / ir.reduce(monoids.SUM, [weight], [r])[0], (i, r))])
    assert_expected_inline(
        generate_program(sink, "k", AVX2).schedule,
        """\
reorder('i', 'r')
split('r', 32, 'copy')
split('copy', 8, 'lane')
upcast('lane')
upcast('copy', 'unroll')
rfactor('copy')
stage('%12', 'i', [])
parallel('i')""",
    )


def test_default_transpose_schedule():
    i, j = ir.axis("i", 500), ir.axis("j", 300)
    sink = ir.sink([ir.store(Y, i * 300 + j, ir.load(X, j * 500 + i), (i, j))])
    assert_expected_inline(
        generate_program(sink, "k", AVX2).schedule,
        """\
reorder('i', 'j')
reorder('i', 'j')
tile(['i', 'j'], [8, 8], ['row', 'lane'], tail='peel')
upcast('row', 'unroll')
upcast('lane')
parallel('i')""",
    )
