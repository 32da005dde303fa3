"""Export published models, check them from C and from NumPy, and compare size, start-up time, memory and speed."""

import argparse
import copy
import functools
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import uopc
from benchmarks.case import Setup
from benchmarks.check import check_result
from benchmarks.exported.models import MODEL_BUILDERS, ModelCase, build_model_case
from benchmarks.exported.peers import PEERS
from benchmarks.exported.standalone import run_from_c, run_from_numpy, run_from_python
from benchmarks.measure import time_interleaved
from uopc.tools.checker.float64_shadow import Float64Shadow

STARTUP_REPETITIONS = 3


def export_model(model: ModelCase, directory: Path, arm: bool) -> None:
    """Export `model` with uopc and each peer into `directory`, skipping the exports that already exist there."""
    directory.mkdir(parents=True, exist_ok=True)
    example = next(iter(model.calls.values()))
    program = functools.cache(lambda: torch.export.export(model.module, example, dynamic_shapes=model.dynamic_shapes))

    def export_module(_: torch.export.ExportedProgram, path: Path, **settings: Any) -> None:
        # The library accepts a size of 1 only if uopc has the module.
        uopc.export(model.module, path, example, dynamic_shapes=model.dynamic_shapes, **settings)

    writers = {"uopc": export_module, **{peer.file: peer.write for peer in PEERS.values()}}
    if arm:
        writers["arm"] = functools.partial(export_module, instruction_sets="aarch64")
    for name, write in writers.items():
        if not (directory / name).exists() and not (failure := directory / f"{name}.failed").exists():
            exported, start = program(), time.perf_counter()
            try:
                write(exported, directory / name)
            except Exception as error:
                if write is export_module:
                    raise
                failure.write_text(str(error))
            print(f"  {name}: {'failed' if failure.exists() else 'written'} in {time.perf_counter() - start:.0f} s")


def create_checker(model: ModelCase) -> Callable[[list[Tensor]], None]:
    """Return a function that checks the results of all of `model.calls`, with the tolerance of every benchmark."""

    def run_calls(module: torch.nn.Module) -> list[Tensor]:
        return [module(*call) for call in model.calls.values()]

    @functools.cache
    def compute_reference() -> list[Tensor]:
        module = copy.deepcopy(model.module)
        with Float64Shadow() as shadow:
            return list(map(shadow.get_shadow, run_calls(module)))

    expected = run_calls(copy.deepcopy(model.module))
    return lambda actual: check_result([*map(torch.as_tensor, actual)], expected, compute_reference)


def benchmark_startup(model: ModelCase, directory: Path, check: Callable[[list[Tensor]], None]) -> None:
    calls, export_directory = list(model.calls.values()), directory / "uopc"
    files = {
        "uopc from C": export_directory / "weights.safetensors",
        "uopc from NumPy": export_directory / "weights.safetensors",
    }
    runners = {
        "uopc from C": lambda: run_from_c(export_directory, calls),
        "uopc from NumPy": lambda: run_from_numpy(export_directory, calls),
    }
    for name, peer in PEERS.items():
        if (path := directory / peer.file).exists():
            files[name], runners[name] = path, functools.partial(run_from_python, path, calls, peer.imports, peer.start)
    print(f"  library: {(export_directory / 'libmodel.so').stat().st_size / 1e3:.0f} kB")
    for name, run in runners.items():
        results, measurements = zip(*(run() for _ in range(STARTUP_REPETITIONS)), strict=True)
        medians = {key: statistics.median(measurement[key] for measurement in measurements) for key in measurements[0]}
        try:
            check(results[0])
        except AssertionError as error:
            if name.startswith("uopc"):
                raise
            print(f"  {name} differs from eager: {error}")
        print(
            f"  {name:16} file {files[name].stat().st_size / 1e6:6.1f} MB, first result {medians['first']:.4f} s "
            f"({medians.get('with_import', medians['first']):.3f} with imports), "
            f"resident {medians['VmRSS'] / 1e3:.0f} MB "
            f"({medians['RssAnon'] / 1e3:.0f} private)"
        )


def benchmark_calls(model: ModelCase, directory: Path, seconds: float) -> None:
    compiled = torch.compile(copy.deepcopy(model.module), backend="uopc", dynamic=False, options={"freezing": True})
    backends = {"uopc.load": uopc.load(directory / "uopc"), "torch.compile": compiled, "eager": model.module}
    backends |= {
        name: peer.load(directory / peer.file) for name, peer in PEERS.items() if (directory / peer.file).exists()
    }
    _, c_timings = run_from_c(directory / "uopc", list(model.calls.values()), seconds)
    for index, (label, call) in enumerate(model.calls.items()):
        steps = {name: functools.partial(function, *call) for name, function in backends.items()}
        for step in steps.values():
            step()
        times = {"C": c_timings[f"call{index}"], **time_interleaved(steps, seconds, Setup())}
        print(
            f"  {label:10}",
            ", ".join(f"{name} {1e3 * call_seconds:.4g}" for name, call_seconds in times.items()),
            "ms",
            flush=True,
        )


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", choices=MODEL_BUILDERS)
    parser.add_argument("--folder", type=Path, default=Path("build/exported"), help="existing exports in it are reused")
    parser.add_argument("--seconds", type=float, default=1.0, help="timing budget per backend and call")
    parser.add_argument("--arm", action="store_true", help="also check an Arm library under qemu")
    parser.add_argument("--build-only", action="store_true")
    arguments = parser.parse_args()
    for name in arguments.models or MODEL_BUILDERS:
        print(name, flush=True)
        model, directory = build_model_case(name), arguments.folder / name
        export_model(model, directory, arguments.arm)
        if arguments.build_only:
            continue
        benchmark_startup(model, directory, check := create_checker(model))
        if arguments.arm:
            check(run_from_c(directory / "arm", list(model.calls.values()))[0])
            print("  The Arm library matches eager.")
        benchmark_calls(model, directory, arguments.seconds)
        torch.compiler.reset()


if __name__ == "__main__":
    main()
