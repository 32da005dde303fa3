"""The cost of an in-place write is proportional to the elements written, for any views and any number of writes."""

import pytest
import torch

from tests.fuzz.writes import run_seed
from tests.support import check
from uopc.codegen.analysis.kernel import estimate_point_count
from uopc.codegen.ir import get_size_hint
from uopc.lowering.memory import compute_storage_bytes

LAYERS, SLOTS, HEADS, WIDTH = 4, 256, 2, 16


@torch.library.custom_op("uopc_tests::write_row", mutates_args=["table"])
def write_row(table: torch.Tensor, row: torch.Tensor, index: int) -> None:
    table[index] = row


def write_through_view(cache, slots, k):
    cache.view(-1, HEADS, WIDTH)[slots] = k
    return k + 1


def write_twice(cache, slots, k):
    cache[0].index_copy_(0, slots, k)
    cache[0].index_copy_(0, slots + 7, k * 2)


def write_layers(cache, slots, k):
    for layer in range(LAYERS):
        cache[layer, slots] = k
        k = k + cache[layer, :9].sum(0)
    return k


def write_unbound_views(cache, slots, k):
    for layer in cache.unbind():
        layer[:, 1][slots] += k[:, 0]


def write_chunks(cache, slots, k):
    for part in cache.chunk(2, -1):
        part[1, slots] = k[..., :8]


def write_slices(cache, slots, k):
    cache[1, 5:7] += k[:2]
    cache[-1, -3:].mul_(2)
    cache.transpose(0, 1)[8, 1:4] = k


def write_shifted(cache, slots, k):
    cache[0, 1:4] = cache[0, :3].clone() + cache[0, 2:5]


def write_and_return_old_value(cache, slots, k):
    old = cache[2, slots]
    cache[2, slots] = k
    return old, cache[2, slots] * 2


def write_bfloat16(cache, slots, k):
    cache[1].index_add_(0, slots, k)


def write_with_aten(cache, slots, k):
    cache.view(-1).put_(slots, k[:, 0, 0])
    cache[3].index_reduce_(0, slots, k, "amax", include_self=False)
    return cache[3, :9] + 1


def write_with_custom_operator(cache, slots, k):
    before = cache[1, 3] * 2
    write_row(cache[1], k[0], 3)
    write_row(cache[2], k[1] + before, 4)
    return cache[1, 3] + before


def write_through_transpose(cache, slots, k):
    cache.transpose(0, 1).index_add_(0, slots, k[:, None].expand(-1, LAYERS, -1, -1))
    cache.transpose(0, 1).index_copy_(0, slots + 1, k[:, None].expand(-1, LAYERS, -1, -1))
    return cache[1, :9] + 1


WRITES = (
    write_through_transpose,
    write_through_view,
    write_twice,
    write_layers,
    write_unbound_views,
    write_chunks,
    write_slices,
    write_shifted,
    write_and_return_old_value,
)


def assert_no_large_copies(compiled, elements):
    for graph in compiled.graphs:
        for kernel in graph.kernels:
            assert all(estimate_point_count(store.ranges) < elements // 8 for store in kernel.sink.src)
            allocated = (storage for storage in kernel.buffers.values() if not storage.source)
            assert all(get_size_hint(compute_storage_bytes(storage)) < elements // 2 for storage in allocated)
        assert all(call.is_barrier for call in graph.fallbacks)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("function", [*WRITES, write_bfloat16, write_with_aten, write_with_custom_operator])
def test_a_small_write_copies_nothing(function, dynamic):
    dtype = torch.bfloat16 if function is write_bfloat16 else torch.float32
    cache, k = torch.randn(LAYERS, SLOTS, HEADS, WIDTH).to(dtype), torch.randn(3, HEADS, WIDTH).to(dtype)
    fallbacks = () if function in WRITES else None
    assert_no_large_copies(
        check(function, cache, torch.tensor([5, 3, 200]), k, fallbacks=fallbacks, dynamic=dynamic), 32768
    )


@pytest.mark.parametrize("is_input", [False, True])
def test_a_loop_of_writes_is_compiled_once(is_input):
    def compute_result(x, y):
        x = x if is_input else x * 2
        for column in range(1, 60):
            x[:, column] += x[:, column - 1] * y
        return x.sum(1)

    compiled = check(compute_result, torch.randn(300, 64), torch.rand(300))
    assert sum(estimate_point_count(kernel.sink.src[0].ranges) > 300 for kernel in compiled.kernels) <= 2
    assert len({program.source for program in compiled.graphs[0].programs.values()}) <= 8


@pytest.mark.quick
def test_live_values_are_not_overwritten():
    def compute_result(x, ids, v):
        a = x * 2
        b = a.index_put((ids,), v)
        c = b.select_scatter(v[0], 0, 1)
        d = c[1:].index_add(0, ids, v)
        e = c.slice_scatter(d, 0, 1)
        x.copy_(e.index_fill(0, ids, 1.0))
        return a + 1, b.sum(0), c.t(), d, e

    check(compute_result, torch.randn(200, 30), torch.tensor([4, 1]), torch.randn(2, 30))


@pytest.mark.quick
def test_functional_updates_do_not_mutate_the_input():
    def compute_result(x, ids, v):
        return x.index_put((ids,), v).index_put((ids + 1,), v).sum(0)

    check(compute_result, torch.randn(200, 30), torch.tensor([4, 1]), torch.randn(2, 30))


@pytest.mark.parametrize("first", range(0, 40, 10))
def test_random_writes(first):
    for seed in range(first, first + 10):
        run_seed(seed)


VIEWS = [lambda y: y.mT, lambda y: y.permute(2, 0, 1), lambda y: y[:, 1].T, lambda y: y[..., 1:].mT]
MUTATIONS = {
    "index_add": lambda view: view.index_add_(0, torch.tensor([1, 0]), torch.ones(2, *view.shape[1:])),
    "index_copy": lambda view: view.index_copy_(0, torch.tensor([1, 0]), torch.ones(2, *view.shape[1:])),
    "scatter": lambda view: view.scatter_(0, torch.zeros(1, *view.shape[1:], dtype=torch.int64), 2.0),
    "masked_fill": lambda view: view.masked_fill_(torch.ones(view.shape).tril() > 0, 1.0),
    "cumsum": lambda view: view.cumsum_(0),
    "tril": lambda view: view.tril_(),
}


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("name", MUTATIONS)
def test_a_mutation_through_a_view_preserves_the_strides_of_the_base(name, backward):
    def mutate_views(x):
        bases = [x * (index + 2) for index in range(len(VIEWS))]
        for base, make_view in zip(bases, VIEWS, strict=True):
            MUTATIONS[name](make_view(base))
        return bases

    check(mutate_views, torch.randn(2, 3, 4, requires_grad=backward), backward=backward)


@pytest.mark.parametrize("dynamic", [False, True])
def test_later_operators_see_the_original_strides_of_a_mutated_tensor(dynamic):
    def mutate_views(x, transposed_input):
        y, transposed, output = x * 2, x.mT * 3, torch.empty(x.mT.shape)
        y.mT.cumsum_(0)
        transposed.cumsum_(0)
        transposed_input.cumsum_(0)
        torch.add(x.mT, 1, out=output)
        return y.view(-1), y.as_strided((5,), (2,)) + 1, transposed, transposed_input * 2, output

    check(mutate_views, torch.randn(2, 3, 4), torch.randn(2, 3, 4).mT, dynamic=dynamic, fallbacks=None)
