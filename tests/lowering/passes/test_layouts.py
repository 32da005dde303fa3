"""Layout assignment changes how intermediates are stored, and never the strides that Python observes."""

import pytest
import torch
import torch.nn.functional as F

from tests.codegen.targets.gpu.emulation import emulate_gpu
from tests.support import check
from uopc.codegen import ir
from uopc.lowering.passes import layouts


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_channels_last_library_result_is_observed_with_eager_strides(monkeypatch, memory_format):
    def run_convolutions(x, weight):
        hidden = F.conv2d(x, weight)
        strided = hidden.as_strided((5, 7), (3, 2)) + 1
        return hidden, F.conv2d(hidden, weight), torch.special.airy_ai(hidden), strided

    monkeypatch.setattr(layouts, "MIN_CHANNELS_LAST_WORK", 0)
    x, weight = torch.randn(2, 8, 12, 12).contiguous(memory_format=memory_format), torch.randn(8, 8, 3, 3) / 8
    with emulate_gpu("cuda:sm_90"):
        compiled = check(run_convolutions, x, weight, fallbacks=None)
    calls = [call for call in compiled.graphs[0].fallbacks if call.origin.operator == "aten.convolution.default"]
    assert [call.args[1].strides[1] for call in calls] == [ir.ONE] * 2
