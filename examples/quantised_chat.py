"""Quantise a language model with torchao, and answer a question. Needs `pip install torchao transformers`."""

import argparse
import time

import torch
from torchao import quantization
from transformers import AutoModelForCausalLM, AutoTokenizer, StaticCache

QUANTISATION_CONFIGS = {
    4: quantization.IntxWeightOnlyConfig(torch.int4, quantization.PerGroup(32)),
    8: quantization.Int8WeightOnlyConfig(),
}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question", nargs="?", default="What does a compiler do?")
    parser.add_argument("--bits", type=int, choices=QUANTISATION_CONFIGS, default=8)
    parser.add_argument("--tokens", type=int, default=60)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.bfloat16).eval()
    quantization.quantize_(
        model,
        QUANTISATION_CONFIGS[arguments.bits],
        lambda layer, _: isinstance(layer, torch.nn.Linear | torch.nn.Embedding),
    )

    chat = [{"role": "user", "content": arguments.question}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").input_ids
    cache = StaticCache(model.config, max_cache_len=prompt.shape[1] + arguments.tokens)

    def predict_next_token(input_ids: torch.Tensor) -> torch.Tensor:
        return model(input_ids=input_ids, past_key_values=cache, logits_to_keep=1).logits.argmax(-1)

    # The prefill runs once, so only the decode step is compiled. The weights are constant, so they can be frozen.
    decode_token = torch.compile(predict_next_token, backend="uopc", options={"freezing": True})
    answer_tokens = [predict_next_token(prompt)]
    answer_tokens.append(decode_token(answer_tokens[-1]))  # This call compiles, so it is not timed.
    start = time.perf_counter()
    while len(answer_tokens) < arguments.tokens and answer_tokens[-1] != tokenizer.eos_token_id:
        answer_tokens.append(decode_token(answer_tokens[-1]))
    elapsed_seconds = time.perf_counter() - start
    print(tokenizer.decode(torch.cat(answer_tokens, 1)[0], skip_special_tokens=True))
    print(f"{(len(answer_tokens) - 2) / elapsed_seconds:.0f} tokens a second")


if __name__ == "__main__":
    main()
