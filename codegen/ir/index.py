"""Index arithmetic: polynomials in normal form, and proofs about their ranges.

An index is a SUM of monomials; a monomial is an atom or a PRODUCT of atoms. Views compose by index arithmetic, and the
divisions that reshapes introduce are cancelled here using intervals and congruences.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping
from functools import lru_cache

from .dtype import INDEX
from .uop import SIMPLIFY, Op, Operand, UOp, const, make_node

ZERO, ONE = const(0), const(1)
Terms = dict[UOp, int]  # Monomial to coefficient. The constant is the coefficient of ONE.
_memoised = lru_cache(maxsize=1 << 14)  # The layers of a model repeat the same index arithmetic.


def as_index(value: Operand) -> UOp:
    return ZERO.as_operand(value)


def get_terms(index: UOp) -> Terms:
    if index.op is Op.SUM:
        return {
            term: coefficient for term, coefficient in zip((*index.src, ONE), index.arg, strict=True) if coefficient
        }
    if index.op is Op.CONST:
        return {ONE: index.arg} if index.arg else {}
    return {index: 1}


def get_factors(monomial: UOp) -> tuple[UOp, ...]:
    if monomial.op is Op.PRODUCT:
        return monomial.src
    return () if monomial is ONE else (monomial,)


def build_polynomial(coefficients: Mapping[UOp, int]) -> UOp:
    monomials = sorted(
        (term for term, coefficient in coefficients.items() if coefficient and term is not ONE), key=_get_sort_key
    )
    constant = coefficients.get(ONE, 0)
    if not monomials:
        return const(constant)
    if len(monomials) == 1 and not constant and coefficients[monomials[0]] == 1:
        return monomials[0]
    return make_node(Op.SUM, INDEX, tuple(monomials), (*(coefficients[term] for term in monomials), constant))


def sum_indices(indices: Iterable[UOp], scales: Iterable[int] | None = None) -> UOp:
    coefficients: Terms = {}
    remaining_scales = iter(scales or ())
    for index in indices:
        scale = next(remaining_scales, 1)
        for term, coefficient in get_terms(index).items():
            coefficients[term] = coefficients.get(term, 0) + coefficient * scale
    return build_polynomial(coefficients)


def multiply_indices(indices: Iterable[Operand]) -> UOp:
    result = ONE
    for index in indices:
        result = _multiply_polynomials(result, as_index(index))
    return result


@_memoised
def compute_offset(indices: tuple[UOp, ...], strides: tuple[UOp, ...]) -> UOp:
    return sum_indices(map(_multiply_polynomials, indices, strides))


def ceil_div(a: UOp, b: Operand) -> UOp:
    return (a + b - 1) // b


def get_row_major_strides(extents: Iterable[UOp]) -> tuple[UOp, ...]:
    """Return the strides of a contiguous row-major array with shape `extents`."""
    strides = [ONE]
    for extent in reversed(list(extents)):
        strides.append(_multiply_polynomials(strides[-1], extent))
    return tuple(reversed(strides[:-1]))


def unflatten_index(flat: UOp, extents: Iterable[UOp]) -> tuple[UOp, ...]:
    """Return the coordinates of the linear index `flat` in a row-major array. The first coordinate is not wrapped."""
    coordinates = []
    extents = list(extents)
    for extent in reversed(extents[1:]):
        coordinates.append(flat % extent)
        flat = flat // extent
    return (flat, *reversed(coordinates)) if extents else ()


def get_stride(index: UOp, axis: UOp) -> UOp | None:
    """Return the increment of `index` for one step of `axis`, or None if the increment is not uniform."""
    if axis not in index.free:
        return ZERO
    coefficient, rest = split_linear_term(index, axis)
    return None if axis in rest.free or coefficient.free else coefficient


@_memoised
def split_linear_term(index: UOp, atom: UOp) -> tuple[UOp, UOp]:
    """Return `(coefficient, rest)` such that `index == coefficient * atom + rest`.

    The coefficient comes from the terms that have `atom` as a factor.
    """
    return _divide_terms(index, atom, 1)


@_memoised
def get_size_hint(index: UOp) -> int:
    """Return a typical value of `index`, for performance decisions. An axis counts as its last value."""
    values = [get_size_hint(source) for source in index.src if source.dtype is INDEX]
    match index.op:
        case Op.SIZE:
            return int(index.arg.hint)
        case Op.RANGE:
            return max(values[0] - 1, 0)
        case Op.CAST if index.arg is not None:
            return int(index.arg)
        case Op.SUM:
            return sum(value * scale for value, scale in zip((*values, 1), index.arg, strict=True))
        case Op.PRODUCT:
            return math.prod(values)
        case Op.FLOORDIV:
            return values[0] // max(values[1], 1)
        case Op.MOD:
            return values[0] % max(values[1], 1)
        case Op.MIN:
            return min(values)
        case Op.MAX | Op.WHERE:
            return max(values)
    return index.high


@_memoised
def is_data_dependent(index: UOp) -> bool:
    """Return whether `index` contains an extent that is loaded from memory."""
    if index.op is Op.CAST:
        return index.arg is not None
    return index.dtype is INDEX and any(map(is_data_dependent, index.src))


def compute_bound(index: UOp, upper: bool, axes: Collection[UOp] | None = None) -> UOp:
    """Return an upper or lower bound on `index` that is independent of `axes` (by default, of all axes)."""
    if index.free.isdisjoint(index.free if axes is None else axes) and (
        axes is not None or not is_data_dependent(index)
    ):
        return index
    src = index.src
    match index.op:
        case Op.SUM:
            bounds = (
                compute_bound(term, upper == (scale > 0), axes) for term, scale in zip(src, index.arg, strict=False)
            )
            return sum_indices((*bounds, ONE), index.arg)
        case Op.PRODUCT if all(factor.low >= 0 for factor in src):
            return multiply_indices(compute_bound(factor, upper, axes) for factor in src)
        case Op.RANGE if axes is None or index in axes:
            return compute_bound(src[0], True, axes) - 1 if upper else ZERO
        case Op.FLOORDIV if not src[1].free:
            return compute_bound(src[0], upper, axes) // src[1]
        case Op.MOD if not src[1].free:
            return src[1] - 1 if upper else ZERO
        case Op.MIN | Op.MAX:
            return compute_bound(src[0], upper, axes).binary(index.op, compute_bound(src[1], upper, axes))
    return const(index.high if upper else index.low)


@_memoised
def is_non_negative(index: UOp) -> bool:
    """Return True only if `index >= 0` can be proved."""
    if index.low >= 0 or index.high < 0:
        return index.low >= 0
    coefficients = get_terms(index)
    for term, scale in coefficients.items():
        if term.op is (Op.MIN if scale < 0 else Op.MAX):  # Either operand bounds the term.
            rest = build_polynomial({**coefficients, term: 0})
            return any(is_non_negative(sum_indices((rest, operand), (1, scale))) for operand in term.src)
    if dependent := [axis for axis in index.free if axis.extent.free and axis.extent.free <= index.free]:
        return is_non_negative(compute_bound(index, False, dependent))  # Inner axes first, so that `j < i` is seen.
    if index.free:
        return is_non_negative(compute_bound(index, False))
    if any(atom.low < 0 for term in coefficients for atom in get_factors(term)):
        return False
    # Shifting each size by its lower bound proves that a*b - b cannot be negative.
    shifted = sum_indices(
        (multiply_indices(atom + atom.low for atom in get_factors(term)) for term in coefficients),
        coefficients.values(),
    )
    return all(scale >= 0 for scale in get_terms(shifted).values())


def divide_exactly(index: UOp, divisor: UOp) -> UOp | None:
    quotient, remainder = divide_polynomial(index, divisor)
    return quotient if remainder is ZERO else None


def _get_sort_key(node: UOp) -> int:
    return node.key


def _build_monomial(atoms: Iterable[UOp]) -> UOp:
    ordered = tuple(sorted(atoms, key=_get_sort_key))
    if len(ordered) > 1:
        return make_node(Op.PRODUCT, INDEX, ordered)
    return ordered[0] if ordered else ONE


@_memoised
def _multiply_polynomials(a: UOp, b: UOp) -> UOp:
    coefficients: Terms = {}
    for left, left_scale in get_terms(a).items():
        for right, right_scale in get_terms(b).items():
            if left is ONE:
                term = right
            elif right is ONE:
                term = left
            else:
                term = _build_monomial(get_factors(left) + get_factors(right))
            coefficients[term] = coefficients.get(term, 0) + left_scale * right_scale
    return build_polynomial(coefficients)


def _divide_terms(index: UOp, monomial: UOp, scale: int) -> tuple[UOp, UOp]:
    quotient: Terms = {}
    remainder: Terms = {}
    divisor_atoms = get_factors(monomial)
    for term, coefficient in get_terms(index).items():
        atoms = list(get_factors(term))
        if coefficient % scale == 0 and all(atoms.count(atom) >= divisor_atoms.count(atom) for atom in divisor_atoms):
            for atom in divisor_atoms:
                atoms.remove(atom)
            quotient[_build_monomial(atoms)] = coefficient // scale
        elif term is ONE and not divisor_atoms:
            quotient[ONE], remainder[ONE] = divmod(coefficient, scale)
        else:
            remainder[term] = coefficient
    return build_polynomial(quotient), build_polynomial(remainder)


@_memoised
def divide_polynomial(index: UOp, divisor: UOp) -> tuple[UOp, UOp]:
    """Return `(quotient, remainder)` such that `index == quotient * divisor + remainder`. Neither is bounded."""
    divisor_terms = get_terms(divisor)
    if not divisor_terms:
        return ZERO, index
    leading = max(divisor_terms, key=lambda term: (len(get_factors(term)), term.key))
    quotient, remainder = _divide_terms(index, leading, divisor_terms[leading])
    if len(divisor_terms) == 1:
        return quotient, remainder
    existing_terms, exact_terms = get_terms(index), {}
    # Keep only the multiples of `divisor` whose terms all occur in `index`.
    for term, scale in get_terms(quotient).items():
        multiple = get_terms(_multiply_polynomials(build_polynomial({term: scale}), divisor))
        if all(
            monomial is ONE or existing_terms.get(monomial) == coefficient for monomial, coefficient in multiple.items()
        ):
            exact_terms[term] = scale
    quotient = build_polynomial(exact_terms)
    return quotient, index - quotient * divisor


def _is_in_range(index: UOp, limit: UOp) -> bool:
    return is_non_negative(index) and is_non_negative(limit - 1 - index)


@_memoised
def _simplify_divmod(index: UOp, divisor: UOp) -> tuple[UOp, UOp] | None:
    """Return simplified forms of `index // divisor` and `index % divisor`, or None if there are none."""
    if divisor.high <= 0:
        return ZERO, ZERO  # Only an empty tensor has a size of 0, and none of its elements is read.
    quotient, rest = divide_polynomial(index, divisor)
    if rest is ZERO or _is_in_range(rest, divisor):
        return quotient, rest
    if divisor.op is Op.CONST and (carry := rest.low // divisor.arg) == rest.high // divisor.arg:
        return quotient + carry, rest - carry * divisor.arg
    if _is_in_range(rest + divisor, divisor):
        return quotient - 1, rest + divisor
    if quotient is not ZERO:
        return quotient + rest // divisor, rest % divisor
    divisor_gcd = math.gcd(*get_terms(divisor).values())
    for common_factor in sorted(
        {math.gcd(scale, divisor_gcd) for scale in get_terms(rest).values()} - {1}, reverse=True
    ):
        coarse, fine = _divide_terms(rest, ONE, common_factor)
        if _is_in_range(fine, const(common_factor)):
            reduced_divisor = _divide_terms(divisor, ONE, common_factor)[0]
            return coarse // reduced_divisor, coarse % reduced_divisor * common_factor + fine
    return None


@SIMPLIFY.register_rule(Op.ADD, Op.SUB, Op.NEG, Op.MUL)
def _convert_to_polynomial(node: UOp) -> UOp | None:
    if node.dtype is not INDEX:
        return None
    if node.op is Op.MUL:
        return _multiply_polynomials(*node.src)
    if node.op is Op.NEG:
        return sum_indices(node.src, (-1,))
    return sum_indices(node.src, (1, 1) if node.op is Op.ADD else (1, -1))


@SIMPLIFY.register_rule(Op.SUM, Op.PRODUCT)
def _restore_normal_form(node: UOp) -> UOp | None:
    """Renormalise `node` after a substitution has replaced an atom with an arbitrary index."""
    previous, is_sum = None, node.op is Op.SUM
    for source in node.src:
        nested = source.op is Op.SUM or source.op is Op.CONST or source.op is node.op
        if nested or (previous is not None and (previous.key > source.key or (is_sum and previous is source))):
            return sum_indices((*node.src, ONE), node.arg) if is_sum else multiply_indices(node.src)
        previous = source
    return None


@SIMPLIFY.register_rule(Op.SUM)
def _rejoin_quotient_and_remainder(node: UOp) -> UOp | None:
    """Rewrite `(x // d) * d + x % d` to `x`."""
    for term in node.src:
        for atom in get_factors(term):
            if atom.op is Op.MOD:
                quotient = atom.src[0] // atom.src[1]
                multiplier, rest = _divide_terms(node, atom, 1)
                quotient_terms, existing_terms = get_terms(multiplier * quotient * atom.src[1]), get_terms(rest)
                if quotient_terms and all(
                    existing_terms.get(monomial) == scale for monomial, scale in quotient_terms.items()
                ):
                    return (
                        build_polynomial(
                            {monomial: existing_terms[monomial] for monomial in existing_terms.keys() - quotient_terms}
                        )
                        + multiplier * atom.src[0]
                    )
    return None


@SIMPLIFY.register_rule(Op.FLOORDIV, Op.MOD)
def _simplify_division(node: UOp) -> UOp | None:
    index, divisor = node.src
    if node.dtype is not INDEX:
        raise TypeError(f"// and % require operands of dtype index, got {node.dtype!r}")
    if (simplified := _simplify_divmod(index, divisor)) is not None:
        quotient, remainder = simplified
        return remainder if node.op is Op.MOD else quotient
    if node.op is Op.FLOORDIV and index.op is Op.FLOORDIV:
        return index.src[0] // (index.src[1] * divisor)
    if node.op is Op.MOD and index.op is Op.MOD and divide_exactly(index.src[1], divisor) is not None:
        return index.src[0] % divisor
    return None
