"""The kernel API: what users' loops compute, and what is refused."""

import pytest
import torch
import torch.nn.functional as F

import uopc
import uopc.kernel as uk
from tests.support import Compiled, check


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@uk.define(out=lambda a, b: a.new_empty(a.shape[0], b.shape[1]))
def matmul(a, b, c):
    for i in uk.range(c.shape[0], "i"):
        for j in uk.range(c.shape[1], "j"):
            c[i, j] = 0
            for k in uk.range(a.shape[1], "k"):
                c[i, j] += a[i, k] * b[k, j]


@uk.define
def softmax(x, y):
    rows, columns = x.shape
    for i in uk.range(rows):
        peak = uk.max(x[i, j] for j in uk.range(columns))
        total = uk.sum(uk.exp(x[i, j] - peak) for j in uk.range(columns))
        for j in uk.range(columns):
            y[i, j] = uk.exp(x[i, j] - peak) / total


@uk.define(out=lambda x, ids: x.new_empty(ids.shape[0], x.shape[1]))
def gather(x, ids, y):
    for i in uk.range(y.shape[0]):
        for j in uk.range(y.shape[1]):
            y[i, j] = x[ids[i], j]


@uk.define(out=lambda ids: ids.new_empty(5))
def histogram(ids, counts):
    for i in uk.range(ids.shape[0], "i"):
        counts[ids[i]] += 1


def schedule_tiles(s):
    s = s.tile(["i", "j"], [4, 16], ["row", "lane"])
    return s.upcast("row", "unroll").upcast("lane").parallel("i")


@pytest.mark.quick
def test_matmul_with_heuristic_naive_and_manual_schedules():
    a, b = torch.randn(37, 19), torch.randn(67, 19).T
    for kernel in (matmul, matmul.scheduled(lambda s: s), matmul.scheduled(schedule_tiles)):
        torch.testing.assert_close(kernel(a, b), a @ b)
    assert "reduce dot" in matmul.explain(a, b).stages["fused"]


@pytest.mark.parametrize("sizes", [(1, 1, 1), (3, 0, 4), (0, 5, 4)])
def test_extents_of_one_and_zero(sizes):
    a, b = torch.randn(sizes[:2]), torch.randn(sizes[1:])
    torch.testing.assert_close(matmul(a, b), a @ b)


def compute_product(a, b, i, j, extent=70):
    return uk.dot(a[i, k] * b[k, j] for k in uk.range(extent))


PRODUCTS = {
    "triangular": (lambda a, b, i, j: compute_product(a, b, i, j, i + 1), lambda a, b: a.tril() @ b),
    "two": (
        lambda a, b, i, j: compute_product(a, b, i, j) - compute_product(b, a, j, i, 33),
        lambda a, b: a @ b - (b[:, :33] @ a[:33]).T,
    ),
    "chained": (
        lambda a, b, i, j: uk.dot(compute_product(a, b, i, m) * a[m, j] for m in uk.range(70)),
        lambda a, b: a @ b @ a,
    ),
    "shifted": (
        lambda a, b, i, j: uk.dot(a[i, k] * b.get(k, j - 1) for k in uk.range(70)),
        lambda a, b: a @ F.pad(b, (1, -1)),
    ),
    "normalised": (
        lambda a, b, i, j: compute_product(a, b, i, j) - uk.max(compute_product(a, b, i, m) for m in uk.range(70)),
        lambda a, b: a @ b - (a @ b).amax(1, keepdim=True),
    ),
    "diagonal": (lambda a, b, i, j: compute_product(a, b, j, j) + a[i, j], lambda a, b: (a @ b).diagonal() + a),
    "integers": (
        lambda a, b, i, j: uk.dot(a[i, k].to(torch.int32) * b[k, j].to(torch.int32) for k in uk.range(70)),
        torch.mm,
    ),
}


@pytest.mark.parametrize("form", PRODUCTS)
def test_the_heuristic_takes_any_sum_of_products(form):
    element, in_eager = PRODUCTS[form]

    @uk.define
    def fill_output(a, b, c):
        for i in uk.range(70):
            for j in uk.range(70):
                c[i, j] = element(a, b, i, j)

    a, b = torch.randint(-3, 4, (2, 70, 70)).float()
    assert torch.equal(fill_output(a, b), in_eager(a, b))
    assert "__global__" in fill_output.explain(a, b, target="cuda:sm_90").source


def test_a_kernel_prints_as_its_loops():
    listing = matmul.scheduled(lambda s: s.parallel("i")).explain(torch.ones(2, 3), torch.ones(3, 4), target="cpu:neon")
    assert str(listing).splitlines() == [
        "register dot0: f32[1]",
        "parallel i < 2:",
        "  for j < 4:",
        "    dot0[0] = 0.0",
        "    for k < 3:",
        "      dot0[0] = fma(a[3*i + k], b[4*k + j], dot0[0])",
        "    c[4*i + j] = dot0[0]",
    ]
    assert listing.schedule == "parallel('i')"
    assert "cpu:neon" in listing.source


@pytest.mark.parametrize("target", ["cuda:sm_90", "hip:gfx942"])
def test_code_for_a_gpu(target):
    a = torch.ones(70, 70)
    on_threads = matmul.scheduled(lambda s: s.split("j", 64, "thread").bind("thread").parallel("i", "j"))
    for kernel, inputs in ((matmul, (a, a)), (on_threads, (a, a)), (softmax, (a,)), (histogram, (a[0].long(),))):
        assert f" for {target}" in kernel.explain(*inputs, target=target).source


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_dependent_reductions(dtype):
    x = torch.randn(5, 70).to(dtype)[:, 3:]
    torch.testing.assert_close(softmax(x), x.softmax(-1))


def test_scalars_promote_as_in_python():
    @uk.define(out=lambda x, n: (x, x, n.long(), x.bool()))
    def mix_dtypes(x, n, a, b, c, d):
        for i in uk.range(x.shape[0]):
            a[i] = i * 0.5 + n[i] / 2 + x[i] ** 2 + abs(x[i])
            b[i] = uk.where(i % 3 == 0, x.get(i - 1, default=-1.0), 2 ** x.get(n[i] - 3))
            c[i] = n[i] + 300 + i // 2 + (x[i] > 0)
            d[i] = ~(x[i] > 0) | (n[i] == 2)

    x, n, i = torch.randn(67), torch.randint(90, (67,), dtype=torch.int8), torch.arange(67)
    looked_up = F.pad(x, (3, 30))[n.long()]
    expected = (
        i * 0.5 + n / 2 + x**2 + x.abs(),
        torch.where(i % 3 == 0, F.pad(x, (1, -1), value=-1.0), 2**looked_up),
        n.long() + 300 + i // 2 + (x > 0),
        ~(x > 0) | (n == 2),
    )
    torch.testing.assert_close(mix_dtypes(x, n), expected)


def test_nests_that_the_fuser_would_never_build():
    @uk.define(out=lambda x: (x.new_empty(x.shape[0]), x.new_empty(2 * x.shape[1]), x.new_empty(())))
    def run_irregular_nests(x, triangle, halves, nested):
        rows, columns = x.shape
        for i in uk.range(rows):
            triangle[i] = uk.sum(x[i, j] for j in uk.range(i + 1))
        for j in uk.range(columns, "column"):
            halves[2 * j] = x[0, j]
            halves[2 * j + 1] = uk.min(x[i, j] for i in uk.range(rows, "down"))
        nested[()] = uk.max(uk.sum(x[i, j] for j in uk.range(columns, "along")) for i in uk.range(rows, "row"))

    x = torch.randn(300, 301, dtype=torch.float64)
    torch.testing.assert_close(
        run_irregular_nests(x), (x.tril().sum(1), torch.stack([x[0], x.amin(0)], 1).flatten(), x.sum(1).max())
    )


def test_loaded_indices_are_checked_when_the_kernel_runs():
    x, ids = torch.randn(5, 33), torch.tensor([4, 0, 4, 2])
    assert torch.equal(gather(x, ids), x[ids])
    assert histogram(ids).tolist() == [1, 0, 1, 0, 2]
    for bad in (5, -1, 1 << 40):
        ids[1] = bad
        with pytest.raises(IndexError):
            gather(x, ids)
        with pytest.raises(IndexError):
            histogram(ids)


def build_loop_kernel(statement, extent=8):
    """A kernel of one loop around one statement."""
    return lambda x, y: [statement(x, y, i) for i in uk.range(extent, "i")]


def compute_running_total(x, y):
    total = 0
    for i in uk.range(8):
        total = total + x[i]
        y[i] = total


def count_in_python(x, y):
    for count, i in enumerate(uk.range(8)):
        y[i] = count


def leak_loop_value(x, y):
    for i in uk.range(8, "i"):
        last = x[i]
    for i in uk.range(8, "i"):
        y[i] = last


def break_from_loop(x, y):
    for i in uk.range(8):
        y[i] = 0
        break


REFUSED = {
    "subscript i \\+ 1 ranges from 1 to 8": build_loop_kernel(lambda x, y, i: y.__setitem__(i, x[i + 1])),
    "y may be accessed out of bounds": build_loop_kernel(lambda x, y, i: y.__setitem__(i - 1, x[i])),
    "may overflow": build_loop_kernel(lambda x, y, i: y.__setitem__(i, x[(i * 2**62 + 3) % 7])),
    "every iteration of the loop i writes": build_loop_kernel(lambda x, y, i: y.__setitem__(0, x[i])),
    "y\\[0\\] is written more than once": build_loop_kernel(lambda x, y, i: y.__setitem__(i // 2, x[i])),
    "y\\[7\\] is never written": build_loop_kernel(lambda x, y, i: y.__setitem__(i, x[i]), 7),
    "y\\[0\\] is never written": lambda x, y: None,
    "at loaded indices may collide": build_loop_kernel(lambda x, y, i: y.__setitem__(uk.where(x[i] > 0, i, 0), 1)),
    "is an input": build_loop_kernel(lambda x, y, i: x.__setitem__(i, 1)),
    "cannot be read": build_loop_kernel(lambda x, y, i: y.__setitem__(i, y[7 - i] + 1)),
    "must be integers": build_loop_kernel(lambda x, y, i: y.__setitem__(i, x[i / 2])),
    "got 2 subscripts": build_loop_kernel(lambda x, y, i: y.__setitem__(i, x[i, 0])),
    "got slice": build_loop_kernel(lambda x, y, i: y.__setitem__(i, x[:])),
    "not known until the kernel runs": build_loop_kernel(lambda x, y, i: y.__setitem__(i, x[i] if i > 0 else 0)),
    "positive constant": build_loop_kernel(lambda x, y, i: y.__setitem__(i, x[i // 0])),
    "two loops are named 'i'": build_loop_kernel(
        lambda x, y, i: y.__setitem__(i, uk.sum(x[k] for k in uk.range(8, "i")))
    ),
    "all come from `uk.range`": build_loop_kernel(lambda x, y, i: y.__setitem__(i, uk.sum(x[k] for k in range(8)))),
    "must be an identifier": lambda x, y: list(uk.range(8, "i++) {} for (;;")),
    "used in another": compute_running_total,
    "after the loop": leak_loop_value,
    "changes from one iteration": count_in_python,
    "exited early": break_from_loop,
}


@pytest.mark.parametrize("reason", REFUSED)
def test_an_invalid_kernel_raises_with_the_reason(reason):
    with pytest.raises(uk.KernelError, match=reason):
        uk.define(REFUSED[reason])(torch.ones(8))


ILLEGAL = {
    "k is a reduction or scan axis": lambda s: s.parallel("k"),
    "there is no axis 'm'": lambda s: s.split("m", 4, "inner"),
    "not a power of two": lambda s: s.upcast("k"),
    "not known to divide": lambda s: s.split("k", 4, "inner", tail="exact"),
    "a block would have": lambda s: s.bind("i"),
    "more lanes than": lambda s: s.split("j", 1 << 20, "inner").upcast("inner"),
    "a positive integer": lambda s: s.split("j", 2.5, "inner"),
    "is not an identifier": lambda s: s.split("j", 4, "x; abort()"),
}


@pytest.mark.parametrize("reason", ILLEGAL)
def test_an_illegal_schedule_raises_with_the_reason(reason):
    with pytest.raises(uk.IllegalSchedule, match=reason):
        matmul.scheduled(ILLEGAL[reason])(torch.ones(8, 6), torch.ones(6, 8))


def test_invalid_calls_raise():
    x = torch.ones(4, 4)
    with pytest.raises(uk.KernelError, match="must return the `Schedule`"):
        matmul.scheduled(lambda s: None)(x, x)
    with pytest.raises(uk.KernelError, match="has no gradient"):
        softmax(x.clone().requires_grad_())
    with pytest.raises(uk.KernelError, match="b may be accessed out of bounds"):
        matmul(x, x[:3])
    with pytest.raises(uk.KernelError, match=r"do not support the dtype torch\.complex64"):
        softmax(x.cfloat())
    with pytest.raises(TypeError, match="one or more tensors"):
        softmax(x, 2.0)
    with pytest.raises(TypeError, match="cannot take 2 inputs and 1 outputs"):
        softmax(x, x)
    with pytest.raises(uk.KernelError, match="only inside"):
        next(uk.range(3))


def test_no_name_can_break_the_generated_code():
    def trace_body(args, fault):
        for i in uk.range(5, "int"):
            for j in uk.range(70, "lane"):
                fault[i, j] = args[i, j] + uk.sum(args[i, k] for k in uk.range(70, "größe"))

    trace_body.__name__ = "*/ \\\n#error injected\n"
    x, kernel = torch.randn(5, 70, dtype=torch.float64), uk.define(trace_body)

    def schedule_loops(s):
        s = s.split("lane", 8, "lane_tail").split("lane_tail", 4, "v0").upcast("v0").split("int", 2, "__FILE__")
        return s.parallel("int")

    for variant in (kernel, kernel.scheduled(schedule_loops)):
        torch.testing.assert_close(variant(x), x + x.sum(1, keepdim=True))


def test_a_kernel_under_fullgraph_with_symbolic_sizes():
    def apply_layer(a, b):
        return softmax(matmul(a * 2, b)) + 1

    compiled = Compiled(apply_layer, dynamic=True)
    for rows in (5, 8):
        a, b = torch.randn(rows, 7), torch.randn(7, 11)
        torch.testing.assert_close(compiled(a, b), (a * 2 @ b).softmax(-1) + 1)
    assert len(compiled.graphs) == 1
    assert compiled.fallbacks == ["uopc.run_kernel.default"] * 2


def test_a_kernel_in_an_autograd_function():
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(context, a, b):
            context.save_for_backward(a, b)
            return matmul(a, b)

        @staticmethod
        def backward(context, gradient):
            a, b = context.saved_tensors
            return matmul(gradient, b.T), matmul(a.T, gradient)

    a, b = torch.randn(3, 4, requires_grad=True), torch.randn(4, 5, requires_grad=True)
    product = torch.compile(lambda a, b: Product.apply(a, b), backend="uopc", fullgraph=True)(a, b)
    torch.testing.assert_close(torch.autograd.grad(product.sum(), (a, b)), torch.autograd.grad((a @ b).sum(), (a, b)))


@torch.library.custom_op("uopc_test::scaled_norm", mutates_args=())
def apply_scaled_norm(x: torch.Tensor, weight: torch.Tensor, *, eps: float = 1e-5) -> torch.Tensor:
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * weight


apply_scaled_norm.register_fake(lambda x, weight, *, eps=1e-5: torch.empty_like(x))


def lower_scaled_norm(x, weight, *, eps):
    if x.ndim != 2:
        return NotImplemented
    rows, columns = x.shape
    power = uk.compute([rows], lambda i: uk.sum(x[i, k] ** 2 for k in uk.range(columns, "i0")))
    x = uk.compute(x.shape, lambda i, j: x[i, j] / uk.sqrt(power[i] / columns + eps))
    return uk.compute(x.shape, lambda i, j: x[i, j] * weight[j])


def normalise_rows(x, weight):
    return apply_scaled_norm(x + 1, weight, eps=0.5).tanh()


@pytest.mark.quick
def test_a_lowering_makes_a_custom_operator_fuse():
    x, weight = torch.randn(8, 67), torch.randn(67)
    check(normalise_rows, x, weight, kernels=2, fallbacks=["uopc_test.scaled_norm.default"])
    uk.lowering(apply_scaled_norm)(lower_scaled_norm)
    check(normalise_rows, x, weight, kernels=1)
    check(normalise_rows, x.bfloat16(), weight.bfloat16(), kernels=1)
    compiled = check(normalise_rows, x, weight, kernels=1, dynamic=True)
    check(normalise_rows, torch.randn(6, 20), torch.randn(20), kernels=1, compiled=compiled)
    (declined,) = uopc.explain(normalise_rows, x[0], weight).fallbacks
    assert declined.reason == "the custom lowering returned NotImplemented for these arguments"


@torch.library.custom_op("uopc_test::shifted", mutates_args=())
def shift_left(x: torch.Tensor) -> torch.Tensor:
    return x.roll(-1)


shift_left.register_fake(torch.empty_like)


def test_an_invalid_lowering_raises():
    for rule, reason in (
        (lambda x: uk.compute(x.shape, lambda i: x[i + 1]), "out of bounds"),
        (lambda x: uk.compute([3], lambda i: x[i]), "returns shape \\(3\\)"),
        (lambda x: 3, "must return a `compute`d tensor"),
    ):
        uk.lowering(torch.ops.uopc_test.shifted)(rule)
        with pytest.raises(Exception, match=reason):
            Compiled(lambda x: shift_left(x))(torch.ones(8))
    uk.lowering(shift_left)(lambda x: uk.compute(x.shape, lambda i: x[(i + 1) % x.shape[0]]))
    check(lambda x: shift_left(x * 2), torch.randn(67), kernels=1, dynamic=True)
    with pytest.raises(uk.KernelError, match="custom operator"):
        uk.lowering(torch.ops.aten.exp.default)
