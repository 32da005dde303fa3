"""Handles: references to values and axes that stay valid while schedule steps rebuild the IR.

Each rewrite of a kernel creates a `Revision` that keeps the rewrite's memo. A handle is a node of one revision, and is
forwarded through the memos of the later revisions only when it is used.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from .. import ir
from ..ir import Op, UOp
from .kinds import IllegalSchedule

type Memo = Mapping[UOp, UOp]
# A handle, a node of the current IR, its number in the printed IR, a label, or the name of a buffer.
type ValueReference = Handle | UOp | int | str


@dataclass(frozen=True, eq=False)
class Revision:
    """One version of a kernel, and the mapping to it from the nodes and the axes of the version `parent`."""

    sink: UOp
    parent: Revision | None = field(default=None, repr=False)
    # A node maps to itself in a memo that lacks it. A rewrite that copies nodes has one more memo for each copy.
    memos: Sequence[Memo] = field(default=(), repr=False)
    renamed_axes: Mapping[str, Sequence[str]] = field(default_factory=dict)

    @cached_property
    def numbers(self) -> dict[UOp, int]:
        """The number of each node in the printed IR."""
        return {node: number for number, node in enumerate(self.nodes)}

    @cached_property
    def nodes(self) -> list[UOp]:
        return ir.toposort(self.sink)

    @cached_property
    def axes(self) -> dict[str, UOp]:
        return {node.arg: node for node in self.nodes if node.op is Op.RANGE}

    def forward_node(self, node: UOp) -> UOp | None:
        """Return what the parent's `node` became, by the first memo whose result is in the kernel, or else None."""
        for memo in self.memos or ({},):
            if (candidate := memo.get(node, node)) in self.numbers:
                return candidate
        return None


@dataclass(frozen=True)
class Handle:
    """A value or an axis of one revision. It resolves in every schedule that is derived from that revision."""

    revision: Revision = field(repr=False)
    node: UOp

    def resolve_value(self, target: Revision) -> UOp:
        node = self.node
        for revision in self._list_revisions(target):
            if (forwarded := revision.forward_node(node)) is None:
                raise IllegalSchedule(f"the value of {self} no longer exists: a later step rewrote it")
            node = forwarded
        return node

    def resolve_axes(self, target: Revision) -> list[UOp]:
        """Return the axes of `target` that this axis was split, merged, renamed or copied into."""
        if self.node.op is not Op.RANGE:
            raise IllegalSchedule(f"expected the handle of an axis, got {self}")
        names = {self.node.arg}
        for revision in self._list_revisions(target):
            names = {new for name in names for new in revision.renamed_axes.get(name, (name,)) if new in revision.axes}
        return [target.axes[name] for name in names]

    def trace_origins(self) -> Iterator[Handle]:
        """Yield this handle, and then a handle of the same value in each earlier revision that has that value."""
        revision, node = self.revision, self.node
        yield self
        while (parent := revision.parent) is not None:
            origin = next((old for old in parent.nodes if revision.forward_node(old) is node), None)
            if origin is None:
                return
            revision, node = parent, origin
            yield Handle(revision, node)

    def _list_revisions(self, target: Revision) -> list[Revision]:
        """Return the revisions after this handle's, up to `target`, oldest first."""
        revisions = []
        while target is not self.revision:
            if target.parent is None:
                raise IllegalSchedule(f"{self} belongs to a schedule that this one is not derived from")
            revisions.append(target)
            target = target.parent
        return revisions[::-1]
