"""A module whose training mode changes its result is an error that names `eval()`."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import uopc
from tests.torch_backend.exporting.support import FunctionModule, export_and_load
from uopc.exporting.capture import capture_program


def build_attention(dropout):
    return FunctionModule(
        lambda self, x: self.layer(x, x, x, need_weights=False), layer=nn.MultiheadAttention(4, 2, dropout)
    )


def build_partly_trained():
    module = nn.Sequential(nn.Linear(4, 4), nn.Dropout()).eval()
    module[1].train()
    return module


MODE_DEPENDENT_LAYERS = {
    "batch norm": lambda: nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(3)),
    "instance norm": lambda: nn.InstanceNorm1d(3, track_running_stats=True),
    "dropout": lambda: nn.Dropout1d(0.5),
    "recurrent dropout": lambda: nn.GRU(4, 4, 2, dropout=0.5),
    "attention dropout": lambda: build_attention(0.5),
    "rrelu": nn.RReLU,
    "submodule": build_partly_trained,
}
MODE_DEPENDENT_BRANCHES = {
    "operator": lambda self, x: x * 2 if self.training else x,
    "constant": lambda self, x: x * torch.tensor(2.0 if self.training else 1.0),
    "data-dependent": lambda self, x: -x if self.training and torch.rand(()) < 0.5 else x,
    "size one": lambda self, x: -x if self.training and x.shape[0] == 1 else x,
}


@pytest.mark.parametrize("name", MODE_DEPENDENT_LAYERS)
def test_mode_dependent_layers_are_rejected_and_unchanged(tmp_path, name):
    module, x = MODE_DEPENDENT_LAYERS[name](), torch.randn(2, 3, 4)
    state, modes = copy.deepcopy(module.state_dict()), [child.training for child in module.modules()]
    with pytest.raises(uopc.ExportError, match=r"training mode.*eval\(\)"):
        uopc.export(module, tmp_path, (x,))
    torch.testing.assert_close(module.state_dict(), state, rtol=0, atol=0)
    assert [child.training for child in module.modules()] == modes
    with pytest.raises(uopc.ExportError, match=r"training mode.*eval\(\)"):
        uopc.export(torch.export.export(module, (x,)), tmp_path)
    capture_program(torch.export.export(module.eval(), (x,)), None, None, None)


@pytest.mark.parametrize("name", MODE_DEPENDENT_BRANCHES)
def test_mode_dependent_python_branches_are_rejected(tmp_path, name):
    module, shapes = FunctionModule(MODE_DEPENDENT_BRANCHES[name]), (({0: Dim("rows", min=1, max=4)},),)
    with pytest.raises(uopc.ExportError, match=r"training mode.*eval\(\)"):
        export_and_load(module, tmp_path, torch.randn(2, 3), dynamic_shapes=shapes)


@pytest.mark.parametrize("layer", [nn.BatchNorm1d(3), nn.Dropout(), nn.Dropout1d()], ids=str)
def test_a_decomposed_program_in_training_mode_is_rejected(tmp_path, layer):
    program = torch.export.export(layer, (torch.randn(2, 3),)).run_decompositions()
    with pytest.raises(uopc.ExportError, match=r"training mode.*eval\(\)"):
        uopc.export(program, tmp_path)


def test_a_mode_independent_module_exports_in_training_mode(tmp_path):
    def forward(self, x):
        if self.training:
            x = F.dropout(x, 0.0)
            x.sum()
        return self.attention(self.layers(x) * torch.tensor(2.0))[0] + self.recurrent(x)[0]

    layers = nn.Sequential(nn.Dropout(0), nn.BatchNorm1d(3, track_running_stats=False), nn.InstanceNorm1d(3))
    module = FunctionModule(forward, layers=layers, attention=build_attention(0), recurrent=nn.RNN(4, 4))
    x = torch.randn(2, 3, 4)
    torch.testing.assert_close(export_and_load(module, tmp_path, x)(x), module(x))
    assert all(child.training for child in module.modules())
    capture_program(torch.export.export(module, (x,)), None, None, None)
