"""Compile the step of a case. Only uopc's documented interface is used, so that `--baseline` works on any revision."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
import torch._dynamo
from torch import Tensor

from benchmarks.backends import Backend
from benchmarks.case import Case, Setup, Step, collect_tensors, copy_values
from benchmarks.report import Row


@contextlib.contextmanager
def reset_dynamo(case: Case, backend_count: int) -> Iterator[None]:
    torch.compiler.reset()
    limit = torch._dynamo.config.recompile_limit * backend_count  # All backends count against one function's limit.
    strict_config = torch._dynamo.config.patch(fail_on_recompile_limit_hit=True, recompile_limit=limit)
    with strict_config, torch.set_grad_enabled(case.grad):
        yield


def build_step(case: Case, contender: Backend, values: list[Any], setup: Setup) -> Step:
    """Return the step of `case`, and seed the random numbers for its first call, which compiles it."""
    dynamic: bool | None = setup.dynamic
    if not dynamic and case.changing_shapes:
        dynamic = None  # Dynamo makes a size symbolic once it changes.
    compiler = functools.partial(contender.compile_function, dynamic=dynamic)
    step = case.start(compiler, *(copy_values(values) if case.stateful else values))
    torch.manual_seed(setup.seed)
    return step


def compile_step(case: Case, contender: Backend, values: list[Any], setup: Setup) -> tuple[Step, list[Tensor]]:
    """Compile the step of `case` by calling it once, and return the step and the result of that call."""
    with contender.compile_context():
        step = build_step(case, contender, values, setup)
        return step, clone_tensors(step())


def clone_tensors(result: Any) -> list[Tensor]:
    """Return copies of the tensors in `result`, since later calls may reuse their memory."""
    return [tensor.detach().clone() for tensor in collect_tensors(result)]


@contextlib.contextmanager
def count_kernels(case: Case, contender: Backend, row: Row) -> Iterator[None]:
    """Record in `row` what uopc compiles inside the block, and raise if it generated no kernel."""
    if contender.backend != "uopc":
        yield
        return
    import uopc  # Not at the top: the time of a first call includes this import.

    before = uopc.statistics()
    graphs, kernels, fallbacks = before.graphs, before.kernels, before.fallbacks.copy()
    yield
    after = uopc.statistics()
    row.kernels, row.fallbacks = after.kernels - kernels, dict(after.fallbacks - fallbacks)
    if after.graphs == graphs or not (row.kernels or case.library_allowed):
        raise AssertionError(f"uopc generated no kernel for the case {case.name!r}")
