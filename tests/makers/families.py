"""A tiny synthetic model for each other way in which llama.cpp runs MTP."""

import re
from dataclasses import replace

import numpy as np
from gguf import GGUFValueType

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


def write_qwen3next(path, llama_cpp, shape="tiny-moe"):
    """A hybrid for which llama.cpp keeps no snapshots."""
    s = SHAPES[shape]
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


def write_qwen4exp(path, llama_cpp, shape="tiny-moe", table_gib=0):
    """Qwen3.8-Flash-Next: several residual streams, sparse attention, and embeddings of n-grams.

    With `table_gib`, the table of those embeddings is that large, and the file is hollow.
    """
    s, streams, rank, table_width = SHAPES[shape], 4, 32, 64
    weights, wide = Weights(s, "q8_0", 0.8), streams * s.width
    w = start_file(path, "qwen4exp", s, 1, llama_cpp)
    add_qwen_keys(w, s)
    w.add_embedding_length_per_layer_input(table_width)
    numbers = {"hyper_connection.count": streams, "hyper_connection.low_rank": rank}
    numbers |= {"attention.indexer.head_count": 2, "attention.indexer.top_k": 64}
    numbers |= {"attention.indexer.key_length": s.head_dim, "ple.eos_token_id": 151_645}
    numbers |= {"ple.ngram_size": 3, "ple.heads_per_ngram": 2, "ple.conv_kernel": 4}
    for key, value in numbers.items():
        w.add_uint32(f"qwen4exp.{key}", value)
    w.add_array("qwen4exp.attention.compress_ratios", [0, 0, 0, 4, 4])
    w.add_array("qwen4exp.ple.layers", [1])
    for key, values in {
        "layer_multipliers": [23_703_573_157_769, 20_109_073_645_365, 8_052_911_324_071],
        "head_offsets": [0, 1024, 2048, 3072],
        "head_vocab_sizes": [1021, 1019, 1013, 1009],
    }.items():
        w.add_key_value(f"qwen4exp.ple.{key}", values, GGUFValueType.ARRAY, GGUFValueType.UINT64)

    def mixer(name):
        """It gates each stream by about a half, which the norm's weights make up for."""
        yield floats(f"{name}_norm.weight", np.full(wide, 2.0))
        yield weights.matrix(f"{name}_down.weight", rank, wide)
        yield weights.matrix(f"{name}_up.weight", wide, rank, gain=0.1)

    replaced = "output_norm", "attn_norm", "post_attention_norm", "hnorm", "shared_head_norm"
    tensors = [t for t in weights.qwen(heads=1) if t.name.split(".")[-2] not in replaced]
    for layer in range(s.layers + 1):
        b = f"blk.{layer}."
        for part in "hc_attn", "hc_ffn":
            inject = weights.matrix(f"{b}{part}_inject.weight", streams, wide, gain=0.1)
            tensors += [*mixer(b + part), inject]
        for part, heads in [("q", 2), ("k", 1)] if layer >= 3 else []:
            projection = weights.matrix(
                f"{b}indexer.{part}_proj.weight", heads * s.head_dim, s.width
            )
            tensors += [projection, ones(f"{b}indexer.{part}_norm.weight", s.head_dim)]
    tensors += [
        weights.matrix("per_layer_token_embd.weight", table_gib * 2**30 // 68 or 4096, table_width),
        weights.matrix("blk.1.ple_key.weight", wide, s.width),
        weights.matrix("blk.1.ple_value.weight", s.width, s.width, gain=weights.out),
        floats("blk.1.ple_conv1d.weight", 0.05 * weights.rng.standard_normal((wide, 4))),
        *(ones(f"blk.1.ple_norm_{name}.weight", wide) for name in ("key", "query", "conv")),
        *mixer("output_hc"),
        *mixer(f"blk.{s.layers}.nextn.hc_head"),
        ones(f"blk.{s.layers}.nextn.hnorm.weight", wide),
    ]
    finish_file(w, tensors, hollow=bool(table_gib))


def write_step35(path, llama_cpp, heads=3, shape="tiny"):
    """Chained heads, one for each draft position, and sliding windows."""
    s = SHAPES[shape]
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


def gemma_experts(weights):
    """26B-A4B has these beside each dense layer."""
    s = weights.s
    for b in (f"blk.{layer}." for layer in range(s.layers)):
        yield weights.normal(b + "ffn_gate_inp.weight", s.experts, s.width)
        yield ones(b + "ffn_gate_inp.scale", s.width)
        yield weights.matrix(b + "ffn_gate_up_exps.weight", s.experts, 2 * s.ffn, s.width)
        yield weights.matrix(b + "ffn_down_exps.weight", s.experts, s.width, s.ffn)
        yield ones(b + "ffn_down_exps.scale", s.experts)
        for norm in "pre_ffw_norm_2", "post_ffw_norm_1":
            yield ones(f"{b}{norm}.weight", s.width)
        yield floats(b + "post_ffw_norm_2.weight", np.full(s.width, 0.25))


def write_gemma4(path, llama_cpp, own_tokenizer=False, experts=False, shape="tiny"):
    s = SHAPES[shape]
    s = replace(s, tokenizer="gemma-4", vocab=262_144) if own_tokenizer else s
    with_experts = replace(s, experts=8, experts_used=2)
    weights = Weights(s, "q8_0", 0.8)
    w = start_file(path, "gemma4", with_experts if experts else s, 0, llama_cpp)
    add_gemma_keys(w, s)
    tensors = [*weights.vocabulary(), *gemma_blocks(weights, 4.0, own_cache=True)]
    tensors += gemma_experts(Weights(with_experts, "q8_0", 0.8)) if experts else ()
    finish_file(w, tensors)


def write_gemma4_assistant(path, llama_cpp, shape="tiny"):
    """It must differ from its model in width, so it is wider, with zeros in the extra part."""
    model = SHAPES[shape]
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


def write_gemma2(path, llama_cpp):
    """Its attention has a soft cap, which is low enough here to change the scores."""
    s = SHAPES["tiny"]
    weights, w = Weights(s, "q8_0", 0.8), start_file(path, "gemma2", s, 0, llama_cpp)
    w.add_sliding_window(WINDOW)
    w.add_attn_logit_softcapping(2.0)
    w.add_final_logit_softcapping(30.0)
    unused = "output.weight", "rope_freqs", "layer_output_scale", "attn_q_norm", "attn_k_norm"
    tensors = [*weights.vocabulary(), *gemma_blocks(weights, 16.0, own_cache=True)]
    finish_file(w, [t for t in tensors if not re.search(rf"\b({'|'.join(unused)})", t.name)])


def write_gpt_oss(path, llama_cpp):
    """Attention sinks, and experts in MXFP4 that have biases."""
    s = SHAPES["tiny-moe"]
    weights = Weights(s, "q8_0", 0.8, experts=("mxfp4", "mxfp4"))
    w = start_file(path, "gpt-oss", s, 0, llama_cpp)
    w.add_sliding_window(WINDOW)
    tensors = list(weights.vocabulary())
    for b in (f"blk.{layer}." for layer in range(s.layers)):
        parts = [*weights.attention(b, gated=False), *weights.feed_forward(b)]
        for t in (t for t in parts if not re.search("_norm|_shexp", t.name)):
            bias = 0.05 * weights.rng.standard_normal(t.dims[:-1])
            tensors += [t, floats(t.name.replace(".weight", ".bias"), bias)]
        tensors += [ones(f"{b}{n}.weight", s.width) for n in ("attn_norm", "post_attention_norm")]
        tensors.append(floats(b + "attn_sinks.weight", weights.rng.standard_normal(s.heads)))
    finish_file(w, tensors)
