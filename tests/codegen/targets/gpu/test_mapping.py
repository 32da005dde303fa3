"""GPU code generation: source snapshots, manual schedules, and the graph rewrites for library calls."""

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from torch import nn

import uopc
from tests.codegen.targets.gpu.emulation import emulate_gpu
from tests.support import assert_same, check
from uopc import devices
from uopc.codegen import ir
from uopc.codegen.ir import DType, monoids
from uopc.codegen.pipeline import generate_program
from uopc.codegen.schedule import IllegalSchedule, Schedule, Variant
from uopc.codegen.targets.gpu import GpuTarget
from uopc.lowering.passes.decompositions import embed_patches
from uopc.lowering.passes.masks import remove_trivial_masks
from uopc.lowering.plan import Call
from uopc.options import Options

pytestmark = pytest.mark.quick


def generate_kernel_source(target, function, *args):
    (kernel,) = uopc.explain(function, *args, target=target).kernels
    return kernel.source[kernel.source.index("\nKERNEL") + 1 :]


def test_cuda_snapshot():
    x = torch.ones(1 << 16, dtype=torch.bfloat16)
    assert_expected_inline(
        generate_kernel_source("cuda:sm_90", F.silu, x),
        """\
KERNEL(128) uopc_silu_0(bf16 *__restrict__ out0, const bf16 *__restrict__ in0) {
  const i32 thread = THREAD;
  const i32 i0 = BLOCK;
  Words<1> v0 = load<1>(&in0[i0 * 256 + thread * 2]);
  u32 v1 = v0.word[0];
  u32 v2 = v1 << (u32)16u;
  f32 v3 = bitcast<f32>(v2);
  f32 v4 = v3 * (-1.442695f);
  f32 v5 = quick_exp2(v4);
  f32 v6 = 1.0f + v5;
  f32 v7 = quick_inverse(v6);
  f32 v8 = v3 * v7;
  u32 v9 = v1 & (u32)4294901760u;
  f32 v10 = bitcast<f32>(v9);
  f32 v11 = v10 * (-1.442695f);
  f32 v12 = quick_exp2(v11);
  f32 v13 = 1.0f + v12;
  f32 v14 = quick_inverse(v13);
  f32 v15 = v10 * v14;
  u32 v16 = bf16_pair(v8, v15);
  store(&out0[i0 * 256 + thread * 2], Words<1>{v16});
}
""",
    )


def test_hip_snapshot():
    assert_expected_inline(
        generate_kernel_source("hip:gfx942", lambda x: x.sum(1), torch.ones(2, 32)),
        """\
KERNEL(64) uopc_sum_0(f32 *__restrict__ out0, const f32 *__restrict__ in0) {
  const i32 thread = THREAD;
  const i32 i0 = BLOCK;
  i32 v0 = (u32)thread % 8;
  i32 v1 = (u32)thread / 8;
  i32 v2 = (u32)v1 % 2;
  Words<4> v3 = load<4>(&in0[i0 * 64 + v2 * 32 + v0 * 4]);
  u32 v4 = (u32)thread;
  u32 v5 = v4 & (u32)55u;
  bool v6 = v5 == (u32)0u;
  u32 v7 = v3.word[0];
  f32 v8 = bitcast<f32>(v7);
  u32 v9 = v3.word[1];
  f32 v10 = bitcast<f32>(v9);
  f32 v11 = v8 + v10;
  u32 v12 = v3.word[2];
  f32 v13 = bitcast<f32>(v12);
  u32 v14 = v3.word[3];
  f32 v15 = bitcast<f32>(v14);
  f32 v16 = v13 + v15;
  f32 v17 = v11 + v16;
  u32 v18 = bitcast<u32>(v17);
  u32 v19 = v4 ^ (u32)1u;
  u32 v20 = shuffle(v18, v19);
  f32 v21 = bitcast<f32>(v20);
  f32 v22 = v17 + v21;
  u32 v23 = bitcast<u32>(v22);
  u32 v24 = v4 ^ (u32)2u;
  u32 v25 = shuffle(v23, v24);
  f32 v26 = bitcast<f32>(v25);
  f32 v27 = v22 + v26;
  u32 v28 = bitcast<u32>(v27);
  u32 v29 = v4 ^ (u32)4u;
  u32 v30 = shuffle(v28, v29);
  f32 v31 = bitcast<f32>(v30);
  f32 v32 = v27 + v31;
  if (v6) out0[i0 * 2 + v2] = v32;
}
""",
    )


def test_wavefront_size_depends_on_architecture():
    sources = [
        generate_kernel_source(f"hip:{name}", torch.sum, torch.ones(256)) for name in ("gfx90a", "gfx942", "gfx1100")
    ]
    assert ["barrier" in source for source in sources] == [False, False, True]


def test_math_is_approximated_only_before_half_precision_rounding():
    x = torch.ones(64, dtype=torch.bfloat16)
    assert "quick_exp2" in generate_kernel_source("cuda", torch.exp, x)
    for function in (lambda x: x.float().exp(), lambda x: (x.float().exp() / x).floor().to(x.dtype)):
        assert "quick" not in generate_kernel_source("cuda", function, x)


def test_static_indices_are_64_bit_only_above_int32_range():
    def generate_source(row_count):
        row, column = ir.axis("i", row_count), ir.axis("j", 1 << 16)
        copied = ir.load(ir.buffer("x", DType.UINT8), row)
        kernel = ir.sink([ir.store(ir.buffer("y", DType.UINT8), row * (1 << 16) + column, copied, (row, column))])
        text = generate_program(kernel, "copy", devices.parse_target_name("cuda", Options())).source
        return text[text.index("\nKERNEL") :]

    assert ["i64" in generate_source(row_count) for row_count in ((1 << 15) - 8, (1 << 15) + 1)] == [False, True]


def test_deterministic_scatter_accumulates_in_order():
    x, index, source = torch.zeros(5, 70), torch.randint(5, (300,)), torch.randn(300, 70)
    torch.use_deterministic_algorithms(True)
    try:
        with emulate_gpu("cuda:sm_90"):
            compiled = check(torch.index_add, x, 0, index, source)
            assert torch.equal(compiled(x, 0, index, source), x.index_add(0, index, source))
    finally:
        torch.use_deterministic_algorithms(False)


def override_schedule(monkeypatch, apply_schedule):
    monkeypatch.setattr(
        GpuTarget, "schedules", lambda self, kernel: [Variant(apply_schedule(Schedule.of(kernel, self.machine)))]
    )


def schedule_serial_rows(schedule):
    return schedule.split("r0", 128, "lanes").bind("lanes")


def bind_rows_and_columns(schedule):
    return schedule.split("r0", 16, "down").bind("down").split("i0", 8, "across").bind("across").parallel("i0")


def stage_row_in_shared_memory(schedule):
    schedule = schedule.split("i0", 2, "pair").stage("in0", "pair", fresh="_copy").bind("pair")
    schedule = schedule.split("r0_copy", 64, "copier").bind("copier")
    return schedule.split("r0", 32, "lanes").bind("lanes")


@pytest.mark.parametrize("target", ["cuda:sm_90", "hip:gfx942"])
@pytest.mark.parametrize("apply_schedule", [schedule_serial_rows, bind_rows_and_columns, stage_row_in_shared_memory])
def test_manual_schedules_match_eager(monkeypatch, target, apply_schedule):
    override_schedule(monkeypatch, apply_schedule)
    with emulate_gpu(target):
        for function in (lambda x: x.sum(1), lambda x: x.softmax(1), lambda x: x.double().cumsum(1)):
            check(function, torch.randn(11, 300))


def test_exceeding_shared_memory_raises():
    column = ir.axis("r", 1 << 14)
    (total,) = ir.reduce(monoids.SUM, [ir.load(ir.buffer("x", DType.FLOAT32), column)], [column])
    kernel = ir.sink([ir.store(ir.buffer("y", DType.FLOAT32), 0, total, ())])
    target = devices.parse_target_name("cuda", Options())
    schedule = Schedule.of(kernel, target.machine).stage("x", None, fresh="_copy").split("r_copy", 64, "t").bind("t")
    with pytest.raises(IllegalSchedule, match="bytes of shared memory"):
        generate_program(kernel, "sum", target, [Variant(schedule)])


@pytest.mark.parametrize("dynamic", [False, True])
def test_library_convolutions_run_channels_last_without_bias(dynamic):
    def run_layers(layers, x):
        hidden = layers[:4](x)
        return layers[4:](hidden), hidden.flatten(1)

    layers = nn.Sequential(
        *(nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.MaxPool2d(2), nn.Conv2d(16, 16, 1)),
        *(nn.ReLU(), nn.Conv2d(16, 16, 3, groups=16), nn.Conv2d(16, 8, 3)),
    )
    layers, x = layers.eval().requires_grad_(False), torch.randn(2, 3, 20, 20)
    with emulate_gpu("cuda:sm_90"), pytest.MonkeyPatch.context() as patch:
        patch.setattr("uopc.lowering.passes.layouts.MIN_CHANNELS_LAST_WORK", 0)
        compiled = check(run_layers, layers, x, fallbacks=["aten.convolution.default"], dynamic=dynamic)
    calls = [step for step in compiled.graphs[0].steps if isinstance(step, Call) and step.reason]
    assert [(call.args[0].strides[1], call.args[2]) for call in calls] == [(ir.ONE, None)] * 3


def test_transposed_residual_stream_is_transposed_once():
    def run_residual_blocks(x, weight):
        x = x.mT + 1
        for _ in range(3):
            x = x + F.layer_norm(x, (96,)) @ weight
        return F.layer_norm(x, (96,))

    with emulate_gpu("cuda:sm_90") as programs:
        check(run_residual_blocks, torch.randn(2, 96, 70), torch.randn(96, 96) / 10, fallbacks=None)
    assert sum("_tile" in program.schedule for program in programs) <= 2  # The kernels that read the input.


def test_patch_embedding_matmul_matches_convolution():
    x, weight, bias = torch.randn(2, 3, 17, 13), torch.randn(8, 3, 4, 3), torch.randn(8)
    assert_same(embed_patches(x, weight, bias), F.conv2d(x, weight, bias, stride=(4, 3)))


def build_all_true_mask(q):
    return ((torch.arange(q.shape[2]) + 0)[None, None, :, None] >= 0).expand(2, -1, q.shape[2], q.shape[2])


def build_mutated_mask(q):
    positions = torch.arange(q.shape[2])
    positions[None, :].sub_(2)
    return (positions[None, None, None, :] >= 0).expand(2, -1, q.shape[2], -1)


@pytest.mark.parametrize(("build_mask", "is_dropped"), [(build_all_true_mask, True), (build_mutated_mask, False)])
def test_all_true_attention_mask_is_dropped(build_mask, is_dropped):
    def apply_attention(q):
        return F.scaled_dot_product_attention(q, q, q, attn_mask=build_mask(q))

    def check_graph(graph, inputs):
        remove_trivial_masks(graph)
        assert ("attn_mask = None" in graph.code) == is_dropped
        return graph.forward

    torch.compiler.reset()
    q = torch.randn(2, 3, 9, 8)
    torch.testing.assert_close(torch.compile(apply_attention, backend=check_graph, dynamic=True)(q), apply_attention(q))
