"""Extract a git revision, and assemble an importable `uopc` package from a checkout."""

import io
import shutil
import subprocess
import tarfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PACKAGE_DIRECTORIES = {"torch_backend": "uopc", "lowering": "uopc/lowering", "codegen": "uopc/codegen"}


class RevisionError(Exception):
    """The revision does not exist, or does not contain uopc."""


def extract_revision(revision: str, directory: Path) -> None:
    archive = subprocess.run(["git", "-C", ROOT, "archive", "--end-of-options", revision], capture_output=True)
    if archive.returncode:
        raise RevisionError(f"cannot read the revision {revision!r}: {archive.stderr.decode().strip()}")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
        tar.extractall(directory, filter="data")
    for name in PACKAGE_DIRECTORIES:
        if not (directory / name).is_dir():
            raise RevisionError(f"the revision {revision!r} has no directory {name!r}")


def assemble_package(checkout: Path, import_root: Path) -> None:
    """Copy the source in `checkout` to `import_root / "uopc"`, in the layout of the installed package."""
    for source, destination in PACKAGE_DIRECTORIES.items():
        shutil.copytree(checkout / source, import_root / destination, ignore=shutil.ignore_patterns("__pycache__"))
