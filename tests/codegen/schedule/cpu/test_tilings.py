import dataclasses

import pytest

from uopc.codegen import ir
from uopc.codegen.ir import monoids
from uopc.codegen.ir.dtype import FLOAT32
from uopc.codegen.schedule import Schedule
from uopc.codegen.schedule.cpu.tilings import generate_tilings
from uopc.codegen.schedule.tiling import PackingScope
from uopc.codegen.schedule.tuning import ScheduleOptions
from uopc.codegen.targets.cpu import CpuTarget

MACHINE = CpuTarget("avx2", threads=4).machine


def list_tilings(m_size, n_size, k_size, frozen_buffers=(), **costs):
    m, n, k = ir.axis("m", m_size), ir.axis("n", n_size), ir.axis("k", k_size)
    x, w, y = (ir.buffer(name, FLOAT32) for name in "xwy")
    (total,) = ir.reduce(monoids.DOT, [ir.load(x, m * k_size + k) * ir.load(w, k * n_size + n)], [k])
    machine = dataclasses.replace(MACHINE, costs=dataclasses.replace(MACHINE.costs, **costs))
    schedule = Schedule.of(ir.sink([ir.store(y, m * n_size + n, total, (m, n))]), machine)
    return list(generate_tilings(schedule, ScheduleOptions(frozen_buffers)))


@pytest.mark.parametrize("sizes", [(512, 512, 512), (4, 2048, 2048), (2048, 3, 512), (24, 16, 65536)])
def test_tilings_are_yielded_in_ascending_order_of_cycles(sizes):
    cycles = [tiling.cycles for tiling in list_tilings(*sizes)]
    assert len(cycles) > 1 and cycles[0] > 0 and cycles == sorted(cycles)


def test_the_barrier_cost_decides_whether_k_is_split():
    assert list_tilings(6, 16, 65536)[0].k_split_size
    assert not list_tilings(6, 16, 65536, barrier_cycles=1e12)[0].k_split_size


def test_only_frozen_weights_are_packed_in_full_without_a_barrier():
    assert list_tilings(128, 512, 512, ("w",), barrier_cycles=1e12)[0].n_scope is PackingScope.SHARED
    assert list_tilings(128, 512, 512, barrier_cycles=1e12)[0].n_scope is not PackingScope.SHARED
