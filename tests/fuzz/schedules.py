"""Random schedules against the interpreter, on guard pages.

A step must either raise `IllegalSchedule`, or preserve the unscheduled kernel's results, interpreted and compiled.
A handle from before the steps must resolve to the same value after them.
"""

import contextlib
import dataclasses
import functools
import os
import random
import signal
import traceback

import numpy as np

from tests.codegen.corpus import KERNELS, Case
from tests.codegen.runner import run_on_arm, run_program
from uopc.codegen import ir
from uopc.codegen.ir.arithmetic import convert_dtype
from uopc.codegen.ir.dtype import FLOAT32, FLOAT64
from uopc.codegen.ir.interpret import interpret_kernel
from uopc.codegen.ir.verify import verify_graph
from uopc.codegen.loops.build import build_loop_nests
from uopc.codegen.machine import Machine
from uopc.codegen.pipeline import generate_program
from uopc.codegen.schedule import IllegalSchedule, Schedule, Step, Variant
from uopc.codegen.targets.cpu import CpuTarget
from uopc.codegen.toolchain import cc
from uopc.codegen.toolchain.host import get_host_isa

from .harness import FuzzFailure

TAILS = ("exact", "mask", "peel", "peel", "clamp")
FACTORS = (1, 2, 2, 3, 4, 4, 5, 8, 16)
MACHINE = Machine(
    max_unroll_factor=16, supports_tile_fusion=True
)  # Larger unroll factors find no more bugs, and take longer to compile.
BATCH_SIZE = 16  # Kernels in one run of the C compiler.
# The kernels that differ only in their monoid are drawn less often.
WEIGHTS = [1 if name.startswith("reduce_") else 2 if name.startswith("scan_") else 5 for name in KERNELS]


def draw_steps(schedule, rng, new_name):
    """Return one step, or a few that are usually applied together. `new_name` is a name that no axis has."""
    names = list(schedule.axes) or ["none"]
    name, subset = rng.choice(names), rng.sample(names, rng.randint(1, min(len(names), 4)))
    factor, tail = rng.choice(FACTORS), {"tail": rng.choice(TAILS)}
    split = Step("split", (name, factor, new_name), tail)
    stage = (rng.randrange(len(schedule.nodes)), rng.choice([*names, None]), subset[: rng.randrange(2)])
    store = rng.choice(schedule.sink.src)
    return rng.choice([
        [split],
        [Step("split", (name, rng.choice((2, 4, 8, 16)), new_name), tail), Step("upcast", (new_name,), {})],
        [Step("split", (name, rng.choice((2, 4, 8, 16)), new_name), tail), Step("upcast", (new_name,), {})],
        [split, Step("upcast", (new_name, "unroll"), {})],
        [split, Step("rfactor", (name,), {"partials": new_name + "p"}), Step("parallel", (name,), {})],
        [Step("pad_to", (name, factor), {})],
        [Step("merge", subset[:2], {})],
        [Step("merge", subset, {})],
        [Step("reorder", subset, {})],
        [Step("reorder", rng.sample(names, len(names)), {})],
        [Step("tile", (subset[:2], [factor, 4][: len(subset)], [new_name, new_name + "t"][: len(subset)]), tail)],
        [Step("upcast", (name, rng.choice(("vector", "unroll"))), {})],
        [Step("bind", (name,), {})],
        [Step("parallel", subset[:2], {})],
        [Step("rfactor", subset[:2], {"wide": rng.random() < 0.5})],
        [Step("rfactor", (name,), {"partials": new_name})],
        [Step("stage", stage, {})],
        [Step("stage", stage, {"fresh": new_name})],
        [Step("prefetch", (rng.choice(ir.find_nodes(schedule.sink, ir.Op.BUFFER)).arg, name, subset[:2]), {})],
        [Step("fork", (store.array.arg, new_name, rng.choice([*names, None, None])), {})],
    ])  # fmt: skip


@dataclasses.dataclass
class Trial:
    kernel: str
    seed: int
    steps: list | None  # None selects the target's heuristic.

    @staticmethod
    def draw_from_seed(seed, kernel=None, heuristic_probability=0.2):
        rng = random.Random(seed)
        kernel = kernel or rng.choices(list(KERNELS), WEIGHTS)[0]
        if rng.random() < heuristic_probability:
            return Trial(kernel, seed, None)
        schedule, length = Schedule.of(Case(kernel, seed).sink, MACHINE), rng.randint(2, 10)
        for attempt in range(40):
            if len(schedule.steps) >= length or not schedule.sink.src:
                break
            for step in draw_steps(schedule, rng, f"a{attempt}"):
                try:
                    build_loop_nests(extended := schedule.replay([step]))  # Some orders of a scan raise only here.
                    schedule = extended
                except IllegalSchedule:
                    break
                except Exception:  # Replaying the trial raises it again, and reports it.
                    return Trial(kernel, seed, [*map(tuple, schedule.steps), tuple(step)])
        return Trial(kernel, seed, list(map(tuple, schedule.steps)))

    def build_case(self):
        return Case(self.kernel, self.seed, large=self.steps is None and self.seed % 3 > 0)


def interpret_case(case, sink):
    arrays = {name: array.copy() for name, array in case.arrays.items()}
    return arrays, sum(interpret_kernel(sink, arrays, case.sizes))


def assert_equal(case, actual, expected):
    # An index that no result needs may or may not be checked.
    assert actual[1] == expected[1] or 0 in case.sizes.values(), (
        f"the error code is {actual[1]}, expected {expected[1]}"
    )
    for array in ir.find_nodes(case.sink, ir.Op.BUFFER):
        actual_values, expected_values = actual[0][array.arg], expected[0][array.arg]
        if array.dtype.is_float:  # Sums are exact. The rest differs by rounding: at most one ULP of a 16-bit float.
            tolerance = 2**-7 if array.dtype.is_half else 2e-5
            actual_values, expected_values = (
                convert_dtype(values, array.dtype, FLOAT64) for values in (actual_values, expected_values)
            )
            np.testing.assert_allclose(actual_values, expected_values, tolerance, tolerance, err_msg=array.arg)
        else:
            np.testing.assert_array_equal(actual_values.view(np.uint8), expected_values.view(np.uint8), array.arg)


def is_forwarded_one_to_one(handle, revision):
    """Return whether no step up to `revision` dropped the value, copied it, or unified it with another one."""
    if revision is handle.revision:
        return True
    if not is_forwarded_one_to_one(handle, revision.parent):
        return False
    node = handle.resolve_value(revision.parent)
    versions = {memo.get(node, node) for memo in revision.memos or [{}]}.intersection(revision.nodes)
    return len(versions) == 1 and sum(revision.forward_node(old) in versions for old in revision.parent.nodes) == 1


def assert_handle_resolves(case, schedule, rng):
    """Check that doubling a random value has the same effect before the steps as, through its handle, after them."""
    initial = schedule.initial
    values = (node for node in initial.nodes if node.dtype is FLOAT32 and node.free and node.op is not ir.Op.STAGE)
    handles = [handle for handle in initial.get_handles(values) if is_forwarded_one_to_one(handle, schedule.revision)]
    if handles:
        handle = rng.choice(handles)
        expected, actual = (
            interpret_case(case, ir.replace_nodes(state.sink, {state.get_value(handle): state.get_value(handle) * 2}))
            for state in (initial, schedule)
        )
        assert_equal(case, actual, expected)


def assert_trials_match(trials, target):
    cases, programs, expected = [trial.build_case() for trial in trials], [], []
    for index, (trial, case) in enumerate(zip(trials, cases, strict=True)):
        with _annotate_errors(trial):
            expected.append(interpret_case(case, case.sink))
            variants = None
            if trial.steps is not None:
                schedule = Schedule.of(case.sink, MACHINE).replay(trial.steps)
                verify_graph(schedule.sink)
                assert_equal(case, interpret_case(case, schedule.sink), expected[-1])
                assert_handle_resolves(case, schedule, random.Random(trial.seed))
                variants = [Variant(schedule)]
            programs.append(generate_program(case.sink, f"kernel{index}", target, variants))

    runs = [(program, case.arrays, case.sizes) for program, case in zip(programs, cases, strict=True)]
    if target.isa != "neon" or get_host_isa() == "neon":
        combined = dataclasses.replace(programs[0], source="\n".join(program.source for program in programs))
        library = cc.load_library(cc.link_objects([target.compile(combined)]))
        error_codes = [
            run_program(p, library, *rest, t.seed % 4 > 0) for (p, *rest), t in zip(runs, trials, strict=True)
        ]
    else:
        error_codes = run_on_arm(target, runs)
    for trial, case, error_code, reference in zip(trials, cases, error_codes, expected, strict=True):
        with _annotate_errors(trial):
            assert_equal(case, (case.arrays, error_code), reference)


@contextlib.contextmanager
def _annotate_errors(trial):
    try:
        yield
    except Exception as error:
        error.add_note(repr(trial))
        raise


def check_in_subprocess(trials, target):
    """Check `trials` in a child process, which may crash. Return the error message, or "" if they pass."""
    reader, writer = os.pipe()
    if not (child := os.fork()):
        signal.alarm(120)
        try:
            assert_trials_match(trials, target)
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            os.write(writer, f"{type(error).__name__} in {frame.name}: {str(error)[:2000]}".encode())
        os._exit(0)
    os.close(writer)
    with open(reader) as pipe:
        message = pipe.read()
    return f"signal {status & 127}" if (status := os.waitpid(child, 0)[1]) else message


def shrink_trial(trial, message, target):
    for index in reversed(range(len(trial.steps or ()))):
        shorter = dataclasses.replace(trial, steps=trial.steps[:index] + trial.steps[index + 1 :])
        if (other := check_in_subprocess([shorter], target)).partition(":")[0] == message.partition(":")[0]:
            trial, message = shorter, other
    return trial, message


def add_arguments(parser):
    parser.add_argument("--kernel", choices=KERNELS, metavar="NAME", help="schedule only this kernel of the corpus")
    parser.add_argument("--heuristic-probability", type=float, default=0.2, help="of using the target's heuristic")
    parser.add_argument("--isa", default=get_host_isa())


@functools.lru_cache(maxsize=1)
def check_batch(batch_index, kernel, heuristic_probability, target):
    """Return the trials of one batch of seeds, and whether all of them pass."""
    seeds = range(batch_index * BATCH_SIZE, (batch_index + 1) * BATCH_SIZE)
    trials = [Trial.draw_from_seed(seed, kernel, heuristic_probability) for seed in seeds]
    return trials, not check_in_subprocess(trials, target)


def run_seed(seed, kernel=None, heuristic_probability=0.2, isa=None):
    target = CpuTarget(isa or get_host_isa(), 2)
    trials, has_passed = check_batch(seed // BATCH_SIZE, kernel, heuristic_probability, target)
    trial = trials[seed % BATCH_SIZE]
    if not has_passed and (message := check_in_subprocess([trial], target)):
        trial, message = shrink_trial(trial, message, target)
        raise FuzzFailure(f"{trial}    {' '.join(message.split())[:400]}")
