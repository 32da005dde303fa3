"""Bounds checks for data-dependent indices. Each index is clamped, and reports an error if it was out of bounds."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from uopc.codegen import ir
from uopc.codegen.ir import FALSE, ErrorCode, Op, UOp
from uopc.codegen.ir.dtype import INT64

from ..tensor import Index, Tensor


class CheckedIndex(NamedTuple):
    clamped: UOp
    failed: UOp


Position = CheckedIndex | UOp


def check_index(value: UOp, extent: UOp, wrap: bool = False, is_trusted: bool = False) -> CheckedIndex:
    """Clamp `value` to `extent` and check it. With `wrap`, a negative value counts from the end.

    If `is_trusted` is true, torch computed the value, so it is clamped without a check.
    """
    value, limit = value.cast(INT64), extent.cast(INT64)
    if wrap:
        value = (value < 0).where(value + limit, value)
    failed = FALSE if is_trusted else (value < 0) | (value >= limit)
    return CheckedIndex(ir.clamp_index(ir.check(value, failed, ErrorCode.INDEX), extent), failed)


def get_clamped_indices(position: Sequence[Position]) -> Index:
    return tuple(coordinate.clamped if isinstance(coordinate, CheckedIndex) else coordinate for coordinate in position)


def attach_checks(value: UOp, position: Sequence[Position], *others: UOp) -> UOp:
    """Add to `value` the checks of `position` that neither it nor `others` contain.

    A check is missing where a dimension of size 1 ignores its index.
    """
    existing_checks = {node.src[1] for node in ir.toposort(value, *others) if node.op is Op.CHECK}
    for coordinate in position:
        if isinstance(coordinate, CheckedIndex) and coordinate.failed not in existing_checks:
            value = ir.check(value, coordinate.failed, ErrorCode.INDEX)
    return value


def load_checked(x: Tensor, position: Sequence[Position]) -> UOp:
    return attach_checks(x[get_clamped_indices(position)], position)
