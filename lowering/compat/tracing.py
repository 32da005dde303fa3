"""Access to the tracers that are active while a backend compiles."""

from __future__ import annotations

import contextlib
import dis
from collections.abc import Iterator

import torch
from torch._dispatch.python import no_python_dispatcher
from torch._dynamo.exc import SkipFrame
from torch._guards import TracingContext
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.utils._python_dispatch import _disable_current_modes

__all__ = ["SkipFrame", "unset_fake_temporarily"]


@contextlib.contextmanager
def disable_tracing() -> Iterator[None]:
    """Run operators on real tensors with eager's kernels, hidden from every tracer and mode."""
    with _disable_current_modes(), no_python_dispatcher(), torch._C.DisableTorchFunction():
        yield


def has_traced_method_call(name: str) -> bool:
    """Return whether the Python code that Dynamo traced for the current graph calls a method `name`."""
    codes = {code for code in TracingContext.get_traced_code() or () if name in code.co_names}
    instructions = (
        instruction for code in codes for instruction in dis.get_instructions(code) if instruction.argval == name
    )
    # A method load is a LOAD_ATTR that also pushes `self`.
    return any("NULL|self" in instruction.argrepr for instruction in instructions)
