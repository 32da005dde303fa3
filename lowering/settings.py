"""The global state that lowering depends on.

Lowering reads torch's flags and the environment only through `Settings`, and every cache key includes the whole
object. A new field is therefore part of every key. `tests/lowering/test_settings.py` rejects direct reads.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from uopc.codegen.targets.base import Target


@dataclass(frozen=True)
class Settings:
    """A snapshot of global state. Cache keys hash its `repr`, so each field must print its full value."""

    targets: Mapping[torch.device, Target]  # Operators on any other device fall back to ATen.
    cpu_capability: str  # Selects ATen's kernels, which define the int4 packing and the values of folded constants.
    default_dtype: torch.dtype  # `torch.result_type` also reads it, to promote an integer tensor and a Python float.
    is_deterministic: bool
