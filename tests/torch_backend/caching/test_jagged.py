"""Jagged nested tensors through the backend's entry point, which computes cache keys of their graphs."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from tests.support import assert_same

FUNCTIONS = {
    "values": lambda x, weight: (x * weight[0]).sin().values(),
    "layer": lambda x, weight: F.layer_norm(F.linear(x, weight), (8,)),
    "rebuilt": lambda x, weight: torch.nested.nested_tensor_from_jagged(x.values() @ weight, x.offsets()) + x,
}


def run_on_jagged_input(function, lengths, backward):
    torch.manual_seed(0)
    rows, weight = (torch.randn(row_count, 8, requires_grad=backward) for row_count in (sum(lengths), 8))
    offsets = torch.tensor([0, *itertools.accumulate(lengths)])
    result = function(torch.nested.nested_tensor_from_jagged(rows, offsets), weight)
    values = result.values() if result.is_nested else result
    return values, torch.autograd.grad(values, (rows, weight), torch.randn_like(values)) if backward else ()


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_jagged_graphs_compile_with_a_cold_and_a_warm_cache(name, backward, tmp_path, monkeypatch):
    monkeypatch.setenv("UOPC_CACHE_DIR", str(tmp_path))
    for lengths in ((3, 5, 2), (4, 1, 6)):
        torch.compiler.reset()
        compiled = torch.compile(FUNCTIONS[name], backend="uopc", fullgraph=True)
        actual, expected = (run_on_jagged_input(callee, lengths, backward) for callee in (compiled, FUNCTIONS[name]))
        assert_same(actual, expected)
