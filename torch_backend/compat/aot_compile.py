"""Support for `torch.compile(...).aot_compile`, which calls a backend differently than Dynamo does."""

from __future__ import annotations

import contextlib
import contextvars
import inspect
import traceback
from collections.abc import Iterator

from torch._dynamo import aot_compile, symbolic_convert
from torch._dynamo.aot_compile_types import SerializableCallable
from torch._guards import TracingContext

__all__ = ["SerializableCallable"]

IS_IN_AOT_COMPILE = contextvars.ContextVar("inside aot_compile", default=False)


@contextlib.contextmanager
def enter_aot_compile() -> Iterator[bool]:
    """Yield whether the caller is `aot_compile`, and if so fill in its tracing context.

    `aot_compile` calls the backend after Dynamo has finished, with an empty tracing context.
    """
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    caller = next((frame for frame in frames if frame.f_code is aot_compile.aot_compile_fullgraph.__code__), None)
    if caller is None or hasattr(symbolic_convert.tls, "current_tx"):
        yield False
        return
    TracingContext.get().traced_code.extend(caller.f_locals["graph_capture_output"].traced_code)
    token = IS_IN_AOT_COMPILE.set(True)
    try:
        yield True
    finally:
        IS_IN_AOT_COMPILE.reset(token)
        symbolic_convert.TensorifyState.clear()
