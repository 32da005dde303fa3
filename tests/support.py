"""Shared test helpers: comparing compiled functions with eager, and running single kernels."""

import contextlib
import contextvars
import copy
import dataclasses
import os
import uuid
from pathlib import Path

import torch
from torch.utils import _pytree as pytree

from tests.codegen.runner import run_program
from uopc import backend, devices
from uopc.caching import graphs
from uopc.codegen.analysis.collisions import find_colliding_axes
from uopc.codegen.analysis.kernel import KernelAnalysis, estimate_point_count
from uopc.codegen.ir import format_ir
from uopc.codegen.pipeline import generate_program
from uopc.codegen.schedule import Variant
from uopc.codegen.targets.cpu import CpuTarget
from uopc.codegen.toolchain import cc
from uopc.compiler import compile_graph
from uopc.options import Options
from uopc.tools.checker.rounding import describe_difference

REPOSITORY_ROOT = Path(__file__).parents[1]
DEVICE = os.environ.get("UOPC_TEST_DEVICE", "cpu")
MIN_SCHEDULED_ITERATIONS = 1 << 16


def assert_scheduled(compilation):
    """Assert that no large kernel is left as a scalar loop, unless its iterations may store to the same address.

    Also assert that each group that was composed in order to be tiled is tiled.
    """
    for kernel in compilation.kernels:
        assert "outline(None)" not in compilation.get_program(kernel).schedule, format_ir(kernel.sink)
        axes = KernelAnalysis(kernel.sink).axes
        colliding = {axis for store in kernel.sink.src for axis in find_colliding_axes(store)}
        if (
            estimate_point_count(axes) >= MIN_SCHEDULED_ITERATIONS
            and estimate_point_count(axis for axis in axes if axis not in colliding) >= 16
        ):
            assert compilation.get_program(kernel).schedule, f"the schedule is empty for:\n{format_ir(kernel.sink)}"
    return compilation


_active_recorder = contextvars.ContextVar("active_recorder", default=None)


@dataclasses.dataclass(frozen=True)
class _RecordingOptions(Options):
    """The options of a backend call under a `Compiled`. They reach every graph, including those compiled lazily.

    Every graph's cache key includes the options, so `cache_salt` makes each lookup a miss. A restored graph would have
    no IR to inspect, and a test that patches the compiler must not leave an entry that other programs can hit.
    """

    cache_salt: str = ""
    recorder: object = dataclasses.field(default=None, repr=False)

    @staticmethod
    def parse_arguments(*arguments):
        options = Options.parse_arguments(*arguments)
        if (recorder := _active_recorder.get()) is None:
            return options
        recorder.traces += 1
        return _RecordingOptions(**dataclasses.asdict(options), cache_salt=uuid.uuid4().hex, recorder=recorder)


def _compile_and_record(graph, options, *arguments):
    compilation = compile_graph(graph, options, *arguments)
    if isinstance(options, _RecordingOptions):
        options.recorder.graphs.append(assert_scheduled(compilation))
    return compilation


# Backward graphs and size classes compile after the call returns, so these hooks stay installed.
backend.Options = _RecordingOptions
graphs.compile_graph = _compile_and_record


class Compiled:
    """`torch.compile(function, backend="uopc")`, with a record of each compiled graph and a count of backend calls."""

    def __init__(self, function, options=None, **settings):
        torch.compiler.reset()
        self.graphs, self.traces = [], 0
        self.function = torch.compile(function, backend="uopc", options=options, **{"fullgraph": True, **settings})

    def __call__(self, *args, **kwargs):
        token = _active_recorder.set(self)
        try:
            return self.function(*args, **kwargs)
        finally:
            _active_recorder.reset(token)

    @property
    def kernels(self):
        return [kernel for graph in self.graphs for kernel in graph.kernels]

    @property
    def fallbacks(self):
        return [call.origin.operator for graph in self.graphs for call in graph.fallbacks]


def reset_and_compile(function, **settings):
    """Compile `function` after clearing the in-memory caches, as in a new process."""
    torch.compiler.reset()
    return torch.compile(function, backend="uopc", fullgraph=True, **settings)


def clone_with_layout(value, dtype=None):
    """Copy `value` with its strides and offset. With `dtype`, convert floating-point tensors and modules to it."""
    if isinstance(value, torch.nn.Module):
        return copy.deepcopy(value).to(dtype) if dtype else copy.deepcopy(value)
    if not isinstance(value, torch.Tensor):
        return value
    data = value.detach()
    base = torch.empty(0, dtype=data.dtype, device=data.device).set_(data.untyped_storage().clone())
    if dtype and base.is_floating_point():
        base = base.to(dtype)
    clone = base.as_strided(data.shape, data.stride(), data.storage_offset())
    return clone.detach().requires_grad_(value.requires_grad)


def move_to_device(value):
    """Move a tensor or a module to `DEVICE`, keeping strides and offset."""
    if isinstance(value, torch.nn.Module):
        return value.to(DEVICE)
    if not isinstance(value, torch.Tensor) or value.device.type != "cpu" or DEVICE == "cpu":
        return value
    base = torch.empty(0, dtype=value.dtype).set_(value.untyped_storage()).to(DEVICE)
    return base.as_strided(value.shape, value.stride(), value.storage_offset()).requires_grad_(value.requires_grad)


def assert_same(actual, expected, exact=None, strides=True):
    """Assert that floats are within `assert_close`'s defaults, or have at most twice eager's error from `exact()`."""
    actual_leaves, expected_leaves = pytree.tree_leaves(actual), pytree.tree_leaves(expected)
    assert len(actual_leaves) == len(expected_leaves)
    for index, (actual_leaf, expected_leaf) in enumerate(zip(actual_leaves, expected_leaves, strict=True)):
        if not isinstance(expected_leaf, torch.Tensor):
            assert actual_leaf == expected_leaf
            continue
        compute_exact_leaf = exact and (lambda index=index: pytree.tree_leaves(exact())[index])
        mismatch = describe_difference(actual_leaf, expected_leaf, compute_exact_leaf, strides)
        assert mismatch is None, f"result {index} {mismatch}"


def compute_results(function, args, backward):
    """Call `function(*args)`. Return the outputs, the inputs after the call and, with `backward`, the gradients."""
    torch.manual_seed(0)
    outputs = function(*args)
    inputs = [leaf for leaf in pytree.tree_leaves(args) if isinstance(leaf, torch.Tensor)]
    if not backward:
        return outputs, inputs
    parameters = [parameter for arg in args if isinstance(arg, torch.nn.Module) for parameter in arg.parameters()]
    sources = [source for source in inputs + parameters if source.requires_grad]
    roots = [leaf for leaf in pytree.tree_leaves(outputs) if isinstance(leaf, torch.Tensor) and leaf.requires_grad]
    generator = torch.Generator().manual_seed(1)
    cotangents = [torch.randn(root.shape, generator=generator).bfloat16().to(root) for root in roots]
    gradients = torch.autograd.grad(roots, sources, cotangents, allow_unused=True)
    return outputs, inputs, [None if gradient is None else gradient.contiguous() for gradient in gradients]


def check(function, *args, backward=False, kernels=None, fallbacks=(), compiled=None, **settings):
    """Assert that uopc returns eager's results, with `kernels` kernels and exactly the ATen calls in `fallbacks`.

    None for either accepts any. Pass modules among `args`, so that each run has its own copy.
    Pass an earlier return value as `compiled` to call it again.
    """
    compiled = compiled or Compiled(function, **settings)
    args = pytree.tree_map(move_to_device, args)

    def run_on_copies(callee, dtype=None):
        return compute_results(callee, pytree.tree_map(lambda value: clone_with_layout(value, dtype), args), backward)

    assert_same(run_on_copies(compiled), run_on_copies(function), lambda: run_on_copies(function, torch.float64))
    if fallbacks is not None:
        assert sorted(set(compiled.fallbacks)) == sorted(fallbacks)
    if kernels is not None:
        assert len(compiled.kernels) == kernels
    return compiled


@contextlib.contextmanager
def use_thread_count(count):
    previous_count = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)


def _get_host_target():
    return CpuTarget(devices.get_device_target(torch.device("cpu"), Options()).isa, threads=2)


def run_kernel(sink, buffers, sizes=None, schedule=None, target=None):
    """Compile one kernel and run it on flat NumPy arrays that end at guard pages. Return its error code."""
    target, sizes = target or _get_host_target(), sizes or {}
    program = generate_program(sink, "kernel", target, schedule and [Variant(schedule)])
    return run_program(program, cc.load_library(cc.link_objects([target.compile(program)])), buffers, sizes)
