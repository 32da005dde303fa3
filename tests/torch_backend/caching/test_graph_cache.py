"""The graph cache, calls that bypass AOTAutograd's wrapper, and freezing."""

import copy
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import uopc
from tests.support import Compiled, assert_same, reset_and_compile
from uopc import compiler
from uopc.compat import aot_autograd
from uopc.lowering.passes import partition
from uopc.runtime import cpu
from uopc.runtime.cpu_blocks import allocate_on_huge_pages

pytestmark = pytest.mark.usefixtures("private_cache")


def forbid_calls(monkeypatch, module, name):
    monkeypatch.setattr(module, name, lambda *args, **kwargs: pytest.fail(f"{name} was called"))


def apply_layer(x, w):
    return torch.sort((x @ w).softmax(-1) + torch.tensor([1.0, 2, 3]).sum()).values


@pytest.mark.quick
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_cache_hit_neither_traces_nor_compiles(monkeypatch, dynamic):
    x, w = torch.randn(20, 40), torch.randn(40, 50)
    first = reset_and_compile(apply_layer, dynamic=dynamic)(x, w)
    forbid_calls(monkeypatch, aot_autograd, "aot_autograd")
    forbid_calls(monkeypatch, compiler, "lower_graph")
    before = uopc.statistics()
    second = reset_and_compile(apply_layer, dynamic=dynamic)
    assert torch.equal(second(x, w), first)
    after = uopc.statistics()
    assert after.cached_graphs == before.cached_graphs + 1
    assert after.kernels > before.kernels
    if dynamic:
        assert_same(second(x[:18].clone(), w), apply_layer(x[:18], w))


def test_a_restored_graph_handles_any_first_size_and_later_size_classes(monkeypatch):
    x, w = torch.randn(2000, 40), torch.randn(40, 50)
    reset_and_compile(apply_layer, dynamic=True)(x[:20].clone(), w)
    forbid_calls(monkeypatch, aot_autograd, "aot_autograd")
    for _ in range(2):
        compiled = reset_and_compile(apply_layer, dynamic=True)
        for rows in (1999, 3, 21):
            assert_same(compiled(x[:rows].clone(), w), apply_layer(x[:rows], w))
        forbid_calls(monkeypatch, compiler, "lower_graph")


def test_float_attributes_do_not_cause_a_cache_miss(monkeypatch):
    norm, x = nn.LayerNorm(30, eps=0.25).requires_grad_(False), torch.randn(20, 30)

    def compute_result(x):
        return norm(x) * norm.eps

    reset_and_compile(compute_result, dynamic=True)(x)
    with monkeypatch.context() as patch:
        forbid_calls(patch, aot_autograd, "aot_autograd")
        compiled = reset_and_compile(compute_result, dynamic=True)
        assert_same(compiled(x), compute_result(x))
    for norm.eps in (0.5, 2.0, 0.25):
        assert_same(compiled(x), compute_result(x))


def test_restored_kernels_have_the_same_dependencies(monkeypatch):
    def run_steps(x, w, total):
        y = (x @ w).softmax(0) @ w
        total += y.sum(0)
        return y * y.mean(), w.cumsum(0)

    recorded, original_waits = [], cpu.compute_wait_counts
    monkeypatch.setattr(
        cpu, "compute_wait_counts", lambda *arguments: recorded.append(original_waits(*arguments)) or recorded[-1]
    )
    x, w = torch.randn(300, 200), torch.randn(200, 200)
    first = reset_and_compile(run_steps)(x, w, torch.zeros(200))
    uncached, recorded[:] = recorded[:], []
    forbid_calls(monkeypatch, compiler, "lower_graph")
    torch.testing.assert_close(reset_and_compile(run_steps)(x, w, torch.zeros(200)), first, rtol=0, atol=0)
    assert recorded == uncached
    assert max(map(max, recorded)) > 2


@pytest.mark.quick
def test_training_graphs_are_restored(monkeypatch):
    def compute_gradient():
        x = torch.linspace(-2, 2, 67, requires_grad=True)
        return torch.autograd.grad(reset_and_compile(lambda x: x.tanh().square().sum())(x), x)[0]

    first = compute_gradient()
    forbid_calls(monkeypatch, compiler, "lower_graph")
    forbid_calls(monkeypatch, partition, "run_min_cut_partitioner")
    assert torch.equal(compute_gradient(), first)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_restored_backward_handles_a_loss_over_other_outputs(monkeypatch, dynamic):
    def compute_result(x, w):
        first, second = (x @ w.t()).chunk(2)
        return first.tanh(), second.sqrt(), w.exp()

    def make_leaves():  # New tensors, because torch marks symbolic sizes on saved tensors.
        return torch.randn(8, 9, requires_grad=True), torch.randn(5, 9, requires_grad=True)

    reset_and_compile(compute_result, dynamic=dynamic)(*make_leaves())[2].sum().backward()
    forbid_calls(monkeypatch, partition, "run_min_cut_partitioner")
    for _ in range(2):
        x, w = make_leaves()
        actual, expected = (
            callee(x, w)[0].sum() for callee in (reset_and_compile(compute_result, dynamic=dynamic), compute_result)
        )
        assert_same(torch.autograd.grad(actual, (x, w)), torch.autograd.grad(expected, (x, w)))
        forbid_calls(monkeypatch, compiler, "lower_graph")


def test_training_works_after_the_cache_directory_changes(tmp_path, monkeypatch):
    x = torch.randn(67, requires_grad=True)
    for directory_name in "ab":
        monkeypatch.setenv("UOPC_CACHE_DIR", str(tmp_path / directory_name))
        assert_same(torch.autograd.grad(reset_and_compile(lambda x: x.cos().sum())(x), x)[0], -x.detach().sin())


@pytest.mark.parametrize("requires_grad", [False, True])
def test_torch_cache_config_is_applied(tmp_path, requires_grad):
    def is_restored(**settings):
        before = uopc.statistics().cached_graphs
        with torch.compiler.config.patch(**settings):
            reset_and_compile(lambda x: x.sin() * 5)(torch.ones(9, requires_grad=requires_grad))
        return uopc.statistics().cached_graphs > before

    assert not is_restored(force_disable_caches=True) and not list(tmp_path.iterdir())
    assert [is_restored(cache_key_tag=tag) for tag in ("", "", "other", "other")] == [False, True, False, True]
    assert not is_restored(force_disable_caches=True)


def test_guards_from_tracing_hold_after_a_restore():
    def pool_input(x):
        return x.view(-1, 2).sum(1) if x.shape[0] % 2 == 0 else x[:5] * 2

    def apply_head(x):
        return torch.nn.functional.adaptive_avg_pool1d(x[None], 4) + x[:10].sum()

    for function, sizes in [(pool_input, (12, 12, 7, 3)), (apply_head, (12, 12, 9, 7))]:
        reset_and_compile(function, dynamic=True)(torch.randn(sizes[0]))
        restored = reset_and_compile(function, dynamic=True)
        for size in sizes:
            x = torch.randn(size)
            assert_same(restored(x), function(x))


def test_function_transforms_inside_a_graph():
    def compute_row_gradients(x):
        return torch.vmap(torch.func.grad(lambda row: row.sin().sum()))(x)

    x = torch.randn(5, 20)
    for _ in range(2):
        assert_same(reset_and_compile(compute_row_gradients)(x), compute_row_gradients(x))


def test_specialized_values_are_in_the_cache_key():
    x = torch.randn(6, 6)
    for function, argument in [
        (lambda x: x * 2, x),
        (lambda x: x * 3, x),
        (lambda x: x * 2, x.t()),
        (lambda x: x * 2, x.long()),
        (lambda x: x * 2.0, x.long()),
        (lambda x: x * -0.0, x),
        (lambda x: x * 0.0, x),
        (lambda x: x + torch.tensor([1.0] * 6), x),
        (lambda x: x + torch.tensor([2.0] * 6), x),
    ]:
        result = reset_and_compile(function)(argument)
        assert_same(result, function(argument))
        assert torch.equal(result.signbit(), function(argument).signbit())
    reset_and_compile(torch.mm)(x, x)
    with torch.autocast("cpu"):
        assert reset_and_compile(torch.mm)(x, x).dtype is torch.bfloat16


@pytest.mark.parametrize("starts", [1, 2])
def test_input_mutation_increments_the_version_counter(starts):
    for _ in range(starts):
        x = torch.ones(9)
        saved = (torch.ones(9, requires_grad=True) * x).sum()
        reset_and_compile(lambda x: x.mul_(2).sum())(x)
    assert x.tolist() == [2] * 9
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        saved.backward()


def test_example_inputs_are_not_retained():
    x = torch.randn(9, requires_grad=True)
    compiled, reference = reset_and_compile(lambda x: x.exp()), weakref.ref(x)
    compiled(x)
    del x
    gc.collect()
    assert reference() is None


class ScaledLinear(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.scale = nn.Parameter(torch.randn(40, 128) / 8), nn.Parameter(torch.randn(128))
        self.bias = nn.Parameter(torch.randn(128))

    def forward(self, x):
        return F.linear(x, self.weight.T, self.bias) * self.scale.softmax(0), self.scale.exp()


@pytest.mark.quick
@torch.no_grad()
def test_freezing_folds_once_for_each_set_of_parameters():
    x, models = torch.randn(3, 11, 40), [ScaledLinear(), ScaledLinear()]
    compiled = Compiled(lambda model, x: model(x), options={"freezing": True})
    for model in models * 2:
        assert_same(compiled(model, x), model(x))
    setup, main = compiled.graphs
    assert (len(setup.kernels), len(main.kernels)) == (1, 2)
    assert compiled(model, x)[1] is not compiled(model, x)[1]

    before = compiled(model, x)[0]
    model.weight.zero_()
    assert torch.equal(compiled(model, x)[0], before)


@torch.no_grad()
def test_size_classes_share_the_hoisted_constants():
    model = ScaledLinear()
    original = copy.deepcopy(model)
    compiled = Compiled(lambda model, x: x * model.scale.softmax(0), options={"freezing": True}, dynamic=True)
    for row_count in (2, 500):
        x = torch.randn(row_count, 128)
        assert_same(compiled(model, x), x * original.scale.softmax(0))
        model.scale.zero_()  # The second class would see this if it ran the setup graph again.
    assert (compiled.traces, len(compiled.graphs)) == (1, 3)


@torch.no_grad()
def test_freezing_with_a_size_that_depends_on_the_weights():
    def scale_by_count(model, x):
        return x * (model.scale > 0).nonzero().shape[0] * model.bias[model.bias > 0].sum()

    model, x = ScaledLinear(), torch.randn(128)
    assert_same(Compiled(scale_by_count, options={"freezing": True})(model, x), scale_by_count(model, x))


@pytest.mark.parametrize(
    ("make", "shape"),
    [(lambda: nn.Linear(256, 200), (70, 256)), (lambda: nn.Conv2d(32, 40, 3, padding=1), (2, 32, 14, 15))],
)
@torch.no_grad()
def test_freezing_packs_weights_once_and_frees_them_with_the_model(make, shape, monkeypatch):
    blocks = []

    def allocate_and_track(*layout):
        blocks.append(weakref.ref(block := allocate_on_huge_pages(*layout)))
        return block

    monkeypatch.setattr(cpu, "allocate_on_huge_pages", allocate_and_track)
    x, models = torch.randn(shape), [make(), make()]
    compiled = Compiled(lambda model, x: model(x), options={"freezing": True})
    for index in (0, 1, 0, 1):
        assert_same(compiled(models[index], x), models[index](x))
    assert len(blocks) == 2
    del models[0]
    gc.collect()
    assert [block() is None for block in blocks] == [True, False]
