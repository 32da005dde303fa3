"""The autograd boundary of a training graph: which gradients are defined, how they alias, and which uses raise."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad, grad
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import checkpoint

import uopc
from tests.support import assert_same, check

IN_PLACE_ERROR = "modified by an inplace operation"


@pytest.fixture(autouse=True)
def reset_compiler_and_seed():
    torch.compiler.reset()
    torch.manual_seed(0)


def compile_with_uopc(function, **settings):
    return torch.compile(function, backend="uopc", **settings)


def make_leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def assert_matches_eager(program):
    """Assert that `program(wrap)` returns the same whether `wrap` compiles a function or returns it unchanged."""

    def run_program(wrap):
        torch.manual_seed(0)
        return program(wrap)

    before = uopc.statistics().graphs
    actual = run_program(compile_with_uopc)
    assert uopc.statistics().graphs > before
    assert_same(actual, run_program(lambda function, **_: function), strides=False)
    return actual


class Wrapper(torch.Tensor):
    """A wrapper subclass, which has no storage."""

    @staticmethod
    def __new__(cls, inner):
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape, inner.stride(), dtype=inner.dtype)

    def __init__(self, inner):
        self.inner = inner

    def __tensor_flatten__(self):
        return ["inner"], None

    @staticmethod
    def __tensor_unflatten__(parts, *_):
        return Wrapper(parts["inner"])

    def __repr__(self):
        return f"Wrapper({self.inner})"

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        inner_args, inner_kwargs = pytree.tree_map_only(Wrapper, lambda x: x.inner, (args, kwargs or {}))
        result = pytree.tree_map_only(torch.Tensor, Wrapper, operator(*inner_args, **inner_kwargs))
        return torch.utils._python_dispatch.return_and_correct_aliasing(operator, args, kwargs or {}, result)


def unwrap_tensor(value):
    return value.inner if isinstance(value, Wrapper) else value + 0


def test_a_stopped_gradient_is_not_zero_times_infinity():
    def compute_result(p):
        s = p.sqrt()
        torch._dynamo.graph_break()
        return (s.detach() * p).sum()

    p = torch.tensor([0.0, 1, 4], requires_grad=True)
    compile_with_uopc(compute_result)(p).backward()
    assert p.grad.tolist() == [0, 1, 2]


@pytest.mark.quick
def test_a_teacher_that_the_loss_detaches_gets_no_gradient():
    def run_program(wrap):
        teacher, student, x = nn.Linear(9, 67), nn.Linear(9, 67), torch.randn(5, 9)
        optimizer = torch.optim.AdamW([*teacher.parameters(), *student.parameters()], weight_decay=0.5)
        wrap(lambda a, b: F.mse_loss(a, b.detach()))(student(x), wrap(teacher)(x)).backward()
        optimizer.step()
        return teacher.weight.grad, teacher.weight, student.weight.grad

    assert assert_matches_eager(run_program)[0] is None


@pytest.mark.parametrize("dynamic", [False, True])
def test_outputs_unused_by_the_loss(dynamic):
    def compute_result(p, q, r):
        first, second = (r * q).chunk(2)
        return p.sqrt(), p * q, first.sin(), second.log(), q.argmax(), (p * 2).detach()

    def run_program(wrap):
        compiled, gradients = wrap(compute_result, dynamic=dynamic), []
        for size, used in [(6, [1]), (6, [2]), (10, [2]), (10, [0, 1]), (10, [1, 2, 3])]:
            inputs = [torch.arange(size).float().requires_grad_() for _ in range(3)]
            outputs = compiled(*inputs)
            gradients.append(grad(sum(outputs[index].sum() for index in used), inputs, allow_unused=True))
        return gradients

    first, *_ = assert_matches_eager(run_program)
    assert first[0].isfinite().all() and first[2] is None


def test_no_gradient_passes_through_a_custom_function_before_the_graph():
    class Twice(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x * 2)
        backward = staticmethod(lambda context, gradient: gradient * 2)

    def run_program(wrap):
        x, y = make_leaf(9), make_leaf(9)
        wrap(lambda a, b: (a.sin(), b.cos()))(Twice.apply(x).exp(), y)[1].sum().backward()
        return x.grad, y.grad

    assert assert_matches_eager(run_program)[0] is None


def test_more_output_subsets_than_backward_variants(monkeypatch):
    monkeypatch.setattr("uopc.calling.backward.MAX_VARIANTS", 1)

    def run_program(wrap):
        inputs = [make_leaf(9) for _ in range(3)]
        outputs = wrap(lambda *xs: [x.tanh() for x in xs])(*inputs)
        return [grad(y.sum(), inputs, retain_graph=True, allow_unused=True) for y in outputs]

    assert_matches_eager(run_program)


def test_a_detached_state_in_a_recurrent_step():
    def run_program(wrap):
        cell, state = nn.Linear(9, 9), make_leaf(2, 9)
        step = wrap(lambda state: cell(state.detach()).tanh())
        for _ in range(3):
            state = step(state)
            state.sum().backward()
        return cell.weight.grad

    assert_matches_eager(run_program)


def test_a_discriminator_of_detached_images():
    def run_program(wrap):
        generator, discriminator = nn.Linear(4, 9), nn.Linear(9, 1)
        fake = wrap(lambda z: generator(z).tanh())(torch.randn(3, 4))
        wrap(lambda fake: discriminator(fake.detach()).mean())(fake).backward()
        gradient_after_detach = generator.weight.grad
        discriminator(fake).mean().backward()
        return gradient_after_detach, generator.weight.grad, discriminator.weight.grad

    assert assert_matches_eager(run_program)[0] is None


@pytest.mark.parametrize("wrapper", [AsyncCollectiveTensor, Wrapper])
def test_gradients_and_saved_tensors_in_a_wrapper(wrapper):
    x = torch.ones(1, requires_grad=True)
    assert unwrap_tensor(grad(compile_with_uopc(lambda x: x * 2)(x), x, wrapper(torch.ones(1)))[0]).tolist() == [2]
    x, w = make_leaf(5, 67), make_leaf(67)
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, wrapper):
        loss = compile_with_uopc(lambda x, w: (x * w).sin().sum())(x, w)
    assert_same(list(map(unwrap_tensor, grad(loss, (x, w)))), grad((x * w).sin().sum(), (x, w)))


def test_an_operator_that_returns_a_wrapper():
    library = torch.library.Library("uopc_wrapped", "FRAGMENT")
    library.define("late(Tensor x, bool resolves) -> Tensor")
    library.impl("late", lambda x, resolves: (AsyncCollectiveTensor if resolves else Wrapper)(x + 1), "CPU")
    library.impl("late", lambda x, resolves: torch.empty_like(x), "Meta")
    function = compile_with_uopc(lambda x, resolves: torch.ops.uopc_wrapped.late(x, resolves) * 2)
    assert function(torch.ones(3), True).tolist() == [4, 4, 4]
    with pytest.raises(RuntimeError, match="gave a Wrapper"):
        function(torch.ones(3), False)


def test_a_freed_storage_is_an_error():
    x, function = torch.ones(67), compile_with_uopc(lambda x: x + 1)
    function(x)
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="has no memory"):
        function(x)


def test_a_subclass_with_an_unused_output_or_a_later_write():
    def compute_result(a, b):
        return a.sin(), b.sqrt()

    a, b = (Wrapper(torch.zeros(9)).requires_grad_() for _ in range(2))
    first, second = grad(compile_with_uopc(compute_result)(a, b)[0], (a, b), Wrapper(torch.ones(9)), allow_unused=True)
    assert first.inner.tolist() == [1] * 9 and second is None
    result = compile_with_uopc(compute_result)(a, b)[0]
    with torch.no_grad():
        a += 1
    with pytest.raises(RuntimeError, match=IN_PLACE_ERROR):
        result.backward(Wrapper(torch.ones(9)))


@pytest.mark.parametrize("function", [lambda x: x**3, torch.exp, lambda x: (x * x).view(1).tanh()])
@pytest.mark.parametrize("is_leaf", [True, False])
def test_double_backward_raises(function, is_leaf):
    x = torch.tensor([2.0], requires_grad=True)
    (gradient,) = grad(compile_with_uopc(function)(x if is_leaf else x * 1), x, create_graph=True)
    assert_same(gradient.detach(), grad(function(x), x)[0])
    with pytest.raises(RuntimeError, match="double backward"):
        grad(gradient + x, x)


def write_output(function):
    def run_program(wrap):
        x = torch.zeros(2, 3, requires_grad=True)
        y = wrap(function)(x)
        y += 1
        return grad(y.sum(), x)

    return run_program


def write_weight(wrap):
    x, w = make_leaf(4, 9), make_leaf(5, 9)
    y = wrap(lambda x, w: F.linear(x, w))(x, w)
    w.detach().mul_(2)
    y.sum().backward()


def write_residual(wrap):
    h = make_leaf(2, 4, 9) * 1
    h += wrap(nn.Linear(9, 9))(h)
    h.sum().backward()


def write_sibling(wrap):
    base, row = wrap(lambda x: ((y := x + 1), y[0]))(torch.randn(3, 9))
    loss = (make_leaf(9) * row).sum()
    base.zero_()
    loss.backward()


@pytest.mark.quick
@pytest.mark.parametrize(
    "program",
    [
        write_output(lambda x: x.exp()),
        write_output(lambda x: x.softmax(1).view(-1)),
        write_weight,
        write_residual,
        write_sibling,
    ],
)
def test_mutating_a_saved_tensor_raises(program):
    for wrap in (lambda function: function, compile_with_uopc):
        with pytest.raises(RuntimeError, match=IN_PLACE_ERROR):
            program(wrap)


def test_a_write_under_hooks_to_an_input_that_eager_does_not_save():
    def run_program(wrap):
        x, bias = make_leaf(5, 67), make_leaf(67)
        block = wrap(lambda h, bias: (h + bias).sin())
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved):
            h = x * 1
            h += block(h, bias)
        return grad(h.sum(), (x, bias))

    assert_matches_eager(run_program)


def test_a_tensor_stored_on_the_context_may_be_mutated():
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(context, x, s):
            context.s = s
            return x * s

        @staticmethod
        def backward(context, gradient):
            return gradient * context.s, None

    def run_program(wrap):
        x, s = make_leaf(9), torch.ones(9)
        y = wrap(lambda x, s: Scale.apply(x, s))(x, s)
        s += 1
        return grad(y.sum(), x)

    assert_matches_eager(run_program)


def test_writing_an_output_that_is_a_view():
    def run_program(wrap):
        x = make_leaf(16)
        y = wrap(lambda x: torch.view_as_real(torch.fft.fft(x)))(x)
        return grad(y.mul_(2).square().sum(), x)

    assert_matches_eager(run_program)


def test_a_lazily_conjugated_gradient():
    def run_program(wrap):
        z, tangent = torch.randn(9, dtype=torch.cfloat, requires_grad=True), torch.randn(9, dtype=torch.cfloat)
        return grad(wrap(lambda z: z * z + z)(z), z, tangent.conj())

    assert_matches_eager(run_program)


@pytest.mark.quick
def test_batched_gradients():
    def run_program(wrap):
        x, w, tangents = make_leaf(2, 3, 9), make_leaf(5, 9), torch.randn(4, 2, 3, 5)
        y, _ = wrap(lambda x, w: (F.linear(x, w).tanh(), w.sqrt()))(x, w)
        mapped = torch.vmap(lambda tangent: grad(y, (x, w), tangent, retain_graph=True))(tangents)
        return mapped, grad(y, (x, w), tangents, is_grads_batched=True)

    assert_matches_eager(run_program)


@pytest.mark.parametrize("requires_grad", [False, True])
def test_forward_mode(requires_grad):
    def run_program(wrap):
        function, x = wrap(lambda x: x.sin() * x), torch.randn(67, requires_grad=requires_grad)
        primal_output = function(x)
        with forward_ad.dual_level():
            results = [*forward_ad.unpack_dual(function(forward_ad.make_dual(x, torch.randn(67))))]
            if requires_grad:
                results += forward_ad.unpack_dual(
                    grad(primal_output, x, forward_ad.make_dual(x.detach(), x.detach() * 2))[0]
                )
        return results

    assert all(result is not None for result in assert_matches_eager(run_program))


def test_gradients_share_no_memory():
    a, b = torch.ones(2, 3, requires_grad=True), torch.ones(6, requires_grad=True)
    function = compile_with_uopc(lambda a, b: ((a.view(6) + b) ** 2).sum())
    for _ in range(2):
        function(a, b).backward()
    assert a.grad.unique().tolist() == b.grad.unique().tolist() == [8]


def test_autocast_does_not_apply_to_the_backward_of_a_float32_region():
    def compute_result(x, w):
        with torch.autocast("cpu", enabled=False):
            return x @ w

    def run_program(wrap):
        x, w = make_leaf(9, 67), make_leaf(67, 20)
        with torch.autocast("cpu", torch.bfloat16):
            y = wrap(compute_result)(x, w)
        return grad(y, (x, w), torch.randn(9, 20))

    assert_matches_eager(run_program)


@pytest.mark.parametrize("requires_grad", [False, True])
def test_unused_and_repeated_random_operators_preserve_the_rng_stream(requires_grad):
    def compute_result(x):
        F.dropout(x, 0.5)
        torch.rand(3).sum()
        return F.dropout(x, 0.5) * torch.randn_like(x) + torch.randn_like(x) * x

    def run_program(wrap):
        x = torch.randn(67, requires_grad=requires_grad)
        y = wrap(compute_result)(x)
        return y, requires_grad and grad(y.sum(), x), torch.rand(2)

    assert_matches_eager(run_program)


@pytest.mark.parametrize("budget", [0.0, 0.1, 0.5])
def test_a_memory_budget_does_not_recompute_dropout_masks(budget):
    def compute_result(x, w):
        return F.dropout(F.dropout(x @ w, 0.5).tanh() @ w, 0.5).sin()

    def run_program(wrap):
        x, w = make_leaf(40, 9), (torch.randn(9, 9) / 4).requires_grad_()
        with torch._functorch.config.patch(activation_memory_budget=budget):
            y = wrap(compute_result)(x, w)
        return y, grad(y.mean(), (x, w)), torch.rand(2)

    assert_matches_eager(run_program)


def test_a_random_operator_in_a_custom_backward_runs_during_backward():
    class Noisy(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x * 1)
        backward = staticmethod(lambda context, gradient: gradient + torch.randn(9))

    def run_program(wrap):
        x = make_leaf(9)
        y = wrap(lambda x: checkpoint(torch.sin, Noisy.apply(x), use_reentrant=False))(x)
        return torch.rand(2), grad(y.sum(), x)

    assert_matches_eager(run_program)


@pytest.mark.parametrize("observe", [torch.Tensor.retain_grad, lambda tensor: tensor.register_hook(lambda g: None)])
def test_observing_a_partial_output_gradient_raises(observe):
    function, x = compile_with_uopc(lambda x: ((h := x.exp()), h.sin().sum())), make_leaf(9)
    hidden, loss = function(x)
    observe(hidden)
    hidden.sum().backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="graph_break"):
        loss.backward()
    hidden, loss = function(x)
    with pytest.raises(RuntimeError, match="graph_break"):
        grad(loss + hidden.sum(), hidden)


@pytest.mark.parametrize("make", [lambda x, y: x.t(), lambda x, y: y.t(), lambda x, y: y * 2])
@pytest.mark.parametrize("use", [lambda h: h.sin(), lambda h: h.sin().t()])
def test_an_output_consumed_inside_the_graph_is_not_reported_unused(make, use):
    _, hidden, last = compile_with_uopc(lambda x: ((y := x.exp()), (h := make(x, y)), use(h)))(make_leaf(3, 4))
    with pytest.raises(RuntimeError, match="graph_break"):
        grad(last.sum(), hidden, allow_unused=True)


@pytest.mark.parametrize("written", [1, 2])
def test_a_write_to_a_later_output_that_retains_its_gradient(written):
    def run_program(wrap):
        x = make_leaf(3, 4)
        outputs = wrap(lambda x: (x.cos(), (y := x * 3).t(), y))(x)
        outputs[2].retain_grad()
        outputs[written].mul_(0.5)
        (outputs[1].square().sum() + outputs[2].sum()).backward()
        return outputs[2].grad, x.grad

    assert_matches_eager(run_program)


def test_double_backward_with_respect_to_an_output_raises():
    y = compile_with_uopc(lambda x: x.exp())(x := make_leaf(9))
    (gradient,) = grad(y, x, torch.ones(9, dtype=x.dtype), create_graph=True)
    with pytest.raises(RuntimeError, match="double backward"):
        grad(gradient.sum(), y, allow_unused=True)


def test_an_output_retains_the_gradient_of_its_view():
    def run_program(wrap):
        _, view, base = wrap(lambda x: (x.cos(), (y := x * 3).t(), y))(make_leaf(3, 4))
        base.retain_grad()
        view.square().sum().backward()
        return base.grad

    assert_matches_eager(run_program)


def test_symbolic_sizes_cross_a_graph_break():
    def compute_result(x):
        y = x * 2
        torch._dynamo.graph_break()
        return y + 1

    for _ in range(2):  # The second iteration restores the graphs from the cache.
        torch.compiler.reset()
        compiled, before = compile_with_uopc(compute_result), uopc.statistics().graphs
        for size in (70, 75, 90):
            x = torch.randn(size)
            torch._dynamo.mark_dynamic(x, 0)
            assert_same(compiled(x), x * 2 + 1)
        assert uopc.statistics().graphs == before + 2


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_tangents_in_any_layout(layout):
    def compute_result(x):
        return x.tanh().as_strided(x.shape, x.stride()) * 3

    x = torch.randn(2, 3, 4, 5).to(memory_format=layout).requires_grad_()
    tangents = [torch.randn(5, 4, 3, 2).permute(3, 2, 1, 0), torch.ones(()).expand(x.shape), -torch.randn(x.shape)]
    tangents += [torch.randn(x.shape, dtype=torch.cfloat).conj().imag, torch._efficientzerotensor(x.shape)]
    actual, expected = compile_with_uopc(compute_result)(x), compute_result(x)
    for tangent in tangents:
        gradients = (
            torch.autograd.grad(y, x, tangent, retain_graph=True)[0] + torch.zeros(x.shape) for y in (actual, expected)
        )
        assert_same(*gradients, strides=False)


def test_saved_tensors_are_checked_and_freed():
    x = make_leaf(9) * 1
    result = compile_with_uopc(torch.sin)(x)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()

    result, reference = compile_with_uopc(torch.sin)(x), weakref.ref(x)
    del x
    result.sum().backward()
    gc.collect()
    assert reference() is None
    with pytest.raises(RuntimeError, match="second time"):
        result.sum().backward()


def test_symbolic_sizes_and_running_statistics():
    compiled = None
    for rows in (10, 13):
        norm = torch.nn.BatchNorm1d(20)
        arguments = norm, make_leaf(rows, 20)
        compiled = check(
            lambda norm, x: (norm(x), norm.running_var * 1), *arguments, backward=True, compiled=compiled, dynamic=True
        )
    assert len(compiled.graphs) == 2


def test_no_gradient_enters_a_reentrant_checkpoint_before_the_graph():
    def run_program(wrap):
        layer, x, y = nn.Linear(9, 9), make_leaf(9), make_leaf(9)
        wrap(lambda a, b: (a.sin(), b.cos()))(checkpoint(layer, x, use_reentrant=True), y)[1].sum().backward()
        return layer.weight.grad, x.grad, y.grad

    assert assert_matches_eager(run_program)[0] is None


def test_a_checkpoint_with_dropout_where_nothing_needs_a_gradient():
    assert_matches_eager(
        lambda wrap: wrap(lambda x: checkpoint(F.dropout, x, use_reentrant=False) * 2)(torch.randn(67))
    )


@pytest.mark.parametrize("view", [torch.t, lambda x: x[1:], lambda x: x.t()[::2].t()])
def test_a_view_output_with_a_detached_alias(view):
    assert_matches_eager(lambda wrap: wrap(lambda x: ((y := view(x * 2)), y.detach(), y * 3))(make_leaf(5, 5)))


@pytest.mark.parametrize("view", [torch.Tensor.flatten, lambda x: x.t()[::2], lambda x: x])
def test_recomputation_does_not_read_a_mutated_input(view):
    def compute_result(x):
        y = F.gelu(view(x) + view(x))
        with torch.no_grad():
            x.mul_(0.5)
        return y

    assert_matches_eager(lambda wrap: (grad(wrap(compute_result)(x := make_leaf(6, 6)).sum(), x), x))


def test_equal_outputs_do_not_alias():
    first, second = compile_with_uopc(lambda x: (F.layer_norm(x, [9]), F.layer_norm(x, [9])))(make_leaf(3, 9))
    assert first.data_ptr() != second.data_ptr()
