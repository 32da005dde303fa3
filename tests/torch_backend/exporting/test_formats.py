"""Every release loads the exports of each format version. Never regenerate a stored export: add a new one."""

import platform
from pathlib import Path

import pytest
import torch
from torch import nn

import uopc
from uopc.exporting.files.model import VERSION

pytestmark = pytest.mark.quick

STORED = Path(__file__).parent / "stored"


class Stored(nn.Module):
    """The module that `stored/1` was exported from, with 1 to 8 rows and a dynamic `shift`."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter((torch.arange(15.0) % 4 - 1).view(3, 5))
        self.register_buffer("total", torch.ones(5))

    def forward(self, pair, shift, *, scale):
        y = (pair[0] @ self.weight).relu() * scale + shift
        self.total += y.sum(0)
        return {"y": y, "rest": (self.total + pair[1], y.shape[0], None)}


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the stored libraries are for x86")
@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_a_stored_export_loads(version):
    run, model = uopc.load(STORED / str(version)), Stored()
    assert run.manifest["version"] == version
    for rows in 1, 3, 8:
        arguments = [torch.randn(rows, 3), torch.arange(5)], rows + 4
        torch.testing.assert_close(run(*arguments, scale=2.0), model(*arguments, scale=2.0))
    with pytest.raises(ValueError, match="out of its range"):
        run([torch.randn(9, 3), torch.arange(5)], 1, scale=2.0)
