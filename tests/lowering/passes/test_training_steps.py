"""Full training steps on generated kernels: convolutions, attention, chunked cross entropy and recurrent layers."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.utils.checkpoint import checkpoint

from tests.fuzz.products import BACKWARD_GENERATORS, run_seed
from tests.support import Compiled, assert_same, check, compute_results, use_thread_count
from uopc.codegen.ir import get_size_hint
from uopc.codegen.ir.index import multiply_indices
from uopc.lowering.passes import chunked_loss

DROPOUT_FALLBACKS = ["aten.native_dropout.default"]


def make_leaf(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype).requires_grad_()


def call_model(model, *inputs):
    return model(*inputs)


def get_max_buffer_elements(compiled):
    """Return the length of the largest buffer, counting the temporaries between a kernel's launches."""
    lengths = [multiply_indices(storage.shape) for kernel in compiled.kernels for storage in kernel.buffers.values()]
    lengths += (
        n for graph in compiled.graphs for program in graph.programs.values() for n in program.temporaries.values()
    )
    return max(map(get_size_hint, lengths))


def format_schedules(compiled):
    return "\n".join(graph.get_program(kernel).schedule for graph in compiled.graphs for kernel in graph.kernels)


@pytest.mark.parametrize("seed", range(8))
def test_random_gradients_on_guard_pages(seed):
    run_seed(seed, BACKWARD_GENERATORS)


def build_conv_network():
    torch.manual_seed(0)
    return nn.Sequential(
        *(nn.Conv2d(3, 16, 5, 2, 2, bias=False), nn.BatchNorm2d(16), nn.Tanh(), nn.MaxPool2d(3, 2, 1)),
        *(nn.Conv2d(16, 24, 3, 1, 1), nn.GroupNorm(3, 24), nn.SiLU(), nn.Conv2d(24, 24, 3, 1, 1, groups=24)),
        nn.ConvTranspose2d(24, 8, 4, 2, 1),
    )


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_convolutional_network(dynamic):
    check(
        lambda model, x: model(x).square().mean(),
        build_conv_network(),
        make_leaf(3, 3, 37, 42),
        backward=True,
        dynamic=dynamic,
    )


@pytest.mark.quick
def test_saved_images_are_channels_last_and_not_copied():
    model = nn.Sequential(nn.Conv2d(16, 16, 3, 1, 1), nn.Tanh(), nn.Conv2d(16, 16, 3, 1, 1))
    forward = check(lambda model, x: model(x).square().mean(), model, torch.randn(2, 16, 12, 12), backward=True).graphs[
        0
    ]
    saved = [view for view in forward.plan.outputs[1:] if len(getattr(view, "shape", ())) == 4]
    assert [[size.arg for size in view.shape] for view in saved] == [[2, 12, 12, 16]] * 2
    assert len(forward.kernels) == 3


def test_winograd_weight_gradient_with_an_infinity():
    def compute_weight_gradient(grad, x):
        return torch.nn.grad.conv2d_weight(x, (48, 32, 3, 3), grad, padding=1).contiguous()

    grad, x = (torch.randn(4, 31, 30, channels).movedim(3, 1) for channels in (48, 32))
    compiled = check(compute_weight_gradient, grad, x, options={"winograd": True})
    assert "winograd" in format_schedules(compiled)
    x[1, 2, 9, 9] = math.inf
    check(compute_weight_gradient, grad, x, compiled=compiled)


def compute_decomposed_attention(q, k, v):
    hidden = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool).triu(1)
    return (q @ k.mT / 4).masked_fill(hidden, -math.inf).softmax(-1) @ v


ATTENTION = {
    "plain": (sdpa, 2),
    "causal": (lambda q, k, v: sdpa(q, k, v, is_causal=True), 2),
    "grouped": (lambda q, k, v: sdpa(q, k, v, is_causal=True, enable_gqa=True), 1),
    "masked": (lambda q, k, v: sdpa(q, k, v, torch.arange(k.shape[2])[None] % 3 > 0), 2),
    "by hand": (compute_decomposed_attention, 2),
}


@pytest.mark.parametrize("name", ATTENTION)
def test_attention_memory_is_linear_in_sequence_length(name):
    function, heads = ATTENTION[name]
    with use_thread_count(2):
        compiled = check(
            function,
            make_leaf(1, 2, 701, 16),
            make_leaf(1, heads, 701, 16) * 1,
            make_leaf(1, heads, 701, 17)[..., 1:],
            backward=True,
        )
    assert (
        get_max_buffer_elements(compiled) <= 701 * 701 * (name == "by hand") + 4 * 701 * 17
    )  # Its mask is materialized.


def test_attention_memory_is_linear_if_the_gradients_share_a_buffer():
    def attend_to_packed(packed):
        return sdpa(*packed.chunk(3, -1), is_causal=True)

    with use_thread_count(2):
        compiled = check(attend_to_packed, make_leaf(2, 4, 400, 48), backward=True)
    assert get_max_buffer_elements(compiled) <= 2 * 4 * 400 * 48


@pytest.mark.quick
def test_attention_with_dropout_materializes_only_its_mask():
    operands = [make_leaf(1, 2, 600, width) for width in (16, 16, 24)]
    compiled = check(lambda *qkv: sdpa(*qkv, dropout_p=0.25), *operands, backward=True, fallbacks=DROPOUT_FALLBACKS)
    large_itemsizes = {
        s.dtype.itemsize
        for k in compiled.kernels
        for s in k.buffers.values()
        if get_size_hint(multiply_indices(s.shape)) > 600**2
    }
    assert large_itemsizes == {1}


def test_attention_at_symbolic_lengths():
    compiled = None
    for length in (300, 517):
        operands = [make_leaf(2, 3, length, 16) * scale for scale in (1, 0.5, -1)]
        compiled = check(ATTENTION["causal"][0], *operands, backward=True, compiled=compiled, dynamic=True)
    assert compiled.traces == 1


def test_a_row_with_every_key_masked_has_no_gradient():
    mask = torch.rand(400, 400) > 0.3
    mask[7] = False
    for probability, fallbacks in ((0.0, []), (0.5, DROPOUT_FALLBACKS)):
        operands = [make_leaf(1, 2, 400, 8) * scale for scale in (1, 0.5, -1)]
        check(lambda *inputs: sdpa(*inputs, dropout_p=probability), *operands, mask, backward=True, fallbacks=fallbacks)  # noqa: B023


def test_checkpointing_and_autocast_together():
    def run_step(conv, q, x):
        with torch.autocast("cpu", torch.bfloat16, enabled=x.dtype is torch.float32):
            keys = checkpoint(lambda x: conv(x).tanh(), x, use_reentrant=False).flatten(2).mT[:, None].contiguous()
            return checkpoint(lambda keys: sdpa(q, keys, keys, is_causal=True), keys, use_reentrant=False)

    check(run_step, nn.Conv2d(8, 16, 3, 1, 1), make_leaf(2, 1, 144, 16), make_leaf(2, 8, 12, 12), backward=True)


def test_gradients_are_bitwise_reproducible():
    with use_thread_count(3):
        compiled = Compiled(lambda model, q, x: (model(x).sum(), sdpa(q, q, q, is_causal=True)))
        arguments = build_conv_network().eval(), make_leaf(1, 1, 900, 16), make_leaf(4, 3, 40, 40)
        first, *later = (compute_results(compiled, arguments, backward=True)[2] for _ in range(4))
    assert all(torch.equal(a, b) for run in later for a, b in zip(first, run, strict=True))


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunked_loss, "MIN_LOGIT_COUNT", 1000)
    monkeypatch.setattr(chunked_loss, "MIN_CHUNK_ROWS", 30)


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize(
    ("reduction", "has_bias", "autocast"), [("mean", True, False), ("sum", False, False), ("mean", False, True)]
)
def test_full_logits_are_not_materialized(reduction, has_bias, autocast):
    def compute_loss(head, x, labels):
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast and x.dtype is torch.float32):
            return F.cross_entropy(head(x).flatten(0, 1), labels, reduction=reduction) * 3

    head, labels = nn.Linear(12, 301, has_bias), torch.randint(301, (2 * 47,))
    labels[::5] = -100
    compiled = check(compute_loss, head, make_leaf(2, 47, 12), labels, backward=True)
    assert get_max_buffer_elements(compiled) < 94 * 301 / 2
    check(compute_loss, head, make_leaf(2, 47, 12), torch.full_like(labels, -100), backward=True, compiled=compiled)
    with pytest.raises(IndexError):
        compiled(head, make_leaf(2, 47, 12), labels.abs() + 300)


@pytest.mark.usefixtures("small_chunks")
def test_chunks_at_symbolic_sizes_behind_a_checkpoint():
    def compute_loss(head, x, labels):
        return F.cross_entropy(head(checkpoint(torch.tanh, x, use_reentrant=False)), labels)

    head, compiled = nn.Linear(12, 301), None
    for rows in (94, 125, 20):
        labels = torch.randint(301, (rows,))
        compiled = check(
            compute_loss, head, make_leaf(rows, 12), labels, backward=True, compiled=compiled, dynamic=True
        )
    assert compiled.traces == 1
    assert len(compiled.graphs[0].source.graph.find_nodes(op="call_function", target=torch.ops.aten.addmm.default)) > 3


@pytest.mark.usefixtures("small_chunks")
def test_logits_with_another_consumer_are_not_chunked():
    def reuse_logits(head, x, labels):
        return F.cross_entropy(logits := head(x), labels) + logits.square().mean(), F.cross_entropy(head(x * 2), labels)

    def round_logits(head, x, labels):
        return F.cross_entropy(head(x).half().to(x.dtype), labels)

    def normalise_columns(head, x, labels):
        return F.nll_loss(head(x).log_softmax(-2), labels)

    for function in (reuse_logits, round_logits, normalise_columns):
        check(function, nn.Linear(12, 301), make_leaf(94, 12), torch.randint(301, (94,)), backward=True)


RECURRENT = {
    "lstm": lambda: nn.LSTM(5, 18, 2, dropout=0.3, bidirectional=True, batch_first=True),
    "gru": lambda: nn.GRU(5, 18, 2, bias=False, dropout=0.3),
    "relu": lambda: nn.RNN(5, 18, nonlinearity="relu"),
}


@pytest.mark.parametrize("name", RECURRENT)
def test_the_graph_of_recurrent_layers_does_not_grow_with_the_length(name):
    model, sizes = RECURRENT[name](), set()
    with torch._dynamo.config.patch(allow_rnn=True):
        for length in (4, 7):
            x = make_leaf(3, length, 5) if model.batch_first else make_leaf(length, 3, 5)
            compiled = check(call_model, model, x, backward=True, fallbacks=None)
            sizes.add(sum(len(graph.source.graph.nodes) for graph in compiled.graphs))
    assert len(sizes) == 1
    assert {target for target in compiled.fallbacks if not target.startswith("uopc.recur")} <= set(DROPOUT_FALLBACKS)


def test_projected_lstm_dropout_and_initial_state_gradients():
    with torch._dynamo.config.patch(allow_rnn=True):
        check(call_model, nn.LSTM(5, 9, 2, dropout=0.5, proj_size=4), make_leaf(2, 3, 5), backward=True, fallbacks=None)
        check(call_model, nn.GRU(5, 9), make_leaf(4, 3, 5), make_leaf(1, 3, 9), backward=True, fallbacks=None)
        model, x = nn.LSTM(5, 9), torch.randn(4, 5)
        with torch.inference_mode():
            assert_same(Compiled(model)(x), model(x))
