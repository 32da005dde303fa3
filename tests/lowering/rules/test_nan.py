"""Each operator that compares elements treats NaN as eager does, in its values, its indices and its gradients."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F

from tests.support import check

pytestmark = pytest.mark.filterwarnings("ignore:index_reduce")


def build_patterns(dtype=torch.float32):
    """Return a 256x4 tensor whose rows are all the sequences of NaN, minus infinity and two numbers."""
    return torch.tensor(list(itertools.product((math.nan, -math.inf, 1.0, 2.0), repeat=4)), dtype=dtype)


def build_long_rows():
    """Return a 134x67 tensor of distinct numbers with one or two NaNs in each row, at every vector lane and tail."""
    rows = torch.rand(134, 67, generator=torch.Generator().manual_seed(0))
    rows[torch.arange(134), torch.arange(134) % 67] = math.nan
    rows[torch.arange(67), (torch.arange(67) * 7 + 3) % 67] = math.nan
    return rows


def reduce_bags(x):
    table, ids = x.t(), torch.arange(x.shape[1])
    offsets = torch.tensor([0, 0, 3])
    return (
        F.embedding_bag(ids[None], table, mode="max"),
        F.embedding_bag(ids.flip(0), table, offsets, mode="max"),
        F.embedding_bag(ids, table, offsets, mode="max", padding_idx=0),
    )


def reduce_segments(x):
    offsets = torch.tensor([0, 3, x.shape[1]])
    cases = itertools.product(("max", "min"), (None, 1.5))
    return [torch.segment_reduce(x.t(), mode, offsets=offsets, initial=initial) for mode, initial in cases]


def scatter_extrema(x):
    destination, source = x[:, :1], x[:, 1:]
    ids = torch.zeros(source.shape, dtype=torch.int64)
    results = []
    for mode, include_self in itertools.product(("amax", "amin"), (False, True)):
        results.append(destination.scatter_reduce(1, ids, source, mode, include_self=include_self))
        results.append(destination.index_reduce(1, ids[0], source, mode, include_self=include_self))
    return results


def apply_pooling(x):
    images, volumes = x[None, :, None], x[None, :, None, None]
    return (
        F.max_pool1d(x[None], 3, 1, 1),
        F.max_pool1d(x[None], 3, 2, 1, ceil_mode=True, return_indices=True),
        F.max_pool2d(images, (1, 4)),
        F.max_pool2d(images.contiguous(memory_format=torch.channels_last), (1, 4), return_indices=True),
        F.max_pool3d(volumes, (1, 1, 2), return_indices=True),
        F.adaptive_max_pool2d(images, (1, 3), return_indices=True),
        F.adaptive_max_pool2d(images, 1, return_indices=True),
        F.adaptive_max_pool3d(volumes, (1, 1, 2), return_indices=True),
    )


def compare_elements(x):
    a, b, c = x[:, 0], x[:, 1], x[:, 2]
    return a.fmax(b), a.fmin(b), a.maximum(b), a.minimum(b), a.clamp(b, c), a.clamp_min(b), a.clamp_max(b)


def clamp_to_scalars(x):
    return x.clamp(0, 1.5), x.relu(), F.threshold(x, 1.5, 7)


def find_medians(x):
    # The first pattern is all NaN. Its nanmedian's index is an artifact of std::nth_element.
    return *x.median(1), *x[1:].nanmedian(1), *x.kthvalue(2, 1), x.median(), x.nanmedian()


OPERATORS = {
    "embedding_bag": reduce_bags,
    "segment_reduce": reduce_segments,
    "scatter_reduce": scatter_extrema,
    "pooling": apply_pooling,
    "elementwise": compare_elements,
    "clamp": clamp_to_scalars,
    "reductions": lambda x: (x.amax(1), x.amin(1), *x.max(1), *x.min(1), x.argmax(1), x.argmin(1), *x.t().max(0)),
    "aminmax": lambda x: (*x.detach().aminmax(dim=1), *x.detach().aminmax(), x.max(), x.min(), x.argmax()),
    "norms": lambda x: [torch.linalg.vector_norm(x, order, 1) for order in (math.inf, -math.inf, 0)],
    "cummax": lambda x: (*x.cummax(1), *x.cummin(1), *x.t().cummax(0)),
    "median": find_medians,
    "topk": lambda x: (*x.topk(1), *x.topk(3), *x.topk(2, largest=False)),
    "sort": lambda x: (*x.sort(stable=True), *x.sort(stable=True, descending=True)),
}


@pytest.mark.parametrize("name", OPERATORS)
def test_every_nan_pattern_with_gradients(name):
    check(OPERATORS[name], build_patterns().requires_grad_(), backward=True, fallbacks=None)


@pytest.mark.parametrize("name", OPERATORS)
def test_nan_at_every_position_of_long_rows(name):
    check(OPERATORS[name], build_long_rows(), fallbacks=None)


@pytest.mark.skipif(
    not torch.ones(()).clamp(min=math.nan).isnan(), reason="torch 2.11's eager clamp ignores a single NaN scalar bound"
)
def test_clamp_to_a_nan_scalar():
    def clamp_to_nan(x):
        return x.clamp(min=math.nan), x.clamp(max=math.nan)

    check(clamp_to_nan, build_patterns().requires_grad_(), backward=True)
    check(clamp_to_nan, build_long_rows())


def test_gradients_of_piecewise_activations_at_nan():
    # Torch differentiates hardshrink through a decomposition, before a backend sees the graph.
    activations = F.relu6, F.softshrink, F.hardswish, F.elu, F.leaky_relu, lambda x: x.logit(0.1)
    # With 128 elements, eager's CPU kernels have no scalar tail.
    inputs = [torch.tensor([math.nan, 0.7] * 64, requires_grad=True) for _ in activations]
    check(lambda *inputs: [f(x) for f, x in zip(activations, inputs, strict=True)], *inputs, backward=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_embedding_bag_skips_nan_unless_it_is_first(dtype):
    table = torch.tensor([[1, math.nan], [math.nan, 1], [2, 2]], dtype=dtype)
    compiled = check(lambda table: F.embedding_bag(torch.arange(3)[None], table, mode="max"), table)
    assert compiled(table).nan_to_num(-1).tolist() == [[2, -1]]
