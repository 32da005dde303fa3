"""Map the stack trace of an operator to the line of user code that called it."""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from .compat.operators import OpOverload, get_schema
from .plan import Origin

_FRAME = re.compile(r'^ *File "(.*)", line (\d+), in (.*)(?:\n(?! *File ") +(.*))?', re.MULTILINE)
_LIBRARIES = (Path(torch.__file__).parent, *map(Path, sys.modules["uopc"].__path__))
_INDEX_PARAMETER = re.compile(r"ind(ex|ices)|target|off(set)?s|lengths")  # The schema names of index arguments.


class SourceLine(NamedTuple):
    file: str
    number: int
    function: str
    code: str

    def __str__(self) -> str:
        return f"{self.file}:{self.number}: {self.code}".rstrip()


def find_source_lines(origins: Iterable[Origin]) -> list[SourceLine]:
    """Return, for each of `origins`, the innermost frame outside torch and uopc, or else its innermost frame."""
    return list(dict.fromkeys(line for origin in origins if (line := _find_source_line(origin.stack_trace))))


@functools.lru_cache(maxsize=256)  # The layers of a model have the same stack traces.
def _find_source_line(stack_trace: str) -> SourceLine | None:
    frames = [SourceLine(file, int(n), name, code) for file, n, name, code in _FRAME.findall(stack_trace)]
    user_frames = (f for f in reversed(frames) if not any(map(Path(f.file).is_relative_to, _LIBRARIES)))
    return next(user_frames, frames[-1] if frames else None)


def describe_origins(origins: Iterable[Origin]) -> str:
    descriptions = (" at ".join((origin.operator, *map(str, find_source_lines([origin])))) for origin in origins)
    return "; or ".join(dict.fromkeys(descriptions))


def find_indexing_origins(origins: Sequence[Origin]) -> tuple[Origin, ...]:
    """Return the `origins` that take an index tensor, which may have been out of bounds, or all if there is none."""
    return tuple(origin for origin in origins if _takes_indices(origin.operator)) or tuple(origins)


def _takes_indices(name: str) -> bool:
    operator = functools.reduce(getattr, name.split("."), torch.ops) if name.count(".") == 2 else None
    if not isinstance(operator, OpOverload):
        return name.startswith("flex_attention")
    return any(
        _INDEX_PARAMETER.search(argument.name) and "Tensor" in str(argument.type)
        for argument in get_schema(operator).arguments
    )
