"""Options, modes and environment variables, and the errors for invalid settings or a failing C compiler."""

import shutil

import pytest
import torch

import uopc
from tests.support import assert_same
from uopc.codegen.toolchain import ToolchainError, cc
from uopc.codegen.toolchain.host import get_host_isa
from uopc.options import MODES, Options


def compute_sigmoid(x):
    return (x + 1).sigmoid()


def compile_and_check(**settings):
    torch.compiler.reset()
    x, before = torch.randn(67), uopc.statistics().kernels
    assert_same(torch.compile(compute_sigmoid, backend="uopc", **settings)(x), compute_sigmoid(x))
    assert uopc.statistics().kernels > before


@pytest.mark.quick
def test_torch_modes_are_option_presets():
    assert set(MODES) == {"default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"}
    assert Options.parse_arguments("default") == Options.parse_arguments() == Options()
    assert Options.parse_arguments("reduce-overhead").cuda_graphs
    assert Options.parse_arguments("max-autotune").autotune
    assert Options.parse_arguments("max-autotune-no-cudagraphs") == Options.parse_arguments(
        options={"autotune": True, "cuda_graphs": False}
    )


@pytest.mark.parametrize("settings", [{"mode": "reduce-overhead"}, {"options": {"autotune_seconds": 5}}, {"name": "a"}])
def test_settings_reach_the_backend(settings):
    compile_and_check(**settings)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"options": {"max_autotune": True}}, "no option 'max_autotune'; the options are autotune, "),
        ({"mode": "fast"}, "no mode 'fast'; the modes are default, "),
        ({"options": {"freezing": 1}}, "'freezing' must be a bool, not 1"),
        ({"options": {"autotune_seconds": "9"}}, "'autotune_seconds' must be a float, not '9'"),
        ({"options": {"autotune_seconds": True}}, "'autotune_seconds' must be a float, not True"),
        ({"options": {"autotune_seconds": float("nan")}}, "'autotune_seconds' must be positive"),
        ({"options": {"renderer": "metal"}}, "no renderer 'metal'; the renderers are auto, "),
    ],
)
def test_invalid_settings_raise(settings, message):
    with pytest.raises(RuntimeError, match=message):
        compile_and_check(**settings)


def test_an_unsupported_instruction_set_raises(monkeypatch):
    for isa in ("avx2" if get_host_isa() == "neon" else "neon", "sse"):
        monkeypatch.setenv("UOPC_ISA", isa)
        with pytest.raises(RuntimeError, match=f"UOPC_ISA names '{isa}', but this processor runs only"):
            compile_and_check()


def test_without_any_compiler(tmp_path, monkeypatch):
    monkeypatch.delenv("UOPC_CC", raising=False)
    monkeypatch.setattr(cc, "find_bundled_zig", lambda: None)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("UOPC_CACHE_DIR", str(tmp_path))
    with pytest.raises(RuntimeError, match="no C compiler was found: run `pip install ziglang`, or install clang"):
        compile_and_check()


@pytest.mark.skipif(not shutil.which("gcc"), reason="gcc is not installed")
def test_the_system_compiler_is_used_without_the_bundled_one(tmp_path, monkeypatch):
    monkeypatch.delenv("UOPC_CC", raising=False)
    monkeypatch.setattr(cc, "find_bundled_zig", lambda: None)
    monkeypatch.setenv("PATH", f"{tmp_path}:/usr/bin")
    monkeypatch.setenv("UOPC_CACHE_DIR", str(tmp_path))
    compile_and_check()
    assert cc.find_compiler().command[0].startswith("/usr/bin/")
    if not cc.find_compiler().is_clang:  # Otherwise host code would be cached under the riscv64 key.
        with pytest.raises(ToolchainError, match="gcc cannot compile for riscv64"):
            cc.compile_c("int x;", "riscv64")


@pytest.mark.parametrize("setting", ["no-such-compiler -O2", "'unbalanced"])
def test_a_compiler_that_does_not_exist(setting, monkeypatch):
    monkeypatch.setenv("UOPC_CC", setting)
    with pytest.raises(ToolchainError, match=r"UOPC_CC names .*, which is not a program that can be run"):
        cc.find_compiler()


def test_a_failing_compiler_names_the_graph_and_the_kernel_every_time(tmp_path, monkeypatch):
    compiler = tmp_path / "a broken cc"
    compiler.write_text("#!/bin/sh\necho out of cheese >&2\nexit 3\n")
    compiler.chmod(0o700)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("UOPC_CC", "./a broken cc")
    torch.compiler.reset()
    compiled = torch.compile(compute_sigmoid, backend="uopc")
    message = r"kernel uopc_sigmoid of inference graph \d+: .* a broken cc failed with status 3:\s+out of cheese"
    for _ in range(2):
        with pytest.raises(RuntimeError, match=message):
            compiled(torch.randn(67))


def test_a_failure_in_the_backward_is_raised_too(monkeypatch):
    torch.compiler.reset()
    result = torch.compile(compute_sigmoid, backend="uopc")(torch.randn(67, requires_grad=True)).sum()
    with monkeypatch.context() as patch, pytest.raises(uopc.CompileError, match=r"kernel \w+ of backward graph \d+"):
        patch.setenv("UOPC_CC", "false")
        result.backward(retain_graph=True)
    result.backward()
