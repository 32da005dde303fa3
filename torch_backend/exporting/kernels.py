"""Generates the kernels of an export: each distinct one once, and without the launches that pack its weights.

Packing launches run at export time. They are mapped for the host, whichever target their layout is for.
"""

from __future__ import annotations

import ctypes
import dataclasses
import pickle
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass, field

import torch

from uopc.codegen import ir
from uopc.codegen.ir import ZERO, DType, Op, UOp
from uopc.codegen.loops.nest import collect_nodes
from uopc.codegen.loops.peel import peel_tails
from uopc.codegen.machine import Machine
from uopc.codegen.pipeline import generate_program
from uopc.codegen.program import Launch, Program
from uopc.codegen.render.c import PRELUDE
from uopc.codegen.schedule import Variant
from uopc.codegen.targets.base import Function, Target, TileLoop
from uopc.codegen.targets.cpu import INSTRUCTION_SETS, CpuTarget
from uopc.codegen.toolchain import cache, cc
from uopc.codegen.toolchain.host import FEATURES, get_host_isa

from ..identity import compute_source_hash
from ..runtime.cpu import run_packing_launches

_PLACEHOLDER_NAME = "uopc_unnamed"
_DOT_PRODUCT_DTYPES = (
    DType.BFLOAT16,
    DType.INT8,
    DType.UINT8,
    DType.INT16,
)  # The operand dtypes of dot-product instructions.


@dataclass(frozen=True)
class Packer:
    program: Program  # Its frozen temporaries are the packed weights.
    inputs: tuple[UOp, ...]


@dataclass(frozen=True)
class ExportedKernel(Program):
    """A program that takes its packed weights as buffers, and a null pointer for those that only `packer` reads."""

    packer: Packer | None = None


@dataclass(frozen=True)
class ExportTarget(CpuTarget):
    rendered_functions: list[Function] = field(default_factory=list, compare=False)
    bounds: list[UOp] = field(default_factory=list, compare=False)
    shares_weights = True

    @property
    def machine(self) -> Machine:
        return dataclasses.replace(super().machine, has_aten=False)

    def render(self, title: str, functions: Sequence[Function], parameters: Sequence[UOp]) -> tuple[str, list[Launch]]:
        self.rendered_functions.extend(functions)
        return super().render(title, [f for f in functions if not f.is_frozen], parameters)

    def render_tiles(
        self,
        title: str,
        before: Sequence[Function],
        loop: TileLoop,
        after: Sequence[Function],
        parameters: Sequence[UOp],
    ) -> tuple[str, list[Launch]]:
        self.rendered_functions.extend((*before, *loop.functions, *after))
        self.bounds.extend(loop.kernel.sizes.values())
        before, after = ([f for f in functions if not f.is_frozen] for functions in (before, after))
        return super().render_tiles(title, before, loop, after, parameters)


@dataclass(frozen=True)
class SourceFile:
    isa: str
    name: str
    source: str
    binary: Future[bytes]


class KernelGenerator:
    """Generate for the baseline instruction sets first, so that their supersets can reuse identical code."""

    def __init__(self, isas: Sequence[str], workers: Executor) -> None:
        self._isas, self._workers = isas, workers
        self._programs: dict[tuple[UOp, Target], ExportedKernel] = {}
        self._files: dict[str, list[SourceFile]] = {}  # By source text.
        self._packers: dict[str, SourceFile] = {}
        self._packing_library: ctypes.CDLL | None = None

    @property
    def files(self) -> list[SourceFile]:
        return [file for group in self._files.values() for file in group]

    def generate_kernel(
        self, kernel: UOp, name: str, target: Target, variants: Sequence[Variant] | None
    ) -> ExportedKernel:
        assert isinstance(target, ExportTarget)
        if not any(node.dtype in _DOT_PRODUCT_DTYPES for node in ir.toposort(kernel)):
            width = target.instructions.vector_bytes
            # Without dot products, the first subset with the same vector width generates the same code.
            candidates = (isa for isa in self._isas if INSTRUCTION_SETS[isa].vector_bytes == width)
            target = dataclasses.replace(
                target, isa=next(isa for isa in candidates if FEATURES[isa] <= FEATURES[target.isa])
            )
        if (kernel, target) not in self._programs:
            self._programs[kernel, target] = self._compile_kernel(_restore_or_generate(kernel, target), name, target)
        return self._programs[kernel, target]

    def pack_weights(self, packer: Packer, weights: Mapping[UOp, torch.Tensor]) -> dict[UOp, torch.Tensor]:
        """Run `packer` on `weights`, and return the packed arrays. All kernels must already be generated."""
        if self._packing_library is None:
            self._packing_library = cc.load_library(
                cc.link_objects([file.binary.result() for file in self._packers.values()])
            )
        program = packer.program
        packed = {
            array: _allocate_zeros(program.temporaries[array].arg * array.dtype.itemsize) for array in program.frozen
        }
        addresses = {array.arg: tensor.data_ptr() for array, tensor in {**weights, **packed}.items()}
        run_packing_launches(program, self._packing_library, addresses)
        return packed

    def _compile_kernel(self, kernel: ExportedKernel, name: str, target: ExportTarget) -> ExportedKernel:
        """Return `kernel` under the names of its files, and start to compile those that are new."""
        identical_files = self._files.setdefault(kernel.source.partition(PRELUDE)[2], [])
        file = next((other for other in identical_files if FEATURES[other.isa] <= FEATURES[target.isa]), None)
        if file is None:
            file = self._compile_file(kernel, f"k{len(self.files)}_{name.removeprefix('uopc_')}", target)
            identical_files.append(file)
        if packer := kernel.packer:
            source, host = packer.program.source, CpuTarget(get_host_isa())
            if source not in self._packers:
                self._packers[source] = self._compile_file(packer.program, f"pack{len(self._packers)}", host)
            packer = Packer(_rename_program(packer.program, self._packers[source]), packer.inputs)
        return dataclasses.replace(_rename_program(kernel, file), packer=packer)

    def _compile_file(self, program: Program, name: str, target: CpuTarget) -> SourceFile:
        program = dataclasses.replace(program, source=program.source.replace(_PLACEHOLDER_NAME, name))
        return SourceFile(target.isa, name, program.source, self._workers.submit(target.compile, program))


def _restore_or_generate(kernel: UOp, target: ExportTarget) -> ExportedKernel:
    """Return the program of `kernel` from the cache, or generate and store it, so that an export can resume."""
    indices = {node: index for index, node in enumerate(ir.toposort(kernel))}
    nodes = [
        pickle.dumps((node.op, node.dtype, node.arg, [indices[source] for source in node.src])) for node in indices
    ]
    key = cache.compute_digest("exported kernel", compute_source_hash(), get_host_isa(), target, nodes)
    content = cache.get_or_build(key, lambda: pickle.dumps(_generate_unnamed_kernel(kernel, target)))
    program: ExportedKernel = pickle.loads(content)  # The cache checked the file's owner.
    return program


def _generate_unnamed_kernel(kernel: UOp, target: ExportTarget) -> ExportedKernel:
    target = dataclasses.replace(target, rendered_functions=[], bounds=[])
    program = generate_program(kernel, _PLACEHOLDER_NAME, target)
    packing = [function for function in target.rendered_functions if function.is_frozen]
    runtime_buffers = _find_buffer_names(function for function in target.rendered_functions if not function.is_frozen)
    runtime_buffers.update(node.arg for node in ir.toposort(*target.bounds) if node.op is Op.BUFFER)
    packing_only_buffers = _find_buffer_names(packing) - runtime_buffers
    fields = {
        **vars(program),
        "parameters": tuple(
            ZERO if parameter.op is Op.BUFFER and parameter.arg in packing_only_buffers else parameter
            for parameter in program.parameters
        ),
        "temporaries": {array: n for array, n in program.temporaries.items() if array not in program.frozen},
        "frozen": (),
    }
    return ExportedKernel(**fields, packer=_build_packer(program, packing) if packing else None)


def _build_packer(kernel_program: Program, functions: Sequence[Function]) -> Packer:
    host = CpuTarget(get_host_isa())
    mapped = [function._replace(loop_nest=host.map(peel_tails(function.unmapped))) for function in functions]
    source, launches = host.render("", mapped, kernel_program.parameters)
    program = dataclasses.replace(kernel_program, source=source, launches=(), packing_launches=tuple(launches))
    read_buffers = _find_buffer_names(functions)
    reads = (
        parameter
        for parameter in kernel_program.parameters
        if parameter.op is Op.BUFFER and parameter.arg in read_buffers and parameter not in kernel_program.frozen
    )
    return Packer(program, tuple(reads))


def _rename_program[P: Program](program: P, file: SourceFile) -> P:
    def rename_launches(launches: Sequence[Launch]) -> tuple[Launch, ...]:
        return tuple(
            dataclasses.replace(launch, symbol=launch.symbol.replace(_PLACEHOLDER_NAME, file.name))
            for launch in launches
        )

    return dataclasses.replace(
        program,
        name=file.name,
        source=file.source,
        launches=rename_launches(program.launches),
        packing_launches=rename_launches(program.packing_launches),
    )


def _find_buffer_names(functions: Iterable[Function]) -> set[str]:
    return {
        node.arg for function in functions for node in collect_nodes(function.unmapped.body) if node.op is Op.BUFFER
    }


def _allocate_zeros(byte_count: int) -> torch.Tensor:
    return torch.zeros(byte_count, dtype=torch.uint8, device="cpu")
