"""The identity of this build of uopc, for cache keys."""

from __future__ import annotations

import functools
import hashlib
import importlib
from pathlib import Path


@functools.cache
def compute_source_hash() -> str:
    """Return a hash of uopc's source files. Unlike the version, it also changes with edits to a working copy."""
    directories = (importlib.import_module(name).__path__[0] for name in ("uopc", "uopc.lowering", "uopc.codegen"))
    files = sorted(
        path for directory in directories for path in Path(directory).rglob("*") if path.suffix in (".py", ".c", ".h")
    )
    return hashlib.sha256(b"\0".join(path.read_bytes() for path in files)).hexdigest()
