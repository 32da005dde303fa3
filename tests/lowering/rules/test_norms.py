"""Layer, RMS, group, instance and batch norm, and the losses."""

import pytest
import torch
import torch.nn.functional as F

from tests.operator_cases import check_case, draw_integers, draw_normal, draw_uniform, parametrize_cases
from tests.support import DEVICE, Compiled, assert_same, check

ROWS, IMAGES, CHANNELS = draw_normal(3, 5, 67), draw_normal(3, 6, 5, 19), (draw_normal(6), draw_normal(6))
STATISTICS = draw_normal(6).detach(), draw_uniform(6).detach()

TABLE = {
    "layer norm": (lambda x, w, b: F.layer_norm(x, w.shape, w, b), ROWS, draw_normal(67), draw_normal(67)),
    "layer norm without weights": (lambda x: F.layer_norm(x, x.shape[1:]), ROWS),
    "rms norm": (lambda x, w: F.rms_norm(x, (67,), w), ROWS, draw_normal(67)),
    "group norm": (lambda x, w, b: F.group_norm(x, 2, w, b), IMAGES, *CHANNELS),
    "instance norm": (lambda x, w, b: F.instance_norm(x, weight=w, bias=b), IMAGES, *CHANNELS),
    "batch norm in training": (lambda x, *rest: F.batch_norm(x, *rest, training=True), IMAGES, *STATISTICS, *CHANNELS),
    "batch norm in inference": (lambda x, *rest: F.batch_norm(x, *rest), IMAGES, *STATISTICS, *CHANNELS),
    "batch norm without statistics": (
        lambda x: F.batch_norm(x, None, None, training=True),
        draw_normal(67, 19),
    ),
    "cross entropy": (lambda x, t: F.cross_entropy(x, t, ignore_index=3), draw_normal(19, 67), draw_integers(5, 19)),
    "cross entropy of images": (
        lambda x, t, w: F.cross_entropy(x, t, w, reduction="none"),
        IMAGES,
        draw_integers(6, 3, 5, 19),
        draw_uniform(6).detach(),
    ),
    "nll of one sample": (lambda x, t: F.nll_loss(x, t, reduction="sum"), draw_normal(67), draw_integers(67)),
    "mse and l1": (lambda x, y: (F.mse_loss(x, y), F.l1_loss(x, y, reduction="sum")), ROWS, draw_normal(3, 5, 67)),
    "smooth l1": (lambda x, y: F.smooth_l1_loss(x, y, beta=0.7, reduction="none"), ROWS, draw_normal(3, 5, 67)),
    "huber": (lambda x, y: F.huber_loss(x, y, delta=0.6), ROWS, draw_normal(3, 5, 67)),
    "soft margin": (lambda x, y: F.soft_margin_loss(x, y.sign()), ROWS, draw_normal(3, 5, 67).detach()),
    "binary cross entropy": (
        F.binary_cross_entropy,
        draw_uniform(5, 67),
        draw_uniform(5, 67).detach(),
        draw_uniform(67).detach(),
    ),
    "with logits": (
        lambda x, t, w: F.binary_cross_entropy_with_logits(x, t, w, pos_weight=w),
        draw_normal(5, 67),
        draw_uniform(5, 67).detach(),
        draw_uniform(67).detach(),
    ),
}


@parametrize_cases(TABLE)
def test_matches_eager(case, variant):
    check_case(case, variant)


@pytest.mark.skipif(DEVICE != "cpu", reason="only the CPU's strides are corrected")
@pytest.mark.parametrize("name", ["group norm", "batch norm without statistics", "cross entropy of images"])
def test_strides_match_eager_where_traced_strides_differ(name):
    check_case(TABLE[name], "permuted")


def test_half_activations_with_float_weights():
    images = IMAGES.detach().bfloat16().requires_grad_()
    check(lambda norm, x: norm(x), torch.nn.BatchNorm2d(6), images, backward=True)


def test_fused_rms_norm_backward():
    """Eager has a kernel for this on GPUs only, so autograd is the reference."""
    x, weight, grad = (tensor.detach().to(DEVICE) for tensor in (ROWS, draw_normal(67), draw_normal(3, 5, 67)))

    def compute_gradients(grad, x, weight):
        scale = (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()
        return torch.ops.aten._fused_rms_norm_backward(grad, x, [67], scale, weight, [True, True])

    _, vjp = torch.func.vjp(lambda x, weight: F.rms_norm(x, (67,), weight, 1e-6), x, weight)
    assert_same(Compiled(compute_gradients)(grad, x, weight), vjp(grad))


@pytest.mark.skipif(DEVICE != "cpu", reason="a device-side assertion invalidates the CUDA context")
def test_binary_cross_entropy_rejects_inputs_outside_the_unit_interval():
    with pytest.raises(RuntimeError, match="between 0 and 1"):
        Compiled(F.binary_cross_entropy)(torch.tensor([0.5, 1.5]), torch.tensor([0.0, 1.0]))


@pytest.mark.skipif(DEVICE != "cpu", reason="cuDNN takes no half-precision statistics")
def test_half_statistics_are_rounded_once():
    def compute_result(x, weight, mean, variance):
        return torch.ops.aten._batch_norm_with_update(x, weight, weight, mean, variance, -1.2, 1e-5)[0]

    x = draw_normal(3, 67, 4).detach().half() + 5
    check(compute_result, x, torch.ones(67).half(), x.mean((0, 2)) * 0.55, torch.ones(67).half())
