"""A job is one operator in one combination of call modes, with inputs that are compiled as one graph."""

import random
import re
import sys
from dataclasses import dataclass

import torch
from torch.testing._internal.common_methods_invocations import op_db

from .layouts import LAYOUTS, expand_to_rank, generate_layout_variants, has_layout_choice

DTYPES = ("float32", "float64", "bfloat16", "float16", "int64", "uint8", "bool")
CALL_MODES = {
    "plain": "with the inputs unchanged",
    "grad": "with gradients",
    "noncontiguous": "with non-contiguous inputs",
    "dynamic": "with dynamic=True",
    "transposed": "with the dimensions of some inputs in another order in memory",
    "channels_last": "with the second dimension of some inputs innermost",
    "expanded": "with some inputs expanded along a dimension, and others transposed",
}
TAKES_PIVOTS = re.compile(r"(\blu|ldl)_")  # Eager writes out of bounds if they lack the batch of their matrices.

# The database seeds random operators from inside, which breaks the graph. Each run here is seeded from outside.
for _name, _module in list(sys.modules.items()):
    if _name.startswith("torch.testing._internal") and hasattr(_module, "wrapper_set_seed"):
        _module.wrapper_set_seed = lambda function, *args, **kwargs: function(*args, **kwargs)


@dataclass(frozen=True)
class Job:
    operator: object
    dtypes: tuple
    modes: tuple
    device: str
    limit: int | None
    seed: int

    @property
    def name(self):
        inputs = f"{self.limit} inputs of seed {self.seed}" if self.limit else f"seed {self.seed}"
        return f"{self.operator.full_name} [{' '.join((*self.dtypes, *self.modes, self.device))}, {inputs}]"

    @property
    def layouts(self):
        return [mode for mode in self.modes if mode in LAYOUTS]

    def generate_samples(self):
        """Yield `(args, kwargs)` for each call."""
        for name in self.dtypes:
            dtype, rng = getattr(torch, name), random.Random(f"{self.name} {name}")
            torch.manual_seed(self.seed)
            requires_grad = "grad" in self.modes and has_gradient(self.operator, dtype, self.device)
            samples = list(self.operator.sample_inputs(self.device, dtype, requires_grad=requires_grad))
            rng.shuffle(samples)
            samples.sort(key=lambda sample: isinstance(sample.input, torch.Tensor) and sample.input.numel() <= 1)
            if self.layouts:  # Only a tensor with two dimensions above 1 has several layouts.
                samples = [
                    sample for sample in samples if has_layout_choice((sample.input, sample.args, sample.kwargs))
                ]
            for sample in samples[: self.limit]:
                sample = sample.noncontiguous() if "noncontiguous" in self.modes and is_dense(sample) else sample
                arguments = (sample.input, *sample.args), sample.kwargs
                if "channels_last" in self.modes and not TAKES_PIVOTS.search(self.operator.name):
                    arguments = expand_to_rank(arguments, rng.choice([0, 4, 4, 5]))
                yield from generate_layout_variants(arguments, self.layouts, rng) if self.layouts else [arguments]


def format_flag(mode):
    return f"--{mode.replace('_', '-')}"


def is_dense(sample):
    return all(x.layout is torch.strided for x in (sample.input, *sample.args) if isinstance(x, torch.Tensor))


def has_gradient(operator, dtype, device):
    backward_dtypes = operator.supported_backward_dtypes(torch.device(device).type)
    return operator.supports_autograd and dtype.is_floating_point and dtype in backward_dtypes


def create_jobs(pattern, dtypes, mode_combinations, options):
    """Return the selected jobs. float32 has separate jobs, because the coverage table counts its ATen calls."""
    jobs = []
    for modes in mode_combinations:
        for operator in op_db:
            supported = operator.supported_dtypes(torch.device(options.device).type)
            dtype_names = [name for name in dtypes if getattr(torch, name) in supported]
            if modes == ("grad",) and len(mode_combinations) > 1:  # Other dtypes would repeat `--plain`.
                dtype_names = [
                    name for name in dtype_names if has_gradient(operator, getattr(torch, name), options.device)
                ]
            for group in (
                [name for name in dtype_names if name == "float32"],
                [n for n in dtype_names if n != "float32"],
            ):
                if group and pattern.search(operator.full_name):
                    jobs.append(Job(operator, tuple(group), modes, options.device, options.limit, options.seed))
    return jobs
