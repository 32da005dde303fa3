"""Exported programs compute eager's results."""

import collections
import copy
import json

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn
from torch.export import Dim

import uopc
from benchmarks.exported.standalone import run_from_c
from benchmarks.quantisation import quantise_model
from tests.support import assert_same
from tests.torch_backend.exporting.support import FunctionModule, export_and_load
from uopc.codegen.toolchain.host import get_host_isa, list_host_isas
from uopc.exporting import kernels

Pair = collections.namedtuple("Pair", ["first", "second"])


@pytest.fixture(autouse=True)
def disable_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def test_a_transformer_accepts_every_batch_and_length(tmp_path):
    import transformers

    sizes = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 48, "max_position_embeddings": 80}
    model = transformers.BertModel(transformers.BertConfig(vocab_size=50, num_hidden_layers=1, **sizes)).eval()
    dims = {0: Dim("batch", min=1), 1: Dim("length", min=8, max=80)}
    run = export_and_load(
        model, tmp_path, torch.ones(2, 9).long(), torch.ones(2, 9).long(), dynamic_shapes=(dims, dims)
    )
    for shape in (1, 8), (2, 8), (1, 67), (5, 80):
        ids, mask = torch.randint(50, shape), torch.ones(shape).long()
        mask[-1, 5:] = 0
        actual, expected = run(ids, attention_mask=mask), model(ids, mask)
        assert type(actual) is type(expected)
        torch.testing.assert_close(dict(actual), dict(expected))


@pytest.mark.quick
def test_arguments_and_results_keep_their_structure(tmp_path):
    class Nested(nn.Module):
        def forward(self, pair, table, count, *, scale, mode):
            x, y = pair
            rows = x.shape[0]
            return {"x": [x, x], 3: Pair(table["z"] * scale + count, None), "n": (rows + 1, rows / 2, mode), "y": y.t()}

    def build_arguments(rows, count):
        return [torch.randn(rows, 3), torch.randn(2, 3).bfloat16()], {"z": torch.arange(4)}, count

    constants = {"scale": 0.5, "mode": "fast"}
    shapes = [{0: Dim.DYNAMIC}, None], {"z": None}, Dim.DYNAMIC, None, None
    run = export_and_load(Nested(), tmp_path, *build_arguments(4, 3), kwargs=constants, dynamic_shapes=shapes)
    inputs = build_arguments(7, 11)
    actual, expected = run(*inputs, mode="fast", scale=0.5), Nested()(*inputs, **constants)
    assert actual.pop("n") == expected.pop("n") and actual[3]._fields == Pair._fields
    torch.testing.assert_close(actual, expected)
    assert len({actual["x"][0].data_ptr(), actual["x"][1].data_ptr(), inputs[0][0].data_ptr()}) == 3
    for invalid_call, message in (
        (lambda: run(*inputs, scale=2.0, mode="fast"), "'scale' was exported as the constant 0.5"),
        (lambda: run(*inputs, scale=0.5), "the model takes"),
        (lambda: run(inputs[0][:1], *inputs[1:], **constants), "'pair' must be a list"),
        (lambda: run(*inputs[:2], 1.5, **constants), "'count' must be an integer"),
        (lambda: run(*inputs[:2], -1, **constants), "'count' is -1, out of its range"),
    ):
        with pytest.raises(ValueError, match=message):
            invalid_call()


def test_sizes_excluded_by_the_main_trace_match_eager(tmp_path):
    def forward(_, x, y):
        return x[:2] * 2, x.sum(0) / (x.shape[0] + 1) ** 0.5, torch.cat([x, y])[1::2], x[:, None].squeeze(1) + 1

    rows = Dim("rows", max=40)
    module = FunctionModule(forward)
    shapes = (({0: rows}, {0: 2 * rows}),)
    run = export_and_load(module, tmp_path, torch.randn(5, 3), torch.randn(10, 3), dynamic_shapes=shapes)
    for count in 0, 1, 2, 3, 17, 40:
        inputs = torch.randn(count, 3), torch.randn(2 * count, 3)
        torch.testing.assert_close(run(*inputs), module(*inputs))
    with pytest.raises(ValueError, match=r"dimension 0 has the size 8, and must be 2\*args_0.shape\[0\], such as 6"):
        run(torch.randn(3, 3), torch.randn(8, 3))


def test_the_single_row_size_class_ignores_the_cache_length(tmp_path):
    module = FunctionModule(lambda self, x, past: self.layer(x) + past.sum(0), layer=nn.Linear(8, 8))
    shapes = (({0: Dim("tokens", min=1, max=4)}, {0: Dim("past", min=1)}),)
    run = export_and_load(module, tmp_path, torch.randn(2, 8), torch.randn(5, 8), dynamic_shapes=shapes)
    for tokens, past in (1, 1), (1, 900), (4, 67):
        inputs = torch.randn(tokens, 8), torch.randn(past, 8)
        torch.testing.assert_close(run(*inputs), module(*inputs))
    assert "(s[1] >= 1LL) && (s[0] <= 1LL)) {" in (tmp_path / "source/program.h").read_text()


def test_a_shape_guard_is_checked_at_each_call(tmp_path):
    module = FunctionModule(lambda _, x: x * 2 if x.shape[0] % 2 == 0 else x * 3)
    run = export_and_load(module, tmp_path, torch.ones(6), dynamic_shapes=(({0: Dim.AUTO},),))
    assert run(torch.ones(100)).eq(2).all()
    with pytest.raises(ValueError, match=r"not exported for these sizes: it needs .*args_0.shape\[0\]"):
        run(torch.ones(7))


def test_a_size_of_one_that_changes_the_output_rank_is_rejected(tmp_path):
    run = export_and_load(
        FunctionModule(lambda _, x: x.squeeze(0).sum(0)), tmp_path, torch.ones(4, 3), dynamic_shapes=(({0: Dim.AUTO},),)
    )
    assert run(torch.ones(9, 3)).tolist() == [9, 9, 9]
    with pytest.raises(ValueError, match="not exported for these sizes"):
        run(torch.ones(1, 3))


@pytest.mark.parametrize("is_functional", [False, True])
def test_state_and_inputs_are_mutated_in_place(tmp_path, is_functional):
    class Step(FunctionModule):
        def forward(self, x, index, total):
            self.cache.index_copy_(0, index, x)
            self.steps += 1
            total += x.sum(0)
            return self.cache.sum(0) * self.steps

    module = Step(None, cache=torch.zeros(4096, 67), steps=torch.tensor(5))
    reference = copy.deepcopy(module)
    program = torch.export.export(module, (torch.randn(2, 67), torch.arange(2), torch.zeros(67)))
    output_directory = uopc.export(
        program.run_decompositions() if is_functional else program, tmp_path, instruction_sets=get_host_isa()
    )
    assert module.steps == 5 and (output_directory / "weights.safetensors").stat().st_size < 10_000
    run, other = uopc.load(output_directory), uopc.load(output_directory)
    actual_total, expected_total = torch.zeros(67, 2)[:, 0], torch.zeros(67)
    calls = [(torch.randn(2, 67), torch.tensor(index)) for index in ([0, 1], [4095, 1], [7, 8])]
    expected = [reference(*call, expected_total) for call in calls]
    for call, result in zip(calls, expected, strict=True):
        with pytest.raises(
            IndexError, match=r"index out of range in aten.index_\w+.default at .*test_programs.py:\d+: self"
        ):
            run(call[0], torch.tensor([3, 4096]), actual_total)
        torch.testing.assert_close(run(*call, actual_total), result)
    torch.testing.assert_close(actual_total, expected_total)
    run.reset()
    for fresh in run, other:
        torch.testing.assert_close(fresh(*calls[0], torch.zeros(67)), expected[0])
    with pytest.raises(ValueError, match="overlap"):
        run(*calls[0], calls[0][0][1])


def test_packed_weights_are_shared_by_all_instruction_sets(tmp_path, monkeypatch):
    layers = nn.Conv2d(8, 96, 1), nn.BatchNorm2d(96), nn.ReLU(), nn.Conv2d(96, 200, 1), nn.AdaptiveAvgPool2d(1)
    model, x = nn.Sequential(*layers).eval(), torch.randn(2, 8, 9, 9).contiguous(memory_format=torch.channels_last)
    layers[1].running_var.uniform_(0.5, 2)
    output_directory = uopc.export(model, tmp_path, (x,))
    large = [
        name
        for name, tensor in load_file(output_directory / "weights.safetensors").items()
        if tensor.nbytes >= 96 * 200 * 4
    ]
    assert large == ["packed.3.weight"]
    assert set(json.loads((output_directory / "manifest.json").read_text())["instruction_sets"]) >= set(
        list_host_isas()
    )
    for isa in list_host_isas():
        monkeypatch.setenv("UOPC_ISA", isa)
        run = uopc.load(output_directory)
        assert run.instruction_set == isa
        torch.testing.assert_close(run(x), model(x))


def test_an_interrupted_export_generates_only_the_remaining_kernels(tmp_path, monkeypatch):
    monkeypatch.setenv("UOPC_CACHE_DIR", str(tmp_path / "cache"))
    model, x = nn.Sequential(nn.Linear(16, 40), nn.Softmax(0), nn.Linear(40, 8)).eval(), torch.randn(5, 16)
    generate_program, generated = kernels.generate_program, []

    def interrupt_second_call(kernel, *args):
        generated.append(kernel)
        if len(generated) == 2:
            raise KeyboardInterrupt
        return generate_program(kernel, *args)

    monkeypatch.setattr(kernels, "generate_program", interrupt_second_call)
    with pytest.raises(KeyboardInterrupt):
        export_and_load(model, tmp_path / "model", x)
    torch.testing.assert_close(export_and_load(model, tmp_path / "model", x)(x), model(x))
    assert generated.count(generated[0]) == 1

    generated.clear()
    model[0].weight.neg_()
    torch.testing.assert_close(export_and_load(model, tmp_path / "model", x)(x), model(x))
    assert not generated


@pytest.mark.parametrize("width", ["int8", "int4"])
def test_quantised_weights_are_stored_quantised(tmp_path, width):
    model, x = quantise_model(nn.Sequential(nn.Linear(512, 512)), width), torch.randn(1, 512)
    torch.testing.assert_close(export_and_load(model, tmp_path, x)(x), model(x))
    sizes = {tensor.nbytes for tensor in load_file(tmp_path / "weights.safetensors").values()}
    assert max(sizes) == 512 * 512 and (512 * 512 // 2 in sizes) == (width == "int4")


def test_tied_and_strided_weights_and_recurrent_layers(tmp_path):
    def forward(self, ids):
        states, _ = self.lstm(self.table(ids))
        return self.head(states) + self.bias, F.linear(states, self.columns)

    table, head = nn.Embedding(30, 8), nn.Linear(8, 30)
    head.weight = table.weight
    attributes = {"bias": torch.randn(1).expand(30), "columns": torch.randn(8, 20)[:, 3::2].t(), "lstm": nn.LSTM(8, 8)}
    module, ids = FunctionModule(forward, table=table, head=head, **attributes), torch.randint(30, (2, 2))
    assert_same(export_and_load(module, tmp_path, ids)(ids), module(ids))


def test_topk_and_sort_take_the_lowest_index_among_ties(tmp_path):
    module, x = FunctionModule(lambda _, x: (*x.topk(5), *x[:, :40].sort())), torch.randn(3, 1000)
    run = export_and_load(module, tmp_path, x)
    torch.testing.assert_close(run(x), module(x))
    for tied in x.round(), (x / 100).round(), x.round().sqrt(), torch.full_like(x, -torch.inf):  # With -0.0 and NaN.
        _, top_indices, _, sort_indices = run(tied)
        assert torch.equal(top_indices, tied.sort(descending=True, stable=True).indices[:, :5])
        assert torch.equal(sort_indices, tied[:, :40].sort(stable=True).indices)


def test_a_cross_compiled_arm_library_dispatches_on_cpu_features(tmp_path):
    model, x = quantise_model(nn.Sequential(nn.Linear(256, 80), nn.GELU()), "dynamic int8"), torch.randn(24, 256)
    model.append(nn.Linear(80, 300))
    output_directory = uopc.export(model, tmp_path, (x,), instruction_sets=["neon", "neondot"])
    for processor in "cortex-a53", "max":  # The first has no dot product.
        torch.testing.assert_close(run_from_c(output_directory, [(x,)], emulated=processor)[0], [model(x)])


def test_unsupported_operators_are_listed_with_their_source_lines(tmp_path):
    class UnsupportedOperators(nn.Module):
        def forward(self, x):
            noisy = x + torch.rand_like(x)
            inverse = torch.linalg.inv(noisy)
            return inverse[inverse > 0]

    with pytest.raises(uopc.ExportError) as raised:
        uopc.export(UnsupportedOperators(), tmp_path / "new" / "export", (torch.eye(3),))
    lines = [line for line in str(raised.value).splitlines() if __file__ in line]
    for operator, code in ("rand_like", "noisy = x +"), ("linalg_inv", "inverse = torch"), ("index", "return inverse"):
        assert any(f"aten.{operator}" in line and code in line for line in lines), raised.value
    assert list(tmp_path.iterdir()) == []
