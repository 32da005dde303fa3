"""The reference interpreter against NumPy."""

from fractions import Fraction

import numpy as np
import pytest

from uopc.codegen import ir
from uopc.codegen.ir import ErrorCode, Op, monoids
from uopc.codegen.ir.dtype import BFLOAT16, FLOAT32, FLOAT64, INT8, INT32, INT64
from uopc.codegen.ir.interpret import evaluate_expression, interpret_kernel
from uopc.codegen.ir.verify import verify_graph

pytestmark = pytest.mark.quick

X, Y, OUT = (ir.buffer(name, FLOAT32) for name in ("x", "y", "out"))
IDS = ir.buffer("ids", INT64)


def make_values(count):
    return np.random.default_rng(count).integers(-9, 10, count).astype(np.float32)


def sum_over(value, *ranges, mask=ir.TRUE):
    return ir.reduce(monoids.SUM, [value], ranges, mask)[0]


def run_store(store, output_length, sizes=None, **buffers):
    kernel = ir.sink([store])
    verify_graph(kernel)
    out = np.zeros(output_length, np.float32)
    assert interpret_kernel(kernel, {"out": out, **buffers}, sizes or {}) == set()
    return out


@pytest.mark.parametrize("m_size, k_size", [(5, 7), (0, 3), (1, 1), (3, 0), (300, 1009)])
def test_matmul_with_symbolic_sizes(m_size, k_size):
    i, j, k = ir.axis("i", ir.size("m", 8)), ir.axis("j", 3), ir.axis("k", ir.size("d", 8))
    value = sum_over(ir.load(X, i * k.extent + k) * ir.load(Y, k * 3 + j), k)
    x, y = make_values(m_size * k_size), make_values(k_size * 3)
    out = run_store(ir.store(OUT, i * 3 + j, value, [j, i]), m_size * 3, {"m": m_size, "d": k_size}, x=x, y=y)
    np.testing.assert_array_equal(out, (x.reshape(m_size, k_size) @ y.reshape(k_size, 3)).ravel())


def test_axis_shared_by_reduction_and_store():
    i, j = ir.axis("i", 3), ir.axis("j", 5)
    value, x = ir.load(X, i * 5 + j), make_values(15).reshape(3, 5)
    out = run_store(ir.store(OUT, i * 5 + j, value - sum_over(value, j), [i, j]), 15, x=x.ravel())
    np.testing.assert_array_equal(out, (x - x.sum(1, keepdims=True)).ravel())


def test_reduction_of_loop_invariant_value():
    assert evaluate_expression(sum_over(ir.const(2, FLOAT32), ir.axis("i", 7))) == 14


def test_triangular_range_reads_nothing_past_its_end():
    i = ir.axis("i", 7)
    j = ir.axis("j", i + 1)
    x = make_values(7)
    out = run_store(ir.store(OUT, i, sum_over(ir.load(X, i - j), j), [i]), 7, x=x)
    np.testing.assert_array_equal(out, x.cumsum())


def test_split_and_padded_reduction():
    i = ir.axis("i", 13)
    outer, inner = ir.axis("outer", 4), ir.axis("inner", 4)
    index = outer * 4 + inner
    store = ir.store(OUT, 0, sum_over(ir.load(X, i) + 1, i), [])
    padded = ir.reindex_axes(store, {i: index}, {i: [outer, inner]}, index.binary(Op.INSIDE, 13))
    assert run_store(padded, 1, x=make_values(13)) == make_values(13).sum() + 13


def test_stage_has_one_array_per_outer_point():
    i, j = ir.axis("i", 3), ir.axis("j", 5)
    row = ir.stage(ir.const(5), j, ir.load(X, i * 5 + j) * 2, [j])
    out = run_store(ir.store(OUT, j * 3 + i, ir.load(row, 4 - j), [j, i]), 15, x=make_values(15))
    np.testing.assert_array_equal(out, (make_values(15).reshape(3, 5)[:, ::-1] * 2).T.ravel())


def test_scan_is_lexicographic_in_its_ranges():
    i, j = ir.axis("i", 3), ir.axis("j", 5)
    (running,) = ir.scan(monoids.SUM, [ir.load(X, i * 5 + j)], [j, i])
    expected = make_values(15).reshape(3, 5).T.cumsum().reshape(5, 3).T
    np.testing.assert_array_equal(evaluate_expression(running, {"x": make_values(15)}), expected)


@pytest.mark.parametrize("combine, ufunc", [(monoids.SUM, np.add), (monoids.MAX, np.maximum)])
@pytest.mark.parametrize("count", [0, 1, 67])
def test_scatter_with_duplicates(combine, ufunc, count):
    i, ids = ir.axis("i", count), np.random.default_rng(0).integers(0, 5, count)
    index = ir.checked_index(ir.load(IDS, i), ir.const(6))
    expected = np.zeros(6, np.float32)
    ufunc.at(expected, ids, make_values(count))
    out = run_store(ir.store(OUT, index, ir.load(X, i), [i], combine=combine), 6, x=make_values(count), ids=ids)
    np.testing.assert_array_equal(out, expected)


def test_values_are_computed_before_any_store():
    i, x, y = ir.axis("i", 5), make_values(5), make_values(5) + 100
    interpret_kernel(
        ir.sink([ir.store(X, i, ir.load(Y, i), [i]), ir.store(Y, i, ir.load(X, 4 - i), [i])]), {"x": x, "y": y}
    )
    np.testing.assert_array_equal([x, y], [make_values(5) + 100, make_values(5)[::-1]])


@pytest.mark.parametrize(
    "last_index, expected_errors", [(2, set()), (-3, set()), (3, {ErrorCode.INDEX}), (-4, {ErrorCode.INDEX})]
)
def test_checked_gather(last_index, expected_errors):
    i = ir.axis("i", 2)
    value = ir.load(X, ir.checked_index(ir.load(IDS, i), ir.const(3), wrap=True))
    buffers = {"x": make_values(3), "ids": np.array([0, last_index]), "out": np.zeros(2, np.float32)}
    assert interpret_kernel(ir.sink([ir.store(OUT, i, value, [i])]), buffers) == expected_errors


@pytest.mark.parametrize("load_offset, store_offset", [(1, 0), (-1, 0), (0, 1), (0, -1)])
def test_out_of_bounds_raises(load_offset, store_offset):
    i = ir.axis("i", 4)
    with pytest.raises(IndexError, match="which has 4 elements"):
        run_store(ir.store(OUT, i + store_offset, ir.load(X, i + load_offset), [i]), 4, x=make_values(4))


def test_masked_load_is_poison():
    i = ir.axis("i", 3)
    np.testing.assert_array_equal(evaluate_expression(ir.load(X, i, i < 2), {"x": np.float32([1, 2])}), [1, 2, np.nan])


def test_integers_wrap_and_truncate():
    i = ir.axis("i", 4)
    a, b = (ir.load(ir.buffer(name, INT8), i) for name in "ab")
    buffers = {"a": np.int8([-7, 7, -128, 127]), "b": np.int8([2, -2, 3, 127])}
    assert evaluate_expression(a / b, buffers).tolist() == [-3, -3, -42, 1]
    assert evaluate_expression(a.binary(Op.REM, b), buffers).tolist() == [-1, 1, -2, 0]
    assert evaluate_expression((a + b).cast(INT32), buffers).tolist() == [-5, 5, -125, -2]
    with pytest.raises(ZeroDivisionError):
        evaluate_expression(a / (b - 2), buffers)


def test_fma_rounds_once():
    a, b, c = (ir.load(X, index) for index in range(3))
    tiny = 2.0**-23  # The exact sum is just under a tie, onto which float64 would round it.
    assert evaluate_expression(a.fma(b, c), {"x": np.float32([1 + tiny, (1 - tiny) * tiny / 2, 1 + tiny])}) == 1 + tiny
    wide = ir.load(ir.buffer("w", FLOAT64), 0)
    assert evaluate_expression(wide.fma(10, -1), {"w": np.array([0.1])}) == Fraction(0.1) * 10 - 1


def test_bfloat16_is_stored_as_bits():
    value = ir.load(X, ir.axis("i", 4)).cast(BFLOAT16)
    buffers = {"x": np.float32([1 + 2**-8, 1 + 3 * 2**-8, -np.inf, np.nan])}
    assert evaluate_expression(value, buffers).tolist() == [0x3F80, 0x3F82, 0xFF80, 0x7FC0]
    np.testing.assert_array_equal(evaluate_expression(value.cast(FLOAT32), buffers), [1, 1 + 2**-6, -np.inf, np.nan])
