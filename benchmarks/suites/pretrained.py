"""Published models, used as their users do. The first run downloads them from the Hugging Face Hub."""

import torch
import torch.nn.functional as F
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
)
from benchmarks.suites.models import declare_fine_tuning

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
DISTILGPT2 = "distilbert/distilgpt2"
DISTILBERT = "distilbert/distilbert-base-uncased"
NEW_TOKENS = 20
SENTENCES = [
    "The ferry leaves at dawn.",
    "A compiler turns a program into one that a machine can run.",
    "Rain is expected over the hills by late afternoon, with clear skies to follow during the night.",
    "She repaired the bicycle.",
    "When the harvest was in, the whole village gathered in the square to eat, to argue about the price of grain, "
    "and to dance until the lamps went out.",
    "Nobody had told the librarian that the roof was leaking again.",
]


def declare_pretrained(class_name: str, name: str) -> Input:
    def load_model() -> nn.Module:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        with torch.device("cpu"):
            return getattr(transformers, class_name).from_pretrained(name)

    return declare_module(load_model)


def declare_tokenized(name: str, batches: list[list[str]]) -> Input:
    """Declare the token ids and the attention mask of each of `batches`."""

    def tokenize_batches() -> list[tuple[Tensor, Tensor]]:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        encoded = [tokenizer(batch, padding=len(batch) > 1, return_tensors="pt") for batch in batches]
        return [(batch.input_ids, batch.attention_mask) for batch in encoded]

    return Input(tokenize_batches)


def embed_sentences(model: nn.Module, ids: Tensor, mask: Tensor) -> Tensor:
    states, weights = model(ids, attention_mask=mask).last_hidden_state, mask[..., None]
    return F.normalize((states * weights).sum(1) / weights.sum(1))


def build_embedding_step(compiler: Compiler, model: nn.Module, batches: list[tuple[Tensor, Tensor]]) -> Step:
    compiled = compiler(embed_sentences)
    return lambda: [compiled(model, *batch).clone() for batch in batches]


def build_generation_step(compiler: Compiler, model: nn.Module, prompts: list[tuple[Tensor, Tensor]]) -> Step:
    model.forward = compiler(model.forward)  # Compiling the model itself would leave `generate` eager.
    [(ids, mask)] = prompts
    settings = {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS, "do_sample": False}

    def run_step() -> tuple[Tensor, Tensor]:
        output = model.generate(ids, attention_mask=mask, output_logits=True, return_dict_in_generate=True, **settings)
        return output.sequences, torch.stack(output.logits)

    return run_step


def build_cases(setup: Setup) -> list[Case]:
    batches = [SENTENCES[:2], SENTENCES[1:4], SENTENCES * 2, SENTENCES[3:], SENTENCES[:4] * 4]
    minilm = declare_pretrained("AutoModel", MINILM), declare_tokenized(MINILM, batches)
    distilgpt2 = declare_pretrained("AutoModelForCausalLM", DISTILGPT2), declare_tokenized(DISTILGPT2, [SENTENCES[1:2]])
    resnet = declare_pretrained("AutoModelForImageClassification", "microsoft/resnet-50")
    distilbert = declare_pretrained("AutoModelForSequenceClassification", DISTILBERT)
    ids = Input(lambda: declare_tokenized(DISTILBERT, [SENTENCES]).build()[0][0])
    return [
        Case(f"all-MiniLM-L6-v2 {len(batches)} batch shapes", build_embedding_step, minilm, changing_shapes=True),
        Case(
            f"distilgpt2 generate {NEW_TOKENS} tokens",
            build_generation_step,
            distilgpt2,
            passes=NEW_TOKENS,
            stateful=True,
            changing_shapes=True,
        ),
        declare_inference(
            "resnet-50", lambda model, x: model(x).logits, resnet, declare_normal(setup.select_size(2, 64), 3, 224, 224)
        ),
        declare_fine_tuning(
            "distilbert fine-tuning 3 steps, batch", distilbert, ids, declare_integers(2, len(SENTENCES)), steps=3
        ),
    ]
