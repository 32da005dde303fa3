"""Converts the tensors of an input to other memory layouts."""

import torch
from torch.utils import _pytree as pytree


def copy_with_dim_order(x, order):
    """Return a copy of `x` whose dimensions are stored in `order`, outermost first."""
    return torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device).copy_(x)


def permute_storage(x, rng):
    order = rng.sample(range(x.ndim), x.ndim)
    nontrivial_dims = [dim for dim in order if x.shape[dim] > 1]
    return copy_with_dim_order(x, order[::-1] if nontrivial_dims == sorted(nontrivial_dims) else order)


def convert_to_channels_last(x, rng):
    return copy_with_dim_order(x, [0, *range(2, x.ndim), 1]) if x.ndim > 2 else permute_storage(x, rng)


def expand_one_dim(x, rng):
    dim = rng.choice([dim for dim in range(x.ndim) if x.shape[dim] > 1])
    return rng.choice([x, permute_storage(x, rng)]).narrow(dim, 0, 1).clone().expand(x.shape)


LAYOUTS = {"transposed": permute_storage, "channels_last": convert_to_channels_last, "expanded": expand_one_dim}


def _is_multidimensional(x):
    return isinstance(x, torch.Tensor) and x.layout is torch.strided and x.numel() > max(x.shape, default=1)


def has_layout_choice(arguments):
    return any(map(_is_multidimensional, pytree.tree_leaves(arguments)))


def expand_to_rank(arguments, rank):
    """Repeat the first tensor, and others of its rank, up to `rank` dimensions. Few database inputs have 4 or 5."""
    first = next(filter(_is_multidimensional, pytree.tree_leaves(arguments)))

    def stack_to_rank(x):
        if not _is_multidimensional(x) or x.ndim != first.ndim or x.ndim >= rank:
            return x
        return x.detach().repeat(*[2] * (rank - x.ndim), *[1] * x.ndim).requires_grad_(x.requires_grad)

    return pytree.tree_map(stack_to_rank, arguments)


def generate_layout_variants(arguments, modes, rng):
    """Yield copies of `arguments` with new layouts: for all tensors, for the first, and for all but the first."""
    leaves, structure = pytree.tree_flatten(arguments)
    indices = [index for index, x in enumerate(leaves) if _is_multidimensional(x)]
    for selected_indices in [indices, indices[:1], indices[1:]] if len(indices) > 1 else [indices]:
        new_leaves = list(leaves)
        for index in indices:
            x = leaves[index].detach()
            if index in selected_indices:
                x = LAYOUTS[rng.choice(modes)](x, rng)
            elif "expanded" in modes:  # With an expanded operand, the others determine the dimension order.
                x = permute_storage(x, rng)
            new_leaves[index] = x.requires_grad_(leaves[index].requires_grad)
        yield pytree.tree_unflatten(new_leaves, structure)
