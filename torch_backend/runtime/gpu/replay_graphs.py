"""Records one call as a CUDA graph, and replays it with the same observable effects.

Inputs whose addresses change are copied in, and all results are copied out. Nothing in a recording's memory outlives
a replay, so all the recordings of one stream share one pool.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from uopc.lowering.compat.tensors import is_dense_tensor

from ...compat.gpu import end_allocating_to_pool, foreach_copy
from ...compat.tensors import reinterpret
from ..module import create_tracked_view
from .driver import Driver

MAX_POOL_FRACTION = 1 / 16  # Recording stops once a GPU's pools hold this fraction of its memory.
_LOCK = threading.RLock()  # Keeps the copies and the replay of one call contiguous in the stream.


def is_on_device(driver: Driver, values: Sequence[Any]) -> bool:
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    return all(is_dense_tensor(tensor) and tensor.get_device() == driver.index for tensor in tensors)


def compute_storage_span(tensor: torch.Tensor) -> int:
    """Return the number of storage elements from the first element of `tensor` to its last."""
    if not tensor.numel():
        return 0
    return 1 + sum((extent - 1) * stride for extent, stride in zip(tensor.shape, tensor.stride(), strict=True))


class _GraphPool:
    def __init__(self, driver: Driver) -> None:
        self.index = driver.index
        # Libraries keep a workspace for each stream. Recordings that may run concurrently must not share one.
        self.stream = torch.cuda.ExternalStream(driver.create_stream(), driver.index)  # type: ignore[no-untyped-call]
        self.handle = torch.cuda.graph_pool_handle()
        # A pool lives as long as one of its graphs, and PyTorch keeps a pointer to a graph whose capture failed.
        self.retained_graphs: dict[object, torch.cuda.CUDAGraph] = {}

    @contextlib.contextmanager
    def capture_graph(self) -> Iterator[torch.cuda.CUDAGraph]:
        if (
            _get_pooled_bytes(self.index)[0]
            > MAX_POOL_FRACTION * torch.cuda.get_device_properties(self.index).total_memory
        ):
            raise RuntimeError(
                f"CUDA graph pools have reached their limit, {MAX_POOL_FRACTION:.2%} of the GPU's memory"
            )
        user_streams = torch.cuda.current_stream(self.index), torch.cuda.default_stream(self.index)
        reserved_bytes, was_gc_enabled = torch.cuda.memory_reserved(self.index), gc.isenabled()
        for stream in user_streams:  # Starting a capture resets the generator offset that replays read.
            self.stream.wait_stream(stream)
        gc.disable()  # Destroying another graph now would end the capture.
        try:
            with torch.cuda.device(self.index), torch.cuda.stream(self.stream), self._capture_into_pool() as graph:
                yield graph
        finally:
            if was_gc_enabled:
                gc.enable()
            _get_pooled_bytes(self.index)[0] += max(torch.cuda.memory_reserved(self.index) - reserved_bytes, 0)
            for stream in user_streams:
                stream.wait_stream(self.stream)

    @contextlib.contextmanager
    def _capture_into_pool(self) -> Iterator[torch.cuda.CUDAGraph]:
        graph, is_ended = torch.cuda.CUDAGraph(), False
        try:
            _begin_capture(graph, self.handle)
            try:
                yield graph
            finally:
                graph.capture_end()
                is_ended = True
        finally:
            self.retained_graphs.setdefault((self.handle, is_ended), graph)
            if not is_ended:
                self._recover_from_failure()

    def _recover_from_failure(self) -> None:
        """Take PyTorch's allocators and generator out of capture mode, in which a failed capture leaves them."""
        with contextlib.suppress(RuntimeError):
            end_allocating_to_pool(self.index, self.handle)
        self.handle = torch.cuda.graph_pool_handle()  # The pinned-memory allocator cannot be reset.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # PyTorch warns that the graph is empty.
            _begin_capture(empty := torch.cuda.CUDAGraph(), None)
            empty.capture_end()


def _begin_capture(graph: torch.cuda.CUDAGraph, pool: Any) -> None:
    with torch.inference_mode(False):  # The generator makes tensors here that every later graph writes to.
        graph.capture_begin(pool=pool, capture_error_mode="thread_local")


@functools.cache
def _get_pool(driver: Driver, stream: int) -> _GraphPool:
    return _GraphPool(driver)


@functools.cache
def _get_pooled_bytes(index: int) -> list[int]:
    return [0]


class Recording:
    def __init__(
        self,
        forward: Callable[[list[Any]], Any],
        inputs: Sequence[Any],
        copied_indices: list[int],
        driver: Driver,
        stream: int,
    ) -> None:
        self.allocate = driver.allocate
        self.copied_inputs = [(index, (compute_storage_span(inputs[index]),)) for index in copied_indices]
        self.slots = [self.allocate(length, (1,), inputs[index].dtype) for index, length in self.copied_inputs]
        static_inputs = list(inputs)
        for index, slot in zip(copied_indices, self.slots, strict=True):
            static_inputs[index] = reinterpret(slot, tuple(inputs[index].shape), inputs[index].stride(), 0)
        with _LOCK, _get_pool(driver, stream).capture_graph() as self.graph:
            outputs = forward(list(static_inputs))
        if not is_on_device(driver, outputs):
            raise RuntimeError("a result is not on the GPU")
        self.results: list[torch.Tensor] = []  # The whole storage of each new tensor.
        self.outputs = [self._locate_output(output, static_inputs) for output in outputs]
        self.copy_in, self.copy_out = _create_copy_function(self.slots), _create_copy_function(self.results)

    def _locate_output(self, output: Any, static_inputs: list[Any]) -> tuple[int | None, Any]:
        """Return the index of `output` among the inputs and results, and its layout if it is a view of that tensor."""
        if not isinstance(output, torch.Tensor):
            return None, output
        storage = output.untyped_storage()
        for index, tensor in enumerate((*static_inputs, *self.results)):
            if tensor is output:
                return index, None
        for index, tensor in enumerate((*static_inputs, *self.results)):
            if isinstance(tensor, torch.Tensor) and tensor.untyped_storage() is storage:
                if tensor.dtype is not output.dtype:
                    raise RuntimeError("an output views a storage with a different dtype")
                return index, (tuple(output.shape), output.stride(), output.storage_offset() - tensor.storage_offset())
        self.results.append(reinterpret(output, (storage.nbytes() // output.itemsize,), (1,), -output.storage_offset()))
        return self._locate_output(output, static_inputs)

    def replay_graph(self, inputs: Sequence[Any]) -> list[Any]:
        copies = [self.allocate((result.numel(),), (1,), result.dtype) for result in self.results]
        with _LOCK:
            self.copy_in(
                self.slots, [reinterpret(inputs[index], length, (1,), 0) for index, length in self.copied_inputs]
            )
            self.graph.replay()
            self.copy_out(copies, self.results)
        bases, outputs = (*inputs, *copies), []
        for index, view in self.outputs:
            if index is None:
                outputs.append(view)
            else:
                outputs.append(bases[index] if view is None else create_tracked_view(bases[index], *view))
        return outputs


def _create_copy_function(tensors: Sequence[torch.Tensor]) -> Callable[[list[torch.Tensor], list[torch.Tensor]], None]:
    """Return a function that copies lists shaped like `tensors`, with one launch for each dtype."""
    groups: dict[torch.dtype, list[int]] = {}
    for index, tensor in enumerate(tensors):
        groups.setdefault(tensor.dtype, []).append(index)

    def copy_tensors(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
        for group in groups.values():
            if len(group) == 1:
                targets[group[0]].copy_(sources[group[0]])
            else:
                foreach_copy([targets[index] for index in group], [sources[index] for index in group])

    return copy_tensors
