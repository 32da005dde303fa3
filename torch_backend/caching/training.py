"""Warm starts of training graphs, through AOTAutograd's own cache.

Its entries hold torch's wrappers and uopc's cache keys. The machine code stays in uopc's size-limited cache.
"""

from __future__ import annotations

import contextvars
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from uopc.codegen.toolchain import cache

from ..compat.aot_autograd import BypassAOTAutogradCache, OutputCode
from ..compat.serialization import get_torch_cache_directory

BoxedFunction = Callable[[list[Any]], Any]
# Rebuilds the function of a deserialised `CompiledGraph` from its role and record. Returns None if uopc has evicted the
# entry.
RESTORER: contextvars.ContextVar[Callable[[str, Any], BoxedFunction | None]] = contextvars.ContextVar("restorer")


@dataclass
class CompiledGraph(OutputCode):
    """A compiled graph, in the interface through which AOTAutograd calls and caches it."""

    role: str
    function: Any
    record: Any  # The argument of `RESTORER`, or None if the graph cannot be cached.
    _boxed_call: bool = True  # An instance field, since torch's decorators do not copy class attributes.

    def __call__(self, inputs: Any) -> Any:
        return self.function(inputs)

    def prepare_for_serialization(self) -> None:
        if self.record is None:
            raise BypassAOTAutogradCache("uopc has no cache key for this graph")
        self.function = None

    def post_compile(self, *_: Any, **__: Any) -> None:
        self.function = RESTORER.get()(self.role, self.record)
        if self.function is None:
            raise BypassAOTAutogradCache("the graph was evicted from uopc's cache")


def is_torch_cache_trusted() -> bool:
    """Return whether no other user can write to torch's cache directory, whose entries are pickles."""
    try:
        return bool(cache.resolve_trusted_directory(Path(get_torch_cache_directory())))
    except OSError:
        return False
