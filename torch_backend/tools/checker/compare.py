"""Runs a function compiled and eagerly, and compares its outputs, mutations and gradients."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...compiler import compile_graph
from ...options import Options
from ..trial.recording import GRADIENT_PREFIX, RESULT_PREFIX, RecordedGraph, Trial
from ..trial.snapshot import copy_tensors
from .float64_shadow import Float64Shadow
from .rounding import describe_difference


class Comparison(NamedTuple):
    graphs: list[RecordedGraph]
    tensor_count: int
    problem: str | None  # A description of the first difference.


def compare_with_eager(trial: Trial, options: Options, dynamic: bool | None) -> Comparison:
    graphs, compiled_results = trial.call_compiled(compile_graph, options, dynamic, read=_copy_results)
    with torch.compiler.set_stance("force_eager"):
        eager_results = trial.call_function(trial.function, _copy_results)

    @functools.cache
    def compute_references() -> Any:
        shadow = Float64Shadow()

        def read_float64(results: dict[str, Any]) -> dict[str, Any]:
            return _copy_results({name: shadow.get_shadow(value) for name, value in results.items()})

        with torch.compiler.set_stance("force_eager"):
            return trial.call_function(trial.function, read_float64, shadow)

    def find_difference(name: str) -> str | None:
        actual, expected = compiled_results.get(name), eager_results.get(name)
        if isinstance(actual, Tensor) and isinstance(expected, Tensor):
            return describe_difference(
                actual, expected, lambda: compute_references()[name], strides=name.startswith(RESULT_PREFIX)
            )
        if isinstance(actual, float) and isinstance(expected, float):
            return describe_difference(torch.tensor(actual), torch.tensor(expected), None)
        if name.startswith(GRADIENT_PREFIX):  # A gradient of None is equivalent to zeros.
            gradient = expected if actual is None else actual
            is_comparable = name in compiled_results and name in eager_results and gradient is not None
            return "is missing from one of the runs" if is_comparable and gradient.any() else None
        is_same = type(actual) is type(expected) and (not isinstance(actual, int | str) or actual == expected)
        return None if is_same else f"is {actual!r:.80}, and eager's is {expected!r:.80}"

    problems = (
        f"{name} {problem}" for name in {**eager_results, **compiled_results} if (problem := find_difference(name))
    )
    tensor_count = sum(isinstance(value, Tensor) for value in eager_results.values())
    return Comparison(graphs, tensor_count, next(problems, None))


def _copy_results(results: dict[str, Any]) -> dict[str, Any]:
    return dict(copy_tensors(results))
