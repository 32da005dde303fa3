"""Random training programs with compiled parts, against eager.

It compares values, which gradients are None, the arguments of hooks, the random stream and exceptions. A program
reuses the graphs that the earlier programs of its family compiled. Programs without autocast run in float64, so
that rounding hides nothing.
"""

import contextlib
import dataclasses
import functools
import warnings

import torch
import torch.nn.functional as F  # noqa: F401  Programs use these two.
from torch.utils.checkpoint import checkpoint  # noqa: F401

import uopc
from uopc.tools.checker.rounding import describe_difference

from .harness import FuzzFailure
from .training_generator import SIZE, draw_program

# The limits of compiling a graph into one autograd node. Each is a clear error, and docs/training.md gives the reason.
DOCUMENTED_ERRORS = {
    "double backward": "a second derivative",
    "raised:\nRuntimeError: one of the variables": "a graph whose backward eager would reject too",
    "modified by an inplace operation": "a write to a tensor that only the compiled backward needs",
    "through the graph a second time": "two passes through one graph",
    "graph_break() right after": "the gradient of an inner output",
}
# Eager raises these when a saved tensor is invalid. A graph that saves other tensors may return the true gradient.
SAVED_TENSOR_ERRORS = ("modified by an inplace operation", "through the graph a second time")
# A program ends here. Eager's rules for writes to views need not hold for a view whose base stays inside a graph.
HOOKED_VIEW_ERROR = "a view that is being modified loses its hooks"
# Eager also runs a reentrant checkpoint that no gradient reaches, only to raise that none of its outputs needs one.
TERMINATING_ERRORS = ("is being modified", "has been modified inplace", "this checkpoint() is not necessary")


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(context, gradient):
        return gradient * 3 * context.saved_tensors[0] ** 2


def compute_cos_without_grad(x):
    with torch.no_grad():
        return x.cos()


def scale_without_grad(x):
    with torch.no_grad():
        x.mul_(0.75)


def multiply_without_autocast(a, b):
    with torch.autocast("cpu", enabled=False):
        dtype = torch.promote_types(a.dtype, torch.float32)
        return a.to(dtype) @ b.to(dtype) * 0.3


RAMP = torch.arange(SIZE * SIZE, dtype=torch.float32).view(SIZE, SIZE) % 5  # Its zeros make some gradients NaN.
ROWS = torch.tensor([0, 0, 5, 3, 1, 3])


def add_saved_tensor_hooks(function):
    def call_with_hooks(*arguments):
        with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved.detach().clone(), lambda saved: saved):
            return function(*arguments)

    return call_with_hooks


@functools.lru_cache(1)
def define_functions(parts):
    torch.compiler.reset()
    scope = dict(globals())
    for part in parts:
        exec(part.source, scope)
    return {part.name: scope[part.name] for part in parts}


class Run:
    """One execution of a program. `records` has the tensors that each step recorded, by name."""

    PROGRAM_METHODS = ("record_state", "create_recording_hook", "try_observe", "run_backward", "compute_gradients")

    def __init__(self, program, backend=None, is_exact=False, preserves_saved_tensors=False):
        self.records, self.error, self.preserves_saved_tensors = [], None, preserves_saved_tensors
        self.observed, self.hooked_views, self.has_second_order = [], [], False
        torch.manual_seed(0)
        dtype = torch.float32 if program.has_autocast and not is_exact else torch.float64
        x, *parameters = (torch.randn(SIZE, SIZE).to(dtype) for _ in range(4))
        parameters = [torch.nn.Parameter(parameters[0]), *(tensor.requires_grad_() for tensor in parameters[1:])]
        self.parameters, self.shared_gradient_counts = parameters, []
        compile_part = functools.partial(torch.compile, backend=backend, dynamic=False) if backend else lambda f: f
        scope = {
            **globals(),
            **define_functions(program.parts),
            **{f"p{index}": parameter for index, parameter in enumerate(parameters)},
            **{name: getattr(self, name) for name in Run.PROGRAM_METHODS},
            "x": x,
            "optimizer": torch.optim.SGD(parameters, lr=0.05, momentum=0.5, weight_decay=0.1),
            "compile_part": compile_part,
            "autocast": torch.autocast("cpu", torch.bfloat16, enabled=not is_exact),
        }
        allow_mutation = torch.autograd.graph.allow_mutation_on_saved_tensors
        with allow_mutation() if preserves_saved_tensors else contextlib.nullcontext():
            for step in program.steps:
                self.records.append({})
                self.has_second_order |= "create_graph" in step
                try:
                    exec(step, scope)
                    if backend is None and any(view._version != version for view, version in self.hooked_views):
                        raise RuntimeError(HOOKED_VIEW_ERROR)
                except Exception as error:
                    self.error = f"{type(error).__name__}: {error}"
                    self.records.pop()
                    break

    def record_tensor(self, name, tensor):
        self.records[-1].setdefault(name, []).append(None if tensor is None else tensor.detach().clone())

    def record_state(self, *tensors):
        for index, tensor in enumerate(tensors):
            self.record_tensor(f"value {index}", tensor)
            self.record_tensor(f"gradient {index}", tensor.grad)
            if not self.has_second_order:  # A compiled gradient always has a node, which raises if differentiated.
                self.record_tensor(f"requires_grad {index}", torch.tensor(tensor.requires_grad))
        self.record_tensor("the random stream", torch.rand(1))

    def try_observe(self, tensor):
        """Return whether `tensor` accepts hooks, and add it to the observed tensors if so."""
        # Reading `grad_fn` refreshes that of a view whose base has changed. Without that, torch itself crashes.
        if tensor.grad_fn and tensor._is_view():
            self.hooked_views.append((tensor, tensor._version))
        if tensor.requires_grad:
            self.observed.append(tensor)
        return tensor.requires_grad

    def create_recording_hook(self, name):
        return lambda gradient: None if gradient is None else self.record_tensor(f"the hook of {name}", gradient)

    def run_backward(self, loss, **graph_flags):
        if loss.requires_grad:
            loss.backward(**{**graph_flags, "retain_graph": True} if self.preserves_saved_tensors else graph_flags)
        # Eager gives two leaves one `.grad` where both are reached through views. It must not happen anywhere else.
        with_gradient = [parameter for parameter in self.parameters if parameter.grad is not None]
        self.shared_gradient_counts.append(
            len(with_gradient) - len({parameter.grad.untyped_storage() for parameter in with_gradient})
        )
        for parameter in with_gradient:
            parameter.grad = parameter.grad.clone()

    def compute_gradients(self, loss, sources, **graph_flags):
        """Differentiate by the observed tensors too, as eager could otherwise skip hooks that one node cannot."""
        requested = dict.fromkeys((*sources, *self.observed))
        inputs = [source for source in requested if source.requires_grad and loss.requires_grad]
        graph_flags = {**graph_flags, "retain_graph": True} if self.preserves_saved_tensors else graph_flags
        gradients = torch.autograd.grad(loss, inputs, allow_unused=True, **graph_flags) if inputs else []
        gradients_by_source = dict(zip(inputs, gradients, strict=True))
        # Whether torch applies a tensor's hooks to its gradient here depends on what else it has to compute.
        gradients_by_source = {
            source: gradient
            for source, gradient in gradients_by_source.items()
            if halve_gradient not in (source._backward_hooks or {}).values()
        }
        for index, source in enumerate(sources):
            self.record_tensor(f"derivative {index}", gradients_by_source.get(source))
        return [
            (source.detach() if gradients_by_source.get(source) is None else gradients_by_source[source]).tanh()
            for source in sources
        ]


def halve_gradient(gradient):
    return None if gradient is None else gradient / 2


def compute_loss(*tensors):
    return sum((tensor * (RAMP - index)).sum() for index, tensor in enumerate(tensors)) / SIZE


def find_first_difference(program, actual, expected):
    if any(a > b for a, b in zip(actual.shared_gradient_counts, expected.shared_gradient_counts, strict=False)):
        return "two leaves share a gradient's memory"
    exact = functools.cache(
        lambda: Run(program, is_exact=True, preserves_saved_tensors=expected.preserves_saved_tensors)
    )

    def get_exact(step, name, index):
        return exact().records[step][name][index]

    for step, (actual_records, expected_records) in enumerate(zip(actual.records, expected.records, strict=False)):
        for name in {**expected_records, **actual_records}:
            if len(actual_records.get(name, ())) != len(expected_records.get(name, ())):
                return f"step {step}: {name} was recorded {len(actual_records.get(name, ()))} times"
            for index, (a, b) in enumerate(zip(actual_records[name], expected_records[name], strict=True)):
                if (a is None) != (b is None):
                    return f"step {step}: {name} is {'None' if a is None else 'not None'}"
                if a is None:
                    continue
                if mismatch := describe_difference(
                    a, b, functools.partial(get_exact, step, name, index), strides=False
                ):
                    return f"step {step}: {name} {mismatch}"
    return None


def classify_program(program, backend="uopc"):
    """Return the outcome of `program` under `backend`, and the mismatch or the error message, if any."""
    with warnings.catch_warnings(action="ignore"), torch._dynamo.config.patch(recompile_limit=1000):
        expected = Run(program)
        if expected.error and any(text in expected.error for text in TERMINATING_ERRORS):
            program = dataclasses.replace(program, steps=(*program.steps[: len(expected.records)], "record_state()"))
            expected = Run(program)
        actual = Run(program, backend)
        outcome = "passed" if expected.error is None else "passed, until both raise"
        if len(actual.records) > len(expected.records) and any(text in expected.error for text in SAVED_TENSOR_ERRORS):
            expected = Run(program, preserves_saved_tensors=True)
            outcome = "true gradients, where eager lost a saved tensor"
        if mismatch := find_first_difference(program, actual, expected):
            return "failed", mismatch
    if len(actual.records) > len(expected.records):
        return "failed", f"step {len(expected.records)}: only eager raises {expected.error}"
    if len(actual.records) < len(expected.records):
        reason = next((reason for text, reason in DOCUMENTED_ERRORS.items() if text in actual.error), None)
        if reason is None and backend == "uopc" and _has_same_error_in_aot_eager(program, actual):
            reason = "an error of torch's own, which aot_eager gets too"
        return f"documented error: {reason}" if reason else "failed", f"step {len(actual.records)}: {actual.error}"
    return outcome, None


def _has_same_error_in_aot_eager(program, actual):
    with warnings.catch_warnings(action="ignore"), torch._dynamo.config.patch(recompile_limit=1000):
        baseline = Run(program, "aot_eager")
    return (
        len(baseline.records) == len(actual.records)
        and baseline.error.replace("aot_eager", "uopc")[:120] == actual.error[:120]
    )


def shrink_program(program, outcome):
    for index in [*reversed(range(len(program.steps)))] * 2:
        smaller = dataclasses.replace(program, steps=program.steps[:index] + program.steps[index + 1 :])
        if index < len(program.steps) and classify_program(smaller)[0] == outcome:
            program = smaller
    return program


def add_arguments(parser):
    parser.add_argument("--show", metavar="OUTCOME", help="also shrink and print the programs with this outcome")


def run_seed(seed, show=None):
    program = draw_program(seed)
    outcome, _ = classify_program(program)
    if outcome == "failed" or (show and show in outcome):
        program = shrink_program(program, outcome)
        report = f"{outcome}\n{program.format_source()}\n# {str(classify_program(program)[1])[:600]}\n"
        if outcome == "failed":
            raise FuzzFailure(report)
        print(f"seed {seed}: {report}", flush=True)
    return outcome


def format_summary():
    return f"{uopc.statistics().graphs} compiled graphs"
