"""Compiles CUDA with NVRTC, which PyTorch's CUDA builds bundle. It needs no GPU, no headers and no nvcc."""

from __future__ import annotations

import functools
from collections.abc import Collection
from typing import Any

from . import ToolchainError, cache

# No fast math, and no contraction: a fused multiply-add is emitted only where the IR has one.
FLAGS = ("--fmad=false", "--std=c++17", "--disable-warnings")
_TEGRA = {53, 62, 72, 87, 88, 101, 110}  # These embedded GPUs have no binary compatibility with other versions.


@functools.cache
def _load_nvrtc() -> tuple[Any, list[int]]:
    try:
        from cuda.bindings import nvrtc  # type: ignore[import-untyped, import-not-found, unused-ignore]

        return nvrtc, _unwrap_result(nvrtc.nvrtcVersion())
    except (ImportError, RuntimeError) as error:
        raise ToolchainError(
            f"NVRTC could not be loaded; run `pip install '.[cuda]'` in the checkout: {error}"
        ) from error


def _unwrap_result(result: tuple[Any, ...]) -> list[Any]:
    status, *values = result
    if status:
        raise ToolchainError(f"NVRTC failed with {status.name}")
    return values


def select_architecture(architecture: str, supported: Collection[int]) -> str:
    """Return the `supported` target to compile for in place of `architecture`.

    A cubin also runs on later minor versions. Otherwise, the driver compiles the PTX of any older GPU.
    """
    capability = int(architecture.removeprefix("sm_"))
    if capability in supported:
        return architecture
    older = [candidate for candidate in supported if candidate < capability and candidate not in _TEGRA]
    if not older:
        raise ToolchainError(
            f"this NVRTC compiles for sm_{min(supported)} and later, not {architecture}; "
            "install a PyTorch and `cuda-bindings` that were built for an older CUDA"
        )
    is_compatible = max(older) // 10 == capability // 10 and capability not in _TEGRA
    return f"{'sm' if is_compatible else 'compute'}_{max(older)}"


def compile_cuda(source: str, architecture: str) -> bytes:
    """Compile `source` and return a cubin, or null-terminated PTX. The driver loads either."""
    nvrtc, version = _load_nvrtc()
    nearest = select_architecture(architecture, *_unwrap_result(nvrtc.nvrtcGetSupportedArchs()))
    output_format = "CUBIN" if nearest.startswith("sm_") else "PTX"
    options = [option.encode() for option in (*FLAGS, f"--gpu-architecture={nearest}")]

    def build_binary() -> bytes:
        (program,) = _unwrap_result(nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], []))
        try:
            if (status := nvrtc.nvrtcCompileProgram(program, len(options), options)[0]) != 0:
                log = bytearray(*_unwrap_result(nvrtc.nvrtcGetProgramLogSize(program)))
                _unwrap_result(nvrtc.nvrtcGetProgramLog(program, log))
                raise ToolchainError(f"NVRTC failed with {status.name}:\n{log[:-1][:4000].decode(errors='replace')}")
            code = bytearray(*_unwrap_result(getattr(nvrtc, f"nvrtcGet{output_format}Size")(program)))
            _unwrap_result(getattr(nvrtc, f"nvrtcGet{output_format}")(program, code))
            return bytes(code)
        finally:
            nvrtc.nvrtcDestroyProgram(program)

    return cache.get_or_build(cache.compute_digest("cubin", version, options, source), build_binary)
