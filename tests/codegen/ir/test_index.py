"""Index simplification and its proofs, against brute force on seeded random expressions."""

import itertools
import operator
import random

import numpy as np
import pytest

from uopc.codegen import ir
from uopc.codegen.ir import index
from uopc.codegen.ir.interpret import evaluate_expression
from uopc.codegen.ir.printer import format_index
from uopc.codegen.ir.verify import verify_graph

pytestmark = pytest.mark.quick

N, M, K = ir.size("n", 4, 1, 4), ir.size("m", 3, 2, 3), ir.size("k", 2, 0, 2)
I, J, P = ir.axis("i", 6), ir.axis("j", N), ir.axis("p", N * M)  # noqa: E741
T, E = ir.axis("t", J + 1), ir.axis("e", K)
SIZES = {"n": N, "m": M, "k": K}
AXES = {"i": I, "j": J, "p": P, "t": T, "e": E}
SEEDS, EXPRESSION_COUNT = range(8), 150


def enumerate_points(with_empty_axis):
    """Return all values of the sizes and axes. The axis of extent k, which may be 0, needs `with_empty_axis`."""
    points = [
        (n, m, k, i, j, p, t, e)
        for n, m, k in itertools.product(range(1, 5), (2, 3), range(3))
        for i, j, p, e in itertools.product(range(6), range(n), range(n * m), range(k if with_empty_axis else 1))
        for t in range(j + 1)
    ]
    return dict(zip([*SIZES, *AXES], np.array(points).T, strict=True))


POINTS = {uses_e: enumerate_points(uses_e) for uses_e in (False, True)}
REFERENCE_OPS = {
    ir.Op.FLOORDIV: lambda a, b: a // np.maximum(b, 1),
    ir.Op.MOD: lambda a, b: a % np.maximum(b, 1),
    ir.Op.MIN: np.minimum,
    ir.Op.MAX: np.maximum,
    ir.Op.WHERE: np.where,
    ir.Op.LT: np.less,
    ir.Op.EQ: np.equal,
    ir.Op.NE: np.not_equal,
}


def evaluate_reference(node, points):
    """Return the value of `node` at all `points`, from the definition of each operation."""
    operands = [] if node.op is ir.Op.RANGE else [evaluate_reference(source, points) for source in node.src]
    match node.op:
        case ir.Op.CONST:
            return np.full(len(points["n"]), node.arg)
        case ir.Op.SIZE:
            return points[node.arg.name]
        case ir.Op.RANGE:
            return points[node.arg]
        case ir.Op.SUM:
            return sum(map(operator.mul, operands, node.arg)) + node.arg[-1]
        case ir.Op.PRODUCT:
            return np.prod(operands, 0)
    return REFERENCE_OPS[node.op](*operands)


class ExpressionGenerator:
    """Yields pairs of a simplified node and the values of the unsimplified expression at every point."""

    def __init__(self, seed, leaves=None):
        self.rng = random.Random(seed)
        with_empty_axis = seed % 4 == 3
        self.points = POINTS[with_empty_axis]
        self.leaves = leaves or [*SIZES.values(), I, I, J, P, T, *([E] if with_empty_axis else [])]

    def pair_with_values(self, node):
        return ir.as_index(node), evaluate_reference(ir.as_index(node), self.points)

    def draw_divisor(self, depth):
        if self.rng.random() < 0.1:
            node, expected = self.draw_expression(depth)
            return node.maximum(1), np.maximum(expected, 1)
        return self.pair_with_values(
            self.rng.choice([1, 2, 2, 3, 4, 6, 8, 12, N, N, M, N * M, N * 2, N + 1, M - 1, K * 2 + M])
        )

    def draw_expression(self, depth):
        rng = self.rng
        if depth == 0 or rng.random() < 0.1:
            return self.pair_with_values(rng.choice(self.leaves) if rng.random() < 0.8 else rng.randint(-6, 12))
        (a, x), (b, y), (d, z) = (
            self.draw_expression(depth - 1),
            self.draw_expression(rng.randrange(depth)),
            self.draw_divisor(depth - 1),
        )
        compare = rng.choice([operator.lt, operator.le, operator.gt, operator.ge])
        return rng.choice(
            [
                lambda: (a + b, x + y),
                lambda: (a - b, x - y),
                lambda: (a * self.pair_with_values(-1)[0], -x),
                lambda: (a * b, x * y) if depth < 3 else (a * d, x * z),
                *[lambda: (a * d + b, x * z + y)] * 3,
                *[lambda: (a // d, x // z), lambda: (a % d, x % z)] * 3,
                lambda: (a // d * d + a % d + b, x + y),
                lambda: (a.minimum(b), np.minimum(x, y)),
                lambda: (a.maximum(b), np.maximum(x, y)),
                lambda: (compare(a, b).where(a, d), np.where(compare(x, y), x, z)),
                lambda: (a.eq(b).where(d, b), np.where(x == y, z, y)),
            ]
        )()

    def __iter__(self):
        return (self.draw_expression(self.rng.randint(1, 4)) for _ in range(EXPRESSION_COUNT))


@pytest.mark.parametrize("seed", SEEDS)
def test_simplified_index_has_the_same_values_within_its_bounds(seed):
    expressions = ExpressionGenerator(seed)
    for node, expected in expressions:
        verify_graph(node)
        assert np.array_equal(evaluate_reference(node, expressions.points), expected), format_index(node)
        assert node.low <= expected.min() and expected.max() <= node.high, format_index(node)


@pytest.mark.parametrize("seed", SEEDS)
def test_non_negativity_proof_is_sound(seed):
    proved_count = 0
    for node, expected in ExpressionGenerator(seed):
        minimum, maximum = int(expected.min()), int(expected.max())
        assert not index.is_non_negative(node - minimum - 1), format_index(node)
        assert not index.is_non_negative(maximum - 1 - node), format_index(node)
        proved_count += index.is_non_negative(node - minimum)
    assert proved_count > EXPRESSION_COUNT // 2


@pytest.mark.parametrize("seed", SEEDS)
def test_symbolic_bounds_hold_and_eliminate_the_axes(seed):
    expressions = ExpressionGenerator(seed)
    for node, expected in expressions:
        axes = expressions.rng.choice([None, [I], [T], [J, T], [P, I], [J]])
        low, high = (index.compute_bound(node, upper, axes) for upper in (False, True))
        assert (low.free | high.free).isdisjoint(axes or AXES.values()), format_index(node)
        assert (evaluate_reference(low, expressions.points) <= expected).all(), format_index(node)
        assert (expected <= evaluate_reference(high, expressions.points)).all(), format_index(node)


@pytest.mark.parametrize("seed", SEEDS[:2])
def test_substitution_restores_the_normal_form(seed):
    expressions = ExpressionGenerator(seed)
    for node, _ in expressions:
        value, expected = expressions.draw_expression(2)
        substituted = ir.substitute_axes(node, {I: value % 6})
        verify_graph(substituted)
        assert np.array_equal(
            evaluate_reference(substituted, expressions.points),
            evaluate_reference(node, {**expressions.points, "i": expected % 6}),
        )


@pytest.mark.parametrize("seed", SEEDS[:2])
def test_printed_and_interpreted_sizes_agree(seed):
    expressions = ExpressionGenerator(seed, leaves=[*SIZES.values()])
    for node, expected in expressions:
        point = expressions.rng.randrange(len(expected))
        sizes = {name: int(expressions.points[name][point]) for name in SIZES}
        assert eval(format_index(node), {}, sizes) == expected[point] == evaluate_expression(node, sizes=sizes), (
            format_index(node)
        )


def test_reshapes_cancel():
    for extents in ([6, N, M], [N, 4, M], [N + 1, 3, M - 1], [2, 3, 4]):
        extents = [ir.as_index(extent) for extent in extents]
        axes = tuple(ir.axis(f"a{number}", extent) for number, extent in enumerate(extents))
        strides, flat = index.get_row_major_strides(extents), ir.axis("flat", index.multiply_indices(extents))
        assert index.unflatten_index(index.compute_offset(axes, strides), extents) == axes
        assert index.compute_offset(index.unflatten_index(flat, extents), strides) is flat


def test_comparisons_implied_by_extents_fold():
    assert (J < N) is (T <= J) is (T < N) is (P // M < N) is (J * M + P % M < N * M) is ir.TRUE
    assert (N <= J) is ir.FALSE


def test_stride_extraction():
    assert index.get_stride(I * N * 2 + J, I) is N * 2
    assert index.get_stride(I * N, J) is ir.ZERO
    assert index.get_stride(I // 2, I) is index.get_stride(I * J, I) is None
