"""AOTAutograd's analysis run is skipped for a pure inference graph, and for no other."""

import pytest
import torch
import torch.nn.functional as F

from tests.unpatched import compile_unpatched

TRACED_CALLS = []


@torch.compiler.allow_in_graph
def count_traced_call(x):
    TRACED_CALLS.append(type(x).__name__)
    return x + 1


def count_graph_runs(compiled, *arguments):
    """Return how often AOTAutograd runs the graph. Dynamo's own run has fake tensors, not functional ones."""
    TRACED_CALLS.clear()
    compiled(*arguments)
    return TRACED_CALLS.count("FunctionalTensor")


def test_torch_runs_a_pure_graph_twice():
    assert count_graph_runs(compile_unpatched(lambda x: count_traced_call(x)), torch.ones(3)) == 2


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_pure_graph_runs_once(mode, dynamic):
    weight = torch.nn.Parameter(torch.ones(3, 4).mul_(2))
    compiled = torch.compile(lambda x: count_traced_call(x).mul_(weight).t(), backend="uopc", dynamic=dynamic)
    with mode():
        assert count_graph_runs(compiled, torch.ones(3, 4)) == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x: count_traced_call(x.add_(1)),
        lambda x: (count_traced_call(x), x[1:]),
        lambda x: count_traced_call(x).split(2),
    ],
    ids=["mutation", "input alias", "output aliases"],
)
def test_a_visibly_impure_graph_is_analysed_without_a_failed_attempt(function):
    assert count_graph_runs(torch.compile(function, backend="uopc"), torch.ones(4)) == 2


def test_a_mutation_that_increments_no_version_is_found_by_the_trace():
    def normalize(x, mean, variance):
        return F.batch_norm(x, mean, variance, training=True)

    x = torch.randn(4, 3)
    actual, expected = ([torch.zeros(3), torch.ones(3)] for _ in range(2))
    torch.testing.assert_close(torch.compile(normalize, backend="uopc")(x, *actual), normalize(x, *expected))
    torch.testing.assert_close(actual, expected)


@torch.compiler.allow_in_graph
def apply_while_tracing(x, name):
    """Behave impurely only for AOTAutograd, so that Dynamo's example values predict a pure graph."""
    if type(x).__name__ != "FunctionalTensor":
        return x + 1
    if name == "alias":
        return x.view(-1)
    if name == "data":
        x.add_(1)
    elif name == "metadata":
        x.unsqueeze_(0)
    elif name == "grad mode":
        torch.set_grad_enabled(False)
    return (x + 1).view(-1)


@pytest.mark.parametrize("name", ["alias", "data", "metadata", "grad mode"])
def test_a_wrong_prediction_gives_the_result_of_the_full_analysis(name):
    def observe_call(compiled):
        x = torch.ones(3)
        with torch.enable_grad():
            result = compiled(x, name)
            return result.tolist(), x.tolist(), result.data_ptr() == x.data_ptr(), torch.is_grad_enabled()

    def function(x, name):
        return apply_while_tracing(x, name)

    actual = observe_call(torch.compile(function, backend="uopc"))
    assert actual == observe_call(compile_unpatched(function))


def test_an_operator_with_an_effect_still_runs(capfd):
    def print_message(x):
        torch.ops.aten._print("from the graph")
        return x + 1

    assert torch.compile(print_message, backend="uopc", fullgraph=True)(torch.ones(2)).tolist() == [2, 2]
    assert "from the graph" in capfd.readouterr().out
