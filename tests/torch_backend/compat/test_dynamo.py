"""The behaviours of Dynamo that `floats.py`, `aot_compile.py`, `profiler.py` and `dynamo.py` work around.

See `tests/unpatched.py`.
"""

import inspect

import pytest
import torch
from torch._dynamo.backends.debugging import aot_eager
from torch._guards import TracingContext

from tests.unpatched import only_torch_2_11


def test_a_float_attribute_makes_dynamic_tracing_restart():
    graphs = []

    def record_graph(graph, inputs):
        graphs.append(graph)
        return aot_eager(graph, inputs)

    norm = torch.nn.LayerNorm(3)
    torch.compiler.reset()
    with torch.no_grad():
        torch.compile(lambda x: norm(x), backend=record_graph, dynamic=True)(torch.ones(2, 3))
    assert len(graphs) == 2


def test_aot_compile_calls_the_backend_without_the_traced_code():
    class StopCompiling(BaseException):
        pass

    def report_traced_code(graph, inputs):
        raise StopCompiling(TracingContext.get().traced_code)

    torch.compiler.reset()
    with torch._dynamo.config.patch(enable_aot_compile=True), pytest.raises(StopCompiling) as stop:
        torch.compile(lambda x: x.sin(), backend=report_traced_code, fullgraph=True).aot_compile(((torch.ones(3),), {}))
    assert stop.value.args == ([],)


def test_dynamo_enters_a_profiler_range_even_without_a_profiler():
    def compute_sine(x):
        return x.sin()

    torch.compiler.reset()
    torch.compile(compute_sine, backend="eager")(torch.ones(3))
    (entry,) = torch._dynamo.eval_frame._debug_get_cache_entry_list(compute_sine)
    assert "record_pregraph_bytecode_enter" in entry.code.co_names


def test_the_sizes_that_one_compile_saw_make_another_dynamic():
    def count_graph_inputs(size):
        input_counts = []
        compiled = torch.compile(
            lambda x: x.sin(), backend=lambda graph, inputs: input_counts.append(len(inputs)) or graph
        )
        compiled(torch.ones(size))
        return input_counts

    torch.compiler.reset()
    assert (count_graph_inputs(3), count_graph_inputs(4)) == ([1], [2])


@only_torch_2_11
def test_compile_cannot_isolate_its_recompilations():
    assert "isolate_recompiles" not in inspect.signature(torch.compile).parameters
