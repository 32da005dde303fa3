"""Every monoid, reduced and scanned by the interpreter, against NumPy."""

import numpy as np
import pytest

from uopc.codegen import ir
from uopc.codegen.ir import monoids
from uopc.codegen.ir.dtype import BOOL, FLOAT64, INT32, UINT32
from uopc.codegen.ir.interpret import evaluate_expression
from uopc.codegen.ir.verify import verify_graph

pytestmark = pytest.mark.quick

ROW_COUNT = 3
NO_INDEX = 2**32 - 1


def make_arg_reference(largest, last):
    def find_extremum(x):
        if not len(x):
            return -np.inf if largest else np.inf, 0 if last else NO_INDEX
        find = np.argmax if largest else np.argmin
        index = len(x) - 1 - find(x[::-1]) if last else find(x)
        return x[index], index

    return find_extremum


def compute_softmax_statistics(x):
    return x.max(initial=-np.inf), np.exp(x - x.max(initial=-np.inf)).sum()


REFERENCES = {
    "sum": (FLOAT64, np.sum),
    "dot": (FLOAT64, np.sum),
    "prod": (FLOAT64, np.prod),
    "max": (FLOAT64, lambda x: x.max(initial=-np.inf)),
    "min": (FLOAT64, lambda x: x.min(initial=np.inf)),
    "max_number": (FLOAT64, lambda x: x.max(initial=-np.inf)),
    "any": (BOOL, np.any),
    "all": (BOOL, np.all),
    "bit_and": (INT32, np.bitwise_and.reduce),
    "bit_or": (INT32, np.bitwise_or.reduce),
    "bit_xor": (INT32, np.bitwise_xor.reduce),
    "abs_sum": (FLOAT64, lambda x: np.abs(x).sum()),
    "abs_max": (INT32, lambda x: np.abs(x).max(initial=0)),
    "argmax": (FLOAT64, make_arg_reference(largest=True, last=False)),
    "argmin": (FLOAT64, make_arg_reference(largest=False, last=False)),
    "last_argmax": (FLOAT64, make_arg_reference(largest=True, last=True)),
    "last_argmin": (FLOAT64, make_arg_reference(largest=False, last=True)),
    "welford": (FLOAT64, lambda x: (x.mean(), x.var() * len(x), len(x)) if len(x) else (0, 0, 0)),
    "online_softmax": (FLOAT64, compute_softmax_statistics),
    "log_sum_exp": (FLOAT64, np.logaddexp.reduce),
}


def make_data(dtype, column_count):
    integers = np.random.default_rng(column_count).integers(
        -6, 7, (ROW_COUNT, column_count)
    )  # Few values, so there are ties.
    return integers > 0 if dtype is BOOL else integers.astype(np.int32) if dtype is INT32 else integers / 4 + 0.125


def run_monoid(name, data, op, with_initial=False):
    """Reduce or scan the rows of `data`. If `with_initial` is true, the first column is the initial value."""
    monoid, (row_count, column_count) = monoids.get_monoid(name), data.shape
    row, column = ir.axis("i", row_count), ir.axis("j", column_count - with_initial)

    def load_element(index):
        value = ir.load(ir.buffer("x", REFERENCES[name][0]), row * column_count + index)
        return (value, index.cast(UINT32)) if "arg" in name else (value,)

    initial = monoid.lift(*load_element(ir.ZERO)) if with_initial else None
    results = ir.reduce(monoid, load_element(column + int(with_initial)), [column], initial=initial, op=op)
    for result in results:
        verify_graph(result)
    axes = [row] if op is ir.Op.REDUCE else [row, column]
    return np.stack(
        [evaluate_expression(result, {"x": data.ravel()}, axes=axes).astype(float) for result in results], -1
    )


def compute_reference(name, values):
    return np.atleast_1d(np.array(REFERENCES[name][1](values), float))


@pytest.mark.parametrize("name", REFERENCES)
@pytest.mark.parametrize("with_initial", [False, True])
def test_reduce_and_scan(name, with_initial):
    for extent in (0, 1, 2, 7, 31):
        data = make_data(REFERENCES[name][0], extent + with_initial)
        expected = np.array(
            [[compute_reference(name, row[: with_initial + end]) for end in range(extent + 1)] for row in data]
        )
        for op, selection in ((ir.Op.REDUCE, -1), (ir.Op.SCAN, slice(1, None)), (ir.Op.PREFIX, slice(-1))):
            np.testing.assert_allclose(
                run_monoid(name, data, op, with_initial), expected[:, selection], rtol=1e-12, atol=1e-12
            )


@pytest.mark.parametrize("name", ["sum", "max", "min", "argmax", "argmin", "last_argmax", "last_argmin", "log_sum_exp"])
def test_nan_and_infinities(name):
    inf, nan = np.inf, np.nan
    data = np.array([[1, nan, 3, nan, 2], [-inf] * 5, [inf] * 5, [0, inf, 1, inf, 2]])
    with np.errstate(invalid="ignore"):
        expected = [compute_reference(name, row) for row in data]
    np.testing.assert_allclose(run_monoid(name, data, ir.Op.REDUCE), expected)


def test_online_softmax_ignores_masked_scores():
    data = np.array([[-np.inf, -np.inf, 1, -np.inf, 2]])
    np.testing.assert_allclose(run_monoid("online_softmax", data, ir.Op.REDUCE), [[2, 1 + np.exp(-1)]])


def test_welford_is_accurate_with_a_large_mean():
    data = 1e9 + np.random.default_rng(0).normal(size=(1, 1009))
    np.testing.assert_allclose(run_monoid("welford", data, ir.Op.REDUCE)[0, 1] / 1009, data.var(), rtol=1e-6)


def test_every_monoid_has_a_reference():
    assert REFERENCES.keys() == monoids.MONOIDS.keys()
