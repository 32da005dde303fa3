"""Turns a plan into a script: the driver's launch table, and a binding for each of its arguments (see runtime.c)."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from uopc.codegen import ir
from uopc.codegen.ir import ZERO, DType, Op, UOp
from uopc.codegen.ir.index import multiply_indices
from uopc.lowering.graph import bitcast_float_to_int
from uopc.lowering.plan import Call, Kernel, LaunchGroup, Plan, SizeSource, Storage, Value, iterate_leaves
from uopc.lowering.source_lines import describe_origins, find_indexing_origins

from ..compiler import Compilation
from ..runtime.base import list_launches
from ..runtime.cpu import CpuRuntime
from .kernels import ExportedKernel, KernelGenerator
from .variants import CPU, FrozenTrace
from .weights import ALIGNMENT, WeightTable, view_as_bytes

WEIGHTS, STATE, FIRST_TENSOR = range(3)


class ScalarArgument(NamedTuple):
    formula: Any
    is_float: bool  # A float is passed to kernels as its bit pattern.


Binding = tuple[int, int | str]  # The index of a base, and a byte offset or the name of a tensor in the weights.


class Script(NamedTuple):
    bindings: Sequence[Binding]
    messages: Mapping[int, int]  # From each launch that may report an error to the index of its message.
    table: Sequence[int]

    def serialize_words(self, offsets: Mapping[str, int]) -> list[int]:
        """Serialize the script. `offsets` has the file offset of each named weight."""
        bindings = [(base, offsets[offset] if isinstance(offset, str) else offset) for base, offset in self.bindings]
        messages = itertools.chain(*self.messages.items())
        return [len(bindings), *itertools.chain(*bindings), len(self.messages), *messages, *self.table]


class ScriptBuilder:
    """Builds the scripts of one export, and collects the weights, state, numbers and messages that they share."""

    def __init__(self, kernels: KernelGenerator, input_count: int, output_count: int) -> None:
        self.weights, self.state_bytes = WeightTable(), 0
        self.initial_state: list[tuple[str, int, int]] = []  # The fields of `Initial` in runtime.c.
        self.numbers: dict[ScalarArgument, int] = {}
        self.symbols: dict[str, int] = {}  # The index of each kernel function, by its symbol.
        self.messages: dict[str, int] = {}
        self._kernels = kernels
        self._first_output = FIRST_TENSOR + input_count
        self._first_number = self._first_output + output_count
        self._stored: dict[object, Binding] = {}
        self._packed: dict[object, dict[UOp, Binding]] = {}

    def build_script(self, compilation: Compilation, frozen: FrozenTrace, state: set[torch.Tensor]) -> Script:
        """Build the script of `compilation`. `state` has the buffers that some variant mutates."""
        plan, first_tensor = compilation.plan, len(frozen.trace.symbols)
        weights = {plan.inputs[index]: named for index, named in frozen.weights.items()}
        weights |= {value: (f"constant.{value.name}", tensor) for value, tensor in plan.constants.items()}
        inputs = {
            plan.inputs[index]: FIRST_TENSOR + port for index, port in enumerate(frozen.trace.ports, first_tensor)
        }
        storage_bindings: dict[Storage, Binding] = {
            view.storage: (self._first_output + index, 0) for index, view in enumerate(iterate_leaves(plan.outputs))
        }
        assert len(storage_bindings) == len(plan.outputs) and all(
            _owns_storage(view) for view in iterate_leaves(plan.outputs)
        )

        def bind_packed_weights(kernel: Kernel) -> Kernel:
            program = compilation.get_program(kernel)
            assert isinstance(program, ExportedKernel)
            buffers = dict(kernel.buffers)
            if packer := program.packer:
                operands = {array: weights[_get_source(buffers[array.arg])] for array in packer.inputs}
                key = packer.program.source, *(id(tensor) for _, tensor in operands.values())
                if key not in self._packed:
                    packed = self._kernels.pack_weights(
                        packer, {array: tensor for array, (_, tensor) in operands.items()}
                    )
                    largest = max(operands.values(), key=lambda named: named[1].nbytes, default=("constant",))
                    name = f"packed.{largest[0]}"
                    self._packed[key] = {
                        array: (WEIGHTS, self.weights.add_tensor(name, t)) for array, t in packed.items()
                    }
                for array, packed_binding in self._packed[key].items():
                    buffers[array.arg] = storage = Storage(array.arg, DType.UINT8, CPU, (), (), "packed")
                    storage_bindings[storage] = packed_binding
            used_names = {parameter.arg for parameter in program.parameters if parameter.op is Op.BUFFER}
            return dataclasses.replace(kernel, buffers={name: s for name, s in buffers.items() if name in used_names})

        def bind_storage(storage: Storage) -> Binding:
            if storage in storage_bindings or storage.source in inputs:
                return storage_bindings.get(storage) or (inputs[_get_source(storage)], 0)
            name, tensor = weights[_get_source(storage)]
            if id(tensor) not in self._stored:
                if tensor in state:
                    self._stored[id(tensor)] = self._allocate_state(name, tensor)
                else:
                    self._stored[id(tensor)] = WEIGHTS, self.weights.add_tensor(name, tensor)
            return self._stored[id(tensor)]

        (run,) = [step for step in plan.steps if isinstance(step, LaunchGroup)] or [LaunchGroup((), {}, {}, ZERO)]
        run = dataclasses.replace(run, kernels=tuple(map(bind_packed_weights, run.kernels)))
        runtime = CpuRuntime()
        runtime.programs = {sink: program for (_, sink), program in compilation.programs.items()}
        messages = {}
        for launch_index, (kernel, launch) in enumerate(list_launches(run, runtime.programs)):
            runtime.addresses[kernel.sink, launch.symbol] = self.symbols.setdefault(launch.symbol, len(self.symbols))
            if ir.find_nodes(kernel.sink, Op.CHECK):
                messages[launch_index] = self.messages.setdefault(
                    describe_origins(find_indexing_origins(kernel.origins)), len(self.messages)
                )
        table = runtime.build_launch_table(run)
        numbers = (_resolve_size(plan, frozen, plan.sizes[size.arg.name]) for size in table.sizes)
        bindings = [*map(bind_storage, table.tensors)]
        bindings += ((self._first_number + self.numbers.setdefault(number, len(self.numbers)), 0) for number in numbers)
        return Script(bindings, messages, table.words)

    def _allocate_state(self, name: str, tensor: torch.Tensor) -> Binding:
        content, start = view_as_bytes(tensor), self.state_bytes
        self.state_bytes += len(content) + -len(content) % ALIGNMENT
        if content.any():
            self.initial_state.append((self.weights.add_tensor(name, tensor), start, len(content)))
        return STATE, start


def encode_varints(words: Iterable[int]) -> bytes:
    """Encode `words` as zigzag varints, which runtime.c decodes."""
    result = bytearray()
    for word in words:
        remaining_bits = (word << 1) ^ (word >> 63)
        while remaining_bits >= 128:
            result.append(remaining_bits & 127 | 128)
            remaining_bits >>= 7
        result.append(remaining_bits)
    return bytes(result)


def _get_source(storage: Storage) -> Value:
    assert storage.source is not None
    return storage.source


def _owns_storage(output: Any) -> bool:
    """Return whether `output` covers a whole new storage, so that the caller's memory can be that storage."""
    return (
        not output.storage.source
        and output.offset is ZERO
        and multiply_indices(output.shape) is multiply_indices(output.storage.shape)
    )


def _resolve_size(plan: Plan, frozen: FrozenTrace, source: SizeSource) -> ScalarArgument:
    call = next((step for step in plan.steps if isinstance(step, Call) and step.result == source.value), None)
    name = call.origin.node if call else source.value.name
    fake = next(node.meta["val"] for node in frozen.graph.graph.nodes if node.name == name)
    number = getattr(fake, source.method)(*source.arguments) if source.method else fake
    return ScalarArgument(frozen.get_expression(number), call is not None and call.function is bitcast_float_to_int)
