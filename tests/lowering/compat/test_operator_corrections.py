"""Torch traces each corrected operator with other strides or dtypes than eager's. See `tests/unpatched.py`."""

import pytest
import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils import _pytree as pytree

from tests.unpatched import only_torch_2_11, since_torch_2_16
from uopc.lowering.compat.operator_corrections import _CORRECTIONS

aten = torch.ops.aten


def get_layouts(results):
    """Return the dtype of each tensor in `results`, with the strides of its dimensions of size above 1."""
    return [
        (x.dtype, [int(stride) for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1])
        for x in pytree.tree_leaves(results)
    ]


def is_traced_differently(operator, *arguments):
    mode = FakeTensorMode()
    fake_arguments = pytree.tree_map_only(torch.Tensor, mode.from_tensor, arguments)
    with mode, enable_python_dispatcher():
        traced = operator(*fake_arguments)
    return get_layouts(traced) != get_layouts(operator(*arguments))


def make_channels_last(*shape):
    return torch.zeros(shape[0], *shape[2:], shape[1]).movedim(-1, 1)


MATRIX, TRANSPOSED, EXPANDED = torch.ones(3, 5), torch.ones(5, 3).t(), torch.ones(5).expand(3, 5)
HALF_IMAGES, PERMUTED_IMAGES = torch.zeros(2, 4, 3, 5).bfloat16(), torch.zeros(5, 3, 4, 2).permute(3, 2, 1, 0)
IMAGES, VOLUMES, WEIGHT = make_channels_last(2, 4, 3, 5), make_channels_last(2, 3, 4, 5, 6), torch.ones(4)
STRIDED, ROW_INDEX = torch.ones(5, 6).t()[::2], torch.tensor([1])
BATCH_NORM_ARGUMENTS = {
    aten._native_batch_norm_legit.no_stats: (True, 0.1, 1e-5),
    aten._native_batch_norm_legit_functional.default: (WEIGHT, WEIGHT, True, 0.1, 1e-5),
    aten._native_batch_norm_legit_no_training.default: (WEIGHT, WEIGHT, 0.1, 1e-5),
    aten._batch_norm_with_update_functional.default: (WEIGHT, WEIGHT, 0.1, 1e-5),
}
SAMPLES = [
    pytest.param(aten.native_layer_norm.default, (HALF_IMAGES, [5], torch.ones(5), None, 1e-5)),
    pytest.param(aten.native_group_norm.default, (HALF_IMAGES, WEIGHT, WEIGHT, 2, 4, 15, 2, 1e-5)),
    *(
        pytest.param(operator, (images, WEIGHT, WEIGHT, *arguments))
        for operator, arguments in BATCH_NORM_ARGUMENTS.items()
        for images in (HALF_IMAGES, PERMUTED_IMAGES)
    ),
    pytest.param(aten.nll_loss2d_forward.default, (IMAGES, PERMUTED_IMAGES[:, 0].long(), None, 0, -100)),
    pytest.param(aten.normal.Tensor_Tensor, (TRANSPOSED, TRANSPOSED)),
    pytest.param(aten.channel_shuffle.default, (IMAGES, 2)),
    pytest.param(aten.max_unpool2d.default, (IMAGES, IMAGES.long(), [6, 10]), marks=only_torch_2_11),
    pytest.param(aten.reflection_pad3d.default, (VOLUMES, [1] * 6)),
    pytest.param(aten.replication_pad3d.default, (VOLUMES, [1] * 6)),
    pytest.param(aten.max_pool3d_with_indices.default, (VOLUMES[0], [2, 2, 2])),
    pytest.param(aten.roll.default, (IMAGES, [1], [2])),
    pytest.param(aten.index_fill.int_Tensor, (STRIDED, 0, ROW_INDEX, torch.tensor(1.0)), marks=since_torch_2_16),
    pytest.param(aten.index_fill.int_Scalar, (STRIDED, 0, ROW_INDEX, 1.0), marks=since_torch_2_16),
    pytest.param(aten.as_strided_scatter.default, (EXPANDED, torch.ones(2), [2], [1]), marks=only_torch_2_11),
    pytest.param(aten.resize_as.default, (TRANSPOSED, MATRIX)),
]


@pytest.mark.parametrize(("operator", "arguments"), SAMPLES, ids=[str(sample.values[0]) for sample in SAMPLES])
def test_a_corrected_operator_is_traced_differently(operator, arguments):
    assert is_traced_differently(operator, *arguments)


def test_upsampling_is_traced_differently():
    assert is_traced_differently(torch.nn.functional.interpolate, torch.zeros(3, 2, 4).transpose(0, 1), 7)


def test_every_correction_has_a_sample():
    upsampling_gather = aten._unsafe_index.Tensor
    assert {sample.values[0] for sample in SAMPLES} | {upsampling_gather} == _CORRECTIONS.keys()


@pytest.mark.parametrize(
    ("operator", "arguments"),
    [
        (aten.copysign.Tensor, (TRANSPOSED, MATRIX)),
        (aten.mul.Tensor, (torch.ones(5).bfloat16().expand(3, 5), TRANSPOSED.bfloat16())),
        (aten.huber_loss.default, (EXPANDED, TRANSPOSED, 0)),
    ],
    ids=["composition", "converted operands", "unreduced loss"],
)
def test_elementwise_operators_are_traced_differently(operator, arguments):
    assert is_traced_differently(operator, *arguments)
