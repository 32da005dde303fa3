"""Runs one case, and decides whether a difference from eager is uopc's."""

import functools

import torch

import uopc
from tests import support

torch._dynamo.config.allow_rnn = True  # Or the recurrent modules would run eagerly.


def find_differences(case, backend, expected):
    """Return errors by `(result name, compares strides)`, so that a baseline error excuses only the same key."""
    torch.compiler.reset()
    try:
        actual = case.run(functools.partial(torch.compile, backend=backend), None)
    except Exception as error:
        return dict.fromkeys([(name, strides) for name in expected for strides in (False, True)], error)
    exact, errors = functools.cache(lambda: case.run(skip_compilation, torch.float64)), {}
    for name in expected:
        for strides in (False, True):
            try:
                support.assert_same(actual[name], expected[name], lambda name=name: exact()[name], strides)
            except Exception as error:
                errors[name, strides] = error
    return errors


def skip_compilation(function):
    return function


def classify_case(case):
    """Return the verdict for `case` and, unless it is a match, the error message."""
    try:
        expected = case.run(skip_compilation, None)
    except Exception as error:
        return "eager raises", describe_error(error)
    graph_count = uopc.statistics().graphs
    uopc_errors = find_differences(case, "uopc", expected)
    if not uopc_errors:
        return "match" if uopc.statistics().graphs > graph_count else "match, but Dynamo gave no graph", None
    baseline_errors = find_differences(case, "aot_eager", expected)
    uopc_only_keys = [key for key in uopc_errors if key not in baseline_errors]
    key = (uopc_only_keys or list(uopc_errors))[0]
    return "wrong" if uopc_only_keys else "aot_eager is wrong too", f"{key[0]}: {describe_error(uopc_errors[key])}"


def describe_error(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:500]}"
