"""The operations of a random program. Each function takes a `ProgramGenerator`, `g`, and returns one expression.

Inputs are small multiples of 1/4, so sums and products are exact in any order and results must match to the bit.
The result of an operation with `rounds` is passed only to operations with `is_stable`.
"""

from typing import NamedTuple

DTYPES = ["float32"] * 6 + ["float64", "bfloat16", "bfloat16", "float16", "int64", "int32", "int8", "uint8", "bool"]


class Operation(NamedTuple):
    draw_expression: object
    weight: int
    is_stable: bool  # A small error in its operands stays small.
    rounds: bool
    mutates: bool


OPERATIONS = []


def register_operation(weight, is_stable=False, rounds=False, mutates=False):
    return lambda draw_expression: OPERATIONS.append(Operation(draw_expression, weight, is_stable, rounds, mutates))


def _draw_slice(g, x, dim):
    start, stop = g.choice(["", "", 1, 2, -3, x.shape[dim] // 2]), g.choice(["", "", "", -1, 3, 66])
    return f"{':, ' * dim}{start}:{stop}:{g.choice(['', '', '', 2, 3])}"


def _draw_dims(g, x):
    dims = g.sample(range(x.ndim), g.choice([1, 1, 1, 1, min(2, x.ndim), x.ndim]))
    return f"{tuple(dims)}, keepdim={g.random() < 0.6}"


def _format_indices(g, indices, x, dim):
    return f"({indices}.long() % {x}.shape[{dim}])"


def _draw_flat_indices(g, x, dim):
    return _format_indices(g, f"{g.draw_variable(exact=True)}.flatten()[:{g.choice([1, 5, 19])}]", x, dim)


@register_operation(14, is_stable=True)
def draw_view(g):
    x = g.draw_variable()
    dim, other = g.draw_dim(x), g.draw_dim(x)
    return g.choice(
        [
            f"{x}.transpose({dim}, {other})",
            f"{x}.permute({g.sample(range(x.ndim), x.ndim)})",
            f"{x}[{_draw_slice(g, x, dim)}]",
            f"{x}[{_draw_slice(g, x, dim)}]",
            f"{x}.select({dim}, {g.choice([0, 1, -1])})",
            f"{x}.unsqueeze({g.randint(0, x.ndim)})",
            f"{x}.flatten({min(dim, other)}, {max(dim, other)})",
            f"{x}.unflatten({dim}, {g.choice([(2, -1), (-1, 2), (3, -1), (-1, 4), (-1, 8)])})",
            f"{x}.reshape({x}.shape[::-1])",
            f"{x}.unsqueeze({dim}).expand({[3 if d == dim else -1 for d in range(x.ndim + 1)]})",
            f"{x}.diagonal({g.randint(-1, 2)}, {dim}, {other})",
            f"{x}.unfold({dim}, {g.randint(1, 4)}, {g.randint(1, 3)})",
            f"{x}.chunk(2, {dim})[{g.randint(0, 1)}]",
            f"{x}.contiguous()",
        ]
    )


@register_operation(7, is_stable=True)
def draw_rearrangement(g):
    x = g.draw_variable()
    dim, y = g.draw_dim(x), g.draw_variable(like=x)
    padding = [g.choice([0, 1, 2, 3, -1]) for _ in range(2 * g.randint(1, 2))]
    subscript = _draw_slice(g, x, dim)
    return g.choice(
        [
            f"torch.cat([{x}, {y}], {dim})",
            f"torch.cat([{x}[{subscript}], {y}, {x}], {dim})",
            f"torch.stack([{x}, {y}], {g.randint(0, x.ndim)})",
            f"F.pad({x}, {padding}, value={g.randint(0, 1)})",
            f"F.pad({x}, {padding}, {g.choice(['reflect', 'replicate'])!r})",
            f"{x}.flip({dim})",
            f"{x}.roll({g.randint(-5, 70)}, {dim})",
            f"{x}.repeat({[g.choice([1, 1, 2]) for _ in x.shape]})",
            f"{x}.tril({g.randint(-1, 1)})",
            f"{x}.clone()",
        ]
    )


@register_operation(14, is_stable=True)
def draw_continuous_elementwise(g):
    x = g.draw_variable()
    y = g.draw_variable(like=x, broadcast=True)
    binary = [f"{x} + {y}", f"{x} - {y}", f"{x} * {y}", f"torch.maximum({x}, {y})"]
    selection = f"torch.where({g.draw_variable(like=x, broadcast=True, exact=True)} > 0, {x}, {y})"
    return g.choice([*binary, *binary, selection, f"-{x}", f"{x}.abs()", f"{x}.relu()", f"{x} * 0.5", f"{x} + 3"])


@register_operation(6)
def draw_discontinuous_elementwise(g):
    x = g.draw_variable()
    y = g.draw_variable(like=x, broadcast=True)
    cast = f"{x}.to(torch.{g.choice([name for name in DTYPES if name != 'uint8'])})"
    others = [f"{x} > {y}", f"{x} == {y}", f"{x} // 2", f"{x} % 3", f"{x} ^ {y}", f"{x}.floor()", f"{x}.sign()"]
    return g.choice([cast, cast, cast, f"{x}.masked_fill({y} > 1, float('{g.choice(['nan', '-inf'])}'))", *others])


@register_operation(8, is_stable=True)
def draw_reduction(g):
    x = g.draw_variable()
    return f"{x}.{g.choice(['sum', 'sum', 'amax', 'amin'])}({_draw_dims(g, x)})"


@register_operation(6)
def draw_search_or_scan(g):
    x = g.draw_variable()
    dim = g.draw_dim(x)
    return g.choice(
        [
            f"{x}.{g.choice(['argmax', 'argmin'])}({g.choice([dim, dim, None])}, keepdim={g.random() < 0.5})",
            f"{x}.max({dim})[{g.randint(0, 1)}]",
            f"{x}.{g.choice(['any', 'all'])}({_draw_dims(g, x)})",
            f"{x}.cumsum({dim})",
            f"{x}.cumsum({dim})",
            f"{x}.sign().cumprod({dim})",
            f"{x}.{g.choice(['cummax', 'cummin'])}({dim})[{g.randint(0, 1)}]",
        ]
    )


@register_operation(4, is_stable=True, rounds=True)
def draw_inexact_operator(g):
    x = g.draw_variable()
    dim = g.draw_dim(x)
    rows = [f"{x}.{name}({dim})" for name in ("softmax", "log_softmax", "logsumexp")]
    return g.choice(
        [*rows, f"{x}.mean({_draw_dims(g, x)})", f"{x}.tanh()", f"{x} / 3", f"{x}.norm(2, {_draw_dims(g, x)})"]
    )


@register_operation(3, rounds=True)
def draw_normalisation(g):
    x = g.draw_variable(finite=True)
    return g.choice(
        [
            f"{x}.var({_draw_dims(g, x)})",
            f"F.layer_norm({x}, {x}.shape[-{g.randint(1, 2)}:], eps=1.0)",
            f"F.group_norm({x}, {g.randint(1, 3)}, eps=1.0)",
            f"F.batch_norm({x}, None, None, training=True, eps=1.0)",
            f"F.avg_pool2d({x}, {g.randint(2, 3)}, {g.randint(1, 3)}, {g.randint(0, 1)}, {g.random() < 0.5}, False)",
            f"F.adaptive_avg_pool1d({x}, {g.randint(1, 7)})",
        ]
    )


@register_operation(1, is_stable=True)
def draw_pooling(g):
    x = g.draw_variable()
    window = f"{g.randint(2, 3)}, {g.randint(1, 3)}, {g.randint(0, 1)}, ceil_mode={g.random() < 0.5}"
    return g.choice([f"F.max_pool2d({x}, {window})", f"F.interpolate({x}, scale_factor={g.randint(2, 3)})"])


@register_operation(4, is_stable=True)
def draw_gather(g):
    x = g.draw_variable()
    dim = g.draw_dim(x)
    return g.choice(
        [
            f"{x}.gather({dim}, {_format_indices(g, g.draw_variable(like=x, exact=True), x, dim)})",
            f"{x}.index_select({dim}, {_draw_flat_indices(g, x, dim)})",
            f"{x}[{':, ' * dim}{_draw_flat_indices(g, x, dim)} - 1]",
            f"{x}[{_format_indices(g, g.draw_variable(exact=True), x, 0)}]",
        ]
    )


@register_operation(3)
def draw_scatter(g):
    x = g.draw_variable()
    dim, values = g.draw_dim(x), f"{g.draw_variable(like=x)}.to({x}.dtype)"
    indices = _format_indices(g, g.draw_variable(like=x), x, dim)
    return g.choice(
        [
            f"{x}.scatter_add({dim}, {indices}, {values})",
            f"{x}.scatter({dim}, {indices}, 1)",
            f"{x}.scatter_reduce({dim}, {indices}, {values}, 'amax', include_self={g.random() < 0.5})",
            f"{x}.index_add({dim}, {indices}.movedim({dim}, -1).flatten()[:{x}.shape[{dim}]], {values})",
            f"{x}.index_fill({dim}, {_draw_flat_indices(g, x, dim)}, 1)",
        ]
    )


@register_operation(2)
def draw_matmul(g):
    x = g.draw_variable(finite=True)
    y = g.draw_variable(like=x, finite=True)
    return g.choice([f"{x} @ {y}.mT", f"{x}.mT @ {y}", f"F.linear({x}, {y}, {y}[..., 0])"])


@register_operation(7, mutates=True)
def draw_mutation(g):
    x = g.draw_variable(writable=True)
    dim, y, z = g.draw_dim(x), g.draw_variable(like=x, broadcast=True), g.draw_variable(like=x)
    y, z = (f"{other}.clone()" if other.shares_memory(x) else other for other in (y, z))
    subscript = _draw_slice(g, x, dim)
    reversed_indices = f"torch.arange({x}.shape[{dim}] - 1, -1, -1)"
    return g.choice(
        [
            f"{x}.add_({y})",
            f"{x}.mul_({y})",
            f"{x}.copy_({y})",
            f"{x}.add_({x}.flip({dim}))",
            f"{x}[{subscript}].copy_({z}[{subscript}])",
            f"{x}[{':, ' * dim}1:].copy_({x}[{':, ' * dim}:-1].clone())",
            f"{x}[{subscript}].fill_(1)",
            f"{x}.masked_fill_({y} > 0, 1)",
            f"{x}.index_copy_({dim}, {reversed_indices}, {z})",
            f"{x}.index_fill_({dim}, {_draw_flat_indices(g, x, dim)}, 0)",
            f"{x}.select({dim}, 0).scatter_(0, {_format_indices(g, f'{z}.select({dim}, 0)', x, int(dim == 0))}, 1)",
        ]
    )
