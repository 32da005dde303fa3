"""Finds the first step of a graph whose result differs from ATen's, and whether the bug is in its IR or its code."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.fx import GraphModule, Interpreter, Node

from uopc.codegen.analysis.kernel import estimate_point_count
from uopc.codegen.ir import Op, toposort
from uopc.codegen.ir.arithmetic import get_numpy_dtype
from uopc.codegen.ir.interpret import interpret_kernel
from uopc.lowering.compat.tensors import pytree
from uopc.lowering.plan import Call, Kernel, Storage

from ...compiler import Compilation
from ..trial.snapshot import Snapshot, copy_tensors, overwrite_tensor
from ..trial.stepping import Breakpoint, build_stepper
from .float64_shadow import Float64Shadow
from .rounding import describe_difference

MAX_INTERPRETED_POINTS = 1 << 25  # The interpreter holds every point of a kernel's axes in memory.


class Reference(Interpreter):
    """ATen's value for each node of a graph, with its float64 shadow."""

    def __init__(self, graph: GraphModule, inputs: Sequence[Any]) -> None:
        super().__init__(graph, garbage_collect_values=False)
        self.shadow, arguments = Float64Shadow(), copy_tensors(list(inputs))
        with torch.no_grad(), self.shadow:
            self.run(*arguments, enable_io_processing=False)
        self.values = {node.name: value for node, value in self.env.items() if not _is_uninitialized(node)}

    def run_node(self, n: Node) -> Any:
        value = super().run_node(n)
        return value.zero_() if _is_uninitialized(n) else value

    def check_value(self, name: str, actual: Any) -> str | None:
        """Describe how `actual` differs from the reference for the node `name`, or return None.

        A value within tolerance is overwritten with the reference, so its rounding error does not reach later steps.
        """
        for actual_leaf, expected_leaf in zip(
            pytree.tree_leaves(actual), pytree.tree_leaves(self.values.get(name)), strict=False
        ):
            if isinstance(actual_leaf, torch.Tensor) and isinstance(expected_leaf, torch.Tensor):
                if problem := describe_difference(
                    actual_leaf,
                    expected_leaf,
                    lambda: self.shadow.get_shadow(expected_leaf),  # noqa: B023
                ):
                    return f"{name} {problem}"
                if actual_leaf.layout is torch.strided:
                    overwrite_tensor(actual_leaf, expected_leaf)
        return None


def _is_uninitialized(node: Node) -> bool:
    return str(node.target).startswith(("aten.empty", "aten.new_empty"))


class Divergence(NamedTuple):
    step: Kernel | Call
    problem: str
    suspects: list[Kernel | Call]  # `step`, and its producers whose results have no counterpart in ATen.
    is_codegen_bug: bool | None  # Whether the IR is correct and its machine code wrong. None if unknown.
    reference: Reference


class _DifferenceFound(Exception):
    pass


def locate_divergence(compilation: Compilation, inputs: Sequence[Any]) -> Divergence | None:
    """Run `compilation` on `inputs` step by step, and return the first step that differs from ATen, if any."""
    random_state, run = Snapshot(), build_stepper(compilation)
    last_writer = {storage: kernel for kernel in compilation.kernels for storage in kernel.written}
    reference = Reference(compilation.source, inputs)

    def find_first_difference(interpreted: Kernel | None = None) -> tuple[Kernel | Call, str] | None:
        differences = []

        def visit_step(stop: Breakpoint) -> Any:
            step = stop.step
            run_step = partial(_interpret_kernel, stop) if step is interpreted else stop.run
            result = run_step()
            if isinstance(step, Call):
                results = [(step.result.name, result)]
            else:
                finished = (storage for storage in step.written if last_writer[storage] is step)
                results = [(compilation.plan.contents.get(s, ""), stop.tensors[s]) for s in finished]
            for name, value in results:
                if problem := reference.check_value(name, value):
                    differences.append((step, problem))
                    raise _DifferenceFound
            return result

        random_state.restore_state()
        with contextlib.suppress(_DifferenceFound):
            run(inputs, visit_step)
        return differences[0] if differences else None

    if (first := find_first_difference()) is None:
        return None
    step, problem = first
    suspects = _find_suspects(compilation, step)
    kernels = [suspect for suspect in suspects if isinstance(suspect, Kernel)]
    interpretable = [kernel for kernel in kernels if _count_points(kernel) <= MAX_INTERPRETED_POINTS]
    for kernel in interpretable:
        if (rerun := find_first_difference(interpreted=kernel)) is None or rerun[0] is not step:
            return Divergence(kernel, problem, suspects, True, reference)
    return Divergence(step, problem, suspects, False if kernels and interpretable == kernels else None, reference)


def _find_suspects(compilation: Compilation, step: Kernel | Call) -> list[Kernel | Call]:
    """Return `step`, preceded by the kernels whose unchecked results it depends on."""
    if isinstance(step, Call):
        return [step]
    suspects: list[Kernel | Call] = []
    unchecked: set[Storage] = set(step.written)
    kernels = compilation.kernels
    for kernel in reversed(kernels[: kernels.index(step) + 1]):
        if not unchecked.isdisjoint(kernel.written):
            suspects.insert(0, kernel)
            unchecked.update(storage for storage in kernel.buffers.values() if storage not in compilation.plan.contents)
    return suspects


def _count_points(kernel: Kernel) -> int:
    return max(estimate_point_count(node.free) for node in toposort(kernel.sink))


def _interpret_kernel(stop: Breakpoint) -> None:
    """Run the kernel's IR in the interpreter instead of its machine code."""
    kernel = stop.step
    assert isinstance(kernel, Kernel)
    memory = {name: _view_as_bytes(stop.tensors[storage]) for name, storage in kernel.buffers.items()}
    arrays = {name: memory[name].cpu().numpy().view(get_numpy_dtype(s.dtype)) for name, s in kernel.buffers.items()}
    interpret_kernel(
        kernel.sink, arrays, {size.arg.name: value for size, value in stop.sizes.items() if size.op is Op.SIZE}
    )
    for store in kernel.sink.src:
        memory[store.array.arg].copy_(torch.from_numpy(arrays[store.array.arg].view(np.uint8)))


def _view_as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Return the bytes from the first element of `tensor` to its last, as a kernel indexes them."""
    last_offset = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided([last_offset + 1 if tensor.numel() else 0], [1]).view(torch.uint8)
