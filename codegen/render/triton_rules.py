"""Rewrites a loop nest for Triton: completes the operands of `tl.dot`, and removes redundant conversions."""

from __future__ import annotations

import functools

from .. import ir
from ..ir import Op, Rules, UOp, monoids
from ..ir.dtype import BFLOAT16, FLOAT32, INDEX, INT32, INT64
from ..ir.uop import COMPARISON_OPS
from ..loops.linearize import get_array_name
from ..loops.nest import LoopNest, Write, build_live_writes, iter_writes
from ..math.floats import intrinsic
from ..schedule import AxisKind
from ..schedule.instructions import TILE_DOTS

BLOCK_RULES, SCALAR_RULES, AMPERE_RULES = Rules(), Rules(), Rules()


def get_block_axes(loop_nest: LoopNest, axes: frozenset[UOp]) -> list[UOp]:
    """Return the thread axes among `axes`, which are the dimensions of a block, in binding order."""
    order = list(loop_nest.kinds)
    return sorted(
        (axis for axis in axes if loop_nest.get_axis_kind(axis) is AxisKind.THREAD),
        key=lambda axis: order.index(axis.arg),
    )


def is_tile_dot(node: UOp) -> bool:
    """Return whether `node` holds the operands of a `tl.dot`, which the REDUCE around it computes."""
    return node.op is Op.INTRINSIC and any(node.arg == instruction.name for instruction in TILE_DOTS)


def lower_tile_dots(loop_nest: LoopNest, tf32: bool) -> LoopNest:
    """Pass the accumulator to each `tl.dot` as a third operand. With `tf32`, round its float32 operands."""

    def lower_operand(operand: UOp) -> UOp:
        match operand:
            case UOp(Op.WHERE, (mask, UOp(Op.LOAD) as load, zero)) if zero is load.as_operand(0):
                if load.array.op is Op.BUFFER and set(ir.split_conjuncts(mask)) <= set(ir.split_conjuncts(load.mask)):
                    operand = load  # The printer fills the masked elements of a load with zeros.
        # Without rounding, the tensor cores truncate.
        return intrinsic("round_to_tf32", operand) if tf32 and operand.dtype is FLOAT32 else operand

    def rebuild_node(node: UOp, src: tuple[UOp, ...]) -> UOp:
        if is_tile_dot(node):
            return node.with_src(map(lower_operand, src))
        node = node.with_src(src)
        match node:
            case UOp(Op.ADD, (addend, UOp(Op.PICK, (UOp(Op.REDUCE, (mask, dot, k_axis)) as reduction,)) as result)):
                is_accumulator = any(part.op is Op.STATE for part in (addend, *addend.src))
                if is_accumulator and is_tile_dot(dot) and len(dot.src) == 2:
                    return result.with_src((reduction.with_src((mask, dot.with_src((*dot.src, addend)), k_axis)),))
        return node

    return loop_nest.map_nodes(functools.partial(ir.transform_graph, rebuild=rebuild_node, memo={}))


def remove_dead_accumulators(loop_nest: LoopNest) -> LoopNest:
    stores = [store for write in iter_writes(loop_nest.body) for store in write.stores]
    live_stores: list[UOp] = []
    read_arrays: set[str] = set()
    while live_stores != (
        required := [s for s in stores if s.array.op is Op.BUFFER or get_array_name(s.array) in read_arrays]
    ):
        live_stores, read_arrays = (
            required,
            {get_array_name(node) for node in ir.toposort(*required) if node.op is Op.LOCAL},
        )

    def remove_dead_stores(write: Write) -> tuple[Write, ...]:
        return build_live_writes(tuple(store for store in write.stores if store in live_stores))  # type: ignore[return-value]

    return loop_nest.map_writes(remove_dead_stores)


@BLOCK_RULES.register_rule(Op.REDUCE)
def _use_native_maximum(node: UOp) -> UOp | None:
    return ir.make_node(node.op, node.dtype, node.src, monoids.MAX) if node.arg is monoids.MAX_NUMBER else None


@SCALAR_RULES.register_rule(Op.INTRINSIC)
def _evaluate_both_paths(node: UOp) -> UOp | None:
    return node.src[0].where(node.src[2], node.src[1]) if node.arg == "rarely" else None


def _match_index(node: UOp) -> UOp | None:
    """Return the index expression that the integer `node` equals, as for the elements of `arange`, or None."""
    if node.dtype not in (INT32, INT64):
        return None
    if node.op is Op.CONST:
        return ir.const(node.arg) if abs(node.arg) <= INT32.max_value else None
    if node.op is not Op.CAST:
        return None
    index = node.src[0] if node.src[0].dtype is INDEX else _match_index(node.src[0])
    return (
        index if index is not None and node.dtype.min_value < index.low and index.high < node.dtype.max_value else None
    )


@SCALAR_RULES.register_rule(Op.ADD, Op.SUB, Op.NEG, Op.CAST, *COMPARISON_OPS)
def _narrow_to_index_arithmetic(node: UOp) -> UOp | None:
    """Compute `node` on indices, which use 32 bits where they fit. This halves the cost of masks built from them."""
    indices = tuple(index for source in node.src if (index := _match_index(source)) is not None)
    if len(indices) < len(node.src) or (node.op is Op.CAST and not node.dtype.is_float):
        return None
    if not node.dtype.is_int:
        return node.with_src(indices)
    return ir.make_node(node.op, INDEX, indices).cast(node.dtype)


@AMPERE_RULES.register_rule(Op.CAST)
def _fold_bfloat16_round_trip(node: UOp) -> UOp | None:
    """Round to bfloat16 with the faster paired conversion, whose result is a float32 if the lower half is zero."""
    (half,) = node.src
    is_round_trip = half.dtype is BFLOAT16 and half.op is Op.CAST
    return intrinsic("round_to_bf16", half.src[0]) if is_round_trip else None
