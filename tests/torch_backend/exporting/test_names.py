"""Directory names, export names and source lines are never interpreted by a compiler, make or the dynamic linker."""

import runpy
import subprocess
import tempfile

import pytest
import torch
from torch import nn

import uopc
from uopc.codegen.toolchain.host import get_host_isa
from uopc.exporting.c_names import FUNCTION_SUFFIXES

INPUT = torch.tensor([-1.0, 2.0])
DIRECTORY_NAME = "-@My%20Models a\\b $LIB ${ORIGIN} 'c' \"d\" #e,f:g;*[h]\n\u00e9\udcff"


def export_relu(directory, name="model"):
    return uopc.export(nn.ReLU(), directory, (INPUT,), instruction_sets=get_host_isa(), name=name)


def check_python(directory):
    assert uopc.load(directory)(INPUT).tolist() == [0, 2]
    assert runpy.run_path(str(directory / "model.py"))["load"]()(INPUT.numpy()).tolist() == [0, 2]


def check_example(directory):
    command = next(line for line in (directory / "example.c").read_text().splitlines() if " cc " in line)
    output = subprocess.check_output(command.removeprefix("//"), shell=True, cwd=directory, text=True)
    assert output.startswith("output: [2] 0")


def check_all_interfaces(directory, name="model"):
    check_python(directory)
    check_example(directory)
    subprocess.run(["make", "-s", "CC=gcc", "CFLAGS=-O0"], cwd=directory / "source", check=True)
    (directory / f"source/lib{name}.so").replace(directory / f"lib{name}.so")
    check_python(directory)
    check_example(directory)


def test_output_cache_and_temporary_directories_may_have_any_name(tmp_path, monkeypatch):
    temporary_directory = tmp_path / "temporary" / DIRECTORY_NAME
    temporary_directory.mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("UOPC_CACHE_DIR", str(tmp_path / "cache" / DIRECTORY_NAME))
    with monkeypatch.context() as patch:
        patch.setenv("TMPDIR", str(temporary_directory))
        patch.setattr(tempfile, "tempdir", str(temporary_directory))
        directory = export_relu(DIRECTORY_NAME)
    check_all_interfaces(directory)


@pytest.mark.parametrize(
    "name",
    [
        *("time", "uopc", "c", "x"),
        *(
            pytest.param(name, marks=pytest.mark.long)
            for name in "key m int int64 stdint stdio malloc weights example pool k0_relu my_MODEL_model_x".split()  # noqa: SIM905
        ),
    ],
)
def test_a_name_that_collides_with_c_or_the_runtime_works(tmp_path, name):
    check_all_interfaces(export_relu(tmp_path, name), name)
    includes = "".join(f"#include <{header}.h>\n" for header in ("time", "unistd", "malloc", "sys/types"))
    source = f'{includes}#include "{name}.h"\n'
    subprocess.run(["gcc", "-fsyntax-only", "-Werror", "-xc", "-"], input=source, cwd=tmp_path, text=True, check=True)


def test_no_internal_symbol_ends_like_an_exported_function(tmp_path):
    source_directory = export_relu(tmp_path) / "source"
    subprocess.run(["make", "-s", "CC=gcc", "CFLAGS=-O0", "runtime.o"], cwd=source_directory, check=True)
    symbols = subprocess.check_output(["nm", "-j", source_directory / "runtime.o"], text=True).split()
    assert {symbol for symbol in symbols if symbol.endswith(FUNCTION_SUFFIXES)} == {
        f"model{suffix}" for suffix in FUNCTION_SUFFIXES
    }


@pytest.mark.parametrize(
    ("name", "message"),
    [
        *((name, "must be a C identifier") for name in ("", "a-b", "_a", "1a", "\u00e9", "a\n", None)),
        ("a" * 250, "at most 249 characters"),
        ("atomic", "atomic_load, which the C library declares"),
    ],
    ids=lambda value: repr(value)[:12],
)
def test_an_unusable_name_is_rejected_before_tracing(tmp_path, name, message):
    with pytest.raises(ValueError, match=message):
        uopc.export(None, tmp_path / "export", name=name)
    assert not (tmp_path / "export").exists()


def test_input_names_and_source_lines_are_escaped(tmp_path):
    key = '%n */ {{ x }} ??/ \\"\0\u00e9'
    source = f"def forward(self, inputs):\n    return torch.arange(4.0)[inputs[{key!r}]]  # %s */ ??/ \u00e9 \\\n"
    path = tmp_path / 'a "%s" \\.py'
    path.write_text(source, encoding="utf-8")
    module = type("Lookup", (nn.Module,), {"forward": runpy.run_path(str(path), {"torch": torch})["forward"]})()
    run = uopc.load(
        uopc.export(module, tmp_path / "export", ({key: torch.tensor([1])},), instruction_sets=get_host_isa())
    )
    assert run({key: torch.tensor([3])}).tolist() == [3]
    with pytest.raises(IndexError) as error:
        run({key: torch.tensor([4])})
    assert "# %s */ ??/ \u00e9 \\" in str(error.value)
