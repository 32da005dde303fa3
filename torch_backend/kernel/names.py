"""Mangle users' names, which could be keywords or collide with the compiler's identifiers in generated code."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Sequence

from uopc.codegen import ir
from uopc.codegen.ir import Op, UOp
from uopc.codegen.schedule import Schedule
from uopc.codegen.schedule.handles import Revision


def mangle_name(prefix: str, name: str) -> str:
    """Return an identifier that `prefix` makes unique. The sanitised `name` is appended only for readability."""
    return f"{prefix}_{re.sub('[^A-Za-z0-9]+', '_', name).strip('_')[:40]}".rstrip("_")


def mangle_buffer_names(names: Sequence[str]) -> dict[str, str]:
    return {name: mangle_name(f"b{number}", name) for number, name in enumerate(names)}


def mangle_schedule(schedule: Schedule, buffers: dict[str, str]) -> Schedule:
    axes = {name: mangle_name(f"a{number}", name) for number, name in enumerate(schedule.order)}

    def rename_node(node: UOp, src: tuple[UOp, ...]) -> UOp:
        if node.op is Op.RANGE:
            return ir.axis(axes[node.arg], *src)
        return ir.buffer(buffers[node.arg], node.dtype) if node.op is Op.BUFFER else node.with_src(src)

    kinds = {axes[name]: kind for name, kind in schedule.kinds.items()}
    sink = ir.transform_graph(schedule.sink, rename_node)
    mangled = dataclasses.replace(schedule, revision=Revision(sink), order=tuple(axes.values()), kinds=kinds)
    if schedule.outlined is None:
        return mangled
    _, args, options = schedule.steps[-1]  # `outline`, whose result holds the user's names too.
    args, options = [axes.get(value, value) for value in args], {k: axes.get(v, v) for k, v in options.items()}
    return dataclasses.replace(
        mangled, outlined=dataclasses.replace(mangled, outlined=None).outline(*args, **options).outlined
    )
