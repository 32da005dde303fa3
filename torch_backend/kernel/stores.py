"""Convert a kernel's statements to stores, and prove that they write each output element exactly once."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from uopc.codegen import ir
from uopc.codegen.ir import Op, UOp, monoids
from uopc.codegen.ir.dtype import INDEX, INT32
from uopc.codegen.ir.index import compute_offset, get_row_major_strides
from uopc.codegen.ir.interpret import interpret_kernel
from uopc.lowering.dtypes import convert_value
from uopc.lowering.plan import Storage

from .loops import build_reduction
from .trace import KernelError, Statement, has_empty_loop
from .values import convert_node, get_common_dtype

# Four nested triangular loops cover 1/24 of their bounding box. Beyond that ratio, stores are taken to collide.
MAX_POINTS_PER_ELEMENT = 24


def build_sink(statements: Sequence[Statement], outputs: Sequence[Storage]) -> UOp:
    """Return the sink that stores `statements` to `outputs`. A scatter's output must be zero-initialised."""
    stores = []
    for output in outputs:
        output_statements = (
            s for s in statements if s.output == output.name and not has_empty_loop(_get_output_loops(s))
        )
        merged = _merge_accumulations([_reduce_accumulation(statement) for statement in output_statements])
        is_scatter = any(_is_data_dependent(subscript) for statement in merged for subscript in statement.index)
        if is_scatter:
            _require_safe_scatter(merged[0], len(statements))
        else:
            _require_single_write(merged, output)
        array, combine = ir.buffer(output.name, output.dtype), monoids.SUM if is_scatter else None
        for statement in merged:
            value = convert_value(statement.value, output.dtype).cast(output.dtype)
            stores.append(
                ir.store(
                    array, compute_offset(statement.index, output.strides), value, statement.loops, combine=combine
                )
            )
    return ir.sink(stores)


def _is_data_dependent(subscript: UOp) -> bool:
    return bool(ir.find_nodes(subscript, Op.CAST))


def _get_output_loops(statement: Statement) -> tuple[UOp, ...]:
    """Return the loops of `statement` that are not reduced."""
    subscript_axes = {axis for subscript in statement.index for axis in subscript.free}
    return tuple(axis for axis in statement.loops if axis in subscript_axes or not statement.is_accumulation)


def _reduce_accumulation(statement: Statement) -> Statement:
    """Rewrite `c[i] += x` as a sum over the enclosing loops that the subscripts do not depend on."""
    output_loops, value = _get_output_loops(statement), statement.value
    is_matmul = False
    if value.op is Op.MUL and value.dtype.is_float:
        left_axes, right_axes = (operand.free.intersection(output_loops) for operand in value.src)
        is_matmul = bool(left_axes - right_axes and right_axes - left_axes)
    reduction_axes = [axis for axis in statement.loops if axis not in output_loops]
    if reduction_axes:
        value = build_reduction(monoids.DOT if is_matmul else monoids.SUM, value, reduction_axes)
    return replace(statement, value=value, loops=output_loops)


def _merge_accumulations(statements: Sequence[Statement]) -> list[Statement]:
    """Merge each `+=` into the earlier statement that has the same subscripts and loops."""
    merged: list[Statement] = []
    for statement in statements:
        matching_indices = [
            index
            for index, earlier in enumerate(merged)
            if earlier.index == statement.index and set(earlier.loops) == set(statement.loops)
        ]
        if statement.is_accumulation and matching_indices:
            earlier = merged[matching_indices[0]]
            dtype = get_common_dtype([earlier.value.dtype, statement.value.dtype], min_dtype=INDEX)
            initial, addend = convert_node(earlier.value, dtype), convert_node(statement.value, dtype)
            total = addend if initial is initial.as_operand(0) else initial + addend
            merged[matching_indices[0]] = replace(earlier, value=total)
        else:
            merged.append(statement)
    return merged


def _require_safe_scatter(statement: Statement, statement_count: int) -> None:
    name = statement.output
    if not statement.is_accumulation or statement_count > 1:
        raise KernelError(
            f"stores to {name} at loaded indices may collide, or leave elements unwritten: "
            "write them as one `+=`, the kernel's only statement, which starts from zeros"
        )
    if any(
        subscript.op not in (Op.RANGE, Op.CONST) and not _is_data_dependent(subscript) for subscript in statement.index
    ):
        raise KernelError(
            f"in a store at a loaded index, each other subscript of {name} must be a loop variable or a constant"
        )


def _require_single_write(statements: Sequence[Statement], output: Storage) -> None:
    name, shape = output.name, [extent.arg for extent in output.shape]
    for statement in statements:
        subscript_axes = {axis for subscript in statement.index for axis in subscript.free}
        if unused := [axis for axis in statement.loops if axis not in subscript_axes and axis.extent.high > 1]:
            raise KernelError(
                f"stores collide: every iteration of the loop {unused[0].arg} writes the same element of {name}; "
                "to accumulate, use `+=` or `sum`"
            )
        point_count, element_count = math.prod(axis.extent.high for axis in statement.loops), math.prod(shape)
        if point_count > MAX_POINTS_PER_ELEMENT * element_count:
            raise KernelError(
                f"stores collide: {name} has {element_count} elements, but its loops span {point_count} points"
            )
    if len(statements) == 1 and _is_full_store(statements[0], output):
        return
    counts, array = np.zeros(math.prod(shape), np.int32), ir.buffer("counts", INT32)
    for statement in statements:
        offset = compute_offset(statement.index, get_row_major_strides(output.shape))
        increment = ir.store(array, offset, ir.const(1, INT32), statement.loops, combine=monoids.SUM)
        interpret_kernel(ir.sink([increment]), {"counts": counts})
    for is_invalid, message in (
        (counts > 1, "stores collide: {} is written more than once"),
        (counts < 1, "{} is never written"),
    ):
        if is_invalid.any():
            index_text = ", ".join(map(str, np.unravel_index(is_invalid.argmax(), shape)))
            raise KernelError(message.format(f"{name}[{index_text}]"))


def _is_full_store(statement: Statement, output: Storage) -> bool:
    """Return whether each subscript is a distinct loop over its full dimension, so that no write count is needed."""
    pairs = zip(statement.index, output.shape, strict=True)
    has_full_extents = all(subscript.op is Op.RANGE and subscript.extent is extent for subscript, extent in pairs)
    return has_full_extents and len(statement.loops) == len(set(statement.index)) == len(statement.index)
