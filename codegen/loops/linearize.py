"""Defines each value in the outermost loop where its operands are available, just before its first use.

The order depends only on the graph. A statement's loads come first, grouped by buffer and in address order.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from ..ir import ONE, Op, UOp, toposort
from ..ir.index import get_terms
from .nest import Body, Define, Loop, LoopNest, Statement, Write

# The arithmetic of up to this many stores is interleaved for instruction-level parallelism. More would spill registers.
MAX_INTERLEAVED_STORES = 8


def linearize_loop_nest(phase: LoopNest) -> LoopNest:
    return dataclasses.replace(phase, body=_Linearizer().linearize_block(phase.body))


def get_array_name(array: UOp) -> str:
    return str(array.arg.name if array.op is Op.LOCAL else array.arg)


def _get_address_key(load: UOp) -> tuple[int, str, int, int]:
    name, offset = get_array_name(load.array), get_terms(load.index).get(ONE, 0)
    return len(name), name, (load.index - offset).key, offset


def _has_slow_path(node: UOp) -> bool:
    return node.op is Op.INTRINSIC and node.arg == "rarely"


class _Linearizer:
    def __init__(self) -> None:
        self.blocks: list[list[Statement]] = []
        self.depths: dict[UOp, int] = {}  # The block depth of each open loop's axis and of each value in scope.
        self.write_depths: dict[str, int] = {}  # The innermost open block with the last write to each local array.

    def linearize_block(self, body: Body, axis: UOp | None = None) -> Body:
        depth = len(self.blocks)
        self.blocks.append([])
        if axis is not None:
            self.depths[axis] = depth
        for statement in body:
            if isinstance(statement, Loop):
                self.define_values([statement.axis.extent])
                statement = Loop(statement.axis, self.linearize_block(statement.body, statement.axis))
            elif isinstance(statement, Write):
                operands = [source for store in statement.stores for source in store.src[:4]]
                undefined = toposort(*operands, skip=self.depths)
                loads = [node for node in undefined if node.op is Op.LOAD and node.array.op is not Op.STAGE]
                # A broadcast scalar occupies a vector register, so its load is delayed until its first use.
                lanes = max(store.lanes for store in statement.stores)
                loads = [load for load in loads if load.lanes > 1 or lanes == 1]
                # Exchanges between GPU warps are ordered by round, so that each round needs only one barrier.
                exchanges = sorted((node for node in undefined if node.op is Op.STAGE), key=lambda stage: stage.arg)
                is_interleaved = lanes > 1 and 1 < len(statement.stores) <= MAX_INTERLEAVED_STORES and not exchanges
                self.define_values(sorted(loads, key=_get_address_key))
                self.define_values([*exchanges, *operands], is_interleaved)
                self.write_depths |= {
                    get_array_name(s.array): depth for s in statement.stores if s.array.op is Op.LOCAL
                }
            self.blocks[depth].append(statement)
        self.depths = {node: level for node, level in self.depths.items() if level < depth}
        self.write_depths = {name: min(level, depth - 1) for name, level in self.write_depths.items()}
        return tuple(self.blocks.pop())

    def define_values(self, roots: Sequence[UOp], is_interleaved: bool = False) -> None:
        undefined = toposort(*roots, skip=self.depths)
        if any(map(_has_slow_path, undefined)):
            fast_path = set(roots)
            for node in reversed(undefined):
                if node in fast_path:
                    fast_path.update(node.src[:2] if _has_slow_path(node) else node.src)
            undefined = [node for node in undefined if node in fast_path]
        if is_interleaved:
            heights: dict[UOp, int] = {}
            for node in undefined:
                heights[node] = 1 + max((heights.get(source, 0) for source in node.src), default=0)
            undefined.sort(key=heights.__getitem__)
        for node in undefined:
            slow_path = toposort(node.src[2], skip=self.depths) if _has_slow_path(node) else []
            depth = max((self.depths.get(axis, 0) for axis in node.free), default=0)
            # A read of the accumulator must stay in the block that updates it.
            if node.op is Op.STATE:
                depth = len(self.blocks) - 1
            elif node.op is Op.LOAD:  # Peeling may have replaced the axes that tied an array to its loop.
                depth = max(depth, self.write_depths.get(get_array_name(node.array), 0))
            depth = max(depth, *(self.depths.get(source, 0) for source in node.src)) if node.src else depth
            self.depths[node] = depth
            self.blocks[depth].append(Define(node, tuple(map(Define, slow_path))))
