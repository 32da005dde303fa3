"""Mark the values of a joint graph that the backward recomputes instead of receiving as saved tensors."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils.checkpoint import CheckpointPolicy

from uopc.codegen.machine import Machine
from uopc.codegen.targets.base import Target

from .. import aliasing
from ..compat.partitioner import find_backward_nodes
from ..compat.tensors import is_dense_tensor
from .chunked_loss import chunk_cross_entropy
from .editing import find_calls, find_reachable_nodes, is_pointwise, make_node_inserter
from .random_ops import is_seeded
from .strides import get_example_value

aten = torch.ops.aten
MIN_RECOMPUTED_LENGTH = 128  # With fewer queries or keys, attention's weights are no larger than its other tensors.
MAX_HEAD_DIM = 256  # With a larger K, recomputing the matmul costs more than saving its result.
_SOFTMAXES = (aten._softmax.default, aten._safe_softmax.default)
_MATMULS = (aten.bmm.default, aten.baddbmm.default, aten.mm.default)
_GATHERS = (aten.nll_loss_forward.default, aten.nll_loss2d_forward.default, aten.gather.default)


def choose_recomputation(joint: Graph, targets: Mapping[torch.device, Target]) -> None:
    has_checkpoints = any("recompute" in node.meta for node in joint.nodes)  # The user's choices take precedence.
    for node in find_calls(joint, aten._log_softmax.default):
        if not (target := targets.get(node.meta["val"].device)):
            continue
        losses = [user for user in node.users if user.target is _GATHERS[0]]
        is_chunked = target.machine.chunks_losses and any(map(chunk_cross_entropy, losses))
        if not is_chunked and not has_checkpoints:
            _recompute_log_softmax(node, target.machine)
    for node in () if has_checkpoints else find_calls(joint, *_SOFTMAXES):
        if (target := targets.get(node.meta["val"].device)) and target.machine.supports_tile_fusion:
            _recompute_attention_weights(node)
    for node in find_calls(joint, aten._unsafe_index_put.default):
        indices: Any = node.args[1]
        for index in filter(None, indices):
            _recompute_upsampling_indices(index)


def _mark_recomputed(*nodes: Node) -> None:
    for node in nodes:
        node.meta.setdefault("recompute", CheckpointPolicy.MUST_RECOMPUTE)


def _recompute_log_softmax(node: Node, machine: Machine) -> None:
    """Avoid saving the log-probabilities `node` if cross entropy gathers one per row."""
    users, fake = {user.target for user in node.users}, node.meta["val"]
    if users.isdisjoint(_GATHERS) or "output" in users or not is_dense_tensor(fake):
        return
    if machine.has_fast_reductions:
        if aten.nll_loss_forward.default in users:
            _mark_recomputed(node)
    elif fake.ndim and statically_known_true(fake.shape[node.args[1]] > 0):
        _decompose_log_softmax(node)


def _decompose_log_softmax(node: Node) -> None:
    """Save only each row's maximum and sum, so that the backward recomputes subtractions but no reduction."""
    emit = make_node_inserter(node)
    x, dim, _ = node.args
    dtype = node.meta["val"].dtype
    widened = emit(aten._to_copy.default, x, dtype=torch.promote_types(dtype, torch.float32))
    shifted = emit(aten.sub.Tensor, widened, emit(aten.amax.default, widened, [dim], True))
    total = emit(aten.sum.dim_IntList, emit(aten.exp.default, shifted), [dim], True)
    unrounded = emit(aten.sub.Tensor, shifted, emit(aten.log.default, total))
    result = emit(aten._to_copy.default, unrounded, dtype=dtype, memory_format=torch.contiguous_format)
    _mark_recomputed(widened, shifted, unrounded, result)
    node.replace_all_uses_with(result)
    node.graph.erase_node(node)


def _recompute_attention_weights(softmax: Node) -> None:
    """Recompute attention weights, which are quadratic in the sequence length, from two saved values per row."""
    x, fake = aliasing.get_input_node(softmax), softmax.meta["val"]
    is_over_last_dim = is_dense_tensor(fake) and fake.ndim > 1 and softmax.args[1] in (-1, fake.ndim - 1)
    if (
        not is_over_last_dim
        or min(map(get_example_value, fake.shape[-2:])) < MIN_RECOMPUTED_LENGTH
        or not fake.is_floating_point()
    ):
        return
    scores, weights = _find_score_nodes(x, fake.numel()), _find_weight_nodes(softmax)
    if not scores or weights is None or not statically_known_true(fake.shape[-1] > 0):
        return
    emit = make_node_inserter(softmax)
    widened = emit(aten._to_copy.default, x, dtype=torch.promote_types(fake.dtype, torch.float32))
    row_max = emit(aten.amax.default, widened, [-1], True)
    if is_safe := softmax.target is aten._safe_softmax.default:  # A fully masked row gives zeros.
        row_max = emit(aten.masked_fill.Scalar, row_max, emit(aten.eq.Scalar, row_max, -math.inf), 0)
    shifted = emit(aten.sub.Tensor, widened, row_max)
    exponentials = emit(aten.exp.default, shifted)
    total = emit(aten.sum.dim_IntList, exponentials, [-1], True)
    total = emit(aten.masked_fill.Scalar, total, emit(aten.eq.Scalar, total, 0), 1) if is_safe else total
    inverse_sum = emit(aten.reciprocal.default, total)
    unrounded = emit(aten.mul.Tensor, exponentials, inverse_sum)
    result = emit(aten._to_copy.default, unrounded, dtype=fake.dtype, memory_format=torch.contiguous_format)
    _mark_recomputed(*scores, widened, shifted, exponentials, unrounded, result, *weights)
    for node in (row_max, inverse_sum):
        node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    softmax.replace_all_uses_with(result)
    softmax.graph.erase_node(softmax)


def _is_elementwise(node: Node) -> bool:
    if is_pointwise(node) and not is_seeded(node.target):
        return True
    return aliasing.is_view(node) or node.target is aten._to_copy.default


def _find_score_nodes(node: Node, element_count: Any) -> list[Node]:
    """Return the nodes from a single matmul up to `node`, if all those in between are elementwise."""

    def is_score(candidate: Node) -> bool:
        fake: Any = candidate.meta.get("val")
        is_large = is_dense_tensor(fake) and statically_known_true(fake.numel() == element_count)
        return is_large and (_is_elementwise(candidate) or candidate.target in _MATMULS)

    nodes = find_reachable_nodes([node], lambda n: filter(is_score, n.all_input_nodes) if _is_elementwise(n) else ())
    contraction_sizes = [
        get_example_value(aliasing.get_input_node(node, -1).meta["val"].shape[-2])
        for node in nodes
        if node.target in _MATMULS
    ]
    return nodes if len(contraction_sizes) == 1 and contraction_sizes[0] <= MAX_HEAD_DIM else []


def _find_weight_nodes(softmax: Node) -> list[Node] | None:
    """Return the forward nodes between `softmax` and its matmuls, or None if the weights have any other use."""
    nodes, backward = [softmax], find_backward_nodes(softmax.graph)
    for node in nodes:
        for user in [user for user in node.users if user not in backward and user not in nodes]:
            if _is_elementwise(user):
                nodes.append(user)
            elif user.target is aten.native_dropout.default:
                nodes += _split_dropout(user)
            elif user.target not in _MATMULS and not aliasing.is_size_query(user):
                return None
    return nodes[1:]


def _split_dropout(dropout: Node) -> list[Node]:
    """Apply the mask of `dropout` in a separate operator, which can be recomputed without consuming random numbers."""
    x, probability, _ = dropout.args
    results = {result.args[1]: result for result in dropout.users}
    if len(results) < 2 or not isinstance(probability, float) or not 0 < probability < 1:
        return []
    applied = make_node_inserter(max(results.values()).next, results[0])(
        aten.native_dropout_backward.default, x, results[1], 1 / (1 - probability)
    )
    results[0].replace_all_uses_with(applied)
    dropout.graph.erase_node(results[0])
    return [applied]


def _recompute_upsampling_indices(index: Node) -> None:
    """Recompute `index` from `arange`. The backward gathers if it has the index expression, and otherwise scatters."""
    producers = find_reachable_nodes([index], lambda node: node.all_input_nodes)
    if all(node.op == "call_function" for node in producers):
        _mark_recomputed(*producers)
