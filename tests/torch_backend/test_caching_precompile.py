"""Warm starts that skip Dynamo's tracing. As a script, this is the second process, with no compiler and no cache."""

import importlib
import logging.handlers
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch._dynamo.precompile_context import PrecompileContext
from torch._dynamo.utils import counters
from torch.compiler._cache import CacheArtifactManager

import uopc
from tests.support import REPOSITORY_ROOT, assert_same
from uopc import precompiled


@pytest.fixture(autouse=True)
def enable_caching_precompile(tmp_path, monkeypatch):
    monkeypatch.delenv("UOPC_CC", raising=False)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "torch"))
    torch.compiler.reset()
    with torch._dynamo.config.patch(caching_precompile=True), CacheArtifactManager.with_fresh_cache():
        yield
    reset_dynamo()


def reset_dynamo():
    PrecompileContext.clear()
    torch.compiler.reset()
    torch._C._dynamo.eval_frame.reset_code(compute_wave.__code__)  # torch 2.11 does not track a loaded entry's code.


def call_with_graph_break(model, x):
    y = model(x)
    torch._dynamo.graph_break()
    return y.tanh()


def compute_wave(x):
    return (x * 3).sin()


@uopc.kernel.define
def double_elements(x, out):
    for i in uopc.kernel.range(x.shape[0]):
        out[i] = x[i] * 2


def call_kernel(x):
    return double_elements(x) + 1


def count_traced_graphs(function, *inputs, **settings):
    """Compile `function`, compare it with eager for each of `inputs`, and return how many graphs Dynamo traced."""
    initial_count = counters["stats"]["unique_graphs"]
    compiled = torch.compile(function, **{"backend": "uopc", **settings})
    for x in inputs:
        assert_same(compiled(x), function(x))
    return counters["stats"]["unique_graphs"] - initial_count


def save_and_reset():
    artifacts, _ = torch.compiler.save_cache_artifacts()
    reset_dynamo()
    return artifacts


def run_inference_and_training(row_count):
    torch.manual_seed(row_count)
    model, x = nn.Sequential(nn.Linear(20, 30), nn.LayerNorm(30)), torch.randn(row_count, 20)
    functions = torch.compile(call_with_graph_break, backend="uopc", dynamic=True), call_with_graph_break
    with torch.no_grad():
        torch.testing.assert_close(*(function(model, x) for function in functions))
    losses = (function(model, x).mean() for function in functions)
    torch.testing.assert_close(*(torch.autograd.grad(loss, [*model.parameters()]) for loss in losses))


def test_another_process_neither_traces_nor_compiles(tmp_path):
    run_inference_and_training(24)
    (tmp_path / "artifacts").write_bytes(save_and_reset())
    directories = {name: str(tmp_path / name) for name in ("PATH", "UOPC_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")}
    command = [sys.executable, __file__, __name__, tmp_path / "artifacts", str(torch.get_num_threads())]
    environment = {**os.environ, **directories, "TORCH_CACHING_PRECOMPILE": "1", "PYTHONPATH": str(REPOSITORY_ROOT)}
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.stdout == "0 graphs traced\n", process.stderr


def test_guards_are_restored_and_a_loaded_entry_can_be_extended():
    x = torch.randn(67)
    assert count_traced_graphs(compute_wave, x) == 1
    save_and_reset()
    assert count_traced_graphs(compute_wave, x, x.double()) == 1
    save_and_reset()
    assert count_traced_graphs(compute_wave, x, x.double()) == 0


@pytest.mark.parametrize("change", ["options", "backend", "release", "tag", "disabled", "damage"])
def test_a_stale_entry_is_a_miss_without_a_warning(change, monkeypatch, tmp_path):
    x = torch.randn(67)
    count_traced_graphs(compute_wave, x)
    save_and_reset()
    settings = {"options": {"options": {"freezing": True}}, "backend": {"backend": "eager"}}.get(change, {})
    config = {"tag": {"cache_key_tag": "other"}, "disabled": {"force_disable_caches": True}}.get(change, {})
    if change == "release":
        monkeypatch.setattr(precompiled, "compute_source_hash", lambda: "another")
    elif change == "damage":
        (entry,) = (tmp_path / "torch").glob("dynamo/*/entry")
        entry.write_bytes(entry.read_bytes().replace(b"\x7fELF\x02", b"\x7fELF\x01"))
    handler = logging.handlers.BufferingHandler(100)
    monkeypatch.setattr(logging.getLogger("torch._dynamo.package"), "handlers", [handler])
    with torch.compiler.config.patch(config):
        assert count_traced_graphs(compute_wave, x, **settings) == 1
    assert not handler.buffer


@pytest.mark.skipif(torch.__version__ < "2.12", reason="torch fails an assertion if it cannot save a guard")
def test_a_graph_that_cannot_be_saved_is_traced_again():
    x = torch.randn(67)
    for _ in range(2):
        assert count_traced_graphs(call_kernel, x) == 1
        save_and_reset()


if __name__ == "__main__":
    sys.modules["ziglang"] = None
    torch.set_num_threads(int(sys.argv[3]))
    torch.compiler.load_cache_artifacts(Path(sys.argv[2]).read_bytes())
    importlib.import_module(sys.argv[1]).run_inference_and_training(31)  # The entry names the first process's module.
    print(counters["stats"]["unique_graphs"], "graphs traced")
