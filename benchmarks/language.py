"""Benchmark a language model against llama.cpp: prefill of a prompt, then greedy decoding over a static cache.

llama.cpp must be built for this processor: CMAKE_ARGS="-DGGML_NATIVE=ON" pip install llama-cpp-python gguf
"""

import argparse
import json
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

import uopc
from benchmarks.llama_cpp_peer import LlamaCpp, write_gguf
from benchmarks.quantisation import quantise_model
from benchmarks.runner import count_bytes
from uopc.timing import measure_seconds_per_call
from uopc.tools.report import limits

PEER_FORMATS = {"bfloat16": "BF16", "int8": "Q8_0", "dynamic int8": "Q8_0", "int4": "Q4_0"}
TEXT = "The ferry leaves at dawn, and nobody had told the librarian that the roof was leaking again. "


class GreedyDecoder:
    """A greedy decoder with the interface of `LlamaCpp`, for a model from `transformers`."""

    def __init__(self, model: Any, context: int, batch: int, compiler: Callable[..., Any]) -> None:
        config, self.batch = model.config, batch
        self.cache = cache = transformers.StaticCache(config, max_cache_len=context)
        cache.early_initialization(batch, config.num_key_value_heads, config.head_dim, model.dtype, model.device)

        def predict_next_token(ids: Tensor) -> Tensor:
            return model(input_ids=ids, past_key_values=cache, logits_to_keep=1).logits.argmax(-1)

        self.next_token = compiler(predict_next_token)

    def reset_cache(self) -> None:
        self.cache.reset()

    def decode_step(self, ids: list[int]) -> list[int]:
        return self.next_token(torch.tensor([ids] * self.batch))[0].tolist()


def measure_token_rates(runner: Any, prompt: list[int], steps: int) -> tuple[float, float]:
    """Return the tokens per second of the prefill and of decoding."""
    runner.reset_cache()
    start = time.perf_counter()
    token = runner.decode_step(prompt)
    middle = time.perf_counter()
    for _ in range(steps):
        token = runner.decode_step(token)
    return len(prompt) / (middle - start), steps / (time.perf_counter() - middle)


def measure_generate_rate(model: Any, prompt: list[int], steps: int) -> float:
    """Return the tokens per second of `model.generate_kernel`, excluding the prefill."""

    def time_generate(count: int) -> float:
        start = time.perf_counter()
        settings = {"cache_implementation": "static", "do_sample": False, "disable_compile": True}
        model.generate(torch.tensor([prompt]), min_new_tokens=count, max_new_tokens=count, **settings)
        return time.perf_counter() - start

    time_generate(steps + 1), time_generate(1)
    return steps / (min(time_generate(steps + 1) for _ in range(2)) - min(time_generate(1) for _ in range(2)))


def benchmark_format(width: str, arguments: argparse.Namespace, output_directory: Path) -> tuple[float, float]:
    def compile_function(function: Any) -> Any:
        guard_options = {"guard_filter_fn": torch.compiler.skip_guard_on_all_nn_modules_unsafe}
        options = arguments.options | (guard_options if arguments.skip_guards else {})
        return torch.compile(function, backend="uopc", fullgraph=True, dynamic=False, options=options)

    torch.compiler.reset()
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.bfloat16).eval()
    prompt = transformers.AutoTokenizer.from_pretrained(arguments.model)(TEXT * 50).input_ids[: arguments.prompt]
    context = len(prompt) + arguments.steps
    peer = LlamaCpp(write_gguf(model, PEER_FORMATS[width], output_directory), context, model.config.vocab_size)
    decoder = GreedyDecoder(quantise_model(model, width), context, arguments.batch, compile_function)
    fallback_count = uopc.statistics().fallbacks.total()
    measure_token_rates(decoder, prompt, 2)
    assert uopc.statistics().fallbacks.total() == fallback_count, "an operator fell back to ATen"
    samples, bandwidths = defaultdict(list), []
    read_memory, read_bytes = limits.build_read_benchmark(torch.ones(1 << 26))
    for _ in range(arguments.turns):
        for runner in (peer, decoder):
            samples[runner].append(measure_token_rates(runner, prompt, arguments.steps))
        bandwidths.append(read_bytes / measure_seconds_per_call(read_memory, 10, model.device))
    peer_rates, uopc_rates = (
        [statistics.median(rates) for rates in zip(*samples[runner], strict=True)] for runner in (peer, decoder)
    )
    weight_bytes_per_second = uopc_rates[1] * count_bytes(
        [layer for layer in model.modules() if isinstance(layer, torch.nn.Linear)]
    )
    line = (
        f"{width:13} prompt {uopc_rates[0]:6.0f} against {peer_rates[0]:6.0f} tokens/s,"
        f" {uopc_rates[0] / peer_rates[0]:.2f}x;"
        f" decoding {uopc_rates[1]:5.1f} against {peer_rates[1]:5.1f}, {uopc_rates[1] / peer_rates[1]:.2f}x;"
        f" {weight_bytes_per_second / statistics.median(bandwidths):.0%} of the bandwidth"
    )
    if arguments.generate:
        model.forward = compile_function(model.forward)
        line += f"; generate {measure_generate_rate(model, prompt, arguments.steps):.1f}"
    print(line, flush=True)
    return uopc_rates[0] / peer_rates[0], uopc_rates[1] / peer_rates[1]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.language", description=__doc__)
    add = parser.add_argument
    add("--widths", nargs="+", choices=PEER_FORMATS, default=["bfloat16", "int8", "int4"])
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a model of the Llama architecture")
    add("--prompt", type=int, default=256, help="prompt length in tokens")
    add("--steps", type=int, default=64)
    add("--batch", type=int, default=1, help="batch size for uopc only; a step counts as one token")
    add("--turns", type=int, default=5)
    add("--options", type=json.loads, default={}, metavar="JSON")
    add("--skip-guards", action="store_true", help="have Dynamo skip its guards on modules")
    add("--generate", action="store_true", help="time `model.generate` too")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with torch.no_grad(), tempfile.TemporaryDirectory() as output_directory:
        ratios = [benchmark_format(width, arguments, Path(output_directory)) for width in arguments.widths]
    prompt, decoding = map(statistics.geometric_mean, zip(*ratios, strict=True))
    print(f"geometric means: prompt {prompt:.2f}x, decoding {decoding:.2f}x")


if __name__ == "__main__":
    main()
