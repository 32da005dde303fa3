"""One capture of a model by `torch.export`, with the conditions under which it computes what the model does."""

from __future__ import annotations

import functools
import operator
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from uopc.lowering.compat.symbolic import evaluate_sympy, get_expression
from uopc.lowering.plan import iterate_leaves

from ..compat.export import get_guard_sources
from .errors import ExportError
from .guards import ArgumentPath, Guard
from .interface import Leaf, bind_arguments, get_children

MIN_TRACED_SIZE = 2  # By default, `torch.export` assumes this lower bound on a dynamic size, and records no guard.


@dataclass(frozen=True)
class CapturedProgram:
    exported: ExportedProgram
    module: GraphModule
    guards: Sequence[Guard]
    min_size: int  # The guards are complete only for inputs whose dynamic dimensions are all at least this large.
    equivalents: Sequence[CapturedProgram] = ()  # Captures that compute the same, under other guards.

    @staticmethod
    def from_exported(exported: ExportedProgram, min_size: int) -> CapturedProgram:
        leaf_indices = _index_argument_paths(exported)
        guards = [Guard(source, leaf_indices) for source in get_guard_sources(exported)]
        # Torch's own guard function is omitted for some callers and programs, so it is never used.
        return CapturedProgram(exported, exported.module(check_guards=False), guards, min_size)

    @property
    def inputs(self) -> list[Any]:
        """A fake tensor, a symbolic integer or a constant for each leaf of the arguments."""
        return [node.meta.get("val") for node in self.module.graph.find_nodes(op="placeholder")]

    @property
    def results(self) -> list[Any]:
        """A fake tensor, a symbolic number or a constant for each leaf of the result."""
        outputs = iterate_leaves(self.module.graph.output_node().args)
        return [output.meta.get("val") if isinstance(output, Node) else output for output in outputs]

    def check_inputs(self, inputs: Sequence[Any]) -> None:
        """Raise `ExportError` unless the program is valid for the flattened `inputs`.

        With symbolic sizes, each condition that is tested becomes an assumption of their shape environment.
        """
        if self.equivalents:
            conditions = [program._build_conjunction(inputs) for program in (self, *self.equivalents)]
            if functools.reduce(operator.or_, conditions):
                return
        for condition, description in self._generate_conditions(inputs):
            if not condition:
                raise ExportError(f"the program requires {description}, which is false for the traced inputs")

    def _build_conjunction(self, inputs: Sequence[Any]) -> Any:
        conditions = [condition for condition, _ in self._generate_conditions(inputs)]
        return functools.reduce(operator.and_, (c for c in conditions if not statically_known_true(c)), True)

    def _generate_conditions(self, inputs: Sequence[Any]) -> Iterator[tuple[Any, str]]:
        sizes: list[tuple[Any, Any]] = []  # Each size's formula in the program, and its value in `inputs`.
        for traced, actual in zip(self.inputs, inputs, strict=True):
            if isinstance(traced, torch.Tensor):
                for formula, size in zip(map(get_expression, traced.shape), actual.shape, strict=True):
                    sizes.append((formula, size))
                    if formula.free_symbols:
                        yield size >= self.min_size, f"{formula} >= {self.min_size}"
            elif isinstance(traced, int | torch.SymInt):
                sizes.append((get_expression(traced), actual))
        symbol_values = {formula: size for formula, size in reversed(sizes) if formula.is_Symbol}
        for formula, size in sizes:
            if formula.free_symbols <= symbol_values.keys():
                yield size == evaluate_sympy(formula, symbol_values), f"a size equal to {formula}"
            if bounds := self.exported.range_constraints.get(formula):
                # A smaller lower bound is torch's assumption, which `min_size` covers, or also a guard.
                if isinstance(bounds.lower, sympy.Integer) and bounds.lower > MIN_TRACED_SIZE:
                    yield size >= int(bounds.lower), f"{formula} >= {bounds.lower}"
                if isinstance(bounds.upper, sympy.Integer):
                    yield size <= int(bounds.upper), f"{formula} <= {bounds.upper}"
        for guard in self.guards:
            yield guard.evaluate_on_inputs(inputs), guard.source


def _index_argument_paths(exported: ExportedProgram) -> dict[ArgumentPath, int]:
    """Return the index among the flattened inputs for each path by which a guard may refer to an input."""
    leaf_count = exported.call_spec.in_spec.num_leaves
    arguments = bind_arguments(exported, range(leaf_count))
    leaf_indices: dict[ArgumentPath, int] = {}

    def visit_value(path: ArgumentPath, value: Any) -> None:
        if isinstance(value, Leaf):
            leaf_indices.setdefault(path, value.value)
            return
        for position, (key, child) in enumerate(get_children(value)):
            visit_value((*path, key), child)
            if hasattr(value, "_fields"):
                visit_value((*path, position), child)

    visit_value((), arguments)
    for name, value in arguments.items():
        if match := re.fullmatch(r"(.+)_(\d+)", name):  # Torch names the elements of `*args` args_0, args_1, ...
            visit_value((match[1], int(match[2])), value)
    visit_value(("flat_args",), [Leaf(index) for index in range(leaf_count)])  # The names that strict tracing uses.
    # The program does not record the name of `**kwargs`, so it is any name that is not an argument's.
    for source in get_guard_sources(exported):
        for name in set(re.findall(r"L\['(\w+)'\]", source)) - arguments.keys():
            visit_value((name,), arguments)
    return leaf_indices
