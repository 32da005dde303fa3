"""Size classes. A graph with symbolic sizes is compiled once per class, so that its schedules suit every size.

Fusion, schedules and therefore the bits of the result depend only on the class, not on which call came first.
"""

from __future__ import annotations

import bisect
import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule

from .compat.symbolic import get_expression, get_hint_and_bounds, is_nested_int
from .compat.tensors import is_dense_tensor
from .plan import iterate_leaves

SIZE_CLASSES_KEY = "uopc_size_classes"  # A `meta` key of a graph module: the class of each symbol, keyed by name.
# Above the few rows that fit in registers, the bounds grow by about 8x, so a growing size rarely changes class.
CLASS_UPPER_BOUNDS = (0, 1, 4, 8, 16, 128, 1024, 8192, 1 << 17)
CLASS_SIZE_HINTS = (0, 1, 4, 8, 16, 64, 512, 4096, 1 << 15, 1 << 20)
# A size that is always innermost and has one of these values is a channel or coordinate count, and is specialized.
SPECIALIZED_WIDTHS = frozenset({*range(17), 32, 48, 64})
# The same for a size that is only sometimes innermost, which may be a growing length.
SPECIALIZED_INNER_SIZES = frozenset(range(5))


class SizeClass(NamedTuple):
    hint: int
    low: int
    high: int | None


class Symbol(NamedTuple):
    expression: Any
    input_index: int  # The index of the input that provides the value.
    dimension: int | None  # The dimension, if that input is a tensor.
    low: int
    specialized_values: frozenset[int]

    def classify_size(self, value: int) -> SizeClass:
        if value < 0:
            return SizeClass(-1, self.low, -1)
        if value in self.specialized_values:
            return SizeClass(value, value, value)
        class_index = bisect.bisect_left(CLASS_UPPER_BOUNDS, value)
        low = max(CLASS_UPPER_BOUNDS[class_index - 1] + 1 if class_index else 0, self.low)
        high = CLASS_UPPER_BOUNDS[class_index] if class_index < len(CLASS_UPPER_BOUNDS) else None
        return SizeClass(max(CLASS_SIZE_HINTS[class_index], low), low, high)


@dataclass(frozen=True)
class Symbols:
    """The symbols of a graph, from which the size classes of a call are computed."""

    symbols: Sequence[Symbol]
    derived: Sequence[Any]  # Extents that are expressions of the symbols.

    @staticmethod
    def from_graph(graph: Graph) -> Symbols:
        extents, outer, inner = set(), set(), set()
        for fake in iterate_leaves([node.meta.get("val") for node in graph.nodes]):
            for extent, stride in zip(fake.shape, fake.stride(), strict=True) if is_dense_tensor(fake) else ():
                if isinstance(extent, torch.SymInt):
                    extents.add(formula := get_expression(extent))
                    if not formula.is_Symbol or get_expression(stride) not in (0, 1):
                        outer |= formula.free_symbols
                    elif get_expression(stride) == 1:
                        inner.add(formula)
        symbols: dict[Any, Symbol] = {}
        for input_index, node in enumerate(graph.find_nodes(op="placeholder")):
            fake = node.meta.get("val")
            for dimension, number in enumerate(fake.shape) if is_dense_tensor(fake) else [(None, fake)]:
                if isinstance(number, torch.SymInt) and not is_nested_int(number):
                    formula, (example, low, _) = get_expression(number), get_hint_and_bounds(number)
                    if formula.is_Symbol and example is not None and any(e.has(formula) for e in extents):
                        lowest = int(low) if low.is_Integer else -(1 << 63)
                        exact: frozenset[int] = frozenset()
                        if formula not in outer:
                            exact = SPECIALIZED_WIDTHS
                        elif formula in inner:
                            exact = SPECIALIZED_INNER_SIZES
                        symbols.setdefault(formula, Symbol(formula, input_index, dimension, lowest, exact))
        derived = (extent for extent in extents if not extent.is_Symbol and extent.free_symbols <= symbols.keys())
        return Symbols(list(symbols.values()), sorted(derived, key=str))

    def get_example_sizes(self, graph: Graph) -> tuple[int, ...]:
        """Return the value of each symbol in the traced call."""
        fakes = [node.meta.get("val") for node in graph.find_nodes(op="placeholder")]
        numbers = (
            fakes[s.input_index] if s.dimension is None else fakes[s.input_index].shape[s.dimension]
            for s in self.symbols
        )
        return tuple(get_hint_and_bounds(number)[0] or 0 for number in numbers)

    def classify_sizes(self, values: Sequence[int]) -> Mapping[str, SizeClass]:
        """Return the class of each symbol. If the hints misestimate a derived extent, use `values` as the hints."""
        classes = [symbol.classify_size(value) for symbol, value in zip(self.symbols, values, strict=True)]
        for formula in self.derived:
            actual = self._evaluate_formula(formula, values)
            typical = self._evaluate_formula(formula, [size_class.hint for size_class in classes])
            if min(actual, 2) != min(typical, 2) or 8 * typical < actual:
                classes = [size_class._replace(hint=value) for size_class, value in zip(classes, values, strict=True)]
                break
        return {str(symbol.expression): size_class for symbol, size_class in zip(self.symbols, classes, strict=True)}

    def _evaluate_formula(self, formula: Any, values: Sequence[int]) -> int:
        return int(formula.subs({symbol.expression: value for symbol, value in zip(self.symbols, values, strict=True)}))


def attach_size_classes(module: GraphModule, classes: Mapping[str, SizeClass]) -> GraphModule:
    """Return a shallow copy of `module` that is compiled for `classes`."""
    specialized = copy.copy(module)
    specialized.meta = {**module.meta, SIZE_CLASSES_KEY: classes}
    return specialized
