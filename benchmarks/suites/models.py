"""Whole `transformers` architectures, built from their configs with random weights."""

from inspect import signature
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from benchmarks.case import (
    Case,
    Compiler,
    Input,
    Setup,
    Step,
    declare_inference,
    declare_integers,
    declare_module,
    declare_normal,
    format_case_name,
)

VOCABULARY = 30_000  # Token ids below this are valid in every model here.
CACHE_LENGTH = 128
DECODED_TOKENS = 8
# Renamed within transformers 5.
CACHE_KEYWORD = "cache" if "cache" in signature(transformers.GPT2Model.forward).parameters else "past_key_values"

MINILM = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
LLAMA = {  # The widths of SmolLM2-135M, with 8 of its 30 layers.
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 8,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
}


def declare_architecture(name: str, **config: Any) -> Input:
    def build_model() -> nn.Module:
        model_class = getattr(transformers, name)
        return model_class(model_class.config_class(**config))

    return declare_module(build_model)


def _build_whisper_encoder() -> nn.Module:
    return transformers.WhisperModel(transformers.WhisperConfig(decoder_layers=1)).encoder  # The default size is tiny.


def calibrate_batch_norms(model_input: Input) -> Input:
    """Set the batch norm statistics from random images. Without them, activations vanish or explode with depth."""

    def build_model() -> nn.Module:
        model = model_input.build().train()
        for layer in model.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.momentum = 1.0
        with torch.no_grad():
            model(torch.randn(2, 3, 224, 224))
        return model

    return declare_module(build_model)


def run_encoder(model: nn.Module, x: Tensor) -> Tensor:
    return model(x).last_hidden_state


def run_padded_encoder(model: nn.Module, ids: Tensor, padding: Tensor) -> Tensor:
    return model(ids, attention_mask=padding != 0).last_hidden_state


def run_prefill(model: nn.Module, ids: Tensor) -> Tensor:
    return model(ids, use_cache=False, logits_to_keep=1).logits


def compute_next_logits(model: nn.Module, token: Tensor, cache: Any) -> Tensor:
    return model(token, use_cache=True, **{CACHE_KEYWORD: cache}).logits


def decode_token(model: nn.Module, token: Tensor, past: Tensor) -> list[Tensor]:
    """Decode one token, with the KV cache passed in and out as tensors, so that other runtimes can load it too."""
    cache = transformers.DynamicCache()
    for layer, (keys, values) in enumerate(past):
        cache.update(keys, values, layer)
    logits = compute_next_logits(model, token, cache)
    return [logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))]


def declare_decoding(name: str, model: Input, batch: int) -> Case:
    """Declare token-by-token decoding with a static KV cache that is updated in place."""

    def build_step(compiler: Compiler, model: nn.Module, tokens: Tensor) -> Step:
        cache = transformers.StaticCache(model.config, max_cache_len=CACHE_LENGTH)
        compute_next_logits(model, tokens[0], cache)  # Allocates the cache.
        compiled = compiler(compute_next_logits)

        def run_step() -> list[Tensor]:
            cache.reset()
            return [compiled(model, token, cache).clone() for token in tokens]  # CUDA graphs reuse their outputs.

        return run_step

    tokens = declare_integers(VOCABULARY, DECODED_TOKENS, batch, 1)
    return Case(f"{name} decode {DECODED_TOKENS} tokens", build_step, (model, tokens), passes=DECODED_TOKENS)


def declare_fine_tuning(name: str, *inputs: Input, steps: int = 1) -> Case:
    """Declare `steps` SGD steps on a classifier. The model is compiled and the optimizer is not; dropout is off."""

    def build_step(compiler: Compiler, model: nn.Module, ids: Tensor, labels: Tensor) -> Step:
        compute_loss = compiler(lambda: model(ids, labels=labels).loss)
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

        def run_step() -> Any:
            losses = []
            for _ in range(steps):
                loss = compute_loss()
                loss.backward()
                losses.append(loss.detach().clone())
                optimizer.step()
                optimizer.zero_grad()
            return losses, model

        return run_step

    return Case(format_case_name(name, inputs), build_step, inputs, grad=True, stateful=True, peak_memory=True)


def build_cases(setup: Setup) -> list[Case]:
    def declare_tokens(batch: int, length: int) -> Input:
        return declare_integers(VOCABULARY, batch, length)

    images = declare_normal(setup.select_size(1, 64), 3, 224, 224)
    gpt2, llama = declare_architecture("GPT2LMHeadModel"), declare_architecture("LlamaForCausalLM", **LLAMA)
    table = [
        ("bert", run_encoder, declare_architecture("BertModel"), declare_tokens(1, 128)),
        (
            "minilm",
            run_padded_encoder,
            declare_architecture("BertModel", **MINILM),
            declare_tokens(8, 45),
            declare_integers(8, 8, 45),
        ),
        (
            "distilbert",
            run_encoder,
            declare_architecture("DistilBertModel"),
            declare_tokens(2, setup.create_size_sampler()(60, 140)),
        ),
        ("t5 encoder", run_encoder, declare_architecture("T5EncoderModel"), declare_tokens(2, 100)),
        ("gpt2 prefill", run_prefill, gpt2, declare_tokens(1, 128)),
        ("gpt2 decode one", decode_token, gpt2, declare_tokens(1, 1), declare_normal(12, 2, 1, 12, CACHE_LENGTH, 64)),
        ("llama prefill", run_prefill, llama, declare_tokens(1, 200)),
        ("llama decode one", decode_token, llama, declare_tokens(1, 1), declare_normal(8, 2, 1, 3, CACHE_LENGTH, 64)),
        ("resnet-50", run_encoder, calibrate_batch_norms(declare_architecture("ResNetModel")), images),
        ("mobilenet-v2", run_encoder, calibrate_batch_norms(declare_architecture("MobileNetV2Model")), images),
        ("convnext-tiny", run_encoder, declare_architecture("ConvNextModel", layer_scale_init_value=0.1), images),
        ("vit-base", run_encoder, declare_architecture("ViTModel"), images),
        (
            "whisper-tiny encoder",
            run_encoder,
            declare_module(_build_whisper_encoder),
            declare_normal(setup.select_size(1, 16), 80, 3000),
        ),
    ]
    batch, classifier = setup.select_size(4, 32), declare_architecture("DistilBertForSequenceClassification")
    return [
        *(declare_inference(*row) for row in table),
        declare_decoding("gpt2", gpt2, 1),
        declare_decoding("llama", llama, 1),
        declare_fine_tuning(
            "distilbert fine-tuning", classifier, declare_tokens(batch, 128), declare_integers(2, batch)
        ),
    ]
