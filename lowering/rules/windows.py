"""Pooling windows along one dimension: the inputs that each output reads, and the outputs that read each input."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from uopc.codegen import ir
from uopc.codegen.ir import Op, UOp
from uopc.codegen.ir.index import ceil_div, divide_exactly

from .data_movement import is_in_bounds


class Tap(NamedTuple):
    position: UOp
    is_valid: UOp


@dataclass(frozen=True)
class SlidingWindow:
    input_size: UOp
    output_size: UOp
    kernel: UOp
    stride: UOp
    padding: int = 0
    dilation: int = 1
    counts_padding: bool = False

    @property
    def length(self) -> UOp:
        return self.kernel

    @property
    def overlap(self) -> UOp:
        """The maximum number of windows that contain one input."""
        return ceil_div((self.kernel - 1) * self.dilation + 1, self.stride)

    def get_input_tap(self, output: UOp, step: UOp) -> Tap:
        position = output * self.stride - self.padding + step * self.dilation
        return Tap(position, is_in_bounds(position, self.input_size))

    def get_output_tap(self, position: UOp, step: UOp) -> Tap:
        """Return an output whose window contains `position`, for each `step` less than `overlap`."""
        padded = position + self.padding
        output = padded // self.stride - step
        offset = padded % self.stride + step * self.stride
        is_tap = (offset < self.kernel * self.dilation) & (offset % self.dilation).eq(0)
        return Tap(output, is_in_bounds(output, self.output_size) & is_tap)

    def count_elements(self, output: UOp) -> UOp:
        """Return the divisor of average pooling at `output`."""
        start, margin = output * self.stride - self.padding, self.padding if self.counts_padding else 0
        return (start + self.kernel).minimum(self.input_size + margin) - start.maximum(-margin)


@dataclass(frozen=True)
class AdaptiveWindow:
    input_size: UOp
    output_size: UOp

    @property
    def length(self) -> UOp:
        if self.input_size.op is Op.CONST and self.output_size.op is Op.CONST:
            return ir.const(
                max((self.count_elements(ir.const(output)).arg for output in range(self.output_size.arg)), default=0)
            )
        return ceil_div(self.input_size, self.output_size) + 1

    @property
    def overlap(self) -> UOp:
        return AdaptiveWindow(self.output_size, self.input_size).length

    def get_input_tap(self, output: UOp, step: UOp) -> Tap:
        return Tap(output * self.input_size // self.output_size + step, step < self.count_elements(output))

    def get_output_tap(self, position: UOp, step: UOp) -> Tap:
        return AdaptiveWindow(self.output_size, self.input_size).get_input_tap(position, step)

    def count_elements(self, output: UOp) -> UOp:
        return ceil_div((output + 1) * self.input_size, self.output_size) - output * self.input_size // self.output_size


Window = SlidingWindow | AdaptiveWindow


def create_adaptive_window(inputs: UOp, outputs: UOp) -> Window:
    length = divide_exactly(inputs, outputs)
    return AdaptiveWindow(inputs, outputs) if length is None else SlidingWindow(inputs, outputs, length, length)
