"""The dialect common to CUDA and HIP: C++ without headers. Their preludes define what differs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from importlib import resources

from .. import ir
from ..ir import TRUE, DType, ErrorCode, Op, UOp
from ..ir.dtype import FLOAT32, FLOAT64, INDEX, INT32, INT64, UINT32, UINT64
from ..ir.index import get_row_major_strides
from ..ir.monoids import SUM
from ..loops.linearize import get_array_name
from ..loops.nest import Body, Define, Loop, LoopNest, collect_nodes, iter_writes
from ..mapping.cpu.vectorize import split_uniform_part
from ..mapping.gpu.shared import is_shared
from ..mapping.gpu.threads import THREAD_AXIS_NAME
from ..schedule import IllegalSchedule
from ..schedule.gpu.accesses import MAX_ACCESS_BYTES, WORD_BYTES
from .c_family import INFIX_OPERATORS, SCALAR_TYPES, CFamilyPrinter, is_register
from .gpu_indices import IndexTypes

# As in eager mode, integer division by zero is not an error on a GPU.
ERROR_MESSAGES = {ErrorCode.INDEX: "index out of bounds", ErrorCode.PROBABILITY: "a probability is not between 0 and 1"}
_ATOMIC_ADD_TYPES = {FLOAT32: "f32", FLOAT64: "f64", INT32: "u32", UINT32: "u32", INT64: "u64", UINT64: "u64"}
_WRAPPING_OPS = frozenset({Op.ADD, Op.SUB, Op.MUL, Op.SHL, Op.NEG})


def read_prelude(vendor: str, warp: int) -> str:
    files = resources.files(__package__)
    parts = (files.joinpath(f"{name}_prelude.h").read_text() for name in (vendor, "gpu"))
    return "".join((SCALAR_TYPES, f"#define WARP {warp}\n", *parts))


class GpuPrinter(CFamilyPrinter):
    """Prints one kernel. `lower` applies the target's rewrite rules to the body of an atomic update."""

    def __init__(self, lower: Callable[[UOp], UOp], library: Callable[[str, DType], str]) -> None:
        super().__init__()
        self.lower, self.library = lower, library
        self.indices = IndexTypes()
        self.threads, self.shared_bytes = 1, 0
        self.use_streaming_stores = False  # Streaming stores avoid evicting data that is read again.

    def render_function(self, name: str, loop_nest: LoopNest, parameters: Sequence[UOp]) -> str:
        body_nodes = collect_nodes(loop_nest.body)
        used = ir.toposort(*body_nodes, *loop_nest.parallel, *_iter_loop_extents(loop_nest.body))
        for size in (node for node in parameters if node.op is Op.SIZE and node in used):
            self.emit_line(f"const {self.format_node_type(size)} {size.arg.name} = {size.arg.name}_arg;")
        for array in {get_array_name(node): node for node in body_nodes if node.op is Op.LOCAL}.values():
            if not is_register(array):
                self._declare_array(array, get_array_name(array))
        if thread_count := next(
            (node.extent.arg for node in body_nodes if node.op is Op.RANGE and node.arg == THREAD_AXIS_NAME), 0
        ):
            self.threads = thread_count
            self.emit_line(f"const i32 {THREAD_AXIS_NAME} = THREAD;")
        self._decode_block_index(loop_nest.parallel)
        self.use_streaming_stores = _rereads_reduced_buffer(loop_nest.body)
        error_codes = sorted({node.arg for node in body_nodes if node.op is Op.CHECK} & ERROR_MESSAGES.keys())
        for error_code in error_codes:
            self.emit_line(f"bool bad_{error_code.name.lower()} = false;")
        self.emit_body(loop_nest.body)
        # Reported last, because a branch at the check would keep loads from overlapping.
        for error_code in error_codes:
            self.emit_line(f'if (bad_{error_code.name.lower()}) fail("{ERROR_MESSAGES[error_code]}");')
        written = {store.array for write in iter_writes(loop_nest.body) for store in write.stores}
        declarations = []
        for parameter in parameters:
            if parameter.op is Op.SIZE:
                declarations.append(f"i64 {parameter.arg.name}_arg")
            else:
                qualifier = "" if parameter in written else "const "
                declarations.append(f"{qualifier}{parameter.dtype.short_name} *__restrict__ {parameter.arg}")
        return "\n".join((f"KERNEL({self.threads}) {name}({', '.join(declarations)}) {{", *self.lines, "}", ""))

    def _decode_block_index(self, axes: Sequence[UOp]) -> None:
        for axis, block_stride in zip(axes, get_row_major_strides(axis.extent for axis in axes), strict=True):
            self.define_sizes(block_stride)
            self.define_sizes(axis.extent)
            position = "BLOCK" if block_stride.high == 1 else f"BLOCK / (u32){self.format_value(block_stride)}"
            wrapped = position if axis is axes[0] else f"{position} % (u32){self.format_value(axis.extent)}"
            self.emit_line(f"const {self.format_node_type(axis)} {axis.arg} = {wrapped};")

    def _declare_array(self, array: UOp, name: str) -> None:
        length = array.src[0]
        if length.op is not Op.CONST:
            raise IllegalSchedule(
                f"the length of array {name} must be a constant on a GPU, got {ir.format_index(length)}"
            )
        if is_shared(array):
            self.shared_bytes += -(-length.arg * array.dtype.itemsize // MAX_ACCESS_BYTES) * MAX_ACCESS_BYTES
        qualifier = "SHARED " if is_shared(array) else ""
        self.emit_line(f"{qualifier}{self.format_type(self.get_storage_dtype(array))} {name}[{length.arg}];")

    def emit_barrier(self) -> None:
        self.emit_line("barrier();")

    def emit_error_check(self, check: UOp) -> None:
        if check.arg in ERROR_MESSAGES:
            self.emit_line(f"bad_{check.arg.name.lower()} |= {self.format_value(check.src[1])};")

    def get_storage_dtype(self, node: UOp) -> DType:
        return self.indices.select_dtype(node) if node.dtype is INDEX else node.dtype

    def format_type(self, dtype: DType, lanes: int = 1) -> str:
        if lanes > 1:
            return f"Words<{lanes * dtype.itemsize // WORD_BYTES}>"
        return "idx" if dtype is INDEX else dtype.short_name

    def format_factor(self, atom: UOp, polynomial: UOp) -> str:
        target_dtype = self.get_storage_dtype(polynomial)
        return (
            self.format_value(atom)
            if self.get_storage_dtype(atom) is target_dtype
            else f"({self.format_type(target_dtype)}){self.format_value(atom)}"
        )

    def format_non_finite(self, name: str) -> str:
        return f"bitcast<f32>({'0x7fc00000' if name == 'nan' else '0x7f800000'})"

    def format_call(self, name: str, node: UOp, operands: Sequence[str]) -> str:
        return (
            f"{self.library(super().format_call(name, node, ()).removesuffix('()'), node.dtype)}({', '.join(operands)})"
        )

    def format_floor_division(self, node: UOp, a: str, b: str) -> str:
        if node.src[0].low >= 0:  # Unsigned division takes fewer instructions.
            widest = max(node.src, key=lambda source: [INT32, INDEX, INT64].index(self.get_storage_dtype(source)))
            signed_type = self.format_node_type(widest)
            unsigned_type = "uidx" if signed_type == "idx" else f"u{signed_type.removeprefix('i')}"
            a = f"({unsigned_type}){a}"
        return super().format_floor_division(node, a, b)

    def format_element(self, access: UOp) -> str:
        name = self.names[access.array] if access.array.op is Op.STAGE else get_array_name(access.array)
        return f"{name}[{self.format_polynomial(split_uniform_part(access.index)[0])}]"

    def define_value(self, node: UOp, slow_path: Body = ()) -> None:
        if node.op is not Op.STAGE:
            return super().define_value(node, slow_path)
        self.names[node] = name = f"warps{len(self.lines)}"
        self._declare_array(node, name)
        self._emit_guarded(
            node.mask, f"{name}[{self.format_polynomial(node.index)}] = {self.format_value(node.values[0])};"
        )

    def _emit_guarded(self, mask: UOp, statement: str) -> None:
        self.emit_line(statement if mask is TRUE else f"if ({self.format_value(mask)}) {statement}")

    def emit_memory_store(self, store: UOp) -> None:
        (value,) = store.values
        if store.arg is not None:
            self._combine_atomically(store)
        elif store.index.lanes > 1:
            words = self.format_value(value) if value.lanes > 1 else f"Words<1>{{{self.format_value(value)}}}"
            self._emit_guarded(store.mask, f"store(&{self.format_element(store)}, {words});")
        elif self.use_streaming_stores and store.array.op is Op.BUFFER and value.dtype.is_float:
            self._emit_guarded(store.mask, f"stream(&{self.format_element(store)}, {self.format_value(value)});")
        else:
            super().emit_memory_store(store)

    def _combine_atomically(self, store: UOp) -> None:
        dtype, (value,) = store.array.dtype, store.values
        if store.arg is SUM and (atomic_type := _ATOMIC_ADD_TYPES.get(dtype)):
            address = f"({atomic_type} *)&{self.format_element(store)}"
            return self._emit_guarded(store.mask, f"atomic_add({address}, ({atomic_type}){self.format_value(value)});")
        old, operand = (ir.make_node(Op.INTRINSIC, dtype, (), name) for name in ("old", "given"))
        (combined,) = store.arg.combine((old.cast(dtype.compute_dtype),), (operand.cast(dtype.compute_dtype),))
        result, outer_names = self.lower(combined.cast(dtype)), self.names
        call = (
            f"update<{'u64' if dtype.itemsize > WORD_BYTES else 'u32'}>(&{self.format_element(store)}, "
            f"[&]({dtype.short_name} old)"
        )
        self.names = {old: "old", operand: self.format_value(value)}
        with self.open_block(call if store.mask is TRUE else f"if ({outer_names.get(store.mask)}) {call}"):
            self.emit_body(tuple(map(Define, ir.toposort(result, skip=self.names))))
            self.emit_line(f"return {self.format_value(result)};")
        self.lines[-1] += ");"
        self.names = outer_names

    def format_expression(self, node: UOp) -> str:
        name = self.format_node_type(node)
        if node.op is Op.LOAD and node.lanes > 1:
            wide_load = f"load{name.removeprefix('Words')}(&{self.format_element(node)})"
            return wide_load if node.mask is TRUE else f"{self.format_value(node.mask)} ? {wide_load} : {name}{{}}"
        if node.op is Op.LOAD or node.op is Op.STATE:
            return super().format_expression(node)
        operands = [self.format_value(source) for source in node.src]
        match node.op:
            case Op.EXTRACT:
                return f"{operands[0]}.word[{node.arg}]"
            case Op.VECTOR:
                return f"{{{', '.join(operands)}}}"
            case Op.BITCAST:
                return f"bitcast<{name}>({operands[0]})"
            case Op.INTRINSIC:
                return f"{node.arg}({', '.join(operands)})"
            case Op.MAX | Op.MIN if node.dtype.is_float:
                return "{0} {2} {1} || {0} != {0} ? {0} : {1}".format(*operands, ">" if node.op is Op.MAX else "<")
        if node.op in _WRAPPING_OPS and node.dtype.is_int and node.dtype not in (UINT32, UINT64):
            # Signed overflow is undefined, and NVRTC has no -fwrapv.
            unsigned = [f"({'u64' if node.dtype.bits > 32 else 'u32'}){operand}" for operand in operands]
            return f"0 - {unsigned[0]}" if node.op is Op.NEG else f" {INFIX_OPERATORS[node.op]} ".join(unsigned)
        return super().format_expression(node)


def _rereads_reduced_buffer(body: Body) -> bool:
    """Return whether one loop of `body` reads a buffer only to reduce it, and a later loop reads it again."""
    reduced: set[UOp] = set()
    for loop in (statement for statement in body if isinstance(statement, Loop)):
        loop_nodes = collect_nodes(loop.body)
        read = {node.array for node in loop_nodes if node.op is Op.LOAD and loop.axis in node.free}
        if not any(node.op is Op.STORE and node.array.op is Op.BUFFER for node in loop_nodes):
            reduced |= read
        elif read & reduced:
            return True
    return False


def _iter_loop_extents(body: Body) -> Iterator[UOp]:
    for statement in body:
        if isinstance(statement, Loop):
            yield statement.axis.extent
            yield from _iter_loop_extents(statement.body)
