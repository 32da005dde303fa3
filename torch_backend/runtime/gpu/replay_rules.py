"""Selects the graphs that may be replayed: those whose only effects are on one GPU, and that have enough launches."""

from __future__ import annotations

import re
from typing import NamedTuple

import torch

from uopc.lowering.compat.operators import OpOverload
from uopc.lowering.passes.random_ops import consumes_rng
from uopc.lowering.plan import Call, LaunchGroup, Plan, Value, View, iterate_leaves

# Approximate host time, in microseconds.
CALL_COST, RUN_COST, KERNEL_COST = 9, 5, 3
REPLAY_COST = 40  # Including the input and output copies.

# Operators that neither synchronize with the GPU nor pass it host memory. Those tagged as pointwise also qualify.
_CAPTURABLE = re.compile(
    r"_?(add|b|badd|int_|scaled_)?mm|(add)?mv|dot|convolution(_backward)?|cudnn_batch_norm.*|_scaled_dot_product_.*"
    r"|sort|topk|cat|clone|copy_|index_add_|_?upsample_.*|.*_pool[123]d.*|grid_sampler.*|embedding_dense_backward|_assert_.*"
    r"|native_dropout|rand(n|int)?(_like)?|bernoulli|normal(_functional)?|uniform|exponential|empty.*|lift_fresh_copy"
)


class Replayable(NamedTuple):
    device: torch.device
    written: frozenset[int]  # The indices of the mutated inputs.
    is_random: bool
    reads_past_inputs: bool  # Whether it may read more of an input's storage than the input's own elements span.


def analyze_replayability(plan: Plan, devices: set[torch.device]) -> Replayable | None:
    gpus = [device for device in devices if device.type == "cuda"]
    calls = [step for step in plan.steps if isinstance(step, Call)]
    runs = [step for step in plan.steps if isinstance(step, LaunchGroup)]
    cost = sum(CALL_COST for call in calls if call.reason) + sum(
        RUN_COST + KERNEL_COST * len(run.kernels) for run in runs
    )
    if len(gpus) != 1 or cost < REPLAY_COST or not all(_is_capturable(call, len(devices) > 1) for call in calls):
        return None
    written_values = {storage.source for run in runs for kernel in run.kernels for storage in kernel.written}
    for leaf in iterate_leaves([call.args for call in calls if call.is_barrier]):
        if isinstance(leaf, View):
            written_values.add(leaf.storage.source)
        elif isinstance(leaf, Value):
            written_values.add(leaf)
    written = frozenset(index for index, value in enumerate(plan.inputs) if value in written_values)
    uses_as_strided = any("as_strided" in call.origin.operator for call in calls)
    return Replayable(gpus[0], written, any(map(_is_random, calls)), uses_as_strided)


def _is_capturable(call: Call, uses_cpu: bool) -> bool:
    operator = call.function
    if not isinstance(operator, OpOverload):
        return call.reason is None and not call.is_barrier
    name = operator.overloadpacket.__name__
    if operator.namespace != "aten" or (uses_cpu and (name == "copy_" or _is_random(call))):
        return False  # The CPU's result would differ between calls, or would have to outlive the capture.
    return operator.is_view or torch.Tag.pointwise in operator.tags or bool(_CAPTURABLE.fullmatch(name))


def _is_random(call: Call) -> bool:
    return consumes_rng(call.function, call.args, call.kwargs)
