"""Builds the CPU-specific parts of a launch table: its size expressions, and the dependencies between launches."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence

from uopc.codegen import ir
from uopc.codegen.ir import Op, UOp
from uopc.codegen.program import Program
from uopc.lowering.plan import LaunchGroup

OPCODES = (
    *(Op.SIZE, Op.CONST, Op.ADD, Op.MUL, Op.FLOORDIV, Op.MOD, Op.MAX, Op.MIN),
    *(Op.LT, Op.LE, Op.EQ, Op.NE, Op.AND, Op.OR),
)


class SizeBytecode:
    """Bytecode that computes sizes from a call's symbols. An instruction is a slot, an opcode and two operands."""

    def __init__(self, tensor_count: int, sizes: Iterable[UOp], runtime_symbols: Sequence[UOp]) -> None:
        """Assign `sizes` the slots after the tensors', in order. A call passes `runtime_symbols` before the others."""
        expressions = list(sizes)
        self.symbols: dict[UOp, int] = {}
        self.words: list[int] = []
        self.slots = tensor_count + len(expressions)
        self._instruction_slots: dict[tuple[Op, int, int], int] = {}
        node_slots: dict[UOp, int] = {}
        for node in ir.toposort(*expressions):
            if node.op is Op.SIZE:
                if node in runtime_symbols:
                    index = runtime_symbols.index(node)
                else:
                    index = len(runtime_symbols) + self.symbols.setdefault(node, len(self.symbols))
                node_slots[node] = self._emit_instruction(Op.SIZE, tensor_count + index)
            else:
                node_slots[node] = self._emit_node(node, [node_slots[source] for source in node.src])
        for slot, size in enumerate(expressions, tensor_count):
            self.words += (slot, OPCODES.index(Op.MAX), node_slots[size], node_slots[size])

    def _emit_node(self, node: UOp, operands: list[int]) -> int:
        constant, add, multiply = (functools.partial(self._emit_instruction, op) for op in (Op.CONST, Op.ADD, Op.MUL))
        match node.op:
            case Op.CONST:
                return constant(int(node.arg))
            case Op.SUM:
                terms = (multiply(operand, constant(scale)) for operand, scale in zip(operands, node.arg, strict=False))
                return functools.reduce(add, terms, constant(node.arg[-1]))
            case Op.PRODUCT:
                return functools.reduce(multiply, operands)
            case Op.NOT:
                return self._emit_instruction(Op.EQ, operands[0], constant(0))
            case Op.WHERE:
                condition, if_true, if_false = operands
                true_term = multiply(condition, if_true)
                return add(true_term, multiply(self._emit_instruction(Op.EQ, condition, constant(0)), if_false))
        return self._emit_instruction(node.op, *operands)

    def _emit_instruction(self, op: Op, first: int, second: int = 0) -> int:
        if (op, first, second) not in self._instruction_slots:
            self._instruction_slots[op, first, second] = self.slots
            self.words += (self.slots, OPCODES.index(op), first, second)
            self.slots += 1
        return self._instruction_slots[op, first, second]


def compute_wait_counts(run: LaunchGroup, programs: Mapping[UOp, Program]) -> list[int]:
    """Return for each launch how many launches at the start of the table must finish before it starts."""
    last_write: dict[object, int] = {}
    last_use: dict[object, int] = {}
    min_wait_count = 0
    wait_counts: list[int] = []
    for kernel in run.kernels:
        program = programs[kernel.sink]
        memory = {storage: run.slots.get(storage, storage.alias_set) for storage in kernel.buffers.values()}
        written: list[object] = [memory[storage] for storage in kernel.written]
        if len(program.temporaries) > len(program.frozen):
            written.append("temporaries")
        begin = len(wait_counts)
        end = begin + len(program.launches)
        if any(storage.source for storage in kernel.written):
            # An input may alias any other, and must stay unchanged if an earlier kernel reports an error.
            wait_counts.append(begin)
            min_wait_count = end
        else:
            after_writes = (last_write.get(location, 0) for location in memory.values())
            after_uses = (last_use.get(location, 0) for location in written)
            wait_counts.append(max((min_wait_count, *after_writes, *after_uses)))
        wait_counts += range(begin + 1, end)
        last_write |= dict.fromkeys(written, end)
        last_use |= dict.fromkeys((*memory.values(), *written), end)
    return wait_counts
