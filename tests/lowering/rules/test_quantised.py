"""Models quantised by torchao, ATen's quantised matmuls, and torch's bfloat16 precision settings."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchao import quantization as ao

from tests.emulated_targets import create_cpu_target
from tests.fuzz.quantised import run_seed
from tests.support import Compiled, assert_same, check
from uopc import devices
from uopc.codegen.ir import get_size_hint
from uopc.codegen.targets.cpu import CpuTarget
from uopc.codegen.toolchain.host import get_host_isa
from uopc.lowering.memory import compute_storage_bytes
from uopc.tools.checker.float64_shadow import Float64Shadow

WIDTH, HIDDEN = 256, 1024
CONFIGS = {
    "int8": lambda: ao.Int8WeightOnlyConfig(),
    "grouped int8": lambda: ao.Int8WeightOnlyConfig(granularity=ao.PerGroup(64)),
    "dynamic int8": lambda: ao.Int8DynamicActivationInt8WeightConfig(),
    "int4": lambda: ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32)),
    "asymmetric int4": lambda: ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32), ao.MappingType.ASYMMETRIC),
}


@pytest.fixture(autouse=True)
def disable_grad():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def quantise_model(model, config, module_types=(nn.Linear, nn.Embedding)):
    ao.quantize_(model, config, lambda module, _: isinstance(module, module_types))
    return model


def assert_matches_eager(compiled, model, *inputs):
    def compute_exact():
        with Float64Shadow() as shadow:
            return shadow.get_shadow(model(*inputs))

    assert_same(compiled(model, *inputs), model(*inputs), compute_exact)
    assert compiled.fallbacks == []


def call_model(model, *inputs):
    return model(*inputs)


def format_schedules(compiled):
    return "\n".join(program.schedule for graph in compiled.graphs for program in graph.programs.values())


def get_max_output_bytes(compiled):
    return max(
        get_size_hint(compute_storage_bytes(storage)) for kernel in compiled.kernels for storage in kernel.written
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", CONFIGS)
def test_dequantised_weights_are_not_materialized(name, dtype):
    layers = nn.Embedding(1000, WIDTH), nn.Linear(WIDTH, HIDDEN)
    model = quantise_model(
        nn.Sequential(*layers).to(dtype), CONFIGS[name](), (nn.Linear,) + (nn.Embedding,) * ("dyn" not in name)
    )
    compiled = Compiled(call_model, dynamic=False)
    for rows in (1, 3, 37):
        assert_matches_eager(compiled, model, torch.randint(1000, (rows,)))
    assert get_max_output_bytes(compiled) < WIDTH * HIDDEN


def test_one_trace_handles_any_row_count():
    model = quantise_model(nn.Linear(WIDTH, HIDDEN).bfloat16(), CONFIGS["int4"]())
    compiled = Compiled(call_model, dynamic=True)
    for rows in (5, 2, 70):
        assert_matches_eager(compiled, model, torch.randn(rows, WIDTH).bfloat16())
    assert compiled.traces == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_freezing_packs_only_the_weights_that_fit_in_four_bits(dtype):
    """Both models have the same graph, and differ only in their weight values."""
    int4_model = quantise_model(nn.Linear(WIDTH, HIDDEN).to(dtype), CONFIGS["asymmetric int4"]())
    int8_model = copy.deepcopy(int4_model)
    int8_model.weight.qdata[5, 7] = 8
    compiled, x = Compiled(call_model, {"freezing": True}), torch.randn(1, WIDTH).to(dtype)
    for model in (int4_model, int8_model, int4_model):
        assert_matches_eager(compiled, model, x)
    (packed,), (unpacked,) = (graph.programs.values() for graph in compiled.graphs)
    assert compiled.traces == 1 and "pack_nibbles" in packed.schedule and not unpacked.frozen
    frozen_bytes = sum(get_size_hint(packed.temporaries[buffer]) * buffer.dtype.itemsize for buffer in packed.frozen)
    assert frozen_bytes < 0.7 * WIDTH * HIDDEN


@pytest.mark.parametrize("options", [None, {"freezing": True}], ids=["default", "freezing"])
def test_non_finite_values_propagate_as_in_eager(options):
    model = quantise_model(nn.Linear(WIDTH, HIDDEN).bfloat16(), CONFIGS["asymmetric int4"]())
    model.weight.scale[3, 1], model.weight.scale[4, 2] = math.inf, math.nan
    compiled = Compiled(call_model, options)
    for special in (1.0, math.inf, 1e37):
        x = torch.randn(1, WIDTH).bfloat16()
        x[0, 200] = special
        assert_matches_eager(compiled, model, x)
    assert "factor_out(True)" in format_schedules(compiled)


@pytest.mark.quick
def test_a_zero_point_does_not_cancel_in_float32():
    q, x = (128 + torch.randn(HIDDEN, HIDDEN) * 2).to(torch.uint8), torch.rand(1, HIDDEN) * 100
    compiled = check(lambda x, q, s: F.linear(x, (q.to(x.dtype) - 128) * s), x, q, torch.rand(HIDDEN, 1), kernels=1)
    assert "factor_out(False)" in format_schedules(compiled)


def test_a_gradient_passes_through_quantised_weights():
    def apply_linear_with_adapter(x, q, scale, adapter):
        return F.linear(x, (q.unflatten(1, (-1, 32)) * scale).flatten(1)) + x @ adapter

    q, adapter = torch.randint(-8, 8, (96, 128), dtype=torch.int8), torch.randn(128, 96, requires_grad=True)
    with torch.enable_grad():
        check(
            apply_linear_with_adapter,
            torch.randn(20, 128, requires_grad=True),
            q,
            torch.rand(96, 4, 1),
            adapter,
            backward=True,
        )


def test_attention_over_a_quantised_cache():
    def compute_attention(query, key, value, scale):
        key, value = ((x.unflatten(-1, (2, -1)) * scale).flatten(-2) for x in (key, value))
        return F.scaled_dot_product_attention(query, key, value), (query @ key.mT).softmax(-1) @ value

    key, value = torch.randint(-9, 9, (2, 1, 3, 300, 64), dtype=torch.int8)
    for queries in (1, 40):
        check(compute_attention, torch.randn(1, 3, queries, 64), key, value, torch.rand(1, 3, 300, 2, 1) / 9)


@pytest.mark.quick
def test_integer_products_are_exact_at_the_extremes():
    a, b = torch.full((40, 4099), -128, dtype=torch.int8), torch.full((4099, 50), -128, dtype=torch.int8)
    b[:, ::2] = 127
    check(lambda a, b: (torch._int_mm(a, b), torch._int_mm(a[:1], b), torch._int_mm(b.T, b)), a, b)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("rows", [1, 37])
def test_aten_packed_weights(rows, dtype):
    x, scales = torch.randn(rows, WIDTH).to(dtype), torch.rand(WIDTH // 64, 192, 2).to(dtype)
    int8_weights, int4_weights = (
        torch.randint(-128, 128, (192, WIDTH), dtype=torch.int8),
        torch.randint(16, (192, WIDTH)).int(),
    )
    packed, row_scales = torch._convert_weight_to_int4pack_for_cpu(int4_weights, 1), scales[0, :, 0].clone()

    def compute_products(x):
        return torch._weight_int8pack_mm(x, int8_weights, row_scales), torch._weight_int4pack_mm_for_cpu(
            x, packed, 64, scales
        )

    def compute_exact():
        scale, offset = scales.double().repeat_interleave(64, 0).unbind(-1)
        return x.double() @ int8_weights.double().T * row_scales.double(), x.double() @ (
            (int4_weights.T - 8) * scale + offset
        )

    compiled = Compiled(compute_products)
    assert_same(compiled(x), compute_products(x), compute_exact)
    assert compiled.fallbacks == [] or torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512")


def test_an_unsupported_int4_packing_falls_back_to_aten():
    packed = torch._convert_weight_to_int4pack_for_cpu(torch.randint(16, (48, 64)).int(), 1)
    operands = torch.randn(2, 64), packed, 32, torch.rand(2, 48, 2)
    check(torch._weight_int4pack_mm_for_cpu, *operands, fallbacks=["aten._weight_int4pack_mm_for_cpu.default"])


def test_only_large_matmuls_fall_back_with_a_matrix_unit(monkeypatch):
    monkeypatch.setattr(devices, "get_device_target", lambda *_: CpuTarget(get_host_isa(), 2, has_matrix_unit=True))
    weight, q = torch.randn(300, 200).bfloat16(), torch.ones(200, 300, dtype=torch.int8)
    for rows, fallbacks in ((2, []), (100, ["aten._int_mm.default", "aten.mm.default"])):
        x = torch.randn(rows, 200).bfloat16()
        check(lambda x, w, q: (x @ w.T, torch._int_mm(x.to(q.dtype), q)), x, weight, q, fallbacks=fallbacks)


@pytest.mark.parametrize("seed", range(40))
def test_random_quantised_products(seed):
    run_seed(seed)


@pytest.fixture
def with_bfloat16_dot(monkeypatch):
    monkeypatch.setattr(devices, "get_device_target", lambda *_: create_cpu_target("avx512bf16"))
    settings = torch.backends.mkldnn.matmul, torch.backends.mkldnn.conv, torch.backends.cuda.matmul
    before = [setting.fp32_precision for setting in settings]
    yield
    torch.set_float32_matmul_precision("highest")
    for setting, value in zip(settings, before, strict=True):
        setting.fp32_precision = value


def test_matmul_convolution_and_attention_use_the_bfloat16_dot_instruction(with_bfloat16_dot):
    def make_leaf(*shape):
        return torch.randn(shape).bfloat16().requires_grad_()

    with torch.enable_grad():
        trained = check(torch.mm, make_leaf(70, 130), make_leaf(130, 90), backward=True)
    others = (
        check(F.conv2d, make_leaf(1, 40, 30, 30), make_leaf(64, 40, 2, 2)),
        check(F.scaled_dot_product_attention, *make_leaf(3, 1, 2, 50, 32)),
    )
    programs = [
        program for compiled in (trained, *others) for graph in compiled.graphs for program in graph.programs.values()
    ]
    assert len(programs) == 5 and all("tensorize('dot2')" in program.schedule for program in programs)


def test_float32_rounds_to_bfloat16_only_while_torch_settings_allow(with_bfloat16_dot):
    operands = torch.randn(70, 130), torch.randn(130, 90), torch.randn(1, 40, 30, 30), torch.randn(64, 40, 2, 2)

    def compute_result(a, b, x, w):
        return a @ b, F.conv2d(x, w)

    exact, rounded = compute_result(*operands), compute_result(*(x.bfloat16().float() for x in operands))
    torch.set_float32_matmul_precision("medium")
    torch.backends.mkldnn.conv.fp32_precision = "bf16"
    compiled = Compiled(compute_result)
    torch.testing.assert_close(compiled(*operands), rounded, rtol=1e-4, atol=1e-4)
    assert format_schedules(compiled).count("tensorize('dot2')") == 2
    torch.backends.mkldnn.conv.fp32_precision = "ieee"  # Dynamo guards neither of these changes.
    torch.testing.assert_close(compiled(*operands), (rounded[0], exact[1]), rtol=1e-4, atol=1e-4)
    torch.set_float32_matmul_precision("high")
    torch.testing.assert_close(compiled(*operands), exact, rtol=1e-4, atol=1e-4)
