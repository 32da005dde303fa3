"""Support for `torch._dynamo.config.caching_precompile`, which saves Dynamo's bytecode with an artifact of each graph.

torch's key for such an entry names neither the backend nor its options. An artifact can reject the entry only by
raising while it is unpickled: after that, torch's recovery from an error fails.
"""

from __future__ import annotations

import inspect
import logging
import traceback
from collections.abc import Mapping
from typing import Any, NoReturn

import torch
from torch._dynamo import eval_frame, package
from torch._dynamo.backends.registry import lookup_backend
from torch._dynamo.precompile_context import BackendCacheArtifact, PrecompileContext

__all__ = ["BackendCacheArtifact"]


class _RejectedEntry(RuntimeError):
    pass


def take_backend_id(graph: torch.fx.GraphModule) -> str | None:
    """Remove and return the key under which Dynamo expects an artifact for `graph`, if it expects one.

    AOTAutograd would otherwise record its own cache entry as the artifact, which lacks uopc's code and checks.
    """
    backend_id: str | None = vars(graph).pop("_backend_id", None)
    return backend_id


def record_backend_artifact(artifact: BackendCacheArtifact[Any]) -> None:
    PrecompileContext.record_artifact(artifact)


def find_loading_arguments() -> Mapping[str, Any] | None:
    """Return the backend's arguments in the `torch.compile` that is loading an entry, or None if there is none."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code is eval_frame._TorchDynamoContext.__call__.__code__:
            backend = eval_frame.innermost_backend(frame.f_locals["self"].callback)
            if getattr(backend, "compiler_fn", backend) is not lookup_backend("uopc"):
                reject_entry("it was compiled by uopc, and this call has another backend")
            return getattr(backend, "kwargs", {})
    return None


def reject_entry(reason: str) -> NoReturn:
    """Make Dynamo treat the entry that it is unpickling as a miss, and log `reason` in place of its traceback."""

    logging.getLogger("uopc").info("Dynamo's precompiled entry is not used, since %s", reason)
    package.logger.addFilter(_is_unrelated_record)
    raise _RejectedEntry(reason)


def _is_unrelated_record(record: logging.LogRecord) -> bool:
    error = record.exc_info[1] if record.exc_info else None
    return not isinstance(error and error.__cause__, _RejectedEntry)
