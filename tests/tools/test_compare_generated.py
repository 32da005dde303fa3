"""`tools/compare_generated.py` ignores comments and consistent renaming, and nothing else."""

import functools
import re

import pytest
import torch

import uopc
from tools.canonical_source import canonicalize_source

TARGETS = ["cpu:neon", "cuda:sm_90", "hip:gfx942", "triton"]


@functools.cache
def generate_source(target):
    report = uopc.explain(lambda x, y: (x - y).softmax(-1), *torch.ones(2, 9, 80), target=target)
    return report.kernels[0].source


def replace_last(source, pattern, replacement):
    *_, match = re.finditer(pattern, source)
    return source[: match.start()] + replacement + source[match.end() :]


@pytest.mark.parametrize("target", TARGETS)
def test_comments_and_consistent_renaming_are_ignored(target):
    source = generate_source(target)
    renamed = re.sub(r"\b(v\d+|in\d|out0|i0|uopc_\w+|SPLAT|shuffle)\b", r"\1_renamed", source)
    commented = ("# Comment.\n" if target == "triton" else "// Comment.\n") + renamed
    assert renamed != source
    assert canonicalize_source(commented) == canonicalize_source(source)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("pattern", "replacement"), [(r"\bin1\b(?=\[| \+)", "in0"), (r"\b80\b", "81"), (r" - (?=v\d)", " + ")]
)
def test_another_operand_constant_or_operator_is_a_difference(target, pattern, replacement):
    source = generate_source(target)
    assert canonicalize_source(replace_last(source, pattern, replacement)) != canonicalize_source(source)


@pytest.mark.parametrize(("target", "old", "new"), [("cuda:sm_90", "expf(", "logf("), ("triton", ".exp(", ".log(")])
def test_another_library_function_is_a_difference(target, old, new):
    source = generate_source(target)
    assert canonicalize_source(source.replace(old, new)) != canonicalize_source(source)


def test_a_macro_is_compared_only_where_it_is_used():
    source = "#define ADD(a, b) (a + b)\n#define SUB(a, b) (a - b)\nint uopc_f(int x) {\n  return ADD(x, 1);\n}\n"
    assert canonicalize_source(source.replace("a - b", "b - a")) == canonicalize_source(source)
    assert canonicalize_source(source.replace("a + b", "b + a")) != canonicalize_source(source)
    assert canonicalize_source(source.replace("ADD(x", "SUB(x")) != canonicalize_source(source)


def test_a_variable_that_two_macros_share_is_renamed_consistently():
    source = (
        "#define STEP(x) x += offset_\n"
        "#define RUN(x) ({ int offset_ = 1, other_ = 2; STEP(x); })\n"
        "int uopc_f(int x) {\n  return RUN(x);\n}\n"
    )
    assert canonicalize_source(source.replace("offset_", "at_")) == canonicalize_source(source)
    assert canonicalize_source(source.replace("+= offset_", "+= other_")) != canonicalize_source(source)
