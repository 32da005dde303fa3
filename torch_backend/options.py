"""The options of `torch.compile(..., backend="uopc", options={...})`, and torch's modes as presets of them."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

RENDERERS = ("auto", "native", "triton")


@dataclass(frozen=True)
class Options:
    autotune: bool = False  # Search each kernel's schedules by benchmarking them.
    autotune_seconds: float = 60.0  # The time budget of that search, per graph.
    cuda_graphs: bool = True  # Replay launch-bound graphs as CUDA graphs.
    freezing: bool = False  # Treat parameters as constants in inference, and fold and pack them once.
    renderer: str = "auto"  # The source language of GPU kernels: "native" (CUDA or HIP) or "triton".
    winograd: bool = False  # Allow Winograd's algorithm for 3x3 convolutions on a CPU. It is faster and less exact.

    @staticmethod
    def parse_arguments(mode: str | None = None, options: Mapping[str, Any] | None = None) -> Options:
        """Return the preset `mode` overridden by `options`, after validating every name and value."""
        if mode is not None and mode not in MODES:
            raise ValueError(f"uopc has no mode {mode!r}; the modes are {', '.join(MODES)}")
        overrides = {**MODES[mode or "default"], **(options or {})}
        defaults = dataclasses.asdict(Options())
        for key, value in overrides.items():
            if key not in defaults:
                raise ValueError(f"uopc has no option {key!r}; the options are {', '.join(defaults)}")
            expected_type = type(defaults[key])
            if type(value) is not expected_type and (expected_type, type(value)) != (float, int):
                raise TypeError(f"the uopc option {key!r} must be a {expected_type.__name__}, not {value!r}")
        parsed = Options(**overrides)
        if parsed.renderer not in RENDERERS:
            raise ValueError(f"uopc has no renderer {parsed.renderer!r}; the renderers are {', '.join(RENDERERS)}")
        if not parsed.autotune_seconds > 0:
            raise ValueError(f"the uopc option 'autotune_seconds' must be positive, not {parsed.autotune_seconds!r}")
        return parsed


MODES: dict[str, dict[str, Any]] = {
    "default": {},
    "reduce-overhead": {"cuda_graphs": True},
    "max-autotune": {"autotune": True},
    "max-autotune-no-cudagraphs": {"autotune": True, "cuda_graphs": False},
}
