"""Calls CPU kernels through `cpu_shim.c`, with the GIL released."""

from __future__ import annotations

import array
import contextlib
import ctypes
import dataclasses
import functools
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import torch

from uopc.codegen import ir
from uopc.codegen.ir import ZERO, ErrorCode, Op, UOp
from uopc.codegen.program import Launch, Program
from uopc.codegen.toolchain import cc
from uopc.lowering.plan import Kernel, LaunchGroup, Origin
from uopc.lowering.source_lines import describe_origins, find_indexing_origins

from ..compat.profiler import is_profiler_enabled
from .base import PACKED_ADDRESS, LaunchTable, NativeCall, Runtime, check_storage_allocated, list_launches
from .cpu_blocks import LARGE_BYTES, allocate_on_huge_pages, create_caching_allocator
from .cpu_table import SizeBytecode, compute_wait_counts
from .hoisting import cache_per_weights

LaunchCallback = ctypes.CFUNCTYPE(None, ctypes.c_int64)
_OUT_OF_MEMORY = 4
_ERROR_BITS = 8  # An error code holds the failed launch's index above these bits.


@functools.cache
def load_driver() -> Any:
    source = resources.files(__package__).joinpath("cpu_shim.c").read_text()
    return cc.load_library(cc.link_objects([cc.compile_c(source)]))


@functools.cache
def get_torch_pool() -> bytes:
    """Return the C driver's `Pool` structure for PyTorch's intra-op thread pool."""
    library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"))
    functions = library.torch_parallel_for, library.torch_get_num_threads
    return struct.pack("2P", *(ctypes.cast(function, ctypes.c_void_p).value for function in functions))


class CpuRuntime(Runtime):
    _library: ctypes.CDLL

    def __init__(self) -> None:
        super().__init__()
        self.addresses: dict[tuple[UOp, str], int] = {}
        self._wait_counts: Iterator[int] = iter(())  # For the launches that are not yet in the table.

    def link_programs(self, compiled: Sequence[tuple[Program, bytes]]) -> bytes:
        return cc.link_objects(list(dict.fromkeys(binary for _, binary in compiled))) if compiled else b""

    def load_image(self, image: bytes, programs: Mapping[UOp, Program]) -> None:
        if programs:
            self.bind_library(cc.load_library(image), programs)

    def bind_library(self, library: ctypes.CDLL, programs: Mapping[UOp, Program]) -> None:
        """Look up the launches of `programs` in `library`."""
        self._library, self.programs = library, programs
        for sink, program in programs.items():
            for launch in program.launches:
                self.addresses[sink, launch.symbol] = ctypes.cast(library[launch.symbol], ctypes.c_void_p).value or 0

    def get_allocator(self, typical_bytes: int) -> Callable[[Sequence[int], Sequence[int], torch.dtype], torch.Tensor]:
        return create_caching_allocator() if typical_bytes >= LARGE_BYTES else self.allocate

    def build_launch_table(self, run: LaunchGroup) -> LaunchTable:
        """Prefix the table with its size expressions and per-thread scratch size, so a call passes only symbols."""
        self._wait_counts = iter(compute_wait_counts(run, self.programs))
        table = super().build_launch_table(run)
        programs = [self.programs[kernel.sink] for kernel in run.kernels]
        scratch = dict.fromkeys(launch.scratch for program in programs for launch in program.launches)
        table.add_operand(functools.reduce(UOp.maximum, scratch, ZERO))
        formulas = SizeBytecode(len(table.tensors), table.sizes, [PACKED_ADDRESS] if table.packed_bytes else [])
        argument_count = sum(len(program.launches) * len(program.parameters) for program in programs)
        header = array.array("q", [len(table.tensors), formulas.slots, len(formulas.words) // 4, argument_count])
        header.extend(formulas.words)
        return dataclasses.replace(table, sizes=formulas.symbols, words=header + table.words[-3:] + table.words[:-3])

    def encode_launch(self, table: LaunchTable, sink: UOp, launch: Launch) -> None:
        wait_count = next(self._wait_counts)
        fallback_of = wait_count - launch.fallback_distance + 1 if launch.fallback_distance else 0
        table.words.extend((self.addresses[sink, launch.symbol], wait_count, fallback_of))
        table.add_operand(launch.tasks)
        table.add_operand(launch.work)

    def build_native_call(self, run: LaunchGroup, table: LaunchTable) -> NativeCall:
        call, pool, words, get_address = (
            load_driver().uopc_run,
            get_torch_pool(),
            table.words.tobytes(),
            torch.Tensor.data_ptr,
        )
        runtime_symbol_count = 1 if table.packed_bytes else 0  # PACKED_ADDRESS.
        pack = struct.Struct(f"{len(table.tensors) + len(table.sizes) + runtime_symbol_count}q").pack
        launches = list_launches(run, self.programs)
        names, origins = (
            [self.programs[kernel.sink].name for kernel, _ in launches],
            [kernel.origins for kernel, _ in launches],
        )

        def run_kernels(tensors: Sequence[torch.Tensor], sizes: Sequence[int]) -> None:
            callback = _create_profiler_callback(names) if is_profiler_enabled() else None
            addresses = [*map(get_address, tensors)]
            if 0 in addresses:
                check_storage_allocated(tensors)
            if error_code := call(pool, words, pack(*addresses, *sizes), callback):
                raise _create_exception(error_code, origins[error_code >> _ERROR_BITS])

        if not table.packed_bytes:
            return run_kernels
        frozen_slots = [slot for storage, slot in table.tensors.items() if storage.source and storage.source.is_frozen]
        get_packed_block = cache_per_weights(functools.partial(self._build_packed_block, run, table), frozen_slots)

        def run_with_packed_weights(tensors: Sequence[torch.Tensor], sizes: Sequence[int]) -> None:
            run_kernels(tensors, (get_address(get_packed_block(tensors)), *sizes))

        return run_with_packed_weights

    def _build_packed_block(
        self, run: LaunchGroup, table: LaunchTable, tensors: Sequence[torch.Tensor]
    ) -> torch.Tensor:
        """Return the block that holds the frozen temporaries of `run`, packed from `tensors`."""
        check_storage_allocated(tensors)
        block = allocate_on_huge_pages((table.packed_bytes,), (1,), torch.uint8)
        for kernel in run.kernels:
            program = self.programs[kernel.sink]
            if program.frozen:
                addresses = {name: tensors[table.tensors[kernel.buffers[name]]].data_ptr() for name in kernel.frozen}
                for buffer in program.frozen:
                    addresses[buffer.arg] = block.data_ptr() + table.packed_offsets[kernel, buffer]
                run_packing_launches(program, self._library, addresses)
        return block


def run_packing_launches(program: Program, library: ctypes.CDLL, addresses: Mapping[str, int]) -> None:
    """Fill the frozen temporaries of `program`. `addresses` has theirs and those of its frozen buffers, by name."""
    arguments = (ir.const(addresses.get(node.arg, 0)) if node.op is Op.BUFFER else ZERO for node in program.parameters)
    packer = Program(program.name, "", "", tuple(arguments), {}, program.packing_launches)
    kernel = Kernel(ir.sink(()), {}, torch.device("cpu"), ())
    runtime = CpuRuntime()
    runtime.bind_library(library, {kernel.sink: packer})
    call, _ = runtime.build_kernel_call(kernel)
    call((), ())


def _create_profiler_callback(names: Sequence[str]) -> Any:
    open_range = contextlib.ExitStack()

    def begin_range(launch_index: int) -> None:
        open_range.close()
        if launch_index >= 0:
            open_range.enter_context(torch.profiler.record_function(names[launch_index]))

    return LaunchCallback(begin_range)


def _create_exception(error_code: int, origins: Sequence[Origin]) -> Exception:
    if error_code & _OUT_OF_MEMORY:
        return torch.OutOfMemoryError("uopc could not allocate memory for intermediate results")
    if error_code & ErrorCode.INDEX:
        return BadIndexError(
            f"index out of range in {describe_origins(find_indexing_origins(origins)) or 'a compiled kernel'}"
        )
    if error_code & ErrorCode.PROBABILITY:
        return RuntimeError("all elements of input and target should be between 0 and 1")
    return RuntimeError("ZeroDivisionError")


class BadIndexError(IndexError, RuntimeError):
    """Eager raises IndexError from some operators and RuntimeError from others, so this is both."""
