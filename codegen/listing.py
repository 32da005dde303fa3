"""A human-readable dump of one kernel at every stage of the pipeline."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from .ir import UOp, format_ir
from .loops.nest import LoopNest
from .loops.printer import format_loop_nest
from .pipeline import generate_program
from .program import Program
from .targets.base import Target


@dataclass(eq=False, repr=False)
class Listing:
    sink: UOp
    target: Target
    program: Program

    @property
    def name(self) -> str:
        return self.program.name

    @property
    def schedule(self) -> str:
        return self.program.schedule

    @property
    def source(self) -> str:
        return self.program.source

    @functools.cached_property
    def stages(self) -> dict[str, str]:
        """The IR after each pass: "fused", "scheduled", "loops" and "mapped"."""
        results: dict[str, list[str]] = {}

        def record_stage(stage: str, result: UOp | LoopNest) -> None:
            results.setdefault(stage, []).append(
                format_ir(result) if isinstance(result, UOp) else format_loop_nest(result)
            )

        generate_program(self.sink, self.name, self.target, self.program.variants, record_stage)
        return {stage: "\n\n".join(texts) for stage, texts in results.items()}

    def __str__(self) -> str:
        return self.stages.get("loops", "")

    def __repr__(self) -> str:
        return f"<{self.name} for {self.target.name}>"
