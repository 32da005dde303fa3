"""Gathers, scatters with duplicates, and embedding bags."""

import pytest
import torch
import torch.nn.functional as F

from tests.operator_cases import check_case, draw_integers, draw_normal, draw_uniform, parametrize_cases
from tests.support import DEVICE, check
from uopc.codegen.analysis.kernel import estimate_point_count

X, WEIGHT, IDS = draw_normal(5, 67), draw_normal(11, 35), draw_integers(11, 23)
OFFSETS, DISTINCT = torch.tensor([0, 4, 4, 15, 23]), torch.tensor([3, 0, 4])


def apply_scatter_reductions(x, ids, values):
    x, values = x.detach(), values.detach()
    return [x.scatter_reduce(1, ids, values, mode, include_self=mode == "prod") for mode in ("prod", "mean", "amax")]


TABLE = {
    "embedding": (lambda w, ids: F.embedding(ids, w, padding_idx=2), WEIGHT, draw_integers(11, 3, 19)),
    "embedding by frequency": (lambda w, ids: F.embedding(ids, w, scale_grad_by_freq=True), WEIGHT, IDS.int()),
    "gather": (lambda x, ids: x.gather(1, ids), X, draw_integers(67, 4, 35)),
    "index": (
        lambda x, a, b: (x[a, :, b], x[:, a, b]),
        draw_normal(3, 5, 19),
        draw_integers(3, 4, 1, start=-3),
        draw_integers(19, 7),
    ),
    "index select": (lambda x, ids: x.index_select(1, ids), X, IDS),
    "take": (lambda x, ids: x.take(ids), X.detach(), draw_integers(335, 19, start=-335)),
    "masked scatter": (lambda x, y: x.masked_scatter(x > 0, y), X.detach(), draw_normal(400).detach()),
    "scatter": (
        lambda x, ids: x.scatter(0, ids[:, None].expand(3, 67), x[:3] * 2).scatter(1, ids[None], 7),
        X,
        DISTINCT,
    ),
    "scatter add": (
        lambda x, ids, values: x.scatter_add(1, ids, values),
        X,
        draw_integers(9, 4, 19),
        draw_normal(4, 19),
    ),
    "scatter reduce": (apply_scatter_reductions, X.detach(), draw_integers(9, 4, 19), draw_uniform(5, 19).detach()),
    "index add": (lambda x, ids, values: x.index_add(0, ids, values, alpha=2), WEIGHT, IDS, draw_normal(23, 35)),
    "index copy and fill": (lambda x, ids: x.index_copy(0, ids, x[:3] * 2).index_fill(1, -ids, 5), X, DISTINCT),
    "index put": (
        lambda x, a, b, v: x.index_put((a, b), v, True),
        X,
        draw_integers(5, 3, 1),
        draw_integers(4, 19, start=-4),
        draw_normal(19),
    ),
    "masked put": (lambda x, value: x.index_put((x[:, 0] > 0,), value), X, draw_normal().detach()),
    "bags of one length": (lambda w, ids: F.embedding_bag(ids, w, padding_idx=1), WEIGHT, draw_integers(11, 5, 7)),
    "weighted bags": (
        lambda w, ids, positions, factors: F.embedding_bag(ids, w, positions, mode="sum", per_sample_weights=factors),
        WEIGHT,
        IDS,
        OFFSETS[:-1],
        draw_normal(23),
    ),
    "largest in bags": (
        lambda w, ids, positions: F.embedding_bag(
            ids, w, positions, mode="max", include_last_offset=True, padding_idx=3
        ),
        WEIGHT,
        IDS,
        OFFSETS,
    ),
}


@parametrize_cases(TABLE)
def test_matches_eager(case, variant):
    if DEVICE != "cpu" and case is TABLE["largest in bags"] and variant == "bfloat16":
        pytest.skip("eager has no bfloat16 kernel for this case")
    check_case(case, variant)


@pytest.mark.quick
@pytest.mark.parametrize(
    "update",
    [
        lambda cache, new, positions: cache.index_copy_(2, positions, new),
        lambda cache, new, positions: cache.__setitem__((slice(None), slice(None), positions), new),
        lambda cache, new, positions: cache[:, :, 40:43].copy_(new),
        lambda cache, new, positions: cache[1, :, 40:43].copy_(new[0]),
    ],
    ids=["index_copy", "index_put", "slice", "slice of a layer"],
)
def test_a_cache_update_touches_only_the_new_tokens(update):
    def run_step(cache, new, positions):
        update(cache, new * 2, positions)
        return cache[:, :, :50]

    new = draw_normal(2, 4, 3, 19).detach()
    compiled = check(run_step, draw_normal(2, 4, 100, 19).detach(), new, DISTINCT)
    assert (
        max(estimate_point_count(store.ranges) for kernel in compiled.kernels for store in kernel.sink.src)
        <= new.numel()
    )
