"""A kernel's intermediate tensors. Each is a named stage, which a schedule can move with `compute_at`."""

from __future__ import annotations

from collections.abc import Sequence

from uopc.codegen import ir
from uopc.codegen.ir import Op, UOp
from uopc.codegen.ir.index import compute_offset, get_row_major_strides, multiply_indices

from .buffers import Buffer
from .trace import KernelError, get_current_trace


def build_producer(name: str | None, axes: Sequence[UOp], value: UOp) -> Buffer:
    """Return a buffer that holds `value` at each point of `axes`. The names of its loops start with `name`."""
    used_names = get_current_trace().producer_names
    name = f"producer{len(used_names)}" if name is None else name
    if not (isinstance(name, str) and name.isidentifier()) or name in used_names:
        raise KernelError(f"the name of a producer must be an identifier that no other producer has, got {name!r}")
    used_names.append(name)
    extents = [axis.extent for axis in axes]
    strides = get_row_major_strides(extents)

    def rename_axis(node: UOp, src: tuple[UOp, ...]) -> UOp:
        return ir.axis(f"{name}_{node.arg}", *src) if node.op is Op.RANGE else node.with_src(src)

    earlier_producers = {stage: stage for stage in ir.find_nodes(value, Op.STAGE)}
    stage = ir.stage(multiply_indices(extents), compute_offset(tuple(axes), strides), value, axes, name=name)
    stage = ir.transform_graph(stage, rename_axis, earlier_producers)

    def load_element(index: tuple[UOp, ...]) -> UOp:
        return ir.load(stage, compute_offset(index, strides)).cast(stage.dtype.compute_dtype)

    return Buffer(name, extents, stage.dtype, load_element)
