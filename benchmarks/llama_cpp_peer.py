"""llama.cpp as a peer: convert a Llama from `transformers` to GGUF, and decode greedily through the C interface."""

import ctypes
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import numpy as np
import torch

FILE_TYPES = {"Q8_0": llama_cpp.LLAMA_FTYPE_MOSTLY_Q8_0, "Q4_0": llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0}
_discard_log = llama_cpp.llama_log_callback(lambda level, text, data: None)


def write_gguf(model: Any, width: str, output_directory: Path) -> Path:
    """Write `model` as a GGUF file. llama.cpp's own quantiser makes quantised files, and picks each tensor's type."""
    llama_cpp.llama_log_set(_discard_log, None)
    path = output_directory / f"{width}.gguf"
    if width != "BF16":
        settings = llama_cpp.llama_model_quantize_default_params()
        settings.ftype = FILE_TYPES[width]
        if llama_cpp.llama_model_quantize(
            bytes(write_gguf(model, "BF16", output_directory)), bytes(path), ctypes.byref(settings)
        ):
            raise RuntimeError(f"llama.cpp could not quantise to {width}")
        return path
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        # llama.cpp's rotary embedding pairs adjacent features, and that of `transformers` the two halves of a head.
        if "q_proj" in name or "k_proj" in name:
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        tensor_type = gguf.GGMLQuantizationType.BF16 if weight.ndim == 2 else gguf.GGMLQuantizationType.F32
        values = gguf.quants.quantize(weight.detach().float().numpy(), tensor_type)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), values, raw_dtype=tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


class LlamaCpp:
    def __init__(self, path: Path, context: int, vocabulary: int) -> None:
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx, settings.n_threads = context, torch.get_num_threads()
        settings.n_threads_batch = settings.n_threads
        model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
        self.context, self.vocabulary = llama_cpp.llama_init_from_model(model, settings), vocabulary

    def reset_cache(self) -> None:
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self.context), False)

    def decode_step(self, ids: list[int]) -> list[int]:
        tokens = (llama_cpp.llama_token * len(ids))(*ids)
        if llama_cpp.llama_decode(self.context, llama_cpp.llama_batch_get_one(tokens, len(ids))):
            raise RuntimeError(f"llama.cpp could not decode {len(ids)} tokens")
        logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(self.context, -1), (self.vocabulary,))
        return [int(logits.argmax())]
