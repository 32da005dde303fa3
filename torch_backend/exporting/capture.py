"""Captures a module with `torch.export`, once for the example and again for sizes that a capture does not cover.

A default capture assumes that every dynamic size is at least 2, and resolves Python branches accordingly without a
guard. A size-oblivious capture assumes only 1, so its guards show whether the module branches there. A capture with
that size constant shows what the module computes there, and is always needed at 0.
"""

from __future__ import annotations

import contextlib
import io
import itertools
import logging
import threading
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.export import Dim, ExportedProgram
from torch.fx import GraphModule

from uopc.lowering.compat.symbolic import get_expression
from uopc.lowering.compat.tensors import pytree

from ..compat.export import is_known_contiguous, map_export_arguments, set_size_oblivious
from ..progress import show_progress
from .equivalence import is_same_computation
from .errors import ExportError, TrainingModeError
from .interface import Interface, Leaf, Point, is_constant
from .program import MIN_TRACED_SIZE, CapturedProgram
from .training_mode import (
    build_training_mode_error,
    check_training_operators,
    has_training_modules,
    use_evaluation_mode,
)


@dataclass(frozen=True)
class ProgramSource:
    """The user's program, and the module that it can be captured from again, if that was passed."""

    interface: Interface
    program: CapturedProgram
    module: torch.nn.Module | None
    _captures: dict[object, CapturedProgram] = field(default_factory=dict)  # By the arguments of `recapture_program`.

    def can_recapture(self, point: Point) -> bool:
        """Return whether the module is available, and `point` has a size that the user's program does not cover."""
        values = [*point.values(), *(size.subs(point) for size in self.interface.dynamic_sizes)]
        return self.module is not None and any(value < MIN_TRACED_SIZE for value in values)

    def capture_main_program(self) -> CapturedProgram:
        """Return a capture of the example that is also valid at as many sizes of 1 as possible.

        Captures take most of an export's time. One that is size-oblivious covers all symbols at once, so it is
        skipped only if there is a single symbol, and the user's program turns out to be valid where that is 1.
        """
        example = self.interface.example
        points = [{**example, formula: 1} for formula, symbol in self.interface.symbols.items() if symbol.low <= 1]
        if len(points) == 1 and (program := self._extend_guards(self.program, points)).equivalents:
            return program
        return self._extend_guards(self.recapture_program(example, 1, is_size_oblivious=True), points)

    def is_valid_at(self, program: CapturedProgram, point: Point) -> bool:
        try:
            program.check_inputs(build_inputs(self.interface, point, "meta"))
        except (RuntimeError, ArithmeticError):  # A guard is false or undefined, or the tensors would be too large.
            return False
        return True

    def recapture_program(self, point: Point, min_dynamic_size: int, is_size_oblivious: bool) -> CapturedProgram:
        """Capture the module for inputs with the sizes at `point`. Sizes below `min_dynamic_size` are constant."""
        key = frozenset(point.items()), min_dynamic_size, is_size_oblivious
        if key not in self._captures:
            with show_progress(f"capturing the module again, for the sizes {[*point.values()]}"):
                self._captures[key] = self._capture_at(point, min_dynamic_size, is_size_oblivious)
        return self._captures[key]

    def _extend_guards(self, program: CapturedProgram, points: Sequence[Point]) -> CapturedProgram:
        """Extend the guards of `program` to each of `points` at which the module records the same graph.

        That is common: `is_causal = length > 1 and mask is None` guards on `length` even when there is a mask.
        """
        equivalents = []
        for point in points:
            if not self.is_valid_at(program, point):
                with contextlib.suppress(Exception):  # The point is captured again as a corner, which handles errors.
                    other = self.recapture_program(point, MIN_TRACED_SIZE, is_size_oblivious=True)
                    if is_same_computation(program, other, self._list_input_sizes(other)):
                        equivalents.append(other)
        return replace(program, equivalents=equivalents)

    def _list_input_sizes(self, program: CapturedProgram) -> list[Any]:
        """Return the `input_sizes` for `is_same_computation` that `program` was captured with."""
        sizes: list[Any] = []
        for value, example in zip(program.inputs, self.interface.traced_inputs, strict=True):
            if isinstance(value, torch.Tensor):
                sizes.append(tuple(map(get_expression, value.shape)))
            else:
                sizes.append(None if is_constant(example) else get_expression(value))
        return sizes

    def _capture_at(self, point: Point, min_dynamic_size: int, is_size_oblivious: bool) -> CapturedProgram:
        assert self.module is not None
        constants = {symbol: value for symbol, value in point.items() if value < min_dynamic_size}

        def select_dynamism(size: Any) -> Any:
            formula = get_expression(size).subs(constants)
            return Dim.AUTO if formula.free_symbols and formula.subs(point) >= min_dynamic_size else None

        specifications: list[Any] = []
        for value in self.interface.traced_inputs:
            if isinstance(value, torch.Tensor):
                specifications.append([select_dynamism(size) for size in value.shape] or None)
            else:
                specifications.append(None if is_constant(value) else select_dynamism(value))
        structure = self.program.exported.call_spec.in_spec
        args, kwargs = pytree.tree_unflatten([Leaf(specification) for specification in specifications], structure)
        dynamic_shapes = map_export_arguments(lambda leaf: leaf.value, self.module, args, kwargs)
        inputs = build_inputs(self.interface, point, "cpu")
        with set_size_oblivious(is_size_oblivious):
            program = _export_module(self.module, inputs, structure, dynamic_shapes)
        return replace(program, min_size=1) if is_size_oblivious else program


def capture_program(program: Any, args: Any, kwargs: Any, dynamic_shapes: Any) -> ProgramSource:
    """Validate the arguments of `uopc.export`, and capture `program` if it is a module."""
    if isinstance(program, ExportedProgram):
        if any(argument is not None for argument in (args, kwargs, dynamic_shapes)):
            raise TypeError("args, kwargs and dynamic_shapes apply only to a module: an ExportedProgram has its own")
        return _wrap_exported(program)
    if not isinstance(program, torch.nn.Module):
        raise TypeError(f"uopc exports an ExportedProgram or a module, not a {type(program).__name__}")
    if args is None and kwargs is None:
        raise TypeError("a module needs example arguments: uopc.export(module, folder, (x,))")
    args = (args,) if isinstance(args, torch.Tensor) else tuple(args or ())
    return _capture_module(program, args, dict(kwargs or {}), dynamic_shapes)


def build_inputs(interface: Interface, point: Point, device: str) -> list[Any]:
    """Return flattened inputs with the sizes at `point`. Tensors are uninitialized, in the example's layout."""

    def build_input(example: Any) -> Any:
        if not isinstance(example, torch.Tensor):
            return example if is_constant(example) else int(get_expression(example).subs(point))
        shape = [int(get_expression(size).subs(point)) for size in example.shape]
        return torch.empty_permuted(shape, get_dimension_order(example), dtype=example.dtype, device=device)

    return [build_input(example) for example in interface.traced_inputs]


def get_dimension_order(example: torch.Tensor) -> list[int]:
    """Return the dimensions of the fake tensor `example` from the outermost in memory to the innermost."""
    return list(range(example.ndim) if is_known_contiguous(example) else example.dim_order())


@contextlib.contextmanager
def suppress_diagnostics() -> Iterator[None]:
    """Discard what torch logs and prints during a trace that uopc chose to attempt, and that is allowed to fail."""
    thread = threading.get_ident()

    def is_from_other_thread(record: logging.LogRecord) -> bool:
        return record.thread != thread

    with contextlib.ExitStack() as stack:
        for name, logger in list(logging.root.manager.loggerDict.items()):
            if isinstance(logger, logging.Logger) and name.partition(".")[0] == "torch":
                logger.addFilter(is_from_other_thread)
                stack.callback(logger.removeFilter, is_from_other_thread)
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(contextlib.redirect_stderr(io.StringIO()))  # A failed capture prints its partial graph.
        yield


def _wrap_exported(exported: ExportedProgram) -> ProgramSource:
    check_training_operators(exported.graph_module)
    # There is no module to capture again, so the program defines the result at every size that it declares.
    program = CapturedProgram.from_exported(exported, min_size=0)
    _check_no_merged_inputs(program)

    def select_lower_bound(index: int, dimension: int | None, lower: int) -> int:
        # Torch records 2 for `Dim.AUTO` and `Dim.DYNAMIC`, whatever their `min`, and its own checks accept 1.
        return 1 if lower == MIN_TRACED_SIZE else lower

    interface = Interface.from_program(exported, program.inputs, select_lower_bound)
    return ProgramSource(interface, program, None)


def _check_no_merged_inputs(program: CapturedProgram) -> None:
    """Raise `ExportError` if the example had one tensor for two inputs, and torch traced both as one of them."""
    examples = pytree.tree_leaves(program.exported.example_inputs)
    inputs = list(zip(program.module.graph.find_nodes(op="placeholder"), examples, strict=False))
    for (unused, first), (used, second) in itertools.permutations(inputs, 2):
        if first is second and isinstance(first, torch.Tensor) and used.users and not unused.users:
            raise ExportError(
                f"the program was traced with one tensor for the inputs {unused.name!r} and {used.name!r}, so it reads "
                f"only {used.name!r}. Pass distinct example tensors to torch.export.export, or pass the module"
            )


def _capture_module(
    module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], dynamic_shapes: Any
) -> ProgramSource:
    if isinstance(module, GraphModule):  # The mode was fixed when its graph was traced.
        check_training_operators(module)
    if isinstance(dynamic_shapes, torch.export.ShapesCollection | torch.export.AdditionalInputs):
        dynamic_shapes = dynamic_shapes.dynamic_shapes(module, args, kwargs)  # type: ignore[no-untyped-call]
    inputs, structure = pytree.tree_flatten((args, kwargs))
    inputs = _copy_repeated_tensors(inputs)
    try:
        program = _export_module(module, inputs, structure, dynamic_shapes)
    except TrainingModeError:
        raise
    except Exception as error:
        if has_training_modules(module) and _export_in_evaluation_mode(module, inputs, structure, dynamic_shapes):
            raise build_training_mode_error(module) from error
        raise
    declared_bounds = _read_lower_bounds(module, structure, dynamic_shapes)

    def select_lower_bound(index: int, dimension: int | None, lower: int) -> int:
        return declared_bounds.get((index, dimension), 0 if lower == MIN_TRACED_SIZE else lower)

    return ProgramSource(Interface.from_program(program.exported, program.inputs, select_lower_bound), program, module)


def _copy_repeated_tensors(inputs: Sequence[Any]) -> list[Any]:
    """Return `inputs` with no tensor twice, since torch would trace both occurrences as one input."""
    distinct: list[Any] = []
    for value in inputs:
        is_repeated = isinstance(value, torch.Tensor) and any(value is other for other in distinct)
        distinct.append(value.clone() if is_repeated else value)
    return distinct


def _read_lower_bounds(
    module: torch.nn.Module, structure: Any, dynamic_shapes: Any
) -> Mapping[tuple[int, int | None], int]:
    """Return the `min` of each `Dim` in `dynamic_shapes`, by input index and dimension (None for an integer).

    For `Dim.AUTO` and `Dim.DYNAMIC`, the program's range is the one that the trace assumed, which starts at 2 or more.
    """
    lower_bounds: dict[tuple[int, int | None], int] = {}

    def record_bounds(leaf: Leaf, specification: Any) -> None:
        if isinstance(specification, list | tuple):
            specification = dict(enumerate(specification))
        for dimension, hint in specification.items() if isinstance(specification, dict) else [(None, specification)]:
            if isinstance(hint, Dim | type(Dim.AUTO)):
                lower_bounds[leaf.value, dimension] = int(hint.min or 0)

    if dynamic_shapes and isinstance(dynamic_shapes, dict | list | tuple):
        args, kwargs = pytree.tree_unflatten([Leaf(index) for index in range(structure.num_leaves)], structure)
        map_export_arguments(record_bounds, module, args, kwargs, dynamic_shapes)
    return lower_bounds


def _export_module(
    module: torch.nn.Module, inputs: Sequence[Any], structure: Any, dynamic_shapes: Any
) -> CapturedProgram:
    """Export `module` in its current mode, and raise `TrainingModeError` if evaluation mode computes otherwise."""
    program = _call_torch_export(module, inputs, structure, dynamic_shapes)
    if has_training_modules(module):
        reference = _export_in_evaluation_mode(module, inputs, structure, dynamic_shapes)
        if reference is None or not is_same_computation(program, reference):
            raise build_training_mode_error(module)
    return program


def _export_in_evaluation_mode(
    module: torch.nn.Module, inputs: Sequence[Any], structure: Any, dynamic_shapes: Any
) -> CapturedProgram | None:
    """Return the program of `module` in evaluation mode, or None if that export fails."""
    with use_evaluation_mode(module), suppress_diagnostics(), contextlib.suppress(Exception):
        return _call_torch_export(module, inputs, structure, dynamic_shapes)
    return None


def _call_torch_export(
    module: torch.nn.Module, inputs: Sequence[Any], structure: Any, dynamic_shapes: Any
) -> CapturedProgram:
    args, kwargs = pytree.tree_unflatten(inputs, structure)
    with torch.no_grad():
        exported = torch.export.export(module, args, kwargs, dynamic_shapes=dynamic_shapes)
    return CapturedProgram.from_exported(exported, MIN_TRACED_SIZE)
