"""Decides when a graph is replayed as a CUDA graph: when it is launch-bound.

Replay never changes a result, so the decision may depend on a timing. For each set of sizes, the first call warms up
the libraries, the second is timed, and a later one is recorded. Any call that cannot be replayed launches as usual.
"""

from __future__ import annotations

import collections
import logging
import os
import threading
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from uopc.codegen.targets.base import Target
from uopc.codegen.targets.gpu import GpuTarget
from uopc.lowering.compat.tensors import is_dense_tensor
from uopc.lowering.plan import Plan

from ...compat.gpu import read_gpu_library_settings
from .driver import Driver, get_driver
from .replay_graphs import Recording, compute_storage_span, is_on_device
from .replay_rules import Replayable, analyze_replayability
from .replay_threads import may_record, register_caller

log = logging.getLogger("uopc.replay")
MAX_RECORDINGS = 32  # Per graph, over all its sizes, streams and sets of parameters.
MAX_CALL_SIGNATURES = 256  # Call signatures that are tracked before they are recorded.
MAX_BACKOFF = 64  # The maximum backoff, in calls, between timings of a graph that was not launch-bound.
LAUNCH_BOUND = 1.25  # Up to this ratio of GPU time to host time, the GPU is mostly idle.
EVENT_SECONDS = 20e-6  # The overhead of the timing events.
MAX_COPIED_BYTES = 1 << 27  # Into and out of a recording, which also allocates this much.
COPIED_BYTES_PER_SECOND = 4e11  # Per second of host time. At this rate, copies cost much less than replay saves.

Inputs = Sequence[Any]
Forward = Callable[..., Any]
_get_address, _get_strides = torch.Tensor.data_ptr, torch.Tensor.stride


_REPLAYERS: weakref.WeakSet[Replayer] = weakref.WeakSet()
_INHERITED: list[Replayer] = []
# A forked data loader has no GPU, and would abort if its collector destroyed an event or a graph of the parent's.
os.register_at_fork(after_in_child=lambda: _INHERITED.extend(_REPLAYERS))


def wrap_with_replay(forward: Forward, plan: Plan, targets: Mapping[torch.device, Target], role: str) -> Forward:
    """Return `forward` wrapped for replay, or unchanged if `plan` cannot be replayed."""
    graph = analyze_replayability(plan, set(targets))
    if graph is None or not isinstance(target := targets[graph.device], GpuTarget):
        return forward
    driver = get_driver(target.vendor, graph.device.index)
    if role == "backward":
        return Replayer(forward, graph, driver, boxed=True)
    replayer = Replayer(lambda inputs: forward(*inputs), graph, driver, boxed=False)
    return lambda *inputs: replayer(inputs)


@dataclass
class _CallHistory:
    """The history of the calls that share their sizes, stream, thread and library settings."""

    static_indices: list[int]  # Inputs with stable addresses, which are used in place. The others are copied.
    recordings: dict[tuple[int, ...], Recording] = field(default_factory=dict)  # By static inputs' addresses.
    recent_addresses: collections.deque[dict[int, int]] = field(
        default_factory=lambda: collections.deque(maxlen=MAX_RECORDINGS)
    )
    timing: tuple[Any, Any, float] | None = None  # Two events, and the host's seconds between them.
    output_bytes: int = 0
    is_disabled: bool = False
    backoff: int = 0  # Calls until the next timing. Other GPU work can distort a timing, so it is repeated.
    next_backoff: int = 0


class Replayer:
    def __init__(self, forward: Callable[[Inputs], Any], graph: Replayable, driver: Driver, boxed: bool) -> None:
        """Wrap `forward`. If `boxed`, it clears its list of inputs, and they may have any strides."""
        self.forward, self.graph, self.driver, self.boxed = forward, graph, driver, boxed
        self.histories: dict[object, _CallHistory] = {}
        self.recording_count = self.replay_count = 0
        _REPLAYERS.add(self)
        self._input_indices: tuple[list[int], list[int]] | None = None  # Of the tensors and of the integers.

    def __call__(self, inputs: Inputs) -> Any:
        tensor_indices, integer_indices = self._input_indices or self._classify_inputs(inputs)
        stream = self.driver.stream()
        strides = tuple([_get_strides(inputs[index]) for index in tensor_indices]) if self.boxed else ()
        # A recording holds the kernels that the libraries chose. Dynamo guards few of their settings, and no backward.
        settings = torch.is_inference_mode_enabled(), read_gpu_library_settings()
        key = (stream, threading.get_ident(), settings, strides, *[inputs[index] for index in integer_indices])
        history = self.histories.get(key) or self._add_history(key, inputs, stream)
        history.backoff -= 1
        is_autocast = torch.is_autocast_enabled("cuda")  # It casts for library calls, and caches those casts.
        if history.is_disabled or history.backoff >= 0 or is_autocast or torch.cuda.is_current_stream_capturing():
            return self.forward(inputs)
        recording = history.recordings.get(tuple([_get_address(inputs[index]) for index in history.static_indices]))
        if recording is None:
            recording = self._record_if_due(history, inputs, stream)
        if recording is None:
            is_due = history.timing is None and history.backoff <= 0 and len(history.recent_addresses) > 1
            return self._run_timed(history, inputs) if is_due else self.forward(inputs)
        self.replay_count += 1
        outputs = recording.replay_graph(inputs)
        if self.boxed:
            inputs.clear()  # type: ignore[attr-defined]
        return outputs

    def _classify_inputs(self, inputs: Inputs) -> tuple[list[int], list[int]]:
        tensor_indices = [index for index, value in enumerate(inputs) if is_dense_tensor(value)]
        self._input_indices = tensor_indices, [index for index, value in enumerate(inputs) if type(value) is int]
        return self._input_indices

    def _add_history(self, key: object, inputs: Inputs, stream: int) -> _CallHistory:
        register_caller()
        if len(self.histories) >= MAX_CALL_SIGNATURES:
            self.histories = {
                old_key: history for old_key, history in list(self.histories.items()) if history.recordings
            }
        tensor_indices, integer_indices = self._classify_inputs(inputs)
        is_supported = len(tensor_indices) + len(integer_indices) == len(inputs) and is_on_device(self.driver, inputs)
        # All recordings share the generator's offset tensor, so only one stream may replay random operators.
        self.histories[key] = history = _CallHistory(
            tensor_indices, is_disabled=not is_supported or (self.graph.is_random and stream != 0)
        )
        return history

    def _run_timed(self, history: _CallHistory, inputs: Inputs) -> Any:
        stream = torch.cuda.current_stream(self.driver.index)
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
        input_addresses = {value.untyped_storage().data_ptr() for value in inputs if isinstance(value, torch.Tensor)}
        start.record(stream)
        start_time = time.perf_counter()
        outputs = self.forward(inputs)
        seconds = time.perf_counter() - start_time
        end.record(stream)
        history.timing, history.is_disabled = (start, end, seconds), not is_on_device(self.driver, outputs)
        if not history.is_disabled:
            storages = (value.untyped_storage() for value in outputs if isinstance(value, torch.Tensor))
            history.output_bytes = sum(
                {
                    storage.data_ptr(): storage.nbytes()
                    for storage in storages
                    if storage.data_ptr() not in input_addresses
                }.values()
            )
        return outputs

    def _record_if_due(self, history: _CallHistory, inputs: Inputs, stream: int) -> Recording | None:
        tensor_indices = self._input_indices[0] if self._input_indices else []
        if self.recording_count >= MAX_RECORDINGS:
            history.is_disabled = not history.recordings
            return None
        addresses = {index: _get_address(inputs[index]) for index in tensor_indices}
        if history.recent_addresses:
            static_indices = [
                index
                for index in history.static_indices
                if addresses[index] == history.recent_addresses[-1][index] or self._must_be_static(index, inputs[index])
            ]
            if static_indices != history.static_indices:
                history.static_indices, history.recordings = static_indices, {}
        is_repeated = any(
            all(addresses[index] == previous[index] for index in history.static_indices)
            for previous in history.recent_addresses
        )
        history.recent_addresses.append(addresses)
        if not is_repeated or history.timing is None or not history.timing[1].query() or not may_record():
            return None

        start, end, seconds = history.timing
        copied_indices = sorted(set(tensor_indices).difference(history.static_indices))
        copied_bytes = history.output_bytes + sum(
            compute_storage_span(inputs[index]) * inputs[index].itemsize for index in copied_indices
        )
        is_launch_bound = start.elapsed_time(end) / 1e3 <= LAUNCH_BOUND * seconds + EVENT_SECONDS
        if not is_launch_bound or copied_bytes > min(MAX_COPIED_BYTES, seconds * COPIED_BYTES_PER_SECOND):
            history.timing, history.backoff = None, history.next_backoff
            history.next_backoff = min(2 * history.next_backoff + 1, MAX_BACKOFF)
            return None
        self.recording_count += 1
        try:
            recording = Recording(self.forward, inputs, copied_indices, self.driver, stream)
        except RuntimeError as error:  # Nothing has run, so the call can still be made as usual.
            log.info("launching as usual, as a CUDA graph could not be recorded: %s", error)
            self.recording_count = MAX_RECORDINGS
            return None
        history.recordings[tuple(addresses[index] for index in history.static_indices)] = recording
        return recording

    def _must_be_static(self, index: int, tensor: torch.Tensor) -> bool:
        return index in self.graph.written or isinstance(tensor, torch.nn.Parameter) or self.graph.reads_past_inputs
