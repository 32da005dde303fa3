"""Helpers for tests that demonstrate what torch does without uopc's patches.

Each such test passes while torch needs the workaround that it names. When it fails on a new release, restrict it
to the older ones, as `only_torch_2_11` does. Delete it and its workaround once no supported release runs it.
"""

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func

only_torch_2_11 = pytest.mark.skipif(torch.__version__ >= "2.12", reason="a behaviour of torch 2.11 that 2.16 lacks")
since_torch_2_16 = pytest.mark.skipif(torch.__version__ < "2.16", reason="a behaviour of torch 2.16 that 2.11 lacks")


def compile_unpatched(function, **settings):
    """Compile `function` with Dynamo, AOTAutograd and the min-cut partitioner, and run the graphs through ATen."""
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", **settings)


def run_both(program):
    """Return `program(wrap)` for a `wrap` that is `compile_unpatched`, and for one that leaves a function eager."""
    results = []
    for wrap in (compile_unpatched, lambda function: function):
        torch.manual_seed(0)
        results.append(program(wrap))
    return results


def trace_aten_graph(function, *arguments, **settings):
    """Return the aten graph, or the forward graph, that a backend would receive for `function(*arguments)`."""
    graphs = []

    def record_graph(graph, _):
        graphs.append(graph.graph)
        return make_boxed_func(graph)

    torch.compiler.reset()
    torch.compile(function, backend=aot_autograd(fw_compiler=record_graph), **settings)(*arguments)
    return graphs[0]


def get_traced_output(function, *arguments, **settings):
    """Return the fake tensor of the first output of `function(*arguments)`."""
    return trace_aten_graph(function, *arguments, **settings).output_node().args[0][0].meta["val"]


def make_leaf(*shape):
    return torch.randn(shape, requires_grad=True)
