"""Generators of structured operands. Gaussian operands hide the errors of algebraic rewrites, and these expose them."""

import math

import torch

MASK_VALUES = (-9999.0, -9999.0, -1e30, -math.inf)


def select_slices(rng, shape, dim, fraction):
    """Return a mask, broadcastable to `shape`, of about `fraction` of the slices along `dim`, at least one."""
    mask = torch.rand(shape[dim]) < fraction
    mask[rng.randrange(shape[dim])] = True
    return mask.view([size if axis == dim % len(shape) else 1 for axis, size in enumerate(shape)])


def draw_gaussian(rng, shape):
    return torch.randn(shape)


def draw_sparse(rng, shape):
    return torch.randn(shape).where(torch.rand(shape) < rng.choice((0.002, 0.02, 0.3)), 0)


def draw_sparse_nonnegative(rng, shape):
    return draw_sparse(rng, shape).abs()


def draw_rectified(rng, shape):
    return torch.randn(shape).relu()


def draw_one_signed(rng, shape):
    return torch.rand(shape) * rng.choice((1, 1, -1))


def draw_constant(rng, shape):
    return torch.full(shape, rng.choice((1.0, 0.1, -3.0, rng.uniform(-9, 9), 1000.1)))


def draw_constant_slices(rng, shape):
    """Return values that vary along at most one dimension."""
    dim = rng.randrange(len(shape))
    return (torch.randn([size if axis == dim else 1 for axis, size in enumerate(shape)]) * 5).expand(shape).clone()


def draw_zero_slices(rng, shape):
    return torch.randn(shape).masked_fill(select_slices(rng, shape, rng.randrange(len(shape)), 0.5), 0)


def draw_offset(rng, shape):
    return torch.randn(shape) + rng.choice((3, 30, 30, -100, 1000))


def draw_scaled_slices(rng, shape):
    """Return Gaussian values whose rows, channels or columns have scales from 1e-3 to 1e3."""
    dim = rng.randrange(len(shape))
    exponents = torch.rand([size if axis == dim else 1 for axis, size in enumerate(shape)]) * 6 - 3
    return torch.randn(shape) * 10**exponents


def draw_outliers(rng, shape):
    values = torch.randn(shape)
    for _ in range(rng.choice((1, 4, 20))):
        values.view(-1)[rng.randrange(values.numel())] = rng.choice((6e4, -1e4, 300))
    return values


def draw_identity(rng, shape):
    """Return a Dirac filter for three or more dimensions, an identity matrix for two, and ones for one."""
    if len(shape) == 1:
        return torch.ones(shape)
    return torch.eye(*shape) if len(shape) == 2 else torch.nn.init.dirac_(torch.empty(shape))


def draw_zeros(rng, shape):
    return torch.zeros(shape)


def draw_nonfinite(rng, shape):
    values = rng.choice((draw_gaussian, draw_gaussian, draw_sparse))(rng, shape)
    values.view(-1)[rng.randrange(values.numel())] = rng.choice((math.inf, -math.inf, math.nan))
    return values


GENERATORS = {name.removeprefix("draw_"): value for name, value in list(globals().items()) if name.startswith("draw_")}
FINITE = (
    *("gaussian", "gaussian", "sparse", "sparse_nonnegative", "rectified", "one_signed", "constant"),
    *("constant_slices", "zero_slices", "offset", "offset", "scaled_slices", "outliers"),
)
WEIGHTS = (*FINITE, "gaussian", "identity")
COTANGENTS = (*["gaussian"] * 5, "zeros", "sparse", "zero_slices", "constant", "scaled_slices", *["nonfinite"] * 2)


class Operands:
    """The named inputs of one program, with the structure of each for the failure report."""

    def __init__(self, rng, dtype):
        self.rng, self.dtype = rng, dtype
        self.tensors, self.structures = {}, {}

    def add_operand(self, name, tensor, structure=None):
        """Store `tensor` as the operand `name`, converted to the program's dtype if it is floating-point."""
        self.tensors[name] = tensor.to(self.dtype) if tensor.is_floating_point() else tensor
        if structure:
            self.structures[name] = structure
        return self.tensors[name]

    def draw_operand(self, name, shape, structures=FINITE, scale=1):
        """Add an operand with one of `structures`, multiplied by `scale` unless it is an identity."""
        structure = self.rng.choice(structures)
        tensor = GENERATORS[structure](self.rng, tuple(shape))
        return self.add_operand(name, tensor if structure == "identity" else tensor * scale, structure)

    def __str__(self):
        return " ".join(f"{name}={structure}" for name, structure in self.structures.items())
