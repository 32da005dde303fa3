"""The loop nest: a kernel as statements whose operands are UOps."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import NamedTuple

from ..ir import Op, UOp, toposort
from ..schedule import AxisKind


class Space(StrEnum):
    REGISTER = "register"  # Indexed only by non-loop axes: one variable per element or vector.
    MEMORY = "memory"  # An array that is private to one task.
    SHARED = "shared"  # An array that the threads of a GPU block share.


class Local(NamedTuple):
    name: str
    space: Space
    is_stage: bool = False  # Written once and then read-only, unlike an accumulator.


@dataclass(frozen=True)
class Write:
    """Simultaneous STOREs: every value is computed before any is written.

    The remaining ranges of a STORE are thread, unrolled or vector axes, not loops.
    """

    stores: tuple[UOp, ...]


@dataclass(frozen=True)
class Loop:
    axis: UOp
    body: Body


@dataclass(frozen=True)
class Barrier:
    """Synchronises the threads of a GPU block."""


@dataclass(frozen=True)
class Define:
    """Computes one value. The second field holds the nodes that only the slow path of a "rarely" intrinsic needs."""

    node: UOp
    slow_path: Body = ()


type Statement = Write | Loop | Barrier | Define
type Body = tuple[Statement, ...]


@dataclass(frozen=True)
class LoopNest:
    """One launch: `body` runs once for each point of the `parallel` axes. A kernel's launches run sequentially."""

    parallel: tuple[UOp, ...]
    body: Body
    kinds: Mapping[str, AxisKind]

    def get_axis_kind(self, axis: UOp) -> AxisKind:
        return self.kinds.get(axis.arg, AxisKind.SERIAL)

    def map_writes(self, rewrite: Callable[[Write], Body]) -> LoopNest:
        return replace(self, body=map_writes(self.body, rewrite))

    def map_nodes(self, rewrite: Callable[[UOp], UOp]) -> LoopNest:
        return replace(self, body=map_nodes(self.body, rewrite))


def iter_writes(body: Body) -> Iterator[Write]:
    for statement in body:
        if isinstance(statement, Loop):
            yield from iter_writes(statement.body)
        elif isinstance(statement, Write):
            yield statement


def collect_nodes(body: Body) -> list[UOp]:
    return toposort(*(store for write in iter_writes(body) for store in write.stores))


def map_writes(body: Body, rewrite: Callable[[Write], Body]) -> Body:
    statements: list[Statement] = []
    for statement in body:
        if isinstance(statement, Write):
            statements += rewrite(statement)
        elif isinstance(statement, Loop):
            statements.append(Loop(statement.axis, map_writes(statement.body, rewrite)))
        else:
            statements.append(statement)
    return tuple(statements)


def map_nodes(body: Body, rewrite: Callable[[UOp], UOp]) -> Body:
    """Apply `rewrite` to every store and loop axis in `body`, and remove the statements that become dead."""
    statements: list[Statement] = []
    for statement in body:
        if isinstance(statement, Write):
            statements += build_live_writes(tuple(map(rewrite, statement.stores)))
        elif not isinstance(statement, Loop):
            statements.append(statement)
        elif inner := map_nodes(statement.body, rewrite):
            statements.append(Loop(rewrite(statement.axis), inner))
    return tuple(statements)


def build_live_writes(stores: tuple[UOp, ...]) -> Body:
    """Return one write of the `stores` whose mask is not constant false, or an empty body if there are none."""
    stores = tuple(store for store in stores if store.mask.op is not Op.CONST or store.mask.arg)
    return (Write(stores),) if stores else ()
