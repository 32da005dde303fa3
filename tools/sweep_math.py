"""Runs compiled float32 functions on a strided subset of all 2^32 inputs, and prints the maximum error of each.

Example: python tools/sweep_math.py exp erf --stride 1 --isa avx2. It fails if any error exceeds 3 ULP.
"""

from __future__ import annotations

import argparse
import ctypes
from collections.abc import Callable, Iterator

import numpy as np
import torch

from uopc.codegen import ir
from uopc.codegen.ir.arithmetic import Array, compute_ulp_error
from uopc.codegen.ir.dtype import FLOAT32
from uopc.codegen.ir.interpret import evaluate_expression
from uopc.codegen.ir.uop import MATH_FUNCTIONS
from uopc.codegen.math import ALWAYS_NATIVE
from uopc.codegen.pipeline import generate_program
from uopc.codegen.targets.cpu import INSTRUCTION_SETS, CpuTarget
from uopc.codegen.toolchain.cc import link_objects, load_library

BATCH_SIZE = 1 << 13  # Small enough that the temporaries of the comparison stay in cache.
MAX_ULP_ERROR = 3


def compile_function(name: str, isa: str) -> Callable[..., Array]:
    axis, target = ir.axis("i", BATCH_SIZE), CpuTarget(isa)
    first, *others = (ir.load(ir.buffer(operand, FLOAT32), axis) for operand in "xy"[: MATH_FUNCTIONS[name]])
    store = ir.store(ir.buffer("out", FLOAT32), axis, first.math(name, *others), [axis])
    program = generate_program(ir.sink([store]), f"sweep_{name}", target)
    (launch,) = program.launches
    function = load_library(link_objects([target.compile(program)]))[launch.symbol]
    function.argtypes = (ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)
    tasks = int(evaluate_expression(launch.tasks))
    scratch = np.empty(int(evaluate_expression(launch.scratch)), np.uint8)

    def run_kernel(*operands: Array) -> Array:
        arrays = {"out": np.empty(BATCH_SIZE, np.float32), **dict(zip("xy", operands, strict=False))}
        addresses = np.array([arrays[parameter.arg].ctypes.data for parameter in program.parameters])
        function(addresses.ctypes.data, 0, tasks, -1, scratch.ctypes.data)
        return arrays["out"]

    return run_kernel


def iter_input_batches(stride: int, low: float, high: float) -> Iterator[Array]:
    first, last = np.float32([low, high]).view(np.uint32).tolist()
    for start in range(first, last + 1, BATCH_SIZE * stride):
        x = np.minimum(start + np.arange(BATCH_SIZE) * stride, last + 1).astype(np.uint32).view(np.float32)
        yield from (x, -x)


def generate_second_operand(name: str, x: Array, rng: np.random.Generator) -> Array:
    """Return random second operands of the function `name`, most of which keep its result for `x` in range."""
    if name == "pow":
        y = rng.uniform(-110, 95, BATCH_SIZE) / np.log(np.abs(x))
        return np.where(x < 0, y.round(), y).astype(np.float32)
    return np.asarray(x * rng.normal(size=BATCH_SIZE) * 2 ** rng.uniform(-30, 10, BATCH_SIZE), np.float32)


def measure_max_error(name: str, isa: str, inputs: Iterator[Array]) -> tuple[float, list[float]]:
    run_kernel, rng = compile_function(name, isa), np.random.default_rng(0)
    worst: tuple[float, list[float]] = (0, [])
    for x in inputs:
        operands = [x] if MATH_FUNCTIONS[name] == 1 else [x, generate_second_operand(name, x, rng)]
        reference_operands = operands if name == "nextafter" else [operand.astype(np.float64) for operand in operands]
        errors = compute_ulp_error(
            run_kernel(*operands), getattr(torch, name)(*map(torch.from_numpy, reference_operands)).numpy()
        )
        if errors[worst_index := errors.argmax()] > worst[0]:
            worst = errors[worst_index], [operand[worst_index].item() for operand in operands]
    return worst


def main() -> int:
    expanded = [name for name in MATH_FUNCTIONS if name not in ALWAYS_NATIVE]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("functions", nargs="*", default=expanded, help=f"by default, all of: {', '.join(expanded)}")
    parser.add_argument("--stride", type=int, default=257)
    parser.add_argument("--magnitudes", type=float, nargs=2, default=(0, np.inf), metavar=("LOW", "HIGH"))
    parser.add_argument("--isa", choices=INSTRUCTION_SETS, default="avx2", help="an instruction set of this machine")
    options = parser.parse_args()
    if unknown := set(options.functions) - set(expanded):
        parser.error(f"unknown functions: {', '.join(sorted(unknown))}; expected any of {', '.join(expanded)}")
    if options.stride < 1:
        parser.error(f"--stride must be at least 1, got {options.stride}")
    torch.set_num_threads(1)
    np.seterr(all="ignore")
    failed = False
    for name in options.functions:
        error, operands = measure_max_error(name, options.isa, iter_input_batches(options.stride, *options.magnitudes))
        print(f"{name:10} {error:5.2f} ULP", f"at {', '.join(map(str, operands))}" if operands else "", flush=True)
        failed |= error > MAX_ULP_ERROR
    return int(failed)


if __name__ == "__main__":
    raise SystemExit(main())
