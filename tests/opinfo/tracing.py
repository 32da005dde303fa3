"""Compares the strides that an operator is traced with against real eager's. It takes milliseconds for an input."""

from collections import Counter

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

from uopc.lowering.compat.call_corrections import CORRECTIONS
from uopc.lowering.passes.decompositions import get_decomposition_table

from .compare import copy_argument, describe_samples


def get_strides(results):
    """Return the strides of each dense tensor in `results`, omitting dimensions of size 1."""
    tensors = (x for x in pytree.tree_leaves(results) if isinstance(x, torch.Tensor) and x.layout is torch.strided)
    return [[int(s) for n, s in zip(x.shape, x.stride(), strict=True) if n > 1 and x.numel()] for x in tensors]


class CorrectedCalls(torch.overrides.TorchFunctionMode):
    """Applies `CORRECTIONS`, as the pass over Dynamo's graph does."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        is_corrected = function in CORRECTIONS and isinstance(result, torch.Tensor)
        return CORRECTIONS[function](result, *args, **(kwargs or {})) if is_corrected else result


def trace_operator(operator, sample, dynamic):
    """Trace `operator` as AOTAutograd does. Return the results' strides and the names of the graph's operators."""
    leaves, structure = pytree.tree_flatten(sample)

    def call_operator(*tensors):
        remaining_tensors = iter(tensors)
        args, kwargs = structure.unflatten(
            [next(remaining_tensors) if isinstance(x, torch.Tensor) else x for x in leaves]
        )
        with CorrectedCalls():
            return pytree.tree_leaves(operator(*args, **kwargs))

    mode = "symbolic" if dynamic else "fake"
    trace = make_fx(
        dispatch_functionalize(call_operator, FunctionalTensorMode()),
        get_decomposition_table(),
        mode,
        _allow_non_fake_inputs=True,
    )
    with enable_python_dispatcher():
        graph = trace(*(x.detach() for x in leaves if isinstance(x, torch.Tensor))).graph
    results = [node.meta["val"] for node in graph.output_node().args[0] if isinstance(node, torch.fx.Node)]
    return get_strides(results), dict.fromkeys(node.target.__name__ for node in graph.nodes if callable(node.target))


def trace_job(job):
    verdicts, failures, operator = Counter(), [], job.operator.op
    for sample in job.generate_samples():
        verdict = "eager raises"
        try:
            args, kwargs = pytree.tree_map(copy_argument, sample)
            expected, verdict = get_strides(operator(*args, **kwargs)), "cannot be traced alone"
            actual, names = trace_operator(operator, sample, "dynamic" in job.modes)
        except Exception:
            verdicts[verdict] += 1
            continue
        verdicts["match" if actual == expected else "wrong"] += 1
        if actual != expected:
            failures.append(f"{describe_samples(sample)}: {actual}, where eager has {expected}, by {' '.join(names)}")
    return {"job": job.name, "inputs": verdicts, "failures": failures}
