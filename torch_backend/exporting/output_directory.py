"""Installs an export in its output directory. A failure is rolled back, and no file of the user's is replaced."""

from __future__ import annotations

import contextlib
import json
import shutil
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path

from .errors import ExportError
from .files.model import FORMAT, MANIFEST


def check_file_conflicts(directory: Path, names: Collection[str]) -> None:
    """Raise `ExportError` if any of `names` exists in `directory` and is not listed by the manifest there."""
    if directory.exists() and not directory.is_dir():
        raise ExportError(f"{directory} is not a directory")
    existing = sorted(name for name in names if (directory / name).exists(follow_symlinks=False))
    exported = _list_exported_files(directory)
    conflicts = ", ".join(name for name in existing if name not in exported)
    if conflicts:
        alternative = "" if (directory / MANIFEST).exists() else f", or whose {MANIFEST} is missing"
        raise ExportError(
            f"{directory} has files that no export made{alternative}, and this export would replace them: {conflicts}"
        )


@contextlib.contextmanager
def stage_export(directory: Path) -> Iterator[Path]:
    """Yield an empty staging directory, then move its files into `directory`.

    Files are renamed, never overwritten, so a process that has mapped the previous export is unaffected.
    """
    with contextlib.ExitStack() as rollback:
        _create_directories(directory, rollback)
        temporary_directory = Path(tempfile.mkdtemp(prefix=".uopc-", dir=directory))
        rollback.callback(shutil.rmtree, temporary_directory)
        staging_directory = temporary_directory / "new"
        staging_directory.mkdir()
        yield staging_directory
        new_paths = (path for path in staging_directory.rglob("*") if path.is_file())
        names = [path.relative_to(staging_directory).as_posix() for path in new_paths]
        check_file_conflicts(directory, names)
        old_paths = [directory / name for name in _list_exported_files(directory) if (directory / name).is_file()]
        # The manifest leaves last and arrives first, so that it lists the other files even if the process is killed.
        for index, path in enumerate(sorted(old_paths, key=lambda path: path.name == MANIFEST)):
            backup = path.rename(temporary_directory / str(index))
            rollback.callback(backup.rename, path)
        for name in sorted(names, key=lambda name: name != MANIFEST):
            _create_directories((directory / name).parent, rollback)
            installed = (staging_directory / name).rename(directory / name)
            rollback.callback(installed.unlink)
        rollback.pop_all()
    shutil.rmtree(temporary_directory)
    for parent in {path.parent for path in old_paths}:
        if not any(parent.iterdir()):
            parent.rmdir()


def _list_exported_files(directory: Path) -> set[str]:
    """Return the files of the export in `directory`. The set is empty if it has no manifest, or another program's."""
    path = directory / MANIFEST
    try:
        manifest = json.loads(path.read_bytes())
        if not isinstance(manifest, dict) or (manifest.get("format") != FORMAT and "made_by" not in manifest):
            return set()
        if manifest.get("format") != FORMAT or not isinstance(manifest.get("files"), list):
            raise ValueError("'format' or 'files' is invalid")
        root = directory.resolve()
        return {name for name in manifest["files"] if (directory / name).parent.resolve().is_relative_to(root)}
    except FileNotFoundError:
        return set()
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise ExportError(
            f"{path} is truncated, damaged or unreadable ({error}), so uopc cannot tell an earlier export's files from "
            "yours. Delete the earlier export, or choose another directory"
        ) from None


def _create_directories(directory: Path, rollback: contextlib.ExitStack) -> None:
    for path in reversed((directory, *directory.parents)):
        if not path.exists():
            path.mkdir()
            rollback.callback(path.rmdir)
