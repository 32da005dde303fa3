"""The Triton target's decisions, its generated source, and the PTX compiled from that. These tests need no GPU."""

import marshal
import re
import sys

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline

import uopc
import uopc.kernel as uk
from benchmarks.suites.attention import compute_soft_capped_attention, compute_unfused_attention
from tests.codegen.targets.gpu.corpus import BF16, make_integers, make_normal
from tests.codegen.targets.triton.corpus import TRITON_CORPUS, make_qkv
from tests.support import Compiled, check
from uopc import devices
from uopc.codegen import ir
from uopc.codegen.ir import monoids
from uopc.codegen.ir.dtype import FLOAT32
from uopc.codegen.pipeline import generate_program
from uopc.codegen.schedule import IllegalSchedule, Schedule, Variant
from uopc.codegen.schedule.tuning import TuningConfig
from uopc.codegen.targets.triton import InterpretedTarget, TritonTarget
from uopc.codegen.toolchain import ToolchainError
from uopc.codegen.toolchain import triton as toolchain
from uopc.options import Options

TRITON = {"renderer": "triton"}
needs_triton = pytest.mark.skipif(not toolchain.is_installed(), reason="needs Triton")


@pytest.fixture
def triton_interpreter(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")


def generate_source(function, *args, **settings):
    (kernel,) = uopc.explain(function, *args, target="triton", **settings).kernels
    return kernel.source


def extract_kernel_body(text):
    return text[text.index("def uopc_") : text.index("\nSIGNATURE")]


def test_gather_source():
    assert_expected_inline(
        generate_source(lambda t, i: -t[i], make_normal(9), make_integers(9, 100, dtype=torch.int32)),
        """\
# uopc_index_neg for triton:sm_90
# reorder('i0')
# split('i0', 128, 'i0_thread', tail='mask')
# bind('i0_thread', threads=128)
# parallel('i0')
import triton
import triton.language as tl
from triton.language.extra import libdevice

idx = tl.constexpr(tl.int32)  # The type of the indices that grow with the sizes.


@triton.jit
def uopc_index_neg_0(out0, in0, in1):
    i0 = tl.program_id(0)
    i0_thread = tl.arange(0, 128)
    v2 = (i0 * 128 + i0_thread) < 100
    v3 = tl.load(in1 + (i0 * 128 + i0_thread), v2, 0)
    v4 = tl.cast(v3, tl.int64)
    v5 = v4 < tl.full([], 0, tl.int64)
    v6 = v4 + tl.full([], 9, tl.int64)
    v7 = tl.where(v5, v6, v4)
    v8 = v7 < tl.full([], 0, tl.int64)
    v9 = tl.full([], 9, tl.int64) <= v7
    v10 = v8 | v9
    v11 = v10 & v2
    v12 = tl.maximum(v7, 0)
    v13 = tl.cast(tl.minimum(v12, 8), tl.int32)
    v14 = tl.load(in0 + v13, v2, 0)
    v15 = v14 * -1.0
    tl.store(out0 + (i0 * 128 + i0_thread), v15, v2)
    tl.device_assert(~v11, "index out of bounds")


SIGNATURE = {'out0': '*fp32', 'in0': '*fp32', 'in1': '*i32'}
LAUNCHES = {'uopc_index_neg_0': {'num_warps': 4, 'num_stages': 1}}
ALIGNMENT = 16
""",
    )


def test_tuple_reduction_source():
    text = generate_source(lambda x: x.argmax(1), make_integers(9, 4, 8, dtype=torch.int32))
    assert_expected_inline(
        text[text.index("@") : text.index("\nSIGNATURE")],
        """\
@triton.jit
def combine_argmax_i32_u32(a0, a1, b0, b1):
    v0 = a0 < b0
    v1 = a0 == b0
    v2 = b1 < a1
    v3 = v1 & v2
    v4 = v0 | v3
    v5 = tl.where(v4, b0, a0)
    v6 = tl.where(v4, b1, a1)
    return v5, v6


@triton.jit
def uopc_argmax_0(out0, in0):
    i0 = tl.program_id(0)
    i0_thread = tl.arange(0, 4)
    r0_thread = tl.arange(0, 8)
    v3 = tl.load(in0 + (i0 * 32 + i0_thread[:, None] * 8 + r0_thread[None, :]))
    v4 = tl.cast(r0_thread, tl.uint32)
    v5a, v5b = tl.reduce((v3, tl.broadcast_to(v4[None, :], [4, 8])), 1, combine_argmax_i32_u32)
    v6 = tl.cast(v5b, tl.int64)
    tl.store(out0 + (i0 * 4 + i0_thread), v6)

""",
    )


def test_matmul_source():
    text = generate_source(
        lambda x, w: F.linear(x, w).relu(), make_normal(64, 256, dtype=BF16), make_normal(32, 256, dtype=BF16)
    )
    assert_expected_inline(
        extract_kernel_body(text),
        """\
def uopc_mm_relu_0(out0, in0, in1):
    i0 = tl.program_id(0)
    i1 = tl.program_id(0) % 1
    row = tl.arange(0, 32)
    depth = tl.arange(0, 64)
    column = tl.arange(0, 32)
    dot0 = tl.full([32, 32], 0.0, tl.float32)
    for r0 in range(4):
        v7 = tl.load(in0 + (i0 * 8192 + r0 * 64 + row[:, None] * 256 + depth[None, :]))
        v8 = tl.load(in1 + (i1 * 8192 + r0 * 64 + column[None, :] * 256 + depth[:, None]))
        v9 = tl.dot(v7, v8, dot0)
        dot0 = v9
    v11 = round_to_bf16(dot0)
    v12 = tl.maximum(v11, 0.0, tl.PropagateNan.ALL)
    v13 = tl.cast(v12, tl.bfloat16)
    tl.store(out0 + (i0 * 1024 + i1 * 32 + row[:, None] * 32 + column[None, :]), v13)

""",
    )


def test_attention_source():
    assert_expected_inline(
        extract_kernel_body(generate_source(lambda q, k, v: (q @ k.mT).softmax(-1) @ v, *make_qkv((), 64, 128, 16))),
        """\
def uopc_mm_softmax_0(out0, in0, in1, in2):
    i0 = tl.program_id(0)
    query = tl.arange(0, 64)
    key = tl.arange(0, 64)
    depth = tl.arange(0, 16)
    feature = tl.arange(0, 16)
    rescaled3 = tl.full([64, 16], 0.0, tl.float32)
    max4 = tl.full([64], float('-inf'), tl.float32)
    rescaled6 = tl.full([64], 0.0, tl.float32)
    max0 = tl.full([64], float('-inf'), tl.float32)
    v9 = tl.load(in0 + (i0 * 1024 + query[:, None] * 16 + depth[None, :]))
    for r1 in range(2):
        v11 = tl.load(in1 + (r1 * 1024 + key[:, None] * 16 + depth[None, :]))
        v12 = tl.dot(v9, tl.trans(v11))
        v13 = tl.reduce(v12, 1, combine_max_f32)
        v14 = tl.maximum(max0, v13, tl.PropagateNan.ALL)
        max0, scan1 = v14, max0
        v16 = tl.load(in2 + (r1 * 1024 + key[:, None] * 16 + feature[None, :]))
        v17 = tl.maximum(scan1, v13, tl.PropagateNan.ALL)
        v18 = tl.maximum(v17, tl.full([], -3.4028234663852886e+38, tl.float32), tl.PropagateNan.ALL)
        v19 = v12 - v18[:, None]
        v20 = v19 * 1.442695
        v21 = quick_exp2(v20)
        v22 = tl.cast(v21, tl.bfloat16)
        v23 = tl.maximum(scan1, tl.full([], -3.4028234663852886e+38, tl.float32), tl.PropagateNan.ALL)
        v24 = v23 - v18
        v25 = v24 * 1.442695
        v26 = quick_exp2(v25)
        v27 = rescaled3 * v26[:, None]
        v28 = tl.dot(v22, v16, v27)
        rescaled3 = v28
        v30 = tl.maximum(max4, v13, tl.PropagateNan.ALL)
        max4 = v30
        v32 = rescaled6 * v26
        v33 = tl.reduce(v21, 1, combine_sum_f32)
        v34 = v32 + v33
        rescaled6 = v34
    v36 = max4 - max4
    v37 = rescaled3 + v36[:, None]
    v38 = rescaled6 + v36
    v39 = tl.fdiv(1.0, v38)
    v40 = v37 * v39[:, None]
    v41 = tl.cast(v40, tl.bfloat16)
    tl.store(out0 + (i0 * 1024 + query[:, None] * 16 + feature[None, :]), v41)

""",
    )


def test_source_is_generated_without_triton_installed(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.setattr(toolchain, "is_installed", lambda: False)
    assert "tl.dot(" in generate_source(compute_unfused_attention, *make_qkv((2,), 64, 64, 16))
    assert "tl.store(" in generate_source(torch.neg, make_normal(9), options=TRITON)
    assert len(uopc.explain(compute_unfused_attention, *make_qkv((2,), 64, 64, 16), target="cuda").fallbacks) == 2
    with pytest.raises(Exception, match=r"needs Triton; run `pip install '\.\[triton\]'`"):
        Compiled(torch.neg, TRITON)(make_normal(9))


def test_triton_renderer_rejects_hip_targets():
    with pytest.raises(ValueError, match="for NVIDIA's GPUs"):
        devices.parse_target_name("hip", Options(renderer="triton"))


def return_attention_weights(q, k, v):
    weights = (q @ k.mT).softmax(-1)
    return weights @ v, weights


@needs_triton
@pytest.mark.parametrize(
    ("function", "args"),
    [
        (lambda q, k, v: (q @ k.mT).relu() @ v, make_qkv((2,), 64, 64, 16)),
        (lambda q, k, v: (q @ k.mT).softmax(-2) @ v, make_qkv((2,), 64, 64, 16)),
        (lambda q, k, v: (q @ k.mT).softmax(-1).sqrt() @ v, make_qkv((2,), 64, 64, 16)),
        (lambda q, k, v: F.dropout((q @ k.mT).softmax(-1), 0.5) @ v.repeat(1, 1, 16), make_qkv((2,), 64, 64, 16)),
        (return_attention_weights, make_qkv((2,), 64, 64, 16)),
        (compute_unfused_attention, make_qkv((2,), 64, 64, 16, dtype=torch.float32)),
        (compute_unfused_attention, make_qkv((2,), 2, 512, 16)),
        (compute_unfused_attention, make_qkv((2,), 16, 2048, 16)),
        (compute_unfused_attention, make_qkv((2,), 64, 64, 16, grad=True)),
    ],
    ids=[
        "no softmax",
        "other axis",
        "not linear",
        "wide",
        "weights",
        "float32",
        "decoding",
        "few programs",
        "training",
    ],
)
def test_cuda_uses_library_for_unsupported_attention_patterns(function, args):
    report, native = (uopc.explain(function, *args, target="cuda", options={"renderer": r}) for r in ("auto", "native"))
    assert [kernel.source for kernel in report.kernels] == [kernel.source for kernel in native.kernels]
    assert [call.operator for call in report.fallbacks].count("aten.bmm.default") >= 2


@needs_triton
def test_cuda_renders_only_attention_with_triton():
    def run_block(x, w, k, v):
        return compute_soft_capped_attention(x @ w, k, v) @ w, x.softmax(-1)

    x, k, v = make_qkv((2,), 64, 64, 128)
    report = uopc.explain(run_block, x, make_normal(128, 128, dtype=BF16), k, v, target="cuda:sm_90")
    assert sorted(("@triton.jit" in kernel.source, "KERNEL" in kernel.source) for kernel in report.kernels) == [
        (False, True),
        (True, False),
    ]
    assert [call.operator for call in report.fallbacks] == ["aten.mm.default"] * 2


@needs_triton
def test_tuned_attention_is_rendered_with_triton():
    (kernel,) = uopc.explain(compute_unfused_attention, *make_qkv((2,), 64, 64, 64), target="cuda").kernels
    sink, target = kernel.listing.sink, kernel.listing.target
    assert (
        "tl.dot("
        in generate_program(
            sink, "k", target, target.build_tunable_schedules(sink, TuningConfig({"split 2": 2}))
        ).source
    )


def test_convolution_and_sdpa_use_library_calls():
    def call_library_ops(x, w):
        return F.conv2d(x, w), F.scaled_dot_product_attention(x, x, x)

    assert (
        len(
            uopc.explain(
                call_library_ops, make_normal(2, 32, 20, 20), make_normal(32, 32, 3, 3), target="triton"
            ).fallbacks
        )
        == 2
    )


def test_float32_matmul_follows_torch_precision_setting():
    a = make_normal(64, 64)
    assert '"ieee"' in generate_source(torch.mm, a, a.clone())
    torch.set_float32_matmul_precision("high")
    assert '"tf32"' in generate_source(torch.mm, a, a.clone())


@needs_triton
def test_deterministic_scatter_preserves_order(triton_interpreter):
    x, index, values = torch.zeros(3, 40), make_integers(3, 50), make_normal(50, 40) * 1e3
    torch.use_deterministic_algorithms(True)
    try:
        compiled = Compiled(lambda x, i, v: (x.index_add(0, i, v), x.index_put((i,), v)), TRITON)
        added, put = compiled(x, index, values)
        assert torch.equal(added, x.index_add(0, index, values))
        assert torch.equal(put, x.index_put((index,), values))
    finally:
        torch.use_deterministic_algorithms(False)
    scatters = [program for program in compiled.graphs[0].programs.values() if "device_assert" in program.source]
    assert [" in range(50):" in program.source for program in scatters] == [True, True]


@needs_triton
def test_out_of_bounds_index_raises(triton_interpreter):
    with pytest.raises(RuntimeError, match="index out of bounds"):
        Compiled(F.embedding, TRITON)(torch.tensor([1, 1 << 40]), make_normal(5, 8))


@needs_triton
def test_64_bit_indices_match_eager(triton_interpreter, monkeypatch):
    original_compile = InterpretedTarget.compile
    monkeypatch.setattr(
        InterpretedTarget, "compile", lambda self, p: original_compile(self, self.generalize_program(p, True, True))
    )
    function = lambda x, i: (x.t()[i].softmax(1), x.sum(0), x.flatten()[::3] + 1)  # noqa: E731
    check(function, make_normal(37, 20), make_integers(20, 9), dynamic=True, options=TRITON)


@needs_triton
def test_user_schedule_with_bound_tiles_uses_tensor_cores(triton_interpreter):
    @uk.define(out=lambda a, b: a.new_empty(a.shape[0], b.shape[1]), options=TRITON)
    def matmul(a, b, c):
        for i in uk.range(a.shape[0], "i"):
            for j in uk.range(b.shape[1], "j"):
                c[i, j] = uk.dot(a[i, k] * b[k, j] for k in uk.range(a.shape[1], "k"))

    def bind_tiles(schedule):
        schedule = schedule.tile(["i", "j", "k"], [16, 16, 16], ["row", "column", "depth"], "mask").rfactor("k")
        return schedule.bind("row", threads=128).bind("depth", threads=1).bind("column", threads=1).parallel("i", "j")

    kernel, a, b = matmul.scheduled(bind_tiles), make_normal(20, 40), make_normal(40, 24)
    assert "tl.dot(" in kernel.explain(a, b, target="triton").source
    torch.testing.assert_close(kernel(a, b), a @ b)


def test_schedule_that_needs_a_local_array_raises():
    i, r = ir.axis("i", 8), ir.axis("r", 8)
    (total,) = ir.reduce(monoids.SUM, [ir.load(ir.buffer("x", FLOAT32), r * 8 + i)], [r])
    target, kernel = TritonTarget("sm_90"), ir.sink([ir.store(ir.buffer("y", FLOAT32), i, total, [i])])
    with pytest.raises(IllegalSchedule, match="Triton has no arrays"):
        generate_program(kernel, "k", target, [Variant(Schedule.of(kernel, target.machine).reorder("r", "i"))])


@needs_triton
@pytest.mark.parametrize(
    ("name", "instructions"),
    [
        ("attention with a soft cap", ["wgmma.mma_async", "tanh.approx"]),
        ("wide with a ragged end", ["ld.global.v4", "mul.rn.f32"]),
        ("signed zeros", ["div.rn.f32"]),
        ("scatters of bools", ["atom.global", "__assertfail"]),
    ],
)
def test_ptx_contains_expected_instructions(name, instructions, monkeypatch):
    triton, compiled = toolchain.import_triton_module("triton"), []
    original_compile = triton.compile
    monkeypatch.setattr(triton, "compile", lambda *args: compiled.append(original_compile(*args)) or compiled[-1])
    monkeypatch.setattr(toolchain.cache, "get_or_build", lambda key, build: build())
    case = TRITON_CORPUS[name]
    listing = uopc.explain(case.function, *case.args, target="triton").kernels[-1].listing
    binary = listing.target.compile(listing.program)

    (launch,), (kernel,) = listing.program.launches, compiled
    ptx = kernel.asm["ptx"]
    assert marshal.loads(binary) == {launch.symbol: (kernel.asm["cubin"], kernel.metadata.shared)}
    assert [instruction for instruction in instructions if instruction not in ptx] == []
    # The launcher passes the same arguments as Triton's launcher.
    parameters = set(re.findall(rf"{launch.symbol}_param_\d+", ptx))
    assert len(parameters) == len(listing.program.parameters) + launch.null_argument_count
    assert (launch.threads, kernel.metadata.global_scratch_size) == (32 * kernel.metadata.num_warps, 0)


@needs_triton
def test_pipeline_stages_shrink_to_fit_shared_memory():
    text = generate_source(compute_unfused_attention, *make_qkv((), 64, 512, 128))
    ((_, unconstrained_bytes),), ((_, constrained_bytes),) = (
        marshal.loads(toolchain.compile_triton(text, 90, n << 10)).values() for n in (227, 99)
    )
    assert constrained_bytes <= 99 << 10 < unconstrained_bytes
    with pytest.raises(ToolchainError, match="bytes of shared memory"):
        toolchain.compile_triton(generate_source(torch.mm, *make_qkv((), 32, 32, 32)[:2]), 90, 0)
