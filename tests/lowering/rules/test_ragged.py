"""Data-dependent loop extents: `flex_attention`, masks as bounds, bags, jagged tensors, experts and `topk`."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, create_block_mask, flex_attention

from tests.codegen.targets.gpu.emulation import emulate_gpu
from tests.fuzz.ragged import run_seed
from tests.lowering.passes.test_training_steps import call_model, make_leaf
from tests.support import Compiled, assert_same, check
from uopc.codegen import ir
from uopc.codegen.analysis.kernel import KernelAnalysis, is_ragged
from uopc.codegen.analysis.statements import has_stages
from uopc.codegen.ir import DType, Op, find_nodes
from uopc.codegen.ir.index import is_data_dependent
from uopc.codegen.schedule.tiled_fusion import schedule_tiled_fusion

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")
TOPK_FALLBACKS = ["aten.topk.default"]  # Called only for rows with a tie.


def make_qkv(queries, keys, dtype=torch.float32, batch=2):
    torch.manual_seed(0)
    return [torch.randn(batch, count, length, 16).to(dtype) for count, length in ((4, queries), (2, keys), (2, keys))]


def has_ragged_loops(graph):
    return any(is_ragged(axis) for kernel in graph.kernels for axis in KernelAnalysis(kernel.sink).axes)


@pytest.mark.parametrize("seed", range(18))
def test_random_offsets_on_guard_pages(seed):
    run_seed(seed)


@pytest.mark.parametrize(("queries", "dtype"), [(300, torch.float32), (1, torch.float32), (150, torch.bfloat16)])
def test_flex_attention_with_captured_tensors_and_grouped_queries(queries, dtype):
    slopes, document_ids = torch.rand(4), torch.arange(300) // 140
    mask = create_block_mask(
        lambda b, h, q, k: (document_ids[q] == document_ids[k]) & (q != 5), None, None, queries, 300, "cpu"
    )

    def compute_result(q, k, v):
        def modify_score(score, b, h, q, k):
            return 5 * torch.tanh(score / 5) - slopes[h] * (q - k).abs() / 50

        output, extra = flex_attention(q, k, v, modify_score, mask, enable_gqa=True, return_aux=AuxRequest(lse=True))
        return output, extra.lse

    compiled = Compiled(compute_result)
    arguments = make_qkv(queries, 300, dtype)
    assert_same(
        compiled(*arguments), compute_result(*arguments), lambda: compute_result(*(x.double() for x in arguments))
    )
    assert not compiled.fallbacks
    assert has_ragged_loops(compiled.graphs[0])


@pytest.mark.quick
def test_masked_blocks_are_skipped():
    q, k, v = make_qkv(256, 512)
    mask = BlockMask.from_kv_blocks(torch.tensor([[[2, 2]]]).int(), torch.tensor([[[[3, 0, 1, 2]] * 2]]).int())
    visible_keys = torch.cat([torch.arange(128), torch.arange(384, 512)])
    expected = F.scaled_dot_product_attention(q, k[:, :, visible_keys], v[:, :, visible_keys], enable_gqa=True)
    v[:, :, 128:384] = math.nan
    assert_same(Compiled(flex_attention)(q, k, v, block_mask=mask, enable_gqa=True), expected)


@pytest.mark.parametrize("has_mask", [True, False])
def test_flex_attention_at_symbolic_lengths(has_mask):
    compiled = Compiled(flex_attention, dynamic=True)

    def is_in_window(b, h, q, k):
        return (q - k).abs() < 40

    for length in (300, 411):
        mask = create_block_mask(is_in_window, None, None, length, length, "cpu") if has_mask else None
        arguments = (*make_qkv(length, length, batch=7), None, mask, None, True)
        assert_same(compiled(*arguments), flex_attention(*arguments))
    assert (compiled.traces, compiled.fallbacks) == (1, [])


def test_flex_attention_warns_when_unfused():
    table = torch.randn(5, 3)
    with pytest.warns(UserWarning, match="uopc runs this flex_attention unfused"):
        check(
            lambda q: flex_attention(q, q, q, lambda s, b, h, *_: s + table[h].sort().values[0]),
            make_qkv(9, 9)[0],
            fallbacks=None,
        )


def compute_decomposed_window_attention(q, k, v):
    distance = torch.arange(q.shape[2])[:, None] - torch.arange(k.shape[2])
    return (q @ k.mT / 4).masked_fill((distance < 0) | (distance > 70), -math.inf).softmax(-1) @ v


def compute_sdpa_window_attention(q, k, v):
    distance = torch.arange(q.shape[2])[:, None] - torch.arange(k.shape[2])
    return F.scaled_dot_product_attention(q, k, v, (distance - 30).abs() < 70)


@pytest.mark.parametrize("function", [compute_decomposed_window_attention, compute_sdpa_window_attention])
def test_a_position_mask_becomes_loop_bounds_in_forward_and_backward(function):
    compiled = check(function, *(make_leaf(1, 3, 601, 16) * scale for scale in (1, 0.5, -1)), backward=True)
    forward, backward = compiled.graphs
    assert has_ragged_loops(forward)
    (kernel,) = (kernel for kernel in backward.kernels if has_stages(kernel.sink))
    outlined = schedule_tiled_fusion(kernel.sink, backward.targets[kernel.device].machine).outlined
    assert math.prod(axis.extent.arg for axis in outlined.tasks) <= 3 * torch.get_num_threads()  # Blocks run in order.
    contractions = [node for part in outlined.parts for node in KernelAnalysis(part.kernel).contractions]
    assert len(contractions) == 5
    assert all(node.mask is ir.TRUE for node in contractions)
    assert any(map(is_data_dependent, outlined.sizes.values()))


def test_fully_masked_rows_are_nan():
    check(compute_decomposed_window_attention, *make_qkv(500, 300)[:1], *torch.randn(2, 2, 4, 300, 16))


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_ragged_bags_with_their_backward(mode):
    ids, offsets = torch.randint(50, (67,)), torch.tensor([0, 0, 9, 40, 40, 66])
    compiled = check(lambda table: F.embedding_bag(ids, table, offsets, mode=mode), make_leaf(50, 19), backward=True)
    assert has_ragged_loops(compiled.graphs[0])


@pytest.mark.quick
def test_ragged_bags_on_an_emulated_gpu():
    ids, offsets = torch.randint(50, (67,)), torch.tensor([0, 0, 9, 40, 40, 66])
    with emulate_gpu("cuda:sm_90"):
        check(lambda table: F.embedding_bag(ids, table, offsets), torch.randn(50, 19))


def test_segments_by_their_lengths():
    compiled = check(
        lambda x, n: torch.segment_reduce(x, "mean", lengths=n), torch.randn(67, 5), torch.tensor([60, 0, 7])
    )
    with pytest.raises(RuntimeError):
        compiled(torch.randn(67, 5), torch.tensor([60, 0, 6]))


@pytest.mark.parametrize("how", ["sum", "mean", "max", "min"])
def test_segment_gradients_with_ties_and_uncovered_rows(how):
    x = torch.randint(4, (67, 9)).float()
    x[[20, 30], 1] = math.nan
    offsets = torch.tensor([2, 40, 40, 41, 60])
    check(lambda x: torch.segment_reduce(x, how, offsets=offsets, initial=1), x.requires_grad_(), backward=True)


def test_jagged_tensors_through_layers_and_reductions():
    model = torch.nn.Sequential(torch.nn.Linear(8, 12), torch.nn.LayerNorm(12), torch.nn.GELU())
    x = torch.nested.nested_tensor([torch.randn(n, 8) for n in (3, 30, 11)], layout=torch.jagged)

    def compute_result(x):
        return model(x).sum(1), model(x).softmax(1).values()

    with torch.no_grad():
        assert_same((compiled := Compiled(compute_result))(x), compute_result(x))
    assert [name for name in compiled.fallbacks if "nested" not in name] == []


@pytest.mark.parametrize(("dtype", "tokens"), [(torch.float32, 40), (torch.float32, 1), (torch.bfloat16, 40)])
def test_transformers_mixture_of_experts(dtype, tokens):
    mixtral = pytest.importorskip("transformers.models.mixtral.modeling_mixtral")
    config = mixtral.MixtralConfig(hidden_size=32, intermediate_size=48, num_local_experts=5)
    config._experts_implementation = "grouped_mm"
    torch.manual_seed(0)
    block = mixtral.MixtralSparseMoeBlock(config)
    for parameter in block.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    x, compiled = make_leaf(1, tokens, 32, dtype=dtype), Compiled(call_model)
    results = []
    for function in (compiled, call_model):
        y = function(block.to(dtype), x)
        results.append([y, *torch.autograd.grad(y.sum(), [x, *block.parameters()])])
    scale = 1e-5 if dtype is torch.float32 else 2e-2  # Eager has no float64 to compare with.
    assert all(
        (actual - reference).norm() <= scale * reference.norm() for actual, reference in zip(*results, strict=True)
    )
    assert set(compiled.fallbacks) <= {"aten.sort.default", *TOPK_FALLBACKS}


@pytest.mark.quick
def test_topk_fuses_with_its_producer_and_has_a_gradient():
    check(lambda x: (x / 0.7).topk(50), make_leaf(3, 5003), backward=True, fallbacks=TOPK_FALLBACKS)
    check(lambda x: x.topk(3, 0, largest=False).values, torch.randint(4, (70, 9)).bfloat16())


def test_topk_indices_match_eager_on_ties():
    x = torch.randn(5, 701)
    x[0], x[1, ::7], x[2, 5:9], x[3] = -math.inf, 9, math.nan, x[3].mul(4).round()
    check(lambda x: (x.topk(40), x[3].topk(3), x[:, :8].topk(8, largest=False)), x, fallbacks=TOPK_FALLBACKS)


@pytest.mark.parametrize("largest", [True, False])
def test_topk_of_rows_where_many_reach_the_threshold(largest):
    indices = torch.arange(1003)
    ends = [torch.full((1003,), end) for end in (-math.inf, math.inf, math.nan)]
    x = torch.stack([indices, -indices, indices % 126 == 5, indices % 126, *ends]).float()
    check(lambda x: (x * 3).topk(20, largest=largest).values, x)


def test_topk_of_a_symbolic_length_uses_64_bit_indices():
    compiled = Compiled(lambda x: x.topk(5), dynamic=True)
    for length in (1500, 7001):
        check(lambda x: x.topk(5), torch.randn(length), compiled=compiled, fallbacks=TOPK_FALLBACKS)
    narrowed = (
        node for kernel in compiled.kernels for node in find_nodes(kernel.sink, Op.CAST) if node.dtype is DType.INT32
    )
    assert all(node.src[0].high < 1000 for node in narrowed if node.src[0].dtype is DType.INDEX)


def test_a_histogram_of_few_bins():
    x = torch.cat([torch.randn(500) * 3, torch.arange(-4.0, 6), torch.tensor([math.nan, math.inf])])
    check(lambda x: torch.histc(x, 7, -3, 4), x)
