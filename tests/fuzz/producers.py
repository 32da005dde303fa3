"""Random pipelines of producers, scheduled with `compute_at` and `outline`, against the interpreter.

Values are small integers and every layer clamps them, so every order of summation is exact.
"""

import collections
import dataclasses
import functools
import random

from tests.codegen.corpus import Case
from uopc.codegen import ir
from uopc.codegen.ir import Op, monoids
from uopc.codegen.ir.dtype import FLOAT32, INT32
from uopc.codegen.ir.index import compute_offset, get_row_major_strides, multiply_indices
from uopc.codegen.loops.build import build_loop_nests
from uopc.codegen.schedule import IllegalSchedule, Schedule, Step
from uopc.codegen.targets.cpu import CpuTarget
from uopc.codegen.toolchain.host import get_host_isa

from . import schedules
from .harness import FuzzFailure

EXTENTS = (2, 3, 5, 8, 13, 16, 33, 40)
VALUES = range(-3, 4)
TAILS = ("shorten", "shorten", "shorten", "mask", "peel", "clamp")


@dataclasses.dataclass
class Array:
    """A buffer or a stage of shape (batch, rows, columns)."""

    node: ir.UOp
    shape: tuple
    strides: tuple

    def load(self, *index, mask=ir.TRUE):
        return ir.load(self.node, compute_offset(tuple(map(ir.as_index, index)), self.strides), mask)


def create_input(case, shape):
    return Array(case.create_array(FLOAT32, multiply_indices(shape), VALUES), shape, get_row_major_strides(shape))


def draw_layer(case, name, x, earlier):
    """Return the shape of a random layer on `x`, and its element as a function of three axes."""
    batch, rows, columns = x.shape
    other = case.random.choice([array for array in earlier if array.shape == x.shape])
    k, tap = ir.axis(f"{name}_k", columns), ir.axis(f"{name}_tap", 3)
    width = ir.const(case.random.choice(EXTENTS))

    def sum_padded_window(b, i, j, stride=1):
        row = i * stride + tap - 1
        mask = (row >= 0) & (row < rows)
        return ir.reduce(monoids.SUM, [x.load(b, row, j, mask=mask)], [tap], mask)[0]

    def multiply_weights(b, i, j):
        weights = create_input(case, (ir.ONE, columns, width))
        return ir.reduce(monoids.DOT, [x.load(b, i, k) * weights.load(0, k, j)], [k])[0]

    def gather_rows(b, i, j):
        indices = case.create_array(INT32, rows, range(case.evaluate_size(rows)))
        return x.load(b, ir.clamp_index(ir.load(indices, i), rows), j)

    return case.random.choice([
        (x.shape, lambda b, i, j: x.load(b, i, j) - other.load(b, i, j) * 2),
        (x.shape, lambda b, i, j: x.load(b, i, j) - ir.reduce(monoids.MAX, [x.load(b, i, k)], [k])[0]),
        (x.shape, lambda b, i, j: x.load(b, rows - 1 - i, j) + other.load(b, i, 0)),
        (x.shape, lambda b, i, j: x.load(b, i, (j + 1).minimum(columns - 1))),
        (x.shape, sum_padded_window),
        (x.shape, gather_rows),
        ((batch, (rows + 1) // 2, columns), functools.partial(sum_padded_window, stride=2)),
        ((batch, rows - 1, columns), lambda b, i, j: x.load(b, i, j) - x.load(b, i + 1, j)),
        ((batch, rows * 2, columns), lambda b, i, j: x.load(b, i // 2, j)),
        ((batch, columns, rows), lambda b, i, j: x.load(b, j, i)),
        ((ir.ONE, batch * rows, columns), lambda b, i, j: x.load(i // rows, i % rows, j)),
        ((batch, rows, width), multiply_weights),
        ((batch, rows, width), multiply_weights),
    ])  # fmt: skip


def build_pipeline(case):
    """Return the stores of a few stages in a row, followed by one or more outputs that share their axes."""
    shape = tuple(
        case.create_axis(name, extents).extent
        for name, extents in zip("brc", ((1, 2, 3), EXTENTS, EXTENTS), strict=True)
    )
    arrays = [create_input(case, shape)]
    for number in range(case.random.randint(1, 4)):
        name = f"p{number}"
        shape, element = draw_layer(case, name, arrays[-1], arrays)
        if case.evaluate_size(shape[1]) < 1:
            continue
        axes = [ir.axis(f"{name}_{letter}", extent) for letter, extent in zip("bij", shape, strict=True)]
        layout = case.random.choice((axes, axes, [axes[0], axes[2], axes[1]]))
        stride_by_axis = dict(zip(layout, get_row_major_strides(axis.extent for axis in layout), strict=True))
        strides = tuple(stride_by_axis[axis] for axis in axes)
        value = element(*axes).maximum(-3).minimum(3)
        stage = ir.stage(multiply_indices(shape), compute_offset(tuple(axes), strides), value, axes, name=name)
        arrays.append(Array(stage, shape, strides))

    x = arrays[-1]
    b, i, j = (ir.axis(letter, extent) for letter, extent in zip("bij", x.shape, strict=True))
    if case.random.random() < 0.5:
        shape, element = draw_layer(case, "out", x, arrays)
        axes = [ir.axis(letter, extent) for letter, extent in zip("bij", shape, strict=True)]
        return [case.store_output(element(*axes), *axes)]
    other = case.random.choice([array for array in arrays if array.shape == x.shape])
    mask = case.random.choice((ir.TRUE, j < (i // 4 + 1) * 4, (i // 4 * 4 <= j) & (j < i // 4 * 4 + 9)))
    d, e = ir.axis("d", 8), ir.axis("e", 5)
    (row_product,) = ir.reduce(monoids.DOT, [x.load(b, i, j) * case.load_input(b, j, d, values=VALUES)], [j], mask)
    (column_product,) = ir.reduce(
        monoids.DOT, [other.load(b, i, j) * case.load_input(b, i, e, values=VALUES)], [i], mask
    )
    (batch_sum,) = ir.reduce(monoids.SUM, [x.load(b, i, j)], [b, i], mask)
    stores = [
        case.store_output(row_product, b, i, d),
        case.store_output(column_product * 2, b, j, e),
        case.store_output(batch_sum + 1, j),
        case.store_output(x.load(b, i, j), b, i, j),
    ]
    return case.random.sample(stores, case.random.randint(1, 3))


def draw_accumulator_steps(schedule, rng, loops):
    """Return the steps that stage each sum over one of `loops`, by the loop that they stage it in."""
    steps = collections.defaultdict(list)
    for number, store in enumerate(schedule.sink.src):
        for result in ir.toposort(store, skip=ir.find_nodes(store, Op.STAGE)):
            summed = [axis.arg for axis in result.src[0].ranges if axis.arg in loops] if result.op is Op.PICK else []
            if summed:
                at = rng.choice([None, *loops[: min(map(loops.index, summed))][-1:] * 2])
                steps[at].append(Step("stage", (f"%{schedule.nodes.index(result)}", at), {}))
                steps[at].append(Step("fork", (store.array.arg, f"_out{number}", at), {}))
    return steps


def draw_tiling_steps(schedule, rng):
    """Yield steps that tile the outputs, move the producers into the tile loops, and sometimes outline them."""
    loops = [name for name in rng.choice(("bi", "bi", "i", "bij", "bji", "j", "ib")) if name in schedule.axes]
    if not loops:
        return
    is_outlined = rng.random() < 0.7
    accumulator_steps = draw_accumulator_steps(schedule, rng, loops if is_outlined else [])
    for name in (None, *loops):
        if name and rng.random() < 0.8:
            tail = "shorten" if is_outlined and rng.random() < 0.7 else rng.choice(TAILS)
            yield Step("split", (name, rng.choice((2, 4, 4, 7, 32)), f"{name}_inner"), {"tail": tail})
        yield Step("reorder", loops, {})
        yield from accumulator_steps[name]
    yield Step("reorder", loops, {})
    for stage in reversed(ir.find_nodes(schedule.sink, Op.STAGE)):
        if rng.random() < 0.9:
            loop = rng.choice([loops[-1]] * 6 + loops + list(schedule.axes)[:1])
            layout = [axis.arg for axis in rng.sample(stage.ranges, rng.randrange(2))]
            yield Step("compute_at", (stage.arg, loop, layout), {})
    for name in loops[: rng.randrange(len(loops) + 1)]:
        yield Step("parallel", (name,), {})
    if is_outlined:
        yield Step("outline", (loops[-1], rng.choice(loops), rng.choice((2, 3))), {})
        yield Step("outline", (loops[-1],), {})
    for attempt in range(rng.randrange(4)):
        yield from schedules.draw_steps(schedule, rng, f"a{attempt}")


class PipelineTrial(schedules.Trial):
    @staticmethod
    def draw_from_seed(seed):
        rng, trial = random.Random(seed), PipelineTrial("pipeline", seed, None)
        schedule = Schedule.of(trial.build_case().sink, schedules.MACHINE)
        if rng.random() < 0.1 or not schedule.sink.src:
            return trial
        for step in draw_tiling_steps(schedule, rng):
            if step.name == "reorder":  # Move those loops outermost.
                step = step._replace(args=list(dict.fromkeys((*step.args, *schedule.axes))))
            try:
                extended = schedule.replay([step])
                build_loop_nests(extended)
                schedule = extended
            except IllegalSchedule:
                continue
            except Exception:  # Replaying the trial raises it again, and reports it.
                return PipelineTrial("pipeline", seed, [*map(tuple, schedule.steps), tuple(step)])
        return PipelineTrial("pipeline", seed, list(map(tuple, schedule.steps)))

    def build_case(self):
        return Case(self.kernel, self.seed, build_stores=build_pipeline)


@functools.lru_cache(maxsize=1)
def check_batch(batch_index, target):
    """Return the trials of one batch of seeds, and whether all of them pass."""
    seeds = range(batch_index * schedules.BATCH_SIZE, (batch_index + 1) * schedules.BATCH_SIZE)
    trials = [PipelineTrial.draw_from_seed(seed) for seed in seeds]
    return trials, not schedules.check_in_subprocess(trials, target)


def run_seed(seed):
    target = CpuTarget(get_host_isa(), 2)
    trials, has_passed = check_batch(seed // schedules.BATCH_SIZE, target)
    trial = trials[seed % schedules.BATCH_SIZE]
    if not has_passed and (message := schedules.check_in_subprocess([trial], target)):
        trial, message = schedules.shrink_trial(trial, message, target)
        raise FuzzFailure(f"{trial}    {' '.join(message.split())[:400]}")
    step_names = {step[0] for step in trial.steps or ()}
    return " and ".join(name for name in ("compute_at", "outline") if name in step_names) or "other steps"
