"""Check that a fused kernel matches a profitable pattern. Other kernels repeat work or have no good schedule."""

from __future__ import annotations

import itertools
from collections.abc import Iterable

from uopc.codegen.analysis.contraction import Contraction, NotAContractionError
from uopc.codegen.analysis.kernel import (
    KernelAnalysis,
    estimate_graph_cost,
    estimate_point_count,
    get_stride_hint,
    is_contiguous,
)
from uopc.codegen.ir import Op, UOp, get_size_hint, toposort
from uopc.codegen.machine import Machine

from ..kernels import MAX_RECOMPUTE_COST
from .align import FusionError

MAX_NODES = 600  # A larger kernel compiles slowly and spills registers, and saves little memory traffic.
MAX_BUFFERS = 32
_MIN_MIXED_ROW_LENGTH = 16
_DIFFERENT_LOOP_NESTS = "the kernels iterate over different axes"


def require_supported_pattern(kernel: KernelAnalysis, machine: Machine) -> None:
    """Raise `FusionError` unless `kernel` is elementwise, a scan, a row reduction or a contraction for `machine`."""
    if len(kernel.nodes) > MAX_NODES:
        raise FusionError(f"the fused kernel would have {len(kernel.nodes)} IR nodes, and the limit is {MAX_NODES}")
    buffer_count = len({access.array for access in kernel.accesses})
    if buffer_count > MAX_BUFFERS:
        raise FusionError(f"the fused kernel would access {buffer_count} buffers, and the limit is {MAX_BUFFERS}")
    all_axes = frozenset(kernel.axes)
    store_axes = [frozenset(store.ranges) for store in kernel.sink.src]
    _require_one_layout(kernel)
    if kernel.contractions:
        _require_contraction(kernel)
    elif any(node.free.union(node.ranges) != all_axes for node in kernel.combining_ops):
        raise FusionError("a reduction would be recomputed along another axis, or nested in another reduction")
    elif kernel.has_scan or not kernel.combining_ops:
        kinds = {(node.op, node.ranges) for node in kernel.combining_ops}
        if len(kinds) > 1 or any(axes != all_axes for axes in store_axes):
            raise FusionError(_DIFFERENT_LOOP_NESTS)
        if kernel.has_scan:
            _require_wide_scan(kernel, machine)
    else:
        _require_row_reduction(kernel, machine, all_axes, store_axes)


def require_cheap_recomputation(kernel: KernelAnalysis, forwarded: Iterable[UOp], machine: Machine) -> None:
    """Raise `FusionError` if an expensive `forwarded` value is broadcast and cannot be hoisted from the inner loop."""
    point_count = estimate_point_count(kernel.axes)
    if point_count <= machine.max_small_elements or kernel.contractions:
        return
    contiguous_axis = _find_contiguous_axis(max(kernel.accesses, key=kernel.estimate_access_bytes))
    for value in forwarded:
        is_repeated = (
            contiguous_axis in value.free
            and 2 * estimate_point_count(value.free) <= point_count
            and not kernel.reduction_depth.get(value)
        )
        if is_repeated and estimate_graph_cost(value) > MAX_RECOMPUTE_COST:
            raise FusionError(
                f"a value of {estimate_graph_cost(value)} instructions would be recomputed for each element of a "
                "broadcast, and the "
                f"limit is {MAX_RECOMPUTE_COST}"
            )
        loads = (node for node in toposort(value) if is_repeated and node.op is Op.LOAD)
        if contiguous_axis is not None and any(abs(get_stride_hint(load, contiguous_axis) or 0) > 1 for load in loads):
            raise FusionError("inlining a contiguous copy of a broadcast value would make each of its loads strided")


def _require_wide_scan(kernel: KernelAnalysis, machine: Machine) -> None:
    """Reject expensive work in a scan over few columns, which runs on one core with idle vector lanes."""
    (scan_axes,) = {node.ranges for node in kernel.combining_ops}
    column_count, contiguous_axis = (
        estimate_point_count(set(kernel.axes).difference(scan_axes)),
        _find_contiguous_axis(kernel.sink.src[0]),
    )
    is_narrow = (
        not machine.has_parallel_scans
        and contiguous_axis not in scan_axes
        and column_count < 2 * machine.lanes * machine.workers
    )
    if estimate_point_count(kernel.axes) <= machine.max_small_elements:
        return
    if is_narrow and estimate_graph_cost(kernel.sink) > 3 * MAX_RECOMPUTE_COST:
        raise FusionError(
            f"a scan over {column_count} columns has too little parallelism for {estimate_graph_cost(kernel.sink)} "
            "instructions per "
            f"element, and the limit is {3 * MAX_RECOMPUTE_COST}"
        )
    if not machine.has_parallel_scans and _find_contiguous_axis(
        max(kernel.accesses, key=kernel.estimate_access_bytes)
    ) not in (
        contiguous_axis,
        None,
    ):
        raise FusionError("the input and the output of a scan must have the same contiguous axis")


def _require_one_layout(kernel: KernelAnalysis) -> None:
    max_rank = max(len(store.ranges) for store in kernel.sink.src)
    contiguous_axis = {_find_contiguous_axis(store) for store in kernel.sink.src if len(store.ranges) == max_rank}
    if len(contiguous_axis) > 1:
        raise FusionError(f"the outputs have {len(contiguous_axis)} different contiguous axes, expected 1")


def _find_contiguous_axis(access: UOp) -> UOp | None:
    return next((axis for axis in access.index.free if is_contiguous(access, axis)), None)


def _require_contraction(kernel: KernelAnalysis) -> None:
    try:
        if not kernel.attention:
            Contraction.from_kernel(kernel)
    except NotAContractionError as reason:
        raise FusionError(str(reason)) from None


def _require_row_reduction(
    kernel: KernelAnalysis, machine: Machine, all_axes: frozenset[UOp], store_axes: list[frozenset[UOp]]
) -> None:
    loads = [access for access in kernel.accesses if access.op is Op.LOAD]
    contiguous_axis = _find_contiguous_axis(max(loads, key=kernel.estimate_access_bytes)) if loads else None
    reduced_axis_sets = sorted(
        {frozenset(node.ranges) for node in kernel.combining_ops}, key=lambda axes: contiguous_axis not in axes
    )
    reduced_axes = reduced_axis_sets[0]
    row_axes = all_axes - reduced_axes
    if len(reduced_axis_sets) > 1:
        column_reductions = [node for node in kernel.combining_ops if frozenset(node.ranges) == row_axes]
        is_mixed = len(reduced_axis_sets) == 2 and contiguous_axis in reduced_axes and len(reduced_axes) == 1
        is_mixed = is_mixed and all(
            axis.extent.high <= (machine.max_mixed_row or axis.extent.high) for axis in reduced_axes
        )
        if (
            not is_mixed
            or not column_reductions
            or any(map(kernel.is_revisited, column_reductions))
            or contiguous_axis is None
            or get_size_hint(contiguous_axis.extent) < _MIN_MIXED_ROW_LENGTH
        ):
            raise FusionError("the kernels reduce over different axes")
    allowed_store_axes = [all_axes, row_axes]
    if len(reduced_axis_sets) > 1:
        allowed_store_axes += reduced_axis_sets[:2]
    if any(axes not in allowed_store_axes for axes in store_axes):
        raise FusionError(_DIFFERENT_LOOP_NESTS)
    if estimate_point_count(all_axes) <= machine.max_small_elements:
        return
    _require_same_reduction_layout(kernel, all_axes)
    if any(map(kernel.is_revisited, kernel.combining_ops)):
        if estimate_point_count(row_axes) < machine.workers:
            raise FusionError(
                f"a multi-pass reduction needs at least {machine.workers} rows for parallelism, got "
                f"{estimate_point_count(row_axes)}"
            )
        is_transposing = len(reduced_axes) == 1 and any(
            _find_contiguous_axis(store) in reduced_axes for store in kernel.sink.src
        )
        max_length = (
            max(machine.max_strided_row, machine.max_transposed_row) if is_transposing else machine.max_strided_row
        )
        if contiguous_axis not in reduced_axes and estimate_point_count(reduced_axes) > max_length:
            raise FusionError(
                f"a second pass over a strided axis of {estimate_point_count(reduced_axes)} elements would miss the "
                "cache, "
                f"and the limit is {max_length}"
            )


def _require_same_reduction_layout(kernel: KernelAnalysis, all_axes: frozenset[UOp]) -> None:
    """Reject an alignment that paired axes of equal extent so that one reduction is transposed relative to another."""
    contiguous_axis_sets = [
        {_find_contiguous_axis(load) for load in toposort(node) if load.op is Op.LOAD and load.index.free == all_axes}
        - {None}
        for node in kernel.combining_ops
    ]
    if any(first.isdisjoint(second) for first, second in itertools.combinations(filter(None, contiguous_axis_sets), 2)):
        raise FusionError("the inputs of the reductions have different contiguous axes")
