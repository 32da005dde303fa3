"""Rules for `flex_attention`: SDPA's attention, restricted to the key blocks that a `BlockMask` lists."""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from uopc.codegen import ir
from uopc.codegen.analysis.kernel import MIN_QUERY_COUNT
from uopc.codegen.ir import ONE, ZERO, ErrorCode, UOp, get_size_hint, monoids
from uopc.codegen.ir.dtype import FLOAT64, INT32
from uopc.codegen.ir.index import ceil_div

from ..compat.operators import FLEX_ATTENTION, FLEX_ATTENTION_BACKWARD
from ..context import Context
from ..dtypes import convert_value
from ..plan import iterate_leaves
from ..registry import rule
from ..tensor import Index, Tensor, Unsupported, format_value, ranges_of
from .attention import (
    KeyRange,
    compute_attention,
    compute_head_dot,
    get_row_shape,
    merge_head_index,
    round_for_tensor_cores,
    split_head_index,
)
from .reductions import sum_dims

Results = list[Tensor | None]
BLOCK_ALIGNMENT = 16  # A vector of queries must not cross a block boundary, on any processor.
FULL_BLOCK_FLAG = 1  # The lowest bit of a list entry is set if `mask_mod` is true in the entire block.


def _load_clamped(x: Tensor, index: Index) -> UOp:
    """Load `x` at `index`, clamped: no guard relates a mask's symbolic sizes to each other or to the query length."""
    return x[[coordinate.minimum(extent - 1) for coordinate, extent in zip(index, x.shape, strict=True)]]


class _BlockList:
    """For each query block, the list of key blocks to visit: first the partial blocks, then the full blocks."""

    def __init__(
        self, context: Context, mask: Sequence[Any], query: Tensor, key: Tensor, is_transposed: bool = False
    ) -> None:
        """With `is_transposed`, list the query blocks of each key block instead."""
        self.context = context
        rows, self.length = (x.shape[2] for x in ((key, query) if is_transposed else (query, key)))
        pairs = (mask[6:8], mask[8:10]) if is_transposed else (mask[2:4], mask[4:6])
        lists = [(counts, blocks) for counts, blocks in pairs if counts is not None]
        if pairs[0][0] is None:
            raise Unsupported("the backward needs the BlockMask's lists of query blocks, but q_num_blocks is None")
        self.height: int = mask[-2 if is_transposed else -3]
        self.width: int = mask[-3 if is_transposed else -2]
        if isinstance(self.height, UOp) or isinstance(self.width, UOp):
            raise Unsupported(f"BLOCK_SIZE must be constant, got {format_value(mask[-3:-1])}")
        if any(blocks.ndim != 4 for _, blocks in lists):
            raise Unsupported(
                "the BlockMask's indices must be 4-D (batch, head, block, entry), "
                f"got {format_value([blocks for _, blocks in lists])}"
            )
        shape, self.block_count = lists[0][0].shape, ceil_div(self.length, self.width)
        conditions = [
            actual.eq(extent)
            for pair in lists
            for part in pair
            for actual, extent in zip(part.shape, shape, strict=False)
        ]
        conditions += (actual.eq(1) | actual.eq(extent) for actual, extent in zip(shape[:2], query.shape, strict=False))
        conditions.append(shape[2] * self.height >= rows)
        if ir.build_conjunction(conditions) is ir.FALSE or any(
            extent.low < 1 for _, blocks in lists for extent in blocks.shape
        ):
            raise Unsupported(
                f"the BlockMask, with block counts of shape {format_value(shape)} and block size {self.height}, does "
                f"not cover query {format_value(query)} and key {format_value(key)}; create it for those sizes"
            )

        def count_listed_blocks(i: Index) -> list[UOp]:
            counts_and_limits = [
                (_load_clamped(counts, i).cast(INT32), blocks.shape[3].cast(INT32)) for counts, blocks in lists
            ]
            total = sum((count for count, _ in counts_and_limits), ir.const(0, INT32))
            is_valid = ir.build_conjunction((count >= 0) & (count <= limit) for count, limit in counts_and_limits)
            return [ir.check(total, ~is_valid | (total > self.block_count.cast(INT32)), ErrorCode.INDEX)]

        def encode_entry(i: Index) -> list[UOp]:
            entry, position = ir.const(0, INT32), i[3].cast(INT32)
            for is_full, (counts, blocks) in enumerate(lists):
                count = _load_clamped(counts, i[:3]).cast(INT32)
                block = _load_clamped(blocks, (*i[:3], ir.clamp_index(position, blocks.shape[3]))).cast(INT32)
                is_match = (position >= 0) & (position < count)
                block = ir.check(
                    block, is_match & ((block < 0) | (block >= self.block_count.cast(INT32))), ErrorCode.INDEX
                )
                entry, position = is_match.where(block * 2 + is_full * FULL_BLOCK_FLAG, entry), position - count
            return [entry]

        (self.counts,), (self.entries,) = (
            context.compute(count_listed_blocks, shape),
            context.compute(encode_entry, (*shape, self.block_count)),
        )
        # Unaligned block sizes are rare, and use a lookup table. So does a single block, which may be far longer than
        # the keys.
        is_aligned = self.height >= rows.high or self.height % BLOCK_ALIGNMENT == 0
        is_aligned = is_aligned and (not context.machine.has_tensor_cores or self.width % BLOCK_ALIGNMENT == 0)
        self.table = None if is_aligned and self.width < get_size_hint(self.length) else self._build_block_table()
        self.max_slots = self.length if self.table else self.block_count * self.width

    def count_blocks(self, index: Index) -> UOp:
        return ir.build_loaded_extent(
            _load_clamped(self.counts, index), self.block_count, max(get_size_hint(self.block_count) // 2, 1)
        )

    def count_slots(self, index: Index) -> UOp:
        """Return the slot count of `index`, a (batch, head, row). With a table, only a head without
        blocks is skipped.
        """
        if self.table is None:
            return self.count_blocks(self._get_block_index(index)) * self.width
        return ir.build_loaded_extent(
            _load_clamped(self.has_blocks, index[:2]).where(self.length.cast(INT32), 0),
            self.length,
            get_size_hint(self.length),
        )

    def get_position(self, index: Index, slot: UOp) -> UOp:
        return slot if self.table else self._get_unclamped_index(index, slot).minimum(self.length - 1)

    def is_allowed(self, index: Index, slot: UOp, mask_mod_result: UOp) -> UOp:
        if self.table:
            block_kind = _load_clamped(self.table, (*self._get_block_index(index), slot // self.width))
            return (block_kind > 1) | ((block_kind > 0) & mask_mod_result)
        is_full = self.decode_entry(self._get_block_index(index), slot // self.width)[1]
        return (self._get_unclamped_index(index, slot) < self.length) & (is_full | mask_mod_result)

    def _get_block_index(self, index: Index) -> Index:
        return *index[:2], index[2] // self.height

    def _get_unclamped_index(self, index: Index, slot: UOp) -> UOp:
        return self.decode_entry(self._get_block_index(index), slot // self.width)[0] * self.width + slot % self.width

    def decode_entry(self, index: Index, position: UOp) -> tuple[UOp, UOp]:
        """Return the block at `position` in the list of `index`, and whether that block is full."""
        entry = _load_clamped(self.entries, (*index, position))
        return ir.clamp_index(entry >> 1, self.block_count), (entry & FULL_BLOCK_FLAG).ne(0)

    def _build_block_table(self) -> Tensor:
        """Return a table with one value per pair of blocks: 0 if not listed, 1 if partial and 2 if full."""

        def classify_block(i: Index) -> tuple[UOp, ...]:
            axes = self.context.axes([self.block_count])
            block, is_full = self.decode_entry(i[:3], axes[0])
            is_match = block.eq(i[3]) & (axes[0] < self.count_blocks(i[:3]))
            return ir.reduce(monoids.MAX, [is_match.where(is_full.cast(INT32) + 1, 0)], ranges_of(axes))

        def has_any(i: Index) -> tuple[UOp, ...]:
            axes = self.context.axes(self.counts.shape[2:])
            return ir.reduce(monoids.ANY, [self.counts[(*i, *axes)] > 0], ranges_of(axes))

        (self.has_blocks,) = self.context.compute(has_any, self.counts.shape[:2])
        return self.context.compute(classify_block, self.entries.shape)[0]


def _warn_on_fallback(lower: Callable[..., Results]) -> Callable[..., Results]:
    """Wrap `lower` to warn when it falls back. Torch warns about unfused calls only outside `torch.compile`."""

    def lower_or_warn(*arguments: Any) -> Results:
        try:
            return lower(*arguments)
        except Unsupported as reason:
            warnings.warn(f"uopc runs this flex_attention unfused, and materializes all scores: {reason}", stacklevel=1)
            raise

    return lower_or_warn


def _prepare_operands(context: Context, query: Tensor, key: Tensor, value: Tensor, *others: Any) -> None:
    is_generated = context.machine.generates_matmuls or (context.machine.matmul_dtypes and query.dtype is not FLOAT64)
    if not is_generated:
        raise Unsupported(
            "flex_attention on a GPU requires the Triton renderer and a dtype other than float64, "
            f"got {format_value(query.dtype)} on {query.device}"
        )
    if not query.dtype.is_float or {key.dtype, value.dtype} != {query.dtype}:
        raise Unsupported(
            f"query, key and value must have one floating-point dtype, got {format_value([query, key, value])}"
        )
    is_matched = key.shape[:3] == value.shape[:3] and key.shape[3] is query.shape[3]
    is_matched = is_matched and key.shape[0] in (ONE, query.shape[0]) and (query.shape[1] % key.shape[1]).low == 0
    if not is_matched or min(x.numel.low for x in (query, key, value)) < 1:
        raise Unsupported(
            "query, key and value must be non-empty, with matching batch, head and feature sizes, got "
            f"{format_value([query, key, value])}"
        )
    for tensor in (query, key, value, *others):
        if isinstance(tensor, Tensor):
            context.materialize_tensor(tensor)


def _apply_scale(value: UOp, scale: Any) -> UOp:
    return value * (convert_value(scale, value.dtype) if isinstance(scale, UOp) else scale)


@rule(FLEX_ATTENTION)
@_warn_on_fallback
def flex_attention(context: Context, query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> Results:
    score_mod, mask, scale, _, score_buffers, mask_buffers = rest
    _prepare_operands(context, query, key, value, *score_buffers, *mask_buffers)
    rows, dtype, blocks = get_row_shape(query, key), query.dtype.compute_dtype, _BlockList(context, mask, query, key)

    def compute_score(row: Index, slot: UOp) -> UOp:
        index = merge_head_index(row, query, key)
        k = blocks.get_position(index, slot)
        indices = [coordinate.cast(INT32) for coordinate in (*index, k)]
        result = _apply_scale(compute_head_dot(context, query, key, row, k), scale)
        result = context.inline_subgraph(score_mod, result, *indices, *score_buffers).cast(dtype)
        return blocks.is_allowed(index, slot, context.inline_subgraph(mask[-1], *indices, *mask_buffers)).where(
            result, -math.inf
        )

    def get_key_index(row: Index, slot: UOp) -> UOp:
        return blocks.get_position(merge_head_index(row, query, key), slot)

    keys = KeyRange(blocks.max_slots, lambda row: blocks.count_slots(merge_head_index(row, query, key)), get_key_index)
    output, row_maxes, row_sums = compute_attention(context, rows, compute_score, value, keys)

    def convert_to_base_2(element: Callable[[Index], UOp]) -> Tensor:
        return context.tensor(lambda i: element(split_head_index(i, rows)) * (1 / math.log(2)), query.shape[:3], dtype)

    return [
        output,
        convert_to_base_2(lambda row: row_maxes[row] + row_sums[row].math("log")),
        convert_to_base_2(row_maxes.__getitem__),
    ]


@rule(FLEX_ATTENTION_BACKWARD)
@_warn_on_fallback
def flex_attention_backward(context: Context, query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> Results:
    """Emit one kernel per gradient, so that no two programs accumulate to one element. Each recomputes the weights."""
    output, logsumexp_base_2, grad, logsumexp_grad, score_mod, joint, mask, scale, _, score_buffers, mask_buffers = rest
    is_short = min(query.shape[2].high, key.shape[2].high) < MIN_QUERY_COUNT
    # These follow the gradients of the score and its four indices. Torch 2.11 lists a result even if it is None.
    captured_gradients = list(iterate_leaves(joint.graph.output_node().args))[5:]
    if not context.machine.has_tensor_cores:
        raise Unsupported(f"the backward of flex_attention is generated only for a GPU, got device {query.device}")
    if any(captured_gradients):
        raise Unsupported("a tensor that score_mod captures needs a gradient; detach it to fuse the backward")
    if grad is None:
        raise Unsupported("the backward of flex_attention requires the gradient of the output, got grad_out=None")
    if is_short:
        raise Unsupported(
            f"the backward of flex_attention requires at least {MIN_QUERY_COUNT} queries and keys, "
            f"got {format_value(query.shape[2])} and {format_value(key.shape[2])}"
        )
    _prepare_operands(context, query, key, value, grad, logsumexp_base_2, *score_buffers, *mask_buffers)
    rows, dtype = get_row_shape(query, key), query.dtype.compute_dtype
    query_blocks, key_blocks = (
        _BlockList(context, mask, query, key),
        _BlockList(context, mask, query, key, is_transposed=True),
    )

    def compute_row_delta(i: Index) -> list[UOp]:
        inner = context.axes(output.shape[3:])
        (total,) = ir.reduce(monoids.SUM, [grad[(*i, *inner)] * output[(*i, *inner)]], ranges_of(inner))
        return [total if logsumexp_grad is None else total - logsumexp_grad[i].cast(dtype) / math.log(2)]

    (deltas,) = context.compute(compute_row_delta, query.shape[:3])

    def compute_weight_and_gradient(row: Index, k: UOp, is_allowed: Callable[[UOp], UOp]) -> tuple[UOp, UOp]:
        """Return the attention weight of `row` and key `k`, and the gradient of its score."""
        index, raw_score = (
            merge_head_index(row, query, key),
            _apply_scale(compute_head_dot(context, query, key, row, k), scale),
        )
        indices = [coordinate.cast(INT32) for coordinate in (*index, k)]
        is_visible = is_allowed(context.inline_subgraph(mask[-1], *indices, *mask_buffers)) & logsumexp_base_2[
            index
        ].ne(-math.inf)
        score = context.inline_subgraph(score_mod, raw_score, *indices, *score_buffers).cast(dtype)
        weight = (score - logsumexp_base_2[index].cast(dtype) * math.log(2)).math("exp")
        score_gradient = weight * (compute_head_dot(context, grad, value, row, k) - deltas[index])
        score_gradient = context.inline_subgraph(joint, raw_score, *indices, score_gradient, *score_buffers).cast(dtype)
        return is_visible.where(weight, 0), is_visible.where(score_gradient, 0)

    def compute_query_gradient(i: Index) -> list[UOp]:
        index = merge_head_index(i, query, key)
        (slot,) = axes = context.axes([query_blocks.count_slots(index)])
        k = query_blocks.get_position(index, slot)
        score_gradient = compute_weight_and_gradient(i[:4], k, functools.partial(query_blocks.is_allowed, index, slot))[
            1
        ]
        return [
            _apply_scale(
                ir.reduce(
                    monoids.DOT, [round_for_tensor_cores(context, score_gradient, key) * key[i[0], i[1], k, i[4]]], axes
                )[0],
                scale,
            )
        ]

    def sum_over_queries(result_index: int, factors: Tensor, like: Tensor) -> Tensor:
        def compute_head_gradient(i: Index) -> tuple[UOp, ...]:
            index = merge_head_index(i, query, key)
            (slot,) = axes = context.axes([key_blocks.count_slots(index)])
            q = key_blocks.get_position(index, slot)
            term = compute_weight_and_gradient(
                (*i[:3], q), i[3], functools.partial(key_blocks.is_allowed, index, slot)
            )[result_index]
            return ir.reduce(
                monoids.DOT, [round_for_tensor_cores(context, term, factors) * factors[(*index[:2], q, i[4])]], axes
            )

        (head_gradients,) = context.compute(compute_head_gradient, (*rows[:3], *like.shape[2:]))
        # Sum over the heads of a group, and over a batch that shares its keys.
        dims = [0, 2] if like.shape[0] is not rows[0] else [2]
        (total,) = sum_dims(
            context,
            head_gradients.shape,
            dims,
            lambda i: [_apply_scale(head_gradients[i], scale) if result_index else head_gradients[i]],
        )
        return total.view(like.shape, lambda i: (*i[:2], 0, *i[2:]))

    (grouped,) = context.compute(compute_query_gradient, (*rows, query.shape[3]))
    query_gradient = grouped.view(query.shape, lambda i: split_head_index(i, rows))
    unused_results = (layout and Tensor(layout, lambda _: ZERO) for layout in context.results[3:])
    return [query_gradient, sum_over_queries(1, query, key), sum_over_queries(0, grad, value), *unused_results]
