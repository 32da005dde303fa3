"""Prints loop nests as text. A value with one use is printed inline; the others are named `%n`."""

from __future__ import annotations

from collections import Counter

from ..ir import Op, UOp, toposort
from ..ir.dtype import VOID
from ..ir.printer import Text, format_node, is_inline
from ..schedule import AxisKind
from .linearize import get_array_name
from .nest import Barrier, Body, Define, Loop, LoopNest, Write, collect_nodes

MAX_NESTED_LENGTH = 60  # In characters. A longer expression gets its own line.


def format_loop_nest(phase: LoopNest) -> str:
    printer = _LoopNestPrinter(phase)
    for local in {get_array_name(node): node for node in collect_nodes(phase.body) if node.op is Op.LOCAL}.values():
        length = printer.format_value(local.src[0], "")
        printer.lines.append(f"{local.arg.space} {get_array_name(local)}: {local.dtype!r}[{length}]")
    body = phase.body
    for axis in reversed(phase.parallel):
        body = (Loop(axis, body),)
    printer.emit_body(body, "")
    return "\n".join(printer.lines)


class _LoopNestPrinter:
    def __init__(self, phase: LoopNest) -> None:
        self.phase = phase
        self.lines: list[str] = []
        self.texts: dict[UOp, Text] = {}
        self.inline: set[UOp] = set()
        self.use_counts = Counter(source for node in collect_nodes(phase.body) for source in node.src)
        self.value_count = 0

    def emit_body(self, body: Body, indent: str) -> None:
        for statement in body:
            match statement:
                case Loop(axis, inner):
                    self.lines.append(f"{indent}{self.format_header(axis, indent)}:")
                    in_scope = dict(self.texts)
                    self.emit_body(inner, indent + "  ")
                    self.texts = in_scope
                case Write(stores):
                    for store in stores:
                        self.emit_store(store, indent)
                case Define(node) if self.use_counts[node] > 1:
                    self.format_value(node, indent)
                case Barrier():
                    self.lines.append(f"{indent}barrier")

    def format_header(self, axis: UOp, indent: str) -> str:
        kind = self.phase.get_axis_kind(axis)
        return f"{'for' if kind is AxisKind.SERIAL else kind} {axis.arg} < {self.format_value(axis.extent, indent)}"

    def emit_store(self, store: UOp, indent: str) -> None:
        scalar_store = store.with_src(store.src[:4])
        for source in scalar_store.src:
            self.format_value(source, indent)
        implicit = ", ".join(self.format_header(axis, indent) for axis in store.ranges)
        self.lines.append(indent + format_node(scalar_store, self.texts).text + (f"  # {implicit}" if implicit else ""))

    def format_value(self, root: UOp, indent: str) -> str:
        for node in toposort(root, skip=self.texts):
            if node.op is Op.LOCAL or node.op is Op.LANE:
                self.texts[node] = Text(get_array_name(node) if node.op is Op.LOCAL else f"lanes({node.lanes})")
                continue
            formatted = format_node(node, self.texts)
            if is_inline(node, formatted, self.inline):
                self.inline.add(node)
            elif self.use_counts[node] > 1 or len(formatted.text) > MAX_NESTED_LENGTH or node.dtype is VOID:
                lanes = f"x{node.lanes}" if node.lanes > 1 else ""
                annotation = "" if node.dtype is VOID else f": {node.dtype!r}{lanes}"
                self.lines.append(f"{indent}%{self.value_count}{annotation} = {formatted.text}")
                formatted = Text(f"%{self.value_count}")
                self.value_count += 1
            self.texts[node] = formatted
        return self.texts[root].text
