"""The IR verifier, which checks the invariants that the output of every stage must satisfy."""

from __future__ import annotations

from .dtype import BOOL, INDEX, VOID, DType
from .monoids import Monoid
from .rewrite import toposort
from .uop import COMBINING_OPS, COMPARISON_OPS, MATH_FUNCTIONS, RANGED_OPS, WRITE_OPS, ErrorCode, Op, UOp


class InvalidIR(Exception):
    pass


_ARITY = {
    **dict.fromkeys((Op.CONST, Op.SIZE, Op.BUFFER, Op.LANE), 0),
    **dict.fromkeys((Op.RANGE, Op.NEG, Op.NOT, Op.CAST, Op.BITCAST, Op.PICK, Op.EXTRACT), 1),
    **dict.fromkeys((Op.FLOORDIV, Op.MOD, Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.REM, Op.MAX, Op.MIN, *COMPARISON_OPS), 2),
    **dict.fromkeys((Op.AND, Op.OR, Op.XOR, Op.SHL, Op.SHR, Op.CHECK, Op.SHUFFLE), 2),
    **dict.fromkeys((Op.FMA, Op.WHERE, Op.LOAD), 3),
}
_MIN_SOURCE_COUNT = {Op.SUM: 1, Op.PRODUCT: 2, Op.STORE: 4, Op.STAGE: 4, Op.LOCAL: 1, Op.STATE: 3, Op.VECTOR: 1}

_FLOATS = frozenset(dtype for dtype in DType if dtype.is_float and not dtype.is_half)
_INTEGERS = frozenset(dtype for dtype in DType if dtype.is_int)
_VALUES = frozenset(DType) - {INDEX, VOID}
_ORDERED = _FLOATS | _INTEGERS | {BOOL, INDEX}

# The operations whose operands share one dtype, and the dtypes that each accepts.
_OPERAND_DTYPES: dict[Op, frozenset[DType]] = {
    **dict.fromkeys((Op.SUM, Op.PRODUCT, Op.FLOORDIV, Op.MOD, Op.INSIDE, Op.RANGE), frozenset({INDEX})),
    **dict.fromkeys((Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.NEG), _FLOATS | _INTEGERS),
    **dict.fromkeys((Op.REM, Op.SHL, Op.SHR), _INTEGERS),
    **dict.fromkeys((Op.FMA, Op.MATH), _FLOATS),
    **dict.fromkeys((Op.AND, Op.OR, Op.XOR, Op.NOT), _INTEGERS | {BOOL}),
    **dict.fromkeys((Op.MAX, Op.MIN, Op.LT, Op.LE, Op.EQ, Op.NE), _ORDERED),
    **dict.fromkeys((Op.VECTOR, Op.EXTRACT, Op.SHUFFLE), _VALUES | {INDEX}),
}
_ARRAYS = frozenset({Op.BUFFER, Op.STAGE, Op.LOCAL})
_STATEMENTS = COMBINING_OPS | {Op.STORE, Op.SINK}


def verify_graph(root: UOp) -> None:
    """Raise `InvalidIR` for the first invalid node under `root`, numbered as in `format_ir`."""
    nodes_by_name: dict[tuple[Op, str], UOp] = {}
    for position, node in enumerate(toposort(root)):
        try:
            _check_sources(node)
            _check_operation(node)
            if node.op in RANGED_OPS:
                _check_ranged_op(node)
            if node.op in (Op.RANGE, Op.SIZE, Op.BUFFER):
                name = node.arg.name if node.op is Op.SIZE else node.arg
                first = nodes_by_name.setdefault((node.op, name), node)
                narrow, wide = sorted((first.dtype, node.dtype), key=lambda dtype: dtype.bits)
                is_consistent = first is node or (wide.is_unsigned and wide.bits > narrow.bits)  # Packed words.
                _check_invariant(
                    is_consistent, f"the name {name!r} is used with two different extents, bounds or dtypes"
                )
        except InvalidIR as error:
            raise InvalidIR(f"%{position} {node!r}: {error}") from None


def _check_invariant(condition: bool, reason: str) -> None:
    if not condition:
        raise InvalidIR(reason)


def _check_dtype(node: UOp, dtype: DType, role: str) -> None:
    _check_invariant(node.dtype is dtype, f"{role} has dtype {node.dtype!r}, expected {dtype!r}")


def _check_sources(node: UOp) -> None:
    op, count = node.op, len(node.src)
    _check_invariant(op is not Op.MATH or node.arg in MATH_FUNCTIONS, f"unknown math function {node.arg!r}")
    _check_invariant(
        op not in COMBINING_OPS or isinstance(node.arg, Monoid), f"expected a Monoid arg, got {node.arg!r}"
    )
    arity = MATH_FUNCTIONS[node.arg] if op is Op.MATH else _ARITY.get(op, count)
    _check_invariant(count == arity, f"expected {arity} sources, got {count}")
    min_count = 1 + node.arg.arity if op in COMBINING_OPS else _MIN_SOURCE_COUNT.get(op, 0)
    _check_invariant(count >= min_count, f"expected at least {min_count} sources, got {count}")
    has_valid_dtype = (node.dtype is VOID) == (op in _STATEMENTS) or op is Op.INTRINSIC
    _check_invariant(has_valid_dtype, f"dtype must be void for stores and tuples only, got {node.dtype!r}")
    if op in (Op.SINK, Op.PICK, Op.INTRINSIC, Op.PREFETCH, Op.AFTER):
        return
    takes_array = op in (Op.LOAD, Op.STORE, Op.STATE)
    if takes_array:
        _check_invariant(node.array.op in _ARRAYS, f"the first source must be an array, got {node.array!r}")
    for source in node.src[1:] if takes_array else node.src:
        _check_invariant(source.op not in _ARRAYS and source.dtype is not VOID, f"source {source!r} is not a value")
        lanes_match = op >= Op.LANE or source.lanes in (1, node.lanes)
        _check_invariant(lanes_match, f"an operand has {source.lanes} lanes, expected 1 or {node.lanes}")


def _check_operation(node: UOp) -> None:
    op, src = node.op, node.src
    if op in _OPERAND_DTYPES:
        dtype = src[0].dtype
        advice = ": cast to f32 first" if dtype.is_half else ""
        _check_invariant(dtype in _OPERAND_DTYPES[op], f"unsupported operand dtype {dtype!r}{advice}")
        for source in src:
            _check_dtype(source, dtype, "an operand")
        _check_dtype(node, BOOL if op in COMPARISON_OPS else dtype, "the result")
    match op:
        case Op.SIZE:
            _check_dtype(node, INDEX, "a size")
            _check_invariant(node.low <= node.high, f"lower bound {node.low} exceeds upper bound {node.high}")
        case Op.BUFFER:
            _check_invariant(node.dtype in _VALUES, f"a buffer cannot have dtype {node.dtype!r}")
        case Op.SUM:
            _check_invariant(
                len(node.arg) == len(src) + 1, f"expected {len(src)} coefficients and a constant, got {node.arg}"
            )
        case Op.WHERE:
            _check_dtype(src[0], BOOL, "the condition")
            for branch in src[1:]:
                _check_dtype(branch, node.dtype, "a branch")
        case Op.BITCAST:
            description = f"cannot bitcast {src[0].dtype!r} to {node.dtype!r}"
            _check_invariant(src[0].dtype.bits == node.dtype.bits, f"{description}: the bit widths differ")
            has_bits = {src[0].dtype, node.dtype}.isdisjoint({INDEX, BOOL})
            _check_invariant(has_bits, f"{description}: index and bool have no bit representation")
        case Op.CHECK:
            _check_invariant(isinstance(node.arg, ErrorCode), f"expected an error code as arg, got {node.arg!r}")
            _check_dtype(src[0], node.dtype, "the value")
            _check_dtype(src[1], BOOL, "the condition")
        case Op.LOAD | Op.STATE:
            _check_dtype(node.array, node.dtype, "the array")
            _check_dtype(node.index, INDEX, "the index")
            _check_dtype(node.mask, BOOL, "the mask")
        case Op.PICK:
            _check_invariant(src[0].op in COMBINING_OPS, f"the source must be a reduction or a scan, got {src[0]!r}")
            arity = src[0].arg.arity
            _check_invariant(0 <= node.arg < arity, f"tuple index {node.arg} is out of range for arity {arity}")
            _check_dtype(src[0].values[node.arg], node.dtype, "the selected tuple element")
        case Op.SINK:
            for source in src:
                _check_invariant(source.op is Op.STORE, f"every source must be a STORE, got {source!r}")
            _check_invariant(not node.free, f"no loop binds the axes {sorted(axis.arg for axis in node.free)}")


def _check_ranged_op(node: UOp) -> None:
    _check_dtype(node.mask, BOOL, "the mask")
    _check_invariant(
        all(value.dtype is not INDEX for value in node.values), "a value has dtype index: cast it to an integer dtype"
    )
    for position, axis in enumerate(node.ranges):
        _check_invariant(axis.op is Op.RANGE, f"every range must be a RANGE, got {axis!r}")
        _check_invariant(axis not in node.ranges[:position], f"axis {axis.arg!r} is bound twice")
        in_order = axis.extent.free.isdisjoint(node.ranges[position:])
        _check_invariant(in_order, f"the extent of axis {axis.arg!r} depends on an inner axis")
    if node.op in WRITE_OPS:
        _check_dtype(node.index, INDEX, "the index")
        _check_dtype(node.values[0], node.dtype if node.op is Op.STAGE else node.array.dtype, "the stored value")
    if node.op is Op.STAGE:
        _check_dtype(node.src[0], INDEX, "the size")
        _check_invariant(
            node.src[0].free.isdisjoint(node.ranges), "the size of a stage depends on an axis that it binds"
        )
    elif node.arg is not None:
        _check_invariant(isinstance(node.arg, Monoid), f"expected a Monoid arg, got {node.arg!r}")
        arity, value_count = node.arg.arity, len(node.values)
        _check_invariant(arity == value_count, f"monoid {node.arg!r} expects {arity} values, got {value_count}")
        for value in node.values:
            _check_invariant(not value.dtype.is_half, f"cannot accumulate {value.dtype!r} values: cast to f32 first")
    _check_invariant(node.op is not Op.STORE or node.array.op is not Op.STAGE, "a STORE cannot write to a STAGE array")
