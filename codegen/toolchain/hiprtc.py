"""Compiles HIP with hiprtc, which PyTorch's ROCm builds bundle."""

from __future__ import annotations

import ctypes
import functools
import re
from pathlib import Path

from . import ToolchainError, cache

# No fast math, and no contraction: a fused multiply-add is emitted only where the IR has one.
FLAGS = ("-O3", "-std=c++17", "-ffp-contract=off", "-w")


def load_rocm_library(name: str) -> ctypes.CDLL:
    """Load the ROCm library `name`, preferring a mapped copy: PyTorch's must not be mixed with the system's."""
    mapping = re.search(rf"(/.*/lib{name}\.so[.0-9]*)$", Path("/proc/self/maps").read_text(), re.MULTILINE)
    try:
        return ctypes.CDLL(mapping[1] if mapping else f"lib{name}.so")
    except OSError as error:
        raise ToolchainError(f"lib{name} could not be loaded; HIP needs a ROCm build of PyTorch: {error}") from None


@functools.cache
def _load_hiprtc() -> ctypes.CDLL:
    library = load_rocm_library("hiprtc")
    library.hiprtcGetErrorString.restype = ctypes.c_char_p
    return library


def _check_status(status: int, log: str = "") -> None:
    if status:
        raise ToolchainError(
            f"hiprtc failed with {_load_hiprtc().hiprtcGetErrorString(status).decode()}\n{log}".strip()
        )


def _get_program_output(program: ctypes.c_void_p, output_name: str) -> bytes:
    size = ctypes.c_size_t()
    _check_status(_load_hiprtc()[f"hiprtcGet{output_name}Size"](program, ctypes.byref(size)))
    content = ctypes.create_string_buffer(size.value + 1)
    _check_status(_load_hiprtc()[f"hiprtcGet{output_name}"](program, content))
    return content.raw[: size.value]


def compile_hip(source: str, architecture: str) -> bytes:
    """Compile `source` and return the code object."""
    hiprtc, major, minor = _load_hiprtc(), ctypes.c_int(), ctypes.c_int()
    _check_status(hiprtc.hiprtcVersion(ctypes.byref(major), ctypes.byref(minor)))
    options = [option.encode() for option in (*FLAGS, f"--offload-arch={architecture}")]

    def build_code_object() -> bytes:
        program = ctypes.c_void_p()
        _check_status(hiprtc.hiprtcCreateProgram(ctypes.byref(program), source.encode(), b"kernel.hip", 0, None, None))
        try:
            if status := hiprtc.hiprtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options)):
                _check_status(
                    status, _get_program_output(program, "ProgramLog")[:4000].rstrip(b"\0").decode(errors="replace")
                )
            return _get_program_output(program, "Code")
        finally:
            hiprtc.hiprtcDestroyProgram(ctypes.byref(program))

    return cache.get_or_build(
        cache.compute_digest("code object", major.value, minor.value, options, source), build_code_object
    )
