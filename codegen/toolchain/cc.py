"""Compiles and links C: with `UOPC_CC`, else the clang in the `ziglang` wheel, else the system's clang or gcc."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import hashlib
import importlib.util
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from . import ToolchainError, cache

# No fast math, and no contraction: a fused multiply-add is emitted only where the IR has one.
FLAGS = ("-O2", "-fPIC", "-fwrapv", "-fno-strict-aliasing", "-ffp-contract=off", "-fno-math-errno", "-w")
FREESTANDING = ("-fno-stack-protector", "-fno-asynchronous-unwind-tables")
OLDEST_GLIBC = "2.28"  # From 2018. PyTorch's wheels require the same version.
_MFD_CLOEXEC = 1
_CLANG_FLAGS = ("-fno-vectorize", "-fno-unroll-loops")  # The schedule has already vectorized and unrolled.


class Compiler(NamedTuple):
    command: tuple[str, ...]
    linker: tuple[str, ...]
    is_clang: bool
    flags: tuple[str, ...]
    identity: str  # Changes when the compiler does.


def find_compiler() -> Compiler:
    return _find_compiler(os.environ.get("UOPC_CC", "").strip(), os.environ.get("PATH", ""))


def get_compiler_key() -> str:
    """Return the compiler's part of a cache key. It is empty unless `UOPC_CC` is set, so a hit needs no compiler."""
    return find_compiler().identity if os.environ.get("UOPC_CC", "").strip() else ""


def find_bundled_zig() -> str | None:
    wheel = importlib.util.find_spec("ziglang")
    return str(Path(wheel.origin).with_name("zig")) if wheel and wheel.origin else None


@functools.cache
def _find_compiler(setting: str, search_path: str) -> Compiler:
    if not setting and (zig := find_bundled_zig()):
        # Older compilers lack some vector built-ins, and must rebuild vectors from lanes. This one need not.
        return Compiler(
            (zig, "clang"), (zig, "ld.lld", "-shared"), True, ("-fno-slp-vectorize",), _compute_identity(zig)
        )
    candidates = [[setting]] if setting else [["clang"], ["gcc"]]
    with contextlib.suppress(ValueError):  # The setting is a path, which may hold spaces, or else a command line.
        candidates += [shlex.split(setting)] if setting else []
    for program, *arguments in candidates:
        if path := shutil.which(program, path=search_path):
            command = (os.path.abspath(path), *arguments)
            is_clang = "clang" in " ".join((Path(path).resolve().name, *arguments))
            flags = () if is_clang else ("-fno-trapping-math",)  # Clang's default. It changes no value.
            return Compiler(command, (*command, "-shared", "-nostdlib"), is_clang, flags, _compute_identity(*command))
    if setting:
        raise ToolchainError(f"UOPC_CC names {setting!r}, which is not a program that can be run")
    raise ToolchainError("no C compiler was found: run `pip install ziglang`, or install clang or gcc")


def _compute_identity(*command: str) -> str:
    status = os.stat(command[0])
    return cache.compute_digest(command, status.st_size, status.st_mtime_ns)


def get_hosted_command(architecture: str) -> list[str]:
    """Return the command that compiles and links against the C library. Only Zig has it for other architectures."""
    compiler = find_compiler()
    if compiler.command[0] == find_bundled_zig():
        return [compiler.command[0], "cc", f"--target={architecture}-linux-gnu.{OLDEST_GLIBC}", "-rtlib=none"]
    if architecture != platform.machine():
        raise ToolchainError(f"a library for {architecture} needs the ziglang package's compiler, and UOPC_CC unset")
    return list(compiler.command)


def compile_c(source: str, architecture: str = platform.machine(), flags: Sequence[str] = ()) -> bytes:
    """Compile `source` and return the object file."""

    def build_object() -> bytes:
        compiler = find_compiler()
        options = [*FLAGS, *FREESTANDING, *compiler.flags, *flags]
        if compiler.is_clang:
            options += (*_CLANG_FLAGS, f"--target={architecture}-linux-gnu")
        elif architecture != platform.machine() and not get_compiler_key():
            raise ToolchainError(f"gcc cannot compile for {architecture}: run `pip install ziglang`, or install clang")
        return run_tool([*compiler.command, *options, "-c"], {"kernel.c": source.encode()})

    key = cache.compute_digest(
        "object", get_compiler_key(), architecture, FLAGS, FREESTANDING, _CLANG_FLAGS, [*flags], source
    )
    return cache.get_or_build(key, build_object)


def link_objects(objects: Sequence[bytes]) -> bytes:
    """Link `objects` and return the shared library."""
    key = cache.compute_digest("library", get_compiler_key(), [hashlib.sha256(content).digest() for content in objects])
    return cache.get_or_build(
        key, lambda: run_tool(find_compiler().linker, {f"{index}.o": content for index, content in enumerate(objects)})
    )


def load_library(content: bytes, hold_gil: bool = False) -> ctypes.CDLL:
    """Load the library `content` from memory, so that the verified bytes run and no directory need be writable."""
    # dlopen identifies a library by its path and descriptors are reused, so the path encodes the content's digest.
    encoded_digest = "".join("./" if byte & 1 else "/" for byte in hashlib.sha512(content).digest())
    # Python has no `os.memfd_create` where it was built against an old C library, as conda's is.
    if (descriptor := ctypes.CDLL(None, use_errno=True).memfd_create(b"uopc", _MFD_CLOEXEC)) < 0:
        raise ToolchainError(f"compiled code could not be loaded: {os.strerror(ctypes.get_errno())}")
    with open(descriptor, "wb") as file:
        file.write(content)
        file.flush()
        try:
            return (ctypes.PyDLL if hold_gil else ctypes.CDLL)(f"/proc/self/fd/{encoded_digest}{file.fileno()}")
        except OSError as error:
            raise ToolchainError(
                f"compiled code could not be loaded: {str(error).replace(encoded_digest, '')}"
            ) from None


def run_tool(
    command: Sequence[str],
    inputs: Mapping[str, bytes],
    includes: Mapping[str, bytes] | None = None,
    flags: Sequence[str] = (),
) -> bytes:
    """Run `command INPUTS FLAGS -o OUTPUT` in a temporary directory that also holds `includes`, and return OUTPUT."""
    # Every path is relative, because compilers interpret characters such as `%`, `@` and backslashes in paths.
    environment = {**os.environ, "TMPDIR": ".", "ZIG_GLOBAL_CACHE_DIR": "cache", "ZIG_LOCAL_CACHE_DIR": "cache"}
    with tempfile.TemporaryDirectory(prefix="uopc-") as directory:
        for name, content in {**inputs, **(includes or {})}.items():
            Path(directory, name).write_bytes(content)
        arguments = [*command, *inputs, *flags, "-o", "output"]
        process = subprocess.run(arguments, cwd=directory, env=environment, capture_output=True, check=False)
        if process.returncode:
            message = process.stderr.decode(errors="replace")[:4000]
            raise ToolchainError(f"{Path(command[0]).name} failed with status {process.returncode}:\n{message}")
        return Path(directory, "output").read_bytes()
