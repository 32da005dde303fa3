"""Decompose complex arithmetic into real arithmetic on `view_as_real`, so that it fuses with adjacent operators.

Each decomposition ends in `aten.complex`. `eliminate_complex_tensors` then removes the complex tensors that only
decompositions read, and builds the others from their real views.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph

from ..context import Context
from ..registry import RULES
from ..tensor import Tensor as Lowered

aten = torch.ops.aten
SUPPORTED_DTYPES = (torch.complex64, torch.complex128)


class ComplexParts(NamedTuple):
    re: Tensor
    im: Tensor


def split_complex(x: Any, dtype: torch.dtype) -> ComplexParts:
    """Return the real and imaginary parts of `x` in the real `dtype`. The parts of a scalar stay scalars."""
    if not isinstance(x, Tensor):
        return ComplexParts(x.real, x.imag) if isinstance(x, complex) else ComplexParts(x, 0)  # type: ignore[arg-type]
    if not x.is_complex():
        return ComplexParts(x.to(dtype), 0)  # type: ignore[arg-type]
    pairs = torch.view_as_real(x.conj() if x.is_conj() else x)
    re, im = pairs.select(-1, 0).to(dtype), pairs.select(-1, 1).to(dtype)
    return ComplexParts(re, -im if x.is_conj() else im)


def multiply_complex(a: ComplexParts, b: ComplexParts) -> ComplexParts:
    return ComplexParts(a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re)


def divide_complex(a: ComplexParts, b: ComplexParts) -> ComplexParts:
    """Divide with Smith's method, which scales by the larger part of `b` so that no square overflows."""
    if not isinstance(b.im, Tensor):
        b = ComplexParts(*(part + torch.zeros_like(b.re if isinstance(b.re, Tensor) else a.re) for part in b))
    is_real_larger, is_zero = b.re.abs() >= b.im.abs(), (b.re == 0) & (b.im == 0)
    large, small = torch.where(is_real_larger, b.re, b.im), torch.where(is_real_larger, b.im, b.re)
    ratio = small / large
    scale = 1 / (large + small * ratio)
    re = torch.where(is_real_larger, a.re + a.im * ratio, a.re * ratio + a.im) * scale
    im = torch.where(is_real_larger, a.im - a.re * ratio, a.im * ratio - a.re) * scale
    return ComplexParts(torch.where(is_zero, a.re / large.abs(), re), torch.where(is_zero, a.im / large.abs(), im))


def polar(magnitude: Tensor, angle: Tensor) -> ComplexParts:
    return ComplexParts(magnitude * angle.cos(), magnitude * angle.sin())


def exp(z: ComplexParts) -> ComplexParts:
    re, im = polar(z.re.exp(), z.im)
    return ComplexParts(re, torch.where(z.im == 0, z.im, im))  # Otherwise inf * sin(0) would be NaN.


_FORMULAS: dict[tuple[Any, ...], Callable[..., Any]] = {
    (aten.add.Tensor, aten.add.Scalar): lambda a, b: ComplexParts(a.re + b.re, a.im + b.im),
    (aten.sub.Tensor, aten.sub.Scalar): lambda a, b: ComplexParts(a.re - b.re, a.im - b.im),
    (aten.rsub.Tensor, aten.rsub.Scalar): lambda a, b: ComplexParts(b.re - a.re, b.im - a.im),
    (aten.mul.Tensor, aten.mul.Scalar): multiply_complex,
    (aten.div.Tensor, aten.div.Scalar): divide_complex,
    (aten.reciprocal.default,): lambda z: divide_complex(ComplexParts(1, 0), z),  # type: ignore[arg-type]
    (aten.neg.default,): lambda z: ComplexParts(-z.re, -z.im),
    (aten.conj_physical.default, aten._conj_physical.default): lambda z: ComplexParts(z.re, -z.im),
    (aten.clone.default,): lambda z: z,
    (aten.exp.default,): exp,
    (aten.abs.default,): lambda z: torch.hypot(z.re, z.im),
    (aten.angle.default,): lambda z: torch.atan2(z.im, z.re).contiguous(),  # Eager's result is contiguous.
}


def _combine_parts(re: Any, im: Any) -> Tensor:
    if not isinstance(im, Tensor):
        im = torch.full_like(re, im)
    return torch.complex(re, im)


def _decompose_operator(formula: Callable[..., Any], *operands: Any, **options: Any) -> Any:
    is_complex = any(x.is_complex() if isinstance(x, Tensor) else isinstance(x, complex) for x in operands)
    if not is_complex or options or len(operands) != formula.__code__.co_argcount:
        return NotImplemented
    dtype = torch.result_type(operands[0], operands[-1])
    if dtype not in SUPPORTED_DTYPES or any(isinstance(x, Tensor) and x.layout is not torch.strided for x in operands):
        return NotImplemented
    result = formula(*(split_complex(x, dtype.to_real()) for x in operands))
    return _combine_parts(*result) if isinstance(result, ComplexParts) else result


def _decompose_to_copy(x: Tensor, dtype: torch.dtype | None = None, **options: Any) -> Any:
    is_same_memory = options.get("device") in (None, x.device) and not options.get("pin_memory")
    if dtype is None or not dtype.is_complex or not is_same_memory or x.layout is not torch.strided:
        return NotImplemented
    if (order := options.get("memory_format")) not in (None, torch.preserve_format):
        x = x.contiguous(memory_format=order)
    return _combine_parts(*split_complex(x, dtype.to_real()))


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten._to_copy.default: _decompose_to_copy,
    aten.polar.default: lambda magnitude, angle: _combine_parts(*polar(magnitude, angle)),
    **{op: functools.partial(_decompose_operator, formula) for ops, formula in _FORMULAS.items() for op in ops},
}


def interleave_parts(re: Tensor, im: Tensor) -> Tensor:
    return torch.view_as_real(torch.complex(re, im))


def _lower_interleave(context: Context, re: Lowered, im: Lowered) -> Lowered:
    pairs = context.tensor(lambda i: i[-1].eq(0).where(re.load_broadcast(i[:-1]), im.load_broadcast(i[:-1])))
    context.operands.clear()  # Each has half the result's size but is not broadcast, so it should stay inlined.
    return pairs


RULES[interleave_parts] = _lower_interleave


def eliminate_complex_tensors(graph: Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=aten.complex.default):
        with graph.inserting_before(node):
            pairs = graph.call_function(interleave_parts, node.args)
        fake = node.meta["val"]
        with fake.fake_mode:
            pairs.meta = {**node.meta, "val": torch.view_as_real(fake)}
        node.target, node.args = aten.view_as_complex.default, (pairs,)
    for node in graph.find_nodes(op="call_function", target=aten.view_as_complex.default):
        for user in [user for user in node.users if user.target is aten.view_as_real.default]:
            user.target, user.args = aten.alias.default, node.args
        if not node.users:
            graph.erase_node(node)
