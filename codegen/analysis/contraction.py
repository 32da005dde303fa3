"""Classifies the axes of a contraction kernel as batch, M, N or K.

    out[batch, m, n] = epilogue(sum over k of left[batch, m, k] * right[batch, k, n], ...)

Each class may have several axes or none, and an operand is any expression, so a convolution is also a contraction.

Attention is a chain: one operand of its last contraction is computed from the results of the earlier ones, its
producers. All of them share the query axis, and the last one reduces the key axis, which the producers have as M or N.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from .. import ir
from ..ir import Op, UOp, monoids
from .kernel import KernelAnalysis, estimate_point_count, is_ragged, sort_by_name

MAX_TINY_MATMUL_FMAS = 1 << 10  # Multiply-adds per matrix of a batch. Fewer do not fill a register tile.


class NotAContractionError(Exception):
    """Raised for a kernel that is not a contraction with an elementwise epilogue. The message gives the reason."""


@dataclass(frozen=True)
class ContractionOperand:
    """The left or the right operand of every contraction in a kernel, and the axes that the opposite operand lacks."""

    operands: tuple[UOp, ...]
    axes: tuple[UOp, ...]


@dataclass(frozen=True)
class Contraction:
    kernel: KernelAnalysis
    chain_index: int = -1  # In a chain, the index of this contraction among those of `kernel`.

    @staticmethod
    def from_kernel(kernel: KernelAnalysis, needs_shared_operand: bool = True) -> Contraction:
        """Match `kernel` as a chain, or as contractions of one shape with an elementwise epilogue."""
        if kernel.attention:
            return Contraction(kernel)
        products = kernel.contractions
        if not products:
            raise NotAContractionError("expected at least 1 matrix product in the kernel, got 0")
        if kernel.combining_ops != products:
            other_count = len(kernel.combining_ops) - len(products)
            raise NotAContractionError(
                f"a matrix product fuses only with elementwise operations, got {other_count} other reductions or scans"
            )
        if (depth := max(kernel.reduction_depth[product] for product in products)) > 1:
            raise NotAContractionError(f"a kernel's matrix products must be independent, got a chain of {depth}")
        first = products[0]
        for other in products[1:]:
            has_same_domain = (other.free, other.ranges, other.mask) == (first.free, first.ranges, first.mask)
            if (
                not has_same_domain
                or _get_operand_axes(other) != _get_operand_axes(first)
                or (needs_shared_operand and set(_get_operands(other)).isdisjoint(_get_operands(first)))
            ):
                raise NotAContractionError(
                    f"the kernel's {len(products)} matrix products must have one shape and share an operand"
                )
        if any(frozenset(store.ranges) != first.free or store.arg is not None for store in kernel.sink.src):
            raise NotAContractionError(
                "a matrix product's epilogue must store elementwise over the result's axes, without accumulation"
            )
        return Contraction(kernel)

    @property
    def products(self) -> list[UOp]:
        contractions = self.kernel.contractions
        return [contractions[self.chain_index]] if self.kernel.attention else contractions

    @property
    def producers(self) -> list[Contraction]:
        """The earlier contractions, if this is the last of a chain."""
        count = len(self.kernel.contractions) - 1 if self.kernel.attention and self.chain_index == -1 else 0
        return [Contraction(self.kernel, index) for index in range(count)]

    @property
    def k(self) -> tuple[UOp, ...]:
        return self.products[0].ranges

    @property
    def inner_batch_axes(self) -> list[UOp]:
        """The batch axes that the epilogue reduces, as Winograd's does. Each task iterates over all of them."""
        axes = self.products[0].free.difference(*(store.ranges for store in self.kernel.sink.src))
        return sorted(axes, key=lambda axis: axis.arg, reverse=True)

    @cached_property
    def operand_groups(self) -> tuple[ContractionOperand, ContractionOperand]:
        """The left and the right side. In a chain, the left side has the query axis, and any other is a batch axis."""
        if attention := self.kernel.attention:
            (axis,) = attention.output.free - attention.scores.free if self.producers else [attention.key_axis]
            first, second = sorted(_get_operands(self.products[0]), key=lambda operand: axis in operand.free)
            return ContractionOperand((first,), (attention.query_axis,)), ContractionOperand((second,), (axis,))
        left, right = (operand.free for operand in _get_operands(self.products[0]))
        return self._collect_operands(left, right), self._collect_operands(right, left)

    def _collect_operands(self, operand_axes: frozenset[UOp], other_axes: frozenset[UOp]) -> ContractionOperand:
        operands = (
            operand for node in self.products for operand in _get_operands(node) if operand.free == operand_axes
        )
        return ContractionOperand(
            tuple(dict.fromkeys(operands)), tuple(sort_by_name((operand_axes - other_axes).difference(self.k)))
        )

    @property
    def has_reuse(self) -> bool:
        """Whether a register tile would save loads, and each matrix of the batch has a rectangular domain."""
        left, right = self.operand_groups
        is_tiny = estimate_point_count((*left.axes, *right.axes, *self.k)) <= MAX_TINY_MATMUL_FMAS
        is_static = all(axis.extent.op is Op.CONST for axis in self.k)
        batch = self.products[0].free.difference(left.axes, right.axes)
        is_rectangular = all(a.extent.free <= batch and (is_ragged(a) or not a.extent.free) for a in self.kernel.axes)
        return bool(left.axes or right.axes) and is_rectangular and not (is_tiny and is_static)


def mark_contractions(sink: UOp) -> UOp:
    """Return `sink` with the `dot` monoid in every floating-point sum of products, which marks it as a contraction."""
    sums = (node for node in ir.find_nodes(sink, Op.REDUCE) if node.arg is monoids.SUM and node.values[0].op is Op.MUL)
    marked = {
        node: ir.make_node(Op.REDUCE, node.dtype, node.src, monoids.DOT)
        for node in sums
        if node.values[0].dtype.is_float
    }
    return ir.replace_nodes(sink, marked)


def _get_operands(product: UOp) -> tuple[UOp, ...]:
    return product.values[0].src


def _get_operand_axes(product: UOp) -> set[frozenset[UOp]]:
    return {operand.free for operand in _get_operands(product)}
