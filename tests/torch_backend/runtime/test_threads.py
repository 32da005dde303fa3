"""Threads, forks, interrupts and long runs."""

import gc
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from tests.support import Compiled, assert_same
from uopc.codegen.targets.cpu import CpuTarget


def compute_with_intermediates(x):
    """Compute a function that compiles to several kernels, with intermediates in the arena."""
    y = (x - x.mean(0)).softmax(1)
    return (y * y.sum(0)).cumsum(1)


def test_many_threads_in_one_function():
    torch.compiler.reset()
    compiled = torch.compile(compute_with_intermediates, backend="uopc")
    inputs = [torch.randn(70 + 9 * n, 300, requires_grad=True) for n in range(8)]
    for x in inputs:  # In torch 2.11, `dynamic=True` changes global settings, which racing threads leave changed.
        torch._dynamo.mark_dynamic(x, 0)

    def run_step(callee, x):
        return (result := callee(x)), torch.autograd.grad(result.square().sum(), x)

    if torch.__version__ < "2.13":  # Before 2.13, Dynamo rejects a call from one thread while it traces in another.
        compiled(inputs[0])
    with ThreadPoolExecutor(8) as pool:
        # The first calls race to compile, each for its own example size, which may change the order of a sum.
        first_results, steady_state = (list(pool.map(lambda x: run_step(compiled, x), inputs * 20)) for _ in range(2))
    torch.testing.assert_close(
        first_results + steady_state,
        [run_step(compute_with_intermediates, x) for x in inputs] * 40,
        rtol=1e-4,
        atol=1e-4,
    )
    torch.testing.assert_close(steady_state, steady_state[:8] * 20, rtol=0, atol=0)


def test_set_num_threads_limits_the_thread_count():
    def count_busy_threads(count):
        """Return the number of threads that used over 1 / (3 * `count`) of the CPU time, according to /proc."""
        torch.set_num_threads(count)
        compiled(x)
        before = read_thread_ticks()
        while sum(elapsed_ticks := [n - before.get(task, 0) for task, n in read_thread_ticks().items()]) < 30:
            compiled(x)
        return sum(n > sum(elapsed_ticks) / (3 * count) for n in elapsed_ticks)

    def read_thread_ticks():
        return {task.name: int((task / "stat").read_text().split()[-39]) for task in Path("/proc/self/task").iterdir()}

    torch.compiler.reset()
    compiled = torch.compile(lambda x: x.erf().tanh().sin().log1p().sum(), backend="uopc")
    x, threads = torch.rand(1 << 23), torch.get_num_threads()
    try:
        assert [count_busy_threads(count) for count in (3, 1)] == [3, 1]
    finally:
        torch.set_num_threads(threads)


class TransformedDataset(torch.utils.data.Dataset):
    def __init__(self, transform):
        self.transform = transform

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.transform(torch.arange(90_000.0).view(300, 300).cos() * index)


def test_forked_data_loader_workers():
    def load_epoch():
        loader = torch.utils.data.DataLoader(dataset, None, num_workers=2, multiprocessing_context="fork", timeout=300)
        return list(loader)

    torch.compiler.reset()
    dataset, expected = (
        TransformedDataset(torch.compile(compute_with_intermediates, backend="uopc")),
        TransformedDataset(compute_with_intermediates),
    )
    expected = [expected[index] for index in range(4)]
    assert_same(load_epoch(), expected)
    assert_same(dataset[1], expected[1])
    assert_same(load_epoch(), expected)


def test_sigint_during_a_compile(monkeypatch):
    """KeyboardInterrupt is raised while the C compiler is running, and queued compilations are cancelled."""
    released, started, compile_kernel = threading.Event(), [], CpuTarget.compile

    def compile_slowly(target, program):
        started.append(program.name)
        if len(started) == 1:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        assert released.wait(60)
        return compile_kernel(target, program)

    def compute_result(*tensors):
        return [x.sum(0) for x in tensors]

    inputs = [torch.randn(3, 2 + n) for n in range(len(os.sched_getaffinity(0)) + 2)]
    compiled, previous = Compiled(compute_result), signal.signal(signal.SIGINT, signal.default_int_handler)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(CpuTarget, "compile", compile_slowly)
        compiled(*inputs)
    signal.signal(signal.SIGINT, previous)
    released.set()
    assert_same(compiled(*inputs), compute_result(*inputs))
    assert len(compiled.kernels) == len(inputs) > len(started)


def test_resident_memory_does_not_grow_over_100_000_calls():
    def measure_resident_bytes(calls):
        for call in range(calls):
            compiled(inputs[call % 3])
        gc.collect()
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")

    torch.compiler.reset()
    compiled = torch.compile(compute_with_intermediates, backend="uopc", dynamic=True)
    inputs = [torch.randn(rows, 19) for rows in (3, 40, 7)]
    steady_state = measure_resident_bytes(1000)
    assert (
        measure_resident_bytes(100_000) - steady_state < 1 << 20
    )  # The smallest object, leaked by each call, would be 1.6 MB.
