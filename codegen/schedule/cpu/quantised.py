"""Recognises the quantised operands that a register tile can convert as it loads them."""

from __future__ import annotations

from collections.abc import Sequence

from ...analysis.contraction import Contraction
from ...ir import Op, UOp, toposort
from ...ir.dtype import FLOAT32, INT8
from ..quantised import find_quantised_integers, strip_scales
from ..tiling import Operand


def find_group_axes(contraction: Contraction, operand: Operand) -> tuple[UOp, ...]:
    """Return the trailing K axes in which the scale of a quantised `operand` is invariant, or () for any other."""
    for first in range(len(contraction.k)):
        axes = contraction.k[first:]
        if all(
            strip_scales(value, axes, has_half_precision_results(contraction)) is not value for value in operand.values
        ):
            return axes
    return ()


def has_half_precision_results(contraction: Contraction) -> bool:
    """Return whether every result is rounded to a 16-bit float. The weights then need not be rounded first."""
    kernel = contraction.kernel
    roundings = {node for node in kernel.nodes if node.op is Op.CAST and node.dtype.is_half}
    return set(contraction.products).isdisjoint(toposort(kernel.sink, skip=roundings))


def find_int8_buffer(value: UOp, k_axes: Sequence[UOp]) -> str | None:
    """Return the name of the int8 buffer that the quantised operand `value` reads, if there is one."""
    integers = find_quantised_integers(value, k_axes[-1:])
    if integers is None or integers.dtype is not FLOAT32:
        return None
    (source,) = integers.src
    return str(source.array.arg) if source.op is Op.LOAD and source.dtype is INT8 else None
