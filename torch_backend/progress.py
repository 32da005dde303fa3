"""A progress bar for long compilations, shown only on a terminal. Only one thread compiles at a time."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterable, Iterator

from tqdm import tqdm

DISPLAY_DELAY_SECONDS = 3.0  # A compilation that finishes sooner shows no bar.
REFRESH_INTERVAL_SECONDS = 0.5
_INDETERMINATE_FORMAT = "{desc} [{elapsed}]"
_COUNTER_FORMAT = "{desc} {n}/{total} |{bar:20}| [{elapsed}]"


class _Bar(tqdm):  # type: ignore[misc]
    monitor_interval = 0  # Disables tqdm's monitor thread, which would never exit.


_Bar.set_lock(threading.RLock())  # tqdm's default lock would fix the multiprocessing start method.
_active_bars: list[_Bar] = []


@contextlib.contextmanager
def show_progress(stage: str) -> Iterator[None]:
    """Show `stage` in the progress bar. The outermost context creates the bar and clears it on exit."""
    with contextlib.ExitStack() as cleanup:
        if not _active_bars:
            bar = cleanup.enter_context(_Bar(delay=DISPLAY_DELAY_SECONDS, miniters=0, leave=False, disable=None))
            _active_bars.append(bar)
            cleanup.callback(_active_bars.clear)
            if not bar.disable:
                _start_refresh_thread(bar, cleanup)
        _set_stage(stage, 0)
        yield


def track_progress[T](stage: str, items: Iterable[T], total: int) -> Iterator[T]:
    """Yield `items`, and advance the progress bar towards `total` after each."""
    _set_stage(stage, total)
    for item in items:
        yield item
        for bar in _active_bars:
            bar.n += 1


def _set_stage(stage: str, total: int) -> None:
    for bar in _active_bars:
        bar.desc, bar.n, bar.total = f"uopc: {stage}", 0, total
        bar.bar_format = _COUNTER_FORMAT if total else _INDETERMINATE_FORMAT


def _start_refresh_thread(bar: _Bar, cleanup: contextlib.ExitStack) -> None:
    """Redraw `bar` periodically, since tracing and lowering can run for a minute without reporting progress."""
    finished = threading.Event()

    def refresh_bar() -> None:
        while not finished.wait(REFRESH_INTERVAL_SECONDS):
            bar.last_print_n = bar.n
            bar.update(0)

    with contextlib.suppress(RuntimeError):  # Threads cannot start during interpreter shutdown.
        thread = threading.Thread(target=refresh_bar, name="uopc progress", daemon=True)
        thread.start()
        cleanup.callback(thread.join)
        cleanup.callback(finished.set)
