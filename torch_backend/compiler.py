"""The pipeline: the lists of graph passes, and then generating and compiling kernels and building the module."""

from __future__ import annotations

import contextlib
import itertools
import logging
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, wait
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import GraphModule, Node

from uopc.codegen.ir import UOp
from uopc.codegen.offsets import find_kernel_instances
from uopc.codegen.pipeline import generate_program
from uopc.codegen.program import Program
from uopc.codegen.schedule import Variant
from uopc.codegen.targets.base import Target
from uopc.codegen.toolchain import triton
from uopc.lowering.aliasing import return_updated_inputs
from uopc.lowering.compat.call_corrections import apply_call_corrections
from uopc.lowering.compat.mutations import preserve_mutated_strides
from uopc.lowering.copies import eliminate_copies
from uopc.lowering.fusion import fuse_kernels
from uopc.lowering.graph import lower_graph
from uopc.lowering.memory import plan_memory
from uopc.lowering.names import build_kernel_name
from uopc.lowering.passes.complex_numbers import eliminate_complex_tensors
from uopc.lowering.passes.foreach import unroll_foreach
from uopc.lowering.passes.interpolation import restore_weighted_sums
from uopc.lowering.passes.layouts import assign_layouts, save_images_channels_last
from uopc.lowering.passes.library_calls import select_library_calls, split_convolution_biases
from uopc.lowering.passes.masks import remove_trivial_masks
from uopc.lowering.passes.partition import Partition, find_saved_by_eager, partition_graph
from uopc.lowering.passes.recomputation import choose_recomputation
from uopc.lowering.plan import Call, Kernel, LaunchGroup, Plan, find_frozen_buffers, iterate_leaves
from uopc.lowering.settings import Settings

from . import devices
from .autotune import tune_schedules
from .compile_queue import CompileQueue
from .counters import PROCESS_STATISTICS
from .options import Options
from .process import enter_compilation
from .progress import show_progress, track_progress
from .runtime.base import Runtime
from .runtime.module import build_module

KernelKey = tuple[torch.device, UOp]  # Identical kernels have the same key.
ProgramGenerator = Callable[[UOp, str, Target, Sequence[Variant] | None], Program]

log = logging.getLogger("uopc")
_graph_counter = itertools.count()


class CompileError(RuntimeError):
    """uopc could not compile a graph. It never falls back to running such a graph eagerly."""


@dataclass
class Compilation:
    """The results of each stage of the pipeline for one graph."""

    name: str
    source: GraphModule
    plan: Plan
    targets: Mapping[torch.device, Target]
    programs: dict[KernelKey, Program] = field(default_factory=dict)
    images: dict[torch.device, bytes] = field(default_factory=dict)  # The linked machine code.
    module: GraphModule | None = None
    key: str | None = None  # The key of its entry in the disk cache.

    @property
    def steps(self) -> list[Kernel | Call]:
        return [
            item for step in self.plan.steps for item in (step.kernels if isinstance(step, LaunchGroup) else [step])
        ]

    @property
    def kernels(self) -> list[Kernel]:
        return [kernel for step in self.plan.steps if isinstance(step, LaunchGroup) for kernel in step.kernels]

    @property
    def fallbacks(self) -> list[Call]:
        return [step for step in self.plan.steps if isinstance(step, Call) and step.reason]

    def get_program(self, kernel: Kernel) -> Program:
        return self.programs[kernel.device, kernel.sink]


@contextlib.contextmanager
def prepare_dynamo_graph(graph: GraphModule, replacements: Mapping[Node, Callable[..., Any]]) -> Iterator[None]:
    """Run the passes on Dynamo's `graph`, for tracing in this context. Each of `replacements` is a node's target."""
    remove_trivial_masks(graph)
    with apply_call_corrections(graph, replacements), preserve_mutated_strides():
        yield


def partition_joint_graph(joint: GraphModule, settings: Settings, *args: Any, **options: Any) -> Partition:
    """Run the passes from a `joint` graph to a forward and a backward. AOTAutograd supplies `args` and `options`."""
    saved_by_eager = find_saved_by_eager(joint.graph)
    choose_recomputation(joint.graph, settings.targets)
    partition = partition_graph(joint, saved_by_eager, *args, **options)
    save_images_channels_last(partition.forward, partition.backward, options["num_fwd_outputs"])
    return partition


def plan_graph(graph: GraphModule, settings: Settings, role: str) -> Plan:
    """Run the passes from an aten `graph`, which they modify, to fused kernels with a memory plan."""
    unroll_foreach(graph.graph)
    eliminate_complex_tensors(graph.graph)
    restore_weighted_sums(graph.graph)
    return_updated_inputs(graph.graph)
    library_calls = select_library_calls(graph, settings)
    split_convolution_biases(library_calls, settings)
    orders = assign_layouts(graph.graph, settings, library_calls, is_inference=role == "inference")
    plan = lower_graph(graph, settings, library_calls, orders, trusted_strides=role not in ("backward", "body"))
    plan = eliminate_copies(plan)
    plan = fuse_kernels(plan, settings.targets)
    return plan_memory(plan, frees_inputs=role == "backward")


def compile_graph(
    graph: GraphModule, options: Options, role: str = "inference", settings: Settings | None = None
) -> Compilation:
    """Compile and load an aten `graph`, under the current settings unless `settings` is passed.

    The module of a backward takes its inputs as one list and clears it, so that each is freed after its last use.
    """
    name = f"{role} graph {next(_graph_counter)}"
    with enter_compilation() as workers, show_progress(f"lowering {name}"):
        with _raise_compile_error(name):
            if options.renderer == "triton":
                triton.import_triton_module("triton")  # Raises with installation instructions if Triton is missing.
            settings = settings or devices.read_settings(get_graph_devices(graph), options)
            driver = workers.submit(devices.load_cpu_driver, settings.targets.values())
            compilation = Compilation(name, graph, plan_graph(graph, settings, role), settings.targets)
            tuned = {}
            if options.autotune:
                tuned = tune_schedules(compilation.kernels, settings.targets, options.autotune_seconds, workers)
        binaries = _compile_kernels(compilation, tuned, workers)
        with _raise_compile_error(name):
            _link_binaries(compilation, binaries)
            wait([driver])  # If it failed, a graph that needs it raises the error again below.
            load_compilation(compilation, role)
    return compilation


def _compile_kernels(
    compilation: Compilation, tuned: Mapping[KernelKey, Sequence[Variant]], workers: Executor
) -> dict[KernelKey, bytes]:
    """Return the binary of each distinct kernel. `workers` run the toolchain while the next kernel is generated."""
    kernel_count = len({(kernel.device, kernel.sink) for kernel in compilation.kernels})
    queues = {device: CompileQueue(target, workers, kernel_count) for device, target in compilation.targets.items()}
    programs = generate_programs(compilation, tuned)
    for (device, _), program in track_progress(f"kernels of {compilation.name}", programs, kernel_count):
        queues[device].add_program(program)
    for queue in queues.values():
        queue.submit_batch()
    binaries = {}
    for kernel in compilation.kernels:
        with _raise_compile_error(compilation.name, kernel):
            binaries[kernel.device, kernel.sink] = queues[kernel.device].wait_for_binary(
                compilation.get_program(kernel)
            )
    return binaries


def _link_binaries(compilation: Compilation, binaries: Mapping[KernelKey, bytes]) -> None:
    for device, target in compilation.targets.items():
        objects = [(compilation.programs[key], binary) for key, binary in binaries.items() if key[0] == device]
        compilation.images[device] = devices.create_runtime(target, device).link_programs(objects)


def generate_programs(
    compilation: Compilation,
    tuned: Mapping[KernelKey, Sequence[Variant]],
    generator: ProgramGenerator = generate_program,
) -> Iterator[tuple[KernelKey, Program]]:
    """Generate the program of each distinct kernel, store it in `compilation`, and yield it with its key."""
    frozen, targets = find_frozen_buffers(compilation.kernels), compilation.targets
    shareable_keys = (
        key
        for key in frozen
        if targets[key[0]].machine.supports_offset_arguments and not frozen[key] and key not in tuned
    )
    offset_instances = find_kernel_instances(sink for _, sink in shareable_keys)
    generated: dict[KernelKey, Program] = {}
    for kernel, name in iter_distinct_kernels(compilation):
        key, target = (kernel.device, kernel.sink), targets[kernel.device]
        instance = offset_instances.get(kernel.sink) if target.machine.supports_offset_arguments else None
        shared_key = (kernel.device, instance.generic_kernel) if instance else key
        if shared_key not in generated:
            with _raise_compile_error(compilation.name, kernel):
                generated[shared_key] = generator(
                    shared_key[1], name, target.specialize_for_frozen(frozen[key]), tuned.get(key)
                )
        compilation.programs[key] = (
            instance.instantiate_program(generated[shared_key], name) if instance else generated[shared_key]
        )
        yield key, compilation.programs[key]


def load_runtimes(compilation: Compilation) -> dict[torch.device, Runtime]:
    runtimes = {device: devices.create_runtime(target, device) for device, target in compilation.targets.items()}
    for device, runtime in runtimes.items():
        programs = {key[1]: program for key, program in compilation.programs.items() if key[0] == device}
        runtime.load_image(compilation.images[device], programs)
    return runtimes


def load_compilation(compilation: Compilation, role: str) -> None:
    """Load the machine code of `compilation`, and build the module that calls it."""
    compilation.module = build_module(compilation.plan, load_runtimes(compilation), role)
    counts = len(compilation.kernels), len(compilation.programs), len(compilation.fallbacks)
    log.info("%s: %d kernels (%d distinct), %d ATen calls", compilation.name, *counts)
    PROCESS_STATISTICS.graphs += 1
    PROCESS_STATISTICS.kernels += len(compilation.kernels)
    PROCESS_STATISTICS.fallbacks += Counter(call.origin.operator for call in compilation.fallbacks)


def iter_distinct_kernels(compilation: Compilation) -> Iterator[tuple[Kernel, str]]:
    """Yield the first of each set of identical kernels, with a name that is unique within the graph."""
    name_counts: Counter[str] = Counter()
    first_kernels: dict[KernelKey, Kernel] = {}
    for kernel in compilation.kernels:
        if first_kernels.setdefault((kernel.device, kernel.sink), kernel) is kernel:
            name = build_kernel_name(kernel)
            name_counts[name] += 1
            yield kernel, name if name_counts[name] == 1 else f"{name}_v{name_counts[name]}"


def get_graph_devices(graph: GraphModule, meta_key: str = "val") -> set[torch.device]:
    """Return the devices of the fake tensors that the nodes of `graph` hold under `meta_key`."""
    values = iterate_leaves([node.meta.get(meta_key) for node in graph.graph.nodes])
    return {value.device for value in values if isinstance(value, torch.Tensor)}


@contextlib.contextmanager
def _raise_compile_error(graph_name: str, kernel: Kernel | None = None) -> Iterator[None]:
    """Re-raise any exception as a `CompileError` that names the graph and the kernel."""
    try:
        yield
    except Exception as error:
        location = f"kernel {build_kernel_name(kernel)} of {graph_name}" if kernel else graph_name
        raise CompileError(f"uopc could not compile {location}: {type(error).__name__}: {error}") from error
