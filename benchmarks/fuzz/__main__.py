"""Benchmarks random programs against eager, and prints the worst ratios of time, of memory and of compile time."""

import argparse
import contextlib
import functools
import logging
import operator
import time
import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

import uopc
from benchmarks import measure
from benchmarks.case import Setup, Step
from benchmarks.report import describe_error

from .programs import Program, draw_program

CALL_ALLOWANCE = 20e-6  # Seconds, for Dynamo.
MEMORY_ALLOWANCE = 16e6  # Bytes.
COMPILE_SCALING_INTERVAL = 50  # One program in this many is also compiled at two lengths.
REPEATS = 3, 30
SECONDS = 0.03  # Of timing for eager and for uopc. A program that is slower than eager is timed again, for longer.
SETUP = Setup("cpu", torch.float32, False, 0)


class Result(NamedTuple):
    name: str
    eager_seconds: float
    uopc_seconds: float
    memory_ratio: float  # uopc's peak, less the allowance, over eager's.
    compile_time_ratio: float | None  # For ten times the length.
    wrapper_overhead: float  # The seconds that torch's wrappers add to such a call, with any backend.

    @property
    def speedup(self) -> float:
        return self.eager_seconds / max(self.uopc_seconds - CALL_ALLOWANCE, 1e-6)

    @property
    def speedup_with_overhead(self) -> float:
        return (self.eager_seconds + self.wrapper_overhead) / self.uopc_seconds

    def __str__(self) -> str:
        scaling = f", compile time x{self.compile_time_ratio:.1f}" if self.compile_time_ratio else ""
        times = f"{self.eager_seconds * 1e6:.0f} -> {self.uopc_seconds * 1e6:.0f} us"
        speeds = f"{self.speedup:.2f}x, {self.speedup_with_overhead:.2f}x with wrapper overhead"
        return f"{speeds} ({times}, memory {max(self.memory_ratio, 0):.2f}{scaling}) {self.name}"


def _create_step(function: Any, program: Program) -> Step:
    values = program.create_inputs()
    sources = [value for value in values if value.requires_grad]
    cotangents: list[Tensor] = []

    def run_step() -> Any:
        result = function(*values)
        if not result.requires_grad:
            return result
        if not cotangents:
            cotangents.append(torch.ones_like(result))
        return torch.autograd.grad(result, sources, cotangents, allow_unused=True)

    return run_step


@functools.cache
def _measure_wrapper_overhead(is_dynamic: bool, backward: bool) -> float:
    program = Program(["x = x + a1"], [lambda: torch.ones(3, 5, 7)] * 2, [], backward)
    compiled = torch.compile(program.build_function(), backend="aot_eager" if backward else "eager", dynamic=is_dynamic)
    steps = {"eager": _create_step(program.build_function(), program), "wrapped": _create_step(compiled, program)}
    steps["wrapped"]()
    times = measure.time_interleaved(steps, 10 * SECONDS, SETUP)
    return times["wrapped"] - times["eager"]


def _measure_compile_seconds(program: Program, repeats: int) -> float:
    torch.compiler.reset()
    step = _create_step(torch.compile(program.build_function(repeats), backend="uopc"), program)
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def benchmark_program(seed: int, program: Program, eager: Step) -> Result:
    """Measure `program`. One seed in four has symbolic sizes, and is first called at other sizes if possible."""
    torch.compiler.reset()
    is_dynamic, notes = seed % 4 == 3, ""
    compiled = torch.compile(program.build_function(), backend="uopc", dynamic=is_dynamic)
    if is_dynamic:
        first, notes = draw_program(seed, other_sizes=True), ", dynamic"
        if first.lines == program.lines and first.backward == program.backward:
            with contextlib.suppress(RuntimeError):
                _create_step(compiled, first)()
            notes += f" after {first.descriptions[0]}"
    previous_fallbacks, compiled_step = uopc.statistics().fallbacks.copy(), _create_step(compiled, program)
    for _ in range(3):
        compiled_step()
    fallbacks = uopc.statistics().fallbacks - previous_fallbacks
    notes += "".join(f", ATen {name.split('.')[1]}" for name in fallbacks if "." in name)
    wrapper_overhead = _measure_wrapper_overhead(is_dynamic, program.backward)
    eager_peak, uopc_peak = (measure.measure_peak_bytes(step, SETUP) for step in (eager, compiled_step))
    memory_ratio = (uopc_peak - MEMORY_ALLOWANCE) / max(eager_peak, 1)
    result = Result(f"{seed}: {program}{notes}", 0, 0, memory_ratio, None, wrapper_overhead)
    for seconds in (SECONDS, 5 * SECONDS):
        times = measure.time_interleaved({"eager": eager, "uopc": compiled_step}, seconds, SETUP)
        result = result._replace(eager_seconds=times["eager"], uopc_seconds=times["uopc"])
        if min(result.speedup, result.speedup_with_overhead) >= 1:
            break
    if seed % COMPILE_SCALING_INTERVAL == 0:
        short, long = (_measure_compile_seconds(program, repeats) for repeats in REPEATS)
        result = result._replace(compile_time_ratio=long / short)
    return result


def _print_worst(title: str, results: list[Result], metric: str, count: int, descending: bool) -> None:
    measured = (result for result in results if (getattr(result, metric) or 0) > 0)
    worst = sorted(measured, key=operator.attrgetter(metric), reverse=descending)
    print(f"\nThe {title}:", *worst[:count], sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fuzz", description=__doc__)
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0, help="the number of the first program")
    parser.add_argument("--only", type=int, nargs="+", metavar="N", help="run these programs")
    parser.add_argument("--worst", type=int, default=20, help="how many to print of each list")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)  # Torch logs each invalid step.
    results, rejected_count, failure_count = [], 0, 0
    for seed in tqdm(arguments.only or range(arguments.seed, arguments.seed + arguments.count), disable=None):
        program = draw_program(seed)
        try:
            (eager := _create_step(program.build_function(), program))()
        except Exception:
            rejected_count += 1
            continue
        try:
            results.append(benchmark_program(seed, program, eager))
        except Exception as error:
            failure_count += 1
            print(f"{seed}: {program}\n  {describe_error(error)}", flush=True)
    _print_worst("slowest", results, "speedup_with_overhead", arguments.worst, descending=False)
    _print_worst("largest", results, "memory_ratio", arguments.worst // 4, descending=True)
    _print_worst("longest to compile", results, "compile_time_ratio", arguments.worst // 4, descending=True)
    slow_counts = [
        sum(getattr(result, key) < bound for result in results)
        for key in ("speedup", "speedup_with_overhead")
        for bound in (0.9, 0.7)
    ]
    mean = torch.tensor([result.eager_seconds / result.uopc_seconds for result in results]).log().mean().exp()
    print(
        f"\n{len(results)} programs, {mean:.2f}x eager: {slow_counts[0]} under 0.9x, {slow_counts[1]} under 0.7x "
        f"({slow_counts[2]} and {slow_counts[3]} with the measured wrapper overhead in place of 20 us), "
        f"{sum(result.memory_ratio > 1.25 for result in results)} over 1.25x of the memory. "
        f"{failure_count} failed, and eager rejected {rejected_count}."
    )
    raise SystemExit(failure_count > 0)


main()
