"""Convert torch's symbolic integers to index UOps, and record where to read each one at run time."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import sympy
import torch

from uopc.codegen import ir
from uopc.codegen.ir import UOp
from uopc.codegen.ir.dtype import INT64
from uopc.codegen.ir.index import multiply_indices, sum_indices

from .compat.symbolic import get_expression, get_hint_and_bounds, is_nested_int, size_functions
from .compat.tensors import is_dense_tensor
from .plan import SizeSource, Value
from .size_classes import SizeClass
from .tensor import Unsupported

UNKNOWN_SIZE_HINT = 1024  # For a data-dependent size. It is large enough that the schedule uses vectors and threads.
_INT64_MIN, _INT64_MAX = int(INT64.min_value), int(INT64.max_value)


class SizeTable:
    def __init__(self, classes: Mapping[str, SizeClass]) -> None:
        self.classes = classes
        self.sources: dict[str, SizeSource] = {}
        self._converted: dict[Any, UOp] = {}
        self._data_dependent: set[UOp] = set()

    def register_sizes(self, values: list[tuple[Value, Any]]) -> None:
        """Register the symbolic integers that can be read from `values`, each paired with its fake value."""
        unknown: list[tuple[torch.SymInt, SizeSource]] = []
        for value, fake in values:
            if isinstance(fake, torch.SymInt) and not is_nested_int(fake):
                unknown.insert(0, (fake, SizeSource(value)))
            elif is_dense_tensor(fake):
                for method, numbers in (("size", fake.shape), ("stride", fake.stride())):
                    unknown += (
                        (n, SizeSource(value, method, (d,))) for d, n in enumerate(numbers) if type(n) is not int
                    )
        # Symbols come first. An expression that cannot be computed from them becomes a separate size.
        for number, source in sorted(unknown, key=lambda pair: not get_expression(pair[0]).is_Symbol):
            if self.try_convert_size(number) is None:
                hint, *bounds = get_hint_and_bounds(number)
                low, high = (
                    int(b) if isinstance(b, sympy.Integer) else end
                    for b, end in zip(bounds, (_INT64_MIN, _INT64_MAX), strict=True)
                )
                low = max(low, 0 if source.method else _INT64_MIN)
                if size_class := self.classes.get(str(get_expression(number))):
                    hint, low, high = (
                        size_class.hint,
                        max(low, size_class.low),
                        high if size_class.high is None else min(high, size_class.high),
                    )
                size_hint = min(max(UNKNOWN_SIZE_HINT if hint is None else hint, low), high)
                size = (
                    ir.const(low)
                    if size_class and low == high
                    else self.create_size(source, size_hint, low, min(high, _INT64_MAX))
                )
                self._converted[get_expression(number)] = size
                if hint is None:
                    self._data_dependent.add(size)

    def depends_on_data(self, value: UOp) -> bool:
        """Return whether `value` uses an unbacked size, for which tracing has no example and no guard."""
        return not self._data_dependent.isdisjoint(ir.toposort(value))

    def holds_for_examples(self, condition: UOp) -> bool:
        """Return whether `condition` holds for the example sizes. Torch's guards keep a non-zero size from being 0."""
        examples = {size: ir.const(size.arg.hint) for size in ir.find_nodes(condition, ir.Op.SIZE)}
        return not self.depends_on_data(condition) and ir.replace_nodes(condition, examples) is ir.TRUE

    def create_size(self, source: SizeSource, hint: int = 0, low: int = _INT64_MIN, high: int = _INT64_MAX) -> UOp:
        name = f"n{len(self.sources)}"
        self.sources[name] = source
        return ir.size(name, hint, low, high)

    def convert_size(self, number: Any) -> UOp:
        return ir.const(number) if type(number) is int else self.convert_expression(get_expression(number))

    def try_convert_size(self, number: Any) -> UOp | None:
        try:
            return self.convert_size(number)
        except Unsupported:
            return None

    def convert_expression(self, expression: Any) -> UOp:
        if expression not in self._converted:
            self._converted[expression] = self._translate_expression(expression)
        return self._converted[expression]

    def _translate_expression(self, expression: Any) -> UOp:
        if isinstance(expression, sympy.Integer):
            return ir.const(int(expression))
        operands = [self.convert_expression(operand) for operand in expression.args]
        match expression:
            case sympy.Add():
                return sum_indices(operands)
            case sympy.Mul():
                return multiply_indices(operands)
            case sympy.Pow() if expression.exp.is_Integer and expression.exp > 0:
                return multiply_indices([operands[0]] * int(expression.exp))
            case sympy.Max() | size_functions.Max():
                return functools.reduce(UOp.maximum, operands)
            case sympy.Min() | size_functions.Min():
                return functools.reduce(UOp.minimum, operands)
            case size_functions.FloorDiv() if operands[1].low >= 0:
                return operands[0] // operands[1]
            case sympy.Mod() | size_functions.Mod() | size_functions.PythonMod() if operands[1].low >= 0:
                return operands[0] % operands[1]
        raise Unsupported(f"the size {expression} cannot be computed from the graph's inputs")
