"""The pipeline of an export: trace, lower, generate kernels, pack weights, then write and build the library."""

from __future__ import annotations

import os
import platform
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from uopc.codegen.machine import CacheSizes
from uopc.codegen.targets.cpu import INSTRUCTION_SETS
from uopc.codegen.toolchain.host import FEATURES, get_cache_sizes

from ..caching.graphs import apply_torch_cache_config
from ..compat.dynamo import dynamo_lock
from ..compiler import Compilation, generate_programs
from ..process import enter_compilation, pause_garbage_collector
from ..progress import show_progress, track_progress
from .c_names import check_name
from .capture import capture_program
from .contents import ExportContents
from .files.model import WEIGHTS
from .kernels import ExportTarget, KernelGenerator
from .output_directory import check_file_conflicts, stage_export
from .sources import build_library, list_fixed_files, write_manifest, write_sources
from .variants import CPU, build_variants


def export(
    program: ExportedProgram | torch.nn.Module,
    folder: str | os.PathLike[str],
    args: tuple[Any, ...] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    instruction_sets: Sequence[str] | str | None = None,
    threads: int | None = None,
    name: str = "model",
    winograd: bool = False,
) -> Path:
    """Write a library that runs the program on a CPU without Python, PyTorch or a compiler. See docs/export.md.

    A module goes through `torch.export.export` first, with `args`, `kwargs` and `dynamic_shapes`. `threads` is the
    thread count that kernels are scheduled for. `name` names the library and prefixes its C identifiers.
    `winograd` is the option of that name of `torch.compile`.
    """
    path, targets = Path(folder), _select_targets(instruction_sets, threads, winograd)
    check_name(name, targets[0].instructions.architecture)
    check_file_conflicts(path, list_fixed_files(name))
    with (
        dynamo_lock,
        pause_garbage_collector(),
        enter_compilation() as workers,
        show_progress("capturing the module"),
    ):
        apply_torch_cache_config()
        source = capture_program(program, args, kwargs, dynamic_shapes)
        variants = build_variants(source, targets)
        kernels = KernelGenerator([target.isa for target in targets], workers)
        compilations = [
            Compilation("the export", variant.graph, variant.plans[target], {CPU: target})
            for target in targets
            for variant in variants
        ]
        kernel_count = sum(len({kernel.sink for kernel in compilation.kernels}) for compilation in compilations)
        programs = (
            program
            for compilation in compilations
            for program in generate_programs(compilation, {}, kernels.generate_kernel)
        )
        list(track_progress("kernels", programs, kernel_count))
        contents = ExportContents.from_variants(name, source.interface, variants, kernels, compilations)
        with show_progress("building the library"), stage_export(path) as staging_directory:
            contents.weights.write_file(staging_directory / WEIGHTS)
            write_sources(contents, staging_directory)
            build_library(contents, staging_directory)
            write_manifest(contents, staging_directory)
    return path


def _select_targets(names: Sequence[str] | str | None, threads: int | None, winograd: bool) -> list[ExportTarget]:
    """Return the targets that `names` selects, the baseline first. An architecture selects all its instruction sets."""
    if names is None:
        names = platform.machine()
    requested = [names] if isinstance(names, str) else list(names)
    valid_names = {*INSTRUCTION_SETS, *(isa.architecture for isa in INSTRUCTION_SETS.values())}
    if not requested or not valid_names.issuperset(requested):
        raise ValueError(f"instruction_sets must be among {', '.join(sorted(valid_names))}, got {requested}")
    isas = [isa for isa in reversed(FEATURES) if isa in requested or INSTRUCTION_SETS[isa].architecture in requested]
    architectures = {INSTRUCTION_SETS[isa].architecture for isa in isas}
    if len(architectures) > 1:
        raise ValueError(f"instruction_sets must be of one architecture, got {requested}: export each separately")
    if type(winograd) is not bool:
        raise TypeError(f"winograd must be a bool, got {winograd!r}")
    if threads is not None and (type(threads) is not int or threads < 1):
        raise ValueError(f"threads must be a positive integer, got {threads!r}")
    caches = CacheSizes(*get_cache_sizes()[:3]) if platform.machine() in architectures else CacheSizes()
    return [ExportTarget(isa, threads or torch.get_num_threads(), caches=caches, winograd=winograd) for isa in isas]
