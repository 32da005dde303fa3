"""CUDA graph replay must not change observable behaviour. Only the test of the eligibility rules needs no GPU."""

import copy
import threading

import pytest
import torch
from torch import nn

from tests.codegen.targets.gpu.emulation import emulate_gpu
from tests.support import Compiled
from uopc.runtime.gpu import replay, replay_rules

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
CALL_COUNT = 7


@pytest.fixture
def replayers(monkeypatch, only_new_threads):
    instances, original_init = [], replay.Replayer.__init__

    def record_instance(self, *args, **kwargs):
        instances.append(self)
        original_init(self, *args, **kwargs)

    monkeypatch.setattr(replay.Replayer, "__init__", record_instance)
    monkeypatch.setattr(replay, "LAUNCH_BOUND", float("inf"))  # So that the GPU's load cannot affect the decision.
    torch.compiler.reset()
    return instances


def build_model(dropout=0.0):
    torch.manual_seed(0)
    blocks = [(nn.Linear(96, 96), nn.LayerNorm(96), nn.GELU(), nn.Dropout(dropout)) for _ in range(4)]
    return nn.Sequential(*(layer for block in blocks for layer in block)).cuda()


def make_batch(row_count=32):
    torch.cuda.current_stream().synchronize()  # A call is recorded only once its timing is known.
    return torch.randn(row_count, 96, device="cuda")


def compile_model(function, **settings):
    return torch.compile(function, backend="uopc", **{"fullgraph": True, **settings})


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@needs_gpu
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_outputs_stay_valid(replayers, mode):
    model = build_model()
    compiled = compile_model(model)
    with mode():
        retained = [(x := make_batch(), compiled(x)) for _ in range(CALL_COUNT)]
        for x, y in retained:
            assert_close(y, model(x))
    assert replayers[0].replay_count >= 4
    assert replayers[0].recording_count == 1


@needs_gpu
@torch.no_grad()
def test_rejected_timing_is_measured_again(replayers, monkeypatch):
    compiled, replays = compile_model(build_model()), []
    for bound in (-1e9, float("inf")):
        monkeypatch.setattr(replay, "LAUNCH_BOUND", bound)
        for _ in range(2 * CALL_COUNT):
            compiled(make_batch())
        replays.append(replayers[0].replay_count > 0)
    assert replays == [False, True]


@needs_gpu
def test_cuda_graphs_option_disables_replay(replayers):
    compile_model(build_model(), options={"cuda_graphs": False})(make_batch())
    assert replayers == []


@needs_gpu
@torch.no_grad()
def test_replay_reads_mutated_and_reallocated_parameters(replayers):
    model, x, old_weights = build_model(), make_batch(), []
    compiled = compile_model(model)
    for call in range(3 * CALL_COUNT):
        model[0].weight.data.mul_(1.01)
        if call % CALL_COUNT == CALL_COUNT - 1:
            old_weights.append(model[4].weight.data)
            model[4].weight.data = torch.randn_like(model[4].weight)
        assert_close(compiled(x), model(x))
    assert replayers[0].recording_count >= 2


@needs_gpu
@torch.no_grad()
def test_aliases_and_mutations_match_eager(replayers):
    model = build_model()

    def run_step(x, cache, position, broadcast_row):
        y = model(x + broadcast_row)
        cache.index_copy_(0, position, y[:1])
        return y, y[2:, 3:].t(), x[1:], x, cache.sum(0), y.argmax(1)

    compiled, caches = compile_model(run_step), [torch.zeros(CALL_COUNT, 96, device="cuda") for _ in range(2)]
    retained = []
    for call in range(CALL_COUNT):
        x, position = make_batch(33)[1:], torch.tensor([call], device="cuda")
        broadcast_row = make_batch(1).expand(32, 96)
        retained.append((x, position, broadcast_row))
        actual = compiled(x, caches[0], position, broadcast_row)
        expected = run_step(x, caches[1], position, broadcast_row)
        assert_close((actual, caches[0]), (expected, caches[1]))
        assert actual[1].data_ptr() == actual[0][2:, 3:].data_ptr()
        assert actual[2].data_ptr() == x[1:].data_ptr()
        assert actual[3] is x
    assert replayers[0].replay_count >= 3


@needs_gpu
def test_rng_state_advances_as_in_eager(replayers):
    model, x = build_model(dropout=0.5).requires_grad_(False), make_batch()
    runs = []
    for function in (compile_model(model), model):
        torch.manual_seed(1)
        runs.append([(function(x).cpu(), torch.rand(3, device="cuda")) for _ in range(CALL_COUNT)])
    assert_close(*runs)
    assert replayers[0].replay_count >= 4


@needs_gpu
def test_two_forwards_before_one_backward(replayers):
    model = build_model()
    eager_model = copy.deepcopy(model)
    compiled, retained = compile_model(model), []
    for _ in range(CALL_COUNT + 3):
        retained += (a := make_batch(), b := make_batch())
        for function, module in ((compiled, model), (eager_model, eager_model)):
            module.zero_grad()
            (function(a) * function(b)).mean().backward()
        assert_close([p.grad for p in model.parameters()], [p.grad for p in eager_model.parameters()])
    assert [replayer.replay_count > 0 for replayer in replayers] == [True, True]


@needs_gpu
@torch.no_grad()
def test_replay_on_two_streams(replayers):
    model, streams, retained = build_model(), [torch.cuda.Stream() for _ in range(2)], []
    compiled, inputs = compile_model(model), [make_batch() for _ in range(60)]
    for call, x in enumerate(inputs):
        if call < 2 * CALL_COUNT:
            torch.cuda.synchronize()
        with torch.cuda.stream(streams[call % 2]):
            if call in (20, 21):
                torch.cuda._sleep(50_000_000)  # So that both queues fill, and then run at once.
            retained.append(compiled(x))
    torch.cuda.synchronize()
    assert_close(retained, [model(x) for x in inputs])
    assert replayers[0].recording_count == 2
    assert replayers[0].replay_count > 50


@needs_gpu
@torch.no_grad()
def test_replay_with_pin_memory_thread(replayers):
    model, data = build_model(), torch.randn(32 * 40, 96)
    compiled = compile_model(model)
    for x in torch.utils.data.DataLoader(data, 32, num_workers=1, pin_memory=True, prefetch_factor=8):
        x = x.cuda(non_blocking=True)
        assert_close(compiled(x), model(x))
    assert replayers[0].replay_count > 30


@needs_gpu
@torch.no_grad()
def test_replay_from_two_threads(replayers):
    model, retained = build_model(), []
    compiled = compile_model(model)
    compiled(make_batch())

    @torch.no_grad()
    def run_calls():
        for _ in range(50):
            retained.append((x := make_batch(), compiled(x)))
            torch.cuda.synchronize()

    threads = [threading.Thread(target=run_calls) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(retained) == 100
    assert_close([y for _, y in retained], [model(x) for x, _ in retained])


@needs_gpu
@torch.no_grad()
def test_memory_is_bounded_when_sizes_vary(replayers):
    model, reserved = build_model(), []
    compiled = compile_model(model, dynamic=True)
    for row_count in range(50, 50 + 3 * replay.MAX_RECORDINGS):
        for _ in range(4):
            assert_close(compiled(x := make_batch(row_count)), model(x))
        reserved.append(torch.cuda.memory_reserved())
    assert sum(replayer.recording_count for replayer in replayers) == replay.MAX_RECORDINGS
    assert reserved[-1] - reserved[2] <= 8 << 20


@needs_gpu
@torch.no_grad()
def test_call_inside_user_graph_capture(replayers):
    model, x, graph, stream = build_model(), make_batch(), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    compiled = compile_model(lambda x: model(x).sum(0) + x.t().sum())
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(CALL_COUNT):
            compiled(x)
            stream.synchronize()
    with torch.cuda.graph(graph, stream=stream):
        y = compiled(x)
    x.copy_(make_batch())
    graph.replay()
    torch.testing.assert_close(y, model(x).sum(0) + x.sum(), atol=1e-3, rtol=1e-4)


@needs_gpu
def test_failed_capture_falls_back(replayers, monkeypatch):
    monkeypatch.setattr(replay_rules, "_is_capturable", lambda *_: True)
    model = build_model(dropout=0.5).requires_grad_(False)

    def run_with_host_sync(x):
        return scale_with_host_sync(model(x))

    for function in (run_with_host_sync, model):
        compiled = compile_model(function)
        for call in range(CALL_COUNT):
            x, results = make_batch(), []
            for callee in (compiled, function):
                torch.manual_seed(call)
                results.append(callee(x))
            assert_close(*results)
        torch.cuda.empty_cache()
    assert [(replayer.replay_count > 0, replayer.recording_count) for replayer in replayers] == [
        (False, replay.MAX_RECORDINGS),
        (True, 1),
    ]


@torch.library.custom_op("uopc_replay_test::opaque", mutates_args=())
def scale_with_host_sync(x: torch.Tensor) -> torch.Tensor:
    return x * (x[0, 0].item() > 0)


scale_with_host_sync.register_fake(torch.empty_like)


def apply_matmuls(x, weight):
    for _ in range(4):
        x = (x @ weight).relu()
    return x


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (apply_matmuls, (set(), False)),
        (lambda x, weight: x.add_(apply_matmuls(x, weight)), ({0}, False)),
        (lambda x, weight: torch.rand_like(x) + apply_matmuls(x, weight), (set(), True)),
        (lambda x, weight: x @ weight, None),
        (lambda x, weight: scale_with_host_sync(apply_matmuls(x, weight)), None),
        (lambda x, weight: torch.linalg.pinv(apply_matmuls(x, weight)), None),
    ],
)
def test_replay_eligibility_rules(function, expected):
    with emulate_gpu("cuda:sm_90"):
        compiled = Compiled(function)
        compiled(torch.randn(64, 64), torch.randn(64, 64))
    graph = replay_rules.analyze_replayability(compiled.graphs[0].plan, {torch.device("cuda", 0)})
    assert (graph and (graph.written, graph.is_random)) == expected
