"""One process of the C compiler compiles several kernels of a graph that has many."""

import dataclasses

import pytest
import torch

from uopc import compile_queue
from uopc.codegen.targets.cpu import CpuTarget


@pytest.fixture(autouse=True)
def use_one_thread(monkeypatch, tmp_path):
    monkeypatch.setenv("UOPC_CACHE_DIR", str(tmp_path))
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(thread_count)


@pytest.mark.parametrize(("kernel_count", "expected_sizes"), [(3, [1, 1, 1]), (9, [1, 2, 2, 2, 2])])
def test_kernels_are_batched_only_if_each_core_has_many(monkeypatch, kernel_count, expected_sizes):
    def scale_prefixes(x):
        return [x[: 2 + index] * 2 for index in range(kernel_count)]

    sources, original_compile = [], CpuTarget.compile
    monkeypatch.setattr(CpuTarget, "compile", lambda self, p: sources.append(p.source) or original_compile(self, p))
    x = torch.arange(11.0)
    torch.testing.assert_close(torch.compile(scale_prefixes, backend="uopc")(x), scale_prefixes(x))
    assert sorted(source.count(" for cpu:") for source in sources) == expected_sizes


def test_an_error_in_a_batch_names_its_kernel(monkeypatch):
    monkeypatch.setattr(compile_queue, "MIN_BATCHES_PER_CORE", 1)
    original_compile = CpuTarget.compile

    def corrupt_sine(target, program):
        source = program.source.replace("// uopc_sin ", "#error ")
        return original_compile(target, dataclasses.replace(program, source=source))

    monkeypatch.setattr(CpuTarget, "compile", corrupt_sine)
    compiled = torch.compile(lambda x: [x[:3].cos(), x[:4].sin(), x[:5].exp(), x[:6].abs()], backend="uopc")
    with pytest.raises(RuntimeError, match="could not compile kernel uopc_sin of"):
        compiled(torch.ones(9))
