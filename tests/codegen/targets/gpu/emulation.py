"""Runs graphs of CPU tensors as GPU kernels: the real source, runtime and launcher, with a fake driver."""

import contextlib
import ctypes
import functools
import tempfile
from pathlib import Path
from unittest import mock

import torch

from uopc import devices
from uopc.codegen.targets.cuda import CudaTarget
from uopc.codegen.targets.hip import HipTarget
from uopc.codegen.toolchain import cache, cc
from uopc.compat.tensors import empty_strided_cpu
from uopc.runtime.gpu.driver import Driver

SOURCE_DIRECTORY = Path(__file__).parent
STREAM, DEVICE_INDEX = 0x5712EA, 3
# A misaligned vector access or an out-of-bounds index into shared memory traps, as it would on a GPU.
SANITIZERS = "alignment,bounds,signed-integer-overflow"
_library_directory = tempfile.TemporaryDirectory(prefix="uopc-emulation-")


def build_shared_library(command, name, source):
    content = cache.get_or_build(
        cache.compute_digest(command, source), lambda: cc.run_tool(command, {name: source.encode()})
    )
    path = Path(_library_directory.name, cache.compute_digest(command, source) + ".so")
    if not path.exists():
        path.write_bytes(content)
    return str(path)


@functools.cache
def load_fake_driver():
    source = (SOURCE_DIRECTORY / "emulated_driver.c").read_text()
    return ctypes.CDLL(build_shared_library(["gcc", "-std=gnu11", "-O1", "-shared", "-fPIC"], "driver.c", source))


def get_driver_variable(name):
    return ctypes.c_int64.in_dll(load_fake_driver(), name)


def allocate_poisoned(shape, strides, dtype):
    """Return a tensor filled with 0xFF bytes, so that uninitialized floats read as NaN."""
    tensor = empty_strided_cpu(shape, strides, dtype)
    tensor.untyped_storage().fill_(255)
    return tensor


@functools.cache
def create_emulated_driver(vendor, index=None):
    return Driver(vendor, load_fake_driver(), DEVICE_INDEX, lambda: STREAM, allocate_poisoned)


def compile_for_cpu(target, program):
    command = ["g++", "-O0", "-w", "-shared", "-fPIC", "-ffp-contract=off", "-fno-exceptions", "-nostdlib"]
    command += [f"-fsanitize={SANITIZERS}", "-fsanitize-undefined-trap-on-error"]
    path = build_shared_library(
        [*command, "-Wl,--no-as-needed", "-lm", "-lgcc_s"], "kernel.cc", _read_device_header() + program.source
    )
    return bytes([len(program.parameters), target.warp_size]) + path.encode()


@functools.cache
def _read_device_header():
    return (SOURCE_DIRECTORY / "emulated_device.h").read_text()


@contextlib.contextmanager
def emulate_gpu(target_name):
    """Compile graphs of CPU tensors for the GPU `target_name`. Yield a list that collects the compiled programs."""
    programs = []

    def compile_program(target, program):
        programs.append(program)
        return compile_for_cpu(target, program)

    def get_target(device, options):
        return devices.parse_target_name(target_name, options) if device == torch.device("cpu") else None

    with (
        mock.patch.object(devices, "get_device_target", get_target),
        mock.patch.object(devices, "get_driver", create_emulated_driver),
        mock.patch.object(CudaTarget, "compile", compile_program),
        mock.patch.object(HipTarget, "compile", compile_program),
    ):
        yield programs
