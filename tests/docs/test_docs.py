"""Runs the code of the README and the docs, and each example in its shortest form."""

import logging
import re
import runpy
import sys
import types

import pytest
import torch

import uopc
from tests.support import REPOSITORY_ROOT

PAGES = [*REPOSITORY_ROOT.glob("README.md"), *sorted(REPOSITORY_ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
ENCODER, DECODER = "sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilgpt2"
CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The pretrained model of each example, its other arguments, and what it must print.
EXAMPLES = {
    "custom_kernel.py": (None, ["--points", "50"], r"match eager's"),
    "embed_text.py": (ENCODER, ["Cats sleep for most of the day."], r"\A 1\.00  Cats sleep"),
    "fine_tune.py": (ENCODER, ["--steps", "1"], r"step  1: loss 0\.[67]"),
    "quantised_chat.py": (CHAT, ["--bits", "4", "--tokens", "4"], r"\d+ tokens a second"),
    "generate_text.py": (DECODER, ["--tokens", "1", "Once upon a"], r"\AOnce upon a ?\S"),
}


@pytest.fixture(autouse=True)
def isolate_process_state(monkeypatch, tmp_path):
    """Isolate the working directory and the logging configuration, which the docs' code may modify."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(logging.root, "handlers", [*logging.root.handlers])
    torch.compiler.reset()
    torch.manual_seed(0)
    yield
    logging.getLogger("uopc").setLevel(logging.NOTSET)


def extract_code(page):
    """Return the Python blocks of `page` at their original line numbers, so that tracebacks match the page."""
    text, code = page.read_text(), ""
    for block in BLOCK.finditer(text):
        code += "\n" * (text.count("\n", 0, block.start(1)) - code.count("\n")) + block[1]
    return code


# `test_libraries.py` runs that page's code.
@pytest.mark.parametrize(
    "page", [p for p in PAGES if extract_code(p) and p.stem != "libraries"], ids=lambda page: page.name
)
def test_the_code_of_a_page_runs(page, monkeypatch):
    module = types.ModuleType(f"docs_{page.stem}")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    exec(compile(extract_code(page), str(page), "exec"), vars(module))


@pytest.mark.quick
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve_to_files(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    links = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [link for link in links if not (page.parent / link).exists()] == []


def save_single_layer_model(model, output_directory):
    """Save `model` truncated to one layer, which compiles much faster, and return `output_directory`."""
    import transformers

    transformers.AutoTokenizer.from_pretrained(model).save_pretrained(output_directory)
    layer_count_option = {"n_layer" if model == DECODER else "num_hidden_layers": 1}
    transformers.AutoModel.from_pretrained(model, **layer_count_option).save_pretrained(output_directory)
    return str(output_directory)


@pytest.mark.parametrize("name", sorted(path.name for path in REPOSITORY_ROOT.glob("examples/*.py")))
def test_an_example_runs_on_generated_kernels(name, monkeypatch, capsys, tmp_path):
    model, arguments, expected = EXAMPLES[name]
    if model:
        arguments = [*arguments, "--model", save_single_layer_model(model, tmp_path / "model")]
    monkeypatch.setattr(sys, "argv", [name, *arguments])
    before = uopc.statistics().kernels
    runpy.run_path(str(REPOSITORY_ROOT / "examples" / name), run_name="__main__")
    assert re.search(expected, capsys.readouterr().out) and uopc.statistics().kernels > before
