"""A damaged export raises an error that names the file, and never crashes the loader."""

import json
import platform
import random
import shutil
import struct
import subprocess
from pathlib import Path

import pytest
import torch
from torch import nn

import uopc
from uopc.codegen.toolchain.host import get_host_isa
from uopc.exporting.files import model as numpy_loader

INPUT = torch.ones(2, 3)
MUTATIONS = {
    "insert": lambda content, index: content[:index] + b"\0" + content[index:],
    "remove": lambda content, index: content[:index] + content[index + 1 :],
    "change": lambda content, index: content[:index] + bytes([content[index] ^ 0x10]) + content[index + 1 :],
    "truncate": lambda content, index: content[:index],
}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    torch.manual_seed(0)
    return uopc.export(nn.Linear(3, 4), tmp_path_factory.mktemp("linear"), (INPUT,), instruction_sets=get_host_isa())


@pytest.fixture
def directory(original, tmp_path):
    return Path(shutil.copytree(original, tmp_path / "copy"))


def check_mutations(path, end, mutations=MUTATIONS):
    """Mutate `path` in place at its first and last bytes before `end`, and at random ones in between."""
    content = path.read_bytes()
    indices = [*range(70), *random.Random(0).sample(range(end), 100), *range(end - 70, end)]
    for mutation in mutations:
        for index in indices:
            path.write_bytes(MUTATIONS[mutation](content, index))
            with pytest.raises(numpy_loader.LoadError, match=f"{path.name}.* damaged"):
                numpy_loader.load(path.parent)


def test_a_damaged_library_is_rejected_and_a_loaded_model_survives(directory):
    run, path = uopc.load(directory), directory / "libmodel.so"
    expected = run(INPUT)
    check_mutations(path, path.stat().st_size)
    assert torch.equal(run(INPUT), expected)


def test_a_rebuilt_library_loads_until_it_is_damaged(directory):
    expected, path = uopc.load(directory)(INPUT), directory / "libmodel.so"
    subprocess.run(["make", "-s", "-C", directory / "source", "CC=gcc"], check=True)
    (directory / "source/libmodel.so").replace(path)
    assert torch.equal(uopc.load(directory)(INPUT), expected)
    content = path.read_bytes()
    check_mutations(path, len(content))

    # Without the checksum, as the Makefiles of uopc 0.2 build it.
    content = content.rpartition(numpy_loader.CHECKSUM_MARKER)[0]
    path.write_bytes(content)
    assert torch.equal(uopc.load(directory)(INPUT), expected)
    check_mutations(path, len(content), ["insert", "remove", "truncate"])


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the stored library is for x86")
def test_a_damaged_library_of_a_stored_export_is_rejected(tmp_path):
    path = shutil.copytree(Path(__file__).parent / "stored/1", tmp_path / "copy") / "libmodel.so"
    check_mutations(path, path.stat().st_size)


def test_a_damaged_weights_header_is_rejected(directory):
    path = directory / "weights.safetensors"
    check_mutations(path, 8 + struct.unpack_from("<Q", path.read_bytes())[0])


def test_a_damaged_manifest_is_rejected_or_harmless(directory):
    path, expected = directory / "manifest.json", uopc.load(directory)(INPUT)
    content, rejected_count = path.read_bytes(), 0
    for index in range(len(content)):
        path.write_bytes(MUTATIONS["change"](content, index))
        try:
            assert torch.equal(uopc.load(directory)(INPUT), expected)
        except numpy_loader.LoadError:
            rejected_count += 1
    assert rejected_count > len(content) / 2


@pytest.mark.parametrize("key", ["name", "architecture", "library", "interface", "version"])
@pytest.mark.parametrize("value", [None, [], "a\0b"])
def test_a_manifest_value_of_the_wrong_type_is_rejected(directory, key, value):
    path = directory / "manifest.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), key: value}))
    with pytest.raises(numpy_loader.LoadError):
        uopc.load(directory)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: content[: len(content) // 2], r"manifest\.json is truncated"),
        (lambda content: b"", r"manifest\.json is truncated"),
        (lambda content: content.replace(b'"files"', b'"filez"'), "'files' is invalid"),
        (None, r"manifest\.json is missing"),
    ],
)
def test_exporting_over_a_damaged_manifest_names_the_cause(directory, damage, message):
    path = directory / "manifest.json"
    if damage:
        path.write_bytes(damage(path.read_bytes()))
    else:
        path.unlink()
    library = (directory / "libmodel.so").read_bytes()
    with pytest.raises(uopc.ExportError, match=message):
        uopc.export(nn.ReLU(), directory, (INPUT,))
    assert (directory / "libmodel.so").read_bytes() == library
