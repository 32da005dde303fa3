"""Every expanded function, run by the interpreter, against float64 or mpmath."""

import itertools
import math

import mpmath
import numpy as np
import pytest

from uopc.codegen import ir
from uopc.codegen.ir import Op
from uopc.codegen.ir.arithmetic import compute_ulp_error, evaluate_math_function, get_numpy_dtype
from uopc.codegen.ir.dtype import FLOAT32, FLOAT64
from uopc.codegen.ir.interpret import evaluate_expression
from uopc.codegen.ir.uop import MATH_FUNCTIONS
from uopc.codegen.ir.verify import verify_graph
from uopc.codegen.math import ALWAYS_NATIVE, NEEDS_LIBRARY, expand_math

TARGETS = {"plain": frozenset(), "avx512": frozenset({"float64", "ldexp", "libm"})}
EXPANDED = [name for name in MATH_FUNCTIONS if name not in ALWAYS_NATIVE]
CASES = [(name, dtype) for name in EXPANDED for dtype in (FLOAT32, FLOAT64) if (name, dtype) not in NEEDS_LIBRARY]
EXACT = {"fmod", "copysign", "nextafter"}
SAMPLES = {FLOAT32: 6000, FLOAT64: 300}  # Per distribution. The interpreter's float64 FMA is slow.
MPMATH_FUNCTIONS = {
    "exp2": lambda x: 2**x,
    "log2": lambda x: mpmath.log(x, 2),
    "sigmoid": lambda x: 1 / (1 + mpmath.exp(-x)),
    "pow": mpmath.power,
}


def expand_function(name, dtype, native, count=1):
    point = ir.axis("i", count)
    first, *others = (ir.load(ir.buffer(operand, dtype), point) for operand in "xy"[: MATH_FUNCTIONS[name]])
    return ir.rewrite_graph(first.math(name, *others), expand_math(native))


def run_function(name, dtype, native, *operands):
    arrays = [np.asarray(operand, get_numpy_dtype(dtype)) for operand in operands]
    return evaluate_expression(
        expand_function(name, dtype, native, len(arrays[0])), dict(zip("xy", arrays, strict=False))
    )


def make_special_values(scalar_type):
    info = np.finfo(scalar_type)
    extrema = [info.smallest_subnormal, info.tiny, info.max]
    positive = np.array(
        [0, 0.25, 0.5, 0.75, 1, 1.5, 2, 3, 4, 1 / info.eps, 2 / info.eps, *extrema, np.inf, np.nan], scalar_type
    )
    return np.concatenate([positive, -positive])


def make_boundary_values(scalar_type):
    """Return the neighbours of every threshold, and the floats that are closest to a multiple of pi/2."""
    info = np.finfo(scalar_type)
    extrema = np.array([info.smallest_subnormal, info.tiny, info.max], float)
    worst_cases = [
        16367173 * 2.0**72,
        6381956970095103 * 2.0**797,
        252.89820861816406,
        2.0**19,
        2.0**30,
        2.0**40,
        2.0**46,
    ]
    thresholds = [
        *np.log(extrema),
        *np.log2(extrema),
        np.log(extrema[2]) + math.log(2),
        2.457024738,
        2.747682647,
        *worst_cases,
    ]
    centres = np.concatenate(
        [make_special_values(scalar_type), np.array([*thresholds, *np.arange(1, 40) * math.pi / 2], scalar_type)]
    )
    near = np.concatenate([centres, np.nextafter(centres, scalar_type(0)), np.nextafter(centres, scalar_type(np.inf))])
    return np.concatenate([near, -near])


def make_inputs(name, dtype, count, seed=0):
    scalar_type, rng = get_numpy_dtype(dtype).type, np.random.default_rng(seed)

    def draw_samples():
        bit_patterns = np.frombuffer(rng.bytes(count * dtype.itemsize), scalar_type)
        distributions = [
            rng.uniform(-scale, scale, count) for scale in (1, 4, 30, np.log(np.finfo(scalar_type).max) * 1.2)
        ]
        distributions += [1 + rng.normal(size=count) * 2 ** rng.uniform(-dtype.bits, 0, count)]
        distributions += [
            rng.normal(size=count) * 2 ** rng.uniform(low, low + span, count) for low, span in ((-35, 70), (30, 18))
        ]
        return np.concatenate([bit_patterns, *distributions, make_boundary_values(scalar_type)], dtype=scalar_type)

    if MATH_FUNCTIONS[name] == 1:
        return [draw_samples()]
    x, pairs = draw_samples(), np.array(list(itertools.product(make_special_values(scalar_type), repeat=2)))
    y = rng.permutation(draw_samples())
    if name == "pow":  # Most pairs overflow, so choose some that cover the full range of results.
        in_range_exponents = rng.uniform(-1.2, 1, len(x)) * np.log(np.finfo(scalar_type).max) / np.log(np.abs(x))
        x, y = np.tile(x, 3), np.concatenate([y, in_range_exponents, in_range_exponents.round()], dtype=scalar_type)
    return [np.concatenate([x, pairs[:, 0]]), np.concatenate([y, pairs[:, 1]])]


def compute_ulp_errors(name, operands, result):
    ulp_errors = compute_ulp_error(result, evaluate_math_function(name, *operands))
    if result.dtype == np.float64 and name not in EXACT:  # NumPy's error is about 1 ULP, and glibc's tan up to 14.
        for i in np.flatnonzero((ulp_errors > 1) & (ulp_errors < 100)):
            with mpmath.workprec(100):
                exact = (MPMATH_FUNCTIONS.get(name) or getattr(mpmath, name))(
                    *(mpmath.mpf(column[i]) for column in operands)
                )
                ulp_errors[i] = abs(exact - result[i]) / math.ulp(float(exact))
    return ulp_errors


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name, dtype", CASES, ids=lambda value: getattr(value, "short_name", value))
def test_within_three_ulp(name, dtype, target):
    graph = expand_function(name, dtype, TARGETS[target])
    verify_graph(graph)
    assert {node.arg for node in ir.find_nodes(graph, Op.MATH)} <= ALWAYS_NATIVE
    with np.errstate(all="ignore"):
        operands = make_inputs(name, dtype, SAMPLES[dtype])
        result = run_function(name, dtype, TARGETS[target], *operands)
        ulp_errors = compute_ulp_errors(name, operands, result)
    worst = ulp_errors.argmax()
    assert ulp_errors[worst] <= (0 if name in EXACT else 3), (
        f"{name}{[x[worst] for x in operands]} gave {result[worst]}"
    )


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64], ids=repr)
def test_exactly_representable_results_are_exact(dtype, target):
    def assert_exact(name, expected, *operands):
        assert run_function(name, dtype, TARGETS[target], *operands).tolist() == list(expected), name

    for name in ("exp", "cos", "cosh", "erfc"):
        assert_exact(name, [1, 1], [0, 1e-20])
    for name in ("tanh", "erf"):
        assert_exact(name, [1, -1, 1], [20, -20, np.inf])
    assert_exact("sigmoid", [0, 0.5, 1], [-1e9, 0, 50])
    assert_exact("cos", [-1], [math.pi])
    assert_exact("sin", [1], [math.pi / 2])
    exponents = np.arange(-149, 128)
    assert_exact("exp2", 2.0**exponents, exponents)
    assert_exact("log2", exponents, 2.0**exponents)
    assert_exact("log10", range(11), 10.0 ** np.arange(11))
    powers = [(base, n) for base in range(-100, 101) for n in range(24) if abs(base**n) < 2**24]
    assert_exact("pow", [base**n for base, n in powers], *zip(*powers, strict=True))


@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64], ids=repr)
def test_bounded_functions_stay_within_one(dtype):
    near_maximum = math.pi / 2 + np.arange(-6000, 6000) * np.finfo(get_numpy_dtype(dtype)).eps
    assert run_function("sin", dtype, TARGETS["avx512"], near_maximum).max() == 1
    for name in ("erf", "tanh", "sigmoid"):
        assert run_function(name, dtype, TARGETS["avx512"], np.geomspace(3, 50, 4000)).max() == 1, name


def test_native_functions_are_not_expanded():
    assert expand_function("exp", FLOAT32, frozenset({"exp"})).op is Op.MATH
    for name, dtype in NEEDS_LIBRARY:
        assert expand_function(name, dtype, frozenset()).op is Op.MATH
