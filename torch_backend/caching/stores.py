"""Stores that export cache entries to other machines: torch's cache artifacts, and precompiled functions."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from dataclasses import dataclass, field

from uopc.codegen.targets.base import Target
from uopc.codegen.targets.gpu import GpuTarget
from uopc.codegen.toolchain import cache

from ..compat.serialization import get_artifact_directory, record_artifact
from ..runtime import cpu
from ..runtime.gpu import launcher


@dataclass(eq=False)
class DriverTrackingStore:
    drivers: set[tuple[str, bool]] = field(default_factory=set)  # (cache tag, is GPU) of each driver in the store.


@dataclass(eq=False)
class MemoryStore(DriverTrackingStore):
    """An in-memory store that is pickled with a precompiled function."""

    entries: dict[str, bytes] = field(default_factory=dict)

    def get_entry(self, key: str) -> bytes | None:
        return self.entries.get(key)

    def put_entry(self, key: str, content: bytes) -> None:
        self.entries[key] = content


class ArtifactStore(DriverTrackingStore):
    """Records entries for `torch.compiler.save_cache_artifacts`, and reads those from `load_cache_artifacts`."""

    def get_entry(self, key: str) -> bytes | None:
        with contextlib.suppress(OSError):
            for path in get_artifact_directory(f"uopc-{key}").iterdir():
                if (content := cache.read_entry(path, key)) is not None:
                    return content
        return None

    def put_entry(self, key: str, content: bytes) -> None:
        record_artifact(f"uopc-{key}", cache.encode_entry(key, content))


ARTIFACT_STORE = ArtifactStore()


def add_drivers_to_store(targets: Iterable[Target]) -> None:
    """Add the native drivers of `targets` to the current store.

    A process memoises each driver, so a store that is created after the first build would otherwise never receive it.
    """
    if isinstance(store := cache.scope.store, DriverTrackingStore):
        for tag, is_gpu in {(cache.scope.tag, isinstance(target, GpuTarget)) for target in targets} - store.drivers:
            (launcher.load_shim if is_gpu else cpu.load_driver).__wrapped__()
            store.drivers.add((tag, is_gpu))
