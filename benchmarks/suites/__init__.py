"""Each module here is a suite, with one function that declares the cases for a `Setup` without building tensors."""

import importlib
import pkgutil

from benchmarks.case import Case, Setup

SUITE_NAMES = [module.name for module in pkgutil.iter_modules(__path__)]
DEFAULT_SUITES = ["kernels", "training", "matmul", "conv", "attention", "overhead", "models"]


def load_suite(name: str, setup: Setup) -> list[Case]:
    return importlib.import_module(f"{__name__}.{name}").build_cases(setup)
