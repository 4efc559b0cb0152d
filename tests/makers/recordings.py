"""A tiny synthetic audio projector with the layout of Qwen2-Audio's, a sound, and a video."""

import io
import subprocess
import wave

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Q

from tests.makers.synthetic import SHAPES, Tensor, finish_file, floats, ones
from tests.programs import program

WIDTH, MEL_BINS, POSITIONS, RATE = 32, 128, 1500, 16_000


def write_audio_projector(path, llama_cpp):
    rng, out = np.random.default_rng(0), SHAPES["tiny"].width
    w = gguf.GGUFWriter(path, "clip")
    w.add_string("clip.projector_type", "qwen2a")
    w.add_bool("clip.has_audio_encoder", True)
    numbers = {"embedding_length": WIDTH, "feed_forward_length": WIDTH, "block_count": 1}
    numbers |= {"projection_dim": out, "attention.head_count": 2, "num_mel_bins": MEL_BINS}
    for key, value in numbers.items():
        w.add_uint32(f"clip.audio.{key}", value)
    w.add_float32("clip.audio.attention.layer_norm_epsilon", 1e-5)

    def normal(*dims):
        return rng.standard_normal(dims) / np.prod(dims[1:]) ** 0.5

    tensors = [floats("a.position_embd.weight", normal(POSITIONS, WIDTH))]
    for number, inputs in (1, MEL_BINS), (2, WIDTH):
        kernel = normal(WIDTH, inputs, 3).astype(np.float16)
        tensors.append(Tensor(f"a.conv1d.{number}.weight", kernel.shape, Q.F16, kernel.copy))
        tensors.append(floats(f"a.conv1d.{number}.bias", np.zeros((WIDTH, 1))))
    matrices = "attn_q attn_k attn_v attn_out ffn_up ffn_down".split()
    for name, rows in ({f"a.blk.0.{m}": WIDTH for m in matrices} | {"mm.a.fc": out}).items():
        tensors.append(floats(f"{name}.weight", normal(rows, WIDTH)))
        tensors += [floats(f"{name}.bias", np.zeros(rows))] * (not name.endswith("attn_k"))
    for norm in "a.blk.0.ln1", "a.blk.0.ln2", "a.post_ln":
        tensors += [ones(f"{norm}.weight", WIDTH), floats(f"{norm}.bias", np.zeros(WIDTH))]
    finish_file(w, tensors)


def tone(hertz, seconds=2):
    """A WAV file."""
    samples = 20_000 * np.sin(2 * np.pi * hertz * np.arange(seconds * RATE) / RATE)
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 2, RATE, 0, "NONE", ""))
        sound.writeframes(samples.astype("<i2").tobytes())
    return file.getvalue()


def video(path):
    """One second of ffmpeg's test picture, in the format that the path's suffix names."""
    source = ["-f", "lavfi", "-i", "testsrc=duration=1:size=96x64:rate=8"]
    subprocess.run(
        [program("ffmpeg"), "-v", "error", *source, "-pix_fmt", "yuv420p", path], check=True
    )
    return path.read_bytes()
