"""The effect of each schedule primitive on the IR, the legality checks, and serialization of schedules."""

import json

import pytest
from expecttest import assert_expected_inline

from tests.fuzz.schedules import MACHINE, Trial
from uopc.codegen import ir
from uopc.codegen.ir import monoids
from uopc.codegen.ir.dtype import FLOAT32, INT64
from uopc.codegen.loops.build import build_loop_nests
from uopc.codegen.machine import Machine
from uopc.codegen.schedule import IllegalSchedule, Schedule

X, Y, Z = (ir.buffer(name, FLOAT32) for name in "xyz")
I, J, K = ir.axis("i", 6), ir.axis("j", 8), ir.axis("k", 4)  # noqa: E741
N, T = ir.axis("n", ir.size("size", 100)), ir.axis("t", I)
ELEMENT = ir.load(X, I * 8 + J)
ROW = ir.clamp_index(ir.load(ir.buffer("rows", INT64), I * 4 + K), ir.const(5))

KERNELS = {
    "copy": [ir.store(Y, I * 8 + J, ELEMENT, (I, J))],
    "cube": [ir.store(Y, I * 32 + J * 4 + K, ELEMENT, (I, J, K))],
    "symbolic": [ir.store(Y, N, ir.load(X, N), (N,))],
    "sum": [ir.store(Y, I, *ir.reduce(monoids.SUM, [ELEMENT], [J]), (I,))],
    "triangle": [ir.store(Y, I, *ir.reduce(monoids.SUM, [ir.load(X, I * 6 + T)], [T]), (I,))],
    "triangles": [ir.store(Y, 0, *ir.reduce(monoids.SUM, [ir.load(X, I * 6 + T)], [I, T]), ())],
    "scan": [ir.store(Y, I * 8 + J, *ir.scan(monoids.SUM, [ELEMENT], [I, J]), (I, J))],
    "repeated scan": [ir.store(Y, I * 32 + J * 4 + K, *ir.scan(monoids.SUM, [ELEMENT], [I, J]), (I, J, K))],
    "scatter": [ir.store(Y, ROW * 8 + J, ELEMENT, (I, K, J))],
    "gathered sum": [ir.store(Y, I * 4 + K, *ir.reduce(monoids.SUM, [ir.load(X, ROW * 8 + J)], [J]), (I, K))],
    "in place": [ir.store(X, I * 8 + J, ELEMENT * 2, (I, J))],
}
KERNELS["two triangles"] = [*KERNELS["triangle"], ir.store(Z, I, -KERNELS["triangle"][0].values[0], (I,))]


def create_schedule(kernel, machine=None):
    return Schedule.of(ir.sink(KERNELS[kernel]), machine or Machine(max_unroll_factor=16))


ILLEGAL_STEPS = [
    ("copy", lambda s: s.split("q", 2, "a"), "there is no axis 'q'; the axes are"),
    ("copy", lambda s: s.split("i", 0, "a"), "factor must be a positive"),
    ("copy", lambda s: s.split("i", 2, "j"), "'j' is already in use"),
    ("copy", lambda s: s.split("i", 2, "a; b"), "not an identifier"),
    ("copy", lambda s: s.split("i", 4, "a", tail="exact"), "4 is not known to divide the extent of i"),
    ("copy", lambda s: s.split("i", 4, "a", tail="round"), "tail must be .*, got 'round'"),
    ("copy", lambda s: s.upcast("j").split("j", 2, "a"), "j is already vector"),
    ("triangle", lambda s: s.split("t", 2, "a", tail="clamp"), "the extent of t may be 0"),
    ("copy", lambda s: s.pad_to("i", -1), "multiple must be a positive"),
    ("copy", lambda s: s.merge("i", "i"), "two or more distinct axes"),
    ("triangles", lambda s: s.merge("i", "t"), "the extent of t must not depend on another axis"),
    ("sum", lambda s: s.merge("i", "j"), "iterates over only some of the axes i, j"),
    ("scatter", lambda s: s.merge("k", "j"), "may collide along only some"),
    ("scan", lambda s: s.merge("j", "i"), "the result depends on the order of i, j"),
    ("copy", lambda s: s.reorder("i", "i"), "expected distinct axes, got i, i"),
    ("triangle", lambda s: s.reorder("t", "i"), "the extent of t depends on i, which must stay outside"),
    ("scan", lambda s: s.reorder("j", "i"), "depends on the order of i, j"),
    ("scatter", lambda s: s.reorder("k", "i"), "depends on the order of i, k"),
    ("copy", lambda s: s.parallel("i").reorder("j", "i"), "parallel axes must stay outermost"),
    ("repeated scan", lambda s: build_loop_nests(s.reorder("i", "k", "j")), "loop k would repeat steps of the scan"),
    ("copy", lambda s: s.upcast("j", "thread"), "must be 'vector' or 'unroll'"),
    ("copy", lambda s: s.upcast("i"), "6, not a power of two: pad it first"),
    ("symbolic", lambda s: s.upcast("n", "unroll"), "not a constant: split it first"),
    ("cube", lambda s: s.upcast("j").upcast("k"), "two vector axes"),
    ("copy", lambda s: s.upcast("i", "unroll").upcast("j", "unroll"), "unroll factor of 48 needs too many registers"),
    ("copy", lambda s: s.bind("j", threads=32), "only a Triton target takes the threads argument"),
    ("copy", lambda s: s.prefetch("z", "i", ["j"]), "'z' must be accessed exactly once, got 0 accesses"),
    ("copy", lambda s: s.tensorize("dot8"), "instruction must be one of .*, got 'dot8'"),
    ("copy", lambda s: s.bind("j"), "8 threads; the limit is 0"),
    ("scatter", lambda s: s.upcast("k"), "two points of k may write the same element"),
    ("scatter", lambda s: s.parallel("i"), "two points of i may write the same element"),
    ("sum", lambda s: s.parallel("j"), "j is a reduction or scan axis: use rfactor"),
    ("triangle", lambda s: s.parallel("t"), "must not depend on another axis, but depends on i"),
    ("sum", lambda s: s.rfactor("i"), "nothing is reduced or scanned over i"),
    ("scan", lambda s: s.rfactor("i", "j", partials="p"), "partials needs exactly one axis, got 2"),
    ("scan", lambda s: s.rfactor("j", partials="p"), "the order of a scan of sum would change"),
    ("triangles", lambda s: s.rfactor("t"), "depends on another reduction axis"),
    ("triangle", lambda s: s.rfactor("t", partials="p"), "must not depend on another axis, but depends on i"),
    ("sum", lambda s: s.upcast("j").rfactor("j", partials="p"), "stored along a loop, and j is vector"),
    ("sum", lambda s: s.rfactor("j", partials="p").stage("x", "i").parallel("j"), "must be outside every loop"),
    ("copy", lambda s: s.stage("y", None), "value 'y' must be the number of a computed value"),
    ("copy", lambda s: s.stage("x", "i", ["i"]), "layout may name only j, got i"),
    ("copy", lambda s: (s := s.pad_to("i", 4)).stage(s.nodes.index(s.sink.src[0].mask), None), "the mask of a tail"),
    ("copy", lambda s: s.prefetch("x", "i", ["j"]), "the innermost loop, j, must be a reduction axis"),
    ("gathered sum", lambda s: s.prefetch("x", "i", ["j"]), "cannot be read past the end of i"),
    ("copy", lambda s: s.fork("x", "b"), "'x' is not stored"),
    ("in place", lambda s: s.fork("x", "b"), "buffer 'x' is updated in place"),
    ("two triangles", lambda s: s.fork("y", "b"), "the extent of t depends on an axis that this step would duplicate"),
    ("copy", lambda s: s.replay([("axis", ["i"], {})]), "there is no primitive 'axis'"),
]


@pytest.mark.parametrize(("kernel", "steps", "reason"), ILLEGAL_STEPS, ids=[case[2] for case in ILLEGAL_STEPS])
def test_illegal_step_raises_with_its_reason(kernel, steps, reason):
    with pytest.raises(IllegalSchedule, match=reason):
        steps(create_schedule(kernel))


def test_error_message_names_the_step():
    with pytest.raises(IllegalSchedule, match=r"^split\('i', 4, 'a', tail='exact'\): "):
        create_schedule("copy").split("j", 4, "b", tail="exact").split("i", 4, "a", tail="exact")


def test_scatter_is_parallelizable_with_atomics():
    schedule = (
        create_schedule("scatter", Machine(max_block_threads=32, has_atomics=True)).bind("k").bind("j").parallel("i")
    )
    assert schedule.kinds == {"i": "parallel", "j": "thread", "k": "thread"}


def test_schedules_round_trip_through_json():
    used_primitives = set()
    for seed in range(150):
        trial = Trial.draw_from_seed(seed, heuristic_probability=0)
        start = Schedule.of(trial.build_case().sink, MACHINE)
        schedule = start.replay(trial.steps)
        replayed = start.replay(json.loads(json.dumps(schedule.steps)))
        assert (replayed.sink, replayed.order, replayed.kinds) == (schedule.sink, schedule.order, schedule.kinds)
        used_primitives.update(step.name for step in schedule.steps)
    assert used_primitives >= {
        "split",
        "pad_to",
        "merge",
        "reorder",
        "tile",
        "upcast",
        "parallel",
        "rfactor",
        "stage",
        "fork",
    }


def test_split_masks_the_tail():
    assert_expected_inline(
        ir.format_ir(create_schedule("copy").split("i", 4, "a", tail="mask").sink),
        """\
axes a < 4, j < 8, i < 2
%12: f32 = x[32*i + 8*a + j] if inside(4*i + a, 6)
y[32*i + 8*a + j] = %12 for i, a, j if inside(4*i + a, 6)""",
    )


def test_split_clamps_the_tail():
    assert_expected_inline(
        ir.format_ir(create_schedule("copy").split("i", 4, "a", tail="clamp").sink),
        """\
axes j < 8, a < 4, i < 2
%15: f32 = x[8*min(4*i + a, 5) + j]
y[8*min(4*i + a, 5) + j] = %15 for i, a, j if inside(4*i + a, 6)""",
    )


def test_merge_cancels_its_divisions():
    assert_expected_inline(
        ir.format_ir(create_schedule("copy").merge("i", "j").sink),
        """\
axes i < 48
%5: f32 = x[i]
y[i] = %5 for i""",
    )


def test_rfactor_stores_partial_sums():
    schedule = create_schedule("sum").split("j", 4, "a").rfactor("j", partials="p").parallel("j")
    assert_expected_inline(
        f"{schedule}\n\n{ir.format_ir(schedule.sink)}",
        """\
split('j', 4, 'a')
rfactor('j', partials='p')
parallel('j')

axes i < 6, j < 2, a < 4, p < 2
%12: f32 = x[8*i + 4*j + a]
%13 = reduce sum(%12) for a
%14: f32 = %13.0
%15: f32 = stage(12)[6*j + i] = %14 for j, i
%18: f32 = %15[6*p + i]
%19 = reduce sum(%18) for p
%20: f32 = %19.0
y[i] = %20 for i""",
    )


def test_stage_packs_a_transposed_copy():
    assert_expected_inline(
        ir.format_ir(create_schedule("cube").stage("x", None, ["j", "i"], fresh="p").sink),
        """\
axes k < 4, j < 8, i < 6, jp < 8, ip < 6
%15: f32 = x[8*ip + jp]
%16: f32 = stage(48)[6*jp + ip] = %15 for jp, ip
%18: f32 = %16[6*j + i]
y[32*i + 4*j + k] = %18 for i, j, k""",
    )


def test_vectorized_triangular_loop_runs_to_the_maximum_extent():
    assert_expected_inline(
        ir.format_ir(create_schedule("triangle").split("i", 2, "a").upcast("a").sink),
        """\
axes i < 3, a < 2, t < 2*i + 1
%12: f32 = x[12*i + 6*a + t] if inside(t, 2*i + a)
%13 = reduce sum(%12) for t if inside(t, 2*i + a)
%14: f32 = %13.0
y[2*i + a] = %14 for i, a""",
    )
