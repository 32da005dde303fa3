"""Detects calls in which a mutated input overlaps another input differently than it did during tracing.

Dynamo does not guard overlap, and functionalization has already fixed which reads see which writes.
"""

from __future__ import annotations

import bisect
import logging
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch

from uopc.lowering.compat.tensors import is_dense_tensor

log = logging.getLogger("uopc")
Forward = Callable[..., Any]


class Overlap(NamedTuple):
    tensor_indices: list[int]  # The indices of the tensors among the inputs.
    is_written: list[bool]
    pairs: set[tuple[int, int, int]]


def has_inference_mutation(inputs: Sequence[Any], mutated_indices: Collection[int]) -> bool:
    return any(isinstance(inputs[index], torch.Tensor) and inputs[index].is_inference() for index in mutated_indices)


def add_inference_mode_check(compiled: Forward, eager: Forward) -> Forward:
    """Run `eager` outside inference mode, so that a write to an inference tensor raises its usual error."""
    return lambda *values: (compiled if torch.is_inference_mode_enabled() else eager)(*values)


def compute_traced_overlap(inputs: Sequence[Any], mutated_indices: Collection[int]) -> Overlap | None:
    """Return the overlap among `inputs`, or None if no overlap could affect the result."""
    indices = [index for index, value in enumerate(inputs) if is_dense_tensor(value)]
    if len(indices) < 2 or not set(indices).intersection(mutated_indices):
        return None
    is_written = [index in mutated_indices for index in indices]
    return Overlap(indices, is_written, _find_overlaps([inputs[index] for index in indices], is_written))


def add_overlap_check(compiled: Forward, eager: Forward, overlap: Overlap) -> Forward:
    """Wrap `compiled` so that a call whose inputs overlap differently from `overlap` runs `eager` instead."""
    indices, is_written, traced_pairs = overlap
    get_tensors, get_storage = operator.itemgetter(*indices), torch.Tensor.untyped_storage
    has_warned = False

    def forward(*values: Any) -> Any:
        nonlocal has_warned
        tensors = get_tensors(values)
        is_disjoint = len(set(map(get_storage, tensors))) == len(tensors)
        if (not traced_pairs and is_disjoint) or _find_overlaps(tensors, is_written) == traced_pairs:
            return compiled(*values)
        if not has_warned:
            has_warned = True
            log.warning(
                "a mutated input overlaps other inputs differently than at compile time: such calls run eagerly"
            )
        return eager(*values)

    return forward


def _find_overlaps(tensors: Sequence[torch.Tensor], is_written: Sequence[bool]) -> set[tuple[int, int, int]]:
    """Return `(index, other index, byte distance)` for each overlapping pair of which at least one is written."""
    indices_by_storage: dict[torch.UntypedStorage, list[int]] = {}
    for index, tensor in enumerate(tensors):
        indices_by_storage.setdefault(tensor.untyped_storage(), []).append(index)
    pairs = set()
    for group in (group for group in indices_by_storage.values() if len(group) > 1):
        ranges = sorted((*_get_byte_range(tensors[index]), index) for index in group if tensors[index].numel())
        for position, (start, end, index) in enumerate(ranges):
            overlapping = ranges[position + 1 : bisect.bisect_left(ranges, (end,))]
            pairs |= {
                (index, other, other_start - start)
                for other_start, _, other in overlapping
                if is_written[index] or is_written[other]
            }
    return pairs


def _get_byte_range(tensor: torch.Tensor) -> tuple[int, int]:
    first = int(tensor.storage_offset())
    last = first + sum((extent - 1) * stride for extent, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return first * tensor.itemsize, (last + 1) * tensor.itemsize
