"""Detects the host CPU's instruction sets and cache sizes."""

from __future__ import annotations

import functools
import os
import sys
from pathlib import Path

from . import ToolchainError

# Everything that -march=x86-64-v3 lets the compiler emit. Linux calls SSE3 `pni` and LZCNT `abm`.
_X86_64_V2 = {"pni", "ssse3", "sse4_1", "sse4_2", "popcnt", "cx16", "lahf_lm"}
_AVX2 = _X86_64_V2 | {"avx", "avx2", "fma", "f16c", "bmi1", "bmi2", "abm", "movbe", "xsave"}
_AVX512 = _AVX2 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}
_ARMV8_2 = {"asimd", "crc32", "atomics", "asimdrdm"}
FEATURES: dict[str, set[str]] = {  # The /proc/cpuinfo flags that each instruction set requires. Supersets come first.
    "avx512bf16": _AVX512 | {"avx512_vnni", "avx512_bf16"},
    "avx512vnni": _AVX512 | {"avx512_vnni"},
    "avx512": _AVX512,
    "avxvnni": _AVX2 | {"avx_vnni"},
    "avx2": _AVX2,
    "neonbf16": _ARMV8_2 | {"asimddp", "bf16"},
    "neondot": _ARMV8_2 | {"asimddp"},
    "neon": {"asimd"},
}


def rank_isas(is_intel: bool) -> list[str]:
    """Return all instruction sets in order of preference. Exported libraries store the same order."""
    isas = list(FEATURES)
    if is_intel:  # Intel's bfloat16 dot product is reported to have half the throughput of float32 FMA.
        isas.remove("avx512bf16")
        isas.insert(isas.index("avx512") + 1, "avx512bf16")
    return isas


@functools.cache
def _read_cpuinfo(*keys: str) -> frozenset[str]:
    """Return the words of the first line of /proc/cpuinfo that starts with one of `keys`."""
    with Path("/proc/cpuinfo").open() as cpuinfo:
        return frozenset(next((line for line in cpuinfo if line.startswith(keys)), "").split())


def get_cpu_features() -> frozenset[str]:
    return _read_cpuinfo("flags", "Features")


@functools.cache
def get_cache_sizes() -> tuple[int, ...]:
    """Return the sizes of the data caches, from L1 outwards. The tuple is empty if sysfs does not report them."""
    size_paths = sorted(Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size"))
    data_paths = (path for path in size_paths if path.with_name("type").read_text().strip() != "Instruction")
    return tuple(int(path.read_text().strip().removesuffix("K")) << 10 for path in data_paths)


@functools.cache
def list_host_isas() -> tuple[str, ...]:
    """Return the instruction sets that the host supports, in order of preference."""
    if sys.platform != "linux":
        raise ToolchainError(f"uopc runs on Linux, and this is {sys.platform}")
    ranked = rank_isas(is_intel="GenuineIntel" in _read_cpuinfo("vendor_id"))
    if supported := tuple(isa for isa in ranked if FEATURES[isa] <= get_cpu_features()):
        return supported
    raise ToolchainError("uopc needs an x86-64 processor with AVX2 (x86-64-v3), or a 64-bit Arm processor")


def get_host_isa() -> str:
    """Return the instruction set that kernels are compiled for: `UOPC_ISA`, or else the preferred one."""
    isa = os.environ.get("UOPC_ISA") or list_host_isas()[0]
    if isa not in list_host_isas():
        raise ToolchainError(f"UOPC_ISA names {isa!r}, but this processor runs only {', '.join(list_host_isas())}")
    return isa
