"""Choose the dimension order in which each intermediate is stored, where eager's order would be slow.

Convolutions prefer channels-last, and layer norms prefer contiguous rows. Each preference propagates through the
operators in `_OPERATOR_KINDS`. A lowered tensor is a function of its index, so kernels accept any order. An ATen call
or an output gets a copy in eager's order, so propagation stops at the tensors that those read.
"""

from __future__ import annotations

import enum
import math
import operator
from collections.abc import Callable, Collection, Container, Iterable
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from .. import aliasing
from ..compat.tensors import is_dense_tensor
from ..settings import Settings
from .editing import find_calls, find_reachable_nodes, is_pointwise, make_node_inserter
from .library_calls import find_cudnn_convolutions
from .strides import Order, get_example_value, has_dim_order

aten = torch.ops.aten
MIN_CHANNELS = 8  # With fewer channels, most vector lanes would be unused.
# Multiply-adds. In channels-last, cuDNN uses TF32 even for small convolutions that eager computes in float32.
MIN_CHANNELS_LAST_WORK = 1 << 32


class _Kind(enum.Enum):
    ELEMENTWISE = enum.auto()  # Is fastest in the order of its operands, whatever that is.
    IMAGE = enum.auto()  # Is fastest in channels-last if an operand is.
    VIEW = enum.auto()  # Has the order of its base.
    READS_STRIDES = enum.auto()  # Needs its operand in eager's order.


_CONVOLUTIONS = (aten.convolution.default, aten.convolution_backward.default)
_MAX_POOLS = ("max_pool2d_with_indices", "max_pool3d_with_indices", "adaptive_max_pool2d", "adaptive_max_pool3d")
_IMAGE_OPERATORS_WITH_BACKWARD = (
    *("convolution", "native_batch_norm", "native_group_norm", "_prelu_kernel", *_MAX_POOLS),
    *("avg_pool2d", "avg_pool3d", "_adaptive_avg_pool2d", "_adaptive_avg_pool3d"),
    *(f"{mode}_pad{rank}d" for mode in ("reflection", "replication") for rank in (1, 2, 3)),
)
_OPERATOR_NAMES = {
    _Kind.ELEMENTWISE: ("_to_copy",),  # And every operator with the pointwise tag.
    _Kind.IMAGE: (
        *(name + suffix for name in _IMAGE_OPERATORS_WITH_BACKWARD for suffix in ("", "_backward")),
        *("_native_batch_norm_legit", "_native_batch_norm_legit_functional", "_native_batch_norm_legit_no_training"),
        *("cat", "constant_pad_nd", "_unsafe_index"),
    ),
    _Kind.VIEW: ("slice", "alias", "detach"),
    _Kind.READS_STRIDES: ("as_strided", "as_strided_scatter", "new_empty_strided", "sym_stride"),
}
_OPERATOR_KINDS = {getattr(aten, name): kind for kind, names in _OPERATOR_NAMES.items() for name in names}


def assign_layouts(
    graph: Graph, settings: Settings, library_calls: Collection[Node], is_inference: bool
) -> dict[Node, tuple[Order, ...]]:
    """Return the orders of the leading results of each node that has a preference.

    A library call with an order also receives its operands in that order.
    """
    cudnn_convolutions = find_cudnn_convolutions(library_calls, settings) if is_inference else []
    converted_calls = _select_converted_calls(cudnn_convolutions)
    visible_nodes = aliasing.find_visible_nodes(graph, set(library_calls) - converted_calls)

    generating_devices = {device for device, target in settings.targets.items() if target.machine.generates_matmuls}
    row_nodes = _find_contiguous_row_nodes(graph, settings.targets.keys() - generating_devices, visible_nodes)
    orders: dict[Node, tuple[Order, ...]] = {node: (tuple(range(_get_rank(node))),) for node in row_nodes}

    devices = generating_devices | {_get_result(node).device for node in converted_calls}
    for node in _find_channels_last_nodes(graph, devices, visible_nodes, library_calls, converted_calls):
        orders[node] = (_get_channels_last_order(_get_rank(node)),) * _count_image_results(node)
    return orders


def _propagate_layout(
    seeds: Iterable[Node], get_neighbours: Callable[[Node], Iterable[Node]], can_adopt: Callable[[Node], bool]
) -> set[Node]:
    """Return `seeds`, and the nodes that they reach through neighbours of equal rank that can adopt their layout."""

    def get_adopters(node: Node) -> Iterable[Node]:
        return (other for other in get_neighbours(node) if _get_rank(other) == _get_rank(node) and can_adopt(other))

    return set(find_reachable_nodes(seeds, get_adopters))


def _find_contiguous_row_nodes(graph: Graph, devices: Container[torch.device], visible: Container[Node]) -> list[Node]:
    """Return the transposed nodes that feed layer norms. Otherwise each norm transposes a residual stream again."""

    def can_adopt(node: Node) -> bool:
        is_elementwise = _get_kind(node) is _Kind.ELEMENTWISE and is_dense_tensor(node.meta["val"])
        return is_elementwise and _get_result(node).device in devices and not _is_observed(node, visible)

    norms = find_calls(graph, aten.native_layer_norm.default)
    producers = _propagate_layout(norms, _get_inputs, can_adopt).difference(norms)
    return [node for node in producers if get_example_value(_get_result(node).stride(-1)) > 1]


def _select_converted_calls(convolutions: Collection[Node]) -> set[Node]:
    """Return the cuDNN `convolutions` to call in channels-last."""
    multiply_adds = 0
    for node in convolutions:
        (batch, _, *pixels), weight = _get_result(node).shape, _get_result(aliasing.get_input_node(node, 1))
        multiply_adds += math.prod(map(get_example_value, (batch, *pixels, *weight.shape)))
    is_large = multiply_adds >= MIN_CHANNELS_LAST_WORK
    images = (node for node in convolutions if _get_rank(node) == 4)
    return {node for node in images if is_large or _get_result(node).dtype is not torch.float32}


def _find_channels_last_nodes(
    graph: Graph,
    devices: Container[torch.device],
    visible: Container[Node],
    library_calls: Container[Node] = (),
    converted_calls: Iterable[Node] = (),
) -> set[Node]:
    """Return the nodes to store channels-last. A generated convolution vectorizes its output channels."""
    convolutions = find_calls(graph, *_CONVOLUTIONS)
    operands = [operand for node in convolutions for operand in node.all_input_nodes if _preserves_layout(operand)]
    convolution_producers = _propagate_layout(operands, _get_inputs, _preserves_layout)

    def can_store(node: Node) -> bool:
        is_generated = _is_image(node) and _get_result(node).device in devices and node not in library_calls
        return is_generated and not _is_observed(node, visible)

    def can_adopt(node: Node) -> bool:
        if _get_kind(node) is _Kind.VIEW:
            return True
        return _preserves_layout(node) and can_store(node) and not _is_wide_convolution(node)

    seeds = [*converted_calls, *filter(_is_channels_last_view, graph.nodes)]
    for node in convolutions:
        # The phases of a transposed convolution are slow to transpose, so only another convolution justifies that.
        is_transposed = node.target is aten.convolution.default and node.args[6]
        if can_store(node) and _is_wide_convolution(node) and (not is_transposed or node in convolution_producers):
            seeds.append(node)
    return {node for node in _propagate_layout(seeds, _get_users, can_adopt) if not aliasing.is_view(node)}


def save_images_channels_last(forward: GraphModule, backward: GraphModule, output_count: int) -> None:
    """Pass saved images to the backward in channels-last order. The first `output_count` results are the user's.

    Each image is saved as a contiguous tensor with permuted dimensions, and the backward first undoes the permutation.
    Neither copy runs: the first is eliminated, and the second is inlined.
    """
    output = forward.graph.output_node()
    results: Any = output.args[0]
    visible = {aliasing.get_base_node(node) for node in results[:output_count] if isinstance(node, Node)}
    selected = _find_channels_last_nodes(forward.graph, [torch.device("cpu")], visible)
    inputs = {node.name: node for node in backward.graph.find_nodes(op="placeholder")}
    start = next(node for node in backward.graph.nodes if node.op != "placeholder")
    saved, copies = list(results), dict[Node, Node]()
    for index, node in enumerate(results[output_count:] if selected else (), output_count):
        image = aliasing.get_input_node(node) if node.target is aten.permute.default else node
        if image not in selected or node.name not in inputs or not _is_row_major(image.meta["val"]):
            continue
        order, placeholder = _get_channels_last_order(_get_rank(image)), inputs[node.name]
        if image not in copies:
            copies[image] = _emit_permuted_copy(make_node_inserter(output, image), image, order)
        saved[index], users, emit = copies[image], list(placeholder.users), make_node_inserter(start, placeholder)
        placeholder.meta = {**placeholder.meta, "val": copies[image].meta["val"]}
        restored = _emit_permuted_copy(emit, placeholder, map(order.index, range(len(order))))
        restored = restored if image is node else emit(aten.permute.default, restored, node.args[1])
        for user in users:
            user.replace_input_with(placeholder, restored)
    output.update_arg(0, tuple(saved))
    forward.recompile()
    backward.recompile()


def _emit_permuted_copy(emit: Callable[..., Node], node: Node, dims: Iterable[int]) -> Node:
    return emit(aten.clone.default, emit(aten.permute.default, node, list(dims)), memory_format=torch.contiguous_format)


def _is_row_major(fake: Any) -> bool:
    return is_dense_tensor(fake) and has_dim_order(fake, range(fake.ndim))


def _get_channels_last_order(rank: int) -> Order:
    return 0, *range(2, rank), 1


def _get_inputs(node: Node) -> Iterable[Node]:
    return node.all_input_nodes


def _get_users(node: Node) -> Iterable[Node]:
    return node.users


def _get_result(node: Node) -> Any:
    """Return the fake value of the first result of `node`."""
    value = node.meta.get("val")
    return value[0] if isinstance(value, tuple | list) and value else value


def _get_rank(node: Node) -> int:
    return getattr(_get_result(node), "ndim", 0)


def _get_kind(node: Node) -> _Kind | None:
    if aliasing.is_mutation(node):
        return None
    if node.target is aten.view.dtype:
        return _Kind.READS_STRIDES
    if is_pointwise(node) and not aliasing.is_view(node):
        return _Kind.ELEMENTWISE
    return _OPERATOR_KINDS.get(getattr(node.target, "overloadpacket", None))


def _preserves_layout(node: Node) -> bool:
    if node.target is operator.getitem:
        return node.args[1] in range(_count_image_results(aliasing.get_input_node(node)))
    return _get_kind(node) in (_Kind.ELEMENTWISE, _Kind.IMAGE)


def _count_image_results(node: Node) -> int:
    """Return how many leading results of `node` share a layout. Max pooling's indices have the layout of its values."""
    return 2 if getattr(node.target, "__name__", "").partition(".")[0] in _MAX_POOLS else 1


def _is_observed(node: Node, visible: Container[Node]) -> bool:
    """Return whether an image result of `node` is `visible` to Python, or an operator reads its strides."""
    items = [user for user in node.users if user.target is operator.getitem]
    results = list(filter(_preserves_layout, items)) if items else [node]
    users = (user for result in results for view in aliasing.iterate_views(result) for user in view.users)
    return any(result in visible for result in results) or _Kind.READS_STRIDES in map(_get_kind, users)


def _is_image(node: Node) -> bool:
    channel_count = _get_result(node).shape[1] if _get_rank(node) in (3, 4, 5) else None
    return type(channel_count) is int and channel_count >= MIN_CHANNELS


def _is_channels_last_view(node: Node) -> bool:
    if node.target not in (aten.permute.default, aten.transpose.int) or not _is_image(node):
        return False
    channel_stride = _get_result(node).stride(1)
    return type(channel_stride) is int and channel_stride == 1


def _is_wide_convolution(node: Node) -> bool:
    """Return whether each group of the image `node` fills a vector. If not, the layout of its input is fastest."""
    if node.target not in _CONVOLUTIONS:
        return False
    groups = node.args[8 if node.target is aten.convolution.default else 9]
    return type(groups) is int and _get_result(node).shape[1] // groups >= MIN_CHANNELS
