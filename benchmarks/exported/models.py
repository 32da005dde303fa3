"""The models to export, each with the calls that it is checked and timed on."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.export import Dim

from benchmarks.quantisation import quantise_model
from benchmarks.suites.pretrained import MINILM, SENTENCES, embed_sentences

CONTEXT = 256
CACHE_ATTRIBUTES = ("keys", "values", "cumulative_length")


@dataclass
class ModelCase:
    module: nn.Module
    calls: dict[str, tuple[Tensor, ...]]  # In order. The first is the example, and the one that start-up is timed on.
    dynamic_shapes: Any = None


class FunctionModule(nn.Module):
    def __init__(self, function: Callable[..., Tensor], model: nn.Module) -> None:
        super().__init__()
        self.function, self.model = function, model

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.function(self.model, *inputs)


class Decoder(nn.Module):
    """Returns the logits after `ids`, which start at `position` in the sequence. The KV cache is the module's state."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        config, self.model = model.config, model
        self.cache = transformers.StaticCache(config, max_cache_len=CONTEXT)
        self.cache.early_initialization(1, config.num_key_value_heads, config.head_dim, model.dtype, model.device)
        for index, layer in enumerate(self.cache.layers):
            for name in CACHE_ATTRIBUTES:
                self.register_buffer(f"{name}_{index}", getattr(layer, name), persistent=False)

    def forward(self, ids: Tensor, position: Tensor) -> Tensor:
        for index, layer in enumerate(self.cache.layers):
            # Tracing replaces the buffers, so the cache must be pointed at the replacements.
            vars(layer).update({name: getattr(self, f"{name}_{index}") for name in CACHE_ATTRIBUTES})
            layer.cumulative_length.copy_(position)
        return self.model(input_ids=ids, past_key_values=self.cache, logits_to_keep=1).logits


def build_mlp() -> ModelCase:
    layers = nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 4)
    return ModelCase(nn.Sequential(*layers), {"1x16": (torch.randn(1, 16),)})


def build_minilm() -> ModelCase:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    batches = SENTENCES[:2], SENTENCES[:1], SENTENCES[4:5], SENTENCES * 2, [" ".join(SENTENCES * 2)] * 4
    encoded = [tokenizer(batch, padding=True, return_tensors="pt") for batch in batches]
    calls = {
        "x".join(map(str, batch_inputs.input_ids.shape)): (batch_inputs.input_ids, batch_inputs.attention_mask)
        for batch_inputs in encoded
    }
    sizes = {0: Dim("batch", min=1, max=1024), 1: Dim("length", min=1, max=512)}
    return ModelCase(
        FunctionModule(embed_sentences, transformers.AutoModel.from_pretrained(MINILM)), calls, ((sizes, sizes),)
    )


def build_resnet() -> ModelCase:
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    return ModelCase(
        FunctionModule(lambda model, x: model(x).logits, model), {"1x224x224": (torch.randn(1, 3, 224, 224),)}
    )


def build_whisper() -> ModelCase:
    model = transformers.AutoModel.from_pretrained("openai/whisper-tiny").encoder
    return ModelCase(
        FunctionModule(lambda model, x: model(x).last_hidden_state, model), {"30 s": (torch.randn(1, 80, 3000),)}
    )


def build_smollm() -> ModelCase:
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = quantise_model(transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), "int8")
    ids = transformers.AutoTokenizer.from_pretrained(name)(" ".join(SENTENCES), return_tensors="pt").input_ids
    spans = {"8 tokens": (0, 8), "64 tokens": (8, 72), "1 token": (72, 73)}
    calls = {label: (ids[:, start:end].clone(), torch.tensor(start)) for label, (start, end) in spans.items()}
    return ModelCase(Decoder(model), calls, ({1: Dim("tokens", min=1, max=CONTEXT)}, None))


MODEL_BUILDERS = {
    "mlp": build_mlp,
    "minilm": build_minilm,
    "resnet": build_resnet,
    "whisper": build_whisper,
    "smollm": build_smollm,
}


def build_model_case(name: str) -> ModelCase:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    model_case = MODEL_BUILDERS[name]()
    model_case.module.eval().requires_grad_(False)
    return model_case
