"""Run-time checks for the rewrites that are valid only for finite values, and the simplest such rewrite."""

from __future__ import annotations

import math
from collections.abc import Iterable

from .. import ir
from ..analysis.kernel import get_contraction_operands
from ..ir import TRUE, ErrorCode, Op, UOp
from .kinds import IllegalSchedule


def check_finite(value: UOp, mask: UOp = TRUE) -> UOp:
    """Return `value` with a check under `mask`: if it is not finite, the kernel's fallback schedule runs afterwards."""
    return ir.check(value, ~(value.math("abs") < math.inf) & mask, ErrorCode.NOT_FINITE)


def find_contraction_results(nodes: Iterable[UOp]) -> list[UOp]:
    return [node for node in nodes if node.op is Op.PICK and get_contraction_operands(node.src[0])]


def replace_masks_with_zeros(nodes: Iterable[UOp]) -> dict[UOp, UOp]:
    """Return the replacements that turn the mask of each contraction in `nodes` into zero padding of an operand."""
    replacements = {}
    for result in find_contraction_results(nodes):
        (contraction,) = result.src
        mask, (multiply,) = contraction.mask, contraction.values
        if mask is TRUE:
            continue
        factors = list(multiply.src)
        index = next((index for index, factor in enumerate(factors) if mask.free <= factor.free), None)
        if index is None:
            raise IllegalSchedule(
                "the mask of a contraction depends on axes of both operands, so neither can be padded"
            )
        factors[index] = mask.where(factors[index], 0)
        unmasked = contraction.with_src((TRUE, multiply.with_src(factors), *contraction.ranges))
        replacements[result] = check_finite(result.with_src((unmasked,)))
    return replacements
