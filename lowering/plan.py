"""The result of lowering: the storages to allocate, and the kernels and ATen calls to run, in order."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.fx.node import map_aggregate

from uopc.codegen.ir import ZERO, DType, UOp

type Shape = tuple[UOp, ...]
IS_FROZEN = "uopc_is_frozen"  # A `meta` key of an input whose values never change between calls.
INT4_VALUES = "nibbles"  # The value of that key if every byte is in the int4 range, -8 to 7.
MAY_ROUND = "uopc_may_round"  # A `meta` key of a graph: which of "matmul" and "conv" may round float32 to bfloat16.


@dataclass(frozen=True)
class Value:
    """A Python object at run time: an input, or the result of a call."""

    name: str
    is_frozen: bool = False
    holds_int4: bool = False


@dataclass(frozen=True, eq=False)
class Storage:
    """Memory that kernels access, with the layout of the tensor through which Python sees it."""

    name: str
    dtype: DType
    device: torch.device
    shape: Shape
    strides: Shape
    alias_set: str  # The name of the alias set. Storages that may overlap share it.
    source: Value | None = None  # The tensor that owns the memory. If None, uopc allocates the memory.
    has_known_strides: bool = True  # Whether that tensor is known to have these strides.

    @property
    def full_view(self) -> View:
        return View(self, self.shape, self.strides, ZERO)


@dataclass(frozen=True)
class View:
    """A tensor over part of a storage."""

    storage: Storage
    shape: Shape
    strides: Shape
    offset: UOp
    alias: str = ""  # The name of the view node. In eager, each view is a distinct object.


class Origin(NamedTuple):
    """The operator that a step comes from."""

    node: str
    operator: str
    stack_trace: str


@dataclass(frozen=True, eq=False)
class Kernel:
    sink: UOp
    buffers: Mapping[str, Storage]  # Keyed by the names of the sink's BUFFER nodes.
    device: torch.device
    origins: tuple[Origin, ...]
    has_side_effect: bool = False  # The kernel may report an error, so it runs even if its result is unused.
    boundaries: tuple[str, ...] = ()  # The reasons why its producers were not fused into it.
    updates: frozenset[Storage] = frozenset()  # The storages that it updates in place.

    @property
    def written(self) -> list[Storage]:
        return [self.buffers[store.array.arg] for store in self.sink.src]

    @property
    def frozen(self) -> dict[str, bool]:
        """A map from the name of each frozen buffer to whether its values are in the int4 range."""
        sources = ((name, storage.source) for name, storage in self.buffers.items())
        return {name: source.holds_int4 for name, source in sources if source and source.is_frozen}


@dataclass(frozen=True, eq=False)
class Call:
    """A Python call. Each Value, View or index UOp in its arguments is replaced by its run-time value."""

    result: Value
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    origin: Origin
    reason: str | None = None  # The reason for the fallback, or None if the call computes no tensor.
    is_barrier: bool = False  # No kernel may move across it.


class SizeSource(NamedTuple):
    """The source of a SIZE: an integer value, or `value.method(*arguments)` of a tensor."""

    value: Value
    method: str | None = None
    arguments: tuple[int, ...] = ()


@dataclass(frozen=True, eq=False)
class LaunchGroup:
    """The kernels of one native call. Storages that only these kernels access are in one arena."""

    kernels: tuple[Kernel, ...]
    offsets: Mapping[Storage, UOp]  # The byte offset of each storage in the arena.
    slots: Mapping[Storage, int]  # Storages with the same slot overlap.
    arena: UOp


@dataclass(frozen=True)
class Plan:
    inputs: tuple[Value, ...]
    steps: tuple[Kernel | Call | LaunchGroup, ...]
    outputs: Any  # Nested like the graph's outputs, with leaves as in a Call's arguments.
    sizes: Mapping[str, SizeSource]
    constants: Mapping[Value, Any] = field(default_factory=dict)
    # The name of the node whose value each storage finally has.
    contents: Mapping[Storage, str] = field(default_factory=dict)


def find_frozen_buffers(kernels: Iterable[Kernel]) -> dict[tuple[torch.device, UOp], dict[str, bool]]:
    """Return the buffers that are frozen in every instance of each kernel, since equal kernels share their code."""
    buffers_by_kernel: dict[tuple[torch.device, UOp], dict[str, bool]] = {}
    for kernel in kernels:
        frozen = kernel.frozen
        common = buffers_by_kernel.get((kernel.device, kernel.sink), frozen)
        buffers_by_kernel[kernel.device, kernel.sink] = {
            name: common[name] and frozen[name] for name in common if name in frozen
        }
    return buffers_by_kernel


def iterate_leaves(*arguments: Any) -> Iterator[Any]:
    items: list[Any] = []
    map_aggregate(arguments, items.append)
    return iter(items)
