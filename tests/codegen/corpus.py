"""Hand-built kernels, each with seeded extents, layouts and data."""

import math
import random

import numpy as np

from uopc.codegen import ir
from uopc.codegen.ir import DType, Op, monoids
from uopc.codegen.ir.arithmetic import convert_dtype, get_numpy_dtype
from uopc.codegen.ir.dtype import BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64, INDEX, INT32, INT64, UINT8, UINT32, VOID
from uopc.codegen.ir.index import compute_offset, get_row_major_strides

EXTENTS = (0, 1, 2, 3, 4, 5, 7, 7, 8, 8, 13, 13, 16, 17, 17, 32, 37)
SHORT_EXTENTS = (1, 2, 3, 4, 5)
# For the heuristics, which block, split and parallelize long axes.
LONG_EXTENTS = (3, 16, 48, 67, 130, 257, 1000, 4099, 40_001)
MAX_POINTS = 150_000
VALUE_DTYPES = [dtype for dtype in DType if dtype not in (INDEX, VOID)]
KERNELS = {}


class Case:
    """One kernel of the corpus, with the arrays and sizes to run it on."""

    def __init__(self, name, seed, symbolic=None, large=False, build_stores=None):
        self.random, self.data_rng = random.Random(f"{name} {seed}"), np.random.default_rng(seed)
        self.is_symbolic = self.random.random() < 0.3 if symbolic is None else symbolic
        self.arrays, self.sizes, self.has_bounded_sizes = {}, {}, seed % 5 == 4
        self.point_budget = MAX_POINTS if large else 0
        self.sink = ir.sink((build_stores or KERNELS[name])(self))

    def evaluate_size(self, size):
        return eval(ir.format_index(size), dict(self.sizes))

    def create_axis(self, name, extents=EXTENTS):
        extents = [extent for extent in LONG_EXTENTS if extent <= self.point_budget and extents is EXTENTS] or extents
        extent = self.random.choice(extents)
        self.point_budget //= max(extent, 1)
        if self.is_symbolic and self.random.random() < 0.7:
            self.sizes[f"n{name}"] = extent
            hint, low, high = self.random.choice((3, 64, 5000)), min(extent, 2), extent + 9
            extent = ir.size(f"n{name}", *((min(hint, high), low, high) if self.has_bounded_sizes else (hint,)))
        return ir.axis(name, extent)

    def create_array(self, dtype, length, values=None):
        """Return a buffer drawn from `values`. The default is small numbers: sums are exact and ties are common."""
        count = self.evaluate_size(ir.as_index(length))
        if values is not None:
            data = self.data_rng.choice(np.array(values), count)
        else:
            data = self.data_rng.integers(0 if dtype is BOOL else -12, 2 if dtype is BOOL else 13, count)
            data = data / 4 if dtype.is_float else data
        name = f"x{len(self.arrays)}"
        self.arrays[name] = convert_dtype(data, None, dtype).astype(get_numpy_dtype(dtype))
        return ir.buffer(name, dtype)

    def create_dense_array(self, dtype, axes, values=None):
        """Return a buffer over `axes`, sometimes with a permuted layout, and the index of a point in it."""
        axes = self.random.sample(axes, len(axes)) if self.random.random() < 0.25 else axes
        extents = [axis.extent for axis in axes]
        return self.create_array(dtype, ir.index.multiply_indices(extents), values), compute_offset(
            tuple(axes), get_row_major_strides(extents)
        )

    def load_input(self, *axes, dtype=FLOAT32, values=None):
        return ir.load(*self.create_dense_array(dtype, axes, values)).cast(dtype.compute_dtype)

    def store_output(self, value, *axes, dtype=None):
        return ir.store(*self.create_dense_array(dtype or value.dtype, axes), value.cast(dtype or value.dtype), axes)


def register_kernel(function):
    KERNELS[function.__name__.removeprefix("build_")] = function
    return function


def reduce_value(value, *axes, monoid=monoids.SUM, mask=ir.TRUE):
    return ir.reduce(monoid, [value], axes, mask)[0]


@register_kernel
def build_pointwise(case):
    i, j, k = case.create_axis("i", SHORT_EXTENTS), case.create_axis("j"), case.create_axis("k")
    x = case.load_input(i, j, k) * case.load_input(k) + case.load_input(j).math("tanh")
    return [case.store_output(x.maximum(0), i, j, k), case.store_output(x > 1, i, j, k)]


@register_kernel
def build_transpose(case):
    i, j = case.create_axis("i"), case.create_axis("j")
    dtype = case.random.choice(VALUE_DTYPES)
    return [case.store_output(case.load_input(j, i, dtype=dtype), i, j, dtype=dtype)]


@register_kernel
def build_dtypes(case):
    i, j = case.create_axis("i", SHORT_EXTENTS), case.create_axis("j")
    source, result = case.random.choice(VALUE_DTYPES), case.random.choice(VALUE_DTYPES)
    a, b = case.load_input(i, j, dtype=source), case.load_input(j, dtype=source)
    if source is BOOL:
        value = (a ^ b) | (~a & case.load_input(i, dtype=BOOL))
    elif source.is_int:
        value = (a < b).where(a * b * 37 - (b >> 1), -a ^ (a << 3)).minimum(~b) + a / (b & 7 | 1)
    else:
        value = (a < b).where(a * b, a - b).math("abs").math("floor") + a.math("abs").math("sqrt").minimum(1)
    return [case.store_output(value, i, j, dtype=result)]


@register_kernel
def build_strided(case):
    """Cover strides, flips, repeats, padding, and an index that is used as a value."""
    i, j = case.create_axis("i", SHORT_EXTENTS), case.create_axis("j")
    step, n = case.random.choice((2, 3, 5)), j.extent
    dtype = case.random.choice((FLOAT32, FLOAT32, FLOAT64, BFLOAT16, UINT8, BOOL))
    x = case.create_array(dtype, n * step)
    in_bounds = (j + i >= 2) & (j + i < n + 2)
    indices = [j * step + step - 1, n * step - 1 - j, j // step, (j + 3) % n]
    values = [ir.load(x, index).cast(FLOAT32) for index in indices]
    values.append(in_bounds.where(ir.load(x, j + i - 2, in_bounds).cast(FLOAT32), 9.0))
    value = sum(case.random.sample(values, 2), (j * 3 - i).cast(FLOAT32))
    return [ir.store(case.create_array(FLOAT32, i.extent * n * 2), (i * n + j) * 2 + 1, value, (i, j), j.ne(2))]


def _create_operands(case, monoid, *axes):
    """Return the values that `monoid` reduces or scans. The last of `axes` is the index of an argmax."""
    name = monoid.name
    if name in ("any", "all"):
        return [case.load_input(*axes, dtype=BOOL, values=[name == "all"] * 20 + [name == "any"])]
    if name.startswith("bit"):
        dtype = case.random.choice((UINT8, INT32, INT64))
        return [case.load_input(*axes, dtype=dtype, values=[-1] * 20 + [5, -9] if name == "bit_and" else None)]
    if name == "prod":
        return [case.load_input(*axes, dtype=case.random.choice((FLOAT32, INT64)), values=[1] * 30 + [-1] * 9 + [2])]
    if name in ("welford", "online_softmax", "log_sum_exp", "max_number"):
        return [case.load_input(*axes, dtype=case.random.choice((FLOAT32, FLOAT32, FLOAT64, FLOAT16)))]
    dtype = case.random.choice((FLOAT32, FLOAT32, FLOAT64, BFLOAT16, INT64, UINT8, DType.INT16))
    has_special_values = dtype.is_float and not monoid.accumulates_error and case.random.random() < 0.5
    value = case.load_input(
        *axes, dtype=dtype, values=[*range(-20, 0), -math.inf, math.nan] if has_special_values else None
    )
    return [value, axes[-1].cast(UINT32)] if "arg" in name else [value]


def _create_reduction_builder(combine, monoid, has_initial):
    def build_kernel(case):
        i = case.create_axis("i", (1, 2, 3, 8, 17))
        reduction_axes = [case.create_axis("r", (0, *SHORT_EXTENTS)), case.create_axis("s")][case.random.randrange(2) :]
        values = _create_operands(case, monoid, i, *reduction_axes)
        initial = (
            monoid.lift(*(case.load_input(i, dtype=x.dtype, values=range(5)) for x in values)) if has_initial else None
        )
        mask = reduction_axes[-1].ne(1) if case.random.random() < 0.2 else ir.TRUE
        axes = [i] if combine is ir.reduce else [i, *reduction_axes]
        return [case.store_output(result, *axes) for result in combine(monoid, values, reduction_axes, mask, initial)]

    return build_kernel


for _name, _monoid in monoids.MONOIDS.items():
    KERNELS[f"reduce_{_name}"] = _create_reduction_builder(ir.reduce, _monoid, has_initial=False)
    KERNELS[f"reduce_{_name}_from"] = _create_reduction_builder(ir.reduce, _monoid, has_initial=True)
for _name in ("sum", "prod", "max", "any", "last_argmax", "log_sum_exp"):
    KERNELS[f"scan_{_name}"] = _create_reduction_builder(ir.scan, monoids.get_monoid(_name), has_initial=_name == "max")


@register_kernel
def build_full_sum(case):
    r, s = case.create_axis("r"), case.create_axis("s")
    return [case.store_output(reduce_value(case.load_input(r, s) * case.load_input(s), r, s))]


@register_kernel
def build_prefix_and_total(case):
    i, r = case.create_axis("i", (*SHORT_EXTENTS, 8)), case.create_axis("r")
    x = case.load_input(i, r)
    (prefix_sum,) = ir.reduce(monoids.SUM, [x], [r], op=Op.PREFIX)
    return [case.store_output(prefix_sum - reduce_value(x, r), i, r)]


@register_kernel
def build_sum_of_scan(case):
    i, r = case.create_axis("i", (*SHORT_EXTENTS, 8)), case.create_axis("r")
    (running,) = ir.scan(monoids.MAX, [case.load_input(i, r)], [r])
    return [case.store_output(reduce_value(running * case.load_input(r), r), i)]


@register_kernel
def build_costly_scan(case):
    i, r = case.create_axis("i", (3,)), case.create_axis("r", (40_001 if case.point_budget else 37,))
    return [case.store_output(*ir.scan(monoids.MAX, [case.load_input(i, r).math("tanh")], [r]), i, r)]


@register_kernel
def build_softmax(case):
    i, r = case.create_axis("i"), case.create_axis("r")
    x = case.load_input(i, r)
    weight = (x - reduce_value(x, r, monoid=monoids.MAX)).math("exp")
    return [case.store_output(weight / reduce_value(weight, r), i, r)]


@register_kernel
def build_layer_norm_backward(case):
    i, r = case.create_axis("i"), case.create_axis("r")
    gradient, normalized = case.load_input(i, r), (case.load_input(i, r) - case.load_input(i)) * case.load_input(i)
    scaled = gradient * case.load_input(r)
    result = scaled - (reduce_value(scaled, r) + normalized * reduce_value(scaled * normalized, r)) / 8
    return [
        case.store_output(result, i, r),
        case.store_output(reduce_value(gradient * normalized, i), r),
        case.store_output(reduce_value(gradient, i), r),
    ]


@register_kernel
def build_matmul(case):
    i, j, k = case.create_axis("i"), case.create_axis("j"), case.create_axis("k")
    dtype = case.random.choice((FLOAT32, FLOAT32, BFLOAT16, FLOAT64))
    products = case.load_input(i, k, dtype=dtype) * case.load_input(k, j, dtype=dtype)
    return [
        case.store_output(
            (reduce_value(products, k, monoid=monoids.DOT) + case.load_input(j, dtype=dtype)).maximum(0), i, j
        )
    ]


@register_kernel
def build_convolution(case):
    i, j = case.create_axis("i", SHORT_EXTENTS), case.create_axis("j")
    c, r = case.create_axis("c", SHORT_EXTENTS), case.create_axis("r", (2, 3))
    position = j + r - 1
    in_bounds = (position >= 0) & (position < j.extent)
    x = in_bounds.where(
        ir.load(case.create_array(FLOAT32, c.extent * j.extent), c * j.extent + position, in_bounds), 0.0
    )
    return [case.store_output(reduce_value(x * case.load_input(i, c, r), c, r, monoid=monoids.DOT), i, j)]


@register_kernel
def build_attention(case):
    i, j = case.create_axis("i", (*SHORT_EXTENTS, 8)), case.create_axis("j", (*SHORT_EXTENTS, 8))
    r, k = case.create_axis("r"), case.create_axis("k", SHORT_EXTENTS)
    score = reduce_value(case.load_input(i, k) * case.load_input(r, k), k, monoid=monoids.DOT)
    weight = (score - reduce_value(score, r, monoid=monoids.MAX)).math("exp")
    return [
        case.store_output(
            reduce_value(weight * case.load_input(r, j), r, monoid=monoids.DOT) / reduce_value(weight, r), i, j
        )
    ]


@register_kernel
def build_triangular_sum(case):
    i = case.create_axis("i", (*EXTENTS, 67))
    r = ir.axis("r", case.random.choice((i, i + 1, i.extent - i)))
    x = case.create_array(FLOAT32, i.extent * i.extent)
    return [case.store_output(reduce_value(ir.load(x, i * i.extent + r), r), i)]


@register_kernel
def build_triangular_store(case):
    i = case.create_axis("i", (*EXTENTS, 67))
    j = ir.axis("j", i + 1)
    x, y = (case.create_array(FLOAT32, i.extent * i.extent) for _ in range(2))
    return [ir.store(y, i * i.extent + j, ir.load(x, j * i.extent + i) + 1, (i, j))]


def _load_row_index(case, row_count, *axes):
    """Return a bounds-checked index that is loaded from memory. In some cases one value is out of range."""
    values = [*range(-row_count, row_count)] * 3 + [row_count] * (case.random.random() < 0.3)
    return ir.checked_index(case.load_input(*axes, dtype=INT64, values=values), ir.const(row_count), wrap=True)


@register_kernel
def build_gather(case):
    i, j = case.create_axis("i"), case.create_axis("j")
    dtype = case.random.choice((FLOAT32, FLOAT16, INT64, BOOL))
    row = _load_row_index(case, 5, *case.random.choice(([i], [i, j])))
    return [case.store_output(ir.load(case.create_array(dtype, j.extent * 5), row * j.extent + j), i, j)]


@register_kernel
def build_gathered_sum(case):
    i, j, r = case.create_axis("i", SHORT_EXTENTS), case.create_axis("j"), case.create_axis("r")
    row = _load_row_index(case, 5, i, r)
    return [
        case.store_output(reduce_value(ir.load(case.create_array(FLOAT32, j.extent * 5), row * j.extent + j), r), i, j)
    ]


@register_kernel
def build_scatter(case):
    h, i, j = case.create_axis("h", SHORT_EXTENTS), case.create_axis("i"), case.create_axis("j")
    combine = case.random.choice((None, monoids.SUM, monoids.MAX))
    row = _load_row_index(case, 5, *case.random.choice(([h, i], [h, i, j])))
    target = case.create_array(FLOAT32, j.extent * 5)
    return [ir.store(target, row * j.extent + j, case.load_input(h, i, j), (h, i, j), combine=combine)]


@register_kernel
def build_in_place(case):
    """Swap two arrays in place, as an optimizer step reads and writes several."""
    i, j = case.create_axis("i"), case.create_axis("j")
    a, b = case.create_dense_array(FLOAT32, (i, j)), case.create_dense_array(FLOAT32, (i, j))
    return [ir.store(*a, ir.load(*b) * 2, (i, j)), ir.store(*b, ir.load(*a) + case.load_input(j), (i, j))]


@register_kernel
def build_concatenate(case):
    i, j, k = case.create_axis("i", SHORT_EXTENTS), case.create_axis("j"), case.create_axis("k")
    width = j.extent + k.extent
    y = case.create_array(FLOAT32, i.extent * width)
    return [
        ir.store(y, i * width + j, case.load_input(i, j) + 1, (i, j)),
        ir.store(y, i * width + j.extent + k, -case.load_input(i, k), (i, k)),
    ]
