"""Convert a scalar formula to a rule, with eager's broadcasting, type promotion and rounding."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping
from math import isfinite
from typing import Any

import torch

from uopc.codegen.ir import DType, UOp, const
from uopc.codegen.ir.dtype import BOOL, FLOAT64, INT64

from ..compat.operators import get_schema
from ..context import Context
from ..dtypes import FROM_TORCH, TO_TORCH, convert_value
from ..registry import rule
from ..tensor import Index, Tensor, Unsupported, format_value

type Formula = Callable[..., UOp]
type Operands = Mapping[str, Any]  # Keyed by the parameter names of the operator's schema.

MASK_PARAMETERS = ("condition", "mask")  # These operands stay bool.
# Eager rounds a scalar passed for one of these to float16 or bfloat16, like a tensor. Other scalars stay float32.
ROUNDED_PARAMETERS = ("self", "other", "alpha", "exponent", "lambd", "threshold")
FLAG_PARAMETERS = ("is_result", "self_is_result")  # These stay Python bools. Every other bool is a scalar operand.


def load_operand(operand: Any, index: Index, dtype: DType) -> UOp:
    """Return the broadcast element of `operand` converted to `dtype`, or a scalar `operand` in the compute dtype."""
    if isinstance(operand, Tensor):
        return convert_value(operand.load_broadcast(index), dtype)
    return convert_value(convert_scalar_to_uop(operand), dtype.compute_dtype)


def convert_scalar_to_uop(value: Any) -> UOp:
    """Convert a Python scalar to a bool, int64 or float64 constant. Return a symbolic `value` unchanged."""
    if isinstance(value, UOp):
        return value
    if not isinstance(value, int | float):
        raise Unsupported(f"expected a bool, int or float scalar, got {value!r}")
    return const(value, BOOL if isinstance(value, bool) else INT64 if isinstance(value, int) else FLOAT64)


def require_representable(value: Any, dtype: DType) -> None:
    """Raise `Unsupported` if the fill `value` overflows `dtype`, so that ATen raises eager's error."""
    if isinstance(value, int | float) and dtype is not BOOL:
        limits = (torch.finfo if dtype.is_float else torch.iinfo)(TO_TORCH[dtype])
        if not (limits.min <= value <= limits.max or (dtype.is_float and not isfinite(value))):
            raise Unsupported(
                f"value={value} is outside the range of {format_value(dtype)}, [{limits.min}, {limits.max}]"
            )


def promote_dtypes(*operands: Any) -> DType:
    """Return eager's common dtype for one or two `operands`, which are tensors or scalars."""

    def make_placeholder(operand: Any) -> Any:
        if isinstance(operand, Tensor):
            return torch.empty([1] * min(operand.ndim, 1), dtype=TO_TORCH[operand.dtype], device="meta")
        dtype = convert_scalar_to_uop(operand).dtype
        if dtype.is_float:
            return 0.0
        return False if dtype is BOOL else 0

    return FROM_TORCH[torch.result_type(make_placeholder(operands[0]), make_placeholder(operands[-1]))]


def apply_formula(
    context: Context, formula: Formula, operands: Operands, dtype: DType | None = None, precise: Collection[str] = ()
) -> Tensor:
    """Return the tensor of `formula(*operands)`, computed in `dtype`, which defaults to the result's dtype.

    Tensors and scalars are passed to `formula` as UOps. None, strings and flags are passed unchanged. The operands
    named in `precise` are not rounded to float16 or bfloat16.
    """
    common_dtype = dtype or context.dtype

    def convert_argument(name: str, operand: Any, index: Index) -> Any:
        if operand is None or isinstance(operand, str) or name in FLAG_PARAMETERS:
            return operand
        if name in MASK_PARAMETERS:
            return load_operand(operand, index, BOOL)
        is_rounded = name not in precise and (isinstance(operand, Tensor) or name in ROUNDED_PARAMETERS)
        value = operand.load_broadcast(index) if isinstance(operand, Tensor) else convert_scalar_to_uop(operand)
        return convert_value(value, common_dtype if is_rounded else common_dtype.compute_dtype)

    return context.tensor(
        lambda i: formula(*(convert_argument(name, operand, i) for name, operand in operands.items()))
    )


@functools.cache
def get_parameter_names(operator: Any) -> tuple[str, ...]:
    return tuple(parameter.name for parameter in get_schema(operator).arguments)


def register_formulas(
    table: Mapping[Any, Formula],
    promotes: bool = False,
    precise: Callable[[Context], Collection[str]] = lambda context: (),
) -> None:
    """Register a formula for each operator, or tuple of operators, in `table`. It takes the schema's arguments in
    order.

    With `promotes`, the formula computes in the common dtype of its first two operands, not in the result's dtype.
    """

    def lower_formula(formula: Formula, context: Context, *args: Any, **kwargs: Any) -> Tensor:
        operands = dict(zip(get_parameter_names(context.node.target), (*args, *kwargs.values()), strict=True))
        return apply_formula(
            context, formula, operands, promote_dtypes(*args[:2]) if promotes else None, precise(context)
        )

    for operators, formula in table.items():
        rule(*operators if isinstance(operators, tuple) else [operators])(functools.partial(lower_formula, formula))


def make_math_formula(name: str) -> Formula:
    return lambda x, *others: x.math(name, *others)
