"""A tiny synthetic model for each other way in which llama.cpp runs MTP."""

from dataclasses import replace

import numpy as np

from tests.makers.synthetic import (
    SHAPES,
    Weights,
    add_qwen_keys,
    finish_file,
    floats,
    ones,
    start_file,
)

WINDOW = 32


def write_qwen3next(path, llama_cpp):
    """A hybrid for which llama.cpp keeps no snapshots."""
    s = SHAPES["tiny-moe"]
    weights = Weights(s, "q8_0", 0.8)
    w = start_file(path, "qwen3next", s, 1, llama_cpp)
    add_qwen_keys(w, s, sections=False)
    finish_file(
        w,
        [
            weights.matrix(t.name.replace("ssm_beta", "ssm_ba"), 2 * s.value_heads, s.width)
            if "ssm_beta" in t.name
            else t
            for t in weights.qwen(heads=1)
            if "ssm_alpha" not in t.name
        ],
    )


def write_step35(path, llama_cpp, heads=3):
    """Chained heads, one for each draft position, and sliding windows."""
    s = SHAPES["tiny"]
    weights = Weights(s, "q8_0", 0.8)
    w = start_file(path, "step35", s, heads, llama_cpp)
    w.add_expert_feed_forward_length(s.ffn)
    w.add_sliding_window(WINDOW)
    w.add_sliding_window_pattern([layer % 2 == 0 for layer in range(s.layers + heads)])
    tensors = list(weights.vocabulary())
    for layer in range(s.layers + heads):
        b = f"blk.{layer}."
        tensors += [ones(b + "attn_norm.weight", s.width), ones(b + "ffn_norm.weight", s.width)]
        tensors += [*weights.attention(b, gated=False), *weights.feed_forward(b)]
        tensors += weights.head_inputs(b) if layer >= s.layers else ()
    finish_file(w, tensors)


def add_gemma_keys(w, s):
    w.add_sliding_window(WINDOW)
    w.add_sliding_window_pattern([layer % 2 == 0 for layer in range(s.layers)])
    w.add_key_length_swa(s.head_dim)
    w.add_value_length_swa(s.head_dim)
    w.add_embedding_length_per_layer_input(0)


def gemma_blocks(weights, strength, own_cache):
    s = weights.s
    yield ones("rope_freqs.weight", s.head_dim // 2)
    for layer in range(s.layers):
        b = f"blk.{layer}."
        yield from (ones(f"{b}{norm}.weight", s.width) for norm in ("attn_norm", "ffn_norm"))
        for norm in "post_attention_norm", "post_ffw_norm":
            yield floats(f"{b}{norm}.weight", np.full(s.width, strength))
        yield ones(b + "layer_output_scale.weight", 1)
        for t in weights.attention(b, gated=False):
            if "attn_q_norm" in t.name:  # Gemma does not scale its attention scores
                yield floats(t.name, np.full(s.head_dim, 0.25))
            elif own_cache or not ("attn_k" in t.name or "attn_v" in t.name):
                yield t
        yield from weights.feed_forward(b)


def write_gemma4(path, llama_cpp, own_tokenizer=False):
    s = SHAPES["tiny"]
    s = replace(s, tokenizer="gemma-4", vocab=262_144) if own_tokenizer else s
    weights = Weights(s, "q8_0", 0.8)
    w = start_file(path, "gemma4", s, 0, llama_cpp)
    add_gemma_keys(w, s)
    finish_file(w, [*weights.vocabulary(), *gemma_blocks(weights, 4.0, own_cache=True)])


def write_gemma4_assistant(path, llama_cpp):
    """It must differ from its model in width, so it is wider, with zeros in the extra part."""
    model = SHAPES["tiny"]
    s = replace(model, width=model.width + 64, layers=2)
    w = start_file(path, "gemma4-assistant", replace(s, layers=0), s.layers, llama_cpp)
    add_gemma_keys(w, s)
    w.add_embedding_length_out(model.width)

    embeddings, output, _ = Weights(model, "q8_0", 0.8).vocabulary()
    embeddings.make()  # the model's file draws these random numbers first
    padded = np.pad(output.make(), [(0, 0), (0, 2 * 34)])
    widen = np.eye(s.width, model.width)
    finish_file(
        w,
        [
            output._replace(name="token_embd.weight", dims=(s.vocab, s.width), make=lambda: padded),
            ones("output_norm.weight", s.width),
            floats("nextn.pre_projection.weight", np.hstack([widen / 16, widen / 4])),
            floats("nextn.post_projection.weight", np.ascontiguousarray(widen.T)),
            *gemma_blocks(Weights(s, "q8_0", 0.8), 0.2, own_cache=False),
        ],
    )
