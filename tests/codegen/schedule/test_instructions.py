"""Each dot-product instruction: in the interpreter, through both compilers, and on Arm under qemu."""

import itertools
import shutil

import numpy as np
import pytest

from tests.codegen.runner import run_on_arm
from uopc.codegen import ir
from uopc.codegen.ir import monoids
from uopc.codegen.ir.arithmetic import convert_dtype, get_numpy_dtype
from uopc.codegen.ir.dtype import BFLOAT16, FLOAT32, INT8, INT32
from uopc.codegen.ir.interpret import interpret_kernel
from uopc.codegen.ir.verify import verify_graph
from uopc.codegen.pipeline import generate_program
from uopc.codegen.schedule import IllegalSchedule, Schedule
from uopc.codegen.targets.cpu import INSTRUCTION_SETS, CpuTarget
from uopc.codegen.targets.triton import TritonTarget
from uopc.codegen.toolchain import cc

SHAPES = [(1, 256, 70), (37, 130, 50), (20, 67, 33)]
ISA_INSTRUCTIONS = [(isa, name) for isa, entry in INSTRUCTION_SETS.items() for name in entry.dot_instructions]


def build_matmul(name, m_size, k_size, n_size, is_transposed=True):
    """Return a matmul kernel for the instruction `name`, its buffers, and the exact result."""
    operand_dtype, accumulator_dtype = (BFLOAT16, FLOAT32) if name in ("dot2", "dot_tile_bf16") else (INT8, INT32)
    i, k, j = ir.axis("i", m_size), ir.axis("k", k_size), ir.axis("j", n_size)
    left = ir.load(ir.buffer("a", operand_dtype), i * k_size + k).cast(accumulator_dtype)
    right = ir.load(ir.buffer("b", operand_dtype), j * k_size + k if is_transposed else k * n_size + j).cast(
        accumulator_dtype
    )
    sink = ir.sink(
        [
            ir.store(
                ir.buffer("c", accumulator_dtype),
                i * n_size + j,
                ir.reduce(monoids.DOT, [left * right], [k])[0],
                [i, j],
            )
        ]
    )
    a, b = (np.random.default_rng(n).integers(-128, 128, (n, k_size)) for n in (m_size, n_size))
    arrays = {"a": a, "b": b if is_transposed else b.T}
    buffers = {key: convert_dtype(array.flatten(), None, operand_dtype) for key, array in arrays.items()}
    return sink, {**buffers, "c": np.zeros(m_size * n_size, get_numpy_dtype(accumulator_dtype))}, (a @ b.T).flatten()


@pytest.mark.parametrize("name", ["fma", *sorted({name for _, name in ISA_INSTRUCTIONS})])
def test_tensorized_matmul_is_exact(name):
    for shape, is_transposed in itertools.product(SHAPES, (True, False)):
        sink, buffers, expected = build_matmul(name, *shape, is_transposed)
        tensorized_sink = Schedule.of(sink).tensorize(name).sink
        verify_graph(tensorized_sink)
        interpret_kernel(tensorized_sink, buffers)
        np.testing.assert_array_equal(buffers["c"], expected)


def test_two_biased_products_stage_both_operand_sums():
    i, k, j = ir.axis("i", 96), ir.axis("k", 256), ir.axis("j", 32)
    left, *weights = (
        ir.load(ir.buffer(name, INT8), axis * 256 + k).cast(INT32) for name, axis in (("a", i), ("b", j), ("c", j))
    )
    first, second = (ir.reduce(monoids.DOT, [left * weight], [k])[0] for weight in weights)
    sink = ir.sink([ir.store(ir.buffer("out", INT32), i * 32 + j, first - second, [i, j])])
    schedule = CpuTarget("avx512vnni", 2).schedules(sink)[0].schedule
    assert "tensorize('dot4_unsigned')" in str(schedule)
    rng = np.random.default_rng(0)
    a, b, c = (rng.integers(-128, 128, (rows, 256)) for rows in (96, 32, 32))
    buffers = {name: array.flatten().astype(np.int8) for name, array in (("a", a), ("b", b), ("c", c))}
    buffers["out"] = np.zeros(96 * 32, np.int32)
    interpret_kernel(schedule.sink, buffers)
    np.testing.assert_array_equal(buffers["out"], (a @ (b - c).T).flatten())


def bind_tiles(sink, k_tile_size):
    schedule = Schedule.of(sink, TritonTarget("sm_90").machine).tile(["i", "j"], [16, 16], ["row", "column"], "mask")
    return schedule.split("k", k_tile_size, "depth").rfactor("k").bind("row").bind("depth").bind("column")


def test_tile_dot_is_exact_with_masked_tails():
    sink, buffers, expected = build_matmul("dot_tile_bf16", 20, 67, 33)
    tensorized_sink = bind_tiles(sink, 16).tensorize("dot_tile_bf16").sink
    verify_graph(tensorized_sink)
    interpret_kernel(tensorized_sink, buffers)
    np.testing.assert_array_equal(buffers["c"], expected)


def test_tile_dot_requires_its_shape_and_a_triton_target():
    sink = build_matmul("dot_tile_bf16", 20, 67, 33)[0]
    with pytest.raises(IllegalSchedule, match=r"multiples of \(16, 16, 16\)"):
        bind_tiles(sink, 8).tensorize("dot_tile_bf16")
    with pytest.raises(IllegalSchedule, match="only a Triton target"):
        Schedule.of(sink).tensorize("dot_tile_bf16")


def test_tensorize_rejects_mismatched_dtypes():
    with pytest.raises(IllegalSchedule, match="cast from i8 and i8"):
        Schedule.of(build_matmul("dot2", 4, 8, 4)[0]).tensorize("dot4")


@pytest.mark.parametrize("compiler", ["", "gcc"], ids=["bundled", "gcc"])
@pytest.mark.parametrize(("isa", "name"), [pair for pair in ISA_INSTRUCTIONS if "neon" not in pair[0]])
def test_x86_compiles_to_the_instruction(isa, name, compiler, monkeypatch):
    if compiler and not (shutil.which("x86_64-linux-gnu-gcc")):
        pytest.skip("there is no gcc for x86")
    monkeypatch.setenv("UOPC_CC", compiler)
    c_compiler, target = cc.find_compiler(), CpuTarget(isa, 2)
    flags = [*cc.FLAGS, *target.instructions.flags, "-S"]
    if c_compiler.is_clang:
        flags.append("--target=x86_64-linux-gnu")
    source = generate_program(build_matmul(name, 96, 256, 128)[0], "k", target).source
    mnemonic = {"dot2": b"vdpbf16ps", "dot4_unsigned": b"vpdpbusd", "dot2_int16": b"vpmaddwd"}[name]
    assert cc.run_tool([*c_compiler.command, *flags], {"k.c": source.encode()}).count(mnemonic) >= 8


@pytest.mark.skipif(not shutil.which("qemu-aarch64"), reason="qemu-user is not installed")
@pytest.mark.parametrize(("isa", "name"), [pair for pair in ISA_INSTRUCTIONS if "neon" in pair[0]])
def test_dot_products_are_exact_on_arm(isa, name):
    target = CpuTarget(isa, 2)
    cases = [build_matmul(name, *shape, is_transposed) for shape in SHAPES for is_transposed in (True, False)]
    programs = [generate_program(sink, f"k{number}", target) for number, (sink, _, _) in enumerate(cases)]
    assert all(f"tensorize('{name}')" in programs[index].schedule for index in (0, 2, 3))
    run_on_arm(target, [(program, buffers, {}) for program, (_, buffers, _) in zip(programs, cases, strict=True)])
    for _, buffers, expected in cases:
        np.testing.assert_array_equal(buffers["c"], expected)
