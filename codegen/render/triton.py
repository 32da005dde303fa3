"""Prints a loop nest as Triton. A value is a block, with one dimension for each bound axis that it depends on."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from .. import ir
from ..ir import ONE, TRUE, DType, Monoid, Op, UOp, monoids
from ..ir.dtype import BOOL, FLOAT32, FLOAT64, INDEX, INT32, INT64, UINT8, get_integer_dtype
from ..ir.index import get_factors, get_row_major_strides, get_terms
from ..loops.linearize import get_array_name
from ..loops.nest import Body, Define, Loop, LoopNest, Write, collect_nodes
from ..schedule import IllegalSchedule
from .c_family import INFIX_OPERATORS, is_register
from .gpu import ERROR_MESSAGES
from .gpu_indices import IndexTypes
from .triton_helpers import HELPERS
from .triton_rules import get_block_axes, is_tile_dot

Axes = Sequence[UOp]
_INLINE_OPS = frozenset({Op.CONST, Op.SIZE, Op.BUFFER, Op.RANGE, Op.LOCAL, Op.SUM, Op.PRODUCT, Op.PREFETCH})
_FUNCTIONS = {"abs": "tl.abs", "round": "libdevice.rint", "sqrt": "libdevice.sqrt_rn"}
_ATOMICS = {monoids.SUM: "add", monoids.MAX: "max", monoids.MIN: "min"}


def format_dtype(dtype: DType) -> str:
    if dtype is INDEX:
        return "idx"
    return "tl.int1" if dtype is BOOL else f"tl.{dtype.name.lower()}"


def get_memory_dtype(dtype: DType) -> DType:
    return UINT8 if dtype is BOOL else dtype


class TritonPrinter:
    """Prints one function. `helpers` collects the functions it calls, and `lower` applies the
    target's rules to them.
    """

    def __init__(self, loop_nest: LoopNest, helpers: dict[str, str], lower: Callable[[UOp], UOp]) -> None:
        self.loop_nest, self.helpers, self.lower = loop_nest, helpers, lower
        self.indices = IndexTypes()
        self.lines: list[str] = []
        self.names: dict[UOp, str] = {}
        self.checks: list[list[UOp]] = []  # The pending CHECK nodes of each open body.

    def render_function(self, name: str, parameters: Sequence[UOp]) -> str:
        body_nodes, parallel = collect_nodes(self.loop_nest.body), self.loop_nest.parallel
        if array := next((get_array_name(n) for n in body_nodes if n.op is Op.LOCAL and not is_register(n)), None):
            raise IllegalSchedule(
                f"{array} spans a loop or is a stage, and Triton has no arrays: "
                "bind the axes of an accumulator, and apply compute_at to each producer"
            )
        for size in (node for node in parameters if node.op is Op.SIZE and self.get_storage_dtype(node) is not INT64):
            self.emit_line(f"{size.arg.name} = {self.format_cast(size.arg.name, self.get_storage_dtype(size))}")
        for axis, grid_stride in zip(parallel, get_row_major_strides(axis.extent for axis in parallel), strict=True):
            for node in ir.toposort(grid_stride, axis.extent, skip=self.names):
                self.define_value(node)
            position = "tl.program_id(0)"
            if grid_stride is not ONE:
                position += f" // {self.format_value(grid_stride)}"
            if axis is not parallel[0]:
                position += f" % {self.format_value(axis.extent)}"
            is_int32 = {self.get_storage_dtype(grid_stride), self.get_storage_dtype(axis)} == {INT32}
            self.emit_line(
                f"{axis.arg} = {position if is_int32 else self.format_cast(position, self.get_storage_dtype(axis))}"
            )
        for axis in get_block_axes(self.loop_nest, frozenset(node for node in body_nodes if node.op is Op.RANGE)):
            self.emit_line(f"{axis.arg} = tl.arange(0, {axis.extent.arg})")
        self.emit_body(self.loop_nest.body)
        return self.assemble_function(name, [node.arg.name if node.op is Op.SIZE else node.arg for node in parameters])

    def assemble_function(self, name: str, parameters: Sequence[str]) -> str:
        return "\n".join(("@triton.jit", f"def {name}({', '.join(parameters)}):", *(self.lines or ["    pass"]), ""))

    def emit_line(self, text: str) -> None:
        self.lines.append("    " * max(len(self.checks), 1) + text)

    def emit_body(self, body: Body) -> None:
        self.checks.append([])
        for statement in body:
            match statement:
                case Loop(axis, inner) if inner:
                    self.emit_line(f"for {axis.arg} in range({self.format_value(axis.extent)}):")
                    self.emit_body(inner)
                case Write(stores):
                    self.emit_write(stores)
                case Define(node):
                    self.define_value(node)
        # Asserted last, because a branch at each check would keep loads from overlapping.
        for check in self.checks[-1]:
            self.emit_line(f'tl.device_assert(~{self.format_value(check.src[1])}, "{ERROR_MESSAGES[check.arg]}")')
        self.checks.pop()

    def define_value(self, node: UOp) -> None:
        if node.op in _INLINE_OPS or is_tile_dot(node):
            return
        name = f"v{len(self.lines)}"
        if node.op is Op.CHECK or node.op is Op.AFTER:
            name = self.format_full_block(node.src[0], self.get_axes(node))
            if node.op is Op.CHECK and node.arg in ERROR_MESSAGES:
                self.checks[-1].append(node)
        elif node.op in (Op.LOAD, Op.STATE) and is_register(node.array):
            name = self.get_register_name(node)
        elif (
            node.op is Op.CAST
            and self.get_storage_dtype(node) is self.get_storage_dtype(node.src[0])
            and node.src[0] in self.names
        ):
            name = self.names[node.src[0]]
        elif node.op is Op.PICK:
            name = self.names[node.src[0]].split(", ")[node.arg]
        elif node.op in (Op.REDUCE, Op.SCAN, Op.PREFIX) and not is_tile_dot(node.values[0]):
            if node.arg.arity > 1:
                name = ", ".join(name + suffix for suffix in "abcdefgh"[: node.arg.arity])
            self.emit_combining_op(node, name)
        else:
            self.emit_line(f"{name} = {self.format_expression(node, self.get_axes(node))}")
        self.names[node] = name

    def emit_write(self, stores: Sequence[UOp]) -> None:
        for store in stores:
            if not is_register(store.array):
                self.emit_store(store)
        if updates := [store for store in stores if is_register(store.array)]:
            values = (self.format_full_block(store.values[0], self.get_axes(store.array)) for store in updates)
            self.emit_line(f"{', '.join(map(self.get_register_name, updates))} = {', '.join(values)}")

    def emit_store(self, store: UOp) -> None:
        axes, dtype, (value,) = (
            get_block_axes(self.loop_nest, store.free.union(store.ranges)),
            store.array.dtype,
            store.values,
        )
        if store.arg is None or (dtype.bits >= 32 and store.arg in (_ATOMICS if dtype.is_int else [monoids.SUM])):
            text = (
                self.format_cast(self.format_value(value, axes), UINT8)
                if dtype is BOOL
                else self.format_value(value, axes)
            )
            operands = f"{self.format_pointers(store, axes)}, {text}{self.format_mask(store, axes)}"
            atomic = store.arg and _ATOMICS[store.arg]
            return self.emit_line(
                f'tl.atomic_{atomic}({operands}, sem="relaxed")' if atomic else f"tl.store({operands})"
            )
        self.helpers["update"] = HELPERS["update"]
        axes = axes or [ir.axis("one", 1)]
        # `atomic_cas` takes no mask, so masked points rewrite element 0 unchanged.
        index = self.format_full_block(store.index, axes)
        pending, values = self.format_full_block(store.mask, axes), self.format_full_block(value, axes)
        pointers = f"{store.array.arg} + " + (index if store.mask is TRUE else f"tl.where({pending}, {index}, 0)")
        values = self.format_cast(values, UINT8) if dtype is BOOL else values
        types = ", ".join(
            format_dtype(get_integer_dtype(bits, unsigned=True)) for bits in (dtype.bits, max(dtype.bits, 32))
        )
        self.emit_line(
            f"update({pointers}, {values}, {pending}, {self.define_combiner(store.arg, [get_memory_dtype(dtype)])}, "
            f"{types})"
        )

    def emit_combining_op(self, node: UOp, results: str) -> None:
        if node.op is Op.PREFIX or (len(node.ranges) > 1 and node.op is Op.SCAN):
            scan_axes = [axis.arg for axis in node.ranges]
            raise IllegalSchedule(
                f"Triton scans along one bound axis, which must be the scan's innermost; "
                f"got {node.op.name} over {scan_axes}"
            )
        if node.op is Op.REDUCE and not node.arg.commutative:
            raise IllegalSchedule(
                f"Triton reorders reductions, so it cannot reduce the non-commutative monoid {node.arg}"
            )
        axes = get_block_axes(self.loop_nest, node.free.union(node.ranges))
        operands = []
        for value, identity in zip(node.values, node.arg.build_identity(node.values), strict=True):
            mask_text, value_text = self.format_value(node.mask, axes), self.format_value(value, axes)
            text = f"tl.where({mask_text}, {value_text}, {self.format_value(identity)})"
            masked = self.format_broadcast(text, node.mask.free | value.free, axes)
            operands.append(self.format_full_block(value, axes) if node.mask is TRUE else masked)
        combiner = self.define_combiner(node.arg, [value.dtype for value in node.values])
        function, inputs = "tl.reduce" if node.op is Op.REDUCE else "tl.associative_scan", ", ".join(operands)
        for dimension in sorted(map(axes.index, node.ranges), reverse=True):
            self.emit_line(
                f"{results} = {function}({f'({inputs})' if len(operands) > 1 else inputs}, {dimension}, {combiner})"
            )
            inputs = results

    def define_combiner(self, monoid: Monoid, dtypes: Sequence[DType]) -> str:
        name = "_".join(("combine", monoid.name, *(dtype.short_name for dtype in dtypes)))
        if name not in self.helpers:
            printer = TritonPrinter(self.loop_nest, self.helpers, self.lower)
            operand_tuples = [
                [ir.make_node(Op.INTRINSIC, t, (), f"{operand}{n}") for n, t in enumerate(dtypes)] for operand in "ab"
            ]
            printer.names = {node: node.arg for operand in operand_tuples for node in operand}
            parameters = list(printer.names.values())
            combined = monoid.combine(
                *(tuple(node.cast(node.dtype.compute_dtype) for node in operand) for operand in operand_tuples)
            )
            results = [self.lower(value.cast(dtype)) for value, dtype in zip(combined, dtypes, strict=True)]
            printer.emit_body(tuple(map(Define, ir.toposort(*results, skip=printer.names))))
            printer.emit_line(f"return {', '.join(map(printer.format_value, results))}")
            self.helpers[name] = printer.assemble_function(name, parameters)
        return name

    def format_expression(self, node: UOp, axes: Axes) -> str:
        if node.op is Op.LOAD:
            fill = "" if node.mask is TRUE else ", 0"  # Tile matmuls rely on masked elements being zero.
            text = f"tl.load({self.format_pointers(node, axes)}{self.format_mask(node, axes)}{fill})"
            return f"{text} != 0" if node.dtype is BOOL else text
        if node.op is Op.REDUCE:
            return self.format_tile_matmul(node, axes)
        operands = [self.format_value(source, axes) for source in node.src]
        text = self.format_operation(node, operands)
        operand_dtypes = {self.get_storage_dtype(source) for source in node.src if not self.format_literal(source)} - {
            BOOL,
            self.get_storage_dtype(node),
        }
        is_retyped = node.dtype is INDEX and bool(operand_dtypes)
        return self.format_cast(text, self.get_storage_dtype(node)) if is_retyped and node.op is not Op.CAST else text

    def format_operation(self, node: UOp, operands: Sequence[str]) -> str:
        arguments, a, b = ", ".join(operands), operands[0], operands[-1]
        match node.op:
            case Op.NEG:
                return f"{a} * -1.0" if node.dtype.is_float else f"-{a}"  # Triton negates as `0 - x`, which loses -0.
            case Op.NOT:
                return f"~{a}"
            case Op.CAST:
                return self.format_cast(a, self.get_storage_dtype(node))
            case Op.BITCAST:
                return f"tl.cast({a}, {format_dtype(node.dtype)}, bitcast=True)"
            case Op.WHERE | Op.FMA:
                return f"tl.{node.op.name.lower()}({arguments})"
            case Op.MAX | Op.MIN:
                nan_mode = ", tl.PropagateNan.ALL" if node.dtype.is_float else ""
                return f"tl.{node.op.name.lower()}imum({arguments}{nan_mode})"
            case Op.DIV if node.dtype is FLOAT32:
                return f"tl.div_rn({arguments})"
            case Op.DIV:
                return f"{a} / {b}" if node.dtype.is_float else f"{a} // {b}"
            case Op.FLOORDIV | Op.MOD:
                b = b if node.src[1].low >= 1 else f"tl.maximum({b}, 1)"  # This may be hoisted out of an empty loop.
                remainder = f"{a} % {b}" if node.src[0].low >= 0 else f"({a} % {b} + {b}) % {b}"
                exact = a if node.src[0].low >= 0 else f"({a} - {remainder})"
                return remainder if node.op is Op.MOD else f"{exact} // {b}"
            case Op.MATH:
                return f"{_FUNCTIONS.get(node.arg, f'libdevice.{node.arg}')}({arguments})"
            case Op.INTRINSIC if node.arg == "quick_divide":
                return f"tl.fdiv({arguments})"
            case Op.INTRINSIC:
                self.helpers[node.arg] = HELPERS[node.arg]
                return f"{node.arg}({arguments})"
        return f"{a} {INFIX_OPERATORS[node.op]} {b}"

    def format_tile_matmul(self, node: UOp, axes: Axes) -> str:
        left, right, *addends = node.values[0].src
        operands = []
        for value, expected_axes in ((left, [axes[0], *node.ranges]), (right, [*node.ranges, axes[1]])):
            stored_axes = get_block_axes(self.loop_nest, frozenset(expected_axes))
            text = self.format_full_block(value, stored_axes)
            operands.append(text if stored_axes == expected_axes else f"tl.trans({text})")
        operands += (self.format_full_block(addend, axes) for addend in addends)
        if left.dtype is FLOAT32:
            operands.append(f'input_precision="{"tf32" if left.arg == "round_to_tf32" else "ieee"}"')
        return f"tl.dot({', '.join(operands)})"

    def get_axes(self, node: UOp) -> list[UOp]:
        return get_block_axes(self.loop_nest, node.free)

    def get_storage_dtype(self, node: UOp) -> DType:
        return self.indices.select_dtype(node) if node.dtype is INDEX else node.dtype

    def format_cast(self, text: str, dtype: DType) -> str:
        return f"tl.cast({text}, {format_dtype(dtype)})"

    def get_register_name(self, access: UOp) -> str:
        name = get_array_name(access.array)
        return name if access.array.src[0] is ONE else f"{name}_{access.index.arg}"

    def format_mask(self, access: UOp, axes: Axes) -> str:
        return "" if access.mask is TRUE else f", {self.format_value(access.mask, axes)}"

    def format_pointers(self, access: UOp, axes: Axes) -> str:
        """Format the pointers of `access`. The constant offset is added last, in 64 bits, so that it becomes an
        immediate.
        """
        offset = ir.const(get_terms(access.index).get(ONE, 0))
        parts = (self.format_value(part, axes) for part in (access.index - offset, offset) if part is not ir.ZERO)
        return self.format_broadcast(" + ".join((access.array.arg, *parts)), access.index.free, axes)

    def format_full_block(self, node: UOp, axes: Axes) -> str:
        """Format `node` broadcast to the full extent of each of `axes`."""
        if node.op is Op.CONST:
            return self.format_constant(node, axes)
        return self.format_broadcast(self.format_value(node, axes), node.free, axes)

    def format_broadcast(self, text: str, free: frozenset[UOp], axes: Axes) -> str:
        return text if free.issuperset(axes) else f"tl.broadcast_to({text}, {[axis.extent.arg for axis in axes]})"

    def format_value(self, node: UOp, axes: Axes | None = None) -> str:
        """Format `node` as an operand that broadcasts along `axes` and needs no further parentheses."""
        if node.op is Op.CONST:
            return self.format_literal(node) or self.format_constant(node, ())
        node_axes = self.get_axes(node)
        axes = node_axes if axes is None else axes
        if node.op is Op.SUM or node.op is Op.PRODUCT:
            return f"({self.format_polynomial(node, axes)})"
        name: str
        if node.op is Op.SIZE:
            name = node.arg.name
        elif node.op is Op.RANGE:
            name = node.arg
        else:
            name = self.names[node]
        if not node_axes or len(node_axes) == len(axes):
            return name
        return f"{name}[{', '.join(':' if axis in node_axes else 'None' for axis in axes)}]"

    def format_polynomial(self, index: UOp, axes: Axes) -> str:
        """Format `index` with its scalar terms first, so that they are added once and not for each element."""

        def format_factor(atom: UOp) -> str:
            text = self.format_value(atom, axes)
            return (
                text
                if self.get_storage_dtype(atom) is self.get_storage_dtype(index)
                else self.format_cast(text, self.get_storage_dtype(index))
            )

        formatted_terms = []
        for term, coefficient in sorted(
            get_terms(index).items(), key=lambda item: (len(self.get_axes(item[0])), -abs(item[1]))
        ):
            atoms = list(map(format_factor, get_factors(term)))
            product = " * ".join(atoms if atoms and abs(coefficient) == 1 else [*atoms, str(abs(coefficient))])
            formatted_terms.append(("- " if coefficient < 0 else "+ ") + product)
        return " ".join(formatted_terms).removeprefix("+ ")

    def format_literal(self, node: UOp) -> str | None:
        """Format `node` as a bare literal if Triton infers the right dtype for it, and otherwise return None."""
        if node.op is not Op.CONST:
            return None
        value = node.arg
        if node.dtype is INDEX and abs(value) <= INT32.max_value:
            return f"({value})" if value < 0 else str(value)
        if node.dtype is FLOAT32 and (1e-37 < abs(value) < 1e38 or node is node.as_operand(0)):
            shortest = float(str(np.float32(value)))
            return repr(shortest if np.float32(shortest) == value else value)
        return None

    def format_constant(self, node: UOp, axes: Axes) -> str:
        value, dtype, shape = node.arg, self.get_storage_dtype(node), [axis.extent.arg for axis in axes]
        if dtype.is_half:
            return self.format_cast(self.format_constant(ir.const(value, FLOAT32), axes), dtype)
        if value == 0 and math.copysign(1, value) < 0:  # Triton converts any zero literal to +0.0.
            return f"(tl.full({shape}, 0, {format_dtype(dtype)}) * -1.0)"
        text = repr(value) if dtype is FLOAT64 or dtype is FLOAT32 else str(int(value))
        return f"tl.full({shape}, {text if math.isfinite(value) else f'float({text!r})'}, {format_dtype(dtype)})"
