"""Arithmetic, comparisons and conversions match eager in values, type promotion and rounding."""

import math

import pytest
import torch

from tests.support import DEVICE, Compiled, check

FLOATS = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
INTEGERS = [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64]
SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.1, 2.0, -7.0, 0.5, 2.5, 1e-9, 300.0, math.inf, -math.inf, math.nan]


def build_pairs(values, dtype):
    return torch.cartesian_prod(*[torch.tensor(values, dtype=dtype)] * 2).T.contiguous().unbind()


def list_boundary_values(dtype):
    info = torch.iinfo(dtype)
    return sorted({v for v in (info.min, info.max, -7, -2, -1, 0, 1, 2, 7, info.bits - 1, info.bits) if v >= info.min})


def draw_samples(dtype, count=1):
    torch.manual_seed(0)
    return [torch.randn(1031).to(dtype) for _ in range(count)]


def check_bits(function, *args):
    args = [arg.to(DEVICE) for arg in args]
    compiled = Compiled(function)
    for index, (actual, expected) in enumerate(zip(compiled(*args), function(*args), strict=True)):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True, msg=lambda m, p=index: f"{p}: {m}")
    assert not compiled.fallbacks


@pytest.mark.parametrize("dtype", FLOATS)
def test_special_values(dtype):
    def compute_result(a, b):
        return (
            *(a + b, a - b, a * b, a / b, a * 0, a // b, a % b, a.fmod(b), torch.div(a, b, rounding_mode="trunc")),
            *(a.maximum(b), a.minimum(b), a.fmax(b), a.fmin(b), a.clamp(b, b + 1), a.clamp(min=0), a.copysign(b)),
            *(a < b, a >= b, a == b, a != b, a.logical_and(b), a.logical_xor(b), a.signbit(), a.isinf(), a.isnan()),
            *(a.sign(), a.abs(), a.round(), a.floor(), a.frac(), a.nan_to_num(), a.nextafter(b), *a.frexp()),
            torch.heaviside(a, b),
        )

    check_bits(compute_result, *build_pairs(SPECIAL, dtype))


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_wrap_and_shift(dtype):
    def compute_result(a, b):
        return (
            *(a + b, torch.sub(a, b, alpha=3), a * b, -a, a.abs(), a.sign(), ~a, a & b, a ^ 5, a << b, a >> b),
            *(a**3, a ** (b & 7), a < b, a.clamp(2, 5), a / 2, a * 0.5, a.bool(), a.to(torch.int8), a.half()),
        )

    check_bits(compute_result, *build_pairs(list_boundary_values(dtype), dtype))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32, torch.int64])
def test_integer_division(dtype):
    a, b = build_pairs(list_boundary_values(dtype), dtype)
    defined = (b != 0) & ((b.long() != -1) | (a != torch.iinfo(dtype).min))
    check_bits(
        lambda a, b: (a // b, a % b, a.fmod(b), torch.div(a, b, rounding_mode="trunc"), a // 7, a % 7),
        a[defined],
        b[defined],
    )


def test_int64_min_divided_by_minus_one_wraps():
    minimum = torch.full((67,), torch.iinfo(torch.int64).min, device=DEVICE)
    quotient, remainder = Compiled(lambda a, b: (a // b, a % b))(minimum, torch.full_like(minimum, -1))
    assert torch.equal(quotient, minimum) and not remainder.any()


@pytest.mark.skipif(DEVICE != "cpu", reason="a GPU gives an arbitrary quotient")
@pytest.mark.parametrize("divide", [lambda a, b: a.floor_divide_(b), lambda a, b: a.remainder_(0)])
def test_division_by_zero_raises_before_any_write(divide):
    a = torch.arange(67)
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        Compiled(divide)(a, torch.arange(67) - 66)
    assert torch.equal(a, torch.arange(67))


@pytest.mark.quick
def test_bool_arithmetic():
    def compute_result(a, b):
        return a + b, a * b, a < b, a >= b, ~a, a ^ b, a.maximum(b), a + 1, a * 2.5, a + True, a.where(b, ~a)

    check_bits(compute_result, *build_pairs([False, True], torch.bool))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_rounds_scalars_as_eager_does(dtype):
    def compute_result(x, y, scalar):
        constant = 0.3217
        return (
            *(
                x + constant,
                constant - x,
                x * constant,
                x / constant,
                x * scalar,
                scalar * x,
                scalar / x,
                x + scalar,
                x % constant,
            ),
            *(
                x * 16 // constant,
                x * 16 // y,
                torch.div(x * 16, y, rounding_mode="trunc"),
                x == constant,
                x < constant,
            ),
            *(x.clamp(-constant, constant), x.masked_fill(y > 0, constant), (x * y + x) * y, x.float().to(dtype) + y),
            *(torch.nn.functional.leaky_relu(x, constant), torch.nn.functional.hardshrink(x, constant)),
        )

    check_bits(compute_result, *draw_samples(dtype, 2), torch.tensor(0.3217))


@pytest.mark.quick
def test_promotion_and_broadcasting():
    def compute_result(i, h, d, b):
        return i + h, h * d, i * d, i + 1.5, b + i, i < 2.5, h > d, torch.where(b, i, h), torch.atan2(i, h), i**0.5

    torch.manual_seed(0)
    h, d = torch.randn(3, 1, 67).bfloat16(), torch.tensor(0.7, dtype=torch.float64)
    check(compute_result, torch.randint(9, (5, 67), dtype=torch.int32), h, d, torch.rand(5, 1) > 0.5)


@pytest.mark.quick
def test_gradients():
    def compute_result(a, b, c):
        powers = [a.abs() ** exponent for exponent in (0, 1, 2, 3, 0.5, -0.5, -1, -2, 1.7)]
        return a.lerp(b, 0.3), a.lerp(b, c), a.addcmul(b, c, value=2), a.addcdiv(b, c.exp()), 2**a, sum(powers)

    check(compute_result, *(x.requires_grad_() for x in draw_samples(torch.float32, 3)), backward=True)


def test_scalars_that_change_between_calls():
    compiled = None
    for size, number in [(5, 0.5), (67, 1.25), (33, -3.0)]:
        x = torch.randn(size)

        def compute_result(x, number):
            return x * number + x.shape[0], x / x.shape[0], x > number, torch.full_like(x, x.shape[0])

        compiled = check(compute_result, x, number, compiled=compiled, dynamic=True)


def test_a_copy_is_a_new_tensor():
    x = torch.randn(67, device=DEVICE)
    outputs = Compiled(lambda x: (x * 1, x.clone(), x.clone(), x**1, x.long().floor()))(x)
    assert len({tensor.data_ptr() for tensor in (x, *outputs)}) == 6


def test_factories():
    def compute_result(x):
        options = {"device": x.device}
        return (
            *(
                torch.arange(9, **options) * 700_000_000,
                torch.arange(5, -60, -3, **options),
                torch.arange(0.5, 9, 0.1, **options),
            ),
            *(
                torch.linspace(-3, 7, 67, **options),
                torch.linspace(2, 5, 1, **options),
                torch.eye(5, 67, **options),
                x.new_ones(3),
            ),
            *(torch.full_like(x, 2.5, dtype=torch.int32), torch.zeros_like(x.T), x.tril(-1), x.triu(2)),
            *(torch.full((), 1e-3, dtype=torch.float16, **options), x.clone().fill_(x[0, 0]), x.new_zeros(0, 3)),
        )

    check(compute_result, torch.randn(5, 67))


def test_empty_costs_no_kernel():
    compiled = Compiled(lambda x: torch.empty_like(x))
    assert compiled(torch.ones(5, 67, device=DEVICE).T).stride() == (1, 67)
    assert not compiled.kernels and not compiled.fallbacks


@pytest.mark.parametrize("fill", [lambda x: x.masked_fill(x > 0, -1e9), lambda x: torch.full_like(x, 1e9)])
def test_a_scalar_that_overflows_the_dtype_raises(fill):
    with pytest.raises(RuntimeError, match="overflow"):
        Compiled(fill)(torch.ones(67, dtype=torch.float16, device=DEVICE))
