"""Collects everything that an export's files are written from."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import sympy

from uopc.codegen.targets.cpu import INSTRUCTION_SETS, CpuTarget
from uopc.lowering.compat.tensors import pytree

from ..compiler import Compilation
from ..progress import track_progress
from .interface import Interface, Leaf, Port, Tree, describe_structure
from .kernels import KernelGenerator
from .scripts import Script, ScriptBuilder
from .variants import CPU, Variant, tighten_lower_bounds
from .weights import WeightsFile


@dataclass(frozen=True)
class ExportContents:
    name: str
    interface: Interface
    outputs: Sequence[Port]
    results: Tree
    mutated_inputs: set[int]  # The indices of the inputs that some variant mutates.
    variants: Sequence[Variant]
    kernels: KernelGenerator
    scripts: ScriptBuilder
    weights: WeightsFile
    # For each instruction set, the serialized script of each variant.
    script_words: Mapping[str, Sequence[Sequence[int]]]

    @staticmethod
    def from_variants(
        name: str,
        interface: Interface,
        variants: Sequence[Variant],
        kernels: KernelGenerator,
        compilations: Sequence[Compilation],
    ) -> ExportContents:
        """Pack the weights and build the scripts. `compilations` is ordered by instruction set, then by variant."""
        traces = [variant.frozen.trace for variant in variants]
        results, outputs = _describe_outputs(interface, variants)
        state = {tensor for trace in traces for tensor in trace.mutated_weights}
        mutated_ports = {port for trace in traces for port in trace.mutated_ports}
        scripts = ScriptBuilder(kernels, len(interface.inputs), len(outputs))
        scripts_by_isa: dict[str, list[Script]] = {}
        for index, compilation in enumerate(track_progress("packing weights", compilations, len(compilations))):
            target, frozen = compilation.targets[CPU], variants[index % len(variants)].frozen
            assert isinstance(target, CpuTarget)
            scripts_by_isa.setdefault(target.isa, []).append(scripts.build_script(compilation, frozen, state))
        weights = WeightsFile(scripts.weights)
        words = {
            isa: [script.serialize_words(weights.offsets) for script in group] for isa, group in scripts_by_isa.items()
        }
        interface = tighten_lower_bounds(interface, variants)
        return ExportContents(
            name, interface, outputs, results, mutated_ports, variants, kernels, scripts, weights, words
        )

    @property
    def architecture(self) -> str:
        return INSTRUCTION_SETS[next(iter(self.script_words))].architecture


def _describe_outputs(interface: Interface, variants: Sequence[Variant]) -> tuple[Tree, list[Port]]:
    """Return the result's structure and its ports. A size is static only if it is the same constant in all variants."""
    result_leaves = [Leaf(result) for result in variants[0].frozen.trace.program.results]
    variables: list[tuple[str, object]] = []
    structure = describe_structure(pytree.tree_unflatten(result_leaves, interface.result_spec), "output", variables)
    ports = []
    for index, (name, value) in enumerate(variables):
        shapes = [map(variant.frozen.get_expression, variant.frozen.trace.results[index].shape) for variant in variants]
        sizes = [values[0] if len(set(values)) == 1 else sympy.Dummy() for values in zip(*shapes, strict=True)]
        ports.append(Port.from_value(name, value)._replace(sizes=tuple(sizes)))
    return structure, ports
