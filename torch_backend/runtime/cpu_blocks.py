"""Allocates large CPU tensors, reusing the memory of recent ones that have been freed.

The C library returns large blocks to the system when they are freed, and the page faults on fresh ones cost several
times what most kernels do. A block here is an ordinary storage, which is reused only while nothing else
refers to it.
"""

from __future__ import annotations

import ctypes
import math
import mmap
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..compat.profiler import is_profiler_enabled
from ..compat.tensors import empty_strided_cpu, get_storage_use_count, reinterpret

LARGE_BYTES = 1 << 20  # The C library reuses smaller blocks well enough.
HUGE_PAGE_BYTES = 1 << 22  # A smaller block may not cover one whole huge page.
MAX_CACHED_BYTES = 1 << 28  # Bounds the memory that stays allocated after a program has freed all its results.
MAX_IDLE_BYTES = 1 << 26  # Bounds the idle memory kept when a block is added, which raises peak usage.
MAX_BLOCKS = 32  # Each allocation scans them all.

_madvise = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int)(
    ("madvise", ctypes.CDLL(None))
)


def allocate_on_huge_pages(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    tensor: torch.Tensor = empty_strided_cpu(shape, strides, dtype)
    if (size := tensor.nbytes) >= HUGE_PAGE_BYTES:
        start = tensor.data_ptr()
        _madvise(start - start % mmap.PAGESIZE, size, mmap.MADV_HUGEPAGE)
    return tensor


class _Block:
    __slots__ = ("idle_counts", "layout", "size", "storage", "tensor")

    def __init__(self, layout: tuple[Any, ...]) -> None:
        with torch.inference_mode():  # Aliases of an inference tensor take the mode in which they are created.
            self.tensor = allocate_on_huge_pages(*layout)
        self.layout, self.storage = layout, self.tensor.untyped_storage()
        self.size = self.storage.nbytes()
        self.idle_counts = get_storage_use_count(self.storage), sys.getrefcount(self.storage)

    def is_idle(self, tensor_count: int = 0) -> bool:
        """Return whether only `tensor_count` other tensors, and no Python reference, use the storage."""
        return (get_storage_use_count(self.storage) - tensor_count, sys.getrefcount(self.storage)) == self.idle_counts

    def is_intact(self) -> bool:
        """Return whether no owner has resized the storage, made it non-resizable or moved it to shared memory."""
        return self.storage.resizable() and not self.storage.is_shared() and self.storage.nbytes() == self.size


_blocks: tuple[_Block, ...] = ()  # Newest first. Replaced atomically, with no lock: a lost update only frees a block.


def create_caching_allocator() -> Callable[[Sequence[int], Sequence[int], torch.dtype], torch.Tensor]:
    """Return an allocator for one tensor of a graph. It caches memory after two consecutive calls with one shape."""
    last_shape = None

    def allocate_large(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        nonlocal last_shape
        layout, is_same_shape, last_shape = (shape, strides, dtype), shape == last_shape, shape
        is_profiled = is_profiler_enabled()  # A profile shows each tensor being allocated and freed.
        tensor: torch.Tensor
        for block in () if is_profiled else _blocks:
            if block.layout == layout and block.is_idle():
                tensor = reinterpret(block.tensor, shape, strides, 0)
                if block.is_idle(tensor_count=1) and block.is_intact():  # Another thread may have taken it too.
                    return tensor
        if is_same_shape and not is_profiled and LARGE_BYTES <= math.prod(shape) * dtype.itemsize <= MAX_CACHED_BYTES:
            block = _Block(layout)
            tensor = reinterpret(block.tensor, shape, strides, 0)
            _add_block(block)
            return tensor
        return allocate_on_huge_pages(*layout)

    return allocate_large


def _add_block(new_block: _Block) -> None:
    """Add `new_block` to the cache, and evict the oldest blocks that exceed a limit."""
    global _blocks
    retained: list[_Block] = []
    total_bytes = idle_bytes = 0
    for block in (new_block, *_blocks):
        block_idle_bytes = block.size if block.is_idle() else 0
        fits = len(retained) < MAX_BLOCKS and total_bytes + block.size <= MAX_CACHED_BYTES
        if fits and idle_bytes + block_idle_bytes <= MAX_IDLE_BYTES and block.is_intact():
            retained.append(block)
            total_bytes, idle_bytes = total_bytes + block.size, idle_bytes + block_idle_bytes
    _blocks = tuple(retained)


def release_blocks() -> None:
    global _blocks
    _blocks = ()
