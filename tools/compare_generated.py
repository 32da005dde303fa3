"""Compare the C, CUDA, HIP and Triton source that a revision and the working tree generate for the same programs.

Example: python tools/compare_generated.py main --filter softmax --diff. The programs are those of the revision.
The exit status is 1 if any case differs in more than identifiers and comments, or fails to compile.
"""

from __future__ import annotations

import argparse
import difflib
import gzip
import hashlib
import importlib.metadata
import json
import os
import shutil
import subprocess
import sys
import tempfile
import textwrap
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from canonical_source import canonicalize_source
from revisions import ROOT, RevisionError, assemble_package, extract_revision

RECORDER = ROOT / "tools" / "record_generated.py"
MAX_ERROR_LENGTH = 200

type Recording = dict[str, Any]


def hash_files(*directories: Path) -> str:
    digest = hashlib.sha256()
    for directory in directories:
        for path in sorted(directory.rglob("*")):
            if path.is_file() and "__pycache__" not in path.parts:
                digest.update(f"{path.relative_to(directory)}\0".encode() + path.read_bytes())
    return digest.hexdigest()


def record_checkout(checkout: Path, programs: Path, cache_directory: Path, flags: list[str]) -> dict[str, str]:
    """Record `programs` with the compiler in `checkout`, and return the path of each case's recording.

    The recordings are cached under a hash of the compiler, the programs, the recorder and the version of torch.
    """
    with tempfile.TemporaryDirectory() as temporary_directory:
        import_root = Path(temporary_directory)
        assemble_package(checkout, import_root)
        shutil.copy(RECORDER, import_root)
        digest = hash_files(import_root, programs / "tests", programs / "benchmarks")
        output_directory = cache_directory / f"torch-{importlib.metadata.version('torch')}-{digest[:16]}"
        output_directory.mkdir(parents=True, exist_ok=True)
        environment = {name: value for name, value in os.environ.items() if not name.startswith("UOPC_")}
        # A script's directory comes first in `sys.path`, so the copy of uopc shadows the installed one.
        command = [sys.executable, import_root / RECORDER.name, programs, output_directory, *flags]
        result = subprocess.run(command, env=environment | {"PYTHONHASHSEED": "0"}, stdout=subprocess.PIPE)
    if result.returncode:
        sys.exit(f"{RECORDER.name} exited with status {result.returncode}")
    return json.loads(result.stdout)


def read_recording(path: str) -> Recording:
    return json.loads(gzip.decompress(Path(path).read_bytes()))


def find_changed_sources(old: Recording, new: Recording) -> list[tuple[str, str]]:
    """Return the distinct pairs of sources that differ, pairing the kernels in execution order."""
    index_pairs = dict.fromkeys(zip(old["kernels"], new["kernels"], strict=False))
    pairs = [(old["sources"][old_index], new["sources"][new_index]) for old_index, new_index in index_pairs]
    return [(a, b) for a, b in pairs if a != b and canonicalize_source(a) != canonicalize_source(b)]


def describe_differences(old: Recording, new: Recording) -> Iterator[str]:
    if "error" in old or "error" in new:
        for side, recording in (("revision", old), ("working tree", new)):
            if "error" in recording:
                yield f"the {side} raises {textwrap.shorten(recording['error'], MAX_ERROR_LENGTH)}"
        return
    if old["fallbacks"] != new["fallbacks"]:
        yield f"the ATen calls changed from {old['fallbacks']} to {new['fallbacks']}"
    if len(old["kernels"]) != len(new["kernels"]):
        yield f"the kernel count changed from {len(old['kernels'])} to {len(new['kernels'])}"
    elif changed_sources := find_changed_sources(old, new):
        yield f"{len(changed_sources)} of {len(old['sources'])} distinct kernels changed"


def print_diffs(old: Recording, new: Recording, revision: str) -> None:
    for old_source, new_source in find_changed_sources(old, new):
        old_lines, new_lines = old_source.splitlines(keepends=True), new_source.splitlines(keepends=True)
        sys.stdout.writelines(difflib.unified_diff(old_lines, new_lines, revision, "working tree"))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("revision")
    parser.add_argument("--filter", default="", metavar="REGEX", help="only the cases whose 'name [target]' matches")
    parser.add_argument("--diff", action="store_true", help="print a unified diff of each kernel that differs")
    parser.add_argument("--all-targets", action="store_true", help="generate every case for all six targets")
    parser.add_argument("--models", action="store_true", help="add the benchmark suites of large models")
    parser.add_argument("--cache-directory", type=Path, default=ROOT / "build" / "generated")
    options = parser.parse_args()

    flags = [f"--filter={options.filter}"]
    if options.all_targets:
        flags.append("--all-targets")
    if options.models:
        flags.append("--models")
    with tempfile.TemporaryDirectory() as temporary_directory:
        revision_checkout = Path(temporary_directory)
        try:
            extract_revision(options.revision, revision_checkout)
        except RevisionError as error:
            sys.exit(str(error))
        old_paths = record_checkout(revision_checkout, revision_checkout, options.cache_directory, flags)
        new_paths = record_checkout(ROOT, revision_checkout, options.cache_directory, flags)
    if not old_paths:
        sys.exit(f"no case matches --filter={options.filter!r}")

    counts: Counter[str] = Counter()
    for label, old_path in old_paths.items():
        old, new = read_recording(old_path), read_recording(new_paths[label])
        if differences := list(describe_differences(old, new)):
            counts["different"] += 1
            print(f"{label}: {'; '.join(differences)}")
            if options.diff and "error" not in old and "error" not in new:
                print_diffs(old, new, options.revision)
        else:
            counts.update(same=1, kernels=len(old["sources"]))
    print(
        f"{counts['same']} of {len(old_paths)} cases, with {counts['kernels']} kernels, are the same apart from "
        f"identifiers and comments; {counts['different']} differ."
    )
    return 1 if counts["different"] else 0


if __name__ == "__main__":
    sys.exit(main())
