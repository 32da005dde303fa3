"""Runs each example of docs/libraries.md compiled and in eager mode. They require the `libraries` extra."""

import os
import re
import sys
import types

import pytest
import torch

import uopc
from tests.docs.test_docs import BLOCK
from tests.support import REPOSITORY_ROOT
from uopc import compiler
from uopc.lowering.plan import LaunchGroup

PAGE = REPOSITORY_ROOT / "docs" / "libraries.md"
SECTIONS = dict(section.split("\n", 1) for section in re.split(r"^## ", PAGE.read_text(), flags=re.MULTILINE)[1:])


def collect_trainer_results(page):
    from safetensors.torch import load_file

    return load_file("bert/model.safetensors"), page.logits, page.trainer.state.log_history[-1]["train_loss"]


# For each example: a function that collects its results, and the graph roles that must run.
RESULTS = {
    "transformers Trainer": (collect_trainer_results, {"forward", "backward", "inference"}),
    "Lightning": (lambda page: (page.module.state_dict(), page.trainer.callback_metrics), {"forward", "backward"}),
    "diffusers": (lambda page: page.images, {"inference"}),
    "sentence-transformers": (lambda page: page.embeddings, {"inference"}),
    "torchao": (lambda page: page.y, {"inference"}),
}


def run_example(section, working_directory, monkeypatch):
    working_directory.mkdir()
    monkeypatch.chdir(working_directory)
    torch.compiler.reset()
    torch.manual_seed(0)
    page = types.ModuleType("libraries_page")
    monkeypatch.setitem(sys.modules, page.__name__, page)
    exec(compile("".join(BLOCK.findall(SECTIONS[section])), section, "exec"), vars(page))
    return RESULTS[section][0](page)


@pytest.fixture
def executed_roles(monkeypatch):
    """Return a set that collects the role of each called graph that has kernels."""
    roles, build_module = set(), compiler.build_module

    def build_recording_module(plan, runtimes, role):
        module = build_module(plan, runtimes, role)
        if any(isinstance(step, LaunchGroup) for step in plan.steps):
            forward = module.forward
            module.forward = lambda *inputs: roles.add(role) or forward(*inputs)
        return module

    monkeypatch.setattr(compiler, "build_module", build_recording_module)
    return roles


@pytest.mark.parametrize("section", SECTIONS)
def test_an_example_matches_eager_on_generated_kernels(section, tmp_path, monkeypatch, executed_roles):
    with torch.compiler.set_stance("force_eager"):
        expected = run_example(section, tmp_path / "eager", monkeypatch)
    assert not executed_roles
    before = uopc.statistics().fallbacks
    torch.testing.assert_close(run_example(section, tmp_path / "compiled", monkeypatch), expected)
    assert executed_roles >= RESULTS[section][1]
    assert set(uopc.statistics().fallbacks - before) <= {"aten.native_dropout.default"}  # For eager's random numbers.


def test_accelerate_rejects_the_backend_name(tmp_path, monkeypatch):
    """Update docs/libraries.md when accelerate accepts the name."""
    import transformers

    monkeypatch.setattr(os, "environ", dict(os.environ))  # The arguments set variables for accelerate.
    with pytest.raises(ValueError, match="UOPC"):
        arguments = transformers.TrainingArguments(tmp_path, torch_compile_backend="uopc", use_cpu=True)
        transformers.Trainer(torch.nn.Linear(2, 2), arguments)
