"""Draws short programs at realistic sizes. Program N is the same in every run."""

import contextlib
import math
import random
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._subclasses import FakeTensorMode

from benchmarks import measure

from . import steps

DTYPES = (*[torch.float32] * 14, *[torch.bfloat16] * 3, torch.float16, torch.float64, torch.int64)
WIDTHS = (2, 3, 4, 10, 16, 32, 50, 64, 100, 128, 256, 300, 768, 1000, 1024, 4096, 30_000)
MIN_ELEMENTS, MAX_ELEMENTS = 1 << 14, 1 << 22
MAX_FLOPS = 1 << 29  # So that a benchmark takes a fraction of a second.


@dataclass
class Program:
    lines: list[str] = field(default_factory=list)
    inputs: list[Callable[[], Tensor]] = field(default_factory=list)
    descriptions: list[str] = field(default_factory=list)
    backward: bool = False

    def build_function(self, repeats: int = 1) -> Callable[..., Tensor]:
        """Return the program, `repeats` times over. Each repeat starts from the first input plus the last mean."""
        names = ", ".join(f"a{n}" for n in range(len(self.inputs)))
        repeated_lines = ["x = a0 + x.float().mean().to(a0.dtype)", *self.lines] * (repeats - 1)
        scope = {"torch": torch, "F": F}
        exec("\n    ".join((f"def program({names}):", "x = a0", *self.lines, *repeated_lines, "return x")), scope)
        return scope["program"]  # type: ignore[return-value]

    def create_inputs(self) -> list[Tensor]:
        torch.manual_seed(0)
        tensors = [create_input() for create_input in self.inputs]
        return [value.requires_grad_(self.backward and value.is_floating_point()) for value in tensors]

    def __str__(self) -> str:
        suffix = ", backward" if self.backward else ""
        return f"{'; '.join(self.lines)}  # {', '.join(self.descriptions)}{suffix}"


def draw_program(seed: int, other_sizes: bool = False) -> Program:
    """Return the program of `seed`. With `other_sizes`, its input has another shape, and its text may differ."""
    rng = random.Random(seed)
    rank, dtype = rng.choice((1, 2, 2, 2, 3, 3, 4, 4, 4)), rng.choice(DTYPES)
    shape, layout = _draw_shape(rng, rank), rng.choice(("plain",) * 6 + ("permuted", "permuted", "sliced"))
    if other_sizes:
        shape = _draw_shape(random.Random(-seed), rank, min_elements=64)
    program = Program(backward=rng.random() < 0.3 and dtype.is_floating_point)
    program.inputs.append(lambda: _apply_layout(_draw_values(shape, dtype), layout))
    program.descriptions.append(f"{layout} {dtype}{list(shape)}".replace("torch.", ""))
    length = rng.choice((1, 1, 1, 2, 2, 3, 4))
    with FakeTensorMode(shape_env=torch.fx.experimental.symbolic_shapes.ShapeEnv()):
        x = program.inputs[0]()
        for _ in range(40):
            categories = (*steps.ANY_SHAPE, *[steps.IMAGE_OPERATORS] * 5) if x.ndim == 4 else steps.ANY_SHAPE
            writes = not program.lines and not program.backward and rng.random() < 0.06
            step = rng.choice(steps.MUTATIONS if writes else rng.choice(categories))
            step_seed = rng.random()
            with contextlib.suppress(Exception):  # The step is invalid for this tensor.
                x = _append_step(program, step, x, random.Random(step_seed))
            if len(program.lines) == length or not x.ndim:
                break
    program.backward = program.backward and x.is_floating_point()
    return program


def _append_step(program: Program, step: str, x: Tensor, rng: random.Random) -> Tensor:
    new_inputs: dict[str, tuple[Callable[[], Tensor], str]] = {}

    def add_input(shape: tuple[int, ...], create_input: Callable[[], Tensor]) -> str:
        assert math.prod(shape) <= MAX_ELEMENTS
        new_inputs[name := f"a{len(program.inputs) + len(new_inputs)}"] = create_input, str(list(shape))
        return name

    dtype = x.dtype
    names: dict[str, Any] = {
        "s": tuple(x.shape),
        "d": rng.randrange(x.ndim),
        "k": rng.randint(1, 3),
        "n": rng.choice(WIDTHS[2:13]),
        "prod": math.prod,
        "new": lambda *shape: add_input(shape, lambda: _draw_values(shape, dtype)),
        "ids": lambda limit, *shape: add_input(shape, lambda: torch.randint(limit, shape)),
        "mask": lambda *shape: add_input(shape, lambda: torch.rand(shape) < 0.5),
    }
    text = re.sub(r"\{(.*?)\}", lambda match: str(eval(match[1], names)), step)
    scope = {"torch": torch, "F": F, "x": x, **{name: create_input() for name, (create_input, _) in new_inputs.items()}}
    results: list[Tensor] = []
    flops = measure.count_flops(lambda: results.append(eval(text, scope)))
    # Without dedicated instructions, eager multiplies narrow floats and integers a hundred times more slowly.
    assert flops <= (MAX_FLOPS if dtype in (torch.float32, torch.float64) else MAX_FLOPS // 32)
    assert 0 < results[0].numel() <= 2 * MAX_ELEMENTS
    program.lines.append(f"x = {text}")
    program.inputs += (create_input for create_input, _ in new_inputs.values())
    program.descriptions += (description for _, description in new_inputs.values())
    return results[0]


def _draw_shape(rng: random.Random, rank: int, min_elements: int = MIN_ELEMENTS) -> tuple[int, ...]:
    elements = min_elements * (MAX_ELEMENTS / min_elements) ** rng.random()
    if rank == 4:
        batch, channels = rng.choice((1, 2, 8, 32)), rng.choice((1, 3, 3, 16, 24, 64, 256))
        side = max(round(math.sqrt(elements / batch / channels)), 4)
        return batch, channels, side, rng.choice((side, side + side // 3))
    inner = [rng.choice([width for width in WIDTHS if 2 * width <= elements])] if rank > 1 else []
    outer = [rng.choice((2, 4, 16, 60))] if rank > 2 else []
    return *outer, max(round(elements / math.prod((*outer, *inner))), 2), *inner


def _draw_values(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.randn(shape).to(dtype) if dtype.is_floating_point else torch.randint(-99, 99, shape).to(dtype)


def _apply_layout(x: Tensor, layout: str) -> Tensor:
    if layout == "sliced":
        return F.pad(x, (0, 3))[..., : x.shape[-1]]
    dim = 1 if x.ndim == 4 else max(x.ndim - 2, 0)
    return x.movedim(dim, -1).contiguous().movedim(-1, dim) if layout == "permuted" else x
