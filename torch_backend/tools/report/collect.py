"""Run a function under the compiler and collect a report."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch.fx import GraphModule

from uopc.codegen.ir import format_index
from uopc.codegen.listing import Listing
from uopc.codegen.pipeline import generate_program
from uopc.codegen.targets.base import Target
from uopc.lowering.plan import Call, Kernel, Storage, Value, View, iterate_leaves
from uopc.lowering.source_lines import find_source_lines

from ... import devices
from ...compiler import Compilation, compile_graph, get_graph_devices, iter_distinct_kernels, plan_graph
from ...options import Options
from ...process import enter_compilation
from ...runtime.module import build_module
from ..trial.recording import RecordedGraph, Trial
from .interface import Report
from .measure import measure_steps
from .records import FallbackReport, GraphReport, KernelReport, Timing


def explain(
    function: Callable[..., Any],
    /,
    *args: Any,
    target: str | None = None,
    options: Mapping[str, Any] | None = None,
    measure: bool = False,
    dynamic: bool | None = None,
    **kwargs: Any,
) -> Report:
    """Report how uopc compiles `function(*args, **kwargs)`, and its backward pass if it has one.

    `target` ("cpu:avx2", "cuda:sm_90", "hip:gfx942", "triton") needs no such device. `options` and `dynamic` are those
    of `torch.compile`. With `measure`, each kernel and ATen call is timed. The call's side effects are undone.
    """
    resolved_options = Options.parse_arguments(options=options)
    resolved_target = None if target is None else devices.parse_target_name(target, resolved_options)
    trial = Trial(function, args, kwargs)
    graphs, _ = trial.call_compiled(
        functools.partial(_compile_for_target, resolved_target),
        resolved_options,
        dynamic,
        max_recorded_calls=int(measure),
    )
    if measure and not all(_is_local(graph.compilation.source, resolved_target, resolved_options) for graph in graphs):
        raise ValueError(
            f"the code for {target!r} does not run on the device of these tensors, so it cannot be measured"
        )
    try:
        parts = [
            _build_graph_report(graph, n, measure_steps(graph) if measure else {}) for n, graph in enumerate(graphs, 1)
        ]
    finally:
        trial.snapshot.restore_state()  # Measuring advances the random state again.
    return Report(getattr(function, "__name__", type(function).__name__), parts, trial.left_to_eager)


def _get_main_devices(graph: GraphModule) -> set[torch.device]:
    """Return the devices of `graph`, ignoring the CPU if it only holds scalars for a GPU graph."""
    return {device for device in get_graph_devices(graph) if device.type != "cpu"} or get_graph_devices(graph)


def _is_local(graph: GraphModule, target: Target | None, options: Options) -> bool:
    return target is None or all(
        devices.get_device_target(device, options) == target for device in _get_main_devices(graph)
    )


@enter_compilation()
def _compile_for_target(target: Target | None, graph: GraphModule, options: Options, role: str) -> Compilation:
    """Compile `graph` for `target`. For another machine, only generate the source, and run the graph in ATen."""
    if target is None or _is_local(graph, target, options):
        return compile_graph(graph, options, role)
    targets = dict.fromkeys(_get_main_devices(graph), target)
    result = Compilation(
        f"{role} graph", graph, plan_graph(graph, devices.read_settings_with_targets(targets), role), targets
    )
    for kernel, name in iter_distinct_kernels(result):
        result.programs[kernel.device, kernel.sink] = generate_program(kernel.sink, name, target)
    result.module = build_module(plan_graph(graph, devices.read_settings_with_targets({}), role), {}, role)
    return result


def _build_graph_report(graph: RecordedGraph, number: int, timings: Mapping[Kernel | Call, Timing]) -> GraphReport:
    compilation = graph.compilation
    listings = {
        (device, sink): Listing(sink, compilation.targets[device], program)
        for (device, sink), program in compilation.programs.items()
    }
    steps: list[KernelReport | FallbackReport] = []
    producers: dict[Storage | Value | None, set[int]] = {}  # The indices of the steps that write each tensor.

    def find_producers(operands: Iterable[Any]) -> set[int]:
        keys = (item.storage if isinstance(item, View) else item for item in operands if isinstance(item, View | Value))
        indices: set[int] = set()
        for key in keys:
            indices.update(producers.get(key, ()), producers.get(getattr(key, "source", None), ()))
        return indices

    for step in compilation.steps:
        if isinstance(step, Kernel):
            predecessors = find_producers(
                storage.full_view for storage in step.buffers.values() if storage not in step.written
            )
            for storage in step.written:
                producers.setdefault(storage, set()).add(len(steps))
            steps.append(_build_kernel_report(step, listings[step.device, step.sink]))
        else:
            predecessors = find_producers(iterate_leaves(step.args, step.kwargs))
            producers[step.result] = {len(steps)} if step.reason else predecessors
            if not step.reason:
                continue
            origin = step.origin
            steps.append(FallbackReport(origin.operator, step.reason, [origin.node], find_source_lines([origin])))
        steps[-1].after, steps[-1].timing = sorted(predecessors), timings.get(step)
    assert compilation.module is not None
    targets = sorted({target.name for target in compilation.targets.values()})
    name = f"graph {number} ({graph.role})"
    return GraphReport(name, graph.role, targets, steps, graph.graph_break, compilation.source, compilation.module)


def _build_kernel_report(kernel: Kernel, listing: Listing) -> KernelReport:
    written = dict.fromkeys(kernel.written)
    return KernelReport(
        name=listing.name,
        schedule=listing.schedule,
        source=listing.source,
        nodes=[origin.node for origin in kernel.origins],
        operators=[origin.operator for origin in kernel.origins],
        lines=find_source_lines(kernel.origins),
        reads=[_describe_storage(storage) for storage in kernel.buffers.values() if storage not in written],
        writes=[_describe_storage(storage) for storage in written],
        boundaries=list(dict.fromkeys(kernel.boundaries)),
        listing=listing,
    )


def _describe_storage(storage: Storage) -> str:
    return f"{storage.dtype!r}[{', '.join(map(format_index, storage.shape))}]"
