"""Writes the weights file in the safetensors format. The `safetensors` library cannot align tensors."""

from __future__ import annotations

import hashlib
import json
import struct
from pathlib import Path
from typing import Any

import torch

ALIGNMENT = 64  # A cache line, and the widest vector.
PAGE_BYTES = 4096
_METADATA = "__metadata__"
_DTYPES = {
    **{torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16", torch.bool: "BOOL"},
    **{torch.int64: "I64", torch.int32: "I32", torch.int16: "I16", torch.int8: "I8"},
}


def view_as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Return the bytes from the first element of `tensor` to its last."""
    last_offset = sum((extent - 1) * stride for extent, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided((last_offset + 1 if tensor.numel() else 0,), (1,)).view(torch.uint8)


class WeightTable:
    """Deduplicates tensors whose bytes are a prefix of another's, as panels that differ only in their padding are."""

    def __init__(self) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self._names_by_prefix: dict[bytes, list[str]] = {}

    def add_tensor(self, name: str, tensor: torch.Tensor) -> str:
        """Add `tensor`, and return its name in the file."""
        content = view_as_bytes(tensor)
        tensor = tensor if tensor.is_contiguous() and tensor.dtype in _DTYPES else content
        candidate_names = self._names_by_prefix.setdefault(content[:PAGE_BYTES].numpy().tobytes(), [])
        for candidate in candidate_names:
            other = view_as_bytes(self.tensors[candidate])
            if torch.equal(content[: len(other)], other[: len(content)]):
                if len(content) > len(other):
                    self.tensors[candidate] = tensor
                return candidate
        if name in self.tensors or name == _METADATA:
            name = f"{name}#{len(self.tensors)}"
        candidate_names.append(name)
        self.tensors[name] = tensor
        return name


class WeightsFile:
    def __init__(self, weights: WeightTable) -> None:
        self._entries: dict[str, dict[str, Any]] = {}
        self._contents: list[torch.Tensor] = []
        self._end = 0
        starts = {name: self._append_tensor(name, tensor) for name, tensor in weights.tensors.items()}
        digest = hashlib.sha256(repr(starts).encode())
        for content in self._contents:
            digest.update(content.numpy().data)
        text = json.dumps({_METADATA: {"uopc": digest.hexdigest()}, **self._entries}, separators=(",", ":")).encode()
        text += b" " * (-(len(text) + 8) % PAGE_BYTES)
        self._header = struct.pack("<Q", len(text)) + text
        self.offsets = {name: len(self._header) + start for name, start in starts.items()}
        self.size = len(self._header) + self._end
        # Ends with the digest, so it identifies the file.
        self.header_prefix = self._header[: self._header.index(b"}", 8)]

    def write_file(self, path: Path) -> None:
        with path.open("wb") as file:
            file.write(self._header)
            file.writelines(content.numpy().data for content in self._contents)

    def _append_tensor(self, name: str, tensor: torch.Tensor) -> int:
        """Append `tensor` at the next aligned offset in the data section, and return that offset."""
        padding = torch.zeros(-self._end % ALIGNMENT, dtype=torch.uint8, device="cpu")
        for entry_name, part in ((f"#padding at {self._end}", padding), (name, tensor)):
            if part.numel():
                data_offsets = [self._end, self._end + part.nbytes]
                self._entries[entry_name] = {
                    "dtype": _DTYPES.get(part.dtype, "U8"),
                    "shape": part.shape,
                    "data_offsets": data_offsets,
                }
                self._contents.append(view_as_bytes(part))
                self._end = data_offsets[1]
        return self._end - tensor.nbytes
