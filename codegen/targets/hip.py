"""The AMD GPU target: HIP compiled by hiprtc. Math functions expand in the IR, so no ROCm header is needed."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass

from ..ir import DType, Rules
from ..math import expand_half_casts, expand_math
from ..math.expand import NEEDS_LIBRARY
from ..program import Program
from ..toolchain.hiprtc import compile_hip
from .gpu import FLOAT16_RULES, GpuTarget, merge_rules


@dataclass(frozen=True)
class HipTarget(GpuTarget):
    vendor = "hip"

    def __post_init__(self) -> None:
        if not re.fullmatch(r"gfx(9|1[0-9])[0-9][0-9a-f]", self.architecture):
            raise ValueError(
                f"unsupported HIP architecture {self.architecture!r}: "
                "expected a name such as 'gfx90a', 'gfx942' or 'gfx1100'"
            )

    @property
    def warp_size(self) -> int:
        return 64 if self.architecture.startswith("gfx9") else 32

    @property
    def shared_bytes(self) -> int:
        return 160 << 10 if self.architecture == "gfx950" else 64 << 10

    @property
    def rules(self) -> Rules:
        return _build_rules()

    def get_library_function(self, function: str, dtype: DType) -> str:
        return f"__ocml_{function}_f64" if (function, dtype) in NEEDS_LIBRARY else f"__builtin_{function}"

    def compile(self, program: Program) -> bytes:
        return compile_hip(program.source, self.architecture)


@functools.cache
def _build_rules() -> Rules:
    return merge_rules(expand_math(frozenset()), FLOAT16_RULES, expand_half_casts(native_float16=True))
