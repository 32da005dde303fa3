"""Tiled fusion of producer and consumer kernels."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.fuzz.chains import force_tiled_fusion, run_seed
from tests.fuzz.engines import compile_interpreted
from tests.support import Compiled, check, use_thread_count
from uopc import backend
from uopc.options import Options


def count_fused_parts(compiled):
    return [
        graph.get_program(kernel).schedule.count("\npart ") for graph in compiled.graphs for kernel in graph.kernels
    ]


def build_inverted_residual():
    layers = nn.Conv2d(8, 48, 1), nn.ReLU6(), nn.Conv2d(48, 48, 3, 2, 1, groups=48), nn.ReLU6(), nn.Conv2d(48, 16, 1)
    return nn.Sequential(*layers).requires_grad_(False)


@pytest.mark.parametrize("seed", range(8))
def test_random_chains(seed):
    run_seed(seed)


@pytest.mark.quick
def test_large_intermediates_are_not_materialized():
    model = nn.Sequential(nn.Linear(32, 128), nn.ReLU(), nn.Linear(128, 128), nn.LayerNorm(128)).requires_grad_(False)
    with use_thread_count(2):
        compiled = check(lambda m, x: m(x), model, torch.randn(65_537, 32), kernels=1)
    assert count_fused_parts(compiled) == [3]
    assert compiled.graphs[0].plan.steps[0].arena.arg == 0


def test_small_chains_are_not_fused():
    assert not any(count_fused_parts(check(lambda m, x: m(x), build_inverted_residual(), torch.randn(1, 8, 14, 14))))


def test_a_result_that_is_used_elsewhere_is_stored():
    def compute_result(x, a, b):
        hidden = (x @ a).relu()
        return hidden @ b, hidden

    with force_tiled_fusion(1 << 12):
        assert count_fused_parts(
            check(compute_result, torch.randn(500, 16), torch.randn(16, 40), torch.randn(40, 8))
        ) == [
            0,
            0,
        ]


@pytest.mark.parametrize("options", [None, {"freezing": True}])
def test_halos_with_symbolic_sizes(options):
    model = build_inverted_residual()
    with force_tiled_fusion(1 << 15), torch.no_grad():
        compiled = Compiled(model, options)
        for batch, height in ((2, 40), (3, 61), (2, 5), (5, 33), (5, 33)):
            x = torch.randn(batch, 8, height, 30)
            torch.testing.assert_close(compiled(x), model(x))
    assert count_fused_parts(compiled).count(3) >= 2


def test_a_non_finite_tile_matches_eager():
    x, weights = torch.randn(2, 32, 40, 40), torch.randn(32, 32, 3, 3)
    x[1, 3, 17, 20] = torch.inf
    with force_tiled_fusion(1 << 16):
        compiled = check(
            lambda x, w: F.max_pool2d(F.conv2d(x, w, padding=1), 2), x, weights, options={"winograd": True}
        )
    assert "winograd" in compiled.graphs[0].get_program(compiled.kernels[0]).schedule and count_fused_parts(
        compiled
    ) == [2]


def test_the_fused_kernel_matches_eager_in_the_interpreter():
    model, x = build_inverted_residual(), torch.randn(2, 8, 21, 9)
    with force_tiled_fusion(1 << 12):
        compiled = torch.compile(
            model, backend=lambda *arguments: backend.capture_graph(*arguments, Options(), compile_interpreted)
        )
        torch.testing.assert_close(compiled(x), model(x))


def test_an_index_computed_by_another_part():
    with force_tiled_fusion(1 << 12):
        compiled = check(lambda x: (x.amax(3) * 2).sort(1).values, torch.randn(6, 4, 900, 5))
    assert max(count_fused_parts(compiled)) >= 2


def test_a_producer_broadcast_along_the_tiled_axis_is_not_fused():
    def compute_attention(q, bias):
        length = q.shape[2]
        mask = (torch.arange(length) >= 0)[:, None].expand(q.shape[0], 1, length, length)
        return F.scaled_dot_product_attention(q, q, q, torch.where(mask, bias, -1e30))

    with use_thread_count(2), force_tiled_fusion(1 << 17):
        check(
            compute_attention,
            torch.randn(9, 2, 70, 16),
            torch.randn(1, 2, 70, 70),
            compiled=Compiled(compute_attention, dynamic=True),
        )
