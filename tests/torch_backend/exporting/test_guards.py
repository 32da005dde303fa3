"""A library enforces its program's guards, however the program was made."""

import collections
import dataclasses
import runpy

import pytest
import torch
from torch import nn
from torch.export import Dim

import uopc
from tests.torch_backend.exporting.support import FunctionModule, export_and_load, save_and_load
from uopc.compat.export import get_guard_sources
from uopc.exporting.guards import Guard
from uopc.exporting.program import CapturedProgram

Pair = collections.namedtuple("Pair", ["first", "second"])


@dataclasses.dataclass
class Batch:
    values: torch.Tensor


torch.export.register_dataclass(Batch, serialized_type_name="tests.torch_backend.exporting.test_guards.Batch")


def branch_on_parity(_, x):
    return x + 1 if x.shape[0] % 2 == 0 else x - 1


def export_parity_program(**settings):
    module, shapes = FunctionModule(branch_on_parity), (({0: Dim.AUTO(max=8)},),)
    return torch.export.export(module, (torch.ones(6),), dynamic_shapes=shapes, **settings)


def assert_rejects_odd_sizes(loaded):
    assert loaded(torch.ones(8)).eq(2).all()
    with pytest.raises(ValueError, match=r"these sizes.*args_0.shape\[0\]"):
        loaded(torch.ones(5))


def test_guards_hold_where_torch_omits_its_guard_function(tmp_path):
    script = tmp_path / "torchao_executorch.py"
    script.write_text("loaded = export_and_load(program, output_directory)")
    variables = {"export_and_load": export_and_load, "program": export_parity_program(), "output_directory": tmp_path}
    assert_rejects_odd_sizes(runpy.run_path(str(script), variables)["loaded"])


def test_guards_hold_in_a_saved_program_without_example_inputs(tmp_path):
    program = export_parity_program()
    program.example_inputs = None
    assert_rejects_odd_sizes(export_and_load(save_and_load(program), tmp_path))


@pytest.mark.skipif(torch.__version__ < "2.16", reason="torch 2.11 cannot match dynamic_shapes with **kwargs")
@pytest.mark.parametrize("strict", [False, True])
def test_guards_resolve_every_kind_of_argument(strict):
    class Nested(nn.Module):
        def forward(self, pair, *rest, batch, **extra):
            tensors = pair.second, rest[0][-1], batch.values, extra["table"][-2]
            return [x + 1 if x.shape[0] % 2 == 0 else x - 1 for x in tensors]

    tensors = [torch.ones(size) for size in (3, 4, 6, 8, 10)]
    shapes = torch.export.ShapesCollection()
    for tensor in tensors[1:]:
        shapes[tensor] = (Dim.AUTO,)
    args, kwargs = (Pair(*tensors[:2]), [tensors[2]]), {"batch": Batch(tensors[3]), "table": {-2: tensors[4]}}
    exported = torch.export.export(Nested(), args, kwargs, dynamic_shapes=shapes, strict=strict)
    program = CapturedProgram.from_exported(exported, min_size=2)
    program.check_inputs(tensors)
    for index in range(1, 5):
        with pytest.raises(uopc.ExportError, match="% 2"):
            program.check_inputs([*tensors[:index], torch.ones(5), *tensors[index + 1 :]])


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("((-1) + L['x'].size()[0]) // 2 == 2 and L['n'] > 3", False),
        ("max(1, L['x'].stride()[0], L['n']) == 4 or L['n'] < 0", True),
        ("torch.sym_min(20, L['n']) == torch.sym_max(L['n'], 1)", True),
        ("math.trunc(torch._sym_sqrt(torch.sym_float(L['x'].size()[1]))) == 2", True),
        ("(L['n'] if L['n'] > 5 else 2 ** L['n']) / 16 == 0.5", True),
    ],
)
def test_guard_expressions(source, expected):
    assert Guard(source, {("x",): 0, ("n",): 1}).evaluate_on_inputs([torch.ones(5, 4), 3]) is expected


@pytest.mark.parametrize("source", ["L['missing'].size()[0] > 3", "unknown(L['args'][0].size()[0])", "1 +"])
def test_a_guard_that_cannot_be_enforced_is_an_error(tmp_path, source):
    program = export_parity_program()
    get_guard_sources(program).append(source)
    with pytest.raises(uopc.ExportError, match="cannot enforce the program's guard"):
        uopc.export(program, tmp_path)
