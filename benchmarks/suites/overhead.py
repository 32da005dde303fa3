"""Workloads so small that call overhead dominates. Dynamo with an empty backend is timed too, as the lower bound."""

import torch
from torch import Tensor, nn

from benchmarks.case import Case, Setup, call_module, declare_inference, declare_module, declare_normal
from benchmarks.suites.training import build_mlp


def unroll_cell(cell: nn.Module, sequence: Tensor) -> Tensor | tuple[Tensor, Tensor]:
    state = None
    for x in sequence:
        state = cell(x, state)
    return state


def run_gated_recurrence(sequence: Tensor, decay: Tensor) -> Tensor:
    state = torch.zeros_like(sequence[0])
    for x in sequence:
        gate = torch.sigmoid(x + decay)
        state = gate * state + (1 - gate) * x.tanh()
    return state


def build_cases(setup: Setup) -> list[Case]:
    table = [
        ("add one", lambda x: x + 1, declare_normal(8)),
        ("mlp relu", call_module, declare_module(build_mlp, 16, 64, 64, 4, activation=nn.ReLU), declare_normal(1, 16)),
        (
            "mlp tanh",
            call_module,
            declare_module(build_mlp, 27, 100, 100, 100, 7, activation=nn.Tanh),
            declare_normal(5, 27),
        ),
        ("mlp gelu", call_module, declare_module(build_mlp, 128, 256, 256, 10), declare_normal(32, 128)),
        ("rnn cell unrolled", unroll_cell, declare_module(nn.RNNCell, 20, 50), declare_normal(16, 3, 20)),
        ("gru cell unrolled", unroll_cell, declare_module(nn.GRUCell, 32, 64), declare_normal(8, 1, 32)),
        ("lstm cell unrolled", unroll_cell, declare_module(nn.LSTMCell, 64, 128), declare_normal(8, 8, 64)),
        ("gated recurrence unrolled", run_gated_recurrence, declare_normal(16, 4, 96), declare_normal(96)),
    ]
    return [declare_inference(*row) for row in table]
