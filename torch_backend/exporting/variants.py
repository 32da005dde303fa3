"""Chooses the ranges of sizes that get their own kernels, and lowers the program for each.

`torch.compile` compiles a size class when a call first needs it. An export must contain all of them and stay small, so
it classifies calls by one number: the product of the dynamic sizes that count the rows of its layers. Sizes that the
main trace's assumptions exclude, most often 0 and 1, get separate traces.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import statistics
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import sympy
import torch
from torch.fx import GraphModule

from uopc.codegen.targets.base import Target
from uopc.lowering.compat.symbolic import get_expression
from uopc.lowering.compat.tensors import get_storage_id
from uopc.lowering.memory import plan_memory
from uopc.lowering.passes.hoist_constants import hoist_constants, is_in_int4_range
from uopc.lowering.plan import Call, LaunchGroup, Plan, iterate_leaves
from uopc.lowering.size_classes import SizeClass, attach_size_classes
from uopc.lowering.source_lines import describe_origins

from ..compiler import log, plan_graph
from ..devices import read_settings_with_targets
from ..progress import show_progress
from ..runtime.module import restore_traced_layout
from .capture import ProgramSource, build_inputs, suppress_diagnostics
from .errors import ExportError, TrainingModeError
from .expressions import evaluate_condition
from .interface import Interface, Point
from .program import MIN_TRACED_SIZE, CapturedProgram
from .tracing import ModelTensors, Trace, trace_program

aten = torch.ops.aten
CPU = torch.device("cpu")
ROW_LIMITS = (1, 4, 16)  # The small classes' upper bounds. With so few rows, reading the weights bounds a matmul.
SMALL_TENSOR_ELEMENTS = 1 << 15  # If most tensors are larger than this, one schedule serves all sizes.
MAX_TRACES = 32
MAX_FAILED_CAPTURES = 64
SWEEP_LENGTH = 32  # This many of each symbol's lowest values are tested against the assumptions.
MAX_CORNER_POINTS = 1024
_LAYER_OPERATORS = (aten.mm, aten.addmm, aten._int_mm, aten.convolution)


@dataclass(frozen=True)
class FrozenTrace:
    """A trace whose setup graph has run. `graph` takes the trace's inputs, and then the results of that graph."""

    trace: Trace
    graph: GraphModule
    weights: Mapping[int, tuple[str, torch.Tensor]]  # By index among the inputs of `graph`, with their names.

    @staticmethod
    def from_trace(trace: Trace, state: Collection[torch.Tensor]) -> FrozenTrace:
        """Hoist and run the operators that depend only on weights. The tensors in `state` change between calls."""
        weights = dict(enumerate(trace.weights, len(trace.symbols) + len(trace.ports)))
        tensors = {index: tensor for index, (_, tensor) in weights.items()}
        hoisted = hoist_constants(trace.graph, [index for index, tensor in tensors.items() if tensor not in state])
        with torch.no_grad():
            constants = hoisted.setup(*(tensors[index] for index in hoisted.frozen_indices)) if hoisted.setup else ()
        inputs = hoisted.main.graph.find_nodes(op="placeholder")
        for index, tensor in enumerate(constants, len(inputs) - len(constants)):
            name, fake = f"folded.{inputs[index].name}", inputs[index].meta["val"]
            weights[index] = name, restore_traced_layout(tensor, fake.shape, fake.stride(), fake.dtype)
        int4_indices = (index for index in hoisted.find_int4_candidates() if is_in_int4_range(tensors[index]))
        return FrozenTrace(trace, hoisted.specialize_main(int4_indices), weights)

    def get_expression(self, number: Any) -> Any:
        """Return the expression of `number`, a size in `graph`, in the interface's symbols."""
        return (number.node.expr if hasattr(number, "node") else sympy.sympify(number)).xreplace(self.trace.symbols)


@dataclass(frozen=True)
class Variant:
    frozen: FrozenTrace
    graph: GraphModule
    row_symbols: Sequence[Any]
    row_limit: int | None  # The upper bound on the product of `row_symbols`.
    plans: Mapping[Target, Plan]

    @property
    def conditions(self) -> list[Any]:
        conditions = self.frozen.trace.assumptions
        if self.row_limit:  # Each factor is bounded too, since the product may overflow.
            bounded = dict.fromkeys((*self.row_symbols, sympy.Mul(*self.row_symbols)))
            conditions += [formula <= self.row_limit for formula in bounded]
        return conditions


def _select_planning_targets(graph: GraphModule, targets: Sequence[Target]) -> dict[Target, Target]:
    """Return the target whose plan each of `targets` uses: the last one for which `graph` is lowered alike.

    A plan is valid for any instruction set. The vector width only shifts fusion's estimates, whereas a bfloat16 dot
    product changes the precision of attention.
    """
    fakes = iterate_leaves([node.meta.get("val") for node in graph.graph.nodes])
    has_bfloat16 = any(isinstance(fake, torch.Tensor) and fake.dtype is torch.bfloat16 for fake in fakes)
    uses_dot = [has_bfloat16 and target.machine.has_bfloat16_dot for target in targets]
    last_targets = dict(zip(uses_dot, targets, strict=True))
    return {target: last_targets[key] for target, key in zip(targets, uses_dot, strict=True)}


def build_variants(source: ProgramSource, targets: Sequence[Target]) -> list[Variant]:
    """Return the variants in dispatch order: a call runs the first whose conditions hold."""
    model_tensors = ModelTensors()
    state: set[torch.Tensor] = set()
    while True:
        builder = _VariantBuilder(source, targets, model_tensors, state)
        variants = builder.build_all()
        # A buffer that only a later trace writes was folded as a constant in the earlier ones.
        state = {tensor for variant in variants for tensor in variant.frozen.trace.mutated_weights} | builder.state
        if state == builder.state:
            return variants


class _VariantBuilder:
    def __init__(
        self, source: ProgramSource, targets: Sequence[Target], model_tensors: ModelTensors, state: set[torch.Tensor]
    ) -> None:
        self.state = state
        self._source, self._interface = source, source.interface
        self._targets, self._model_tensors = targets, model_tensors
        self._traces: list[Trace] = []  # The main trace is first.
        self._row_symbols: list[Any] = []

    def build_all(self) -> list[Variant]:
        variants = self._build_main_variants()
        assumptions = [self._traces[0].assumptions]
        failed_corners: set[frozenset[tuple[Any, int]]] = set()
        for point in _generate_corner_points(self._interface):
            if len(self._traces) == MAX_TRACES or len(failed_corners) == MAX_FAILED_CAPTURES:
                break
            corner = frozenset((symbol, value) for symbol, value in point.items() if value < MIN_TRACED_SIZE)
            if corner in failed_corners or any(_satisfies_all(point, conditions) for conditions in assumptions):
                continue
            if corner_variants := self._build_corner_variants(point):
                variants += corner_variants
                assumptions.append(self._traces[-1].assumptions)
            elif corner:
                failed_corners.add(corner)
        return variants

    def _build_main_variants(self) -> list[Variant]:
        """Prefer a capture that is valid at sizes of 1, so that those need no trace of their own."""
        source, interface = self._source, self._interface
        if source.can_recapture({formula: symbol.low for formula, symbol in interface.symbols.items()}):
            try:
                with suppress_diagnostics():
                    return self._lower_main_program(source.capture_main_program())
            except TrainingModeError:
                raise
            except Exception as error:  # Some Python code needs the assumption that sizes are at least 2.
                log.info("The capture for all sizes failed, so each size of 1 is captured separately: %s", error)
        return self._lower_main_program(source.program)

    def _lower_main_program(self, program: CapturedProgram) -> list[Variant]:
        example = self._interface.example
        trace = trace_program(self._interface, program, self._model_tensors, example, 1, program.results)
        self.state = self.state | trace.mutated_weights
        self._row_symbols = _find_row_symbols(trace)
        self._traces = [trace]
        return self._lower_size_classes(FrozenTrace.from_trace(trace, self.state), example)

    def _build_corner_variants(self, point: Point) -> list[Variant]:
        """Return variants for `point`, which no trace covers yet, or none if the library must reject it."""
        source, main_program = self._source, self._traces[0].program
        is_main_program_valid = source.is_valid_at(main_program, point)
        for is_preferred in True, False:
            try:
                with suppress_diagnostics():
                    if source.can_recapture(point):
                        program = source.recapture_program(point, MIN_TRACED_SIZE, is_size_oblivious=is_preferred)
                    elif is_preferred and is_main_program_valid:
                        program = main_program
                    elif not is_preferred and source.program is not main_program:
                        program = source.program
                    else:
                        continue
                    program.check_inputs(build_inputs(self._interface, point, "meta"))
                    # Another branch of the module may be as hot as the main one, so it gets size classes too.
                    return self._lower_corner_program(program, point, not is_main_program_valid and all(point.values()))
            except TrainingModeError:
                raise
            except Exception as error:  # Most often the module itself raises at these sizes.
                log.info("The export omits the sizes %s: %s", [*point.values()], error)
        return []

    def _lower_corner_program(self, program: CapturedProgram, point: Point, has_size_classes: bool) -> list[Variant]:
        declared_results = self._traces[0].program.results
        trace = trace_program(self._interface, program, self._model_tensors, point, MIN_TRACED_SIZE, declared_results)
        state = self.state | trace.mutated_weights
        for other in self._traces:
            _check_state_aliases(trace, other, state)
        frozen = FrozenTrace.from_trace(trace, state)
        variants = (
            self._lower_size_classes(frozen, point) if has_size_classes else [self._lower_variant(frozen, point, None)]
        )
        self._traces.append(trace)
        return variants

    def _lower_size_classes(self, frozen: FrozenTrace, example: Point) -> list[Variant]:
        """Return a variant of `frozen` for each useful row limit, in increasing order, then an unbounded one."""
        trace, interface = frozen.trace, self._interface
        rows = [symbol for symbol in self._row_symbols if symbol not in trace.constants]
        large_point = _grow_point(interface, trace, example)
        variants = [self._lower_variant(frozen, large_point, None)]
        min_values = {
            symbol: max(interface.symbols[symbol].low, 1)
            if _satisfies_all({**large_point, symbol: 1}, trace.assumptions)
            else max(interface.symbols[symbol].low, MIN_TRACED_SIZE)
            for symbol in rows
        }
        for limit in reversed(ROW_LIMITS if rows else ()):
            point: Point = {**large_point, **_fit_row_limit(interface, min_values, limit)}
            is_small = limit == 1 or _compute_median_elements(trace, point) <= SMALL_TENSOR_ELEMENTS
            is_in_class = limit // 4 < math.prod(point[symbol] for symbol in rows) <= limit
            if is_small and is_in_class and _satisfies_all(point, trace.assumptions):
                with contextlib.suppress(ExportError):
                    variants.insert(0, self._lower_variant(frozen, point, limit))
        max_rows = math.prod(interface.symbols[symbol].high for symbol in rows)
        if max_rows <= max(variant.row_limit or 0 for variant in variants):
            variants.pop()
        return variants

    def _lower_variant(self, frozen: FrozenTrace, typical_point: Point, row_limit: int | None) -> Variant:
        rows = [symbol for symbol in self._row_symbols if symbol not in frozen.trace.constants]
        size_classes = {}
        for graph_symbol, formula in frozen.trace.symbols.items():
            symbol = self._interface.symbols[formula]
            high = min(symbol.high, row_limit) if row_limit and formula in rows else symbol.high
            size_classes[str(graph_symbol)] = SizeClass(typical_point[formula], max(symbol.low, 1), high)
        graph = attach_size_classes(frozen.graph, size_classes)
        planning_targets, plans = _select_planning_targets(graph, self._targets), {}
        for target in dict.fromkeys(planning_targets.values()):
            with show_progress(f"lowering for up to {row_limit} rows" if row_limit else "lowering"):
                plan = plan_graph(graph, read_settings_with_targets({CPU: target}), "inference")
            _check_no_fallbacks(plan, graph, frozen)
            # Size arithmetic moves before all kernels, so that they form one native call.
            calls = (step for step in plan.steps if isinstance(step, Call))
            kernels = (kernel for step in plan.steps if isinstance(step, LaunchGroup) for kernel in step.kernels)
            plans[target] = plan_memory(replace(plan, steps=(*calls, *kernels)))
        return Variant(frozen, graph, rows, row_limit, {target: plans[key] for target, key in planning_targets.items()})


def _check_no_fallbacks(plan: Plan, graph: GraphModule, frozen: FrozenTrace) -> None:
    """Raise `ExportError` if `plan` calls Python for anything but arithmetic on the input sizes."""
    fakes = {node.name: node.meta.get("val") for node in graph.graph.nodes}
    input_symbols = set(frozen.trace.symbols)

    def is_size_arithmetic(call: Call) -> bool:
        fake = fakes.get(call.origin.node)
        if isinstance(fake, torch.SymInt | torch.SymFloat | torch.SymBool):
            return bool(fake.node.expr.free_symbols <= input_symbols)
        return isinstance(fake, int | float)

    calls = [step for step in plan.steps if isinstance(step, Call) and (step.reason or not is_size_arithmetic(step))]
    causes = [call for call in calls if call.reason] or calls  # Calls without a reason only forward these results.
    lines = [f"\n  {describe_origins([call.origin])}\n    ({call.reason or 'this view needs ATen'})" for call in causes]
    if lines:
        raise ExportError(f"these operators have no kernel that runs without PyTorch:{''.join(dict.fromkeys(lines))}")


def _check_state_aliases(first: Trace, second: Trace, state: Collection[torch.Tensor]) -> None:
    """Raise `ExportError` if one trace uses a tensor that shares storage with different state in the other.

    The library stores each tensor separately. Aliasing within one trace is detected while tracing.
    """
    for trace, other in (first, second), (second, first):
        tensors = {tensor for _, tensor in trace.weights}
        storages = {get_storage_id(tensor) for tensor in tensors if tensor in state}
        for name, tensor in other.weights:
            if tensor not in tensors and get_storage_id(tensor) in storages:
                raise ExportError(f"{name!r} shares storage with a buffer that the program writes")


def _satisfies_all(point: Point, conditions: Sequence[Any]) -> bool:
    return all(evaluate_condition(condition, point) for condition in conditions)


def _compute_median_elements(trace: Trace, point: Point) -> float:
    """Return the median element count at `point` of the dynamically sized intermediates of `trace`."""
    fakes = iterate_leaves([node.meta.get("val") for node in trace.graph.graph.nodes if node.op == "call_function"])
    counts = [get_expression(fake.numel()).xreplace(trace.symbols) for fake in fakes if isinstance(fake, torch.Tensor)]
    values = {
        count: int(count.subs(point))
        for count in set(counts)
        if count.free_symbols and count.free_symbols <= point.keys()
    }
    return statistics.median([values[count] for count in counts if count in values] or [0])


def _find_row_symbols(trace: Trace) -> list[Any]:
    """Return the symbols in the result sizes of matmuls and convolutions, which excludes the length of a cache.

    If there are none, return the symbols in the sizes of any tensor.
    """
    nodes = list(trace.graph.graph.nodes)
    layers = [node for node in nodes if getattr(node.target, "overloadpacket", None) in _LAYER_OPERATORS]
    for candidates in layers, nodes:
        fakes = [
            fake
            for fake in iterate_leaves([node.meta.get("val") for node in candidates])
            if isinstance(fake, torch.Tensor)
        ]
        used_symbols = {symbol for fake in fakes for size in fake.shape for symbol in get_expression(size).free_symbols}
        if rows := [symbol for graph_symbol, symbol in trace.symbols.items() if graph_symbol in used_symbols]:
            return rows
    return []


def _fit_row_limit(interface: Interface, min_values: Point, limit: int) -> Point:
    """Raise `min_values` until their product approaches `limit`. The first stay smallest, as a batch is often 1."""
    point = dict(min_values)
    for formula in reversed(point):
        max_value = limit // math.prod(value for other, value in point.items() if other != formula)
        point[formula] = max(point[formula], min(max_value, interface.symbols[formula].high))
    return point


def _grow_point(interface: Interface, trace: Trace, point: Point) -> Point:
    """Double the sizes in `point` until the tensors are large. The unbounded class is tuned there."""
    is_growing = True
    while is_growing and 0 < _compute_median_elements(trace, point) <= 2 * SMALL_TENSOR_ELEMENTS:
        is_growing = False
        for formula in reversed(interface.symbols):
            value = min(2 * point[formula], interface.symbols[formula].high, SMALL_TENSOR_ELEMENTS)
            if value > point[formula] and _satisfies_all({**point, formula: value}, trace.assumptions):
                point, is_growing = {**point, formula: value}, True
    return point


def _generate_corner_points(interface: Interface) -> Iterator[Point]:
    """Yield the points that an assumption is likely to exclude. Those whose traces are more general come first."""
    symbols, example = interface.symbols, interface.example
    for formula, symbol in symbols.items():
        lowest_values = range(max(symbol.low, MIN_TRACED_SIZE), min(symbol.low + SWEEP_LENGTH, symbol.high))
        for value in symbol.high, *reversed(lowest_values):
            yield {**example, formula: value}
    boundaries = {
        formula: [value for value in sorted({symbol.low, 1, 2}, reverse=True) if symbol.low <= value <= symbol.high]
        for formula, symbol in symbols.items()
    }
    points = (
        {**example, **dict(zip(changed, values, strict=True))}
        for count in range(1, len(symbols) + 1)
        for changed in itertools.combinations(symbols, count)
        for values in itertools.product(*(boundaries[formula] for formula in changed))
    )
    # Empty inputs are the least likely, so they are the first to be dropped at `MAX_TRACES`.
    yield from sorted(
        itertools.islice(points, MAX_CORNER_POINTS),
        key=lambda point: (0 in point.values(), sum(value < MIN_TRACED_SIZE for value in point.values())),
    )


def tighten_lower_bounds(interface: Interface, variants: Sequence[Variant]) -> Interface:
    """Return `interface` with each symbol's lower bound raised past the values that no variant accepts."""
    assumptions = [variant.frozen.trace.assumptions for variant in variants]
    symbols = {}
    for formula, symbol in interface.symbols.items():
        alternatives = [[c for c in conditions if c.free_symbols == {formula}] for conditions in assumptions]
        low, max_low = symbol.low, min(symbol.low + SWEEP_LENGTH, symbol.example)
        while low < max_low and not any(_satisfies_all({formula: low}, conditions) for conditions in alternatives):
            low += 1
        symbols[formula] = symbol._replace(low=low)
    return replace(interface, symbols=symbols)
