"""Write synthetic Qwen3.5-shaped GGUFs with an MTP head, which llama-server can run too.

Shapes and quantization are those of the named model, so a step costs what it really does. The
weights are constructed, so the text is gibberish and acceptance is a dial, not a result: each
token has two likely successors, the trunk's random layers pick one from the whole context, and
the head guesses from the token and the last hidden row. More noise gives lower acceptance.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Q

from pyllmtp.llama.native import ffi, lib, text_of


@dataclass(frozen=True)
class Shape:
    width: int
    layers: int
    ffn: int
    heads: int
    kv_heads: int
    key_heads: int
    value_heads: int
    experts: int = 0
    experts_used: int = 0
    head_dim: int = 256
    state_dim: int = 128
    vocab: int = 248_320
    tokenizer: str = "qwen35"


SHAPES = {
    "tiny": Shape(256, 4, 512, 4, 2, 2, 4, head_dim=64, state_dim=64, vocab=151_936),
    "tiny-moe": Shape(256, 4, 256, 4, 2, 2, 4, 8, 2, head_dim=64, state_dim=64, vocab=151_936),
    "0.8b": Shape(1024, 24, 3584, 8, 2, 16, 16),
    "4b": Shape(2560, 32, 9216, 16, 4, 16, 32),
    "27b": Shape(5120, 64, 17408, 24, 4, 16, 48),
    # 35B-A3B with 128 of its 256 experts: the same work a token in half the memory, though
    # neighbouring tokens share an expert more often.
    "a3b": Shape(2048, 40, 512, 16, 2, 16, 32, 128, 8),
}
SHAPES["35b-a3b"] = replace(SHAPES["a3b"], experts=256)
SHAPES["a3b-small"] = replace(SHAPES["a3b"], experts=32)  # as many as Granite 1B-A400M has
SHAPES["tiny-tags"] = replace(SHAPES["tiny"], vocab=151_968, tokenizer="qwen35+tags")
SHAPES["tiny-many-experts"] = replace(SHAPES["tiny-moe"], experts=128)
SHAPES["tiny-wide-heads"] = replace(SHAPES["tiny"], head_dim=256)
SHAPES["tiny-moe-wide-heads"] = replace(SHAPES["tiny-moe"], head_dim=256)
QWEN_TAGS = "think", "tool_call", "tool_response"
COMMON_IDS, SPOKEN, RARE_SHARE = 32_768, 8192, 0.05  # 5% of the spoken tokens have high ids
COMMON_MEAN = 0.25  # of every embedding, for routers that favour some experts


class Tensor(NamedTuple):
    name: str
    dims: tuple[int, ...]
    kind: Q
    make: Callable[[], np.ndarray]  # lazy, since the large shapes do not fit in memory twice


def half_bytes(values):
    return np.ascontiguousarray(values, np.float16).reshape(-1, 1).view(np.uint8)


def random_blocks(rng, count, kind, std):
    """Zero-mean random weights, written directly as quantized blocks."""
    per_block, size = gguf.GGML_QUANT_SIZES[kind]
    n = count // per_block
    words = rng.integers(0, 2**64, -(-n * size // 8), np.uint64)
    blocks = words.view(np.uint8)[: n * size].reshape(n, size)
    if kind == Q.Q8_0:
        blocks[blocks == 128] = 0
        blocks[:, :2] = half_bytes(std / 73.3)
    elif kind in (Q.Q4_K, Q.Q5_K):  # with every sub-block scale and minimum set to 1
        deviation, middle = (4.61, 7.5) if kind == Q.Q4_K else (9.23, 15.5)
        blocks[:, :2] = half_bytes(std / deviation)
        blocks[:, 2:4] = half_bytes(np.float16(std / deviation) * np.array(middle))
        blocks[:, 4:16] = [1] * 8 + [0x11] * 4
    elif kind == Q.MXFP4:  # its scale is a power of two
        blocks[:, 0] = 128 + round(np.log2(std / 5.85))
    else:  # any bits are valid but the scale's, whose random sign centres the weights
        scale = slice(size - 2, size) if kind == Q.Q3_K else slice(0, 2)
        blocks[:, scale] = half_bytes(1.0)
        step = std / np.sqrt(np.mean(gguf.dequantize(blocks[:256], kind) ** 2))
        blocks[:, scale] = half_bytes(step * rng.choice([-1.0, 1.0], n))
    return blocks


def quantize_with_ggml(rows, kind):
    per_block, size = gguf.GGML_QUANT_SIZES[kind]
    rows = np.ascontiguousarray(rows, np.float32)
    out = np.empty((len(rows), rows.shape[1] // per_block * size), np.uint8)
    source = ffi.from_buffer("float[]", rows)
    lib.ggml_quantize_chunk(kind, source, ffi.from_buffer(out), 0, *rows.shape, ffi.NULL)
    return out


def quantize(rows, kind):
    if kind == Q.Q8_0:
        return gguf.quantize(rows, kind)
    if kind != Q.Q6_K:
        return quantize_with_ggml(rows, kind)
    x = rows.reshape(-1, 256)
    step = np.maximum(np.abs(x).max(axis=1, keepdims=True), 1e-3) / 31
    q = (np.rint(x / step) + 32).astype(np.uint8).reshape(-1, 2, 4, 32)
    low = (q[:, :, :2] & 15) | (q[:, :, 2:] << 4)
    high = sum((q[:, :, i] >> 4) << (2 * i) for i in range(4))
    scales = np.ones((len(x), 16), np.uint8)
    return np.hstack([low.reshape(-1, 128), high.reshape(-1, 64), scales, half_bytes(step)])


def floats(name, values):
    return Tensor(name, values.shape, Q.F32, lambda: values.astype(np.float32))


def ones(name, size):
    return floats(name, np.ones(size))


class Weights:
    """The tensors of the parts that the architectures share."""

    def __init__(self, shape, quant, noise, experts=(), embeddings="", favour=0.0):
        self.s, self.kind, self.noise, self.favour = shape, Q[quant.upper()], noise, favour
        self.expert_kinds = [Q[name.upper()] for name in experts or (quant, quant)]
        self.embedding_kind = Q[(embeddings or ("q8_0" if quant == "q8_0" else "q6_k")).upper()]
        self.rng = np.random.default_rng(0)
        self.out = 1.6 * noise / shape.layers**0.5  # a layer's share of the residual's noise

    def matrix(self, name, *dims, gain=1.0):
        count, std = int(np.prod(dims)), gain / dims[-1] ** 0.5
        kind = self.expert_kinds["ffn_down" in name] if "_exps" in name else self.kind
        return Tensor(name, dims, kind, lambda: random_blocks(self.rng, count, kind, std))

    def normal(self, name, *dims):
        return floats(name, self.rng.standard_normal(dims, np.float32) / dims[-1] ** 0.5)

    def router(self, name):
        """It has no bias, so it scores the mean that all embeddings have in common."""
        weights = self.normal(name, self.s.experts, self.s.width).make()
        if self.favour:
            biases = self.favour * self.rng.standard_normal((self.s.experts, 1))
            weights = weights + biases / (COMMON_MEAN * self.s.width)
        return floats(name, weights)

    def vocabulary(self):
        s, rng, kind = self.s, self.rng, self.embedding_kind
        rare = int(SPOKEN * RARE_SHARE)
        common = rng.choice(np.arange(256, COMMON_IDS), SPOKEN - rare, replace=False)
        spoken = np.append(common, rng.choice(np.arange(COMMON_IDS, 90_000), rare, replace=False))
        rng.shuffle(spoken)
        codes = rng.standard_normal((SPOKEN, s.width), np.float32)
        gain = 2.0 * np.hypot(1, self.noise) / np.sqrt(s.width)  # successors differ by about 4
        # Successors lie two and three steps along a ring, so no text repeats within 2,700 tokens.
        heads = gain * (np.roll(codes, 2, axis=0) + np.roll(codes, 3, axis=0))
        inputs = codes + COMMON_MEAN if self.favour else codes

        def table(rows, filler_std):
            filler = quantize(filler_std * rng.standard_normal((4096, s.width), np.float32), kind)
            out = filler.reshape(4096, -1)[np.arange(s.vocab) % 4096]
            out[spoken] = quantize(rows, kind).reshape(SPOKEN, -1)
            return out

        yield Tensor("token_embd.weight", (s.vocab, s.width), kind, lambda: table(inputs, 1.0))
        yield Tensor("output.weight", (s.vocab, s.width), kind, lambda: table(heads, gain / 4))
        yield ones("output_norm.weight", s.width)

    def attention(self, b, gated):
        s = self.s
        yield self.matrix(b + "attn_q.weight", (1 + gated) * s.heads * s.head_dim, s.width)
        yield self.matrix(b + "attn_k.weight", s.kv_heads * s.head_dim, s.width)
        yield self.matrix(b + "attn_v.weight", s.kv_heads * s.head_dim, s.width)
        yield self.matrix(b + "attn_output.weight", s.width, s.heads * s.head_dim, gain=self.out)
        yield floats(b + "attn_q_norm.weight", np.full(s.head_dim, 2.0))
        yield ones(b + "attn_k_norm.weight", s.head_dim)

    def delta_net(self, b):
        s = self.s
        keys, values = s.key_heads * s.state_dim, s.value_heads * s.state_dim
        yield self.matrix(b + "attn_qkv.weight", 2 * keys + values, s.width)
        yield self.matrix(b + "attn_gate.weight", values, s.width)
        yield self.normal(b + "ssm_conv1d.weight", 2 * keys + values, 4)
        yield floats(b + "ssm_dt.bias", np.zeros(s.value_heads))
        yield floats(b + "ssm_a", -np.geomspace(0.005, 0.5, s.value_heads))
        yield self.matrix(b + "ssm_beta.weight", s.value_heads, s.width)
        yield self.matrix(b + "ssm_alpha.weight", s.value_heads, s.width)
        yield ones(b + "ssm_norm.weight", s.state_dim)
        yield self.matrix(b + "ssm_out.weight", s.width, values, gain=self.out)

    def feed_forward(self, b):
        s = self.s
        if s.experts:
            yield self.router(b + "ffn_gate_inp.weight")
            yield self.normal(b + "ffn_gate_inp_shexp.weight", s.width)
        for end, stack in [("_exps", (s.experts,)), ("_shexp", ())] if s.experts else [("", ())]:
            yield self.matrix(f"{b}ffn_gate{end}.weight", *stack, s.ffn, s.width)
            yield self.matrix(f"{b}ffn_up{end}.weight", *stack, s.ffn, s.width)
            yield self.matrix(f"{b}ffn_down{end}.weight", *stack, s.width, s.ffn, gain=self.out / 2)

    def head_inputs(self, b):
        eye = np.eye(self.s.width, dtype=np.float32)
        mix = np.hstack([eye, 0.25 * eye])
        yield Tensor(b + "nextn.eh_proj.weight", mix.shape, Q.Q8_0, lambda: quantize(mix, Q.Q8_0))
        for norm in ("enorm", "hnorm", "shared_head_norm"):
            yield ones(f"{b}nextn.{norm}.weight", self.s.width)

    def qwen(self, heads):
        yield from self.vocabulary()
        for layer in range(self.s.layers + heads):
            b = f"blk.{layer}."
            yield ones(b + "attn_norm.weight", self.s.width)
            yield ones(b + "post_attention_norm.weight", self.s.width)
            attends = layer % 4 == 3 or layer == self.s.layers
            yield from self.attention(b, gated=True) if attends else self.delta_net(b)
            yield from self.feed_forward(b)
        if heads:
            yield from self.head_inputs(f"blk.{self.s.layers}.")


def start_file(path, architecture, s, heads, llama_cpp, **splitting):
    w = gguf.GGUFWriter(path, architecture, **splitting)
    w.add_name("synthetic")
    w.add_block_count(s.layers + heads)
    if heads:
        w.add_nextn_predict_layers(heads)
    w.add_context_length(262_144)
    w.add_embedding_length(s.width)
    w.add_feed_forward_length(s.ffn)
    w.add_head_count(s.heads)
    w.add_head_count_kv(s.kv_heads)
    w.add_key_length(s.head_dim)
    w.add_value_length(s.head_dim)
    w.add_layer_norm_rms_eps(1e-6)
    w.add_rope_freq_base(1e7)
    if s.experts:
        w.add_expert_count(s.experts)
        w.add_expert_used_count(s.experts_used)
        w.add_expert_feed_forward_length(s.ffn)
        w.add_expert_shared_feed_forward_length(s.ffn)
    add_tokenizer(w, s, llama_cpp)
    return w


def add_qwen_keys(w, s, sections=True):
    w.add_rope_dimension_count(s.head_dim // 4)
    if sections:
        w.add_rope_dimension_sections([11, 11, 10, 0] if s.head_dim == 256 else [3, 3, 2, 0])
    w.add_ssm_conv_kernel(4)
    w.add_ssm_state_size(s.state_dim)
    w.add_ssm_group_count(s.key_heads)
    w.add_ssm_time_step_rank(s.value_heads)
    w.add_ssm_inner_size(s.value_heads * s.state_dim)


@functools.cache
def tokenizer_fields(llama_cpp, name):
    """Read by ggml, since gguf-py takes most of a minute over these files."""
    file = lib.mtp_gguf_open(bytes(llama_cpp / f"models/ggml-vocab-{name}.gguf"))
    names = b"tokens", b"token_type", b"merges"
    tokens, types, merges = (lib.gguf_find_key(file, b"tokenizer.ggml." + name) for name in names)

    def texts(key):
        count = lib.gguf_get_arr_n(file, key)
        return [text_of(lib.gguf_get_arr_str(file, key, i)) for i in range(count)]

    kinds = ffi.cast("int32_t *", lib.gguf_get_arr_data(file, types))
    fields = texts(tokens), ffi.unpack(kinds, lib.gguf_get_arr_n(file, types)), texts(merges)
    lib.gguf_free(file)
    return fields


def add_tokenizer(w, s, llama_cpp):
    """The Qwen vocabulary in llama.cpp's tree lacks the tags that "qwen35+tags" adds."""
    name, tagged, _ = s.tokenizer.partition("+tags")
    tokens, types, merges = tokenizer_fields(llama_cpp, name)
    tags = [f"<{end}{tag}>" for tag in QWEN_TAGS for end in ("", "/") if tagged]
    padding = range(len(tokens) + len(tags), s.vocab)
    kinds = [gguf.TokenType.USER_DEFINED] * len(tags) + [gguf.TokenType.UNUSED] * len(padding)
    w.add_token_list(tokens + tags + [f"[PAD{i}]" for i in padding])
    w.add_token_types(types + [kind.value for kind in kinds])
    w.add_token_merges(merges)
    gemma = name == "gemma-4"
    w.add_tokenizer_model("gemma4" if gemma else "gpt2")
    w.add_eos_token_id(tokens.index("<turn|>" if gemma else "<|im_end|>"))
    w.add_add_bos_token(gemma)
    if gemma:
        w.add_bos_token_id(tokens.index("<bos>"))
        w.add_add_space_prefix(False)
    else:
        w.add_tokenizer_pre("qwen35")
    template = "google-gemma-4-31B-it" if gemma else "Qwen3.5-4B"
    w.add_chat_template((llama_cpp / f"models/templates/{template}.jinja").read_text("utf-8"))


def finish_file(w, tensors, hollow=False):
    tensors = list(tensors)
    for name, dims, kind, _ in tensors:
        per_block, size = gguf.GGML_QUANT_SIZES[kind]
        size *= int(np.prod(dims)) // per_block
        w.add_tensor_info(name, dims, np.dtype(np.float32), size, kind)
    w.write_header_to_file()
    w.write_kv_data_to_file()
    w.write_ti_data_to_file()
    if hollow:
        padded = (w.ggml_pad(info.nbytes, w.data_alignment) for info in w.tensors[0].values())
        w.fout[0].truncate(w.fout[0].tell() + w.data_alignment + sum(padded))
    for tensor in [] if hollow else tensors:
        w.write_tensor_data(tensor.make())
    w.close()


def write_qwen(
    path,
    llama_cpp,
    shape="tiny",
    quant="q8_0",
    noise=0.8,
    heads=1,
    only="",
    shard=0,
    keys=None,
    experts=(),
    embeddings="",
    favour=0.0,
    hollow=False,
):
    """`only` keeps the "head" or the "trunk", and `shard` splits the file by that many tensors.

    `experts` gives the experts two types of their own: one for gate and up, and one for down.
    `embeddings` is the type of the token embeddings and of the output matrix.
    `favour` is how strongly the routers prefer some experts, so that tokens share more of them.
    A `hollow` file has a hole in place of its weights, which is enough for a plan.
    """
    s = SHAPES[shape]
    architecture = "qwen35moe" if s.experts else "qwen35"
    w = start_file(path, architecture, s, heads, llama_cpp, split_max_tensors=shard)
    add_qwen_keys(w, s)
    for key, value in (keys or {}).items():
        (w.add_float32 if isinstance(value, float) else w.add_uint32)(key, value)
    tensors = list(Weights(s, quant, noise, experts, embeddings, favour).qwen(heads))
    if only:  # made in the usual order, so that the two parts match the whole
        made = [t._replace(make=lambda data=t.make(): data) for t in tensors]  # noqa: B008
        in_part = lambda name: name.startswith(f"blk.{s.layers}.") == (only == "head")  # noqa: E731
        tensors = [t for t in made if not t.name.startswith("blk.") or in_part(t.name)]
    finish_file(w, tensors, hollow)
