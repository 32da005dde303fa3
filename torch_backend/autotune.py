"""`mode="max-autotune"`: searches each kernel's schedules by benchmarking them.

The search is a coordinate descent over the heuristic's decisions. A change is accepted only if it reproduces the
default's result and is faster in two consecutive benchmarks, so that noise does not replace a good schedule.
"""

from __future__ import annotations

import json
import logging
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass

import torch

from uopc.codegen import ir
from uopc.codegen.analysis.kernel import KernelAnalysis, estimate_graph_cost, estimate_point_count
from uopc.codegen.analysis.statements import has_stages
from uopc.codegen.ir import Op, UOp, get_size_hint
from uopc.codegen.pipeline import generate_program
from uopc.codegen.program import Program
from uopc.codegen.schedule import IllegalSchedule, Variant
from uopc.codegen.schedule.coalesce import coalesce_axes
from uopc.codegen.schedule.tuning import TuningConfig
from uopc.codegen.targets.base import Target
from uopc.codegen.toolchain import ToolchainError, cache
from uopc.lowering.dtypes import TO_TORCH
from uopc.lowering.memory import compute_storage_bytes
from uopc.lowering.plan import Kernel, Storage, find_frozen_buffers

from . import devices
from .identity import compute_source_hash
from .progress import track_progress
from .runtime.cpu import BadIndexError
from .timing import measure_seconds_per_call

log = logging.getLogger("uopc.autotune")
_MAX_TIME_RATIO = 0.97  # Of a candidate's time to the best time so far. A smaller gain is likely to be noise.
_SAMPLE_COUNT = 7
_SECONDS_PER_SAMPLE = 2e-3
# Each layer has its own weights, so a trial rotates through this many bytes of input copies to keep the caches cold.
_MAX_ROTATION_BYTES = 1 << 27
_MIN_OPERATION_COUNT = 1 << 16  # The call overhead dominates a smaller kernel.
KernelKey = tuple[torch.device, UOp]


def tune_schedules(
    kernels: Sequence[Kernel], targets: Mapping[torch.device, Target], budget_seconds: float, workers: Executor
) -> dict[KernelKey, list[Variant]]:
    """Return the schedules that beat the defaults, tuning the most expensive `kernels` first.

    Kernels that are not reached within `budget_seconds` keep their default schedules.
    """
    instances: dict[KernelKey, list[Kernel]] = {}
    for kernel in kernels:
        instances.setdefault((kernel.device, kernel.sink), []).append(kernel)
    work = {
        key: estimate_point_count(KernelAnalysis(key[1]).axes) * estimate_graph_cost(key[1])
        for key in instances
        if not has_stages(key[1])
    }
    queue = [key for key in work if work[key] >= _MIN_OPERATION_COUNT]
    queue.sort(key=lambda key: -work[key] * len(instances[key]))
    frozen = find_frozen_buffers(kernels)
    deadline, schedules = time.monotonic() + budget_seconds, {}
    for device, sink in track_progress("tuning kernels", queue, len(queue)):
        target = targets[device].specialize_for_frozen(frozen[device, sink])
        sizes = [size.arg for size in ir.find_nodes(sink, Op.SIZE)]
        cache_key = cache.compute_digest("tuning", compute_source_hash(), target, ir.format_ir(sink), sizes)
        if (content := cache.read_content(cache_key)) is not None:
            overrides = json.loads(content)
        else:
            overrides = _Search(instances[device, sink], target, workers).find_best_overrides(deadline)
            if time.monotonic() < deadline:  # The result of an interrupted search is not cached.
                cache.write_content(cache_key, json.dumps(overrides).encode())
        if overrides:
            schedules[device, sink] = target.build_tunable_schedules(coalesce_axes(sink), TuningConfig(overrides))
    return schedules


@dataclass
class _Trial:
    overrides: dict[str, int]  # The index of the selected alternative, for each decision that is not at its default.
    alternatives: dict[str, list[object]]
    program: Program
    run: Callable[[], None] = lambda: None


class _Search:
    def __init__(self, instances: Sequence[Kernel], target: Target, workers: Executor) -> None:
        self.kernel, self.target, self.workers = instances[0], target, workers
        self.device = self.kernel.device
        input_bytes = sum(
            get_size_hint(compute_storage_bytes(storage)) for storage in self.kernel.buffers.values() if storage.source
        )
        self.rotation_count = max(min(len(instances), _MAX_ROTATION_BYTES // max(input_bytes, 1)), 1)
        self.seen_schedules: set[str] = set()
        self.tensors: dict[Storage, list[torch.Tensor]] = {}

    def find_best_overrides(self, deadline: float) -> dict[str, int]:
        """Return the overrides of the fastest trial that is found before `deadline`."""
        # Synthetic indices may be out of range, and a failed device assertion is fatal to a GPU context.
        may_abort = not self.target.machine.survives_failed_checks and ir.find_nodes(self.kernel.sink, Op.CHECK)
        if time.monotonic() >= deadline or may_abort:
            return {}
        (best,) = self._build_trials([{}])
        try:
            expected = self._compute_outputs(best)
        except BadIndexError:
            return {}
        visited: set[str] = set()
        while time.monotonic() < deadline:
            decision = next((name for name in best.alternatives if name not in visited), None)
            if decision is None:
                break
            visited.add(decision)
            indices = range(1, len(best.alternatives[decision]))
            if candidates := self._build_trials([{**best.overrides, decision: index} for index in indices]):
                best = self._select_fastest(best, candidates, expected)
        return best.overrides

    def _select_fastest(self, best: _Trial, candidates: Sequence[_Trial], expected: Sequence[torch.Tensor]) -> _Trial:
        """Return the fastest candidate if it beats `best` twice and computes `expected`. Otherwise return `best`."""
        best_time, *candidate_times = self._benchmark_trials([best, *candidates])
        if min(candidate_times) >= _MAX_TIME_RATIO * best_time:
            return best
        candidate = candidates[candidate_times.index(min(candidate_times))]
        best_time, candidate_time = self._benchmark_trials([best, candidate])
        if candidate_time >= _MAX_TIME_RATIO * best_time:
            return best
        if not all(map(_is_close, self._compute_outputs(candidate), expected)):
            return best
        name = self.kernel.origins[-1].node
        log.info("%s: %s takes %.2f of the previous best time", name, candidate.overrides, candidate_time / best_time)
        return candidate

    def _build_trials(self, configs: list[dict[str, int]]) -> list[_Trial]:
        """Compile and load each of `configs` that is legal and has a schedule that was not tried before."""
        pending, sink = [], self.kernel.sink
        for overrides in configs:
            choices = TuningConfig(overrides)
            try:
                program = generate_program(
                    sink, "uopc_trial", self.target, self.target.build_tunable_schedules(coalesce_axes(sink), choices)
                )
            except IllegalSchedule:
                if not overrides:
                    raise
                continue
            if program.schedule not in self.seen_schedules:
                self.seen_schedules.add(program.schedule)
                binary = self.workers.submit(self.target.compile, program)
                pending.append((_Trial(overrides, choices.search_space, program), binary))
        trials = []
        for trial, binary in pending:
            try:
                trial.run = self._load_program(trial.program, binary.result())
                trials.append(trial)
            except ToolchainError:  # The schedule may exceed the device's resources.
                if not trial.overrides:
                    raise
        return trials

    def _load_program(self, program: Program, binary: bytes) -> Callable[[], None]:
        """Return a function that runs `program` once on each rotated copy of the inputs."""
        runtime = devices.create_runtime(self.target, self.device)
        runtime.load_image(runtime.link_programs([(program, binary)]), {self.kernel.sink: program})
        call, table = runtime.build_kernel_call(self.kernel)
        hints = {node: ir.const(node.arg.hint) for node in ir.toposort(*table.sizes) if node.op is Op.SIZE}
        sizes = [int(ir.replace_nodes(size, hints).arg) for size in table.sizes]
        copies = [self._get_synthetic_tensors(storage) for storage in table.tensors]
        rotations = [[tensors[index % len(tensors)] for tensors in copies] for index in range(self.rotation_count)]

        def run_rotations() -> None:
            for tensors in rotations:
                call(tensors, sizes)

        return run_rotations

    def _get_synthetic_tensors(self, storage: Storage) -> list[torch.Tensor]:
        """Return the tensor that stands in for `storage`, followed by its rotated copies if it is an input."""
        if storage not in self.tensors:
            dtype, length = (
                TO_TORCH[storage.dtype],
                get_size_hint(compute_storage_bytes(storage)) // storage.dtype.itemsize,
            )
            values = torch.ones(length, dtype=dtype, device=self.device)
            if dtype.is_floating_point:  # Positive values keep logarithms and roots on their fast paths.
                values.uniform_(0.01, 1, generator=torch.Generator(self.device).manual_seed(len(self.tensors)))
            copy_count = self.rotation_count - 1 if storage.source else 0
            self.tensors[storage] = [values, *(values.clone() for _ in range(copy_count))]
        return self.tensors[storage]

    def _compute_outputs(self, trial: _Trial) -> list[torch.Tensor]:
        outputs = [self._get_synthetic_tensors(storage) for storage in self.kernel.written]
        for tensors in outputs:
            for tensor in tensors:
                tensor.fill_(1)  # The kernel may accumulate into it, or write only a part.
        trial.run()
        return [tensors[0].clone() for tensors in outputs]

    def _benchmark_trials(self, trials: Sequence[_Trial]) -> list[float]:
        """Return the median seconds per run of each trial, from interleaved samples."""
        call_counts = [
            math.ceil(_SECONDS_PER_SAMPLE / measure_seconds_per_call(trial.run, 1, self.device)) for trial in trials
        ]
        samples = [
            [
                measure_seconds_per_call(trial.run, count, self.device)
                for trial, count in zip(trials, call_counts, strict=True)
            ]
            for _ in range(_SAMPLE_COUNT)
        ]
        return [statistics.median(times) for times in zip(*samples, strict=True)]


def _is_close(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    """Compare with a tolerance relative to the largest magnitude, since schedules differ in their summation order."""
    if not expected.is_floating_point():
        return torch.equal(actual, expected)
    accumulator_dtype = torch.promote_types(expected.dtype, torch.float32)
    tolerance = max(2 * torch.finfo(expected.dtype).eps, 64 * torch.finfo(accumulator_dtype).eps)
    max_magnitude = expected.nan_to_num(0, 0, 0).abs().max().item()
    return torch.allclose(actual, expected, rtol=0, atol=tolerance * max_magnitude, equal_nan=True)
