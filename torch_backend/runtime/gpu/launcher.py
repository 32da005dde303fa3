"""Launches GPU kernels through `gpu_shim.c`, on the current stream, with memory from PyTorch's allocator."""

from __future__ import annotations

import ctypes
import dataclasses
import functools
import marshal
import struct
from collections.abc import Mapping, Sequence
from importlib import resources
from typing import Any

import torch

from uopc.codegen.ir import Op, UOp
from uopc.codegen.program import Launch, Program
from uopc.codegen.targets.gpu import GpuTarget
from uopc.codegen.toolchain import cc
from uopc.lowering.plan import LaunchGroup

from ..base import NO_SLOT, LaunchTable, NativeCall, Runtime
from .driver import Driver

# Kernels assume aligned buffers and 32-bit indices. The shim requests another variant if a call violates either.
UNALIGNED, LONG_INDICES, VARIANT_COUNT = 1, 2, 4


@functools.cache
def load_shim() -> Any:
    source = resources.files(__package__).joinpath("gpu_shim.c").read_text()
    return cc.load_library(cc.link_objects([cc.compile_c(source)])).uopc_launch


class GpuRuntime(Runtime):
    def __init__(self, target: GpuTarget, driver: Driver) -> None:
        super().__init__()
        self.target, self.driver, self.allocate = target, driver, driver.allocate
        self._sources: dict[UOp, str] = {}
        self._functions: dict[tuple[UOp, str], ctypes.Array[Any]] = {}  # Arrays of the shim's `Variant`.

    def link_programs(self, compiled: Sequence[tuple[Program, bytes]]) -> bytes:
        """Serialize each program as a separate module, with its source for the variants that are compiled later."""
        return marshal.dumps([(program.source, binary) for program, binary in compiled])

    def load_image(self, image: bytes, programs: Mapping[UOp, Program]) -> None:
        self.programs = programs
        for (sink, program), (source, binary) in zip(programs.items(), marshal.loads(image), strict=True):
            self._sources[sink] = source
            self._functions |= {
                (sink, launch.symbol): (ctypes.c_int64 * 2 * VARIANT_COUNT)() for launch in program.launches
            }
            self._load_variant(sink, 0, binary)

    def _load_variant(self, sink: UOp, variant: int, binary: bytes) -> None:
        for launch in self.programs[sink].launches:
            module, shared_bytes = self.target.get_entry_point(self.programs[sink], binary, launch.symbol)
            entry = self._functions[sink, launch.symbol][variant]
            entry[0] = shared_bytes  # Set first: another thread may launch as soon as the function is set.
            entry[1] = self.driver.load_function(module, launch.symbol, shared_bytes)

    def _compile_variant(self, sink: UOp, variant: int) -> None:
        program = dataclasses.replace(self.programs[sink], source=self._sources[sink])
        generalised = self.target.generalize_program(program, bool(variant & UNALIGNED), bool(variant & LONG_INDICES))
        self._load_variant(sink, variant, self.target.compile(generalised))

    def encode_launch(self, table: LaunchTable, sink: UOp, launch: Launch) -> None:
        buffer_count = sum(parameter.op is Op.BUFFER for parameter in self.programs[sink].parameters)
        variants_address = ctypes.addressof(self._functions[sink, launch.symbol])
        table.words.extend((variants_address, launch.threads, buffer_count, launch.null_argument_count))
        table.add_operand(launch.tasks)
        table.add_operand(launch.max_index)

    def build_native_call(self, run: LaunchGroup, table: LaunchTable) -> NativeCall:
        launch, words, get_address = load_shim(), table.words.tobytes(), torch.Tensor.data_ptr
        pack = struct.Struct(f"{4 + len(table.tensors) + len(table.sizes)}q").pack
        driver, stream, allocate = ctypes.addressof(self.driver.shim_struct), self.driver.stream, self.allocate
        sinks = [kernel.sink for kernel in run.kernels for _ in self.programs[kernel.sink].launches]
        slot, fixed_bytes = table.words[:2]
        arena_size_index = None if slot == NO_SLOT else slot - len(table.tensors)

        def run_kernels(tensors: Sequence[torch.Tensor], sizes: Sequence[int]) -> None:
            # The arena is freed on return. The allocator reuses it only for later work in this stream.
            arena_bytes = fixed_bytes if arena_size_index is None else sizes[arena_size_index]
            arena = allocate((arena_bytes,), (1,), torch.uint8) if arena_bytes else None
            arena_address, first_launch = 0 if arena is None else get_address(arena), 0
            while status := launch(
                words, pack(driver, stream(), arena_address, first_launch, *map(get_address, tensors), *sizes)
            ):
                if status > 0:
                    raise self.driver.create_error(status, "the launch of a compiled kernel")
                first_launch, variant = divmod(-1 - status, VARIANT_COUNT)
                self._compile_variant(sinks[first_launch], variant)

        return run_kernels
