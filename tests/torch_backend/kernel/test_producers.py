"""Intermediate tensors in `uopc.kernel`, and `compute_at` from a user's schedule."""

import pytest
import torch
import torch.nn.functional as F

import uopc.kernel as uk
from tests.support import assert_same


@uk.define(out=lambda x, up, down: x.new_empty(x.shape[0], down.shape[1]))
def mlp(x, up, down, y):
    def compute_hidden(i, j):
        return uk.maximum(uk.dot(x[i, k] * up[k, j] for k in uk.range(x.shape[1])), 0)

    hidden = uk.compute([x.shape[0], up.shape[1]], compute_hidden, name="hidden")
    for i in uk.range(y.shape[0], "i"):
        for j in uk.range(y.shape[1], "j"):
            y[i, j] = uk.dot(hidden[i, k] * down[k, j] for k in uk.range(down.shape[0]))


@uk.define
def blur(x, y):
    rows = uk.compute(x.shape, lambda i, j: x.get(i, j - 1) + x[i, j] + x.get(i, j + 1), name="rows")
    for i in uk.range(y.shape[0], "i"):
        for j in uk.range(y.shape[1], "j"):
            y[i, j] = rows.get(i - 1, j) + rows[i, j] + rows.get(i + 1, j)


def tile_hidden_rows(schedule):
    return schedule.split("i", 16, "row", tail="shorten").compute_at("hidden", "i").parallel("i")


@pytest.mark.parametrize(
    "scheduler",
    [None, tile_hidden_rows, lambda s: tile_hidden_rows(s).outline(at="i")],
    ids=["default", "serial", "outlined"],
)
def test_an_mlp_with_its_hidden_layer_as_a_producer(scheduler):
    x, up, down = (torch.randint(-3, 4, shape).float() for shape in ((50, 24), (24, 70), (70, 20)))
    assert_same((mlp.scheduled(scheduler) if scheduler else mlp)(x, up, down), (x @ up).relu() @ down)


def test_a_padded_stencil_reads_a_halo_of_its_producer():
    def schedule_strips(s):
        s = s.split("i", 8, "row").compute_at("rows", "i").parallel("i")
        return s.split("rows_dim1", 8, "lane").upcast("lane")

    x = torch.randint(-3, 4, (37, 21)).float()
    assert_same(blur.scheduled(schedule_strips)(x), F.conv2d(x[None], torch.ones(1, 1, 3, 3), padding=1)[0])
    assert "f32[210]" in str(blur.scheduled(schedule_strips).explain(x))  # 10 rows.


def test_a_gpu_computes_each_producer_in_a_launch_of_its_own():
    assert len(blur.explain(torch.zeros(37, 21), target="cuda:sm_90").program.launches) == 2


def test_a_half_precision_producer_rounds_its_values():
    @uk.define
    def round_trip(x, y):
        rounded = uk.compute(x.shape, lambda i: x[i] / 3, torch.bfloat16)
        for i in uk.range(x.shape[0]):
            y[i] = rounded[i]

    x = torch.randn(9)
    assert torch.equal(round_trip(x), (x / 3).bfloat16().float())


@pytest.mark.parametrize("name", ["first", "not a name", 3])
def test_a_producer_needs_a_unique_identifier(name):
    @uk.define
    def copy_twice(x, y):
        first = uk.compute(x.shape, lambda i: x[i], name="first")
        y[0] = uk.compute(x.shape, lambda i: first[i], name=name)[0]

    with pytest.raises(uk.KernelError, match="must be an identifier that no other producer has"):
        copy_twice(torch.zeros(1))
