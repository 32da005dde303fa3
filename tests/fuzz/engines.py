"""Two ways to run an aten graph that expose memory errors: the interpreter with poisoned buffers, and guard pages."""

import ctypes
import dataclasses
import mmap
from unittest import mock

import numpy as np
import torch

from tests.support import assert_scheduled
from uopc import compiler, devices
from uopc.codegen.ir import ZERO, Op, find_nodes
from uopc.codegen.ir.arithmetic import get_numpy_dtype
from uopc.codegen.ir.interpret import interpret_kernel
from uopc.codegen.ir.verify import verify_graph
from uopc.lowering.memory import compute_storage_bytes
from uopc.lowering.plan import LaunchGroup
from uopc.runtime import module
from uopc.runtime.base import LaunchTable
from uopc.runtime.cpu import CpuRuntime

POISON = 0xFF  # NaN in every float type.
_mprotect = ctypes.CDLL(None).mprotect


def compute_extent(shape, strides):
    return 0 if 0 in shape else 1 + sum((extent - 1) * stride for extent, stride in zip(shape, strides, strict=True))


def allocate_poisoned(shape, strides, dtype):
    tensor = torch.empty_strided(shape, strides, dtype=dtype)
    tensor.untyped_storage().fill_(POISON)
    return tensor


class InterpretingRuntime:
    """Runs each fused kernel in the reference interpreter, in an arena with the memory plan's layout."""

    def get_allocator(self, typical_bytes):
        return allocate_poisoned

    def build_launch_table(self, run):
        external_storages = dict.fromkeys(
            storage for kernel in run.kernels for storage in kernel.buffers.values() if storage not in run.offsets
        )
        sizes = [run.arena, *run.offsets.values(), *map(compute_storage_bytes, run.offsets)]
        sizes += (size for kernel in run.kernels for size in find_nodes(kernel.sink, Op.SIZE))
        return LaunchTable(external_storages, dict.fromkeys(sizes))

    def build_native_call(self, run, table):
        def run_kernels(tensors, size_values):
            sizes = dict(zip(table.sizes, size_values, strict=True))
            arena = np.full(sizes[run.arena], POISON, np.uint8)
            memory = {
                storage: arena[sizes[offset] :][: sizes[compute_storage_bytes(storage)]]
                for storage, offset in run.offsets.items()
            }
            for storage, tensor in zip(table.tensors, tensors, strict=True):
                length = compute_extent(tensor.shape, tensor.stride()) * tensor.itemsize
                memory[storage] = np.frombuffer((ctypes.c_char * length).from_address(tensor.data_ptr()), np.uint8)
            sizes_by_name = {size.arg.name: value for size, value in sizes.items() if size.op is Op.SIZE}
            for kernel in run.kernels:
                verify_graph(kernel.sink)
                arrays = {
                    name: memory[storage].view(get_numpy_dtype(storage.dtype))
                    for name, storage in kernel.buffers.items()
                }
                if error_codes := interpret_kernel(kernel.sink, arrays, sizes_by_name):
                    raise RuntimeError(f"a kernel reported the error codes {error_codes}")

        return run_kernels


def compile_interpreted(graph, options, role="inference"):
    """Replace `compile_graph` with a version that interprets each kernel."""
    cpu = torch.device("cpu")
    settings = devices.read_settings([cpu], options)
    plan = compiler.plan_graph(graph, settings, role)
    graph_module = module.build_module(plan, {cpu: InterpretingRuntime()}, role)
    return compiler.Compilation(role, graph, plan, settings.targets, module=graph_module)


class GuardPages:
    """Allocates tensors that are adjacent to an inaccessible page: at their end if `at_end`, else at their start."""

    def __init__(self, at_end):
        self.at_end = at_end

    def allocate_tensor(self, shape, strides, dtype):
        length, page = compute_extent(shape, strides) * dtype.itemsize, mmap.PAGESIZE
        if not length:
            return torch.empty_strided(shape, strides, dtype=dtype)
        data_bytes = -(-length // page) * page
        block = torch.frombuffer(mmap.mmap(-1, data_bytes + 2 * page), dtype=torch.uint8).fill_(POISON)
        for guard in (0, page + data_bytes):
            assert _mprotect(ctypes.c_void_p(block.data_ptr() + guard), ctypes.c_size_t(page), 0) == 0
        start = page + (data_bytes - length if self.at_end else 0)
        return torch.from_numpy(block.numpy()[start : start + length]).view(dtype).as_strided(shape, strides)

    def copy_tensor(self, tensor):
        length = compute_extent(tensor.shape, tensor.stride())
        flat = self.allocate_tensor((length,), (1,), tensor.dtype).copy_(tensor.as_strided((length,), (1,)))
        return flat.as_strided(tensor.shape, tensor.stride())

    def compile_graph(self, graph, options, role="inference"):
        """Compile `graph` with every buffer between guard pages instead of in an arena."""

        def plan_without_arenas(*arguments, planner=compiler.plan_graph):
            plan = planner(*arguments)
            steps = (
                LaunchGroup(step.kernels, {}, {}, ZERO) if isinstance(step, LaunchGroup) else step
                for step in plan.steps
            )
            return dataclasses.replace(plan, steps=tuple(steps))

        def allocate_guarded(shape, strides, dtype):
            return self.allocate_tensor(shape, strides, dtype)

        with (
            mock.patch.object(compiler, "plan_graph", plan_without_arenas),
            mock.patch.object(CpuRuntime, "get_allocator", lambda *_: allocate_guarded),
        ):
            return assert_scheduled(compiler.compile_graph(graph, options, role))
