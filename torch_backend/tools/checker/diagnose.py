"""Compares a function with eager, and explains a mismatch."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from uopc.lowering.plan import Call, Kernel, Origin
from uopc.lowering.source_lines import SourceLine, find_source_lines

from ...compiler import Compilation, compile_graph
from ...options import Options
from ..report.text import format_count
from ..trial.recording import Trial
from .compare import compare_with_eager
from .locate import Divergence, locate_divergence
from .reproduce import Reproducer, extract_reproducer

MAX_RECORDED_CALLS = 16  # The number of calls of each graph whose inputs are recorded for the search.
_CAUSE_MESSAGES = {
    True: "The kernel's IR is correct in the interpreter, so the bug is in code generation.",
    False: "The kernel's IR is wrong in the interpreter too, so the bug is in lowering: a rule, or fusion.",
    None: "",
}
_NO_STEP_MESSAGE = (
    "Each kernel agrees with ATen on ATen's inputs. Either the function amplifies rounding errors (a comparison, "
    "an argmax, a long recurrence), or the bug is in a decomposition, in an output's layout or in tracing."
)


@dataclass(frozen=True)
class Agreement:
    graphs: int
    kernels: int
    tensors: int  # Outputs, inputs after the call, and gradients.

    def __str__(self) -> str:
        counts = (
            format_count(self.tensors, "tensor"),
            format_count(self.kernels, "kernel"),
            format_count(self.graphs, "graph"),
        )
        if not self.kernels:
            return f"uopc generated no kernel, so none was checked: ATen ran all of {counts[2]}."
        return "uopc agrees with eager on {}, with {} in {}.".format(*counts)


class Mismatch(AssertionError):
    """uopc's result differs from eager's. An attribute is None if the search did not determine it."""

    kernel: str | None = None  # The name of the first kernel that differs.
    operator: str | None = None  # The operator that differs when compiled by itself.
    line: SourceLine | None = None
    script: Path | None = None


def check(
    function: Callable[..., Any],
    /,
    *args: Any,
    options: Mapping[str, Any] | None = None,
    dynamic: bool | None = None,
    script_directory: str | os.PathLike[str] | None = None,
    **kwargs: Any,
) -> Agreement:
    """Raise `Mismatch` unless `function(*args, **kwargs)` under uopc has eager's outputs, mutations and gradients.

    `options` and `dynamic` are those of `torch.compile`. A reproducer script is written to a new directory inside
    `script_directory`, by default the temporary directory. The side effects of every call are undone.
    If Dynamo captures no graph, there is nothing to compare, and the result is a `ValueError`.
    """
    trial, parsed_options = Trial(function, args, kwargs), Options.parse_arguments(options=options)
    graphs, tensor_count, problem = compare_with_eager(trial, parsed_options, dynamic)
    if not graphs:
        reasons = "".join(f"\n  {reason}" for reason in trial.left_to_eager)
        raise ValueError(
            f"Dynamo captured no graph, so uopc compiled nothing that could be compared with eager{reasons}"
        )
    if problem is None:
        return Agreement(len(graphs), sum(len(graph.compilation.kernels) for graph in graphs), tensor_count)
    headline = f"uopc differs from eager: {problem}"
    try:
        graphs, _ = trial.call_compiled(compile_graph, parsed_options, dynamic, max_recorded_calls=MAX_RECORDED_CALLS)
        for number, graph in enumerate(graphs, 1):
            for inputs in graph.calls:
                if finding := locate_divergence(graph.compilation, inputs):
                    search = _Search(graph.compilation, finding, parsed_options, dynamic)
                    graph_name = f"graph {number} ({graph.role})"
                    raise search.build_mismatch(
                        headline, graph_name, Path(script_directory) if script_directory else None
                    )
        raise Mismatch(f"{headline}\n{_NO_STEP_MESSAGE}")
    finally:
        trial.snapshot.restore_state()


@dataclass
class _Search:
    """Reduces a step that differs to the smallest set of operators that still differs."""

    compilation: Compilation
    finding: Divergence
    options: Options
    dynamic: bool | None

    def build_mismatch(self, headline: str, graph_name: str, directory: Path | None) -> Mismatch:
        step, reference = self.finding.step, self.finding.reference
        origins = list(dict.fromkeys(origin for suspect in self.finding.suspects for origin in _get_origins(suspect)))
        node_names = [node.name for node in reference.env]
        ordered_origins = sorted(origins, key=lambda origin: node_names.index(origin.node))
        failing_origin = next(
            (
                origin
                for origin in ordered_origins
                if self._reproduces_mismatch(extract_reproducer(reference, {origin.node}))
            ),
            None,
        )
        if failing_origin:
            script, is_reproduced = extract_reproducer(reference, {failing_origin.node}), True
            if not self.finding.is_codegen_bug:
                step = next(suspect for suspect in self.finding.suspects if failing_origin in _get_origins(suspect))
        else:
            node_sets = {origin.node for origin in origins}, {node.name for node in reference.env}
            candidates = [extract_reproducer(reference, names) for names in node_sets]
            reproducer = next(filter(self._reproduces_mismatch, candidates), None)
            script, is_reproduced = reproducer or candidates[0], reproducer is not None

        error = Mismatch()
        lines = find_source_lines([failing_origin] if failing_origin else _get_origins(step))
        error.kernel = self.compilation.get_program(step).name if isinstance(step, Kernel) else None
        error.operator = failing_origin.operator if failing_origin else None
        error.line = lines[0] if lines else None
        error.script = script.save_script(directory, self.options, self.dynamic) if script else None
        step_name = f"kernel {error.kernel}" if isinstance(step, Kernel) else f"the ATen call {step.origin.operator}"
        message = [
            headline,
            f"The first step that differs is {step_name}, in {graph_name}:",
            *(f"  {line}" for line in lines),
            f"Its result {self.finding.problem.splitlines()[0]}",
            f"{failing_origin.operator} differs when compiled by itself." if failing_origin else "",
            _CAUSE_MESSAGES[self.finding.is_codegen_bug],
            f"To reproduce it: python {error.script}" if is_reproduced else "",
            f"Its operators are in {error.script}, where they do not differ." if script and not is_reproduced else "",
        ]
        error.args = ("\n".join(filter(None, message)),)
        return error

    def _reproduces_mismatch(self, script: Reproducer | None) -> bool:
        return bool(
            script
            and compare_with_eager(
                Trial(script.build_function(), script.inputs, {}), self.options, self.dynamic
            ).problem
        )


def _get_origins(step: Kernel | Call) -> tuple[Origin, ...]:
    return step.origins if isinstance(step, Kernel) else (step.origin,)
