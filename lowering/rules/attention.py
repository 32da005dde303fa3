"""Rules for scaled dot-product attention: two matmuls and a softmax that share the key axis."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from uopc.codegen import ir
from uopc.codegen.analysis.kernel import MIN_QUERY_COUNT, QUERY_BLOCK
from uopc.codegen.ir import ONE, TRUE, Monoid, Op, UOp, monoids
from uopc.codegen.ir.dtype import BFLOAT16
from uopc.codegen.ir.index import get_row_major_strides

from ..context import Context
from ..dtypes import convert_value
from ..kernels import is_dequantised
from ..plan import Shape
from ..registry import rule
from ..tensor import Index, Tensor, Unsupported, format_value, ranges_of
from .matmul import prepare_operand

aten = torch.ops.aten


class KeyRange(NamedTuple):
    """The keys that a row iterates over, one per slot. A row is (batch, key head, query head in its group, query)."""

    max_slots: UOp
    count_slots: Callable[[Index], UOp]
    get_key_index: Callable[[Index, UOp], UOp]


def get_row_shape(query: Tensor, key: Tensor) -> Shape:
    return query.shape[0], key.shape[1], query.shape[1] // key.shape[1], query.shape[2]


def split_head_index(i: Index, rows: Shape) -> Index:
    return i[0], i[1] // rows[2], i[1] % rows[2], *i[2:]


def merge_head_index(row: Index, query: Tensor, key: Tensor) -> Index:
    """Return the (batch, head, query) index of `row`. This inverts `split_head_index`."""
    return row[0], row[1] * (query.shape[1] // key.shape[1]) + row[2], row[3]


def _require_supported(query: Tensor, key: Tensor, value: Tensor, dropout: float) -> None:
    batch, heads, queries, _ = query.shape
    if dropout:
        raise Unsupported(f"fused attention requires dropout_p=0, got dropout_p={format_value(dropout)}")
    if min(n.low for n in (*key.shape[1:], queries)) < 1:
        raise Unsupported(
            f"attention requires non-empty inputs, got query {format_value(query)} and key {format_value(key)}"
        )
    if key.shape[1] is not value.shape[1] or {key.shape[0], value.shape[0]} - {batch} or (heads % key.shape[1]).low > 0:
        raise Unsupported(
            "attention requires equal batch sizes, and equal key and value head counts that divide the query's, "
            f"got query {format_value(query)}, key {format_value(key)} and value {format_value(value)}"
        )


def _get_scale(query: Tensor, scale: Any) -> UOp | float:
    head_dim, dtype = query.shape[3], query.dtype.compute_dtype
    if scale is None:
        return (
            1 / math.sqrt(head_dim.arg) if head_dim.op is Op.CONST else 1 / convert_value(head_dim, dtype).math("sqrt")
        )
    return convert_value(scale, dtype) if isinstance(scale, UOp) else float(scale)


def compute_head_dot(context: Context, rows: Tensor, columns: Tensor, row: Index, k: UOp) -> UOp:
    (d,) = inner = context.axes(rows.shape[3:])
    term = rows[(*merge_head_index(row, rows, columns), d)] * columns[row[0], row[1], k, d]
    return ir.reduce(monoids.DOT, [term], ranges_of(inner))[0]


def _make_score_function(
    context: Context, query: Tensor, key: Tensor, is_causal: bool, mask: Tensor | None, scale: UOp | float
) -> Callable[[Index, UOp], UOp]:
    if mask is not None:
        context.reused(mask)

    def compute_score(row: Index, k: UOp) -> UOp:
        result = compute_head_dot(context, query, key, row, k) * scale
        if mask is not None:
            result += mask.load_broadcast((*merge_head_index(row, query, key), k)).cast(result.dtype)
        return ((k <= row[3]) if is_causal else TRUE).where(result, -math.inf)

    return compute_score


@rule(aten._scaled_dot_product_flash_attention_for_cpu.default)
def scaled_dot_product_attention(
    context: Context,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout: float,
    is_causal: bool,
    *,
    attn_mask: Tensor | None,
    scale: Any,
) -> list[Tensor]:
    rows, length = get_row_shape(query, key), key.shape[2]
    _require_supported(query, key, value, dropout)
    for operand in (query, key, value):
        if is_dequantised(prepare_operand(context, operand)) and not _is_decoding(rows):
            context.materialize_tensor(operand)

    def count_slots(row: Index) -> UOp:
        skips_blocks = is_causal and not _is_decoding(rows)
        return length.minimum((row[3] // QUERY_BLOCK + 1) * QUERY_BLOCK) if skips_blocks else length

    compute_score = _make_score_function(context, query, key, is_causal, attn_mask, _get_scale(query, scale))
    output, row_maxes, row_sums = compute_attention(
        context, rows, compute_score, value, KeyRange(length, count_slots, lambda row, slot: slot)
    )

    def compute_logsumexp(i: Index) -> UOp:
        return _replace_masked_max(row_maxes[split_head_index(i, rows)]) + _replace_zero_sum(
            row_sums[split_head_index(i, rows)]
        ).math("log")

    return [output, context.tensor(compute_logsumexp, query.shape[:3], query.dtype.compute_dtype)]


def _is_decoding(rows: Shape) -> bool:
    return rows[3].op is Op.CONST and rows[3].arg < MIN_QUERY_COUNT


def _replace_masked_max(row_max: UOp) -> UOp:
    return row_max.eq(-math.inf).where(0, row_max)  # A fully masked row gives zeros.


def _replace_zero_sum(total: UOp) -> UOp:
    return total.eq(0).where(1, total)


def round_for_tensor_cores(context: Context, factor: UOp, other: Tensor) -> UOp:
    """Round `factor` to the dtype of `other` for tensor cores, which need both operands in one 16-bit type."""
    return convert_value(factor, other.dtype) if context.machine.has_tensor_cores else factor


def compute_attention(
    context: Context, rows: Shape, compute_score: Callable[[Index, UOp], UOp], value: Tensor, keys: KeyRange
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the output, and for each row the maximum score and the sum of `exp(score - maximum)`."""
    shape = (*rows, value.shape[3])

    def sum_weighted_values(weight: UOp, i: Index, slot: UOp) -> UOp:
        term = round_for_tensor_cores(context, weight, value) * value[i[0], i[1], keys.get_key_index(i[:4], slot), i[4]]
        return ir.reduce(monoids.DOT, [term], ranges_of((slot,)))[0]

    def compute_fused(i: Index) -> Sequence[UOp]:
        (slot,) = axes = context.axes([keys.count_slots(i[:4])])
        score = compute_score(i[:4], slot)
        (row_max,) = ir.reduce(monoids.MAX_NUMBER, [score], ranges_of(axes))
        weight = (score - _replace_masked_max(row_max)).math("exp")
        (row_sum,) = ir.reduce(monoids.SUM, [weight], ranges_of(axes))
        return sum_weighted_values(weight, i, slot) * (1 / _replace_zero_sum(row_sum)), row_max, row_sum

    def compute_unfused() -> Sequence[Tensor]:
        """Emit one kernel per step, for decoding: there are few scores, and each step vectorizes a different axis."""

        def reduce_slots(monoid: Monoid, x: Tensor) -> Tensor:
            def reduce_row(i: Index) -> Sequence[UOp]:
                axes = context.axes([keys.count_slots(i[:4])])
                return ir.reduce(monoid, [x[(*i[:4], *axes)]], ranges_of(axes))

            return context.compute(reduce_row, (*rows, ONE))[0]

        def map_slots(element: Callable[[Index], UOp]) -> Tensor:
            return context.compute(lambda i: [element(i)], (*rows, keys.max_slots), last=keys.count_slots)[0]

        def compute_output(i: Index) -> list[UOp]:
            (slot,) = context.axes([keys.count_slots(i[:4])])
            return [sum_weighted_values(weights[(*i[:4], slot)], i, slot) * (1 / _replace_zero_sum(row_sums[i]))]

        scores = map_slots(lambda i: compute_score(i[:4], i[4]))
        row_maxes = reduce_slots(monoids.MAX_NUMBER, scores)
        weights = map_slots(lambda i: (scores[i] - _replace_masked_max(row_maxes[i])).math("exp"))
        row_sums = reduce_slots(monoids.SUM, weights)
        return *context.compute(compute_output, shape), row_maxes, row_sums

    output, row_maxes, row_sums = compute_unfused() if _is_decoding(rows) else context.compute(compute_fused, shape)
    result = context.tensor(lambda i: output[split_head_index(i, rows)])
    return result, row_maxes.view(rows, lambda i: (*i, 0)), row_sums.view(rows, lambda i: (*i, 0))


@rule(aten._scaled_dot_product_flash_attention_for_cpu_backward.default)
def scaled_dot_product_attention_backward(
    context: Context, grad: Tensor, *arguments: Any, attn_mask: Any, scale: Any
) -> list[Tensor]:
    """Compute five matmuls, recomputing the weights from each row's log-sum-exp. The partitioner fuses them."""
    query, key, value, output, logsumexp, dropout, is_causal = arguments
    _require_supported(query, key, value, dropout)
    for operand in (grad, query, key, value):
        prepare_operand(context, operand)
    batch, heads, queries, _ = query.shape
    keys, group_size, scale = key.shape[2], heads // key.shape[1], _get_scale(query, scale)
    shape = (batch, key.shape[1], group_size, queries, keys)
    compute_score = _make_score_function(context, query, key, is_causal, attn_mask, scale)

    def compute_row_statistics(i: Index) -> list[UOp]:
        inner = context.axes(output.shape[3:])
        term = grad[(*i, *inner)] * output[(*i, *inner)]
        (delta,) = ir.reduce(monoids.SUM, [term], ranges_of(inner))
        return [delta, logsumexp[i]]

    deltas, row_logsumexp = context.compute(
        compute_row_statistics, query.shape[:3], get_row_major_strides(query.shape[:3])
    )
    storage_dtype = (
        BFLOAT16 if query.dtype is BFLOAT16 and context.machine.has_bfloat16_dot else query.dtype.compute_dtype
    )

    get_query_index = functools.partial(merge_head_index, query=query, key=key)

    def materialize_matrix(element: Callable[[Index], UOp]) -> Tensor:
        return context.compute(lambda i: [element(i).cast(storage_dtype)], shape, get_row_major_strides(shape))[0]

    weights = materialize_matrix(lambda i: (compute_score(i[:4], i[4]) - row_logsumexp[get_query_index(i)]).math("exp"))

    def compute_score_gradient(i: Index) -> UOp:
        return weights[i] * (compute_head_dot(context, grad, value, i[:4], i[4]) - deltas[get_query_index(i)])

    score_gradients = materialize_matrix(compute_score_gradient)

    def compute_query_gradient(i: Index) -> list[UOp]:
        (k,) = inner = context.axes([keys])
        term = score_gradients[(*i[:4], k)] * key[i[0], i[1], k, i[4]]
        return [ir.reduce(monoids.DOT, [term], ranges_of(inner))[0] * scale]

    def sum_over_queries(factors: Tensor, rows: Tensor, i: Index) -> UOp:
        row = (*i[:2], *(inner := context.axes([group_size, queries])))
        term = factors[(*row, i[2])] * rows[(*get_query_index(row), i[3])]
        return ir.reduce(monoids.DOT, [term], ranges_of(inner))[0]

    (grouped,) = context.compute(
        compute_query_gradient, (*shape[:4], query.shape[3]), _get_grouped_strides(context, group_size)
    )
    return [
        grouped.view(query.shape, lambda i: split_head_index(i, shape)),
        *context.compute(lambda i: [sum_over_queries(score_gradients, query, i) * scale], key.shape),
        *context.compute(lambda i: [sum_over_queries(weights, grad, i)], value.shape),
    ]


def _get_grouped_strides(context: Context, group: UOp) -> Index:
    batch, head, *rest = context.result.strides
    return batch, head * group, head, *rest
