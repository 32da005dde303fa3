"""The launcher and the hiprtc bindings, against fakes that record their arguments."""

import ctypes
import re
from ctypes import c_int64

import pytest
import torch
import torch.nn.functional as F

from tests.codegen.targets.gpu import emulation
from tests.codegen.targets.gpu.emulation import DEVICE_INDEX, STREAM, emulate_gpu, get_driver_variable, load_fake_driver
from tests.support import Compiled, check
from uopc import devices
from uopc.codegen.toolchain import ToolchainError, hiprtc, nvrtc
from uopc.options import Options

CONTEXTS = {"cuda:sm_90": (1 << 40) + DEVICE_INDEX, "hip:gfx942": DEVICE_INDEX}
for_each_vendor = pytest.mark.parametrize("target", CONTEXTS)


class LaunchRecord(ctypes.Structure):
    _fields_ = (
        *((name, c_int64) for name in ("function", "blocks", "threads", "shared_bytes", "stream", "context")),
        ("arguments", c_int64 * 8),
    )


def record_launches(call):
    get_driver_variable("launch_count").value = 0
    result = call()
    records = (LaunchRecord * 64).in_dll(load_fake_driver(), "records")[: get_driver_variable("launch_count").value]
    return result, list(map(LaunchRecord.from_buffer_copy, records))


@for_each_vendor
def test_launch_passes_stream_context_and_arguments(target):
    x = torch.randn(3, 1000)
    with emulate_gpu(target) as programs:
        compiled = Compiled(lambda x: x + 1, dynamic=True)
        get_driver_variable("context").value = 1
        y, (launch,) = record_launches(lambda: compiled(x))
    assert (launch.stream, launch.context, launch.shared_bytes) == (STREAM, CONTEXTS[target], 0)
    assert get_driver_variable("context").value == 1
    assert launch.arguments[:2] in ([x.data_ptr(), y.data_ptr()], [y.data_ptr(), x.data_ptr()])
    assert sorted(launch.arguments[2:4]) == [3, 1000]
    assert f"KERNEL({launch.threads})" in programs[0].source


@for_each_vendor
def test_driver_error_is_raised(target):
    with emulate_gpu(target):
        compiled = Compiled(torch.neg)
        get_driver_variable("next_error").value = 2
        with pytest.raises(RuntimeError, match=rf"{target[:3].upper()}A? error: failed \(2, in the launch"):
            compiled(torch.ones(3))
        assert compiled(torch.ones(3)).tolist() == [-1] * 3


@for_each_vendor
@pytest.mark.parametrize("index", [5, -1, 1 << 40, -(1 << 62)])
def test_out_of_bounds_index_asserts_without_invalid_access(target, index):
    with emulate_gpu(target), pytest.raises(RuntimeError, match="device-side assert"):
        Compiled(F.embedding)(torch.tensor([1, index]), torch.randn(5, 8))


def test_misaligned_input_recompiles_once_and_repeats_no_launch():
    def increment_and_scale(total, x):
        total.add_(1)
        return x * 2

    storage = torch.randn(300_001)
    with emulate_gpu("cuda:sm_90") as programs:
        compiled = check(increment_and_scale, torch.zeros(5), storage[:-1])
        for _ in range(2):
            check(increment_and_scale, torch.zeros(5), storage[1:], compiled=compiled)
    assert [program.source.startswith("#define UOPC_UNALIGNED") for program in programs] == [False, False, True]


def test_indices_are_64_bit_only_for_large_sizes():
    def get_long_index_flags(row_count):
        get_driver_variable("record_only").value = 1
        try:
            compiled(torch.zeros(1, 8).expand(row_count, 8))
        finally:
            get_driver_variable("record_only").value = 0
        return [program.source.startswith("#define UOPC_LONG_INDICES") for program in programs]

    with emulate_gpu("cuda:sm_90") as programs:
        compiled = Compiled(lambda x: (x + torch.arange(len(x))[:, None]).amax(), dynamic=True)
        assert get_long_index_flags(100) == get_long_index_flags(1 << 24) == [False]
        assert get_long_index_flags(1 << 31) == [False, True]


def test_64_bit_indices_match_eager(monkeypatch):
    compile_for_cpu = emulation.compile_for_cpu
    monkeypatch.setattr(
        emulation, "compile_for_cpu", lambda t, p: compile_for_cpu(t, t.generalize_program(p, True, True))
    )
    with emulate_gpu("cuda:sm_90"):
        check(lambda x, ids: (x[ids].softmax(1), x.t() + 1), torch.randn(9, 64), torch.tensor([3, -1]), dynamic=True)


def test_only_the_matching_variant_is_launched():
    with emulate_gpu("cuda:sm_90") as programs:
        compiled = Compiled(lambda x: x.softmax(1), dynamic=True)
        launches = [record_launches(lambda n=n: compiled(torch.randn(5, n)))[1] for n in (64, 48, 4096, 67)]
    assert len(programs[0].launches) == 3
    functions = [launch.function for (launch,) in launches]
    assert functions[0] == functions[1]
    assert len(set(functions)) == 3


FAKE_HIPRTC_SOURCE = r"""
#include <stdio.h>
#include <string.h>
typedef struct { char source[64], options[256]; } Program;
static Program instance;
int live_count;
const char *hiprtcGetErrorString(int result) { return "HIPRTC_ERROR_COMPILATION"; }
int hiprtcVersion(int *major, int *minor) { return *major = 9, *minor = 0; }
int hiprtcCreateProgram(Program **program, const char *source, const char *name, int count, char **a, char **b) {
  instance = (Program){0}, strcpy(instance.source, source), *program = &instance, live_count++;
  return count || a || b;
}
int hiprtcCompileProgram(Program *program, int count, const char **options) {
  for (int i = 0; i < count; i++) strcat(strcat(program->options, " "), options[i]);
  return strstr(program->source, "bad") ? 6 : 0;
}
int hiprtcGetProgramLogSize(Program *program, size_t *size) { return *size = 8, program != &instance; }
int hiprtcGetProgramLog(Program *program, char *log) { return !memcpy(log, "line 1?", 8); }
int hiprtcGetCodeSize(Program *program, size_t *size) { return *size = sizeof instance, program != &instance; }
int hiprtcGetCode(Program *program, char *code) { return !memcpy(code, program, sizeof instance); }
int hiprtcDestroyProgram(Program **program) { return live_count--, *program != &instance; }
"""


def test_hiprtc_calls_follow_its_c_api(monkeypatch, tmp_path):
    library = ctypes.CDLL(emulation.build_shared_library(["gcc", "-shared", "-fPIC"], "hiprtc.c", FAKE_HIPRTC_SOURCE))
    monkeypatch.setenv("UOPC_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(hiprtc, "load_rocm_library", lambda name: library)
    monkeypatch.setattr(hiprtc, "_load_hiprtc", hiprtc._load_hiprtc.__wrapped__)
    code = hiprtc.compile_hip("good", "gfx90a")
    assert re.match(rb"good\0+ .*-ffp-contract=off.* --offload-arch=gfx90a\0", code)
    with pytest.raises(ToolchainError, match=r"HIPRTC_ERROR_COMPILATION\nline 1\?$"):
        hiprtc.compile_hip("bad", "gfx90a")
    assert ctypes.c_int.in_dll(library, "live_count").value == 0


def test_nvrtc_error_includes_compiler_log():
    with pytest.raises(ToolchainError, match=r"NVRTC_ERROR_COMPILATION:\n.*kernel\.cu\(1\)"):
        nvrtc.compile_cuda("not a kernel", "sm_90")


@pytest.mark.parametrize("name", ["cuda:sm_60", "cuda:90", "cuda:sm_90 -I/", "hip:sm_90", "hip:gfx803"])
def test_unknown_architecture_raises(name):
    with pytest.raises(ValueError, match="architecture"):
        devices.parse_target_name(name, Options())
