"""Rules for `topk`, in time linear in the row length, and for the small `histc` that follows it in an MoE router.

The top `k` elements of a row are in the `k` groups with the largest maxima. Each level of recursion keeps one maximum
per group, until few enough remain to rank by counting. On return, only members of the selected groups are ranked.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from uopc.codegen import ir
from uopc.codegen.ir import Op, UOp, get_size_hint, monoids
from uopc.codegen.ir.dtype import INT32, INT64
from uopc.codegen.ir.index import ceil_div

from ..context import Context
from ..kernels import MAX_RECOMPUTE_COST, build_store
from ..plan import Shape
from ..registry import rule
from ..tensor import Index, Tensor, Unsupported, create_axes, format_value, ranges_of
from .data_movement import build_masked_select

aten = torch.ops.aten
Keys = Callable[[Index, UOp], UOp]  # Takes the index of a row and an index within that row.
MAX_TOPK = 128  # Ranking by counting is quadratic in k. For a larger k, ATen's partial sort is faster.
MAX_CANDIDATES = 256  # Also the limit on histogram bins.
MAX_GROUP_SIZE = 8
MAX_DIRECTLY_RANKED_KEYS = 32
MAX_HISTOGRAM_COMPARISONS = 1 << 20  # Elements times bins.


def _encode_sort_key(value: UOp, largest: bool) -> UOp:
    """Return an integer that is greater the earlier `value` ranks. NaN is the largest value, as in eager."""
    key_dtype = INT64 if value.dtype.bits == 64 else INT32
    if value.dtype.is_float:
        bits = value.bitcast(key_dtype)
        value = value.ne(value).where(
            bits.as_operand(key_dtype.max_value), (bits < 0).where(bits ^ key_dtype.max_value, bits)
        )
    return value.cast(key_dtype) if largest else ~value.cast(key_dtype)


def _reduce_max(value: UOp, axes: Index, is_valid: UOp) -> UOp:
    """Return the maximum of `value` over `axes`. A positive scale, such as a temperature, is applied after the
    reduction.
    """
    match value:
        case UOp(Op.MUL | Op.DIV, (term, UOp(Op.CONST, _, factor))) if value.dtype.is_float and 0 < factor < math.inf:
            return value.with_src((_reduce_max(term, axes, is_valid), value.src[1]))
    lowest = value.as_operand(-math.inf if value.dtype.is_float else value.dtype.min_value)
    return ir.reduce(monoids.MAX, [build_masked_select(is_valid, value, lowest)], axes)[0]


def _select_by_rank(context: Context, keys: Tensor, count: int, get_length: Callable[[Index], UOp]) -> Tensor:
    """Return the indices of the `count` largest of the first `get_length(row)` keys. Ties go to the lower index."""

    def compute_rank(i: Index) -> tuple[UOp, ...]:
        (other,) = axes = context.axes([get_length(i[:-1])])
        key, other_key = keys[i], keys[(*i[:-1], other)]
        is_ahead = (other_key > key) | (other_key.eq(key) & (other.cast(INT32) < i[-1].cast(INT32)))
        return ir.reduce(monoids.SUM, [is_ahead.cast(INT32)], ranges_of(axes))

    (ranks,) = context.compute(compute_rank, keys.shape, last=get_length)

    def invert_rank(i: Index) -> tuple[UOp, ...]:
        (other,) = axes = context.axes([get_length(i[:-1])])
        is_match = ranks[(*i[:-1], other)].eq(i[-1].cast(INT32))
        return ir.reduce(monoids.SUM, [is_match.where(other.cast(INT32), 0)], ranges_of(axes))

    return context.compute(invert_rank, (*keys.shape[:-1], count))[0]


def _select_above_threshold(context: Context, keys: Tensor, count: int, get_threshold: Callable[[Index], UOp]) -> Keys:
    """Return the indices of the `count` largest keys, given that at least `count` reach `get_threshold(row)`.

    Typically few more than `count` keys do.
    """
    length, index = keys.shape[-1], create_axes(keys.shape)

    def is_candidate(i: Index) -> UOp:
        return (keys[i] >= get_threshold(i[:-1])).cast(INT32)

    (ends,) = context.compute(lambda i: ir.scan(monoids.SUM, [is_candidate(i)], ranges_of(i[-1:])), keys.shape)
    # A key below the threshold is overwritten by the next key, which avoids an unpredictable branch.
    slot = (*index[:-1], ir.clamp_index(ends[index] - is_candidate(index), length))
    storages = [context.graph.steps.create_storage(ends.layout._replace(dtype=dtype)) for dtype in (keys.dtype, INT32)]
    context.emit_kernel(
        build_store(storage, slot, value, ranges_of(index))
        for storage, value in zip(storages, (keys[index], index[-1].cast(INT32)), strict=True)
    )
    candidates, indices = map(context.graph.wrap_storage, storages)
    top_indices = _select_by_rank(
        context, candidates, count, lambda row: ir.build_loaded_extent(ends[(*row, length - 1)], length, count)
    )
    return lambda row, n: ir.clamp_index(indices[(*row, ir.clamp_index(top_indices[(*row, n)], length))], length)


def _choose_group_size(length: UOp, count: int) -> int:
    return min(max(get_size_hint(length) // (3 * count // 2), 2), MAX_GROUP_SIZE)


def _select_topk(
    context: Context, rows: Shape, load_value: Keys, length: UOp, count: int, largest: bool = True
) -> Keys:
    """Return a function from a row and a rank less than `count` to the index of the element with that rank."""

    def load_key(row: Index, index: UOp) -> UOp:
        return _encode_sort_key(load_value(row, index), largest)

    group_size = _choose_group_size(length, count)
    if get_size_hint(length) <= max(MAX_DIRECTLY_RANKED_KEYS, 2 * count):
        (stored_keys,) = context.compute(lambda i: [load_key(i[:-1], i[-1])], (*rows, length))
        top_indices = _select_by_rank(context, stored_keys, count, lambda _: length)
        return lambda row, n: ir.clamp_index(top_indices[(*row, n)], length)
    # Groups are interleaved, so that vector loads are contiguous. No group is empty.
    group_count = ceil_div(length, group_size).maximum(count)

    def load_padded_key(row: Index, index: UOp) -> UOp:
        key = load_key(row, index)
        return build_masked_select(index < length, key, key.as_operand(key.dtype.min_value))

    def compute_group_max(i: Index) -> list[UOp]:
        axes = context.axes([group_size])
        index = axes[0] * group_count + i[-1]
        value = load_value(i[:-1], index) if largest else load_key(i[:-1], index)
        return [_encode_sort_key(_reduce_max(value, axes, index < length), largest=True)]

    (maxima,) = context.compute(compute_group_max, (*rows, group_count))
    top_groups = _select_topk(context, rows, lambda row, index: maxima[(*row, index)], group_count, count)
    # Each group's first member has a lower index than any padding, so padding is never selected.
    (members,) = context.compute(
        lambda i: [load_padded_key(i[:-2], i[-2] * group_count + top_groups(i[:-2], i[-1]))], (*rows, group_size, count)
    )
    flat = members.view((*rows, ir.const(group_size * count)), lambda i: (*i[:-1], i[-1] // count, i[-1] % count))
    top_members = _select_above_threshold(
        context, flat, count, lambda row: maxima[(*row, top_groups(row, ir.const(count - 1)))]
    )

    def compute_index(i: Index) -> list[UOp]:
        member = top_members(i[:-1], i[-1])
        return [(member // count * group_count + top_groups(i[:-1], member % count)).cast(INT64)]

    (indices,) = context.compute(compute_index, (*rows, count))
    return lambda row, n: ir.clamp_index(indices[(*row, n)], length)


def _select_topk_stable(
    context: Context, rows: Shape, load_value: Keys, length: UOp, count: int, largest: bool = True
) -> Keys:
    """Like `_select_topk`, but ties go to the lower index. For that, groups are contiguous and stay in order."""
    if get_size_hint(length) <= max(MAX_DIRECTLY_RANKED_KEYS, 2 * count):
        return _select_topk(context, rows, load_value, length, count, largest)
    group_size = _choose_group_size(length, count)
    group_count = ceil_div(length, group_size).maximum(count)

    def load_padded_key(row: Index, index: UOp) -> UOp:  # Padding has the highest indices, so it loses every tie.
        key = _encode_sort_key(load_value(row, index), largest)
        return build_masked_select(index < length, key, key.as_operand(key.dtype.min_value))

    def compute_group_max(i: Index) -> tuple[UOp, ...]:
        axes = context.axes([group_size])
        return ir.reduce(monoids.MAX, [load_padded_key(i[:-1], i[-1] * group_size + axes[0])], ranges_of(axes))

    (maxima,) = context.compute(compute_group_max, (*rows, group_count))
    top_groups = _select_topk_stable(context, rows, lambda row, index: maxima[(*row, index)], group_count, count)
    group_order = _select_topk(
        context, rows, lambda row, n: top_groups(row, n).cast(INT64), ir.const(count), count, largest=False
    )
    (ordered_groups,) = context.compute(
        lambda i: [top_groups(i[:-1], group_order(i[:-1], i[-1])).cast(INT64)], (*rows, count)
    )

    def get_member_index(row: Index, member: UOp) -> UOp:
        group = ir.clamp_index(ordered_groups[(*row, member // group_size)], group_count)
        return group * group_size + member % group_size

    (members,) = context.compute(
        lambda i: [load_padded_key(i[:-1], get_member_index(i[:-1], i[-1]))], (*rows, count * group_size)
    )
    top_members = _select_above_threshold(
        context, members, count, lambda row: maxima[(*row, top_groups(row, ir.const(count - 1)))]
    )
    (indices,) = context.compute(
        lambda i: [get_member_index(i[:-1], top_members(i[:-1], i[-1])).cast(INT64)], (*rows, count)
    )
    return lambda row, n: ir.clamp_index(indices[(*row, n)], length)


def resolve_ties(tied: torch.Tensor, rows: torch.Tensor, indices: torch.Tensor, largest: bool) -> torch.Tensor:
    if tied.any():
        indices[tied] = rows[tied].topk(indices.shape[-1], -1, largest).indices
    return indices


def _select_topk_in_eager_order(
    context: Context, rows: Shape, load_value: Keys, length: UOp, count: int, largest: bool
) -> Keys:
    """Select the top `count` elements, and call ATen on rows with a tie, whose order depends on eager's algorithm."""
    if length.low <= count and length is not ir.const(count):
        raise Unsupported(
            f"topk requires a dynamic dimension to be larger than k={count}, but its lower bound is {length.low}"
        )
    selected_count = min(count + 1, length.low)
    top_indices = _select_topk(context, rows, load_value, length, selected_count, largest)

    def has_tie(row: Index) -> tuple[UOp, ...]:
        (n,) = axes = context.axes([selected_count - 1])
        a, b = (load_value(row, top_indices(row, n + step)) for step in (0, 1))
        return ir.reduce(monoids.ANY, [a.eq(b) | (a.ne(a) & b.ne(b))], ranges_of(axes))

    if selected_count == 1:
        return top_indices
    (tied,) = context.compute(has_tie, rows)

    def get_copy_length(row: Index) -> UOp:
        return ir.build_loaded_extent(tied[row].where(length.cast(INT64), 0), length, get_size_hint(length))

    (tied_rows,) = context.compute(lambda i: [load_value(i[:-1], i[-1])], (*rows, length), last=get_copy_length)
    (indices,) = context.compute(lambda i: [top_indices(i[:-1], i[-1]).cast(INT64)], (*rows, count))
    if not all(tensor.storage for tensor in (tied, tied_rows, indices)):
        raise Unsupported("topk with indices does not support an input that is broadcast across rows")
    views = (tensor.storage.full_view for tensor in (tied, tied_rows, indices) if tensor.storage)
    resolved = context.emit_call(
        resolve_ties, (*views, largest), indices.layout, "rows with tied values use ATen to match eager's index order"
    )
    return lambda row, n: ir.clamp_index(resolved[(*row, n)], length)


@rule(aten.topk.default)
def topk(context: Context, x: Tensor, count: Any, dim: int, largest: bool, is_sorted: bool) -> list[Tensor]:
    if not context.machine.supports_selection:
        raise Unsupported(f"topk is generated only for a CPU, got device {x.device}")
    if not x.ndim:
        raise Unsupported("topk requires an input with at least 1 dimension, got 0")
    if not isinstance(count, int) or not 0 < count <= MAX_TOPK:
        raise Unsupported(f"topk supports a constant k with 1 <= k <= {MAX_TOPK}, got k={format_value(count)}")
    if not is_sorted and context.machine.has_aten:
        raise Unsupported("topk with sorted=False uses ATen to match eager's order; sorted=True is generated")
    dim %= x.ndim
    rows, length = (*x.shape[:dim], *x.shape[dim + 1 :]), x.shape[dim]
    if x.dtype is ir.dtype.BOOL:
        raise Unsupported("topk requires a numeric input, got bool")
    context.require_sizes(length >= count)
    context.reused(x, MAX_RECOMPUTE_COST)

    def load_value(row: Index, index: UOp) -> UOp:
        return x[(*row[:dim], index, *row[dim:])]

    def load_unsigned_zero(row: Index, index: UOp) -> UOp:  # -0.0 and 0.0 are a tie, and -0.0 + 0.0 is 0.0.
        return load_value(row, index) + 0

    are_indices_used = any(user.args[1:] == (1,) and user.users for user in context.node.users)
    if are_indices_used and context.machine.has_aten:
        if (x.dtype.is_half or not x.dtype.is_float) and get_size_hint(length) > MAX_CANDIDATES:
            raise Unsupported(
                f"topk with indices supports {format_value(x.dtype)} rows of at most {MAX_CANDIDATES} elements, got "
                f"{get_size_hint(length)}: ties are likely, and only ATen has eager's order for them"
            )
        top_indices = _select_topk_in_eager_order(context, rows, load_value, length, count, largest)
    elif are_indices_used:
        top_indices = _select_topk_stable(context, rows, load_unsigned_zero, length, count, largest)
    else:
        top_indices = _select_topk(context, rows, load_value, length, count, largest)

    def get_index(i: Index) -> UOp:
        return top_indices((*i[:dim], *i[dim + 1 :]), i[dim])

    return [
        context.tensor(lambda i: load_value((*i[:dim], *i[dim + 1 :]), get_index(i))),
        context.tensor(lambda i: get_index(i).cast(INT64), dtype=INT64),
    ]


@rule(aten.histc.default)
def histc(context: Context, x: Tensor, bins: Any, low: Any, high: Any) -> Tensor:
    """Compare every element with every bin, which is efficient for a few bins, such as a router's experts."""
    is_constant = isinstance(bins, int) and all(isinstance(end, int | float) for end in (low, high))
    if not context.machine.supports_selection:
        raise Unsupported(f"histc is generated only for a CPU, got device {x.device}")
    if not is_constant or not 0 < bins <= MAX_CANDIDATES or not -1e30 < low < high < 1e30:
        raise Unsupported(
            f"histc requires constants with 1 <= bins <= {MAX_CANDIDATES} and -1e30 < min < max < 1e30, "
            f"got bins={format_value(bins)}, min={format_value(low)} and max={format_value(high)}"
        )
    if not x.dtype.is_float or x.dtype.is_half:
        raise Unsupported(f"histc supports float32 and float64, got {format_value(x.dtype)}")
    if get_size_hint(x.numel) * bins > MAX_HISTOGRAM_COMPARISONS:
        raise Unsupported(
            f"histc supports numel * bins <= {MAX_HISTOGRAM_COMPARISONS}, got {get_size_hint(x.numel)} * {bins}"
        )

    def count_bin(i: Index) -> tuple[UOp, ...]:
        value = x[axes := context.axes(x.shape)]
        bin_index = (
            ((value - low) * bins / (value.as_operand(high) - value.as_operand(low))).math("floor").minimum(bins - 1)
        )
        is_match = (value >= low) & (value <= high) & bin_index.eq(i[0].cast(value.dtype))
        return ir.reduce(monoids.SUM, [is_match.cast(INT32)], ranges_of(axes))

    return context.compute(count_bin)[0]
