"""Start a worker process, and let it run only while it serves a request."""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.first_call import CACHE_VARIABLES


class RequestError(Exception):
    """A request raised an exception in the worker, which can serve further requests."""


class WorkerCrashError(Exception):
    """The worker process exited."""


class WorkerProcess:
    """A worker that imports uopc from `import_root`, and keeps its caches there.

    It is suspended between requests, because idle OpenMP threads spin. A passive wait policy would stop that too, but
    would add the threads' wake-up latency to the timings.
    """

    def __init__(self, label: str, import_root: Path, settings: tuple[Any, ...]) -> None:
        self.label = label
        environment = os.environ | {name: tempfile.mkdtemp(dir=import_root) for name in CACHE_VARIABLES}
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(import_root), os.environ.get("PYTHONPATH")]))
        environment["PYTHONHASHSEED"] = "0"
        environment["KINETO_LOG_LEVEL"] = "6"  # Silences the profiler, which measures each row's peak memory.
        self._process = subprocess.Popen(
            [sys.executable, "-m", "benchmarks.baseline.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=Path(__file__).parents[2],
            env=environment,
            process_group=0,  # Signals reach the compilers that it starts. If it is orphaned, it receives SIGHUP.
        )
        pickle.dump(settings, self._process.stdin)  # The first request flushes this.

    def call_method(self, method: str, *arguments: Any) -> Any:
        """Call `method` of the process's `Worker`, and return its result."""
        os.killpg(self._process.pid, signal.SIGCONT)
        try:
            pickle.dump((method, arguments), self._process.stdin)
            self._process.stdin.flush()
            result, error = pickle.load(self._process.stdout)
        except (BrokenPipeError, EOFError, pickle.UnpicklingError):
            status = self._process.wait()
            cause = f"exited with status {status}" if status >= 0 else f"was killed by {signal.Signals(-status).name}"
            raise WorkerCrashError(f"the process for {self.label} {cause} in {method}") from None
        os.killpg(self._process.pid, signal.SIGSTOP)
        if error:
            raise RequestError(f"{self.label}: {error}")
        return result

    def close(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._process.stdout.close()
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.close()
