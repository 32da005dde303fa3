"""The corpus against eager: in Triton's interpreter, and on a GPU if there is one."""

import pytest
import torch

from tests.codegen.targets.gpu.test_corpus import move_to_device
from tests.codegen.targets.triton.corpus import TRITON_CORPUS
from tests.support import check

pytest.importorskip("triton")
GPU = pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))


@pytest.mark.parametrize("name", TRITON_CORPUS)
@pytest.mark.parametrize("device", ["cpu", GPU])
def test_against_eager(device, name, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", str(int(device == "cpu")))
    case, compiled = TRITON_CORPUS[name], None
    settings = {"backward": case.backward, "dynamic": bool(case.more_args), "options": {"renderer": "triton"}}
    for args in (case.args, *case.more_args):
        compiled = check(
            case.function, *(move_to_device(tensor, device) for tensor in args), compiled=compiled, **settings
        )
    assert len(compiled.graphs) == 1 + case.backward
    programs = [program for graph in compiled.graphs for program in graph.programs.values()]
    assert {program.language for program in programs} == {"triton"}
    assert [
        substring
        for substring in case.expected_substrings
        if not any(substring in program.source for program in programs)
    ] == []
