"""User-facing output: kernel names, source locations of index errors, and compile progress."""

import io
import sys
import threading
import time

import pytest
import torch
import torch.nn.functional as F

import uopc
from uopc import compiler, progress


def test_a_kernel_is_named_after_its_costliest_operator():
    def apply_head(x, weight):
        return (x * (x * x).mean(-1, keepdim=True).rsqrt()) @ weight.t()

    assert uopc.explain(apply_head, torch.randn(1, 64), torch.randn(500, 64)).kernels[-1].name.startswith("uopc_mm")
    (kernel,) = uopc.explain(lambda x: (x + 1).tanh().neg().abs().relu().half(), torch.randn(9)).kernels
    assert kernel.name == "uopc_tanh_abs_relu"


@pytest.mark.usefixtures("private_cache")
def test_an_index_error_names_its_operator_and_line_after_a_cache_hit():
    def look_up_rows(ids, table, picks):
        rows = F.embedding(ids, table).cumsum(0) * 2
        return rows.gather(0, picks) + 1

    def look_up_words(ids, table, picks):
        words = F.embedding(ids, table).cumsum(0) * 2
        return words.gather(0, picks) + 1

    ids, table, picks = torch.arange(5), torch.randn(5, 67), torch.zeros(3, 67).long()
    for function, name, restored in (look_up_rows, "rows", 0), (look_up_rows, "rows", 1), (look_up_words, "words", 0):
        torch.compiler.reset()
        compiled, before = torch.compile(function, backend="uopc"), uopc.statistics().cached_graphs
        pattern = r"index out of range in aten.{} at .*test_messages.py:\d+: {}[^;]*$"
        with pytest.raises(IndexError, match=pattern.format("embedding.default", f"{name} = F.embedding")):
            compiled(ids + 1, table, picks)
        with pytest.raises(IndexError, match=pattern.format("gather.default", f"return {name}.gather")):
            compiled(ids, table, picks + 5)
        assert uopc.statistics().cached_graphs == before + restored


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_long_compile_shows_its_progress_on_a_terminal(is_terminal, tmp_path, monkeypatch):
    stream, original_load = io.StringIO(), compiler.load_compilation
    stream.isatty = lambda: is_terminal

    def load_after_delay(*arguments):
        for _ in range(1000 if is_terminal else 10):
            time.sleep(0.01 * ("1/1" not in stream.getvalue()))
        original_load(*arguments)

    monkeypatch.setenv("UOPC_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(compiler, "load_compilation", load_after_delay)
    monkeypatch.setattr(progress, "DISPLAY_DELAY_SECONDS", 0.01)
    monkeypatch.setattr(progress, "REFRESH_INTERVAL_SECONDS", 0.01)
    torch.compiler.reset()
    torch.compile(lambda x: x.sin() + 3, backend="uopc")(torch.ones(3))
    assert ("uopc: kernels of inference graph" in stream.getvalue()) == is_terminal
    assert stream.getvalue().endswith(" \r") if is_terminal else not stream.getvalue()
    assert "uopc progress" not in [thread.name for thread in threading.enumerate()]
