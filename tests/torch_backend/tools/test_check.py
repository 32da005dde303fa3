"""`uopc.check`: it accepts correct results, and locates bugs that are injected into the compiler."""

import runpy
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import uopc
from tests.torch_backend.exporting.support import export_and_load
from uopc.codegen.ir import Op
from uopc.codegen.render import c_family
from uopc.lowering.registry import RULES
from uopc.tools.checker.float64_shadow import Float64Shadow
from uopc.tools.checker.rounding import describe_difference

aten = torch.ops.aten


@pytest.fixture(autouse=True)
def seed_generator():
    torch.manual_seed(0)


@pytest.fixture
def bug_injector(monkeypatch, tmp_path):
    """Return `monkeypatch`, with a private cache so that miscompiled kernels do not reach other tests."""
    monkeypatch.setenv("UOPC_CACHE_DIR", str(tmp_path / "cache"))
    return monkeypatch


def apply_block(x, weight):
    hidden = x.exp().sum(0) * weight
    hidden = torch.special.airy_ai(hidden)
    gate = torch.tanh(hidden * 2)
    centred = gate - hidden
    return centred.relu() + 1


def expect_mismatch(tmp_path, function, *args, **settings):
    with pytest.raises(uopc.Mismatch) as raised:
        uopc.check(function, *args, script_directory=tmp_path, **settings)
    return raised.value


def test_training_step_matches_and_its_side_effects_are_undone():
    model = nn.Sequential(nn.Linear(9, 17), nn.BatchNorm1d(17), nn.Dropout(0.5), nn.GELU())
    x = torch.randn(6, 9, requires_grad=True)
    state, random_state = {key: value.clone() for key, value in model.state_dict().items()}, torch.get_rng_state()
    agreement = uopc.check(lambda x: model(x) * 2, x)
    assert agreement.graphs == 2 and agreement.kernels > 2
    assert agreement.tensors == 1 + 8 + 5  # The result; x, parameters and buffers; gradients.
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random_state) and x.grad is None


def test_rounding_error_is_measured_against_float64():
    x = 1e4 + torch.randn(4, 3000)

    def apply_layer_norm(x):
        return F.layer_norm(x, [3000])

    with pytest.raises(AssertionError):
        torch.testing.assert_close(torch.compile(apply_layer_norm, backend="uopc")(x), apply_layer_norm(x))
    assert "agrees with eager" in str(uopc.check(apply_layer_norm, x))


def test_float64_shadow_tracks_views_mutation_and_random_numbers():
    x = torch.randn(4, 5)
    wide, shadow = x.double(), Float64Shadow()
    with shadow:
        noise = torch.empty(4).normal_()
        x[:, 1].mul_(noise).exp_()
        result = (x.bfloat16() @ x.T.bfloat16()).float()
    wide[:, 1].mul_(noise).exp_()
    torch.testing.assert_close(shadow.get_shadow(result), wide @ wide.T, rtol=1e-14, atol=0)


def test_tolerance_rule_reports_errors_nans_dtypes_and_strides():
    exact, eager = torch.zeros(3, dtype=torch.float64), torch.tensor([0.01, 0.01, torch.inf])
    assert describe_difference(torch.tensor([-0.019, 0, torch.inf]), eager, lambda: exact) is None
    for actual, reason in (
        (torch.tensor([0.021, 0, torch.inf]), "off by 0.021"),
        (torch.tensor([torch.nan, 0, torch.inf]), "NaNs"),
        (torch.zeros(3), "infinities"),
        (eager.double(), "float64"),
        (eager.repeat_interleave(2)[::2], "strides"),
    ):
        assert reason in describe_difference(actual, eager, lambda: exact, strides=True)


def test_lowering_bug_is_located_and_reproduced(bug_injector, tmp_path, capsys):
    x, weight = torch.randn(5, 67), torch.randn(67) / 9
    with bug_injector.context() as patch:
        patch.setitem(RULES, aten.tanh.default, lambda context, x: context.tensor(lambda i: x[i].math("erf")))
        error = expect_mismatch(tmp_path, apply_block, x, weight)
        assert (error.operator, error.line.code) == ("aten.tanh.default", "gate = torch.tanh(hidden * 2)")
        assert error.kernel == "uopc_tanh_relu_add" and error.line.file == __file__
        assert "the bug is in lowering" in str(error) and f"python {error.script}" in str(error)
        assert error.script.read_text().count("torch.ops.") == 1
        with pytest.raises(uopc.Mismatch):
            runpy.run_path(str(error.script))
    bug_injector.setenv("UOPC_CACHE_DIR", str(tmp_path / "fixed"))
    runpy.run_path(str(error.script))
    assert "agrees with eager" in capsys.readouterr().out


def test_codegen_bug_is_distinguished_from_lowering_bug(bug_injector, tmp_path):
    def shift_and_clamp(x, y):
        scaled = torch.special.airy_ai(x).bfloat16() * 3
        return (scaled - y).relu()

    bug_injector.setitem(c_family.INFIX_OPERATORS, Op.SUB, "+")
    error = expect_mismatch(tmp_path, shift_and_clamp, torch.randn(5, 67), torch.randn(67).bfloat16(), dynamic=True)
    assert (error.kernel, error.operator) == ("uopc_mul_sub_relu", "aten.sub.Tensor")
    assert "return (scaled - y).relu()" in str(error) and "the bug is in code generation" in str(error)


def test_gradient_mismatch_is_located_in_the_backward_graph(bug_injector, tmp_path):
    bug_injector.setitem(
        RULES, aten.sigmoid_backward.default, lambda context, g, y: context.tensor(lambda i: g[i] * y[i])
    )
    error = expect_mismatch(tmp_path, nn.Sequential(nn.LayerNorm(20), nn.Sigmoid()), torch.randn(3, 20))
    assert "the gradient of self.0.weight" in str(error) and "graph 2 (backward)" in str(error)
    assert error.operator == "aten.sigmoid_backward.default"


def test_input_mutation_mismatch_is_detected(bug_injector, tmp_path):
    def update_state(state):
        state.tanh_()

    bug_injector.setitem(RULES, aten.tanh.default, lambda context, x: context.tensor(lambda i: x[i] + 1))
    state = torch.ones(9)
    assert "state after the call" in str(expect_mismatch(tmp_path, update_state, state))
    assert torch.equal(state, torch.ones(9))


def test_mismatch_outside_all_kernels_names_no_kernel(tmp_path):
    error = expect_mismatch(tmp_path, lambda x: x + torch.compiler.is_compiling(), torch.ones(3))
    assert error.kernel is None and "Each kernel agrees" in str(error)


def test_a_call_without_a_graph_is_an_error():
    x = torch.ones(2, 3)
    with pytest.raises(ValueError, match=r"(?s)captured no graph.*allow_rnn"):
        uopc.check(nn.LSTM(3, 3), x)
    with pytest.raises(ValueError, match="captured no graph"):
        uopc.check(lambda x: x.ndim, x)


def test_a_graph_without_kernels_is_not_reported_as_agreement():
    assert str(uopc.check(lambda x: torch.special.airy_ai(x), torch.ones(3))).startswith("uopc generated no kernel")


def test_a_loaded_export_is_rejected(tmp_path):
    x = torch.ones(3)
    loaded = export_and_load(nn.ReLU().eval(), tmp_path, x)
    for tool in uopc.check, uopc.explain:
        with pytest.raises(TypeError, match="already compiled"):
            tool(loaded, x)


@pytest.mark.parametrize("wrap", [lambda y: SimpleNamespace(values=[y]), lambda y: y.numpy()], ids=["object", "array"])
def test_results_outside_pytrees_are_compared(tmp_path, wrap):
    uopc.check(lambda x: wrap(x + 1), torch.ones(3))
    expect_mismatch(tmp_path, lambda x: wrap(x + torch.compiler.is_compiling()), torch.ones(3))
