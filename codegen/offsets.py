"""Shares code among kernels that differ only in their buffer offsets, such as the iterations of an unrolled loop."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from . import ir
from .ir import ONE, ZERO, Op, UOp, get_size_hint
from .ir.index import build_polynomial, get_terms, is_non_negative
from .program import Program

MIN_SHARING_KERNELS = 3  # Constant offsets give slightly faster code, which justifies compiling two kernels separately.


class KernelInstance(NamedTuple):
    generic_kernel: UOp  # The kernel with a SIZE for each offset that differs.
    offsets: Mapping[UOp, UOp]

    def instantiate_program(self, program: Program, name: str) -> Program:
        """Return the generic kernel's `program`, renamed to `name` and with this instance's offsets as arguments."""
        parameters = tuple(self.offsets.get(parameter, parameter) for parameter in program.parameters)
        return dataclasses.replace(program, name=name, parameters=parameters)


def find_kernel_instances(kernels: Iterable[UOp]) -> dict[UOp, KernelInstance]:
    families: dict[UOp, dict[UOp, dict[UOp, UOp]]] = {}
    for kernel in kernels:
        starts = _get_base_offsets(kernel)
        families.setdefault(_shift_accesses(kernel, {array: -start for array, start in starts.items()}), {})[kernel] = (
            starts
        )
    kernel_instances = {}
    for normalized, members in families.items():
        if len(members) < MIN_SHARING_KERNELS:
            continue
        shifts, sizes = {}, {}
        for array, start in next(iter(members.values())).items():
            member_starts = [offsets[array] for offsets in members.values()]
            if len(set(member_starts)) == 1:
                shifts[array] = start
                continue
            alignment = math.gcd(*(coefficient for other in member_starts for coefficient in get_terms(other).values()))
            size = ir.size(f"{array.arg}_start", max(map(get_size_hint, member_starts)) // alignment)
            shifts[array], sizes[size] = size * alignment, (array, alignment)
        generic_kernel = _shift_accesses(normalized, shifts)
        for kernel, kernel_starts in members.items():
            kernel_instances[kernel] = KernelInstance(
                generic_kernel, {size: kernel_starts[array] // alignment for size, (array, alignment) in sizes.items()}
            )
    return kernel_instances


def _get_base_offsets(kernel: UOp) -> dict[UOp, UOp]:
    """Return, for each buffer of `kernel`, the terms of its first access that depend on no axis or loaded value."""
    starts: dict[UOp, UOp] = {}
    for access in ir.find_nodes(kernel, Op.LOAD, Op.STORE):
        if access.array.op is Op.BUFFER and access.array not in starts:
            parts = get_terms(access.index).items()
            start = build_polynomial({t: n for t, n in parts if t is ONE or not (t.free or ir.find_nodes(t, Op.CAST))})
            starts[access.array] = start if is_non_negative(start) else ZERO
    return starts


def _shift_accesses(kernel: UOp, shifts: Mapping[UOp, UOp]) -> UOp:
    def shift_access(node: UOp, src: tuple[UOp, ...]) -> UOp:
        is_shifted = node.op in (Op.LOAD, Op.STORE) and node.array in shifts
        return node.with_src((src[0], src[1] + shifts[node.array], *src[2:]) if is_shifted else src)

    return ir.transform_graph(kernel, shift_access) if any(shift is not ZERO for shift in shifts.values()) else kernel
