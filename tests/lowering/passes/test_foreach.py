"""`_foreach_*` operators, and the optimizers that are made of them."""

import pytest
import torch

from tests.support import DEVICE, Compiled, check
from uopc.codegen.ir import get_size_hint
from uopc.codegen.ir.index import multiply_indices


def test_each_kind_of_overload():
    def compute_result(xs, ys, scalar):
        return (
            *(torch._foreach_add(xs, 2), torch._foreach_add(xs, ys, alpha=3), torch._foreach_mul(xs, [2.0, 0.5])),
            *(torch._foreach_mul(xs, scalar), torch._foreach_pow(2.0, xs[:1]), torch._foreach_maximum(xs, 0.1)),
            *(torch._foreach_addcdiv(xs, ys, ys, [2.0, 3.0]), torch._foreach_lerp(xs, ys, 0.2)),
            *(torch._foreach_sigmoid(xs), torch._foreach_norm(xs)),
        )

    xs, ys = ([torch.randn(67), torch.randn(3, 5).T] for _ in range(2))
    check(compute_result, xs, ys, torch.tensor(1.5))


def test_foreach_pow_of_a_scalar_matches_eager_strides():
    check(
        lambda xs: torch._foreach_pow(2.0, xs), [torch.randn(3, 5).T], fallbacks=["aten._foreach_pow.ScalarAndTensor"]
    )


def test_in_place():
    def compute_result(xs, ys):
        torch._foreach_mul_(xs, ys)
        torch._foreach_copy_(ys, xs)
        torch._foreach_zero_(xs[:1])

    check(compute_result, *([torch.randn(67), torch.randn(3, 5).bfloat16()] for _ in range(2)))


@pytest.mark.parametrize("foreach", [True, False])
@pytest.mark.parametrize(
    ("kind", "settings"), [(torch.optim.AdamW, {}), (torch.optim.SGD, {"momentum": 0.9, "weight_decay": 0.1})]
)
def test_an_optimizer_step_is_one_pass_for_each_parameter(kind, settings, foreach):
    def train_parameters(wrap):
        torch.manual_seed(0)
        parameters = [torch.randn(shape, device=DEVICE, requires_grad=True) for shape in [(67, 33), (129,), (5, 7)]]
        optimizer = kind(parameters, lr=0.01, foreach=foreach, **settings)
        step = wrap(optimizer.step)
        for call in (optimizer.step, step, step):  # The first step makes the state.
            for parameter in parameters:
                parameter.grad = torch.randn_like(parameter)
            call()
        return parameters, step

    actual, compiled = train_parameters(lambda step: Compiled(step, fullgraph=False))
    torch.testing.assert_close(actual, train_parameters(lambda step: step)[0])
    passes = [
        k for k in compiled.kernels if any(get_size_hint(multiply_indices(storage.shape)) > 1 for storage in k.written)
    ]
    assert len(passes) == 3 and not compiled.fallbacks
