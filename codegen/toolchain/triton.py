"""Compiles Triton source to cubins. It needs no GPU, and launching a kernel does not involve Triton's runtime."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import linecache
import marshal
from collections.abc import Callable
from typing import Any

from . import ToolchainError, cache

# No contraction and no flushing of subnormals, as in eager. `debug` keeps the checks of indices; integers may wrap.
OPTIONS = {"enable_fp_fusion": False, "enable_reflect_ftz": False, "debug": True, "sanitize_overflow": False}
SCRATCH_ARGUMENTS = 2  # Pointers that Triton adds to every kernel, for features that uopc does not use.


@functools.cache
def is_installed() -> bool:
    spec = importlib.util.find_spec("triton")
    return spec is not None and spec.origin is not None  # A namespace package of that name is not Triton.


def import_triton_module(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise ToolchainError(f"the Triton renderer needs Triton; run `pip install '.[triton]'`: {error}") from error


def run_source(source: str, wrap: Callable[[Any], Any]) -> dict[str, Any]:
    """Execute `source` and return its globals, with `wrap` replacing `triton.jit`, which reads the environment."""
    import_triton_module("triton")
    path = f"<uopc {cache.compute_digest(source)[:16]}>"
    linecache.cache[path] = len(source), None, source.splitlines(keepends=True), path  # Triton inspects the source.
    namespace: dict[str, Any] = {"__name__": "uopc_kernel"}
    exec(compile(source, path, "exec"), namespace)
    namespace |= {name: wrap(value.fn) for name, value in namespace.items() if hasattr(value, "warmup")}
    return namespace


def compile_triton(source: str, capability: int, shared_bytes: int) -> bytes:
    """Return each function's cubin and shared memory size, serialized. No size exceeds `shared_bytes`."""
    triton = import_triton_module("triton")

    def build_binaries() -> bytes:
        namespace = run_source(source, triton.JITFunction)
        target = import_triton_module("triton.backends.compiler").GPUTarget("cuda", capability, 32)
        pointer_indices = [
            index for index, type_name in enumerate(namespace["SIGNATURE"].values()) if type_name.startswith("*")
        ]
        alignment_attributes = {(index,): [["tt.divisibility", namespace["ALIGNMENT"]]] for index in pointer_indices}
        entries = {}
        for symbol, options in namespace["LAUNCHES"].items():
            function = triton.compiler.ASTSource(namespace[symbol], namespace["SIGNATURE"], attrs=alignment_attributes)
            for stage_count in range(options["num_stages"], 0, -1):  # Each stage buffers the tiles.
                try:
                    kernel = triton.compile(function, target, {**OPTIONS, **options, "num_stages": stage_count})
                except (triton.TritonError, RuntimeError) as error:
                    raise ToolchainError(f"Triton {triton.__version__} failed on {symbol}: {error}") from error
                if kernel.metadata.shared <= shared_bytes:
                    break
            else:
                raise ToolchainError(
                    f"{symbol} needs {kernel.metadata.shared} bytes of shared memory, and the limit is {shared_bytes}"
                )
            entries[symbol] = kernel.asm["cubin"], kernel.metadata.shared
        return marshal.dumps(entries)

    return cache.get_or_build(
        cache.compute_digest("triton", triton.__version__, OPTIONS, capability, shared_bytes, source), build_binaries
    )


def get_entry_point(binary: bytes, symbol: str) -> tuple[bytes, int]:
    cubin, shared_bytes = marshal.loads(binary)[symbol]
    return cubin, shared_bytes
