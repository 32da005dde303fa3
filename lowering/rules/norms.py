"""Rules for layer, RMS, group and batch norm, which differ in the reduced dimensions and the axes of the weights."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from uopc.codegen.ir import ONE, Operand, UOp
from uopc.codegen.ir.dtype import FLOAT64

from .. import aliasing
from ..context import Context
from ..dtypes import TO_TORCH
from ..passes.strides import has_dim_order
from ..registry import rule
from ..tensor import Index, Tensor, Unsupported, format_value
from .moments import can_widen, compute_float64_moments, compute_moments
from .reductions import convert_like, count_elements, sum_dims
from .views import reshape_tensor

aten = torch.ops.aten
Results = list[Tensor | None]


def _build_intermediate(context: Context, reference: Tensor, element: Callable[[Index], UOp]) -> Tensor:
    """Return a lazy tensor with the shape of `reference`, in its compute dtype, so that it is not
    rounded to 16 bits.
    """
    return context.tensor(element, reference.shape, reference.dtype.compute_dtype)


def _compute_rstd(variance: UOp, eps: Operand) -> UOp:
    return 1 / (variance + convert_like(eps, variance)).math("sqrt")


def _materialize_rstd(context: Context, squares: Tensor, count: UOp, eps: Operand) -> Tensor:
    """Store the reciprocal standard deviation, so that it is computed once per row even if rows are vector lanes."""
    return context.compute(lambda i: [_compute_rstd(squares[i] / convert_like(count, squares[i]), eps)], squares.shape)[
        0
    ]


def _apply_affine(value: UOp, i: Index, weight: Tensor | None, bias: Tensor | None = None) -> UOp:
    value = value if weight is None else value * convert_like(weight.load_broadcast(i), value)
    return value if bias is None else value + convert_like(bias.load_broadcast(i), value)


def _normalise_element(x: Tensor, mean: Tensor | None, scale: Tensor, i: Index) -> UOp:
    return (x[i] if mean is None else x[i] - convert_like(mean[i], x[i])) * convert_like(scale[i], x[i])


def _reshape_results(context: Context, *tensors: Tensor | None) -> Results:
    pairs = zip(tensors, context.results, strict=True)
    return [reshape_tensor(tensor, layout.shape) if tensor and layout else None for tensor, layout in pairs]


def _require_parameter_dtypes(context: Context, x: Tensor, *parameters: Tensor | None) -> None:
    """Reject the dtype combinations that tracing accepts but eager does not, so that ATen raises its error."""
    dtypes = {parameter.dtype for parameter in parameters if parameter is not None}
    if context.on_cpu and not (dtypes <= {x.dtype} or dtypes == {x.dtype.compute_dtype}):
        raise Unsupported(
            f"a norm's parameters must all be {format_value(x.dtype)} or all {format_value(x.dtype.compute_dtype)}, "
            "got "
            f"{format_value(parameters)}"
        )


def _normalise_dims(
    context: Context, x: Tensor, dims: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: Operand
) -> tuple[Tensor, Tensor, Tensor]:
    """Return `x` normalised over `dims`, its mean and its reciprocal standard deviation."""
    if x.numel.high == 0:
        raise Unsupported(f"a norm requires a non-empty input, got {format_value(x)}")
    _require_parameter_dtypes(context, x, weight, bias)
    mean, squares = compute_moments(context, context.reused(x), dims)
    scale = _materialize_rstd(context, squares, count_elements(x, dims), eps)
    result = _build_intermediate(
        context, x, lambda i: _apply_affine(_normalise_element(x, mean, scale, i), i, weight, bias)
    )
    return result, mean, scale


def _project_gradient(scaled: UOp, normalised: UOp, total: UOp | None, projection: UOp, count: UOp) -> UOp:
    """Return the gradient `scaled` minus its mean and its projection onto the `normalised` row."""
    inverse_count = 1 / convert_like(count, scaled)
    return (scaled if total is None else scaled - total * inverse_count) - normalised * (projection * inverse_count)


def _is_finite(value: UOp) -> UOp:
    return value.math("abs") < math.inf


def _compute_gradient_coefficients(
    context: Context, mean: Tensor, scale: Tensor, sums: Sequence[Tensor], count: UOp
) -> tuple[Tensor, ...]:
    """Return each row's `origin`, `slope` and `offset` in `dx = scale * g + slope * (x - origin) + offset`.

    `sums` are those of `g`, of `g` times the normalised row, and of `g * x`. The origin is the mean, which avoids
    cancellation. Where the sums are not finite it is zero, as in eager on a CPU, so that the same elements are NaN.
    """

    def compute_coefficients(i: Index) -> list[UOp]:
        total, projection, uncentred = (tensor[i] for tensor in sums)
        row_mean, row_scale = convert_like(mean[i], total), convert_like(scale[i], total)
        factor = row_scale / convert_like(count, total)
        is_centred = _is_finite(total) & _is_finite(projection)
        slope = is_centred.where(-projection, (total * row_mean - uncentred) * row_scale) * factor * row_scale
        offset = is_centred.where(0, -slope * row_mean) - total * factor
        return [is_centred.where(row_mean, 0), slope, offset]

    return context.compute(compute_coefficients, sums[0].shape)


def _apply_gradient_coefficients(scaled: UOp, x: UOp, scale: UOp, coefficients: Sequence[Tensor], i: Index) -> UOp:
    origin, slope, offset = (tensor[i] for tensor in coefficients)
    return (x - origin).fma(slope, scaled.fma(convert_like(scale, scaled), offset))


@rule(aten.native_layer_norm.default)
def layer_norm(
    context: Context,
    x: Tensor,
    normalized_shape: Sequence[Operand],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: Operand,
) -> Results:
    return _reshape_results(
        context, *_normalise_dims(context, x, range(x.ndim - len(normalized_shape), x.ndim), weight, bias, eps)
    )


@rule(aten._fused_rms_norm.default)
def rms_norm(
    context: Context, x: Tensor, normalized_shape: Sequence[int], weight: Tensor | None, eps: Operand | None
) -> Results:
    dims = range(x.ndim - len(normalized_shape), x.ndim)
    (squares,) = sum_dims(context, context.reused(x).shape, dims, lambda i: [x[i] * x[i]])
    scale = _materialize_rstd(
        context, squares, count_elements(x, dims), torch.finfo(TO_TORCH[squares.dtype]).eps if eps is None else eps
    )
    return _reshape_results(
        context, _build_intermediate(context, x, lambda i: _apply_affine(x[i] * scale[i], i, weight)), scale
    )


@rule(aten.native_layer_norm_backward.default)
def layer_norm_backward(
    context: Context,
    grad: Tensor,
    x: Tensor,
    normalized_shape: Sequence[Operand],
    mean: Tensor | None,
    scale: Tensor,
    weight: Tensor | None,
    *_: Any,
) -> Results:
    context.reused(grad)
    context.reused(x)
    batch = x.ndim - len(normalized_shape)
    dims, statistics_shape = range(batch, x.ndim), (*x.shape[:batch], *[ONE] * len(normalized_shape))
    mean, scale = mean and reshape_tensor(mean, statistics_shape), reshape_tensor(scale, statistics_shape)
    normalised = _build_intermediate(context, x, lambda i: _normalise_element(x, mean, scale, i))
    scaled = _build_intermediate(context, x, lambda i: _apply_affine(grad[i], i, weight))
    sums = sum_dims(context, x.shape, dims, lambda i: [scaled[i], scaled[i] * normalised[i], scaled[i] * x[i]])
    total, projection = sums[:2]
    coefficients = None
    if mean and context.on_cpu:
        coefficients = _compute_gradient_coefficients(context, mean, scale, sums, count_elements(x, dims))

    def compute_input_gradient(i: Index) -> UOp:
        if coefficients:
            return _apply_gradient_coefficients(scaled[i], x[i], scale[i], coefficients, i)
        projected = _project_gradient(
            scaled[i], normalised[i], total[i] if mean else None, projection[i], count_elements(x, dims)
        )
        return projected * convert_like(scale[i], projected)

    # Materialized here to precede the column sums, which then fuse into its pass over the rows.
    input_grad = context.materialize_tensor(context.tensor(compute_input_gradient, x.shape, x.dtype))
    weight_grad, bias_grad = sum_dims(context, x.shape, range(batch), lambda i: [grad[i] * normalised[i], grad[i]])
    return _reshape_results(context, *(input_grad, weight_grad, bias_grad)[: len(context.results)])


@rule(aten._fused_rms_norm_backward.default)
def rms_norm_backward(
    context: Context, grad: Tensor, x: Tensor, normalized_shape: Sequence[int], *rest: Any
) -> Results:
    return layer_norm_backward(context, grad, x, normalized_shape, None, *rest)


def _split_groups(x: Tensor, groups: int) -> Tensor:
    return reshape_tensor(x, (x.shape[0], ONE * groups, x.shape[1] // groups, *x.shape[2:]))


def _align_to_channels(values: Tensor | None, x: Tensor, dims: int = 1) -> Tensor | None:
    """Reshape the vector `values` to broadcast along the `dims` dimensions of `x` that follow the batch."""
    return values and reshape_tensor(values, (ONE, *x.shape[1 : 1 + dims], *[ONE] * (x.ndim - 1 - dims)))


def _has_channels_last(context: Context, x: Tensor) -> bool:
    return x.ndim > 2 and context.result.strides[1:2] == (ONE,) and count_elements(x, range(2, x.ndim)) is not ONE


def _expand_to_channels(context: Context, x: Tensor, group_values: Tensor, groups: int) -> Tensor:
    """Broadcast per-sample `group_values` to the channels of `x`. They are stored if a vector would span groups."""
    table, size = reshape_tensor(group_values, (x.shape[0], ONE * groups)), x.shape[1] // groups
    shape = (*x.shape[:2], *[ONE] * (x.ndim - 2))
    expanded = context.tensor(lambda i: table[i[0], i[1] // size], shape, x.dtype.compute_dtype)
    return context.materialize_tensor(expanded) if _has_channels_last(context, x) else expanded


@rule(aten.native_group_norm.default)
def group_norm(context: Context, x: Tensor, weight: Tensor | None, bias: Tensor | None, *rest: Any) -> Results:
    *_, groups, eps = rest
    _require_parameter_dtypes(context, x, weight, bias)
    grouped = _split_groups(x, groups)
    if not _has_channels_last(context, x):
        weight, bias = _align_to_channels(weight, grouped, 2), _align_to_channels(bias, grouped, 2)
        return _reshape_results(context, *_normalise_dims(context, grouped, range(2, grouped.ndim), weight, bias, eps))
    # Reduce each channel first, with contiguous loads. Only those small results are then reduced by group.
    means, squares = (
        _split_groups(part, groups) for part in compute_moments(context, context.reused(x), range(2, x.ndim))
    )
    mean, between_channels = compute_moments(context, means, [2])
    (within_channels,) = sum_dims(context, squares.shape, [2], lambda i: [squares[i]])
    pixel_count = count_elements(x, range(2, x.ndim))
    total = _build_intermediate(
        context,
        within_channels,
        lambda i: within_channels[i] + between_channels[i] * convert_like(pixel_count, within_channels[i]),
    )
    scale = _materialize_rstd(context, total, pixel_count * grouped.shape[2], eps)
    centre, factor = (_expand_to_channels(context, x, part, groups) for part in (mean, scale))
    weight, bias = _align_to_channels(weight, x), _align_to_channels(bias, x)
    y = context.tensor(lambda i: _apply_affine(_normalise_element(x, centre, factor, i), i, weight, bias))
    return _reshape_results(context, y, mean, scale)


@rule(aten.native_group_norm_backward.default)
def group_norm_backward(
    context: Context, grad: Tensor, x: Tensor, mean: Tensor, scale: Tensor, weight: Tensor | None, *rest: Any
) -> Results:
    *_, groups, _ = rest
    context.reused(grad)
    context.reused(x)
    channel_mean, channel_scale = (_expand_to_channels(context, x, part, groups) for part in (mean, scale))
    weight, count = _align_to_channels(weight, x), count_elements(x, range(1, x.ndim)) // groups
    normalised = _build_intermediate(context, x, lambda i: _normalise_element(x, channel_mean, channel_scale, i))
    # Every other sum follows from these three for each channel of each sample.
    sums = sum_dims(context, x.shape, range(2, x.ndim), lambda i: [grad[i], grad[i] * normalised[i], grad[i] * x[i]])
    parts, weights = [_split_groups(part, groups) for part in sums], weight and _split_groups(weight, groups)
    group_sums = sum_dims(
        context, parts[0].shape, [2], lambda i: [_apply_affine(part[i], i, weights) for part in parts]
    )
    if context.on_cpu:
        mean, scale = (reshape_tensor(part, group_sums[0].shape) for part in (mean, scale))
        coefficients = _compute_gradient_coefficients(context, mean, scale, group_sums, count)
        row_values = [_expand_to_channels(context, x, part, groups) for part in coefficients]
    else:
        row_values = [_expand_to_channels(context, x, part, groups) for part in group_sums[:2]]

    def compute_input_gradient(i: Index) -> UOp:
        scaled = _apply_affine(grad[i], i, weight)
        if context.on_cpu:
            return _apply_gradient_coefficients(scaled, x[i], channel_scale[i], row_values, i)
        return _project_gradient(scaled, normalised[i], row_values[0][i], row_values[1][i], count) * channel_scale[i]

    def compute_parameter_terms(i: Index) -> list[UOp]:
        total, projection, uncentred = (part[i] for part in sums)
        if context.on_cpu:  # A sum that is not finite follows eager's formula, as in the input's gradient.
            projection = _is_finite(projection).where(
                projection, (uncentred - total * channel_mean[i]) * channel_scale[i]
            )
        return [projection, total]

    parameter_gradients = sum_dims(context, sums[0].shape, [0], compute_parameter_terms)
    return _reshape_results(context, _build_intermediate(context, x, compute_input_gradient), *parameter_gradients)


def _get_batch_norm_dims(x: Tensor) -> list[int]:
    return [0, *range(2, x.ndim)]


def _build_running_rstd(context: Context, x: Tensor, variance: Tensor, eps: Operand) -> Tensor:
    dtype = x.dtype.compute_dtype
    return context.tensor(lambda i: _compute_rstd(variance[i].cast(dtype), eps), variance.shape, dtype)


def _apply_running_statistics(
    context: Context, x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, scale: Tensor
) -> Tensor:
    _require_parameter_dtypes(context, x, weight, bias)
    factor = _build_intermediate(context, scale, lambda i: _apply_affine(scale[i], i, weight))
    if not context.machine.has_fast_rsqrt and context.result.strides[1] is ONE:
        # With the channels vectorized, there is no inner loop to hoist the square root out of.
        context.materialize_tensor(factor)

    def normalise_element(i: Index) -> UOp:
        # Folded into the bias, a large mean would cancel against the product after both had been rounded.
        centred = x[i] - convert_like(mean[i], x[i])
        return centred * factor[i] if bias is None else centred.fma(factor[i], convert_like(bias[i], centred))

    return context.tensor(normalise_element)


def _normalise_batch(
    context: Context, x: Tensor, dims: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: Operand
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Like `_normalise_dims`, but also return the squared deviations. Eager sums them in float64 for other layouts."""
    if x.numel.high == 0:
        raise Unsupported(f"batch_norm requires a non-empty input, got {format_value(x)}")
    context.reused(x)
    fake = aliasing.get_input_node(context.node).meta["val"]
    has_standard_layout = has_dim_order(fake, range(x.ndim)) or (x.ndim > 3 and has_dim_order(fake, (*dims, 1)))
    uses_float64 = can_widen(context, x) and not has_standard_layout
    mean, squares = (
        compute_float64_moments(context, x, dims, FLOAT64) if uses_float64 else compute_moments(context, x, dims)
    )

    def compute_rstd(i: Index) -> list[UOp]:
        scale = _compute_rstd(squares[i] / convert_like(count_elements(x, dims), squares[i]), eps)
        if context.on_cpu and (isinstance(eps, UOp) or eps == 0):  # With eps=0, eager maps a constant channel to zero.
            scale = (squares[i].eq(0) & convert_like(eps, scale).eq(0)).where(0, scale)
        return [scale.cast(x.dtype.compute_dtype)]

    (scale,) = context.compute(compute_rstd, squares.shape)
    result = _build_intermediate(
        context, x, lambda i: _apply_affine(_normalise_element(x, mean, scale, i), i, weight, bias)
    )
    return result, mean, scale, squares


@rule(aten.native_batch_norm.default, aten._native_batch_norm_legit_functional.default)
def batch_norm(context: Context, x: Tensor, *arguments: Any) -> Results:
    *vectors, training, momentum, eps = arguments
    weight, bias, running_mean, running_variance = (_align_to_channels(vector, x) for vector in vectors)
    returns_running_statistics = len(context.results) > 3
    if not training:
        if not running_mean or not running_variance:
            raise Unsupported("batch_norm with training=False requires running_mean and running_var, got None")
        scale = _build_running_rstd(context, x, running_variance, eps)
        y = _apply_running_statistics(context, x, weight, bias, running_mean, scale)
        saved = (None, None) if context.on_cpu else (running_mean, scale)
        statistics = (running_mean, running_variance) if returns_running_statistics else ()
        return _reshape_results(context, y, *saved, *statistics)
    if running_mean and not returns_running_statistics:
        raise Unsupported("native_batch_norm with training=True updates running_mean and running_var in place")
    dims = _get_batch_norm_dims(x)
    context.require_sizes(x.numel > 0)
    y, mean, scale, squares = _normalise_batch(context, x, dims, weight, bias, eps)
    if not running_mean or not running_variance:
        return _reshape_results(context, y, mean, scale)

    def update_running_statistic(old: Tensor, new: Callable[[Index], UOp]) -> Tensor:
        rate = convert_like(momentum, mean[(0,) * x.ndim])
        return _build_intermediate(context, mean, lambda i: rate * new(i) + (1 - rate) * convert_like(old[i], rate))

    unbiased = update_running_statistic(
        running_variance,
        lambda i: convert_like(squares[i] / convert_like(count_elements(x, dims) - 1, squares[i]), mean[i]),
    )
    return _reshape_results(context, y, mean, scale, update_running_statistic(running_mean, mean.__getitem__), unbiased)


@rule(aten._native_batch_norm_legit.no_stats)
def batch_norm_no_stats(context: Context, x: Tensor, weight: Any, bias: Any, *rest: Any) -> Results:
    return batch_norm(context, x, weight, bias, None, None, *rest)


@rule(aten._native_batch_norm_legit_no_training.default)
def batch_norm_no_training(context: Context, x: Tensor, *arguments: Any) -> Results:
    *vectors, momentum, eps = arguments
    return batch_norm(context, x, *vectors, False, momentum, eps)


@rule(aten.native_batch_norm_backward.default)
def batch_norm_backward(context: Context, grad: Tensor, x: Tensor, *arguments: Any) -> Results:
    *vectors, training, eps, _ = arguments
    weight, running_mean, running_variance, mean, scale = (_align_to_channels(vector, x) for vector in vectors)
    if not training:
        mean, scale = running_mean, running_variance and _build_running_rstd(context, x, running_variance, eps)
    if not mean or not scale:
        raise Unsupported(
            f"the backward of batch_norm with train={training} requires {'saved' if training else 'running'} "
            "statistics, got None"
        )
    context.reused(grad)
    context.reused(x)
    dims = _get_batch_norm_dims(x)
    normalised = _build_intermediate(context, x, lambda i: _normalise_element(x, mean, scale, i))
    projection, total = sum_dims(context, x.shape, dims, lambda i: [grad[i] * normalised[i], grad[i]])

    def compute_input_gradient(i: Index) -> UOp:
        projected = (
            _project_gradient(grad[i], normalised[i], total[i], projection[i], count_elements(x, dims))
            if training
            else grad[i]
        )
        return projected * _apply_affine(convert_like(scale[i], projected), i, weight)

    return _reshape_results(context, _build_intermediate(context, x, compute_input_gradient), projection, total)
