"""Wraps the CUDA driver API or the HIP runtime API for one device."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator, Sequence
from ctypes import byref, c_char_p, c_int, c_int64, c_void_p
from typing import Any, NamedTuple

import torch

from uopc.codegen.toolchain.hiprtc import load_rocm_library

from ...compat.gpu import empty_strided_gpu, get_current_gpu, get_raw_gpu_stream

Allocator = Callable[[Sequence[int], Sequence[int], torch.dtype], torch.Tensor]
NON_BLOCKING = 1  # A stream that does not wait for the default one.
MAX_DYNAMIC_SHARED_BYTES = 8  # CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES.


class ApiNames(NamedTuple):
    launch: str
    get_current: str
    set_current: str
    load_module: str
    get_function: str
    create_stream: str


API_NAMES = {
    "cuda": ApiNames(
        *("cuLaunchKernel", "cuCtxGetCurrent", "cuCtxSetCurrent"),
        *("cuModuleLoadData", "cuModuleGetFunction", "cuStreamCreate"),
    ),
    "hip": ApiNames(
        *("hipModuleLaunchKernel", "hipGetDevice", "hipSetDevice"),
        *("hipModuleLoadData", "hipModuleGetFunction", "hipStreamCreateWithFlags"),
    ),
}


@functools.cache
def get_driver(vendor: str, index: int) -> Driver:
    def allocate_tensor(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        if get_current_gpu() == index:
            return empty_strided_gpu(shape, strides, dtype)  # type: ignore[no-any-return]
        return torch.empty_strided(shape, strides, dtype=dtype, device=torch.device("cuda", index))

    torch.cuda.init()  # type: ignore[no-untyped-call]
    library = ctypes.CDLL("libcuda.so.1") if vendor == "cuda" else load_rocm_library("amdhip64")
    allocator = empty_strided_gpu if torch.cuda.device_count() == 1 else allocate_tensor
    return Driver(vendor, library, index, functools.partial(get_raw_gpu_stream, index), allocator)


class Driver:
    def __init__(
        self, vendor: str, library: ctypes.CDLL, index: int, stream: Callable[[], int], allocate: Allocator
    ) -> None:
        """Bind device `index`. `stream` returns its current stream, and `allocate` returns a tensor on it."""
        self.vendor, self.library, self.index, self.names = vendor, library, index, API_NAMES[vendor]
        # Modules are never unloaded: a queued launch, or a graph that the user captured, may still need one.
        self._modules: dict[bytes, c_void_p] = {}
        self.context = self._retain_primary_context() if vendor == "cuda" else index
        entries = [ctypes.cast(library[name], c_void_p).value or 0 for name in self.names[:3]]
        self.shim_struct = (c_int64 * 4)(*entries, self.context)
        self.stream, self.allocate = stream, allocate

    def load_function(self, binary: bytes, symbol: str, shared_bytes: int = 0) -> int:
        function = c_void_p()
        with self._activate_context():
            if binary not in self._modules:
                self._call_driver(self.names.load_module, byref(module := c_void_p()), binary)
                self._modules[binary] = module
            self._call_driver(self.names.get_function, byref(function), self._modules[binary], symbol.encode())
            if shared_bytes and self.vendor == "cuda":
                self._call_driver("cuFuncSetAttribute", function, MAX_DYNAMIC_SHARED_BYTES, shared_bytes)
        return function.value or 0

    def create_stream(self) -> int:
        with self._activate_context():
            self._call_driver(self.names.create_stream, byref(stream := c_void_p()), NON_BLOCKING)
        return stream.value or 0

    def create_error(self, status: int, operation: str) -> RuntimeError:
        message = c_char_p(b"unknown error")
        if self.vendor == "cuda":
            self.library.cuGetErrorString(status, byref(message))
        else:
            self.library.hipGetErrorString.restype = c_char_p
            message = c_char_p(self.library.hipGetErrorString(status))
        return RuntimeError(
            f"{self.vendor.upper()} error: {(message.value or b'').decode()} ({status}, in {operation})"
        )

    def _retain_primary_context(self) -> int:
        """Return the device's primary context, which PyTorch also uses."""
        device, context = c_int(), c_void_p()
        self._call_driver("cuInit", 0)
        self._call_driver("cuDeviceGet", byref(device), self.index)
        self._call_driver("cuDevicePrimaryCtxRetain", byref(context), device)
        return context.value or 0

    @contextlib.contextmanager
    def _activate_context(self) -> Iterator[None]:
        self._call_driver(self.names.get_current, byref(previous := c_int64()))
        self._call_driver(self.names.set_current, c_int64(self.context))
        try:
            yield
        finally:
            self._call_driver(self.names.set_current, previous)

    def _call_driver(self, name: str, *arguments: Any) -> None:
        if status := self.library[name](*arguments):
            raise self.create_error(status, name)
