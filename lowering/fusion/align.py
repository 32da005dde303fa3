"""Map a kernel onto the axes of an earlier kernel, so that both run in one loop nest.

Two accesses to one buffer are aligned when their flat indices are the same polynomial, which covers reshapes and
transposes. Renaming and splitting axes preserve a kernel's semantics, so every alignment is correct. A stored value is
forwarded to a load only if the two indices have become identical.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator

from uopc.codegen import ir
from uopc.codegen.analysis.kernel import KernelAnalysis, sort_by_name
from uopc.codegen.ir import ZERO, Op, UOp, get_size_hint
from uopc.codegen.ir.index import divide_exactly, get_stride, split_linear_term

from ..kernels import is_removable_by_split

# A contiguous axis with a smaller extent would not fill a vector.
MIN_INNER_EXTENT = 8
_INDEX_MISMATCH = "the consumer's load index cannot be aligned with the producer's store index"


class FusionError(Exception):
    """Raised when kernels cannot be fused. The message is the reason that the report shows."""


def align_and_fuse(earlier: UOp, later: UOp, forwarded: Collection[str], shares_reads: bool = True) -> UOp:
    """Return one sink that computes `earlier` and `later`, forwarding the stores to the `forwarded` buffers.

    If `shares_reads` is true, loads of common inputs are aligned too.
    """
    while True:
        first, second = KernelAnalysis(earlier), KernelAnalysis(later)
        axis_map: dict[UOp, UOp] = {}
        for earlier_access, later_access, is_required in _find_access_pairs(first, second, forwarded):
            match = _match_axes(earlier_access.index, later_access.index) if is_required or shares_reads else None
            if isinstance(match, tuple):
                side, axis, inner = match
                if side == 0:
                    earlier = _split_axis(earlier, axis, inner)
                else:
                    later = _split_axis(later, axis, inner)
                break
            if match is not None and _is_consistent(axis_map, match):
                axis_map |= match
            elif is_required:
                raise FusionError(_INDEX_MISMATCH)
        else:
            break

    stores = {store.array.arg: store for store in earlier.src}
    later = _rename_axes(second, axis_map, first)

    def forward_store(node: UOp, src: tuple[UOp, ...]) -> UOp:
        if node.op is not Op.LOAD or node.array.arg not in forwarded:
            return node.with_src(src)
        if src[1] is not stores[node.array.arg].index:
            raise FusionError(_INDEX_MISMATCH)
        return stores[node.array.arg].values[0]

    return ir.sink((*earlier.src, *ir.transform_graph(later, forward_store).src))


def split_divided_axes(sink: UOp) -> UOp:
    """Split each axis of `sink` that a reshape divides, which replaces its divisions with strides."""
    while True:
        masks = {node.mask for node in ir.find_nodes(sink, Op.REDUCE)}
        for node in (node for node in ir.toposort(sink, skip=masks) if node.op in (Op.FLOORDIV, Op.MOD)):
            axis, inner = node.src
            if is_removable_by_split(node):
                is_innermost = any(get_stride(store.index, axis) is ir.ONE for store in sink.src)
                if not is_innermost or get_size_hint(inner) >= MIN_INNER_EXTENT:
                    sink = _split_axis(sink, axis, inner)
                    break
        else:
            return sink


def _find_access_pairs(
    first: KernelAnalysis, second: KernelAnalysis, forwarded: Collection[str]
) -> Iterator[tuple[UOp, UOp, bool]]:
    """Yield an access of `first`, one of `second` and whether they must align: required pairs first, then by weight."""
    for earlier_access, later_access in itertools.product(first.sink.src, second.accesses):
        if (
            later_access.op is Op.LOAD
            and later_access.array is earlier_access.array
            and earlier_access.array.arg in forwarded
        ):
            yield earlier_access, later_access, True
    arrays = {access.array for access in first.accesses if access.op is Op.LOAD}
    for later_access in sorted(
        (access for access in second.accesses if access.array in arrays), key=second.estimate_access_bytes, reverse=True
    ):
        yield from (
            (earlier_access, later_access, False)
            for earlier_access in first.accesses
            if earlier_access.array is later_access.array and earlier_access.op is Op.LOAD
        )
    # Sibling contractions have operands of the same layout.
    if first.contractions and second.contractions and not forwarded:
        earlier_loads, later_loads = (ir.find_nodes(kernel.contractions[0], Op.LOAD) for kernel in (first, second))
        yield from (
            (earlier_access, later_access, False)
            for earlier_access in earlier_loads
            for later_access in later_loads
            if later_access.array not in arrays
        )


def _decompose_index(index: UOp) -> tuple[dict[UOp, UOp], UOp] | None:
    """Return the axes of `index` by stride, and its offset; or None if it is not affine with distinct strides."""
    axes: dict[UOp, UOp] = {}
    for axis in sort_by_name(index.free):
        axis_stride, index = split_linear_term(index, axis)
        if axis_stride is ZERO or axis_stride.free or axis_stride in axes or axis.extent.free:
            return None
        axes[axis_stride] = axis
    return None if index.free else (axes, index)


def _match_axes(earlier_index: UOp, later_index: UOp) -> dict[UOp, UOp] | tuple[int, UOp, UOp] | None:
    """Return a map from the axes of `later_index` to those of `earlier_index`, or None if they cannot align.

    If an axis must be split first, return the kernel (0 for the earlier, 1 for the later), the axis and the inner
    extent.
    """
    sides = _decompose_index(earlier_index), _decompose_index(later_index)
    if sides[0] is None or sides[1] is None or sides[0][1] is not sides[1][1]:
        return None
    earlier_axes, later_axes = sides[0][0], sides[1][0]
    if ir.index.multiply_indices(a.extent for a in earlier_axes.values()) is not ir.index.multiply_indices(
        a.extent for a in later_axes.values()
    ):
        return None
    for axis_stride in (
        axis_stride
        for axis_stride in earlier_axes
        if axis_stride in later_axes and earlier_axes[axis_stride].extent is not later_axes[axis_stride].extent
    ):
        for side, (longer, shorter) in enumerate(
            ((earlier_axes[axis_stride], later_axes[axis_stride]), (later_axes[axis_stride], earlier_axes[axis_stride]))
        ):
            if divide_exactly(longer.extent, shorter.extent) is not None:
                return side, longer, shorter.extent
        return None
    return (
        {later_axes[axis_stride]: earlier_axes[axis_stride] for axis_stride in earlier_axes}
        if earlier_axes.keys() == later_axes.keys()
        else None
    )


def _is_consistent(axis_map: dict[UOp, UOp], additions: dict[UOp, UOp]) -> bool:
    """Return whether `additions` agrees with `axis_map`, and their union is injective."""
    merged = axis_map | additions
    return all(merged[axis] is target for axis, target in axis_map.items()) and len(set(merged.values())) == len(merged)


def _generate_axis_names(*kernels: KernelAnalysis) -> Iterator[str]:
    used_names = {axis.arg for kernel in kernels for axis in kernel.axes}
    return (name for number in itertools.count() if (name := f"a{number}") not in used_names)


def _split_axis(sink: UOp, axis: UOp, inner: UOp) -> UOp:
    names = _generate_axis_names(KernelAnalysis(sink))
    parts = ir.axis(next(names), axis.extent // inner), ir.axis(next(names), inner)
    return ir.reindex_axes(sink, {axis: parts[0] * inner + parts[1]}, {axis: parts})


def _rename_axes(kernel: KernelAnalysis, axis_map: dict[UOp, UOp], other: KernelAnalysis) -> UOp:
    """Apply `axis_map` to `kernel`. Other axes map to an unmatched axis of `other` of equal extent, or a new one."""
    fresh_names = _generate_axis_names(other)
    unmatched = (
        [] if kernel.contractions or other.contractions else [a for a in other.axes if a not in axis_map.values()]
    )
    for axis in sorted(kernel.axes, key=lambda axis: len(axis.extent.free)):
        if axis not in axis_map:
            extent = ir.substitute_axes(axis.extent, axis_map)
            axis_map[axis] = next(
                (candidate for candidate in unmatched if candidate.extent is extent), ir.axis(next(fresh_names), extent)
            )
            unmatched = [candidate for candidate in unmatched if candidate is not axis_map[axis]]
    return ir.reindex_axes(kernel.sink, axis_map, {axis: (target,) for axis, target in axis_map.items()})
