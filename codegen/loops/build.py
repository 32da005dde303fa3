"""Arranges the statements of a schedule in loops.

Each array is filled in the outermost loop where all its dependencies are available. Statements over the same axis share
a loop, unless one needs the final result of the other.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

from .. import ir
from ..ir import Op, UOp
from ..schedule import AxisKind, IllegalSchedule, Schedule
from .locals import LocalArrays, PendingStatement
from .nest import Body, Loop, LoopNest, Statement, Write

Key = TypeVar("Key", bound=Hashable)


def build_loop_nests(schedule: Schedule, prefix: str = "") -> tuple[list[LoopNest], dict[UOp, UOp]]:
    """Return the loop nests of `schedule`, one per launch, and the length of each temporary buffer between them."""
    arrays = LocalArrays(schedule, prefix=prefix)
    outputs = arrays.lower_outputs()
    builder = _LoopBuilder(arrays)

    def get_parallel_axes(statement: PendingStatement) -> tuple[UOp, ...]:
        return tuple(axis for axis in statement.loops if schedule.get_kind(axis) is AxisKind.PARALLEL)

    loop_nests = []
    groups, filled = builder.group_by_loop(
        outputs, frozenset(), lambda array: array.op is Op.BUFFER, get_parallel_axes, share_loops=False
    )
    for parallel, statements in groups:
        loop_nests.append(LoopNest(parallel, builder.build_body(statements, parallel, filled), schedule.kinds))
    return loop_nests, arrays.temporaries


class _LoopBuilder:
    def __init__(self, arrays: LocalArrays) -> None:
        self.arrays = arrays
        self._local_loads: dict[PendingStatement, list[UOp]] = {}

    def get_local_loads(self, statement: PendingStatement) -> list[UOp]:
        """Return the loads in `statement` from arrays that the kernel defines."""
        if statement not in self._local_loads:
            nodes = ir.toposort(*statement.stores)
            self._local_loads[statement] = [n for n in nodes if n.op is Op.LOAD and n.array in self.arrays.definitions]
        return self._local_loads[statement]

    def find_dependencies(
        self, statement: PendingStatement, filled: frozenset[UOp], is_ready: Callable[[UOp], bool]
    ) -> list[UOp]:
        """Return the loads that `statement` needs from unfilled arrays that satisfy `is_ready`.

        The search continues through the producers of arrays that are filled in inner loops.
        """
        dependencies, pending, seen = [], [statement], {statement}
        while pending:
            for load in self.get_local_loads(pending.pop()):
                if load.array in filled:
                    continue
                if is_ready(load.array):
                    dependencies.append(load)
                elif (inner_producer := self.arrays.definitions[load.array]) not in seen:
                    seen.add(inner_producer)
                    pending.append(inner_producer)
        return dependencies

    def group_by_loop(
        self,
        statements: Sequence[PendingStatement],
        filled: frozenset[UOp],
        is_ready: Callable[[UOp], bool],
        get_loop: Callable[[PendingStatement], Key],
        share_loops: bool = True,
    ) -> tuple[list[tuple[Key, list[PendingStatement]]], frozenset[UOp]]:
        """Group `statements` and their producers at this loop level by `get_loop`, each as early as it can run.

        Return the groups, and `filled` extended by the arrays that they write.
        """
        rounds: dict[PendingStatement, int] = {}
        added: set[UOp] = set()
        # A stage that shares its outer loops with its consumers must still precede them in the inner loops.
        in_progress = {store.array for statement in statements for store in statement.stores}
        filled -= in_progress

        def assign_round(statement: PendingStatement) -> int:
            if statement not in rounds:
                earliest = 0
                for load in self.find_dependencies(
                    statement, filled, lambda array: array in in_progress or is_ready(array)
                ):
                    producer = self.arrays.definitions[load.array]
                    added.update(store.array for store in producer.stores)
                    loop = get_loop(producer)
                    can_share_loop = share_loops and (
                        loop is None or (loop is get_loop(statement) and _is_store_forwarded(producer, load))
                    )
                    producer_round = assign_round(producer)
                    earliest = max(earliest, producer_round if can_share_loop else producer_round + 1)
                rounds[statement] = earliest
            return rounds[statement]

        for statement in statements:
            assign_round(statement)
        groups: dict[tuple[int, Key], list[PendingStatement]] = {}
        for statement in sorted(rounds, key=lambda statement: (rounds[statement], get_loop(statement) is not None)):
            groups.setdefault((rounds[statement], get_loop(statement)), []).append(statement)
        return [(loop, members) for (_, loop), members in groups.items()], filled | added | in_progress

    def build_body(
        self, statements: Sequence[PendingStatement], open_loops: tuple[UOp, ...], filled: frozenset[UOp]
    ) -> Body:
        schedule = self.arrays.schedule

        def is_ready(array: UOp) -> bool:
            return all(axis in open_loops or not schedule.get_kind(axis).is_loop for axis in array.free)

        def get_next_loop(statement: PendingStatement) -> UOp | None:
            return next((axis for axis in statement.loops if axis not in open_loops), None)

        body: list[Statement] = []
        groups, filled = self.group_by_loop(statements, filled, is_ready, get_next_loop)
        for axis, members in groups:
            if axis is None:
                body += (self._build_write(member, open_loops) for member in members)
                continue
            initializers = [member.initializer for member in members if member.initializer and member.loops[0] is axis]
            for initializer in (*initializers, *self._find_carry_initializers(members, axis, filled)):
                body += self.build_body([initializer], open_loops, filled)
            body.append(Loop(axis, self.build_body(members, (*open_loops, axis), filled)))
        return tuple(body)

    def _find_carry_initializers(
        self, statements: list[PendingStatement], axis: UOp, filled: frozenset[UOp]
    ) -> list[PendingStatement]:
        """Return the initializers of the scans that `statements` need and whose outermost loop is `axis`."""
        carries_at_axis = [carry for carry in self.arrays.carries.values() if carry.outer_loop is axis]
        return [
            carry.initializer
            for carry in carries_at_axis
            if any(
                self.find_dependencies(statement, filled, self._make_snapshot_predicate(carry.initializer))
                for statement in statements
            )
        ]

    def _make_snapshot_predicate(self, initializer: PendingStatement) -> Callable[[UOp], bool]:
        return lambda array: self.arrays.definitions[array].stores[0].array is initializer.stores[0].array

    def _build_write(self, statement: PendingStatement, open_loops: tuple[UOp, ...]) -> Write:
        if carry := self.arrays.carries.get(statement.stores[0].array):
            inner_loops = open_loops[open_loops.index(carry.outer_loop) :] if statement is not carry.initializer else ()
            if unrelated_loops := [axis.arg for axis in inner_loops if axis not in carry.allowed_loops]:
                raise IllegalSchedule(
                    f"loop {unrelated_loops[0]} would repeat steps of the scan over {carry.outer_loop.arg}: "
                    f"reorder it outside {carry.outer_loop.arg}"
                )
        return Write(statement.stores)


def _is_store_forwarded(producer: PendingStatement, load: UOp) -> bool:
    """Return whether `load` reads the stage element that `producer` writes in the same iteration."""
    return producer.initializer is None and producer.stores[0].index is load.index
