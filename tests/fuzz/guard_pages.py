"""Helpers for the fuzzers of CPU schedules: inputs in random layouts, and execution between guard pages."""

import dataclasses
from unittest import mock

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from tests.emulated_targets import create_cpu_target
from tests.support import use_thread_count
from uopc import devices
from uopc.codegen.schedule.tuning import TuningConfig
from uopc.codegen.targets.cpu import CpuTarget
from uopc.codegen.toolchain.host import list_host_isas
from uopc.lowering.passes.decompositions import get_decomposition_table
from uopc.lowering.plan import IS_FROZEN
from uopc.options import Options

from .engines import GuardPages

THREAD_COUNTS = (1, 3, 16, 64)


def draw_tensor(rng, dtype, *shape, limit=2):
    """Return integers up to `limit` in magnitude, with a random dimension order and sometimes padded strides."""
    order = list(range(len(shape)))
    if rng.random() < 0.4:
        rng.shuffle(order)
    padding = rng.choice((0, 0, 0, 3))
    base = torch.randint(-limit, limit + 1, [shape[dim] + padding for dim in order]).to(dtype)
    return base[tuple(slice(padding, None) for _ in order)].permute([order.index(dim) for dim in range(len(shape))])


def run_on_guard_pages(rng, function, operands, decisions, frozen=(), isas=None):
    """Return `function(*operands)`, compiled for a random thread count and a random one of `isas`.

    `decisions` overrides the heuristic's choices. `frozen` has the `IS_FROZEN` value of each operand, or None.
    """
    mode = rng.choice(("fake", "fake", "symbolic"))
    graph = make_fx(lambda *args: function(*args), get_decomposition_table(), tracing_mode=mode)(*operands)
    graph.graph.eliminate_dead_code()
    for node, mark in zip(graph.graph.find_nodes(op="placeholder"), frozen, strict=False):
        node.meta |= {IS_FROZEN: mark} if mark else {}
    target = dataclasses.replace(
        create_cpu_target(rng.choice(isas or list_host_isas()), rng.choice(THREAD_COUNTS)), winograd=True
    )
    pages = GuardPages(at_end=rng.random() < 0.7)
    with (
        mock.patch.object(devices, "get_device_target", lambda *_: target),
        mock.patch.object(
            CpuTarget, "schedules", lambda self, kernel: self.build_tunable_schedules(kernel, TuningConfig(decisions))
        ),
    ):
        module, copies = pages.compile_graph(graph, Options()).module, list(map(pages.copy_tensor, operands))
    with use_thread_count(target.threads):
        return module(*copies)
