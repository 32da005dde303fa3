"""Runs the exported model in this directory on NumPy arrays. It needs neither torch nor uopc.

import model
run = model.load()
result = run(x)
"""

from __future__ import annotations

import collections
import ctypes
import functools
import hashlib
import json
import operator
import os
import platform
import struct
import weakref
from collections.abc import Mapping, Sequence
from ctypes import c_char_p, c_int, c_void_p
from pathlib import Path
from typing import Any

import numpy as np

FORMAT, VERSION = "uopc-export", 1
MANIFEST, WEIGHTS = "manifest.json", "weights.safetensors"
MAX_DIMENSIONS = 16
DTYPES = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "bfloat16", "float32", "float64"),
)
_MAX_CACHED_SHAPES = 1024
_TENSOR = struct.Struct(f"Qii{MAX_DIMENSIONS}q")  # The C structure `model_tensor`.
CHECKSUM_MARKER = b"uopc-sha256:"  # source/Makefile appends this and the checksum to a rebuilt library.
_ELF_HEADER = struct.Struct("<4s36xQ10xHHH")  # The magic number, e_shoff, e_shentsize, e_shnum and e_shstrndx.
_ELF_SECTION = struct.Struct("<4xI16xQQ24x")  # sh_type, sh_offset and sh_size.
_SHT_STRTAB, _SHT_NOBITS, _MFD_CLOEXEC = 3, 8, 1
_LIBRARIES: dict[bytes, ctypes.CDLL] = {}  # By digest, so that the models of one library share its thread pool.


class BadArgumentError(ValueError, TypeError, RuntimeError):
    """An argument has the wrong structure, dtype or shape."""


class BadIndexError(IndexError, RuntimeError):
    """An index tensor holds a value that is out of range."""


class LoadError(RuntimeError):
    """The directory does not hold an intact export that this machine can run."""


# Indexed by the C status code.
_ERROR_TYPES = (RuntimeError, BadArgumentError, BadArgumentError, BadIndexError, RuntimeError, MemoryError)


def load(folder: str | os.PathLike[str] | None = None) -> Model:
    """Load the export in `folder`, by default this file's directory. Each loaded model has its own state."""
    return Model(Path(__file__).parent if folder is None else Path(folder))


class Model:
    """Takes the exported program's arguments. NumPy has no bfloat16, so such tensors are passed as float32."""

    def __init__(self, directory: Path) -> None:
        self.manifest = _read_manifest(directory)
        try:
            library, name = _load_library(directory, self.manifest), self.manifest["name"]
            interface, get_interface_digest = self.manifest["interface"], library[f"{name}_interface_digest"]
        except (AttributeError, KeyError, TypeError) as error:
            raise LoadError(f"{directory / MANIFEST} is damaged: {error!r}") from None
        get_interface_digest.restype = c_char_p
        if get_interface_digest().decode() != compute_digest(interface):
            raise LoadError(
                f"{directory / MANIFEST} does not match the library: one is damaged, or from another export"
            )
        self._inputs, self._outputs = interface["inputs"], interface["outputs"]
        self._argument_tree, self._result_tree = interface["arguments"], interface["results"]

        def bind_function(suffix: str, result_type: Any, *argument_types: Any) -> Any:
            return ctypes.CFUNCTYPE(result_type, *argument_types)((f"{name}_{suffix}", library))

        self._get_last_error = bind_function("last_error", c_char_p)
        self._set_threads = bind_function("set_threads", c_int, c_int)
        self._reset = bind_function("reset", c_int, c_void_p)
        self._compute_output_shapes = bind_function("output_shapes", c_int, c_void_p, c_int, c_void_p, c_int)
        self._run = bind_function("run", c_int, c_void_p, c_void_p, c_int, c_void_p, c_int)
        has_cpu_quota = hasattr(library, f"{name}_cpu_quota")  # The libraries of uopc 0.2 lack this function.
        self._get_cpu_quota = bind_function("cpu_quota", c_int) if has_cpu_quota else lambda: 0
        self._handle = bind_function("load", c_void_p, c_char_p)(os.fsencode(directory))
        if not self._handle:
            raise LoadError(os.fsdecode(self._get_last_error()))
        # The model is not freed at exit, when another thread may still be running it.
        weakref.finalize(self, bind_function("free", None, c_void_p), self._handle).atexit = False
        self.instruction_set: str = bind_function("instruction_set", c_char_p, c_void_p)(self._handle).decode()
        self._written_indices = [index for index, port in enumerate(self._inputs) if port["is_written"]]
        self._scalar_indices = [index for index, port in enumerate(self._inputs) if port["is_number"]]
        self._is_flat = all(child["kind"] == "tensor" for child in self._argument_tree["children"])
        self._shape_cache: dict[tuple[Any, ...], tuple[Any, list[tuple[int, ...]]]] = {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        is_flat_call = self._is_flat and not kwargs and len(args) == len(self._inputs)
        leaves = args if is_flat_call else self._flatten_arguments(args, kwargs)
        inputs = [*map(self._convert_input, leaves, self._inputs)]
        key = tuple([x.shape for x in inputs] + [int(inputs[index]) for index in self._scalar_indices])
        pack_descriptors, shapes = self._shape_cache.get(key) or self._plan_call(key, inputs)
        outputs = [*map(self._allocate_output, shapes, self._outputs)]
        input_descriptors = pack_descriptors(*map(self._get_address, inputs))
        output_descriptors = pack_descriptors(*map(self._get_address, outputs), is_output=True)
        if status := self._run(self._handle, input_descriptors, len(inputs), output_descriptors, len(outputs)):
            raise self._create_error(status)
        for index in self._written_indices:
            self._write_back(leaves[index], inputs[index], self._inputs[index])
        return self._build_result(outputs)

    def __reduce__(self) -> Any:
        raise TypeError("an exported model cannot be copied or pickled: load it again")

    def set_threads(self, count: int) -> None:
        """Set the thread count of every model that was loaded from this library."""
        if status := self._set_threads(max(min(count, 1 << 30), -1)):
            raise self._create_error(status)

    def reset(self) -> None:
        """Restore the state, such as a key-value cache, to its value at export."""
        if status := self._reset(self._handle):
            raise self._create_error(status)

    def _create_error(self, status: int) -> Exception:
        return _ERROR_TYPES[status](os.fsdecode(self._get_last_error()))

    def _plan_call(self, key: tuple[Any, ...], inputs: Sequence[Any]) -> tuple[Any, list[tuple[int, ...]]]:
        """Cache under `key`, and return, a function from addresses to C tensor descriptors, and the output shapes."""
        input_descriptors = b""
        for array, port in zip(inputs, self._inputs):
            padded_shape = (*array.shape, *[0] * MAX_DIMENSIONS)[:MAX_DIMENSIONS]
            dtype_code = DTYPES.index(port["dtype"])
            input_descriptors += _TENSOR.pack(self._get_address(array), dtype_code, array.ndim, *padded_shape)
        output_descriptors = ctypes.create_string_buffer(_TENSOR.size * len(self._outputs))
        status = self._compute_output_shapes(input_descriptors, len(inputs), output_descriptors, len(self._outputs))
        if status:
            raise self._create_error(status)
        shapes = [tuple(sizes[:ndim]) for _, _, ndim, *sizes in _TENSOR.iter_unpack(output_descriptors.raw)]
        # Everything after a descriptor's address is the same in each call with these shapes.
        input_tails, output_tails = (
            [packed[start + 8 : start + _TENSOR.size] for start in range(0, len(packed), _TENSOR.size)]
            for packed in (input_descriptors, output_descriptors.raw)
        )

        def pack_descriptors(*addresses: int, is_output: bool = False) -> bytes:
            tails = output_tails if is_output else input_tails
            return b"".join([address.to_bytes(8, "little") + tail for address, tail in zip(addresses, tails)])

        if len(self._shape_cache) >= _MAX_CACHED_SHAPES:
            self._shape_cache.clear()
        return self._shape_cache.setdefault(key, (pack_descriptors, shapes))

    # Nested arguments and results

    def _flatten_arguments(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        names = self._argument_tree["keys"]
        if len(args) > len(names) or not kwargs.keys().isdisjoint(names[: len(args)]):
            raise BadArgumentError(f"the model takes each of the arguments {names} once")
        leaves: list[Any] = []
        self._collect_leaves(self._argument_tree, {**dict(zip(names, args)), **kwargs}, leaves)
        return leaves

    def _collect_leaves(self, tree: Mapping[str, Any], value: Any, leaves: list[Any]) -> None:
        if tree["kind"] == "tensor":
            leaves.append(value)
        elif tree["kind"] == "constant":
            is_scalar = isinstance(value, (bool, int, float, str, type(None), np.generic))
            if not is_scalar or (value != tree["value"] and repr(value) != repr(tree["value"])):
                raise BadArgumentError(f"{tree['name']!r} was exported as the constant {tree['value']!r}")
        else:
            children = self._get_children(tree, value)
            if children is None or children.keys() != set(tree["keys"]):
                expected = "the model takes"
                if tree["name"]:
                    expected = f"{tree['name']!r} must be a {tree.get('class', tree['kind'])} with"
                actual = type(value).__name__ if children is None else list(children)
                raise BadArgumentError(f"{expected} {tree['keys']}, not {actual}")
            for key, subtree in zip(tree["keys"], tree["children"]):
                self._collect_leaves(subtree, children[key], leaves)

    def _get_children(self, tree: Mapping[str, Any], value: Any) -> Mapping[Any, Any] | None:
        if isinstance(value, Mapping):
            return value
        if isinstance(value, (tuple, list)):
            is_positional = tree["kind"] != "dict" and len(value) == len(tree["keys"])
            return dict(zip(tree["keys"] if is_positional else range(len(value)), value))
        if tree["kind"] != "object":
            return None
        return {key: getattr(value, key) for key in tree["keys"] if isinstance(key, str) and hasattr(value, key)}

    def _build_result(self, outputs: Sequence[Any]) -> Any:
        return self._unflatten_outputs(self._result_tree, outputs)

    def _unflatten_outputs(self, tree: Mapping[str, Any], outputs: Sequence[Any]) -> Any:
        kind = tree["kind"]
        if kind == "tensor":
            output, port = outputs[tree["place"]], self._outputs[tree["place"]]
            return output.item() if port["is_number"] else self._convert_output(output, port)
        if kind == "constant":
            return tree["value"]
        children = [self._unflatten_outputs(subtree, outputs) for subtree in tree["children"]]
        if kind == "namedtuple":
            return _create_namedtuple(tree["class"], *tree["keys"])(*children)
        if kind == "tuple":
            return tuple(children)
        return children if kind == "list" else dict(zip(tree["keys"], children))

    # Arrays

    def _convert_input(self, value: Any, port: Mapping[str, Any]) -> Any:
        """Return `value` as a contiguous array with the dtype of `port`."""
        if port["is_number"]:
            return np.array(convert_integer(value, port), np.int64)
        dtype = "float32" if port["dtype"] == "bfloat16" else port["dtype"]
        if not isinstance(value, (np.ndarray, np.generic)) or value.dtype != dtype:
            actual = getattr(value, "dtype", f"a {type(value).__name__}")
            raise BadArgumentError(
                f"the input {port['name']!r} must be a NumPy array with the dtype {dtype}, not {actual}"
            )
        if port["is_written"] and not value.flags.writeable:
            raise BadArgumentError(f"the model writes to the input {port['name']!r}, which is read-only")
        is_usable = value.flags.c_contiguous and value.flags.aligned and value.ndim
        array: Any = value if is_usable else np.array(value, order="C")
        if port["dtype"] != "bfloat16":
            return array
        bits = array.view(np.uint32).astype(np.uint64)
        rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16  # To nearest, ties to even.
        return np.where(np.isnan(array), 0x7FC0, rounded).astype(np.uint16)

    def _allocate_output(self, shape: Sequence[int], port: Mapping[str, Any]) -> Any:
        return np.empty(shape, "uint16" if port["dtype"] == "bfloat16" else port["dtype"])

    def _convert_output(self, array: Any, port: Mapping[str, Any]) -> Any:
        if port["dtype"] != "bfloat16":
            return array
        return np.asarray(array.astype(np.uint32) << np.uint32(16)).view(np.float32)

    def _write_back(self, argument: Any, converted: Any, port: Mapping[str, Any]) -> None:
        if converted is not argument:
            argument[...] = self._convert_output(converted, port)

    @staticmethod
    def _get_address(array: Any) -> int:
        return int(array.ctypes.data)


def convert_integer(value: Any, port: Mapping[str, Any]) -> int:
    if not hasattr(value, "__index__") or abs(operator.index(value)) >> 63:
        raise BadArgumentError(f"the input {port['name']!r} must be an integer of 64 bits, not {value!r}")
    return operator.index(value)


@functools.cache
def _create_namedtuple(name: str, *fields: str) -> Any:
    return collections.namedtuple(name, fields, rename=True)


def _read_manifest(directory: Path) -> dict[str, Any]:
    path = directory / MANIFEST
    try:
        manifest: dict[str, Any] = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise LoadError(f"cannot read {path}: {error}") from None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise LoadError(f"{path} is not the manifest of a uopc export")
    if manifest.get("version") not in range(1, VERSION + 1):
        raise LoadError(
            f"{path} has the format version {manifest.get('version')!r}, and this loader reads up to {VERSION}"
        )
    return manifest


def compute_digest(interface: Any) -> str:
    return hashlib.sha256(json.dumps(interface, sort_keys=True).encode()).hexdigest()


def _load_library(directory: Path, manifest: Mapping[str, Any]) -> ctypes.CDLL:
    if manifest["architecture"] != platform.machine():
        raise LoadError(f"the model is for {manifest['architecture']} processors, and this one is {platform.machine()}")
    path = directory / f"lib{manifest['name']}.so"
    try:
        content = path.read_bytes()
        digest = hashlib.sha256(content).digest()
        # The dynamic linker crashes on a damaged library.
        if digest.hex() != manifest["library"]["sha256"] and not _is_rebuilt(content, manifest["library"]["bytes"]):
            raise LoadError(
                f"{path} is truncated, damaged, or from another export: it matches neither the checksum in {MANIFEST} "
                "nor one from source/Makefile"
            )
        if digest not in _LIBRARIES:
            _LIBRARIES.setdefault(digest, _load_from_memory(content, digest))
        return _LIBRARIES[digest]
    except (OSError, ValueError) as error:
        raise LoadError(f"cannot load {path}: {error}") from None


def _is_rebuilt(library: bytes, original_size: int) -> bool:
    """Return whether `library`, which differs from the manifest's, is an intact build of the export's source."""
    body, marker, checksum = library.rpartition(CHECKSUM_MARKER)
    if marker:
        return checksum == hashlib.sha256(body).hexdigest().encode()
    # The Makefiles of uopc 0.2 and other build systems append no checksum, so only the structure can be verified.
    return len(library) != original_size and _is_complete_elf(library)


def _is_complete_elf(content: bytes) -> bool:
    """Return whether the ELF sections end exactly where `content` does, which an insertion or a deletion breaks."""
    try:
        magic, table_offset, entry_size, section_count, names_index = _ELF_HEADER.unpack_from(content)
        table_end = table_offset + entry_size * section_count
        sections = list(_ELF_SECTION.iter_unpack(content[table_offset:table_end]))
        if magic != b"\x7fELF" or len(sections) != section_count or sections[names_index][0] != _SHT_STRTAB:
            return False
    except (struct.error, IndexError):
        return False
    ends = [offset + size for kind, offset, size in sections if kind != _SHT_NOBITS]
    return bool(max(table_end, *ends) == len(content))


def _load_from_memory(content: bytes, digest: bytes) -> ctypes.CDLL:
    """Load a copy of the verified bytes. Given the file's path, dlopen would expand `$LIB` and `$ORIGIN` in it."""
    # Python lacks `os.memfd_create` if it was built against an old C library, as conda's is.
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"uopc-export", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), f"memfd_create failed: {os.strerror(ctypes.get_errno())}")
    with open(descriptor, "wb") as file:
        file.write(content)
        file.flush()
        # dlopen identifies a library by its path and descriptors are reused, so the path encodes the digest.
        encoded_digest = "".join("./" if bit == "1" else "/" for bit in f"{int.from_bytes(digest, 'big'):0256b}")
        try:
            return ctypes.CDLL(f"/proc/self/fd/{encoded_digest}{descriptor}")
        except OSError as error:
            raise OSError(str(error).replace(encoded_digest, "")) from None
