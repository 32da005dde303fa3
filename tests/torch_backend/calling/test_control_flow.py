"""Control flow operators, graph breaks, and sizes and scalars that are known only at run time."""

import pytest
import torch
from torch._higher_order_ops import map as map_over
from torch._higher_order_ops.scan import scan

from tests.support import Compiled, assert_same, check


def count_body_kernels(compiled):
    return [len(graph.kernels) for graph in compiled.graphs if graph.name.startswith("body")]


def run_branch(x, w):
    return torch.cond(x.sum() > 0, lambda x: (x * w).sin().softmax(-1), lambda x: (x - w).cos() * 2, (x,)) + 1


@pytest.mark.parametrize("dynamic", [False, True])
def test_both_branches_of_cond_are_compiled(dynamic):
    compiled = Compiled(run_branch, dynamic=dynamic)
    for sign, rows in ((1, 5), (-1, 5), (-1, 9 if dynamic else 5)):
        check(run_branch, sign * torch.rand(rows, 67), torch.randn(67), compiled=compiled, fallbacks=["cond"])
    assert count_body_kernels(compiled) == [1, 1]


@pytest.mark.quick
def test_gradients_through_cond():
    compiled = Compiled(run_branch)
    for sign in (1, -1):
        x, w = (sign * torch.rand(5, 67)).requires_grad_(), torch.randn(67, requires_grad=True)
        check(run_branch, x, w, backward=True, compiled=compiled, fallbacks=["cond"])
    assert len(count_body_kernels(compiled)) == 4


def test_while_loop_with_a_nested_cond():
    def compute_result(x, steps):
        def run_step(i, x):
            return i + 1, torch.cond(i % 2 == 0, lambda x: x * 0.5, lambda x: x.tanh() + i, (x,))

        return torch.while_loop(lambda i, x: i < steps, run_step, (torch.tensor(0), x))

    compiled = Compiled(compute_result)
    for steps in (0, 1, 5):
        check(
            compute_result,
            torch.randn(67, 3).t(),
            torch.tensor(steps),
            compiled=compiled,
            fallbacks=["cond", "while_loop"],
        )
    assert len(count_body_kernels(compiled)) == 4
    assert all(count_body_kernels(compiled))


def test_a_loop_that_counts_in_python_integers():
    def compute_result(x):
        return torch.while_loop(lambda i, x: i < x.shape[0], lambda i, x: (i + 1, x * 0.5 + i), (0, x))[1]

    check(compute_result, torch.randn(4, 19), fallbacks=["while_loop"])


def test_a_body_accepts_strides_that_differ_from_the_trace():
    def compute_result(x):
        total, rows = scan(lambda carry, row: (carry + row, (carry * row).sin()), torch.zeros(5, 7), x)
        return total, rows.contiguous(), map_over(lambda row: row.exp().sum(0), x)

    x = torch.randn(7, 5, 3).permute(2, 1, 0)
    compiled = Compiled(compute_result)
    assert_same(compiled(x), compute_result(x), strides=False)
    assert len(count_body_kernels(compiled)) == 2


def test_a_repeated_region_is_compiled_once():
    @torch.compiler.nested_compile_region
    def apply_layer(x, w):
        return (x * w).sigmoid() + x

    def compute_result(x, w):
        return apply_layer(apply_layer(apply_layer(x, w), w * 2), w * 3)

    assert count_body_kernels(
        check(compute_result, torch.randn(5, 67), torch.randn(67), fallbacks=["invoke_subgraph"])
    ) == [1]
    x, w = torch.randn(5, 67, requires_grad=True), torch.randn(67, requires_grad=True)
    check(compute_result, x, w, backward=True, fallbacks=["invoke_subgraph"])


@pytest.mark.quick
def test_graph_breaks():
    def compute_result(x):
        y = x.sin()[:, ::2]
        y = y * 2 if y.sum() > 0 else y - 1
        torch._dynamo.graph_break()
        return y.mul_(3).softmax(0), x.t()

    compiled = check(
        compute_result, torch.rand(5, 67, requires_grad=True), backward=True, fullgraph=False, fallbacks=None
    )
    assert len(compiled.graphs) == 6


@pytest.mark.parametrize("captured", [False, True])
def test_data_dependent_sizes(captured):
    def compute_result(x, count):
        selected = x[x > 0] * 2
        positions = (x > 0.5).nonzero()
        n = count.sum().item()
        torch._check(n >= 0)
        return selected.exp(), selected.sum(), positions + 1, positions.sum(0), torch.arange(n) * n + torch.ones(3, n)

    with torch._dynamo.config.patch(capture_scalar_outputs=captured, capture_dynamic_output_shape_ops=captured):
        compiled = Compiled(compute_result, fullgraph=captured)
        for positive_count, count in ((150, 19), (0, 0), (1, 1), (17, 16))[: None if captured else 2]:
            x = torch.where(torch.randperm(201) < positive_count, torch.rand(201) + 0.1, -1).view(3, 67)
            check(compute_result, x, torch.tensor(count), compiled=compiled, fallbacks=None)
    assert not captured or (len(compiled.graphs) == 1 and compiled.kernels)


def test_scalars_read_from_tensors():
    def compute_result(x, scale, flag, shift):
        return x * scale.item() + shift.item(), x * flag.item(), shift.item() // 2, scale.item() * 2

    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        compiled = Compiled(compute_result)
        for values in ((0.1, True, -7), (-3e30, False, 1 << 40)):
            check(compute_result, torch.randn(67), *map(torch.tensor, values), compiled=compiled, fallbacks=None)
    assert len(compiled.graphs) == 1


def test_a_float_argument_that_changes():
    def compute_result(x, scale, steps):
        return (x * scale + 1 / scale).clamp(max=scale), x.half() * scale, x + steps

    compiled = Compiled(compute_result, dynamic=True)
    for scale, steps in ((0.5, 2), (0.1, -3), (-2.5, 5), (1e-3, 1 << 33)):
        check(compute_result, torch.randn(67), scale, steps, compiled=compiled)


def test_a_changing_float_does_not_recompile_elementwise_arithmetic():
    compiled = Compiled(lambda x, scale: x * scale + scale, dynamic=True)
    x = torch.randn(67)
    for scale in (0.5, 0.1, -2.5):
        assert_same(compiled(x, scale), x * scale + scale)
    assert len(compiled.graphs) == 1
