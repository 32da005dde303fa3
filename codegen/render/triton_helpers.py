"""The helper functions that a Triton kernel may call. A source file includes only those that it uses."""

from __future__ import annotations

HEADER = """\
import triton
import triton.language as tl
from triton.language.extra import libdevice

idx = tl.constexpr(tl.int32)  # The type of the indices that grow with the sizes.
"""

# PTX instructions with one float32 operand.
INSTRUCTIONS = {
    "quick_exp2": "ex2.approx.ftz.f32 $0, $1;",
    "quick_log2": "lg2.approx.f32 $0, $1;",
    "quick_inverse": "rcp.approx.ftz.f32 $0, $1;",
    "quick_tanh": "tanh.approx.f32 $0, $1;",
    "round_to_bf16": "cvt.rn.bf16x2.f32 $0, $1, 0f00000000;",
    "round_to_tf32": "cvt.rna.tf32.f32 $0, $1;",
}

HELPERS = {
    name: f'''\
@triton.jit
def {name}(x):
    return tl.inline_asm_elementwise("{text}", "=r,r", [x], tl.float32, True, 1)
'''
    for name, text in INSTRUCTIONS.items()
}

HELPERS["update"] = """\
@triton.jit
def either(a, b):
    return a | b


# Atomically combines `values` into `pointers`, by a compare-and-swap of the word that contains each element.
@triton.jit
def update(pointers, values, pending, combine: tl.constexpr, bits: tl.constexpr, word: tl.constexpr):
    address = pointers.to(tl.int64)
    within = address & (word.primitive_bitwidth // 8 - 1)
    words, shift = (address - within).to(tl.pointer_type(word)), (within * 8).to(word)
    expected = tl.load(words, pending, 0)
    while tl.reduce(pending.to(tl.int32), None, either) != 0:
        old = (expected >> shift).to(bits)
        new = combine(old.to(values.dtype, bitcast=True), values).to(bits, bitcast=True)
        changed = tl.where(pending, expected ^ ((old ^ new).to(word) << shift), expected)
        seen = tl.atomic_cas(words, expected, changed, sem="relaxed")
        pending = pending & (seen != expected) & (changed != expected)
        expected = seen
"""
