"""Rows of the other suites, whose first calls `first_call.py` times."""

from benchmarks import suites
from benchmarks.case import Case, Setup

CASE_PREFIXES = {
    "kernels": ("bias gelu tanh", "add layer norm"),
    "models": ("bert", "llama prefill", "resnet-50"),
}


def build_cases(setup: Setup) -> list[Case]:
    return [
        case
        for suite, names in CASE_PREFIXES.items()
        for case in suites.load_suite(suite, setup)
        if case.name.startswith(names)
    ]
