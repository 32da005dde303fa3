"""`compute_at` and `outline`: the inferred regions, the legality checks, and a seeded sample of their fuzzer."""

import pytest
from expecttest import assert_expected_inline

from tests.fuzz.producers import PipelineTrial
from tests.fuzz.schedules import BATCH_SIZE, MACHINE, assert_trials_match
from uopc.codegen import ir
from uopc.codegen.ir import monoids
from uopc.codegen.ir.dtype import FLOAT32
from uopc.codegen.machine import Machine
from uopc.codegen.schedule import IllegalSchedule, Schedule
from uopc.codegen.targets.cpu import CpuTarget
from uopc.codegen.toolchain.host import get_host_isa

X, Y, Z = (ir.buffer(name, FLOAT32) for name in "xyz")
ROW, COLUMN = ir.axis("row", 100), ir.axis("column", 8)
PRODUCER = ir.stage(ir.const(800), ROW * 8 + COLUMN, ir.load(X, ROW * 8 + COLUMN).math("exp"), [ROW, COLUMN], name="p")
I, J = ir.axis("i", 100), ir.axis("j", 8)  # noqa: E741
ELEMENT = ir.load(PRODUCER, I * 8 + J)
ROW_SUM, COLUMN_SUM = (ir.reduce(monoids.SUM, [ELEMENT], [axis])[0] for axis in (J, I))


def tile_rows(*stores, machine=MACHINE):
    return Schedule.of(ir.sink(stores), machine).split("i", 16, "inner", tail="shorten")


def test_a_region_without_a_halo_ends_with_the_last_tile():
    schedule = tile_rows(ir.store(Y, I, ROW_SUM, [I])).compute_at("p", "i")
    assert_expected_inline(
        ir.format_ir(schedule.sink),
        """\
axes i < 7, inner < min(-16*i + 100, 16), row < min(-16*i + 100, 16), column < 8, j < 8
%16: f32 = x[128*i + 8*row + column]
%17: f32 = exp(%16)
%18: f32 = p(128)[8*row + column] = %17 for row, column
%21: f32 = %18[8*inner + j]
%22 = reduce sum(%21) for j
%23: f32 = %22.0
y[16*i + inner] = %23 for i, inner""",
    )


def test_a_region_with_a_halo_covers_every_read_and_keeps_its_length():
    i = ir.axis("i", 98)
    difference = ir.load(PRODUCER, (i + 2) * 8 + J) - ir.load(PRODUCER, i * 8 + J)
    schedule = tile_rows(ir.store(Y, i * 8 + J, difference, [i, J])).compute_at("p", "i", layout=["row"])
    assert_expected_inline(
        ir.format_ir(schedule.sink),
        """\
axes i < 7, inner < min(-16*i + 98, 16), j < 8, row < 18, column < 8
%21: f32 = x[8*min(16*i, 82) + 8*row + column]
%22: f32 = exp(%21)
%23: f32 = p(144)[18*column + row] = %22 for row, column
%25: f32 = %23[18*j + 16*i + inner - min(16*i, 82) + 2]
%27: f32 = %23[18*j + 16*i + inner - min(16*i, 82)]
%28: f32 = sub(%25, %27)
y[128*i + 8*inner + j] = %28 for i, inner, j""",
    )


@pytest.mark.parametrize("tail", ["shorten", "mask", "peel"])
def test_a_producer_with_two_consumers_needs_only_one_tile(tail):
    i, j = ir.axis("q_row", 100), ir.axis("q_column", 8)
    doubled = ir.stage(ir.const(800), i * 8 + j, ir.load(PRODUCER, i * 8 + j) * 2, [i, j], name="q")
    schedule = Schedule.of(ir.sink([ir.store(Y, I * 8 + J, ELEMENT + ir.load(doubled, I * 8 + J), [I, J])]))
    schedule = schedule.split("i", 16, "inner", tail=tail).compute_at("q", "i").compute_at("p", "i")
    assert [stage.src[0].arg for stage in ir.find_nodes(schedule.sink, ir.Op.STAGE)] == [16 * 8, 16 * 8]


def test_an_accumulator_is_cleared_before_its_loop_and_read_after_it():
    schedule = Schedule.of(ir.sink([ir.store(Y, I, ROW_SUM, [I]), ir.store(Z, J, COLUMN_SUM * 2, [J])]), MACHINE)
    schedule = schedule.stage(COLUMN_SUM, None).fork("z", "_z").split("i", 16, "inner", tail="shorten")
    outlined = schedule.reorder("i", "inner", "j_z", "j").compute_at("p", "i").outline("i", "i", 2).outlined
    assert [len(kernels) for kernels in (outlined.before, outlined.parts, outlined.after)] == [1, 3, 1]
    assert [length.arg for length in outlined.temporaries.values()] == [2 * 8]
    assert [length.arg for length in outlined.tile_arrays.values()] == [16 * 8]


ROWS = tile_rows(ir.store(Y, I, ROW_SUM, [I]))
ILLEGAL_STEPS = {
    "the producers are: p": lambda: ROWS.compute_at("q", "i"),
    "loop of a consumer of p": lambda: ROWS.compute_at("p", "row"),
    "layout may name only row, column": lambda: ROWS.compute_at("p", "i", ["j"]),
    "uniform strides": lambda: ROWS.split("row", 3, "a", tail="clamp").compute_at("p", "i"),
    "no step can follow outline": lambda: ROWS.outline("i").parallel("i"),
    "j is already vector": lambda: ROWS.upcast("j").outline("i"),
    "partition must be a serial loop": lambda: ROWS.parallel("i").outline("i", "i", 2),
    "depends on inner": lambda: ROWS.compute_at("p", "inner").outline("i"),
    "staged outside that loop": lambda: tile_rows(ir.store(Z, J, COLUMN_SUM, [J])).reorder("i", "j").outline("i"),
    "pass at=None": lambda: tile_rows(ir.store(Y, I, ROW_SUM, [I]), machine=Machine()).outline("i"),
}


@pytest.mark.parametrize("reason", ILLEGAL_STEPS)
def test_illegal_step(reason):
    with pytest.raises(IllegalSchedule, match=reason):
        ILLEGAL_STEPS[reason]()


@pytest.mark.parametrize("batch", range(2))
def test_random_pipelines_match_interpreter(batch):
    trials = [PipelineTrial.draw_from_seed(batch * BATCH_SIZE + index) for index in range(BATCH_SIZE)]
    assert any(step[0] == "outline" for trial in trials for step in trial.steps or ())
    assert_trials_match(trials, CpuTarget(get_host_isa(), threads=2))
