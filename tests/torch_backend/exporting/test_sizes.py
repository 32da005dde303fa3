"""An export computes what its module does at every size that it accepts, 0 and 1 included."""

import copy
import itertools
import logging

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import uopc
from tests.torch_backend.exporting.support import FunctionModule, count_variants, export_and_load, save_and_load
from uopc.compat.export import set_size_oblivious


@pytest.fixture(autouse=True)
def disable_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def center_batch(_, x):
    return x - x.mean(0) if x.shape[0] > 1 else x


def assert_matches_eager(loaded, module, *args, **kwargs):
    torch.testing.assert_close(loaded(*args, **kwargs), module(*args, **kwargs), equal_nan=True)


@pytest.mark.parametrize("batch", [Dim("batch", min=1, max=8), Dim.DYNAMIC(min=1, max=8)], ids=["named", "dynamic"])
def test_size_one_takes_the_modules_branch(tmp_path, batch):
    module = FunctionModule(center_batch).eval()
    loaded = export_and_load(module, tmp_path, torch.randn(4, 3), dynamic_shapes=(({0: batch},),))
    for size in 1, 2, 8:
        assert_matches_eager(loaded, module, torch.randn(size, 3))
    for size in 0, 9:
        with pytest.raises(ValueError, match="from 1 to 8"):
            loaded(torch.randn(size, 3))


def test_branches_on_several_dimensions_and_on_the_element_count(tmp_path):
    def forward(_, x):
        if x.numel() == 0:
            return x.new_full((3,), 7), 0
        scale = 2 if x.shape[0] == 1 else 3 if x.numel() > 3 else 5
        return x.sum()[None] * scale, max(x.shape[1] - 1, 1)

    module, shapes = FunctionModule(forward).eval(), torch.export.ShapesCollection()
    example = torch.randn(4, 5)
    shapes[example] = Dim.AUTO(max=4), Dim.AUTO(max=5)
    loaded = export_and_load(module, tmp_path, example, dynamic_shapes=shapes)
    for shape in itertools.product(range(5), range(4)):
        assert_matches_eager(loaded, module, torch.randn(shape))


def test_derived_dimensions_keyword_arguments_and_dynamic_integers(tmp_path):
    class Accumulate(nn.Module):
        def forward(self, x, *, pairs, count):
            total = x.sum(0) + pairs.sum(0) * (2 if pairs.shape[0] > 2 else 3)
            return total + count if count > 1 else total - count

    rows, module = Dim("rows", min=1, max=4), Accumulate().eval()
    kwargs = {"pairs": torch.randn(6, 3), "count": 4}
    shapes = {"x": {0: rows}, "pairs": {0: 2 * rows}, "count": Dim.DYNAMIC(min=1)}
    loaded = export_and_load(module, tmp_path, torch.randn(3, 3), kwargs=kwargs, dynamic_shapes=shapes)
    for size, count in itertools.product((1, 2, 4), (1, 2, 9)):
        assert_matches_eager(loaded, module, torch.randn(size, 3), pairs=torch.randn(2 * size, 3), count=count)


def test_size_one_shares_the_main_trace_where_the_graph_is_the_same(tmp_path):
    def forward(self, x):
        is_causal = x.shape[1] > 1 and self.mask is None
        return x.tril() if is_causal else x * self.mask[: x.shape[1]]

    module = FunctionModule(forward, mask=torch.randn(4)).eval()
    shapes = (({0: Dim("batch", min=1, max=4), 1: Dim("length", min=1, max=4)},),)
    loaded = export_and_load(module, tmp_path, torch.randn(3, 4), dynamic_shapes=shapes)
    assert count_variants(tmp_path) == 3  # The size classes of 1, 4 and 16 rows.
    for shape in itertools.product((1, 4), repeat=2):
        assert_matches_eager(loaded, module, torch.randn(shape))


@pytest.mark.parametrize("is_same", [True, False])
def test_one_dynamic_size_is_captured_again_only_at_one(tmp_path, is_same):
    lengths = []

    def forward(_, x):
        length = x.shape[0]
        lengths.append(length)
        scale = torch.sym_max(length - 1, 1) if is_same or length > 1 else 0
        return x.t().reshape(-1, length) * scale

    module, shapes = FunctionModule(forward).eval(), (({0: Dim("length", min=1, max=4)},),)
    loaded = export_and_load(module, tmp_path, torch.randn(4, 3), dynamic_shapes=shapes)
    assert len(lengths) == (2 if is_same else 3)
    for size in 1, 3:
        assert_matches_eager(loaded, module, torch.randn(size, 3))


def test_state_that_only_size_one_writes_is_not_frozen(tmp_path):
    def forward(self, x):
        if x.shape[0] == 1:
            self.cache.add_(x[0])
            x.mul_(self.decay)
            return x * torch.tensor(3.0)
        return x * torch.tensor(2.0) + self.cache.exp()

    module = FunctionModule(forward, cache=torch.ones(3), decay=torch.tensor(0.5)).eval()
    reference = copy.deepcopy(module)
    loaded = export_and_load(module, tmp_path, torch.randn(2, 3), dynamic_shapes=(({0: Dim("rows", min=1, max=4)},),))
    assert module.cache.eq(1).all()
    for size in 2, 1, 4, 1, 2:
        actual_input = torch.randn(3, size).t()
        expected_input = actual_input.clone()
        torch.testing.assert_close((loaded(actual_input), actual_input), (reference(expected_input), expected_input))


def test_python_code_sees_the_rank_and_the_aliasing_of_size_one(tmp_path):
    def squeeze_batch(_, x):
        squeezed = x.squeeze(0)
        return squeezed.reshape(-1) * squeezed.ndim

    def write_through_reshape(_, x):
        y = x * 2
        y.t().reshape(-1).add_(1)
        return y

    for function in squeeze_batch, write_through_reshape:
        module, shapes = FunctionModule(function).eval(), (({0: Dim.AUTO(min=1, max=4)},),)
        loaded = export_and_load(module, tmp_path / function.__name__, torch.randn(4, 3), dynamic_shapes=shapes)
        for size in 1, 2:
            assert_matches_eager(loaded, module, torch.randn(size, 3))


@pytest.mark.parametrize(
    "function",
    [
        lambda _, x: x.squeeze(0),
        lambda _, x: x if x.shape[0] > 1 else x.double(),
        lambda _, x: (x, bool(x.shape[0] > 1)),
    ],
    ids=["rank", "dtype", "constant"],
)
def test_a_size_that_changes_the_results_type_is_rejected(tmp_path, function):
    module = FunctionModule(function).eval()
    loaded = export_and_load(module, tmp_path, torch.ones(4, 3), dynamic_shapes=(({0: Dim.AUTO(max=4)},),))
    assert_matches_eager(loaded, module, torch.ones(3, 3))
    with pytest.raises(ValueError, match=r"these sizes|from 2 to 4"):
        loaded(torch.ones(1, 3))


def test_a_position_table_accepts_length_one(tmp_path):
    module = FunctionModule(lambda self, x: x + self.positions[: x.shape[0]], positions=torch.randn(12, 3)).eval()
    loaded = export_and_load(module, tmp_path, torch.randn(4, 3), dynamic_shapes=(({0: Dim.AUTO},),))
    for length in 0, 1, 2, 12:
        assert_matches_eager(loaded, module, torch.randn(length, 3))
    with pytest.raises(ValueError, match="from 0 to 12"):
        loaded(torch.randn(13, 3))


@pytest.mark.parametrize("mode", ["mean", "max"])
def test_embedding_bag_accepts_no_indices(tmp_path, mode):
    module, offsets = nn.EmbeddingBag(9, 4, mode=mode).eval(), torch.zeros(2, dtype=torch.long)
    shapes = {0: Dim("indices", min=0, max=4)}, None
    loaded = export_and_load(module, tmp_path, torch.arange(3), offsets, dynamic_shapes=shapes)
    for count in 0, 1, 4:
        assert_matches_eager(loaded, module, torch.arange(count), offsets)
    with pytest.raises(IndexError):
        loaded(torch.arange(0), torch.tensor([0, 1]))


def test_sizes_that_the_module_rejects_log_nothing(tmp_path, capfd, monkeypatch):
    monkeypatch.setattr(logging.getLogger("torch._subclasses.fake_tensor"), "handlers", [logging.StreamHandler()])
    module, shapes = nn.MaxPool2d(2).eval(), ({2: Dim.AUTO, 3: Dim.AUTO},)
    loaded = export_and_load(module, tmp_path, torch.randn(1, 2, 8, 10), dynamic_shapes=shapes)
    assert not capfd.readouterr().err
    assert_matches_eager(loaded, module, torch.randn(1, 2, 6, 4))
    with pytest.raises(ValueError, match=r"input.shape\[2\]|from 2 to"):
        loaded(torch.randn(1, 2, 1, 4))


def test_one_example_tensor_for_two_arguments_does_not_merge_them(tmp_path):
    module, x = FunctionModule(lambda _, x, y: F.relu(x) - y).eval(), torch.randn(3)
    assert_matches_eager(export_and_load(module, tmp_path, x, x), module, torch.randn(3), torch.randn(3))
    with pytest.raises(uopc.ExportError, match="one tensor for the inputs"):
        uopc.export(torch.export.export(module, (x, x)), tmp_path)


def test_an_exported_program_defines_the_result_at_every_declared_size(tmp_path):
    shapes = (({0: Dim("batch", max=4)},),)
    program = torch.export.export(FunctionModule(center_batch), (torch.randn(4, 3),), dynamic_shapes=shapes)
    loaded = export_and_load(save_and_load(program), tmp_path)
    for size in 0, 1, 2, 4:
        assert_matches_eager(loaded, program.module(), torch.randn(size, 3))


def test_a_size_oblivious_exported_program_accepts_size_one(tmp_path):
    module = FunctionModule(lambda _, x: x - x.mean(0)).eval()
    with set_size_oblivious(True):
        program = torch.export.export(module, (torch.randn(1, 3),), dynamic_shapes=(({0: Dim("n", min=1, max=4)},),))
    loaded = export_and_load(save_and_load(program), tmp_path)
    for size in 1, 4:
        assert_matches_eager(loaded, module, torch.randn(size, 3))
