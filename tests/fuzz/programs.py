"""Random programs against eager, compiled on guard pages or interpreted. A failing program is shrunk."""

import contextlib
import dataclasses
import functools
import traceback
import types
import warnings

import torch
from torch._functorch.aot_autograd import aot_function, make_boxed_func

from uopc.lowering.passes.decompositions import get_decomposition_table
from uopc.options import Options
from uopc.tools.checker.rounding import describe_difference

from .engines import GuardPages, compile_interpreted
from .harness import FuzzFailure
from .program_generator import MAX_ELEMENTS, create_resized_input, draw_program
from .recording import record_graph


def _compile_to_aten(graph, options):
    return types.SimpleNamespace(module=graph)


class _TracingComplete(Exception):
    """Ends a call that was made only to compile."""


def _wrap_in_aot_autograd(function, compile_aten, dynamic):
    return aot_function(
        function,
        compile_aten,
        decompositions=get_decomposition_table(),
        keep_inference_input_mutations=True,
        dynamic=dynamic,
    )


def _trace_at_other_sizes(program, compiler):
    """Compile `program` at other sizes than it runs with. Return None if the graph's guards reject its sizes."""
    function, create_inputs = program.build_function()
    graphs, modules = [], []

    def compile_aten(graph, fakes):
        graphs.append((graph, fakes))

        def call_module(*values):
            if not modules:
                raise _TracingComplete
            return modules[0].forward(*values)

        return make_boxed_func(call_module)

    traced = _wrap_in_aot_autograd(function, compile_aten, dynamic=True)
    with contextlib.suppress(Exception):  # Torch may reject the other sizes.
        traced(*program.build_function(create_resized_input)[1]())
    if not graphs:
        return None
    ((graph, fakes),) = graphs
    if not fakes[0].fake_mode.shape_env.evaluate_guards_for_args(fakes, create_inputs(), ignore_static=False):
        return None
    modules.append(compiler(graph, Options()).module)
    return traced


def _trace_program(program, compiler, capture):
    """Return `program` compiled by `compiler`. AOTAutograd produces the graphs that users get; recording is faster."""
    function, create_inputs = program.build_function()
    if capture == "recorded":
        return compiler(record_graph(function, create_inputs()), Options()).module
    if capture == "resized" and (traced := _trace_at_other_sizes(program, compiler)):
        return traced
    return _wrap_in_aot_autograd(
        function, lambda graph, _: make_boxed_func(compiler(graph, Options()).module.forward), capture != "static"
    )


def _run_with_aliases(function, arguments):
    """Return the outputs followed by `arguments`, and for each the index of the first one with the same storage."""
    tensors = [*function(*arguments), *arguments]
    storage_ids = [tensor.untyped_storage()._cdata for tensor in tensors]
    return tensors, [storage_ids.index(storage_id) for storage_id in storage_ids]


def _assert_values_match(program, actual, expected):
    """Compare within `program.tolerances`, or by the project's rule if large: eager's long sums exceed those."""
    function, create_inputs = program.build_function()
    is_large = any(tensor.numel() > MAX_ELEMENTS for tensor in expected)

    def compute_in_float64(index):
        arguments = [x.double() if x.is_floating_point() else x for x in create_inputs()]
        return _run_with_aliases(function, arguments)[0][index]

    for index, (name, actual_tensor, expected_tensor) in enumerate(
        zip((*program.outputs, *program.inputs), actual, expected, strict=True)
    ):
        actual_type, expected_type = ((tensor.shape, tensor.dtype) for tensor in (actual_tensor, expected_tensor))
        assert actual_type == expected_type, f"{name} is {actual_type}, expected {expected_type}"
        if not torch.equal(actual_tensor, expected_tensor):
            with contextlib.suppress(RuntimeError):  # The program may not run in float64.
                if (
                    is_large
                    and describe_difference(
                        actual_tensor, expected_tensor, functools.partial(compute_in_float64, index)
                    )
                    is None
                ):
                    continue
            tolerance = program.tolerances[name]
            torch.testing.assert_close(
                actual_tensor, expected_tensor, rtol=0, atol=tolerance, equal_nan=True, msg=f"{name}: {{}}".format
            )


def _get_strides(tensors):
    return [[s for s, n in zip(t.stride(), t.shape, strict=True) if n > 1 and t.numel()] for t in tensors]


def _find_mismatch(program, compiler, capture, copy_input=lambda tensor: tensor):
    function, create_inputs = program.build_function()
    expected, aliases = _run_with_aliases(function, create_inputs())
    try:
        actual, actual_aliases = _run_with_aliases(
            _trace_program(program, compiler, capture), list(map(copy_input, create_inputs()))
        )
        _assert_values_match(program, actual, expected)
        if capture == "recorded" and program.mutates:
            return None  # Only AOTAutograd's wrapper restores the aliases of mutated inputs.
        assert actual_aliases == aliases, f"tensors share memory as {actual_aliases}, not as {aliases}"
        assert _get_strides(actual) == _get_strides(expected), (
            f"strides are {_get_strides(actual)}, not {_get_strides(expected)}"
        )
    except Exception:
        return traceback.format_exc(-2, chain=False)
    return None


@dataclasses.dataclass
class Trial:
    engine: str
    capture: str
    is_guard_at_end: bool = True

    def run_program(self, program):
        """Return "passed", "failed" or "torch" (torch's tracing is itself wrong), and the mismatch, if any."""
        pages = GuardPages(self.is_guard_at_end)
        with warnings.catch_warnings(action="ignore"):
            if self.engine == "compiled":
                mismatch = _find_mismatch(program, pages.compile_graph, self.capture, pages.copy_tensor)
            else:
                mismatch = _find_mismatch(program, compile_interpreted, self.capture)
            if mismatch is None:
                return "passed", None
            if "strides are" in mismatch and _fakes_have_other_strides(program):
                return "torch", mismatch
            return "torch" if _find_mismatch(program, _compile_to_aten, self.capture) else "failed", mismatch

    def shrink_program(self, program):
        """Drop outputs and lines, and replace lines by their operands, while `program` still fails."""
        while smaller := next((other for other in _generate_reductions(program) if self._is_failing(other)), None):
            program = smaller
        return program

    def _is_failing(self, program):
        try:
            return self.run_program(program)[0] == "failed"
        except Exception:  # Eager rejects the program.
            return False


def _fakes_have_other_strides(program):
    """Return whether the traced strides, which uopc follows, differ from eager's."""
    function, create_inputs = program.build_function()
    with torch._subclasses.FakeTensorMode() as mode:
        with torch._subclasses.fake_tensor.unset_fake_temporarily():
            real = create_inputs()
        fake_outputs = function(*map(mode.from_tensor, real))
    return _get_strides(fake_outputs) != _get_strides(function(*create_inputs()))


def _prune_program(program, lines, outputs):
    """Return `program` with `lines` and `outputs`, and without dead lines and unused inputs."""
    live_lines, text = {}, " ".join(outputs)
    for name, line in reversed(lines.items()):
        if name in text or "_(" in line:
            live_lines[name], text = line, f"{text} {line}"
    live_inputs = {name: line for name, line in program.inputs.items() if name in text}
    return dataclasses.replace(
        program, inputs=live_inputs, lines=dict(reversed(live_lines.items())), outputs=tuple(outputs)
    )


def _generate_reductions(program):
    lines, outputs = program.lines, program.outputs
    candidates = [_prune_program(program, lines, [name]) for name in lines]
    candidates += (_prune_program(program, lines, [other for other in outputs if other != name]) for name in outputs)
    for name, line in lines.items():
        for operand in (other for other in (*program.inputs, *lines) if other in line):
            rest = {other: text.replace(name, operand) for other, text in lines.items() if other != name}
            candidates.append(_prune_program(program, rest, [other for other in outputs if other != name]))
    size = len(lines), len(outputs)
    return (other for other in candidates if other.lines and (len(other.lines), len(other.outputs)) < size)


def draw_trial(seed, engine):
    """Return a `Trial` and a program. Large tensors matter to schedules, but are slow to interpret."""
    is_compiled = engine == "compiled"
    captures = ["static", "dynamic", "resized", *["recorded"] * (2 if is_compiled else 44)]
    with warnings.catch_warnings(action="ignore"):
        program = draw_program(seed, 0.4 if is_compiled else 0.03)
    return Trial(engine, captures[seed % len(captures)], seed % 4 > 0), program


def add_arguments(parser):
    parser.add_argument("--engine", choices=["compiled", "interpreted"], default="compiled")


def run_seed(seed, engine="compiled"):
    trial, program = draw_trial(seed, engine)
    outcome, mismatch = trial.run_program(program)
    if outcome == "failed":
        program = trial.shrink_program(program)
        raise FuzzFailure(
            f"{trial}\n{program.format_source()}{trial.run_program(program)[1]}", f"failed ({trial.capture})"
        )
    if outcome == "torch":
        print(f"seed {seed} differs without uopc too: {mismatch.splitlines()[-1][:100]}")
        return f"differs without uopc too ({trial.capture})"
    return f"passed ({trial.capture})"
