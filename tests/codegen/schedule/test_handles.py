"""Handles resolve to the same value or loops after later steps, and are recorded as labels that can be replayed."""

import json

import pytest

from uopc.codegen import ir
from uopc.codegen.ir import Op, monoids
from uopc.codegen.ir.dtype import FLOAT32
from uopc.codegen.schedule import IllegalSchedule, Schedule
from uopc.codegen.schedule.rescale import tune_split_factors
from uopc.codegen.schedule.tuning import TuningConfig

X, Y, Z = (ir.buffer(name, FLOAT32) for name in "xyz")
I, J = ir.axis("i", 6), ir.axis("j", 8)  # noqa: E741
ELEMENT = ir.load(X, I * 8 + J)
EXPONENTIAL = ELEMENT.math("exp")
(TOTAL,) = ir.reduce(monoids.SUM, [EXPONENTIAL], [J])
ROW_SUM = Schedule.of(ir.sink([ir.store(Y, I, TOTAL, (I,))]))
TWO_OUTPUTS = Schedule.of(ir.sink([ir.store(array, I * 8 + J, EXPONENTIAL, (I, J)) for array in (Y, Z)]))


def test_handle_follows_its_value_through_splits():
    schedule = ROW_SUM.split("j", 4, "lane").upcast("lane").tile(["i"], [4], ["row"]).rename("i", "task")
    (expected,) = ir.find_nodes(schedule.sink, Op.MATH)
    assert schedule.get_value(ROW_SUM.get_handle(EXPONENTIAL)) is expected
    assert schedule.get_value(ROW_SUM.get_handle(TOTAL)) is schedule.sink.src[0].values[0]


def test_staged_value_becomes_the_load_of_its_stage():
    exponential, element = ROW_SUM.get_handles([EXPONENTIAL, "x"])
    schedule = ROW_SUM.stage(exponential, "i", fresh="_copy")
    stage = schedule.get_value(exponential).array
    assert stage.op is Op.STAGE
    assert stage.values[0].src[0] is schedule.get_value(element)


def test_copy_takes_over_a_handle_only_if_the_original_is_unused():
    handle, forked = TWO_OUTPUTS.get_handle(EXPONENTIAL), TWO_OUTPUTS.fork("z", "_z")
    assert forked.get_value(handle) is EXPONENTIAL
    assert forked.fork("y", "_z").get_value(handle) is forked.sink.src[1].values[0]


def test_handle_follows_a_copy_inside_a_reduction_over_a_forked_axis():
    schedule = Schedule.of(ir.sink([ir.store(Y, I * 8 + J, ELEMENT / TOTAL, (I, J))]))
    forked = schedule.fork("y", "_y")
    assert [forked.get_value(schedule.get_handle(EXPONENTIAL))] == ir.find_nodes(forked.sink, Op.MATH)


def test_axis_handle_lists_the_loops_that_the_axis_became():
    i, j = TWO_OUTPUTS.get_axis_handle("i"), TWO_OUTPUTS.get_axis_handle("j")
    schedule = TWO_OUTPUTS.split("j", 4, "lane").rename("j", "block")
    assert schedule.get_loops(j) == ["block", "lane"]
    assert schedule.merge("i", "block").get_loops(j) == ["i", "lane"]
    assert schedule.fork("z", "_z").get_loops(i) == ["i_z", "i"]
    with pytest.raises(IllegalSchedule, match="expected the handle of an axis"):
        schedule.get_loops(TWO_OUTPUTS.get_handle("x"))


def test_label_is_independent_of_earlier_split_factors():
    schedule = ROW_SUM.split("j", 2, "a").split("i", 2, "b")
    schedule = schedule.stage(ir.find_nodes(schedule.sink, Op.MATH)[0], "i")
    assert schedule.steps[-1].args[0] == f"%{ROW_SUM.nodes.index(EXPONENTIAL)}"
    rescaled = tune_split_factors(schedule, TuningConfig({"split 1": 1}))  # A factor of 4 adds the nodes of a mask.
    assert rescaled.get_axis("b").extent.arg == 4
    assert [stage.values[0].op for stage in ir.find_nodes(rescaled.sink, Op.STAGE)] == [Op.MATH]


def test_label_of_a_value_that_a_step_created_counts_the_steps():
    factored = ROW_SUM.split("j", 4, "a").rfactor("j")
    partial_sum = ir.find_nodes(factored.sink, Op.PICK)[0]
    schedule = factored.pad_to("i", 4).stage(factored.get_handle(partial_sum), "i")
    assert schedule.steps[-1].args[0] == f"%{factored.nodes.index(partial_sum)}@2"
    assert ROW_SUM.replay(json.loads(json.dumps(schedule.steps))).sink is schedule.sink


def test_invalid_handle_raises():
    with pytest.raises(IllegalSchedule, match="no longer exists"):
        ROW_SUM.split("j", 4, "a").rfactor("j").get_value(ROW_SUM.get_handle(TOTAL.src[0]))
    with pytest.raises(IllegalSchedule, match="not derived from"):
        ROW_SUM.split("j", 4, "a").stage(ROW_SUM.split("j", 2, "a").get_handle("x"), "i")
    with pytest.raises(IllegalSchedule, match="needs 2 earlier steps, got 0"):
        ROW_SUM.stage("%3@2", "i")
