"""The declaration of a benchmark: a name, lazily built inputs, and the step to time."""

import copy
import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

Function = Callable[..., Any]
Compiler = Callable[[Function], Function]
Step = Callable[[], Any]

GPU_SCALE = 32  # Scales a CPU input of 8 MB, halved by bfloat16, to well beyond an H100's 50 MB of L2.


@dataclass(frozen=True)
class Setup:
    """The settings that all backends in a run share."""

    device: str = "cpu"
    dtype: torch.dtype = torch.float32
    dynamic: bool = False
    seed: int = 0

    @property
    def on_gpu(self) -> bool:
        return torch.device(self.device).type == "cuda"

    def scale_size(self, size: int) -> int:
        """Return `size` on the CPU. On a GPU, return a size that saturates the device and is congruent modulo 16."""
        return size * GPU_SCALE + size % 16 if self.on_gpu else size

    def select_size(self, cpu: int, gpu: int) -> int:
        return gpu if self.on_gpu else cpu

    def create_size_sampler(self) -> Callable[[int, int], int]:
        """Return a seeded function that draws a size between two bounds."""
        return random.Random(self.seed).randint

    def synchronize_device(self) -> None:
        if self.on_gpu:
            torch.cuda.synchronize(self.device)


@dataclass(frozen=True)
class Input:
    """A factory for a tensor, a module or a list of them. `label` becomes part of the row's name."""

    build: Callable[[], Any]
    label: str = ""


@dataclass(frozen=True)
class Case:
    name: str
    start: Callable[..., Step]  # Takes a backend's compile function and the inputs, and returns the step to time.
    inputs: tuple[Input, ...]
    grad: bool = False
    stateful: bool = False  # The step mutates its inputs, so each backend gets a copy.
    exportable: bool = False  # A pure function of modules and tensors, which other runtimes can load.
    passes: int = 1  # How many times a step reads its weights.
    changing_shapes: bool = False
    peak_memory: bool = False
    counts_flops: bool = True  # Eager's `flex_attention` cannot run under the FLOP counter.
    operand_dtype: torch.dtype | None = None  # The dtype of the matmul operands, if it is not the run's dtype.
    streams_weights: bool = False  # The step is bound by the read bandwidth of main memory.
    library_allowed: bool = False  # The case may call PyTorch's matmul or convolution and generate no kernel.

    def build(self, setup: Setup) -> list[Any]:
        torch.manual_seed(setup.seed)
        with torch.device(setup.device):
            values = [item.build() for item in self.inputs]
        return convert_values(values, setup.device, setup.dtype)


def convert_values(values: list[Any], device: str, dtype: torch.dtype) -> list[Any]:
    def convert_value(value: Tensor | nn.Module) -> Tensor | nn.Module:
        if isinstance(value, nn.Module) or value.is_floating_point():
            return value.to(device=device, dtype=dtype)
        return value.to(device)

    with torch.no_grad():
        return list(tree_map(convert_value, values))


def copy_values(values: list[Any]) -> list[Any]:
    return copy.deepcopy(values)


def collect_tensors(values: Any) -> list[Tensor]:
    """Return every tensor in the pytree `values`, including the parameters of modules."""
    nested = [list(leaf.parameters()) if isinstance(leaf, nn.Module) else leaf for leaf in tree_leaves(values)]
    return [leaf for leaf in tree_leaves(nested) if isinstance(leaf, Tensor)]


def _format_shape(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape))


def declare_normal(*shape: int) -> Input:
    return Input(lambda: torch.randn(shape), _format_shape(shape))


def declare_uniform(*shape: int) -> Input:
    """Declare values strictly between 0 and 1, in half precision too."""
    return Input(lambda: torch.rand(shape) * 0.98 + 0.01, _format_shape(shape))


def declare_transposed(*shape: int) -> Input:
    """Declare a tensor of `shape` whose last two dimensions are swapped in memory."""
    return Input(lambda: torch.randn(*shape[:-2], shape[-1], shape[-2]).mT, _format_shape(shape) + "T")


def declare_channels_last(*shape: int) -> Input:
    return Input(lambda: torch.randn(shape).contiguous(memory_format=torch.channels_last), _format_shape(shape) + "CL")


def declare_integers(limit: int, *shape: int) -> Input:
    return Input(lambda: torch.randint(limit, shape), _format_shape(shape))


def declare_module(build: Callable[..., nn.Module], *args: Any, **kwargs: Any) -> Input:
    return Input(lambda: build(*args, **kwargs).eval())


def call_module(layer: nn.Module, *inputs: Tensor) -> Any:
    return layer(*inputs)


def format_case_name(name: str, inputs: tuple[Input, ...]) -> str:
    """Return `name` followed by the shape of the first tensor in `inputs`."""
    return " ".join([name, *[item.label for item in inputs if item.label][:1]])


def declare_inference(name: str, function: Function, *inputs: Input, **attributes: Any) -> Case:
    def build_step(compiler: Compiler, *values: Any) -> Step:
        return partial(compiler(function), *values)

    return Case(format_case_name(name, inputs), build_step, inputs, exportable=True, **attributes)


def declare_training(name: str, function: Function, *inputs: Input) -> Case:
    """Declare the forward pass of `function`, and its backward pass to every float input and parameter."""

    def build_step(compiler: Compiler, *values: Any) -> Step:
        leaves = [tensor.requires_grad_() for tensor in collect_tensors(values) if tensor.is_floating_point()]
        compiled = compiler(function)
        example = function(*values)
        # Drawn in bfloat16, which every dtype holds exactly, so that the float64 reference sees the same values.
        generator = torch.Generator(example.device).manual_seed(0)
        tangent = torch.randn(example.shape, dtype=torch.bfloat16, device=example.device, generator=generator)
        tangent = tangent.to(example.dtype)

        def run_step() -> Any:
            output = compiled(*values)
            return output, torch.autograd.grad(output, leaves, tangent)

        return run_step

    return Case(format_case_name(name, inputs), build_step, inputs, grad=True)
