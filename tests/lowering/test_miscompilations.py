"""Classes of miscompilation that are common in tensor compilers. UOPC_TEST_DEVICE=cuda runs them on a GPU."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

from tests.support import DEVICE, Compiled, assert_same, check

INF, NAN = math.inf, math.nan
INTEGERS = [torch.uint8, torch.int8, torch.int32, torch.int64]
cpu_only = pytest.mark.skipif(DEVICE != "cpu", reason="a device-side assertion invalidates the CUDA context")


@pytest.fixture(autouse=True)
def seed_rng():
    torch.manual_seed(0)


def make_normal(*shape):
    return torch.randn(shape).to(DEVICE)


def tile_values(values, dtype=torch.float32):
    """Return `values` repeated to 67 elements, which covers both the body and the tail of a vector loop."""
    return torch.tensor(values, dtype=dtype).repeat(67)[:67].to(DEVICE)


def check_bits(function, *arguments):
    for actual, expected in zip(Compiled(function)(*arguments), function(*arguments), strict=True):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
        if expected.is_floating_point():
            assert torch.equal(actual.signbit() | actual.isnan(), expected.signbit() | expected.isnan())


@torch.library.custom_op("uopc_faults::by_columns", mutates_args=())
def return_column_major(x: torch.Tensor) -> torch.Tensor:
    """Return a tensor whose strides differ from the fake implementation's."""
    return (x + x.stride(0)).t().contiguous().t()


return_column_major.register_fake(lambda x: x.new_empty(x.shape))


@pytest.mark.quick
class TestLayout:
    def test_output_strides_match_eager(self):
        channels_last = make_normal(2, 19, 3, 5).to(memory_format=torch.channels_last)
        inputs = [
            channels_last,
            make_normal(1, 67).expand(5, 67),
            make_normal(9, 140)[2:, 3::2],
            make_normal(67, 5).t(),
        ]
        check(lambda *tensors: [(x + 1, x.softmax(1), x.flip(0), torch.cat([x, x])) for x in tensors], *inputs)

    def test_as_strided_reads_the_eager_memory_layout(self):
        def read_as_strided(x, offset):
            y = x.t() + 1
            return (
                y.as_strided((3, 67), (2, 1), 5) * 2,
                y[1:].as_strided((9,), (3,)),
                offset.as_strided((67,), (1,), 1) + 1,
            )

        check(read_as_strided, make_normal(5, 67), make_normal(100)[7:])

    def test_writing_through_as_strided(self):
        def write_as_strided(x):
            y = x.t() * 2
            y.as_strided((19,), (3,), 2).zero_()
            return y

        check(write_as_strided, make_normal(5, 67), fallbacks=None)

    def test_an_opaque_operator_receives_eager_strides_and_may_return_any(self):
        def call_opaque_operator(x):
            return return_column_major(x.t() * 2).sum(1), return_column_major((x + 1)[::2]).cumsum(1)

        check(call_opaque_operator, make_normal(5, 67), fallbacks=["uopc_faults.by_columns.default"])

    def test_an_offset_may_change_between_calls(self):
        data, compiled = make_normal(100), None
        for start in (0, 1, 3):
            compiled = check(lambda x: x.exp() + x.sum(), data[start : start + 67], compiled=compiled)
        assert len(compiled.graphs) == 1


def shift_right(q, _):
    q[:, 1:] = q[:, :-1].clone()


def shift_down(q, _):
    q[1:] = q[:-1].clone()


def swap_tensors(a, b):
    saved = a.clone()
    a.copy_(b)
    b.copy_(saved)


def swap_rows(a, _):
    saved = a[0].clone()
    a[0] = a[1]
    a[1] = saved


def read_before_and_after(a, b):
    before = a * b.sum(0)
    a.add_(1)
    b.mul_(a.flip(0))
    return before, a.sum(0), b + a


def shift_within_a_layer(a, _):
    a[1, 3:40] = a[1, 2:39].clone()


MUTATIONS = {
    "flip": lambda x, _: x.add_(x.flip(1)),
    "transpose": lambda x, _: x.copy_(x.t().clone()),
    "own row": lambda x, _: x.sub_(x[0].clone()),
    "own sum": lambda x, _: x.div_(x.abs().sum(0)),
    "own scan": lambda x, _: x.copy_(x.cumsum(1).flip(1)),
    "own permutation": lambda x, _: x.index_copy_(0, torch.arange(66, -1, -1, device=x.device), x.clone()),
    "own gather": lambda x, y: x.copy_(x.gather(1, (y.abs() * 9).long())),
    **{
        f.__name__: f
        for f in (shift_right, shift_down, swap_tensors, swap_rows, read_before_and_after, shift_within_a_layer)
    },
}


@pytest.mark.parametrize("name", MUTATIONS)
def test_mutation(name):
    check(MUTATIONS[name], make_normal(67, 67), make_normal(67, 67))


@pytest.mark.quick
class TestAliasing:
    def test_output_aliasing_matches_eager(self):
        def compute_outputs(x):
            y = x + 1
            copies = (
                x * 1,
                x + 0,
                x.clone(),
                torch.cat([x]),
                x.roll(0),
                x.sum((), True),
                F.pad(x, (0, 0)),
                x.repeat(1, 1),
            )
            return *copies, x + 1, y, y, y[1:], y.t(), x.view(-1), x.to(x.dtype), x[:1].sum(0), x[:1].cumsum(0)

        def get_alias_groups(function):
            x = make_normal(5, 67)
            addresses = [tensor.untyped_storage().data_ptr() for tensor in (x, *function(x))]
            return [addresses.index(address) for address in addresses]

        assert get_alias_groups(Compiled(compute_outputs)) == get_alias_groups(compute_outputs)

    @pytest.mark.parametrize("dynamic", [False, True])
    def test_a_returned_view_of_a_changed_input_that_has_an_offset(self, dynamic):
        def update_input(x):
            half = x.chunk(2, 1)[1]
            return half.add_(1), x[1:]

        check(update_input, make_normal(9, 140)[2:, 4:], dynamic=dynamic)

    def test_a_value_copied_into_an_input_does_not_alias_it(self):
        def update_input(x):
            y = x + 1
            x.copy_(y)
            return y, y[1:]

        x = make_normal(67)
        assert all(y.untyped_storage().data_ptr() != x.data_ptr() for y in Compiled(update_input)(x))

    def test_overlapping_inputs(self):
        def update_input(a, b):
            a.add_(1)
            return a * b

        def run_function(function):
            data = torch.arange(100.0, device=DEVICE)
            return function(data[:67], data[3:70]), data

        assert_same(run_function(Compiled(update_input)), run_function(update_input))

    @pytest.mark.parametrize("starts", [(100, 3, 100, 66), (3, 5, 100, 3)], ids=["traced apart", "traced overlapping"])
    @pytest.mark.parametrize("shared_at_first", [False, True])
    def test_inputs_whose_overlap_changes(self, starts, shared_at_first):
        def update_input(a, b):
            a.copy_(b * 2 + a)
            return a * b

        def run_function(function, start, is_shared):
            data = torch.arange(200.0, device=DEVICE)
            other = data if is_shared or start < 67 else data.clone()
            return function(data[:67], other[start : start + 67]), data

        compiled = Compiled(update_input)
        for call_index, start in enumerate(starts):
            is_shared = shared_at_first or call_index > 0
            assert_same(run_function(compiled, start, is_shared), run_function(update_input, start, is_shared))

    def test_one_tensor_passed_twice(self):
        x = make_normal(67)
        duplicate, update = x.clone(), lambda a, b: a.mul_(2) + b.flip(0)
        assert_same((Compiled(update)(x, x), x), (update(duplicate, duplicate), duplicate))


@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
class TestHalfPrecision:
    def test_no_cast_is_dropped(self, half):
        def cast_round_trips(x):
            h = x.to(half)
            return h.float(), x.double().to(half).double(), (h * 3 + h).float() - h, (h + 1000) - 1000, (h * h).long()

        check_bits(cast_round_trips, make_normal(5, 67) * 10)

    def test_every_consumer_reads_the_same_rounded_value(self, half):
        def compute_row_maxima(x):
            values = x.sin() * 3, x.softmax(-1), F.layer_norm(x, (67,)), x.cumsum(-1), x.sum(0), F.avg_pool1d(x, 3)
            return [(y, y.float(), y == y.amax(-1, True)) for y in values]

        for y, widened, is_row_max in Compiled(compute_row_maxima)(make_normal(5, 67).to(half)):
            assert torch.equal(widened, y.float())
            assert torch.equal(is_row_max, y == y.amax(-1, True))

    def test_sums_accumulate_in_higher_precision(self, half):
        def compute_sums(x, ids):
            return x.sum(), x.sum(0), x.mean(0), x[:2].index_add(0, ids, x)

        ones = torch.ones(5000, 3, dtype=half, device=DEVICE)
        ids = torch.zeros(5000, dtype=torch.int64, device=DEVICE)
        assert_same(Compiled(compute_sums)(ones, ids), [total.to(half) for total in compute_sums(ones.double(), ids)])


class TestSums:
    def test_sixteen_million_floats(self):
        def compute_sums(x):
            return x.sum(), x.view(-1, 4).sum(0), x.view(2, -1).mean(1), x.view(-1, 64).sum(0), x.norm()

        x = torch.rand(1 << 24).to(DEVICE)
        assert_same(Compiled(compute_sums)(x), [total.float() for total in compute_sums(x.double())])

    @pytest.mark.parametrize("shape", [(67, 67), (3001, 67), (3, 140_001)])
    def test_variance_far_from_zero(self, shape):
        def compute_variances(x):
            return x.var(), x.var(0), x.std(1)

        x = 1e4 + make_normal(*shape)
        for actual, exact in zip(Compiled(compute_variances)(x), compute_variances(x.double()), strict=True):
            # The mean is accurate to 0.5 ULP of 1e4. A naive sum of squares would cancel catastrophically.
            torch.testing.assert_close(actual.double(), exact, rtol=2e-3, atol=1e-5)


class TestIntegers:
    @pytest.mark.parametrize("dtype", INTEGERS)
    def test_each_operation_wraps(self, dtype):
        def compute_integer_results(x):
            return -x // 3, (x + x) // 2, (x * x).float(), x + 1 > x, x.abs(), ~x >> 1, x.sum(dtype=x.dtype), x.prod()

        limits = torch.iinfo(dtype)
        check_bits(compute_integer_results, tile_values([limits.min, limits.max, 1, 0, 100, limits.max - 1], dtype))

    def test_integer_values_do_not_use_index_arithmetic(self):
        def compute_ranges(x):
            n = torch.arange(9, device=x.device)
            return (
                n * 700_000_000,
                n.int() * 700_000_000,
                (n * 2**61) // 3,
                (n - 4) // 3,
                (n - 4) % -3,
                x * x.shape[0] ** 6,
            )

        check(compute_ranges, tile_values([1, 2], torch.int64), dynamic=True)

    def test_division_rounds_as_python_does(self):
        def compute_divisions(a, b):
            return a // b, a % b, a.fmod(b), a.div(b, rounding_mode="trunc"), a // 2, a % 2, a // -4, a % -4

        check_bits(
            compute_divisions, tile_values([-7, 7, 0, -8, 2**40], torch.int64), tile_values([2, -2, 3], torch.int64)
        )

    @cpu_only
    def test_division_by_zero_raises(self):
        with pytest.raises(RuntimeError, match="ZeroDivisionError"):
            Compiled(lambda a, b: a // b)(tile_values([1], torch.int32), tile_values([1, 2, 0], torch.int32))

    @cpu_only
    def test_masked_lanes_do_not_divide_by_zero(self):
        check(
            lambda a: (F.pad(7 // a, (3, 3)), (7 % a).sum(), torch.cat([5 // a, a]) + 1),
            tile_values([1, 2], torch.int32),
        )

    @pytest.mark.parametrize("dtype", INTEGERS)
    def test_shifts_past_the_width(self, dtype):
        counts = tile_values([0, 7, 8, 31, 32, 63, 64, 100], dtype)
        check_bits(lambda x, n: (x << n, x >> n, -x >> n, x << 65), tile_values([1, 100, 127], dtype), counts)

    def test_a_bool_is_stored_as_zero_or_one(self):
        def compute_booleans(x):
            return (
                x.bool(),
                x.bool() + x.bool(),
                ~x.bool(),
                (x > 1)[None].any(0),
                (x * 0.25).bool(),
                (x > 1).cummax(0)[0],
            )

        x = tile_values([0, 2, 256, -1, 3], torch.int32)
        for actual, expected in zip(Compiled(compute_booleans)(x), compute_booleans(x), strict=True):
            assert torch.equal(actual.view(torch.uint8), expected.view(torch.uint8))


class TestFloats:
    SPECIAL = (NAN, INF, -INF, 0.0, -0.0, 1.5, -2.0, 3e38, 1e-45)

    def test_real_number_identities_are_not_applied(self):
        def compute_identities(x):
            return (
                x * 0,
                x - x,
                x / x,
                x + 0,
                0 - x,
                x * 2 / 2,
                x == x,
                ~(x < 1),
                (x + 1e8) - 1e8,
                x * torch.zeros_like(x),
            )

        check_bits(compute_identities, tile_values(self.SPECIAL))

    def test_floor_division(self):
        check_bits(
            lambda a, b: (a // b, a // 0.1, a.fmod(b)),
            tile_values([2.0, -2.0, 1.0, INF, 0.3]),
            tile_values([0.1, -0.1, INF]),
        )

    def test_functions_are_accurate_near_zero(self):
        def apply_functions(x):
            return x.expm1(), x.log1p(), x.tanh(), x.sinh(), x.asinh(), x.erf(), F.elu(x), x.sin()

        x = tile_values([1e-9, -1e-9, 1e-20, -3e-5, 1e-3])
        torch.testing.assert_close(Compiled(apply_functions)(x), apply_functions(x), rtol=1e-6, atol=0)

    def test_functions_far_from_zero(self):
        def apply_functions(x):
            return x.exp(), x.sigmoid(), x.tanh(), F.softplus(x), x.cos(), F.logsigmoid(x), x.log()

        check(apply_functions, tile_values([*self.SPECIAL, 88.5, -104, 1e4, -1e30]))

    def test_nan_propagates(self):
        def compute_extrema(x, y):
            pairwise = x.maximum(y), y.minimum(x), x.clamp(-1, 1), x.clamp(min=y), x.relu(), F.hardtanh(x)
            return *pairwise, x.amax(), y.min(), x.cummax(0)[0], F.max_pool1d(x[None], 3), x.norm(INF)

        check(compute_extrema, tile_values([1.0, -INF, 0.0, NAN, 2.0]), tile_values([0.5, NAN, INF]))

    def test_softmax_of_rows_that_are_not_finite(self):
        x = make_normal(5, 67)
        x[0], x[1, 1:], x[2, 66], x[3, 5], x[4] = -INF, -INF, INF, NAN, -1e30
        check(lambda x: (x.softmax(1), x.log_softmax(1), x.logsumexp(1), x.softmax(0)), x)


class TestTails:
    @pytest.mark.parametrize("length", [67, 70_001])
    def test_argmax_and_argmin_return_the_first_tie_or_nan(self, length):
        x = make_normal(5, length).round()
        x[0], x[1], x[2, -1], x[3, 17::20] = -INF, INF, NAN, NAN
        check(lambda x: (x.argmax(1), *x.min(1), x.argmin(0), x.argmax(), x[4].argmax()), x)

    def test_masked_lanes_hold_the_reduction_identity(self):
        def compute_reductions(small, negative):
            byte_results = small.min(), small.argmin(), small.bool().all(), (-small.to(torch.int8)).max(), small.prod()
            return *byte_results, negative.max(), negative.exp().sum(), (negative + 9).amin(), negative.logsumexp(0)

        check(compute_reductions, tile_values([3, 5, 127], torch.uint8), tile_values([-3.0, -5.0]))

    def test_empty_tensors(self):
        def apply_to_empty(x, y):
            reduced = (
                x.sum(0),
                x.sum(1),
                x.mean(0),
                x.prod(0),
                x.any(0),
                x.all(),
                x.amax(1),
                x.logsumexp(0),
                x.norm(dim=0),
            )
            return (
                *reduced,
                x + 1,
                x.softmax(0),
                x.cumsum(0),
                torch.cat([x, y]),
                F.pad(x, (0, 0, 1, 1)),
                y[x[:, 0].long()],
            )

        check(apply_to_empty, make_normal(0, 67), make_normal(2, 67))

    def test_zero_dimensional_tensors(self):
        def apply_to_scalar(x, zero):
            reduced = x.sum(0), x.argmax(), *x.max(0), x.var(correction=0), x.softmax(0), x.cumsum(0), *x.cummax(-1)
            return *reduced, x.flip(0), x.roll(1), x.gather(0, zero), x.index_select(0, zero), x.scatter_add(0, zero, x)

        check(apply_to_scalar, make_normal(), torch.tensor(0))


INDEXING_FUNCTIONS = {
    "embedding": lambda x, ids: F.embedding(ids, x).sum(1),
    "embedding of one row": lambda x, ids: F.embedding(ids, x[:1]),
    "expanded": lambda x, ids: x[:1].expand(9, -1)[ids],
    "gather": lambda x, ids: x[:, 0].gather(0, ids),
    "labels": lambda x, ids: F.cross_entropy(x[:, 0].expand(len(ids), -1), ids),
    "scatter": lambda x, ids: x.index_fill_(0, ids, 1),
    "scatter into one row": lambda x, ids: x[:1].index_fill(0, ids, 1),
    "read, then write": lambda x, ids: (x[ids] * 2, x.add_(1)),
}


class TestIndices:
    @cpu_only
    @pytest.mark.parametrize("name", INDEXING_FUNCTIONS)
    def test_an_invalid_index_raises_before_any_input_is_written(self, name):
        compiled, x = Compiled(INDEXING_FUNCTIONS[name]), make_normal(9, 67)
        for index, invalid_index in [(0, 9), (2500, -10), (5002, 2**32), (17, -(2**63))]:
            ids, argument = torch.zeros(5003, dtype=torch.int64), x.clone()
            ids[index] = invalid_index
            with pytest.raises(IndexError):
                compiled(argument, ids)
            assert torch.equal(argument, x)
        check(INDEXING_FUNCTIONS[name], x, torch.zeros(5003, dtype=torch.int64), compiled=compiled)

    @cpu_only
    def test_a_negative_index_wraps_only_where_eager_does(self):
        x, ids = make_normal(9, 67), tile_values([-1, -9, 3], torch.int64)
        check(lambda x, ids: (x[ids], x.take(ids), x.index_fill(0, ids, 0)), x, ids)
        for failing_call in (lambda: x.index_select(0, ids), lambda: x.index_add(0, ids, x[:1].expand(67, -1))):
            with pytest.raises(IndexError):
                Compiled(failing_call)()

    def test_an_ignored_label_is_not_an_index(self):
        x = make_normal(67, 9).requires_grad_()
        check(F.cross_entropy, x, tile_values([-100, 8, 0], torch.int64), backward=True)

    def test_duplicate_indices_accumulate(self):
        def compute_histograms(ids, values):
            bins = values.new_zeros(3, 19)
            by_element = bins.scatter_add(0, ids[:, None].expand_as(values), values)
            return bins.index_add(0, ids, values), by_element, bins[:, 0].index_put((ids,), values[:, 0], True)

        check_bits(compute_histograms, torch.randint(3, (20_011,)).to(DEVICE), make_normal(20_011, 19).round())


@pytest.mark.parametrize("pool", [F.max_pool2d, F.avg_pool2d])
def test_pooling_gradients_in_ceil_mode(pool):
    def pool_images(*images):
        return [
            pool(x, *window, ceil_mode=True) for x, window in zip(images, [(3, 2), (2, 3, 1), (3, 2, 1)], strict=True)
        ]

    check(pool_images, *(make_normal(2, 6, 20).requires_grad_() for _ in range(3)), backward=True)


class TestDynamicShapes:
    def test_sizes_that_cross_a_vector_width(self):
        def apply_operators(x):
            joined = torch.cat([x, x.flip(1)[:, 1:]], 1)
            return joined.softmax(1), x.argmax(1), x.sum(0), x.cumsum(1), x.t().contiguous(), x.var(), x.roll(3, 1)

        compiled = None
        for shape in [(5, 67), (2, 3), (15, 16), (16, 15), (17, 33), (64, 65), (3, 4099), (1031, 3)]:
            compiled = check(apply_operators, make_normal(*shape), compiled=compiled, dynamic=True)
        assert compiled.traces == 1

    def test_a_float_argument_that_changes(self):
        def apply_factor(x, factor):
            return x * factor, F.layer_norm(x, (67,), eps=factor), F.pad(x, (1, 1), value=factor), x.clamp(max=factor)

        compiled = None
        for factor in (0.5, 0.25, 3.0):
            compiled = check(apply_factor, make_normal(5, 67), factor, compiled=compiled)

    def test_an_integer_argument_that_changes(self):
        def apply_offset(x, n):
            return x[:, n:] * n, x.roll(n, 1), F.pad(x, (n, 0)), x[n] + 1

        compiled = None
        for n in (2, 3, 4, -2):
            compiled = check(apply_offset, make_normal(5, 67), n, compiled=compiled, dynamic=True)

    def test_nothing_is_divided_by_the_size_of_an_empty_tensor(self):
        def compute_integer_results(x):
            selected = x[x > 9]
            return selected % selected.shape[0]

        check(compute_integer_results, tile_values([1, 2], torch.int64), fallbacks=None)

    def test_a_size_constrained_to_one_only_by_a_guard(self):
        check(lambda x: x * x[-3:66:2], make_normal(67, 8), dynamic=True)


class TestLaterCalls:
    @staticmethod
    def run_stages(x):
        return x.softmax(1).softmax(0).cumsum(1).t().sin().sum(1)

    def test_outputs_and_saved_activations_outlive_the_next_call(self):
        def run_function(function):
            results = [function(x) for x in inputs]
            return results, [torch.autograd.grad(y.square().sum(), x) for x, y in zip(inputs, results, strict=True)]

        inputs = [make_normal(19, 67).requires_grad_() for _ in range(3)]
        assert_same(run_function(Compiled(self.run_stages)), run_function(self.run_stages))

    def test_threads_in_one_function(self):
        # In torch 2.11, `fullgraph` changes a global setting, which racing threads leave changed.
        compiled, inputs = Compiled(self.run_stages, fullgraph=False), [make_normal(130, 515) for _ in range(4)]
        sequential = list(map(compiled, inputs))
        with ThreadPoolExecutor(4) as pool:
            concurrent = list(pool.map(compiled, inputs * 25))
        assert all(map(torch.equal, concurrent, sequential * 25))


def test_every_bfloat16_nan_propagates_through_a_chain():
    x = torch.arange(1 << 16).to(torch.int16).view(torch.bfloat16)
    float32_nans = torch.tensor([0x7FFFFFFF, -1, 0x7F80FFFF, 0x7F800001] * (1 << 14), dtype=torch.int32).view(
        torch.float32
    )
    check(
        lambda x, float32_nans: (
            (x * 3 + x.flip(0) - x).abs() / x * 0.7,
            (x + float32_nans).bfloat16() * 2,
            -x.relu() + 1,
        ),
        x,
        float32_nans,
    )
