"""Runs the toolchain on programs as they are generated.

Starting the C compiler is a third of an average kernel's time. So where each core has many kernels to compile, one
process compiles several. The cache then holds the batch, and not its kernels.
"""

from __future__ import annotations

import dataclasses
from concurrent.futures import Executor, Future

from uopc.codegen.program import Program
from uopc.codegen.targets.base import Target

MIN_BATCHES_PER_CORE = 4  # With fewer, cores would be idle during the first batch and the last.
MAX_BATCH_SIZE = 4  # A larger batch saves little more.


class CompileQueue:
    """Compiles the programs of one graph for `target`. `program_count` is an estimate of their number."""

    def __init__(self, target: Target, workers: Executor, program_count: int) -> None:
        self._target, self._workers = target, workers
        # The target's thread count stands for the cores, so that a cache that moves to another machine still hits.
        even_size = program_count // (MIN_BATCHES_PER_CORE * target.machine.workers)
        self._batch_size = min(even_size, MAX_BATCH_SIZE) if target.can_concatenate_sources else 1
        # Both are keyed by source, which several programs may share.
        self._pending: dict[str, Program] = {}
        self._futures: dict[str, Future[bytes]] = {}

    def add_program(self, program: Program) -> None:
        if program.source not in self._futures:
            self._pending.setdefault(program.source, program)
        if len(self._pending) >= self._batch_size:
            self.submit_batch()

    def submit_batch(self) -> None:
        """Start compiling the pending programs."""
        if self._pending:
            batch = dataclasses.replace(next(iter(self._pending.values())), source="\n".join(self._pending))
            self._futures |= dict.fromkeys(self._pending, self._workers.submit(self._target.compile, batch))
            self._pending = {}

    def wait_for_binary(self, program: Program) -> bytes:
        """Return the binary that contains the submitted `program`, or raise the error of that program alone."""
        future = self._futures[program.source]
        return self._target.compile(program) if self._batch_size > 1 and future.exception() else future.result()
