"""A lazy tensor: a function from an index to a UOp, which is materialized only where that is required."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch

from uopc.codegen import ir
from uopc.codegen.ir import ONE, ZERO, DType, Operand, UOp, get_size_hint
from uopc.codegen.ir.index import compute_offset, multiply_indices

from .plan import Origin, Shape, Storage

type Index = tuple[UOp, ...]


class Unsupported(Exception):
    """Raised by a rule that does not support its arguments. The operator then falls back to ATen.

    The report shows the message, which names the parameter, its value and the limit.
    """


class Layout(NamedTuple):
    """The metadata that eager gives a tensor."""

    shape: Shape
    strides: Shape
    dtype: DType
    device: torch.device

    def reorder_dims(self, order: Sequence[int]) -> Layout:
        """Return this layout with dense strides, whose dimensions are in `order`, outermost in memory first."""
        ranks = tuple(ir.const(len(order) - order.index(dim)) for dim in range(len(order)))
        return self._replace(strides=compute_dense_strides(self.shape, ranks))


class Tensor:
    """`tensor[i, j]` is an element in the compute dtype: float16 and bfloat16 elements are widened to float32."""

    def __init__(self, layout: Layout, element: Callable[[Index], UOp], base: Tensor | None = None) -> None:
        self.layout = layout
        self.shape, self.dtype, self.device = layout.shape, layout.dtype, layout.device
        self.base: Tensor = base.base if base else self  # The root of a chain of views.
        self.storage: Storage | None = None
        self.origins: tuple[Origin, ...] = ()  # The operators that are inlined into each read.
        self.depth = 0  # The nesting depth of those operators.
        self._element = element
        self._element_cache: dict[Index, UOp] = {}

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> UOp:
        return multiply_indices(self.shape)

    @property
    def is_materialized(self) -> bool:
        return self.base.storage is not None

    def __getitem__(self, index: Sequence[Operand] | UOp) -> UOp:
        parts = (index,) if isinstance(index, UOp) else index
        key = tuple([_broadcast_index(i, extent) for i, extent in zip(parts, self.shape, strict=True)])
        if self.base is not self:
            return self._element(key)  # Not cached, because the base may be materialized later.
        if (value := self._element_cache.get(key)) is None:
            is_empty = any(extent is ZERO for extent in self.shape)
            value = self._element_cache[key] = ir.const(0, self.dtype.compute_dtype) if is_empty else self._element(key)
        return value

    def load_broadcast(self, index: Index) -> UOp:
        """Return the element at `index`, an index into a shape that this tensor is broadcast to."""
        return self[index[len(index) - self.ndim :]]

    def get_address(self, index: Sequence[Operand]) -> UOp:
        """Return the storage offset of the element at `index`. The tensor must be materialized and not empty."""
        element = self[index]
        return (element if element.op is ir.Op.LOAD else element.src[0]).index

    def view(self, shape: Iterable[UOp], position: Callable[[Index], Sequence[Operand]]) -> Tensor:
        """Return a view with `shape`, where `position` maps an index of the view to an index of this tensor."""
        shape = tuple(shape)
        view = Tensor(
            self.layout._replace(shape=shape, strides=compute_dense_strides(shape)), lambda i: self[position(i)], self
        )
        view.depth = self.depth + 1
        return view

    def bind_storage(self, storage: Storage) -> Tensor:
        array = ir.buffer(storage.name, storage.dtype)
        self.storage, self.origins, self.depth, self._element_cache = storage, (), 0, {}
        self._element = lambda index: ir.load(array, compute_offset(index, storage.strides)).cast(
            storage.dtype.compute_dtype
        )
        return self


def _broadcast_index(position: Operand, extent: UOp) -> UOp:
    """Return `position`, or 0 if `extent` is 1. A guard may fix a symbolic extent to 1 without changing its bounds."""
    if extent is ONE:
        return ZERO
    return (
        ir.as_index(position).minimum(extent - 1) if extent.low <= 1 == get_size_hint(extent) else ir.as_index(position)
    )


def create_axes(shape: Iterable[UOp], prefix: str = "i") -> Index:
    """Return an index that iterates over `shape`. A dimension of size 1 gets the constant 0 instead of an axis."""
    return tuple(ZERO if extent is ONE else ir.axis(f"{prefix}{dim}", extent) for dim, extent in enumerate(shape))


def ranges_of(*indices: Index) -> list[UOp]:
    return [axis for index in indices for axis in index if axis is not ZERO]


def compute_dense_strides(shape: Shape, like: Shape | None = None) -> Shape:
    """Return dense strides for `shape`, in the dimension order of the strides `like`, or row-major by default."""
    dims = list(reversed(range(len(shape))))
    if like is not None:
        dims.sort(key=lambda dim: get_size_hint(like[dim]) or 1 << 62)
    strides, step = [ONE] * len(shape), ONE
    for dim in dims:
        strides[dim], step = step, step * shape[dim]
    return tuple(strides)


def format_value(value: object) -> str:
    """Format a rule's argument, a dtype or a shape for the message of `Unsupported`."""
    if isinstance(value, UOp):
        return str(value.arg) if value.op is ir.Op.CONST else "<dynamic>"
    if isinstance(value, DType):
        return value.name.lower()
    if isinstance(value, Tensor):
        return f"{format_value(value.dtype)}{format_value(value.shape)}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(format_value, value))}]"
    return repr(value)
