"""The state that the schedule primitives transform: a kernel, its loop order, and the kind of each axis."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from .. import ir
from ..ir import Op, UOp
from ..ir.uop import RANGED_OPS
from ..machine import Machine
from .handles import Revision
from .kinds import AxisKind, IllegalSchedule

_NESTING_RANK = {AxisKind.PARALLEL: 0, AxisKind.SERIAL: 1, AxisKind.THREAD: 2, AxisKind.UNROLL: 3, AxisKind.VECTOR: 4}


@dataclass(frozen=True)
class ScheduleState:
    revision: Revision
    order: tuple[str, ...]  # Every axis, outermost first.
    kinds: Mapping[str, AxisKind] = field(default_factory=dict)
    machine: Machine = field(default_factory=Machine)

    @property
    def sink(self) -> UOp:
        return self.revision.sink

    @property
    def nodes(self) -> list[UOp]:
        """The nodes in topological order. A node's index is its number in the printed IR."""
        return self.revision.nodes

    @property
    def axes(self) -> dict[str, UOp]:
        return self.revision.axes

    def get_axis(self, name: str) -> UOp:
        if name not in self.axes:
            raise IllegalSchedule(f"there is no axis {name!r}; the axes are {', '.join(self.axes)}")
        return self.axes[name]

    def get_kind(self, axis: UOp) -> AxisKind:
        return self.kinds.get(axis.arg, AxisKind.SERIAL)

    def sort_axes(self, axes: Iterable[UOp]) -> list[UOp]:
        """Sort `axes` by nesting: loops from the outermost, then thread axes, unrolled axes and the vector axis."""
        return sorted(axes, key=lambda axis: (_NESTING_RANK[self.get_kind(axis)], self.order.index(axis.arg)))

    def find_enclosing_guards(self, value: UOp) -> list[UOp]:
        """Return the bounds guards of padded axes that hold at every use of `value`."""
        guards_by_node: dict[UOp, list[UOp]] = {self.sink: []}
        for node in reversed(self.nodes):
            guards = guards_by_node[node]
            if node.op is Op.LOAD:
                guards = []
            elif node.op in RANGED_OPS:
                inherited = [guard for guard in guards if guard.free <= node.free] if node.op is Op.REDUCE else []
                guards = [guard for guard in ir.split_conjuncts(node.mask) if guard.op is Op.INSIDE] + inherited
            for source in node.src:
                guards_by_node[source] = [guard for guard in guards_by_node.get(source, guards) if guard in guards]
        return guards_by_node[value]

    def get_inner_axes(self, axes: Iterable[UOp], at: str | None) -> list[UOp]:
        """Return those of `axes` that are nested inside loop `at`, outermost first. With `at=None`, return all."""
        depth = self.order.index(self.get_axis(at).arg) if at else -1
        return self.sort_axes(
            axis for axis in axes if self.order.index(axis.arg) > depth or not self.get_kind(axis).is_loop
        )
