"""Convolutions, attention, losses, quantised layers and norms on structured operands, against eager.

`structured_cases.py` draws the functions, `operands.py` their operands, and `oracle.py` states the comparison.
Each compiled function serves `SEEDS_PER_CASE` consecutive seeds.
"""

import functools
import random

import torch

from tests.support import DEVICE

from .harness import SKIPPED, FuzzFailure
from .operands import Operands
from .oracle import find_difference
from .structured_cases import FAMILIES

SEEDS_PER_CASE = 10
FAMILY_CYCLE = ("convolution", "attention", "quantised", "norm", "loss", "convolution", "attention", "quantised")


def get_family(seed):
    return FAMILY_CYCLE[seed // SEEDS_PER_CASE % len(FAMILY_CYCLE)]


@functools.lru_cache(maxsize=1)
def build_case(case_index, is_calibration):
    """Return a case and the function under test: the compiled one, or with `is_calibration` a reordered eager one."""
    case = FAMILIES[get_family(case_index * SEEDS_PER_CASE)](random.Random(f"case {case_index}"))
    if is_calibration:
        return case, case.append_epilogue(case.reordered)
    torch.compiler.reset()
    options = {"freezing": True} if case.frozen else None
    return case, torch.compile(case.append_epilogue(case.function), backend="uopc", fullgraph=True, options=options)


def add_arguments(parser):
    parser.add_argument("--family", choices=FAMILIES, help="skip the seeds of the other families")
    parser.add_argument("--calibrate", action="store_true", help="test reordered eager code, which must pass")


@torch.backends.cudnn.flags(enabled=True, allow_tf32=False)
def run_seed(seed, family=None, calibrate=False):
    if family not in (None, get_family(seed)):
        return SKIPPED
    family = get_family(seed)
    case, function = build_case(seed // SEEDS_PER_CASE, calibrate)
    torch.manual_seed(seed)
    operands = Operands(random.Random(seed), case.dtype)
    case.draw_operands(operands)
    tensors = {name: tensor.to(DEVICE) for name, tensor in operands.tensors.items()}
    try:
        results = case.compute_results(function, tensors)
    except Exception as error:
        difference = f"exception {type(error).__name__}: {str(error).strip().partition('\n')[0]}"
    else:
        difference = find_difference(case, tensors, results)
    if difference:
        raise FuzzFailure(f"{family} [{case.description}] [{operands}] {difference}", f"{family} failed")
    return f"{family} passed"


def format_summary():
    return f"{build_case.cache_info().misses} compiled functions"
