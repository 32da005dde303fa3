"""uopc: a small, fast compiler backend. Use it as `torch.compile(model, backend="uopc")`.

`backend.py` is the entry point, and `compiler.py` is the pipeline for one graph. `runtime` launches the kernels.
`kernel` is the API for custom kernels, and `tools` has `uopc.explain`, `uopc.check` and the command line.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from . import kernel
    from .compiler import CompileError
    from .counters import statistics
    from .exporting.errors import ExportError
    from .exporting.library import export
    from .exporting.loading import load
    from .options import Options
    from .tools.checker import Mismatch, check
    from .tools.report import Report, explain

# Imported lazily, so that `uopc.codegen` can be imported without torch. No submodule may have one of these names.
_DEFINING_MODULES = {
    "CompileError": "compiler",
    "ExportError": "exporting.errors",
    "Mismatch": "tools.checker",
    "Options": "options",
    "Report": "tools.report",
    "check": "tools.checker",
    "explain": "tools.report",
    "export": "exporting.library",
    "load": "exporting.loading",
    "statistics": "counters",
}
__all__ = [
    "CompileError",
    "ExportError",
    "Mismatch",
    "Options",
    "Report",
    "check",
    "explain",
    "export",
    "kernel",
    "load",
    "statistics",
]


def __getattr__(name: str) -> Any:
    if name == "kernel":
        return importlib.import_module("uopc.kernel")
    if name not in _DEFINING_MODULES:
        raise AttributeError(f"module 'uopc' has no attribute {name!r}")
    return getattr(importlib.import_module(f"uopc.{_DEFINING_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
