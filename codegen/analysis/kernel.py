"""Analyses a kernel's accesses, reductions and costs for the scheduling heuristics and the fuser."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from ..ir import ONE, ZERO, Op, UOp, get_size_hint, toposort
from ..ir.dtype import INDEX
from ..ir.index import divide_exactly, get_stride, is_data_dependent
from ..ir.uop import COMBINING_OPS

_CHEAP_FUNCTIONS = frozenset({"abs", "floor", "ceil", "trunc", "round", "copysign"})
_ZERO_COST_OPS = frozenset(
    {Op.CONST, Op.SIZE, Op.BUFFER, Op.RANGE, Op.LOCAL, Op.PICK, Op.SINK, Op.INSIDE, Op.STATE, Op.AFTER}
)
MIN_QUERY_COUNT = 6  # Fused attention vectorizes over queries, so with fewer the separate kernels are faster.
QUERY_BLOCK = 48  # Queries that skip the same keys. A multiple of every register tile width.
MATH_FUNCTION_COST = 14  # Instructions in a typical polynomial approximation.


def estimate_op_cost(node: UOp) -> int:
    """Return the approximate instruction count of `node` alone."""
    if node.op in _ZERO_COST_OPS or node.dtype is INDEX:
        return 0
    if node.op is Op.MATH and node.arg not in _CHEAP_FUNCTIONS:
        return MATH_FUNCTION_COST
    if node.op in COMBINING_OPS:
        return int(node.arg.arity) ** 2
    if node.op is Op.DIV:
        return 4
    return 3 if node.op is Op.CAST and node.dtype.is_half else 1


def estimate_graph_cost(*roots: UOp) -> int:
    return sum(map(estimate_op_cost, toposort(*roots)))


def estimate_iteration_cost(value: UOp, axis: UOp) -> int:
    """Return the instructions that each iteration of a loop over `axis` spends on `value`."""
    return sum(map(estimate_op_cost, toposort(value, skip={node for node in toposort(value) if axis not in node.free})))


def estimate_point_count(axes: Iterable[UOp]) -> int:
    """Return the size of the iteration domain of `axes`, using size hints."""
    return math.prod(get_size_hint(axis.extent) for axis in axes)


def has_static_extents(axes: Iterable[UOp]) -> bool:
    return all(axis.extent.op is Op.CONST for axis in axes)


def has_dependent_extents(axes: Iterable[UOp]) -> bool:
    """Return whether the extent of one of `axes` depends on another axis."""
    return any(axis.extent.free for axis in axes)


def is_ragged(axis: UOp) -> bool:
    """Return whether the extent of `axis` is loaded from memory."""
    return is_data_dependent(axis.extent)


def get_axis_names(axes: Iterable[UOp]) -> list[str]:
    return [axis.arg for axis in axes]


def sort_by_name(axes: Iterable[UOp]) -> list[UOp]:
    return sorted(axes, key=lambda axis: (len(axis.arg), axis.arg))


def get_stride_hint(access: UOp, axis: UOp) -> int | None:
    """Return the size hint of the stride of `access` along `axis` in elements, or None if the stride is not uniform."""
    access_stride = get_stride(access.index, axis)
    return None if access_stride is None else get_size_hint(access_stride)


def get_stride_size(access: UOp, axis: UOp) -> int:
    """Return the magnitude of `get_stride_hint`, or 0 if the stride is not uniform."""
    return abs(get_stride_hint(access, axis) or 0)


def is_contiguous(access: UOp, axis: UOp) -> bool:
    return get_stride(access.index, axis) is ONE


def is_product(value: UOp) -> bool:
    return value.op is Op.MUL or (value.op is Op.INTRINSIC and value.arg.startswith("dot"))


def get_contraction_operands(node: UOp) -> tuple[UOp, UOp] | None:
    """Return the two operands of `node` if it is a contraction, and None otherwise."""
    if node.op is Op.REDUCE and node.arg.name == "dot" and is_product(node.values[0]):
        left, right = node.values[0].src
        return left, right
    return None


class Attention(NamedTuple):
    scores: UOp
    output: UOp
    query_axis: UOp
    key_axis: UOp

    @property
    def query_block_sizes(self) -> list[int]:
        """The sizes of the query blocks that each have a separate key range. A tile must not cross a block boundary."""
        divisions = (node for node in toposort(self.key_axis.extent) if node.op is Op.FLOORDIV)
        return [node.src[1].arg for node in divisions if node.src[0] is self.query_axis]

    @property
    def key_block_sizes(self) -> list[int]:
        """The sizes of the key blocks, if the blocks are loaded from a block-sparse index list."""
        key, nodes = self.key_axis, toposort(self.scores) if is_ragged(self.key_axis) else []
        widths = (node.src[1] for node in nodes if node.op is Op.FLOORDIV and node.src[0] is key)
        return [width.arg for width in widths if divide_exactly(key.extent, width) is not None]


@dataclass(frozen=True)
class KernelAnalysis:
    sink: UOp

    @cached_property
    def nodes(self) -> list[UOp]:
        return toposort(self.sink)

    @cached_property
    def axes(self) -> list[UOp]:
        return sort_by_name(node for node in self.nodes if node.op is Op.RANGE)

    @cached_property
    def accesses(self) -> list[UOp]:
        return [node for node in self.nodes if node.op is Op.LOAD or node.op is Op.STORE]

    @cached_property
    def combining_ops(self) -> list[UOp]:
        """The reductions and scans, producers first."""
        return [node for node in self.nodes if node.op in COMBINING_OPS]

    @cached_property
    def reduction_axes(self) -> list[UOp]:
        """The axes that are reduced or scanned."""
        return list(dict.fromkeys(axis for node in self.combining_ops for axis in node.ranges))

    @cached_property
    def contractions(self) -> list[UOp]:
        return [node for node in self.combining_ops if get_contraction_operands(node)]

    @cached_property
    def attention(self) -> Attention | None:
        """The attention pattern, or None if the kernel does not match it.

        The pattern is two contractions, where the second reduces an axis of the first and only reductions over that
        axis come between them. A block-sparse gradient has no such reductions, and may have two score contractions.
        """
        if len(self.contractions) < 2 or self.has_scan:
            return None
        scores, *others, output = self.contractions
        if (
            self.reduction_depth[output] <= self.reduction_depth[scores]
            or len(output.ranges) != 1
            or len(scores.ranges) != 1
        ):
            return None
        (key_axis,) = output.ranges
        rows = scores.free - {key_axis}
        queries, keys = sorted(scores.values[0].src, key=lambda operand: key_axis in operand.free)
        weights, values = sorted(output.values[0].src, key=lambda operand: -self.reduction_depth[operand])
        load_indices = (node.index for node in toposort(keys, values) if node.op is Op.LOAD)
        # The keys may depend on a query's block, as in causal attention, but not on the query itself.
        blocks = {node for node in toposort(key_axis.extent) if node.op is Op.FLOORDIV and node.src[0].op is Op.RANGE}
        shared_axes = {n for n in toposort(*load_indices, skip={key_axis, *blocks}) if n.op is Op.RANGE}
        query_axes = sorted(sort_by_name(rows - shared_axes), key=lambda axis: get_size_hint(axis.extent))
        softmax_reductions = [node for node in self.combining_ops if node not in self.contractions]
        is_block_sparse_gradient = is_ragged(key_axis) and all(
            n.free == scores.free and len(n.ranges) == 1 for n in others
        )
        is_attention = (
            (not others if softmax_reductions else is_block_sparse_gradient)
            and key_axis in keys.free - queries.free
            and all(scores.ranges[0] in operand.free for operand in (queries, keys))  # A broadcast operand may not.
            and output.free.isdisjoint(scores.ranges)
            and len(output.free - rows) == 1
            and weights.free <= scores.free
            and rows < output.free
            and not self.reduction_depth[values]
            and all(node.ranges == (key_axis,) and node.free == rows for node in softmax_reductions)
            and all(frozenset(store.ranges) in (output.free, rows) for store in self.sink.src)
        )
        if is_attention and query_axes and query_axes[-1].extent.high >= MIN_QUERY_COUNT:
            return Attention(scores, output, query_axes[-1], key_axis)
        return None

    @cached_property
    def has_scan(self) -> bool:
        return any(node.op is not Op.REDUCE for node in self.combining_ops)

    @cached_property
    def is_static(self) -> bool:
        return has_static_extents(self.axes)

    @cached_property
    def reduction_depth(self) -> dict[UOp, int]:
        """For each node, the length of the longest chain of dependent reductions that it needs."""
        depths: dict[UOp, int] = {}
        for node in self.nodes:
            source_depth = max((depths[source] for source in node.src), default=0)
            depths[node] = source_depth + 1 if node.op is Op.REDUCE else source_depth
        return depths

    def is_revisited(self, reduction: UOp) -> bool:
        """Return whether a consumer of `reduction` iterates over its reduced axes again."""
        users, reduced = {reduction}, set(reduction.ranges)
        for node in self.nodes:
            if not users.isdisjoint(node.src):
                if not reduced.isdisjoint(node.ranges if node.op is Op.STORE else node.free):
                    return True
                users.add(node)
        return False

    def is_stored_everywhere(self, axis: UOp) -> bool:
        return all(axis in store.ranges for store in self.sink.src)

    def estimate_access_bytes(self, access: UOp) -> int:
        """Return the approximate number of bytes that `access` reads or writes."""
        return estimate_point_count(access.index.free) * access.array.dtype.itemsize

    def sort_by_stride(self, axes: Iterable[UOp]) -> list[UOp]:
        """Sort `axes` by decreasing stride, taking each stride from the largest access that has one along the axis."""
        ranked = sorted(
            self.accesses, key=lambda access: (-self.estimate_access_bytes(access), access.op is not Op.STORE)
        )

        def get_sort_key(axis: UOp) -> tuple[int, int]:
            strides = (get_stride_hint(access, axis) for access in ranked if get_stride(access.index, axis) is not ZERO)
            return len(axis.extent.free), -abs(next((size for size in strides if size is not None), 1 << 62))

        return sorted(sort_by_name(axes), key=get_sort_key)

    def sort_other_axes(self, *excluded: UOp | None) -> list[UOp]:
        """Return all axes but the `excluded` ones, by decreasing stride."""
        return self.sort_by_stride(axis for axis in self.axes if axis not in excluded)

    def find_recomputed_values(self, row: Iterable[UOp], min_cost: int) -> list[UOp]:
        """Return the expensive values that several loops over the axes `row` would each recompute."""
        row = frozenset(row)
        loops: dict[UOp, frozenset[int]] = {}
        row_invariant = {node for node in self.nodes if row.isdisjoint(node.free)}
        recomputed = []
        for node in reversed(self.nodes):
            user_loops = loops.get(node, frozenset())
            if node.op is Op.REDUCE:
                user_loops = frozenset({self.reduction_depth[node] - 1})
            elif node.op is Op.STORE or node.op is Op.STAGE:
                user_loops = frozenset({self.reduction_depth[node]})
            elif len(user_loops) > 1 and node.dtype is not INDEX and not row.isdisjoint(node.free):
                row_dependent = toposort(node, skip=row_invariant)
                if node.op not in COMBINING_OPS and sum(map(estimate_op_cost, row_dependent)) >= min_cost:
                    recomputed.append(node)
                    user_loops = frozenset({min(user_loops)})
            for source in node.src:
                loops[source] = loops.get(source, frozenset()) | user_loops
        return recomputed
