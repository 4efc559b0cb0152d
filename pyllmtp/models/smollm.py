"""Convert a SmolLM2 checkpoint to a Q8_0 GGUF, with or without a head, using only numpy.

llama.cpp's `llama` architecture has no MTP layer, so the file says `glm4moe`, whose dense layers
are the same mathematics. Its head must be a mixture of experts: ours has one empty routed expert,
and its trained FFN as the shared one.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

_EXPERT_WIDTH = 32
_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "post_attention_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}
Tensors = Iterator[tuple[str, NDArray[Any]]]


def convert(checkpoint: Path, out: Path, head: Path | None = None) -> None:
    config = _read_json(checkpoint / "config.json")
    layers, n_embd = config["num_hidden_layers"], config["hidden_size"]
    tensors = dict(_trunk(checkpoint / "model.safetensors"))
    writer = gguf.GGUFWriter(out, "glm4moe")
    writer.add_block_count(layers + bool(head))
    writer.add_leading_dense_block_count(layers)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(n_embd)
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(n_embd // config["num_attention_heads"])
    writer.add_expert_count(1)
    writer.add_expert_used_count(1)
    writer.add_expert_feed_forward_length(_EXPERT_WIDTH)
    block = dict(_head(head, n_embd)) if head else {}
    writer.add_expert_shared_count(len(block.get("ffn_up_shexp.weight", ())) // _EXPERT_WIDTH)
    if head:
        writer.add_nextn_predict_layers(1)
        tensors |= {f"blk.{layers}.{name}": data for name, data in block.items()}
    _add_tokenizer(writer, checkpoint, config)
    for name, data in tensors.items():
        quantized = gguf.GGMLQuantizationType.Q8_0 if data.dtype == np.uint8 else None
        writer.add_tensor(name, data, raw_dtype=quantized)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def read_safetensors(path: Path) -> Tensors:
    """For bfloat16, which the safetensors package cannot hand to numpy."""
    file = np.memmap(path, np.uint8, "r")
    start = 8 + int.from_bytes(file[:8].tobytes(), "little")
    for name, entry in json.loads(file[8:start].tobytes()).items():
        if name != "__metadata__":
            halves = file[start:][slice(*entry["data_offsets"])].view(np.uint16)
            data = (np.asarray(halves, np.uint32) << 16).view(np.float32)
            yield name, data.reshape(entry["shape"])


def _trunk(path: Path) -> Tensors:
    for name, data in read_safetensors(path):
        if found := re.fullmatch(r"(?:model\.layers\.(\d+)\.)?(.+)\.weight", name):
            yield (
                f"{f'blk.{found[1]}.' if found[1] else ''}{_NAMES[found[2]]}.weight",
                gguf.quantize(data, gguf.GGMLQuantizationType.Q8_0) if data.ndim == 2 else data,
            )


def _head(path: Path, n_embd: int) -> Tensors:
    for tensor in gguf.GGUFReader(path).tensors:
        yield tensor.name, np.asarray(tensor.data)
    yield "exp_probs_b.bias", np.zeros(1, np.float32)
    yield "ffn_gate_inp.weight", np.zeros((1, n_embd), np.float32)
    yield "ffn_gate_exps.weight", np.zeros((1, _EXPERT_WIDTH, n_embd), np.float32)
    yield "ffn_up_exps.weight", np.zeros((1, _EXPERT_WIDTH, n_embd), np.float32)
    yield "ffn_down_exps.weight", np.zeros((1, n_embd, _EXPERT_WIDTH), np.float32)


def _add_tokenizer(writer: gguf.GGUFWriter, checkpoint: Path, config: dict[str, Any]) -> None:
    tokenizer = _read_json(checkpoint / "tokenizer.json")
    ids, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    control = {added["id"] for added in tokenizer["added_tokens"]}
    kinds = gguf.TokenType.NORMAL, gguf.TokenType.CONTROL
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(ids, key=ids.get))
    writer.add_token_types([kinds[i in control] for i in range(len(ids))])
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in merges])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(_read_json(checkpoint / "tokenizer_config.json")["chat_template"])
