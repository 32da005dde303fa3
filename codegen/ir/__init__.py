"""The UOp IR, which describes what a kernel computes but not the loop order. Start with `uop.py`."""

from . import simplify as simplify
from .build import (
    FALSE,
    TRUE,
    all_of,
    axis,
    buffer,
    check,
    checked_index,
    clamped_index,
    combining,
    conjuncts,
    load,
    loaded_extent,
    reduce,
    scan,
    sink,
    size,
    stage,
    store,
)
from .dtype import DType
from .index import ONE, ZERO, as_index, hint
from .monoids import Monoid
from .printer import format_index, format_ir
from .rewrite import find, gated, reindex, replace, rewrite, substitute, toposort, transform
from .uop import Fault, Op, Operand, Rules, UOp, const, make

__all__ = [
    "FALSE",
    "ONE",
    "TRUE",
    "ZERO",
    "DType",
    "Fault",
    "Monoid",
    "Op",
    "Operand",
    "Rules",
    "UOp",
    "all_of",
    "as_index",
    "axis",
    "buffer",
    "check",
    "checked_index",
    "clamped_index",
    "combining",
    "conjuncts",
    "const",
    "find",
    "format_index",
    "format_ir",
    "gated",
    "hint",
    "load",
    "loaded_extent",
    "make",
    "reduce",
    "reindex",
    "replace",
    "rewrite",
    "scan",
    "sink",
    "size",
    "stage",
    "store",
    "substitute",
    "toposort",
    "transform",
]  # fmt: skip
