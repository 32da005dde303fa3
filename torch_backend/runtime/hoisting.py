"""Runs hoisted work once for each set of frozen weights: a graph's setup graph, and a launch group's packing."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any


def cache_per_weights[T](
    run_setup: Callable[[Sequence[Any]], T], weight_indices: Sequence[int]
) -> Callable[[Sequence[Any]], T]:
    """Cache `run_setup(arguments)` by the identity of the arguments at `weight_indices`, until one of them is freed.

    Dynamo shares one graph among all instances of a module, so each instance needs its own result.
    """
    entries: dict[tuple[int, ...], tuple[T, list[Any]]] = {}

    def get_result(arguments: Sequence[Any]) -> T:
        key = tuple([id(arguments[index]) for index in weight_indices])
        if (entry := entries.get(key)) is None:
            references = [weakref.ref(arguments[index], lambda _: entries.pop(key, None)) for index in weight_indices]
            entry = entries.setdefault(key, (run_setup(arguments), references))
        return entry[0]

    return get_result
