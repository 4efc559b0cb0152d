"""A tiny synthetic projector with the layout of Qwen3.5's, and images for it."""

import struct

import gguf
import numpy as np

from tests.makers.synthetic import SHAPES, finish_file, floats, ones

WIDTH, PATCH, SIDE = 32, 16, 4


def write_projector(path, llama_cpp, out=SHAPES["tiny"].width):
    rng = np.random.default_rng(0)
    w = gguf.GGUFWriter(path, "clip")
    w.add_string("clip.projector_type", "qwen3vl_merger")
    w.add_bool("clip.has_vision_encoder", True)
    w.add_bool("clip.use_gelu", True)
    numbers = {"embedding_length": WIDTH, "feed_forward_length": WIDTH, "block_count": 1}
    numbers |= {"projection_dim": out, "attention.head_count": 2, "spatial_merge_size": 2}
    for key, value in (numbers | {"image_size": SIDE * PATCH, "patch_size": PATCH}).items():
        w.add_uint32(f"clip.vision.{key}", value)
    w.add_float32("clip.vision.attention.layer_norm_epsilon", 1e-6)
    w.add_array("clip.vision.image_mean", [0.5] * 3)
    w.add_array("clip.vision.image_std", [0.5] * 3)

    def normal(name, *dims, gain=1.0):
        return floats(name, gain * rng.standard_normal(dims) / np.prod(dims[1:]) ** 0.5)

    tensors = [normal(f"v.patch_embd.weight{end}", WIDTH, 3, PATCH, PATCH) for end in ("", ".1")]
    tensors += [ones("v.patch_embd.bias", WIDTH), normal("v.position_embd.weight", SIDE**2, WIDTH)]
    layers = {f"v.blk.0.{name}": (WIDTH, WIDTH) for name in ("attn_out", "ffn_up", "ffn_down")}
    layers |= {"v.blk.0.attn_qkv": (3 * WIDTH, WIDTH)}
    for name, dims in (layers | {"mm.0": (4 * WIDTH,) * 2, "mm.2": (out, 4 * WIDTH)}).items():
        tensors += [normal(f"{name}.weight", *dims), floats(f"{name}.bias", np.zeros(dims[0]))]
    for norm in "v.blk.0.ln1", "v.blk.0.ln2", "v.post_ln":
        tensors += [ones(f"{norm}.weight", WIDTH), floats(f"{norm}.bias", np.zeros(WIDTH))]
    finish_file(w, tensors)


def bitmap(seed, width=192, height=128):
    """A BMP file of noise. The width must be a multiple of 4."""
    pixels = np.random.default_rng(seed).bytes(3 * width * height)
    header = struct.pack("<IHHIIiiHH", 54 + len(pixels), 0, 0, 54, 40, width, height, 1, 24)
    return b"BM" + header + bytes(24) + pixels
