"""Writes an export's C source and its manifest, and builds its library."""

from __future__ import annotations

import hashlib
import json
import struct
from collections.abc import Iterable, Mapping
from importlib import metadata, resources
from pathlib import Path
from typing import Any

import jinja2
import sympy

from uopc.codegen.render.c import PRELUDE
from uopc.codegen.targets.cpu import INSTRUCTION_SETS
from uopc.codegen.toolchain import cc
from uopc.codegen.toolchain.host import FEATURES, rank_isas
from uopc.lowering.compat.tensors import pytree

from .c_names import FUNCTION_SUFFIXES, apply_name
from .contents import ExportContents
from .expressions import render_c_expression
from .files.model import CHECKSUM_MARKER, FORMAT, MANIFEST, VERSION, WEIGHTS, compute_digest
from .interface import Port
from .scripts import encode_varints

FLAGS = (*cc.FLAGS, "-fvisibility=hidden")
# With -Bsymbolic, the library calls its own functions even if another export with the same name was loaded first.
LINK_FLAGS = ("-shared", "-s", "-Wl,-Bsymbolic", "-Wl,--version-script=exports.map", "-pthread", "-lm")
_FILES = resources.files(__package__) / "files"
_RUNTIME_FILES = ("runtime.c", "affinity.h", "cgroup.h", "fork.h", "pool.h", "processor.h")


def list_fixed_files(name: str) -> list[str]:
    """Return the files of an export that are known before its kernels are generated."""
    return [MANIFEST, WEIGHTS, "model.py", "example.c", f"lib{name}.so", f"{name}.h"]


def write_sources(contents: ExportContents, directory: Path) -> None:
    """Write every text file except the manifest. The weights must already be in `directory`."""
    name, architecture = contents.name, contents.architecture
    header = _read_file("model.h")
    makefile = _render_template(
        "Makefile",
        name=name,
        architecture=architecture,
        flags=FLAGS,
        link_flags=LINK_FLAGS,
        isa_flags={isa: INSTRUCTION_SETS[isa].flags for isa in contents.script_words},
        checksum_marker=CHECKSUM_MARKER.decode(),
    )
    symbols = "".join(f"#pragma redefine_extname model{suffix} {name}{suffix}\n" for suffix in FUNCTION_SUFFIXES)
    exports = "".join(f"  {name}{suffix};\n" for suffix in FUNCTION_SUFFIXES)
    weights = _describe_weights(contents, directory / WEIGHTS)
    texts = {
        "model.py": _read_file("model.py"),
        "example.c": apply_name(_read_file("example.c"), name, architecture),
        f"{name}.h": apply_name(header, name, architecture),
        **{f"source/{file}": _read_file(file) for file in _RUNTIME_FILES},
        "source/api.h": header,
        "source/symbols.h": f"// The exported name of each function in api.h.\n{symbols}",
        "source/exports.map": f"{{\nglobal:\n{exports}local:\n  *;\n}};\n",
        "source/driver.h": resources.files("uopc.runtime").joinpath("cpu_shim.c").read_text(),
        "source/program.h": _render_template("program.h", weights=weights, **_describe_program(contents)),
        "source/Makefile": makefile,
        "source/prelude.h": PRELUDE,
    }
    for file in contents.kernels.files:
        texts[f"source/{file.isa}/{file.name}.c"] = file.source.replace(PRELUDE, '#include "../prelude.h"\n')
    for path, text in texts.items():
        (directory / path).parent.mkdir(parents=True, exist_ok=True)
        (directory / path).write_text(text, encoding="utf-8")


def build_library(contents: ExportContents, directory: Path) -> None:
    library_name = f"lib{contents.name}.so"
    includes = {path.name: path.read_bytes() for path in (directory / "source").iterdir() if path.is_file()}
    inputs = {"runtime.c": includes.pop("runtime.c")}
    inputs |= {f"{file.name}.o": file.binary.result() for file in contents.kernels.files}
    flags = (*FLAGS, f"-Wl,-soname,{library_name}", *LINK_FLAGS)
    library = cc.run_tool(cc.get_hosted_command(contents.architecture), inputs, includes, flags)
    (directory / library_name).write_bytes(library)


def write_manifest(contents: ExportContents, directory: Path) -> None:
    library = (directory / f"lib{contents.name}.so").read_bytes()
    files = [str(path.relative_to(directory)) for path in directory.rglob("*") if path.is_file()]
    manifest = {
        "format": FORMAT,
        "version": VERSION,
        "made_by": f"uopc {metadata.version('uopc')}",
        "name": contents.name,
        "architecture": contents.architecture,
        "instruction_sets": list(reversed(list(contents.script_words))),
        "library": {"bytes": len(library), "sha256": hashlib.sha256(library).hexdigest()},
        "interface": _describe_interface(contents),
        "files": sorted([MANIFEST, *files]),
    }
    (directory / MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n")


def _read_file(name: str) -> str:
    return (_FILES / name).read_text(encoding="utf-8")


def _render_template(file_name: str, **values: Any) -> str:
    environment = jinja2.Environment(trim_blocks=True, keep_trailing_newline=True)
    environment.filters |= {"c_string": _format_c_string, "c_array": _format_c_array}
    return environment.from_string(_read_file(f"{file_name}.jinja")).render(**values)


def _describe_weights(contents: ExportContents, path: Path) -> dict[str, Any]:
    """Return the values with which the library verifies the weights file at `path`."""
    with path.open("rb") as file:
        header = file.read(8)
        header += file.read(struct.unpack("<Q", header)[0])
    header_hash = 0xCBF29CE484222325  # 64-bit FNV-1a, as in runtime.c.
    for byte in header:
        header_hash = (header_hash ^ byte) * 0x100000001B3 % 2**64
    weights = contents.weights
    return {
        "size": weights.size,
        "prefix": weights.header_prefix,
        "header_size": len(header),
        "header_hash": header_hash,
    }


def _describe_interface(contents: ExportContents) -> dict[str, Any]:
    """Return the part of the manifest whose digest the library holds."""
    try:
        result_spec = pytree.treespec_dumps(contents.interface.result_spec)
    except (NotImplementedError, TypeError):  # A class in the result was registered without a serialized name.
        result_spec = None
    inputs, outputs = _describe_ports(contents)
    return {
        "inputs": inputs,
        "outputs": outputs,
        "arguments": contents.interface.arguments,
        "results": contents.results,
        "torch_results": result_spec,
    }


def _describe_ports(contents: ExportContents) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    interface, inputs, outputs = contents.interface, [], []
    for index, port in enumerate(interface.inputs):
        ranges = [(*interface.get_size_bounds(size), int(size.subs(interface.example))) for size in port.sizes]
        inputs.append(_describe_port(port, index in contents.mutated_inputs, ranges))
    for port in contents.outputs:
        sizes = [int(size) if size.is_Integer else -1 for size in port.sizes]
        outputs.append(_describe_port(port, True, [(size, size, size) for size in sizes]))
    return inputs, outputs


def _describe_port(port: Port, is_written: bool, ranges: list[tuple[int, int, int]]) -> dict[str, Any]:
    return {
        "name": port.name,
        "dtype": port.dtype,
        "ndim": 0 if port.is_number else len(port.sizes),
        "is_number": port.is_number,
        "is_written": is_written,
        "low": [low for low, _, _ in ranges],
        "high": [high for _, high, _ in ranges],
        "example": [example for _, _, example in ranges],
    }


def _describe_program(contents: ExportContents) -> dict[str, Any]:
    """Return the template variables of program.h."""
    interface, scripts = contents.interface, contents.scripts
    c_names = {expression: f"s[{index}]" for index, expression in enumerate(interface.symbols)}
    sizes = [size for port in interface.inputs for size in port.sizes]
    size_names = [
        port.name if port.is_number else f"{port.name}.shape[{dimension}]"
        for port in interface.inputs
        for dimension in range(len(port.sizes))
    ]
    display_names = {
        expression: (sympy.Symbol(size_names[symbol.size_index], integer=True) - symbol.offset) / symbol.scale
        for expression, symbol in interface.symbols.items()
    }
    variants = [
        {
            "condition": " && ".join(render_c_expression(condition, c_names) for condition in variant.conditions)
            or "1",
            "output_sizes": [
                render_c_expression(variant.frozen.get_expression(size), c_names)
                for result in variant.frozen.trace.results
                for size in result.shape
            ],
        }
        for variant in contents.variants
    ]
    guards = contents.variants[0].frozen.trace.assumptions
    scalars = [(render_c_expression(number.formula, c_names), number.is_float) for number in scripts.numbers]
    inputs, outputs = _describe_ports(contents)
    return {
        "inputs": inputs,
        "outputs": outputs,
        "solutions": [
            f"floor_divide(actual[{symbol.size_index}] - {symbol.offset}, {symbol.scale})"
            for symbol in interface.symbols.values()
        ],
        "expected_sizes": [render_c_expression(size, c_names) for size in sizes],
        "size_constraints": [_describe_size(size, index, contents, display_names) for index, size in enumerate(sizes)],
        "scalars": [f"bitcast_to_i64({code})" if is_float else code for code, is_float in scalars],
        "variants": variants,
        "guards": [(render_c_expression(guard, c_names), str(guard.xreplace(display_names))) for guard in guards],
        "kernels": list(scripts.symbols),
        "messages": list(scripts.messages),
        **_describe_instruction_sets(contents),
        "interface_digest": compute_digest(_describe_interface(contents)),
        "state_bytes": scripts.state_bytes,
        "state_initializers": [(contents.weights.offsets[key], *rest) for key, *rest in scripts.initial_state],
    }


def _describe_instruction_sets(contents: ExportContents) -> dict[str, Any]:
    """Return the distinct encoded scripts, and for each instruction set the indices of its scripts."""
    script_indices: dict[bytes, int] = {}
    instruction_sets = [
        {
            "name": isa,
            "features": FEATURES[isa],
            "rank": rank_isas(is_intel=False).index(isa),
            "intel_rank": rank_isas(is_intel=True).index(isa),
            "scripts": [
                (script_indices.setdefault(encode_varints(words), len(script_indices)), len(words)) for words in scripts
            ],
        }
        for isa, scripts in reversed(list(contents.script_words.items()))
    ]
    return {"scripts": list(script_indices), "instruction_sets": instruction_sets}


def _describe_size(size: Any, size_index: int, contents: ExportContents, display_names: Mapping[Any, Any]) -> str:
    """Return the constraint on an input size, as error messages state it."""
    for symbol in contents.interface.symbols.values():
        if symbol.size_index == size_index:
            multiple = f"a multiple of {symbol.scale}"
            return f"{multiple} plus {symbol.offset}" if symbol.offset else multiple
    return str(size.xreplace(display_names))


def _format_c_array(values: Iterable[int]) -> str:
    return "{" + (", ".join(map(str, values)) or "0") + "}"


def _format_c_string(text: str | Iterable[int]) -> str:
    """Return a C string literal, escaping every byte that could end it or form a trigraph."""
    content = text.encode(errors="backslashreplace") if isinstance(text, str) else bytes(text)
    characters = (chr(byte) if 32 <= byte < 127 and chr(byte) not in '"\\?' else f"\\{byte:03o}" for byte in content)
    return '"' + "".join(characters) + '"'
