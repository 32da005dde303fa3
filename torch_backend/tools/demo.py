"""`uopc demo`: compile a small transformer, check it against eager, and time it against Inductor."""

import copy
import statistics
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .checker.rounding import describe_difference

Model = Callable[[Tensor], Tensor]

LAYERS, WIDTH, HEADS = 4, 384, 6
BATCH, TOKENS = 4, 100
REPETITIONS = 21  # Enough for the median to ignore a few outliers.


class Block(nn.Module):
    """Causal self-attention and an MLP, each with a pre-layer-norm and a residual connection."""

    def __init__(self) -> None:
        super().__init__()
        self.query_key_value = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.projection = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.query_key_value(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.projection(attended.transpose(1, 2).flatten(2))
        output: Tensor = x + self.mlp(x)
        return output


def _time_call(model: Model, x: Tensor) -> float:
    start = time.perf_counter()
    model(x)
    return time.perf_counter() - start


def _compile_model(model: Model, x: Tensor, backend: str) -> tuple[Model, float]:
    """Return `model` compiled with `backend`, and the seconds that its first call took."""
    print(f"Compiling with {backend}...", flush=True)
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    return compiled, _time_call(compiled, x)


def _check_accuracy(compiled: Model, model: nn.Module, x: Tensor) -> None:
    actual, expected, reference = compiled(x), model(x), copy.deepcopy(model).double()(x.double())
    if mismatch := describe_difference(actual, expected, lambda: reference):
        raise AssertionError(f"the result {mismatch}")
    error, eager_error = (actual - reference).abs().max(), (expected - reference).abs().max()
    print(f"The result matches eager's. Largest error against float64: {error:.1e}, and eager's {eager_error:.1e}.")


def main(backend: str = "uopc") -> None:
    torch.manual_seed(0)
    model = nn.Sequential(*(Block() for _ in range(LAYERS))).eval().requires_grad_(False)
    x = torch.randn(BATCH, TOKENS, WIDTH)
    print(f"A transformer of {LAYERS} blocks on {BATCH} x {TOKENS} tokens, float32, {torch.get_num_threads()} threads.")

    candidates: dict[str, tuple[Model, float]] = {"eager": (model, _time_call(model, x))}
    torch.compile(model, backend="eager")(x)  # Keeps Dynamo's start-up time out of the first backend's timing.
    candidates[backend] = _compile_model(model, x, backend)
    _check_accuracy(candidates[backend][0], model, x)
    try:
        candidates["inductor"] = _compile_model(model, x, "inductor")
    except Exception as error:  # Inductor needs a C++ compiler, unlike uopc.
        print(f"Inductor cannot run here, so it is skipped: {str(error).strip().splitlines()[0]}")

    samples = [{name: _time_call(run, x) for name, (run, _) in candidates.items()} for _ in range(REPETITIONS)]
    medians = {name: statistics.median(sample[name] for sample in samples) for name in candidates}
    print(f"\n{'':10}{'first call':>12}{'later calls':>14}{'speed':>8}")
    for name, (_, first_call_seconds) in candidates.items():
        speedup = medians["eager"] / medians[name]
        print(f"{name:10}{first_call_seconds:10.2f} s{medians[name] * 1e3:11.2f} ms{speedup:7.2f}x")
    print("\nBoth compilers keep a cache on disk, so first calls are shorter when this runs again.")


if __name__ == "__main__":
    main()
