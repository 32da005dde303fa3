"""Computes a large vocabulary projection and its cross entropy one chunk of rows at a time.

The full logits are never materialized. Recomputing them in the backward pass would add a fourth matmul to the three,
so the forward pass computes each chunk's gradients for a unit cotangent, and the backward pass scales them. That
rests on linearity, which fails for a cotangent that is not finite, or that overflows or underflows a term. The backward
pass checks for those, and then computes the gradients from the full logits.
"""

from __future__ import annotations

import itertools
import operator
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.utils.checkpoint import CheckpointPolicy

from .. import aliasing
from ..compat.symbolic import get_hint_and_bounds
from ..compat.tensors import is_dense_tensor
from ..rules.loss_gradients import Emit, Projection, cast_logits, emit_gradient, emit_loss, emit_sum
from ..rules.losses import MEAN, SUM
from .editing import make_node_inserter
from .strides import get_example_value

aten = torch.ops.aten

MIN_LOGIT_COUNT = 1 << 23  # Fewer logits fit in a shared cache.
MIN_CHUNK_ROWS = 256  # Each chunk reads all the weights and their gradient.
MAX_CHUNK_COUNT = 8
# A bound on the cotangent, its reciprocal and the hidden states, so that their products are far from overflow.
MAX_SCALABLE_MAGNITUDE = 2.0**40
# The dtypes of the logits and of the softmax. A float16 loss is scaled against underflow, so it is excluded.
_DTYPE_PAIRS = ((torch.float32, torch.float32), (torch.bfloat16, torch.float32), (torch.float64, torch.float64))
_RESHAPES = (aten.view.default, aten._unsafe_view.default, aten.alias.default, aten.detach.default)
_RESHAPES_AND_CASTS = (*_RESHAPES, aten._to_copy.default)


class _LossMatch(NamedTuple):
    logits: Node
    loss: Node
    cotangent: Node
    gradients: dict[str, Node]  # The required ones, by operand: "hidden", "weights" or "bias".


def chunk_cross_entropy(loss: Node) -> bool:
    """Rewrite `loss`, an `nll_loss_forward` of a joint graph, if it matches. Return whether it did."""
    if match := _match_loss(loss):
        _rewrite_loss(match)
    return match is not None


def _find_readers(node: Node, transparent: tuple[Any, ...] = _RESHAPES_AND_CASTS) -> list[Node]:
    readers = []
    for user in node.users:
        readers += _find_readers(user, transparent) if user.target in transparent else [user]
    return readers


def _find_producer(node: Any) -> Any:
    while node.target in _RESHAPES_AND_CASTS:
        node = aliasing.get_input_node(node)
    return node


def _collect_dtypes(first: Node, last: Node) -> set[torch.dtype]:
    return set() if last is first else {last.meta["val"].dtype, *_collect_dtypes(first, aliasing.get_input_node(last))}


def _count_chunks(logits: Node) -> int:
    row_count, width = map(get_example_value, logits.args[-2].meta["val"].shape)  # type: ignore[union-attr]
    return int(min(row_count // max(MIN_CHUNK_ROWS, width), MAX_CHUNK_COUNT))


def _is_chunkable(logits: Node, softmax: Any) -> bool:
    fake, softmax_fake = logits.meta["val"], softmax.meta["val"]
    sizes = [size for operand in logits.all_input_nodes for size in operand.meta["val"].shape]
    if not is_dense_tensor(fake) or fake.device != softmax_fake.device:
        return False
    if any(type(size) is not int and get_hint_and_bounds(size)[0] is None for size in sizes):
        return False
    dtypes = fake.dtype, softmax_fake.dtype
    if dtypes not in _DTYPE_PAIRS or not _collect_dtypes(logits, softmax) <= set(dtypes):
        return False
    if fake.shape != softmax_fake.shape or softmax.args[1] % 2 == 0:
        return False
    if logits.target is aten.addmm.default and aliasing.get_input_node(logits).meta["val"].shape != fake.shape[1:]:
        return False
    return get_example_value(fake.numel()) >= MIN_LOGIT_COUNT and _count_chunks(logits) >= 2


def _match_loss(loss: Node) -> _LossMatch | None:
    """Return None unless only `loss` reads the logits, and only the projection's backward reads their gradient."""
    softmax: Any = loss.args[0]
    if softmax.target is not aten._log_softmax.default or loss.args[2] is not None or loss.args[3] not in (MEAN, SUM):
        return None
    logits = _find_producer(softmax.args[0])
    if logits.target not in (aten.mm.default, aten.addmm.default) or logits.kwargs:
        return None
    is_checkpointed = any("recompute" in node.meta for node in (logits, softmax, loss))  # The user has chosen.
    if is_checkpointed or _find_readers(logits) != [softmax] or not _is_chunkable(logits, softmax):
        return None
    readers = _find_readers(softmax, _RESHAPES)
    by_target = {reader.target: reader for reader in readers}
    loss_backward = by_target.get(aten.nll_loss_backward.default)
    logits_gradient = by_target.get(aten._log_softmax_backward_data.default)
    if not loss_backward or not logits_gradient or len(readers) != 3 or list(loss_backward.users) != [logits_gradient]:
        return None
    gradients: dict[str, Node] = {}
    for reader in _find_readers(logits_gradient):
        gradient = _match_gradient(reader, logits_gradient, logits)
        if gradient is None or gradient[0] in gradients:
            return None
        gradients[gradient[0]] = gradient[1]
    return _LossMatch(logits, loss, aliasing.get_input_node(loss_backward), gradients)


def _strip_transposes(node: Any) -> tuple[Node, bool]:
    is_transposed = False
    while node.target is aten.t.default:
        node, is_transposed = node.args[0], not is_transposed
    return node, is_transposed


def _match_gradient(reader: Node, logits_gradient: Node, logits: Node) -> tuple[str, Node] | None:
    """Return the operand whose gradient `reader` computes from `logits_gradient`, and the node that holds it."""
    hidden, weights = logits.args[-2:]
    fake, logits_fake = aliasing.get_input_node(reader).meta["val"], logits.meta["val"]
    has_logits_type = (fake.shape, fake.dtype) == (logits_fake.shape, logits_fake.dtype)
    if _find_producer(reader.args[0]) is not logits_gradient or not has_logits_type:
        return None
    base, is_transposed = _strip_transposes(weights)
    if reader.target is aten.mm.default and _strip_transposes(reader.args[1]) == (base, not is_transposed):
        return "hidden", reader
    if reader.target is aten.sum.dim_IntList and reader.args[1:] == ([0], True) and not reader.kwargs:
        return "bias", reader
    if reader.target is aten.t.default and len(reader.users) == 1:
        (matmul,) = reader.users
        if matmul.target is aten.mm.default and matmul.args == (reader, hidden):
            return "weights", matmul
    return None


def _emit_precondition(emit: Emit, cotangent: Node, hidden: Node) -> Any:
    """Return whether scaling the unit gradients by `cotangent` gives what propagating it would. NaN fails."""
    magnitude = emit(aten.abs.default, cotangent)
    is_not_tiny = emit(aten.ge.Scalar, magnitude, 1 / MAX_SCALABLE_MAGNITUDE)
    is_not_tiny = emit(aten.logical_or.default, is_not_tiny, emit(aten.eq.Scalar, magnitude, 0))
    largest = emit(aten.maximum.default, magnitude, emit(aten.amax.default, emit(aten.abs.default, hidden)))
    return emit(aten.logical_and.default, is_not_tiny, emit(aten.le.Scalar, largest, MAX_SCALABLE_MAGNITUDE))


def _emit_chunk_bounds(emit: Emit, logits: Node) -> list[Any]:
    row_count, chunk_count = logits.meta["val"].shape[0], _count_chunks(logits)
    if type(row_count) is int:
        return [0, *(row_count * index // chunk_count for index in range(1, chunk_count)), None]
    length = emit(operator.floordiv, emit(aten.sym_size.int, logits.args[-2], 0), chunk_count)
    return [0, *(emit(operator.mul, length, index) for index in range(1, chunk_count)), None]


def _rewrite_loss(match: _LossMatch) -> None:
    *bias, hidden, weights = match.logits.args
    _, labels, _, reduction, ignore_index = match.loss.args
    dtypes = match.logits.meta["val"].dtype, aliasing.get_input_node(match.loss).meta["val"].dtype
    projection = Projection(hidden, weights, bias[0] if bias else None, labels, ignore_index, *dtypes)
    emit = make_node_inserter(match.loss)
    loss: Any = None
    label_count: Any = None
    unit_gradients: dict[str, Any] = {}
    hidden_chunks = []
    for start, end in itertools.pairwise(_emit_chunk_bounds(emit, match.logits)):
        chunk = projection._replace(
            hidden=emit(aten.slice.Tensor, hidden, 0, start, end), labels=emit(aten.slice.Tensor, labels, 0, start, end)
        )
        chunk_loss, chunk_label_count, logits_gradient = emit_loss(emit, chunk)
        loss, label_count = emit_sum(emit, loss, chunk_loss), emit_sum(emit, label_count, chunk_label_count)
        if "hidden" in match.gradients:
            hidden_chunks.append(emit_gradient(emit, chunk, "hidden", logits_gradient))
        for operand in ("weights", "bias"):
            if operand in match.gradients:
                total = unit_gradients.get(operand)
                unit_gradients[operand] = emit_gradient(emit, chunk, operand, logits_gradient, total)
    if hidden_chunks:
        unit_gradients["hidden"] = emit(aten.cat.default, hidden_chunks)
    divisor = None
    if reduction == MEAN:
        loss = emit(aten.div.Tensor, loss, label_count)
        divisor = emit(aten.clamp_min.default, label_count, 1)  # With every label ignored, the gradients are zero.
    for result in list(match.loss.users):
        result.replace_all_uses_with(label_count if result.args[1] else loss)
    _scale_gradients(match, projection, unit_gradients, divisor)
    _erase_with_users(match.logits)


def _scale_gradients(
    match: _LossMatch, projection: Projection, unit_gradients: dict[str, Node], divisor: Node | None
) -> None:
    if not match.gradients:
        return
    emit = make_node_inserter(min(match.gradients.values()))
    cotangent = match.cotangent if divisor is None else emit(aten.div.Tensor, match.cotangent, divisor)
    is_scalable = _emit_precondition(emit, cotangent, projection.hidden)
    factor = emit(aten.where.self, is_scalable, cotangent, emit(aten.ones_like.default, cotangent))
    select = torch.ops.uopc.select_loss_gradient.default
    for operand, original in match.gradients.items():
        unit_gradients[operand].meta["recompute"] = CheckpointPolicy.MUST_SAVE
        emit = make_node_inserter(original)
        gradient = emit(select, unit_gradients[operand], is_scalable, cotangent, operand, *projection)
        scaled = emit(aten.mul.Tensor, gradient, factor)
        original.replace_all_uses_with(cast_logits(emit, projection, scaled, projection.logits_dtype))


def _erase_with_users(node: Node) -> None:
    while node.users:
        _erase_with_users(next(iter(node.users)))
    node.graph.erase_node(node)
