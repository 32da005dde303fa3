"""The behaviours of torch that `call_corrections.py` corrects. See `tests/unpatched.py`."""

import pytest
import torch
import torch.nn.functional as F
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses import FakeTensorMode
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from tests.unpatched import compile_unpatched, get_traced_output, make_leaf, only_torch_2_11, trace_aten_graph
from uopc.lowering.compat.operators import FLEX_ATTENTION

aten = torch.ops.aten


@pytest.mark.parametrize("dropout", [lambda x: F.dropout(x, training=False), lambda x: torch.dropout(x, 0.0, True)])
@only_torch_2_11
def test_an_identity_dropout_is_traced_as_a_copy(dropout):
    x = torch.randn(3)
    assert dropout(x) is x
    assert compile_unpatched(dropout)(x).data_ptr() != x.data_ptr()


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (lambda x: F.max_pool1d(x, 2), torch.zeros(4, 6, 3).transpose(1, 2)),
        (lambda x: F.one_hot(x, 4), torch.zeros(5, 3, dtype=torch.int64).t()),
    ],
    ids=["max_pool1d", "one_hot"],
)
def test_a_contiguous_result_is_traced_with_other_strides(function, x):
    assert function(x).is_contiguous()
    assert not get_traced_output(function, x).is_contiguous()


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda x: F.interpolate(x, scale_factor=2), (2, 0, 3, 3)),
        (lambda x: F.pad(x, (-4, 1)), (2, 3)),
        (lambda x: aten._batch_norm_with_update(x, *(x.new_ones(3) for _ in range(4)), 0.1, 1e-5)[0], (0, 3)),
    ],
    ids=["interpolate", "pad", "batch norm"],
)
def test_tracing_accepts_an_empty_tensor_that_eager_rejects(function, shape):
    x = torch.zeros(shape)
    with pytest.raises(RuntimeError):
        function(x)
    with FakeTensorMode() as mode, enable_python_dispatcher():
        assert function(mode.from_tensor(x)).numel() == 0


def test_dynamic_shapes_make_the_block_sizes_of_flex_attention_symbolic():
    block_sizes = []

    def record_block_sizes(graph, _):
        (attention,) = graph.graph.find_nodes(op="call_function", target=FLEX_ATTENTION)
        block_sizes.extend(attention.args[4][-3:-1])
        return lambda *_: (None,)

    mask, x = create_block_mask(lambda b, h, q, k: q >= k, None, None, 8, 8, "cpu"), torch.zeros(1, 1, 8, 16)
    torch.compiler.reset()
    torch.compile(lambda x, mask: flex_attention(x, x, x, block_mask=mask), backend=record_block_sizes, dynamic=True)(
        x, mask
    )
    assert [type(size) for size in block_sizes] == [torch.fx.Node] * 2


def test_bilinear_interpolation_is_traced_as_one_gather_for_each_tap():
    graph = trace_aten_graph(lambda x: F.interpolate(x, (3, 3), mode="bilinear"), make_leaf(1, 1, 2, 2))
    assert len(graph.find_nodes(op="call_function", target=aten._unsafe_index.Tensor)) == 4


def test_dynamo_folds_a_stride_query_to_the_traced_value():
    def get_strides(x):
        return x.roll(1, 2).stride()

    x = torch.zeros(2, 3, 4, 5).to(memory_format=torch.channels_last)
    assert compile_unpatched(get_strides)(x) != get_strides(x)
