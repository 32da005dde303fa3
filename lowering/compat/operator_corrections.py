"""Decompositions that restore eager's dtypes and strides for CPU operators that torch traces with different ones.

Torch takes a traced result's metadata from a meta kernel or a decomposition, neither of which is eager's kernel.
`python -m tests.opinfo --traced` finds the operators for which they disagree.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import rules  # noqa: F401  Importing it fills the registry.
from ..passes.strides import convert_dim_order, get_example_value, is_expanded, is_row_major, probe_eager_dim_order
from ..registry import RULES, USER_OPERATORS
from .tensors import pytree, suggest_memory_format

aten = torch.ops.aten
Table = Mapping[Any, Callable[..., Any]]
_FORMATS = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)
_state = threading.local()


def add_corrections(decompositions: Table) -> dict[Any, Callable[..., Any]]:
    """Return `decompositions` with the corrections added.

    All elementwise operators are corrected: torch traces many as compositions, or converts their operands first, and
    either changes which operand determines the dimension order.
    """
    tagged = (op for op in RULES.keys() - USER_OPERATORS if torch.Tag.pointwise in getattr(op, "tags", ()))
    corrections = dict.fromkeys((*tagged, *_OTHER_ELEMENTWISE_OPERATORS), _make_order_correction()) | _CORRECTIONS
    return {
        **decompositions,
        **{op: _wrap_decomposition(op, fix, decompositions.get(op)) for op, fix in corrections.items()},
    }


def _wrap_decomposition(
    operator: Any, correction: Callable[..., Any], default: Callable[..., Any] | None
) -> Callable[..., Any]:
    """Return a decomposition that applies `correction`, whose own call of `operator` is traced with `default`."""

    def decompose_operator(*args: Any, **kwargs: Any) -> Any:
        applies = all(x.is_cpu and x.layout is torch.strided for x in args if isinstance(x, Tensor))
        if applies and not getattr(_state, "is_correcting", False):
            _state.is_correcting = True
            try:
                if (result := correction(operator, *args, **kwargs)) is not NotImplemented:
                    return result
            finally:
                _state.is_correcting = False
        return default(*args, **kwargs) if default else NotImplemented

    return decompose_operator


def _make_order_correction(shrink_arguments: Callable[..., Sequence[Any]] = lambda *args: args) -> Callable[..., Any]:
    """Return a correction to eager's dimension order. `shrink_arguments` adapts the arguments to the probe tensors."""

    def correct_dim_order(operator: Any, *args: Any, **kwargs: Any) -> Any:
        if all(is_row_major(x) for x in args if isinstance(x, Tensor)):
            return NotImplemented
        if (order := probe_eager_dim_order(operator, shrink_arguments(*args), kwargs)) is None:
            return NotImplemented
        return pytree.tree_map(lambda x: convert_dim_order(x, order), operator(*args, **kwargs))

    return correct_dim_order


def _shrink_roll_arguments(x: Tensor, shifts: Sequence[Any], dims: Sequence[int] = ()) -> Sequence[Any]:
    """Reduce each shift to 0 or 1. Eager concatenates two slices, and an empty slice does not affect the layout."""
    offsets = (
        get_example_value(shift) % max(get_example_value(x.shape[dim]), 1)
        for shift, dim in zip(shifts, dims, strict=False)
    )
    return x, tuple(min(offset, 1) for offset in offsets) or (1,), tuple(dims)


def _shrink_padding_arguments(x: Tensor, padding: Sequence[Any]) -> Sequence[Any]:
    return x, tuple(int(get_example_value(amount) > 0) for amount in padding)


def _convert_memory_format(x: Tensor, layout_format: torch.memory_format) -> Tensor:
    dims = tuple(range(x.ndim))
    return convert_dim_order(x, dims if layout_format is torch.contiguous_format else (0, *dims[2:], 1))


def _make_results_contiguous(operator: Any, *args: Any, **kwargs: Any) -> Any:
    return pytree.tree_map(lambda x: _convert_memory_format(x, torch.contiguous_format), operator(*args, **kwargs))


def _preserve_channels_last(operator: Any, x: Tensor, *arguments: Any) -> Tensor:
    return _convert_memory_format(operator(x, *arguments), suggest_memory_format(x))


def _match_clone_layout(operator: Any, x: Tensor, *args: Any) -> Any:
    order = None if is_row_major(x) else probe_eager_dim_order(aten.clone.default, [x], {})
    return NotImplemented if order is None else convert_dim_order(operator(x, *args), order)


def _scatter_into_copy(scatter: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Clone an expanded `x` first. Eager keeps the strides of its input only if no elements overlap."""
    return scatter(x.clone(), *args, **kwargs) if is_expanded(x) else NotImplemented


def _correct_resize_as(_: Any, x: Tensor, other: Tensor, memory_format: torch.memory_format | None = None) -> Any:
    """Keep the strides of `x` if it already has the shape of `other`. Tracing makes the result contiguous."""
    return x.clone() if memory_format is None and not is_row_major(x) and x.shape == other.shape else NotImplemented


def _correct_upsample(gather: Any, x: Tensor, indices: list[Tensor | None]) -> Any:
    """Make 1-D upsampling contiguous. Torch traces it as a gather, which loses eager's layout."""
    is_1d = x.ndim == 3 and [index is None for index in indices] == [True, True, False]
    return _make_results_contiguous(gather, x, indices) if is_1d else NotImplemented


def _compute_float32_statistics(norm: Any, x: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    """Return float32 statistics for a 16-bit `x` with float32 weights, as eager does. Tracing rounds them."""
    has_float32_arguments = any(isinstance(other, Tensor) and other.dtype is torch.float32 for other in arguments)
    result, *statistics = norm(x.float() if has_float32_arguments and x.element_size() == 2 else x, *arguments)
    return result.to(x.dtype), *statistics


def _correct_batch_norm(norm: Any, x: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    """Make the result contiguous or channels-last, as eager does. Tracing gives it the dimension order of `x`."""
    result, *statistics = _compute_float32_statistics(norm, x, *arguments)
    dense = (layout_format for layout_format in _FORMATS if x.is_contiguous(memory_format=layout_format))
    return result.contiguous(memory_format=next(dense, None) or suggest_memory_format(x)), *statistics


# Elementwise operators without a rule, or without the pointwise tag.
_OTHER_ELEMENTWISE_OPERATORS = (
    *(aten.floor_divide.default, aten.floor_divide.Scalar, aten.heaviside.default, aten.ldexp.Tensor),
    *(aten.igamma.default, aten.igammac.default, aten.special_zeta.default, aten.polar.default, aten.complex.default),
    *(aten.native_dropout_backward.default, aten.rsub.Tensor, aten._prelu_kernel.default),
    *(aten.mse_loss.default, aten.huber_loss.default, aten.smooth_l1_loss.default, aten.soft_margin_loss.default),
    *(aten.binary_cross_entropy.default, aten.binary_cross_entropy_with_logits.default),
)
_CORRECTIONS: dict[Any, Callable[..., Any]] = {
    aten.native_layer_norm.default: _compute_float32_statistics,
    aten.native_group_norm.default: _compute_float32_statistics,
    aten._native_batch_norm_legit.no_stats: _correct_batch_norm,
    aten._native_batch_norm_legit_functional.default: _correct_batch_norm,
    aten._native_batch_norm_legit_no_training.default: _correct_batch_norm,
    aten._batch_norm_with_update_functional.default: _correct_batch_norm,
    aten.nll_loss2d_forward.default: _make_results_contiguous,
    aten.normal.Tensor_Tensor: _make_results_contiguous,
    aten.channel_shuffle.default: _preserve_channels_last,
    aten.max_unpool2d.default: _preserve_channels_last,  # Torch 2.11 needs this, and 2.16 does not.
    aten.reflection_pad3d.default: _make_order_correction(_shrink_padding_arguments),
    aten.replication_pad3d.default: _make_order_correction(_shrink_padding_arguments),
    aten.max_pool3d_with_indices.default: _make_order_correction(lambda x, *_: (x, (1, 1, 1))),
    aten.roll.default: _make_order_correction(_shrink_roll_arguments),
    aten.index_fill.int_Tensor: _match_clone_layout,
    aten.index_fill.int_Scalar: _match_clone_layout,
    aten.as_strided_scatter.default: _scatter_into_copy,  # Torch 2.11 needs this, and 2.16 does not.
    aten.resize_as.default: _correct_resize_as,
    aten._unsafe_index.Tensor: _correct_upsample,
}
