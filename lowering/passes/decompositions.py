"""Operators that are decomposed into others during tracing, before lowering.

Tracing costs compile time, so only rare operators are decomposed. `python -m tests.opinfo` compares them with eager.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..compat.operator_corrections import Table, add_corrections
from ..compat.operators import get_decompositions
from ..compat.tensors import suggest_memory_format
from ..rules.matmul import is_normal_scale
from . import complex_numbers

aten = torch.ops.aten
MAX_DIRECT_COORDINATES = 8

TORCH_DECOMPOSITIONS = (
    *("_chunk_cat", "_unsafe_masked_index"),
    *("_unsafe_masked_index_put_accumulate", "addr", "block_diag", "channel_shuffle", "diag_embed", "dist"),
    *("linalg_cross", "logspace", "mvlgamma", "norm", "renorm", "rot90", "trace"),
    *("as_strided_copy", "diagonal_copy", "expand_copy", "narrow_copy", "permute_copy", "split_with_sizes_copy"),
    *("squeeze_copy", "t_copy", "transpose_copy", "unbind_copy", "unfold_copy", "unsqueeze_copy", "view_copy"),
    *("unsafe_split", "unsafe_split_with_sizes"),
)


def addbmm(bias: Tensor, a: Tensor, b: Tensor, **scales: Any) -> Any:
    if not is_normal_scale(scales.get("alpha", 1)):
        return NotImplemented
    return torch.addmm(bias, a.transpose(0, 1).flatten(1), b.flatten(0, 1), **scales)


def put(x: Tensor, ids: Tensor, values: Tensor, accumulate: bool = False) -> Tensor:
    flat = x.flatten().index_put((ids.flatten(),), values.flatten(), accumulate)
    result = flat.reshape(x.shape)
    return result if x.is_contiguous() else aten.copy(torch.empty_like(x), result)


def embedding_renorm(weight: Tensor, ids: Tensor, max_norm: float, order: float) -> Tensor:
    """Renormalize the rows `ids` of `weight`. A duplicate index stores the same values twice."""
    ids = ids.flatten()
    rows = weight[ids]
    norms = torch.linalg.vector_norm(rows, order, dim=1, keepdim=True)
    return weight.index_put(
        (ids,), torch.where(norms > max_norm, rows * (max_norm / (norms.double() + 1e-7)), rows).to(rows.dtype)
    )


def trilinear(a: Tensor, weight: Tensor, b: Tensor, *dims: Any) -> Any:
    """Decompose `_trilinear` only for the dimensions that `bilinear` passes. Its backward passes others."""
    if dims[:4] != ([1, 3], [0], [1, 2], [2, 3]) or a.element_size() < 4:
        return NotImplemented
    return (torch.tensordot(a, weight, ([1], [1])) * b.unsqueeze(1)).sum(2, dtype=a.dtype)


def pdist(x: Tensor, order: float = 2) -> Tensor:
    """Compute the n * (n - 1) / 2 distances. The row of pair k, counted from the end, is the triangular root of k."""
    count = x.shape[0]
    reversed_index = torch.arange(count * (count - 1) // 2, device=x.device).flip(0)
    row = (((8 * reversed_index + 1).double().sqrt() - 1) / 2).long()
    column = reversed_index - row * (row + 1) // 2
    return torch.linalg.vector_norm(x[count - 2 - row] - x[count - 1 - column], order, dim=1)  # type: ignore[no-any-return]


def pixel_shuffle(x: Tensor, factor: int) -> Any:
    """Decompose with `unfold`, because a reshape that splits a symbolic size gives sizes that do not simplify."""
    if not x.numel():
        return NotImplemented
    blocks = torch.unflatten(x.unfold(-3, factor * factor, factor * factor), -1, (factor, factor))
    return _match_memory_format(x, blocks.transpose(-2, -3).contiguous().flatten(-4, -3).flatten(-2))


def pixel_unshuffle(x: Tensor, factor: int) -> Any:
    if not x.numel():
        return NotImplemented
    blocks = x.unfold(-2, factor, factor).unfold(-2, factor, factor)
    return _match_memory_format(x, blocks.movedim((-2, -1), (-4, -3)).contiguous().flatten(-5, -3))


def im2col(x: Tensor, kernel: list[int], dilation: list[int], padding: list[int], stride: list[int]) -> Tensor:
    """Decompose into views. Torch's decomposition uses a gather."""
    x = torch.constant_pad_nd(x, (padding[1], padding[1], padding[0], padding[0]))
    for length, spacing, step in zip(kernel, dilation, stride, strict=True):
        x = x.unfold(-2, (length - 1) * spacing + 1, step)[..., ::spacing]
    return x.movedim((-2, -1), (-4, -3)).clone(memory_format=torch.contiguous_format).flatten(-2).flatten(-4, -2)


def _match_memory_format(x: Tensor, result: Tensor) -> Tensor:
    return result.clone(memory_format=suggest_memory_format(x))


def batch_norm_with_update(x: Tensor, weight: Any, bias: Any, mean: Tensor, variance: Tensor, *rates: Any) -> Any:
    """Widen the running statistics, which torch's decomposition would round twice in float16 and bfloat16."""
    operator = aten._batch_norm_with_update_functional.default
    widened = (running.to(torch.promote_types(running.dtype, torch.float32)) for running in (mean, variance))
    *results, new_mean, new_variance = get_decompositions([operator])[operator](x, weight, bias, *widened, *rates)
    return *results, new_mean.to(mean.dtype), new_variance.to(variance.dtype)


def euclidean_dist(a: Tensor, b: Tensor) -> Tensor:
    """Subtract directly for few coordinates, where the matmul form saves no work and suffers from cancellation."""
    if type(a.shape[-1]) is int and a.shape[-1] <= MAX_DIRECT_COORDINATES and a.element_size() >= 4:
        return torch.linalg.vector_norm(a.unsqueeze(-2) - b.unsqueeze(-3), dim=-1)  # type: ignore[no-any-return]
    return get_decompositions([aten._euclidean_dist])[aten._euclidean_dist.default](a, b)  # type: ignore[no-any-return]


def embed_patches(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute a convolution whose windows tile the image as one matmul."""
    height, width = weight.shape[2:]
    patches = x.unfold(2, height, height).unfold(3, width, width).permute(0, 2, 3, 1, 4, 5).flatten(3)
    result = torch.nn.functional.linear(patches, weight.flatten(1))
    return (result if bias is None else result + bias).permute(0, 3, 1, 2).contiguous()


def _decompose_patch_convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any) -> Any:
    """Use a matmul for a GPU patch embedding. cuDNN is slow if the input has too few channels for tensor cores."""
    if not (x.is_cuda and x.dtype in (torch.bfloat16, torch.float16) and x.ndim == 4):
        return NotImplemented
    stride, padding, dilation, transposed, _, groups = geometry
    if not all(type(number) is int for number in (*x.shape[1:], *weight.shape, *stride, *padding, *dilation, groups)):
        return NotImplemented
    is_tiling = list(stride) == list(weight.shape[2:]) and set(padding) == {0} and set(dilation) == {1}
    is_image = 1 < x.shape[1] < 8 and min(stride) > 1 and groups == 1 and not transposed
    is_contiguous = x.is_contiguous() and weight.is_contiguous() and (bias is None or bias.dtype is x.dtype)
    are_sizes_valid = x.shape[1] == weight.shape[1] and x.shape[2] >= stride[0] and x.shape[3] >= stride[-1]
    return (
        embed_patches(x, weight, bias)
        if is_tiling and is_image and is_contiguous and are_sizes_valid
        else NotImplemented
    )


@functools.cache
def get_decomposition_table() -> dict[Any, Callable[..., Any]]:
    table: Table = {
        **get_decompositions([getattr(aten, name) for name in TORCH_DECOMPOSITIONS]),
        **complex_numbers.DECOMPOSITIONS,
        aten.addbmm.default: addbmm,
        aten.convolution.default: _decompose_patch_convolution,
        aten.pixel_shuffle.default: pixel_shuffle,
        aten.pixel_unshuffle.default: pixel_unshuffle,
        aten.im2col.default: im2col,
        aten._euclidean_dist.default: euclidean_dist,
        aten._batch_norm_with_update_functional.default: batch_norm_with_update,
        aten.put.default: put,
        aten.embedding_renorm.default: embedding_renorm,
        aten._trilinear.default: trilinear,
        aten._pdist_forward.default: pdist,
    }
    return add_corrections(table)
