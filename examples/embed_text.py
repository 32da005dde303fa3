"""Rank passages by similarity to a query, with a compiled sentence encoder. Needs `pip install transformers`."""

import argparse

import torch
import torch.nn.functional as F
from transformers import AutoModel, AutoTokenizer

import uopc

PASSAGES = [
    "The oven should be hot before the bread goes in.",
    "Fusing operators saves trips to memory, so the model runs in less time.",
    "The last train to the coast leaves at ten.",
    "Cats sleep for most of the day.",
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("query", nargs="?", default="How can a neural network be made faster?")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    arguments = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    encoder = AutoModel.from_pretrained(arguments.model).eval()

    # With symbolic sizes, one graph handles batches of any shape. The pooling is compiled with the model.
    @torch.compile(backend="uopc", dynamic=True)
    def embed_tokens(input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        hidden_states = encoder(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
        return F.normalize((hidden_states * attention_mask[..., None]).sum(1), dim=-1)

    batch = tokenizer([arguments.query, *PASSAGES], padding=True, truncation=True, return_tensors="pt")
    with torch.no_grad():
        embeddings = embed_tokens(batch["input_ids"], batch["attention_mask"])
    similarities = (embeddings[1:] @ embeddings[0]).tolist()
    for similarity, passage in sorted(zip(similarities, PASSAGES, strict=True), reverse=True):
        print(f"{similarity:5.2f}  {passage}")
    print(f"uopc generated {uopc.statistics().kernels} kernels.")


if __name__ == "__main__":
    main()
