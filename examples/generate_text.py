"""Continue a prompt with a compiled language model. Needs `pip install transformers`."""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import uopc


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The best thing about a compiler is")
    parser.add_argument("--tokens", type=int, default=30)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    arguments = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    model = AutoModelForCausalLM.from_pretrained(arguments.model).eval()

    # `generate` calls `forward` on the model itself, so `torch.compile(model).generate` would compile nothing.
    # The key-value cache grows with each token. `dynamic=True` makes its length symbolic from the first call.
    model.forward = torch.compile(model.forward, backend="uopc", dynamic=True)

    prompt = tokenizer(arguments.prompt, return_tensors="pt")
    tokens = model.generate(
        **prompt, max_new_tokens=arguments.tokens, do_sample=False, pad_token_id=tokenizer.eos_token_id
    )
    print(tokenizer.decode(tokens[0]))
    print(f"uopc generated {uopc.statistics().kernels} kernels.")


if __name__ == "__main__":
    main()
