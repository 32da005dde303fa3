"""Compiled code in another process: through `aot_compile`, torch's cache artifacts, or a warm cache."""

import io
import os
import subprocess
import sys

import pytest
import torch
from torch.compiler._cache import CacheArtifactManager

import uopc
from tests import precompiled_programs
from tests.support import REPOSITORY_ROOT, assert_same
from uopc import backend, devices, precompiled
from uopc.caching import keys, stores
from uopc.codegen.targets.cpu import INSTRUCTION_SETS
from uopc.codegen.toolchain import ToolchainError, cc
from uopc.codegen.toolchain.host import get_host_isa
from uopc.compat.serialization import get_artifact_directory
from uopc.lowering.compat.tracing import SkipFrame

# Code for it is only ever compiled here, so the processor need not run it.
OTHER_ISA = next(
    isa
    for isa, instruction_set in INSTRUCTION_SETS.items()
    if isa != get_host_isa() and instruction_set.architecture == INSTRUCTION_SETS[get_host_isa()].architecture
)


@pytest.fixture(autouse=True)
def reset_process_state(monkeypatch):
    monkeypatch.delenv("UOPC_CC", raising=False)
    monkeypatch.setattr(keys, "USER_OPERATORS", set())
    monkeypatch.setattr(stores.ARTIFACT_STORE, "drivers", set())
    torch.compiler.reset()
    with CacheArtifactManager.with_fresh_cache():
        yield


@pytest.fixture
def switch_machine(tmp_path, monkeypatch):
    """Return a function that simulates another machine, with an empty cache."""

    def switch_environment(has_compiler=True, isa=None):
        monkeypatch.setenv("UOPC_CACHE_DIR", str(tmp_path / f"cache {has_compiler} {isa}"))
        monkeypatch.setattr(cc, "find_bundled_zig", bundled_zig if has_compiler else lambda: None)
        monkeypatch.setenv("PATH", path if has_compiler else str(tmp_path))
        monkeypatch.setattr(devices, "get_host_isa", lambda: isa or get_host_isa())
        torch.compiler.reset()

    bundled_zig, path = cc.find_bundled_zig, os.environ["PATH"]
    return switch_environment


def compile_ahead(function, *arguments, **settings):
    return torch.compile(function, backend="uopc", fullgraph=True, **settings).aot_compile((arguments, {}))


def serialize_function(function):
    return type(function).serialize(function).serialized_data


def load_function(content):
    return torch.compiler.load_compiled_function(io.BytesIO(content), f_globals=globals())


def compute_wave(x):
    return (x * 3).sin()


def test_three_ways_to_run_in_a_process_with_no_compiler(tmp_path, monkeypatch):
    monkeypatch.setenv("UOPC_CACHE_DIR", str(tmp_path / "cache"))
    for name in precompiled_programs.PROGRAMS:
        precompiled_programs.assert_matches_eager(name, precompiled_programs.compile_program(name), rows=24)
    (tmp_path / "artifacts").write_bytes(torch.compiler.save_cache_artifacts()[0])
    for name, (_, arguments, _) in precompiled_programs.PROGRAMS.items():
        precompiled_programs.compile_program(name).aot_compile((arguments(24), {})).save_compiled_function(
            str(tmp_path / name)
        )

    command = [sys.executable, "-m", precompiled_programs.__name__, tmp_path, str(torch.get_num_threads())]
    environment = {**os.environ, "PATH": str(tmp_path)}
    process = subprocess.run(command, cwd=REPOSITORY_ROOT, env=environment, capture_output=True, text=True)
    assert process.stdout.startswith("artifacts\nprecompiled\ncache\n"), process.stderr
    assert "no C compiler was found: run `pip install ziglang`" in process.stdout


def test_a_saved_function_holds_the_sizes_and_gradients_compiled_so_far(switch_machine):
    def compute_two_outputs(x):
        return x.tanh(), x.exp()

    def compare_gradients(function, size, output_index):
        x = torch.randn(size, requires_grad=True)
        assert_same(
            *(torch.autograd.grad(callee(x)[output_index].sum(), x) for callee in (function, compute_two_outputs))
        )

    function = compile_ahead(compute_two_outputs, torch.randn(100, requires_grad=True), dynamic=True)
    initial_content = serialize_function(function)
    compare_gradients(function, 500, 0)
    switch_machine(has_compiler=False)
    with pytest.raises(RuntimeError, match="no C compiler was found"):
        compare_gradients(load_function(initial_content), 600, 0)
    compare_gradients(load_function(serialize_function(load_function(serialize_function(function)))), 600, 0)
    switch_machine()
    compare_gradients(load_function(initial_content), 100, 1)


def test_a_function_from_another_instruction_set_is_compiled_again(switch_machine):
    x = torch.randn(67)
    switch_machine(isa=OTHER_ISA)
    content = serialize_function(compile_ahead(compute_wave, x))
    switch_machine(has_compiler=False)
    with pytest.raises(uopc.CompileError, match="no C compiler was found"):
        load_function(content)(x)
    switch_machine()
    before = uopc.statistics()
    assert_same(load_function(content)(x), compute_wave(x))
    assert (uopc.statistics().kernels, uopc.statistics().cached_graphs) == (before.kernels + 1, before.cached_graphs)


def test_a_function_from_another_release_or_a_damaged_one_is_rejected(monkeypatch):
    content = serialize_function(compile_ahead(compute_wave, torch.randn(67)))
    with pytest.raises(uopc.CompileError, match="is damaged: run aot_compile again"):
        load_function(content.replace(b"\x7fELF\x02", b"\x7fELF\x01"))
    monkeypatch.setattr(precompiled, "compute_source_hash", lambda: "another")
    with pytest.raises(uopc.CompileError, match=r"compiled by uopc .* this is uopc .* another.* run aot_compile again"):
        load_function(content)


@pytest.mark.parametrize("change", [None, "release", "damage", "owner", "isa"])
def test_cache_artifacts_are_used_only_when_valid(change, switch_machine, monkeypatch, tmp_path):
    x = torch.randn(67)
    if change == "isa":
        switch_machine(isa=OTHER_ISA)
    torch.compile(compute_wave, backend=lambda graph, inputs: backend.backend(graph, inputs) and graph.forward)(x)
    content, _ = torch.compiler.save_cache_artifacts()
    switch_machine()
    torch.compiler.load_cache_artifacts(content)
    if change == "release":
        monkeypatch.setattr(keys, "compute_source_hash", lambda: "another")
    elif change == "owner":
        os.chmod(os.environ["TORCHINDUCTOR_CACHE_DIR"], 0o777)
    elif change == "damage":
        for path in get_artifact_directory("").glob("uopc-*/*"):
            path.write_bytes(path.read_bytes()[:-1])
    before = uopc.statistics().cached_graphs
    assert_same(torch.compile(compute_wave, backend="uopc")(x), compute_wave(x))
    assert uopc.statistics().cached_graphs == before + (change is None)


def test_a_loaded_function_follows_the_modes_of_its_call_and_not_of_its_loading(switch_machine):
    def compute_result(x):
        with torch.autocast("cpu", enabled=False):
            return torch.linalg.matrix_exp(x / 9)

    x, threads = torch.randn(9, 9), torch.get_num_threads()
    with torch.autocast("cpu"):
        content, expected = serialize_function(compile_ahead(compute_result, x)), compute_result(x)
    switch_machine(has_compiler=False)
    torch.set_num_threads(threads + 1)
    try:
        restored = load_function(content)
        with torch.autocast("cpu"), pytest.raises(RuntimeError, match="num_threads"):
            restored(x)
    finally:
        torch.set_num_threads(threads)
    with torch.autocast("cpu"):
        assert_same(restored(x), expected)


def test_a_loaded_function_falls_back_to_eager_for_aliased_inputs():
    def update_input(x, y):
        return x.add_(1) * y

    function = load_function(serialize_function(compile_ahead(update_input, torch.zeros(8), torch.zeros(8))))
    for second in (slice(8, 16), slice(4, 12)):
        actual, expected = torch.arange(16.0), torch.arange(16.0)
        assert_same(
            (function(actual[:8], actual[second]), actual), (update_input(expected[:8], expected[second]), expected)
        )


def test_a_loaded_backward_raises_the_same_errors_as_a_fresh_one():
    def apply_chain(x):
        y = x.tanh()
        return y, y.exp().sum()

    x = torch.randn(67, requires_grad=True)
    function = load_function(serialize_function(compile_ahead(apply_chain, x)))
    with pytest.raises(RuntimeError, match="would miss part of it"):
        torch.autograd.grad(*function(x)[::-1])
    (gradient,) = torch.autograd.grad(function(x)[1], x, create_graph=True)
    with pytest.raises(RuntimeError, match="double backward"):
        gradient.sum().backward()


def test_a_float_argument_is_guarded():
    def scale_input(x, factor):
        return x * factor

    x = torch.randn(67)
    function = load_function(serialize_function(compile_ahead(scale_input, x, 2.5, dynamic=True)))
    assert_same(function(x, 2.5), x * 2.5)
    with pytest.raises(RuntimeError, match="GuardManager check failed"):
        function(x, 3.5)


def test_a_users_kernel_is_rejected():
    @uopc.kernel.define
    def double_elements(x, out):
        for i in uopc.kernel.grid(*x.shape):
            out[i] = x[i] * 2

    with pytest.raises(uopc.CompileError, match="call it in a custom operator"):
        compile_ahead(lambda x: double_elements(x) + 1, torch.randn(67))


def test_a_function_that_would_read_other_strides_than_eagers_is_rejected():
    def compute_result(x):
        y = torch.nn.functional.one_hot(x.t(), 5)
        return y * y.stride(0)

    with pytest.raises(SkipFrame, match="calls stride"):
        compile_ahead(compute_result, torch.randint(5, (3, 4)))


def test_a_named_compiler_has_separate_cache_entries(monkeypatch):
    cc.compile_c("int x;")
    monkeypatch.setenv("UOPC_CC", "false")
    with pytest.raises(ToolchainError, match="false failed"):
        cc.compile_c("int x;")
