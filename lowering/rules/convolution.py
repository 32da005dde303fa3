"""Rules for 1-D to 3-D convolutions, each a reduction of the weights times a masked load of the input."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from uopc.codegen import ir
from uopc.codegen.ir import ONE, TRUE, Monoid, Op, UOp, get_size_hint, monoids
from uopc.codegen.ir.index import ceil_div, multiply_indices

from ..context import Context
from ..registry import rule
from ..tensor import Index, Layout, Tensor, Unsupported, compute_dense_strides, create_axes, format_value, ranges_of
from .matmul import apply_precision_setting, prepare_operand
from .reductions import sum_dims
from .views import reshape_tensor

aten = torch.ops.aten

MIN_CONTRACTION_OUTPUTS = 4  # Outputs per group with one input channel. With fewer, each input load is used about once.
MAX_PHASE_GROUPS = 16  # Each phase group of a transposed convolution is a kernel.


class Dimension(NamedTuple):
    stride: int
    padding: int
    dilation: int


class PhaseGroup(NamedTuple):
    """The output phases of a transposed convolution, along one dimension, that have the same number of taps.

    Output `stride * q + first + r`, before the padding is cropped, is the sum over `j` of input
    `q - offset - j * step` times weight `tap + r + j * period`.
    """

    first: int
    length: int  # The extent of `r`.
    taps: int  # The extent of `j`.
    tap: int
    period: int
    offset: int
    step: int


@rule(aten.convolution.default)
def convolution(
    context: Context,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Tensor:
    if bias is not None and bias.dtype is not context.dtype:
        raise Unsupported(
            f"the bias must have the result's dtype {format_value(context.dtype)}, got {format_value(bias.dtype)}"
        )
    dimensions = _parse_dimensions(context, x, weight, stride, padding, dilation, groups)
    sums = _lower_convolution(context, context.result, x, weight, dimensions, transposed, groups)
    return context.tensor(lambda i: sums[i] if bias is None else sums[i] + bias[i[1]])


@rule(aten.convolution_backward.default)
def convolution_backward(context: Context, grad: Tensor, x: Tensor, weight: Tensor, *rest: Any) -> list[Tensor | None]:
    """Compute the input gradient by the opposite convolution (transposed or direct) with the same weights."""
    _, stride, padding, dilation, transposed, _, groups, output_mask = rest
    if grad.dtype is not x.dtype or grad.ndim != x.ndim:
        raise Unsupported(
            f"grad_output must have the dtype and rank of the input {format_value(x)}, got {format_value(grad)}"
        )
    dimensions = _parse_dimensions(context, x, weight, stride, padding, dilation, groups)
    context.require_sizes(x.numel > 0, grad.numel > 0)
    context.materialize_tensor(grad)
    input_layout, weight_layout, bias_layout = (
        layout if is_required else None for layout, is_required in zip(context.results, output_mask, strict=True)
    )
    image, factors = (grad, x) if transposed else (x, grad)
    return [
        input_layout and _lower_convolution(context, input_layout, grad, weight, dimensions, not transposed, groups),
        weight_layout and _compute_weight_gradient(context, weight_layout, image, factors, dimensions, groups),
        bias_layout
        and reshape_tensor(
            sum_dims(context, grad.shape, [0, *range(2, x.ndim)], lambda i: [grad[i]])[0], bias_layout.shape
        ),
    ]


def _parse_dimensions(context: Context, x: Tensor, weight: Tensor, *settings: Any) -> list[Dimension]:
    *geometry, groups = settings
    if not context.dtype.is_float or x.ndim != weight.ndim:
        raise Unsupported(
            f"convolution requires a batched floating-point input with the weight's rank, got input {format_value(x)} "
            f"and weight {format_value(weight)}"
        )
    if any(isinstance(number, UOp) for number in (*itertools.chain(*geometry), groups)):
        raise Unsupported(f"stride, padding, dilation and groups must be constant, got {format_value(settings)}")
    if x.dtype is not weight.dtype:
        raise Unsupported(
            f"the input and the weight must have one dtype, got {format_value(x.dtype)} and "
            f"{format_value(weight.dtype)}"
        )
    context.require_sizes(*(extent > 0 for extent in x.shape[2:]))
    numbers = ((list(values) * x.ndim)[: x.ndim - 2] for values in geometry)
    return list(itertools.starmap(Dimension, zip(*numbers, strict=True)))


def _lower_convolution(
    context: Context,
    result: Layout,
    x: Tensor,
    weight: Tensor,
    dimensions: Sequence[Dimension],
    transposed: bool,
    groups: int,
) -> Tensor:
    inputs, outputs = x.shape[1] // groups, result.shape[1] // groups
    # A SUM fuses as an ordinary reduction. Without tiled matmuls, only small convolutions are generated.
    is_contraction = context.machine.generates_matmuls and not is_depthwise(inputs, outputs)
    monoid = monoids.DOT if is_contraction else monoids.SUM
    x, weight = _prepare_input(context, x, monoid), prepare_operand(context, weight, weight.ndim)
    if (
        monoid is monoids.SUM
        and inputs is ONE
        and _has_channels_last(x)
        and multiply_indices(weight.shape[2:]) is not ONE
    ):
        weight = _copy_to_channels_last(context, weight)
    if monoid is monoids.DOT:
        x, weight = apply_precision_setting(context, "conv", x), apply_precision_setting(context, "conv", weight)
    return (_compute_transposed_convolution if transposed else _compute_direct_convolution)(
        context, result, monoid, x, weight, dimensions, groups
    )


def _compute_weight_gradient(
    context: Context, result: Layout, x: Tensor, factors: Tensor, dimensions: Sequence[Dimension], groups: int
) -> Tensor:
    """Return, for each weight tap, the sum over all windows of its input element times the window's `factors`."""
    outputs, inputs = result.shape[0] // groups, result.shape[1]
    x, factors = (
        apply_precision_setting(context, "conv", _prepare_input(context, operand, monoids.DOT))
        for operand in (x, factors)
    )

    def compute_elements(i: Index) -> Sequence[UOp]:
        group, output, channel, *taps = i
        image, *pixel = inner = context.axes((factors.shape[0], *factors.shape[2:]))
        value = _load_window_element(x, image, group * inputs + channel, pixel, taps, dimensions)
        return ir.reduce(monoids.DOT, [value * factors[(image, group * outputs + output, *pixel)]], ranges_of(inner))

    like = (result.strides[0] * outputs, *result.strides)
    (sums,) = context.compute(compute_elements, (groups, outputs, *result.shape[1:]), like)
    return sums.view(result.shape, lambda i: (i[0] // outputs, i[0] % outputs, *i[1:]))


def _load_window_element(
    x: Tensor, image: UOp, channel: UOp, pixel: Sequence[UOp], taps: Sequence[UOp], dimensions: Sequence[Dimension]
) -> UOp:
    steps = zip(pixel, taps, dimensions, strict=True)
    position = (image, channel, *(p * d.stride + t * d.dilation - d.padding for p, t, d in steps))
    inside = _is_inside(x, position)
    return inside.where(ir.gated(x[position], inside), 0)


def is_depthwise(inputs: UOp, outputs: UOp) -> bool:
    """Return whether a group with these channel counts reuses each input too little to be tiled as a contraction."""
    return inputs is ONE and get_size_hint(outputs) < MIN_CONTRACTION_OUTPUTS


def _prepare_input(context: Context, x: Tensor, monoid: Monoid) -> Tensor:
    """Materialize `x` unless it is one load. Padding and upsampling stay inlined, since packing applies them once."""
    nodes = ir.toposort(x[create_axes(x.shape)])
    is_strided = not any(node.op in (Op.FLOORDIV, Op.MOD) for node in nodes)
    is_one_load = sum(node.op is Op.LOAD for node in nodes) == 1 and not any(node.op is Op.CHECK for node in nodes)
    return x if is_one_load and (is_strided or monoid is monoids.DOT) else context.materialize_tensor(x)


def _is_inside(x: Tensor, position: Sequence[UOp]) -> UOp:
    return ir.build_conjunction(
        (coordinate >= 0) & (coordinate < extent) for coordinate, extent in zip(position[2:], x.shape[2:], strict=True)
    )


def _get_grouped_strides(result: Layout, outputs: UOp) -> tuple[UOp, ...]:
    batch, channel, *pixel = result.strides
    return batch, channel * outputs, channel, *pixel


def _compute_direct_convolution(
    context: Context,
    result: Layout,
    monoid: Monoid,
    x: Tensor,
    weight: Tensor,
    dimensions: Sequence[Dimension],
    groups: int,
) -> Tensor:
    batch, _, *pixels = result.shape
    outputs, inputs = weight.shape[0] // groups, weight.shape[1]

    def compute_elements(i: Index) -> Sequence[UOp]:
        image, group, output, *pixel = i
        channel, *taps = inner = context.axes(weight.shape[1:])
        value = _load_window_element(x, image, group * inputs + channel, pixel, taps, dimensions)
        return ir.reduce(monoid, [value * weight[(group * outputs + output, *inner)]], ranges_of(inner))

    (sums,) = context.compute(
        compute_elements, (batch, ir.const(groups), outputs, *pixels), _get_grouped_strides(result, outputs)
    )
    return sums.view(result.shape, lambda i: (i[0], i[1] // outputs, i[1] % outputs, *i[2:]))


def _find_phase_groups(dimension: Dimension, window: int) -> list[PhaseGroup]:
    stride, _, dilation = dimension
    common, phase_groups = math.gcd(stride, dilation), list[PhaseGroup]()
    for phase in range(stride):
        taps = [tap for tap in range(window) if tap * dilation % stride == phase]
        if phase_groups and dilation == 1 and phase_groups[-1].taps == len(taps):
            phase_groups[-1] = phase_groups[-1]._replace(length=phase_groups[-1].length + 1)
        elif taps:
            offset = taps[0] * dilation // stride
            phase_groups.append(PhaseGroup(phase, 1, len(taps), taps[0], stride // common, offset, dilation // common))
    return phase_groups


def _compute_transposed_convolution(
    context: Context,
    result: Layout,
    monoid: Monoid,
    x: Tensor,
    weight: Tensor,
    dimensions: Sequence[Dimension],
    groups: int,
) -> Tensor:
    """Compute each phase group as a direct convolution, with its phases as additional output channels."""
    if any(extent.op is not Op.CONST for extent in weight.shape[2:]):
        raise Unsupported(
            f"a transposed convolution requires a static kernel size, got {format_value(weight.shape[2:])}"
        )
    combinations = list(
        itertools.product(*map(_find_phase_groups, dimensions, (extent.arg for extent in weight.shape[2:])))
    )
    if len(combinations) > MAX_PHASE_GROUPS:
        raise Unsupported(
            f"a transposed convolution supports at most {MAX_PHASE_GROUPS} phase groups, because each is a kernel to "
            f"compile, got {len(combinations)}"
        )
    batch, _, *pixels = result.shape
    inputs, outputs = weight.shape[0] // groups, weight.shape[1]
    first_outputs = [d.padding // d.stride for d in dimensions]  # The smallest `q` that is not cropped.
    lengths = [
        ceil_div(n + d.padding, d.stride) - first for n, d, first in zip(pixels, dimensions, first_outputs, strict=True)
    ]
    strides = _get_grouped_strides(result, outputs)[:3]

    def compute_phase_group(phases: Sequence[PhaseGroup]) -> Tensor:
        def compute_elements(i: Index) -> Sequence[UOp]:
            image, group, output = i[:3]
            channel, *taps = inner = context.axes((inputs, *(phase_group.taps for phase_group in phases)))
            # Reversed, so that input addresses increase.
            reversed_taps = (p.taps - 1 - j for j, p in zip(taps, phases, strict=True))
            steps = list(zip(i[3::2], i[4::2], reversed_taps, phases, strict=True))
            coordinates = (
                q + first - p.offset - j * p.step for (q, _, j, p), first in zip(steps, first_outputs, strict=True)
            )
            position = (image, group * inputs + channel, *coordinates)
            factor = weight[(position[1], output, *(p.tap + r + j * p.period for _, r, j, p in steps))]
            inside = _is_inside(x, position)  # Out-of-bounds taps are masked, so an infinite weight gives no NaN.
            return ir.reduce(monoid, [ir.gated(x[position], inside) * factor], ranges_of(inner), inside)

        shape = (
            batch,
            groups,
            outputs,
            *(n for pair in zip(lengths, (p.length for p in phases), strict=True) for n in pair),
        )
        like = (
            *strides,
            *(n for s, d in zip(result.strides[2:], dimensions, strict=True) for n in (s * (d.stride + 1), s)),
        )
        return context.compute(compute_elements, shape, like)[0]

    parts = {phases: compute_phase_group(phases) for phases in combinations}

    def select_element(i: Index) -> UOp:
        coordinates = [coordinate + d.padding for coordinate, d in zip(i[2:], dimensions, strict=True)]
        value = ir.const(0, context.dtype.compute_dtype)
        for phases, sums in parts.items():
            position, is_in_group = [i[0], i[1] // outputs, i[1] % outputs], TRUE
            for coordinate, d, first, p in zip(coordinates, dimensions, first_outputs, phases, strict=True):
                position += (coordinate // d.stride - first, coordinate % d.stride - p.first)
                is_in_group &= (coordinate % d.stride >= p.first) & (coordinate % d.stride < p.first + p.length)
            value = is_in_group.where(ir.gated(sums[position], is_in_group), value)
        return value

    return context.tensor(select_element, result.shape, context.dtype.compute_dtype)


def _has_channels_last(x: Tensor) -> bool:
    index = tuple(ir.axis(f"i{dim}", extent) for dim, extent in enumerate(x.shape))
    loads = ir.find_nodes(x[index], Op.LOAD)
    return get_size_hint(x.shape[1]) >= 8 and any(ir.index.get_stride(load.index, index[1]) is ONE for load in loads)


def _copy_to_channels_last(context: Context, weight: Tensor) -> Tensor:
    """Copy a depthwise `weight` with the channel innermost, so that a vector of channels is one load."""
    strides = compute_dense_strides(
        weight.shape, (ONE, *(ir.const(2 + weight.ndim - dim) for dim in range(1, weight.ndim)))
    )
    copy = Tensor(Layout(weight.shape, strides, weight.dtype, weight.device), weight.__getitem__)
    copy.origins = (context.origin,)
    return context.materialize_tensor(copy)
