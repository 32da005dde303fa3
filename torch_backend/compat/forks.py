"""Makes compilation safe across a fork and during interpreter shutdown.

While torch traces, it patches classes and sets process-wide flags that only the tracing thread can restore.
A fork therefore does not repair the child's state: it blocks until no other thread is compiling.
"""

from __future__ import annotations

import atexit
import contextlib
import importlib
import os
import threading

from uopc.lowering.compat.patching import replace_attributes

from .dynamo import dynamo_lock

COMPILE_LOCK = threading.RLock()  # Backward graphs compile outside Dynamo's lock, on any thread that calls them.
_FORK_LOCKS = [dynamo_lock, COMPILE_LOCK]  # In the order in which a compilation acquires them.
_fork_state = threading.local()


def create_fork_safe_lock() -> threading.RLock:
    """Return a lock that a child process never inherits in the locked state. Do not compile while holding it."""
    lock = threading.RLock()
    _FORK_LOCKS.append(lock)
    return lock


def _preimport_modules() -> None:
    """Import modules that torch would otherwise import during a compilation, which is too late for two reasons.

    The executor registers an exit hook, which raises once the main thread has returned. Also, fork hooks run newest
    first, so theirs would hold locks that the compilation needs while `_acquire_fork_locks` waits for it.
    """
    for name in ("concurrent.futures.process", "filelock"):
        try:
            importlib.import_module(name)
        except RuntimeError:
            with replace_attributes(threading, _register_atexit=atexit.register):
                importlib.import_module(name)


def _acquire_fork_locks() -> None:
    _fork_state.locks = contextlib.ExitStack()
    for lock in _FORK_LOCKS:
        _fork_state.locks.enter_context(lock)


def _release_fork_locks() -> None:
    _fork_state.locks.close()


_preimport_modules()
os.register_at_fork(before=_acquire_fork_locks, after_in_parent=_release_fork_locks, after_in_child=_release_fork_locks)
