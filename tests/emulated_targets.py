"""Emulates instruction sets that the host lacks: their schedules and vector widths, with scalar C dot products."""

import dataclasses
import platform

from uopc.codegen.render.c import PRELUDE
from uopc.codegen.targets.cpu import INSTRUCTION_SETS, CpuTarget
from uopc.codegen.toolchain.host import list_host_isas

_DOT_PRODUCT_MACROS = """
#undef DOT2
#undef DOT4
#undef DOT4_UNSIGNED
#undef DOT2_INT16
#define DEFINE_DOT(name, T, term) \\
  static __attribute__((noinline)) void name(T *c, u32 *a, u32 *b, int lanes) { \\
  for (; lanes--; a++, b++, c++) *c += term; }
#define ELEMENT(T, x, n) (T)(*x >> n * 8 * sizeof(T))
#define TERM(A, B, n) ELEMENT(A, a, n) * ELEMENT(B, b, n)
#define BFLOAT16_AT(x, n) BITCAST(f32, (u32)ELEMENT(u16, x, n) << 16)
DEFINE_DOT(dot2, f32, BFLOAT16_AT(a, 0) * BFLOAT16_AT(b, 0) + BFLOAT16_AT(a, 1) * BFLOAT16_AT(b, 1))
DEFINE_DOT(dot4, i32, TERM(i8, i8, 0) + TERM(i8, i8, 1) + TERM(i8, i8, 2) + TERM(i8, i8, 3))
DEFINE_DOT(dot4_unsigned, i32, TERM(u8, i8, 0) + TERM(u8, i8, 1) + TERM(u8, i8, 2) + TERM(u8, i8, 3))
DEFINE_DOT(dot2_int16, i32, TERM(i16, i16, 0) + TERM(i16, i16, 1))
#define CALL(f, a, b, c) ({ __auto_type a_ = (a); __auto_type b_ = (b); __auto_type c_ = (c); \\
  _Static_assert(sizeof c_ == BYTES, "the accumulator must fill one vector register"); \\
  f((void *)&c_, (u32 *)&a_, (u32 *)&b_, LANES(c_)); c_; })
#define DOT2(...) CALL(dot2, __VA_ARGS__)
#define DOT4(...) CALL(dot4, __VA_ARGS__)
#define DOT4_UNSIGNED(...) CALL(dot4_unsigned, __VA_ARGS__)
#define DOT2_INT16(...) CALL(dot2_int16, __VA_ARGS__)
"""


@dataclasses.dataclass(frozen=True)
class EmulatedCpuTarget(CpuTarget):
    emulated_isa: str = ""

    @property
    def instructions(self):
        host_instructions = INSTRUCTION_SETS[self.isa]
        return INSTRUCTION_SETS[self.emulated_isa]._replace(
            architecture=platform.machine(), flags=host_instructions.flags
        )

    def compile(self, program):
        macros = _DOT_PRODUCT_MACROS.replace("BYTES", str(self.instructions.vector_bytes))
        source = program.source.replace(PRELUDE, PRELUDE + macros)
        return super().compile(dataclasses.replace(program, source=source))


def create_cpu_target(isa, threads=2):
    """Return a target for `isa`, which is emulated if the host cannot run it."""
    if isa in list_host_isas():
        return CpuTarget(isa, threads)
    return EmulatedCpuTarget(list_host_isas()[-1], threads, emulated_isa=isa)
