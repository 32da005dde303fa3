"""One rule for each aten operator, from `Tensor`s to `Tensor`s. `../context.py` has what a rule may use."""

from . import (
    activations,
    attention,
    convolution,
    division,
    factories,
    indexing,
    joining,
    norms,
    pointwise,
    pooling,
    products,
    reductions,
    scans,
    softmax,
    views,
)

__all__ = [
    "activations",
    "attention",
    "convolution",
    "division",
    "factories",
    "indexing",
    "joining",
    "norms",
    "pointwise",
    "pooling",
    "products",
    "reductions",
    "scans",
    "softmax",
    "views",
]
