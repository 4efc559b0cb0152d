"""IBM's Granite 3.1 1B-A400M Instruct (Apache 2.0) in Q8_0: a real model, with 32 experts."""

import json
from pathlib import Path

import gguf
import numpy as np
from huggingface_hub import snapshot_download

from pyllmtp.models.smollm import read_safetensors
from tests.makers.synthetic import quantize_with_ggml

REPO = "ibm-granite/granite-3.1-1b-a400m-instruct"
Q8_0 = gguf.GGMLQuantizationType.Q8_0
KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "head_count": "num_attention_heads",
    "head_count_kv": "num_key_value_heads",
    "rope_freq_base": "rope_theta",
    "layer_norm_rms_eps": "rms_norm_eps",
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "vocab_size": "vocab_size",
    "attention_scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "bos_token_id": "bos_token_id",
    "eos_token_id": "eos_token_id",
}


def write_granite(path, _llama_cpp):
    folder = Path(
        snapshot_download(REPO, allow_patterns=["*config.json", "tokenizer.json", "*.safetensors"])
    )
    config, tokenizer, settings = (
        json.loads((folder / f"{name}.json").read_bytes())
        for name in ("config", "tokenizer", "tokenizer_config")
    )
    w = gguf.GGUFWriter(path, "granitemoe")
    for key, name in KEYS.items():
        getattr(w, f"add_{key}")(config[name])
    add_tokenizer(w, tokenizer, config["vocab_size"])
    w.add_chat_template(settings["chat_template"])
    for name, values in tensors(folder, config):
        if values.ndim == 1 or "gate_inp" in name:
            w.add_tensor(name, values)
        else:
            rows = quantize_with_ggml(values.reshape(-1, values.shape[-1]), Q8_0)
            w.add_tensor(name, rows.reshape(*values.shape[:-1], -1), raw_dtype=Q8_0)
    w.write_header_to_file()
    w.write_kv_data_to_file()
    w.write_tensors_to_file()
    w.close()


def add_tokenizer(w, tokenizer, size):
    added = {token["id"]: token["content"] for token in tokenizer["added_tokens"]}
    texts = {i: text for text, i in tokenizer["model"]["vocab"].items()} | added
    kinds = gguf.TokenType.NORMAL, gguf.TokenType.CONTROL
    w.add_tokenizer_model("gpt2")
    w.add_tokenizer_pre("refact")
    w.add_token_list([texts[i] for i in range(size)])
    w.add_token_types([kinds[i in added] for i in range(size)])
    w.add_token_merges(
        [m if isinstance(m, str) else " ".join(m) for m in tokenizer["model"]["merges"]]
    )
    w.add_add_bos_token(False)


def tensors(folder, config):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GRANITE_MOE, config["num_hidden_layers"])
    n_heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    for name, values in read_safetensors(folder / "model.safetensors"):
        if "input_linear" in name:
            for part, half in zip(("gate", "up"), np.split(values, 2, axis=1), strict=True):
                yield f"blk.{name.split('.')[2]}.ffn_{part}_exps.weight", half
            continue
        if heads := n_heads.get(name.split(".")[-2]):  # ggml rotates adjacent pairs
            values = (
                values.reshape(heads, 2, -1, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
            )
        yield names.get_name(name, try_suffixes=(".weight",)), values
