"""Replays a compiled graph, calling a visitor at each kernel and each ATen call."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from uopc.codegen.ir import UOp
from uopc.lowering.plan import Call, Kernel, Storage, Value

from ...compiler import Compilation, load_runtimes
from ...runtime.base import Runtime
from ...runtime.module import build_module
from .snapshot import copy_tensors


class Breakpoint(NamedTuple):
    step: Kernel | Call
    run: Callable[[], Any]  # Runs the step. For an ATen call, returns its result.
    tensors: dict[Storage, torch.Tensor]  # The buffers of a kernel.
    sizes: dict[UOp, int]  # The values of a kernel's SIZE nodes.


Visitor = Callable[[Breakpoint], Any]


def build_stepper(compilation: Compilation) -> Callable[[Sequence[Any], Visitor], None]:
    """Return a function that runs the graph on copies of its inputs. Its visitor must return `stop.run()`."""
    runtimes = load_runtimes(compilation)

    def instrument_steps(visit: Visitor) -> Iterator[Call]:
        for index, step in enumerate(compilation.steps):
            if isinstance(step, Kernel):
                yield _instrument_kernel(step, f"kernel{index}", runtimes[step.device], visit)
            else:
                yield _instrument_call(step, visit) if step.reason else step

    def run_graph(inputs: Sequence[Any], visit: Visitor) -> None:
        module = build_module(dataclasses.replace(compilation.plan, steps=tuple(instrument_steps(visit))), runtimes)
        with torch.no_grad():
            module.forward(*copy_tensors(list(inputs)))

    return run_graph


def _instrument_call(call: Call, visit: Visitor) -> Call:
    def visit_call(*args: Any, **kwargs: Any) -> Any:
        return visit(Breakpoint(call, functools.partial(call.function, *args, **kwargs), {}, {}))

    return dataclasses.replace(call, function=visit_call)


def _instrument_kernel(kernel: Kernel, name: str, runtime: Runtime, visit: Visitor) -> Call:
    call, table = runtime.build_kernel_call(kernel)

    def visit_kernel(tensors: Sequence[torch.Tensor], sizes: Sequence[int]) -> None:
        operands = dict(zip(table.tensors, tensors, strict=True)), dict(zip(table.sizes, sizes, strict=True))
        visit(Breakpoint(kernel, functools.partial(call, tensors, sizes), *operands))

    arguments = tuple(storage.full_view for storage in table.tensors), tuple(table.sizes)
    return Call(Value(name), visit_kernel, arguments, {}, kernel.origins[-1])
