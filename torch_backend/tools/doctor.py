"""`uopc doctor`: check each requirement of uopc, and print a remedy for each failure."""

from __future__ import annotations

import functools
import importlib.util
import platform
import shlex
import subprocess
import textwrap
import uuid
from collections.abc import Callable, Iterator
from importlib import metadata
from typing import NamedTuple

import torch

from uopc.codegen.toolchain import ToolchainError, cache, cc
from uopc.codegen.toolchain.host import get_host_isa, list_host_isas

from .. import devices
from ..options import Options
from .checker import check
from .cli import describe_cache


class Probe(NamedTuple):
    subject: str
    run: Callable[[], str]  # Returns a description of the result, or raises.
    remedy: str


def main() -> int:
    failure_count = 0
    for subject, run, remedy in _list_probes():
        try:
            print(f"ok    {subject:16} {run()}", flush=True)
        except Exception as error:
            failure_count += 1
            cause = str(error).partition("Set TORCHDYNAMO_VERBOSE")[0].strip() or type(error).__name__
            advice = textwrap.indent(f"{cause}\nRemedy: {remedy}", " " * 23).lstrip()
            print(f"FAIL  {subject:16} {advice}", flush=True)
    print(f"\nFailed checks: {failure_count}." if failure_count else "\nuopc is ready.")
    return 1 if failure_count else 0


def _list_probes() -> Iterator[Probe]:
    yield Probe("versions", _check_versions, "install uopc again with pip, which registers the backend")
    yield Probe("processor", _check_processor, "unset UOPC_ISA; uopc needs Linux on x86-64 with AVX2, or on 64-bit Arm")
    compiler_remedy = "unset UOPC_CC and run `pip install ziglang`, or set UOPC_CC to a working clang or gcc"
    yield Probe("C compiler", _check_compiler, compiler_remedy)
    yield Probe("cache", _check_cache, "set UOPC_CACHE_DIR to a directory that only you can write to")
    remedy = "fix the failures above; if there are none, check that /proc is mounted and allows executable memory files"
    yield Probe("kernel on cpu", functools.partial(_check_kernel, "cpu", "auto"), remedy)
    yield Probe("GPU", _list_gpus, "update the GPU's driver, or install the build of PyTorch that matches it")
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        remedy = "put ROCm's libhiprtc on the library path" if torch.version.hip else "run `pip install cuda-bindings`"
        yield Probe(f"kernel on cuda:{index}", functools.partial(_check_kernel, f"cuda:{index}", "native"), remedy)
        if importlib.util.find_spec("triton"):
            remedy = "install the release of Triton that this PyTorch requires, and a C compiler for its launcher"
            yield Probe(f"Triton on cuda:{index}", functools.partial(_check_kernel, f"cuda:{index}", "triton"), remedy)


def _check_versions() -> str:
    if "uopc" not in torch.compiler.list_backends():
        raise LookupError("torch.compile does not find the backend 'uopc'")
    return f"uopc {metadata.version('uopc')}, torch {torch.__version__}, Python {platform.python_version()}"


def _check_processor() -> str:
    return f"{get_host_isa()} (it runs {', '.join(list_host_isas())}), {torch.get_num_threads()} threads"


def _check_compiler() -> str:
    command = cc.find_compiler().command
    version = subprocess.run([*command, "--version"], capture_output=True, text=True, check=True).stdout
    cc.run_tool([*command, "-c"], {"probe.c": b"int probe(void) { return 0; }\n"})  # Bypasses the cache.
    return f"{version.splitlines()[0]} ({shlex.join(command)})"


def _check_cache() -> str:
    key, content = cache.compute_digest("doctor"), uuid.uuid4().bytes
    cache.write_content(key, content)
    if cache.get_size_limit() and cache.read_content(key) != content:
        raise ToolchainError(f"cannot store entries in {cache.get_directory()}, so every process recompiles")
    return describe_cache()


def _list_gpus() -> str:
    if torch.cuda.is_available():
        return ", ".join(torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count()))
    is_gpu_build = torch.version.cuda or torch.version.hip
    return "none that PyTorch can use" if is_gpu_build else "none: this is a CPU build of PyTorch"


def _check_kernel(device: str, renderer: str) -> str:
    target = devices.get_device_target(torch.device(device), Options(renderer=renderer))
    x = torch.linspace(-3, 3, 64 * 67, device=device).view(64, 67)
    if target is None or not check(lambda x: (x * 2).softmax(-1), x, options={"renderer": renderer}).kernels:
        raise ToolchainError("no kernel was generated, so every operator falls back to ATen")
    return f"a softmax for {target.name} matches eager"
