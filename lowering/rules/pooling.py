"""Rules for max and average pooling. Each backward gathers from the windows that contain an input, so no stores
collide.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from uopc.codegen import ir
from uopc.codegen.ir import ONE, DType, Monoid, UOp, monoids
from uopc.codegen.ir.dtype import INT32, INT64
from uopc.codegen.ir.index import compute_offset, get_row_major_strides, multiply_indices

from ..context import Context, ScatterElement
from ..dtypes import convert_value
from ..plan import Shape
from ..registry import rule
from ..tensor import Index, Tensor, Unsupported, format_value, ranges_of
from .reductions import build_arg_reduction_element, convert_like
from .views import reshape_tensor
from .windows import AdaptiveWindow, SlidingWindow, Window, create_adaptive_window

aten = torch.ops.aten
Values = Callable[[Index], Sequence[UOp]]
MAX_UNROLLED_WINDOW = 9  # Window elements. A larger unrolled window makes the kernel too large to fuse.
MIN_SCATTER_RATIO = 16  # With this many inputs per output, the backward of max pooling scatters instead of gathering.


def _get_spatial_rank(context: Context) -> int:
    return 3 if "3d" in context.origin.operator else 2


def build_sliding_windows(
    inputs: Shape, outputs: Shape, kernel: Any, stride: Any, *rest: Any, **options: Any
) -> list[Window]:
    """Return one window per dimension. `rest` is the padding and, optionally, the dilation.

    Each setting is one integer, or one integer per dimension.
    """
    settings = [[value] if isinstance(value, int) else value for value in (kernel, stride or kernel, *rest)]
    if not all(isinstance(value, int) for setting in settings for value in setting):
        raise Unsupported(f"kernel_size, stride, padding and dilation must be constant, got {format_value(settings)}")
    windows: list[Window] = []
    for dim, extents in enumerate(zip(inputs, outputs, strict=True)):
        length, step, *others = (setting[dim % len(setting)] for setting in settings)
        options |= dict(zip(("padding", "dilation"), others, strict=False))
        windows.append(SlidingWindow(*extents, ir.const(length), ir.const(step), **options))
    return windows


def _build_windows(context: Context, x: Tensor, output_shape: Shape, *settings: Any, **options: Any) -> list[Window]:
    inputs, outputs = x.shape[-_get_spatial_rank(context) :], output_shape[-_get_spatial_rank(context) :]
    if any(extent.low < 1 for extent in inputs) or ir.ZERO in outputs:
        raise Unsupported(
            f"pooling requires non-empty spatial sizes, got input {format_value(inputs)} and output "
            f"{format_value(outputs)}"
        )
    return (
        build_sliding_windows(inputs, outputs, *settings, **options)
        if settings
        else list(map(create_adaptive_window, inputs, outputs))
    )


def _reduce_window(context: Context, monoid: Monoid, windows: Sequence[Window], i: Index, values: Values) -> Index:
    """Reduce `values(input_index)` over the window of output `i`."""
    tap_indices = context.axes(window.length for window in windows)
    taps = [window.get_input_tap(*pair) for window, *pair in zip(windows, i[-len(windows) :], tap_indices, strict=True)]
    is_valid = ir.build_conjunction(tap.is_valid for tap in taps)
    elements = values((*i[: -len(windows)], *(tap.position for tap in taps)))
    return ir.reduce(monoid, [ir.gated(value, is_valid) for value in elements], ranges_of(tap_indices), is_valid)


def sum_over_output_windows(
    context: Context, windows: Sequence[Window], term: Callable[[Index, Index], UOp], shape: Shape | None = None
) -> Tensor:
    """Return, for each input index, the sum of `term(output_index, input_index)` over the windows that contain it."""

    def compute_element(i: Index, tap_indices: Index) -> UOp:
        taps = [
            window.get_output_tap(*pair) for window, *pair in zip(windows, i[-len(windows) :], tap_indices, strict=True)
        ]
        is_valid = ir.build_conjunction(tap.is_valid for tap in taps)
        value = ir.gated(term((*i[: -len(windows)], *(tap.position for tap in taps)), i), is_valid)
        return ir.reduce(monoids.SUM, [value], ranges_of(tap_indices), is_valid)[0]

    tap_indices = context.axes(window.overlap for window in windows)
    if not ranges_of(tap_indices):
        return context.tensor(lambda i: compute_element(i, tap_indices), shape)
    return context.compute(lambda i: [compute_element(i, tap_indices)], shape)[0]


def _flatten_spatial_index(windows: Sequence[Window], position: Index) -> UOp:
    """Return the flat index of `position` in its spatial plane, as max pooling reports it."""
    return compute_offset(position[-len(windows) :], get_row_major_strides(window.input_size for window in windows))


def _get_index_dtype(windows: Sequence[Window]) -> DType:
    return INT32 if multiply_indices(window.input_size for window in windows).high <= INT32.max_value else INT64


def _unroll_argmax(x: Tensor, windows: Sequence[Window], i: Index) -> list[UOp]:
    """Return the maximum and its index. Iterating in reverse resolves ties and NaNs without comparing indices."""
    maximum, index = ir.const(x.dtype.min_value, x.dtype.compute_dtype), ir.const(0, _get_index_dtype(windows))
    for tap_indices in itertools.product(*(range(window.length.high)[::-1] for window in windows)):
        taps = [
            w.get_input_tap(o, ir.const(step))
            for w, o, step in zip(windows, i[-len(windows) :], tap_indices, strict=True)
        ]
        is_valid, position = ir.build_conjunction(tap.is_valid for tap in taps), tuple(tap.position for tap in taps)
        value = ir.gated(x[(*i[: -len(windows)], *position)], is_valid)
        is_new_maximum = is_valid & maximum.eq(maximum) & ~(value < maximum)
        maximum, index = (
            is_new_maximum.where(value, maximum),
            is_new_maximum.where(_flatten_spatial_index(windows, position).cast(index.dtype), index),
        )
    return [maximum.cast(x.dtype), index.cast(INT64)]


@rule(
    aten.max_pool2d_with_indices.default,
    aten.max_pool3d_with_indices.default,
    aten.adaptive_max_pool2d.default,
    aten.adaptive_max_pool3d.default,
)
def max_pool(context: Context, x: Tensor, *settings: Any) -> list[Tensor]:
    windows = _build_windows(context, x, context.shape, *settings[:-1])
    if any(window.overlap is not ONE for window in windows):
        context.reused(x)
    plane_size = multiply_indices(window.input_size for window in windows)
    are_indices_used = any(user.args[1:] == (1,) and user.users for user in context.node.users)
    window_size = multiply_indices(window.length for window in windows)
    if are_indices_used and window_size.op is ir.Op.CONST and window_size.arg <= MAX_UNROLLED_WINDOW:
        return list(context.compute(lambda i: _unroll_argmax(x, windows, i)))

    def invert_index_at_nan(value: UOp, index: UOp) -> list[UOp]:
        """Invert `index` for a NaN, because eager selects the first of equal values but the last of several NaNs."""
        return [value, value.ne(value).where(~index, index) if value.dtype.is_float else index]

    def compute_argmax(i: Index) -> list[UOp]:
        maximum = _reduce_window(
            context,
            monoids.ARGMAX,
            windows,
            i,
            lambda p: invert_index_at_nan(
                *build_arg_reduction_element(x[p], _flatten_spatial_index(windows, p), plane_size)
            ),
        )
        return [invert_index_at_nan(*maximum)[1].cast(INT64)]

    # The indices get a separate kernel, so that they are eliminated if unused.
    (values,) = context.compute(lambda i: _reduce_window(context, monoids.MAX, windows, i, lambda p: [x[p]]))
    return [values, *context.compute(compute_argmax)]


@rule(
    aten.max_pool2d_with_indices_backward.default,
    aten.max_pool3d_with_indices_backward.default,
    aten.adaptive_max_pool2d_backward.default,
    aten.adaptive_max_pool3d_backward.default,
)
def max_pool_backward(context: Context, grad: Tensor, x: Tensor, *arguments: Any) -> Tensor:
    indices: Tensor = arguments[-1]
    windows = _build_windows(context, x, context.reused(grad).shape, *arguments[:-2])
    is_sparse = ir.get_size_hint(x.numel) >= MIN_SCATTER_RATIO * ir.get_size_hint(grad.numel)
    if is_sparse and context.machine.has_fast_scatters:
        return _scatter_gradient(context, grad, indices, len(windows))
    dtype = _get_index_dtype(windows)
    narrow_indices = context.tensor(indices.__getitem__, indices.shape, dtype)
    if not context.machine.has_fast_gathers and any(window.overlap is not ONE for window in windows):
        # Each index is loaded many times, and a vector of int64 needs two registers.
        context.materialize_tensor(narrow_indices)
    return sum_over_output_windows(
        context,
        windows,
        lambda o, i: narrow_indices[o].eq(convert_value(_flatten_spatial_index(windows, i), dtype)).where(grad[o], 0),
    )


def _scatter_gradient(context: Context, grad: Tensor, indices: Tensor, rank: int) -> Tensor:
    """Scatter `grad` to `indices`. With large windows, few inputs have a non-zero gradient."""
    plane_size = multiply_indices(context.shape[-rank:])
    zeros = context.tensor(
        lambda i: ir.const(0, grad.dtype.compute_dtype), (*grad.shape[:-rank], plane_size), grad.dtype.compute_dtype
    )

    def build_patch(i: Index) -> ScatterElement:
        return ScatterElement((*i[:-rank], ir.clamp_index(indices[i], plane_size)), grad[i])

    return reshape_tensor(context.scatter(zeros, grad.shape, build_patch, monoids.SUM), context.shape)


def _prepare_average(
    context: Context, x: Tensor, output_shape: Shape, settings: Sequence[Any]
) -> tuple[list[Window], Callable[[UOp, Index], UOp]]:
    """Return the windows, and a function that divides a value by the window size at an output index."""
    if not x.dtype.is_float:
        raise Unsupported(f"average pooling requires a floating-point input, got {format_value(x.dtype)}")
    *geometry, _, counts_padding, divisor = settings or (False, False, None)
    windows = _build_windows(context, x, output_shape, *geometry, counts_padding=counts_padding)

    def divide_by_window_size(value: UOp, output: Index) -> UOp:
        count = multiply_indices(
            window.count_elements(index) for window, index in zip(windows, output[-len(windows) :], strict=True)
        )
        return value / convert_like(divisor or count, value)

    return windows, divide_by_window_size


@rule(
    aten.avg_pool2d.default,
    aten.avg_pool3d.default,
    aten._adaptive_avg_pool2d.default,
    aten._adaptive_avg_pool3d.default,
)
def avg_pool(context: Context, x: Tensor, *settings: Any) -> Tensor:
    windows, divide_by_window_size = _prepare_average(context, x, context.shape, settings if len(settings) > 1 else ())
    if any(window.overlap is not ONE for window in windows):
        context.reused(x)

    def compute_average(i: Index) -> list[UOp]:
        (total,) = _reduce_window(context, monoids.SUM, windows, i, lambda p: [x[p]])
        return [divide_by_window_size(total, i)]

    return context.compute(compute_average)[0]


@rule(
    aten.avg_pool2d_backward.default,
    aten.avg_pool3d_backward.default,
    aten._adaptive_avg_pool2d_backward.default,
    aten._adaptive_avg_pool3d_backward.default,
)
def avg_pool_backward(context: Context, grad: Tensor, x: Tensor, *settings: Any) -> Tensor:
    windows, divide_by_window_size = _prepare_average(context, x, grad.shape, settings)
    scaled_grad = context.reused(
        context.tensor(lambda o: divide_by_window_size(grad[o], o), grad.shape, grad.dtype.compute_dtype)
    )
    if not context.machine.has_fast_gathers and len(windows) > 1 and isinstance(last := windows[-1], AdaptiveWindow):
        # The last dimension needs a gather per lane, so it is expanded first, while the other dimensions are small.
        rows = sum_over_output_windows(
            context, [last], lambda o, i: scaled_grad[o], (*grad.shape[:-1], last.input_size)
        )
        return sum_over_output_windows(
            context, [*windows[:-1], create_adaptive_window(last.input_size, last.input_size)], lambda o, i: rows[o]
        )
    return sum_over_output_windows(context, windows, lambda o, i: scaled_grad[o])
