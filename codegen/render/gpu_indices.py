"""Selects the integer type of each index on a GPU, where 64-bit arithmetic is several times slower.

An index with constant bounds is `i32` or `i64`. An index that grows with the sizes is `idx`, which has 32 bits unless
the launcher finds that the function's maximum index is too large and recompiles the source.
"""

from __future__ import annotations

from collections.abc import Iterable

from ..ir import ONE, ZERO, DType, Op, UOp, const, toposort
from ..ir.dtype import INDEX, INT32, INT64
from ..ir.index import build_polynomial, get_terms, multiply_indices, sum_indices


class IndexTypes:
    def __init__(self) -> None:
        # A bound on each magnitude in terms of sizes, or None if data-dependent.
        self._bounds: dict[UOp, UOp | None] = {}

    @property
    def max_index(self) -> UOp:
        """An upper bound on every `idx` index that has been queried."""
        return _merge_bounds(bound for bound in self._bounds.values() if bound is not None and bound.op is not Op.CONST)

    def select_dtype(self, index: UOp) -> DType:
        """Return the machine dtype of `index`, where INDEX means `idx`."""
        if index not in self._bounds:
            for node in toposort(index, skip=self._bounds):
                self._bounds[node] = self._compute_bound(node) if node.dtype is INDEX else None
        bound = self._bounds[index]
        if bound is None or bound.low > INT32.max_value:
            return INT64
        return INT32 if bound.op is Op.CONST else INDEX

    def _compute_bound(self, node: UOp) -> UOp | None:
        static_bound = const(max(-node.low, node.high))
        if node.op is Op.SIZE:
            return node if node.low >= 0 else None
        if node.op is Op.RANGE:
            return self._bounds[node.extent]  # A loop's counter reaches its extent.
        operands = node.src[1:] if node.op is Op.WHERE else node.src
        bounds = [self._bounds[source] for source in operands]
        if node.op is Op.MOD:
            bounds = bounds[1:]
        elif node.op is Op.MIN and node.src[0].low >= 0 and bounds[1] is not None:
            bounds = bounds[1:]  # For example, a loaded index that is clamped to an extent.
        known_bounds = [bound for bound in bounds if bound is not None]
        if len(known_bounds) < len(bounds) or not known_bounds:
            return static_bound if static_bound.arg <= INT32.max_value else None
        if node.op is Op.SUM:
            return sum_indices((*known_bounds, ONE), map(abs, node.arg))
        if node.op is Op.PRODUCT:
            return multiply_indices(known_bounds)
        if all(bound.op is Op.CONST for bound in known_bounds):
            return static_bound
        if node.op is Op.FLOORDIV and known_bounds[1] is node.src[1]:
            return node if known_bounds[0] is node.src[0] else known_bounds[0] // known_bounds[1] + 1
        return known_bounds[0] if node.op is Op.FLOORDIV else _merge_bounds(known_bounds)


def _merge_bounds(bounds: Iterable[UOp]) -> UOp:
    """Return a polynomial that is at least each of `bounds`, by taking the maximum coefficient of each term."""
    coefficients = get_terms(ZERO)
    for bound in bounds:
        for term, coefficient in get_terms(bound).items():
            coefficients[term] = max(coefficients.get(term, 0), coefficient)
    return build_polynomial(coefficients)
