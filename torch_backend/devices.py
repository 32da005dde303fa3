"""Reads the global settings, and selects the target and the runtime of each device."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping

import torch

from uopc.codegen.machine import CacheSizes
from uopc.codegen.targets.base import Target
from uopc.codegen.targets.cpu import INSTRUCTION_SETS, CpuTarget
from uopc.codegen.targets.cuda import AMPERE_CAPABILITY, CudaTarget
from uopc.codegen.targets.gpu import GpuTarget
from uopc.codegen.targets.hip import HipTarget
from uopc.codegen.targets.triton import CudaWithAttention, InterpretedTarget, TritonTarget
from uopc.codegen.toolchain import triton
from uopc.codegen.toolchain.host import get_cache_sizes, get_cpu_features, get_host_isa
from uopc.lowering.settings import Settings

from .options import Options
from .runtime.base import Runtime
from .runtime.cpu import CpuRuntime, load_driver
from .runtime.gpu.driver import get_driver
from .runtime.gpu.launcher import GpuRuntime
from .runtime.gpu.triton_interpreter import get_interpreter

DEFAULT_ARCHITECTURES = {"cuda": "sm_90", "hip": "gfx942", "triton": "sm_90"}


def read_settings(devices: Iterable[torch.device], options: Options) -> Settings:
    """Return the current settings for a graph whose tensors are on `devices`."""
    targets = {device: get_device_target(device, options) for device in sorted(devices, key=str)}
    return read_settings_with_targets({device: target for device, target in targets.items() if target is not None})


def read_settings_with_targets(targets: Mapping[torch.device, Target]) -> Settings:
    """Return the current settings with explicit `targets`, which may describe another machine."""
    return Settings(
        targets=targets,
        cpu_capability=torch.backends.cpu.get_cpu_capability(),
        default_dtype=torch.get_default_dtype(),
        is_deterministic=torch.are_deterministic_algorithms_enabled(),
    )


def read_runtime_flags() -> tuple[object, ...]:
    """Return the torch flags behind `read_settings` that can change between calls, as the key of a per-call cache."""
    return (
        torch.get_num_threads(),
        torch.get_default_dtype(),
        torch.are_deterministic_algorithms_enabled(),
        torch.backends.cuda.matmul.fp32_precision,
    )


def get_device_target(device: torch.device, options: Options) -> Target | None:
    """Return the target of `device`, or None if all its operators fall back to ATen."""
    if device.type == "cpu" and options.renderer == "triton" and os.environ.get("TRITON_INTERPRET") == "1":
        return _build_triton_target(InterpretedTarget, DEFAULT_ARCHITECTURES["triton"])
    if device.type == "cpu":
        return _build_host_target(options)
    if device.type == "cuda" and torch.cuda.is_available():
        properties = torch.cuda.get_device_properties(device)
        if torch.version.hip:
            return _build_gpu_target("hip", properties.gcnArchName.partition(":")[0], options)
        return _build_gpu_target("cuda", f"sm_{properties.major}{properties.minor}", options)
    return None


def parse_target_name(name: str, options: Options) -> Target:
    """Return the target for a `name` such as "cpu:avx2". The machine that it describes need not be present."""
    kind, _, architecture = name.partition(":")
    if kind == "cpu":
        if architecture in ("", get_host_isa()):
            return _build_host_target(options)
        return CpuTarget(_validate_isa(architecture), torch.get_num_threads(), winograd=options.winograd)
    if kind in DEFAULT_ARCHITECTURES:
        return _build_gpu_target(kind, architecture or DEFAULT_ARCHITECTURES[kind], options)
    raise ValueError(f"uopc has no target {name!r}; try 'cpu', 'cpu:avx2', 'cuda:sm_90', 'hip:gfx942' or 'triton'")


def create_runtime(target: Target, device: torch.device) -> Runtime:
    if isinstance(target, InterpretedTarget):
        return GpuRuntime(target, get_interpreter())
    if isinstance(target, GpuTarget):
        return GpuRuntime(target, get_driver(target.vendor, device.index))
    return CpuRuntime()


def load_cpu_driver(targets: Iterable[Target]) -> None:
    """Load the CPU's driver if one of `targets` uses it. With an empty cache, that takes as long as a few kernels."""
    if any(isinstance(target, CpuTarget) for target in targets):
        load_driver()


def _build_host_target(options: Options) -> CpuTarget:
    return CpuTarget(
        get_host_isa(),
        torch.get_num_threads(),
        "amx_bf16" in get_cpu_features(),
        CacheSizes(*get_cache_sizes()[:3]),
        winograd=options.winograd,
    )


def _build_gpu_target(vendor: str, architecture: str, options: Options) -> GpuTarget:
    if vendor == "hip" and options.renderer == "triton":
        raise ValueError("renderer='triton' is only for NVIDIA's GPUs; on an AMD GPU, omit the option 'renderer'")
    if "triton" in (vendor, options.renderer):
        return _build_triton_target(TritonTarget, architecture)
    deterministic = torch.are_deterministic_algorithms_enabled()
    if vendor == "hip":
        return HipTarget(architecture, deterministic)
    target = CudaTarget(architecture, deterministic)
    fuses_attention = options.renderer == "auto" and target.capability >= AMPERE_CAPABILITY and triton.is_installed()
    return CudaWithAttention(architecture, deterministic) if fuses_attention else target


def _build_triton_target(target_class: type[TritonTarget], architecture: str) -> TritonTarget:
    allows_tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
    return target_class(architecture, torch.are_deterministic_algorithms_enabled(), allows_tf32)


def _validate_isa(isa: str) -> str:
    if isa not in INSTRUCTION_SETS:
        raise ValueError(f"uopc has no instruction set {isa!r}; the instruction sets are {', '.join(INSTRUCTION_SETS)}")
    return isa
