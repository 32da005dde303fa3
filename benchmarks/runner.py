"""Benchmark one case: compile it with every backend, check each result, then time them in interleaved rounds."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from benchmarks import measure
from benchmarks.backends import PEERS, Backend
from benchmarks.case import Case, Setup, collect_tensors, convert_values, copy_values
from benchmarks.check import check_result
from benchmarks.compilation import compile_step, count_kernels, reset_dynamo
from benchmarks.report import Rate, Row, describe_error
from uopc.compat.tensors import get_inner_tensors
from uopc.lowering.compat.tensors import is_dense_tensor
from uopc.tools.checker.float64_shadow import Float64Shadow
from uopc.tools.report import limits

EAGER = PEERS["eager"]


def run_benchmark(
    case: Case, row: Row, backend_under_test: Backend, peers: list[Backend], setup: Setup, seconds: float
) -> None:
    """Fill in `row`. Raise if the backend under test fails; if a peer fails, add a note and continue."""
    with reset_dynamo(case, len(peers) + 1):
        values = case.build(setup)
        eager, expected = compile_step(case, EAGER, values, setup)
        exact = defer_float64_result(case, values, setup)
        with count_kernels(case, backend_under_test, row):
            tested_step, result = compile_step(case, backend_under_test, values, setup)
        check_result(result, expected, exact)

        steps = {}
        for peer in _select_supported_peers(peers, case):
            try:
                steps[peer.name], result = (
                    (eager, expected) if peer is EAGER else compile_step(case, peer, values, setup)
                )
                check_result(result, expected, exact)  # An inexact peer is noted, but still timed.
            except Exception as error:
                row.notes.append(f"{peer.name}: {describe_error(error)}")
        steps[backend_under_test.name] = tested_step
        byte_count = case.passes * count_bytes(values) + count_bytes(expected)
        del result, expected, exact

        for step in list(steps.values()) * measure.WARM_UP_CALLS:
            step()
        if case.streams_weights and not setup.on_gpu:
            read, read_bytes = limits.build_read_benchmark(
                max(collect_dense_tensors(values), key=lambda tensor: tensor.nbytes)
            )
            row.seconds = measure.time_interleaved({**steps, "read": read}, seconds, setup)
            row.rate = Rate(
                "GB/s",
                byte_count / row.seconds[backend_under_test.name] / 1e9,
                read_bytes / row.seconds.pop("read") / 1e9,
            )
        else:
            row.seconds = measure.time_interleaved(steps, seconds, setup)
            flops = measure.count_flops(eager) if case.counts_flops else 0
            row.rate = _compute_roofline_rate(case, flops, byte_count, row.seconds[backend_under_test.name], setup)
        if case.peak_memory:
            row.peak_bytes = {name: measure.measure_peak_bytes(step, setup) for name, step in steps.items()}


def warm_caches(case: Case, row: Row, contenders: list[Backend], setup: Setup) -> None:
    """Compile `case` without timing it, to fill the disk caches."""
    with reset_dynamo(case, len(contenders)):
        values = case.build(setup)
        for contender in contenders:
            if contender.backend:
                try:
                    compile_step(case, contender, values, setup)
                except Exception as error:
                    row.error = f"{contender.name}: {describe_error(error)}"


def defer_float64_result(case: Case, values: list[Any], setup: Setup) -> Callable[[], list[Tensor]]:
    """Return a function that computes eager's result in float64 on first use, since that is slow."""

    @functools.cache
    def compute_result() -> list[Tensor]:
        if all(map(is_dense_tensor, collect_tensors(values))):
            return compile_step(case, EAGER, convert_values(copy_values(values), setup.device, torch.float64), setup)[1]
        with Float64Shadow() as shadow:  # Quantised weights cannot be converted.
            return list(map(shadow.get_shadow, compile_step(case, EAGER, values, setup)[1]))

    return compute_result


def collect_dense_tensors(values: Any) -> list[Tensor]:
    """Return the dense tensors in `values`, including those inside quantised weights."""
    return [part for tensor in collect_tensors(values) for part in get_inner_tensors(tensor)]


def count_bytes(values: Any) -> int:
    return sum(tensor.nbytes for tensor in collect_dense_tensors(values))


def _select_supported_peers(peers: list[Backend], case: Case) -> list[Backend]:
    return [peer for peer in peers if case.exportable or not peer.runtime]


def _compute_roofline_rate(case: Case, flops: int, byte_count: int, seconds: float, setup: Setup) -> Rate:
    """Return the achieved throughput against the binding roofline: memory bandwidth or peak FLOP/s."""
    device = torch.device(setup.device)
    rates = [Rate("GB/s", byte_count / seconds / 1e9, limits.measure_bandwidth(byte_count, device) / 1e9)]
    if flops:
        rates.append(
            Rate(
                "GFLOP/s", flops / seconds / 1e9, limits.measure_flops(case.operand_dtype or setup.dtype, device) / 1e9
            )
        )
    return max(rates, key=lambda rate: rate.achieved / rate.limit)
