"""Draws a program line by line, running each line eagerly to learn whether it is valid and what it returns."""

import contextlib
import math
import random
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from .program_operations import DTYPES, OPERATIONS

EXTENTS = [1, 2, 2, 3, 3, 4, 5, 6, 8, 16, 17, 24, 32, 67, 67, 130]
LONG_EXTENTS = [300, 1031, 2048, 40_003]  # Long enough for threads, blocked sums and one-pass variance.
TRACING_EXTENTS = {5: 71, 8: 256, 17: 1025, 32: 12, 67: 4099, 130: 70_002, 300: 84, 1031: 69, 40_003: 73}
MAX_ELEMENTS, MAX_LONG_ELEMENTS = 3000, 150_000
# Values on this grid and under this bound add up exactly in float32, whatever the order.
GRID, MAX_EXACT_MAGNITUDE = 16, 256


def create_input(seed, shape, dtype, order, step):
    """Return an input whose dimensions are stored in `order`. With `step` 2 it has an offset and is not dense."""
    storage_shape = [shape[dim] * step for dim in order]
    data = torch.randint(-8, 9, storage_shape, generator=torch.Generator().manual_seed(seed))
    dtype = getattr(torch, dtype)
    if dtype.is_floating_point:
        data = data / 4
    elif dtype is torch.bool:
        data = data > 0
    return _apply_layout(data.to(dtype), order, step)


def create_resized_input(seed, shape, dtype, order, step):
    """Return an input for tracing only. Equal extents stay equal, but most are far from those in `shape`."""
    shape = [TRACING_EXTENTS.get(extent, extent) for extent in shape]
    data = torch.empty([shape[dim] * step for dim in order], dtype=getattr(torch, dtype))
    return _apply_layout(data, order, step)


def _apply_layout(data, order, step):
    return data[(slice(step - 1, None, step),) * data.ndim].permute([order.index(dim) for dim in range(data.ndim)])


SCOPE = {"torch": torch, "F": F, "create_input": create_input}


@dataclass(frozen=True)
class Program:
    inputs: dict  # Each name's expression.
    lines: dict
    outputs: tuple
    tolerances: dict

    @property
    def mutates(self):
        return any("_(" in line for line in self.lines.values())

    def format_source(self):
        body = "".join(f"    {name} = {line}\n" for name, line in self.lines.items())
        input_lines = "".join(f"    {line},\n" for line in self.inputs.values())
        returned = "".join(f"{name}, " for name in self.outputs)
        function = f"def program({', '.join(self.inputs)}):\n{body}    return ({returned})\n"
        return f"{function}inputs = lambda: [\n{input_lines}]\n"

    def build_function(self, input_factory=create_input):
        """Return the program's function, and a function that creates new inputs for it."""
        scope = SCOPE | {"create_input": input_factory}
        exec(self.format_source(), scope)
        return scope["program"], scope["inputs"]


class Variable:
    def __init__(self, name, tensor):
        self.name, self.tensor, self.shape, self.ndim = name, tensor, tensor.shape, tensor.ndim
        self.storage_id = tensor.untyped_storage()._cdata

    def __str__(self):
        return self.name

    def shares_memory(self, other):
        return self.storage_id == other.storage_id

    def overlaps_itself(self):
        max_offset = 0
        for stride, extent in sorted(zip(self.tensor.stride(), self.shape, strict=True)):
            if extent > 1 and stride <= max_offset:
                return True
            max_offset += stride * (extent - 1)
        return False

    def compute_magnitude(self):
        return self.tensor.double().nan_to_num(0, 0, 0).abs().max().item() if self.tensor.numel() else 0


class Generator(random.Random):
    def __init__(self, seed, long_probability):
        super().__init__(seed)
        self.variables, self.inputs, self.lines = [], {}, {}
        self.errors = {}  # The allowed absolute difference from eager, for each storage.
        self.operands, self.needs_exact = [], False
        self.max_elements = MAX_LONG_ELEMENTS if self.random() < long_probability else MAX_ELEMENTS

    def draw_program(self):
        self._add_input(self._draw_shape())
        line_count = self.randint(3, 12)
        for _ in range(4 * line_count):
            if len(self.lines) < line_count:
                self._try_line(self.choices(OPERATIONS, [operation.weight for operation in OPERATIONS])[0])
        text = " ".join(self.lines.values())
        outputs = tuple(name for name in self.lines if name not in text or self.random() < 0.15)
        tolerances = {variable.name: self.errors[variable.storage_id] for variable in self.variables}
        inputs = {name: line for name, line in self.inputs.items() if name in text}
        return Program(inputs, self.lines, outputs, tolerances)

    def draw_dim(self, x):
        return self.choice([*range(x.ndim), x.ndim - 1]) if x.ndim else 0

    def draw_variable(self, like=None, broadcast=False, exact=False, finite=False, writable=False):
        """Return a variable that meets the constraints, preferring recent ones, or else a new input."""

        def is_suitable(x):
            if like is not None and x.shape != like.shape:
                pairs = zip(x.shape[::-1], like.shape[::-1], strict=False)
                if not (broadcast and all(a == b or 1 in (a, b) for a, b in pairs)):
                    return False
            is_inexact = (exact or self.needs_exact) and self.errors[x.storage_id]
            return not (is_inexact or (writable and x.overlaps_itself()) or (finite and not x.tensor.isfinite().all()))

        candidates = [x for x in self.variables if is_suitable(x)]
        if candidates and (like is None or self.random() < 0.75):
            variable = candidates[-1 - int(self.expovariate(0.6)) % len(candidates)]
        elif like is None:
            variable = self._add_input(self._draw_shape())
        else:
            variable = self._add_input([1 if broadcast and self.random() < 0.3 else extent for extent in like.shape])
        self.operands.append(variable)
        return variable

    def _draw_shape(self):
        while True:
            shape = self.choices(EXTENTS, k=self.choice([1, 2, 2, 2, 3, 3, 4]))
            if self.max_elements > MAX_ELEMENTS or self.random() < 0.01:
                long_extent = self.choice(LONG_EXTENTS)
                shape[self.randrange(len(shape))] = long_extent if self.max_elements > MAX_ELEMENTS else 0
            if math.prod(shape) <= self.max_elements:
                return shape

    def _add_input(self, shape):
        order = self.sample(range(len(shape)), len(shape)) if self.random() < 0.25 else list(range(len(shape)))
        name, step = f"x{len(self.inputs):02}", 2 if self.random() < 0.08 and len(shape) < 4 else 1
        self.inputs[name] = (
            f"create_input({self.randrange(1000)}, {list(shape)}, {self.choice(DTYPES)!r}, {order}, {step})"
        )
        return self._add_variable(Variable(name, eval(self.inputs[name], SCOPE)), 0)

    def _add_variable(self, variable, error):
        self.variables.append(variable)
        self.errors[variable.storage_id] = max(error, self.errors.get(variable.storage_id, 0))
        return variable

    def _try_line(self, operation):
        self.operands, self.needs_exact = [], not operation.is_stable
        name = f"v{len(self.lines):02}"
        try:
            line = operation.draw_expression(self)
            if self._is_huge(line):
                return
            value = eval(line, SCOPE | {x.name: x.tensor for x in self.operands})
        except (RuntimeError, IndexError, ValueError, TypeError, AssertionError):
            return
        if operation.mutates or (value.numel() <= 2 * self.max_elements and value.ndim <= 5):
            self.lines[name], result = line, Variable(name, value)
            self._add_variable(
                result, self._estimate_error(operation, result, [x for x in self.operands if x.name in line], line)
            )

    def _is_huge(self, line):
        """Return whether `line` has over 2**24 elements, as a broadcast could exhaust memory when evaluated."""
        if max((x.tensor.numel() for x in self.operands), default=0) <= MAX_ELEMENTS * 2:
            return False
        with contextlib.suppress(Exception):  # Some operators need data. The eager run validates the line anyway.
            return eval(line, SCOPE | {x.name: x.tensor.to("meta") for x in self.operands}).numel() > 1 << 24
        return False

    def _estimate_error(self, operation, result, operands, line):
        tensor = result.tensor
        if not tensor.is_floating_point() or (result.storage_id in self.errors and not operation.mutates):
            return 0
        inherited = sum(self.errors[x.storage_id] for x in operands)
        is_on_grid = not (tensor.double() * GRID).frac().nan_to_num(0).any()
        # Eager rounds a 16-bit float after each addition of a scatter. uopc rounds once.
        rounds = operation.rounds or (tensor.itemsize == 2 and "_add(" in line)
        if not inherited and not rounds and is_on_grid and result.compute_magnitude() <= MAX_EXACT_MAGNITUDE:
            return 0
        largest = max(x.compute_magnitude() for x in (result, *operands))
        terms = max(1, *(x.tensor.numel() / max(tensor.numel(), 1) for x in operands))
        if "softmax" in line:  # Eager sums a strided row sequentially.
            terms = max(terms, *tensor.shape, 1)
        gain = 2 * terms * (1 + largest if "*" in line else 1)
        return gain * inherited + 8 * torch.finfo(tensor.dtype).eps * (1 + largest) * math.sqrt(terms)


def draw_program(seed, long_probability):
    return Generator(seed, long_probability).draw_program()
