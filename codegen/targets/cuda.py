"""The NVIDIA GPU target: CUDA C++ compiled by NVRTC, with CUDA's math functions, as in eager mode."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass

from .. import ir
from ..ir import DType, Op, Rules, UOp
from ..ir.dtype import BFLOAT16, FLOAT32, UINT16, UINT32
from ..loops.nest import LoopNest, iter_writes
from ..mapping.gpu.two_pass import expand_two_pass_reductions
from ..math import expand_half_casts
from ..math.approximate import approximate_nonpositive_exp, approximate_operation, find_half_rounded_values
from ..program import Program
from ..toolchain.nvrtc import compile_cuda
from .gpu import FLOAT16_RULES, GpuTarget, merge_rules

MIN_CAPABILITY, AMPERE_CAPABILITY = 70, 80
MATH_RULES, _AMPERE_RULES = Rules(), Rules()


@dataclass(frozen=True)
class CudaTarget(GpuTarget):
    vendor = "cuda"
    warp_size = 32
    shared_bytes = 48 << 10

    def __post_init__(self) -> None:
        if not re.fullmatch(r"sm_[0-9]{2,3}", self.architecture) or self.capability < MIN_CAPABILITY:
            raise ValueError(
                f"unsupported CUDA architecture {self.architecture!r}: expected sm_{MIN_CAPABILITY} or later, such as "
                "'sm_90'"
            )

    @property
    def capability(self) -> int:
        return int(self.architecture.removeprefix("sm_"))

    @property
    def rules(self) -> Rules:
        return _build_rules(self.capability >= AMPERE_CAPABILITY)

    def approximate_math(self, loop_nest: LoopNest) -> LoopNest:
        loop_nest = expand_two_pass_reductions(loop_nest, approximate_nonpositive_exp)
        rounded = find_half_rounded_values([store for write in iter_writes(loop_nest.body) for store in write.stores])

        def approximate_node(node: UOp, src: tuple[UOp, ...]) -> UOp:
            return approximate_operation(node.with_src(src)) if node in rounded else node.with_src(src)

        return loop_nest.map_nodes(functools.partial(ir.transform_graph, rebuild=approximate_node, memo={}))

    def compile(self, program: Program) -> bytes:
        return compile_cuda(program.source, self.architecture)


@functools.cache
def _build_rules(is_ampere: bool) -> Rules:
    ampere_rules = [_AMPERE_RULES] if is_ampere else []
    return merge_rules(MATH_RULES, *ampere_rules, FLOAT16_RULES, expand_half_casts(native_float16=True))


@MATH_RULES.register_rule(Op.MATH)
def _expand_sigmoid(node: UOp) -> UOp | None:
    return 1 / (1 + (-node.src[0]).math("exp")) if node.arg == "sigmoid" else None


@_AMPERE_RULES.register_rule(Op.MAX, Op.MIN)
def _lower_min_max(node: UOp) -> UOp | None:
    name = "larger" if node.op is Op.MAX else "smaller"
    return ir.make_node(Op.INTRINSIC, FLOAT32, node.src, name) if node.dtype is FLOAT32 else None


def _convert_pair(dtype: DType, low: UOp, high: UOp) -> UOp:
    return ir.make_node(Op.INTRINSIC, UINT32, (low, high), f"{dtype.short_name}_pair")


@_AMPERE_RULES.register_rule(Op.CAST)
def _lower_half_cast(node: UOp) -> UOp | None:
    """Convert to a 16-bit float with the paired instruction, which is faster even for one value.

    A bfloat16 in the upper half of such a pair is already a float32, so converting it back is a bitcast.
    """
    (value,) = node.src
    if node.dtype.is_half:
        return (_convert_pair(node.dtype, value.as_operand(0), value) >> 16).cast(UINT16).bitcast(node.dtype)
    if value.dtype is BFLOAT16 and (word := _match_single_conversion(value.bitcast(UINT16))) is not None:
        return word.bitcast(FLOAT32)
    return None


@_AMPERE_RULES.register_rule(Op.OR)
def _merge_pair_conversions(node: UOp) -> UOp | None:
    """Merge the conversions of two 16-bit floats that are packed into one word."""
    match node.src:
        case (UOp(Op.CAST, (low,)), UOp(Op.SHL, (UOp(Op.CAST, (high,)), UOp(Op.CONST, _, 16)))):
            first, second = _match_single_conversion(low), _match_single_conversion(high)
            if first is not None and second is not None and first.arg == second.arg and node.dtype is UINT32:
                return first.with_src((first.src[1], second.src[1]))
    return None


def _match_single_conversion(bits: UOp) -> UOp | None:
    """Return the pair conversion whose upper half is `bits` and whose lower half is zero, or None."""
    match bits:
        case UOp(Op.CAST, (UOp(Op.SHR, (UOp(Op.INTRINSIC, (low, _), name) as pair, UOp(Op.CONST, _, 16))),)):
            return pair if name.endswith("_pair") and low is low.as_operand(0) and bits.dtype is UINT16 else None
    return None
