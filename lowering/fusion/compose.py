"""Compose kernels into one, in which each intermediate is a named stage that a schedule can move with `compute_at`."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Sequence
from typing import NamedTuple

from uopc.codegen import ir
from uopc.codegen.analysis.kernel import KernelAnalysis, sort_by_name
from uopc.codegen.analysis.regions import infer_coordinates
from uopc.codegen.analysis.statements import find_loaded_arrays
from uopc.codegen.ir import ONE, TRUE, Op, UOp, get_size_hint
from uopc.codegen.ir.index import (
    compute_bound,
    compute_offset,
    get_row_major_strides,
    multiply_indices,
    split_linear_term,
    unflatten_index,
)
from uopc.codegen.ir.uop import RANGED_OPS
from uopc.codegen.schedule.coalesce import coalesce_axes
from uopc.codegen.schedule.legality import format_axes

from ..plan import Kernel, Storage
from .align import FusionError
from .bounds import build_column_mask, mask_columns
from .dependency_graph import merge_kernels


class Composition(NamedTuple):
    kernel: Kernel
    prologue: Sequence[Kernel] = ()  # The kernels that compute the bounds in its masks.


def compose_kernels(kernels: Sequence[Kernel], matrices: Collection[Storage] = ()) -> Composition:
    """Return one kernel for `kernels`, which have their producers first, or raise `FusionError`.

    By default, only the last kernel's results are outputs. If `matrices` are given, they are the intermediates, and
    all the outputs iterate over the same axes of those matrices.
    """
    intermediates = {s.name for s in matrices or (storage for kernel in kernels[:-1] for storage in kernel.written)}
    merged = merge_kernels(kernels, kernels[0].sink)
    sinks = [_rename_axes(kernel.sink, f"_{number}") for number, kernel in enumerate(kernels)]
    prologue: Sequence[Kernel] = ()
    if matrices:
        sinks, prologue = _align_on_matrices(sinks, intermediates, merged)
    producers = [n for n, sink in enumerate(sinks) if any(store.array.arg in intermediates for store in sink.src)]
    for number in reversed(producers):
        if outputs := [store.array.arg for store in sinks[number].src if store.array.arg not in intermediates]:
            raise FusionError(f"a producer must store only intermediates, but one stores the output {outputs[0]}")
        sinks[number] = _rename_axes(prepare_producer(sinks[number], sinks[number + 1 :]), f"_{number}")
    stages: dict[UOp, UOp] = {}
    for number in producers:
        for store in ir.replace_nodes(sinks[number], stages).src:
            length = compute_bound(store.index, upper=True) + 1
            name = f"stage{len(stages)}"
            stages[store.array] = ir.stage(length, store.index, store.values[0], store.ranges, store.mask, name)
    stores = (store for number, sink in enumerate(sinks) if number not in producers for store in sink.src)
    composed = ir.replace_nodes(ir.sink(stores), stages)
    written = {store.array.arg for sink in sinks for store in sink.src}
    loaded = (array.arg for array in find_loaded_arrays(composed) if array.op is Op.BUFFER)
    if unstaged := sorted(written.intersection(loaded)):
        raise FusionError(f"the group reads {unstaged[0]}, which is its own output or is stored with another dtype")
    buffers = {**merged.buffers, **(prologue[-1].buffers if prologue else {})}
    kernel = dataclasses.replace(merged, sink=composed, buffers=buffers, boundaries=kernels[0].boundaries)
    return Composition(kernel, prologue)


def prepare_producer(sink: UOp, consumers: Sequence[UOp]) -> UOp:
    """Return `sink` with axes in which `consumers` read rectangular regions of it."""
    if len({frozenset(store.ranges) for store in sink.src}) > 1 or ir.find_nodes(sink, Op.CHECK, Op.SCAN):
        raise FusionError("a producer with a run-time check, a scan or stores over different axes cannot be tiled")
    loads = [load for consumer in consumers for load in ir.find_nodes(consumer, Op.LOAD)]

    def is_rectangular(load: UOp, store: UOp) -> bool:
        point = infer_coordinates(load, store)
        divisions = (node for node in ir.toposort(*(point or {}).values()) if node.op is Op.MOD)
        return point is not None and set(divisions) <= set(ir.toposort(load.index))

    def has_rectangular_reads(sink: UOp) -> bool:
        return all(is_rectangular(load, store) for store in sink.src for load in loads if load.array is store.array)

    if has_rectangular_reads(sink):
        return sink
    if has_rectangular_reads(coalesced := coalesce_axes(sink)):  # A consumer may have fewer axes.
        return coalesced
    raise FusionError("the consumer reads a non-rectangular region of the producer")


def _rename_axes(sink: UOp, suffix: str) -> UOp:
    def rename_axis(node: UOp, src: tuple[UOp, ...]) -> UOp:
        return ir.axis(node.arg + suffix, *src) if node.op is Op.RANGE else node.with_src(src)

    return ir.transform_graph(sink, rename_axis)


def _align_on_matrices(sinks: list[UOp], matrices: Collection[str], template: Kernel) -> tuple[list[UOp], list[Kernel]]:
    """Return `sinks` over common task, member, row and column axes, and the kernels that bound the columns.

    Matrices that one sum covers, such as the heads of a query group, are the members of one task.
    """
    matrix_axes = [_find_matrix_axes(KernelAnalysis(sink), matrices) for sink in sinks]
    if len(shapes := {(axes[-2].extent, axes[-1].extent) for axes in matrix_axes}) > 1:
        raise FusionError(f"the kernels index the matrices with {len(shapes)} different shapes, expected 1")
    reduced = {axis for sink in sinks for node in ir.find_nodes(sink, Op.REDUCE) for axis in node.ranges}
    member_counts = {multiply_indices(a.extent for a in axes[:-2] if a in reduced) for axes in matrix_axes} - {ONE}
    if len(member_counts) > 1:
        raise FusionError(f"the reductions cover {len(member_counts)} different batch extents, expected 1")
    member_count = next(iter(member_counts), ONE)
    *batch, first_row, first_column = matrix_axes[0]
    task_count = multiply_indices(axis.extent for axis in batch) // member_count
    tasks, members = (
        () if n is ONE else (ir.axis(name, n),) for name, n in (("task", task_count), ("member", member_count))
    )
    row, column = ir.axis("row", first_row.extent), ir.axis("column", first_column.extent)

    aligned, values = [], dict[UOp, UOp]()
    for sink, (*batch, own_row, own_column) in zip(sinks, matrix_axes, strict=True):
        summed = [axis for axis in batch if axis in reduced]
        if batch[len(batch) - len(summed) :] != summed:
            raise FusionError(f"a sum must cover the last axes of {format_axes(batch)}, got {format_axes(summed)}")
        factors = {tasks: batch[: len(batch) - len(summed)], members: summed} if summed else {(*tasks, *members): batch}
        loops: dict[UOp, tuple[UOp, ...]] = {}
        for new_axes, old_axes in (*factors.items(), ((row,), [own_row]), ((column,), [own_column])):
            if any(
                set() < set(old_axes).intersection(n.ranges) < set(old_axes) for n in ir.find_nodes(sink, *RANGED_OPS)
            ):
                raise FusionError(f"a loop nest must cover all or none of the batch axes {format_axes(old_axes)}")
            flat = compute_offset(new_axes, get_row_major_strides(axis.extent for axis in new_axes))
            values |= zip(old_axes, unflatten_index(flat, [axis.extent for axis in old_axes]), strict=True)
            loops |= dict.fromkeys(old_axes, new_axes)
        aligned.append(ir.reindex_axes(sink, {axis: values[axis] for axis in loops}, loops))
    if (bounds := build_column_mask(sinks, matrix_axes, matrices, template)) is None:
        return aligned, []
    mask = ir.substitute_axes(bounds.mask, values)
    return [mask_columns(sink, mask, (row, column), matrices) for sink in aligned], bounds.kernels


def _find_matrix_axes(kernel: KernelAnalysis, matrices: Collection[str]) -> list[UOp]:
    """Return the batch axes, the row axis and the column axis with which `kernel` indexes `matrices`."""
    index, *others = {access.index for access in kernel.accesses if access.array.arg in matrices}
    axes = sorted(sort_by_name(index.free), key=lambda axis: -get_size_hint(split_linear_term(index, axis)[0]))
    is_dense = index is compute_offset(tuple(axes), get_row_major_strides(axis.extent for axis in axes))
    if others or len(axes) < 2 or not is_dense:
        raise FusionError("expected one dense row-major index over full rows of the matrices")
    is_masked = any(node.mask is not TRUE for node in kernel.combining_ops)
    if is_masked or ir.find_nodes(kernel.sink, Op.CHECK, Op.SCAN) or any(axis.extent.free for axis in kernel.axes):
        raise FusionError("a kernel with a run-time check, a scan, a masked sum or a variable extent cannot be tiled")
    return axes
