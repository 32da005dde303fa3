"""Reads a file from `torch.export.save` in a process that has not imported the model's code."""

from __future__ import annotations

import contextlib
import importlib
import re
import zipfile
from collections.abc import Iterable
from pathlib import Path

import torch
from torch.export import ExportedProgram

from .errors import ExportError

_CLASS_PATTERN = re.compile(rb'\\"type\\": \\"([\w.]+)\.\w+\\"')  # A class in a serialized `TreeSpec`.


def import_modules(modules: Iterable[str]) -> None:
    """Import those of `modules` that exist, since that registers their pytree classes, such as model outputs."""
    for module in modules:
        with contextlib.suppress(ImportError):
            importlib.import_module(module)


def read_program(path: Path) -> ExportedProgram:
    with path.open("rb") as file:
        try:
            archive = zipfile.ZipFile(file)
            graphs = b"".join(archive.read(name) for name in archive.namelist() if re.search(r"models/.*json$", name))
        except zipfile.BadZipFile:
            graphs = b""
        if not graphs:
            raise ExportError(f"{path} is truncated, or is not a file from torch.export.save")
        import_modules(module.decode() for module in _CLASS_PATTERN.findall(graphs))
        file.seek(0)
        try:
            return torch.export.load(file)
        except Exception as error:
            raise ExportError(f"torch could not load {path}: {error}") from error
