"""Reductions, scans, softmax and distances."""

from dataclasses import replace

import pytest
import torch

from tests.operator_cases import check_case, draw_integers, draw_normal, draw_uniform, parametrize_cases
from tests.support import DEVICE, Compiled, check, move_to_device
from uopc.codegen.ir import Op, find_nodes
from uopc.codegen.targets.cpu import CpuTarget

INF, NAN = float("inf"), float("nan")


def promote_to_float32(x):
    """Promote `x`, because eager has no half-precision cdist."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


TABLE = {
    "sum and mean": (lambda x: (x.sum((0, 2)), x.mean(1, keepdim=True), x.mean()), draw_normal(3, 5, 67)),
    "nansum": (lambda x: torch.where(x > 1, NAN, x).nansum(1), draw_normal(5, 67)),
    "prod": (lambda x: (x + 0.5).prod(1), draw_uniform(5, 19).detach()),
    "amax": (lambda x: (x.amax(1), x.amin(), *x.detach().aminmax(dim=0)), draw_normal(5, 67)),
    "max with places": (lambda x: (*x.max(1), *x.min(0, keepdim=True), x.argmax()), draw_normal(19, 67)),
    "variance": (lambda x: (*torch.var_mean(x, 1), x.std(0, correction=0)), draw_normal(7, 67)),
    "variance of long columns": (lambda x: torch.std_mean(x + 3, 0), draw_normal(2001, 35).detach()),
    "vector norms": (lambda x: [x.norm(order, 1) for order in (0, 1, 2, 3, INF, -INF)], draw_normal(5, 67).detach()),
    "normalize": (lambda x: torch.nn.functional.normalize(x), draw_normal(5, 67)),
    "logsumexp": (lambda x: x.logsumexp((0, 2)), draw_normal(3, 5, 67)),
    "logic": (
        lambda x: (x.any(1), x.all(0), x[0].any(()), x.count_nonzero(), x.sum(1)),
        draw_integers(2, 3, 67, dtype=torch.bool),
    ),
    "bytes": (
        lambda x: (x.sum(1), x.amin(1), x.argmax(0), x.all(), x.cumsum(1)),
        draw_integers(256, 3, 67, dtype=torch.uint8),
    ),
    "cumsum": (lambda x: x.cumsum(0).cumsum(1), draw_uniform(19, 67)),
    "cumprod": (lambda x: (x + 0.5).cumprod(1), draw_uniform(5, 19).detach()),
    "cummax": (lambda x: (*x.round().cummax(1), *x.round().cummin(0)), draw_normal(5, 67).detach()),
    "logcumsumexp": (lambda x: x.logcumsumexp(1), draw_normal(5, 67).detach()),
    "softmax of rows": (lambda x: x.softmax(-1), draw_normal(5, 67)),
    "log softmax of columns": (lambda x: x.log_softmax(1), draw_normal(2, 5, 67)),
    "softmax of long columns": (lambda x: x.softmax(0), draw_normal(1025, 67).detach()),
    "cdist": (
        lambda a, b: torch.cdist(promote_to_float32(a), promote_to_float32(b), 1.5),
        draw_normal(2, 5, 19),
        draw_normal(7, 19),
    ),
    "cdist of extremes": (
        lambda a, b: [torch.cdist(promote_to_float32(a), promote_to_float32(b), order) for order in (1, 2, INF)],
        draw_normal(5, 19),
        draw_normal(7, 19),
    ),
}


@parametrize_cases(TABLE)
def test_matches_eager(case, variant):
    check_case(case, variant)


@pytest.fixture
def disable_shared_cache(monkeypatch):
    """Make small tensors take the code paths of tensors that exceed the shared cache."""
    get_machine = CpuTarget.machine.fget
    monkeypatch.setattr(CpuTarget, "machine", property(lambda target: replace(get_machine(target), max_reread_bytes=0)))


@pytest.mark.skipif(DEVICE != "cpu", reason="the choice of monoids is the CPU's")
def test_long_columns_reduce_in_one_pass(disable_shared_cache):
    compiled = check(lambda x: (*torch.std_mean(x + 3, 0), x.softmax(0)), draw_normal(2001, 35).detach())
    monoid_names = {node.arg.name for kernel in compiled.kernels for node in find_nodes(kernel.sink, Op.REDUCE)}
    assert monoid_names == {"sum", "online_softmax"}
    compiled = check(lambda x: torch.std_mean(x + 3, 0), draw_normal(2001, 35).detach().double())
    assert [node.arg.name for kernel in compiled.kernels for node in find_nodes(kernel.sink, Op.REDUCE)] == ["welford"]


@pytest.mark.parametrize("length", [67, 140_001], ids=["two passes", "online"])
def test_softmax_family_on_rows_that_are_not_finite(length, disable_shared_cache):
    x = draw_normal(6, length).detach()
    x[0], x[1], x[2, 1:] = -INF, -INF, -INF
    x[1, 3], x[3, 5], x[4, 7] = NAN, INF, NAN
    check(lambda x: (x.log_softmax(1), x.logsumexp(1), torch.ops.aten._safe_softmax(x, 1)), x)


def test_one_pass_variance_handles_offsets_outliers_and_infinities():
    x = 1e4 + draw_normal(3001, 35).detach()
    x[:, 1] = draw_normal(3001).detach() * 1e-3
    x[0, 1], x[0, 2], x[7, 3], x[0, 4], x[:, 5] = 1e5, INF, INF, NAN, 0.1
    check(lambda x: (x.var(0), torch.var_mean(x[:, [0, 1, 5] * 10], 0), x[:, 6:].std()), x, fallbacks=None)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_logsumexp_rounds_each_step_as_eager_does(dtype):
    x = move_to_device((draw_normal(301, 7).detach() * 3).to(dtype))
    assert Compiled(torch.logsumexp)(x, 1).ne(x.logsumexp(1)).sum() <= 3


def test_distances_between_near_points_do_not_cancel():
    points = move_to_device(draw_normal(31, 3).detach() + 100)
    distances = Compiled(torch.cdist)(points, points)
    torch.testing.assert_close(distances, torch.cdist(points.double(), points.double()).float())


def test_a_symbolic_order_may_be_zero():
    function = lambda x, order: torch.linalg.vector_norm(x, order, 1)  # noqa: E731
    check(function, draw_normal(5, 1).detach(), 0, dynamic=True, fallbacks=None)
