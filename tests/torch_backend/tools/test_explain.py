"""`uopc.explain`: what a report says, and that making one changes nothing."""

import random
import re

import pytest
import torch
from torch import nn

import uopc
from uopc.codegen.ir import DType
from uopc.codegen.listing import Listing
from uopc.codegen.pipeline import generate_program
from uopc.codegen.schedule import Schedule, Variant
from uopc.codegen.toolchain import cc
from uopc.tools.report import limits, text


def compute_scaled_softmax(x):
    return (x * 2).softmax(-1)


def break_graph(x, weight):
    y = (x * weight).softmax(-1)
    torch._dynamo.graph_break()
    return torch.linalg.matrix_exp(y).exp().sum()


@pytest.mark.quick
def test_a_report_has_kernels_with_their_schedules_stages_and_sources():
    x = torch.randn(8, 67)
    report = uopc.explain(compute_scaled_softmax, x)
    (kernel,) = report.kernels
    assert (kernel.name, kernel.reads, kernel.writes) == ("uopc_softmax", ["f32[8, 67]"], ["f32[8, 67]"])
    assert [line.code for line in kernel.lines] == ["return (x * 2).softmax(-1)"] and not report.fallbacks
    assert "upcast('lane')" in kernel.schedule and list(kernel.stages) == ["fused", "scheduled", "loops", "mapped"]
    assert "exp(" in kernel.stages["loops"] and "exp(" not in kernel.stages["mapped"].replace("ldexp(", "")
    assert cc.compile_c(kernel.source, flags=kernel.listing.target.instructions.flags)
    assert "1 graph, 1 kernel, 0 ATen calls" in str(report) and kernel.source.rstrip() not in str(report)
    for shown in (report.details(), str(kernel)):
        assert kernel.source.rstrip() in shown and "upcast('lane')" in shown and "return (x * 2).softmax(-1)" in shown
    (graph,) = report.graphs
    assert isinstance(graph, torch.fx.GraphModule)
    torch.testing.assert_close(graph(x)[0], compute_scaled_softmax(x))


def test_graph_breaks_backward_graphs_and_aten_calls():
    report = uopc.explain(break_graph, torch.randn(9, 9), weight=torch.randn(9, requires_grad=True))
    assert [part.role for part in report.parts] == ["forward", "forward", "backward", "backward"]
    assert [part.graph_break is not None for part in report.parts] == [True, False, False, False]
    assert "torch._dynamo.graph_break()" in report.parts[0].graph_break
    call, total = report.parts[1].steps[:2]
    assert call.operator == "aten.linalg_matrix_exp.default" and total.after == [0]
    assert call.reason == "no lowering rule is registered for this operator"
    assert "aten.linalg_matrix_exp.default: no lowering rule" in str(report)


def test_the_overview_deduplicates_kernels_and_is_bounded(monkeypatch):
    def scan_input(x):
        for _ in range(3):
            x = x.cumsum(0).cumsum(1)
        torch._dynamo.graph_break()
        for width in range(2, 9):
            x = x[:, :-width].cumsum(0).cumsum(1)
        return x

    def parse_rows():
        return [
            (int(index), int(runs), name) for index, runs, name in re.findall(r"\[(\d+)\] +(\d+) x +(\w+)", str(report))
        ]

    report = uopc.explain(scan_input, torch.randn(9, 50), target="cuda:sm_90")
    assert [row[:2] for row in parse_rows()[:3]] == [(0, 3), (1, 3), (6, 1)]
    assert all(report.kernels[index].name == name for index, _, name in parse_rows())
    assert sum(runs for _, runs, _ in parse_rows()) == len(report.kernels) and "test_explain.py:" in str(report)
    distinct = len(parse_rows())
    monkeypatch.setattr(text, "MAX_KERNEL_ROWS", 7)
    assert len(parse_rows()) == 7 and f"... and {distinct - 7} more" in str(report)
    monkeypatch.setattr(text, "MAX_GRAPHS", 1)
    assert len(parse_rows()) == 2 and "... and 1 more graph" in str(report)
    assert all(f"Source of {kernel.name} in" in report.details() for kernel in report.kernels)


def test_a_report_explains_uncompiled_code():
    def read_strided(x):
        y = nn.functional.one_hot(x.t(), 5)
        return y * y.stride(0)

    lstm, x = nn.LSTM(8, 8), torch.randn(3, 2, 8)
    for function in (lstm, lambda x: lstm(x), lambda x: [lstm(x.sin()) for _ in range(2)]):
        report = uopc.explain(function, x)
        for shown in (str(report), report.details(), report._repr_html_()):
            assert "captured no graph" in shown and "allow_rnn=True" in shown
    report = uopc.explain(lambda x: lstm(x.sin()), x)
    assert "allow_rnn=True" in report.parts[0].graph_break and str(report).count("allow_rnn=True") == 1
    assert "calls stride()" in str(uopc.explain(read_strided, torch.randint(5, (3, 4))))
    with torch.compiler.set_stance("force_eager"):
        assert "set_stance('force_eager')" in str(uopc.explain(compute_scaled_softmax, x))
    with torch._dynamo.config.patch(disable=True):
        assert "turned off" in str(uopc.explain(compute_scaled_softmax, x))
    assert uopc.explain(compute_scaled_softmax, x).left_to_eager == []


def test_a_kernel_boundary_reports_its_reason():
    report = uopc.explain(lambda x: x.cumsum(0).cumsum(1), torch.randn(40, 50))
    first, second = report.kernels
    assert not first.boundaries and second.boundaries[0].startswith("not fused with cumsum: ")


@pytest.mark.quick
@pytest.mark.parametrize("target", ["cpu:avx2", "cpu:neon", "cuda:sm_90", "hip:gfx942", "triton"])
def test_code_for_another_machine(target):
    x = torch.randn(8, 67, requires_grad=True)
    report = uopc.explain(compute_scaled_softmax, x, target=target, dynamic=True)
    assert len(report.kernels) == 2 and all(f" for {target}" in kernel.source for kernel in report.kernels)
    assert report.kernels[0].reads == ["f32[n0, n1]"] or report.kernels[0].reads == ["f32[n1, n0]"]


def test_a_gpu_target_uses_the_library_for_large_matmuls():
    a = torch.randn(256, 256)
    report = uopc.explain(lambda a: (a @ a).relu(), a, target="cuda:sm_90")
    assert [call.operator for call in report.fallbacks] == ["aten.mm.default"]
    assert "__global__" in report.kernels[0].source and "thread" in report.kernels[0].stages["loops"]
    torch.testing.assert_close(report.graphs[0](a)[0], (a @ a).relu())


def test_the_stages_are_those_of_the_schedule_that_runs():
    listing = uopc.explain(compute_scaled_softmax, torch.randn(8, 67)).kernels[0].listing
    chosen = [Variant(Schedule.of(listing.sink).split("i0", 2, "chosen"))]
    assert "for chosen < 2" in str(
        Listing(listing.sink, listing.target, generate_program(listing.sink, "k", listing.target, chosen))
    )


def test_bad_arguments():
    x = torch.ones(3)
    with pytest.raises(ValueError, match="no target 'tpu'"):
        uopc.explain(compute_scaled_softmax, x, target="tpu")
    with pytest.raises(ValueError, match="no option 'fast'"):
        uopc.explain(compute_scaled_softmax, x, options={"fast": True})
    with pytest.raises(ValueError, match="cannot be measured"):
        uopc.explain(compute_scaled_softmax, x, target="cuda:sm_90", measure=True)
    with pytest.raises(TypeError, match="a function or a module"):
        uopc.explain(x)
    assert "captured no graph" in str(uopc.explain(lambda: 1))


def test_the_side_effects_of_a_training_step_are_reverted():
    model = nn.Sequential(nn.Linear(5, 5), nn.BatchNorm1d(5), nn.Dropout())
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9), []

    def run_step(x):
        scale = random.random()
        loss = model(x.mul_(scale)).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss)
        return loss

    leaf = torch.randn(4, 5, requires_grad=True)
    x = leaf.exp()
    pending = model[0](x).sum()  # Its backward needs the weight and x as they are now, and their graph.
    model[0].bias.grad = gradient = torch.ones(5)

    def get_state():
        return x, gradient, model.state_dict(), torch.get_rng_state(), random.getstate()[1]

    before = torch.utils._pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), get_state())
    report = uopc.explain(run_step, x)
    assert "backward" in [part.role for part in report.parts]
    torch.testing.assert_close(get_state(), before, rtol=0, atol=0)
    assert model[0].bias.grad is gradient and model[0].weight.grad is None and leaf.grad is None
    assert not losses and not optimizer.state
    pending.backward()


def test_existing_compiled_functions_are_unaffected():
    def compute_result(x):
        return x.sin() + 1

    graphs = []
    compiled = torch.compile(compute_result, backend=lambda graph, inputs: graphs.append(inputs) or graph)
    for size in range(2, 2 + torch._dynamo.config.recompile_limit + 1):
        assert uopc.explain(compute_result, torch.ones(size), target="cpu:neon").kernels[0].reads == [f"f32[{size}]"]
    compiled(torch.ones(3))
    assert len(graphs) == 1 and len(graphs[0]) == 1  # It has no symbolic size.
    assert len(uopc.explain(compiled, torch.ones(4)).kernels) == 1
    compiled(torch.ones(3))
    assert len(graphs) == 1
    assert len(uopc.explain(torch.compile(nn.GELU(), backend="eager"), torch.ones(4)).kernels) == 1


def test_measurement_compares_each_kernel_with_its_roofline(monkeypatch):
    def read_clock(call, calls, device):
        call()
        return 1e-3

    monkeypatch.setattr("uopc.tools.report.measure.measure_seconds_per_call", read_clock)
    monkeypatch.setattr(limits, "measure_bandwidth", lambda *_: 1e9)
    monkeypatch.setattr(limits, "measure_flops", lambda *_: 4e9)

    def compute_result(a, b):
        return torch.special.airy_ai(torch.special.airy_ai(a @ b) + 1) + 1

    report = uopc.explain(compute_result, torch.randn(100, 100), torch.randn(100, 100), measure=True)
    product, addition, _ = report.kernels
    assert (product.timing.unit, product.timing.share) == ("FLOP", pytest.approx(0.5))
    assert (addition.timing.unit, addition.timing.share) == ("B", pytest.approx(0.08))
    assert [times for _, times, _ in report.slowest()] == [2, 2, 1]
    assert "2.0 GFLOP/s, 50% of the limit" in str(report)


@pytest.mark.parametrize("dtype", [DType.FLOAT32, DType.BFLOAT16, DType.INT8])
def test_the_limits_count_the_work_that_they_run(monkeypatch, dtype):
    results = []
    monkeypatch.setattr(limits, "measure_seconds_per_call", lambda call, calls, device: results.append(call()) or 1.0)
    monkeypatch.setattr(limits, "ROUNDS", 3)
    operations = limits._measure_peak_flops(dtype, 2)
    assert operations == 2 * results[0].sum()  # Every operand is 1.


def test_kernels_appear_by_name_in_the_profiler():
    x = torch.randn(8, 67)
    compiled = torch.compile(compute_scaled_softmax, backend="uopc")
    compiled(x)
    with torch.profiler.profile() as profile:
        compiled(x)
    assert [event.name for event in profile.events() if "uopc" in event.name] == ["uopc_softmax"]
