"""The CPU target: C with explicit vectors, run as tasks on a thread pool."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from .. import ir
from ..ir import DType, Op, Rules, UOp
from ..ir.index import compute_bound, multiply_indices, sum_indices
from ..loops.linearize import linearize_loop_nest
from ..loops.nest import LoopNest
from ..loops.unroll import unroll_axes
from ..machine import CacheSizes, Machine
from ..mapping.cpu.clamp import clamp_loads
from ..mapping.cpu.rows import merge_row_reductions
from ..mapping.cpu.rules import CPU_RULES, permute_nearby_loads
from ..mapping.cpu.vectorize import vectorize_loop_nest
from ..mapping.cpu.work import estimate_work
from ..math import expand_half_casts, expand_math
from ..program import Launch, Program
from ..render.c import CPrinter, assemble_source_file
from ..render.c_family import format_comment
from ..schedule import Variant
from ..schedule.cpu import schedule_for_cpu
from ..schedule.tuning import ScheduleOptions, TuningConfig
from ..toolchain.cc import compile_c
from .base import Function, Target, TileLoop


class InstructionSet(NamedTuple):
    vector_bytes: int
    registers: int
    architecture: str
    flags: tuple[str, ...]
    dot_instructions: tuple[str, ...] = ()  # The dot-product instructions that it has in addition to FMA.


_AVX512 = ("-march=x86-64-v4", "-mprefer-vector-width=512")
_VNNI = (*_AVX512, "-mavx512vnni")
_NEON = ("-fsigned-char",)  # Otherwise clang zero-extends true byte lanes to 255.
INSTRUCTION_SETS = {
    "avx512bf16": InstructionSet(64, 32, "x86_64", (*_VNNI, "-mavx512bf16"), ("dot2", "dot4_unsigned")),
    "avx512vnni": InstructionSet(64, 32, "x86_64", _VNNI, ("dot4_unsigned",)),
    "avx512": InstructionSet(64, 32, "x86_64", _AVX512, ("dot2_int16",)),
    "avxvnni": InstructionSet(32, 16, "x86_64", ("-march=x86-64-v3", "-mavxvnni"), ("dot4_unsigned",)),
    "avx2": InstructionSet(32, 16, "x86_64", ("-march=x86-64-v3",), ("dot2_int16",)),
    "neonbf16": InstructionSet(16, 32, "aarch64", (*_NEON, "-march=armv8.2-a+dotprod+bf16"), ("dot2", "dot4")),
    "neondot": InstructionSet(16, 32, "aarch64", (*_NEON, "-march=armv8.2-a+dotprod"), ("dot4",)),
    "neon": InstructionSet(16, 32, "aarch64", _NEON),
}


@dataclass(frozen=True)
class CpuTarget(Target):
    isa: str
    threads: int = 1
    has_matrix_unit: bool = False  # Intel AMX, which multiplies bfloat16 and int8 many times faster than vector code.
    caches: CacheSizes = field(default_factory=CacheSizes)
    frozen: tuple[str, ...] = ()
    int4_buffers: tuple[str, ...] = ()
    winograd: bool = False
    can_concatenate_sources = True
    shares_weights = False  # Whether packed weights must also suit other sizes and instruction sets.

    @property
    def name(self) -> str:
        return f"cpu:{self.isa}"

    @property
    def instructions(self) -> InstructionSet:
        return INSTRUCTION_SETS[self.isa]

    @property
    def machine(self) -> Machine:
        isa = self.instructions
        return Machine(
            workers=self.threads,
            vector_bytes=isa.vector_bytes,
            registers=isa.registers,
            caches=self.caches,
            instructions=isa.dot_instructions,
            has_fast_float64=True,
            generates_matmuls=True,
            library_dtypes=frozenset((DType.BFLOAT16, DType.INT32) if self.has_matrix_unit else ()),
            max_reread_bytes=1 << 24,
            max_transposed_row=4096,
            supports_segments=True,
            supports_selection=True,
            has_fast_scatters=True,
            supports_tile_fusion=True,
            supports_mask_bounds=True,
            chunks_losses=True,
            limits_peak_memory=True,
            supports_size_classes=True,
            supports_offset_arguments=True,
            survives_failed_checks=True,
        )

    def specialize_for_frozen(self, buffers: Mapping[str, bool]) -> CpuTarget:
        return replace(self, frozen=tuple(sorted(buffers)), int4_buffers=tuple(filter(buffers.get, sorted(buffers))))

    def specialize_for_tile(self, constant_buffers: frozenset[str]) -> CpuTarget:
        return replace(self, frozen=tuple(sorted(constant_buffers)), threads=1)

    def schedules(self, kernel: UOp) -> list[Variant]:
        return self.build_tunable_schedules(kernel, TuningConfig(needs_alternatives=False))

    def build_tunable_schedules(self, kernel: UOp, choices: TuningConfig) -> list[Variant]:
        options = ScheduleOptions(self.frozen, self.int4_buffers, self.shares_weights, self.winograd, choices)
        return schedule_for_cpu(kernel, self.machine, options)

    def map(self, loop_nest: LoopNest) -> LoopNest:
        loop_nest = unroll_axes(vectorize_loop_nest(merge_row_reductions(clamp_loads(loop_nest))))
        return linearize_loop_nest(
            loop_nest.map_nodes(functools.partial(ir.rewrite_graph, rules=_build_rules(self.isa), memo={}))
        )

    def render(self, title: str, functions: Sequence[Function], parameters: Sequence[UOp]) -> tuple[str, list[Launch]]:
        vector_types: set[tuple[str, int]] = set()
        sources, launches = _render_functions(functions, parameters, vector_types)
        return assemble_source_file(format_comment(title), sources, vector_types), launches

    def render_tiles(
        self,
        title: str,
        before: Sequence[Function],
        loop: TileLoop,
        after: Sequence[Function],
        parameters: Sequence[UOp],
    ) -> tuple[str, list[Launch]]:
        kernel, vector_types = loop.kernel, set[tuple[str, int]]()
        sources, launches = _render_functions((*before, *after), parameters, vector_types)
        part_parameters = (*parameters, *kernel.sizes, *kernel.tile_arrays)
        parts, calls = _render_functions(loop.functions, part_parameters, vector_types)
        text, array_bytes = CPrinter(vector_types).render_tile_loop(loop, parameters)
        sources += (*(f"static __attribute__((noinline)) {part}" for part in parts), text)
        task_count = multiply_indices(axis.extent for axis in kernel.tasks)
        extents = [compute_bound(axis.extent, upper=True) for axis in kernel.steps]
        repeats = (multiply_indices(extents[:count]) for count in loop.step_counts)
        task_work = sum_indices(c.work * n for c, n in zip(calls, repeats, strict=True) if not c.fallback_distance)
        scratch = array_bytes + functools.reduce(UOp.maximum, (kernel.get_full_tile_size(c.scratch) for c in calls))
        work = task_count * kernel.get_full_tile_size(task_work)
        launches.insert(len(before), Launch(loop.symbol, task_count, work, scratch))
        return assemble_source_file(format_comment(title), sources, vector_types), launches

    def compile(self, program: Program) -> bytes:
        return compile_c(program.source, self.instructions.architecture, self.instructions.flags)


def _render_functions(
    functions: Sequence[Function], parameters: Sequence[UOp], vector_types: set[tuple[str, int]]
) -> tuple[list[str], list[Launch]]:
    sources, launches = [], []
    for function in functions:
        text, scratch = CPrinter(vector_types).render_function(function.symbol, function.loop_nest, parameters)
        sources.append(text)
        work = estimate_work(function.unmapped)
        launches.append(
            Launch(function.symbol, function.tasks, work, scratch, function.fallback_distance, function.is_frozen)
        )
    return sources, launches


@functools.cache
def _build_rules(isa: str) -> Rules:
    portable = expand_math(frozenset({"float64", "libm"}))
    full_register = expand_math(frozenset({"float64", "libm", "ldexp"})) if isa.startswith("avx512") else portable
    rules = Rules()
    rules.register_rule(Op.MATH)(
        lambda node: (full_register if node.lanes * node.dtype.bits == 512 else portable).apply_first_match(node)
    )
    for table in (expand_half_casts(native_float16=True, canonical_nans=True), CPU_RULES):
        for op, entries in table.items():
            rules.setdefault(op, []).extend(entries)
    if (instructions := INSTRUCTION_SETS[isa]).architecture == "x86_64":
        rules.register_rule(Op.LOAD)(
            lambda n: permute_nearby_loads(n) if n.index.lanes * 4 == instructions.vector_bytes else None
        )
    return rules
