"""Attention with `compute_at`: its matrices are blocks in Triton, and arrays of one tile in C."""

import contextlib
import marshal
import random
import re

import pytest
import torch

import uopc.kernel as uk
from tests.fuzz import producers, schedules
from uopc.codegen import ir
from uopc.codegen.ir.verify import verify_graph
from uopc.codegen.schedule import IllegalSchedule, Schedule
from uopc.codegen.targets.triton import TritonTarget
from uopc.codegen.toolchain import triton as toolchain

TILE = 16
SIZES = [(37, 50, 24), (21, 8, 16)]  # Queries, keys and features.
needs_triton = pytest.mark.skipif(not toolchain.is_installed(), reason="needs Triton")
renderers = pytest.mark.parametrize("renderer", ["native", pytest.param("triton", marks=needs_triton)])


@pytest.fixture(autouse=True)
def triton_interpreter(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")


def multiply_rows(x, y, b, i, j):
    return uk.dot(x[b, i, h] * y[b, j, h] for h in uk.range(x.shape[2], "h"))


def compute_forward(q, k, v, out):
    (batch_size, query_count, head_size), key_count = q.shape, k.shape[1]
    s = uk.compute((batch_size, query_count, key_count), lambda b, i, j: multiply_rows(q, k, b, i, j), name="s")
    for b in uk.range(batch_size, "b"):
        for i in uk.range(query_count, "i"):
            row_max = uk.max(s[b, i, j] for j in uk.range(key_count, "j"))
            row_sum = uk.sum(uk.exp(s[b, i, j] - row_max) for j in uk.range(key_count, "j"))
            for d in uk.range(head_size, "d"):
                total = uk.dot(uk.exp(s[b, i, j] - row_max) * v[b, j, d] for j in uk.range(key_count, "j"))
                out[b, i, d] = total / row_sum


def compute_backward(q, k, v, grad, lse, delta, dq, dk, dv):
    (batch_size, query_count, head_size), key_count = q.shape, k.shape[1]

    def declare_matrices(p_name, ds_name):
        shape, dtype = (batch_size, query_count, key_count), q.dtype
        p = uk.compute(shape, lambda b, i, j: uk.exp(multiply_rows(q, k, b, i, j) - lse[b, i]), dtype, p_name)
        ds = uk.compute(
            shape, lambda b, i, j: p[b, i, j] * (multiply_rows(grad, v, b, i, j) - delta[b, i]), dtype, ds_name
        )
        return p, ds

    p, ds = declare_matrices("p", "ds")
    _, ds_again = declare_matrices("p2", "ds2")  # dQ sums over the other axis, so its loop nest recomputes them.
    for b in uk.range(batch_size, "b"):
        for d in uk.range(head_size, "d"):
            for j in uk.range(key_count, "j"):
                dk[b, j, d] = uk.dot(ds[b, i, j] * q[b, i, d] for i in uk.range(query_count, "i"))
                dv[b, j, d] = uk.dot(p[b, i, j] * grad[b, i, d] for i in uk.range(query_count, "i"))
            for m in uk.range(query_count, "m"):
                dq[b, m, d] = uk.dot(ds_again[b, m, n] * k[b, n, d] for n in uk.range(key_count, "n"))


def is_triton(schedule):
    return schedule.machine.has_block_tensors


def bind_blocks(schedule, *tile_axes):
    """On Triton, bind `tile_axes` and each axis over features."""
    if is_triton(schedule):
        schedule = schedule.pad_to("d", TILE).bind("d", threads=128)
        for name in (*tile_axes, *(name for name in schedule.axes if name.endswith("_h"))):
            schedule = schedule.pad_to(name, TILE).bind(name, threads=1)
    return schedule


def schedule_forward(schedule):
    schedule = schedule.split("i", TILE, "query", "mask").online_softmax("j", TILE, "key")
    schedule = schedule.reorder("b", "i", "j", "query", "d", "key").compute_at("s", "j").rfactor("j")
    return bind_blocks(schedule, "query", "key").parallel("b", "i")


def schedule_backward(schedule):
    for name in "jimn":
        schedule = schedule.split(name, TILE, f"{name}_inner", "peel" if is_triton(schedule) else "shorten")
    tile_axes = [f"{name}_inner" for name in "jimn"]
    schedule = schedule.reorder("b", *"jimn", *tile_axes, "d").rfactor("i").rfactor("n")
    schedule = schedule.compute_at("ds", "i").compute_at("p", "i").compute_at("ds2", "n").compute_at("p2", "n")
    return bind_blocks(schedule, *tile_axes).parallel("b", "j", "m")


def define_forward(renderer):
    return uk.define(compute_forward, options={"renderer": renderer}).scheduled(schedule_forward)


def define_backward(renderer):
    kernel = uk.define(compute_backward, out=lambda q, k, v, *_: (q, k, v), options={"renderer": renderer})
    return kernel.scheduled(schedule_backward)


def make_inputs(query_count, key_count, head_size, dtype=torch.float32):
    """Return the arguments of `compute_backward`, and eager's output and gradients in float64."""
    generator = torch.Generator().manual_seed(0)
    q, k, v, grad = (
        (torch.randn(2, count, head_size, generator=generator) / 2).to(dtype)
        for count in (query_count, key_count, key_count, query_count)
    )
    leaves = [tensor.double().requires_grad_() for tensor in (q, k, v)]
    scores = leaves[0] @ leaves[1].mT
    out = scores.softmax(-1) @ leaves[2]
    gradients = torch.autograd.grad(out, leaves, grad.double())
    lse, delta = scores.detach().logsumexp(-1).float(), (out.detach() * grad).sum(-1).float()
    return (q, k, v, grad, lse, delta), out.detach(), gradients


@renderers
@pytest.mark.parametrize("sizes", SIZES)
def test_forward_matches_eager(renderer, sizes):
    inputs, expected, _ = make_inputs(*sizes)
    torch.testing.assert_close(define_forward(renderer)(*inputs[:3]), expected.float())


@renderers
@pytest.mark.parametrize("sizes", SIZES)
def test_backward_matches_eager(renderer, sizes):
    inputs, _, expected = make_inputs(*sizes)
    torch.testing.assert_close(define_backward(renderer)(*inputs), tuple(gradient.float() for gradient in expected))


@needs_triton
def test_bfloat16_backward_matches_eager():
    inputs, _, expected = make_inputs(*SIZES[0], torch.bfloat16)
    for gradient, expected_gradient in zip(define_backward("triton")(*inputs), expected, strict=True):
        torch.testing.assert_close(gradient.double(), expected_gradient, atol=4e-3, rtol=1.6e-2)


@pytest.mark.parametrize(
    ("define_kernel", "input_count", "stage_count"), [(define_forward, 3, 1), (define_backward, 6, 4)]
)
def test_c_stores_only_one_tile_of_each_matrix(define_kernel, input_count, stage_count):
    listing = define_kernel("native").explain(*make_inputs(*SIZES[0])[0][:input_count])
    assert re.findall(r"memory stage\d+: f32\[(\d+)\]", str(listing)) == [str(TILE * TILE)] * stage_count
    assert not listing.program.temporaries


@needs_triton
@pytest.mark.parametrize(
    ("define_kernel", "input_count", "dot_counts"), [(define_forward, 3, [2]), (define_backward, 6, [3, 4])]
)
def test_triton_compiles_one_dot_for_each_matmul(define_kernel, input_count, dot_counts):
    inputs, _, _ = make_inputs(48, 64, 32, torch.bfloat16)
    listing = define_kernel("triton").explain(*inputs[:input_count], target="triton:sm_90")
    _, *functions = listing.source.split("def uopc_")
    assert [function.count("tl.dot(") for function in functions] == dot_counts
    assert not listing.program.temporaries and "atomic" not in listing.source
    cubins = marshal.loads(listing.target.compile(listing.program))
    assert {launch.symbol: launch.threads for launch in listing.program.launches} == dict.fromkeys(cubins, 128)


@pytest.mark.parametrize(
    ("scheduler", "message"),
    [
        (lambda s: s.compute_at("p", "i"), "p must be a block, but it is loaded at different indices"),
        (lambda s: s.split("i", 8, "row").compute_at("ds", "j"), "spans the inner loops i, row"),
        (lambda s: s.split("i", 8, "row", "shorten").compute_at("ds", "i"), "expected at most one, of constant extent"),
        (lambda s: s.upcast("ds_dim0", "unroll").compute_at("ds", "i"), "its loops ds_dim0 are not serial"),
        (lambda s: s.parallel("b"), "apply compute_at to each producer"),
    ],
)
def test_producer_that_is_not_a_block_raises(scheduler, message):
    with pytest.raises(IllegalSchedule, match=message):
        define_backward("native").scheduled(scheduler).explain(*make_inputs(*SIZES[0])[0], target="triton")


def check_random_pipeline(seed):
    """Compare a pipeline whose producers are forwarded with the unscheduled one. Return how many were forwarded."""
    case, rng = producers.PipelineTrial("pipeline", seed, None).build_case(), random.Random(seed)
    schedule = Schedule.of(case.sink, TritonTarget("sm_90").machine)
    for name in rng.sample("bij", rng.randrange(4)):
        with contextlib.suppress(IllegalSchedule):
            schedule = schedule.split(name, rng.choice((2, 4, 16)), f"{name}_inner", rng.choice(schedules.TAILS))
    for stage in reversed(ir.find_nodes(case.sink, ir.Op.STAGE)):
        with contextlib.suppress(IllegalSchedule):
            schedule = schedule.compute_at(stage.arg, rng.choice(list(schedule.axes)))
    verify_graph(schedule.sink)
    schedules.assert_equal(case, *(schedules.interpret_case(case, sink) for sink in (schedule.sink, case.sink)))
    return sum(step.name == "compute_at" for step in schedule.steps)


def test_forwarded_producers_match_the_interpreter():
    assert sum(map(check_random_pipeline, range(100))) >= 20
