"""Fine-tune a text classifier, with its forward and backward passes compiled. Needs `pip install transformers`."""

import argparse

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import uopc

LABELS = ["billing", "delivery"]
TRAINING_EXAMPLES = [
    ("I was charged twice for one order.", 0),
    ("The invoice shows the wrong amount.", 0),
    ("Please refund the fee on my card.", 0),
    ("Why did my monthly price go up?", 0),
    ("My parcel has not arrived yet.", 1),
    ("The courier left the box at the wrong door.", 1),
    ("Tracking has not moved for a week.", 1),
    ("Can you ship it to my new address?", 1),
]
TEST_TEXTS = ["There is a payment on my statement that I do not know.", "The package is stuck at the depot."]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--model", default="distilbert/distilbert-base-uncased")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    model = AutoModelForSequenceClassification.from_pretrained(arguments.model, num_labels=len(LABELS)).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    compiled_model = torch.compile(model, backend="uopc")

    texts, labels = zip(*TRAINING_EXAMPLES, strict=True)
    batch = tokenizer(list(texts), padding=True, return_tensors="pt")
    for step in range(1, arguments.steps + 1):
        loss = compiled_model(**batch, labels=torch.tensor(labels)).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step:2}: loss {loss.item():.4f}")

    with torch.no_grad():  # `compiled_model` shares its parameters with `model`, so both are trained.
        logits = model.eval()(**tokenizer(TEST_TEXTS, padding=True, return_tensors="pt")).logits
    for text, label in zip(TEST_TEXTS, logits.argmax(-1), strict=True):
        print(f"{LABELS[label]:9} {text}")
    print(f"uopc generated {uopc.statistics().kernels} kernels.")


if __name__ == "__main__":
    main()
