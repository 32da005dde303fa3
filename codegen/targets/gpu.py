"""The parts common to NVIDIA and AMD targets: the heuristic, the mapping onto blocks and warps, and the printer."""

from __future__ import annotations

import dataclasses
import functools
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from .. import ir
from ..ir import DType, Op, Rules, UOp
from ..ir.dtype import FLOAT16, FLOAT32, UINT16
from ..loops.linearize import linearize_loop_nest
from ..loops.nest import LoopNest
from ..loops.unroll import unroll_axes
from ..machine import Machine
from ..mapping.gpu.shared import insert_barriers, move_stages_to_shared_memory
from ..mapping.gpu.threads import map_threads
from ..mapping.gpu.two_pass import expand_two_pass_reductions
from ..mapping.gpu.widen import widen_accesses
from ..program import Launch, Program
from ..render.c_family import format_comment
from ..render.gpu import GpuPrinter, read_prelude
from ..schedule import AxisKind, IllegalSchedule, Variant
from ..schedule.gpu.heuristic import schedule_for_gpu
from ..schedule.gpu.reductions import MAX_MIXED_ROW_LENGTH
from ..schedule.gpu.steps import MAX_BLOCK_THREADS
from .base import Function, Target

FLOAT16_RULES = Rules()


@FLOAT16_RULES.register_rule(Op.CAST)
def _convert_float16(node: UOp) -> UOp | None:
    (value,) = node.src
    if node.dtype is FLOAT16:
        return ir.make_node(Op.INTRINSIC, UINT16, (value,), "to_f16").bitcast(FLOAT16)
    return ir.make_node(Op.INTRINSIC, FLOAT32, (value,), "from_f16") if value.dtype is FLOAT16 else None


def merge_rules(*tables: Rules) -> Rules:
    rules = Rules()
    for table in tables:
        for op, entries in table.items():
            rules.setdefault(op, []).extend(entries)
    return rules


@dataclass(frozen=True)
class GpuTarget(Target):
    architecture: str
    deterministic: bool = False  # Whether scatter points that may collide must run in order.

    @property
    @abstractmethod
    def vendor(self) -> str:
        """The name of the language, which also selects the prelude and the driver."""

    @property
    @abstractmethod
    def warp_size(self) -> int:
        """The number of threads that run in lockstep and can shuffle values: a warp, or AMD's wavefront."""

    @property
    @abstractmethod
    def shared_bytes(self) -> int:
        """The maximum shared memory that a block may declare."""

    @property
    @abstractmethod
    def rules(self) -> Rules:
        """The rules that expand the functions and conversions that the prelude lacks."""

    def get_library_function(self, function: str, dtype: DType) -> str:
        """Return the target's name for the C math library's `function` on `dtype`."""
        return function

    def approximate_math(self, loop_nest: LoopNest) -> LoopNest:
        """Use faster approximations of math functions where their error cannot affect the result."""
        return expand_two_pass_reductions(loop_nest, lambda x: x.math("exp"))

    @property
    def name(self) -> str:
        return f"{self.vendor}:{self.architecture}"

    @property
    def machine(self) -> Machine:
        # These sizes are of a large GPU and not of the device, so that the order of sums is the same on every GPU.
        return Machine(
            workers=128,
            resident_threads=1 << 18,
            latency_bound_threads=1 << 15,
            has_fast_gathers=True,
            has_fast_rsqrt=True,
            has_fast_reductions=True,
            max_block_threads=MAX_BLOCK_THREADS,
            has_atomics=not self.deterministic,
            has_tensor_cores=True,
            max_small_elements=1 << 18,
            max_contiguous_row=1 << 14,
            max_strided_row=1024,
            max_mixed_row=MAX_MIXED_ROW_LENGTH,
            has_parallel_scans=True,
        )

    def schedules(self, kernel: UOp) -> list[Variant]:
        return schedule_for_gpu(kernel, self.machine)

    def map(self, loop_nest: LoopNest) -> LoopNest:
        loop_nest = unroll_axes(
            move_stages_to_shared_memory(self.approximate_math(loop_nest)), (AxisKind.UNROLL, AxisKind.VECTOR)
        )
        loop_nest = map_threads(widen_accesses(loop_nest), self.warp_size)
        return insert_barriers(
            linearize_loop_nest(loop_nest.map_nodes(functools.partial(ir.rewrite_graph, rules=self.rules, memo={})))
        )

    def render(self, title: str, functions: Sequence[Function], parameters: Sequence[UOp]) -> tuple[str, list[Launch]]:
        sources, launches = [], []
        for function in functions:
            printer = GpuPrinter(functools.partial(ir.rewrite_graph, rules=self.rules), self.get_library_function)
            sources.append(printer.render_function(function.symbol, function.loop_nest, parameters))
            if printer.shared_bytes > self.shared_bytes:
                required, limit = printer.shared_bytes, self.shared_bytes
                raise IllegalSchedule(f"a block would need {required} bytes of shared memory; the limit is {limit}")
            launches.append(
                Launch(function.symbol, function.tasks, threads=printer.threads, max_index=printer.indices.max_index)
            )
        return "\n".join((format_comment(title) + read_prelude(self.vendor, self.warp_size), *sources)), launches

    def get_entry_point(self, program: Program, binary: bytes, symbol: str) -> tuple[bytes, int]:
        """Return the module of `binary` that contains `symbol`, and its launch's dynamic shared memory in bytes."""
        return binary, 0

    def generalize_program(self, program: Program, unaligned: bool, long_indices: bool) -> Program:
        """Return `program` adapted to `unaligned` buffers, or with `long_indices` to indices beyond 32 bits."""
        switches = ""
        if unaligned:
            switches += "#define UOPC_UNALIGNED\n"
        if long_indices:
            switches += "#define UOPC_LONG_INDICES\n"
        return dataclasses.replace(program, source=switches + program.source)
