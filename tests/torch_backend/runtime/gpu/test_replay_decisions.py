"""The conditions for recording a call, and the selection of a recording. These tests need no GPU."""

import _thread
import contextlib
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import tqdm

from uopc.runtime.gpu import replay, replay_threads
from uopc.runtime.gpu.replay_rules import Replayable
from uopc.runtime.gpu.replay_threads import may_record

pytestmark = pytest.mark.usefixtures("only_new_threads")


def wait_until_recordable():
    return any(may_record() or time.sleep(0.01) for _ in range(6000))


THREAD_STARTERS = {
    "non-daemon": lambda target: threading.Thread(target=target).start(),
    "daemon": lambda target: threading.Thread(target=target, daemon=True).start(),
    "raw _thread": lambda target: _thread.start_new_thread(target, ()),
}


@contextlib.contextmanager
def run_blocked_thread(start=THREAD_STARTERS["daemon"], wrapper=lambda block: block()):
    started, release = threading.Event(), threading.Event()
    start(lambda: wrapper(lambda: started.set() or release.wait()))
    try:
        assert started.wait(60)
        yield
    finally:
        release.set()


@pytest.mark.parametrize("start", THREAD_STARTERS.values(), ids=THREAD_STARTERS)
def test_blocked_thread_prevents_recording(start):
    with run_blocked_thread(start):
        assert not may_record()
    assert wait_until_recordable()


def test_daemon_thread_does_not_record_while_main_thread_is_alive():
    results = []
    (thread := threading.Thread(target=lambda: results.append(may_record()), daemon=True)).start()
    thread.join()
    assert results == [False]


def test_thread_pool_prevents_recording_only_while_busy():
    with ThreadPoolExecutor(1) as pool:
        with run_blocked_thread(pool.submit):
            assert not may_record()
        assert wait_until_recordable()


def test_progress_bars_and_data_loaders_do_not_prevent_recording():
    monitor = tqdm.TMonitor(tqdm.tqdm, 60)
    batches = iter(torch.utils.data.DataLoader(range(100), num_workers=1))
    next(batches)
    assert {monitor.name, "QueueFeederThread"} <= {thread.name for thread in threading.enumerate()}
    assert wait_until_recordable()
    monitor.exit()


def test_caller_without_python_frames_prevents_recording(monkeypatch):
    def register_and_block(block):
        replay_threads.register_caller()
        block()

    with run_blocked_thread(wrapper=register_and_block):
        frames = {threading.get_ident(): None}
        monkeypatch.setattr(replay_threads.sys, "_current_frames", frames.copy)
        assert not may_record()
    assert wait_until_recordable()


def run_in_backward(action, on_engine_thread=False):
    """Return `action()`, called in a backward pass.

    Without a GPU, the autograd engine moves to one of its native threads only when backward passes nest deeply.
    """
    results, caller = [], threading.get_ident()

    class NestedBackward(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x.clone())

        @staticmethod
        def backward(context, gradient):
            if on_engine_thread and threading.get_ident() == caller:
                run_backward()
            else:
                results.append(action())
            return gradient

    @torch.enable_grad()
    def run_backward():
        NestedBackward.apply(torch.ones((), requires_grad=True)).backward()

    run_backward()
    return results[0]


def test_autograd_thread_records_while_its_caller_waits():
    assert run_in_backward(lambda: replay_threads.register_caller() or may_record(), on_engine_thread=True)
    assert may_record()


def test_third_thread_prevents_recording_on_autograd_thread():
    with run_blocked_thread():
        assert not run_in_backward(may_record, on_engine_thread=True)


def test_backward_on_another_thread_prevents_recording():
    def block_in_backward(block):
        run_in_backward(block, on_engine_thread=True)

    with run_blocked_thread(wrapper=block_in_backward):
        assert not run_in_backward(may_record)
    assert wait_until_recordable()


@pytest.fixture
def run_graph(monkeypatch):
    """Return a function that runs a backward graph on a fake GPU, and returns the recording's number or None."""
    event = types.SimpleNamespace(record=lambda stream: None, query=lambda: True, elapsed_time=lambda end: 0)
    monkeypatch.setattr(torch.cuda, "Event", lambda **_: event)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda index: None)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    x, driver = torch.ones(3), types.SimpleNamespace(index=-1, stream=lambda: 0)
    replayer = replay.Replayer(lambda inputs: [None], Replayable(x.device, frozenset(), False, False), driver, True)

    def create_recording(*_):
        number = replayer.recording_count
        return types.SimpleNamespace(replay_graph=lambda inputs: [number])

    monkeypatch.setattr(replay, "Recording", create_recording)
    return lambda: replayer([x])[0]


@contextlib.contextmanager
def override_attribute(owner, name, value):
    previous = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, previous)


@contextlib.contextmanager
def override_with_setter(setter, value, default):
    setter(value)
    try:
        yield
    finally:
        setter(default)


cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
SETTINGS = [
    (override_attribute, cudnn, "enabled", False),
    (override_attribute, cudnn, "benchmark", True),
    (override_attribute, cudnn, "deterministic", True),
    (override_attribute, cudnn, "allow_tf32", False),
    (override_attribute, cudnn.conv, "fp32_precision", "ieee"),
    (override_attribute, matmul, "fp32_precision", "tf32"),
    (override_attribute, torch.backends, "fp32_precision", "tf32"),
    (override_attribute, matmul, "allow_fp16_reduced_precision_reduction", False),
    (override_attribute, matmul, "allow_bf16_reduced_precision_reduction", False),
    (override_attribute, matmul, "allow_fp16_accumulation", True),
    (override_with_setter, torch.use_deterministic_algorithms, True, False),
]


@pytest.mark.parametrize("change", SETTINGS)
def test_each_library_setting_has_a_separate_recording(run_graph, change):
    override, *arguments = change
    assert [run_graph() for _ in range(4)] == [None, None, 1, 1]
    with override(*arguments):
        assert [run_graph() for _ in range(4)] == [None, None, 2, 2]
    assert run_graph() == 1


def test_nothing_is_replayed_under_autocast(run_graph):
    assert [run_graph() for _ in range(3)] == [None, None, 1]
    with override_with_setter(lambda is_enabled: torch.set_autocast_enabled("cuda", is_enabled), True, False):
        assert [run_graph() for _ in range(4)] == [None] * 4
    assert run_graph() == 1
