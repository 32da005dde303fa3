import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from tests.fuzz.engines import GuardPages
from tests.fuzz.layouts import run_seed
from uopc import devices
from uopc.codegen.targets.cpu import CpuTarget
from uopc.codegen.toolchain.host import list_host_isas
from uopc.options import Options


@pytest.mark.parametrize("seed", range(60))
def test_a_random_layout_matches_eager(seed):
    run_seed(seed)


@pytest.mark.parametrize("isa", list_host_isas())
def test_a_narrowing_store_of_one_last_lane_writes_nothing_past_it(isa, monkeypatch):
    """Clang 22 miscompiled such a store into a store of the wide element."""
    narrow = (torch.bfloat16, torch.float16, torch.int16, torch.uint8, torch.int32, torch.bool)

    def compute_result(small, *wide):
        return [small * small - wide[0], *((x * 3 >> 1).to(dtype) for x in wide for dtype in narrow)]

    monkeypatch.setattr(devices, "get_device_target", lambda *_: CpuTarget(isa))
    pages = GuardPages(at_end=True)
    for length in (9, 17, 33):
        operands = torch.ones(1).bfloat16(), torch.arange(length, dtype=torch.int32), torch.arange(length)
        compiled = pages.compile_graph(make_fx(compute_result, tracing_mode="fake")(*operands), Options()).module
        torch.testing.assert_close(compiled(*map(pages.copy_tensor, operands)), compute_result(*operands))
