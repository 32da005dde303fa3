"""The data classes of a report."""

from __future__ import annotations

import textwrap
from collections import Counter
from dataclasses import dataclass, field
from typing import ClassVar, Literal, NamedTuple

from torch.fx import GraphModule

from uopc.codegen.listing import Listing
from uopc.lowering.source_lines import SourceLine


class Timing(NamedTuple):
    seconds: float
    rate: float | None = None  # Bytes or operations per second, whichever is closer to its peak.
    limit: float | None = None
    unit: str = ""  # "B" or "FLOP".

    @property
    def share(self) -> float | None:
        return self.rate / self.limit if self.rate and self.limit else None


@dataclass(eq=False)
class KernelReport:
    is_kernel: ClassVar[Literal[True]] = True
    name: str
    schedule: str
    source: str = field(repr=False)
    nodes: list[str]  # The names of the aten graph's nodes that the kernel computes.
    operators: list[str]
    lines: list[SourceLine]
    reads: list[str]  # Tensors, as "f32[8, 64]".
    writes: list[str]
    boundaries: list[str]  # Why the kernel was not fused with earlier kernels.
    listing: Listing  # Shared by the equal kernels of a graph.
    after: list[int] = field(default_factory=list)  # The indices of the steps whose results this one reads.
    timing: Timing | None = None

    @property
    def stages(self) -> dict[str, str]:
        return self.listing.stages

    def format_description(self) -> str:
        """Return the kernel's signature, source lines, operators, boundaries and schedule, without its code."""
        notes = [*map(str, self.lines), f"computes {', '.join(dict.fromkeys(self.operators))}", *self.boundaries]
        if self.schedule:
            notes += ["schedule:", textwrap.indent(self.schedule, "  ")]
        heading = f"kernel {self.name}: ({', '.join(self.reads)}) -> ({', '.join(self.writes)})"
        return "\n".join([heading, *(textwrap.indent(note, "  ") for note in notes)])

    def __str__(self) -> str:
        return f"{self.format_description()}\n\n{self.source.rstrip()}"


@dataclass(eq=False)
class FallbackReport:
    """An operator that falls back to ATen."""

    is_kernel: ClassVar[Literal[False]] = False
    operator: str
    reason: str
    nodes: list[str]
    lines: list[SourceLine]
    after: list[int] = field(default_factory=list)
    timing: Timing | None = None

    @property
    def name(self) -> str:
        return self.operator

    def __str__(self) -> str:
        return f"{self.operator}: {self.reason}"


@dataclass(eq=False)
class GraphReport:
    name: str
    role: str  # "inference", "forward" or "backward".
    targets: list[str]
    steps: list[KernelReport | FallbackReport] = field(repr=False)
    graph_break: str | None  # Why Dynamo ended the graph before the end of the function.
    aten: GraphModule = field(repr=False)
    module: GraphModule = field(repr=False)

    @property
    def kernels(self) -> list[KernelReport]:
        return [step for step in self.steps if isinstance(step, KernelReport)]

    @property
    def fallbacks(self) -> list[FallbackReport]:
        return [step for step in self.steps if isinstance(step, FallbackReport)]

    @property
    def listings(self) -> Counter[Listing]:
        """The distinct kernels, each with its call count."""
        return Counter(kernel.listing for kernel in self.kernels)


@dataclass(eq=False, repr=False)
class ReportData:
    title: str
    parts: list[GraphReport]
    left_to_eager: list[str] = field(default_factory=list)  # Why parts of the function were not captured.

    @property
    def kernels(self) -> list[KernelReport]:
        return [kernel for part in self.parts for kernel in part.kernels]

    @property
    def fallbacks(self) -> list[FallbackReport]:
        return [fallback for part in self.parts for fallback in part.fallbacks]

    @property
    def graphs(self) -> list[GraphModule]:
        """The callable modules. Each takes the inputs of its aten graph; a backward graph takes them as one list."""
        return [part.module for part in self.parts]

    def slowest(self) -> list[tuple[KernelReport | FallbackReport, int, float]]:
        """Return `(first_step, count, total_seconds)` for each group of measured steps, slowest first.

        A group is a set of equal kernels, or all calls of one operator.
        """
        groups: dict[object, list[KernelReport | FallbackReport]] = {}
        for step in (step for part in self.parts for step in part.steps if step.timing):
            groups.setdefault(step.listing if isinstance(step, KernelReport) else step.operator, []).append(step)
        rows = [(group[0], len(group), sum(s.timing.seconds for s in group if s.timing)) for group in groups.values()]
        return sorted(rows, key=lambda row: -row[2])
