"""With symbolic sizes, the code for a call depends on that call's sizes, and not on those of earlier calls."""

import pytest
import torch
import torch.nn.functional as F

from tests.support import Compiled, check, use_thread_count


def apply_head(x, w, v):
    return F.linear(F.rms_norm(F.linear(x, w), w.shape[:1]), v).softmax(-1)


def test_the_first_call_sizes_affect_neither_code_nor_results():
    w, v, x = torch.randn(96, 80), torch.randn(3000, 96), torch.randn(700, 80)
    outcomes = []
    for first in (4, 130, 5000):
        compiled = Compiled(apply_head, dynamic=True)
        compiled(torch.randn(first, 80), w, v)
        previous_graph_count = len(compiled.graphs)
        result = compiled(x, w, v)
        graph = compiled.graphs[previous_graph_count if len(compiled.graphs) > previous_graph_count else 0]
        outcomes.append((result, [graph.get_program(kernel).source for kernel in graph.kernels]))
    assert all(torch.equal(result, outcomes[0][0]) and code == outcomes[0][1] for result, code in outcomes)


def test_a_growing_length_is_compiled_a_few_times():
    compiled = Compiled(lambda q, k: (q @ k.T).softmax(-1) @ k, dynamic=True)
    for length in range(2, 1100):
        compiled(torch.ones(1, 24), torch.ones(length + (length == 24), 24))
    assert len(compiled.graphs) == 8


@pytest.mark.quick
def test_a_short_innermost_size_is_a_constant():
    compiled = check(lambda x: x.norm(dim=1), torch.randn(5000, 3), dynamic=True)
    check(lambda x: x.norm(dim=1), torch.randn(4000, 3), compiled=compiled)
    assert len(compiled.graphs) == 1 and len(compiled.graphs[0].plan.sizes) == 1


def test_extents_that_are_differences_or_quotients():
    def compute_result(x, y):
        return x[y.shape[0] :].sum(1), F.avg_pool1d(y.T, 30) * x[:7, :1].sum()

    compiled = None
    for long, short in ((100, 40), (125, 124), (101, 99), (3000, 35)):
        compiled = check(compute_result, torch.randn(long, 70), torch.randn(short, 71), compiled=compiled, dynamic=True)


def test_scratch_memory_of_a_column_sum_does_not_grow_with_the_threads():
    with use_thread_count(64):
        compiled = check(lambda x: x.sum(0), torch.randn(512, 16_384))
    (program,) = compiled.graphs[0].programs.values()
    assert not program.temporaries and max(launch.scratch.arg for launch in program.launches) <= 1 << 16
