"""The printer for the syntax common to C, CUDA and HIP: loops, scalar arithmetic and indices."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from ..ir import ONE, TRUE, DType, Op, UOp, toposort
from ..ir.dtype import BOOL, FLOAT32, FLOAT64, INDEX, INT64
from ..ir.index import get_factors, get_terms
from ..loops.linearize import get_array_name
from ..loops.nest import Barrier, Body, Define, Loop, Space, Write

INFIX_OPERATORS = {
    **{Op.ADD: "+", Op.SUB: "-", Op.MUL: "*", Op.DIV: "/", Op.REM: "%", Op.SHL: "<<", Op.SHR: ">>"},
    **{Op.AND: "&", Op.OR: "|", Op.XOR: "^", Op.LT: "<", Op.INSIDE: "<", Op.LE: "<=", Op.EQ: "==", Op.NE: "!="},
}
SCALAR_TYPES = """\
typedef signed char i8; typedef short i16; typedef int i32; typedef long long i64;
typedef unsigned char u8; typedef unsigned short u16; typedef unsigned u32; typedef unsigned long long u64;
typedef float f32; typedef double f64;
"""
# These are printed at each use, without a variable.
_INLINE_OPS = frozenset({Op.CONST, Op.SIZE, Op.BUFFER, Op.RANGE, Op.LOCAL, Op.LANE, Op.SUM, Op.PRODUCT})


def format_comment(text: str) -> str:
    return "".join(f"// {line}".rstrip(" \\") + "\n" for line in text.splitlines())


def is_register(array: UOp) -> bool:
    return array.op is Op.LOCAL and array.arg.space is Space.REGISTER


class CFamilyPrinter(ABC):
    """Prints one function. A dialect overrides the methods for the syntax in which it differs."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.names: dict[UOp, str] = {}
        self._scopes: list[set[str]] = [set()]
        self._variable_count = 0

    @abstractmethod
    def emit_error_check(self, check: UOp) -> None: ...

    def get_storage_dtype(self, node: UOp) -> DType:
        """Return the dtype of the variable that stores `node`. An index is stored as a machine integer."""
        return INT64 if node.dtype is INDEX else node.dtype

    def format_type(self, dtype: DType, lanes: int = 1) -> str:
        return dtype.short_name

    def format_node_type(self, node: UOp) -> str:
        return self.format_type(self.get_storage_dtype(node), node.lanes)

    def emit_line(self, text: str) -> None:
        self.lines.append("  " * len(self._scopes) + text)

    @contextmanager
    def open_block(self, header: str) -> Iterator[None]:
        self.emit_line(header + " {")
        self._scopes.append(set())
        yield
        self._scopes.pop()
        self.emit_line("}")

    def emit_body(self, body: Body) -> None:
        for statement in body:
            match statement:
                case Loop(axis, inner):
                    name, counter_type = axis.arg, self.format_node_type(axis.extent)
                    with self.open_block(
                        f"for ({counter_type} {name} = 0; {name} < {self.format_value(axis.extent)}; {name}++)"
                    ):
                        self.emit_body(inner)
                case Write(stores):
                    for store in stores:
                        self.emit_store(store)
                case Define(node, slow_path):
                    self.define_value(node, slow_path)
                case Barrier():
                    self.emit_barrier()

    def define_sizes(self, size: UOp) -> None:
        """Define the subexpressions of `size`, which depends only on sizes, for use outside the linearized body."""
        for node in toposort(size):
            self.define_value(node)

    def emit_barrier(self) -> None:
        raise NotImplementedError(f"{type(self).__name__} cannot print a barrier: its target has no thread blocks")

    def define_value(self, node: UOp, slow_path: Body = ()) -> None:
        if node.op in _INLINE_OPS:
            return
        if node.op is Op.PREFETCH:
            if node.lanes == 1:  # A prefetch is only a hint, and there is no vector form.
                self.emit_line(f"__builtin_prefetch(&{self.format_element(node)}, 0, 2);")
            return
        if node.op is Op.CHECK or node.op is Op.AFTER:
            if node.op is Op.CHECK:
                self.emit_error_check(node)
            self.names[node] = self.format_operand(node.src[0], node)
            return
        if node.op is Op.LOAD and is_register(node.array):
            self.names[node] = self.get_register_name(node)
            return
        self.names[node] = name = f"v{self._variable_count}"
        self._variable_count += 1
        if node.op is Op.INTRINSIC and node.arg == "rarely":
            self.emit_line(f"{self.format_node_type(node)} {name} = {self.format_operand(node.src[1], node)};")
            with self.open_block(f"if ({self.format_any_lane(node.src[0])})"):
                self.emit_body(slow_path)
                self.emit_line(
                    f"{name} = {self.format_select(node, node.src[0], self.format_operand(node.src[2], node), name)};"
                )
        else:
            self.emit_line(f"{self.format_node_type(node)} {name} = {self.format_expression(node)};")

    def emit_store(self, store: UOp) -> None:
        if is_register(store.array):
            name = self.get_register_name(store)
            lanes = max(store.index.lanes, store.values[0].lanes)
            declared = any(name in scope for scope in self._scopes)
            declaration = "" if declared else f"{self.format_type(store.array.dtype, lanes)} "
            self.emit_line(f"{declaration}{name} = {self.format_operand(store.values[0], store)};")
            if not declared:
                self._scopes[-1].add(name)
        else:
            self.emit_memory_store(store)

    def emit_memory_store(self, store: UOp) -> None:
        guard = "" if store.mask is TRUE else f"if ({self.format_value(store.mask)}) "
        self.emit_line(f"{guard}{self.format_element(store)} = {self.format_value(store.values[0])};")

    def get_register_name(self, access: UOp) -> str:
        name = get_array_name(access.array)
        if access.array.src[0].high <= access.index.lanes:
            return name
        return f"{name}_{access.index.low // access.index.lanes}"

    def format_pointer(self, array: UOp) -> str:
        return get_array_name(array)

    def format_element(self, access: UOp) -> str:
        return f"{self.format_pointer(access.array)}[{self.format_polynomial(access.index)}]"

    def format_value(self, node: UOp) -> str:
        """Format `node` as an operand that needs no further parentheses."""
        match node.op:
            case Op.CONST:
                return self.format_constant(node)
            case Op.SIZE:
                return str(node.arg.name)
            case Op.RANGE:
                return str(node.arg)
            case Op.SUM | Op.PRODUCT:
                return f"({self.format_polynomial(node)})"
        return self.names[node]

    def format_operand(self, node: UOp, consumer: UOp) -> str:
        """Format `node` as an operand of `consumer`, which may be a vector."""
        return self.format_value(node)

    def format_factor(self, atom: UOp, polynomial: UOp) -> str:
        return self.format_value(atom)

    def format_polynomial(self, index: UOp) -> str:
        parts = sorted(get_terms(index).items(), key=lambda item: (item[0] is ONE, item[1] < 0, -abs(item[1])))
        formatted_terms = []
        for term, coefficient in parts:
            atoms = [self.format_factor(atom, index) for atom in get_factors(term)]
            product = " * ".join(atoms if atoms and abs(coefficient) == 1 else [*atoms, str(abs(coefficient))])
            formatted_terms.append(("- " if coefficient < 0 else "+ ") + product)
        return " ".join(formatted_terms).removeprefix("+ ") or "0"

    def format_constant(self, node: UOp) -> str:
        value, dtype = node.arg, node.dtype
        if dtype.is_half:
            return self.format_half_constant(node)
        if dtype.is_float:
            if not math.isfinite(value):
                special = self.format_non_finite("nan" if math.isnan(value) else "inf")
                return f"({dtype.short_name}){'-' if value < 0 else ''}{special}"
            text = repr(value) if dtype is FLOAT64 else f"{np.float32(value)!s}f"
        elif dtype is BOOL or (dtype is INDEX and abs(value) < 1 << 31):
            text = str(int(value))
        elif value == dtype.min_value < 0:
            text = f"({self.format_node_type(node)})({value + 1}ll - 1)"
        else:
            suffix = "u" if dtype.is_unsigned else ""
            if dtype.bits == 64:
                suffix += "ll"
            text = f"({self.format_node_type(node)}){value}{suffix}"
        return f"({text})" if text.startswith("-") else text

    def format_half_constant(self, node: UOp) -> str:
        """Format the float16 or bfloat16 constant `node` as its bits."""
        if node.dtype is DType.FLOAT16:
            return f"(u16){np.float16(node.arg).view(np.uint16)}"
        return f"(u16){np.float32(node.arg).view(np.uint32) >> 16}"

    def format_non_finite(self, name: str) -> str:
        return '__builtin_nanf("")' if name == "nan" else "__builtin_inff()"

    def format_any_lane(self, condition: UOp) -> str:
        return self.format_value(condition)

    def format_select(self, result: UOp, condition: UOp, then: str, otherwise: str) -> str:
        return f"{self.format_value(condition)} ? {then} : {otherwise}"

    def format_call(self, name: str, node: UOp, operands: Sequence[str]) -> str:
        """Format a call to the C math library function `name` for the dtype of `node`."""
        name = {"abs": "fabs", "round": "rint"}.get(name, name)
        suffix = "f" if node.dtype is FLOAT32 else ""
        return f"{name}{suffix}({', '.join(operands)})"

    def format_expression(self, node: UOp) -> str:
        if node.op is Op.LOAD or node.op is Op.STATE:
            if is_register(node.array):
                return self.get_register_name(node)
            return (
                self.format_element(node)
                if node.mask is TRUE
                else f"{self.format_value(node.mask)} ? {self.format_element(node)} : 0"
            )
        operands = [self.format_value(source) for source in node.src]
        match node.op:
            case Op.NEG:
                return f"-{operands[0]}"
            case Op.NOT:
                return f"{'!' if node.dtype is BOOL else '~'}{operands[0]}"
            case Op.CAST:
                return f"({self.format_node_type(node)}){operands[0]}"
            case Op.WHERE:
                return self.format_select(node, node.src[0], *operands[1:])
            case Op.MAX | Op.MIN if not node.dtype.is_float:
                return "{0} {2} {1} ? {0} : {1}".format(*operands, ">" if node.op is Op.MAX else "<")
            case Op.FLOORDIV | Op.MOD:
                return self.format_floor_division(node, *operands)
            case Op.FMA:
                return self.format_call("fma", node, operands)
            case Op.MATH:
                return self.format_call(node.arg, node, operands)
        return f"{operands[0]} {INFIX_OPERATORS[node.op]} {operands[1]}"

    def format_floor_division(self, node: UOp, a: str, b: str) -> str:
        if node.src[1].low < 1:
            b = f"({b} < 1 ? 1 : {b})"  # A loop of extent 0 never runs, but the division may be hoisted out of it.
        if node.src[0].low >= 0:
            return f"{a} {'/' if node.op is Op.FLOORDIV else '%'} {b}"
        return f"{a} / {b} - ({a} % {b} < 0)" if node.op is Op.FLOORDIV else f"({a} % {b} + {b}) % {b}"
