"""A user-defined kernel, compiled once per input layout and called as a torch operator."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from uopc.codegen import ir
from uopc.codegen.ir import Op, UOp
from uopc.codegen.ir.index import compute_offset
from uopc.codegen.ir.verify import InvalidIR, verify_graph
from uopc.codegen.listing import Listing
from uopc.codegen.pipeline import generate_program
from uopc.codegen.schedule import Schedule, Variant
from uopc.codegen.schedule.contraction import tensorize_blocks
from uopc.codegen.targets.base import Target
from uopc.lowering import plan
from uopc.lowering.compat.tensors import is_dense_tensor, pytree
from uopc.lowering.dtypes import TO_TORCH
from uopc.lowering.plan import Storage

from .. import devices
from ..options import Options
from ..process import enter_compilation
from . import names
from .buffers import Buffer, Output
from .stores import build_sink
from .trace import KernelError, trace_loops
from .values import get_element_type

OutputFactory = Callable[..., Tensor | Sequence[Tensor]]
Scheduler = Callable[[Schedule], Schedule]
Launcher = Callable[[Sequence[Tensor]], list[Tensor]]
_KERNELS: dict[str, Kernel] = {}  # An FX graph refers to a kernel by its key.


def define(
    body: Callable[..., None] | None = None,
    /,
    *,
    out: OutputFactory | None = None,
    options: Mapping[str, Any] | None = None,
) -> Any:
    """Decorate a function that takes the input buffers, then the output buffers, and fills the outputs in loops.

    `out` takes the input tensors and returns a tensor with the shape and dtype of each output. By default there is one
    output, like the first input. `options` are those of `torch.compile`.
    """
    create_kernel = functools.partial(
        Kernel, out=out or _allocate_like_first, options=Options.parse_arguments(options=options)
    )
    return create_kernel if body is None else create_kernel(body)


def _allocate_like_first(first: Tensor, *others: Tensor) -> Tensor:
    return torch.empty_like(first)


class Kernel:
    def __init__(
        self, body: Callable[..., None], out: OutputFactory, options: Options, scheduler: Scheduler | None = None
    ) -> None:
        if not callable(body) or not callable(out):
            raise TypeError(
                f"a kernel's body and `out` must be callable, got {type(body).__name__} and {type(out).__name__}"
            )
        self.body, self.out, self.options, self.scheduler = body, out, options, scheduler
        self.name = getattr(body, "__name__", "kernel")
        # The random suffix keeps a cached graph of another process from matching this kernel.
        self.key = f"{names.mangle_name('kernel', self.name)}_{uuid.uuid4().hex}"
        self._launchers: dict[Any, Launcher] = {}
        _KERNELS[self.key] = self

    def scheduled(self, scheduler: Scheduler) -> Kernel:
        """Return this kernel with `scheduler(unscheduled_loops)` in place of the heuristic's schedule."""
        return Kernel(self.body, self.out, self.options, scheduler)

    def __call__(self, *inputs: Tensor) -> Any:
        _require_tensors(self.name, inputs)
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs):
            raise KernelError(f"{self.name} has no gradient: call it under no_grad, or in a torch.autograd.Function")
        outputs = torch.ops.uopc.run_kernel.default(self.key, list(inputs))
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def explain(self, *inputs: Tensor, target: str | None = None) -> Listing:
        """Return a listing that prints as the scheduled loops, and has the `schedule`, `stages` and `source`.

        `target` need not be present on this machine.
        """
        _require_tensors(self.name, inputs)
        resolved_target = (
            devices.parse_target_name(target, self.options) if target else self._get_target(inputs[0].device)
        )
        return self._generate_listing(self._build_storages(inputs), len(inputs), resolved_target)[0]

    def __repr__(self) -> str:
        return f"<uopc kernel {self.name}>"

    def _allocate_outputs(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Allocate dense outputs with the shapes and dtypes of the tensors that `out` returns."""
        examples = pytree.tree_leaves(self.out(*inputs))
        if not examples or not all(isinstance(example, Tensor) for example in examples):
            raise KernelError(f"the `out` of {self.name} must return one or more tensors")
        return [torch.empty_like(example, device=inputs[0].device) for example in examples]

    def _run_launcher(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        layouts = tuple([(t.shape, t.stride(), t.dtype, t.device) for t in inputs])
        key = layouts, devices.read_runtime_flags()
        if key not in self._launchers:
            self._launchers[key] = self._compile_launcher(inputs)
        return self._launchers[key](inputs)

    def _get_target(self, device: torch.device) -> Target:
        if (target := devices.get_device_target(device, self.options)) is None:
            raise KernelError(f"uopc has no target for the device {device}")
        return target

    def _build_storages(self, inputs: Sequence[Tensor]) -> list[Storage]:
        tensors = [*inputs, *self._allocate_outputs(inputs)]
        device_names = sorted({str(tensor.device) for tensor in tensors})
        if len(device_names) > 1:
            raise KernelError(f"the inputs of {self.name} must be on one device, got {', '.join(device_names)}")
        try:
            arguments = inspect.signature(self.body).bind(*tensors).arguments
        except TypeError as error:
            counts = f"{len(inputs)} inputs and {len(tensors) - len(inputs)} outputs"
            raise TypeError(f"{self.name} cannot take {counts}: {error}") from None
        labels = []
        for name, value in arguments.items():
            if isinstance(value, tuple):  # A variadic parameter.
                labels += [f"{name}[{index}]" for index in range(len(value))]
            else:
                labels.append(name)
        return [_build_storage(label, tensor) for label, tensor in zip(labels, tensors, strict=True)]

    def _trace_body(self, inputs: Sequence[Storage], outputs: Sequence[Storage]) -> UOp:
        input_buffers = [Buffer(s.name, s.shape, s.dtype, functools.partial(_load_element, s)) for s in inputs]
        output_buffers = [Output(s.name, s.shape, s.dtype) for s in outputs]
        trace, _ = trace_loops(
            lambda: self.body(*input_buffers, *output_buffers), lambda trace, _: set(trace.statements)
        )
        sink = build_sink(trace.statements, outputs)
        try:
            verify_graph(sink)
        except InvalidIR as error:
            raise KernelError(f"{self.name} cannot be compiled: {error}") from None
        return sink

    @enter_compilation()
    def _generate_listing(
        self, storages: Sequence[Storage], input_count: int, target: Target
    ) -> tuple[Listing, plan.Kernel]:
        sink = self._trace_body(storages[:input_count], storages[input_count:])
        identifiers = names.mangle_buffer_names([storage.name for storage in storages])
        unscheduled = Schedule.of(sink, target.machine)
        safe_sink, name = names.mangle_schedule(unscheduled, identifiers).sink, names.mangle_name("uopc", self.name)
        if not sink.src:
            listing = Listing(sink, target, generate_program(sink, name, target, [Variant(unscheduled)]))
        elif self.scheduler is None:
            listing = Listing(safe_sink, target, generate_program(safe_sink, name, target))
        else:
            schedule = self.scheduler(unscheduled)
            if not isinstance(schedule, Schedule) or unscheduled.replay(schedule.steps).sink is not schedule.sink:
                raise KernelError(
                    "a scheduler must return the `Schedule` that results from applying steps to its argument"
                )
            schedule = tensorize_blocks(schedule)
            program = generate_program(safe_sink, name, target, [Variant(names.mangle_schedule(schedule, identifiers))])
            # The listing shows the user's own names.
            listing = Listing(sink, target, dataclasses.replace(program, variants=[Variant(schedule)]))
        used_names = {node.arg for node in ir.find_nodes(sink, Op.BUFFER)}
        buffers = {identifiers[storage.name]: storage for storage in storages if storage.name in used_names}
        return listing, plan.Kernel(safe_sink, buffers, storages[0].device, ())

    def _compile_launcher(self, inputs: Sequence[Tensor]) -> Launcher:
        storages, device = self._build_storages(inputs), inputs[0].device
        listing, kernel = self._generate_listing(storages, len(inputs), self._get_target(device))
        runtime, program = devices.create_runtime(listing.target, device), listing.program
        runtime.load_image(runtime.link_programs([(program, listing.target.compile(program))]), {kernel.sink: program})
        call, table = runtime.build_kernel_call(kernel)
        argument_indices = [storages.index(storage) for storage in table.tensors]
        is_scatter = any(store.arg is not None for store in kernel.sink.src)
        layouts = [
            ([n.arg for n in s.shape], [n.arg for n in s.strides], TO_TORCH[s.dtype]) for s in storages[len(inputs) :]
        ]

        def launch_kernels(inputs: Sequence[Tensor]) -> list[Tensor]:
            outputs = [
                torch.empty_strided(shape, strides, dtype=dtype, device=device) for shape, strides, dtype in layouts
            ]
            tensors = [*inputs, *(output.zero_() if is_scatter else output for output in outputs)]
            call([tensors[index] for index in argument_indices], ())
            return outputs

        return launch_kernels


def _require_tensors(name: str, inputs: Sequence[Any]) -> None:
    if not inputs or not all(isinstance(tensor, Tensor) for tensor in inputs):
        type_names = [type(value).__name__ for value in inputs]
        raise TypeError(f"{name} takes one or more tensors, got {type_names}: pass a constant through a closure")


def _build_storage(name: str, tensor: Tensor) -> Storage:
    if not is_dense_tensor(tensor):
        raise KernelError(f"argument {name} must be a dense tensor, got {type(tensor).__name__} with {tensor.layout}")
    shape, strides = (tuple(map(ir.const, numbers)) for numbers in (tensor.shape, tensor.stride()))
    return Storage(name, get_element_type(tensor.dtype), tensor.device, shape, strides, name)


def _load_element(storage: Storage, index: tuple[UOp, ...]) -> UOp:
    return ir.load(ir.buffer(storage.name, storage.dtype), compute_offset(index, storage.strides)).cast(
        storage.dtype.compute_dtype
    )


torch.library.define("uopc::run_kernel", "(str kernel, Tensor[] inputs) -> Tensor[]")
torch.library.impl("uopc::run_kernel", "default", lambda key, inputs: _KERNELS[key]._run_launcher(inputs))
torch.library.register_fake("uopc::run_kernel", lambda key, inputs: _KERNELS[key]._allocate_outputs(inputs))
