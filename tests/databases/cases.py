"""An entry of a database has several call modes, and each mode has one case for each input."""

import functools
import random
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.testing._internal.autograd_function_db import autograd_function_db
from torch.testing._internal.common_modules import module_db
from torch.testing._internal.common_optimizers import optim_db
from torch.testing._internal.custom_op_db import custom_op_db
from torch.testing._internal.hop_db import hop_db
from torch.utils import _pytree as pytree

from tests import support
from tests.opinfo.compare import copy_argument, describe_samples

STEP_COUNT = 4
PARAMETER_SHAPES = ((5, 67), (67,), (3, 4), (2, 3))  # The third gets no gradient at one step, and the last never does.


class Case(NamedTuple):
    description: str
    # Takes a function that compiles, and a dtype to convert to. Runs from a new state, and returns results by name.
    run: Callable


def copy_arguments(values, dtype):
    return pytree.tree_map(lambda value: copy_argument(value, dtype), values)


def call_and_collect(function, arguments, has_gradients):
    with torch.set_grad_enabled(has_gradients):
        results = support.compute_results(function, arguments, has_gradients)
    requires_grad = [leaf.requires_grad for leaf in pytree.tree_leaves(results[0]) if isinstance(leaf, torch.Tensor)]
    return dict(zip(("outputs", "inputs", "gradients"), results, strict=False)) | {"requires_grad": requires_grad}


def halve_floats(values):
    return pytree.tree_map_only(torch.Tensor, lambda x: x / 2 if x.is_floating_point() else x, values)


def generate_operator_modes(entry):
    def call_directly(args, kwargs):
        return entry.op(*args, **kwargs)

    def call_between_operators(args, kwargs):
        """Put operators around `entry`. Dynamo runs most autograd functions eagerly, here between two graphs."""
        return halve_floats(entry.op(*halve_floats(args), **kwargs))

    def run_case(function, sample, has_gradients, compile_function, dtype):
        return call_and_collect(compile_function(function), copy_arguments(sample, dtype), has_gradients)

    def create_cases(function, has_gradients):
        for sample_input in entry.sample_inputs("cpu", torch.float32, requires_grad=has_gradients):
            sample = (sample_input.input, *sample_input.args), sample_input.kwargs
            yield Case(describe_samples(sample), functools.partial(run_case, function, sample, has_gradients))

    if torch.float32 in entry.supported_dtypes("cpu"):
        yield "inference", create_cases(call_directly, False)
        if entry.supports_autograd:
            yield "gradients", create_cases(call_directly, True)
            yield "among other operators", create_cases(call_between_operators, True)


def generate_module_modes(entry):
    def run_case(settings, sample, is_training, has_gradients, compile_function, dtype):
        def compute_result(module, args, kwargs):
            return module(*args, **kwargs)

        torch.manual_seed(0)
        args, kwargs = copy_arguments(settings, dtype)
        module = entry.module_cls(*args, **kwargs).to(dtype or torch.float32).train(is_training)
        results = call_and_collect(
            compile_function(compute_result), (module, *copy_arguments(sample, dtype)), has_gradients
        )
        return results | {"parameters and buffers": module.state_dict()}

    def create_cases(is_training, has_gradients):
        for sample_input in entry.module_inputs_func(entry, "cpu", torch.float32, has_gradients, is_training):
            if sample_input.forward_input is not None:
                settings, sample = (
                    (call_input.args, call_input.kwargs)
                    for call_input in (sample_input.constructor_input, sample_input.forward_input)
                )
                description = f"{sample_input.desc} {describe_samples(settings)} {describe_samples(sample)}"
                yield Case(description, functools.partial(run_case, settings, sample, is_training, has_gradients))

    yield "inference", create_cases(False, False)
    yield "training", create_cases(True, True)
    if entry.train_and_eval_differ:
        yield "gradients in eval mode", create_cases(False, True)


def generate_optimizer_modes(entry):
    # Dynamo's default, under which a step count that is read with `item` stays a Python number.
    @torch._dynamo.config.patch(capture_scalar_outputs=False)
    def run_case(settings, compile_function, dtype):
        torch.manual_seed(0)
        shapes = [shape for shape in PARAMETER_SHAPES if len(shape) == 2 or entry.name != "Muon"]  # Only matrices.
        parameters = [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]
        optimizer, results = entry.optim_cls(parameters, **copy_arguments(settings, dtype)), {}

        @torch.compiler.disable
        def compute_loss(targets):
            optimizer.zero_grad()
            loss = sum((parameters[index] - target).cosh().mean() for index, target in enumerate(targets))
            loss.backward()
            for parameter in parameters:
                if entry.only_supports_sparse_grads and parameter.grad is not None:
                    parameter.grad = parameter.grad.to_sparse()
            return loss

        step = compile_function(lambda *closures: optimizer.step(*closures))
        for step_index in range(STEP_COUNT):
            targets = [torch.randn(shape).to(dtype) for shape in shapes[: -2 if step_index == 2 else -1]]
            if entry.step_requires_closure:
                step(functools.partial(compute_loss, targets))
            else:
                compute_loss(targets)
                step()
            states = [sorted(optimizer.state.get(parameter, {}).items()) for parameter in parameters]
            gradients = [None if p.grad is None else p.grad.to_dense() for p in parameters]
            for name, values in {"parameters": parameters, "state": states, "gradients": gradients}.items():
                results[f"{name} after step {step_index + 1}"] = copy_arguments(values, None)
        return results

    def create_cases(**implementation):
        for sample_input in entry.optim_inputs_func(device="cpu", dtype=torch.float32):
            settings = sample_input.kwargs | implementation
            yield Case(str(settings), functools.partial(run_case, settings))

    yield "default", create_cases()
    if "foreach" in entry.supported_impls:
        yield "foreach", create_cases(foreach=True)
    if "cpu" in entry.supports_fused_on:
        yield "fused", create_cases(fused=True)


DATABASES = {
    "module": (module_db, generate_module_modes),
    "optim": (optim_db, generate_optimizer_modes),
    "autograd_function": (autograd_function_db, generate_operator_modes),
    "custom_op": (custom_op_db, generate_operator_modes),
    "hop": (hop_db, generate_operator_modes),
}


def get_entry_name(entry):
    return getattr(entry, "full_name", entry.name)


def generate_cases(database, entry, limit, seed):
    """Yield `(mode, case)` for at most `limit` cases of each call mode of `entry`."""
    for mode, cases in DATABASES[database][1](entry):
        torch.manual_seed(seed)
        cases = list(cases)
        random.Random(f"{get_entry_name(entry)} {mode} {seed}").shuffle(cases)
        yield from ((mode, case) for case in cases[:limit])
