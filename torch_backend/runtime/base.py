"""The base class of device runtimes. It flattens a group of kernels into a launch table that a C driver executes."""

from __future__ import annotations

import array
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch

from uopc.codegen.ir import ZERO, Op, UOp, size
from uopc.codegen.ir.index import ceil_div
from uopc.codegen.program import Launch, Program
from uopc.lowering.memory import ALIGNMENT
from uopc.lowering.plan import Kernel, LaunchGroup, Storage

from ..compat.tensors import empty_strided_cpu

NativeCall = Callable[[Sequence[torch.Tensor], Sequence[int]], None]
NO_SLOT = -1
PACKED_ADDRESS = size("packed", 0)


@dataclass
class LaunchTable:
    """A launch table. A call passes `values`: the addresses of `tensors`, then the values of `sizes`.

    An operand in the table is three words: a slot of `values` (or NO_SLOT), a constant to add, and 1 if the address of
    the arena is added too.
    """

    tensors: dict[Storage, int]
    sizes: dict[UOp, int] = field(default_factory=dict)
    words: array.array[int] = field(default_factory=lambda: array.array("q"))
    # The offset of each frozen temporary in a separate block at `PACKED_ADDRESS`, and the size of that block.
    packed_offsets: dict[tuple[Kernel, UOp], int] = field(default_factory=dict)
    packed_bytes: int = 0

    def add_operand(self, number: UOp, in_arena: bool = False) -> None:
        if number.op is Op.CONST:
            self.words.extend((NO_SLOT, number.arg, in_arena))
        else:
            self.words.extend((len(self.tensors) + self.sizes.setdefault(number, len(self.sizes)), 0, in_arena))


class Runtime(ABC):
    """Holds the loaded kernels of one graph on one device."""

    def __init__(self) -> None:
        self.programs: Mapping[UOp, Program] = {}
        self.allocate: Callable[[Sequence[int], Sequence[int], torch.dtype], torch.Tensor] = empty_strided_cpu

    @abstractmethod
    def link_programs(self, compiled: Sequence[tuple[Program, bytes]]) -> bytes:
        """Link the `compiled` programs into one image that can be cached."""

    @abstractmethod
    def load_image(self, image: bytes, programs: Mapping[UOp, Program]) -> None:
        """Load `image`. `programs` maps each kernel's sink to its program, in link order."""

    @abstractmethod
    def encode_launch(self, table: LaunchTable, sink: UOp, launch: Launch) -> None:
        """Append to `table` what the driver needs to start `launch`, except its arguments."""

    @abstractmethod
    def build_native_call(self, run: LaunchGroup, table: LaunchTable) -> NativeCall: ...

    def build_kernel_call(self, kernel: Kernel) -> tuple[NativeCall, LaunchTable]:
        """Return a native call and a table that run `kernel` alone, on tensors that the caller provides."""
        run = LaunchGroup((kernel,), {}, {}, ZERO)
        table = self.build_launch_table(run)
        return self.build_native_call(run, table), table

    def get_allocator(self, typical_bytes: int) -> Callable[[Sequence[int], Sequence[int], torch.dtype], torch.Tensor]:
        return self.allocate

    def compute_arena_bytes(self, run: LaunchGroup) -> UOp:
        """Return the arena's size: the buffers of `run`, followed by the largest temporaries of any of its kernels."""
        temporary_bytes = ZERO
        for kernel in run.kernels:
            temporary_bytes = temporary_bytes.maximum(_compute_temporary_offsets(self.programs[kernel.sink])[1])
        return run.arena + temporary_bytes

    def build_launch_table(self, run: LaunchGroup) -> LaunchTable:
        """Encode the arena's size, the launch count, and each launch's description, argument count and arguments."""
        external_storages = dict.fromkeys(
            storage for kernel in run.kernels for storage in kernel.buffers.values() if storage not in run.offsets
        )
        table = LaunchTable({storage: slot for slot, storage in enumerate(external_storages)})
        table.add_operand(self.compute_arena_bytes(run))
        table.words.append(sum(len(self.programs[kernel.sink].launches) for kernel in run.kernels))
        for kernel in run.kernels:
            for buffer in self.programs[kernel.sink].frozen:
                table.packed_offsets[kernel, buffer] = table.packed_bytes
                table.packed_bytes += _compute_aligned_bytes(buffer, self.programs[kernel.sink].temporaries[buffer]).arg
        for kernel, launch in list_launches(run, self.programs):
            program = self.programs[kernel.sink]
            temporaries, _ = _compute_temporary_offsets(program)
            self.encode_launch(table, kernel.sink, launch)
            table.words.append(len(program.parameters))
            for parameter in program.parameters:
                if parameter.op is not Op.BUFFER:
                    table.add_operand(parameter)
                elif (kernel, parameter) in table.packed_offsets:
                    table.add_operand(PACKED_ADDRESS + table.packed_offsets[kernel, parameter])
                elif parameter in temporaries:
                    table.add_operand(run.arena + temporaries[parameter], in_arena=True)
                elif (storage := kernel.buffers[parameter.arg]) in run.offsets:
                    table.add_operand(run.offsets[storage], in_arena=True)
                else:
                    table.words.extend((table.tensors[storage], 0, 0))
        return table


def list_launches(run: LaunchGroup, programs: Mapping[UOp, Program]) -> list[tuple[Kernel, Launch]]:
    return [(kernel, launch) for kernel in run.kernels for launch in programs[kernel.sink].launches]


def check_storage_allocated(tensors: Sequence[torch.Tensor]) -> None:
    """Raise if a tensor's storage was resized to 0 bytes, as FSDP does between uses. Its shape does not show it."""
    for tensor in tensors:
        if tensor.numel() and not tensor.data_ptr():
            raise RuntimeError(f"a tensor of the shape {list(tensor.shape)} has no memory: its storage was freed")


def _compute_temporary_offsets(program: Program) -> tuple[dict[UOp, UOp], UOp]:
    offsets, end = {}, ZERO
    for buffer, length in program.temporaries.items():
        if buffer not in program.frozen:
            offsets[buffer] = end
            end += _compute_aligned_bytes(buffer, length)
    return offsets, end


def _compute_aligned_bytes(buffer: UOp, length: UOp) -> UOp:
    return ceil_div(length * buffer.dtype.itemsize, ALIGNMENT) * ALIGNMENT
