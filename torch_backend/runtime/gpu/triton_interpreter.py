"""Runs Triton kernels on CPU tensors in Triton's interpreter, which replaces the GPU driver behind the launcher.

The source is what a GPU would get, so what the interpreter lacks is supplied here: libdevice, PTX, and bfloat16,
which it truncates and cannot multiply. Its reductions, which process one element at a time, are vectorized.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator
from ctypes import CFUNCTYPE, POINTER, c_int, c_int64, c_uint, c_void_p
from typing import Any

import numpy as np

from uopc.codegen.ir.arithmetic import Array, convert_dtype, evaluate_math_function
from uopc.codegen.ir.dtype import BFLOAT16, FLOAT32
from uopc.codegen.toolchain.triton import import_triton_module, run_source
from uopc.lowering.compat.patching import replace_attributes

from ...compat.forks import create_fork_safe_lock
from ...compat.tensors import empty_strided_cpu
from .driver import Driver

_LAUNCH = CFUNCTYPE(c_int, c_int64, *[c_uint] * 7, c_void_p, POINTER(POINTER(c_int64)), c_void_p)
_INTERPRETER_LOCK = create_fork_safe_lock()  # The interpreter patches Triton's modules while a kernel runs.
_INSTRUCTIONS: dict[str, Callable[..., Array]] = {
    "quick_exp2": np.exp2,
    "quick_log2": np.log2,
    "quick_inverse": np.reciprocal,
    "quick_tanh": np.tanh,
    "round_to_bf16": lambda x: convert_dtype(convert_dtype(x, FLOAT32, BFLOAT16), BFLOAT16, FLOAT32),
    "round_to_tf32": lambda x: np.where(np.isnan(x), x, ((x.view(np.int32) + 0x1000) & -0x2000).view(np.float32)),
}


@functools.cache
def get_interpreter() -> Driver:
    return _Interpreter()


class _Interpreter(Driver):
    def __init__(self) -> None:
        self.stream, self.allocate = lambda: 0, empty_strided_cpu
        self._kernels: list[tuple[Any, list[str]]] = []
        self._errors: list[BaseException] = []
        self._entries = _LAUNCH(self._launch), *[CFUNCTYPE(c_int, c_void_p)(lambda context: 0)] * 2
        self.shim_struct = (c_int64 * 4)(*(ctypes.cast(entry, c_void_p).value or 0 for entry in self._entries), 0)

    def load_function(self, binary: bytes, symbol: str, shared_bytes: int = 0) -> int:
        namespace = run_source(binary.decode(), import_triton_module("triton.runtime.interpreter").InterpretedFunction)
        namespace |= {name: _wrap_elementwise(function) for name, function in _INSTRUCTIONS.items()}
        namespace |= {
            "libdevice": _Libdevice(),
            "range": lambda count: range(_convert_to_tensor(count).handle.data.item()),
        }
        with _INTERPRETER_LOCK:
            self._kernels.append((namespace[symbol], list(namespace["SIGNATURE"].values())))
            return len(self._kernels)

    def create_error(self, status: int, operation: str) -> RuntimeError:
        cause = self._errors.pop()
        if not isinstance(cause, Exception):
            raise cause
        error = RuntimeError(f"Triton's interpreter stopped: {cause}")
        error.__cause__ = cause
        return error

    def _launch(self, function: int, blocks: int, *rest: Any) -> int:
        kernel, type_names = self._kernels[function - 1]
        try:
            with _INTERPRETER_LOCK, _patch_interpreter(), np.errstate(all="ignore"):
                kernel[blocks,](
                    *(_create_argument(type_name, rest[-2][index][0]) for index, type_name in enumerate(type_names))
                )
        except BaseException as cause:  # An exception cannot propagate through the C launcher.
            self._errors.append(cause)
            return 1
        return 0


def _create_block(data: Array, dtype: Any, is_scalar: bool = False) -> Any:
    tl, handle = (
        import_triton_module("triton.language"),
        import_triton_module("triton.runtime.interpreter").TensorHandle(data, dtype),
    )
    return tl.tensor(handle, dtype if is_scalar else tl.block_type(dtype, list(data.shape)))


def _convert_to_tensor(value: Any) -> Any:
    return import_triton_module("triton.runtime.interpreter").interpreter_semantic.to_tensor(value)


def _create_argument(type_name: str, word: int) -> Any:
    dtype = import_triton_module("triton.language").str_to_ty(type_name, None)
    return _create_block(np.array([word], np.uint64 if dtype.is_ptr() else np.int64), dtype, is_scalar=True)


def _wrap_elementwise(function: Callable[..., Array]) -> Callable[..., Any]:
    def call_elementwise(*operands: Any) -> Any:
        blocks = list(map(_convert_to_tensor, operands))
        data = function(*(block.handle.data for block in blocks)).astype(blocks[0].handle.data.dtype)
        return _create_block(data, blocks[0].dtype, is_scalar=not any(block.type.is_block() for block in blocks))

    return call_elementwise


class _Libdevice:
    def __getattr__(self, name: str) -> Callable[..., Any]:
        return _wrap_elementwise(functools.partial(evaluate_math_function, name.removesuffix("_rn")))


def _apply_combiner(operation: Any, blocks: Any, earlier: list[Array], later: list[Array]) -> list[Array]:
    operands = (
        _create_block(data, block.dtype)
        for operand in (earlier, later)
        for data, block in zip(operand, blocks, strict=True)
    )
    results = operation.combine_fn.fn(*operands)
    return [result.handle.data for result in (results if isinstance(results, tuple) else [results])]


def _reduce(operation: Any, blocks: Any) -> list[Any]:
    blocks, axis = operation.unravel(blocks, operation.axis)
    arrays = [np.moveaxis(block.handle.data, axis, 0) for block in blocks]
    while len(arrays[0]) > 1:
        arrays = _apply_combiner(operation, blocks, *([data[start::2].copy() for data in arrays] for start in (0, 1)))
    return [operation.to_tensor(data[0], block.dtype) for data, block in zip(arrays, blocks, strict=True)]


def _scan(operation: Any, blocks: Any) -> list[Any]:
    arrays = [np.moveaxis(block.handle.data, operation.axis, 0).copy() for block in blocks]
    for distance in (1 << power for power in range(len(arrays[0]).bit_length() - 1)):
        combined = _apply_combiner(operation, blocks, [np.roll(data, distance, 0) for data in arrays], arrays)
        arrays = [np.concatenate((old[:distance], new[distance:])) for old, new in zip(arrays, combined, strict=True)]
    pairs = zip(arrays, blocks, strict=True)
    return [_create_block(np.moveaxis(data, 0, operation.axis).copy(), block.dtype) for data, block in pairs]


@contextlib.contextmanager
def _patch_interpreter() -> Iterator[None]:
    tl, triton_interpreter = import_triton_module("triton.language"), import_triton_module("triton.runtime.interpreter")
    builder, handle = triton_interpreter.interpreter_builder, triton_interpreter.TensorHandle
    original_cast, original_dot = builder.cast_impl, builder.create_dot

    def widen_bfloat16(value: Any) -> Any:
        return handle(convert_dtype(value.data, BFLOAT16, FLOAT32), tl.float32) if value.dtype == tl.bfloat16 else value

    def cast(value: Any, dtype: Any) -> Any:
        if dtype.scalar == tl.bfloat16:
            return handle(convert_dtype(value.data, None, BFLOAT16), tl.bfloat16)
        return original_cast(widen_bfloat16(value), dtype)

    def dot(a: Any, b: Any, *rest: Any) -> Any:
        return original_dot(widen_bfloat16(a), widen_bfloat16(b), *rest)

    def splat(block: Any, value: Any) -> Any:  # Triton's version gives a comparison its operands' type.
        return handle(np.full(block.shape, value.data.flat[0]), value.dtype.scalar)

    options = triton_interpreter.InterpreterOptions(debug=True, sanitize_overflow=False)
    with (
        replace_attributes(builder, cast_impl=cast, create_dot=dot, create_splat=splat, options=options),
        replace_attributes(triton_interpreter.ReduceOps, generic_reduce=_reduce),
        replace_attributes(triton_interpreter.ScanOps, generic_scan=_scan),
    ):
        yield
