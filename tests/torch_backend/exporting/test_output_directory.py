"""One small export, used from C, from NumPy and from the command line, with valid and invalid arguments."""

import json
import multiprocessing
import platform
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

import uopc
from benchmarks.exported.standalone import run_from_c, run_from_numpy
from uopc.codegen.toolchain.host import get_host_isa
from uopc.exporting.files import model as numpy_loader
from uopc.tools.cli import main

OUTPUT_KEY = 'a"b\\c??/ */ %s\n\u00e9 model_x'
TEST_DIRECTORY = Path(__file__).parent


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.layer = nn.Embedding(10, 64), nn.Linear(64, 300)

    def forward(self, ids, scale):
        rows = self.table(ids)
        return {OUTPUT_KEY: self.layer(rows).tanh() * scale}


@pytest.fixture(scope="module")
def tagger():
    torch.manual_seed(0)
    return Tagger().requires_grad_(False)


@pytest.fixture(scope="module")
def directory(tagger, tmp_path_factory):
    shapes = {0: Dim("rows", min=17, max=500)}, None
    path = tmp_path_factory.mktemp("exports") / "it's a $directory"
    return uopc.export(tagger, path, make_inputs(20), dynamic_shapes=shapes, instruction_sets=get_host_isa())


@pytest.fixture
def export_copy(directory, tmp_path):
    return Path(shutil.copytree(directory, tmp_path / "copy"))


def make_inputs(rows):
    return torch.randint(10, (rows,)), torch.randn(300)


def read_tree(directory):
    return {path.relative_to(directory): path.is_file() and path.read_bytes() for path in directory.rglob("*")}


def test_c_and_numpy_match_eager_and_are_bitwise_equal(tagger, directory):
    calls = [make_inputs(17), make_inputs(500)]
    c_outputs, numpy_outputs = run_from_c(directory, calls)[0], run_from_numpy(directory, calls)[0]
    torch.testing.assert_close(c_outputs, [tagger(*inputs)[OUTPUT_KEY] for inputs in calls])
    assert all(np.array_equal(a.numpy(), b[OUTPUT_KEY]) for a, b in zip(c_outputs, numpy_outputs, strict=True))


def test_the_library_needs_only_the_c_library_and_maps_its_weights(directory):
    dynamic = subprocess.check_output(
        ["readelf", "-dW", "--dyn-syms", directory / "libmodel.so"], text=True
    ).splitlines()
    needed = {line.split("[")[1].split(".")[0] for line in dynamic if "(NEEDED)" in line}
    assert needed <= {"libc", "libm", "libpthread", "ld-linux-x86-64", "ld-linux-aarch64"}
    assert all(line.split()[-1].startswith("model_") for line in dynamic if " GLOBAL " in line and " UND " not in line)
    run = uopc.load(directory)
    assert str(directory / "weights.safetensors") in Path("/proc/self/maps").read_text()
    del run
    assert str(directory / "weights.safetensors") not in Path("/proc/self/maps").read_text()


def test_the_source_and_the_example_build_with_gcc(tagger, export_copy):
    subprocess.run(["make", "-s", "-C", export_copy / "source", "CC=gcc"], check=True)
    (export_copy / "source/libmodel.so").replace(export_copy / "libmodel.so")
    inputs = make_inputs(67)
    torch.testing.assert_close(uopc.load(export_copy)(*inputs), tagger(*inputs))
    command = next(line for line in (export_copy / "example.c").read_text().splitlines() if " cc " in line)
    output = subprocess.check_output(command.removeprefix("//"), shell=True, cwd=export_copy, text=True)
    assert output.startswith(f"output.{OUTPUT_KEY}: [20, 300]")


def test_the_c_interface_rejects_invalid_calls_and_is_thread_safe(directory, tmp_path):
    flags = "-Wall", "-Wextra", "-Werror", "-pthread", "-fsanitize=address", f"-Wl,-rpath,{directory}"
    subprocess.run(
        ["gcc", *flags, TEST_DIRECTORY / "misuse.c", "-I", directory, "-L", directory, "-lmodel", "-o", tmp_path / "a"],
        check=True,
    )
    subprocess.run([tmp_path / "a", directory], check=True)


def test_bad_arguments_name_their_cause(directory):
    run, run_numpy, (ids, scale) = uopc.load(directory), numpy_loader.load(directory), make_inputs(20)
    for inputs, error, message in (
        (
            (ids[:16], scale),
            ValueError,
            "dimension 0 of the input 'ids' has the size 16, out of its range from 17 to 500",
        ),
        ((ids.repeat(26), scale), ValueError, "the size 520, out of its range"),
        ((ids, scale[:5]), ValueError, "'scale' has the wrong shape: dimension 0 must have the size 300, not 5"),
        ((ids[None], scale), ValueError, "'ids' must have a shape of 1 dimensions, not 2"),
        ((ids.view(20, *[1] * 20), scale), ValueError, "not 21"),
        ((ids, scale.double()), TypeError, r"'scale' must be .* with the dtype (torch.)?float32, not (torch.)?float64"),
        ((ids,), TypeError, r"the model takes \['ids', 'scale'\]"),
        (
            (ids + 10, scale),
            IndexError,
            r"in aten.embedding.default at .*test_output_directory.py:\d+: rows = self.table\(ids\)$",
        ),
        ((-1 - ids, scale), IndexError, "index out of range"),
    ):
        with pytest.raises(error, match=message):
            run(*inputs)
        with pytest.raises(error, match=message):
            run_numpy(*(x.numpy() for x in inputs))
    freed = scale.clone()
    freed.untyped_storage().resize_(0)
    for invalid in scale.to("meta"), scale.to_sparse(), scale.tolist(), freed:
        with pytest.raises(RuntimeError, match=r"'scale' must be|no memory"):
            run(ids, invalid)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("weights.safetensors", lambda content: content[:-1], "truncated"),
        ("weights.safetensors", lambda content: b"", "truncated"),
        ("weights.safetensors", lambda content: content[:40] + b"#" + content[41:], "from another export"),
        ("weights.safetensors", None, "cannot open .*No such file"),
        ("libmodel.so", lambda content: content[:5000], "truncated"),
        ("libmodel.so", None, "cannot load"),
        ("manifest.json", lambda content: content[:-9], "cannot read"),
        ("manifest.json", lambda content: b"[]", "not the manifest"),
        ("manifest.json", lambda content: content.replace(b'"version": 1', b'"version": 99'), "format version 99"),
        (
            "manifest.json",
            lambda content: content.replace(platform.machine().encode(), b"riscv"),
            "for riscv processors",
        ),
        ("manifest.json", lambda content: content.replace(b'"inputs"', b'"other"'), "damaged"),
        ("manifest.json", lambda content: content.replace(b'"float32"', b'"int8"'), "damaged"),
    ],
)
def test_a_damaged_file_is_rejected(export_copy, name, damage, message):
    path = export_copy / name
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    with pytest.raises(RuntimeError, match=message):
        uopc.load(export_copy)


def test_a_manifest_may_be_reformatted(export_copy):
    manifest = export_copy / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()), indent=4), encoding="utf-8-sig", newline="\r\n")
    assert uopc.load(export_copy)(*make_inputs(17))[OUTPUT_KEY].shape == (17, 300)


def test_an_unsupported_processor_is_rejected(tmp_path):
    directory = uopc.export(nn.ReLU(), tmp_path, (torch.ones(3),), instruction_sets="neondot")
    with pytest.raises(RuntimeError, match="this processor has none of the model's instruction sets: neondot"):
        run_from_c(directory, [(torch.ones(3),)], emulated="cortex-a53")


@pytest.mark.filterwarnings("ignore:.*fork")
def test_results_are_bitwise_equal_across_threads_and_forks(directory):
    run, inputs = numpy_loader.load(directory), [x.numpy() for x in make_inputs(500)]
    run.set_threads(1)
    expected = run(*inputs)[OUTPUT_KEY]

    def is_same(thread_count):
        run.set_threads(thread_count)
        return np.array_equal(run(*inputs)[OUTPUT_KEY], expected)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(is_same, [2, 5, 1, 3] * 25))
    assert is_same(4)
    child = multiprocessing.get_context("fork").Process(target=lambda: [1 / is_same(count) for count in (4, 2, 3)])
    child.start()
    child.join(30)
    assert child.exitcode == 0


def test_a_failed_export_rolls_back_and_a_new_one_replaces_only_exported_files(export_copy, tagger, monkeypatch):
    (export_copy / "source/notes.txt").write_text("mine")
    old, before, x = uopc.load(export_copy), read_tree(export_copy), torch.tensor([-1.0, 2.0])
    rename, rename_counter = Path.rename, iter(range(1000))

    def fail_second_rename(path, target):
        if path.name == "model.py" and next(rename_counter) == 1:
            raise OSError("the disk is full")
        return rename(path, target)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="full"):
        patch.setattr(Path, "rename", fail_second_rename)
        uopc.export(nn.ReLU(), export_copy, (x,))
    assert read_tree(export_copy) == before

    uopc.export(nn.ReLU(), export_copy, (x,))
    assert uopc.load(export_copy)(x).tolist() == [0, 2]
    inputs = make_inputs(20)
    torch.testing.assert_close(old(*inputs), tagger(*inputs))
    files = {str(name) for name, content in read_tree(export_copy).items() if content}
    assert files == {*json.loads((export_copy / "manifest.json").read_text())["files"], "source/notes.txt"}


def test_a_users_file_is_never_replaced(tmp_path):
    (tmp_path / "model.py").write_text("mine")
    with pytest.raises(uopc.ExportError, match=r"no export made.*model\.py"):
        uopc.export(nn.ReLU(), tmp_path, (torch.ones(3),))
    assert read_tree(tmp_path) == {Path("model.py"): b"mine"}


def test_the_command_exports_a_saved_program(tmp_path, capsys):
    model, x, saved = nn.Linear(3, 4), torch.randn(2, 3), tmp_path / "my model.pt2"
    torch.export.save(torch.export.export(model, (x,)), saved)
    assert (
        main(["export", str(saved), str(tmp_path / "out"), "--name", "head", "--instruction-sets", get_host_isa()]) == 0
    )
    torch.testing.assert_close(uopc.load(tmp_path / "out")(x), model(x))
    assert "head_run(" in (tmp_path / "out/head.h").read_text()
    assert main(["export", str(saved), str(tmp_path / "other"), "--instruction-sets", "avx2,neon"]) == 1
    saved.write_bytes(saved.read_bytes()[:500])
    assert main(["export", str(saved), str(tmp_path / "other")]) == 1
    errors = capsys.readouterr().err
    assert "one architecture" in errors and "is truncated" in errors and not (tmp_path / "other").exists()
