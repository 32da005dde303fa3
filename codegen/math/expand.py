"""Maps each math function to its expansion."""

from __future__ import annotations

from collections.abc import Callable

from ..ir import Op, Rules, UOp
from ..ir.dtype import FLOAT64
from . import exact, exponential, logarithm, special, trigonometry
from .floats import NativeFunctions, copysign

ALWAYS_NATIVE = frozenset({"abs", "sqrt", "floor", "ceil", "trunc", "round"})
NEEDS_LIBRARY = frozenset({("fmod", FLOAT64), ("lgamma", FLOAT64)})  # These MATH nodes remain, and become libm calls.

_EXPANSIONS: dict[str, Callable[..., UOp]] = {
    "exp": exponential.exp,
    "exp2": exponential.exp2,
    "expm1": exponential.expm1,
    "sigmoid": exponential.sigmoid,
    "sinh": exponential.sinh,
    "cosh": exponential.cosh,
    "tanh": exponential.tanh,
    "log": logarithm.log,
    "log2": logarithm.log2,
    "log10": logarithm.log10,
    "log1p": logarithm.log1p,
    "asinh": logarithm.asinh,
    "acosh": logarithm.acosh,
    "atanh": logarithm.atanh,
    "pow": logarithm.power,
    "sin": trigonometry.sin,
    "cos": trigonometry.cos,
    "tan": trigonometry.tan,
    "asin": trigonometry.asin,
    "acos": trigonometry.acos,
    "atan": trigonometry.atan,
    "atan2": trigonometry.atan2,
    "erf": special.erf,
    "erfc": special.erfc,
    "erfinv": special.erfinv,
    "lgamma": special.lgamma,
    "hypot": exact.hypot,
    "fmod": exact.fmod,
    "nextafter": exact.nextafter,
    "copysign": lambda native, x, y: copysign(x, y),
}


def expand_math(native: NativeFunctions) -> Rules:
    """Return the rules that expand each MATH node whose name is not in `native`.

    `native` may also list these features:

    - "ldexp": `ldexp(x, n)` is x * 2**n, for an integer n stored in a float.
    - "float64": float64 arithmetic is about as fast as float32.
    - "libm": `libm.NAME(...)` calls the C library. It is used only on slow paths, to keep the code short.

    Every target must print the intrinsic "rarely" of (condition, fast, slow), which is `slow if condition else fast`.
    """
    rules = Rules()

    @rules.register_rule(Op.MATH)
    def expand_function(node: UOp) -> UOp | None:
        if node.arg in native or node.arg in ALWAYS_NATIVE or (node.arg, node.dtype) in NEEDS_LIBRARY:
            return None
        return _EXPANSIONS[node.arg](native, *node.src)

    return rules
