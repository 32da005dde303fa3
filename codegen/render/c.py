"""The C dialect: GNU vector extensions, no headers and no libraries to link. Clang and gcc both compile it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib import resources

from ..ir import TRUE, ZERO, DType, ErrorCode, Op, UOp, toposort
from ..ir.dtype import BOOL, FLOAT16, FLOAT32, INDEX, INT32, INT64, UINT8
from ..ir.index import ceil_div, get_row_major_strides, multiply_indices
from ..ir.uop import COMPARISON_OPS
from ..loops.linearize import get_array_name
from ..loops.nest import Loop, LoopNest, collect_nodes, iter_writes
from ..machine import CACHE_LINE_BYTES
from ..mapping.cpu.vectorize import split_uniform_part
from ..schedule.instructions import INSTRUCTIONS
from ..targets.base import TileLoop
from .c_family import INFIX_OPERATORS, SCALAR_TYPES, CFamilyPrinter, is_register

PRELUDE = SCALAR_TYPES + resources.files(__package__).joinpath("c_prelude.h").read_text()
MAX_STACK_BYTES = 1 << 14  # Larger arrays go to the task's scratch memory: a thread's stack may be small.
_ELEMENTWISE_BUILTINS = {
    "abs": "abs",
    "sqrt": "sqrt",
    "floor": "floor",
    "ceil": "ceil",
    "trunc": "trunc",
    "round": "rint",
}


class CPrinter(CFamilyPrinter):
    """Prints `int name(args, begin, end, previous, scratch)`, which runs tasks [begin, end) and returns error bits.

    `previous` is the last task of this launch that ran with this scratch memory, or -1.
    """

    def __init__(self, vector_types: set[tuple[str, int]]) -> None:
        super().__init__()
        self.vector_types = vector_types
        self.pointer_dtypes: dict[str, DType] = {}  # The element dtype of each buffer parameter.

    def render_function(self, name: str, loop_nest: LoopNest, parameters: Sequence[UOp]) -> tuple[str, UOp]:
        """Return the source of the function `name`, and the scratch bytes that each thread needs."""
        body_nodes = collect_nodes(loop_nest.body)
        arrays = {get_array_name(node): node for node in body_nodes if node.op in (Op.BUFFER, Op.LOCAL)}
        written = {get_array_name(store.array) for write in iter_writes(loop_nest.body) for store in write.stores}
        self._declare_parameters(parameters, arrays, written)
        invariant_loops = {
            statement: invariant_axes
            for statement in loop_nest.body
            if isinstance(statement, Loop)
            and (invariant_axes := _find_invariant_task_axes(statement, loop_nest.parallel))
        }
        persistent = {
            get_array_name(store.array) for write in iter_writes(tuple(invariant_loops)) for store in write.stores
        }
        scratch = self._declare_arrays(
            [a for a in arrays.values() if a.op is Op.LOCAL and not is_register(a)], persistent
        )
        self.emit_line("int error_bits = 0;")
        if loop_nest.parallel:
            with self._open_task_loop(loop_nest.parallel):
                for statement in loop_nest.body:
                    if isinstance(statement, Loop) and (axes := invariant_loops.get(statement)):
                        period = self._format_size(multiply_indices(axis.extent for axis in axes))
                        with self.open_block(f"if (previous < 0 || task / ({period}) != previous / ({period}))"):
                            self.emit_body((statement,))
                    else:
                        self.emit_body((statement,))
        else:
            self.emit_body(loop_nest.body)
        return self._assemble_function(name), scratch

    def render_tile_loop(self, loop: TileLoop, parameters: Sequence[UOp]) -> tuple[str, UOp]:
        """Return the source and scratch bytes of the tile `loop`.

        Each part takes the tile's sizes and arrays after `parameters`.
        """
        loaded_buffers = (
            node for formula in loop.kernel.sizes.values() for node in toposort(formula) if node.op is Op.BUFFER
        )
        self._declare_parameters(parameters, {node.arg: node for node in loaded_buffers}, set())
        scratch_bytes, arrays = ZERO, []
        for array, length in loop.kernel.tile_arrays.items():
            arrays.append(f"(i64)(scratch + {self._format_size(scratch_bytes)})")
            scratch_bytes += (
                ceil_div(loop.kernel.get_full_tile_size(length) * array.dtype.itemsize, CACHE_LINE_BYTES)
                * CACHE_LINE_BYTES
            )
        part_scratch = self._format_size(scratch_bytes)
        self.emit_line(f"int error_bits = 0, part_errors[{len(loop.functions)}];")
        sizes = dict(enumerate(loop.kernel.sizes.items(), len(parameters)))
        arguments = [*(f"args[{slot}]" for slot in range(len(parameters))), *("0" for _ in sizes), *arrays]
        self.emit_line(f"i64 part_args[] = {{{', '.join(arguments)}}};")
        blocks: list[ExitStack] = []

        def define_tile_sizes(axes: Sequence[UOp], outer_axes: Sequence[UOp]) -> None:
            for slot, (size, formula) in sizes.items():
                if formula.free <= {*outer_axes, *axes} and not formula.free <= set(outer_axes):
                    self.emit_line(f"const i64 {size.arg.name} = part_args[{slot}] = {self._format_size(formula)};")

        with self._open_task_loop(loop.kernel.tasks), ExitStack() as open_blocks:
            define_tile_sizes(loop.kernel.tasks, ())
            for position, (function, step_count) in enumerate(zip(loop.functions, loop.step_counts, strict=True)):
                while len(blocks) > step_count:
                    blocks.pop().close()
                for axis in loop.kernel.steps[len(blocks) : step_count]:
                    header = f"for (i64 {axis.arg} = 0; {axis.arg} < {self._format_size(axis.extent)}; {axis.arg}++)"
                    outer_axes = (*loop.kernel.tasks, *loop.kernel.steps[: len(blocks)])
                    blocks.append(open_blocks.enter_context(ExitStack()))
                    blocks[-1].enter_context(self.open_block(header))
                    define_tile_sizes([axis], outer_axes)
                tasks = self._format_size(function.tasks)
                fallback_guard = (
                    f"part_errors[{position - function.fallback_distance}] & {ErrorCode.NOT_FINITE:d} && "
                    if function.fallback_distance
                    else ""
                )
                call = f"{function.symbol}(part_args, 0, {tasks}, -1, scratch + {part_scratch})"
                self.emit_line(f"error_bits |= part_errors[{position}] = {fallback_guard}{tasks} > 0 ? {call} : 0;")
        return self._assemble_function(loop.symbol), scratch_bytes

    def _assemble_function(self, name: str) -> str:
        header = f"int {name}(const i64 *args, i64 begin, i64 end, i64 previous, char *scratch) {{"
        return "\n".join((header, *self.lines, "  return error_bits;", "}", ""))

    def _declare_parameters(self, parameters: Sequence[UOp], arrays: dict[str, UOp], written: set[str]) -> None:
        for slot, parameter in enumerate(parameters):
            if parameter.op is Op.SIZE:
                self.emit_line(f"const i64 {parameter.arg.name} = args[{slot}];")
        for slot, parameter in enumerate(parameters):
            if parameter.arg in arrays:
                self.pointer_dtypes[parameter.arg] = UINT8 if parameter.dtype is BOOL else arrays[parameter.arg].dtype
                element = self.pointer_dtypes[parameter.arg].short_name
                qualifier = "" if parameter.arg in written else "const "
                pointer = f"{qualifier}{element} *"
                self.emit_line(f"{pointer}{parameter.arg} = ({pointer})args[{slot}];")

    @contextmanager
    def _open_task_loop(self, axes: Sequence[UOp]) -> Iterator[None]:
        with self.open_block("for (i64 task = begin; task < end; previous = task++)"):
            for axis, task_stride in zip(axes, get_row_major_strides(axis.extent for axis in axes), strict=True):
                position = "task" if task_stride.high == 1 else f"task / {self._format_size(task_stride)}"
                wrapped = position if axis is axes[0] else f"{position} % {self._format_size(axis.extent)}"
                self.emit_line(f"const i64 {axis.arg} = {wrapped};")
            yield

    def _declare_arrays(self, arrays: list[UOp], persistent: set[str]) -> UOp:
        """Declare `arrays` and return their scratch bytes. Those in `persistent` outlive the call,
        so avoid the stack.
        """
        scratch_bytes = ZERO
        for array in arrays:
            name, element, length = get_array_name(array), array.dtype.short_name, array.src[0]
            is_small = length.op is Op.CONST and 0 < length.arg * array.dtype.itemsize <= MAX_STACK_BYTES // len(arrays)
            if is_small and name not in persistent:
                self.emit_line(f"{element} {name}[{length.arg}] __attribute__((aligned({CACHE_LINE_BYTES})));")
            else:
                self.emit_line(
                    f"{element} *restrict {name} = ({element} *)(scratch + {self._format_size(scratch_bytes)});"
                )
                scratch_bytes += ceil_div(length * array.dtype.itemsize, CACHE_LINE_BYTES) * CACHE_LINE_BYTES
        return scratch_bytes

    def _format_size(self, size: UOp) -> str:
        """Format `size`, which depends only on sizes, outside the linearized body."""
        self.define_sizes(size)
        return self.format_value(size)

    def get_storage_dtype(self, node: UOp) -> DType:
        if node.dtype is INDEX and node.lanes > 1:
            return _get_narrowest_index_dtype(node)
        return super().get_storage_dtype(node)

    def format_type(self, dtype: DType, lanes: int = 1) -> str:
        if lanes == 1:
            return dtype.short_name
        element = "i32" if dtype is BOOL else dtype.short_name
        self.vector_types.add((element, lanes))
        return f"{element}x{lanes}"

    def format_value(self, node: UOp) -> str:
        if node.op is Op.LANE:
            indices = ", ".join(map(str, range(node.lanes)))
            return f"(({self.format_node_type(node)}){{{indices}}})"
        return super().format_value(node)

    def format_vector(self, node: UOp, lanes: int, dtype: DType | None = None) -> str:
        """Format `node` as a vector with `lanes` lanes, converted to `dtype` if it is an index."""
        storage_dtype = self.get_storage_dtype(node)
        target_dtype = dtype if dtype and node.dtype is INDEX else storage_dtype
        name = self.format_type(target_dtype, lanes)
        if node.lanes == 1:
            return f"SPLAT({name}, {_get_bool_sign(storage_dtype)}{self.format_value(node)})"
        return (
            self.format_value(node) if target_dtype is storage_dtype else f"CONVERT({self.format_value(node)}, {name})"
        )

    def format_operand(self, node: UOp, consumer: UOp) -> str:
        return self.format_value(node) if consumer.lanes == 1 else self.format_vector(node, consumer.lanes)

    def format_factor(self, atom: UOp, polynomial: UOp) -> str:
        if polynomial.lanes == 1:
            return self.format_value(atom)
        return self.format_vector(atom, polynomial.lanes, self.get_storage_dtype(polynomial))

    def format_any_lane(self, condition: UOp) -> str:
        return self.format_value(condition) if condition.lanes == 1 else f"ANY({self.format_value(condition)})"

    def format_select(self, result: UOp, condition: UOp, then: str, otherwise: str) -> str:
        if condition.lanes == 1:
            return super().format_select(result, condition, then, otherwise)
        return f"SELECT({self.format_node_type(result)}, {self.format_value(condition)}, {then}, {otherwise})"

    def emit_error_check(self, check: UOp) -> None:
        self.emit_line(f"if ({self.format_any_lane(check.src[1])}) error_bits |= {int(check.arg)};")

    def format_call(self, name: str, node: UOp, operands: Sequence[str]) -> str:
        scalar = "__builtin_" + super().format_call(name, node, ()).removesuffix("()")
        if node.lanes == 1:
            return f"{scalar}({', '.join(operands)})"
        arguments = ", ".join((scalar, *operands))
        if name in _ELEMENTWISE_BUILTINS:
            return f"NATIVE({self.format_node_type(node)}, {_ELEMENTWISE_BUILTINS[name]}, {arguments})"
        return f"{'FMA' if name == 'fma' else f'MAP{len(operands)}'}({self.format_node_type(node)}, {arguments})"

    def format_pointer(self, array: UOp) -> str:
        """Format a pointer to `array`, with a cast if the buffer is also read as words that pack several elements."""
        name = get_array_name(array)
        is_recast = self.pointer_dtypes.get(name, array.dtype).bits != array.dtype.bits
        return f"((const {array.dtype.short_name} *){name})" if is_recast else name

    def _format_address(self, access: UOp) -> tuple[str, str | None]:
        """Return the base pointer of `access`, and the per-lane offsets or None if the lanes are contiguous."""
        uniform, varying = split_uniform_part(access.index)
        pointer = self.format_pointer(access.array) + ("" if uniform is ZERO else f" + {self.format_value(uniform)}")
        return pointer, None if varying.op is Op.LANE else self.format_vector(varying, access.lanes)

    def emit_memory_store(self, store: UOp) -> None:
        lanes = store.lanes
        if lanes == 1:
            return super().emit_memory_store(store)
        pointer, offsets = self._format_address(store)
        value = self.format_vector(store.values[0], lanes)
        if offsets:
            self.emit_line(f"SCATTER({pointer}, {self.format_vector(store.mask, lanes)}, {offsets}, {value});")
        elif (count := _get_prefix_lane_count(store.mask)) is not None:
            self.emit_line(
                f"STORE_FIRST({pointer}, {self.format_value(count)}, {self.format_value(store.mask)}, {value});"
            )
        elif store.mask.lanes > 1:
            self.emit_line(f"STORE({pointer}, {self.format_value(store.mask)}, {value});")
        else:
            guard = "" if store.mask is TRUE else f"if ({self.format_value(store.mask)}) "
            self.emit_line(f"{guard}*({self.format_type(store.array.dtype, lanes)} *)({pointer}) = {value};")

    def _format_load(self, load: UOp) -> str:
        name, mask = self.format_node_type(load), load.mask
        if load.index.lanes == 1:
            element = self.format_element(load)
            return f"SPLAT({name}, {element if mask is TRUE else f'{self.format_any_lane(mask)} ? {element} : 0'})"
        pointer, offsets = self._format_address(load)
        if offsets:
            gather = f"GATHER({name}, {pointer}, {self.format_vector(mask, load.lanes)}, {offsets})"
            return f"ANY({self.format_value(mask)}) ? {gather} : ({name}){{0}}" if mask.lanes > 1 else gather
        if mask.lanes > 1:
            return f"LOAD({name}, {pointer}, {self.format_value(mask)})"
        if mask is not TRUE:  # Selecting the address avoids a branch.
            pointer = f"{self.format_value(mask)} ? {pointer} : (void *)ZERO_BUFFER"
        return f"*(const {name} *)({pointer})"

    def format_expression(self, node: UOp) -> str:
        if node.op is Op.EXTRACT:
            return f"{self.format_value(node.src[0])}[{node.arg}]"
        if node.op is Op.BITCAST and node.lanes == 1:
            return f"BITCAST({self.format_node_type(node)}, {self.format_value(node.src[0])})"
        if node.op is Op.CAST and FLOAT16 in (node.dtype, node.src[0].dtype):
            lanes = max(node.lanes, 2)  # The conversions take only vectors.
            arguments = f"{self.format_vector(node.src[0], lanes)}, {self.format_type(node.dtype, lanes)}"
            macro = "TO_F16" if node.dtype is FLOAT16 else "FROM_F16"
            return f"{macro}({arguments})[0]" if node.lanes == 1 else f"{macro}({arguments})"
        if node.op is Op.INTRINSIC:
            return self._format_intrinsic(node)
        if node.op is Op.LOAD and node.lanes == 1 and node.mask is not TRUE and not is_register(node.array):
            zero_address = f"(const {self.format_node_type(node)} *)ZERO_BUFFER"
            return f"*({self.format_value(node.mask)} ? &{self.format_element(node)} : {zero_address})"
        if node.lanes == 1 or (node.op in (Op.LOAD, Op.STATE) and is_register(node.array)):
            return super().format_expression(node)
        if node.op is Op.LOAD or node.op is Op.STATE:
            return self._format_load(node)
        return self._format_vector_expression(node)

    def _format_vector_expression(self, node: UOp) -> str:
        name, first = self.format_node_type(node), node.src[0]
        if node.op is Op.VECTOR:
            parts = [f"{_get_bool_sign(node.dtype)}{self.format_value(part)}" for part in node.src]
            return f"SPLAT({name}, {parts[0]})" if len(set(parts)) == 1 else f"({name}){{{', '.join(parts)}}}"
        if node.op is Op.SHUFFLE:
            a, b = (self.format_vector(side, max(part.lanes for part in (node, *node.src))) for side in node.src)
            return f"SHUFFLE({a}, {b}, {', '.join(map(str, node.arg))})"
        width = _get_narrowest_index_dtype(*(part for part in (node, *node.src) if part.dtype is INDEX))
        operands = [self.format_vector(source, node.lanes, width) for source in node.src]
        match node.op:
            case Op.NEG | Op.NOT:
                text = f"{'-' if node.op is Op.NEG else '~'}{operands[0]}"
            case Op.CAST:
                return f"CONVERT({_get_bool_sign(first.dtype)}{operands[0]}, {name})"
            case Op.BITCAST:
                return f"({name}){operands[0]}"
            case Op.FMA | Op.MATH:
                return self.format_call(node.arg or "fma", node, operands)
            case Op.WHERE if node.dtype is not INDEX:
                return self.format_select(node, first, *operands[1:])
            case Op.WHERE:
                text = f"SELECT({self.format_type(width, node.lanes)}, {', '.join(operands)})"
            case Op.MAX | Op.MIN:
                condition = f"{operands[0]} {'>' if node.op is Op.MAX else '<'} {operands[1]}"
                text = f"SELECT({self.format_type(width, node.lanes)}, {condition}, {', '.join(operands)})"
            case Op.FLOORDIV | Op.MOD:
                a, b = operands
                b = b if node.src[1].low >= 1 else f"({b} - ({b} == 0))"  # A true lane is -1.
                text = f"{a} {'/' if node.op is Op.FLOORDIV else '%'} {b}"
                if first.low < 0:
                    text += f" + ({a} % {b} < 0)" if node.op is Op.FLOORDIV else f" + (({a} % {b} < 0) & {b})"
            case _:
                text = f"{operands[0]} {INFIX_OPERATORS[node.op]} {operands[1]}"
        is_converted = node.op in COMPARISON_OPS or (node.dtype is INDEX and width is not self.get_storage_dtype(node))
        return f"CONVERT({text}, {name})" if is_converted else text

    def _format_intrinsic(self, node: UOp) -> str:
        operands = [self.format_operand(source, node) for source in node.src]
        if node.arg.startswith("libm."):
            return self.format_call(node.arg.removeprefix("libm."), node, operands)
        if node.arg == "permute":
            return f"PERMUTE({self.format_node_type(node)}, {node.lanes * 32}, {', '.join(operands)})"
        if node.arg == "widen_int8":
            return f"WIDEN_INT8({self.format_node_type(node)}, {operands[0]})"
        if node.arg in INSTRUCTIONS:
            addend = operands[2] if operands[2:] else f"({self.format_node_type(node)}){{0}}"
            return f"{node.arg.upper()}({operands[0]}, {operands[1]}, {addend})"
        assert node.arg == "ldexp", f"the C dialect has no intrinsic {node.arg!r}"
        x, n = (self.format_vector(source, 512 // node.dtype.bits) for source in node.src)
        scaled = f"__builtin_ia32_scalef{'ps' if node.dtype is FLOAT32 else 'pd'}512_mask({x}, {n}, {x}, -1, 4)"
        return f"{scaled}[0]" if node.lanes == 1 else scaled


def _get_bool_sign(dtype: DType) -> str:
    """Return the minus sign that converts between a scalar true (1) and a true lane (-1), if `dtype` is bool."""
    return "-" if dtype is BOOL else ""


def _get_prefix_lane_count(mask: UOp) -> UOp | None:
    """Return n if `mask` is true in exactly the first n lanes, and None if it has another form."""
    if mask.op not in (Op.LT, Op.INSIDE) or mask.src[0].dtype is not INDEX:
        return None
    uniform, lane = split_uniform_part(mask.src[0] - mask.src[1])
    return -uniform if lane.op is Op.LANE else None


def _is_stage(array: UOp) -> bool:
    return array.op is Op.LOCAL and array.arg.is_stage


def _find_invariant_task_axes(loop: Loop, tasks: tuple[UOp, ...]) -> tuple[UOp, ...]:
    """Return the innermost axes of `tasks` along which `loop` is invariant, provided that it only fills stages."""
    body_nodes, arrays = (
        collect_nodes(loop.body),
        [store.array for write in iter_writes(loop.body) for store in write.stores],
    )
    accumulators = [array for array in arrays if array.op is Op.LOCAL and loop.axis in array.free]
    updated = (node.array for node in body_nodes if node.op is Op.STATE)
    if not all(array in accumulators for array in updated) or not all(
        _is_stage(array) or array in accumulators for array in arrays
    ):
        return ()
    used_axes = loop.axis.free.union(*(node.free for node in body_nodes))
    return tasks[max((position + 1 for position, axis in enumerate(tasks) if axis in used_axes), default=0) :]


def _get_narrowest_index_dtype(*indices: UOp) -> DType:
    return INT32 if all(INT32.min_value <= index.low and index.high <= INT32.max_value for index in indices) else INT64


def assemble_source_file(header: str, functions: Sequence[str], vector_types: set[tuple[str, int]]) -> str:
    types = " ".join(f"VECTOR({element}, {lanes});" for element, lanes in sorted(vector_types))
    return "\n".join((header + PRELUDE + types, "", *functions))
