"""Tensors inside a kernel. Every subscript is either proved in bounds or checked at run time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch

from uopc.codegen import ir
from uopc.codegen.ir import DType, Op, UOp
from uopc.codegen.ir.dtype import INDEX, INT64
from uopc.codegen.ir.index import compute_bound, is_non_negative
from uopc.lowering.dtypes import TO_TORCH

from .trace import KernelError, Statement, get_current_trace, has_empty_loop
from .values import Number, Value, promote_operands, where


class BufferBase:
    def __init__(self, name: str, extents: Sequence[UOp], element_type: DType) -> None:
        self.name, self.extents, self.element_type = name, tuple(extents), element_type

    @property
    def shape(self) -> tuple[Any, ...]:
        """The sizes, as integers. In a lowering, a symbolic size is a `Value`."""
        return tuple(extent.arg if extent.op is Op.CONST else Value(extent) for extent in self.extents)

    @property
    def ndim(self) -> int:
        return len(self.extents)

    @property
    def dtype(self) -> torch.dtype:
        return TO_TORCH[self.element_type]

    def __iter__(self) -> NoReturn:
        raise KernelError(f"buffer {self.name} is not iterable: index it with the variable of a `uk.range` loop")

    def __repr__(self) -> str:
        return f"the buffer {self.name}"

    def _parse_subscripts(self, key: Any) -> list[UOp]:
        subscripts = [promote_operands(subscript)[0] for subscript in (key if isinstance(key, tuple) else (key,))]
        if len(subscripts) != self.ndim:
            raise KernelError(f"buffer {self.name} has {self.ndim} dimensions, got {len(subscripts)} subscripts")
        if not all(subscript.dtype is INDEX or subscript.dtype.is_int for subscript in subscripts):
            dtypes = [subscript.dtype for subscript in subscripts]
            raise KernelError(f"the subscripts of {self.name} must be integers, got dtypes {dtypes}")
        return subscripts

    def _build_index(self, key: Any) -> tuple[UOp, ...]:
        index = []
        for dim, (subscript, extent) in enumerate(zip(self._parse_subscripts(key), self.extents, strict=True)):
            if has_empty_loop(subscript.free):
                subscript = subscript.cast(INDEX)
            elif subscript.dtype is not INDEX and extent.low > 0:
                subscript = ir.checked_index(subscript, extent)
            elif subscript.dtype is not INDEX:
                raise KernelError(f"dimension {dim} of {self.name} may be empty, so no loaded index is in bounds")
            elif not (is_non_negative(subscript) and is_non_negative(extent - 1 - subscript)):
                first, last, size = map(
                    ir.format_index, (compute_bound(subscript, False), compute_bound(subscript, True), extent)
                )
                raise KernelError(
                    f"{self.name} may be accessed out of bounds: its subscript {ir.format_index(subscript)} ranges "
                    f"from {first} to {last}, but dimension {dim} has size {size}"
                )
            index.append(subscript)
        return tuple(index)


class Buffer(BufferBase):
    """A read-only tensor. A float16 or bfloat16 element is loaded as float32."""

    def __init__(
        self, name: str, extents: Sequence[UOp], element_type: DType, load_element: Callable[[tuple[UOp, ...]], UOp]
    ) -> None:
        super().__init__(name, extents, element_type)
        self.load_element = load_element

    def __getitem__(self, key: Any) -> Value:
        # A loop-invariant load would be hoisted out of the empty loop.
        if has_empty_loop(get_current_trace().open_loops):
            return Value(ir.const(0, self.element_type.compute_dtype))
        return Value(self.load_element(self._build_index(key)))

    def get(self, *subscripts: Value | int, default: Number = 0) -> Value:
        """Return the element at `subscripts`, or `default` if they are out of bounds."""
        index, in_bounds = [], ir.TRUE
        for subscript, extent in zip(self._parse_subscripts(subscripts), self.extents, strict=True):
            comparable = subscript if subscript.dtype is INDEX else subscript.cast(INT64)
            in_bounds &= (comparable >= 0) & (comparable < extent.cast(comparable.dtype)) & (extent > 0)
            index.append(subscript if subscript.dtype is INDEX else ir.clamp_index(subscript, extent))
        return where(Value(in_bounds), Value(ir.gated(self.load_element(tuple(index)), in_bounds)), default)

    def __setitem__(self, key: Any, value: Any) -> None:
        raise KernelError(f"{self.name} is an input buffer: a kernel can write only to its outputs")


class Output(BufferBase):
    """A write-only tensor, which supports `=` and `+=`."""

    def __getitem__(self, key: Any) -> _OutputElement:
        return _OutputElement(self, self._build_index(key))

    def __setitem__(self, key: Any, value: Number | _OutputElement) -> None:
        trace, index = get_current_trace(), self._build_index(key)
        is_accumulation = isinstance(value, _OutputElement)
        if isinstance(value, _OutputElement):
            if value.output is not self or value.index != index or value.addend is None:
                raise KernelError(f"{value!r}")
            value = value.addend
        (node,) = promote_operands(value)
        trace.statements.append(Statement(self.name, index, node, tuple(trace.open_loops), is_accumulation))


@dataclass(repr=False)
class _OutputElement:
    """The proxy that `output[i]` returns, which records the right-hand side of `output[i] += x` for the store."""

    output: Output
    index: tuple[UOp, ...]
    addend: Number | None = None

    def __iadd__(self, value: Number) -> _OutputElement:  # type: ignore[misc]
        return _OutputElement(self.output, self.index, value if self.addend is None else self.addend + value)

    def _raise_read_error(self, other: object) -> NoReturn:
        raise KernelError(f"{self!r}")

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _raise_read_error

    def __repr__(self) -> str:
        return f"an element of {self.output.name}: an output cannot be read, only assigned with = or +="
