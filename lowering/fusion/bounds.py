"""Convert an attention mask to loop bounds on the key axis, so that fully masked blocks are skipped.

The mask is any condition that makes a score -inf. Two small kernels compute the first and the last unmasked key of each
block of rows. A fully masked row keeps all keys, so that its result equals eager's.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from uopc.codegen import ir
from uopc.codegen.analysis.kernel import QUERY_BLOCK, KernelAnalysis, estimate_point_count, sort_by_name
from uopc.codegen.analysis.statements import has_stages
from uopc.codegen.ir import FALSE, TRUE, Op, UOp, get_size_hint, monoids
from uopc.codegen.ir.dtype import INT32
from uopc.codegen.ir.index import ceil_div, compute_offset, get_row_major_strides
from uopc.codegen.schedule.tiled_fusion import ACCUMULATED_ROWS

from ..plan import Kernel, Storage

MIN_BOUNDED_EXTENT = 4 * QUERY_BLOCK  # With fewer queries or keys, the saving does not pay for the two extra kernels.


class Bounds(NamedTuple):
    kernels: list[Kernel]
    column: UOp
    start: UOp  # The start and the length depend on the row, and on every other axis of the mask.
    length: UOp

    @property
    def mask(self) -> UOp:
        return (self.start <= self.column) & (self.column < self.start + self.length)


def _is_independent_of_scores(value: UOp, matrices: Mapping[UOp, UOp]) -> bool:
    """Return whether `value` can be computed without a reduction, a check or a buffer in `matrices`."""
    return not any(node.op in (Op.REDUCE, Op.CHECK) or node in matrices for node in ir.toposort(value))


def find_infinite_condition(score: UOp, matrices: Mapping[UOp, UOp]) -> UOp:
    """Return a condition under which `score` is -inf for all finite matmul results, whose buffers are `matrices`."""
    if _is_independent_of_scores(score, matrices):
        return score.eq(-math.inf) if score.dtype.is_float else FALSE
    match score:
        case UOp(Op.WHERE, (condition, then, otherwise)) if _is_independent_of_scores(condition, matrices):
            return (condition & find_infinite_condition(then, matrices)) | (
                ~condition & find_infinite_condition(otherwise, matrices)
            )
        case UOp(Op.ADD, terms):
            return find_infinite_condition(terms[0], matrices) | find_infinite_condition(terms[1], matrices)
        case UOp(Op.FMA, (_, _, term)) | UOp(Op.CAST | Op.SUB, (term, *_)):
            return find_infinite_condition(term, matrices)
        case UOp(Op.MUL | Op.DIV, (term, UOp(Op.CONST, _, factor))) if 0 < factor < math.inf:
            return find_infinite_condition(term, matrices)
    return FALSE


def find_zero_condition(value: UOp, matrices: Mapping[UOp, UOp]) -> UOp:
    """Return a condition under which `value` is zero because of exp(-inf).

    `matrices` maps each score buffer to that condition for its elements.
    """
    match value:
        case UOp(Op.MATH, (score,), "exp"):
            return find_infinite_condition(score, matrices)
        case UOp(Op.LOAD, (array, *_)):
            return matrices.get(array, FALSE)
        case UOp(Op.MUL, factors):
            return find_zero_condition(factors[0], matrices) | find_zero_condition(factors[1], matrices)
        case UOp(Op.WHERE, (_, then, otherwise)):
            conditions = [
                find_zero_condition(branch, matrices)
                for branch in (then, otherwise)
                if branch is not branch.as_operand(0)
            ]
            return ir.build_conjunction(conditions)
        case UOp(Op.CAST | Op.NEG | Op.DIV, (term, *_)):
            return find_zero_condition(term, matrices)
    return FALSE


def _is_worth_bounding(masked_out: UOp, row: UOp, column: UOp, score_count: int, min_extent: int) -> bool:
    """Return whether bounds for `masked_out` save time. A loaded mask must be shared by several score matrices."""
    is_large = min(get_size_hint(row.extent), get_size_hint(column.extent)) >= min_extent and column.extent.low > 0
    is_cheap = all(2 * estimate_point_count(load.free) <= score_count for load in ir.find_nodes(masked_out, Op.LOAD))
    return (
        is_large
        and is_cheap
        and column in masked_out.free
        and not any(axis.extent.free for axis in (column, *masked_out.free))
    )


def _build_bounds(masked_out: UOp, row: UOp, column: UOp, block_size: int, template: Kernel, name: str) -> Bounds:
    """Build the kernels that bound `column` for each `block_size` rows. `template` has the buffers of the mask."""
    batch, end = sort_by_name(masked_out.free - {row, column}), column.extent.cast(INT32)
    block_axis, row_in_block = ir.axis("block", ceil_div(row.extent, block_size)), ir.axis("within", block_size)

    def create_table(suffix: str, last_axis: UOp) -> Storage:
        shape = (ir.const(2), *(axis.extent for axis in (*batch, last_axis)))
        return Storage(name + suffix, INT32, template.device, shape, get_row_major_strides(shape), name + suffix)

    def load_entry(storage: Storage, field: int, last_axis: UOp) -> UOp:
        return ir.load(
            ir.buffer(storage.name, INT32), compute_offset((ir.const(field), *batch, last_axis), storage.strides)
        )

    def build_fill_kernel(storage: Storage, last_axis: UOp, values: tuple[UOp, UOp]) -> Kernel:
        entries = (load_entry(storage, field, last_axis) for field in range(2))
        stores = (
            ir.store(entry.array, entry.index, value, (*batch, last_axis))
            for entry, value in zip(entries, values, strict=True)
        )
        return Kernel(ir.sink(stores), buffers, template.device, template.origins[-1:])

    row_table, block_table = create_table("_rows", row), create_table("_blocks", block_axis)
    buffers = {**template.buffers, row_table.name: row_table, block_table.name: block_table}
    (first,) = ir.reduce(monoids.MIN, [masked_out.where(end, column.cast(INT32))], [column])
    (stop,) = ir.reduce(monoids.MAX, [masked_out.where(0, column.cast(INT32) + 1)], [column])
    row_kernel = build_fill_kernel(row_table, row, ((stop > 0).where(first, 0), (stop > 0).where(stop, end)))
    block_row = (block_axis * block_size + row_in_block).minimum(row.extent - 1)
    (first,) = ir.reduce(monoids.MIN, [load_entry(row_table, 0, block_row)], [row_in_block])
    (stop,) = ir.reduce(monoids.MAX, [load_entry(row_table, 1, block_row)], [row_in_block])
    start, length = (load_entry(block_table, field, row // block_size) for field in range(2))
    return Bounds(
        [row_kernel, build_fill_kernel(block_table, block_axis, (first, stop - first))],
        column,
        ir.clamp_index(start, column.extent),
        ir.build_loaded_extent(length, column.extent, get_size_hint(column.extent) // 2),
    )


def bound_attention_keys(kernel: Kernel) -> list[Kernel] | None:
    """If `kernel` is masked attention, return the kernels that compute its key bounds, and the bounded kernel."""
    analysis = KernelAnalysis(kernel.sink)
    if (attention := analysis.attention) is None or has_stages(kernel.sink):
        return None
    query, key, (_, row_max, *sums) = attention.query_axis, attention.key_axis, analysis.combining_ops
    if row_max.arg not in (monoids.MAX, monoids.MAX_NUMBER, monoids.ONLINE_SOFTMAX) or row_max.mask is not TRUE:
        return None
    masked_out = find_infinite_condition(row_max.values[0], {})
    if not _is_worth_bounding(masked_out, query, key, estimate_point_count(attention.scores.free), MIN_BOUNDED_EXTENT):
        return None
    if any(find_zero_condition(node.values[0], {}) is not masked_out for node in sums):
        return None
    bounds = _build_bounds(masked_out, query, key, QUERY_BLOCK, kernel, kernel.written[0].name)
    bounded_key = ir.axis(key.arg, bounds.length)
    sink = ir.reindex_axes(kernel.sink, {key: bounds.start + bounded_key}, {key: (bounded_key,)})
    return [*bounds.kernels, dataclasses.replace(kernel, sink=sink, buffers=bounds.kernels[-1].buffers)]


def build_column_mask(
    sinks: Sequence[UOp], matrix_axes: Sequence[Sequence[UOp]], matrices: Collection[str], template: Kernel
) -> Bounds | None:
    """Return bounds if one condition zeroes every term through which `matrices` reach the outputs of `sinks`.

    Each sink indexes the matrices with its `matrix_axes`, which end with the row and the column.
    """
    conditions = {store.array: FALSE for sink in sinks for store in sink.src if store.array.arg in matrices}
    for store in (store for sink in sinks for store in sink.src if store.array in conditions):
        conditions[store.array] = find_zero_condition(store.values[0], conditions)
    masked_out = next((condition for condition in conditions.values() if condition is not FALSE), FALSE)
    for sink, axes in zip(sinks, matrix_axes, strict=True):
        sums = [node for node in KernelAnalysis(sink).combining_ops if not set(axes[-2:]).isdisjoint(node.ranges)]
        if any(n.arg not in (monoids.SUM, monoids.DOT) for n in sums):
            return None
        if any(find_zero_condition(node.values[0], conditions) is not masked_out for node in sums):
            return None
        if sink.src[0].array not in conditions and not conditions.keys().isdisjoint(ir.toposort(sink, skip=sums)):
            return None
    axes = next((axes for axes in matrix_axes if axes[-1] in masked_out.free), matrix_axes[0])
    *_, row, column = axes
    # A mask that is computed from positions, such as a causal one, always excludes blocks.
    min_extent = MIN_BOUNDED_EXTENT if ir.find_nodes(masked_out, Op.LOAD) else ACCUMULATED_ROWS + 1
    if not masked_out.free <= set(axes) or not _is_worth_bounding(
        masked_out, row, column, estimate_point_count(axes), min_extent
    ):
        return None
    return _build_bounds(masked_out, row, column, ACCUMULATED_ROWS, template, template.written[0].name)


def mask_columns(sink: UOp, mask: UOp, axes: Collection[UOp], matrices: Collection[str]) -> UOp:
    """Return `sink` with `mask` on its stores to `matrices`, and on its sums over any of `axes`."""

    def apply_mask(node: UOp, src: tuple[UOp, ...]) -> UOp:
        is_sum = node.op is Op.REDUCE and any(axis in axes for axis in node.ranges)
        is_matrix_store = node.op is Op.STORE and node.array.arg in matrices
        return node.with_src(src).with_mask(mask) if is_sum or is_matrix_store else node.with_src(src)

    return ir.transform_graph(sink, apply_mask)
