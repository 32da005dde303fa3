"""Online softmax: fuses the passes of attention over its keys into one, for every target.

The input has a maximum over the keys, and sums that are linear in `exp(score - maximum)`. The sums are computed
against the running maximum, and rescaled when that grows. A kernel of any other pattern is not rewritten.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from .. import ir
from ..analysis.kernel import Attention, KernelAnalysis
from ..ir import TRUE, DType, Monoid, Op, UOp, monoids
from ..ir.dtype import FLOAT32
from ..math.approximate import approximate_nonpositive_exp, is_smooth
from ..math.floats import intrinsic
from .handles import Memo

MIN_FINITE_FLOAT32 = -3.4028234e38

# An element is a pair (scale, addend), which updates the accumulator to `accumulator * scale + addend`.
RESCALED_SUM = Monoid(
    "rescaled", lambda x: (1, 0), lambda a, b: (a[0] * b[0], a[1] * b[0] + b[1]), 2, commutative=False
)


def apply_online_softmax(
    sink: UOp, tile_axis: UOp, key_axis: UOp, weight_dtype: DType | None
) -> tuple[Memo, Memo] | None:
    """Return the results that make `sink` one pass over `tile_axis`, and its new products, or None if it has no match.

    The keys must already be split into `tile_axis` and `key_axis`. With a `weight_dtype`, the weights are approximated,
    and rounded to that dtype before they are multiplied by the values.
    """
    exp = approximate_nonpositive_exp if weight_dtype else _compute_exact_exp
    analysis = KernelAnalysis(sink)
    max_reduction, *sums = (node for node in analysis.combining_ops if key_axis in node.ranges)
    if max_reduction.arg not in (monoids.MAX, monoids.MAX_NUMBER) or max_reduction.values[0].dtype is not FLOAT32:
        return None
    (score,), row_max = max_reduction.values, _get_result(max_reduction)
    safe_max = row_max.eq(-math.inf).where(0, row_max)  # Fused attention returns zeros for a fully masked row.
    subtrahend = safe_max if (score - safe_max).math("exp") in analysis.nodes else row_max

    def combine_over_axis(op: Op, monoid: Monoid, axis: UOp, *values: UOp, mask: UOp = TRUE) -> UOp:
        return ir.build_combining_op(op, monoid, values, [axis], mask)[-1]

    max_monoid = monoids.MAX if weight_dtype else max_reduction.arg
    tile_max = combine_over_axis(Op.REDUCE, max_monoid, key_axis, score, mask=max_reduction.mask)
    previous_max = combine_over_axis(Op.PREFIX, monoids.MAX, tile_axis, tile_max)
    final_max = combine_over_axis(Op.REDUCE, monoids.MAX, tile_axis, tile_max)
    shift = previous_max.maximum(tile_max).maximum(MIN_FINITE_FLOAT32)
    previous_shift = previous_max.maximum(MIN_FINITE_FLOAT32)
    factorizer = _LinearFactorizer(
        analysis, max_reduction, (score - subtrahend).math("exp"), exp(score - shift), key_axis
    )
    results, products = {row_max: final_max}, {}
    final_subtrahend = ir.replace_nodes(subtrahend, results)
    for node in sums:
        is_contraction = node in analysis.contractions
        operands = sorted(node.values[0].src, key=factorizer.is_independent_of_max) if is_contraction else node.values
        if node.arg not in (monoids.SUM, monoids.DOT) or (factored := factorizer.factor_value(operands[0])) is None:
            return None
        term = factored.term
        if is_contraction:
            weight, (product,) = term.cast(weight_dtype or FLOAT32).cast(FLOAT32), node.values
            term = products[product] = product.with_src(weight if x is operands[0] else x for x in product.src)
        tile_sum = combine_over_axis(Op.REDUCE, node.arg, key_axis, term, mask=node.mask)
        total = combine_over_axis(Op.REDUCE, RESCALED_SUM, tile_axis, exp(previous_shift - shift), tile_sum)
        # Where the maximum is not finite, eager's exponentials are NaN, and so is this difference.
        total = total + (final_subtrahend - final_subtrahend)
        results[_get_result(node)] = ir.replace_nodes(factored.epilogue(total), results)
    return results, products


def _compute_exact_exp(value: UOp) -> UOp:
    return value.math("exp")


def _get_result(reduction: UOp, index: int = 0) -> UOp:
    return ir.make_node(Op.PICK, FLOAT32, (reduction,), index)


def _find_dependents(source: UOp, nodes: list[UOp]) -> set[UOp]:
    """Return `source` and its transitive users among the topologically sorted `nodes`."""
    dependents = {source}
    for node in nodes:
        if not dependents.isdisjoint(node.src):
            dependents.add(node)
    return dependents


def _get_unrounded_value(node: UOp) -> UOp | None:
    """Return `x` if `node` rounds `x` to a 16-bit float and casts it back, and otherwise None."""
    match node:
        case UOp(Op.CAST, (UOp(Op.CAST, (value,)) as narrow,)) if narrow.dtype.is_half and value.dtype is node.dtype:
            return value
    return None


def remove_score_rounding(kernel: UOp, attention: Attention) -> UOp:
    """Keep the scores in float32, except those that a discontinuous operation reads.

    Where a rounding is removed, the operation that it rounded may be approximated.
    """
    nodes = ir.toposort(attention.output)
    score_users = _find_dependents(attention.scores, nodes)
    discontinuous = (n for n in score_users if n.op not in (Op.CAST, Op.PICK, Op.REDUCE) and not is_smooth(n))
    casts_to_int = (node for node in score_users if node.op is Op.CAST and not node.dtype.is_float)
    relaxable = score_users.difference(ir.toposort(*discontinuous, *casts_to_int))

    def rewrite_node(node: UOp, src: tuple[UOp, ...]) -> UOp:
        rebuilt = node.with_src(src)
        if node not in relaxable or (value := _get_unrounded_value(rebuilt)) is None:
            return rebuilt
        if value.op is Op.DIV and value.src[1].op is Op.CONST and 1e-30 < abs(value.src[1].arg) < 1e30:
            return value.src[0] * float(1 / value.src[1].arg)
        return intrinsic("quick_tanh", *value.src) if value.op is Op.MATH and value.arg == "tanh" else value

    return ir.transform_graph(kernel, rewrite_node)


def split_softmax_reductions(kernel: UOp) -> Memo:
    """Return a max and a sum in place of each `ONLINE_SOFTMAX` reduction, which lowering emits for long rows."""
    results: dict[UOp, UOp] = {}
    for node in ir.find_nodes(kernel, Op.REDUCE):
        if node.arg is monoids.ONLINE_SOFTMAX and node.values[1] is ir.const(1, FLOAT32):
            (row_max,) = ir.reduce(monoids.MAX, node.values[:1], node.ranges, node.mask)
            (total,) = ir.reduce(monoids.SUM, [(node.values[0] - row_max).math("exp")], node.ranges, node.mask)
            results |= {_get_result(node): row_max, _get_result(node, 1): total}
    return results


class _FactoredSum(NamedTuple):
    term: UOp
    epilogue: Callable[[UOp], UOp]  # Applies the factors that are invariant in the key axis to the sum of the terms.


class _LinearFactorizer:
    """Factors values that are linear in `weight`, and replaces `weight` with `running_weight`."""

    def __init__(
        self, analysis: KernelAnalysis, max_reduction: UOp, weight: UOp, running_weight: UOp, key_axis: UOp
    ) -> None:
        self.weight, self.running_weight, self.key_axis = weight, running_weight, key_axis
        self.max_users = _find_dependents(max_reduction, analysis.nodes)

    def is_independent_of_max(self, node: UOp) -> bool:
        return node not in self.max_users

    def factor_value(self, node: UOp) -> _FactoredSum | None:
        """Return `node` as a term and an epilogue, or None if it is not linear in the weight."""
        if node is self.weight:
            return _FactoredSum(self.running_weight, lambda total: total)
        if (value := _get_unrounded_value(node)) is not None:
            return self.factor_value(value)
        indices = [i for i, source in enumerate(node.src) if source in self.max_users and self.key_axis in source.free]
        if len(indices) != 1:
            return None
        (index,) = indices
        is_masking = node.op is Op.WHERE and index > 0 and node.src[3 - index] is node.as_operand(0)
        is_linear = node.op is Op.MUL or (node.op is Op.DIV and index == 0) or is_masking
        if not is_linear or (factored := self.factor_value(node.src[index])) is None:
            return None
        term, epilogue = factored

        def apply_operation(value: UOp) -> UOp:
            return node.with_src((*node.src[:index], value, *node.src[index + 1 :]))

        if any(self.key_axis in source.free for source in node.src if source is not node.src[index]):
            return _FactoredSum(apply_operation(term), epilogue)
        return _FactoredSum(term, lambda total: apply_operation(epilogue(total)))
