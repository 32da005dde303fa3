"""The code generation pipeline, from one kernel's IR to its source text."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace

from . import ir
from .analysis.statements import has_stages
from .ir import Op, UOp
from .ir.index import multiply_indices
from .loops.build import build_loop_nests
from .loops.nest import LoopNest, collect_nodes, iter_writes
from .loops.peel import peel_tails
from .program import Program
from .schedule import Variant
from .schedule.coalesce import coalesce_axes
from .schedule.outline import OutlinedKernel
from .schedule.tiled_fusion import schedule_tiled_fusion
from .targets.base import Function, Target, TileLoop

Observer = Callable[[str, UOp | LoopNest], None]


def generate_program(
    kernel: UOp, name: str, target: Target, variants: Sequence[Variant] | None = None, observe: Observer | None = None
) -> Program:
    """Generate the program `name` for `kernel` on `target`.

    `variants` overrides the target's scheduling heuristic. `observe` receives the name and result of each stage.
    """
    builder = _ProgramBuilder(name, observe or (lambda stage, result: None))
    builder.observe("fused", kernel)
    kernel_nodes = ir.toposort(kernel)
    buffers, sizes = ([node for node in kernel_nodes if node.op is op] for op in (Op.BUFFER, Op.SIZE))
    if variants:
        selected = variants
    elif has_stages(kernel):
        selected = [Variant(schedule_tiled_fusion(kernel, target.machine))]
    else:
        selected = target.schedules(coalesce_axes(kernel))
    schedule = selected[0].schedule
    target = target.select_renderer(schedule.machine)
    if schedule.outlined is None:
        before, loop, after = builder.build_functions(selected, target), None, list[Function]()
    else:
        builder.notes.append(str(schedule))
        before, loop, after = builder.build_outlined(schedule.outlined, target, frozenset(b.arg for b in buffers))
    title, parameters = (
        "\n".join((f"{name} for {target.name}", *builder.notes)),
        (*buffers, *builder.temporaries, *sizes),
    )
    if loop is None:
        source, launches = target.render(title, before, parameters)
    else:
        source, launches = target.render_tiles(title, before, loop, after, parameters)
    notes, frozen = "\n".join(builder.notes), tuple(dict.fromkeys(builder.frozen))
    packing = tuple(launch for launch in launches if launch.is_frozen)
    per_call = tuple(launch for launch in launches if not launch.is_frozen)
    return Program(
        name, source, notes, parameters, builder.temporaries, per_call, variants, target.language, frozen, packing
    )


@dataclass
class _ProgramBuilder:
    name: str
    observe: Observer
    notes: list[str] = field(default_factory=list)
    temporaries: dict[UOp, UOp] = field(default_factory=dict)
    frozen: list[UOp] = field(default_factory=list)
    _function_count: int = 0
    _variant_count: int = 0
    _statement_count: int = 0

    def build_functions(self, variants: Sequence[Variant], target: Target) -> list[Function]:
        functions = []
        for schedule, condition, is_fallback in variants:
            self.observe("scheduled", schedule.sink)
            heading = "" if condition is ir.TRUE else f"when {ir.format_index(condition)}:\n"
            self.notes.append(("again, if a value was not finite:\n" if is_fallback else heading) + str(schedule))
            loop_nests, intermediates = build_loop_nests(
                schedule, prefix=f"v{self._variant_count}" if self._variant_count else ""
            )
            self._variant_count += 1
            for position, loop_nest in enumerate(loop_nests):
                self.observe("loops", loop_nest)
                is_frozen = not is_fallback and _is_constant_foldable(loop_nest, target.frozen, intermediates)
                tasks = (ir.TRUE if is_frozen else condition).where(
                    multiply_indices(axis.extent for axis in loop_nest.parallel), 0
                )
                mapped = target.map(peel_tails(loop_nest))
                self.observe("mapped", mapped)
                if is_frozen:
                    self.frozen += (array for array in _get_written_arrays(loop_nest) if array in intermediates)
                symbol = f"{self.name}_{self._function_count}"
                fallback_distance = position + 1 if is_fallback else 0
                functions.append(
                    Function(symbol, mapped, loop_nest, tasks, schedule.steps, fallback_distance, is_frozen)
                )
                self._function_count += 1
            for array, length in intermediates.items():
                self.temporaries[array] = length if array in self.frozen else condition.where(length, 0)
        return functions

    def build_outlined(
        self, outlined: OutlinedKernel, target: Target, buffers: frozenset[str]
    ) -> tuple[list[Function], TileLoop | None, list[Function]]:
        """Return the functions that precede the tile loop, that loop if there is one, and the functions after it.

        All of `buffers` count as frozen within the loop, so weights are packed once and not for each tile.
        """
        before = [function for kernel in outlined.before for function in self._build_statement(kernel, target)]
        self.temporaries |= outlined.temporaries
        if not outlined.parts:
            return before, None, []
        temporaries, frozen, self.temporaries, self.frozen = self.temporaries, self.frozen, {}, []
        tile_target = target.specialize_for_tile(buffers)
        calls = [(f, count) for kernel, count in outlined.parts for f in self._build_statement(kernel, tile_target)]
        packed = {array: self.temporaries.pop(array) for array in dict.fromkeys(self.frozen)}
        outlined = replace(outlined, tile_arrays=outlined.tile_arrays | self.temporaries)
        self.temporaries, self.frozen = temporaries | packed, frozen
        for function in (function for function, _ in calls if function.is_frozen):
            before.append(function._replace(is_frozen=_is_constant_foldable(function.unmapped, target.frozen, packed)))
            if before[-1].is_frozen:
                self.frozen += (array for array in _get_written_arrays(function.unmapped) if array in packed)
        functions, step_counts = zip(*(call for call in calls if not call[0].is_frozen), strict=True)
        after = [function for kernel in outlined.after for function in self._build_statement(kernel, target)]
        return before, TileLoop(f"{self.name}_tiles", outlined, functions, step_counts), after

    def _build_statement(self, kernel: UOp, target: Target) -> list[Function]:
        self._statement_count += 1
        self.notes.append(f"part {self._statement_count}:")
        return self.build_functions(target.schedules(coalesce_axes(kernel)), target)


def _get_written_arrays(loop_nest: LoopNest) -> list[UOp]:
    return [store.array for write in iter_writes(loop_nest.body) for store in write.stores]


def _is_constant_foldable(loop_nest: LoopNest, frozen: Collection[str], temporaries: Collection[UOp]) -> bool:
    """Return whether `loop_nest` only computes `temporaries` from `frozen` buffers, independently of the sizes."""
    used_nodes = ir.toposort(*collect_nodes(loop_nest.body), *loop_nest.parallel) if frozen else []
    reads_only_frozen = all(node.arg in frozen or node in temporaries for node in used_nodes if node.op is Op.BUFFER)
    writes_only_temporaries = all(
        node.array.op is Op.LOCAL or (node.array in temporaries) == (node.op is Op.STORE)
        for node in used_nodes
        if node.op in (Op.LOAD, Op.STORE)
    )
    return (
        bool(used_nodes)
        and reads_only_frozen
        and writes_only_temporaries
        and not any(node.op in (Op.SIZE, Op.CHECK) for node in used_nodes)
    )
