"""Decides whether a stream capture is safe for the other threads.

While a stream is being captured, another thread that synchronizes the device or uses its generator gets an error.
So every other thread must be known to do neither. Being a daemon or being asleep does not guarantee that.
"""

from __future__ import annotations

import os
import sys
import threading
from types import FrameType

from ...compat.autograd import BACKWARD_CALL, is_in_backward
from ...compat.gpu import PIN_MEMORY_LOOP

# The outermost module and function of threads that run only their library's own work.
_BACKGROUND_ENTRY_POINTS = {
    ("tqdm._monitor", "run"),
    ("multiprocessing.queues", "_feed"),
    ("multiprocessing.resource_sharer", "_serve"),
    ("uopc.process", "_work"),
    PIN_MEMORY_LOOP,  # It pins memory, which a capture in `thread_local` mode allows.
}
# A native server's threads have no frame between requests. Past callers are tracked by their native thread ID.
_callers: dict[int, int] = {}


def register_caller() -> None:
    if not _is_autograd_thread():
        _callers[threading.get_ident()] = threading.get_native_id()


def may_record() -> bool:
    frames = sys._current_frames()  # Unlike `threading.enumerate`, this has threads that were started in other ways.
    for thread, native_id in list(_callers.items()):
        if not os.path.exists(f"/proc/self/task/{native_id}"):
            _callers.pop(thread, None)
        elif thread not in frames:
            return False
    del frames[threading.get_ident()]
    other_frames = [
        frame for frame in frames.values() if not _is_background_thread(frame) and not _is_idle_worker(frame)
    ]
    if len(other_frames) == 1 and _is_autograd_thread():  # It may be the caller, which waits for this very backward.
        return _get_function_name(other_frames[0]) == BACKWARD_CALL
    return not other_frames


def _is_autograd_thread() -> bool:
    """Return whether this is the autograd engine's native thread, whose outermost Python frame is in torch."""
    return is_in_backward() and _get_call_stack(sys._getframe())[0][0].startswith("torch.")


def _is_background_thread(frame: FrameType) -> bool:
    return next((name for name in _get_call_stack(frame) if name[0] != "threading"), None) in _BACKGROUND_ENTRY_POINTS


def _is_idle_worker(frame: FrameType) -> bool:
    """Return whether `frame` is a pool's worker with an empty queue, which only another thread can wake."""
    queue = (
        frame.f_locals.get("work_queue")
        if _get_function_name(frame) == ("concurrent.futures.thread", "_worker")
        else None
    )
    return queue is not None and queue.empty() and frame.f_locals.get("work_item") is None


def _get_function_name(frame: FrameType) -> tuple[str, str]:
    return frame.f_globals.get("__name__", ""), frame.f_code.co_name


def _get_call_stack(frame: FrameType | None) -> list[tuple[str, str]]:
    """Return the module and function of each call that leads to `frame`, outermost first."""
    names = []
    while frame is not None:
        names.append(_get_function_name(frame))
        frame = frame.f_back
    return names[::-1]
