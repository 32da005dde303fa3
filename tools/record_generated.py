"""Record the source that the importable `uopc` generates for the test tables and the benchmarks of a checkout.

`compare_generated.py` runs this script once for each side of a comparison. The compiler and the programs may come from
different revisions, so the script uses only the documented interface of uopc, and recognises a table by its structure.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import gzip
import importlib
import importlib.abc
import json
import re
import sys
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple
from unittest import mock
from urllib.parse import quote

import torch
from tqdm import tqdm

CPU_TARGETS = ("cpu:avx2", "cpu:avx512", "cpu:neon")
GPU_TARGETS = ("cuda:sm_90", "hip:gfx942", "triton")
TARGET_THREAD_COUNT = 4
SMALL_SUITES = ("kernels", "training", "matmul", "conv", "attention", "overhead", "unseen", "cliffs")
MODEL_SUITES = ("models", "engines", "steps", "ragged", "narrow")
OPERATOR_DTYPES = (torch.float32, torch.float32, torch.bfloat16, torch.float16, torch.float64)
TABLE_DEFINITION = re.compile(r"^\w*(TABLE|CORPUS|CASES) = ", re.MULTILINE)


class Call(NamedTuple):
    function: Callable[..., Any]
    arguments: Sequence[Any]
    dynamic: bool = False
    needs_gradients: bool = True


class Case(NamedTuple):
    name: str
    build_call: Callable[[], Call]
    default_targets: Sequence[str]


class _MockObject(mock.MagicMock):
    def __mro_entries__(self, bases: tuple[Any, ...]) -> tuple[type, ...]:
        return ()  # Lets a test module subclass a mocked class.


class _MockImporter(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Imports every module of uopc as a mock, since test files import internals that another revision may lack."""

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name.partition(".")[0] == "uopc" else None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = functools.partial(getattr, _MockObject())


class _CallCaptured(Exception):
    """Ends a benchmark's step at its first call of the function to compile."""


def select_by_name[T](name: str, choices: Sequence[T]) -> T:
    """Return one of `choices`, determined by `name` alone, so that a new case does not affect the others."""
    return choices[zlib.crc32(f"{name} {choices}".encode()) % len(choices)]


def import_test_tables(checkout: Path) -> list[tuple[Path, dict[str, Any]]]:
    """Return the module-level dictionaries of the test files that define a table, each with its relative path."""
    paths = [path for path in sorted(checkout.glob("tests/**/*.py")) if TABLE_DEFINITION.search(path.read_text())]
    tables = []
    importer = _MockImporter()
    sys.meta_path.insert(0, importer)
    for path in paths:
        module = importlib.import_module(".".join(path.relative_to(checkout).with_suffix("").parts))
        constants = [value for name, value in vars(module).items() if name.isupper()]
        tables += [(path.relative_to(checkout), value) for value in constants if isinstance(value, dict)]
    sys.meta_path.remove(importer)
    for name in [name for name in sys.modules if name.partition(".")[0] == "uopc"]:
        del sys.modules[name]
    return tables


def build_operator_call(name: str, function: Callable[..., Any], *tensors: torch.Tensor) -> Call:
    dtype = select_by_name(name, OPERATOR_DTYPES)
    arguments = [
        tensor.detach().to(dtype).requires_grad_(tensor.requires_grad) if tensor.is_floating_point() else tensor
        for tensor in tensors
    ]
    return Call(function, arguments, dynamic=select_by_name(name, (False, False, False, True)))


def collect_test_cases(checkout: Path) -> Iterator[Case]:
    """Yield the rows of the GPU and Triton corpora and of the operator tables."""
    corpus_names = set()
    for path, table in import_test_tables(checkout):
        for name, row in table.items():
            if not (isinstance(row, tuple) and len(row) > 1 and callable(row[0])):
                continue
            if all(isinstance(argument, torch.Tensor) for argument in row[1:]):
                build_call = functools.partial(build_operator_call, name, *row)
                target = select_by_name(name, CPU_TARGETS + GPU_TARGETS)
                yield Case(f"operators/{path.stem.removeprefix('test_')}/{name}", build_call, [target])
            elif path.stem.endswith("corpus") and name not in corpus_names:
                corpus_names.add(name)
                function, arguments, _, _, other_sizes = row
                build_call = functools.partial(Call, function, arguments, dynamic=bool(other_sizes))
                targets = ["triton"] if "triton" in str(path) else [select_by_name(name, CPU_TARGETS), *GPU_TARGETS]
                yield Case(f"corpus/{name}", build_call, targets)


def build_benchmark_call(benchmark: Any, setup: Any) -> Call:
    """Run the step of `benchmark` up to its first call of a compiled function, and return that call."""

    def capture_call(function: Callable[..., Any], *arguments: Any) -> None:
        raise _CallCaptured(Call(function, arguments, needs_gradients=benchmark.grad))

    try:
        with torch.set_grad_enabled(benchmark.grad):
            benchmark.start(lambda function: functools.partial(capture_call, function), *benchmark.build(setup))()
    except _CallCaptured as captured:
        return captured.args[0]
    raise RuntimeError(f"the benchmark {benchmark.name!r} calls no compiled function")


def collect_benchmark_cases(suites: Sequence[str]) -> Iterator[Case]:
    from benchmarks.case import Setup

    for suite in suites:
        setup = Setup(dtype=torch.bfloat16 if suite == "narrow" else torch.float32)
        functions = vars(importlib.import_module(f"benchmarks.suites.{suite}"))
        build_cases = functions.get("build_cases") or functions["cases"]  # The latter is its name in release 0.2.0.
        for benchmark in build_cases(setup):
            build_call = functools.partial(build_benchmark_call, benchmark, setup)
            yield Case(
                f"benchmarks/{suite}/{benchmark.name}", build_call, [select_by_name(benchmark.name, CPU_TARGETS)]
            )


@torch.compiler.disable
def set_thread_count(thread_count: int) -> None:
    torch.set_num_threads(thread_count)


def record_call(call: Call, target: str) -> dict[str, Any]:
    """Return the distinct kernel sources of `call` for `target`, and the sequence of kernels and ATen calls."""
    import uopc

    # `explain` reads the target's thread count first. With another count during the call, even the host's instruction
    # set is a different machine, for which `explain` neither compiles nor runs the kernels.
    def run_on_one_thread(*arguments: Any) -> Any:
        set_thread_count(1)
        return call.function(*arguments)

    torch.compiler.reset()
    torch.manual_seed(0)
    torch.set_num_threads(TARGET_THREAD_COUNT)
    try:
        with torch.set_grad_enabled(call.needs_gradients):
            report = uopc.explain(run_on_one_thread, *call.arguments, target=target, dynamic=call.dynamic)
    except Exception as error:
        return {"error": f"{type(error).__name__}: {error}"}
    finally:
        torch.set_num_threads(1)
    kernel_sources = [kernel.source for kernel in report.kernels]
    sources = list(dict.fromkeys(kernel_sources))
    return {
        "sources": sources,
        "kernels": [sources.index(source) for source in kernel_sources],
        "fallbacks": [fallback.operator for fallback in report.fallbacks],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path, help="the directory that has tests/ and benchmarks/")
    parser.add_argument("output_directory", type=Path, help="existing recordings in it are not made again")
    parser.add_argument("--filter", default="")
    parser.add_argument("--all-targets", action="store_true")
    parser.add_argument("--models", action="store_true")
    options = parser.parse_args()

    sys.path.insert(0, str(options.checkout))
    torch.set_num_threads(1)
    with contextlib.redirect_stdout(sys.stderr):
        cases = list(collect_test_cases(options.checkout))
        cases += collect_benchmark_cases(SMALL_SUITES + MODEL_SUITES if options.models else SMALL_SUITES)
        paths = {}
        for case in tqdm(cases, desc="recording", disable=None):
            build_call = functools.cache(case.build_call)
            for target in CPU_TARGETS + GPU_TARGETS if options.all_targets else case.default_targets:
                label = f"{case.name} [{target}]"
                if not re.search(options.filter, label):
                    continue
                path = options.output_directory / f"{quote(label, safe='')}.json.gz"
                paths[label] = str(path)
                if not path.exists():
                    start = time.process_time()
                    recording = record_call(build_call(), target)
                    recording["cpu_seconds"] = time.process_time() - start
                    partial_path = path.with_suffix(".partial")  # An interrupted run leaves no truncated recording.
                    partial_path.write_bytes(gzip.compress(json.dumps(recording).encode(), compresslevel=3))
                    partial_path.replace(path)
    print(json.dumps(paths))


if __name__ == "__main__":
    main()
