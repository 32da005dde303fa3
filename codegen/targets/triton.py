"""The Triton target for NVIDIA GPUs. Triton does the mapping onto threads and tensor cores."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from .. import ir
from ..analysis.kernel import KernelAnalysis
from ..ir import Op, Rules, UOp
from ..ir.dtype import BFLOAT16, FLOAT16, FLOAT32
from ..loops.linearize import linearize_loop_nest
from ..loops.nest import LoopNest, collect_nodes
from ..loops.unroll import unroll_axes
from ..machine import Machine
from ..mapping.gpu.two_pass import expand_two_pass_reductions
from ..math.approximate import approximate_nonpositive_exp
from ..program import Launch, Program
from ..render.triton import TritonPrinter, get_memory_dtype
from ..render.triton_helpers import HEADER
from ..render.triton_rules import (
    AMPERE_RULES,
    BLOCK_RULES,
    SCALAR_RULES,
    get_block_axes,
    is_tile_dot,
    lower_tile_dots,
    remove_dead_accumulators,
)
from ..schedule import AxisKind, Variant
from ..schedule.axes import round_up_pow2
from ..schedule.gpu.accesses import MAX_ACCESS_BYTES
from ..schedule.gpu.steps import MAX_BLOCK_THREADS
from ..schedule.gpu.tilings import is_faster_than_library, select_tiling
from ..schedule.gpu.triton import schedule_for_triton
from ..schedule.instructions import get_operand_dtype
from ..toolchain import triton as toolchain
from .base import Function, Target
from .cuda import AMPERE_CAPABILITY, MATH_RULES, CudaTarget
from .gpu import merge_rules

MAX_TILE_POINTS = 1 << 22  # Over the three axes of a tile matmul, which no block materializes.
PIPELINE_STAGES = 3  # The depth of the software pipeline that loads tiles for the tensor cores.
SHARED_KILOBYTES = {70: 96, 75: 64, 80: 163, 87: 163, 90: 227, 100: 227, 103: 227}  # Other GPUs have 99.


@dataclass(frozen=True)
class TritonTarget(CudaTarget):
    tf32: bool = False  # Whether float32 matmuls may round their operands to TensorFloat-32.
    language = "triton"

    @property
    def name(self) -> str:
        return f"triton:{self.architecture}"

    @property
    def machine(self) -> Machine:
        dtypes = frozenset({FLOAT16, BFLOAT16, FLOAT32} if self.capability >= AMPERE_CAPABILITY else ())
        return dataclasses.replace(
            super().machine, max_block_threads=MAX_TILE_POINTS, has_block_tensors=True, matmul_dtypes=dtypes
        )

    @property
    def rules(self) -> Rules:
        ampere_rules = [AMPERE_RULES] if self.capability >= AMPERE_CAPABILITY else []
        return merge_rules(MATH_RULES, SCALAR_RULES, *ampere_rules)

    def schedules(self, kernel: UOp) -> list[Variant]:
        return schedule_for_triton(kernel, self.machine)

    def map(self, loop_nest: LoopNest) -> LoopNest:
        loop_nest = loop_nest.map_nodes(functools.partial(ir.rewrite_graph, rules=BLOCK_RULES, memo={}))
        loop_nest = self.approximate_math(
            expand_two_pass_reductions(loop_nest, approximate_nonpositive_exp, AxisKind.THREAD)
        )
        loop_nest = lower_tile_dots(unroll_axes(loop_nest, (AxisKind.UNROLL, AxisKind.VECTOR)), self.tf32)
        loop_nest = remove_dead_accumulators(loop_nest)
        return linearize_loop_nest(loop_nest.map_nodes(functools.partial(ir.rewrite_graph, rules=self.rules, memo={})))

    def render(self, title: str, functions: Sequence[Function], parameters: Sequence[UOp]) -> tuple[str, list[Launch]]:
        helpers: dict[str, str] = {}
        sources, launches, settings = [], [], {}
        for function in functions:
            printer = TritonPrinter(function.loop_nest, helpers, functools.partial(ir.rewrite_graph, rules=self.rules))
            sources.append(printer.render_function(function.symbol, parameters))
            threads = min(max(round_up_pow2(_count_threads(function)), self.warp_size), MAX_BLOCK_THREADS)
            has_matmul = any(map(is_tile_dot, collect_nodes(function.loop_nest.body)))
            settings[function.symbol] = {
                "num_warps": threads // self.warp_size,
                "num_stages": PIPELINE_STAGES if has_matmul else 1,
            }
            launch = Launch(function.symbol, function.tasks, threads=threads, max_index=printer.indices.max_index)
            launches.append(dataclasses.replace(launch, null_argument_count=toolchain.SCRATCH_ARGUMENTS))
        heading = "".join(f"# {line}".rstrip() + "\n" for line in title.splitlines())
        signature = dict(map(_format_signature_entry, parameters))
        footer = f"SIGNATURE = {signature}\nLAUNCHES = {settings}\nALIGNMENT = {MAX_ACCESS_BYTES}\n"
        return "\n\n".join((heading + HEADER, *helpers.values(), *sources, footer)), launches

    def generalize_program(self, program: Program, unaligned: bool, long_indices: bool) -> Program:
        switches = ""
        if unaligned:
            switches += "ALIGNMENT = 1\n"
        if long_indices:
            switches += "idx = tl.constexpr(tl.int64)\n"
        return dataclasses.replace(program, source=program.source + switches)

    def compile(self, program: Program) -> bytes:
        return toolchain.compile_triton(
            program.source, self.capability, SHARED_KILOBYTES.get(self.capability, 99) << 10
        )

    def get_entry_point(self, program: Program, binary: bytes, symbol: str) -> tuple[bytes, int]:
        return toolchain.get_entry_point(binary, symbol)


@dataclass(frozen=True)
class InterpretedTarget(TritonTarget):
    """Generates the same source, to be run by Triton's interpreter."""

    def compile(self, program: Program) -> bytes:
        return program.source.encode()

    def get_entry_point(self, program: Program, binary: bytes, symbol: str) -> tuple[bytes, int]:
        return binary, 0


@dataclass(frozen=True)
class CudaWithAttention(CudaTarget):
    """The CUDA target, except that explicit matmul-softmax-matmul attention uses Triton, for the tensor cores."""

    @property
    def machine(self) -> Machine:
        half_dtypes = frozenset({FLOAT16, BFLOAT16})
        return dataclasses.replace(
            super().machine, matmul_dtypes=half_dtypes, should_generate_matmul=is_faster_than_library
        )

    def schedules(self, kernel: UOp) -> list[Variant]:
        # Half-precision matmuls are generated only for attention. They need tensor cores even if they fail to fuse.
        analysis = KernelAnalysis(kernel)
        is_half = all(get_operand_dtype(node.values[0]).is_half for node in analysis.contractions)
        has_tiles = is_half and select_tiling(analysis, self._get_language_target("triton").machine)
        language = "triton" if has_tiles or is_faster_than_library(kernel, self.machine) else "c"
        return self._get_language_target(language).schedules(kernel)

    def select_renderer(self, machine: Machine) -> Target:
        return self._get_language_target("triton" if machine.has_block_tensors else "c")

    def generalize_program(self, program: Program, unaligned: bool, long_indices: bool) -> Program:
        return self._get_language_target(program.language).generalize_program(program, unaligned, long_indices)

    def compile(self, program: Program) -> bytes:
        return self._get_language_target(program.language).compile(program)

    def get_entry_point(self, program: Program, binary: bytes, symbol: str) -> tuple[bytes, int]:
        return self._get_language_target(program.language).get_entry_point(program, binary, symbol)

    def _get_language_target(self, language: str) -> CudaTarget:
        return (TritonTarget if language == "triton" else CudaTarget)(self.architecture, self.deterministic)


def _format_signature_entry(node: UOp) -> tuple[str, str]:
    if node.op is Op.SIZE:
        return node.arg.name, "i64"
    type_name = get_memory_dtype(node.dtype).short_name
    return node.arg, "*" + ("fp" + type_name[1:] if type_name.startswith("f") else type_name)


def _count_threads(function: Function) -> int:
    """Return the thread count that the schedule of `function` requests along the axes of its largest block."""
    # The steps of a user's kernel have the axis names before mangling, so they are matched by binding order.
    bound_names = (name for name, kind in function.unmapped.kinds.items() if kind is AxisKind.THREAD)
    requests = (step.options.get("threads") for step in function.steps if step.name == "bind")
    requested_threads = dict(zip(bound_names, requests, strict=True))
    blocks = (get_block_axes(function.loop_nest, node.free) for node in collect_nodes(function.loop_nest.body))
    return max(
        (math.prod(requested_threads.get(axis.arg) or axis.extent.arg for axis in axes) for axes in blocks), default=1
    )
