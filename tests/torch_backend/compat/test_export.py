"""The behaviours of `torch.export` that `export.py` works around. See `tests/unpatched.py`."""

import torch
from torch.export import Dim, dynamic_shapes

from tests.unpatched import only_torch_2_11


def test_a_branch_on_a_size_above_one_leaves_no_guard():
    class Branch(torch.nn.Module):
        def forward(self, x):
            return x + 1 if x.shape[0] > 1 else x - 1

    program = torch.export.export(Branch(), (torch.zeros(3),), dynamic_shapes=({0: Dim("size", min=1)},))
    assert program.module()(torch.zeros(1)).item() == 1


@only_torch_2_11
def test_dynamic_shapes_are_not_normalized():
    assert not hasattr(dynamic_shapes, "_normalize_dynamic_shapes")
