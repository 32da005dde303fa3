"""Interning, simplification, rewriting, printing and verifying."""

import itertools
import math
import pickle

import numpy as np
import pytest
from expecttest import assert_expected_inline

from uopc.codegen import ir
from uopc.codegen.ir import Op, const, make_node, monoids
from uopc.codegen.ir.arithmetic import convert_dtype, evaluate_elementwise
from uopc.codegen.ir.dtype import BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64, INDEX, INT8, INT32, INT64, VOID, DType
from uopc.codegen.ir.interpret import evaluate_expression
from uopc.codegen.ir.printer import format_index, format_ir
from uopc.codegen.ir.verify import InvalidIR, verify_graph

pytestmark = pytest.mark.quick

N = ir.size("n", 64)
ROW, COLUMN = ir.axis("i", N), ir.axis("j", 8)
OUT = ir.buffer("out", FLOAT32)


def load_value(dtype, name="x"):
    return ir.load(ir.buffer(name, dtype), ROW * 8 + COLUMN)


X, INTEGER, HALF, FLAG = load_value(FLOAT32), load_value(INT32, "k"), load_value(BFLOAT16, "h"), load_value(BOOL, "b")


def test_nodes_are_interned_by_their_bits():
    assert X + 1 is X + 1.0 is pickle.loads(pickle.dumps(X + 1))
    assert const(math.nan, FLOAT32) is const(math.nan, FLOAT32)
    assert const(0.0, FLOAT32) is not const(-0.0, FLOAT32)
    assert const(1, INT32) is not const(1, INT64)


def test_floats_are_not_treated_as_real_numbers():
    unsimplified = [
        X + 0,
        X * 0,
        X - X,
        X / X,
        X / 3,
        X.eq(X),
        X.cast(BFLOAT16).cast(FLOAT32),
        X.cast(INT32).cast(FLOAT32),
    ]
    assert [node.op for node in unsimplified] == [Op.ADD, Op.MUL, Op.SUB, Op.DIV, Op.DIV, Op.EQ, Op.CAST, Op.CAST]


@pytest.mark.parametrize(
    "node, expected",
    [
        (X * 1, X),
        (X / 4, X * 0.25),
        (INTEGER + 0, INTEGER),
        (const(127, INT8) + 1, const(-128, INT8)),
        (ir.TRUE.where(X, 0), X),
        ((~FLAG).where(X, 0), FLAG.where(0, X)),
        (FLAG & ir.TRUE & FLAG, FLAG),
        (~(COLUMN < 3), COLUMN >= 3),
        (HALF.cast(FLOAT32).cast(BFLOAT16), HALF),
        (HALF.cast(FLOAT16), HALF.cast(FLOAT32).cast(FLOAT16)),
        (INTEGER.cast(INT64).cast(INT8), INTEGER.cast(INT8)),
        (X.bitcast(INT32).bitcast(FLOAT32), X),
        (ir.load(OUT, ROW, COLUMN < 0), const(0, FLOAT32)),
        (ir.check(X, COLUMN > 8, ir.ErrorCode.INDEX), X),
        (ir.reduce(monoids.MAX, [X], [ir.axis("e", 0)])[0], const(-math.inf, FLOAT32)),
        (ir.sink([ir.store(OUT, 0, X, [ROW, COLUMN], ir.FALSE)]), ir.sink([])),
        (make_node(Op.EXTRACT, FLOAT32, (make_node(Op.VECTOR, FLOAT32, (X, -X)),), 1), -X),
    ],
)
def test_node_is_simplified_on_construction(node, expected):
    assert node is expected


VALUE_DTYPES = [dtype for dtype in DType if dtype not in (INDEX, VOID)]


def get_sample_values(dtype):
    if dtype.is_float:
        return [0.0, -0.0, 1.0, -2.5, 0.1, 65519.0, 1e-7, 3e38, math.inf, math.nan]
    return [0, 1, -1, 100, 2**60 + 2**36 + 1, 2**24 + 1, dtype.min_value, dtype.max_value]


def is_bitwise_equal(a, b, dtype):
    a, b = (convert_dtype(np.asarray(operand), dtype, FLOAT64 if dtype.is_float else dtype) for operand in (a, b))
    return a.tobytes() == b.tobytes() or (a != a and b != b)


@pytest.mark.parametrize("dtype", VALUE_DTYPES, ids=repr)
@np.errstate(all="ignore")
def test_constant_folding_matches_evaluation(dtype):
    variable, constants = load_value(dtype), [const(sample, dtype) for sample in get_sample_values(dtype)]
    ops = [Op.MAX, Op.MIN, Op.LT, Op.LE, Op.EQ, Op.NE]
    ops += [Op.DIV] if dtype.is_float else [Op.AND, Op.OR, Op.XOR]
    if dtype is not BOOL:
        ops += [Op.ADD, Op.SUB, Op.MUL]
    for op in [] if dtype.is_half else ops:
        unfolded = variable.binary(op, load_value(dtype, "y"))
        for a in constants:
            for b in constants:
                evaluated = evaluate_elementwise(unfolded, [evaluate_expression(a), evaluate_expression(b)])
                assert is_bitwise_equal(evaluate_expression(a.binary(op, b)), evaluated, unfolded.dtype), (op, a, b)
    for target in VALUE_DTYPES:
        for a in constants:
            evaluated = evaluate_expression(
                ir.load(variable.array, 0).cast(target), {"x": evaluate_expression(a).reshape(1)}
            )
            assert is_bitwise_equal(evaluate_expression(a.cast(target)), evaluated, target), (a, target)


@pytest.mark.parametrize("first", VALUE_DTYPES, ids=repr)
@np.errstate(all="ignore")
def test_folded_cast_pair_matches_sequential_casts(first):
    def evaluate_casts(array, source, *targets):
        node = ir.load(ir.buffer("x", source), ir.axis("i", len(array)))
        for target in targets:
            node = node.cast(target)
        verify_graph(node)
        return evaluate_expression(node, {"x": array})

    numbers = [0.0, 1.0, 2.5, 0.1, 100.7] if first.is_float else [0, 1, -1, 100, 40_000, 2**24 + 1, first.max_value]
    start = np.array([evaluate_expression(const(number, first)) for number in numbers])
    for second, third in itertools.product(VALUE_DTYPES, repeat=2):
        if first.is_float or not second.is_float or third.is_float:  # A float must fit the integer it is cast to.
            sequential = evaluate_casts(evaluate_casts(start, first, second), second, third)
            assert evaluate_casts(start, first, second, third).tobytes() == sequential.tobytes(), (second, third)


def test_substitute_skips_a_rebound_axis():
    (total,) = ir.reduce(monoids.SUM, [X], [COLUMN])
    assert ir.substitute_axes(X / total, {COLUMN: ir.ZERO}) is ir.load(X.array, ROW * 8) / total


def test_rules_apply_to_their_own_results():
    rules = ir.Rules()
    rules.register_rule(Op.SUB)(lambda node: node.src[0] + -node.src[1])
    rules.register_rule(Op.NEG)(lambda node: node.src[0] * -1)
    assert ir.rewrite_graph(1 - X, rules) is 1 + X * -1


def test_non_terminating_rule_raises():
    rules = ir.Rules()
    rules.register_rule(Op.NEG)(lambda node: node * 2)
    with pytest.raises(RuntimeError, match="does not terminate"):
        ir.rewrite_graph(-X, rules)


def test_deep_graph_does_not_overflow_the_stack():
    depth, node = 5000, X
    for _ in range(depth):
        node = node - 1
    rules = ir.Rules()
    rules.register_rule(Op.SUB)(lambda node: node.src[0] + node.src[1])
    node = ir.substitute_axes(ir.gated(ir.rewrite_graph(node, rules), ROW < 1), {ROW: ir.ZERO, COLUMN: ir.ZERO})
    verify_graph(node)
    assert len(format_ir(node).splitlines()) == depth + 1
    assert evaluate_expression(node, {"x": np.float32([2])}) == depth + 2


def test_printed_softmax():
    (row_max,) = ir.reduce(monoids.MAX, [X], [COLUMN])
    weight = (X - row_max).math("exp")
    (total,) = ir.reduce(monoids.SUM, [weight], [COLUMN])
    kernel = ir.sink([ir.store(OUT, ROW * 8 + COLUMN, weight / total, [ROW, COLUMN])])
    assert_expected_inline(
        format_ir(kernel),
        """\
axes j < 8, i < n
%8: f32 = x[8*i + j]
%9 = reduce max(%8) for j
%10: f32 = %9.0
%11: f32 = sub(%8, %10)
%12: f32 = exp(%11)
%13 = reduce sum(%12) for j
%14: f32 = %13.0
%15: f32 = div(%12, %14)
out[8*i + j] = %15 for i, j""",
    )
    assert ir.toposort(kernel).index(weight) == 12


def test_printed_stage_and_scatter():
    inner = ir.axis("k", COLUMN + 1)
    row = ir.stage(const(8), COLUMN, X * 0.1, [COLUMN])
    (prefix_sum,) = ir.scan(monoids.SUM, [ir.load(row, inner)], [inner], inner.ne(2))
    index = ir.checked_index(ir.load(ir.buffer("ids", INT64), ROW - 1, ROW > 0), N)
    store = ir.store(OUT, index, prefix_sum, [ROW, COLUMN, inner], (ROW > 0) & (COLUMN < 5), monoids.SUM)
    assert_expected_inline(
        format_ir(ir.sink([store])),
        """\
axes i < n, j < 8, k < j + 1
%7: i64 = ids[i - 1] if 0 < i
%9: bool = lt(%7, 0)
%10: i64 = cast(n)
%11: bool = le(%10, %7)
%12: bool = %9 or %11
%13: i64 = check(%7, %12, INDEX)
%14: index = cast(%13)
%30: f32 = x[8*i + j]
%32: f32 = mul(%30, 0.1)
%33: f32 = stage(8)[j] = %32 for j
%34: f32 = %33[k]
%35 = scan sum(%34) for k if k != 2
%36: f32 = %35.0
out[min(max(%14, 0), n - 1)] sum= %36 for i, j, k if 0 < i and j < 5""",
    )


def test_printed_index():
    m = ir.size("m", 4, low=1)
    assert_expected_inline(
        format_index(3 - N // 2 * 3 + m * (N % m) - m // N + N * 7),
        """7*n + (n % m)*m - (m // max(n, 1)) - 3*(n // 2) + 3""",
    )
    assert_expected_inline(
        format_index((~N.eq(4) & ((m > N) | m.eq(9))).where(N.minimum(m), -2)),
        """min(n, m) if not n == 4 and (n < m or m == 9) else -2""",
    )


@pytest.mark.parametrize(
    "node, reason",
    [
        (HALF + HALF, "unsupported operand dtype bf16: cast to f32"),
        (FLAG + FLAG, "unsupported operand dtype bool"),
        (X << X, "unsupported operand dtype f32"),
        (INTEGER.math("exp"), "unsupported operand dtype i32"),
        (X.math("pow"), "expected 2 sources, got 1"),
        (X.math("gamma"), "unknown math function"),
        (X.fma(X, INTEGER), "an operand has dtype i32, expected f32"),
        (X.where(X, 0), "the condition has dtype f32"),
        (X.bitcast(INT64), "bit widths differ"),
        (OUT + 1, "is not a value"),
        (ir.load(X, 0), "must be an array"),
        (ir.load(OUT, INTEGER), "the index has dtype i32"),
        (ir.store(OUT, 0, INTEGER, [ROW, COLUMN]), "the stored value has dtype i32, expected f32"),
        (ir.stage(N, ROW, ROW, [ROW]), "a value has dtype index"),
        (ir.reduce(monoids.SUM, [ROW], [ROW])[0], "a value has dtype index"),
        (ir.reduce(monoids.SUM, [HALF], [ROW])[0], "cannot accumulate bf16"),
        (ir.store(OUT, 0, X, [ROW, ROW]), "axis 'i' is bound twice"),
        (ir.store(OUT, 0, X, [ir.axis("k", ROW), ROW]), "depends on an inner axis"),
        (ir.sink([ir.store(OUT, 0, X, [ROW])]), r"no loop binds the axes \['j'\]"),
        (ROW + ir.axis("i", 3), "two different extents"),
    ],
)
def test_verifier_rejects_invalid_graphs(node, reason):
    with pytest.raises(InvalidIR, match=reason):
        verify_graph(node)
