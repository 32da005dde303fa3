"""Run an export as its users do: from a C program, on Arm under qemu, and in a Python that has only NumPy."""

import io
import json
import math
import os
import pickle
import platform
import struct
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from uopc.codegen.toolchain import cc
from uopc.exporting.files.model import DTYPES, MAX_DIMENSIONS

Calls = Sequence[Sequence[Tensor]]
TENSOR_HEADER = struct.Struct(f"Qii{MAX_DIMENSIONS}q")
# With Debian's qemu-user and libc6-arm64-cross.
QEMU = ("qemu-aarch64", "-L", "/usr/aarch64-linux-gnu")
# `start` is an expression for the function to call. Times are reported with and without the runtime's import.
STARTUP_SCRIPT = """
import pickle, sys, time
import numpy
calls = pickle.load(open(sys.argv[2], "rb"))
times = [time.perf_counter()]
{imports}
times.append(time.perf_counter())
run = {start}
results = [run(*calls[0])]
print(f"with_import: {{time.perf_counter() - times[0]}}\\nfirst: {{time.perf_counter() - times[1]}}")
print(*(line for line in open("/proc/self/status") if line.startswith(("VmRSS", "RssAnon"))), sep="", end="")
pickle.dump(results + [run(*call) for call in calls[1:]], open(sys.argv[3], "wb"))
"""


def run_from_c(directory: Path, calls: Calls, seconds: float = 0, emulated: str = "max") -> tuple[list[Tensor], dict]:
    """Return the outputs of all `calls`, and the measurements that run.c prints. `emulated` is qemu's CPU model."""
    directory, architecture = (
        directory.absolute(),
        json.loads((directory / "manifest.json").read_text())["architecture"],
    )
    is_foreign = architecture != platform.machine()
    with tempfile.TemporaryDirectory() as name:
        work_directory = Path(name)
        compiler = (
            (cc.find_bundled_zig(), "cc", f"--target={architecture}-linux-gnu", "-rtlib=none") if is_foreign else ["cc"]
        )
        build = [
            *compiler,
            "-O2",
            "-w",
            Path(__file__).with_name("run.c"),
            "-I",
            directory,
            "-L",
            directory,
            "-lmodel",
            "-o",
            "run",
        ]
        environment = {**os.environ, "ZIG_GLOBAL_CACHE_DIR": name, "ZIG_LOCAL_CACHE_DIR": name}
        subprocess.run(build, cwd=work_directory, env=environment, check=True)
        (work_directory / "calls").write_bytes(b"".join(_pack_tensor(x) for call in calls for x in call))
        command = [
            *((*QEMU, "-cpu", emulated) if is_foreign else ()),
            "./run",
            directory,
            "calls",
            "results",
            str(seconds),
        ]
        measurements = _run_and_parse(command, work_directory, LD_LIBRARY_PATH=str(directory))
        return list(_unpack_tensors(io.BytesIO((work_directory / "results").read_bytes()))), measurements


def run_from_numpy(directory: Path, calls: Calls) -> tuple[list, dict]:
    with tempfile.TemporaryDirectory() as numpy_directory:
        for package in Path(np.__file__).parents[1].glob("numpy*"):
            Path(numpy_directory, package.name).symlink_to(package)
        imports = "sys.path.append(sys.argv[1]); import model"
        return run_from_python(directory, calls, imports, "model.load()", "-S", "-B", PYTHONPATH=numpy_directory)


def run_from_python(
    path: Path, calls: Calls, imports: str, start: str, *flags: str, **variables: str
) -> tuple[list, dict]:
    with tempfile.TemporaryDirectory() as name:
        work_directory, script = Path(name), STARTUP_SCRIPT.format(imports=imports, start=start)
        (work_directory / "calls").write_bytes(pickle.dumps([[x.numpy() for x in call] for call in calls]))
        measurements = _run_and_parse(
            [sys.executable, *flags, "-c", script, path.absolute(), "calls", "results"], work_directory, **variables
        )
        return pickle.loads((work_directory / "results").read_bytes()), measurements


def _run_and_parse(command: list, directory: Path, **variables: str) -> dict[str, float]:
    process = subprocess.run(
        command, cwd=directory, env={**os.environ, **variables}, capture_output=True, text=True, check=False
    )
    if process.returncode:
        raise RuntimeError(f"{command[0]} exited with status {process.returncode}: {process.stderr[-2000:]}")
    return {line.split(":")[0]: float(line.split()[1]) for line in process.stdout.splitlines()}


def _pack_tensor(x: Tensor) -> bytes:
    shape = (*x.shape, *[0] * (MAX_DIMENSIONS - x.ndim))
    data = x.contiguous().view(-1).view(torch.uint8).numpy().tobytes()
    return TENSOR_HEADER.pack(0, DTYPES.index(str(x.dtype).removeprefix("torch.")), x.ndim, *shape) + data


def _unpack_tensors(file: io.BytesIO) -> Iterator[Tensor]:
    while header := file.read(TENSOR_HEADER.size):
        _, dtype_index, ndim, *shape = TENSOR_HEADER.unpack(header)
        dtype = getattr(torch, DTYPES[dtype_index])
        data = bytearray(file.read(math.prod(shape[:ndim]) * dtype.itemsize))
        yield torch.frombuffer(data, dtype=dtype).view(shape[:ndim])
