"""The process-wide state that a compilation changes and restores, and the threads that run the toolchain."""

from __future__ import annotations

import contextlib
import gc
import os
import queue
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from typing import Any

import torch

from .compat.forks import COMPILE_LOCK

# A worker reacquires the GIL after each of its many file operations, while the main thread generates the next kernel.
_SWITCH_INTERVAL_SECONDS = 1e-4


@contextlib.contextmanager
def pause_garbage_collector() -> Iterator[None]:
    """Disable the garbage collector: compiling allocates many small objects, and each collection traverses torch's.

    The lock admits one thread at a time, so that no thread mistakes another's pause for the user's setting.
    """
    with COMPILE_LOCK:
        was_enabled = gc.isenabled()
        try:
            gc.disable()
            yield
        finally:
            if was_enabled:
                gc.enable()


@contextlib.contextmanager
def enter_compilation() -> Iterator[Executor]:
    """Set up the process for the compilation of one graph, and yield an executor for the toolchain."""
    with COMPILE_LOCK, contextlib.ExitStack() as cleanup:
        if is_flushing_denormals():  # Constant folding in this mode would write zeros into cached code.
            cleanup.callback(torch.set_flush_denormal, True)
            torch.set_flush_denormal(False)
        interval = sys.getswitchinterval()
        cleanup.callback(sys.setswitchinterval, interval)
        sys.setswitchinterval(min(interval, _SWITCH_INTERVAL_SECONDS))
        yield cleanup.enter_context(_WorkerPool(len(os.sched_getaffinity(0))))


def is_flushing_denormals() -> bool:
    """Return whether this thread flushes denormals to zero. torch has a setter for this mode, but no getter."""
    return sys.float_info.min / 2 * 2 == 0


class _WorkerPool(Executor):
    """An executor that, unlike `ThreadPoolExecutor`, accepts work after the main thread has returned."""

    def __init__(self, max_workers: int) -> None:
        self._max_workers, self._worker_count = max_workers, 0
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._futures: list[Future[Any]] = []

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = Future()

        def run_job() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function(*args, **kwargs))
                except BaseException as error:
                    future.set_exception(error)

        if self._worker_count < self._max_workers:
            with contextlib.suppress(RuntimeError):  # Threads cannot start during interpreter shutdown.
                threading.Thread(target=self._run_jobs, name="uopc compiler").start()
                self._worker_count += 1
        if self._worker_count:
            self._futures.append(future)
            self._jobs.put(run_job)
        else:
            run_job()
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Cancel pending jobs and stop the workers without waiting. Jobs are pending only after an error or Ctrl-C."""
        for future in self._futures:
            future.cancel()
        for _ in range(self._max_workers):
            self._jobs.put(None)

    def _run_jobs(self) -> None:
        while job := self._jobs.get():
            job()
