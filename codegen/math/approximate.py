"""Fast approximations of float32 functions, for results that are only observed after rounding to 16 bits.

They use the approximate instructions of NVIDIA GPUs, through `quick_exp2`, `quick_log2`, `quick_inverse` and
`quick_divide`. Their error is a small fraction of a float16 ULP.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from .. import ir
from ..ir import Op, UOp
from ..ir.dtype import BFLOAT16, FLOAT32
from . import special
from .exponential import LOG2_E
from .floats import evaluate_polynomial, intrinsic, magnitude

# Operations that keep a small operand error small, unlike comparisons and rounding to an integer.
_SMOOTH_OPS = frozenset({Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.NEG, Op.FMA, Op.MAX, Op.MIN, Op.WHERE})
_SMOOTH_FUNCTIONS = frozenset({"abs", "sqrt", "exp", "sigmoid", "erf", "tanh", "log", "log1p"})
# Below this, the absolute error of the logarithm would be too large relative to the result.
LOG1P_SERIES_LIMIT = 2.0**-5


def find_half_rounded_values(stores: Sequence[UOp]) -> set[UOp]:
    """Return the float32 values that affect the memory, addresses and conditions of `stores` only through a 16-bit
    cast.
    """
    stored_values: dict[str, list[UOp]] = {}
    pending: list[UOp] = []
    for store in stores:
        if store.array.op is Op.LOCAL:
            stored_values.setdefault(store.array.arg.name, []).extend(store.values)
        pending += store.src[1 : 3 if store.array.op is Op.LOCAL else 4]
    all_nodes = ir.toposort(*stores)
    for node in all_nodes:
        is_move = node.op in (Op.STORE, Op.PICK, Op.REDUCE, Op.SCAN, Op.PREFIX) or _is_rounding(node)
        if not is_smooth(node) and not is_move:
            pending += node.src
    exact: set[UOp] = set()
    while pending:
        if (node := pending.pop()) not in exact and not _is_rounding(node):
            exact.add(node)
            pending += stored_values.get(node.arg.name, ()) if node.op is Op.LOCAL else node.src
    return {node for node in all_nodes if node.dtype is FLOAT32 and node not in exact}


def is_smooth(node: UOp) -> bool:
    return node.op in _SMOOTH_OPS or (node.op is Op.MATH and node.arg in _SMOOTH_FUNCTIONS)


def _is_rounding(node: UOp) -> bool:
    return node.op is Op.CAST and node.dtype.is_half


def approximate_operation(node: UOp) -> UOp:
    if node.op is Op.DIV:
        return intrinsic("quick_divide", *node.src)
    if node.op is not Op.MATH or node.arg not in _APPROXIMATIONS:
        return node
    result = _APPROXIMATIONS[node.arg](node.src[0])
    return node if result is None else result


def approximate_nonpositive_exp(x: UOp) -> UOp:
    """Approximate exp(x) for `x <= 0`, with an absolute error below the float32 ULP of 1."""
    return intrinsic("quick_exp2", x * LOG2_E)


def _approximate_exp(x: UOp) -> UOp:
    root = intrinsic("quick_exp2", x * (LOG2_E / 2))  # The instruction flushes subnormals, but a product does not.
    return root * root


def _approximate_sigmoid(x: UOp) -> UOp:
    return intrinsic("quick_inverse", 1 + intrinsic("quick_exp2", x * -LOG2_E))


def _approximate_erf(x: UOp) -> UOp:
    def approximate_division(node: UOp, src: tuple[UOp, ...]) -> UOp:  # The only divisor is near 1.
        return src[0] * intrinsic("quick_inverse", src[1]) if node.op is Op.DIV else node.with_src(src)

    return ir.transform_graph(special.erf(frozenset(), x), approximate_division, {x: x})


def _approximate_log(x: UOp) -> UOp | None:
    """Approximate log(x) if `x` is a bfloat16. Near 1 the error is absolute, but no bfloat16 is
    near enough to matter.
    """
    is_bfloat16 = x.op is Op.CAST and x.src[0].dtype is BFLOAT16
    return intrinsic("quick_log2", x) * math.log(2) if is_bfloat16 else None


def _approximate_log1p(x: UOp) -> UOp:
    series = x * evaluate_polynomial(x, (1, -1 / 2, 1 / 3, -1 / 4))
    return (magnitude(x) < LOG1P_SERIES_LIMIT).where(series, intrinsic("quick_log2", x + 1) * math.log(2))


_APPROXIMATIONS: dict[str, Callable[[UOp], UOp | None]] = {
    "exp": _approximate_exp,
    "sigmoid": _approximate_sigmoid,
    "erf": _approximate_erf,
    "log": _approximate_log,
    "log1p": _approximate_log1p,
}
