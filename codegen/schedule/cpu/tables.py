"""Finds values that depend only on loop indices, such as resampling weights, and are worth a lookup table."""

from __future__ import annotations

from ...analysis.kernel import KernelAnalysis, estimate_graph_cost, estimate_point_count, has_dependent_extents
from ...ir import Op, UOp, toposort
from ...ir.dtype import BOOL, INDEX

MAX_TABLE_LENGTH = 1 << 12  # Elements. Each thread has a private copy, in its L1 cache.
MIN_TABLE_LENGTH = 5  # A shorter loop may be unrolled, which folds the values to constants.
MIN_TABULATED_COST = 8  # Instructions.


def find_table_expressions(analysis: KernelAnalysis, vector_axis: UOp | None, min_reuse: int) -> list[UOp]:
    """Return the maximal such expressions whose entries are each read at least `min_reuse` times.

    Users come before their operands, so that staging one expression leaves the later ones valid.
    """
    index_only: set[UOp] = set()
    for node in analysis.nodes:
        if (node.op < Op.CHECK and node.op is not Op.BUFFER) and index_only.issuperset(node.src):
            index_only.add(node)

    max_length = min(MAX_TABLE_LENGTH, estimate_point_count(analysis.axes) // min_reuse)
    address_nodes = set(toposort(*(access.index for access in analysis.accesses)))

    def is_profitable(node: UOp) -> bool:
        # Vector addresses stay computed: from the expression, a load can be contiguous instead of a gather.
        if node.dtype in (INDEX, BOOL) or (vector_axis in node.free and node in address_nodes):
            return False
        has_table_length = MIN_TABLE_LENGTH <= estimate_point_count(node.free) <= max_length
        is_rectangular = not has_dependent_extents(node.free)
        return has_table_length and is_rectangular and estimate_graph_cost(node) >= MIN_TABULATED_COST

    live, tabulated = {analysis.sink}, []
    for node in reversed(analysis.nodes):
        if node in live and node in index_only and node.free and is_profitable(node):
            tabulated.append(node)
        elif node in live:
            live.update(node.src)
    return tabulated
