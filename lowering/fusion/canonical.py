"""Rename a kernel's buffers and axes by position, so that identical layers of a model intern to the same node."""

from __future__ import annotations

import dataclasses

from uopc.codegen import ir
from uopc.codegen.ir import Op, UOp
from uopc.codegen.ir.uop import RANGED_OPS, WRITE_OPS

from ..plan import Kernel


def canonicalize_kernel(kernel: Kernel) -> Kernel:
    nodes = ir.toposort(kernel.sink)
    outputs = list(dict.fromkeys(store.array for store in kernel.sink.src))
    inputs = [node for node in nodes if node.op is Op.BUFFER and node not in outputs]
    renamed: dict[UOp, UOp] = {}
    for prefix, arrays in (("in", inputs), ("out", outputs)):
        renamed |= {array: ir.buffer(f"{prefix}{number}", array.dtype) for number, array in enumerate(arrays)}
    buffers = {new.arg: kernel.buffers[old.arg] for old, new in renamed.items()}

    ranged = [node for node in nodes if node.op in RANGED_OPS]
    reduced = dict.fromkeys(axis for node in ranged if node.op not in WRITE_OPS for axis in node.ranges)
    parallel = dict.fromkeys(axis for node in ranged for axis in node.ranges if axis not in reduced)
    names = {axis: f"{prefix}{n}" for prefix, axes in (("i", parallel), ("r", reduced)) for n, axis in enumerate(axes)}
    for axis in sorted(names, key=lambda axis: len(axis.extent.free)):
        renamed[axis] = ir.axis(names[axis], ir.replace_nodes(axis.extent, renamed))
    return dataclasses.replace(kernel, sink=ir.replace_nodes(kernel.sink, renamed), buffers=buffers)
