"""The `uopc` command."""

from __future__ import annotations

import argparse
import importlib
import sys
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

import uopc
from uopc.codegen.toolchain import ToolchainError, cache
from uopc.exporting.errors import ExportError


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="uopc", description='A compiler for torch.compile(model, backend="uopc").')
    parser.add_argument("--version", action="version", version=f"uopc {metadata.version('uopc')}")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser(
        "doctor", help="check the compilers, the devices and the cache, running a test kernel on each device"
    )
    commands.add_parser("demo", help="compile a small transformer, check it, and time it against eager and Inductor")
    export_parser = commands.add_parser("export", help="compile a saved program to a library that needs no PyTorch")
    export_parser.add_argument("program", type=Path, help="a .pt2 file from torch.export.save")
    export_parser.add_argument("folder", type=Path, help="the output directory")
    export_parser.add_argument(
        "--instruction-sets",
        type=lambda text: text.split(","),
        metavar="NAMES",
        help="a comma-separated list, such as avx2,avx512 or aarch64 (default: all of this machine's architecture)",
    )
    export_parser.add_argument("--threads", type=int, help="the thread count to schedule for (default: torch's)")
    export_parser.add_argument("--name", default="model", help="the library's name, and the prefix of its C symbols")
    export_parser.add_argument("--winograd", action="store_true", help="allow faster, less exact 3x3 convolutions")
    cache_parser = commands.add_parser("cache", help="show or clear the disk cache")
    cache_parser.add_argument("action", choices=["show", "clear"], nargs="?", default="show")
    options = parser.parse_args(arguments)
    try:
        if options.command == "cache":
            return _run_cache_command(clear=options.action == "clear")
        if options.command == "export":
            return _run_export_command(options)
        # Imported here, since loading torch takes seconds.
        return int(importlib.import_module(f"uopc.tools.{options.command}").main() or 0)
    except (ExportError, ToolchainError, OSError, ValueError) as error:
        print(f"uopc: {error}", file=sys.stderr)
        return 1


def _run_export_command(options: argparse.Namespace) -> int:
    from uopc.exporting.saved import read_program

    program = read_program(options.program)
    settings = {name: getattr(options, name) for name in ("instruction_sets", "threads", "name", "winograd")}
    output_directory = uopc.export(program, options.folder, **settings)
    print(f"Wrote {output_directory / f'lib{options.name}.so'}, with its weights, header, source and model.py.")
    return 0


def _run_cache_command(clear: bool) -> int:
    print(describe_cache())
    if clear:
        cache.trim_entries(0)
        print("Cleared.")
    return 0


def describe_cache() -> str:
    sizes = [status.st_size for _, status in cache.list_entries()]
    return (
        f"{cache.get_directory()}: {len(sizes)} entries, {sum(sizes) / 2**20:.1f} MB of at most "
        f"{cache.get_size_limit() >> 20} MB"
    )


if __name__ == "__main__":
    sys.exit(main())
