"""Compilation at exit, across a fork and with denormals flushed. Scripts run in subprocesses."""

import gc
import os
import subprocess
import sys
import textwrap
import threading

import pytest
import torch

from tests.support import check
from uopc import process

# In a CUDA build with no GPU, torch 2.11's `ensureCUDADeviceGuardSet` installs a device guard that dies with the first
# thread that traces. Tracing after that thread exits crashes with any backend, so the main thread installs it.
DEVICE_GUARD_SETUP = """
import torch
if torch.__version__ < "2.12":
    torch.ones(1, requires_grad=True).backward()  # Initialise autograd before it can see the fake device.
    torch._C._ensureCUDADeviceGuardSet()
"""


def run_script(script, cache, *arguments):
    environment = {**os.environ, "UOPC_CACHE_DIR": str(cache), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-c", DEVICE_GUARD_SETUP + textwrap.dedent(script), *arguments]
    completed = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600, check=False)
    assert completed.returncode == 0, completed.stderr
    assert "Traceback" not in completed.stderr, completed.stderr
    return completed.stdout.split()


FORK_SCRIPT = """
    import faulthandler, gc, os, sys, threading, traceback
    import torch
    from torch.fx.experimental.proxy_tensor import get_proxy_mode
    from uopc import compiler
    from uopc.codegen.targets.cpu import CpuTarget

    torch.ones(1, requires_grad=True).backward()  # Or a CUDA build with no GPU starts threads for tracing's fake one.
    reached, forking = threading.Event(), threading.Event()
    os.register_at_fork(before=forking.set)  # Runs before uopc's, which was registered earlier.
    interval, parent = sys.getswitchinterval(), os.getpid()

    def pause(current_phase):
        if current_phase == phase and os.getpid() == parent:
            reached.set()
            forking.wait()

    @torch.compiler.assume_constant_result
    def in_dynamo():
        return pause("dynamo") or 2

    @torch.compiler.allow_in_graph
    def in_aot_autograd(x):
        return x.sin() if get_proxy_mode() is None else pause("aot_autograd") or x.sin()

    plan, build = compiler.plan_graph, CpuTarget.compile
    compiler.plan_graph = lambda graph, targets, role: pause(role) or plan(graph, targets, role)
    CpuTarget.compile = lambda target, program: pause("toolchain") or build(target, program)

    def train(size):
        x = torch.randn(size, requires_grad=True)
        torch.compile(lambda x: in_aot_autograd(x) * in_dynamo(), backend="uopc")(x).sum().backward()
        torch.testing.assert_close(x.grad, 2 * x.detach().cos())

    def child(size):
        faulthandler.dump_traceback_later(100, exit=True)
        assert gc.isenabled() and sys.getswitchinterval() == interval and not torch.compiler.is_compiling()
        torch.compiler.reset()
        train(size)
        finished = []
        thread = threading.Thread(target=lambda: finished.append(train(size + 1)))
        thread.start()
        thread.join()
        assert finished

    for number, phase in enumerate(sys.argv[1:], 1):
        torch.compiler.reset()
        reached.clear()
        forking.clear()
        thread = threading.Thread(target=train, args=(10 * number,), daemon=True)
        thread.start()
        assert reached.wait(100), phase
        if not (process := os.fork()):
            try:
                child(10 * number + 1)
                print(phase, flush=True)
            except BaseException:
                traceback.print_exc()
            os._exit(0)
        thread.join()
        os.waitpid(process, 0)
"""


def test_a_fork_in_any_phase_of_a_compile(tmp_path):
    phases = ["dynamo", "aot_autograd", "forward", "toolchain", "backward"]
    assert run_script(FORK_SCRIPT, tmp_path, *phases) == phases


AT_EXIT_SCRIPT = """
    import atexit, sys, threading
    import torch

    def train(name, size):
        x = torch.randn(size, requires_grad=True)
        torch.compile(lambda x: x.sin().sum(), backend="uopc")(x).backward()
        torch.testing.assert_close(x.grad, x.detach().cos())
        print(name)

    if sys.argv[1] == "early":
        import uopc
    threading.Thread(target=lambda: threading.main_thread().join() or train("thread", 67)).start()
    atexit.register(train, "atexit", 3)
"""


@pytest.mark.parametrize("first_import", ["early", "late"])
def test_compiling_after_the_main_thread_has_returned(tmp_path, first_import):
    assert run_script(AT_EXIT_SCRIPT, tmp_path, first_import) == ["thread", "atexit"]


@pytest.mark.filterwarnings("ignore:tqdm")
def test_compiling_where_no_thread_may_start(monkeypatch):
    def fail_to_start(thread):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    monkeypatch.setattr(threading.Thread, "start", fail_to_start)
    check(lambda x: (x.sum(0), x.exp()), torch.randn(5, 67))


DENORMAL_SCRIPT = """
    import sys
    import torch

    def function(x):
        return (x + 1e-40).log(), (x.double() + 1e-310).log()

    compiled, x = torch.compile(function, backend="uopc"), torch.zeros(67)
    for mode in sys.argv[1:]:
        torch.set_flush_denormal(mode == "flushing")
        results = compiled(x)
        torch.testing.assert_close(results, function(x))
        print(*(result.isfinite().all().item() for result in results))
"""


def test_code_does_not_depend_on_the_flushing_of_denormals(tmp_path):
    assert run_script(DENORMAL_SCRIPT, tmp_path, "flushing", "exact") == ["False", "False", "True", "True"]
    assert run_script(DENORMAL_SCRIPT, tmp_path, "exact") == ["True", "True"]


def test_a_failed_compile_restores_process_state():
    interval = sys.getswitchinterval()
    torch.set_flush_denormal(True)
    try:
        with (
            pytest.raises(ZeroDivisionError),
            process.pause_garbage_collector(),
            process.enter_compilation() as workers,
        ):
            assert not workers.submit(process.is_flushing_denormals).result()
            workers.submit(divmod, 1, 0).result()
        assert (process.is_flushing_denormals(), sys.getswitchinterval(), gc.isenabled()) == (True, interval, True)
    finally:
        torch.set_flush_denormal(False)
