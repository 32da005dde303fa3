import os
import sys
import threading

import pytest
import torch

from uopc.caching import keys
from uopc.process import is_flushing_denormals
from uopc.runtime.gpu import replay_threads

# Some tests download a model. The Hub client raises OverflowError for a timeout of weeks, which an environment may set.
os.environ["HF_HUB_ETAG_TIMEOUT"] = "300"

# Each entry inherits from an earlier one while its value is "none", so they are restored in this order.
PRECISION_SETTINGS = [
    ("generic", "all"),
    *((backend, operator) for backend in ("cuda", "mkldnn") for operator in ("all", "matmul", "conv", "rnn")),
]
GLOBAL_SETTINGS = [
    (torch.get_default_dtype, torch.set_default_dtype),
    (torch.get_num_threads, torch.set_num_threads),
    (torch.is_grad_enabled, torch.set_grad_enabled),
    (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
    (is_flushing_denormals, torch.set_flush_denormal),
    (torch._C._get_mkldnn_enabled, torch._C._set_mkldnn_enabled),
]


def get_precisions():
    return [torch._C._get_fp32_precision_getter(*setting) for setting in PRECISION_SETTINGS]


@pytest.fixture(autouse=True)
def restore_torch_state():
    """Restore torch's global settings after each test, so that no test depends on the order of execution."""
    values, precisions = [getter() for getter, _ in GLOBAL_SETTINGS], get_precisions()
    yield
    for (getter, setter), value in zip(GLOBAL_SETTINGS, values, strict=True):
        if getter() != value:
            setter(value)
    if get_precisions() != precisions:
        torch.set_float32_matmul_precision("highest")  # It has state of its own, and overwrites the matmul entries.
        for setting, precision in zip(PRECISION_SETTINGS, precisions, strict=True):
            if torch._C._get_fp32_precision_getter(*setting) != precision:
                torch._C._set_fp32_precision_setter(*setting, precision)


@pytest.fixture(autouse=True)
def isolate_torch_cache(tmp_path_factory):
    """Give each test an empty torch cache. Artifacts loaded there would be cache hits for uopc in any later run."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path_factory.mktemp("torch-cache")))
        yield


@pytest.fixture
def private_cache(tmp_path, monkeypatch):
    """Give the test an empty disk cache, in which Dynamo graphs are cached too."""
    monkeypatch.setenv("UOPC_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(keys, "USER_OPERATORS", set())  # Lowerings that other tests register disable the Dynamo key.


@pytest.fixture
def only_new_threads(monkeypatch):
    """Hide the test runner's threads, whose presence would disable graph recording."""
    current_frames = sys._current_frames
    runner_threads = current_frames().keys() - {threading.get_ident()}

    def get_new_thread_frames():
        all_frames = current_frames()
        runner_threads.intersection_update(all_frames)
        return {
            thread: frame
            for thread, frame in all_frames.items()
            if thread not in runner_threads - {threading.get_ident()}
        }

    monkeypatch.setattr(sys, "_current_frames", get_new_thread_frames)
    monkeypatch.setattr(replay_threads, "_callers", {})
