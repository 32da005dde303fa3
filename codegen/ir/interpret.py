"""The reference interpreter: the test oracle for every pass, before and after scheduling.

A node's value is an array with one dimension per free axis, in topological order. An axis whose extent depends on
another axis takes its maximum length, and the points past its actual extent are masked out of every side effect.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np

from .arithmetic import Array, convert_dtype, evaluate_elementwise, get_numpy_dtype
from .build import buffer, load
from .dtype import DType
from .monoids import Monoid
from .rewrite import toposort
from .uop import COMBINING_OPS, ErrorCode, Op, UOp

_EMPTY_MAPPING: Mapping[str, Any] = MappingProxyType({})
Elements = tuple[Array, ...]  # One array per value of a monoid's tuple.
Combine = Callable[[Elements, Elements], Elements]


def interpret_kernel(
    sink: UOp, buffers: Mapping[str, Array], sizes: Mapping[str, int] = _EMPTY_MAPPING
) -> set[ErrorCode]:
    """Run the kernel `sink` in place on the flat arrays in `buffers`, and return the error codes that it reports.

    Every value is computed before any store takes effect.
    """
    with np.errstate(all="ignore"):
        interpreter = _Interpreter([sink], buffers, sizes)
        for store in sink.src:
            _apply_write(store, buffers[store.array.arg], *interpreter.values[store])
    return interpreter.error_codes


def evaluate_expression(
    node: UOp,
    buffers: Mapping[str, Array] = _EMPTY_MAPPING,
    sizes: Mapping[str, int] = _EMPTY_MAPPING,
    axes: Sequence[UOp] | None = None,
) -> Array:
    """Return the value of `node`, with one dimension for each of `axes` (by default, its free axes sorted by name)."""
    axes = sorted(node.free, key=lambda axis: axis.arg) if axes is None else axes
    with np.errstate(all="ignore"):
        interpreter = _Interpreter([*axes, node], buffers, sizes)
    return interpreter.broadcast_to_axes(node, axes).copy()


class _Interpreter:
    """Evaluates every node reachable from `roots`. The value of a STORE is the offsets and values that it writes."""

    def __init__(self, roots: list[UOp], buffers: Mapping[str, Array], sizes: Mapping[str, int]) -> None:
        self.buffers, self.sizes = buffers, sizes
        self.values: dict[UOp, Any] = {}
        self.error_codes: set[ErrorCode] = set()
        self.lengths: dict[UOp, int] = {}
        self.axis_masks: dict[UOp, Array] = {}  # For each axis with a varying extent, the mask of its valid points.
        order = toposort(*roots)
        self.rank = {node: position for position, node in enumerate(order)}
        use_counts = Counter([*roots, *(source for node in order for source in node.src)])
        for node in order:
            if node.op is Op.SINK:
                continue
            self.values[node] = self.evaluate_node(node)
            for source in node.src:
                use_counts[source] -= 1
                if not use_counts[source]:
                    del self.values[source]

    def sort_axes(self, axes: Iterable[UOp]) -> list[UOp]:
        return sorted(axes, key=self.rank.__getitem__)

    def get_shape(self, axes: Iterable[UOp]) -> tuple[int, ...]:
        return tuple(self.lengths[axis] for axis in axes)

    def align_to_axes(self, array: Array, node: UOp, axes: Sequence[UOp]) -> Array:
        """Reshape `array`, which has one dimension per free axis of `node`, so that it broadcasts over `axes`."""
        node_axes = self.sort_axes(node.free)
        array = np.broadcast_to(array, self.get_shape(node_axes)).transpose(
            [node_axes.index(a) for a in axes if a in node.free]
        )
        return array.reshape([self.lengths[axis] if axis in node.free else 1 for axis in axes])

    def broadcast_to_axes(self, node: UOp, axes: Sequence[UOp]) -> Array:
        return np.broadcast_to(self.align_to_axes(self.values[node], node, axes), self.get_shape(axes))

    def compute_active_mask(self, mask: UOp, axes: Sequence[UOp]) -> Array:
        """Return the points of `axes` that are within their extents and satisfy `mask`."""
        return self.mask_by_extents(self.broadcast_to_axes(mask, axes), axes)

    def mask_by_extents(self, points: Array, axes: Sequence[UOp]) -> Array:
        for axis in self.axis_masks.keys() & axes:
            points = points & self.align_to_axes(self.axis_masks[axis], axis, axes)
        return np.asarray(points)

    def evaluate_node(self, node: UOp) -> Any:
        if node.op is Op.RANGE:
            return self.evaluate_axis(node)
        axes = self.sort_axes(node.free)
        match node.op:
            case Op.SIZE:
                if not node.low <= (value := self.sizes[node.arg.name]) <= node.high:
                    raise ValueError(f"size {node.arg.name} must be in [{node.low}, {node.high}], got {value}")
                return np.array(value, np.int64)
            case Op.BUFFER:
                array = self.buffers[node.arg]
                if node.dtype.is_unsigned and node.dtype.itemsize > array.itemsize:  # Packed words.
                    array = array[: array.size - array.size % (node.dtype.itemsize // array.itemsize)]
                    array = array.view(get_numpy_dtype(node.dtype))
                if array.ndim != 1 or array.dtype != get_numpy_dtype(node.dtype):
                    raise TypeError(
                        f"buffer {node.arg} must be a 1-D array of {get_numpy_dtype(node.dtype)}, "
                        f"got a {array.ndim}-D array of {array.dtype}"
                    )
                return array
            case Op.LOAD:
                offsets, active = self.compute_addresses(node, self.values[node.array].shape[-1], node.array, axes)
                result = _make_poison_array(node.dtype, active.shape)
                result[active] = self.values[node.array].reshape(-1)[offsets]
                return result
            case Op.STORE:
                return self.evaluate_write(node, self.values[node.array].size, node, axes)
            case Op.STAGE:
                element_count = int(self.values[node.src[0]].max(initial=0))
                staged = _make_poison_array(node.dtype, (*self.get_shape(axes), element_count))
                _apply_write(node, staged.reshape(-1), *self.evaluate_write(node, element_count, node, axes))
                return staged
            case Op.PICK:
                return self.values[node.src[0]][node.arg]
            case Op.PREFETCH:
                return np.zeros(self.get_shape(axes), bool)
            case Op.AFTER:
                return self.broadcast_to_axes(node.src[0], axes)
            case Op.CHECK:
                if self.compute_active_mask(node.src[1], axes).any():
                    self.error_codes.add(node.arg)
                return self.broadcast_to_axes(node.src[0], axes)
            case op if op in COMBINING_OPS:
                return self.evaluate_combining_op(node)
            case Op.DIV | Op.REM if node.dtype.is_int:
                if self.mask_by_extents(self.broadcast_to_axes(node.src[1], axes) == 0, axes).any():
                    raise ZeroDivisionError(f"integer division by zero in {node!r}: the divisor is not guarded")
        return evaluate_elementwise(
            node, [self.align_to_axes(self.values[source], source, axes) for source in node.src]
        )

    def evaluate_axis(self, axis: UOp) -> Array:
        outer = self.sort_axes(axis.extent.free)
        extent = self.broadcast_to_axes(axis.extent, outer)
        self.lengths[axis] = int(extent.max(initial=0, where=self.mask_by_extents(np.ones(extent.shape, bool), outer)))
        indices = np.arange(self.lengths[axis], dtype=np.int64)
        if outer:
            self.axis_masks[axis] = indices < extent[..., None]
        return indices

    def compute_addresses(self, node: UOp, element_count: int, owner: UOp, axes: Sequence[UOp]) -> tuple[Array, Array]:
        """Return the flat offsets that the active points of `node` access, and the mask of those points.

        There is one array of `element_count` elements for each point of the free axes of `owner`.
        """
        active = self.compute_active_mask(node.mask, axes)
        offsets = self.broadcast_to_axes(node.index, axes)[active]
        if (out_of_bounds := (offsets < 0) | (offsets >= element_count)).any():
            array = node.array.arg if node.array.op is Op.BUFFER else "a stage"
            raise IndexError(
                f"{node.op.name} index {offsets[out_of_bounds][0]} is out of bounds for {array}, "
                f"which has {element_count} elements"
            )
        if owner.free:
            instance_shape = self.get_shape(self.sort_axes(owner.free))
            starts = np.arange(math.prod(instance_shape)).reshape(instance_shape) * element_count
            offsets = offsets + np.broadcast_to(self.align_to_axes(starts, owner, axes), active.shape)[active]
        return offsets, active

    def evaluate_write(self, node: UOp, element_count: int, owner: UOp, outer: list[UOp]) -> tuple[Array, Array]:
        axes = [*outer, *node.ranges]
        offsets, active = self.compute_addresses(node, element_count, owner, axes)
        return offsets, self.broadcast_to_axes(node.values[0], axes)[active]

    def evaluate_combining_op(self, node: UOp) -> Elements:
        outer = self.sort_axes(node.free.difference(node.ranges))
        axes = [*outer, *node.ranges]
        active = self.compute_active_mask(node.mask, axes)
        rows = (*self.get_shape(outer), math.prod(self.get_shape(node.ranges)))
        elements = []
        for value, identity_node in zip(node.values, node.arg.build_identity(node.values), strict=True):
            identity = evaluate_elementwise(identity_node, [])
            row = np.where(active, self.broadcast_to_axes(value, axes), identity).reshape(rows)
            elements.append(np.concatenate([np.broadcast_to(identity, (*rows[:-1], 1)), row], -1))
        combine = _build_combiner(node.arg, [value.dtype for value in node.values])
        if node.op is Op.REDUCE:
            return _reduce_pairwise(combine, tuple(elements))
        scanned = _slice_elements(
            _scan_inclusive(combine, tuple(elements)), slice(1, None) if node.op is Op.SCAN else slice(-1)
        )
        permutation = [axes.index(axis) for axis in self.sort_axes(axes)]
        return tuple(array.reshape(active.shape).transpose(permutation) for array in scanned)


def _make_poison_array(dtype: DType, shape: tuple[int, ...]) -> Array:
    """Return an array of poison values, which make a use of uninitialised memory visible in the result."""
    return np.full(shape, convert_dtype(np.array(math.nan if dtype.is_float else 0x5A5A5A5A5A5A5A5B), None, dtype))


def _build_combiner(monoid: Monoid, dtypes: Sequence[DType]) -> Combine:
    earlier, later = (tuple(load(buffer(name, dtype), i) for i, dtype in enumerate(dtypes)) for name in "ab")
    results = monoid.combine(earlier, later)
    nodes = toposort(*results, skip={*earlier, *later})

    def combine_elements(a: Elements, b: Elements) -> Elements:
        values = dict(zip(earlier + later, a + b, strict=True))
        for node in nodes:
            values[node] = evaluate_elementwise(node, [values[source] for source in node.src])
        return tuple(values[result] for result in results)

    return combine_elements


def _slice_elements(elements: Elements, selection: slice | Array) -> Elements:
    return tuple(array[..., selection] for array in elements)


def _concatenate_elements(a: Elements, b: Elements) -> Elements:
    return tuple(np.concatenate(pair, -1) for pair in zip(a, b, strict=True))


def _reduce_pairwise(combine: Combine, elements: Elements) -> Elements:
    """Reduce the last dimension of `elements` by combining adjacent pairs, which preserves operand order."""
    while (evaluate_axis := elements[0].shape[-1]) > 1:
        paired = evaluate_axis - evaluate_axis % 2
        pairs = combine(_slice_elements(elements, slice(0, paired, 2)), _slice_elements(elements, slice(1, paired, 2)))
        elements = _concatenate_elements(pairs, _slice_elements(elements, slice(paired, None)))
    return tuple(array[..., 0] for array in elements)


def _scan_inclusive(combine: Combine, elements: Elements) -> Elements:
    distance = 1
    while distance < elements[0].shape[-1]:
        extended = combine(
            _slice_elements(elements, slice(-distance)), _slice_elements(elements, slice(distance, None))
        )
        elements = _concatenate_elements(_slice_elements(elements, slice(distance)), extended)
        distance *= 2
    return elements


def _apply_write(node: UOp, array: Array, offsets: Array, values: Array) -> None:
    """Write `values` to `array` at `offsets`. Colliding writes combine in order; without a monoid, the last wins."""
    order = np.argsort(offsets, kind="stable")
    offsets, values = offsets[order], values[order]
    is_last_write = np.diff(offsets, append=-1) != 0
    if node.op is Op.STAGE or node.arg is None:
        array[offsets[is_last_write]] = values[is_last_write]
        return
    combine = _build_combiner(node.arg, [node.array.dtype])
    distance = 1
    while (collides := offsets[distance:] == offsets[:-distance]).any():
        values[distance:][collides] = combine((values[:-distance][collides],), (values[distance:][collides],))[0]
        distance *= 2
    array[offsets[is_last_write]] = combine((array[offsets[is_last_write]],), (values[is_last_write],))[0]
